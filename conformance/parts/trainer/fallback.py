"""Another optimizer in place of one that the library does not offer.

Every case needs some optimizer, so a missing one cannot be left out as other features are.
"""

from collections.abc import Iterator
from dataclasses import replace

from conformance.clauses import transcript
from conformance.clauses.subject import Subject, trusted
from conformance.compare import tally

from . import models, recipes
from .cases import Job
from .side import TrainerSide

_PREFERRED = ("adamw", "adam", "amsgrad", "momentum", "adagrad", "sgd")  # those with state first


def first_trainer(subject: Subject, case: Job) -> TrainerSide:
    """The first trainer of a case. Its `case` names the optimizer that it really has. Collective."""
    try:
        return TrainerSide(subject, case)
    except NotImplementedError:
        if case.no_stand_in:
            raise
        offered = _with_offered_optimizer(subject, case)
        if offered == case:  # the library lacks something else, or offers no optimizer at all
            raise
    transcript.remark("That optimizer is not offered, so another is used.")
    tally.went_without("trainer.optimizers")
    return TrainerSide(subject, offered)


def _with_offered_optimizer(subject: Subject, case: Job) -> Job:
    for candidate in _candidates(case):
        if _is_offered(subject, candidate):
            return candidate
    return case


def _candidates(case: Job) -> Iterator[Job]:
    """The case itself, and then the smallest changes first."""
    for optimizer in dict.fromkeys([case.optimizer, *_PREFERRED]):
        for option in dict.fromkeys([case.option, ""]):
            yield replace(case, optimizer=optimizer, option=option).effective()


def _is_offered(subject: Subject, case: Job) -> bool:
    optimizer_only = Job(optimizer=case.optimizer, option=case.option)
    with trusted():
        model = models.build(optimizer_only)
        recipe = recipes.recipe(optimizer_only, model, subject.device)
    try:
        subject.impl.make_trainer(model, recipe)
    except NotImplementedError:
        return False
    return True
