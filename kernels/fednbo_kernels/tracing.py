"""Recording a module's own `forward`, call by call, while it runs on real tensors."""

import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, Function
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from fednbo_kernels.decompositions import DECOMPOSITIONS
from fednbo_kernels.program import (
    Node,
    Program,
    Storage,
    UnpackableError,
    Value,
    get_function_name,
    iterate_leaves,
    map_leaves,
)
from fednbo_kernels.randomness import RandomStreams

# fmt: off
METADATA = {
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype",
    "device", "get_device", "layout", "requires_grad", "element_size", "stride", "result_type",
    "_version", "is_floating_point", "is_complex", "is_contiguous", "is_cuda", "is_cpu", "is_meta",
    "is_nested", "is_sparse", "is_quantized", "is_leaf", "is_mkldnn", "is_xpu", "is_mps",
    "cudnn_is_acceptable", "data_ptr", "__hash__",
}
HAVE_OUT_OF_PLACE_FORMS = {
    "add_", "sub_", "mul_", "div_", "neg_", "pow_", "exp_", "floor_", "addcmul_", "clamp_",
    "relu_", "sigmoid_", "tanh_", "masked_fill_",
}
# fmt: on
_APPLY = vars(Function)["apply"]
_TRACING_LOCK = threading.RLock()  # tracing changes process-wide settings


def set_mode(module: nn.Module, training: bool) -> None:
    """`module.train(training)`, except that parts with only frozen parameters stay in eval mode."""
    module.train(training)
    for part in module.modules() if training else ():
        learns = [parameter.requires_grad for parameter in part.parameters()]
        if learns and not any(learns):
            part.eval()


def apply_autograd_function(function_class: Any, *arguments: Any) -> Any:
    """Stands in a program for a call of a user's `torch.autograd.Function`."""
    return _APPLY.__get__(None, function_class)(*arguments)


def trace_forward(
    module: nn.Module,
    forward: Callable[[nn.Module, Any], Tensor],
    inputs: Tensor | dict[str, Tensor],
    random_state: Tensor,
    keep_graph: bool = False,
) -> tuple[Program, Tensor]:
    """Run `forward(module, inputs)` and record it. It may change `module` and `inputs`.

    Args:
        random_state: int32 [1], from which dropout and other noise is drawn.
        keep_graph: Keep what autograd needs to differentiate the logits.

    Returns:
        The program, and the logits that PyTorch computed.

    Raises:
        UnpackableError: The calls could differ for other inputs or weights.
    """
    tracer = Tracer(RandomStreams(random_state), keep_graph)
    buffers = dict(module.named_buffers())
    state = {
        name: tracer.add_source(
            tensor, Storage(name not in buffers, frozenset({name} & buffers.keys()), True), name
        )
        for name, tensor in (*module.named_parameters(), *buffers.items())
    }
    modalities: dict[Any, Tensor] = {None: inputs} if isinstance(inputs, Tensor) else inputs
    sources = {key: tracer.add_source(rows, Storage(True)) for key, rows in modalities.items()}
    device = random_state.device
    with _forbid_global_draws(device), _intercept_hidden_calls(tracer), torch.enable_grad(), tracer:
        logits = forward(module, inputs)
    if tracer.refusal:  # the forward pass may have caught the exception
        raise tracer.refusal
    assignments = {
        name: tracer.get_value(tensor)
        for name, tensor in module.named_buffers()
        if name in buffers and tensor is not buffers[name]
    }
    program = Program(
        tracer.nodes,
        sources,
        state,
        tracer.constants,
        tracer.get_value(logits),
        assignments,
        tracer.inspected_buffers,
    )
    if created := sorted(dict(module.named_buffers()).keys() - buffers.keys()):
        raise UnpackableError(f"its forward creates the buffer '{created[0]}'")
    if changed := sorted(program.changed_buffers - buffers.keys()):
        raise UnpackableError(f"its forward changes the parameter '{changed[0]}'")
    if changed := sorted(program.changed_buffers & program.inspected_buffers):
        raise UnpackableError(f"its forward reads the changing buffer '{changed[0]}' in Python")
    if any(value.storage.is_mutated for value in program.constants):
        raise UnpackableError("its forward changes a tensor that is not a registered buffer")
    return program, logits


class Tracer(TorchFunctionMode):
    """Sees every PyTorch call of a forward pass, and keeps each as a `Node`."""

    def __init__(self, streams: RandomStreams, keep_graph: bool) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.constants: dict[Value, Tensor] = {}
        self.inspected_buffers: frozenset[str] = frozenset()
        self.refusal: UnpackableError | None = None
        self.is_paused, self._autocast_depth = False, _get_autocast_depth()
        self._streams, self._dtype = streams, torch.float32
        self._values, self._storages = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # The innermost hooks win, so these also switch off activation checkpointing.
        save = Tensor.detach if keep_graph else lambda tensor: None
        self._saving = torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self.is_paused or get_function_name(function) in METADATA:
            return function(*arguments, **keywords)
        try:
            if isinstance(target := keywords.get("out"), Tensor):  # vmap has no `out` forms
                others = {key: value for key, value in keywords.items() if key != "out"}
                return self.record(
                    Tensor.copy_, target, self.record(function, *arguments, **others)
                )
            if function in DECOMPOSITIONS:
                with self:
                    result = DECOMPOSITIONS[function](self, *arguments, **keywords)
                if result is not NotImplemented:
                    return result
            return self.record(function, *arguments, **keywords)
        except UnpackableError as error:
            self.refusal = error
            raise

    def record(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call `function`, and record it as one node."""
        return self._record(function, arguments, keywords, lambda: function(*arguments, **keywords))

    def apply_dropout(self, x: Tensor, probability: float, inplace: bool = False) -> Tensor:
        def compute() -> Tensor:
            return self._streams.apply_dropout(x[None], probability)[0]

        result: Tensor = self._record(RandomStreams.apply_dropout, (x, probability), {}, compute)
        if inplace and self._can_rebind(x):
            with self._pause():
                self._values[x.copy_(result)] = self._values[result]
                self._storages[x.untyped_storage()] = self._values[x].storage
            return x
        return x.copy_(result) if inplace else result

    def draw_uniform(self, shape: Sequence[int]) -> Tensor:
        def compute() -> Tensor:
            return self._streams.draw_uniform(*arguments)[0]

        arguments = tuple(shape), self._dtype
        result: Tensor = self._record(RandomStreams.draw_uniform, arguments, {}, compute)
        return result

    def mark_mutated(self, *tensors: Tensor | None) -> None:
        for tensor in iterate_leaves(tensors, Tensor):
            self.get_value(tensor).storage.is_mutated = True

    def add_source(self, tensor: Tensor, storage: Storage, name: str | None = None) -> Value:
        """Register a tensor that no node computes."""
        with self._pause():
            if tensor.dtype == torch.float64 and name:
                self._dtype = torch.float64
            self._storages[tensor.untyped_storage()] = storage
            storage.alias_count += 1
            self._values[tensor] = value = Value(tensor.shape, tensor.dtype, storage, name=name)
        return value

    def get_value(self, tensor: Tensor) -> Value:
        with self._pause():
            if isinstance(tensor.grad_fn, BackwardCFunction):
                raise UnpackableError("it calls an autograd.Function through an alias of `apply`")
            if tensor not in self._values:
                is_computed = tensor.requires_grad and not tensor.is_leaf
                if is_computed or tensor.untyped_storage() in self._storages:
                    raise UnpackableError("its forward computes a tensor outside PyTorch's API")
                self.constants[self.add_source(tensor, Storage(is_external=True))] = tensor.detach()
        value: Value = self._values[tensor]
        return value

    def _record(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        compute: Callable[[], Any],
    ) -> Any:
        with self._pause():
            name, tensors = (
                get_function_name(function),
                [*iterate_leaves((arguments, keywords), Tensor)],
            )
            if any(iterate_leaves((arguments, keywords), torch.Generator)):
                raise UnpackableError(f"its forward passes `{name}` a generator")
            symbolic = map_leaves(self.get_value, (arguments, keywords), Tensor)
            node = Node(function, symbolic[0], symbolic[1], [], torch.is_grad_enabled())
            node.is_full_precision = _get_autocast_depth() > self._autocast_depth
            versions = [tensor._version for tensor in tensors]
            with self._saving:
                result = compute()
            if function is apply_autograd_function:  # it may return a view of its argument
                result = map_leaves(Tensor.clone, result, Tensor)
            mutated = [t for t, old in zip(tensors, versions, strict=True) if t._version != old]
            outputs = list(iterate_leaves(result, Tensor))
            sources = [value.storage for value in node.inputs]
            node.is_random = function in (RandomStreams.apply_dropout, RandomStreams.draw_uniform)
            is_variable = node.is_random or any(source.is_variable for source in sources)
            buffer_names = frozenset[str]().union(*(source.buffer_names for source in sources))
            if mutated and not self._remove_mutation(node, name, mutated[0]):
                for tensor in mutated:
                    storage = self._values[tensor].storage
                    storage.is_mutated, storage.is_variable = True, is_variable
                    storage.buffer_names = buffer_names
                self.nodes.append(node)
            elif not outputs:
                if is_variable and name != "type":  # without arguments, it returns a string
                    raise UnpackableError(_describe_read(name))
                self.inspected_buffers |= buffer_names
            elif mutated or _is_upcast(node) or not any(result is tensor for tensor in tensors):
                for tensor in outputs:
                    memory = tensor.untyped_storage()
                    if mutated or memory not in self._storages:
                        self._storages[memory] = Storage(is_variable, buffer_names)
                    storage = self._storages[memory]
                    value = Value(tensor.shape, tensor.dtype, storage, storage in sources)
                    storage.alias_count += bool(mutated) or tensor not in self._values
                    self._values[tensor] = value
                    node.outputs.append(value)
                self.nodes.append(node)
            return result

    def _can_rebind(self, tensor: Tensor) -> bool:
        """Whether a change of `tensor` can be seen only through that same Python object."""
        storage = self.get_value(tensor).storage
        is_private = storage.alias_count == 1 and not (storage.is_external or storage.is_mutated)
        return is_private and torch.is_grad_enabled()

    def _remove_mutation(self, node: Node, name: str, target: Tensor) -> bool:
        """Make an in-place `node` return a new value instead, if nothing else can tell."""
        if not self._can_rebind(target):
            return False
        if node.keywords.get("inplace"):
            node.keywords["inplace"] = False
        elif name in HAVE_OUT_OF_PLACE_FORMS:
            node.function = getattr(Tensor, name[:-1])
        else:
            return False
        return True

    @contextmanager
    def _pause(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused


def _is_upcast(node: Node) -> bool:
    """Whether the call asks for float32: nothing in a trace, but much under mixed precision."""
    if node.function not in (Tensor.float, Tensor.to) or node.inputs[0].storage.is_external:
        return False
    return node.function is Tensor.float or torch.float32 in (
        *node.arguments,
        *node.keywords.values(),
    )


def _get_autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _describe_read(function_name: str) -> str:
    if function_name in ("register_hook", "grad_fn", "retain_grad"):
        return "it has a hook on the backward pass"
    return f"its forward reads a tensor's value in Python (`{function_name}`)"


@contextmanager
def _intercept_hidden_calls(tracer: Tracer) -> Iterator[None]:
    """Show the tracer each `autograd.Function`, and keep libraries off their shortcuts.

    Attention has a fused inference path, and transformers inspects masks unless it is compiled.
    """
    thread = threading.get_ident()

    def apply(function_class: Any, *arguments: Any) -> Any:
        if tracer.is_paused or threading.get_ident() != thread:
            return apply_autograd_function(function_class, *arguments)
        if function_class is CheckpointFunction:
            return arguments[0](*arguments[2:])
        return tracer.record(apply_autograd_function, function_class, *arguments)

    with _TRACING_LOCK, warnings.catch_warnings(action="ignore"):
        had_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        is_compiling = torch.compiler.is_compiling
        torch.compiler.is_compiling = lambda: threading.get_ident() == thread or is_compiling()
        setattr(Function, "apply", classmethod(apply))  # noqa: B010
        try:
            yield
        finally:
            setattr(Function, "apply", _APPLY)  # noqa: B010
            torch.compiler.is_compiling = is_compiling
            torch.backends.mha.set_fastpath_enabled(had_fast_path)


@contextmanager
def _forbid_global_draws(device: torch.device) -> Iterator[None]:
    """A draw from a global generator would be frozen into the program, or shared by members."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])

    def get_states() -> list[Any]:
        torch_states = [generator.get_state().numpy().tobytes() for generator in generators]
        numpy_state: Any = np.random.get_state()
        return [torch_states, random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]]

    before = get_states()
    yield
    if get_states() != before:
        raise UnpackableError("its forward draws random numbers in a way that has no packed form")
