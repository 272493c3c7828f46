"""One picture of a run: each figure with its interval and its target."""

from pathlib import Path

import matplotlib.figure
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from .figures import Figure

_WITHIN, _OVER = "tab:blue", "tab:red"


def save(figures: list[Figure], title: str, path: Path) -> None:
    panels = {}
    for kind in ("time", "memory"):
        shown = [figure for figure in figures if figure.id.endswith(kind)]
        if shown:
            panels[kind] = shown
    canvas = matplotlib.figure.Figure(figsize=(9, 1.5 + 0.6 * len(panels) + 0.3 * len(figures)), layout="constrained")
    grid = canvas.subplots(len(panels), squeeze=False, height_ratios=[len(shown) + 1 for shown in panels.values()])
    for axes, (kind, shown) in zip(grid[:, 0], panels.items(), strict=True):
        _draw(axes, kind, shown)
    keys = [
        Line2D([], [], color=_WITHIN, marker="o", label="ratio and 95% interval"),
        Line2D([], [], color=_OVER, marker="o", label="over its target"),
        Line2D([], [], color="black", marker="|", markersize=12, linestyle="", label="target"),
    ]
    canvas.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    canvas.suptitle(title, parse_math=False)
    canvas.savefig(path, dpi=120)


def _draw(axes: Axes, kind: str, figures: list[Figure]) -> None:
    for row, figure in enumerate(figures):
        ratio = figure.ratio
        colour = _OVER if figure.exceeds(figure.target) else _WITHIN
        axes.plot([ratio.low, ratio.high], [row, row], color=colour)
        axes.plot(ratio.value, row, "o", color=colour, markersize=5)
        axes.text(1.01, row, f"{ratio.value:.3f}", color=colour, va="center", transform=axes.get_yaxis_transform())
        if figure.target is not None:
            axes.plot(figure.target, row, "|", color="black", markersize=12)
    axes.axvline(1, color="0.8", zorder=0)
    axes.set_yticks(range(len(figures)), [f"{figure.id.rpartition('.')[0]} / {figure.against}" for figure in figures])
    axes.set(ylim=(len(figures) - 0.5, -0.5), xlabel=f"{kind} ratio (lower is better)")
    axes.grid(axis="y", color="0.93")
    if kind == "time":  # memory ratios may be 0
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
