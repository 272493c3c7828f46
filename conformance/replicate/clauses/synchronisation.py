"""Which weights and buffers are made equal, among which ranks, and when."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ... import _torch_private
from ...clause import clause
from ...compare import tally
from ...subject import Subject
from .. import models
from ..cases import Block, Pass, Training
from ..judge import GROUPINGS, Contest, broadcasts, names_under
from ..models import Model


def _replace_layer(subject: Subject, model: Model) -> None:
    model.gain = nn.Parameter(model.gain.detach() + subject.rank)
    for name in list(model.blocks)[:1]:
        model.blocks[name] = models.LAYERS["linear"]().to(subject.device, model.gain.dtype)
        models.fill(subject, model.blocks[name], subject.rank)


def _assign(subject: Subject, model: Model) -> None:
    """Equal values in new parameter objects."""
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)


# What a user may do between `replicate` and the first forward.
LATE_CHANGES: dict[str, Callable[[Subject, Model], object]] = {
    "": lambda subject, model: None,
    "cast": lambda subject, model: model.double(),
    "freeze": lambda subject, model: [block.requires_grad_(False) for block in list(model.blocks.values())[:1]],
    "unfreeze": lambda subject, model: model.requires_grad_(True),
    "load": lambda subject, model: models.fill(subject, model, "loaded", subject.rank),
    "replace": _replace_layer,
    "assign": _assign,
}
CONTAINERS: dict[str, Callable[[list[nn.Module]], Any]] = {"": list, "set": set, "tuple": tuple, "generator": iter}
LISTINGS = ("", "late", "beside-ignored-modules")


@clause(
    "replicate.broadcast",
    "core",
    *(Training(variant=change, blocks=[Block(frozen="first"), Block()]) for change in LATE_CHANGES),
    Training(passes=[Pass("eval-no_grad"), Pass()]),
)
def broadcast(subject: Subject, case: Training) -> None:
    """By the first forward every rank holds rank 0's parameters, all of them. Changes made before it (dtype, freezing)
    count."""
    contest = Contest(subject, case, apart=True).wrap_theirs()
    for loop in (contest.ddp, contest.theirs):
        LATE_CHANGES[case.variant](subject, loop.model)
    contest.wrap_ddp().run().compare()


@clause("replicate.groups", "core", *(Training(groups=name) for name in GROUPINGS if name))
def groups(subject: Subject, case: Training) -> None:
    """`process_group` and a 1-D `device_mesh` confine broadcast and mean to their ranks."""
    Contest(subject, case, apart=broadcasts(subject)).wrap().run().compare()


_IGNORED = [Block(ignored=True), Block(depth=1), Block("buffers", ignored=True, depth=2)]


@clause(
    "replicate.ignored",
    "core",
    *(Training(blocks=_IGNORED, variant=container) for container in CONTAINERS),
    Training(blocks=[Block(), Block(tied="weight", ignored=True)]),
    Training(blocks=_IGNORED, variant="assigned-late"),
)
def ignored(subject: Subject, case: Training) -> None:
    """All that lies under `ignored_modules` is neither broadcast nor reduced."""
    contest = Contest(subject, case, apart=broadcasts(subject))
    contest.wrap_theirs(ignored_modules=CONTAINERS.get(case.variant, list)(contest.theirs.model.marked("ignored")))
    for loop in (contest.ddp, contest.theirs) if case.variant == "assigned-late" else ():
        _assign(subject, loop.model)
    contest.wrap_ddp().run().compare()


@clause("replicate.ignore-list", "strict", *(Training(blocks=_IGNORED, variant=variant) for variant in LISTINGS))
def ignore_list(subject: Subject, case: Training) -> None:
    """DDP's ignore list (`_set_params_and_buffers_to_ignore_for_model`) is honoured for names in submodules."""
    contest = Contest(subject, case, apart=broadcasts(subject))
    model, listed, extra = contest.theirs.model, contest.theirs.model.marked("ignored"), {}
    if case.variant == "beside-ignored-modules":
        listed, extra = listed[:1], {"ignored_modules": listed[1:]}
    if case.variant == "late":
        contest.wrap_theirs()
    _torch_private.set_ignore_list(model, names_under(model, listed))
    if case.variant != "late":
        contest.wrap_theirs(**extra)
    contest.wrap_ddp().run().compare()


@clause(
    "replicate.buffers",
    "strict",
    *(Training(blocks=[Block(), Block(kind)]) for kind in ("batch-norm", "constant", "buffers")),
    Training(blocks=[Block("buffers")], passes=[Pass(), Pass("eval-no_grad", times=2), Pass(times=2)]),
    Training(blocks=[Block("buffers")], options={"broadcast_buffers": False}),
)
def buffers(subject: Subject, case: Training) -> None:
    """Buffers of every kind are synchronised when DDP does so, under the same options."""
    contest = Contest(subject, case).wrap()
    if not all(one.sync for one in case.passes) and not hasattr(contest.theirs.called, "set_requires_gradient_sync"):
        return tally.nothing_compared(left_to="replicate.accumulate")
    contest.run().compare()


@clause("replicate.pre-hook", "strict", *(Training(variant=when) for when in ("before", "after", "prepended")))
def pre_hook(subject: Subject, case: Training) -> None:
    """The module's own forward pre-hooks see synchronised weights."""

    def shift_by_the_weights(model: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (args[0] + model.gain.float(), *args[1:])

    contest = Contest(subject, case, apart=broadcasts(subject))
    if case.variant != "before":
        contest.wrap_theirs()
    for loop in (contest.ddp, contest.theirs):
        loop.model.register_forward_pre_hook(shift_by_the_weights, prepend=case.variant == "prepended")
    if case.variant == "before":
        contest.wrap_theirs()
    contest.wrap_ddp().run().compare()


@clause("replicate.inference-first", "strict", Training(passes=[Pass("inference"), Pass(times=3)]))
def inference_first(subject: Subject, case: Training) -> None:
    """Training works after a first forward under `inference_mode`."""
    Contest(subject, case).wrap().run().compare()
