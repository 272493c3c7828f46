"""`report.html`: one file that needs no network and no script."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from conformance.verdict.certificate import Certificate

from . import wording
from .answers import answers

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 620, 14, 180


def render(certificate: Certificate, scripts: dict[str, str]) -> str:
    return template("report.html.jinja").render(
        certificate=certificate, answers=answers(certificate), scripts=scripts, wording=wording, plot=plot
    )


def template(name: str) -> jinja2.Template:
    """It escapes all that it is given."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["code"] = _with_code
    return environment.get_template(name)


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def plot(errors: list[list[float | None]]) -> dict[str, Any]:
    """The coordinates of (error, tolerance) by step, and the ticks of both axes."""
    chart = plot_lines([[error for error, _ in errors], [tolerance for _, tolerance in errors]])
    chart["error"], chart["tolerance"] = chart.pop("lines")
    return chart


def plot_lines(lines: list[list[float | None]]) -> dict[str, Any]:
    """The coordinates of each line's values by step, and the ticks of both axes.

    The vertical axis is logarithmic. Zero lies on its lower edge, and None (not finite) on its upper edge.
    """
    steps = max(map(len, lines))
    values = filter(None, itertools.chain.from_iterable(lines))
    powers = list(map(math.log10, values)) or [0.0]
    low = math.floor(min(powers)) - 1
    high = math.ceil(max(powers)) + 1

    def x_of(step: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (step - 0.5) / steps, 1)

    def y_of_power(power: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (power - low) / (high - low), 1)

    def y_of(value: float | None) -> float:
        if value is None:
            return y_of_power(high)
        if value == 0:
            return y_of_power(low)
        return y_of_power(math.log10(value))

    chart: dict[str, Any] = {"lines": [], "steps": [], "levels": [(_BOTTOM, "0")]}
    for line in lines:
        chart["lines"].append([(x_of(step), y_of(value)) for step, value in enumerate(line, 1)])
    for step in range(1, steps + 1, math.ceil(steps / 10)):
        chart["steps"].append((x_of(step), step))
    for power in range(low + 1, high, math.ceil((high - low) / 6)):
        chart["levels"].append((y_of_power(power), f"1e{power}"))
    chart["levels"].append((_TOP, "not finite"))
    return chart
