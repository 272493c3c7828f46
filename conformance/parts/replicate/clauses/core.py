"""What a drop-in for PyTorch's `replicate` must do.

`play` runs a case under plain DDP and under the implementation. After each pass it compares the weights, buffers,
gradients and output.
"""

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from .. import containers
from ..cases import Block, Container, Op, Training
from ..comm_hooks import COMM_HOOKS
from ..groups import GROUPINGS
from ..judge import play
from ..model import ARGUMENTS, OUTPUTS
from ..operations import (
    BAD_DEVICES,
    CHANGES,
    REFUSED,
    Abandon,
    Accumulate,
    Aside,
    Bystander,
    Change,
    CommHook,
    CountBuckets,
    Evaluate,
    GradientHook,
    Inspect,
    Refuse,
    RefuseDevice,
    RefuseSharded,
    Reload,
    Restart,
    Train,
    Watch,
)
from ..set_up import IGNORED_CONTAINERS
from ..side import OPTIMIZERS

THREE_STEPS: list[Op] = [Train(3)]
WITH_IGNORED_BLOCKS = [Block(ignored=True), Block(depth=1), Block("buffers", ignored=True, depth=2)]
_TINY_BUCKET_MB = 1e-5
_ACCUMULATED: list[Op] = [Accumulate(2), Train(2)]


@clause(
    "replicate.gradients",
    "core",
    Training(ops=THREE_STEPS),
    Training(blocks=[Block("scalar")], ops=[Train()]),
    Training(ops=[Train(in_eval=True), Train()]),
    Training(ops=[Train(), Train(before="keep"), Train(before="zero"), Evaluate(), Train()]),
    Training(ops=[Train(), Abandon(fails=True), Train()]),
    Training(dtype="float16", blocks=[Block("near-overflow"), Block("non-finite")], ops=THREE_STEPS),
    Training(blocks=[], ops=[Train(14)]),
    Training(before_init=True, ops=[Train()]),
)
def gradients(subject: Subject, case: Training) -> None:
    """Every rank's gradients are plain DDP's, step after step: for any model, mode, dtype, magnitude (finite or not),
    world size and number of buckets, and after a forward that raised. They are finite exactly where DDP's are."""
    play(subject, case)


@clause(
    "replicate.broadcast",
    "core",
    Training(apart=True, ops=[Evaluate(in_eval=True), Train()]),
    *(Training(apart=True, ops=[Change(kind), Train(2)]) for kind in CHANGES),
    *(Training(apart=True, slightly=how, ops=[Train()]) for how in ("signs", "last", "nan")),
)
def broadcast(subject: Subject, case: Training) -> None:
    """By the first forward every rank holds rank 0's parameters, all of them. Changes made before it (dtype, freezing)
    count."""
    play(subject, case)


@clause(
    "replicate.in-place",
    "core",
    Training(blocks=[Block(), Block(in_eval=True)], ops=[Inspect(), Train(), Inspect()]),
    *(Training(ops=[Watch(early), Train(2)]) for early in (True, False)),
    *(Training(output=output, ops=[Train(2)]) for output in OUTPUTS if output),
    *(Training(arguments=arguments, ops=[Train(2)]) for arguments in ARGUMENTS if arguments),
    *(Container(kind=kind) for kind in ("Sequential", "ModuleList", "ModuleDict", "namesakes")),
)
def in_place(subject: Subject, case: Training | Container) -> None:
    """Returns the same object, still an instance of its class, with the same `state_dict` keys and parameters
    (tensor-parallel ones may be replaced by local ones). Any forward signature and output structure works, and so does
    indexing a container."""
    if not isinstance(case, Container):
        play(subject, case)
    elif case.kind == "namesakes":
        containers.check_classes_with_one_name(subject)
    else:
        containers.check_indexing(subject, case)


@clause(
    "replicate.options",
    "core",
    Training(bucket_cap_mb=_TINY_BUCKET_MB, ops=THREE_STEPS),
    *(Training(gradient_as_bucket_view=True, ops=[Train(3, before=before)]) for before in ("zero", "flat")),
    Training(static_graph=True, blocks=[Block(used="never"), Block()], ops=THREE_STEPS),
    Training(bucket_cap_mb=_TINY_BUCKET_MB, ops=[CountBuckets(), *THREE_STEPS]),
)
def options(subject: Subject, case: Training) -> None:
    """`bucket_cap_mb`, `gradient_as_bucket_view` and `static_graph` work as in DDP."""
    play(subject, case)


@clause(
    "replicate.unused",
    "core",
    # Every rank has as many gradients as the others, so that one that ignores usage is wrong without hanging.
    Training(blocks=[Block(used="rank-0"), Block(used="other-ranks")], find_unused_parameters=True, ops=THREE_STEPS),
    *(
        Training(blocks=[Block(used=used), Block()], find_unused_parameters=True, ops=THREE_STEPS)
        for used in ("never", "rank-0", "in-turn")
    ),
    Training(blocks=[Block(used="first-step")], find_unused_parameters=True, ops=[Train(3, before="keep")]),
)
def unused(subject: Subject, case: Training) -> None:
    """With `find_unused_parameters`, parameters unused on some or all ranks end as in DDP."""
    play(subject, case)


@clause(
    "replicate.accumulate",
    "core",
    Training(ops=_ACCUMULATED),
    Training(ops=[Train(toggled=True), Accumulate(toggled=True), Train()]),
    Training(ops=[Accumulate(), Evaluate(sync=False), Train(before="none")]),
    Training(blocks=[Block(used="unsynced"), Block()], find_unused_parameters=True, ops=_ACCUMULATED),
)
def accumulate(subject: Subject, case: Training) -> None:
    """`set_requires_gradient_sync(False)` acts as DDP's `no_sync`, from the next forward until it is set back."""
    play(subject, case)


@clause(
    "replicate.groups",
    "core",
    *(Training(groups=name, apart=True, ops=THREE_STEPS) for name in GROUPINGS if name),
    Training(ops=[Aside(), Train()]),
)
def groups(subject: Subject, case: Training) -> None:
    """`process_group` and a 1-D `device_mesh` confine broadcast and mean to their ranks."""
    play(subject, case)


@clause(
    "replicate.comm-hook",
    "core",
    *(Training(bucket_cap_mb=_TINY_BUCKET_MB, ops=[CommHook(kind), *THREE_STEPS]) for kind in COMM_HOOKS),
    Training(blocks=[Block(dtype="float64"), Block()], ops=[CommHook(), Train(2)]),
    # Some buckets hold nothing that any rank has used.
    Training(
        blocks=[Block(used="never"), Block()],
        bucket_cap_mb=_TINY_BUCKET_MB,
        find_unused_parameters=True,
        ops=[CommHook(), *THREE_STEPS],
    ),
)
def comm_hook(subject: Subject, case: Training) -> None:
    """A hook given to the module's `register_comm_hook(state, hook)` before the first forward gets its state and every
    bucket, and decides the gradient."""
    play(subject, case)


@clause(
    "replicate.compose",
    "core",
    Training(blocks=[Block(), Block(tied="weight"), Block(tied="module")], ops=THREE_STEPS),
    Training(blocks=[Block(frozen="all"), Block(frozen="first")], apart=True, ops=THREE_STEPS),
    *(Training(blocks=[Block(checkpointed=kind), Block()], ops=THREE_STEPS) for kind in ("plain", "reentrant")),
    Training(ops=[Train(3, forwards=2)]),
    Training(blocks=[Block(), Block(checkpointed="reentrant")], static_graph=True, ops=THREE_STEPS),
    Training(siblings=True, ops=THREE_STEPS),
    Training(ops=[GradientHook(), Train(), Bystander(), Train()]),
    Training(compiled="inside", ops=THREE_STEPS),
    Training(compiled="outside", apart=True, ops=[Train(), Accumulate(), Train()]),
)
def compose(subject: Subject, case: Training) -> None:
    """Tied and frozen weights, siblings replicated apart, activation checkpointing, two forwards before one backward,
    and `torch.compile` all work."""
    play(subject, case)


@clause(
    "replicate.training",
    "core",
    *(Training(optimizer=name, ops=[Train(2), Restart(), Train(3)]) for name in OPTIMIZERS),
    Training(
        optimizer="momentum", optimizer_first=True, blocks=[Block(frozen="first")], ops=[Train(2), Reload(), Train()]
    ),
)
def training(subject: Subject, case: Training) -> None:
    """The weights after training are plain DDP's, also after a save and resume with a named optimizer."""
    play(subject, case)


@clause(
    "replicate.ignored",
    "core",
    *(
        Training(blocks=WITH_IGNORED_BLOCKS, ignored_in=holder, apart=True, ops=THREE_STEPS)
        for holder in IGNORED_CONTAINERS
    ),
    Training(blocks=[Block(), Block(tied="weight", ignored=True)], apart=True, ops=THREE_STEPS),
    Training(blocks=WITH_IGNORED_BLOCKS, apart=True, ops=[Change("assign"), *THREE_STEPS]),
)
def ignored(subject: Subject, case: Training) -> None:
    """All that lies under `ignored_modules` is neither broadcast nor reduced."""
    play(subject, case)


@clause(
    "replicate.fully-shard",
    "core",
    Training(blocks=[Block(sharded=True), Block()], apart=True, ops=THREE_STEPS),
    Training(blocks=[Block(), Block(sharded=True, depth=2)], apart=True, ops=THREE_STEPS),
    Training(blocks=[Block(), Block(sharded=True)], sharded_late=True, apart=True, ops=THREE_STEPS),
    *(
        Training(blocks=[Block("batch-norm", sharded=True), Block()], gathered=on, ops=THREE_STEPS)
        for on in (False, True)
    ),
    Training(ops=[RefuseSharded()]),
)
def with_fully_shard(subject: Subject, case: Training) -> None:
    """Leaves a `fully_shard` child to its owner. Refuses a module to which `fully_shard` was itself applied
    (`RuntimeError`)."""
    play(subject, case)


@clause(
    "replicate.device-id",
    "core",
    Training(device_id="device", ops=THREE_STEPS),
    Training(device_id="index", arguments="keywords", ops=THREE_STEPS),
    *(Training(ops=[RefuseDevice(kind)]) for kind in BAD_DEVICES),
)
def device_id(subject: Subject, case: Training) -> None:
    """Takes a `torch.device`, CPU too, or an accelerator's index, and moves inputs there. Refuses other types
    (`RuntimeError`)."""
    play(subject, case)


@clause(
    "replicate.refusals", "core", *(Training(ops=[Refuse(call), Train(), Refuse(call), Train()]) for call in REFUSED)
)
def refusals(subject: Subject, case: Training) -> None:
    """Refuses deepcopy, and a second application (`AssertionError`)."""
    play(subject, case)
