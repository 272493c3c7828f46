"""Compares two runs within round-off, and finds the first stage of the first update that differs."""

import math
from dataclasses import dataclass, field

from conformance.record import summary
from conformance.record.records import Precision, union
from conformance.record.summary import Summaries

from . import round_off, stages
from .driver import Driver, TrainingRun
from .matching import starting_weights, starts_alike
from .round_off import MOST_NOISES, NoisyRuns
from .stages import GRADIENT, RATES, UNCLIPPED, WEIGHTS, WholeUpdate

_SAME_RATE = 1e-6  # relative: a rate may be kept in float32 on one side
_BEYOND_DOUBT = 10_000  # noises in the first update, where no difference has had time to grow


@dataclass
class Deviation:
    """`factors` has each tensor of the stage that differs, with its multiple of the expected one if it is one."""

    number: int  # of the update, in the expected run
    stage: str
    text: str
    factors: dict[str, float | None] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # the tensors of the stage that do not differ

    def __str__(self) -> str:
        return f"update {self.number}: {self.text}"


@dataclass
class Comparison:
    """`found` was resumed after `done` updates of `expected`. Each `unmatched` is as for `stages.whole_update`."""

    driver: Driver
    found: TrainingRun
    expected: TrainingRun
    updates: int
    done: int = 0
    found_unmatched: list[set[str]] | None = None
    expected_unmatched: list[set[str]] | None = None

    def __post_init__(self) -> None:
        self.distances: list[float] = []  # of each update, as a multiple of the tolerance
        self.compared: dict[str, set[str]] = {stage: set() for stage in stages.TENSOR_STAGES}
        self._use(Precision())
        self.rate_factor = self._compensating_rate()

    def first_deviation(self) -> Deviation | None:
        """Float32 is tried first, because learning the precision takes runs of its own."""
        if self._walk(most_runs=2) is None:
            return None
        self._use(round_off.precision_of(self.driver, self.found) | round_off.precision_of(self.driver, self.expected))
        return self._walk(round_off.MOST_RUNS)

    def tells_half(self, stage: str) -> bool:
        """Whether half of some gradient, or half of the way that some weight has moved, would have been a fault."""
        start = self._start()
        for number in range(self.done + 1, self.done + self.updates + 1):
            tensors = self._expected(number).tensors[stage]
            for name in self.compared[stage] & tensors.keys():
                size = tensors[name].norm
                if stage == WEIGHTS:
                    size = summary.distance(tensors[name], start.get(name, tensors[name]))
                if tensors[name].is_float and size / 2 > MOST_NOISES * self._unit(number, stage, name, tensors):
                    return True
        return False

    def update_factor(self, number: int) -> float | None:
        """How many times the expected change of the weights this update's is."""
        if number == self.done + 1:
            before = expected_before = self._start()
        else:
            before, expected_before = (one(number - 1).tensors[WEIGHTS] for one in (self._found, self._expected))
        after, expected_after = (one(number).tensors[WEIGHTS] for one in (self._found, self._expected))
        factors = []
        for name in before.keys() & expected_before.keys() & after.keys() & expected_after.keys():
            shapes = {one[name].shape for one in (before, expected_before, after, expected_after)}
            if len(shapes) == 1 and summary.distance(expected_after[name], expected_before[name]) > 0:
                change = after[name].sketch - before[name].sketch
                factors.append(summary.factor(change, expected_after[name].sketch - expected_before[name].sketch))
        return common_factor(factors)

    def _use(self, precision: Precision) -> None:
        self.round_off = NoisyRuns.of(self.driver, self.expected, precision, self.expected_unmatched)

    def _found(self, number: int) -> WholeUpdate:
        return stages.whole_update(self.found.record, number - self.done, self.found_unmatched)

    def _expected(self, number: int) -> WholeUpdate:
        return stages.whole_update(self.expected.record, number, self.expected_unmatched)

    def _start(self) -> Summaries:
        record = self.expected.record
        return union([starting_weights(record, rank) | record.facts[rank].start for rank in record.ranks])

    def _compensating_rate(self) -> float:
        """The ratio of the two runs' rates, if most gradients have the inverse ratio. Otherwise 1."""
        for number in range(self.done + 1, self.done + self.updates + 1):
            found, expected = self._found(number), self._expected(number)
            ratios = _rate_ratios(found, expected)
            if not ratios:
                continue  # a warm-up may start at zero
            ratio = common_factor(ratios)
            if ratio is None:
                return 1.0
            factors = _factors(found.tensors[GRADIENT], expected.tensors[GRADIENT]).values()
            inverse = [factor for factor in factors if factor is not None and abs(factor * ratio - 1) < 0.05]
            return ratio if len(inverse) > len(factors) / 2 else 1.0
        return 1.0

    def _walk(self, most_runs: int) -> Deviation | None:
        self.distances = []
        for number in range(self.done + 1, self.done + self.updates + 1):
            found, expected = self._found(number), self._expected(number)
            found.tensors[GRADIENT] = {k: one.scaled(self.rate_factor) for k, one in found.tensors[GRADIENT].items()}
            self.distances.append(0.0)
            for stage in (UNCLIPPED, GRADIENT, RATES, WEIGHTS):
                deviation = self._judge_stage(number, stage, found, expected, most_runs)
                if deviation is not None:
                    return deviation
        return None

    def _judge_stage(
        self, number: int, stage: str, found: WholeUpdate, expected: WholeUpdate, most_runs: int
    ) -> Deviation | None:
        """Another noisy run can only widen the tolerance, so what is within it needs no more of them."""
        while True:
            if stage == RATES:
                noises = self._rate_noises(number, found, expected)
            else:
                noises = self._tensor_noises(number, stage, found.tensors[stage], expected.tensors[stage])
            worst, runs = max(noises.values(), default=0.0), self.round_off.runs(number)
            is_beyond_doubt = worst > _BEYOND_DOUBT and runs >= round_off.FIRST_RUNS and (number == 1 or stage == RATES)
            if worst <= MOST_NOISES or runs >= most_runs or is_beyond_doubt:
                break
            self.round_off.add_run(number)
        self.distances[-1] = max(self.distances[-1], worst / MOST_NOISES)
        if worst <= MOST_NOISES:
            return None
        name = max(noises, key=noises.__getitem__)
        if stage == RATES:
            return Deviation(number, stage, name)
        return _tensor_deviation(number, stage, name, noises, found.tensors[stage], expected.tensors[stage])

    def _tensor_noises(self, number: int, stage: str, found: Summaries, expected: Summaries) -> dict[str, float]:
        """Each tensor's distance, in units of its noise."""
        noises = {}
        largest = _largest_norm(stage, expected)
        for name, one in expected.items():
            if name not in found or (found[name].shape != one.shape and stage != WEIGHTS):
                continue
            self.compared[stage].add(name)
            distance = summary.distance(found[name], one)
            unit = self.round_off.noise(number, stage, name) + round_off.floor(one, largest)
            noises[name] = 0.0 if distance == 0 else distance / unit if unit else math.inf
            if stage == WEIGHTS and noises[name] and self._is_frozen(number, name, one):
                noises[name] = 0.0 if starts_alike(found[name], one) else math.inf
        return noises

    def _is_frozen(self, number: int, name: str, expected: summary.Summary) -> bool:
        """Neither training nor the noise moves it, so it must be exact."""
        start = self.expected.record.facts[0].start.get(name)
        is_unmoved = start is not None and summary.identical(start, expected)
        return is_unmoved and not self.round_off.noise(number, WEIGHTS, name)

    def _unit(self, number: int, stage: str, name: str, tensors: Summaries) -> float:
        return self.round_off.noise(number, stage, name) + round_off.floor(tensors[name], _largest_norm(stage, tensors))

    def _rate_noises(self, number: int, found: WholeUpdate, expected: WholeUpdate) -> dict[str, float]:
        """By the words for the difference. Where the rate makes up for the gradient, the weights judge the rest."""
        noises: dict[str, float] = {}
        for name in expected.rates.keys() & found.rates.keys():
            wanted = expected.rates[name]
            if self.rate_factor != 1:
                wanted = {"lr": wanted["lr"] * self.rate_factor} if "lr" in wanted else {}
            for option, value in wanted.items():
                actual = found.rates[name].get(option, value)
                if actual == value:
                    continue
                unit = self.round_off.noise(number, RATES, option) + _SAME_RATE * abs(value) / MOST_NOISES
                text = f"the optimizer's {option} is {actual:.6g}, not {value:.6g}"
                noises[text] = abs(actual - value) / unit if unit else math.inf
        return noises


def _rate_ratios(found: WholeUpdate, expected: WholeUpdate) -> list[float | None]:
    ratios: list[float | None] = []
    for name in found.rates.keys() & expected.rates.keys():
        rate, expected_rate = found.rates[name].get("lr"), expected.rates[name].get("lr")
        if rate and expected_rate:
            ratios.append(rate / expected_rate)
    return ratios


def _largest_norm(stage: str, tensors: Summaries) -> float:
    if stage == WEIGHTS:
        return 0.0
    return max((one.norm for one in tensors.values()), default=0.0)


def _tensor_deviation(
    number: int, stage: str, worst: str, noises: dict[str, float], found: Summaries, expected: Summaries
) -> Deviation:
    text = summary.describe_difference(stages.label(stage, worst), found[worst], expected[worst])
    if noises[worst] < math.inf:
        text += f" ({noises[worst]:,.0f} times the noise)"
    deviation, factors = Deviation(number, stage, text), _factors(found, expected)
    for name, distance in noises.items():
        if distance > MOST_NOISES:
            deviation.factors[name] = factors.get(name)
        elif name in factors:
            deviation.others.append(name)
    return deviation


def _factors(found: Summaries, expected: Summaries) -> dict[str, float | None]:
    """Without the tensors that are zero but for round-off, since those are any multiple of themselves."""
    least = 1e-5 * _largest_norm(GRADIENT, expected)
    factors = {}
    for name, one in expected.items():
        if name in found and one.norm > least:
            factors[name] = summary.factor(found[name].sketch, one.sketch)
    return factors


def common_factor(factors: list[float | None]) -> float | None:
    """The one that most of them have."""
    known = sorted(one for one in factors if one is not None)
    if not known:
        return None
    median = known[len(known) // 2]
    close = [one for one in known if abs(one - median) <= 0.02 * abs(median)]
    return median if len(close) >= 0.75 * len(factors) else None


def times(factor: float) -> str:
    if abs(factor) >= 1 and abs(factor - round(factor, 1)) < 0.005:
        return f"{factor:.1f} times"
    return f"{factor:.3g} times"
