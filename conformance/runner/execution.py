"""What a worker does with a case."""

import warnings

import torch
import torch.distributed as dist

from .. import feature, implementation
from ..case import Case
from ..catalogue import CLAUSES
from ..ranks import hardware
from ..subject import Subject


def prepare(spec: str, folder: str) -> None:
    implementation.load(spec, folder)


def check(spec: str, folder: str, clause_id: str, case: Case) -> None:
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    subject = Subject(implementation.load(spec, folder), hardware.current_device(), *place)
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")  # whatever PYTHONWARNINGS says, a warning is no fault
        CLAUSES[clause_id].check(subject, feature.narrowed(subject, clause_id, case))
