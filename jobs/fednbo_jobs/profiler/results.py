"""A profile's results: its files, and its summary on a terminal."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from fednbo.errors import InputError
from fednbo.files import publishing, write_json
from fednbo_jobs.profiler.advice import doubts, recommend
from fednbo_jobs.profiler.machine import Limits
from fednbo_jobs.profiler.plots import plot_stages, plot_throughput
from fednbo_jobs.profiler.settings import Profile

FORMAT_VERSION = 1
INDEX = "profile.json"
FILES = "stages.csv", "stages.png", "throughput.csv", "sweep.csv", "figures.csv", "throughput.png"

# What a terminal shows of each table: column → heading and format.
DISPLAYED_COLUMNS = {
    "stages": {
        "stage": ("stage", ""),
        "tasks": ("tasks", ","),
        "task_s": ("seconds", ",.1f"),
        "share": ("share", ".0%"),
        "longest_s": ("longest task, s", ",.1f"),
        "member_steps_per_s": ("member-steps/s", ",.0f"),
    },
    "throughput": {
        "workload": ("workload", ""),
        "engine": ("engine", ""),
        "members": ("members", ","),
        "member_steps_per_s": ("member-\nsteps/s", ",.1f"),
        "speedup": ("× loop", ".1f"),
        "speedup_over_best": ("× best", ".2f"),
        "matrix_share": ("matrix", ".0%"),
        "memory_share": ("memory", ".0%"),
    },
    "figures": {
        "measure": ("measure", ""),
        "subject": ("of", ""),
        "value": ("value", ",.2f"),
        "unit": ("unit", ""),
    },
}


@dataclass
class ProfileResults:
    settings: Profile
    machine: dict[str, Any]
    limits: Limits | None = None
    stages: list[Any] = field(default_factory=list)  # rows, as are the next three
    throughput: list[Any] = field(default_factory=list)
    sweep: list[Any] = field(default_factory=list)
    figures: list[Any] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def list_advice(self) -> list[str]:
        settings = recommend(self._get_table("sweep")) if self.sweep else []
        return settings + (doubts(self._get_table("throughput")) if self.throughput else [])

    def write(self, out: Path, seconds: float) -> None:
        """Replace an earlier profile, so that the directory never mixes two."""
        index = {
            "version": FORMAT_VERSION,
            "settings": self.settings.model_dump(),
            "machine": self.machine,
            "limits": self.limits and vars(self.limits),
            "advice": self.list_advice(),
            "skipped": self.skipped,
            "seconds": round(seconds, 1),
        }
        write_json(out / INDEX, index)
        stale = set(FILES)
        for name in "stages", "throughput", "sweep", "figures":
            if getattr(self, name):
                stale.remove(f"{name}.csv")
                with publishing(out / f"{name}.csv") as draft:
                    self._get_table(name).to_csv(draft, index=False, float_format="%.6g")
        for name in stale:
            (out / name).unlink(missing_ok=True)

    def plot(self, out: Path) -> None:
        """Add the plots to the directory `out`, after `write`."""
        if self.stages:
            plot_stages(self._get_table("stages"), out / "stages.png")
        if self.throughput or self.sweep:
            title = self.machine["gpu"] or f"{self.machine['processor']}, one thread"
            tables = self._get_table("throughput"), self._get_table("sweep")
            plot_throughput(*tables, title, out / "throughput.png")

    def show(self) -> None:
        console = Console(markup=False, highlight=False)
        for name, columns in DISPLAYED_COLUMNS.items():
            if getattr(self, name):
                console.print(_render_table(self._get_table(name), columns))
        shares = [
            f"{row['workload']} trains at {share:.0%} of the rate with the built-in loss."
            for row in self.throughput
            if (share := row["built_in_loss_share"])
        ]
        lines = [*shares, *self.list_advice(), *self.skipped]
        if self.limits:
            limits = (
                f"Matrix and memory are shares of the measured limits: "
                f"{self.limits.flops_per_s / 1e9:,.0f} GFLOP/s and "
                f"{self.limits.bytes_per_s / 1e9:,.0f} GB/s."
            )
            lines.insert(0, limits)
        for line in lines:
            console.print(line, soft_wrap=True)

    def _get_table(self, name: str) -> pd.DataFrame:
        return pd.DataFrame(getattr(self, name))


def check_output_directory(out: Path) -> None:
    """Before minutes of measuring, make sure that the results can go in `out` and harm nothing."""
    try:
        is_profile = {"version", "limits"} <= {*json.loads((out / INDEX).read_text())}
    except (OSError, ValueError, TypeError):
        is_profile = False
    if not is_profile and (taken := [name for name in (INDEX, *FILES) if (out / name).exists()]):
        raise InputError(
            f"{out} holds no profile, and one would overwrite its {taken[0]}. Choose another --out."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{out} cannot be made ({error.strerror}). Choose another --out."
        ) from None


def _render_table(rows: pd.DataFrame, columns: dict[str, tuple[str, str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, style in columns.values():
        table.add_column(heading, justify="right" if style else "left")
    for row in rows.to_dict("records"):
        cells = [(row[name], style) for name, (_, style) in columns.items()]
        table.add_row(*("" if pd.isna(value) else format(value, style) for value, style in cells))
    return table
