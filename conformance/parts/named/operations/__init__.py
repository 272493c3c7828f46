"""The operations of a program. Each says when it is possible, what it changes, and the calls that it makes."""

from .groups import AddGroup, AddInvalid, BuildInvalid, ReadGroups, SetOption
from .initial_state import InitState
from .loading import Exchange, LoadPartial, Resume, Save
from .protocol import CheckpointHooks, Copy, ReadDefaults, ScaledSteps, StepHooks, ZeroGrad
from .refusals import LoadAhead, LoadBothNames, LoadDamaged, LoadReshaped, LoadTooEarly, LoadUnmatched
from .training import BuildAnother, Freeze, Look, ReadState, Schedule, Step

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
