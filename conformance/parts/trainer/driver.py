"""Takes the implementation's trainer through one stage of a case, and records what it does on all ranks."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from conformance import causes
from conformance.clauses import transcript
from conformance.clauses.subject import Subject, trusted
from conformance.clauses.transcript import Scope, call
from conformance.errors import Mismatch, settled
from conformance.ranks import hardware
from conformance.record.generators import seed_everything
from conformance.training import refusals
from conformance.training.baseline import Course
from conformance.training.trainers import as_bytes, weights_of

from . import batches, damage, models, recipes
from .cases import Job, Save, Steps
from .script import Moment


@dataclass
class Record:
    """`course` and `factors` are rank 0's. `others` has the course of each rank that differs from it in any bit.

    A step's factor is the largest that a backward was started with, and so a multiple of the loss scale.
    """

    course: Course = field(default_factory=dict)
    factors: dict[int, float] = field(default_factory=dict)
    others: dict[int, Course] = field(default_factory=dict)

    def __add__(self, later: "Record") -> "Record":
        others = {rank: self.others.get(rank, {}) | later.others.get(rank, {}) for rank in self.others | later.others}
        return Record(self.course | later.course, self.factors | later.factors, others)


class Driver:
    """One trainer. All methods are collective."""

    def __init__(self, subject: Subject, case: Job, life: int = 0, order: str = "", folder: str = "checkpoint") -> None:
        self.subject, self.case, self._folder_name = subject, case, folder
        hardware.keep_group()
        names = {
            "build": partial(models.build, case),
            "make_trainer": subject.impl.make_trainer,
            "folder": self.folder if subject.folder else None,
        }
        self._side = side = Scope(
            names
            | {
                "rank": subject.rank,
            }
        )
        transcript.remark(f"{'In new processes, on' if life else 'On'} {subject.world_size} rank(s):")
        with trusted():
            side.run(
                f"model = {call('build', order=repr(order) * bool(order), life=str(life or ''), rank='rank')}",
                models.summary(case),
            )
            side.names["recipe"] = recipe = recipes.recipe(case, side["model"], subject.device)
        transcript.remark(f"recipe = {recipes.summary(recipe)}")
        seed_everything("build", life)
        try:
            side.run("trainer = make_trainer(model, recipe)")
        except NotImplementedError as error:
            raise settled(error) from None
        self.trainer = side["trainer"]

    @property
    def folder(self) -> Path:
        assert self.subject.folder is not None
        return self.subject.folder / self._folder_name

    def run(self, events: Iterable[Moment | Save], keeps_copy: bool = False) -> Record:
        """With `keeps_copy`, a save that is about to be replaced is copied to `earlier`, beside the folder."""
        record = Record()
        for event in events:
            if isinstance(event, Moment):
                self._step(event, record)
                continue
            barrier()  # until all ranks have left an earlier save or load
            if self.subject.rank == 0:
                with trusted():
                    self.folder.mkdir(exist_ok=True)
                    if keeps_copy:
                        damage.copy(self.folder, self.folder.with_name("earlier"))
            barrier()
            self._side.run("trainer.save(folder)")
        digests = gathered(_digest(record.course))
        if len(set(digests)) > 1:
            record.others = {
                rank: one for rank, one in enumerate(gathered(record.course)) if digests[rank] != digests[0]
            }
        return record

    def _step(self, moment: Moment, record: Record) -> None:
        with trusted():
            self._side.names["micro_batches"] = {moment.number: batches.of_rank(self.case, moment, self.subject.rank)}
        seed_everything("step", moment.number)
        recipes.factors.clear()
        self._side.run(
            f"trainer.step(micro_batches[{moment.number}])", "" if isinstance(moment.op, Steps) else f"with {moment.op}"
        )
        record.course[moment.number] = weights_of(self.trainer)
        record.factors |= {moment.number: max(recipes.factors)} if recipes.factors else {}

    def repeat_step(self, first: int, last: int) -> int | None:
        """Steps on one batch until the loss scale rises. Returns the number of the first step that shows it."""
        with trusted():
            micro_batches = batches.of_rank(self.case, Moment(1, self.subject.world_size, Steps()), self.subject.rank)
        transcript.remark(
            f"Steps {first} to {last} at most, until the loss scale rises: trainer.step(micro_batches[1])"
        )
        before = math.inf
        for number in range(first, last + 1):
            recipes.factors.clear()
            self.trainer.step([dict(batch) for batch in micro_batches])
            factor = max(recipes.factors, default=before)
            if factor > before:
                return number
            before = factor
        return None

    def load(self) -> None:
        self._side.run("trainer.load(folder)")

    def refuses_load(self) -> bool:
        """A refusal is an exception on all ranks. One on some ranks, or one by accident, is a `Mismatch`."""
        refusal, accident = "", None
        try:
            self.load()
        except refusals.LOAD_ERRORS as raised:
            error = refusals.unwrapped(raised)
            refusal = f"{type(error).__name__}: {error}"[:300]
            accident = causes.refusal_by(error) if refusals.is_accident(error) else None
        by_rank = gathered((refusal, accident))
        raising = [rank for rank, (text, _) in enumerate(by_rank) if text]
        if 0 < len(raising) < len(by_rank):
            quiet = min(set(range(len(by_rank))) - set(raising))
            message = f"load raised on rank {raising[0]} ({by_rank[raising[0]][0]}), and not on rank {quiet}"
            raise Mismatch(message, cause=causes.REFUSAL_BY_SOME_RANKS)
        for text, cause in by_rank:
            if cause is not None:
                raise Mismatch(f"load raised {text}, which is an accident and no refusal", cause=cause)
        return bool(raising)


def gathered(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_own_group())
    return values


def barrier() -> None:
    if dist.get_world_size() > 1:
        dist.all_reduce(torch.zeros(1), group=_own_group())


def _own_group() -> Any:
    """One that a stray collective of the trainer's cannot meet."""
    return hardware.subgroup(tuple(range(dist.get_world_size())), "gloo")


def _digest(course: Course) -> bytes:
    digest = hashlib.sha256()
    for weights in course.values():
        for name in sorted(weights):
            digest.update(name.encode(errors="replace"))
            digest.update(as_bytes(weights[name]))
    return digest.digest()
