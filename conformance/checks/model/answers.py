"""What the ranks answer about each step, and what follows from all answers. Importing this needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from conformance.result import Result

# Causes before effects: one rank's wrong weights or buffers make the gradients of all ranks wrong.
COMPARED = ("weights", "buffers", "gradients")
UNDECIDABLE = "undecidable"  # a difference in the gradients that round-off may explain


@dataclass
class RankAnswer:
    """One step on one rank. The sets hold names of parameters.

    `differences` has the first difference under each key of `COMPARED` and under `UNDECIDABLE`, if there is one. It is
    text, because a `Difference` can hold tensors and dtypes, which would make the caller import torch.
    """

    differences: dict[str, str] = field(default_factory=dict)
    within_16_bits: bool = False  # computing in 16 bits could explain the difference in the gradients
    has_buffers: bool = False
    ignored: set[str] = field(default_factory=set)  # on DDP's ignore list
    nonzero: set[str] = field(default_factory=set)  # the gradient is not zero
    detects_halving: set[str] = field(default_factory=set)  # half of the gradient would have failed
    detects_no_averaging: set[str] = field(default_factory=set)  # this rank's own gradient would have failed


Answers = list[list[RankAnswer]]  # by step, and then by rank


def earliest_difference(answers: Answers, kinds: Sequence[str] = COMPARED) -> tuple[str, str] | None:
    """Which of the `kinds` differs first, and a description with its step and rank."""
    for step, by_rank in enumerate(answers, 1):
        for kind in kinds:
            ranks = [rank for rank, answer in enumerate(by_rank) if kind in answer.differences]
            if ranks:
                difference = by_rank[ranks[0]].differences[kind]
                others = ", ".join(map(str, ranks[1:])) or "none"
                return kind, f"step {step}, rank {ranks[0]}: {difference}\nOther ranks that differ: {others}."
    return None


def check_sensitivity(answers: Answers, result: Result) -> None:
    """Equal gradients count only if a wrapper that averages nothing, or halves any one of them, would have failed."""
    ignored: set[str] = set()
    nonzero: set[str] = set()
    detects_halving: set[str] = set()
    detects_no_averaging: set[str] = set()
    for by_rank in answers:
        for answer in by_rank:
            ignored |= answer.ignored
            nonzero |= answer.nonzero
            detects_halving |= answer.detects_halving
            detects_no_averaging |= answer.detects_no_averaging
    halving_would_pass = nonzero - detects_halving
    same_on_all_ranks = nonzero - detects_no_averaging

    if not nonzero:
        reason = "every gradient is zero, so any wrapper would pass: change the loss or the batches"
        result.add("gradients", "cannot be judged", reason)
    elif halving_would_pass:
        reason = (
            f"half of the gradient of {first_of(halving_would_pass)} would pass, because the ranks' gradients cancel "
            "to within round-off: try other batches, fewer ranks or a wider dtype"
        )
        result.add("gradients", "cannot be judged", reason)
    elif same_on_all_ranks == nonzero:
        reason = (
            "all ranks compute the same gradients, so a wrapper that averages nothing would pass: "
            "let build_batch give each rank other data"
        )
        result.add("gradients", "cannot be judged", reason)
    elif same_on_all_ranks - ignored:
        names = first_of(same_on_all_ranks - ignored)
        result.note(f"All ranks have the same gradient for {names}, so its averaging was not tested.")


def first_of(names: set[str]) -> str:
    """One name, and how many more there are."""
    if len(names) == 1:
        return min(names)
    return f"{min(names)} (and {len(names) - 1} more)"
