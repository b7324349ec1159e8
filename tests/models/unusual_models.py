"""Students for scikit-learn's digits that use the less common features of PyTorch."""

import random
import warnings
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fednbo import Architecture, Method, Need, SourceStage


class Wrapped(nn.Module):
    """A perceptron whose logits `wrap` packages. Its auxiliary head is the last `nn.Linear`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Flatten(), nn.Linear(64, 32))
        self.block = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
        self.head, self.auxiliary = nn.Linear(32, 10), nn.Linear(32, 10)

    def forward(self, inputs):
        hidden = self.run_block(self.stem(inputs))
        return self.wrap(self.head(hidden), self.auxiliary(hidden))

    def run_block(self, hidden):
        return self.block(hidden)

    def wrap(self, logits, auxiliary):
        return logits


class TupleOutput(Wrapped):
    def wrap(self, logits, auxiliary):
        return logits, auxiliary


class TrainingTupleOutput(Wrapped):
    def wrap(self, logits, auxiliary):
        return (logits, auxiliary) if self.training else logits


class ObjectOutput(Wrapped):
    def wrap(self, logits, auxiliary):
        return SimpleNamespace(auxiliary=auxiliary, logits=logits)


class MappingOutput(Wrapped):
    def wrap(self, logits, auxiliary):
        return {"auxiliary": auxiliary, "logits": logits}


class Checkpointed(Wrapped):
    use_reentrant = False

    def run_block(self, hidden):
        if not torch.is_grad_enabled():
            return self.block(hidden)
        return checkpoint(self.block, hidden, use_reentrant=self.use_reentrant)


class ReentrantCheckpointed(Checkpointed):
    use_reentrant = True


class Tokens(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(17, 2, sparse=sparse), nn.Linear(128, 10)

    def forward(self, inputs):
        return self.head(self.embedding((16 * inputs).long().clamp(0, 16)).flatten(1))


def build_lazy(shape=None, outputs=10):
    layers = nn.Flatten(), nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.ReLU()
    return nn.Sequential(*layers, nn.LazyLinear(outputs))


class LazyAuxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = build_lazy(), build_lazy()

    def forward(self, inputs):
        logits = self.main(inputs)
        return (logits, self.auxiliary(inputs)) if self.training else logits


class CreatedInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(64, 32), None

    def forward(self, inputs):
        hidden = self.stem(inputs.flatten(1)).relu()
        if self.head is None:
            self.head = nn.Linear(hidden.shape[1], 10)
        return self.head(hidden)


class LazyArchitecture(Architecture):
    def build(self, example, outputs):
        return build_lazy(outputs=outputs)


def build_weight_norm():
    with warnings.catch_warnings(action="ignore"):  # deprecated, and still in many models
        hidden = nn.utils.weight_norm(nn.Linear(64, 32))
    return nn.Sequential(nn.Flatten(), hidden, nn.ReLU(), nn.Linear(32, 10))


class ExtraState(Wrapped):
    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        pass


def build_complex(shape, outputs):
    model = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), outputs))
    model.phase = nn.Parameter(torch.ones(3, dtype=torch.complex64))
    return model


def build_gradient_hook():
    model = Wrapped()
    model.head.weight.register_hook(torch.zeros_like)
    return model


def build_accumulation_hook():
    model = Wrapped()
    model.head.weight.register_post_accumulate_grad_hook(lambda weight: None)
    return model


def build_hook_for_real_rows(shape, outputs):
    assert shape == (1, 8, 8)
    return build_gradient_hook()


class Closure(Wrapped):
    def __init__(self):
        super().__init__()
        self.run_block = lambda hidden: self.block(hidden)


class PlainList(Wrapped):
    def __init__(self):
        super().__init__()
        self.weights = [self.block[0].weight]

    def run_block(self, hidden):
        return hidden @ self.weights[0]


class UnusedLazy(Wrapped):
    def __init__(self):
        super().__init__()
        self.unused = nn.LazyLinear(3)


def draw_noise(shape):
    """From each of the three global generators."""
    return torch.randn(shape) + torch.tensor(np.random.randn(*shape)).float() * random.random()


class NoisyStage(SourceStage):
    fixed_architecture = False

    def run(self, source):
        return {"noise": draw_noise((10, 64))}


class Noisy(Method):
    """Draws as it yields, after `compile` has returned its generator."""

    needs = frozenset()
    per_client = True

    def compile(self, given):
        for _ in given.clients:
            model = deepcopy(given.model)
            for parameter in model.parameters():
                parameter.data += draw_noise(parameter.shape)
            yield model


class NoisySource(Method):
    needs = frozenset({Need.SOURCE_STAGE})
    per_client = False
    source: NoisyStage = NoisyStage()

    def compile(self, given):
        model = deepcopy(given.model)
        model[1].weight.data = given.left_behind["noise"] + draw_noise((10, 64))
        yield model
