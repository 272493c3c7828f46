"""A clause counts as run only if more than half of its cases compared something."""

from collections.abc import Collection
from typing import Any

from conformance.text import printable

from .outcome import Outcome


def shortfall(outcome: Outcome, listed: Collection[str]) -> dict[str, Any]:
    """The keys to add to the entry of a clause that compared too few cases. Empty if it compared enough.

    They are `reason`, and `blocked_by` if it would have compared enough but for the `listed` known failures.
    """
    total = outcome.cases + outcome.inapplicable
    if not total or _enough(outcome.compared, total):
        return {}

    explanations = []
    lost_to_known = {}
    for id, count in outcome.left_to.items():
        explanations.append(f"in {count} the implementation breaks {id}")
        if id in listed:
            lost_to_known[id] = count
    if outcome.inapplicable:
        explanations.append(f"the judge rejected {outcome.inapplicable}, the last because of {outcome.rejection}")
    reason = f"only {outcome.compared} of its {total} cases were compared, and more than half must be"
    if explanations:
        reason += f": {'; '.join(explanations)}"

    keys: dict[str, Any] = {"reason": printable(reason)}
    if _enough(outcome.compared + sum(lost_to_known.values()), total):
        keys["blocked_by"] = sorted(lost_to_known)
    return keys


def _enough(count: int, total: int) -> bool:
    return 2 * count > total
