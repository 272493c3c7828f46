"""Says where a difference begins: in a module's forward or backward, in some gradients, or after them."""

import itertools
import math
import re
from dataclasses import dataclass, replace

import numpy

from conformance.record import summary
from conformance.record.records import INPUT, INPUT_GRADIENT, OUTPUT, OUTPUT_GRADIENT, Activation, Precision, RunRecord

from .comparison import Comparison, Deviation, common_factor, times
from .driver import BrokeDown, TrainingRun
from .stages import GRADIENT, RATES, UNCLIPPED

SAME, DIFFERS, UNMATCHED = "same", "differs", "not matched"
_MOST_PATTERNS = 4


@dataclass(frozen=True)
class Origin:
    """`name` is a module, a pattern of parameters, or a stage."""

    name: str
    sentence: str


def find(comparison: Comparison, deviation: Deviation, other: str = "the baseline's") -> Origin:
    """`other` is what to call the expected run."""
    if deviation.stage == RATES:
        return Origin("the rates", "The gradients are right, so look at the scheduler and at how the rate is set.")
    if deviation.stage not in (UNCLIPPED, GRADIENT):
        return _after_the_gradients(comparison, deviation, other)
    if deviation.stage == GRADIENT and deviation.factors.keys() <= comparison.compared[UNCLIPPED]:
        return Origin("the clipping", "The gradients are right until they are clipped, so look at the clipping's norm.")
    parameters = _in_parameters(deviation, other)
    module = _in_a_module(comparison, deviation.number)
    if module is None:
        return parameters
    return Origin(module.name, f"{module.sentence} {parameters.sentence}")


def _after_the_gradients(comparison: Comparison, deviation: Deviation, other: str) -> Origin:
    sentences = []
    factor = comparison.update_factor(deviation.number)
    if factor is not None and abs(factor - 1) > 0.05:
        sentences.append(f"The update is {times(factor)} {other}.")
    if deviation.factors.keys() & comparison.compared[GRADIENT]:
        sentences.append("The gradients and rates are right, so look at the optimizer and at what follows its step.")
        return Origin("the optimizer", " ".join(sentences))
    patterns = _patterns(list(deviation.factors), deviation.others)
    if deviation.others:
        sentences.append(f"Only {_listed(patterns)} differ.")
    return Origin(patterns[0] if deviation.others else "the update", " ".join(sentences))


# Parameters


def _in_parameters(deviation: Deviation, other: str) -> Origin:
    wrong, rest = list(deviation.factors), "all others are right"
    if not deviation.others:  # every gradient differs
        factor = common_factor(list(deviation.factors.values()))
        if factor is None:
            return Origin("all gradients", "Every gradient differs, and not by one factor.")
        wrong = [name for name, own in deviation.factors.items() if own is None or not _close(own, factor)]
        rest = f"all others are {times(factor)} {other}"
        if not wrong:
            cause = "a sum in place of a mean" if factor > 1 else "a division too many, or a missing factor"
            return Origin("all gradients", f"Every gradient is {times(factor)} {other}, as from {cause}.")

    names_by_error: dict[str, list[str]] = {}
    for name in wrong:
        factor = deviation.factors[name]
        error = "wrong" if factor is None or _close(factor, 1) else f"{times(round(factor, 2))} {other}"
        names_by_error.setdefault(error, []).append(name)
    everything = [*deviation.factors, *deviation.others]
    groups = [(_patterns(names, everything), error) for error, names in names_by_error.items()]
    parts = [f"{_listed(patterns)}: {error}" for patterns, error in groups[:_MOST_PATTERNS]]
    first_patterns = groups[0][0]
    return Origin(first_patterns[0], f"The gradients of {'; '.join(parts)}; {rest}.")


def _close(one: float, other: float) -> bool:
    return abs(one - other) <= 0.02 * abs(other)


def _patterns(names: list[str], everything: list[str]) -> list[str]:
    """For each name the widest pattern that covers no parameter outside `names`."""
    outside = set(everything) - set(names)
    patterns: list[str] = []
    for name in names:
        if not any(_covers(pattern, name) for pattern in patterns):
            patterns.append(_widest_pattern(name, names, outside))
    return patterns


def _widest_pattern(name: str, names: list[str], outside: set[str]) -> str:
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        prefix = ".".join(parts[:length])
        for pattern in (_starred(prefix, count=0), _starred(prefix, count=1), prefix):
            is_needed = "*" not in pattern or _covers_several(pattern, names)
            if is_needed and not any(_covers(pattern, other) for other in outside):
                return pattern
    return name


def _starred(name: str, count: int) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=count)


def _covers(pattern: str, name: str) -> bool:
    return _match(pattern, name) is not None


def _covers_several(pattern: str, names: list[str]) -> bool:
    return len({_match(pattern, name) for name in names} - {None}) > 1


def _match(pattern: str, name: str) -> str | None:
    found = re.match(re.escape(pattern).replace(r"\*", r"\d+") + r"(?![^.])", name)
    return found[0] if found else None


def _listed(patterns: list[str]) -> str:
    shown = [f"`{pattern}`" for pattern in patterns[:_MOST_PATTERNS]]
    if len(patterns) > _MOST_PATTERNS:
        shown.append(f"{len(patterns) - _MOST_PATTERNS} more")
    if len(shown) == 1:
        return shown[0]
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


# Modules


def _in_a_module(comparison: Comparison, number: int) -> Origin | None:
    try:
        found = _traced(comparison, comparison.found, number - comparison.done)
        expected = _traced(comparison, comparison.expected, number)
    except BrokeDown:
        return None  # the probe is only there to explain
    traces = _Traces(found, number - comparison.done, expected, number, comparison.round_off.precision)
    statuses = {key: traces.status(*key) for key in traces.order}
    table: dict[str, dict[str, str]] = {}
    for (name, side), status in statuses.items():
        table.setdefault(name, {})[side] = status
    classes: dict[str, str] = {}
    for update in expected.by_rank(number):
        classes |= update.module_classes
    origin = None
    for name, side in statuses:
        if table[name][side] != DIFFERS:
            continue
        module = f"`{name}` ({classes[name]})"
        if side == OUTPUT and table[name].get(INPUT) == SAME:
            origin = Origin(name, f"It begins in the forward of {module}: its output differs, and its input does not.")
        if side == INPUT_GRADIENT and table[name].get(OUTPUT_GRADIENT) == SAME:
            sentence = f"It begins in the backward of {module}: it gets the right gradient, and passes on a wrong one."
            origin = Origin(name, sentence)
        if origin is not None:
            table[name][side] = "differs first"
            break
    comparison.driver.module_stages = comparison.driver.module_stages or table
    return origin


def _traced(comparison: Comparison, run: TrainingRun, number: int) -> RunRecord:
    plan = replace(run.plan.probing(traces_update=number, keeps_state=False), updates=number)
    return comparison.driver.run(plan).record


class _Traces:
    """The activations of one update in two runs."""

    def __init__(
        self, found: RunRecord, number: int, expected: RunRecord, expected_number: int, precision: Precision
    ) -> None:
        self._runs = (found, number), (expected, expected_number)
        self._tolerance = 1e-4 if precision.forward == "float32" else 0.05
        keys = [key for update in expected.by_rank(expected_number) for key in update.activations]
        self.order = sorted(dict.fromkeys(keys), key=lambda key: key[1] in (OUTPUT_GRADIENT, INPUT_GRADIENT))
        # Each rank's loss is a mean over its own rows, so its gradients are larger until they are averaged.
        self._gradient_factor = 1.0
        for name, side in self.order:
            pairs = self._pairs(name, side) if side == OUTPUT_GRADIENT else []
            if pairs and pairs[0][1].squares:
                self._gradient_factor = summary.factor(pairs[0][0].sums, pairs[0][1].sums) or 1.0
                break

    def status(self, name: str, side: str) -> str:
        factor = self._gradient_factor if side in (OUTPUT_GRADIENT, INPUT_GRADIENT) else 1.0
        pairs = self._pairs(name, side)
        if not pairs:
            return UNMATCHED
        if all(self._agree(found.sums, expected, factor, found.squares) for found, expected in pairs):
            return SAME
        if len(pairs) > 1 and self._agree(numpy.sum([found.sums for found, _ in pairs], axis=0), pairs[0][1], factor):
            return UNMATCHED  # partial sums, which a later module may add up
        return DIFFERS

    def _pairs(self, name: str, side: str) -> list[tuple[Activation, Activation]]:
        """Ways to put the ranks' rows together that give as many rows as the expected run has."""
        found, expected = (_assemblies(record, number, (name, side)) for record, number in self._runs)
        for wanted in expected:
            fitting = [one for one in found if one.rows == wanted.rows and one.sums.shape == wanted.sums.shape]
            if fitting:
                return [(one, wanted) for one in fitting]
        return []

    def _agree(self, sums: numpy.ndarray, expected: Activation, factor: float, squares: float | None = None) -> bool:
        size = math.sqrt(expected.squares)
        if squares is not None and abs(math.sqrt(squares) / abs(factor) - size) > self._tolerance * size:
            return False
        allowed = self._tolerance * (size + numpy.linalg.norm(expected.sums))
        return bool(numpy.linalg.norm(sums / factor - expected.sums) <= allowed)


def _assemblies(record: RunRecord, number: int, key: tuple[str, str]) -> list[Activation]:
    """One rank of each share, for each choice of that rank. And all ranks together, as for sequence parallelism."""
    by_share: dict[int, list[Activation]] = {}
    for rank, update in enumerate(record.by_rank(number)):
        if key in update.activations:
            by_share.setdefault(record.share_of(rank)[0], []).append(update.activations[key])
    choices = [list(one_of_each) for one_of_each in zip(*by_share.values(), strict=False)]
    if len(choices) > 1:
        choices.append(list(itertools.chain(*by_share.values())))
    assemblies = []
    for first, *others in choices:
        if all(one.sums.shape == first.sums.shape for one in others):
            assemblies.append(sum(others, start=first))
    return assemblies
