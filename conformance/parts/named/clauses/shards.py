"""Loading state that is a `ShardedTensor`."""

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import Shard, Shards
from ..sharded_tensors import RECOUNTS, RELAYOUTS, load_and_compare

_ALTERNATING = [Shard(index % 2, 2) for index in range(6)]
_SEVERAL = [Shard(0, 2), Shard(1, 2), Shard(0, 2), Shard(2, 1), Shard(1, 2)]


@clause(
    "named.shards.load",
    "core",
    Shards(),
    Shards(shards=_SEVERAL, overwritten=True),
    Shards(shards=[Shard(1)]),
    on_ranks=True,
)
def load(subject: Subject, case: Shards) -> None:
    """`ShardedTensor` state with the same layout loads, every local shard of it."""
    load_and_compare(subject, case)


@clause("named.shards.count", "core", *(Shards(shards=_SEVERAL, recount=how) for how in RECOUNTS), on_ranks=True)
def count(subject: Subject, case: Shards) -> None:
    """Refuses another number of local shards (`ValueError`), on each rank where it differs."""
    load_and_compare(subject, case)


@clause(
    "named.shards.layout",
    "strict",
    *(Shards(shards=_SEVERAL, relayout=how) for how in RELAYOUTS),
    Shards(shards=_ALTERNATING, relayout="swap", target=2),
    Shards(shards=_ALTERNATING, relayout="swap", target=4),
    Shards(shards=_ALTERNATING, relayout="resize", target=2),
    Shards(shards=_ALTERNATING, relayout="resize", target=4),
    on_ranks=True,
)
def layout(subject: Subject, case: Shards) -> None:
    """Refuses shards of other offsets or sizes, and dense for sharded or the reverse (`ValueError`)."""
    load_and_compare(subject, case)


@clause(
    "named.shards.atomic",
    "strict",
    *(Shards(shards=_SEVERAL, recount=how, atomic=True) for how in RECOUNTS),
    Shards(shards=_SEVERAL, relayout="resize", atomic=True),
    Shards(shards=_SEVERAL, relayout="dense-for-sharded", atomic=True),
    on_ranks=True,
)
def atomic(subject: Subject, case: Shards) -> None:
    """A load that is refused over its shards changes nothing on the rank that refuses."""
    load_and_compare(subject, case)
