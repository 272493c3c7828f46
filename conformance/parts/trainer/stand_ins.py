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
from .driver import Driver

_PREFERRED = ("adamw", "adam", "amsgrad", "momentum", "adagrad", "sgd")  # those with state first


def first_driver(subject: Subject, case: Job) -> Driver:
    """The first trainer of a case. Its `case` names the optimizer that it really has. Collective."""
    try:
        return Driver(subject, case)
    except NotImplementedError:
        if case.no_stand_in:
            raise
        offered = next((one for one in _candidates(case) if _is_offered(subject, one)), case)
        if offered == case:  # it lacks something else
            raise
    transcript.remark("That optimizer is not offered, so another stands in.")
    tally.went_without("trainer.optimizers")
    return Driver(subject, offered)


def _candidates(case: Job) -> Iterator[Job]:
    """The case itself, and then the smallest changes first."""
    for optimizer in dict.fromkeys([case.optimizer, *_PREFERRED]):
        for option in dict.fromkeys([case.option, ""]):
            yield replace(case, optimizer=optimizer, option=option).effective()


def _is_offered(subject: Subject, case: Job) -> bool:
    plainest = Job(optimizer=case.optimizer, option=case.option)
    with trusted():
        model = models.build(plainest)
        recipe = recipes.recipe(plainest, model, subject.device)
    try:
        subject.impl.make_trainer(model, recipe)
    except NotImplementedError:
        return False
    return True
