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
from ..checkpoint_layout import has_custom_layout, require_standard_layout


def _new_side(subject: Subject, case: Fsdp, shown: bool) -> Scope:
    def batch(step: int) -> torch.Tensor:
        return subject.random((4, 3), torch.float32, case.seed, subject.rank, step)

    variables = {
        "torch": torch,
        "nn": nn,
        "FSDP": FullyShardedDataParallel,
        "StateDictType": StateDictType,
        "wrap": functools.partial(FullyShardedDataParallel, device_id=subject.device),
        "log": [],
        "batch": batch,
        "device": subject.device,
        "NamedOptimizer": subject.impl.NamedOptimizer,
    }
    return Scope(variables, shown)


def _build_model(side: Scope, case: Fsdp) -> None:
    options = {}
    if case.original_params:
        options["use_orig_params"] = "True"
    side.run(f"torch.manual_seed({case.seed})")
    side.run("model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).to(device)")
    if case.nested:
        side.run(f"model[2] = {call('wrap', 'model[2]', **options)}")
    side.run(f"model = {call('wrap', 'model', **options)}", "in FSDP")
    if case.sharded_state:
        side.run("FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)")


def _groups_source(case: Fsdp, lr: float) -> str:
    if not case.groups:
        return ""
    return f"[{{'params': [p], 'lr': {lr} * n}} for n, p in enumerate(model.parameters(), 1)][::-1]"


def _build_plain(side: Scope, case: Fsdp, lr: float) -> None:
    _build_model(side, case)
    params = _groups_source(case, lr) or "model.parameters()"
    side.run(f"optimizer = torch.optim.Adam({params}, lr={lr})")


def _build_named(side: Scope, case: Fsdp, lr: float) -> None:
    _build_model(side, case)
    arguments = ("model.named_parameters()", "torch.optim.Adam", _groups_source(case, lr))
    side.run(f"optimizer = {call('NamedOptimizer', *arguments, module='model', lr=str(lr))}")
    if case.hooks:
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
    plain = _new_side(subject, case, shown=False)
    tested = _new_side(subject, case, shown=True)
    with trusted():
        _build_plain(plain, case, lr=0.1)
        _train(plain, 1, 2)
        expected_state = expect.snapshot(plain.read("FSDP.optim_state_dict(model, optimizer)['state']"))
        _train(plain, 3, 4)

    _build_named(tested, case, lr=0.1)
    _train(tested, 1, 2)
    tested.run("checkpoint, weights = optimizer.state_dict(), list(model.parameters())")
    checkpoint = tested["checkpoint"]
    saved_state = None
    if not has_custom_layout(subject, checkpoint):
        saved_state = expect.snapshot(checkpoint["state"])

    _build_named(tested, case, lr=0.7)
    if case.primed:
        tested.run("optimizer.init_state()")
    else:
        _train(tested, 9)
    tested.run("for param, weight in zip(model.parameters(), weights): param.data.copy_(weight.data)")
    tested.run("optimizer.load_state_dict(checkpoint)")
    _train(tested, 3, 4)

    weights = "[p.detach() for p in model.parameters()]"
    expect.same("the weights after resuming", tested.read(weights), plain.read(weights))
    require_standard_layout(subject, checkpoint)
    expected_log = []
    if case.hooks:
        expected_log = ["saved", sorted(expected_state), "loaded"]
    expect.same("what the hooks saw", tested["log"], expected_log)
    expect.same("state_dict()['state']", saved_state, expected_state)
    names = []
    for group in checkpoint["param_groups"]:
        names += group["params"]
    expect.same("the names in state_dict()['param_groups']", sorted(names), sorted(expected_state))
