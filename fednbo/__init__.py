"""Hand a finished federation's knowledge to newcomers.

An operator calls `export`. A newcomer opens the file with `Handoff.load`, then calls `compile`,
or `onboard` if it has labels. `save` and `load` keep the resulting model.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fednbo.errors import InputError

if TYPE_CHECKING:
    from fednbo.api.export import export
    from fednbo.api.onboard import Onboarded, compile, onboard
    from fednbo.api.saved import Predictor, load, save
    from fednbo.compilers.base import Given, Method, Need
    from fednbo.compilers.gradient import GradientMethod, JointDistillation, PureDistillation
    from fednbo.compilers.source import Source, SourceStage
    from fednbo.handoff import Handoff
    from fednbo.models.base import Architecture
    from fednbo.training import Engine

__all__ = [
    "Architecture",
    "Engine",
    "Given",
    "GradientMethod",
    "Handoff",
    "InputError",
    "JointDistillation",
    "Method",
    "Need",
    "Onboarded",
    "Predictor",
    "PureDistillation",
    "Source",
    "SourceStage",
    "compile",
    "export",
    "load",
    "onboard",
    "save",
]

# Imported on first use: PyTorch takes seconds, and `fednbo --help` needs none of it.
_HOMES = {
    "api.export": ["export"],
    "api.onboard": ["Onboarded", "compile", "onboard"],
    "api.saved": ["Predictor", "load", "save"],
    "compilers.base": ["Given", "Method", "Need"],
    "compilers.gradient": ["GradientMethod", "JointDistillation", "PureDistillation"],
    "compilers.source": ["Source", "SourceStage"],
    "handoff": ["Handoff"],
    "models.base": ["Architecture"],
    "training": ["Engine"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"fednbo.{home}"), name)
    raise AttributeError(f"module 'fednbo' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
