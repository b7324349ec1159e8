"""What to profile, and for how long. Importing this does not import PyTorch."""

from typing import Annotated, Literal, get_args

from pydantic import Field, PositiveInt

from fednbo.settings import Settings

BasicWorkloadName = Literal["linear", "mlp-64", "mlp-pixel", "cnn"]
DefaultWorkloadName = Literal[
    BasicWorkloadName,
    "mlp-dropout",
    "two-towers",
    "embedding",
    "transformer",
    "gru",
    "mobilenet-blocks",
    "efficientnet-blocks",
    "mlp-64-decoupled",
]
HeldOutWorkloadName = Literal["lstm-text", "residual-cnn", "mlp-mixer", "tabular", "dilated-conv1d"]
WorkloadName = Literal[DefaultWorkloadName, HeldOutWorkloadName, "default", "held-out"]
EngineName = Literal["fednbo", "loop", "vmap", "compile", "jax"]
TimedPart = Literal["stages", "engines", "sweep", "cores", "memory", "gpu"]
Part = Literal["compile-only", TimedPart]

WORKLOAD_GROUPS = {
    "default": get_args(DefaultWorkloadName),
    "held-out": get_args(HeldOutWorkloadName),
}


class Profile(Settings):
    study: str | None = None  # a study to run, or a finished run directory
    data: str | None = None  # the study's --data
    parts: Annotated[tuple[Part, ...], Field(min_length=1)] = get_args(TimedPart)
    workloads: tuple[WorkloadName, ...] = ()  # by default each part has its own
    engines: Annotated[tuple[EngineName, ...], Field(min_length=1)] = get_args(EngineName)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seconds: Annotated[float, Field(gt=0, le=600)] = 0.5  # of one turn
    repeats: Annotated[int, Field(ge=1, le=1000)] = 5  # turns for each engine
    steps: PositiveInt | None = None  # of one timed training; by default the workload's own
    trace: bool = False

    @property
    def search_repeats(self) -> int:
        """Turns for the measurements that only choose between settings."""
        return min(self.repeats, 3)

    def list_workloads(self, part: Part) -> list[str]:
        """List the workloads that `part` measures, with each group name expanded."""
        is_comparison = part in ("compile-only", "engines")
        names = self.workloads or (("default",) if is_comparison else get_args(BasicWorkloadName))
        expanded = (member for name in names for member in WORKLOAD_GROUPS.get(name, (name,)))
        return list(dict.fromkeys(expanded))
