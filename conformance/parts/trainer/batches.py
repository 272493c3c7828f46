"""The micro-batches of a step. Each row carries all that decides its loss, so the judge can join them into one."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .cases import Job, Overflow, Surge
from .models import LENGTH, SKIP, USE, VOCABULARY, ZERO
from .script import Moment

Batch = dict[str, Tensor]

NO_ITEM = -100
_GAINS = (4.0, 0.25, 8.0, 0.5, 2.0, 1.0)  # of the loss, by step, to put the gradient on both sides of a limit
_SURGE = 2.0**12


def unit(case: Job) -> float:
    """The size of the gradients. Under a loss scale of 2^16 they must fit float16, even when summed over all items."""
    if case.magnitude == "small-gradients":  # without a loss scale, float16 would round them to zero
        return 2.0**-19
    return 2.0**-11 if case.precision == "float16" else 1.0


@dataclass(frozen=True)
class _Place:
    step: int
    rank: int
    piece: int
    ranks: int
    pieces: int

    @property
    def last_rank(self) -> bool:
        return self.rank == self.ranks - 1

    @property
    def last_piece(self) -> bool:
        return self.piece == self.pieces - 1


_ROUTES: dict[str, Callable[[_Place], int]] = {
    "never": lambda at: SKIP,
    "early": lambda at: at.step in (1, 5),
    "late": lambda at: at.step > 3,
    "zero": lambda at: USE if at.step in (2, 5) else ZERO,
    "first-rank": lambda at: at.rank == 0,
    "last-rank": lambda at: at.last_rank,
    "in-turn": lambda at: at.rank == at.step % (at.ranks + 1),
    "first-piece": lambda at: at.last_rank and at.piece == 0 and at.step != 2,
    "last-piece": lambda at: at.rank == 0 and at.last_piece and at.step != 3,
}
# Step by step. DDP reduces in the last micro-batch, and sets itself up in the first step.
_EMPTY: tuple[Callable[[_Place], bool], ...] = (
    lambda at: at.last_rank and at.last_piece,
    lambda at: at.rank == 0 and at.piece == 0,
    lambda at: at.last_rank and at.ranks > 1,
    lambda at: not (at.last_rank and at.piece == 0),
    lambda at: False,
)


def of_rank(case: Job, moment: Moment, rank: int) -> list[Batch]:
    """In the order of accumulation."""
    places = _places(case, moment, [rank])
    return [_piece(case, at, moment.op, at == _poisoned(case, moment)) for at in places]


def whole(case: Job, moment: Moment) -> Batch:
    """A piece with no items uses nothing, so it is left out."""
    parts = [piece for rank in range(moment.ranks) for piece in of_rank(case, moment, rank) if count(piece)]
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def count(batch: Batch) -> int:
    return int((batch["labels"] != NO_ITEM).sum())


def _places(case: Job, moment: Moment, ranks: Iterable[int]) -> list[_Place]:
    pieces = case.micro_batches
    return [_Place(moment.number, rank, piece, moment.ranks, pieces) for rank in ranks for piece in range(pieces)]


def _poisoned(case: Job, moment: Moment) -> _Place | None:
    """A piece that has items: of the rank that the overflow names, if that has one."""
    if not isinstance(op := moment.op, Overflow):
        return None
    able = [at for at in _places(case, moment, range(moment.ranks)) if not _is_empty(case, at)]
    able = [at for at in able if at.rank == op.rank % moment.ranks] or able
    return able[op.piece % len(able)]


def _is_empty(case: Job, at: _Place) -> bool:
    return case.items == "empty" and at.ranks * at.pieces > 1 and _EMPTY[(at.step + case.seed - 1) % len(_EMPTY)](at)


def _piece(case: Job, at: _Place, op: object, poisoned: bool) -> Batch:
    draw, empty = random.Random(f"{case.seed} {at.step} {at.rank} {at.piece}"), _is_empty(case, at)
    rows = draw.randint(1, 3) if case.items else 2
    lengths = [0 if empty else draw.randint(1, LENGTH) if case.items else LENGTH for _ in range(rows)]
    ids = [draw.choices(range(VOCABULARY), k=LENGTH) for _ in lengths]
    labels = [draw.choices(range(VOCABULARY), k=length) + [NO_ITEM] * (LENGTH - length) for length in lengths]
    routes = [int(empty if name == "empty-pieces" else _ROUTES[name](at)) for name in case.branches]
    gain = _SURGE if isinstance(op, Surge) else unit(case) * (_GAINS[(at.step - 1) % len(_GAINS)] if case.clip else 1)
    poison = torch.zeros(rows, VOCABULARY)
    if poisoned and isinstance(op, Overflow) and op.element is not None:
        poison[0, op.element % VOCABULARY] = float(op.value)
    elif poisoned and isinstance(op, Overflow):
        gain = float(op.value)
    return {
        "ids": torch.tensor(ids),
        "labels": torch.tensor(labels),
        "routes": torch.tensor([routes] * rows, dtype=torch.int64),
        "gain": torch.full((rows, 1), gain),
        "poison": poison,
        "step": torch.full((rows,), at.step),
    }
