"""Resuming with a model under `FullyShardedDataParallel`."""

import functools

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject, trusted
from conformance.clauses.transcript import Scope, call
from conformance.compare import expect
from conformance.errors import about_saved_state

from ..cases import Fsdp
from ..layout import is_other, require_usual


def _scope(subject: Subject, case: Fsdp, shown: bool) -> Scope:
    def batch(step: int) -> torch.Tensor:
        return subject.random((4, 3), torch.float32, case.seed, subject.rank, step)

    wrap = functools.partial(FullyShardedDataParallel, device_id=subject.device)
    names = {"torch": torch, "nn": nn, "FSDP": FullyShardedDataParallel, "StateDictType": StateDictType, "wrap": wrap}
    return Scope(
        names | {"log": [], "batch": batch, "device": subject.device, "NamedOptimizer": subject.impl.NamedOptimizer},
        shown,
    )


def _build(side: Scope, case: Fsdp, lr: float) -> None:
    option = ", use_orig_params=True" * case.original_params
    side.run(
        f"torch.manual_seed({case.seed})\nmodel = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).to(device)"
    )
    if case.nested:
        side.run(f"model[2] = wrap(model[2]{option})")
    side.run(f"model = wrap(model{option})", "in FSDP")
    if case.sharded_state:
        side.run("FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)")
    each = f"[{{'params': [p], 'lr': {lr} * n}} for n, p in enumerate(model.parameters(), 1)][::-1]"
    if side.shown:
        named = call(
            "NamedOptimizer",
            "model.named_parameters()",
            "torch.optim.Adam",
            each * case.groups,
            module="model",
            lr=str(lr),
        )
        side.run(f"optimizer = {named}")
    else:
        side.run(f"optimizer = torch.optim.Adam({each if case.groups else 'model.parameters()'}, lr={lr})")
    if case.hooks and side.shown:
        side.run("optimizer.register_state_dict_post_hook(lambda o, c: log.append('saved'))")
        side.run("optimizer.register_load_state_dict_pre_hook(lambda o, c: log.append(sorted(c.get('state', ()))))")
        side.run("optimizer.register_load_state_dict_post_hook(lambda o: log.append('loaded'))")


def _train(side: Scope, *steps: int) -> None:
    side.run(
        f"for step in {list(steps)}: model.zero_grad(); model(batch(step)).square().sum().backward(); optimizer.step()"
    )


@clause(
    "named.fsdp.resume",
    "strict",
    Fsdp(),
    Fsdp(nested=True),
    Fsdp(sharded_state=True),
    Fsdp(sharded_state=True, original_params=True),
    Fsdp(nested=True, groups=True),
    Fsdp(primed=True, hooks=True),
    on_ranks=True,
)
@about_saved_state()
def fsdp_resume(subject: Subject, case: Fsdp) -> None:
    """With `module=` a `FullyShardedDataParallel`, state is saved under the model's own names and loads back."""
    judge, theirs = (_scope(subject, case, shown) for shown in (False, True))
    with trusted():
        _build(judge, case, lr=0.1)
        _train(judge, 1, 2)
        expected = expect.snapshot(judge.read("FSDP.optim_state_dict(model, optimizer)['state']"))
        _train(judge, 3, 4)
    _build(theirs, case, lr=0.1)
    _train(theirs, 1, 2)
    theirs.run("checkpoint, weights = optimizer.state_dict(), list(model.parameters())")
    checkpoint = theirs["checkpoint"]
    saved = None if is_other(subject, checkpoint) else expect.snapshot(checkpoint["state"])
    _build(theirs, case, lr=0.7)
    theirs.run("optimizer.init_state()") if case.primed else _train(theirs, 9)
    theirs.run("for param, weight in zip(model.parameters(), weights): param.data.copy_(weight.data)")
    theirs.run("optimizer.load_state_dict(checkpoint)")
    _train(theirs, 3, 4)
    expect.same(
        "the weights after resuming",
        *(side.read("[p.detach() for p in model.parameters()]") for side in (theirs, judge)),
    )
    require_usual(subject, checkpoint)
    expect.same("what the hooks saw", theirs["log"], ["saved", sorted(expected), "loaded"] * case.hooks)
    expect.same("state_dict()['state']", saved, expected)
    names = [name for group in checkpoint["param_groups"] for name in group["params"]]
    expect.same("the names in state_dict()['param_groups']", sorted(names), sorted(expected))
