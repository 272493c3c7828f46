"""What a user takes for granted in `replicate`, and PyTorch's own gets wrong."""

from itertools import product

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from .. import containers, tensor_parallel
from ..cases import Block, Container, TensorParallel, Training
from ..comm_hooks import COMM_HOOKS
from ..judge import play
from ..operations import WEIGHT_HOOKS, Change, CommHook, Evaluate, InferFirst, Train, WeightHook
from .core import THREE_STEPS, WITH_IGNORED_BLOCKS


@clause("replicate.device-id.none", "strict", Training(device_id="none", ops=THREE_STEPS))
def device_id_none(subject: Subject, case: Training) -> None:
    """`device_id=None` is accepted."""
    play(subject, case)


@clause(
    "replicate.bad-option",
    "strict",
    *(
        Training(bad_option=name, ops=THREE_STEPS)
        for name in ("no_such_option", "find_unused_parameter", "bucket_cap", "self")
    ),
)
def bad_option(subject: Subject, case: Training) -> None:
    """An unknown keyword is refused at the call (`TypeError`), and the call can be made again."""
    play(subject, case)


@clause("replicate.inference-first", "strict", Training(ops=[InferFirst(), *THREE_STEPS]))
def inference_first(subject: Subject, case: Training) -> None:
    """Training works after a first forward under `inference_mode`."""
    play(subject, case)


@clause(
    "replicate.comm-hook.late",
    "strict",
    *(Training(ops=[Train(), CommHook(kind, late=True), Train(2)]) for kind in COMM_HOOKS),
    Training(ops=[Train(), CommHook(late=True, midway=True), Train()]),
)
def late_comm_hook(subject: Subject, case: Training) -> None:
    """A hook registered after the first forward is used from the next backward on, or refused."""
    play(subject, case)


@clause(
    "replicate.pre-hook",
    "strict",
    *(
        Training(apart=True, ops=[WeightHook(kind, before_call), Train(2)])
        for kind, before_call in product(WEIGHT_HOOKS, (True, False))
    ),
    Training(blocks=[Block(used="never"), Block()], find_unused_parameters=True, ops=[WeightHook("forward"), Train(2)]),
)
def pre_hook(subject: Subject, case: Training) -> None:
    """The module's own forward pre-hooks see synchronised weights. Its hooks count as part of its forward, whenever
    they were registered: a parameter that only a hook uses is averaged too."""
    play(subject, case)


@clause(
    "replicate.buffers",
    "strict",
    *(
        Training(blocks=[Block(), Block(kind)], ops=THREE_STEPS)
        for kind in ("batch-norm", "constant", "codebook", "shuffled", "growing", "buffers")
    ),
    Training(blocks=[Block("buffers")], ops=[Train(), Evaluate(2, in_eval=True), Train(2)]),
    Training(blocks=[Block("buffers")], broadcast_buffers=False, ops=THREE_STEPS),
    Training(apart=True, ops=[Change(buffers=True), *THREE_STEPS]),
)
def buffers(subject: Subject, case: Training) -> None:
    """Buffers of every kind are synchronised when DDP does so, under the same options."""
    play(subject, case)


@clause(
    "replicate.ignore-list",
    "strict",
    *(
        Training(blocks=WITH_IGNORED_BLOCKS, ignore_list=when, apart=True, ops=THREE_STEPS)
        for when in ("early", "late", "beside")
    ),
    Training(blocks=WITH_IGNORED_BLOCKS, ignore_list="early", ops=[Change("cast"), *THREE_STEPS]),
    Training(
        blocks=[Block("slices", ignored=True), Block(ignored=True)], ignore_list="first", apart=True, ops=THREE_STEPS
    ),
)
def ignore_list(subject: Subject, case: Training) -> None:
    """DDP's ignore list (`_set_params_and_buffers_to_ignore_for_model`) is honoured for names in submodules."""
    play(subject, case)


@clause(
    "replicate.sparse",
    "strict",
    Training(blocks=[Block("sparse-embedding"), Block()], ops=THREE_STEPS),
    Training(blocks=[Block(), Block("sparse-bag", depth=1)], ops=THREE_STEPS),
    Training(blocks=[Block("sparse-embedding"), Block()], ops=[CommHook("local"), *THREE_STEPS]),
    Training(blocks=[Block("sparse-embedding"), Block()], groups="alone", ops=[Train()]),
    Training(blocks=[Block("sparse-embedding"), Block("sparse-bag")], subclass=True, ops=[Train()]),
)
def sparse(subject: Subject, case: Training) -> None:
    """Sparse embedding gradients are DDP's."""
    play(subject, case)


@clause(
    "replicate.slice", "strict", *(Container(kind=kind) for kind in ("Sequential", "named-Sequential", "ModuleList"))
)
def slicing(subject: Subject, case: Container) -> None:
    """A replicated `Sequential` or `ModuleList` can be sliced."""
    containers.check_slicing(subject, case)


@clause(
    "replicate.tensor-parallel",
    "strict",
    TensorParallel(parallel=True, apart=True),
    TensorParallel(parallel=True, frozen=True, evaluates=True, options={"gradient_as_bucket_view": True}),
    TensorParallel(parallel=True, data_last=True, accumulates=True),
)
def with_tensor_parallelism(subject: Subject, case: TensorParallel) -> None:
    """On the data dimension of a 2-D mesh, a tensor-parallel model trains as under DDP, with an optimizer built after
    the call."""
    tensor_parallel.play(subject, case)
