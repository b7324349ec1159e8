"""Choosing between equivalent GPU routes by timing them at their first use.

A route is used only if it agrees with the first one, which is the reference. Choices are stored
beside Triton's compiled kernels, by card, library versions and kernel source.
"""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fednbo_kernels.program import iterate_leaves, map_leaves

logger = logging.getLogger("fednbo.engine")

TOLERANCE = 0.2  # half precision changes some pooling maxima; a faulty kernel differs by far more
NEGLIGIBLE_MS = 0.03  # a call this short does not repay compiling a third route
TRIAL_COUNT = 4
QUEUEING_CYCLES = 2_000_000  # the GPU waits this long, so that launch overhead is not timed

_choices: dict[tuple[torch.device, str], str] = {}
_logged_keys: set[str] = set()


def reset_choice_log() -> None:
    """Log each choice again at its next use, so that every task's log is complete."""
    _logged_keys.clear()


def run_fastest(
    operation: str,
    batch_shape: Sequence[int],
    shape: Sequence[object],
    routes: Mapping[str, Callable[..., Tensor]],
    *arguments: Any,
    mutated: Sequence[Tensor] = (),
) -> Tensor:
    """Call the fastest of `routes` on `arguments`.

    If an argument requires a gradient, the backward pass is timed and compared too.

    Args:
        operation: With `shape`, it identifies what the routes compute.
        batch_shape: The numbers of members and rows. Similar numbers share a choice.
        routes: The reference first, and then the others from the most to the least promising.
        mutated: Tensors that the routes change in place; they are restored after the trials.
    """
    tensors = list(iterate_leaves(arguments, Tensor))
    is_differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    members, rows = (4 ** ((size.bit_length() - 1) // 2) for size in batch_shape)
    key = (
        f"{operation}{' and its gradient' * is_differentiated} {list(shape)} in "
        f"{str(tensors[0].dtype).removeprefix('torch.')}, {members}+ members × {rows}+ rows"
    )
    device = tensors[0].device
    if (device, key) not in _choices:
        path = _get_choice_path(device, key)
        choice, is_conclusive = _read_choice(path), False
        if choice not in routes:
            trial = _Trial(arguments, mutated, is_differentiated)
            choice, is_conclusive = trial.choose_route(key, routes)
        if is_conclusive:
            _write_choice(path, choice)
        _choices[device, key] = choice
    if key not in _logged_keys:
        _logged_keys.add(key)
        logger.info("Kernel for %s: %s.", key, _choices[device, key])
    return routes[_choices[device, key]](*arguments)


class _Trial:
    """Runs routes on one call's arguments, without lasting effects."""

    def __init__(self, arguments: Any, mutated: Sequence[Tensor], is_differentiated: bool) -> None:
        def detach(tensor: Tensor) -> Tensor:
            return tensor.detach().requires_grad_(is_differentiated and tensor.requires_grad)

        self._arguments = map_leaves(detach, arguments, Tensor)
        self._leaves = [t for t in iterate_leaves(self._arguments, Tensor) if t.requires_grad]
        self._saved = [(tensor, tensor.clone()) for tensor in mutated]
        self._output_gradient: Tensor | None = None

    def choose_route(
        self, key: str, routes: Mapping[str, Callable[..., Tensor]]
    ) -> tuple[str, bool]:
        """Return the fastest route that agrees, and whether the choice is worth storing."""
        (reference_name, reference), *others = routes.items()
        try:
            expected = self._compute_results(reference)
            is_conclusive = all(bool(tensor.any()) for tensor in expected)
            times_ms = {reference_name: measure_ms(lambda: self._call(reference))}
            for name, route in others:
                if len(times_ms) > 1 and min(times_ms.values()) < NEGLIGIBLE_MS:
                    break
                try:
                    pairs = zip(self._compute_results(route), expected, strict=True)
                    if all((a - b).norm() <= TOLERANCE * b.norm() for a, b in pairs):
                        times_ms[name] = measure_ms(lambda: self._call(route))  # noqa: B023
                    else:
                        logger.info("Rejected %s for %s: it disagrees.", name, key)
                except Exception as error:  # Triton's compiler has exception types of its own
                    is_conclusive &= not isinstance(error, OSError | torch.OutOfMemoryError)
                    logger.info("Rejected %s for %s: %.200r.", name, key, error)
        finally:
            self._restore()
        logger.debug("Milliseconds for %s: %s", key, times_ms)
        return min(times_ms, key=times_ms.__getitem__), is_conclusive

    def _call(self, route: Callable[..., Tensor]) -> list[Tensor]:
        output = route(*self._arguments)
        if not self._leaves:
            return [output]
        if self._output_gradient is None:
            self._output_gradient = (output.detach() * 37).cos()
        return [output, *torch.autograd.grad(output, self._leaves, self._output_gradient)]

    def _compute_results(self, route: Callable[..., Tensor]) -> list[Tensor]:
        self._restore()
        return [tensor.detach().nan_to_num(0, 0, 0) for tensor in self._call(route)]

    def _restore(self) -> None:
        for tensor, saved in self._saved:
            tensor.copy_(saved)


def measure_ms(call: Callable[[], object]) -> float:
    """Return the least GPU time of `call`, which excludes the time of other processes."""
    fastest_ms = math.inf
    for _ in range(TRIAL_COUNT):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(QUEUEING_CYCLES)
        start.record()
        call()
        end.record()
        end.synchronize()
        fastest_ms = min(fastest_ms, start.elapsed_time(end))
    return fastest_ms


@cache
def _describe_environment(device: torch.device) -> str:
    import triton

    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = torch.__version__, torch.backends.cudnn.version(), triton.__version__
    card = torch.cuda.get_device_name(device)
    return repr((card, versions, hashlib.sha256(b"".join(sources)).hexdigest()))


def _get_choice_path(device: torch.device, key: str) -> Path:
    import triton

    name = hashlib.sha256(f"{_describe_environment(device)} {key}".encode()).hexdigest()
    return Path(triton.knobs.cache.dir, "fednbo-choices", name)


def _read_choice(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _write_choice(path: Path, choice: str) -> None:
    with suppress(OSError):  # without a writable cache, the next process times the routes again
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{os.getpid()}")
        temporary.write_text(choice)
        temporary.replace(path)
