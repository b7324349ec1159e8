"""What this process may use of its machine: cores, GPUs and a place for sockets."""

import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")
LONGEST_SOCKET_FOLDER = 25  # a socket's path has about 104 bytes, and Ray adds up to 78
# A pack takes at most a sixth of a card. The rest is for each worker's context, data and graphs.
MAX_WORKERS_PER_GPU = 4
GPU_BYTES_PER_WORKER = 10 << 30


def usable_cores() -> int:
    """The tightest of CPU affinity, SLURM's allocation and a container's quota."""
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if allocated := os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE"):
        limits.append(int(allocated))
    with suppress(OSError, ValueError):  # no container, or a quota of "max"
        quota, period = CONTAINER_QUOTA.read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def visible_gpus() -> list[str]:
    """The GPUs that torch can use, as values for CUDA_VISIBLE_DEVICES. Leaves CUDA untouched."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []  # no driver, and no need to wait for torch to import
    pynvml.nvmlShutdown()
    import torch

    count = torch.cuda.device_count()  # asks NVML, and is 0 for a CPU-only torch
    return allocated_gpus()[:count] or [str(index) for index in range(count)]


def count_workers_per_gpu(gpus: Sequence[str]) -> int:
    """Count the processes that can share each of `gpus`. Leaves CUDA untouched.

    CUDA and NVML may number the cards differently, so the machine's smallest card decides.

    Returns:
        1 for a MIG slice, for a card in an exclusive compute mode, and if NVML cannot tell.
    """
    import pynvml

    if any(gpu.startswith("MIG") for gpu in gpus):
        return 1
    with suppress(pynvml.NVMLError), ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        modes = {pynvml.nvmlDeviceGetComputeMode(card) for card in cards}
        if modes == {pynvml.NVML_COMPUTEMODE_DEFAULT}:
            memory_bytes: int = min(pynvml.nvmlDeviceGetMemoryInfo(card).total for card in cards)
            return max(1, min(MAX_WORKERS_PER_GPU, memory_bytes // GPU_BYTES_PER_WORKER))
    return 1


def allocated_gpus() -> list[str]:
    """The GPUs that a scheduler or the user has named for this process."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()


def socket_folder() -> str:
    """The temporary folder, unless its name leaves no room for a Unix socket's."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= LONGEST_SOCKET_FOLDER else "/tmp"
