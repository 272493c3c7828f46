"""The rest of what a `torch.optim.Optimizer` offers. The plain optimizer shows what each use must give."""

import copy
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...clause import clause
from ...compare import expect
from ...subject import Subject
from ..cases import STEP, TWO_GROUPS, Op, Param, Program
from ..judge import Twins
from ..layout import goes_unread
from ..side import Side


def _zero_grad(side: Side) -> Any:
    seen = []
    for args, kwargs in (((), {}), ((), {"set_to_none": False}), ((False,), {}), ((), {"set_to_none": True})):
        side.set_gradients((), "pending")
        side.optimizer.zero_grad(*args, **kwargs)
        seen.append(expect.snapshot({name: param.grad for name, param in side.params.items()}))
    return seen


def _step_hooks(side: Side) -> Any:
    optimizer = side.optimizer
    seen: list[Any] = []

    def before(given: Any, args: Any, kwargs: Any) -> None:
        seen.append(("before", given is optimizer, list(kwargs), expect.snapshot(side.params)))

    def supply_closure(given: Any, args: Any, kwargs: Any) -> Any:
        return args, {**kwargs, "closure": lambda: 7.0}

    def after(given: Any, args: Any, kwargs: Any) -> None:
        seen.append(("after", given is optimizer, expect.snapshot(side.params)))

    handles = [optimizer.register_step_pre_hook(hook) for hook in (before, supply_closure, before)]
    handles.append(optimizer.register_step_post_hook(after))
    side.set_gradients((), "hooked")
    returned = optimizer.step()
    for handle in handles:
        handle.remove()
    return seen, returned, optimizer.step()


def _checkpoint_hooks(side: Side, edits: bool = True) -> Any:
    optimizer, seen = side.optimizer, []

    def note(label: str, edit: Callable[[Any], Any] = lambda _: None) -> Callable[..., Any]:
        def hook(given: Any, checkpoint: Any = None) -> Any:
            seen.append((label, given is optimizer, sorted(float(group["lr"]) for group in optimizer.param_groups)))
            return edit(checkpoint)

        return hook

    # Hooks of one kind form a chain, so each edit builds on the one before.
    def marked(label: str) -> Callable[[Any], Any]:
        return lambda checkpoint: {**checkpoint, "mark": [*checkpoint.get("mark", []), label]}

    def with_new_lr(checkpoint: Any) -> Any:
        seen.append(checkpoint.get("mark"))
        if not edits:
            return {key: value for key, value in checkpoint.items() if key != "mark"}
        return {"state": checkpoint["state"], "param_groups": [{**g, "lr": 0.25} for g in checkpoint["param_groups"]]}

    handles = [
        optimizer.register_state_dict_pre_hook(note("before save")),
        optimizer.register_state_dict_pre_hook(note("first of all"), prepend=True),
        optimizer.register_state_dict_post_hook(note("after save", marked("second"))),
        optimizer.register_state_dict_post_hook(note("first after save", marked("first")), prepend=True),
        optimizer.register_state_dict_post_hook(note("after save, returning nothing")),
        optimizer.register_load_state_dict_pre_hook(note("before load", with_new_lr)),
        optimizer.register_load_state_dict_pre_hook(note("first before load", marked("third")), prepend=True),
        optimizer.register_load_state_dict_pre_hook(note("before load, returning nothing")),
        optimizer.register_load_state_dict_post_hook(note("after load")),
        optimizer.register_load_state_dict_post_hook(note("first after load"), prepend=True),
    ]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for handle in handles:
        handle.remove()
    return seen, "mark" in optimizer.state_dict()


def _copied_by(duplicate: Callable[[Any], Any]) -> Callable[[Side], Any]:
    def use(side: Side) -> Any:
        """Go on with the copy, and see that the original stays behind."""
        original, optimizer = side.params, side.optimizer
        side.params, side.optimizer = duplicate((side.params, side.optimizer))
        side.scheduler = None  # it belongs to the original
        side.set_gradients((), "copied")
        side.optimizer.step()
        return expect.snapshot((original, {name: optimizer.state.get(param) or {} for name, param in original.items()}))

    return use


def _grad_scaler(side: Side) -> Any:
    scaler = torch.amp.GradScaler(side.subject.device.type, init_scale=4.0, growth_interval=2)
    seen = []
    for factor in (1.0, torch.inf, 2.0, 3.0):
        for param in side.params.values():
            param.grad = None
        scaler.scale(sum((param**2).sum() for param in side.params.values()) * factor).backward()  # type: ignore[arg-type]
        scaler.step(side.optimizer)
        scaler.update()
        seen.append((scaler.get_scale(), expect.snapshot(side.params)))
    return seen


USES: dict[str, Callable[[Side], Any]] = {
    "zero_grad": _zero_grad,
    "defaults": lambda side: dict(side.optimizer.defaults),
    "step-hooks": _step_hooks,
    "checkpoint-hooks": _checkpoint_hooks,
    "pickle": _copied_by(lambda value: pickle.loads(pickle.dumps(value))),
    "deepcopy": _copied_by(copy.deepcopy),
    "OneCycleLR": lambda side: side.schedule("one-cycle-momentum"),
    "GradScaler": _grad_scaler,
}


@clause(
    "named.protocol",
    "strict",
    *(Program(variant=use, ops=[STEP], **TWO_GROUPS) for use in USES),
    *(Program(variant=use, ops=[Op("schedule", how=["step"]), STEP]) for use in ("deepcopy", "pickle", "step-hooks")),
    Program(variant="zero_grad", params=[Param("b"), Param("a", group=None)], groups=[{}], ops=[STEP]),
    Program(variant="GradScaler", ops=[STEP, Op("resume")]),
    Program(variant="GradScaler", options={"fused": True}, ops=[STEP]),  # a fused step unscales by itself
)
def protocol(subject: Subject, case: Program) -> None:
    """`zero_grad`, `defaults`, the six hook kinds, pickle, deepcopy, OneCycleLR and GradScaler work."""
    twins = Twins(subject, case).play()
    twins.require_state()
    seen: list[Any] = []
    use = USES[case.variant]
    if use is _checkpoint_hooks and goes_unread(subject, twins.theirs.optimizer.state_dict()):
        use = partial(_checkpoint_hooks, edits=False)
    twins.both(lambda side: seen.append(use(side)))
    expect.same(f"what {case.variant} showed", seen[1], seen[0])
    twins.compare(f"after {case.variant}")
    twins.play([Op("set", options={"lr": 0.2})]).train_on()
