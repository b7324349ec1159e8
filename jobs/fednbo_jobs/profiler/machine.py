"""What this machine is, what it can do at best, and what a training step asks of it."""

import platform
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fednbo.training.inputs import join, take
from fednbo_jobs.executors.hardware import usable_cores
from fednbo_jobs.profiler.alternatives import get_compute_dtype
from fednbo_jobs.profiler.timing import interleave
from fednbo_jobs.profiler.workloads import Problem

# AdamW reads a weight, its gradient and two moments and writes three back; the backward pass
# writes the gradient.
BYTES_PER_PARAMETER = 8 * 4


@dataclass(frozen=True)
class Limits:
    flops_per_s: float  # of a large matrix product
    bytes_per_s: float  # of an update in place that no cache can hold


@dataclass(frozen=True)
class Cost:
    """The least that one member's step takes."""

    flops: int  # in matrix products and convolutions, forward and backward
    bytes: int  # of optimiser state moved


def measure_limits(device: torch.device, turn_s: float) -> Limits:
    side, length = (8192, 2**28) if device.type == "cuda" else (768, 2**25)
    left, right, product = torch.randn(
        3, side, side, device=device, dtype=get_compute_dtype(device)
    )
    target, source = torch.zeros(2, length, device=device)
    functions = {
        "matrix": partial(torch.mm, left, right, out=product),
        "memory": partial(target.add_, source),
    }
    for call in functions.values():
        call()
    best = {key: min(t.turns_s) for key, t in interleave(functions, device, 5, turn_s).items()}
    return Limits(2 * side**3 / best["matrix"], 3 * target.nbytes / best["memory"])


def count_step_cost(problem: Problem) -> Cost:
    """Count the cost of one member's step by running `problem`'s model once on the CPU."""
    model = deepcopy(problem.model)
    inputs = join([take(problem.anchors, slice(problem.anchor_batch)), take(problem.inputs, 0)])
    formulas = {torch.ops.aten.convolution_backward: _count_convolution_backward_flops}
    # The counter has no formula for the CPU's fused attention and LSTM kernels.
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        model(inputs).sum().backward()
    learned_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return Cost(counter.get_total_flops(), learned_count * BYTES_PER_PARAMETER)


def _count_convolution_backward_flops(
    output_shape: torch.Size,
    input_shape: torch.Size,
    weight_shape: torch.Size,
    *options: Any,
    **_: object,
) -> int:
    """Each gradient costs one forward pass. PyTorch's formula overcounts grouped convolutions."""
    needs_input_gradient, needs_weight_gradient, _needs_bias_gradient = options[-1]
    forward_flops = 2 * output_shape.numel() * weight_shape[1:].numel()
    return forward_flops * int(needs_input_gradient + needs_weight_gradient)


def describe(device: torch.device) -> dict[str, object]:
    packages = {"fednbo", "jax", "timm", "numpy", "triton"}
    return {
        "processor": _processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": usable_cores(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": torch.__version__,
        **{entry.name: entry.version for entry in distributions() if entry.name in packages},
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())
