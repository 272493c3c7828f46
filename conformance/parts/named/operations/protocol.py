"""The rest of what a `torch.optim.Optimizer` offers. The plain optimizer shows what each use must give."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from conformance.clauses.ownership import owned
from conformance.clauses.transcript import within

from ..cases import Op, State
from ..layout import goes_unread
from ..side import COPIES
from .loading import Load

if TYPE_CHECKING:
    from ..judge import Twins


_PROTOCOL = "named.protocol"
CLEARINGS = ("", "set_to_none=False", "False", "set_to_none=True")
_RATES = "sorted(float(group['lr']) for group in o.param_groups)"
_NEW_GROUPS = "[{**group, 'lr': 0.25} for group in c['param_groups']]"
# For each way to edit a checkpoint, a hook after the save and one before the load. Each builds on the hook before it.
EDITS = {
    "returned": ("{**c, 'mark': [*c['mark'], 2]}", f"{{'state': c['state'], 'param_groups': {_NEW_GROUPS}}}"),
    "in-place": ("c.update(mark=[*c['mark'], 2])", f"c.update(param_groups={_NEW_GROUPS})"),
    "wrapped": ("{'mark': c['mark'], 'inside': c}", "c['inside']"),
}


@dataclass(frozen=True)
class ZeroGrad(Op):
    owner = _PROTOCOL
    arguments: str = owned(_PROTOCOL, "", by_value=True)

    def run(self, twins: "Twins") -> None:
        twins.both(f"set_gradients(params, 0)\noptimizer.zero_grad({CLEARINGS[CLEARINGS.index(self.arguments)]})")
        twins.same("{name: param.grad for name, param in params.items()}")


@dataclass(frozen=True)
class ReadDefaults(Op):
    owner = _PROTOCOL

    def ready(self, state: State) -> bool:
        # A load may add a default, and parts the groups' tensor `lr` from the default one that a scheduler fills.
        upset = state.loaded and (not state.wrapped.differentiable or "tensor_lr" in state.case.options)
        return not state.rebuilt and not upset

    def run(self, twins: "Twins") -> None:
        twins.same("dict(optimizer.defaults)")


@dataclass(frozen=True)
class StepHooks(Op):
    """Two of them stay, and every later step compares what they saw. One more supplies a closure, or raises, once."""

    owner = _PROTOCOL
    raising: bool = owned(_PROTOCOL, False)

    def ready(self, state: State) -> bool:
        return not state.hooked and state.case.optimizer != "LBFGS"

    def change(self, state: State) -> None:
        state.hooked = True

    def run(self, twins: "Twins") -> None:
        once = "interrupt()" if self.raising else "(args, {**kwargs, 'closure': lambda: 7.0})"
        twins.both(
            "note = lambda o, args, kwargs: log.append((o is optimizer, len(args), list(kwargs), snapshot(params)))\n"
            "handles = [optimizer.register_step_pre_hook(note), optimizer.register_step_post_hook(note)]\n"
            f"once = [optimizer.register_step_pre_hook(hook) for hook in (lambda o, args, kwargs: {once}, note)]\n"
            "set_gradients(params, 0, but=list(params))\n"
            "with suppress(Interruption): log.append(optimizer.step())\n"
            "for handle in once: handle.remove()"
        )
        twins.same("log")
        twins.both("log.clear()")


@dataclass(frozen=True)
class CheckpointHooks(Load):
    """Around a save and a load of the optimizer's own checkpoint."""

    owner = _PROTOCOL
    edit: str = owned(_PROTOCOL, "returned", by_value=True)
    raising: bool = owned(_PROTOCOL, False)  # a hook stops the first try at each

    def ready(self, state: State) -> bool:
        return bool(state.with_state) and not state.has_other_dtypes  # which torch.optim would cast

    def needs(self, state: State) -> set[str]:
        return super().needs(state) | {"live_groups"}

    def run(self, twins: "Twins") -> None:
        after_save, before_load = EDITS[self.edit]
        if goes_unread(twins.subject, twins.theirs.optimizer.state_dict()):
            after_save, before_load = EDITS["returned"][0], "{key: value for key, value in c.items() if key != 'mark'}"
        twins.both(f"seen = []\nnoting = lambda label: lambda o, *_: seen.append((label, o is optimizer, {_RATES}))")
        hooks = [
            "state_dict_pre_hook(noting('before save'))",
            "state_dict_pre_hook(noting('first of all'), prepend=True)",
            f"state_dict_post_hook(lambda o, c: {after_save})",
            "state_dict_post_hook(lambda o, c: {**c, 'mark': [1]}, prepend=True)",
            "state_dict_post_hook(noting('after save'))",
            "load_state_dict_pre_hook(lambda o, c: seen.append(c['mark']))",
            f"load_state_dict_pre_hook(lambda o, c: {before_load})",
            "load_state_dict_pre_hook(lambda o, c: {**c, 'mark': [*c['mark'], 3]}, prepend=True)",
            "load_state_dict_pre_hook(noting('before load'))",
            "load_state_dict_post_hook(noting('after load'))",
            "load_state_dict_post_hook(noting('first after load'), prepend=True)",
        ]
        twins.both("added = [" + "".join(f"\n    optimizer.register_{hook}," for hook in hooks) + "\n]")
        for kind, line in (
            ("state_dict", "checkpoint = cloned(optimizer.state_dict())"),
            ("load_state_dict", "optimizer.load_state_dict(checkpoint)"),
        ):
            if self.raising:
                twins.both(f"with optimizer.register_{kind}_pre_hook(interrupt), suppress(Interruption): {line}")
            twins.both(line)
        twins.loads += 1
        twins.both("for handle in added: handle.remove()")
        twins.same("seen, 'mark' in optimizer.state_dict()")
        twins.compare_loaded()


@dataclass(frozen=True)
class Copy(Op):
    """The run goes on with the copy, and the original must stay behind."""

    owner = _PROTOCOL
    how: str = owned(_PROTOCOL, "deepcopy", by_value=True)

    def change(self, state: State) -> None:
        state.copied, state.hooked = True, False
        state.with_state |= state.trainable if state.wrapped.stateful else set()

    def run(self, twins: "Twins") -> None:
        names = "params, optimizer" + ", scheduler" * bool(twins.state.scheduler)
        twins.both(f"original, originals = optimizer, params\n{names} = {COPIES[self.how].format(f'({names})')}")
        twins.both("set_gradients(params, 0)\noptimizer.step()")
        twins.same("{name: (param, original.state.get(param) or {}) for name, param in originals.items()}")
        for side in (twins.plain, twins.theirs):
            side["log"].clear()


@dataclass(frozen=True)
class ScaledSteps(Op):
    """Under a GradScaler. The second overflows."""

    owner = _PROTOCOL

    def ready(self, state: State) -> bool:
        return bool(state.trainable)

    def change(self, state: State) -> None:
        state.with_state |= state.trainable if state.wrapped.stateful else set()

    def run(self, twins: "Twins") -> None:
        twins.both("scaler = torch.amp.GradScaler(device.type, init_scale=4.0, growth_interval=2)")
        lines = (
            "set_gradients(params, 0, scale=scaler.scale(torch.tensor(factor, device=device)).item())",
            "scaler.step(optimizer)",
            "scaler.update()",
        )
        twins.both(within("for factor in (1.0, inf, 2.0, 3.0)", *lines))
        twins.same("scaler.get_scale()")
        for side in (twins.plain, twins.theirs):
            side["log"].clear()
