"""`replicate` together with other techniques."""

import copy
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from ... import _torch_private
from ...clause import clause
from ...compare import expect, tolerance
from ...compare.closeness import Closeness
from ...ranks import hardware
from ...subject import Subject, trusted
from ...training.loop import Loop
from .. import models, oracle
from ..cases import Block, Pass, Training
from ..judge import Contest, broadcasts


def _replicate_siblings(contest: Contest) -> None:
    """Each block gets its own `replicate`, and its own DDP. The root stays plain."""
    options = contest.options()
    for name, block in contest.ddp.model.blocks.items():
        if any(param.requires_grad for param in block.parameters()):
            theirs = contest.theirs.model
            theirs.routes[name] = contest.subject.impl.replicate(theirs.blocks[name], **options)
            contest.ddp.model.routes[name] = DistributedDataParallel(block, **options)
    for loop in (contest.ddp, contest.theirs):
        loop.called = loop.model


def _as_captured(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
    """Dynamo's capture is what interferes with hooks. To name its eager backend would import all of the others."""
    return graph.forward


@clause(
    "replicate.compose",
    "core",
    Training(blocks=[Block(), Block(tied="weight"), Block(tied="module")]),
    Training(blocks=[Block(frozen="all"), Block(frozen="first")]),
    *(Training(blocks=[Block(checkpointed=kind), Block()]) for kind in ("plain", "reentrant")),
    Training(passes=[Pass(forwards=2, times=3)]),
    *(Training(variant=variant) for variant in ("siblings", "compile-outside", "compile-inside")),
)
def compose(subject: Subject, case: Training) -> None:
    """Tied and frozen weights, siblings replicated apart, activation checkpointing, two forwards before one backward,
    and `torch.compile` all work."""
    contest = Contest(subject, case)
    if case.variant == "siblings":
        _replicate_siblings(contest)
        # A wrapper around a block's input changes the order in which that input's gradients are added up.
        return contest.run().compare(oracle.gradient_slack(contest))
    if case.variant.startswith("compile"):
        _torch_private.forget_compilations()
    if case.variant == "compile-inside":
        contest.theirs.model.compile(backend=_as_captured)
    contest.wrap()
    if case.variant == "compile-outside":
        contest.theirs.call = torch.compile(contest.theirs.called, backend=_as_captured)
    contest.run().compare()


@clause(
    "replicate.fully-shard",
    "core",
    Training(blocks=[Block(sharded=True), Block()]),
    Training(blocks=[Block(), Block(sharded=True, depth=2)]),
    Training(blocks=[Block(), Block(sharded=True)], variant="sharded-late"),
    Training(variant="itself"),
)
def with_fully_shard(subject: Subject, case: Training) -> None:
    """Leaves a `fully_shard` child to its owner. Refuses a module to which `fully_shard` was itself applied
    (`RuntimeError`)."""
    if case.variant != "itself":
        contest = Contest(subject, case, apart=broadcasts(subject)).wrap_theirs()
        for loop in (contest.ddp, contest.theirs) if case.variant == "sharded-late" else ():
            contest.shard(loop.model)
        return contest.wrap_ddp().run().compare()
    model = nn.Linear(2, 2).to(subject.device)
    fully_shard(model, mesh=hardware.mesh((subject.world_size,)))
    expect.refusal("a module that fully_shard manages", lambda: subject.impl.replicate(model), RuntimeError)


def _train(subject: Subject, case: Training, called: Any, model: nn.Module, data_rank: int) -> list[torch.Tensor]:
    """The output at each step, which depends on every weight however it is sharded."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    dtype, outputs = next(model.parameters()).dtype, []

    def loss(step: int) -> torch.Tensor:
        output = called(models.batch(subject, case, models.Moment(data_rank, step)).to(dtype))
        outputs.append(output.detach() + 0)  # the addition waits for a collective that is under way
        return models.loss(output, case)

    Loop(model, loss, optimizer).train(*range(1, 6))
    return outputs


@clause(
    "replicate.tensor-parallel",
    "strict",
    *(Training(variant=f"tensor-parallel{suffix}") for suffix in ("", "-frozen", "-data-last")),
)
def tensor_parallel(subject: Subject, case: Training) -> None:
    """On the data dimension of a 2-D mesh, a tensor-parallel model trains as under DDP, with an optimizer built after
    the call."""
    data = subject.world_size // 2
    mesh = hardware.mesh(
        *(((2, data), ("model", "data")) if "last" in case.variant else ((data, 2), ("data", "model")))
    )
    data_rank, width = mesh["data"].get_local_rank(), models.WIDTH
    model = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 6), nn.Tanh(), nn.Linear(6, width)).to(subject.device)
    models.fill(subject, model, case.seed, data_rank if broadcasts(subject) else 0)
    model[1].bias.requires_grad_("frozen" not in case.variant)
    with trusted():
        whole = [copy.deepcopy(model).to(dtype) for dtype in (torch.float32, torch.float64)]
        ddps = [DistributedDataParallel(twin, process_group=mesh["data"].get_group()) for twin in whole]
        expected, exact = (_train(subject, case, ddp, ddp, data_rank) for ddp in ddps)
        parallelize_module(model, mesh["model"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    keys = list(model.state_dict())
    found = _train(
        subject, case, subject.impl.replicate(model, device_mesh=mesh["data"], **case.options), model, data_rank
    )
    expect.same("the keys of state_dict()", list(model.state_dict()), keys)
    closeness, drift = Closeness(), 0.0
    for step, (output, wanted, precise) in enumerate(zip(found, expected, exact, strict=True), 1):
        drift = max(drift, tolerance.drift(wanted, precise))
        closeness.add(step, "the output", output, wanted, drift + tolerance.computed(wanted, step))
    closeness.conclude()
