"""`report.html`: one file that needs no network and no script."""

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
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["code"] = _with_code
    template = environment.get_template("report.html.jinja")
    return template.render(
        certificate=certificate, answers=answers(certificate), scripts=scripts, wording=wording, plot=plot
    )


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def plot(errors: list[list[float | None]]) -> dict[str, Any]:
    """Coordinates on a logarithmic axis. Zero lies on the lower edge, and None (not finite) on the upper."""
    powers = [math.log10(value) for pair in errors for value in pair if value] or [0.0]
    low, high = math.floor(min(powers)) - 1, math.ceil(max(powers)) + 1

    def height(power: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (power - low) / (high - low), 1)

    def point(step: int, value: float | None) -> tuple[float, float]:
        across = round(_LEFT + (_RIGHT - _LEFT) * (step - 0.5) / len(errors), 1)
        return across, height(high if value is None else math.log10(value) if value else low)

    steps = range(1, len(errors) + 1, math.ceil(len(errors) / 10))
    powers_shown = range(low + 1, high, math.ceil((high - low) / 6))
    return {
        "error": [point(step, error) for step, (error, _) in enumerate(errors, 1)],
        "tolerance": [point(step, tolerance) for step, (_, tolerance) in enumerate(errors, 1)],
        "steps": [(point(step, 0)[0], step) for step in steps],
        "levels": [(_BOTTOM, "0"), *((height(power), f"1e{power}") for power in powers_shown), (_TOP, "not finite")],
    }
