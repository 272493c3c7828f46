"""The rest of what a `torch.optim.Optimizer` offers. The plain optimizer shows what each use must give."""

from dataclasses import dataclass

from conformance.clauses.ownership import owned
from conformance.clauses.transcript import within

from ..cases import Op, ProgramState
from ..checkpoint_layout import can_read_checkpoint
from ..comparisons import compare_after_load
from ..pair import OptimizerPair
from ..source import COPIES
from .loading import Load

_PROTOCOL = "named.protocol"
ZERO_GRAD_ARGUMENTS = ("", "set_to_none=False", "False", "set_to_none=True")
_RATES = "sorted(float(group['lr']) for group in o.param_groups)"
_NEW_GROUPS = "[{**group, 'lr': 0.25} for group in c['param_groups']]"
# The bodies of a hook after the save and of one before the load. `o` is the optimizer, and `c` the checkpoint.
HOOK_EDITS = {
    "returned": ("{**c, 'mark': [*c['mark'], 2]}", f"{{'state': c['state'], 'param_groups': {_NEW_GROUPS}}}"),
    "in-place": ("c.update(mark=[*c['mark'], 2])", f"c.update(param_groups={_NEW_GROUPS})"),
    "wrapped": ("{'mark': c['mark'], 'inside': c}", "c['inside']"),
}


@dataclass(frozen=True)
class ZeroGrad(Op):
    """Call `zero_grad`, and compare the gradients."""

    owner = _PROTOCOL
    arguments: str = owned(_PROTOCOL, "", by_value=True)

    def run(self, pair: OptimizerPair) -> None:
        if self.arguments not in ZERO_GRAD_ARGUMENTS:  # it comes from a stored case, and is run as source
            raise ValueError(f"the arguments of zero_grad must be one of {ZERO_GRAD_ARGUMENTS}, not {self.arguments!r}")
        pair.run_on_both(f"set_gradients(params, 0)\noptimizer.zero_grad({self.arguments})")
        pair.expect_same("{name: param.grad for name, param in params.items()}")


@dataclass(frozen=True)
class ReadDefaults(Op):
    """Compare `optimizer.defaults`."""

    owner = _PROTOCOL

    def ready(self, state: ProgramState) -> bool:
        if state.rebuilt:  # a checkpoint holds no defaults
            return False
        if not state.loaded:
            return True
        # A load may add the default `differentiable`. It also unties the groups' tensor `lr` from the default one.
        return state.wrapped.has_differentiable_option and "tensor_lr" not in state.case.options

    def run(self, pair: OptimizerPair) -> None:
        pair.expect_same("dict(optimizer.defaults)")


@dataclass(frozen=True)
class StepHooks(Op):
    """Register a pre-hook and a post-hook. Every later step compares what they saw.

    For one step, a further pre-hook supplies a closure, or raises.
    """

    owner = _PROTOCOL
    raising: bool = owned(_PROTOCOL, False)

    def ready(self, state: ProgramState) -> bool:
        return not state.has_step_hooks and state.case.optimizer != "LBFGS"

    def update_state(self, state: ProgramState) -> None:
        state.has_step_hooks = True

    def run(self, pair: OptimizerPair) -> None:
        once = "interrupt()" if self.raising else "(args, {**kwargs, 'closure': lambda: 7.0})"
        pair.run_on_both(
            "note = lambda o, args, kwargs: log.append((o is optimizer, len(args), list(kwargs), snapshot(params)))\n"
            "handles = [optimizer.register_step_pre_hook(note), optimizer.register_step_post_hook(note)]\n"
            f"once = [optimizer.register_step_pre_hook(hook) for hook in (lambda o, args, kwargs: {once}, note)]\n"
            "set_gradients(params, 0, but=list(params))\n"
            "with suppress(Interruption): log.append(optimizer.step())\n"
            "for handle in once: handle.remove()"
        )
        pair.expect_same("log")
        pair.run_on_both("log.clear()")


@dataclass(frozen=True)
class CheckpointHooks(Load):
    """Save and load with hooks of all four kinds. Compare their order, what they saw, and the effect of their edits."""

    owner = _PROTOCOL
    edit: str = owned(_PROTOCOL, "returned", by_value=True)
    raising: bool = owned(_PROTOCOL, False)  # a hook raises in the first save and the first load

    def ready(self, state: ProgramState) -> bool:
        return bool(state.with_state) and not state.has_other_dtypes  # which torch.optim would cast

    def required_flags(self, state: ProgramState) -> set[str]:
        return super().required_flags(state) | {"live_groups"}

    def run(self, pair: OptimizerPair) -> None:
        after_save, before_load = HOOK_EDITS[self.edit]
        if not can_read_checkpoint(pair.subject, pair.tested.optimizer.state_dict()):
            after_save = HOOK_EDITS["returned"][0]
            before_load = "{key: value for key, value in c.items() if key != 'mark'}"
        pair.run_on_both(
            f"seen = []\nrecorder = lambda label: lambda o, *_: seen.append((label, o is optimizer, {_RATES}))"
        )
        hooks = [
            "state_dict_pre_hook(recorder('before save'))",
            "state_dict_pre_hook(recorder('first of all'), prepend=True)",
            f"state_dict_post_hook(lambda o, c: {after_save})",
            "state_dict_post_hook(lambda o, c: {**c, 'mark': [1]}, prepend=True)",
            "state_dict_post_hook(recorder('after save'))",
            "load_state_dict_pre_hook(lambda o, c: seen.append(c['mark']))",
            f"load_state_dict_pre_hook(lambda o, c: {before_load})",
            "load_state_dict_pre_hook(lambda o, c: {**c, 'mark': [*c['mark'], 3]}, prepend=True)",
            "load_state_dict_pre_hook(recorder('before load'))",
            "load_state_dict_post_hook(recorder('after load'))",
            "load_state_dict_post_hook(recorder('first after load'), prepend=True)",
        ]
        pair.run_on_both("added = [" + "".join(f"\n    optimizer.register_{hook}," for hook in hooks) + "\n]")
        for kind, line in (
            ("state_dict", "checkpoint = cloned(optimizer.state_dict())"),
            ("load_state_dict", "optimizer.load_state_dict(checkpoint)"),
        ):
            if self.raising:
                pair.run_on_both(f"with optimizer.register_{kind}_pre_hook(interrupt), suppress(Interruption): {line}")
            pair.run_on_both(line)
        pair.loads += 1
        pair.run_on_both("for handle in added: handle.remove()")
        pair.expect_same("seen, 'mark' in optimizer.state_dict()")
        compare_after_load(pair)


@dataclass(frozen=True)
class Copy(Op):
    """Go on with a deep copy or a pickled copy. Stepping it must not change the original."""

    owner = _PROTOCOL
    how: str = owned(_PROTOCOL, "deepcopy", by_value=True)

    def update_state(self, state: ProgramState) -> None:
        state.copied = True
        state.has_step_hooks = False
        state.add_state(state.trainable)

    def run(self, pair: OptimizerPair) -> None:
        names = "params, optimizer"
        if pair.state.scheduler:
            names += ", scheduler"
        copies = COPIES[self.how].format(f"({names})")
        pair.run_on_both(f"original, originals = optimizer, params\n{names} = {copies}")
        pair.run_on_both("set_gradients(params, 0)\noptimizer.step()")
        pair.expect_same("{name: (param, original.state.get(param) or {}) for name, param in originals.items()}")
        pair.clear_hook_logs()


@dataclass(frozen=True)
class ScaledSteps(Op):
    """Take four steps under a GradScaler, the second of which overflows. Compare the scale."""

    owner = _PROTOCOL

    def ready(self, state: ProgramState) -> bool:
        return bool(state.trainable)

    def update_state(self, state: ProgramState) -> None:
        state.add_state(state.trainable)

    def run(self, pair: OptimizerPair) -> None:
        pair.run_on_both("scaler = torch.amp.GradScaler(device.type, init_scale=4.0, growth_interval=2)")
        lines = (
            "set_gradients(params, 0, scale=scaler.scale(torch.tensor(factor, device=device)).item())",
            "scaler.step(optimizer)",
            "scaler.update()",
        )
        pair.run_on_both(within("for factor in (1.0, inf, 2.0, 3.0)", *lines))
        pair.expect_same("scaler.get_scale()")
        pair.clear_hook_logs()
