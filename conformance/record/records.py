"""The record of a run: for each rank and update, what the probes saw. Importing this needs no torch.

Each update has a file of its own, and is read when it is needed. So memory does not grow with the length of a run.
"""

import pickle
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from .summary import Summaries, Summary, joined

Options = dict[str, Any]  # of a parameter group, as plain numbers
INPUT, OUTPUT, OUTPUT_GRADIENT, INPUT_GRADIENT = "input", "output", "output gradient", "input gradient"  # of a module


# A group may also hold numbers that rightly depend on the layout, such as the rank. The weights judge those.
_HYPERPARAMETERS = ("lr", "momentum", "dampening", "weight_decay", "betas", "eps", "alpha", "rho", "lr_decay")


def hyperparameters(options: Options) -> Options:
    return {name: value for name, value in options.items() if name.partition("[")[0] in _HYPERPARAMETERS}


class Sample(NamedTuple):
    """One row that a loader yielded. `index` is its place in the dataset, if that is map-style."""

    content: bytes
    index: Any = None


@dataclass(frozen=True)
class Epoch:
    """One pass of a `DataLoader`. `dataset` is a digest that is equal on ranks that hold the same data."""

    loader: int
    number: int
    dataset: bytes
    batches: int | None
    workers: int
    shuffles: bool
    is_partition: bool  # its sampler is known to draw without replacement


@dataclass(frozen=True)
class LoadedBatch:
    """`serial` counts all that the rank's loaders yielded, and `position` the batches of its epoch."""

    serial: int
    position: int
    epoch: Epoch
    samples: tuple[Sample, ...]


class Draw(NamedTuple):
    """A kind of random draw in a controlled run. Two runs with equal `kind` and `shape` drew the same numbers."""

    kind: str
    shape: tuple[int, ...]
    line: str


class Observation(NamedTuple):
    """An operator that mixed random numbers into a tensor: digests of both, and the line of the user's code."""

    random: bytes
    tensor: bytes
    line: str


@dataclass
class Activation:
    """The tensors at one side of a module, added up over all dimensions but the last, and over all calls."""

    sums: Any
    squares: float
    rows: int

    def __add__(self, other: "Activation") -> "Activation":
        return Activation(self.sums + other.sums, self.squares + other.squares, self.rows + other.rows)


@dataclass
class Update:
    """One update on one rank. The fields are in the order of the stages."""

    batches: list[LoadedBatch] = field(default_factory=list)
    model_rows: list[bytes] = field(default_factory=list)  # digests of the outermost module's inputs
    first_inputs: list[bytes] = field(default_factory=list)  # digests of the dense tensors that its first call got
    generators: dict[str, dict[str, Any]] = field(default_factory=dict)  # their states at "start" and "forward"
    generator_digests: dict[str, dict[str, bytes]] = field(default_factory=dict)  # also at "backward" and "end"
    added_noise: list[Observation] = field(default_factory=list)
    masks: list[Observation] = field(default_factory=list)
    module_tensors: dict[str, list[bytes]] = field(default_factory=dict)  # rank 0's, as the first forward begins
    before: Summaries = field(default_factory=dict)  # the trained weights, as the optimizer finds them
    state: Summaries = field(default_factory=dict)  # the optimizer's, at the same time
    unclipped: Summaries = field(default_factory=dict)  # the gradients, divided by the limit of their norm
    gradients: Summaries = field(default_factory=dict)
    rates: dict[str, Options] = field(default_factory=dict)  # by parameter
    trained: Summaries = field(default_factory=dict)  # after the update
    listed: Summaries = field(default_factory=dict)  # by `weights()`, after the update
    running: set[str] = field(default_factory=set)  # those of `listed` that a forward updates
    loss_scales: list[dict[str, Any]] = field(default_factory=list)
    activations: dict[tuple[str, str], Activation] = field(default_factory=dict)  # by module and side, in order
    module_classes: dict[str, str] = field(default_factory=dict)  # of the modules in `activations`
    output_bytes: int = 0  # how much a script had printed when the optimizer stepped
    is_final: bool = False  # a script ended after it, and may have changed its weights for other reasons

    def generators_drawn_from(self, since: str, until: str) -> set[str]:
        first, last = self.generator_digests.get(since, {}), self.generator_digests.get(until, {})
        return {kind for kind in first.keys() & last.keys() if first[kind] != last[kind]}

    def shares_generator(self, other: "Update", kind: str, moment: str) -> bool:
        return self.generator_digests.get(moment, {}).get(kind) == other.generator_digests.get(moment, {}).get(kind)


@dataclass(frozen=True)
class Precision:
    """The coarsest floating-point type that an operator gave, in each phase of an update."""

    forward: str = "float32"
    gradient: str = "float32"  # from the backward until the optimizer steps, so with the reduction
    update: str = "float32"

    def __or__(self, other: "Precision") -> "Precision":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Precision(*(coarsest(*pair) for pair in pairs))


def coarsest(*dtypes: str) -> str:
    return min(dtypes, key=("bfloat16", "float16", "float32").index)


@dataclass
class RankFacts:
    """What holds for a rank's whole run."""

    updates: int = 0
    data_share: tuple[int, int] | None = None  # if the user has declared one
    start: Summaries = field(default_factory=dict)  # what `weights()` lists before the first update
    can_save: bool = False
    model_bytes: int = 0
    trained_elements: int = 0
    listed_names: set[str] = field(default_factory=set)  # the trained parameters that `weights()` has named
    ties: dict[str, str] = field(default_factory=dict)  # from each name of a tied weight to its first
    computes_on_shards: bool = False
    running_buffers: set[str] = field(default_factory=set)  # floating-point ones that a forward updates
    own_generators: set[str] = field(default_factory=set)  # their classes, if a controlled update drew from them
    draws: set[Draw] = field(default_factory=set)
    arranged: set[str] = field(default_factory=set)  # what a controlled run has met and changed, in words
    redirected: set[str] = field(default_factory=set)  # the same, for a script that was written for another device
    card_seed: int | None = None  # what such a script has given to `torch.cuda.manual_seed`
    precision: Precision = Precision()
    future_rates: list[tuple[str, list[Any]]] = field(default_factory=list)  # by scheduler class
    finished_epochs: set[tuple[int, int]] = field(default_factory=set)  # by loader and number
    ended_by_itself: bool = True


def update_file(folder: Path, rank: int, number: int) -> Path:
    return folder / f"rank-{rank}-update-{number}"


def facts_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}-facts"


@lru_cache(maxsize=64)
def read_update(folder: Path, rank: int, number: int) -> Update:
    return pickle.loads(update_file(folder, rank, number).read_bytes())


class RunRecord:
    """All ranks of one run. Its updates count from 1, also if it was resumed."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self.folder, self.ranks = folder, range(ranks)
        self.facts: list[RankFacts] = [pickle.loads(facts_file(folder, rank).read_bytes()) for rank in self.ranks]
        self.updates = min(facts.updates for facts in self.facts)

    @property
    def numbers(self) -> range:
        return range(1, self.updates + 1)

    def update(self, number: int, rank: int = 0) -> Update:
        return read_update(self.folder, rank, number)

    def by_rank(self, number: int) -> list[Update]:
        return [self.update(number, rank) for rank in self.ranks]

    def share_of(self, rank: int) -> tuple[int, int]:
        """Which share of the rows the rank gets, and how many there are."""
        return self.facts[rank].data_share or (rank, len(self.ranks))

    def first_of_each_share(self) -> list[int]:
        ranks: dict[int, int] = {}
        for rank in self.ranks:
            ranks.setdefault(self.share_of(rank)[0], rank)
        return [ranks[index] for index in sorted(ranks)]


def union(by_rank: list[Summaries]) -> Summaries:
    """Each tensor that any rank has, as a whole."""
    parts: dict[str, list[Summary]] = {}
    for summaries in by_rank:
        for name, summary in summaries.items():
            parts.setdefault(name, []).append(summary)
    return {name: joined(one) for name, one in parts.items()}
