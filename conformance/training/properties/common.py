"""Words and rules that several properties have in common."""

from collections.abc import Iterable

from conformance.record.records import RunRecord
from conformance.result import Result

from .. import matching
from ..driver import BrokeDown, Driver

SAME_ROWS = "all pieces of the batch are equal, so a loop that shares nothing would pass. Give it different rows"


class CannotJudge(Exception):
    """The runs allow no verdict on a property. The message is the reason."""


def listed(items: Iterable[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def report_breakdown(name: str, error: BrokeDown, result: Result) -> None:
    """It is a fault of the first property that meets it."""
    text = f"it breaks down {error}"
    for other, one in result.properties.items():
        if other != name and one.status == "fails" and "it breaks down" in one.text and error.details[:60] in one.text:
            result.add(name, "cannot be judged", f"it breaks down with {error.layout}, as {other} says")
            return
    result.add(name, "fails", text, "breakdown")


def report_model_parallelism(name: str, driver: Driver, record: RunRecord, baseline: RunRecord, result: Result) -> bool:
    """True if the ranks hold parts of one model, and the user has not said so."""
    if record.facts[0].data_share is not None or not matching.is_model_parallel(record, baseline):
        return False
    remedy = "give the trainer data_share = (index, count)"
    if driver.chooses_rows:
        remedy = "pass --model-parallel N, which is a script's data_share"
    text = f"the ranks seem to hold different parts of one model, and were given different rows. If so, {remedy}"
    result.add(name, "cannot be judged", text)
    return True


def note_unmatched(unmatched: list[set[str]], has_listing: bool, result: Result) -> None:
    names = sorted(set().union(*unmatched))
    if not names:
        return
    which = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
    fate = "are judged through weights() alone" if has_listing else "are not checked"
    result.note(f"some trained tensors cannot be matched with those of one rank, and {fate}: {which}")
