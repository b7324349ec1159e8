"""report.html, one file with its styles and figures inside it, and the same as separate files."""

import base64
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from pandas import DataFrame

from fednbo.evaluation.clients import BASE, client_means, under_policy
from fednbo.files import publishing
from fednbo_jobs.report import charts, figures, packing, tables, wording
from fednbo_jobs.report.files import FIGURES, PAGE, TABLES, Summary, as_csv
from fednbo_jobs.report.panels import PANELS, Panels
from fednbo_jobs.report.ranking import ranked

Files = dict[str, bytes]
"""By their path within the run folder."""

_DPI = 200
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


def write_page(folder: Path, summary: Summary, scores: DataFrame, *, export: bool) -> Files:
    """Write the page into `folder`. If asked, return its figures and tables as files."""
    picks = {row["architecture"]: row for row in summary["featured"][1:]}
    cohort = scores[(scores["role"] == summary["role"]) & (scores["condition"] == BASE)]
    clients = under_policy(client_means(cohort), picks)
    panels = {kind: draw(summary, clients) for kind, draw in PANELS.items()}
    images, files = _drawn(panels | _charts(summary["sections"]), export)
    unpackable = summary.get("unpackable_models", ())  # absent before version 0.2
    page = _template("report.html").render(
        summary,
        images=images,
        rankings={name: ranked(summary, name) for name in picks},
        unpackable_notices=[packing.describe_unpackable_model(model) for model in unpackable],
        newcomer_packing=packing.describe_newcomer_packing(summary),
        settings_text=json.dumps(summary["settings"], indent=2, ensure_ascii=False),
    )
    with publishing(folder / PAGE) as draft:
        draft.write_text(page, encoding="utf-8")
    if export:
        for named in (tables.main_tables(summary), *(s["tables"] for s in summary["sections"])):
            files |= _exported(named)
    return files


def section_page(section: dict[str, Any]) -> Files:
    """A section as a page of its own, with its figures and tables."""
    images, files = _drawn(_charts([section]), export=True)
    page = _template("alone.html").render(sections=[section], study=section["title"], images=images)
    return files | dict(_exported(section["tables"])) | {f"{section['name']}.html": page.encode()}


def _charts(sections: Iterable[dict[str, Any]]) -> dict[str, Panels]:
    return {chart["name"]: charts.draw(chart) for each in sections for chart in each["charts"]}


def _drawn(panels: Mapping[str, Panels], export: bool) -> tuple[dict[str, dict[str, str]], Files]:
    images: dict[str, dict[str, str]] = {kind: {} for kind in panels}
    files = {}
    with figures.style():
        for kind, own in panels.items():
            drawn = dict(own)
            for (name, figure), stem in zip(drawn.items(), _file_stems(drawn), strict=True):
                svg = base64.b64encode(_saved(figure, "svg")).decode()
                images[kind][name] = f"data:image/svg+xml;base64,{svg}"
                figure.set_layout_engine(None)  # or each format would lay it out again
                for ending in ("png", "pdf") if export else ():
                    files[f"{FIGURES}/{kind}{stem}.{ending}"] = _saved(figure, ending)
    return images, files


def _exported(named: Mapping[str, tables.Rows]) -> Iterator[tuple[str, bytes]]:
    for name, rows in named.items():
        if rows:
            yield f"{TABLES}/{name}.csv", as_csv(DataFrame(rows)).encode()
            yield f"{TABLES}/{name}.tex", tables.latex(rows).encode()


def _template(name: str) -> Any:
    environment = Environment(
        loader=PackageLoader("fednbo_jobs.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(say=wording, written=tables.written)
    return environment.get_template(name)


def _file_stems(names: Iterable[str]) -> list[str]:
    """Architectures are named by users, as in `models/net.py:Wide`; files need plain names."""
    stems = [name and "-" + re.sub(r"[^a-z0-9]+", "-", name.lower())[:60] for name in names]
    if len(set(stems)) < len(stems):
        stems = [f"{stem}-{number}" for number, stem in enumerate(stems, 1)]
    return stems


def _saved(figure: Figure, ending: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=ending, dpi=_DPI, metadata=_UNDATED[ending])
    return file.getvalue()
