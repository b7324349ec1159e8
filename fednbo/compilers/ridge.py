"""A closed-form head on frozen features."""

from collections.abc import Iterable
from functools import partial

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from fednbo.compilers.base import Given, Method, Model, Need
from fednbo.errors import InputError
from fednbo.models.preparation import compute_probe_logits
from fednbo.training import Engine, Inputs, predict
from fednbo.training.copying import copy_model


class Ridge(Method):
    """Regresses the teacher's logit contrasts against the first class on the last layer's input.

    It chooses no checkpoint, so it fits on the validation anchors too.
    """

    needs = frozenset({Need.HANDOFF})
    per_client = False

    penalty: PositiveFloat = 1.0

    def compile(self, given: Given) -> Iterable[Model]:
        parts = [part for part in (given.anchors.fit, given.anchors.validation) if part]
        features = torch.cat([head_inputs(given.model, p.inputs, given.engine) for p in parts])
        logits = torch.cat([part.responses for part in parts])
        solution = solve_ridge(features, (logits - logits[..., :1]).flatten(1), self.penalty)
        yield replace_head(given.model, parts[0].inputs, solution[:-1].T, solution[-1])


def solve_ridge(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """[features + 1, targets], with the bias last. Solved in whichever dimension is smaller."""
    design = nn.functional.pad(features.double(), (0, 1), value=1.0)
    wide = design.shape[1] > design.shape[0]
    gram = design @ design.T if wide else design.T @ design
    gram.diagonal().add_(penalty)
    if wide:
        return design.T.mm(torch.linalg.solve(gram, targets.double()))
    return torch.as_tensor(torch.linalg.solve(gram, design.T @ targets.double()))


def find_head_name(model: nn.Module, inputs: Inputs) -> str:
    """Return the name of the `nn.Linear` whose output is the logits; an auxiliary head's is not.

    Raises:
        InputError: There is none, or it has no bias or a computed weight.
    """
    copy = copy_model(model).cpu().eval()
    calls: list[tuple[str, Tensor]] = []
    for name, layer in copy.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(partial(_record_call, calls, name))
    with torch.no_grad():
        logits = compute_probe_logits(copy, inputs)
    if calls and not (names := [name for name, output in calls if _is_equal(output, logits)]):
        raise InputError("Ridge needs a model whose logits come straight from its last nn.Linear.")
    if not calls or set(copy.get_submodule(names[-1]).state_dict()) != {"weight", "bias"}:
        raise InputError(
            "Ridge needs a model that ends in an nn.Linear with a bias, and without weight_norm "
            "or another parametrisation."
        )
    return names[-1]


def _record_call(
    calls: list[tuple[str, Tensor]], name: str, layer: nn.Module, arguments: object, output: Tensor
) -> None:
    calls.append((name, output.clone()))


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, atol=1e-4, equal_nan=True)


def head_inputs(model: nn.Module, inputs: Inputs, engine: Engine) -> Tensor:
    """What the model's last linear layer reads: [rows, features]."""
    backbone = copy_model(model)
    head = backbone.get_submodule(find_head_name(model, inputs))
    head.register_forward_hook(lambda layer, arguments, output: arguments[0])
    return predict(backbone, inputs, engine)


def replace_head(model: nn.Module, example: Inputs, weight: Tensor, bias: Tensor) -> nn.Module:
    """Return a copy of `model`, which reads rows like `example`, with this last linear layer."""
    copy = copy_model(model)
    head = copy.get_submodule(find_head_name(model, example))
    head.load_state_dict({"weight": weight, "bias": bias})
    return copy
