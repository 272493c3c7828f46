"""`report.html`: one file that needs no network and no script."""

import math
import shlex
from typing import Any

from conformance.record.records import INPUT, INPUT_GRADIENT, OUTPUT, OUTPUT_GRADIENT
from conformance.training.layout import counted

from .. import html
from .report import Report, tally

_STAGES = (INPUT, OUTPUT, OUTPUT_GRADIENT, INPUT_GRADIENT)
_STYLES = {"fails": "found", "cannot be judged": "open", "holds": "none", "not checked": "off"}  # the gravest first
_MOST_MODULES = 40  # the page shows these at once, and all after a click
_LEFT, _WIDTH, _TOP = 34, 480, 4  # of a map of samples
_MOST_COLUMNS = 120
_COLOURS = 5


def render(report: Report) -> str:
    properties = []
    for status, style in _STYLES.items():
        for name, one in report["properties"].items():
            if one["status"] == status:
                properties.append(one | {"name": name, "style": style})
    return html.template("script/report.html.jinja").render(
        report=report,
        tally=tally(report),
        properties=properties,
        chart=_distance_chart(report["distances"]),
        stages=_STAGES,
        nearby_modules=_nearby_modules(report["modules"]),
        maps=[_sample_map(entry) for entry in report["samples"]],
        colours=_COLOURS,
        command=shlex.join,
    )


def _distance_chart(distances: dict[str, list[float | None]]) -> dict[str, Any] | None:
    updates = max(map(len, distances.values()), default=0)
    if updates == 0:
        return None
    chart = html.plot_lines([[1.0], *distances.values()])
    tolerance, *lines = chart["lines"]
    return chart | {"tolerance": tolerance[0][1], "layouts": dict(zip(distances, lines, strict=True))}


def _nearby_modules(modules: dict[str, dict[str, str]]) -> list[str]:
    """Those around the first difference."""
    names = list(modules)
    first = 0
    for place, name in enumerate(names):
        if "differs first" in modules[name].values():
            first = place
    start = max(0, min(first - _MOST_MODULES // 2, len(names) - _MOST_MODULES))
    return names[start : start + _MOST_MODULES]


def _sample_map(entry: dict[str, Any]) -> dict[str, Any]:
    """Samples run across, and updates down, each with a lane for each rank. Each style of mark is one SVG path."""
    per_column = math.ceil(entry["count"] / _MOST_COLUMNS)
    column_width = _WIDTH / math.ceil(entry["count"] / per_column)
    lane = max(2, math.ceil(10 / len(entry["ranks"])))
    label_every = math.ceil(len(entry["updates"]) / 20)
    paths: dict[str, str] = {}

    def mark(style: str, numbers: list[int], top: int, height: int) -> None:
        for column in sorted({number // per_column for number in numbers}):
            left, width = _LEFT + column * column_width, 0.85 * column_width
            paths[style] = paths.get(style, "") + f"M{left:.1f} {top}h{width:.1f}v{height}h-{width:.1f}z"

    y, restart = _TOP, None
    labels, epoch_ends = [], []
    repeated = missed = 0
    for number, update in enumerate(entry["updates"], 1):
        if (number - 1) % label_every == 0:
            labels.append((y + lane * len(entry["ranks"]) / 2 + 3, number))
        for place in range(len(update["new"])):
            mark(f"colour-{place % _COLOURS}", update["new"][place], y, lane)
            mark("repeated", update["repeated"][place], y, lane)
            repeated += len(update["repeated"][place])
            y += lane
        y += 2
        if update["missed"]:
            mark("missed", update["missed"], y, 7)
            missed += len(update["missed"])
            y += 9
        if number == entry["restarted_after"]:
            restart = y + 1
        elif update["ends_epoch"]:
            epoch_ends.append(y + 1)
        if number == entry["restarted_after"] or update["ends_epoch"]:
            y += 4
    if "repeated" in paths:
        paths["repeated"] = paths.pop("repeated")  # on top, where a column holds several samples

    across = counted(entry["count"], "sample")
    if per_column > 1:
        across += f", {per_column} in a column"
    if len(entry["updates"]) < entry["all_updates"]:
        across += f"; the first {len(entry['updates'])} of {entry['all_updates']:,} updates"
    return {
        "entry": entry,
        "paths": paths,
        "labels": labels,
        "epoch_ends": epoch_ends,
        "restart": restart,
        "bottom": y,
        "across": across,
        "repeated": repeated,
        "missed": missed,
    }
