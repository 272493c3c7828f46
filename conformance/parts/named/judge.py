"""Runs a program on the implementation and on `torch.optim` side by side, and compares after each operation."""

import contextlib
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import torch

from conformance.clauses import transcript
from conformance.clauses.subject import Subject, trusted
from conformance.clauses.transcript import call
from conformance.compare import expect, tally
from conformance.errors import Inapplicable, Mismatch, about_saved_state

from .cases import Op, Program
from .helpers import Checkpoint, reversed_but_for_the_empty
from .layout import goes_unread, require_usual
from .operations import Resume, Step
from .side import SCHEDULERS, Side


def play(subject: Subject, case: Program) -> None:
    case = case.effective()
    twins = Twins(subject, case)
    if not case.listed_twice:
        twins.construct()
    elif expect.refused("a parameter listed twice", twins.construct):
        return
    twins.play(case.ops).play([Step(times=2, closure="positional" * (case.optimizer == "LBFGS"))])


class Twins:
    """`theirs` is under test. `plain` is the wrapped optimizer alone, and is never interrupted.

    The weights are compared after every operation. All else is looked at only by the operations that are about it.
    """

    def __init__(self, subject: Subject, case: Program, build: Any = None, ranks: int = 0) -> None:
        if not case.params:
            raise Inapplicable("the case has no parameters")
        self.subject, self.case, self.state = subject, case, case.start()
        self.steps, self.loads, self.stopped = 0, 0, False
        self.plain = Side(subject, case, ranks=ranks)
        self.theirs = Side(subject, case, build or subject.impl.NamedOptimizer, ranks)
        self.options = {"lr": 0.1, **self.state.wrapped.base, **case.options}
        self.theirs.layout = [(list(names), own) for names, own in zip(self.state.groups, case.groups, strict=False)]
        with trusted():
            self.plain.create_params(self.state.frozen)
            self.plain.build_plain(self.theirs.layout, self.options)
            self.plain.copy_if_asked()

    def construct(self) -> "Twins":
        if self.case.scale != 1 and self.theirs.shown:
            transcript.remark(f"All gradients are {self.case.scale} times their usual size.")
        self.theirs.create_params(self.state.frozen)
        self.theirs.build_named(self.theirs.layout, self.options)
        self.theirs.copy_if_asked()
        return self

    def play(self, ops: Iterable[Op]) -> "Twins":
        for op in ops:
            if self.stopped or self.state.over:
                break
            try:
                op.run(self)
                expect.same("params", self.theirs.params, self.plain.params)
            except Mismatch as mismatch:
                since = " of a resumed run" * bool(self.loads)
                with about_saved_state(self.loads > 0):
                    raise Mismatch(f"step {self.steps}{since}: {mismatch}", cause=mismatch.cause) from None
            op.advance(self.state)
        return self

    def both(self, source: str) -> None:
        with trusted():
            self.plain.run(source)
        self.theirs.run(source)

    def same(self, expression: str) -> None:
        with trusted():
            expected = self.plain.read(expression)
        expect.same(expression, self.theirs.read(expression, "must be as with torch.optim alone"), expected)

    # What a restarted job does

    def save(self, direct: bool = False, map_location: str = "") -> None:
        saved = "optimizer.state_dict()"
        self.theirs.run(f"checkpoint = {saved if direct else call('through_a_file', saved, map_location)}")
        if self.state.scheduler:
            self.theirs.run("schedule = copy.deepcopy(scheduler.state_dict())")

    def save_to_edit(self) -> Checkpoint:
        """Also makes `other`, a checkpoint with other values. That needs the usual layout."""
        self.theirs.run("checkpoint = cloned(optimizer.state_dict())")
        require_usual(self.subject, self.theirs["checkpoint"])
        self.theirs.run("other = with_other_values(checkpoint)")
        return self.theirs["other"]

    def restart(self, options: str = "", reorder: bool = False, regrown: bool = False, scheduled: bool = True) -> None:
        """Replace `theirs` by a new optimizer without state. Its `options` are others, its "defaults" or the "same"."""
        theirs, wrapped = self.theirs, self.state.wrapped
        if self.state.hooked:
            self.both("for handle in handles: handle.remove()")
        decoys = {"lr": 0.77, **wrapped.decoys}
        given = self.options if options == "same" else {**_decoyed(self.options, decoys), **decoys}
        if options == "defaults":
            given = {key: value for key, value in given.items() if key not in (*decoys, "tensor_lr")} | wrapped.base
        if reorder:
            theirs.reversed = not theirs.reversed
            theirs.layout = [(n[::-1], own) for n, own in reversed_but_for_the_empty(theirs.layout, lambda one: one[0])]
        layout = [(names, own if options == "same" else _decoyed(own, decoys)) for names, own in theirs.layout]
        at_first = max(len(layout) - regrown, 1)
        theirs.run("weights = params")
        theirs.create_params(self.state.frozen)
        theirs.run("put(params, weights)")
        theirs.build_named(layout[:at_first], given)
        for group in layout[at_first:]:
            theirs.run(f"optimizer.add_param_group({theirs.group(*group)})")
        theirs.copy_if_asked()
        if self.state.scheduler and scheduled:
            theirs.run(f"scheduler = {SCHEDULERS[self.state.scheduler]}\nscheduler.load_state_dict(schedule)")

    def stray(self, names: Collection[str] | None = None) -> None:
        names = sorted(self.state.with_state if names is None else names)
        self.theirs.run(f"step_elsewhere(optimizer, params, {names})", "other state, and the same weights")
        self.theirs["log"].clear()

    def load(self, name: str = "checkpoint", comment: str = "") -> None:
        self.loads += 1
        self.theirs.run(f"optimizer.load_state_dict({name})", comment)

    def refuses_load(self, what: str, name: str, *named: type[Exception]) -> bool:
        """Where the case demands it, a refusal must change nothing. Its type is then for other cases to check."""
        if not self.case.atomic_loads:
            return expect.refused(
                what, lambda: self.load(name, "must be refused" if named else "may be refused"), *named
            )
        return self.raises_and_changes_nothing(
            "a refused load", lambda: self.load(name, "must be refused" if named else "may be refused")
        )

    def raises_and_changes_nothing(self, what: str, action: Any) -> bool:
        before = self.theirs.read("snapshot(optimizer.state_dict())")
        try:
            action()
        except Exception:
            transcript.remark("That was refused.")
            expect.same(f"after {what}, state_dict()", self.theirs.read("snapshot(optimizer.state_dict())"), before)
            return True
        return False

    def stop_if_state_is_open(self, owner: str) -> None:
        """Whether `init_state` serves a frozen parameter is left open. If it does, the sides are no longer twins."""
        if {self.theirs.aliases.get(name, name) for name in self.saved_state()} - self.plain.state().keys():
            self.stopped = True
            tally.went_without(owner)

    # Comparison

    def saved_state(self) -> dict[str, Any]:
        """By name. For another layout it is the live state, if that can stand for it."""
        checkpoint = self.theirs.optimizer.state_dict()
        if goes_unread(self.subject, checkpoint) and "state" in _live_views(self.subject):
            return self.theirs.state()
        require_usual(self.subject, checkpoint)
        return {self.theirs.aliases.get(name, name): state for name, state in checkpoint["state"].items() if state}

    @about_saved_state()
    def compare_loaded(self) -> None:
        checkpoint = self.theirs.read("optimizer.state_dict()", "must be that of the unbroken run")
        if goes_unread(self.subject, checkpoint):
            self.compare_live(*_live_views(self.subject))
        else:
            self.compare_checkpoint(checkpoint)
        if self.case.live_groups:
            self.compare_live("param_groups")

    def compare_live(self, *views: str) -> None:
        for view in views:
            self.theirs.read(f"optimizer.{view}", "must be as with torch.optim alone")
            if view == "state":
                expect.same("state", self.theirs.state(), self.plain.state())
            else:
                self._same_groups("param_groups", self.theirs.groups())
                if self.case.live_groups and self.theirs.layout:  # a scheduler knows the groups by position
                    found = [group["params"] for group in self.theirs.groups()]
                    expect.same("the order of param_groups", found, [sorted(names) for names, _ in self.theirs.layout])

    @about_saved_state()
    def compare_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A tied parameter may appear under either of its names, or both."""
        first, expected = self.theirs.aliases, self.plain.state()
        found = {name: state for name, state in checkpoint["state"].items() if state}
        names = sorted({first.get(name, name) for name in found}, key=str)
        expect.same("the names with state", names, sorted(expected))
        for name, state in found.items():
            expect.same(f"state_dict()['state'][{name!r}]", state, expected[first.get(name, name)])
        groups = [
            {**group, "params": sorted({first.get(name, name) for name in group["params"]})}
            for group in checkpoint["param_groups"]
        ]
        self._same_groups("state_dict()['param_groups']", groups)

    def _same_groups(self, what: str, groups: list[dict[str, Any]]) -> None:
        expected = self.plain.groups()
        members = (sorted(group["params"] for group in some) for some in (groups, expected))
        expect.same(f"the members of {what}", *members)
        for wanted, index in zip(expected, matching(expected, groups), strict=True):
            shown = {key: value for key, value in groups[index].items() if key in wanted}
            expect.same(f"{what}[{index}]", shown, wanted)

    def expect_loaded(self, checkpoint: Checkpoint) -> None:
        """Put into `plain` what loading this part of a checkpoint must give."""
        first, cloned = self.theirs.aliases, self.plain["cloned"]
        for name, state in checkpoint["state"].items():
            if state:
                self.plain.optimizer.state[self.plain.params[first.get(name, name)]] = cloned(state)
        groups = [{**g, "params": sorted({first.get(n, n) for n in g["params"]})} for g in checkpoint["param_groups"]]
        for saved, index in zip(groups, matching(groups, self.plain.groups()), strict=True):
            group = self.plain.optimizer.param_groups[index]
            group.update(cloned({key: value for key, value in saved.items() if key in group and key != "params"}))


def _decoyed(options: dict[str, Any], decoys: dict[str, Any]) -> dict[str, Any]:
    """The same keys with other values. `note` is the user's own, which no step reads."""
    others = {"tensor_lr": 0.77, "foreach": False, "note": "decoy"} | decoys
    return {key: others.get(key, value) for key, value in options.items()}


def _live_views(subject: Subject) -> tuple[str, ...]:
    """Those of `state` and `param_groups` that are right after the plainest resume. Other clauses demand that."""
    return _views_of(subject.impl.NamedOptimizer, subject.device)


@cache
def _views_of(build: Any, device: torch.device) -> tuple[str, ...]:
    views = []
    for view in ("state", "param_groups"):
        with tally.counting(), contextlib.suppress(Exception):
            twins = Twins(Subject(None, device), Program(), build)
            twins.theirs.shown = False
            Resume().transfer(twins.construct().play([Step()]))
            twins.compare_live(view)
            views.append(view)
    return tuple(views)


def matching(groups: list[dict[str, Any]], among: list[dict[str, Any]]) -> list[int]:
    """For each group, the index of the one with the same names. Empty groups match in order."""
    free = {index: group["params"] for index, group in enumerate(among)}
    found = []
    for group in groups:
        expect.that(group["params"] in free.values(), f"no group holds just {group['params']}")
        found.append(next(index for index, names in free.items() if names == group["params"]))
        del free[found[-1]]
    return found
