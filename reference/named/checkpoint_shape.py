"""Refuses what is not laid out as a checkpoint, before anything reads it as one."""

import os
from collections.abc import Collection, Mapping
from typing import Any

_REMEDY = "pass what state_dict() returned"


def require_mapping(what: str, value: object) -> None:
    if isinstance(value, Mapping):
        return
    remedy = _REMEDY
    if isinstance(value, str | os.PathLike):
        remedy = "read the file with torch.load() first"
    raise TypeError(f"{what} must be a dict, not a {type(value).__name__}: {remedy}")


def require_shape(checkpoint: Mapping[str, Any]) -> None:
    lacking = {"state", "param_groups"} - checkpoint.keys()
    if lacking:
        raise ValueError(f"the checkpoint lacks {sorted(lacking)}: {_REMEDY}")
    require_mapping("the checkpoint's 'state'", checkpoint["state"])
    for name, state in checkpoint["state"].items():
        require_mapping(f"the state of {name!r}", state)
    _require_list("the checkpoint's 'param_groups'", checkpoint["param_groups"])
    for index, group in enumerate(checkpoint["param_groups"]):
        require_mapping(f"group {index} of the checkpoint", group)
        _require_list(f"'params' of group {index}", group.get("params"))


def _require_list(what: str, value: object) -> None:
    if not isinstance(value, Collection) or isinstance(value, str | bytes | Mapping):
        raise TypeError(f"{what} must be a list, not a {type(value).__name__}: {_REMEDY}")
