"""Takes the implementation's trainer through one stage of a case, and records what it does on all ranks."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from .. import transcript
from ..errors import Mismatch, settled
from ..ranks import hardware
from ..subject import Subject, trusted
from ..training.baseline import Course
from ..training.seeds import seed_everything
from ..training.trainers import as_bytes, weights_of
from ..transcript import Scope, call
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

    def __init__(self, subject: Subject, case: Job, life: int = 0, order: str = "") -> None:
        self.subject, self.case = subject, case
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
        return self.subject.folder / "checkpoint"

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

    def loads(self, may_refuse: bool) -> bool:
        """False for a refusal, which is an exception on all ranks."""
        refusal = ""
        try:
            self._side.run("trainer.load(folder)")
        except (Exception, CheckpointException) as error:  # the second is no Exception
            if not may_refuse:
                raise
            refusal = f"{type(error).__name__}: {error}"
        refusals = gathered(refusal) if may_refuse else [""]
        if any(refusals) and not all(refusals):
            rank = next(rank for rank, text in enumerate(refusals) if text)
            raise Mismatch(f"load raised on rank {rank} ({refusals[rank][:300]}), and not on rank {refusals.index('')}")
        return not refusal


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
