"""Splitting members into packs, and taking each pack through its steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, repeat

import torch
from torch import Tensor, nn

from fednbo import progress
from fednbo.engine_log import logger
from fednbo.training.capture import (
    CapturedFunction,
    can_capture,
    release_graph_memory,
    should_record_calls,
)
from fednbo.training.checks import check_outputs, check_training
from fednbo.training.feed import AnchorDraw, AnchorFeed, FitDraw, FitFeed, Table, place_anchors
from fednbo.training.guard import prepare
from fednbo.training.network import Network
from fednbo.training.pack import Pack
from fednbo.training.placement import is_out_of_memory, resolve
from fednbo.training.spec import Anchors, Answered, Engine, Member, Recipe, Rows, Weights
from fednbo.training.trained import MemberWeights, PackSnapshot, Trained

REPORT_STEPS = 16
MIN_CAPTURED_STEPS = {"cuda": 6, "cpu": 24}  # fewer do not repay a capture


def train(
    model: nn.Module,
    members: Sequence[Member],
    recipe: Recipe,
    anchors: Anchors | None = None,
    engine: Engine = Engine(),
) -> Iterator[Trained]:
    """Train every member, and yield each at `recipe.snapshots` and at `recipe.steps`.

    Results come pack by pack, not in the order of `members`, and work stops between them.
    Neither `model` nor the global random state is changed.
    """
    check_training(members, recipe, anchors)
    if not members:
        return
    placement = resolve(engine)
    sources: list[Rows | Answered] = [member.fit for member in members if member.fit]
    sources += [anchors.fit] if anchors else []
    network = prepare(model, max(sources, key=len).inputs, placement)
    check_outputs(network, members, anchors)
    network.check_start_weights([member.weights for member in members if member.weights])
    anchors = anchors and place_anchors(anchors, network.input_placement)
    template = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
    finished_count = 0

    def report(step: int) -> None:
        progress.report(finished_count + len(pack) * step / max(recipe.steps, 1), len(members))

    for group in _group_members(members, recipe, network.tolerates_padding):
        group_anchors = anchors if group[0].kd_weight else None
        row_count = recipe.anchor_batch if group_anchors else 0
        row_count += max(_count_fit_rows(member, recipe) for member in group)
        captured = _should_capture(network, recipe, engine, row_count)
        size = network.pack_size(len(group), row_count, engine.pack_size, captured)
        logger.info("Pack size %d for %s.", min(size, len(group)), network.describe())
        pending = [(group, -1)]  # members, and the last step at which they were yielded
        while pending:
            pack, yielded_step = pending.pop()
            if len(pack) > size:
                pending += [(pack[size:], yielded_step), (pack[:size], yielded_step)]
                continue
            try:
                snapshots = _train_pack(network, pack, recipe, group_anchors, captured, report)
                for step, snapshot in snapshots:
                    for index, member in enumerate(pack if step > yielded_step else ()):
                        weights = MemberWeights(snapshot, index, template, member.weights or {})
                        yield Trained(model, weights, member.name, step, engine)
                    yielded_step = max(yielded_step, step)
                finished_count += len(pack)
            except RuntimeError as error:
                if len(pack) == 1 or not is_out_of_memory(error):
                    raise
                size = len(pack) // 2
                release_graph_memory()
                logger.info("Out of memory, so pack size %d for %s.", size, network.describe())
                pending.append((pack, yielded_step))


def _should_capture(network: Network, recipe: Recipe, engine: Engine, row_count: int) -> bool:
    device_type = network.placement.device.type
    if recipe.steps < MIN_CAPTURED_STEPS[device_type]:
        return False
    if device_type == "cuda":
        return engine.cuda_graph and can_capture(network, recipe)
    return should_record_calls(network, recipe, row_count)


def _count_fit_rows(member: Member, recipe: Recipe) -> int:
    return min(recipe.fit_batch, len(member.fit)) if member.fit is not None else 0


def _group_members(members: Sequence[Member], recipe: Recipe, can_pad: bool) -> list[list[Member]]:
    """Members that can share a pack; within a group, equal rates and sizes adjoin."""
    keyed = []
    for member in members:
        row_count = _count_fit_rows(member, recipe)
        kind = bool(member.kd_weight), min(row_count, 1) if can_pad else row_count
        keyed.append((kind, member.rate, row_count, member))
    keyed.sort(key=lambda entry: entry[:3])
    return [[entry[3] for entry in group] for _, group in groupby(keyed, lambda entry: entry[0])]


def _train_pack(
    network: Network,
    members: list[Member],
    recipe: Recipe,
    anchors: Anchors | None,
    captured: bool,
    report: Callable[[int], None],
) -> Iterator[tuple[int, PackSnapshot]]:
    """Yield the pack's tensors at each of the recipe's snapshots, and at its last step."""
    pack, fit_feed = Pack(network, members, recipe), None
    anchor_feed = anchors and AnchorFeed(anchors, recipe, network.placement.device)
    if fits := [member.fit for member in members if member.fit]:
        table = Table(fits, recipe.balanced, network.input_placement)
        width = network.pad_row_count(min(max(table.sizes), recipe.fit_batch))
        seeds = [member.seed for member in members]
        fit_feed = FitFeed(table, range(len(fits)), seeds, recipe, width)

    def take_step(anchor_draw: AnchorDraw | None, fit_draw: FitDraw | None) -> None:
        pack.step(
            anchor_feed.make_batch(anchor_draw) if anchor_feed and anchor_draw else None,
            fit_feed.make_batch(fit_draw) if fit_feed and fit_draw else None,
        )

    extensions = (
        recipe.distillation_loss,
        recipe.supervised_loss,
        recipe.augment_anchors,
        recipe.augment_fit,
    )
    features = ", with a custom loss or augmentation" if any(extensions) else ""
    description = f"a step of {network.describe()} by {recipe.optimizer}{features}"
    run_step = CapturedFunction(take_step, pack.get_mutable_tensors, description, captured)
    anchor_draws = anchor_feed.iterate_draws() if anchor_feed else repeat(None)
    fit_draws = fit_feed.iterate_draws() if fit_feed else repeat(None)
    peak_rates = pack.rates.clone()
    validation = anchors.validation if anchors and recipe.validate_every else None
    best: tuple[Tensor, Weights] | None = None
    stops = {*recipe.snapshots, recipe.steps}

    for step in range(recipe.steps + 1):
        if step:
            if recipe.schedule == "one-cycle":
                torch.mul(peak_rates, one_cycle(step - 1, recipe.steps), out=pack.rates)
            run_step(next(anchor_draws), next(fit_draws))
        if step % REPORT_STEPS == 0 or step in stops:
            report(step)
        is_check = recipe.validate_every and step and step % recipe.validate_every == 0
        if not (is_check or step in stops):
            continue
        tensors = pack.state
        if validation:
            # A snapshot competes only for itself, so that asking for it changes nothing later.
            loss, tensors = _select_best(pack, validation, tensors, best)
            best = (loss, tensors) if is_check else best
        if step in stops:
            if not validation and step < recipe.steps:  # later steps would change them
                tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            yield step, PackSnapshot(network, tensors, pack.frozen)


def _select_best(
    pack: Pack, validation: Answered, tensors: Weights, best: tuple[Tensor, Weights] | None
) -> tuple[Tensor, Weights]:
    """Member by member, the lower validation loss and its weights: the present ones, or `best`."""
    loss = pack.divergence(validation).nan_to_num(math.inf, math.inf)
    best_loss, kept = best or (loss, tensors)
    improved = loss < best_loss
    return loss.minimum(best_loss), {
        name: tensor.where(improved.view(-1, *[1] * (tensor.ndim - 1)), kept[name])
        for name, tensor in tensors.items()
    }


def one_cycle(done: int, steps: int) -> float:
    """The share of the peak rate: a cosine up from 1/25 for 30% of the steps, then down to zero."""
    position = done / steps
    if position < 0.3:
        return 1 - 0.96 * math.cos(math.pi / 2 * position / 0.3) ** 2
    return math.cos(math.pi / 2 * (position - 0.3) / 0.7) ** 2
