"""Keeps a missing feature from failing other clauses than its own.

Cases mix features, to find faults in their interplay. Where an implementation lacks one, the other clauses run their
cases without it. No fault escapes that way, because the probe that finds the lack is a pinned case of its own clause.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .case import Case
from .clause import REGISTERED
from .compare import tally
from .errors import Mismatch, is_worded_assert
from .subject import Subject

REFUSALS = (TypeError, ValueError, NotImplementedError)


@dataclass(frozen=True, eq=False)
class Feature:
    """It is missing if the check of `owner` raises one of `signs` for `probe`, or meets an `assert` with a message.

    `without` takes it out of a case.
    """

    owner: str
    probe: Case
    without: Callable[[Any], Case]
    signs: tuple[type[Exception], ...] = (Mismatch, *REFUSALS)

    def __post_init__(self) -> None:
        _FEATURES.append(self)

    def present(self, subject: Subject) -> bool:
        """Collective. The answer is kept for as long as the same ranks are together."""
        answers = _ANSWERS.setdefault(dist.group.WORLD if subject.world_size > 1 else Feature, {})
        if (key := (id(subject.impl), self)) not in answers:
            # A new group of the same workers need not probe again, but one new worker makes all of them.
            seen = (*key, subject.world_size)
            answers[key] = _on_all_ranks(subject, seen in _FOUND) or _on_all_ranks(subject, self._passes(subject))
            if answers[key]:
                _FOUND.add(seen)
        return answers[key]

    def _passes(self, subject: Subject) -> bool:
        owner = REGISTERED[self.owner]
        assert self.probe in owner.pinned, f"{self.owner} must pin the probes of its features"
        try:
            with tally.counting(owner.requirement):  # a probe is no part of the case that asked for it
                owner.check(subject, self.probe)
        except self.signs:
            return False
        except Mismatch:
            pass  # it is there but faulty, and may show wherever it is used
        except AssertionError as error:
            if not is_worded_assert(error):
                raise
            return False
        return True


def _on_all_ranks(subject: Subject, holds: bool) -> bool:
    flag = torch.tensor(float(holds), device=subject.device)
    if subject.world_size > 1:
        dist.all_reduce(flag, dist.ReduceOp.MIN)
    return bool(flag)


_FOUND: set[tuple[int, Feature, int]] = set()
_FEATURES: list[Feature] = []
_ANSWERS: WeakKeyDictionary[Any, dict[tuple[int, Feature], bool]] = WeakKeyDictionary()


def narrowed(subject: Subject, clause_id: str, case: Case) -> tuple[Case, frozenset[str]]:
    """The case without those features of other clauses that the implementation lacks, and the ids of those clauses."""
    lacking = set()
    for feature in _FEATURES:
        if feature.owner != clause_id and isinstance(case, type(feature.probe)):
            plainer = feature.without(case)
            if plainer != case and not feature.present(subject):
                case = plainer
                lacking.add(feature.owner)
    return case, frozenset(lacking)
