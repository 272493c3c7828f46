"""One update of a run as a whole: the tensors of all ranks put together, stage by stage."""

from dataclasses import dataclass, replace

from conformance.record.records import Options, RunRecord, hyperparameters, union
from conformance.record.summary import Summaries

from .matching import copies_differ

UNCLIPPED, GRADIENT, RATES, WEIGHTS = "gradient before clipping", "gradient", "rates", "weights"
TENSOR_STAGES = (UNCLIPPED, GRADIENT, WEIGHTS)


@dataclass
class WholeUpdate:
    tensors: dict[str, Summaries]  # by stage
    rates: dict[str, Options]


def label(stage: str, name: str) -> str:
    if stage == UNCLIPPED:
        return f"the gradient of {name} over the clipping limit"
    if stage == GRADIENT:
        return f"the gradient of {name}"
    return name


def whole_update(record: RunRecord, number: int, unmatched: list[set[str]] | None = None) -> WholeUpdate:
    """`unmatched` has, for each rank, the trained parameters to leave out."""
    by_stage: dict[str, list[Summaries]] = {stage: [] for stage in TENSOR_STAGES}
    rates: dict[str, Options] = {}
    for rank, update in enumerate(record.by_rank(number)):
        left_out = unmatched[rank] if unmatched else set()
        gradients = dict(update.gradients)
        for name in update.rates.keys() & update.trained.keys() - gradients.keys():  # None counts as zero
            gradients[name] = replace(update.trained[name].scaled(0), digest=b"", infinities=0, nans=0)
        by_stage[UNCLIPPED].append(_without(update.unclipped, left_out))
        by_stage[GRADIENT].append(_without(gradients, left_out))
        weights = _without(update.trained, left_out) | _without(update.listed, update.running)
        by_stage[WEIGHTS].append({} if update.is_final else weights)
        for name, options in update.rates.items():
            if name not in left_out:
                rates.setdefault(name, hyperparameters(options))
    tensors = {stage: union(by_rank) for stage, by_rank in by_stage.items()}
    if len(record.ranks) > 1:
        _drop_local_gradients(tensors, by_stage)
    return WholeUpdate(tensors, rates)


def _drop_local_gradients(tensors: dict[str, Summaries], by_stage: dict[str, list[Summaries]]) -> None:
    """Some optimizers reduce inside their step. Where the ranks' weights agree in the end, those are judged."""
    for stage in (UNCLIPPED, GRADIENT):
        for name in list(tensors[stage]):
            if copies_differ(by_stage[stage], name) and not copies_differ(by_stage[WEIGHTS], name):
                del tensors[stage][name]


def _without(summaries: Summaries, names: set[str]) -> Summaries:
    return {name: one for name, one in summaries.items() if name not in names}
