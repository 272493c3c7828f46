"""The operations of a program. Each says when it is possible, which calls it makes, and what it compares."""

from .groups import AddGroup, AddInvalid, BuildInvalid, ReadGroups, SetOption
from .initial_state import InitState
from .loading import Exchange, LoadPartial, Save
from .protocol import CheckpointHooks, Copy, ReadDefaults, ScaledSteps, StepHooks, ZeroGrad
from .refusals import LoadAhead, LoadDamaged, LoadReshaped, LoadTooEarly
from .resuming import Resume
from .training import BuildAnother, Freeze, Look, ReadState, Schedule, Step
from .unmatched import LoadBothNames, LoadUnmatched

# The cases are generated from this list, so its order is part of their digests.
__all__ = [
    "AddGroup",
    "AddInvalid",
    "BuildAnother",
    "BuildInvalid",
    "CheckpointHooks",
    "Copy",
    "Exchange",
    "Freeze",
    "InitState",
    "LoadAhead",
    "LoadBothNames",
    "LoadDamaged",
    "LoadPartial",
    "LoadReshaped",
    "LoadTooEarly",
    "LoadUnmatched",
    "Look",
    "ReadDefaults",
    "ReadGroups",
    "ReadState",
    "Resume",
    "Save",
    "ScaledSteps",
    "Schedule",
    "SetOption",
    "Step",
    "StepHooks",
    "ZeroGrad",
]
