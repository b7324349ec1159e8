"""FedTTA's core: a small network turns a model's logits into a loss that needs no labels."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fednbo.baselines.common import refuse_activation_checkpointing
from fednbo.compilers.base import as_trained
from fednbo.errors import InputError
from fednbo.hashing import stream_seed
from fednbo.schema import Schema
from fednbo.training import Inputs, Trained, Weights, count, get_logits
from fednbo.training.copying import copy_with_dense_gradients
from fednbo.training.inputs import batches, each
from fednbo.training.seeding import seed_global_generators
from fednbo_kernels.tracing import set_mode

HIDDEN = 32
DECAY = 1e-4
MOST_GRADIENT_NORM = 10.0


class Adapter(nn.Module):
    """The adaptation loss: the length of an MLP's outputs over a batch of logits."""

    batch: Tensor

    def __init__(self, outputs: int, batch: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Flatten()]
        for before in (outputs, HIDDEN, HIDDEN):
            layers += [nn.Linear(before, HIDDEN), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(HIDDEN, 1))
        self.register_buffer("batch", torch.tensor(batch))

    def forward(self, logits: Tensor) -> Tensor:
        # The length grows with the rows, so a short batch is scaled up to a full one.
        length: Tensor = self.layers(logits).norm()
        return length * self.batch.to(length.dtype).div(len(logits)).sqrt()


class _Hardsigmoid(nn.Module):
    """PyTorch's own, which MobileNetV3 uses, has no second derivative."""

    def forward(self, values: Tensor) -> Tensor:
        return functional.relu6(values + 3) / 6


class Learner(nn.Module):
    """A copy of `model` with a fresh adapter. Its logits are [rows, heads, classes]."""

    def __init__(self, model: nn.Module, schema: Schema, batch: int, seed: int) -> None:
        super().__init__()
        self.model = copy_with_dense_gradients(model)
        for name, part in list(self.model.named_modules()):
            if isinstance(part, nn.Hardsigmoid):
                self.model.set_submodule(name, _Hardsigmoid())
        self.shape = (len(schema.heads), len(schema.classes))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(stream_seed(seed, "adapter"))
            self.adapter = Adapter(math.prod(self.shape), batch)

    @property
    def learned(self) -> Weights:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def logits(self, inputs: Inputs, weights: Weights | None = None) -> Tensor:
        copy = each(torch.clone, inputs)  # a module may change its input in place
        output = get_logits(functional_call(self.model, weights or {}, (copy,)))
        return output.reshape(count(inputs), *self.shape)

    def before_and_after(self, inputs: Inputs, rate: float) -> tuple[Tensor, Tensor]:
        """The logits before and after one inner step, which gradients can pass through."""
        before, learned = self.logits(inputs), self.learned
        gradients = torch.autograd.grad(
            self.adapter(before), [*learned.values()], create_graph=True, materialize_grads=True
        )
        stepped = {
            name: torch.add(weight * (1 - rate * DECAY), gradient, alpha=-rate)
            for (name, weight), gradient in zip(learned.items(), gradients, strict=True)
        }
        # Running statistics belong to the unadapted model.
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        return before, self.logits(inputs, stepped | buffers)

    def adapting(self, inputs: Inputs, rate: float) -> Iterator[Tensor]:
        """Adapt the model in place, for ever. Yields the logits at step 0 and after each step."""
        self.eval()
        learned = [*self.learned.values()]
        optimizer = torch.optim.SGD(learned, rate, weight_decay=DECAY)
        parts = list(batches(inputs, int(self.adapter.batch)))
        while True:
            with torch.no_grad():
                logits = torch.cat([self.logits(part) for part in parts])
            yield logits
            optimizer.zero_grad()
            for part in parts:
                loss = self.adapter(self.logits(part)) * count(part) / len(logits)
                loss.backward(inputs=learned)
            nn.utils.clip_grad_norm_(learned, MOST_GRADIENT_NORM)
            optimizer.step()

    @contextmanager
    def differentiable(self, seed: int) -> Iterator[None]:
        """Training mode, dropout drawn from `seed`, and only kernels with a second derivative."""
        device = self.adapter.batch.device
        with ExitStack() as stack:
            stack.enter_context(seed_global_generators(seed, device))
            stack.enter_context(refuse_activation_checkpointing("FedTTA"))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if device.type == "cuda" and any(
                isinstance(part, nn.RNNBase) for part in self.modules()
            ):
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            set_mode(self.model, training=True)
            try:
                yield
            except RuntimeError as error:
                if "derivative for" not in str(error):
                    raise
                raise InputError(
                    f"FedTTA needs second derivatives, and in this model the {error}. "
                    "Replace that operation, or leave the policy out for this architecture."
                ) from None


def divergence(target: Tensor, logits: Tensor, temperature: float = 1.0) -> Tensor:
    """T² × KL(target ‖ logits), averaged over rows and heads."""
    wanted, found = ((one / temperature).log_softmax(-1) for one in (target, logits))
    terms = functional.kl_div(found, wanted, reduction="none", log_target=True)
    return temperature**2 * terms.sum(-1).mean()


def dual_loss(
    learner: Learner,
    inputs: Inputs,
    tables: Tensor,
    inner_rate: float,
    base_weight: float,
    temperature: float = 1.0,
) -> Tensor:
    """`tables` [rows, 2 × heads, classes] holds the base responses, then the adapted ones."""
    base, adapted = tables.chunk(2, dim=1)
    before, after = learner.before_and_after(inputs, inner_rate)
    unadapted = divergence(base, before, temperature)
    return divergence(adapted, after, temperature) + base_weight * unadapted


def entropy(logits: Tensor) -> float:
    return float(torch.special.entr(logits.softmax(-1)).sum(-1).mean())


def most_certain(
    learner: Learner, inputs: Inputs, rate: float, steps: int, patience: int
) -> Trained:
    """Adapt for up to `steps`, and keep the step with the lowest mean entropy, step 0 included."""
    lowest, kept_step, kept = math.inf, 0, {}
    for step, logits in enumerate(islice(learner.adapting(inputs, rate), steps + 1)):
        if (found := entropy(logits)) < lowest or step == 0:
            lowest, kept_step, kept = found, step, as_trained(learner.model).weights
        if step - kept_step >= patience:
            break
    return Trained(learner.model, kept, step=kept_step)
