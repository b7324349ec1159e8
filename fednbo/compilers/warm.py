"""Local training that starts from a head already fitted to the newcomer's labels."""

from torch.nn import functional

from fednbo.compilers.base import Given
from fednbo.compilers.gradient import Local
from fednbo.compilers.ridge import find_head_name, head_inputs, solve_ridge
from fednbo.training import Rows, Weights

PENALTY = 1.0


class LocalFromRidge(Local):
    """For pretrained features: a few small steps from a random head would make a weak baseline."""

    @classmethod
    def start(cls, given: Given, fit: Rows) -> Weights:
        features = head_inputs(given.model, fit.inputs, given.engine)
        targets = 2.0 * functional.one_hot(fit.labels, len(given.schema.classes)).flatten(1) - 1
        solution = solve_ridge(features, targets, PENALTY).float()
        head = given.model.get_submodule(find_head_name(given.model, fit.inputs))
        names = {id(parameter): name for name, parameter in given.model.named_parameters()}
        return {
            names[id(head.weight)]: solution[:-1].T.contiguous(),
            names[id(head.bias)]: solution[-1],
        }
