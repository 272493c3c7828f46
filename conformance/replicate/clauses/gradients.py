"""What reaches the gradients, and when."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import reference

from ...clause import clause
from ...compare import expect, tally, tolerance
from ...compare.closeness import Closeness
from ...named.side import through_a_file
from ...subject import Subject, trusted
from .. import features, oracle
from ..cases import Block, Pass, Training
from ..judge import Contest, ReplicaLoop

MANY_BUCKETS = {"bucket_cap_mb": 1e-5}
FIND_UNUSED = {"find_unused_parameters": True}
HOOKS = ("maximum", "local", "new-tensor", "by-gradient")
TRAINERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "momentum": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    # With a tiny eps, Adam would blow a gradient that is mere round-off up to a full step.
    "adam": (torch.optim.Adam, {"lr": 0.05, "eps": 0.01}),
}


@clause(
    "replicate.gradients",
    "core",
    Training(),
    features.TAKES_SCALARS.probe,
    features.REDUCES_IN_EVAL.probe,
    features.ADDS_TO_MEANS.probe,
    Training(
        options=MANY_BUCKETS, passes=[Pass(), Pass(before="keep"), Pass("eval", before="zero"), Pass("no_grad"), Pass()]
    ),
    Training(dtype="float16", blocks=[Block("near-overflow"), Block("non-finite")]),
)
def gradients(subject: Subject, case: Training) -> None:
    """Every rank's gradients are plain DDP's, step after step: for any model, mode, dtype, magnitude (finite or not),
    world size and number of buckets. They are finite exactly where DDP's are."""
    contest = Contest(subject, case).wrap().run()
    contest.compare(oracle.gradient_slack(contest))


@clause(
    "replicate.training",
    "core",
    *(Training(variant=name, passes=[Pass(times=5)]) for name in TRAINERS),
    Training(variant="momentum", blocks=[Block(frozen="first")], passes=[Pass(times=5)]),
)
def training(subject: Subject, case: Training) -> None:
    """The weights after training are plain DDP's, also after a save and resume with a named optimizer."""
    algorithm, options = TRAINERS[case.variant]
    contest = Contest(subject, case).wrap()
    contest.ddp.after_backward = algorithm(contest.ddp.model.parameters(), **options).step
    theirs = contest.theirs
    optimizers: list[reference.NamedOptimizer] = []

    def start_or_resume(step: int) -> None:
        if step == 3:
            saved = through_a_file({"model": theirs.model.state_dict(), "optimizer": optimizers[0].state_dict()})
            restarted = Contest(subject, case).wrap_theirs().theirs
            theirs.model, theirs.called = restarted.model, restarted.called
        if step in (1, 3):
            optimizers.append(reference.NamedOptimizer(theirs.model.named_parameters(), algorithm, **options))
            theirs.after_backward = optimizers[-1].step
        if step == 3:
            theirs.model.load_state_dict(saved["model"])
            optimizers[-1].init_state()
            optimizers[-1].load_state_dict(saved["optimizer"])

    theirs.before_pass = start_or_resume
    contest.run()
    with trusted():
        course = oracle.course(subject, case, lambda model: algorithm(model.parameters(), **options).step)
        exact = [expect.snapshot(dict(model.named_parameters())) for model in course]
    closeness = Closeness()
    for step, (found, ddp) in enumerate(zip(theirs.records, contest.ddp.records, strict=True), 1):
        # Round-off in one weight reaches the others through their gradients, so the worst counts for all.
        weights = {name: weight for name, (weight, _) in ddp.parameters.items()}
        drift = max(tolerance.drift(weight, exact[step - 1][name]) for name, weight in weights.items())
        for name, weight in weights.items():
            floor = tolerance.trained_weight(weight, step, options["lr"])
            closeness.add(step, f"the weight {name}", found.parameters[name][0], weight, drift + floor)
    closeness.conclude()


def _bucket_count(loop: ReplicaLoop) -> list[int]:
    """Registers a hook that averages as usual. Returns the list into which it writes each bucket's size."""
    sizes: list[int] = []

    def hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        sizes.append(bucket.buffer().numel())
        return _reduced(bucket.buffer().div_(loop.subject.world_size), dist.ReduceOp.SUM)

    loop.called.register_comm_hook(None, hook)
    return sizes


@clause(
    "replicate.options",
    "core",
    *(option.probe for option in features.OPTIONS),
    Training(options={"gradient_as_bucket_view": True}, passes=[Pass(before="zero", times=3), Pass(before="keep")]),
    Training(options={"static_graph": True}, blocks=[Block(used="never"), Block()]),
    Training(options=MANY_BUCKETS, variant="count-buckets"),
)
def options(subject: Subject, case: Training) -> None:
    """`bucket_cap_mb`, `gradient_as_bucket_view` and `static_graph` work as in DDP."""
    contest = Contest(subject, case).wrap()
    # Buckets show only through a hook. Whether there are hooks is for replicate.comm-hook to say.
    counts = case.variant == "count-buckets" and hasattr(contest.theirs.called, "register_comm_hook")
    sizes = [_bucket_count(loop) for loop in (contest.theirs, contest.ddp)] if counts else []
    contest.run().compare()
    if counts and sizes[0] and min(sizes[1]) < max(sizes[1]):
        expect.that(min(sizes[0]) < max(sizes[1]), f"bucket_cap_mb had no effect: the buckets held {sizes[0]} numbers")


@clause(
    "replicate.unused",
    "core",
    features.FINDS_UNUSED.probe,
    *(Training(blocks=[Block(used=used), Block()], options=FIND_UNUSED) for used in ("never", "rank-0", "in-turn")),
    Training(blocks=[Block(used="first-step")], options=FIND_UNUSED, passes=[Pass(before="keep", times=3)]),
)
def unused(subject: Subject, case: Training) -> None:
    """With `find_unused_parameters`, parameters unused on some or all ranks end as in DDP."""
    Contest(subject, case).wrap().run().compare()


_ACCUMULATED = [Pass(sync=False), Pass(sync=False, before="keep"), Pass(before="keep"), Pass()]


@clause(
    "replicate.accumulate",
    "core",
    Training(passes=_ACCUMULATED),
    Training(passes=[Pass(toggled=True), Pass(sync=False, toggled=True), Pass(before="keep")]),
    Training(blocks=[Block(used="unsynced"), Block()], options=FIND_UNUSED, passes=_ACCUMULATED),
)
def accumulate(subject: Subject, case: Training) -> None:
    """`set_requires_gradient_sync(False)` acts as DDP's `no_sync`, from the next forward until it is set back."""
    Contest(subject, case).wrap().run().compare()


@clause(
    "replicate.sparse",
    "strict",
    Training(blocks=[Block("sparse-embedding"), Block()]),
    Training(blocks=[Block(), Block("sparse-bag", depth=1)]),
    Training(blocks=[Block("sparse-embedding"), Block()], variant="hooked"),
)
def sparse(subject: Subject, case: Training) -> None:
    """Sparse embedding gradients are DDP's."""
    # NCCL cannot reduce a sparse tensor, so plain DDP too needs a gloo group beside it.
    contest = Contest(subject, case, backend=None if dist.get_backend() == "gloo" else "gloo").wrap()
    if case.variant == "hooked" and hasattr(contest.theirs.called, "register_comm_hook"):
        for loop in (contest.theirs, contest.ddp):
            loop.called.register_comm_hook([], _hook("local"))
    contest.run().compare()


def _reduced(tensor: Tensor, operation: Any, group: Any = None) -> torch.futures.Future[Tensor]:
    return dist.all_reduce(tensor, operation, group, async_op=True).get_future().then(lambda done: done.value()[0])


def _hook(kind: str, group: Any = None) -> Callable[..., Any]:
    """None of these gives the mean, and none depends on how the gradients are cut into buckets."""

    def hook(state: list[int], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        state.append(bucket.buffer().numel())
        if kind in ("local", "by-gradient"):
            # A bucket need offer only `buffer`. If it has `gradients`, they are views of that.
            for piece in bucket.gradients() if kind != "local" and hasattr(bucket, "gradients") else [bucket.buffer()]:
                piece.mul_(2)
            done: torch.futures.Future[Tensor] = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done
        if kind == "new-tensor":
            return _reduced(-bucket.buffer(), dist.ReduceOp.MAX, group)
        return _reduced(bucket.buffer(), dist.ReduceOp.MAX, group)

    return hook


@clause("replicate.comm-hook", "core", *(Training(variant=kind, options=MANY_BUCKETS) for kind in HOOKS))
def comm_hook(subject: Subject, case: Training) -> None:
    """A hook registered before the first forward gets its state and every bucket, and decides the gradient."""
    contest = Contest(subject, case).wrap()
    seen: list[int] = []  # falsy when it is registered
    expected: list[int] = []
    hook = _hook(case.variant, contest.group_options.get("process_group"))
    contest.theirs.called.register_comm_hook(seen, hook)
    contest.ddp.called.register_comm_hook(expected, hook)
    contest.run().compare()
    expect.that(sum(seen) >= sum(expected), f"the hook's state saw {sum(seen)} numbers, and DDP's saw {sum(expected)}")


@clause("replicate.comm-hook.late", "strict", *(Training(variant=kind) for kind in HOOKS))
def late_comm_hook(subject: Subject, case: Training) -> None:
    """A hook registered after the first forward is used, or refused."""
    contest, taken = Contest(subject, case).wrap(), []
    if not hasattr(contest.theirs.called, "register_comm_hook"):
        return tally.nothing_compared(left_to="replicate.comm-hook")

    def register(step: int) -> None:
        def call() -> None:
            contest.theirs.called.register_comm_hook([], _hook(case.variant))

        if step == 2 and not expect.refused("a late hook", call, RuntimeError, AssertionError):
            taken.append(True)

    contest.theirs.before_pass = register
    contest.theirs.run()
    if taken:
        contest.ddp.before_pass = lambda step: (
            step == 2 and contest.ddp.called.register_comm_hook([], _hook(case.variant))
        )
    with trusted():
        contest.ddp.run()
    contest.compare()
