"""What a user takes for granted in `replicate`, and PyTorch's own gets wrong."""

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from .. import containers, tensor_parallel
from ..cases import Block, Container, TensorParallel, Training
from ..helpers import COMM_HOOKS
from ..judge import play
from ..operations import WEIGHT_HOOKS, Change, CommHook, WeightHook
from ..passes import Evaluate, InferFirst, Train
from .core import IGNORED, THRICE


@clause("replicate.device-id.none", "strict", Training(device_id="none", ops=THRICE))
def device_id_none(subject: Subject, case: Training) -> None:
    """`device_id=None` is accepted."""
    play(subject, case)


@clause(
    "replicate.bad-option",
    "strict",
    *(
        Training(bad_option=name, ops=THRICE)
        for name in ("no_such_option", "find_unused_parameter", "bucket_cap", "self")
    ),
)
def bad_option(subject: Subject, case: Training) -> None:
    """An unknown keyword is refused at the call (`TypeError`), and the call can be made again."""
    play(subject, case)


@clause("replicate.inference-first", "strict", Training(ops=[InferFirst(), *THRICE]))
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
        Training(apart=True, ops=[WeightHook(kind, early), Train(2)])
        for kind in WEIGHT_HOOKS
        for early in (True, False)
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
        Training(blocks=[Block(), Block(kind)], ops=THRICE)
        for kind in ("batch-norm", "constant", "codebook", "shuffled", "growing", "buffers")
    ),
    Training(blocks=[Block("buffers")], ops=[Train(), Evaluate(2, in_eval=True), Train(2)]),
    Training(blocks=[Block("buffers")], broadcast_buffers=False, ops=THRICE),
    Training(apart=True, ops=[Change(buffers=True), *THRICE]),
)
def buffers(subject: Subject, case: Training) -> None:
    """Buffers of every kind are synchronised when DDP does so, under the same options."""
    play(subject, case)


@clause(
    "replicate.ignore-list",
    "strict",
    *(Training(blocks=IGNORED, ignore_list=when, apart=True, ops=THRICE) for when in ("early", "late", "beside")),
    Training(blocks=IGNORED, ignore_list="early", ops=[Change("cast"), *THRICE]),
    Training(blocks=[Block("slices", ignored=True), Block(ignored=True)], ignore_list="first", apart=True, ops=THRICE),
)
def ignore_list(subject: Subject, case: Training) -> None:
    """DDP's ignore list (`_set_params_and_buffers_to_ignore_for_model`) is honoured for names in submodules."""
    play(subject, case)


@clause(
    "replicate.sparse",
    "strict",
    Training(blocks=[Block("sparse-embedding"), Block()], ops=THRICE),
    Training(blocks=[Block(), Block("sparse-bag", depth=1)], ops=THRICE),
    Training(blocks=[Block("sparse-embedding"), Block()], ops=[CommHook("local"), *THRICE]),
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
    containers.cut(subject, case)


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
