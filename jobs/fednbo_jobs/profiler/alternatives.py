"""What one would write in PyTorch without FedNBO: a loop, torch.func.vmap and torch.compile."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import partial
from itertools import count, islice, repeat
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from fednbo.models.pretrained import LateBlocks
from fednbo.training import Inputs, Weights
from fednbo.training.inputs import each, join, take, tensors_of
from fednbo_jobs.profiler.workloads import (
    LEARNING_RATE,
    TEMPERATURE,
    WEIGHT_DECAY,
    Problem,
    Trainer,
)

logger = logging.getLogger(__name__)

Step = Callable[[Tensor], None]  # takes the indices of a batch of anchors


class Layout(NamedTuple):
    """How an alternative arranges a pack."""

    pack_size: int  # a pack of one calls the model directly, without vmap
    # The anchors take a forward pass of their own, unbatched, instead of joining each member's
    # rows. The first layer is then one matrix product for the whole pack.
    shares_anchors: bool = False


def build_loop_trainer(problem: Problem) -> Trainer:
    """Train one eager model after another, with the default AdamW."""
    targets = compute_targets(problem)

    def train_member(index: int, step_count: int) -> Weights:
        model, inputs = deepcopy(problem.model), take(problem.inputs, index)
        labels = problem.labels[index]
        learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(learned, lr=LEARNING_RATE)
        for batch in sample_batches(problem, step_count):
            if problem.anchor_batch:
                logits = model(join([_select_rows(problem.anchors, batch), inputs]))
                anchor_logits, fit_logits = logits.split([len(batch), len(labels)])
                loss = F.cross_entropy(fit_logits, labels) + TEMPERATURE**2 * F.cross_entropy(
                    anchor_logits / TEMPERATURE, targets.index_select(0, batch)
                )
            else:
                loss = F.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return model.state_dict()

    return lambda step_count: iter(
        [train_member(index, step_count) for index in range(problem.member_count)]
    )


def build_vmap_trainer(problem: Problem, layout: Layout) -> Trainer:
    """Train one pack with vmap, autograd and fused AdamW. On a GPU the step is a CUDA graph."""
    pack = _Pack(problem, layout)
    learned = [weight.requires_grad_() for weight in pack.weights.values()]
    on_gpu = problem.device.type == "cuda"
    optimizer = torch.optim.AdamW(learned, lr=LEARNING_RATE, fused=True, capturable=on_gpu)

    def take_step(batch: Tensor) -> None:
        optimizer.zero_grad()
        anchors, targets = pack.select_batch(batch)
        if pack.differentiates_anchors:
            anchors = each(Tensor.requires_grad_, anchors)
        pack.compute_loss(pack.weights, pack.buffers, anchors, targets).backward(inputs=learned)
        optimizer.step()

    step = pack.prepare_step(take_step)

    def train(step_count: int) -> Iterator[Weights]:
        state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        return pack.train(step, step_count, state)

    return train


def build_compiled_trainer(problem: Problem, layout: Layout) -> Trainer:
    """Train one pack whose whole step, AdamW included, is compiled (a CUDA graph on a GPU)."""
    torch.compiler.reset()  # each problem compiles `take_step` anew, and PyTorch allows 8 versions
    pack = _Pack(problem, layout)
    weights = list(pack.weights.values())
    means = [torch.zeros_like(weight) for weight in weights]
    squares = [torch.zeros_like(weight) for weight in weights]
    step_index = pack.targets.new_zeros(1)  # with no axis, PyTorch 2.11 compiles float64 into NaNs
    compile_graph = partial(torch.compile, fullgraph=True, dynamic=False)

    def apply_adamw(gradients: Iterable[Tensor]) -> None:
        step_index.add_(1)
        rate, scale = LEARNING_RATE / (1 - 0.9**step_index), (1 - 0.999**step_index).rsqrt()
        for weight, mean, square, gradient in zip(weights, means, squares, gradients, strict=True):
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient * gradient, 0.001)
            weight.mul_(1 - LEARNING_RATE * WEIGHT_DECAY)
            weight.sub_(rate * mean / (square.sqrt() * scale + 1e-8))

    compute_gradients = grad(pack.compute_loss, (0, 2) if pack.differentiates_anchors else (0,))

    @compile_graph
    def take_step(batch: Tensor) -> None:
        gradients = compute_gradients(pack.weights, pack.buffers, *pack.select_batch(batch))[0]
        apply_adamw(gradients.values())

    compiled_loss, compiled_adamw = compile_graph(pack.compute_loss), compile_graph(apply_adamw)

    def take_recurrent_step(batch: Tensor) -> None:
        """`grad` cannot trace an RNN, so the loss and the update compile separately."""
        leaves = {name: weight.detach().requires_grad_() for name, weight in pack.weights.items()}
        with torch._dynamo.config.patch(allow_rnn=True):
            loss = compiled_loss(leaves, pack.buffers, *pack.select_batch(batch))
        compiled_adamw(torch.autograd.grad(loss, list(leaves.values())))

    recurrent_layers = [layer for layer in pack.model.modules() if isinstance(layer, nn.RNNBase)]
    for layer in recurrent_layers:
        # It reads data pointers, which cannot be traced. The compiled RNN does not use cuDNN.
        layer.flatten_parameters = lambda: None  # type: ignore[method-assign]
    step = pack.prepare_step(take_recurrent_step if recurrent_layers else take_step)
    return lambda step_count: pack.train(step, step_count, [*means, *squares, step_index])


def get_compute_dtype(device: torch.device) -> torch.dtype | None:
    """Return the packed alternatives' dtype for activations. None keeps the model's."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


def compute_targets(problem: Problem) -> Tensor:
    """Compute the teacher's probabilities `[anchors, classes]` at the temperature."""
    return F.softmax(problem.responses / TEMPERATURE, -1)


def sample_batches(problem: Problem, step_count: int) -> Iterator[Tensor]:
    """Yield each step's anchor indices, shuffled in every epoch. Without anchors they are empty."""
    if not problem.anchor_batch:
        return repeat(problem.labels.new_empty(0), step_count)
    epochs = (torch.randperm(len(problem.responses), device=problem.device) for _ in count())
    batches = (batch for epoch in epochs for batch in epoch.split(problem.anchor_batch))
    return islice(batches, step_count)


def get_running_statistics(model: nn.Module) -> Weights:
    """Return the buffers that training updates: those of BatchNorm layers in training mode."""
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if isinstance(module, _BatchNorm) and module.training
        for name, buffer in module.named_buffers(prefix)
    }


class _Pack:
    """The stacked state and the loss of the first `layout.pack_size` members.

    Frozen parameters and constant buffers stay in the model, unstacked.
    """

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self.problem, self.layout = problem, layout
        self.dtype = get_compute_dtype(problem.device) or problem.responses.dtype
        # Casting the model is faster than autocast, which also misses convolutions under vmap.
        cast = problem.take_members(layout.pack_size).to(problem.device, self.dtype)
        self.model, self.anchors, self.inputs = cast.model, cast.anchors, cast.inputs
        self.labels, self.targets = cast.labels, compute_targets(problem)
        if isinstance(self.model, LateBlocks) and layout.pack_size > 1:
            self.model = _VmapLateBlocks(self.model.blocks, self.model.head)
        learned = {name: p for name, p in problem.model.named_parameters() if p.requires_grad}
        self.weights = self._stack(learned)
        self.buffers = self._stack(get_running_statistics(self.model))
        # `torch.matmul` makes the first layer one product for the whole pack only if the shared
        # anchors require a gradient. That gradient is never computed.
        self.differentiates_anchors = layout.shares_anchors and all(
            tensor.is_floating_point() for tensor in tensors_of(self.anchors)
        )

    def train(self, step: Step, step_count: int, state: Sequence[Tensor]) -> Iterator[Weights]:
        """Restore the initial weights, zero the optimiser's `state`, and take the steps."""
        initial, stacked = self.problem.model.state_dict(), self.weights | self.buffers
        with torch.no_grad():
            for name, tensor in stacked.items():
                tensor.copy_(initial[name])
            for tensor in state:
                tensor.zero_()
        with self._select_attention_backend():
            for batch in sample_batches(self.problem, step_count):
                step(batch)
        return (
            initial | {name: tensor[index].detach().clone() for name, tensor in stacked.items()}
            for index in range(self.layout.pack_size)
        )

    def prepare_step(self, step: Step) -> Step:
        """Return `step`, as a CUDA graph on a GPU."""
        if self.problem.device.type != "cuda":
            return step
        with self._select_attention_backend():
            return _capture_step(step, next(sample_batches(self.problem, 1)))

    def _select_attention_backend(self) -> AbstractContextManager[object]:
        """Under vmap, the fused attention kernels fail or loop over the members."""
        return sdpa_kernel(SDPBackend.MATH) if self.layout.pack_size > 1 else nullcontext()

    def select_batch(self, batch: Tensor) -> tuple[Inputs, Tensor]:
        return _select_rows(self.anchors, batch), self.targets.index_select(0, batch)

    def compute_loss(
        self, weights: Weights, buffers: Weights, anchors: Inputs, targets: Tensor
    ) -> Tensor:
        """The sum of the members' losses, less the teacher's entropy, which has no gradient."""
        tensors = {name: weight.to(self.dtype) for name, weight in weights.items()} | buffers
        # With a handful of classes, softmax is faster along an axis that is not the last.
        anchor_logits, fit_logits = (
            logits.mT.to(targets.dtype) for logits in self._compute_logits(tensors, anchors)
        )
        loss = F.cross_entropy(fit_logits, self.labels, reduction="sum") / self.labels.shape[1]
        if not self.problem.anchor_batch:
            return loss
        distillation = -(targets.T * F.log_softmax(anchor_logits / TEMPERATURE, 1)).sum()
        return loss + distillation * (TEMPERATURE**2 / len(targets))

    def _compute_logits(self, tensors: Weights, anchors: Inputs) -> Sequence[Tensor]:
        """The logits of the anchors and of the fit rows, each `[members, rows, classes]`."""

        def forward(member_tensors: Weights, inputs: Inputs) -> Tensor:
            logits: Tensor = functional_call(self.model, member_tensors, (inputs,))
            return logits

        def prepend_anchors(shared: Tensor, private: Tensor) -> Tensor:
            return torch.cat([shared.expand(len(private), *shared.shape), private], 1)

        forward_pack = vmap(forward, randomness="different")
        if self.layout.shares_anchors:
            anchor_logits = vmap(forward, (0, None), randomness="different")(tensors, anchors)
            return anchor_logits, forward_pack(tensors, self.inputs)
        inputs = self.inputs
        if self.problem.anchor_batch:
            inputs = each(prepend_anchors, anchors, inputs)
        if self.layout.pack_size > 1:
            logits: Tensor = forward_pack(tensors, inputs)
        else:  # without vmap, convolutions can have their channels last
            single = {name: _to_channels_last(value.squeeze(0)) for name, value in tensors.items()}
            logits = forward(single, take(inputs, 0))[None]
        return logits.tensor_split([logits.shape[1] - self.labels.shape[1]], 1)

    def _stack(self, tensors: Mapping[str, Tensor]) -> Weights:
        size = self.layout.pack_size
        return {
            name: tensor.detach().expand(size, *tensor.shape).clone()
            for name, tensor in tensors.items()
        }


class _VmapLateBlocks(LateBlocks):
    """Omits the conversion to channels last, which vmap does not implement."""

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.head(self.blocks(inputs["maps"]).mean((2, 3)))
        return logits


def _capture_step(step: Step, batch: Tensor) -> Step:
    """Return `step` as a CUDA graph, or unchanged if it synchronises, which a graph forbids."""
    static_batch, stream, graph = batch.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
        step(static_batch)  # initialises the libraries and the optimiser's state
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(static_batch)
        except RuntimeError as error:
            logger.warning("An alternative runs without a CUDA graph: %s", error)
            return step
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step(static_batch)

    def replay(batch: Tensor) -> None:
        static_batch.copy_(batch)
        graph.replay()

    return replay


def _select_rows(inputs: Inputs, indices: Tensor) -> Inputs:
    return each(lambda tensor: tensor.index_select(0, indices), inputs)


def _to_channels_last(weight: Tensor) -> Tensor:
    return weight.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight
