"""Runs a program on the implementation and on `torch.optim` side by side, and compares after each operation."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from ..compare import expect, tally
from ..errors import Inapplicable, Mismatch
from ..subject import Subject, trusted
from .cases import RESUME, STEP, Op, Program
from .layout import goes_unread, require_usual
from .side import Checkpoint, Side, Spread, through_a_file
from .variations import decoyed, reshaped, reversed_but_for_the_empty, shuffled

Layout = list[tuple[list[str], dict[str, Any]]]


class Twins:
    """`theirs` is under test. `plain` is the wrapped optimizer alone, and is never interrupted.

    Weights are always compared. `watch` adds `state`, `param_groups` or `state_dict`, so that a clause looks only
    through what it is about.
    """

    def __init__(
        self,
        subject: Subject,
        case: Program,
        watch: Iterable[str] = ("state_dict",),
        build: Callable[..., Any] | None = None,
        spread: Spread = list,
    ) -> None:
        self.subject, self.case, self.watch, self.spread = subject, case, watch, spread
        self.build = build or subject.impl.NamedOptimizer
        self.steps, self.scheduled, self.loads_stateless, self.rebuilt = 0, "", False, False
        self.resumed = False
        self.layout: Layout = [
            ([p.name for p in case.params if p.group is not None and p.group % len(case.groups) == index], options)
            for index, options in enumerate(case.groups)
        ]
        with trusted():
            self.plain = Side(subject, case, spread)
            self.options = {"lr": 0.1, **self.plain.wrapped.base, **case.options}
            groups: list[Any] = [self.plain.group(*group) for group in self.layout]
            groups = groups or list(self.plain.params.values())
            self.plain.optimizer = self.plain.wrapped.build(groups, **self.plain.options(self.options))
        self.theirs = self._construct(case, self.layout, self.options)
        self.layout = self.layout or [(list(self.plain.params), {})]

    def _construct(self, case: Program, layout: Layout, options: dict[str, Any]) -> Side:
        side = Side(self.subject, case, self.spread)
        groups = [side.group(*group) for group in layout] or None
        side.optimizer = self.build(dict(side.named_parameters()), side.wrapped.build, groups, **side.options(options))
        return side

    def play(self, ops: Iterable[Op] | None = None) -> "Twins":
        for op in self.case.ops if ops is None else ops:
            for _ in range(op.times):
                getattr(self, op.do)(op)
            self.compare(f"after {op.do}")
        return self

    def train_on(self) -> None:
        self.play([Op(), Op()])

    def play_to_resume(self) -> None:
        """For a clause about loading. A `resume` with nothing to save does nothing, and leaves only steps."""
        self.play().train_on()
        if not self.resumed:
            tally.nothing_compared()

    def names(self, indices: Iterable[int]) -> list[str]:
        return [self.case.params[index % len(self.case.params)].name for index in indices]

    def both(self, action: Callable[[Side], object]) -> None:
        with trusted():
            action(self.plain)
        action(self.theirs)

    # Operations

    def step(self, op: Op) -> None:
        """`on` have no gradient. With `zeros`, the others' gradients are zero."""
        self.steps += 1
        for side in (self.plain, self.theirs):
            side.set_gradients(self.names(op.on), self.steps, scale=float("zeros" not in op.how))
        self.both(Side.step)

    def set(self, op: Op) -> None:
        index = sum(op.on) % len(self.layout)
        self.both(lambda side: self._group_at(side, index).update(side.options(op.options)))

    def schedule(self, op: Op) -> None:
        if op.how and not self.scheduled:
            self.scheduled = op.how[0]
            self.both(lambda side: side.schedule(self.scheduled))

    def freeze(self, op: Op) -> None:
        """Freeze `on`, or thaw those that are frozen."""
        for name in self.names(op.on):
            self.both(lambda side: side.params[name].requires_grad_(not side.params[name].requires_grad))  # noqa: B023

    def look(self, op: Op) -> None:
        """Read each trained parameter's state as a logger would. In `torch.optim` that leaves an empty entry."""
        for name in (name for names, _ in self.layout for name in names):
            with contextlib.suppress(KeyError):
                len(self.theirs.optimizer.state[self.theirs.params[name]])

    def add(self, op: Op) -> None:
        """Add those of `on` that are in no group. `how` may give the form of `params`."""
        names = [name for name in dict.fromkeys(self.names(op.on)) if name in self.ungrouped()]
        if not names:
            return
        # A checkpoint has no defaults, so those of a rebuilt optimizer are still decoys.
        options = {**self.plain.optimizer.defaults, **op.options} if self.rebuilt else op.options
        with trusted():
            self.plain.optimizer.add_param_group(self.plain.group(names, options))
        self.theirs.optimizer.add_param_group(reshaped(self.theirs.group(names, options), *op.how[:1]))
        self.layout.append((names, op.options))

    def resume(self, op: Op) -> None:
        """Save, and load into an optimizer with other options and other state. `how` may hold:

        `rewind`: into the same optimizer, after it has strayed. `reorder`: parameters and groups in another order.
        `shuffle`: the checkpoint's too. `freeze`, `clear`: flags and gradients change after initialisation.
        `twice`: load it again after straying. `cpu`: the checkpoint comes back on the CPU.
        `defaults`: the new optimizer keeps its default options, some of which are integers.
        """
        if not self.plain.state() and not self.loads_stateless:
            return
        grouped = len(self.plain.params) - len(self.ungrouped())
        if self.plain.wrapped.eager and len(self.plain.state()) < grouped:
            return  # a new optimizer would have state for more parameters than the checkpoint
        self.resumed = True
        checkpoint = self.save("cpu" if "cpu" in op.how else None)
        schedule = self.theirs.scheduler and self.theirs.scheduler.state_dict()
        if "rewind" not in op.how:
            # A scheduler knows the groups by position.
            self.rebuild(reorder="reorder" in op.how and not self.scheduled, defaults="defaults" in op.how)
            if self.scheduled:
                self.theirs.schedule(self.scheduled)
        if "shuffle" in op.how and not goes_unread(self.subject, checkpoint):
            checkpoint = shuffled(checkpoint)
        for _ in range(2 if "twice" in op.how else 1):
            self.stray()
            for param in self.theirs.params.values():
                param.requires_grad_(param.requires_grad and "freeze" not in op.how)
                param.grad = None if "clear" in op.how else param.grad
            self.theirs.optimizer.load_state_dict(checkpoint)
        for name, param in self.theirs.params.items():
            param.requires_grad_(self.plain.params[name].requires_grad)
        if schedule:
            self.theirs.scheduler.load_state_dict(schedule)

    # Pieces of operations

    def ungrouped(self) -> list[str]:
        return [name for name in self.plain.params if not any(name in names for names, _ in self.layout)]

    def save(self, map_location: str | None = None) -> Checkpoint:
        return through_a_file(self.theirs.optimizer.state_dict(), map_location)

    def save_to_edit(self) -> Checkpoint:
        """For a check that reads or edits it, and so needs the usual layout."""
        require_usual(self.subject, checkpoint := self.save())
        return checkpoint

    def saved_state(self) -> dict[str, Any]:
        """By name. For another layout it is the live state, if that can stand for it."""
        checkpoint = self.theirs.optimizer.state_dict()
        if goes_unread(self.subject, checkpoint) and "state" in _live_views(self.subject):
            return self.theirs.state()
        require_usual(self.subject, checkpoint)
        return checkpoint["state"]

    def rebuild(self, reorder: bool = False, defaults: bool = False) -> None:
        """Replace `theirs` by a new optimizer with other options and no state, as a restarted job would build it."""
        case, others, self.rebuilt = self.case, {"lr": 0.77, **self.plain.wrapped.decoys}, True
        options = {**decoyed(self.options, others), **others}
        if defaults:
            options = {key: value for key, value in options.items() if key not in (*others, "tensor_lr")}
            options |= self.plain.wrapped.base
        layout = [(names, decoyed(own, others)) for names, own in self.layout]
        if reorder:
            case = dataclasses.replace(case, params=case.params[::-1])
            layout = reversed_but_for_the_empty(layout, lambda group: group[0])
            layout = [(names[::-1], own) for names, own in layout]
        self.theirs = self._construct(case, layout if self.case.groups or len(layout) > 1 else [], options)
        for name, param in self.theirs.params.items():
            param.requires_grad_(self.plain.params[name].requires_grad)
        self.theirs.copy_weights(self.plain)

    def stray(self, names: Iterable[str] | None = None) -> None:
        """Step `theirs` on unrelated gradients, for the parameters that `plain` has state for, and undo the weights."""
        wanted = set(self.plain.state() if names is None else names)
        for name, param in self.theirs.params.items():
            param.requires_grad_(name in wanted)
        self.theirs.set_gradients((), "stray", self.steps)
        self.theirs.optimizer.step()
        for name, param in self.theirs.params.items():
            param.requires_grad_(self.plain.params[name].requires_grad)
        self.theirs.copy_weights(self.plain)

    def expected_checkpoint(self) -> Checkpoint:
        return expect.snapshot({"state": self.plain.state(), "param_groups": self.plain.groups()})

    def expect_loaded(self, checkpoint: Checkpoint) -> None:
        """Put into `plain` what loading this part of an `expected_checkpoint` must give."""
        for name, state in checkpoint["state"].items():
            self.plain.optimizer.state[self.plain.params[name]] = expect.snapshot(state)
        for saved, index in zip(
            checkpoint["param_groups"], _match(checkpoint["param_groups"], self.plain.groups()), strict=True
        ):
            self.plain.optimizer.param_groups[index].update({k: v for k, v in saved.items() if k != "params"})

    def require_state(self) -> None:
        if not self.plain.state():
            raise Inapplicable("no parameter has state")

    def _group_at(self, side: Side, index: int) -> dict[str, Any]:
        """The live group that is at `index` in `plain`. After a rebuild, `theirs` may have it elsewhere."""
        return side.optimizer.param_groups[_match(self.plain.groups(), side.groups())[index]]

    # Comparison

    def compare(self, when: str) -> None:
        try:
            self._compare()
        except Mismatch as mismatch:
            since = " of a resumed run" * (self.resumed or self.rebuilt)
            raise Mismatch(f"step {self.steps}{since}, {when}: {mismatch}") from None

    def _compare(self) -> None:
        """The weights come first: a checkpoint that differs beside right weights is a fault of saving."""
        expect.same("weights", self.theirs.params, self.plain.params)
        self._same_live(self.watch)
        if "state_dict" in self.watch and (self.plain.state() or self.loads_stateless):
            if goes_unread(self.subject, checkpoint := self.theirs.optimizer.state_dict()):
                self._same_live(_live_views(self.subject))
            else:
                self.same_checkpoint(checkpoint)

    def _same_live(self, views: Iterable[str]) -> None:
        if "param_groups" in views:
            self._same_groups("param_groups", self.theirs.groups())
        if "state" in views:
            expect.same("state", self.theirs.state(), self.plain.state())

    def same_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A tied parameter may appear under either of its names, or both."""
        first, expected = self.theirs.aliases, self.plain.state()
        found = {name: state for name, state in checkpoint["state"].items() if state}
        expect.same(
            "the names with state", sorted({first.get(name, name) for name in found}, key=str), sorted(expected)
        )
        for name, state in found.items():
            expect.same(f"state_dict()['state'][{name!r}]", state, expected[first.get(name, name)])
        groups = [
            {**group, "params": sorted({first.get(name, name) for name in group["params"]})}
            for group in checkpoint["param_groups"]
        ]
        self._same_groups("state_dict()['param_groups']", groups)

    def _same_groups(self, what: str, groups: list[dict[str, Any]]) -> None:
        expected = self.plain.groups()
        expect.same(
            f"the members of {what}", sorted(g["params"] for g in groups), sorted(g["params"] for g in expected)
        )
        for wanted, index in zip(expected, _match(expected, groups), strict=True):
            shown = {key: value for key, value in groups[index].items() if key in wanted}
            expect.same(f"{what}[{index}]", shown, wanted)


def _live_views(subject: Subject) -> tuple[str, ...]:
    """Those of `state` and `param_groups` that are right after the plainest resume. Other clauses demand that."""
    return _views_of(subject.impl.NamedOptimizer, subject.device)


@cache
def _views_of(build: Any, device: torch.device) -> tuple[str, ...]:
    views = []
    for view in ("state", "param_groups"):
        with tally.counting(), contextlib.suppress(Exception):
            Twins(Subject(None, device), Program(ops=[STEP, RESUME]), [view], build).play()
            views.append(view)
    return tuple(views)


def _match(groups: list[dict[str, Any]], among: list[dict[str, Any]]) -> list[int]:
    """For each group, the index of the one with the same names. Empty groups match in order."""
    free = {index: group["params"] for index, group in enumerate(among)}
    found = []
    for group in groups:
        expect.that(group["params"] in free.values(), f"no group holds just {group['params']}")
        found.append(next(index for index, names in free.items() if names == group["params"]))
        del free[found[-1]]
    return found
