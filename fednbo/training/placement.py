"""Where training runs, in which precision, and how many members fit at once."""

import ctypes
import math
import platform
from functools import cache
from typing import NamedTuple

import torch

from fednbo.errors import InputError
from fednbo.training.spec import Engine

# Constants, not measurements: results repeat exactly only at equal pack sizes.
CPU_PACK_BYTES = 16 << 20  # half of a common last-level cache
LARGE_CPU_PACK_BYTES = 96 << 20
CACHED_CALL_COUNT = 14  # with more calls in a forward pass, their overhead outweighs cache misses
GPU_PACK_SHARE = 1 / 6  # several workers may share a card
MOST_MEMBERS = {"cpu": 128, "cuda": 4096}
MOST_ACTIVATIONS = 2**31 - 1  # some CUDA pooling and convolution kernels index with 32 bits

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
}


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of activations, and of the weights that they meet

    @property
    def master(self) -> torch.dtype:
        """The type of master weights, buffers and the loss."""
        return torch.promote_types(self.dtype, torch.float32)


def resolve(engine: Engine) -> Placement:
    """The device and type that `engine` means on this machine."""
    cuda = engine.device != "cpu" and torch.cuda.is_available()
    if engine.device == "cuda" and not cuda:
        raise InputError(
            "engine.device is 'cuda', but PyTorch finds no CUDA device. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or set it to 'auto'."
        )
    device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
    if engine.precision in _DTYPES:
        return Placement(device, _DTYPES[engine.precision])
    if not cuda:
        return Placement(device, torch.bfloat16 if engine.precision == "mixed" else torch.float32)
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return Placement(device, torch.bfloat16 if native else torch.float16)


def pack_size(
    members: int, member_bytes: int, activations: int, device: torch.device, call_count: int = 0
) -> int:
    """The size of the fewest equal packs that fit the CPU's cache or the GPU's memory.

    Args:
        call_count: The calls of one forward pass, whose overhead a larger CPU pack divides.
    """
    budget: float = CPU_PACK_BYTES if call_count <= CACHED_CALL_COUNT else LARGE_CPU_PACK_BYTES
    if device.type == "cuda":
        budget = GPU_PACK_SHARE * torch.cuda.get_device_properties(device).total_memory
    most = min(budget // member_bytes, MOST_ACTIVATIONS // activations, MOST_MEMBERS[device.type])
    return math.ceil(members / math.ceil(members / max(most, 1)))


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing a step's activations back to the system, for the whole process.

    Faulting their pages in again at the next step can take longer than the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)  # the most that it accepts
        mallopt(trim_threshold, 256 << 20)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
