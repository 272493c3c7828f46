"""A tensor-parallel model on the data dimension of a 2-D mesh, against the whole model under DDP."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from conformance.clauses.subject import Subject, trusted
from conformance.clauses.transcript import Scope, call, sources, within
from conformance.compare import expect, tolerance
from conformance.compare.closeness import Closeness
from conformance.ranks import hardware

from . import values
from .cases import TensorParallel
from .plain_ddp import PlainDDP


def play(subject: Subject, case: TensorParallel) -> None:
    """Compares the output at each step, which depends on every weight, however that is sharded."""
    with trusted():
        ddp_outputs = _train(subject, case, torch.float32, under_ddp=True)
        float64_outputs = _train(subject, case, torch.float64, under_ddp=True)
    outputs = _train(subject, case, torch.float32, under_ddp=False)

    closeness = Closeness()
    round_off = 0.0
    for step, (output, expected, exact) in enumerate(zip(outputs, ddp_outputs, float64_outputs, strict=True), 1):
        round_off = max(round_off, tolerance.round_off_after_training(expected, exact))
        closeness.add(step, "the output", output, expected, round_off + tolerance.computed(expected, step))
    closeness.conclude()


def _train(subject: Subject, case: TensorParallel, dtype: torch.dtype, under_ddp: bool) -> list[Tensor]:
    """Returns the output of each step."""
    scope = _scope(subject, case, dtype, under_ddp)
    weight_seed = scope["mesh"]["data"].get_local_rank() if case.apart else 0
    scope.run("model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).to(device)")
    scope.run(f"fill(model, {case.seed}, {weight_seed})")
    if case.frozen:
        scope.run("model[1].bias.requires_grad_(False)")
    scope["model"].to(dtype)
    if case.parallel and not under_ddp:
        scope.run("parallelize_module(model, mesh['model'], {'1': ColwiseParallel(), '3': RowwiseParallel()})")
    keys = list(scope["model"].state_dict())

    group = {"device_mesh": "mesh['data']"}
    if under_ddp:
        group = {"process_group": "mesh['data'].get_group()"}
    scope.run(f"replicated = {call('replicate', 'model', **group, **sources(case.options))}")
    # On a card `foreach` is the default, and refuses a mix of sharded and plain tensors.
    scope.run("optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5, foreach=False)")
    scope.run(within("for step in range(1, 6)", *_lines_of_a_step(case)))
    expect.same("the keys of state_dict()", list(scope["model"].state_dict()), keys)
    return scope["outputs"]


def _lines_of_a_step(case: TensorParallel) -> list[str]:
    lines = ["model.zero_grad()"]
    if case.accumulates:
        lines.append("replicated.set_requires_gradient_sync(False); loss(replicated(batch(step, 1))).backward()")
        lines.append("replicated.set_requires_gradient_sync(True)")
    lines.append("output = replicated(batch(step)); loss(output).backward(); optimizer.step()")
    if case.evaluates:
        lines.append("with torch.no_grad(): output = replicated(batch(step, 2))")
    lines.append("outputs.append(output.detach() + 0)")  # the addition waits for a collective that is under way
    return lines


def _scope(subject: Subject, case: TensorParallel, dtype: torch.dtype, under_ddp: bool) -> Scope:
    data_size = subject.world_size // 2
    if case.data_last:
        mesh = hardware.mesh((2, data_size), ("model", "data"))
    else:
        mesh = hardware.mesh((data_size, 2), ("data", "model"))
    data_rank = mesh["data"].get_local_rank()
    names = {
        "torch": torch,
        "nn": nn,
        "parallelize_module": parallelize_module,
        "ColwiseParallel": ColwiseParallel,
        "RowwiseParallel": RowwiseParallel,
        "replicate": PlainDDP if under_ddp else subject.impl.replicate,
        "mesh": mesh,
        "device": subject.device,
        "fill": partial(values.fill, subject),
        "batch": lambda *step: values.batch(subject, case.seed, data_rank, *step).to(dtype),
        "loss": values.loss,
        "outputs": [],
    }
    return Scope(names, shown=not under_ddp)
