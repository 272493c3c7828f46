"""The micro-batches of a step. Each row carries all that decides its loss, so they can be joined into one batch."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .cases import Job, Overflow, Surge
from .models import LENGTH, SKIP, USE, VOCABULARY, ZERO
from .timeline import PlannedStep

Batch = dict[str, Tensor]

NO_ITEM = -100  # the label that cross_entropy ignores
_GAINS = (4.0, 0.25, 8.0, 0.5, 2.0, 1.0)  # of the loss, by step, to put the gradient on both sides of the clip limit
_SURGE_GAIN = 2.0**12


def gradient_scale(case: Job) -> float:
    """The size of the gradients. Under a loss scale of 2^16 they must fit float16, even when summed over all items."""
    if case.magnitude == "small-gradients":  # without a loss scale, float16 would round them to zero
        return 2.0**-19
    if case.precision == "float16":
        return 2.0**-11
    return 1.0


@dataclass(frozen=True)
class _Position:
    """Of one micro-batch, or piece, in the run."""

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


# For each kind of branch, what a micro-batch does with it. False is SKIP, and True is USE.
_ROUTES: dict[str, Callable[[_Position], int]] = {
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
# Which micro-batches have no items. The steps take these in turn, because DDP reduces in the last micro-batch and sets
# itself up in the first step.
_EMPTY_PATTERNS: tuple[Callable[[_Position], bool], ...] = (
    lambda at: at.last_rank and at.last_piece,
    lambda at: at.rank == 0 and at.piece == 0,
    lambda at: at.last_rank and at.ranks > 1,
    lambda at: not (at.last_rank and at.piece == 0),
    lambda at: False,
)


def of_rank(case: Job, step: PlannedStep, rank: int) -> list[Batch]:
    """In the order of accumulation."""
    return [_micro_batch(case, step, position) for position in _positions(case, step, [rank])]


def whole(case: Job, step: PlannedStep) -> Batch:
    """The micro-batches of all ranks, joined. One with no items uses no parameter, so it is left out."""
    pieces = []
    for rank in range(step.ranks):
        pieces += [piece for piece in of_rank(case, step, rank) if count(piece)]
    joined = {}
    for key in pieces[0]:
        joined[key] = torch.cat([piece[key] for piece in pieces])
    return joined


def count(batch: Batch) -> int:
    return int((batch["labels"] != NO_ITEM).sum())


def _positions(case: Job, step: PlannedStep, ranks: Iterable[int]) -> list[_Position]:
    positions = []
    for rank in ranks:
        for piece in range(case.micro_batches):
            positions.append(_Position(step.number, rank, piece, step.ranks, case.micro_batches))
    return positions


def _overflow_position(case: Job, step: PlannedStep, overflow: Overflow) -> _Position:
    """A micro-batch that has items. It is on the rank that the overflow names, if that rank has one."""
    with_items = [at for at in _positions(case, step, range(step.ranks)) if not _is_empty(case, at)]
    on_its_rank = [at for at in with_items if at.rank == overflow.rank % step.ranks]
    candidates = on_its_rank or with_items
    return candidates[overflow.piece % len(candidates)]


def _is_empty(case: Job, at: _Position) -> bool:
    if case.items != "empty" or at.ranks * at.pieces == 1:
        return False
    pattern = _EMPTY_PATTERNS[(at.step + case.seed - 1) % len(_EMPTY_PATTERNS)]
    return pattern(at)


def _micro_batch(case: Job, step: PlannedStep, at: _Position) -> Batch:
    ids, labels = _tokens(case, at)
    rows = len(ids)
    gain = _gain(case, step)
    poison = torch.zeros(rows, VOCABULARY)  # the model adds it to one gradient
    if isinstance(step.op, Overflow) and at == _overflow_position(case, step, step.op):
        if step.op.element is None:
            gain = float(step.op.value)
        else:
            poison[0, step.op.element % VOCABULARY] = float(step.op.value)
    routes = [_route(case, branch, at) for branch in case.branches]
    return {
        "ids": torch.tensor(ids),
        "labels": torch.tensor(labels),
        "routes": torch.tensor([routes] * rows, dtype=torch.int64),
        "gain": torch.full((rows, 1), gain),
        "poison": poison,
        "step": torch.full((rows,), at.step),
    }


def _tokens(case: Job, at: _Position) -> tuple[list[list[int]], list[list[int]]]:
    """The ids and the labels of each row."""
    draw = random.Random(f"{case.seed} {at.step} {at.rank} {at.piece}")
    if not case.items:
        lengths = [LENGTH, LENGTH]
    elif _is_empty(case, at):
        lengths = [0] * draw.randint(1, 3)
    else:
        rows = draw.randint(1, 3)
        lengths = [draw.randint(1, LENGTH) for _ in range(rows)]
    ids = [draw.choices(range(VOCABULARY), k=LENGTH) for _ in lengths]
    labels = []
    for length in lengths:
        padding = [NO_ITEM] * (LENGTH - length)
        labels.append(draw.choices(range(VOCABULARY), k=length) + padding)
    return ids, labels


def _route(case: Job, branch: str, at: _Position) -> int:
    if branch == "empty-pieces":
        return USE if _is_empty(case, at) else SKIP
    return int(_ROUTES[branch](at))


def _gain(case: Job, step: PlannedStep) -> float:
    """The factor of the loss."""
    if isinstance(step.op, Surge):
        return _SURGE_GAIN
    if case.clip:
        return gradient_scale(case) * _GAINS[(step.number - 1) % len(_GAINS)]
    return gradient_scale(case)
