"""Options, groups and checkpoints in another form than the one in which they were first given."""

import random
from collections.abc import Callable
from typing import Any

from .side import Checkpoint


def decoyed(options: dict[str, Any], decoys: dict[str, Any]) -> dict[str, Any]:
    """The same keys with other values. The keys that start with `note` are the user's own, which no step reads."""
    notes = {key: "decoy" for key in options if key.startswith("note")}
    return {
        key: ({"tensor_lr": 0.77, "foreach": False} | decoys | notes).get(key, value) for key, value in options.items()
    }


def reversed_but_for_the_empty(groups: list[Any], members: Callable[[Any], Any]) -> list[Any]:
    empty = iter([group for group in groups if not members(group)])
    return [group if members(group) else next(empty) for group in reversed(groups)]


def shuffled(checkpoint: Checkpoint) -> Checkpoint:
    """The same content with every order changed that carries no meaning."""
    groups = reversed_but_for_the_empty(checkpoint["param_groups"], lambda group: group["params"])
    states = list(checkpoint["state"].items())
    random.Random(len(states)).shuffle(states)
    return {
        **checkpoint,
        "state": {name: dict(reversed(state.items())) for name, state in reversed(states)},
        "param_groups": [dict(reversed(group.items())) for group in groups],
    }


def reshaped(group: dict[str, Any], form: str = "list") -> dict[str, Any]:
    """The group with its `params` in another of the forms that are allowed."""
    members = group["params"]
    forms = {
        "list": members,
        "tuple": tuple(members),
        "generator": (member for member in members),
        "view": dict(enumerate(members)).values(),
        "tensor": members[0] if len(members) == 1 else members,
    }
    return {**group, "params": forms[form]}
