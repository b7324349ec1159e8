"""Small models and made-up clients, and a plain PyTorch loop to compare the engine with."""

from copy import deepcopy
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fednbo.training import Anchors, Answered, Engine, Member, Rows, train

CLASSES = 4
EXACT = Engine(device="cpu", precision="float64")
VECTOR, SERIES, IMAGE = (6,), (2, 12), (1, 8, 8)


class Wrapped(nn.Module):
    """A user's own forward, over the given layers."""

    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, x):
        return self.run(self, x, *self.layers)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Centred(nn.Module):
    """Assigns its buffer instead of changing it in place."""

    def __init__(self, momentum=0.5):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.centre = self.centre.lerp(x.mean(0), self.momentum)
        return x - self.centre


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.steps += 1
        return x


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 40), *middle, nn.Linear(40, CLASSES))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 3, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(12, 5), nn.ReLU(), nn.Linear(5, CLASSES)),
    )


def residual():
    def run(_, x, stem, convolution, norm, head):
        x = functional.max_pool2d(functional.relu(stem(x), inplace=True), 2)
        x = x.add(norm(convolution(x))).relu() * x.mean((2, 3), keepdim=True).sigmoid()
        return head(x.view(x.size(0), -1))

    stem = nn.Conv2d(1, 4, (3, 2), stride=(1, 2), padding=(1, 0), bias=False)
    convolution = nn.Conv2d(4, 4, 3, padding="same", groups=2)
    return Wrapped(run, stem, convolution, nn.GroupNorm(2, 4), nn.Linear(32, CLASSES))


def temporal():
    return nn.Sequential(
        *(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(4, 5, 2, dilation=2), nn.AdaptiveAvgPool1d(1), nn.Flatten()),
        nn.Linear(5, CLASSES),
    )


def batch_normed():
    return nn.Sequential(
        *(nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, CLASSES)),
    )


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6), nn.Linear(6, CLASSES))
    model[2].weight = model[0].weight
    return model


def frozen():
    backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.ReLU())
    return nn.Sequential(backbone.requires_grad_(False), nn.Linear(8, CLASSES))


def hooked():
    model = mlp(nn.ReLU())
    model[0].register_forward_hook(lambda module, inputs, output: output * 3)
    return model


def aliased():
    def run(_, x, first, second, head):
        x = kept = first(x)
        x += second(x.tanh())
        return head(x + kept)

    return Wrapped(run, nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, CLASSES))


def head_after(run, *layers):
    return Wrapped(lambda *args: args[-1](run(*args[:-1])), *layers, nn.Linear(6, CLASSES))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.save_for_backward(x)
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient * ctx.saved_tensors[0].cos(), None


reverse_gradient = ReverseGradient.apply


class Positioned(nn.Module):
    """Bare parameters, a class token, a causal mask in a buffer, and a transformer encoder."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.token, self.position = (
            nn.Parameter(torch.zeros(1, 1, 12)),
            nn.Parameter(torch.randn(3, 12)),
        )
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
        layer = nn.TransformerEncoderLayer(12, 2, 8, dropout, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(12, CLASSES)

    def forward(self, x):
        x = torch.cat([x, self.token.expand(len(x), -1, -1)], 1) + self.position
        return self.head(self.encoder(x, self.mask)[:, -1]) / self.temperature


class Annealed(nn.Module):
    """Counts its calls in Python, and changes behaviour only after several."""

    def __init__(self):
        super().__init__()
        self.call_count = 0

    def forward(self, x):
        self.call_count += self.training
        return x if self.call_count < 3 else 2 * x


class Remembering(nn.Module):
    """Carries a tensor from call to call outside its buffers."""

    previous = 0

    def forward(self, x):
        x, self.previous = x + self.previous, x.detach().mean()
        return x


def cross_attention():
    def run(_, x, attention, head):
        keys = x.unflatten(2, (4, 3)).flatten(1, 2).transpose(0, 1)
        is_padding = (keys[..., 0].T > 0.5).index_fill(1, torch.tensor([0], device=x.device), False)
        output, weights = attention(x.transpose(0, 1), keys, keys, key_padding_mask=is_padding)
        return head(output.mean(0)) * weights.amax((1, 2))[:, None]

    return Wrapped(run, nn.MultiheadAttention(12, 3, kdim=3, vdim=3), nn.Linear(12, CLASSES))


def tokens():
    def run(_, x, embedding, bag, head):
        words = (x.abs() * 3).long().clamp(max=4)
        return head(embedding(words).mean(1) + bag(words))

    bag = nn.EmbeddingBag(5, 6, padding_idx=1)
    return Wrapped(run, nn.Embedding(5, 6, padding_idx=0), bag, nn.Linear(6, CLASSES))


def recurrent(layer):
    def run(_, x, network, head):
        output, final = network(x if network.batch_first else x.transpose(0, 1))
        final = final[1] if isinstance(final, tuple) else final
        return head(output.mean(int(network.batch_first))[:, :4] + final.sum(0)[:, :4])

    return Wrapped(run, layer, nn.Linear(4, CLASSES))


def checkpointed(reentrant, branches=False):
    def run(_, x, stem, block, head):
        hidden = checkpoint(block, stem(x), use_reentrant=reentrant)
        return head(hidden if not branches or x.isfinite().all() else -hidden)

    block = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6), nn.Tanh())
    return Wrapped(run, nn.Linear(6, 6), block, nn.Linear(6, CLASSES))


def auxiliary():
    def run(self, x, main, side):
        return (main(x), side(x)) if self.training else main(x)

    return Wrapped(run, nn.Linear(6, CLASSES), nn.Linear(6, 2))


def towers():
    def run(_, x, left, right, head):
        return head(torch.cat([left(x[:, :2]), right(x[:, [2, 5, 3]])], 1).relu())

    return Wrapped(run, nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(6, CLASSES))


def filled():
    def run(_, x, first):
        result = x.new_zeros(len(x), 6)
        result[:, :3] = first(x)
        result[:, 2:].add_(x[:, :4]).tanh_()
        return result

    return head_after(run, nn.Linear(6, 3))


def inverted_residual():
    """A late block of a pretrained network: its BatchNorm is frozen, and its convolutions learn."""

    def run(_, x, stem, block, gate, project, head):
        x = stem(x)
        hidden = block(x)
        hidden = hidden * gate(hidden.mean((2, 3), keepdim=True))
        return head((x + project(hidden)).mean((2, 3)))

    def make_norm(channels):
        norm = nn.BatchNorm2d(channels).requires_grad_(False)
        for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            tensor.uniform_(0.5, 1.5)
        return norm

    block = nn.Sequential(
        *(nn.Conv2d(8, 16, 1, bias=False), make_norm(16), nn.SiLU(inplace=True)),
        *(nn.Conv2d(16, 16, 5, padding=2, groups=16), make_norm(16), nn.Hardswish()),
    )
    gate = nn.Sequential(nn.Conv2d(16, 4, 1), nn.ReLU(), nn.Conv2d(4, 16, 1), nn.Hardsigmoid())
    stem = nn.Conv2d(1, 8, 3, 2).requires_grad_(False)
    return Wrapped(run, stem, block, gate, nn.Conv2d(16, 8, 1), nn.Linear(8, CLASSES))


def wide_depthwise():
    depthwise = nn.Conv2d(8, 8, (2, 19), stride=(1, 2), padding=(0, 9), groups=8)
    return nn.Sequential(nn.Conv2d(1, 8, 1), depthwise, nn.Flatten(), nn.Linear(224, CLASSES))


def upsampled():
    return nn.Sequential(
        *(nn.Conv2d(1, 3, 3, 2, 1, padding_mode="reflect"), nn.InstanceNorm2d(3, affine=True)),
        *(nn.PReLU(3), nn.ConvTranspose2d(3, 2, 2, 2), nn.Upsample(scale_factor=0.5)),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, CLASSES)),
    )


def encoder_layer():
    layer = nn.TransformerEncoderLayer(12, 2, 8, 0.2)  # with the positions as its first axis
    return Wrapped(
        lambda _, x, f, head: head(f(x.transpose(0, 1)).mean(0)), layer, nn.Linear(12, CLASSES)
    )


def stochastic_depth():
    def run(self, x, branch):
        keep = x.new_empty(len(x), 1).bernoulli_(0.7).div_(0.7) if self.training else 1
        return x + keep * branch(x)

    return head_after(run, nn.Linear(6, 6))


def long_attention():
    def run(_, x, expand):
        tokens = expand(x).view(len(x), 2, 40, 3)
        output = functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        return output.mean(2).flatten(1)

    return head_after(run, nn.Linear(6, 240))


class MaxNormLinear(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        return super().forward(x)


def weight_average():
    def run(_, x, online, average):
        average.weight.data.lerp_(online.weight.data, 0.1)
        return online(x) + average(x)

    online = nn.Linear(6, CLASSES)
    return Wrapped(run, online, deepcopy(online).requires_grad_(False))


def backward_hooked():
    model = mlp(nn.ReLU())
    model[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0].sign(),))
    return model


parametrized = nn.utils.parametrizations
PACKED = {
    "linear": (lambda: nn.Linear(6, CLASSES), VECTOR),
    "mlp": (lambda: mlp(nn.ReLU()), VECTOR),
    "pixels": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, CLASSES, bias=False)), IMAGE),
    "layer-norm": (lambda: mlp(nn.LayerNorm(40), nn.GELU()), VECTOR),
    "norm-first": (lambda: nn.Sequential(nn.GroupNorm(2, 6), mlp(nn.ELU(inplace=True))), VECTOR),
    "unused": (lambda: head_after(lambda _, x, spare: x, nn.Linear(2, 2)), VECTOR),
    "cnn": (cnn, IMAGE),
    "residual": (residual, IMAGE),
    "temporal": (temporal, SERIES),
    "batch-norm": (batch_normed, IMAGE),
    "tied": (tied, VECTOR),
    "frozen": (frozen, VECTOR),
    "hook": (hooked, VECTOR),
    "subclass": (lambda: Doubled(6, CLASSES), VECTOR),
    "mode": (lambda: head_after(lambda self, x: 2 * x if self.training else x), VECTOR),
    "mixes-rows": (lambda: head_after(lambda _, x: x - x.mean(0, keepdim=True)), VECTOR),
    "mixes-channels": (lambda: head_after(lambda _, x: x.softmax(1)), VECTOR),
    "aliased": (aliased, VECTOR),
    "in-place": (lambda: head_after(lambda _, x: x.mul_(2)), VECTOR),
    "filled": (filled, VECTOR),
    "buffer": (lambda: nn.Sequential(Centred(), mlp()), VECTOR),
    "counter": (lambda: mlp(Counting()), VECTOR),
    "gru": (lambda: recurrent(nn.GRU(12, 6, batch_first=True)), SERIES),
    "lstm": (lambda: recurrent(nn.LSTM(12, 5, 2, bidirectional=True, proj_size=3)), SERIES),
    "elman": (lambda: recurrent(nn.RNN(12, 4, bias=False, nonlinearity="relu")), SERIES),
    "transformer": (Positioned, SERIES),
    "cross-attention": (cross_attention, SERIES),
    "tokens": (tokens, VECTOR),
    "vector-batch-norm": (lambda: mlp(nn.BatchNorm1d(40)), VECTOR),
    "slow-average": (lambda: nn.Sequential(Centred(0.001), mlp()), VECTOR),
    "spectral-norm": (lambda: parametrized.spectral_norm(nn.Linear(6, CLASSES)), VECTOR),
    "lstm-cell": (
        lambda: head_after(lambda _, x, cell: cell(x, cell(x))[0], nn.LSTMCell(6, 6)),
        VECTOR,
    ),
    "long-attention": (long_attention, VECTOR),
    "bag": (
        lambda: head_after(lambda _, x, e: e((x > 0).long()).mean(dim=1), nn.Embedding(2, 6)),
        VECTOR,
    ),
    "wide-depthwise": (wide_depthwise, IMAGE),
    "towers": (towers, VECTOR),
    "inverted-residual": (inverted_residual, IMAGE),
    "upsampled": (upsampled, IMAGE),
    "weight-norm": (lambda: parametrized.weight_norm(nn.Linear(6, CLASSES)), VECTOR),
    "checkpoint": (lambda: checkpointed(False), VECTOR),
    "reentrant-checkpoint": (lambda: checkpointed(True), VECTOR),
    "auxiliary": (auxiliary, VECTOR),
    "autograd-function": (
        lambda: head_after(lambda _, x, f: ReverseGradient.apply(f(x), 0.5), nn.Linear(6, 6)),
        VECTOR,
    ),
}
UNPACKED = {
    "branch": (lambda: head_after(lambda _, x: x if x.sum() > 0 else -x), VECTOR),
    "selection": (lambda: head_after(lambda _, x: x - x[x > 0].mean()), VECTOR),
    "cumulative": (lambda: mlp(nn.ReLU(), nn.BatchNorm1d(40, momentum=None)), VECTOR),
    "python-counter": (lambda: mlp(Annealed()), VECTOR),
    "python-tensor": (lambda: mlp(Remembering()), VECTOR),
    "max-norm": (lambda: MaxNormLinear(6, CLASSES), VECTOR),
    "weight-average": (weight_average, VECTOR),
    "backward-hook": (backward_hooked, VECTOR),
    "branching-checkpoint": (lambda: checkpointed(False, branches=True), VECTOR),
    "branching-reentrant-checkpoint": (lambda: checkpointed(True, branches=True), VECTOR),
    "aliased-function": (
        lambda: head_after(lambda _, x, f: reverse_gradient(f(x), 0.5), nn.Linear(6, 6)),
        VECTOR,
    ),
}
RANDOM = {
    "dropout": (lambda: mlp(nn.Dropout(0.3, inplace=True), nn.ReLU()), VECTOR),
    "attention": (encoder_layer, SERIES),
    "recurrent-dropout": (lambda: recurrent(nn.GRU(12, 4, 2, dropout=0.5)), SERIES),
    "channel-dropout": (lambda: nn.Sequential(nn.Dropout2d(0.3), cnn()), IMAGE),
    "alpha-dropout": (lambda: mlp(nn.SELU(), nn.AlphaDropout(0.2)), VECTOR),
    "stochastic-depth": (stochastic_depth, VECTOR),
    "noise": (
        lambda: head_after(
            lambda _, x: x + torch.randn_like(x) * torch.rand(len(x), 1, device=x.device)
        ),
        VECTOR,
    ),
}


def build(factory, dtype=torch.float64):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return factory().to(dtype)


def rows(count, shape, seed, heads=1):
    random = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, *shape, generator=random).double()
    scores = inputs.flatten(1)[:, :CLASSES].unflatten(1, (heads, -1))
    return Rows(inputs, scores.argmax(2))


def answered(count, shape, seed, heads=1):
    inputs = rows(count, shape, seed).inputs
    return Answered(inputs, 3 * inputs.flatten(1)[:, :CLASSES].unflatten(1, (heads, -1)))


def anchors(shape, count=9, heads=1):
    return Anchors(answered(count, shape, 100, heads), answered(11, shape, 101, heads), seed=5)


def members(shape, heads=1):
    """Ragged local and joint members, and pure KD."""
    plans = [(3, 0), (20, 0), (3, 0.1), (7, 10), (20, 1), (0, 1), (0, 2)]
    return [
        Member(f"m{i}", i, 0.01 * (1 + i % 2), rows(n, shape, i, heads) if n else None, kd_weight)
        for i, (n, kd_weight) in enumerate(plans)
    ]


def weights_of(*arguments, **options):
    return {one.name: one.weights for one in train(*arguments, **options)}


def plain_loop(model, member, recipe, public=None, rate_at=lambda step: 1):
    """Full batches only, so that no random order has to be shared with the engine."""
    model = deepcopy(model).train()
    model.load_state_dict(member.weights or model.state_dict())
    for part in model.modules():
        if list(part.parameters()) and not any(p.requires_grad for p in part.parameters()):
            part.eval()
    make = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.SGD
    make = partial(make, momentum=recipe.momentum) if recipe.momentum else make
    optimizer = make(model.parameters(), member.rate, weight_decay=recipe.weight_decay)
    parts = [part for part in (public.fit if member.kd_weight else None, member.fit) if part]
    for step in range(recipe.steps):
        logits, loss = model(torch.cat([part.inputs for part in parts])), 0
        logits = logits[0] if isinstance(logits, tuple) else logits
        if member.kd_weight:
            teacher = (public.fit.responses / recipe.temperature).softmax(2).flatten(0, 1)
            student = logits[: len(public.fit)].reshape(teacher.shape) / recipe.temperature
            kl = functional.kl_div(student.log_softmax(1), teacher, reduction="batchmean")
            loss += member.kd_weight * recipe.temperature**2 * kl
        if member.fit:
            count, heads = member.fit.labels.shape
            scores = logits[-count:].reshape(count, heads, -1)
            for own, labels in zip(scores.unbind(1), member.fit.labels.T, strict=True):
                sizes = labels.bincount(minlength=own.shape[1]).clamp(min=1).double()
                weight = 1 / sizes if recipe.balanced else None
                loss += functional.cross_entropy(own, labels, weight) / heads
        optimizer.param_groups[0]["lr"] = member.rate * rate_at(step)
        optimizer.zero_grad()
        loss.backward()
        if recipe.momentum:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimizer.step()
    return model.state_dict()
