"""Preparing each engine for timing: building its trainer, in its fastest layout."""

import gc
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import nn

from fednbo.compilers.losses import DecoupledDistillation
from fednbo.extras import require
from fednbo.training import Engine
from fednbo.training.spec import CustomLoss
from fednbo_jobs.profiler import alternatives
from fednbo_jobs.profiler.alternatives import Layout
from fednbo_jobs.profiler.settings import Profile
from fednbo_jobs.profiler.timing import TrainingCall, interleave
from fednbo_jobs.profiler.workloads import (
    TEMPERATURE,
    WORKLOADS,
    Problem,
    Trainer,
    build_fednbo_trainer,
    make_problem,
)

CPU_PACK_SIZE_COUNT = 3
WARM_UP_STEPS = 4  # enough for every engine to compile its step and to capture a CUDA graph


class EngineFactory:
    """Builds the timed calls of one workload on one device.

    Args:
        workload: A key of `WORKLOADS`.
        settings: The profile's settings.
        device: The resolved `settings.device`.
        report: Receives a message for each alternative that cannot run as intended.

    Raises:
        InputError: The workload's model needs a package that is not installed.
    """

    def __init__(
        self, workload: str, settings: Profile, device: torch.device, report: Callable[[str], None]
    ) -> None:
        self.workload, self.settings, self.device = workload, settings, device
        self.report = report
        member_count, self.step_count = WORKLOADS[workload].get_size(device, settings.steps)
        self.problem = make_problem(workload, member_count)
        self.engine = Engine(device=settings.device)
        self.layouts = list_layouts(self.problem, device)

    def build_fednbo_trainer(self, problem: Problem, engine: Engine) -> Trainer:
        """Build FedNBO's trainer with the workload's loss."""
        if not WORKLOADS[self.workload].uses_decoupled_loss:
            return build_fednbo_trainer(problem, engine)
        loss = CustomLoss(DecoupledDistillation(TEMPERATURE), capturable=True)
        return build_fednbo_trainer(problem, engine, distillation_loss=loss)

    def prepare_call(self, name: str) -> TrainingCall | None:
        """Build and warm up the engine `name`. Return None for an alternative that cannot run."""
        if name == "fednbo":
            train = self.build_fednbo_trainer(self.problem, self.engine)
            train(min(self.step_count, WARM_UP_STEPS))
            return TrainingCall(train, self.problem.member_count, self.step_count)
        try:
            return self._prepare_alternative(name)
        except Exception as error:  # compilers raise many types, and none may end the profile
            self.report(f"{name} cannot run {self.workload} here: {summarise_error(error)}")
            return None

    def _prepare_alternative(self, name: str) -> TrainingCall:
        if name == "jax":
            require("jax", "jax")
            from fednbo_jobs.profiler.jax_engine import build_jax_trainer

            # The length of a scan is static, so a shorter search would compile everything twice.
            build = partial(build_jax_trainer, self.problem, device=self.device)
            layout, train = self._select_layout(name, build, self.step_count)
            return TrainingCall(train, layout.pack_size, self.step_count)
        if name == "loop":
            layout = Layout(1)
            train = alternatives.build_loop_trainer(self.problem.take_members(1).to(self.device))
        else:
            layout, train = self._fastest_vmap
            if name == "compile":
                train = alternatives.build_compiled_trainer(self.problem.to(self.device), layout)
        train(min(self.step_count, WARM_UP_STEPS))
        return TrainingCall(train, layout.pack_size, self.step_count)

    @cached_property
    def _fastest_vmap(self) -> tuple[Layout, Trainer]:
        build = partial(alternatives.build_vmap_trainer, self.problem.to(self.device))
        return self._select_layout("vmap", build, max(1, self.step_count // 6))

    def _select_layout(
        self, name: str, build: Callable[[Layout], Trainer], step_count: int
    ) -> tuple[Layout, Trainer]:
        """Time every layout that can run. If none can, raise the first one's error."""
        trainers: dict[Layout, Trainer] = {}
        errors = []
        for layout in self.layouts:
            try:
                train = build(layout)
                train(step_count)
                trainers[layout] = train
            except RuntimeError as error:
                errors.append(summarise_error(error))
        if not trainers:
            raise RuntimeError(errors[0])
        if errors and all(layout.pack_size == 1 for layout in trainers):
            self.report(f"{name} trains {self.workload} one model at a time: {errors[0]}")
        if len(trainers) == 1:
            return trainers.popitem()
        calls = {layout: partial(train, step_count) for layout, train in trainers.items()}
        timings = interleave(calls, self.device, min(self.settings.repeats, 2), 0)
        fastest = min(timings, key=lambda layout: min(timings[layout].turns_s) / layout.pack_size)
        return fastest, trainers[fastest]


def list_layouts(problem: Problem, device: torch.device) -> list[Layout]:
    """List the layouts that the alternatives try. No timing decides them, so they can be cached.

    A GPU is fastest with the largest pack, unless the model has layers for which cuDNN's kernels
    for one model may win. A CPU's best pack size depends on its cache.
    """
    has_cudnn_layers = any(
        isinstance(module, nn.Conv1d | nn.Conv2d | nn.RNNBase) for module in problem.model.modules()
    )
    sizes = list_pack_sizes(problem.member_count)
    sizes = sizes[-1:] if device.type == "cuda" else sizes[-CPU_PACK_SIZE_COUNT:]
    sizes = sorted({*sizes, 1} if has_cudnn_layers else sizes)
    # A separate pass for the anchors would change the statistics of a BatchNorm that trains.
    can_share = problem.anchor_batch and not alternatives.get_running_statistics(problem.model)
    shared = [Layout(size, shares_anchors=True) for size in sizes if size > 1 and can_share]
    return [*map(Layout, sizes), *shared]


def list_pack_sizes(member_count: int) -> list[int]:
    """List the sizes from 1 to `member_count`, a factor of four apart."""
    powers = range(member_count.bit_length() + 1)
    return sorted({max(1, member_count // 4**power) for power in powers})


def summarise_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or else its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def release_device_memory() -> None:
    """Return a finished workload's GPU memory, which JAX or another process may need."""
    gc.collect()
    torch.cuda.empty_cache()
