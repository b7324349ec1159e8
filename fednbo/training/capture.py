"""Replaying a function of tensors without its Python code; on a GPU, as one CUDA graph."""

import gc
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fednbo.engine_log import logger
from fednbo.training.network import Network
from fednbo.training.placement import CPU_PACK_BYTES
from fednbo.training.spec import Recipe
from fednbo_kernels.program import iterate_leaves, map_leaves
from fednbo_kernels.replay import RecordedCalls

# Atomic additions make two eager calls differ too; a faulty replay differs by the whole change.
REPLAY_TOLERANCE = 0.05


@dataclass
class _CaptureResources:
    """What all graphs on a device share, so that a later graph reuses an earlier one's memory.

    Sharing is safe because graphs replay in series and keep no result in the pool.
    """

    stream: Any = field(default_factory=lambda: torch.cuda.Stream())
    latest_graph: Any = None  # keeps the memory pool allocated


_resources: defaultdict[torch.device, _CaptureResources] = defaultdict(_CaptureResources)


def release_graph_memory() -> None:
    """Let PyTorch free the graphs' memory pool once no graph uses it."""
    for resources in _resources.values():
        resources.latest_graph = None


def can_capture(network: Network, recipe: Recipe) -> bool:
    """Return whether a step runs no Python code of the user's that a replay would skip."""
    if not network.packed:
        return False
    if network.calls_autograd_function:
        logger.info("No replay for %s: it calls an autograd.Function.", network.describe())
    elif not recipe.is_capturable:
        reason = "a loss or augmentation is not declared capturable"
        logger.info("No replay for %s: %s.", network.describe(), reason)
    return recipe.is_capturable and not network.calls_autograd_function


def should_record_calls(network: Network, recipe: Recipe, row_count: int) -> bool:
    """Return whether to replay steps on a CPU. A large model's replay would only copy more."""
    return (
        network.placement.device.type == "cpu"
        and can_capture(network, recipe)
        and network.estimate_member_bytes(row_count) <= CPU_PACK_BYTES / 2
    )


class CapturedFunction:
    """Calls `function` eagerly once, then captures it and replays the capture.

    The first replay is compared with an eager call. If the
    capture fails or the replay differs, every later call is eager. Each outcome is logged.

    Args:
        function: Takes tensors on the device, or None, or tuples and dicts of them, and returns
            nothing. It may change only the tensors of `get_state`, in place, and must not read
            the device. Its Python code does not run in a replay. A call whose arguments have
            other shapes than the captured ones is eager.
        get_state: Returns every tensor that `function` changes.
        description: Names the function and its model in the log.
        enabled: False calls `function` directly.
    """

    def __init__(
        self,
        function: Callable[..., None],
        get_state: Callable[[], Sequence[Tensor]],
        description: str,
        enabled: bool,
    ) -> None:
        self._function, self._get_state = function, get_state
        self._description, self._enabled = description, enabled
        self._graph: Any = None
        self._is_verified = False
        self._shapes: list[torch.Size] | None = None
        self._static_inputs: list[Tensor] = []

    def __call__(self, *arguments: Any) -> None:
        if not self._enabled:
            return self._function(*arguments)
        inputs = list(iterate_leaves(arguments, Tensor))
        shapes = [tensor.shape for tensor in inputs]
        if shapes != self._shapes:
            # The eager call also compiles and tunes kernels, which a capture forbids.
            self._shapes = shapes if self._graph is None else self._shapes
            return self._function(*arguments)
        if self._graph is None:
            return self._start_replaying(arguments)
        if self._static_inputs:
            torch._foreach_copy_(self._static_inputs, inputs)
        self._replay(arguments)

    def _start_replaying(self, arguments: tuple[Any, ...]) -> None:
        """Capture the function, and make one call by whichever route proves to work."""
        static_arguments = map_leaves(Tensor.clone, arguments, Tensor)
        self._static_inputs = list(iterate_leaves(static_arguments, Tensor))
        if self._get_state()[0].is_cpu:  # recording makes the call
            self._graph = RecordedCalls(lambda: self._function(*static_arguments))
            return self._disable(self._graph.obstacle) if self._graph.obstacle else None
        try:
            self._graph = self._capture(static_arguments)
        except RuntimeError as error:
            release_graph_memory()
            self._disable(f"the capture failed ({str(error).partition(chr(10))[0]})")
            return self._function(*arguments)
        self._replay(arguments)

    def _replay(self, arguments: tuple[Any, ...]) -> None:
        if self._is_verified:
            return self._graph.replay()  # type: ignore[no-any-return]
        if not self._verify_replay(arguments):
            return self._disable("a replay differs from an eager call")
        self._is_verified = True
        kind = "recorded calls" if self._get_state()[0].is_cpu else "a CUDA graph"
        logger.info("Replaying %s as %s.", self._description, kind)

    def _capture(self, arguments: tuple[Any, ...]) -> Any:
        # `torch.cuda.graph` would synchronise and empty the allocator's cache for every pack.
        resources, graph = _resources[self._get_state()[0].device], torch.cuda.CUDAGraph()
        pool = resources.latest_graph and resources.latest_graph.pool()
        with torch.cuda.stream(resources.stream), _forbid_synchronization():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                self._function(*arguments)
            finally:
                graph.capture_end()
        resources.latest_graph = graph
        return graph

    def _verify_replay(self, arguments: tuple[Any, ...]) -> bool:
        """Compare a replay with an eager call, and leave the state as the eager call does."""
        state = self._get_state()
        initial = [tensor.clone() for tensor in state]
        self._graph.replay()
        replayed = [tensor.clone() for tensor in state]
        for tensor, initial_tensor in zip(state, initial, strict=True):
            tensor.copy_(initial_tensor)
        self._function(*arguments)
        if state[0].is_cpu:  # where results repeat bit for bit
            pairs = zip(replayed, state, strict=True)
            return all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)
        errors = [
            (_measure_distance(actual, expected) / _measure_distance(before, expected))
            .nan_to_num()
            .clamp(max=1)
            * expected.numel()
            for before, actual, expected in zip(initial, replayed, state, strict=True)
        ]
        return bool(torch.stack(errors).sum() <= REPLAY_TOLERANCE * sum(map(Tensor.numel, state)))

    def _disable(self, reason: str) -> None:
        self._enabled, self._graph = False, None
        logger.info("No replay for %s: %s.", self._description, reason)


def _measure_distance(first: Tensor, second: Tensor) -> Tensor:
    """The Euclidean distance, in which values that are not finite count as zero."""
    distance: Tensor = (
        first.float().nan_to_num(0, 0, 0) - second.float().nan_to_num(0, 0, 0)
    ).norm()
    return distance


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Raise before a synchronising call reaches the driver, where it would corrupt the capture."""
    previous_mode, was_collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    gc.disable()  # a collection could destroy another graph
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
        if was_collecting:
            gc.enable()
