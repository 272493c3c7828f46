"""A trainer case: a model, a recipe and a list of operations. Any of them combine.

Each feature names its owner, which is the clause that fails if that feature is faulty.
"""

from dataclasses import dataclass, field, replace
from typing import Self

from conformance.clauses.case import Case, Operation, count
from conformance.clauses.ownership import owned

MODELS = ("mlp", "attention", "tiny", "wide")  # tiny has fewer elements than ranks, and wide more than a bucket
LAYOUTS = ("transposed", "sliced", "scalar")  # of some parameters: not contiguous, parts of one buffer, no dimensions
OPTIMIZERS = ("sgd", "momentum", "adamw", "amsgrad", "adagrad")
# The options that none of those sets, each with the optimizers that it is tried on. `defaults` leaves options out.
OPTIONS = {
    "maximize": ("sgd", "momentum", "adamw", "adam", "amsgrad", "adagrad"),
    "nesterov": ("momentum",),
    "amsgrad": ("adamw",),
    "decoupled_weight_decay": ("adam",),
    "weight_decay": ("adagrad",),
    "initial_accumulator_value": ("adagrad",),
    "foreach": ("momentum", "adamw", "adam", "adagrad"),
    "fused": ("momentum", "adamw", "adam"),
    "defaults": ("momentum", "adamw", "adam", "adagrad"),
}
SCHEDULERS = ("warm-up", "halving", "one-cycle", "through-zero")
GROUPINGS = ("one", "two", "partial")  # partial leaves some parameters out
FREEZINGS = ("listed", "unlisted", "alone")  # how the groups treat what is frozen
TIES = ("first-name", "second-name", "module")  # by which name the groups list it; or a module that is used twice
ITEMS = ("uneven", "empty")  # empty has pieces and whole ranks without an item
# When a branch of the model is used. The first kind is the same on all ranks, and the second is not.
BY_STEP = ("never", "early", "late", "zero")
BY_PIECE = ("first-rank", "last-rank", "in-turn", "first-piece", "last-piece", "empty-pieces")
MAGNITUDES = ("small-updates", "small-gradients")
ORDERS = ("swapped", "reversed")  # the first exchanges layers of equal shapes
DAMAGES = ("missing", "cut", "exchanged", "stale")


def optimizers_with_options() -> list[tuple[str, str]]:
    """Each option, with each optimizer that it is tried on."""
    pairs = []
    for option, optimizers in OPTIONS.items():
        for optimizer in optimizers:
            pairs.append((optimizer, option))
    return pairs


class Op(Operation):
    pass


@dataclass(frozen=True)
class Steps(Op):
    times: int = count(1)


class _Float16Step(Op):
    def plain(self) -> list[Op]:
        """It becomes an ordinary step. If it were dropped, a fault that shows in a late step would seem to need it."""
        return [Steps()]


@dataclass(frozen=True)
class Surge(_Float16Step):
    """A step in float16 whose gradient is finite, but overflows under the loss scale. Plain PyTorch stops before it."""

    owner = "trainer.mixed"


@dataclass(frozen=True)
class Overflow(_Float16Step):
    """A step in float16 with `value` in one micro-batch of one rank. Indices wrap around.

    It goes into the loss, or with `element` into that element of one gradient.
    """

    owner = "trainer.overflow"
    rank: int = 0
    piece: int = 0
    value: str = "inf"
    element: int | None = None


@dataclass(frozen=True)
class Save(Op):
    """The trainer goes on, and the folder holds an earlier save when the next one comes."""

    owner = "trainer.resume"


@dataclass(frozen=True)
class Resume(Op):
    """Save, and go on in other processes with a new trainer. Damage is done to each file in turn, and ends the case."""

    owner = "trainer.resume"
    ranks: int = owned("trainer.reshard", 0)  # 0: as many as before
    order: str = owned("trainer.reorder", "")
    damage: str = owned("trainer.damaged", "")


@dataclass(frozen=True)
class Job(Case):
    least_ranks = 1
    ranks: int = 0  # at the start; 0 leaves that to the run
    model: str = owned("trainer.step", "mlp", by_value=True)
    layout: str = owned("trainer.step", "", by_value=True)  # a trainer may raise at these, but not go wrong
    optimizer: str = owned("trainer.step", "sgd", by_value=True)
    option: str = owned("trainer.options", "", by_value=True)
    no_stand_in: bool = owned("trainer.optimizers", False)  # no other optimizer may replace one that is not offered
    micro_batches: int = owned("trainer.accumulate", 1)
    clip: bool = owned("trainer.clip", False)
    groups: str = owned("trainer.groups", "", by_value=True)
    frozen: str = owned("trainer.groups", "")
    scheduler: str = owned("trainer.schedule", "")
    tied: str = owned("trainer.tied", "")
    modal: bool = owned("trainer.mode", False)  # the model has dropout and batch normalisation
    running: bool = owned("trainer.buffers", False)  # it has buffers that only a checkpoint can bring back
    identical: bool = owned("trainer.ranks", False)  # the ranks must agree to the bit, not just within round-off
    apart: bool = owned("trainer.start", False)  # each rank builds its model with other values
    branches: tuple[str, ...] = owned("trainer.unused", ())
    items: str = owned("trainer.uneven", "", by_value=True)
    precision: str = owned("trainer.mixed", "float32", by_value=True)
    magnitude: str = owned("trainer.mixed", "")
    ops: list[Op] = field(default_factory=lambda: [Steps(4)])

    def fits(self, world_size: int) -> bool:
        return self.ranks in (0, world_size)

    def on(self, world_size: int) -> Self:
        if self.ranks == 0:
            return self
        return replace(self, ranks=world_size)

    def stages(self, world_size: int) -> list[int]:
        sizes = [world_size]
        for op in self.effective().ops:
            if isinstance(op, Resume):
                sizes.append(op.ranks or sizes[-1])
        return sizes

    @property
    def uses_folder(self) -> bool:
        return any(isinstance(op, Save | Resume) for op in self.ops)

    def effective(self) -> Self:
        """The case without the features that can have no effect in it."""
        ops: list[Op] = []
        has_damage = False
        for op in self.ops:
            lacks_loss_scale = isinstance(op, _Float16Step) and self.precision != "float16"
            follows_damage = has_damage and isinstance(op, Save | Resume)
            if lacks_loss_scale or follows_damage:
                ops += op.plain()
                continue
            ops.append(op)
            if isinstance(op, Resume) and op.damage:
                has_damage = True
        case = replace(self, ops=ops)
        if self.precision == "float32":
            case = replace(case, magnitude="")
        if self.optimizer not in OPTIONS.get(self.option, ()):
            case = replace(case, option="")
        if self.items == "empty":  # a rank without items may run no forward, and so miss an update of the buffers
            case = replace(case, running=False)
        if self.model == "tiny":
            case = replace(case, frozen="", tied="", layout="", modal=False, running=False)
        return case


@dataclass(frozen=True)
class Recovery(Case):
    """On one rank in float16: overflows until the loss scale falls, and then steps until it rises again."""

    least_ranks = 1
    timeouts = 10
    resumed: bool = owned("trainer.loss-scale", False)

    def fits(self, world_size: int) -> bool:
        return world_size == 1

    def stages(self, world_size: int) -> list[int]:
        return [1, 1] if self.resumed else [1]

    @property
    def uses_folder(self) -> bool:
        return self.resumed
