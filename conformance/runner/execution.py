"""What a worker does with a case."""

import warnings
from typing import Any

import torch
import torch.distributed as dist

from .. import implementation, namesakes, transcript
from ..case import Case
from ..catalogue import CLAUSES
from ..compare import tally
from ..ranks import hardware
from ..sources import Trace
from ..subject import Subject
from .outcome import Evidence


def prepare(spec: str, folder: str) -> None:
    implementation.loaded(spec, folder)


def new_sources(spec: str, folder: str) -> frozenset[Trace]:
    return implementation.loaded(spec, folder).news()


def check(spec: str, folder: str, clause_id: str, case: Case, /, **stage: Any) -> tuple[Evidence, Any]:
    """`stage` are the fields of `Subject` for a case of several. Also returns what the check did, on rank 0."""
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    subject = Subject(implementation.load(spec, folder), hardware.current_device(), *place, **stage)
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")  # whatever PYTHONWARNINGS says, a warning is no fault
        try:
            with tally.counting() as counted:
                returned = CLAUSES[clause_id].check(subject, case)
        finally:
            namesakes.require_none_imported()
    reached = clause_id not in counted.missed
    evidence = Evidence(
        compared=reached and counted.comparisons > 0,
        left_to=frozenset([counted.left_to] if counted.left_to and not reached else []),
        lacking=counted.lacking,
        sources=new_sources(spec, folder),
        missed=counted.missed,
        refused=counted.refused,
        refused_for=counted.refused_for,
        calls=tuple(transcript.lines()) if subject.rank == 0 else (),
    )
    return evidence, returned if subject.rank == 0 else None
