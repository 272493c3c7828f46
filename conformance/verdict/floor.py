"""The share of its cases in which a clause must have compared something, to count as run."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .outcome import Outcome


def shortfall(outcome: "Outcome", listed: Collection[str]) -> dict[str, Any]:
    """For a clause below the floor, its `reason`. With `blocked_by`, the `listed` known failures alone put it there."""
    total = outcome.cases + outcome.inapplicable
    if not total or _enough(outcome.compared, total):
        return {}
    causes = [f"in {count} the implementation breaks {id}" for id, count in outcome.left_to.items()]
    if outcome.inapplicable:
        causes.append(f"the judge rejected {outcome.inapplicable}, the last because of {outcome.rejection}")
    reason = f"only {outcome.compared} of its {total} cases were compared, and more than half must be"
    known = {id: count for id, count in outcome.left_to.items() if id in listed}
    blocked = {"blocked_by": sorted(known)} if _enough(outcome.compared + sum(known.values()), total) else {}
    return {"reason": f"{reason}: {'; '.join(causes)}" if causes else reason} | blocked


def _enough(count: int, total: int) -> bool:
    return 2 * count > total
