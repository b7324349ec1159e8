"""The steps of the GPU check."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

STUDY_DIRECTORY = Path(__file__).parent / "studies"
SMALL_STUDIES = ("plain", "competing", "audits", "privacy", "poisoning", "robust", "forgetting")
VISION_MODULES = ("timm", "huggingface_hub")

# A miniature runs the studies that have few training steps, on few clients.
MINIATURE_ROLES = ("source=4", "public=3", "development=1", "validation=2", "test=2")
MINIATURE_SETTINGS = (
    *(f"roles.{role}" for role in MINIATURE_ROLES),
    "anchors.count=48",
    "anchors.validation=8",
    "federation.rounds=2",
    "federation.clients_per_round=2",
    "policies.refined.rate=1e-3",
)
MINIATURE_IMAGE_SETTINGS = (
    "teacher.size=32",
    "architectures.mobilenet-v3-small.size=32",
    "architectures.efficientnet-b0=false",
)


@dataclass(frozen=True)
class Step:
    """One command of the check.

    Attributes:
        arguments: What follows `python -m`.
        dependencies: Steps that end before this one starts, with or without success.
        required_modules: If one cannot be imported, the step is skipped.
        core_count: The cores that it occupies in the parallel phase.
        affinity_share: The share of the cores that it may run on.
        is_timed: It runs after the parallel phase, alone on the machine.
        is_study: It is a `fednbo run`, whose run directory is summarised.
    """

    name: str
    arguments: tuple[str, ...]
    timeout_s: float
    dependencies: tuple[str, ...] = ()
    required_modules: tuple[str, ...] = ()
    core_count: int = 1
    affinity_share: float = 1.0
    is_timed: bool = False
    is_study: bool = False


def build_steps(
    scratch_directory: Path, output_directory: Path, *, is_miniature: bool
) -> list[Step]:
    """List every step, in the order of their priority.

    Args:
        scratch_directory: Receives the generated inputs.
        output_directory: Receives the profile's files.
        is_miniature: Use sizes that two CPU cores finish in minutes.
    """
    inputs = scratch_directory / "inputs"

    def choose[T](full_size: T, miniature: T) -> T:
        return miniature if is_miniature else full_size

    def generate(name: str, *arguments: str, core_count: int = 1) -> Step:
        modules = VISION_MODULES if name == "backbones" else ()
        command = ("benchmarks.generate_inputs", *arguments)
        return Step(f"inputs-{name}", command, 120, (), modules, core_count)

    def run_study(
        name: str,
        study: str,
        data: str | None = None,
        settings: Sequence[str] = (),
        *,
        worker_count: int | None = 1,
        warm_up: str | None = None,
    ) -> Step:
        """Without a `worker_count`, the command has its default settings and is timed."""
        file = STUDY_DIRECTORY / f"{study}.toml"
        arguments = ["fednbo_jobs", "run", str(file) if file.exists() else study]
        dependencies = [warm_up] if warm_up else []
        if data:
            arguments += ["--data", str(inputs / data)]
            dependencies.append(f"inputs-{data}")
            settings = [*settings, *choose((), MINIATURE_SETTINGS)]
        if data == "celeba":
            dependencies.append("inputs-backbones")
            settings = [*settings, *choose((), MINIATURE_IMAGE_SETTINGS)]
        for setting in settings:
            arguments += ["--set", setting]
        if worker_count:
            arguments += ["--workers", str(choose(worker_count, 1))]
        modules = {"celeba": VISION_MODULES, "privacy": ("dp_accounting",)}.get(data or name, ())
        return Step(
            name,
            tuple(arguments),
            timeout_s=240 if worker_count else 200,
            dependencies=tuple(dependencies),
            required_modules=modules,
            core_count=choose(worker_count or 1, 1),
            is_timed=worker_count is None,
            is_study=True,
        )

    small_writers = ("--writer-count", "12")
    precision_writers = choose(
        ("--writer-count", "400", "--test-rows-per-class", "10"), small_writers
    )
    profile: tuple[str, ...] = ("fednbo_jobs", "profile", "--out", f"{output_directory}/profile")
    profile += choose(
        ("--seconds", "0.1", "--repeats", "3"),
        ("--seconds", "0.01", "--repeats", "1", "--steps", "2", "--workload", "linear"),
    )
    profile += choose((), ("--engine", "fednbo", "--engine", "loop"))
    short_fedemnist = "fedemnist-warm-up"
    return [
        generate(
            "celeba",
            *("celeba", f"{inputs}/celeba", *choose((), ("--identity-count", "12"))),
            core_count=choose(4, 1),
        ),
        generate("backbones", "backbones", f"{scratch_directory}/huggingface"),
        generate("fedemnist", "fedemnist", f"{inputs}/fedemnist", *choose((), small_writers)),
        generate("precision", "fedemnist", f"{inputs}/precision", *precision_writers),
        # It starts a worker for each core, and they must leave GPU memory for the other steps.
        Step(
            "profile-warm-up",
            (*profile, "--part", "compile-only"),
            timeout_s=200,
            core_count=choose(4, 1),
            affinity_share=0.6,
        ),
        run_study("pretrained", "pretrained", "celeba", worker_count=2),
        run_study(short_fedemnist, short_fedemnist, "fedemnist", worker_count=2),
        *(
            run_study(
                f"precision-{precision}",
                choose("precision", short_fedemnist),
                "precision",
                [f"engine.precision={precision}"],
                worker_count=2,
            )
            for precision in ("float32", "bf16")
        ),
        Step(
            "tests",
            ("pytest", "-m", "gpu", "-n", choose("4", "0"), "-q", "--tb=short", "--durations=10"),
            timeout_s=240,
            required_modules=("pytest", "xdist"),
            core_count=choose(4, 1),
        ),
        *(run_study(name, name) for name in SMALL_STUDIES),
        run_study(
            "fedemnist",
            choose("fedemnist", short_fedemnist),
            "fedemnist",
            worker_count=None,
            warm_up=short_fedemnist,
        ),
        run_study(
            "celeba",
            choose("celeba", "pretrained"),
            "celeba",
            worker_count=None,
            warm_up="pretrained",
        ),
        Step("profile", (*profile, "--part", "engines"), 240, ("profile-warm-up",), is_timed=True),
    ]
