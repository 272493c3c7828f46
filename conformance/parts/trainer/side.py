"""Takes the implementation's trainer through one stage of a case, and records what it does on all ranks."""

import hashlib
import math
from collections.abc import Iterable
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
from conformance.record import measuring
from conformance.record.generators import seed_everything
from conformance.training import refusals

from . import batches, damage, models, recipes
from .cases import Job, Save, Steps
from .record import TrainerRecord, WeightHistory, copy_weights
from .timeline import PlannedStep

CHECKPOINT, EARLIER_CHECKPOINT = "checkpoint", "earlier"  # in the case's folder


class TrainerSide:
    """One trainer, made after so many `restarts`. The constructor and all methods are collective."""

    def __init__(
        self, subject: Subject, case: Job, restarts: int = 0, order: str = "", folder: str = CHECKPOINT
    ) -> None:
        self.subject, self.case, self._folder_name = subject, case, folder
        hardware.keep_group()
        self._scope = Scope(
            {
                "build": partial(models.build, case),
                "make_trainer": subject.impl.make_trainer,
                "folder": self.folder if subject.folder else None,
                "rank": subject.rank,
            }
        )
        self._build_model_and_recipe(restarts, order)
        seed_everything("build", restarts)
        try:
            self._scope.run("trainer = make_trainer(model, recipe)")
        except NotImplementedError as error:
            raise settled(error) from None
        self.trainer = self._scope["trainer"]

    def _build_model_and_recipe(self, restarts: int, order: str) -> None:
        keywords = {}
        if order:
            keywords["order"] = repr(order)
        if restarts:
            keywords["restarts"] = str(restarts)
            transcript.remark(f"In new processes, on {self.subject.world_size} rank(s):")
        else:
            transcript.remark(f"On {self.subject.world_size} rank(s):")
        with trusted():
            self._scope.run(f"model = {call('build', **keywords, rank='rank')}", models.summary(self.case))
            recipe = recipes.recipe(self.case, self._scope["model"], self.subject.device)
        self._scope.names["recipe"] = recipe
        transcript.remark(f"recipe = {recipes.summary(recipe)}")

    @property
    def folder(self) -> Path:
        assert self.subject.folder is not None
        return self.subject.folder / self._folder_name

    def run(self, events: Iterable[PlannedStep | Save], keeps_earlier_save: bool = False) -> TrainerRecord:
        """With `keeps_earlier_save`, a checkpoint is copied to `EARLIER_CHECKPOINT` before a save replaces it."""
        record = TrainerRecord()
        for event in events:
            if isinstance(event, PlannedStep):
                self._step(event, record)
            else:
                self._save(keeps_earlier_save)
        record.differing_ranks = _differing_ranks(record.weights)
        return record

    def _step(self, step: PlannedStep, record: TrainerRecord) -> None:
        with trusted():
            self._scope.names["micro_batches"] = {step.number: batches.of_rank(self.case, step, self.subject.rank)}
        seed_everything("step", step.number)
        recipes.loss_factors.clear()
        comment = "" if isinstance(step.op, Steps) else f"with {step.op}"
        self._scope.run(f"trainer.step(micro_batches[{step.number}])", comment)
        record.weights[step.number] = copy_weights(self.trainer)
        if recipes.loss_factors:
            record.loss_factors[step.number] = max(recipes.loss_factors)

    def _save(self, keeps_earlier_save: bool) -> None:
        barrier()  # until all ranks have left an earlier save or load
        if self.subject.rank == 0:
            with trusted():
                self.folder.mkdir(exist_ok=True)
                if keeps_earlier_save:
                    damage.copy(self.folder, self.folder.with_name(EARLIER_CHECKPOINT))
        barrier()
        self._scope.run("trainer.save(folder)")

    def step_until_scale_rises(self, first: int, last: int) -> int | None:
        """Takes steps `first` to `last` on one batch. Returns the first that has a higher loss scale, or None."""
        with trusted():
            step = PlannedStep(1, self.subject.world_size, Steps())
            micro_batches = batches.of_rank(self.case, step, self.subject.rank)
        transcript.remark(
            f"Steps {first} to {last} at most, until the loss scale rises: trainer.step(micro_batches[1])"
        )
        previous_factor = math.inf
        for number in range(first, last + 1):
            recipes.loss_factors.clear()
            self.trainer.step([dict(batch) for batch in micro_batches])
            factor = max(recipes.loss_factors, default=previous_factor)
            if factor > previous_factor:
                return number
            previous_factor = factor
        return None

    def load(self) -> None:
        self._scope.run("trainer.load(folder)")

    def refuses_load(self) -> bool:
        """Loads. A refusal is an exception on all ranks. One on some ranks, or one by accident, is a `Mismatch`."""
        error_text, accident = "", None
        try:
            self.load()
        except refusals.LOAD_ERRORS as raised:
            error = refusals.unwrapped(raised)
            error_text = f"{type(error).__name__}: {error}"[:300]
            if refusals.is_accident(error):
                accident = causes.refusal_by(error)
        by_rank = all_gather((error_text, accident))
        texts = [text for text, _ in by_rank]
        raising = [rank for rank, text in enumerate(texts) if text]
        if raising and "" in texts:
            message = f"load raised on rank {raising[0]} ({texts[raising[0]]}), and not on rank {texts.index('')}"
            raise Mismatch(message, cause=causes.REFUSAL_BY_SOME_RANKS)
        for text, cause in by_rank:
            if cause is not None:
                raise Mismatch(f"load raised {text}, which is an accident and no refusal", cause=cause)
        return bool(raising)


def all_gather(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_own_group())
    return values


def barrier() -> None:
    if dist.get_world_size() > 1:
        dist.all_reduce(torch.zeros(1), group=_own_group())


def _own_group() -> Any:
    """A group of all ranks, so that our collectives cannot be matched with a stray one of the trainer's."""
    return hardware.subgroup(tuple(range(dist.get_world_size())), "gloo")


def _differing_ranks(history: WeightHistory) -> dict[int, WeightHistory]:
    """Collective. The weights themselves are sent only if their digests differ."""
    digests = all_gather(_digest(history))
    if len(set(digests)) == 1:
        return {}
    histories = all_gather(history)
    return {rank: histories[rank] for rank, digest in enumerate(digests) if digest != digests[0]}


def _digest(history: WeightHistory) -> bytes:
    digest = hashlib.sha256()
    for weights in history.values():
        for name in sorted(weights):
            digest.update(name.encode(errors="replace"))
            digest.update(measuring.digest(weights[name]))
    return digest.digest()
