"""Before a packed model trains on a GPU or in mixed precision, it must take one step correctly."""

import torch
from torch import Tensor, nn

from fednbo.engine_log import logger
from fednbo.training.feed import FitFeed, Table, anchor_batches, place_anchors
from fednbo.training.inputs import count, take
from fednbo.training.network import Network
from fednbo.training.pack import Pack
from fednbo.training.placement import Placement
from fednbo.training.spec import Anchors, Answered, Inputs, Member, Recipe, Rows, Weights

ROWS = 40  # of anchors and again of fit rows: more than one tile
TOLERANCE = 0.25  # bf16 rounding flips some ReLUs and pools; a broken kernel is out by far more

_passed: set[tuple[str, Placement]] = set()  # a worker trains the same few architectures all day


def prepare(model: nn.Module, sample: Inputs, placement: Placement) -> Network:
    """Return the fastest form of `model` that works in this placement.

    Packing is verified on the CPU in full precision. This checks what the placement adds.
    """
    network = Network(model, sample, placement)
    case = network.describe(), placement
    if (placement.device.type == "cpu" and placement.dtype == placement.master) or case in _passed:
        return network
    network.fast = False
    try:
        expected = take_trial_step(network, sample)
    except RuntimeError as error:
        if not network.packed or isinstance(error, torch.OutOfMemoryError):
            raise
        cause = str(error).partition("\n")[0]
        network.stop_packing(f"its packed form fails in {placement.dtype} ({cause})")
        return network
    network.fast = True
    if fault := find_fault(network, sample, expected):
        network.fast = False
        message = "FedNBO's kernels %s for %s, so it uses PyTorch's. Please report this."
        logger.warning(message, fault, network.describe())
    else:
        _passed.add(case)
    return network


def find_fault(network: Network, sample: Inputs, expected: tuple[Tensor, Tensor]) -> str | None:
    """Return None if a trial step has the `expected` gradients and descends as far."""
    try:
        actual = take_trial_step(network, sample)
    except Exception as error:  # Triton's compiler has exception types of its own
        return f"fail with {error!r}"
    return None if _agree(*actual, *expected) else "disagree with PyTorch"


def _agree(gradient: Tensor, change: Tensor, true_gradient: Tensor, true_change: Tensor) -> bool:
    if not (true_gradient.isfinite().all() and true_gradient.any(1).all()):
        return True  # the rows or the weights are at fault, and training will say so
    error = (gradient - true_gradient).norm(dim=1)
    # AdamW's first change is the gradient's sign, which is noise wherever the gradient is tiny.
    descent, true_descent = ((true_gradient * step).sum(1) for step in (change, true_change))
    return bool(
        (error <= TOLERANCE * true_gradient.norm(dim=1)).all()
        and ((descent - true_descent).abs() <= TOLERANCE * true_descent.abs()).all()
    )


def take_trial_step(network: Network, sample: Inputs) -> tuple[Tensor, Tensor]:
    """Return gradients and changes, each [members, weights], for random responses and labels.

    A fused update stores no gradient, so it is read from AdamW's first moment.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = take(sample, torch.arange(ROWS) % count(sample))
    responses = torch.randn(ROWS, 1, network.outputs, generator=generator)
    labels = torch.randint(network.outputs, (ROWS, 1), generator=generator)
    row_counts = ROWS, ROWS - 3 * network.tolerates_padding
    fits = [Rows(take(inputs, slice(row_count)), labels[:row_count]) for row_count in row_counts]
    members = [Member("", 0, 1e-3, kd_weight=1), Member("", 1, 3e-3, kd_weight=4)]
    recipe, placement = Recipe(steps=1, fit_batch=ROWS), network.input_placement
    anchors = place_anchors(Anchors(Answered(inputs, responses), None, 0), placement)
    feed = FitFeed(Table(fits, False, placement), [0, 1], [0, 1], recipe, ROWS)
    pack = Pack(network, members, recipe)

    def flatten(tensors: Weights) -> Tensor:
        return torch.cat([tensors[name].reshape(len(members), -1) for name in network.learned], 1)

    before = flatten(pack.state)
    fit_batch = feed.make_batch(next(feed.iterate_draws()))
    pack.step(next(anchor_batches(anchors, recipe, placement)), fit_batch)
    return flatten(pack.means), flatten(pack.state) - before
