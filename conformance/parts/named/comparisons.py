"""Compares the implementation's state, groups and checkpoint with the plain optimizer's, bit for bit."""

import contextlib
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from conformance.clauses.subject import Subject
from conformance.compare import expect, tally
from conformance.errors import about_saved_state

from .cases import Program
from .checkpoint_layout import can_read_checkpoint, require_standard_layout
from .helpers import Checkpoint, cloned
from .pair import OptimizerPair

Groups = list[dict[str, Any]]


def compare_live_state(pair: OptimizerPair) -> None:
    pair.tested.read("optimizer.state", "must be as with torch.optim alone")
    expect.same("state", pair.tested.state_by_name(), pair.plain.state_by_name())


def compare_live_groups(pair: OptimizerPair) -> None:
    tested = pair.tested
    tested.read("optimizer.param_groups", "must be as with torch.optim alone")
    _compare_groups("param_groups", tested.groups_by_name(), pair.plain.groups_by_name())
    if pair.case.live_groups and tested.group_specs:  # a scheduler knows the groups by position
        expected = [sorted(group.names) for group in tested.group_specs]
        expect.same("the order of param_groups", _members(tested.groups_by_name()), expected)


@about_saved_state()
def compare_checkpoint(pair: OptimizerPair, checkpoint: Checkpoint) -> None:
    """A tied parameter may appear under either of its names, or both."""
    expected = pair.plain.state_by_name()
    found = nonempty_state(checkpoint)
    expect.same("the names with state", sorted(pair.tested.first_names(found), key=str), sorted(expected))
    for name, state in found.items():
        expect.same(f"state_dict()['state'][{name!r}]", state, expected[pair.tested.first_name(name)])
    _compare_groups("state_dict()['param_groups']", _saved_groups(pair, checkpoint), pair.plain.groups_by_name())


@about_saved_state()
def compare_after_load(pair: OptimizerPair) -> None:
    """Compares `state_dict()`, or the live optimizer if that has a custom layout."""
    checkpoint = pair.tested.read("optimizer.state_dict()", "must be that of the unbroken run")
    if can_read_checkpoint(pair.subject, checkpoint):
        compare_checkpoint(pair, checkpoint)
    else:
        for compare in _usable_live_comparisons(pair.subject.impl.NamedOptimizer, pair.subject.device):
            compare(pair)
    if pair.case.live_groups:
        compare_live_groups(pair)


def nonempty_state(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: state for name, state in checkpoint["state"].items() if state}


def saved_state(pair: OptimizerPair) -> dict[str, Any]:
    """The implementation's state by name: from `state_dict()`, or the live state if that has a custom layout."""
    subject = pair.subject
    checkpoint = pair.tested.optimizer.state_dict()
    if not can_read_checkpoint(subject, checkpoint):
        usable = _usable_live_comparisons(subject.impl.NamedOptimizer, subject.device)
        if compare_live_state in usable:
            return pair.tested.state_by_name()
    require_standard_layout(subject, checkpoint)
    return {pair.tested.first_name(name): state for name, state in nonempty_state(checkpoint).items()}


def stop_if_extra_state(pair: OptimizerPair, clause_id: str) -> None:
    """`init_state()` may give a frozen parameter state. The plain optimizer has none, so the case ends there."""
    if pair.tested.first_names(saved_state(pair)) - pair.plain.state_by_name().keys():
        pair.stopped = True
        tally.went_without(clause_id)


def copy_into_plain(pair: OptimizerPair, checkpoint: Checkpoint) -> None:
    """Give the plain optimizer what loading this checkpoint, which may be partial, must result in."""
    plain = pair.plain
    for name, state in nonempty_state(checkpoint).items():
        param = plain.params[pair.tested.first_name(name)]
        plain.optimizer.state[param] = cloned(state)
    saved_groups = _saved_groups(pair, checkpoint)
    for saved, index in zip(saved_groups, _match_groups(saved_groups, plain.groups_by_name()), strict=True):
        group = plain.optimizer.param_groups[index]
        for key, value in saved.items():
            if key in group and key != "params":
                group[key] = cloned(value)


def _saved_groups(pair: OptimizerPair, checkpoint: Checkpoint) -> Groups:
    """With sorted names, and without aliases."""
    groups = []
    for group in checkpoint["param_groups"]:
        groups.append({**group, "params": sorted(pair.tested.first_names(group["params"]))})
    return groups


def _members(groups: Groups) -> list[list[str]]:
    return [group["params"] for group in groups]


def _compare_groups(what: str, found: Groups, expected: Groups) -> None:
    """The groups may come in any order, and may have further keys."""
    expect.same(f"the members of {what}", sorted(_members(found)), sorted(_members(expected)))
    for wanted, index in zip(expected, _match_groups(expected, found), strict=True):
        relevant = {key: value for key, value in found[index].items() if key in wanted}
        expect.same(f"{what}[{index}]", relevant, wanted)


def _match_groups(groups: Groups, candidates: Groups) -> list[int]:
    """For each group, the index of the candidate with the same names. Empty groups match in order."""
    unmatched: list[list[str] | None] = list(_members(candidates))
    indices = []
    for names in _members(groups):
        expect.that(names in unmatched, f"no group holds just {names}")
        index = unmatched.index(names)
        unmatched[index] = None
        indices.append(index)
    return indices


@cache
def _usable_live_comparisons(named_optimizer: Any, device: torch.device) -> list[Callable[[OptimizerPair], None]]:
    """Those that the implementation passes after the simplest resume. Failing one is for other clauses to report."""
    subject = Subject(SimpleNamespace(NamedOptimizer=named_optimizer), device)
    usable: list[Callable[[OptimizerPair], None]] = []
    for compare in (compare_live_state, compare_live_groups):
        with tally.counting(), contextlib.suppress(Exception):
            compare(_after_simplest_resume(subject))
            usable.append(compare)
    return usable


def _after_simplest_resume(subject: Subject) -> OptimizerPair:
    pair = OptimizerPair(subject, Program())
    pair.tested.shown = False  # these calls are no part of the running case's transcript
    pair.build_tested()
    pair.run_on_both("set_gradients(params, 1)\noptimizer.step()")
    pair.expect_same_weights()
    pair.save()
    pair.restart()
    pair.perturb_optimizer_state(pair.state.grouped)
    pair.load()
    return pair
