"""Compares two runs of one layout to the bit, rank by rank."""

from dataclasses import dataclass

from conformance.record import summary
from conformance.record.records import Options, RunRecord, Update, hyperparameters
from conformance.record.summary import Summaries

from . import stages


@dataclass(frozen=True)
class ExactDifference:
    number: int  # of the update, in the expected run
    rank: int
    stage: str
    text: str

    def __str__(self) -> str:
        where = f", rank {self.rank}" if self.rank else ""
        return f"update {self.number}{where}: {self.text}"


def first_difference(found: RunRecord, expected: RunRecord, done: int = 0) -> ExactDifference | None:
    """`found` was resumed after `done` updates of `expected`. It is compared as far as both went."""
    for number in range(done + 1, min(expected.updates, done + found.updates) + 1):
        pairs = list(zip(found.by_rank(number - done), expected.by_rank(number), strict=True))
        for stage in (stages.UNCLIPPED, stages.GRADIENT, stages.RATES, stages.WEIGHTS):
            for rank, (one, other) in enumerate(pairs):
                text = _difference(stage, rank, one, other)
                if text:
                    return ExactDifference(number, rank, stage, text)
    return None


def _difference(stage: str, rank: int, found: Update, expected: Update) -> str:
    if stage == stages.UNCLIPPED:
        return tensors_differ(found.unclipped, expected.unclipped, stage)
    if stage == stages.GRADIENT:
        return tensors_differ(found.gradients, expected.gradients, stage)
    if stage == stages.RATES:
        return rates_differ(found.rates, restorable_rates(expected, rank))
    if found.is_final or expected.is_final:
        return ""
    odd = found.listed.keys() ^ expected.listed.keys()
    if odd:
        return f"weights() lists {min(odd)} in only one of the two runs"
    # A checkpoint has rank 0's running statistics.
    listed = {name: one for name, one in expected.listed.items() if rank == 0 or name not in expected.running}
    return tensors_differ(found.listed, listed, stage) or tensors_differ(found.trained, expected.trained, stage)


def tensors_differ(found: Summaries, expected: Summaries, stage: str = stages.WEIGHTS) -> str:
    """Of those that both have."""
    for name, one in expected.items():
        if name in found and not summary.identical(found[name], one):
            return summary.describe_difference(stages.label(stage, name), found[name], one)
    return ""


def restorable_rates(update: Update, rank: int) -> dict[str, Options]:
    """A checkpoint may have only rank 0's groups, with such keys as its rank. The weights judge those."""
    if rank == 0:
        return update.rates
    return {name: hyperparameters(options) for name, options in update.rates.items()}


def rates_differ(found: dict[str, Options], expected: dict[str, Options], tolerance: float = 0.0) -> str:
    for name, options in expected.items():
        if name not in found or found[name] == options:
            continue
        for option, value in options.items():
            actual = found[name].get(option, value)
            if abs(actual - value) > tolerance * abs(value):
                return f"the optimizer's {option} is {actual:.9g}, not {value:.9g}"
    return ""
