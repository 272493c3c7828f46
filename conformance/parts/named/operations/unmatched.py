"""Loading a checkpoint whose names or groups are not the optimizer's. A warning will do in place of a refusal."""

import logging
import logging.handlers
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from conformance import causes
from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.compare import expect

from ..cases import ProgramState
from ..comparisons import compare_after_load, copy_into_plain, nonempty_state
from ..helpers import Checkpoint, cloned
from ..pair import OptimizerPair
from .refusals import RefusableLoad, pick, recover_and_compare

UNMATCHED_KINDS = (
    "prefixed",
    "one-renamed",
    "extra-name",
    "extra-group",
    "extra-empty-group",
    "merged",
    "split",
    "ungrouped",
)


@dataclass(frozen=True)
class LoadUnmatched(RefusableLoad):
    """The load must warn or refuse. If the checkpoint only has something extra, a load that warns takes the rest."""

    owner = "named.load.unmatched"
    kind: str = owned("named.load.unmatched", "one-renamed", by_value=True)
    target: int = index()

    def ready(self, state: ProgramState) -> bool:
        if not state.with_state:
            return False
        sizes = [len(names) for names in state.groups if names]
        if self.kind == "merged":
            return len(sizes) > 1
        if self.kind == "split":
            return max(sizes, default=0) > 1
        if self.kind == "ungrouped":
            return bool(state.ungrouped)
        return True

    def run(self, pair: OptimizerPair) -> None:
        what = f"a checkpoint that does not match ({self.kind})"
        other = pair.save_to_edit()
        unedited = cloned(other)
        with _recording_warnings() as usual_warnings:  # a warning that every load gives does not count
            pair.load("cloned(checkpoint)")
        pair.tested.run(self._edit_source(pair, other))
        with _recording_warnings() as given_warnings:
            refused = pair.try_load(what, "other")
        if refused:
            recover_and_compare(pair)
            return
        new_warnings = given_warnings - usual_warnings
        expect.that(new_warnings, f"{what} was accepted without a warning", causes.ACCEPTED_CHECKPOINT)
        if self.kind.startswith("extra"):
            copy_into_plain(pair, unedited)
        else:
            pair.load()
        compare_after_load(pair)

    def _edit_source(self, pair: OptimizerPair, other: Checkpoint) -> str:
        state, groups = "other['state']", "other['param_groups']"
        # These differ for each load, because an optimizer need not warn twice about one name.
        unknown = f"stranger{pair.loads}"
        prefix = "module." * pair.loads
        name = pick(nonempty_state(other), self.target)
        candidates = self._candidate_groups(pair, other)
        group = f"{groups}[{pick(candidates, self.target)}]"
        match self.kind:
            case "prefixed":
                return (
                    f"{state} = {{{prefix!r} + name: entry for name, entry in {state}.items()}}\n"
                    f"for group in {groups}: group['params'] = [{prefix!r} + name for name in group['params']]"
                )
            case "one-renamed":
                return f"{state}[{unknown!r}] = {state}.pop({name!r})"
            case "extra-name":
                return f"{state} = {{{unknown!r}: cloned({state}[{name!r}]), **{state}}}"
            case "ungrouped":
                return f"{state}[{pair.state.ungrouped[0]!r}] = cloned({state}[{name!r}])"
            case "extra-group":
                return f"{groups}.insert(0, {{**{group}, 'params': [{unknown!r}]}})"
            case "extra-empty-group":
                return f"{groups}.append({{**{group}, 'params': []}})"
            case "merged":
                first = f"{groups}[{candidates[0]}]['params']"
                return f"{first} += {groups}.pop({candidates[-1]})['params']\n{first}.sort()"
            case "split":
                return f"{groups}.append({{**{group}, 'params': [{group}['params'].pop()]}})"
        raise KeyError(self.kind)

    def _candidate_groups(self, pair: OptimizerPair, other: Checkpoint) -> list[int]:
        """The indices of the groups that have enough parameters for the edit."""
        least = 2 if self.kind == "split" else 1
        indices = []
        for at, group in enumerate(other["param_groups"]):
            if len(pair.tested.first_names(group["params"])) >= least:
                indices.append(at)
        return indices


@dataclass(frozen=True)
class LoadBothNames(RefusableLoad):
    """The groups list a tied parameter under both names, as PyTorch's do. That must load, warn or be refused."""

    owner = "named.tied"

    def ready(self, state: ProgramState) -> bool:
        return state.has_tied_state

    def run(self, pair: OptimizerPair) -> None:
        other = pair.save_to_edit()
        for at, group in enumerate(other["param_groups"]):
            names = set(group["params"])
            for alias, name in pair.tested.aliases.items():
                if alias in names or name in names:
                    names.update((alias, name))
            pair.tested.run(f"other['param_groups'][{at}]['params'] = {sorted(names)}")
        before_load = cloned(other)
        with _recording_warnings() as given_warnings:
            refused = pair.try_load("both names", "other")
        if refused or given_warnings:
            pair.load()
        else:
            copy_into_plain(pair, before_load)
        compare_after_load(pair)


@contextmanager
def _recording_warnings() -> Iterator[set[str]]:
    """After the block, the set holds the messages that were given through `warnings` or `logging`."""
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    loggers: list[logging.Logger] = [logging.root]
    for known in logging.root.manager.loggerDict.values():
        if isinstance(known, logging.Logger) and not known.propagate:
            loggers.append(known)
    for logger in loggers:
        logger.addHandler(handler)
    messages: set[str] = set()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield messages
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    for warning in caught:
        messages.add(str(warning.message))
    for record in handler.buffer:
        messages.add(record.getMessage())
