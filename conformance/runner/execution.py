"""What a worker does with a case."""

import warnings
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from conformance.clauses import transcript
from conformance.clauses.case import Case
from conformance.clauses.subject import Subject
from conformance.compare import tally
from conformance.errors import attach_calls
from conformance.loading import implementation, name_clashes
from conformance.loading.sources import LoadedCode
from conformance.parts.catalogue import CLAUSES
from conformance.ranks import hardware
from conformance.verdict.outcome import PassedCase


def prepare(spec: str, folder: str) -> None:
    implementation.loaded(spec, folder)


def new_sources(spec: str, folder: str) -> frozenset[LoadedCode]:
    return implementation.loaded(spec, folder).take_new()


def check(spec: str, folder: str, clause_id: str, case: Case, /, **stage: Any) -> tuple[PassedCase, Any]:
    """Run one stage of a case. `stage` holds the fields `stage`, `earlier` and `folder` of the `Subject`.

    Returns what the case showed on this rank, and on rank 0 also what the clause's check returned.
    """
    transcript.clear()
    try:
        return _check(spec, folder, clause_id, case, stage)
    except BaseException as error:
        attach_calls(error, transcript.lines())
        raise


def _check(spec: str, folder: str, clause_id: str, case: Case, stage: dict[str, Any]) -> tuple[PassedCase, Any]:
    rank, world_size = 0, 1
    if dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    subject = Subject(implementation.load(spec, folder), hardware.current_device(), rank, world_size, **stage)
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")  # a warning never fails a case, whatever PYTHONWARNINGS says
        try:
            with tally.counting() as counted:
                returned = CLAUSES[clause_id].check(subject, case)
        finally:
            name_clashes.require_none_imported()
    hardware.finish()  # an accelerator reports its errors only when it is synchronized

    reached = clause_id not in counted.missed
    left_to = []
    if counted.left_to and not reached:
        left_to.append(counted.left_to)
    passed = PassedCase(
        compared=reached and counted.comparisons > 0,
        left_to=frozenset(left_to),
        lacking=counted.lacking,
        sources=new_sources(spec, folder),
        missed=counted.missed,
        refused=counted.refused,
        refused_for=counted.refused_for,
    )
    if rank > 0:
        return passed, None
    return replace(passed, calls=tuple(transcript.lines())), returned
