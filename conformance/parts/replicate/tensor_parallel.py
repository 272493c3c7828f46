"""A tensor-parallel model on the data dimension of a 2-D mesh, against the whole model under DDP."""

from functools import partial

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from conformance.clauses.subject import Subject, trusted
from conformance.clauses.transcript import Scope, call, sources, within
from conformance.compare import expect, tolerance
from conformance.compare.closeness import Closeness
from conformance.ranks import hardware

from . import model
from .cases import TensorParallel
from .plain import PlainDdp


def play(subject: Subject, case: TensorParallel) -> None:
    """The output at each step depends on every weight, however it is sharded."""
    with trusted():
        expected, exact = (_train(subject, case, dtype) for dtype in ("float32", "float64"))
    closeness, drift = Closeness(), 0.0
    for step, (output, wanted, precise) in enumerate(zip(_train(subject, case), expected, exact, strict=True), 1):
        drift = max(drift, tolerance.drift(wanted, precise))
        closeness.add(step, "the output", output, wanted, drift + tolerance.computed(wanted, step))
    closeness.conclude()


def _train(subject: Subject, case: TensorParallel, judge_dtype: str = "") -> list[torch.Tensor]:
    size = subject.world_size // 2
    mesh = hardware.mesh(*(((2, size), ("model", "data")) if case.data_last else ((size, 2), ("data", "model"))))
    rank, dtype = mesh["data"].get_local_rank(), getattr(torch, judge_dtype or "float32")
    names = {"torch": torch, "nn": nn, "mesh": mesh, "device": subject.device, "loss": model.loss, "outputs": []}
    names |= {
        "fill": partial(model.fill, subject),
        "batch": lambda *step: model.batch(subject, case.seed, rank, *step).to(dtype),
    }
    names |= {one.__name__: one for one in (parallelize_module, ColwiseParallel, RowwiseParallel)}
    side = Scope(names | {"replicate": PlainDdp if judge_dtype else subject.impl.replicate}, shown=not judge_dtype)
    side.run("model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).to(device)")
    side.run(f"fill(model, {case.seed}, {rank * case.apart})" + "; model[1].bias.requires_grad_(False)" * case.frozen)
    side["model"].to(dtype)
    if case.parallel and not judge_dtype:
        side.run("parallelize_module(model, mesh['model'], {'1': ColwiseParallel(), '3': RowwiseParallel()})")
    keys = list(side["model"].state_dict())
    group = {"process_group": "mesh['data'].get_group()"} if judge_dtype else {"device_mesh": "mesh['data']"}
    side.run(f"replicated = {call('replicate', 'model', **group, **sources(case.options))}")
    # On a card `foreach` is the default, and refuses a mix of sharded and plain tensors.
    side.run("optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5, foreach=False)")
    lines = [
        "model.zero_grad()",
        "replicated.set_requires_gradient_sync(False); loss(replicated(batch(step, 1))).backward()" * case.accumulates,
        "replicated.set_requires_gradient_sync(True)" * case.accumulates,
        "output = replicated(batch(step)); loss(output).backward(); optimizer.step()",
        "with torch.no_grad(): output = replicated(batch(step, 2))" * case.evaluates,
        "outputs.append(output.detach() + 0)",  # the addition waits for a collective that is under way
    ]
    side.run(within("for step in range(1, 6)", *lines))
    expect.same("the keys of state_dict()", list(side["model"].state_dict()), keys)
    return side["outputs"]
