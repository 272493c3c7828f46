"""The property `metric`: a number that the script prints does not depend on the layout."""

import math
import re
from decimal import Decimal

from conformance.errors import UsageError
from conformance.result import Result

from ..driver import TrainingRun
from ..layout import Layout, counted
from ..scripts.driver import ScriptDriver
from .split import Compared

_SHARE = 0.001  # beyond the printed digits
_NUMBER = r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan\b|inf\b))"
_BETWEEN = r"""(?:[ \t:=|│'"(\[]|\bis\b|\bof\b|tensor|np\.float\d+|\x1b\[[\d;]*m)*"""


def require_printed(driver: ScriptDriver, baseline: TrainingRun, names: list[str]) -> None:
    for name in names:
        if not _printed(driver, baseline, name):
            updates = counted(baseline.record.updates, "update")
            raise UsageError(f"--metric {name}: within {updates}, rank 0 prints no number after that name")


def judge(
    driver: ScriptDriver, baseline: TrainingRun, compared: dict[Layout, Compared], names: list[str], result: Result
) -> None:
    """Only layouts that train as the baseline does can be expected to print its numbers."""
    alike = {layout: one.comparison for layout, one in compared.items() if one.deviation is None}
    if not alike or len(alike) < len(compared):
        result.add("metric", "cannot be judged", "the layouts are not seen to train alike: mend split first")
    for name in names:
        expected, count = _printed(driver, baseline, name), 0
        for layout, comparison in alike.items():
            found = _printed(driver, comparison.found, name)
            for done in sorted(found.keys() & expected.keys()):
                if done > comparison.updates:
                    break
                count += 1
                if not _agree(found[done], expected[done]):
                    text = f"{name} is {found[done]} after update {done}, and {expected[done]} in the baseline"
                    result.add("metric", "fails", f"with {layout}, {text}\n{_hint(layout)}", "metric", name)
                    return
        if alike and count == 0:
            result.add(
                "metric", "cannot be judged", f"{name} is first printed after a short batch: use rows that divide"
            )
    result.add("metric", "holds", f"{', '.join(names)}: the same in {counted(len(alike) + 1, 'layout')}")


def _printed(driver: ScriptDriver, run: TrainingRun, name: str) -> dict[int, str]:
    """By the number of updates that came before, the last number that was printed then."""
    output = driver.assignments[run.plan].output_of(0).read_bytes()
    ends = [run.record.update(number).output_bytes for number in run.record.numbers]
    pattern = re.compile(rf"(?<![\w/]){re.escape(name)}(?![\w/]){_BETWEEN}{_NUMBER}")
    printed = {}
    for done, (start, end) in enumerate(zip([0, *ends], [*ends, len(output)], strict=True)):
        numbers = pattern.findall(output[start:end].decode(errors="replace"))
        if numbers:
            printed[done] = numbers[-1]
    return printed


def _agree(found: str, expected: str) -> bool:
    if not (math.isfinite(float(found)) and math.isfinite(float(expected))):
        return found == expected
    last_digit = 10.0 ** min(int(Decimal(text).as_tuple().exponent) for text in (found, expected))
    if found.lstrip("+-").isdigit() and expected.lstrip("+-").isdigit():
        last_digit = 0  # a count is exact
    return abs(float(found) - float(expected)) <= 1.01 * last_digit + _SHARE * abs(float(expected))


def _hint(layout: Layout) -> str:
    causes = "a missing reduction over the ranks, a padded sample that is counted"
    if layout.ranks == 1:
        causes = "a mean of means, a value of the last micro-batch alone"
    return f"The weights are the same, so look for {causes}, or an evaluation of a fixed number of batches."
