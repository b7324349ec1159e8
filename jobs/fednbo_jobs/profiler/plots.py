"""The profile as pictures."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from fednbo.files import publishing

FEDNBO_COLOUR, OTHER_COLOUR = "#0072b2", "#b4b9bf"
SETTING_COLOURS = "#333333", "#d55e00", "#009e73", "#cc79a7"
MAX_COLUMNS = 4


def plot_throughput(throughput: pd.DataFrame, sweep: pd.DataFrame, title: str, path: Path) -> None:
    """Draw a panel per workload for the engines, and below those a panel per swept workload."""
    sections = [
        (list(table.groupby("workload", sort=False)), draw)
        for table, draw in ((throughput, _draw_engines), (sweep, _draw_sweep))
        if not table.empty
    ]
    column_count = min(MAX_COLUMNS, max(len(groups) for groups, _ in sections))
    row_counts = [math.ceil(len(groups) / column_count) for groups, _ in sections]
    size = max(3.4 * column_count, 6), 2.6 * sum(row_counts) + 0.6
    figure = Figure(size, layout="constrained")
    grid, first_row = figure.add_gridspec(sum(row_counts), column_count, hspace=0.1), 0
    for (groups, draw), row_count in zip(sections, row_counts, strict=True):
        for index, (workload, rows) in enumerate(groups):
            row, column = divmod(index, column_count)
            axes = figure.add_subplot(grid[first_row + row, column])
            axes.set_title(workload, fontweight="bold")
            axes.set_ylabel("" if column else "member-steps per second")
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
            draw(axes, rows)
        first_row += row_count
    if not sweep.empty:
        lines = figure.axes[-1].get_legend_handles_labels()
        figure.legend(*lines, loc="outside lower center", ncols=4, frameon=False)
    has_ratios = not throughput.empty and throughput.speedup.notna().any()
    figure.suptitle(f"{title}. Bar labels are ratios to the loop." if has_ratios else title)
    _save(figure, path)


def plot_stages(stages: pd.DataFrame, path: Path) -> None:
    figure = Figure((7, 1 + 0.35 * len(stages)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(stages.stage, stages.share, color=FEDNBO_COLOUR)
    axes.bar_label(bars, [f"{seconds:,.1f} s" for seconds in stages.task_s], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.set_xlabel("share of all task time")
    _save(figure, path)


def _draw_engines(axes: Axes, rows: pd.DataFrame) -> None:
    """Bars are labelled with their ratio to the loop, and the panel with FedNBO's lead."""
    colours = [FEDNBO_COLOUR if engine == "fednbo" else OTHER_COLOUR for engine in rows.engine]
    bars = axes.bar(rows.engine, rows.member_steps_per_s, color=colours)
    axes.bar_label(bars, ["" if pd.isna(ratio) else f"{ratio:.1f}×" for ratio in rows.speedup])
    axes.margins(y=0.15)
    for ratio in rows.speedup_over_best.dropna():
        axes.set_xlabel(f"{ratio:.2f}× the best alternative", color=FEDNBO_COLOUR)
    for row in rows.dropna(subset="built_in_loss_share").itertuples():
        rate = row.member_steps_per_s / row.built_in_loss_share
        axes.bar("built-in loss", rate, color=OTHER_COLOUR)
        label = f"{row.built_in_loss_share:.0%} of the built-in loss's rate"
        axes.set_xlabel(label, color=FEDNBO_COLOUR)


def _draw_sweep(axes: Axes, rows: pd.DataFrame) -> None:
    sizes = rows[rows.setting == "pack_size"]
    ticks = sizes.value.astype(int).tolist()
    axes.plot(ticks, sizes.member_steps_per_s, "o-", color=FEDNBO_COLOUR)
    others = rows[rows.setting != "pack_size"]
    for row, colour in zip(others.itertuples(), SETTING_COLOURS, strict=False):
        label = "default" if row.setting == "default" else f"{row.setting} {row.value}"
        axes.axhline(row.member_steps_per_s, color=colour, linestyle="--", lw=1, label=label)
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel="pack size", ylim=(0, 1.1 * rows.member_steps_per_s.max()))


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with publishing(path) as draft:
        figure.savefig(draft, dpi=120)
