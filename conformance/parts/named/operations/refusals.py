"""Loading a checkpoint that does not fit. The run goes on afterwards."""

import logging
import logging.handlers
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from conformance import causes
from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.compare import expect
from conformance.errors import Inapplicable

from ..cases import State
from ..helpers import Checkpoint
from ..layout import goes_unread
from .loading import Load
from .training import Look

if TYPE_CHECKING:
    from ..judge import Twins


_ABOUT_KEYS = [f"{change}-{what}" for change in ("missing", "extra", "renamed") for what in ("key", "option")]
_NO_TENSORS = {"number": "1.0", "list": "{}.tolist()", "none": "None"}
MISMATCHES = (*_ABOUT_KEYS, *_NO_TENSORS)
RESHAPES: dict[str, Callable[[list[int]], list[int]]] = {
    "longer": lambda shape: [*shape[:-1], sum(shape[-1:]) + 1],
    "scalar": lambda shape: [],
    "row": lambda shape: shape[1:],
    "ones": lambda shape: [1] * len(shape),
    "leading-one": lambda shape: [1, *shape],
    "flat": lambda shape: [torch.Size(shape).numel()],
    "transposed": lambda shape: shape[::-1],
    "shorter": lambda shape: [max(size - 1, 0) for size in shape[:1]] + shape[1:],
}
STRANGERS = (
    "prefixed",
    "one-renamed",
    "extra-name",
    "extra-group",
    "extra-empty-group",
    "merged",
    "split",
    "ungrouped",
)


def _pick(items: Any, index: int) -> Any:
    if not (choices := list(items)):
        raise Inapplicable("there is nothing to damage")
    return choices[index % len(choices)]


def _tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """By the source that reaches them in `other`."""
    entries = (
        (f"other['state'][{name!r}][{key!r}]", value)
        for name, state in checkpoint["state"].items()
        for key, value in state.items()
    )
    return {path: value for path, value in entries if isinstance(value, Tensor)}


class Refusal(Load):
    def change(self, state: State) -> None:
        super().change(state)
        state.used.add("atomic_loads")

    def must_refuse(self, twins: "Twins", what: str, name: str, named: type[Exception]) -> None:
        expect.that(
            twins.refuses_load(what, name, named),
            f"{what} was accepted, and must be refused",
            causes.ACCEPTED_CHECKPOINT,
        )

    def go_on(self, twins: "Twins") -> None:
        """What a refusal leaves behind is open, unless the case demands that it is nothing. So load a sound one."""
        if not twins.case.atomic_loads:
            twins.load()
        twins.compare_loaded()


@dataclass(frozen=True)
class LoadDamaged(Refusal):
    owner = "named.load.mismatch"
    flaw: str = owned("named.load.mismatch", "missing-key", by_value=True)
    target: int = index()
    key: int = index()

    def ready(self, state: State) -> bool:
        return bool(state.with_state) and (self.flaw in _ABOUT_KEYS or state.wrapped.keeps_tensors)

    def run(self, twins: "Twins") -> None:
        other = twins.save_to_edit()
        if self.flaw in _NO_TENSORS:
            path = _pick(
                (path for path, value in _tensors(other).items() if type(value) is Tensor), self.target + self.key
            )
            twins.theirs.run(f"{path} = {_NO_TENSORS[self.flaw].format(path + '.to_dense()')}")
            self.must_refuse(twins, f"a checkpoint with no tensor ({self.flaw}) for a tensor", "other", AssertionError)
            return self.go_on(twins)
        if self.flaw.endswith("key"):
            name = _pick((name for name, state in other["state"].items() if state), self.target)
            holder, keys = f"other['state'][{name!r}]", list(other["state"][name])
        else:
            at = self.target % len(other["param_groups"])
            # Not those of a scheduler, which either side may have alone.
            holder, keys = (
                f"other['param_groups'][{at}]",
                [key for key in other["param_groups"][at] if key in (*twins.plain.optimizer.defaults, "note")],
            )
        key = _pick(keys, self.key)
        # An entry without its only key counts as no state, which a load may accept. So that key goes by renaming.
        flaw = "renamed-key" if self.flaw == "missing-key" and len(keys) == 1 else self.flaw
        edits = {
            "missing": "del {0}[{1!r}]",
            "extra": "{0}[{2!r}] = {0}[{1!r}]",
            "renamed": "{0}[{2!r}] = {0}.pop({1!r})",
        }
        twins.theirs.run(
            edits[flaw.partition("-")[0]].format(holder, key, _pick(("stranger", "final_lr", "own_momentum"), self.key))
        )
        if twins.case.atomic_loads:  # which a load may take although the optimizer has none
            twins.theirs.run("for group in other['param_groups']: group.setdefault('initial_lr', 0.4)")
        self.must_refuse(twins, f"a checkpoint with a {flaw} ({key!r})", "other", ValueError)
        self.go_on(twins)


@dataclass(frozen=True)
class LoadReshaped(Refusal):
    owner = "named.load.shape"
    how: str = owned("named.load.shape", "longer", by_value=True)
    target: int = index()

    def ready(self, state: State) -> bool:
        shapes = (list(param.shape) for param in state.case.params if param.name in state.with_state)
        return state.wrapped.keeps_tensors and any(RESHAPES[self.how](shape) != shape for shape in shapes)

    def run(self, twins: "Twins") -> None:
        shapes = {path: list(value.shape) for path, value in _tensors(twins.save_to_edit()).items()}
        path = _pick((path for path, shape in shapes.items() if RESHAPES[self.how](shape) != shape), self.target)
        shape = RESHAPES[self.how](shapes[path])
        twins.theirs.run(f"{path} = torch.ones({shape}, dtype={path}.dtype, device=device)")
        self.must_refuse(twins, f"state of shape {shape} for {shapes[path]}", "other", ValueError)
        self.go_on(twins)


@dataclass(frozen=True)
class LoadTooEarly(Refusal):
    """Into a new optimizer, which then gets its state and loads after all."""

    owner = "named.load.uninitialised"
    restarts = True
    stepped: bool = owned("named.load.uninitialised", False)  # without gradients, which creates no state
    looked_at: bool = owned("named.load.uninitialised", False)

    def ready(self, state: State) -> bool:
        return bool(state.with_state) and not state.wrapped.eager

    def run(self, twins: "Twins") -> None:
        twins.save()
        twins.restart()
        if self.stepped:
            twins.stray([])
        if self.looked_at:
            Look().run(twins)
        self.must_refuse(twins, "a load before any state exists", "checkpoint", ValueError)
        twins.stray()
        twins.load()
        twins.compare_loaded()


@dataclass(frozen=True)
class LoadAhead(Refusal):
    """Into a new optimizer in which one parameter has no state yet."""

    owner = "named.load.missing-state"
    restarts = True
    target: int = index()
    looked_at: bool = owned("named.load.missing-state", False)
    frozen: bool = owned("named.load.missing-state", False)  # that parameter, during the load
    damaged: bool = owned("named.load.missing-state", False)  # a damaged one comes first
    overwritten: bool = owned("named.load.in-place", False)  # the checkpoint, afterwards

    def ready(self, state: State) -> bool:
        return len(state.with_state) > 1 and not state.wrapped.eager

    def run(self, twins: "Twins") -> None:
        name = _pick(sorted(twins.state.with_state), self.target)
        twins.save()
        twins.restart()
        twins.stray(twins.state.with_state - {name})
        if self.looked_at:
            Look().run(twins)
        if self.damaged and not goes_unread(twins.subject, twins.theirs["checkpoint"]):
            twins.theirs.run("other = cloned(checkpoint); other['param_groups'][-1]['stranger'] = 1")
            self.must_refuse(twins, "a checkpoint with an extra option", "other", ValueError)
        if self.frozen:
            twins.theirs.run(f"params[{name!r}].requires_grad_(False)")
        refused = twins.refuses_load(f"a checkpoint with state for {name!r}, which has none here,", "checkpoint")
        if self.frozen:
            twins.theirs.run(f"params[{name!r}].requires_grad_({name not in twins.state.frozen})")
        if refused:
            twins.stray([name])
            twins.load()
        if self.overwritten:
            twins.theirs.run("overwrite(checkpoint)")
        twins.compare_loaded()


@dataclass(frozen=True)
class LoadUnmatched(Refusal):
    owner = "named.load.unmatched"
    kind: str = owned("named.load.unmatched", "one-renamed", by_value=True)
    target: int = index()

    def ready(self, state: State) -> bool:
        sizes = [len(names) for names in state.groups if names]
        wanted = {"merged": len(sizes) > 1, "split": max(sizes, default=0) > 1, "ungrouped": bool(state.spare)}
        return bool(state.with_state) and wanted.get(self.kind, True)

    def run(self, twins: "Twins") -> None:
        other, what = twins.save_to_edit(), f"a checkpoint that does not match ({self.kind})"
        matching, refused = twins.theirs["cloned"](other), []
        usual = _complaints(lambda: twins.load("cloned(checkpoint)"))  # a warning that every load gives says nothing
        twins.theirs.run(self._edit(twins, other))
        given = _complaints(lambda: refused.append(twins.refuses_load(what, "other")))
        if refused[0]:
            return self.go_on(twins)
        expect.that(given - usual, f"{what} was accepted without a warning", causes.ACCEPTED_CHECKPOINT)
        if self.kind.startswith("extra"):
            twins.expect_loaded(matching)
        else:
            twins.load()
        twins.compare_loaded()

    def _edit(self, twins: "Twins", other: Checkpoint) -> str:
        """Each stranger has a new name, since an optimizer need not warn twice of one."""
        state, groups, stranger = "other['state']", "other['param_groups']", f"stranger{twins.loads}"
        name = _pick((name for name, entry in other["state"].items() if entry), self.target)
        first = twins.theirs.aliases
        sizes = [len({first.get(one, one) for one in group["params"]}) for group in other["param_groups"]]
        filled = [at for at, size in enumerate(sizes) if size > (self.kind == "split")]
        group = f"{groups}[{_pick(filled, self.target)}]"
        prefix = "module." * twins.loads
        return {
            "prefixed": f"{state} = {{{prefix!r} + name: entry for name, entry in {state}.items()}}\n"
            f"for group in {groups}: group['params'] = [{prefix!r} + name for name in group['params']]",
            "one-renamed": f"{state}[{stranger!r}] = {state}.pop({name!r})",
            "extra-name": f"{state} = {{{stranger!r}: cloned({state}[{name!r}]), **{state}}}",
            "ungrouped": f"{state}[{[*twins.state.spare, ''][0]!r}] = cloned({state}[{name!r}])",
            "extra-group": f"{groups}.insert(0, {{**{group}, 'params': [{stranger!r}]}})",
            "extra-empty-group": f"{groups}.append({{**{group}, 'params': []}})",
            "merged": f"{groups}[{filled[0]}]['params'] += {groups}.pop({filled[-1]})['params']\n"
            f"{groups}[{filled[0]}]['params'].sort()",
            "split": f"{groups}.append({{**{group}, 'params': [{group}['params'].pop()]}})",
        }[self.kind]


@dataclass(frozen=True)
class LoadBothNames(Refusal):
    """The groups list a tied parameter under both of its names, as PyTorch's do. That loads, or draws a complaint."""

    owner = "named.tied"

    def ready(self, state: State) -> bool:
        return any(param.alias is not None and param.name in state.with_state for param in state.case.params)

    def run(self, twins: "Twins") -> None:
        other, refused = twins.save_to_edit(), []
        for at, group in enumerate(other["param_groups"]):
            pairs = (pair for pair in twins.theirs.aliases.items() if set(pair) & set(group["params"]))
            twins.theirs.run(f"other['param_groups'][{at}]['params'] = {sorted(set(group['params']).union(*pairs))}")
        matching = twins.theirs["cloned"](other)
        if _complaints(lambda: refused.append(twins.refuses_load("both names", "other"))) or refused[0]:
            twins.load()
        else:
            twins.expect_loaded(matching)
        twins.compare_loaded()


def _complaints(action: Callable[[], object]) -> set[str]:
    """The warnings that `action` gives, through `warnings` or `logging`."""
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    loggers = [
        logging.root,
        *(one for one in logging.root.manager.loggerDict.values() if not getattr(one, "propagate", True)),
    ]
    for logger in loggers:
        logger.addHandler(handler)  # type: ignore[union-attr]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
    finally:
        for logger in loggers:
            logger.removeHandler(handler)  # type: ignore[union-attr]
    return {str(warning.message) for warning in caught} | {record.getMessage() for record in handler.buffer}
