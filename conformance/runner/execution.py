"""What a worker does with a case."""

import warnings
from typing import Any

import torch
import torch.distributed as dist

from conformance.clauses import transcript
from conformance.clauses.case import Case
from conformance.clauses.subject import Subject
from conformance.compare import tally
from conformance.errors import attach_calls
from conformance.loading import implementation, namesakes
from conformance.loading.sources import Trace
from conformance.parts.catalogue import CLAUSES
from conformance.ranks import hardware
from conformance.verdict.outcome import Evidence


def prepare(spec: str, folder: str) -> None:
    implementation.loaded(spec, folder)


def new_sources(spec: str, folder: str) -> frozenset[Trace]:
    return implementation.loaded(spec, folder).news()


def check(spec: str, folder: str, clause_id: str, case: Case, /, **stage: Any) -> tuple[Evidence, Any]:
    """`stage` are the fields of `Subject` for a case of several. Also returns what the check did, on rank 0."""
    transcript.clear()
    try:
        return _check(spec, folder, clause_id, case, stage)
    except BaseException as error:
        attach_calls(error, transcript.lines())
        raise


def _check(spec: str, folder: str, clause_id: str, case: Case, stage: dict[str, Any]) -> tuple[Evidence, Any]:
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    subject = Subject(implementation.load(spec, folder), hardware.current_device(), *place, **stage)
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")  # whatever PYTHONWARNINGS says, a warning is no fault
        try:
            with tally.counting() as counted:
                returned = CLAUSES[clause_id].check(subject, case)
        finally:
            namesakes.require_none_imported()
    hardware.finish()  # a card reports its errors late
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
