"""What a case does with its model. Each operation runs the same lines under DDP and under the implementation."""

from .changes import CHANGES, Change, Reload, Restart
from .hooks import WEIGHT_HOOKS, CommHook, CountBuckets, GradientHook, Watch, WeightHook
from .interface import BAD_DEVICES, REFUSED, Inspect, Refuse, RefuseDevice, RefuseSharded
from .other_modules import Aside, Bystander
from .passes import Abandon, Accumulate, Evaluate, InferFirst, Train

__all__ = [
    "BAD_DEVICES",
    "CHANGES",
    "REFUSED",
    "WEIGHT_HOOKS",
    "Abandon",
    "Accumulate",
    "Aside",
    "Bystander",
    "Change",
    "CommHook",
    "CountBuckets",
    "Evaluate",
    "GradientHook",
    "InferFirst",
    "Inspect",
    "Refuse",
    "RefuseDevice",
    "RefuseSharded",
    "Reload",
    "Restart",
    "Train",
    "Watch",
    "WeightHook",
]
