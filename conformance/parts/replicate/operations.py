"""What is done to a replicated model between its passes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conformance.clauses.ownership import owned
from conformance.clauses.transcript import call, within
from conformance.compare import expect
from conformance.ranks import hardware

from .cases import Op, State
from .passes import Train

if TYPE_CHECKING:
    from .side import Side

# What a user may do between `replicate` and the first forward.
CHANGES = {
    "load": "fill(model, 'loaded', rank)",
    "cast": "cast(model, torch.float64)",
    "freeze": "for name in model.names[:1]: getattr(model, name).requires_grad_(False)",
    "unfreeze": "for param in model.parameters(): param.requires_grad_(param.dtype != torch.int8)",
    "replace": "model.gain = nn.Parameter(model.gain.detach() + rank)\n"
    "model.b1 = nn.Linear(4, 4).to(device, model.gain.dtype); fill(model.b1, rank)",
    "assign": "model.load_state_dict(copy.deepcopy(model.state_dict()), strict=False, assign=True)",
    "thaw": "model.requires_grad_(True)",
    "materialise": "model.to_empty(device=device); fill(model, 'late', rank)",
    "penalise": "(penalty(model) * (rank + 1)).backward()",
}
_BEFORE_CHANGES = {"thaw": "model.requires_grad_(False)", "materialise": "model.to('meta')"}
WEIGHT_HOOKS = {
    "pre": "model.register_forward_pre_hook(lambda m, _: m.kept.update(shift=penalty(m)))",
    "prepended": "model.register_forward_pre_hook(lambda m, _: m.kept.update(shift=penalty(m)), prepend=True)",
    "forward": "model.register_forward_hook(lambda m, _, out: m.packed(m.unpacked(out) + penalty(m)))",
}
GRADIENT_HOOKS = {
    "tensor": "model.gain.register_hook(lambda gradient: gradient / 2**rank)",
    "accumulated": "model.gain.register_post_accumulate_grad_hook(lambda param: log.append(param.grad is None))",
}
REFUSED = {
    "deepcopy": "copy.deepcopy(replicated)",
    "parent": "copy.deepcopy(nn.Sequential(replicated))",
    "again": "replicate(replicated)",
    "other-options": "replicate(replicated, find_unused_parameters=True, bucket_cap_mb=1)",
}
BAD_DEVICES = {"string": "str(device)", "float": "0.0", "list": "[device]"}


class Early(Op):
    def possible(self, state: State) -> bool:
        return not state.started

    def phase(self, case: Any) -> int:
        return -2


@dataclass(frozen=True)
class Change(Early):
    owner = "replicate.broadcast"
    kind: str = owned("replicate.broadcast", "load", by_value=True)
    buffers: bool = owned("replicate.buffers", False)  # the model gets its first ones

    def prepare(self, side: "Side") -> None:
        if self.kind in _BEFORE_CHANGES:
            side.run(_BEFORE_CHANGES[self.kind])

    def advance(self, state: State) -> None:
        state.changed |= self.kind != "load"

    def run(self, side: "Side") -> None:
        if self.kind == "penalise":
            side.weigh()
        side.run(CHANGES[self.kind])
        if self.buffers:
            side.run("model.b1 = nn.BatchNorm1d(4).to(device); fill(model.b1)")
        for at, block in enumerate(side.case.blocks) if self.kind == "load" else ():
            if block.sharded:  # whose ranks must agree
                side.run(f"fill(model.{side.model.names[at]})")


@dataclass(frozen=True)
class CommHook(Op):
    owner = "replicate.comm-hook"
    kind: str = owned("replicate.comm-hook", "maximum", by_value=True)
    late: bool = owned("replicate.comm-hook.late", False)
    midway: bool = owned("replicate.comm-hook.late", False)  # between the forward and the backward of a further pass

    def possible(self, state: State) -> bool:
        return not state.comm_hook and self.late == state.started and self.late >= self.midway

    def advance(self, state: State) -> None:
        state.comm_hook = True
        if self.midway:
            Train().advance(state)

    def phase(self, case: Any) -> int:
        return 0 if self.late else -2

    def run(self, side: "Side") -> None:
        return Train().once(side, self._register) if self.midway else self._register(side)

    def _register(self, side: "Side") -> None:
        arguments = f"sizes, {call('comm_hook', repr(self.kind), 'oddities', side.group)}"
        if not self.late:
            return side.run(f"replicated.register_comm_hook({arguments})")
        side.run("register = replicated.register_comm_hook")  # not to have it is no refusal
        source = f"register({arguments})"
        side.stopped = expect.refused("a late hook", lambda: side.run(source), RuntimeError, AssertionError)


@dataclass(frozen=True)
class CountBuckets(Early):
    """Buckets show only through a hook. Whether there are hooks is for replicate.comm-hook to say."""

    owner = "replicate.options"

    def run(self, side: "Side") -> None:
        side.names["counting"] = hasattr(side["replicated"], "register_comm_hook")
        if side["counting"]:
            CommHook("mean").run(side)


@dataclass(frozen=True)
class Watch(Op):
    """Hooks on the root that use no weight."""

    owner = "replicate.in-place"
    before_call: bool = owned("replicate.in-place", False)

    def run(self, side: "Side") -> None:
        side.run("model.register_forward_pre_hook(lambda *_: log.append('before'))")
        side.run("model.register_forward_hook(lambda m, _, out: log.append('after') or m.packed(m.unpacked(out) / 2))")


@dataclass(frozen=True)
class WeightHook(Op):
    """A hook on the root that uses weights, also some that the forward does not."""

    owner = "replicate.pre-hook"
    kind: str = owned("replicate.pre-hook", "pre", by_value=True)
    before_call: bool = owned("replicate.pre-hook", False)

    def run(self, side: "Side") -> None:
        side.run(WEIGHT_HOOKS[self.kind])


@dataclass(frozen=True)
class GradientHook(Op):
    owner = "replicate.compose"
    kind: str = owned("replicate.compose", "tensor", by_value=True)

    def run(self, side: "Side") -> None:
        side.run(GRADIENT_HOOKS[self.kind])


@dataclass(frozen=True)
class Inspect(Op):
    owner = "replicate.in-place"

    def run(self, side: "Side") -> None:
        side.run("log.append(outline(model))")
        if not side.shown or side.case.siblings:
            return
        plain_class, attributes, params = side["before"]
        expect.interface(side.read("replicated is model"), "it returned another object")
        expect.interface(isinstance(side.model, plain_class), f"it is no longer a {plain_class.__name__}")
        expect.interface(
            dict(vars(plain_class)) == attributes, f"it changed the class {plain_class.__name__} for all instances"
        )
        if not side.state.changed and not any(block.sharded for block in side.case.blocks):
            expect.interface(
                list(map(id, side.model.parameters())) == list(map(id, params)),
                "it is no longer made of the same parameters",
            )


@dataclass(frozen=True)
class Reload(Op):
    """Other weights are loaded into the model."""

    owner = "replicate.training"

    def run(self, side: "Side") -> None:
        side.run(
            "weights = {key: -value for key, value in model.state_dict().items() if key.endswith(('weight', 'gain'))}\n"
            "model.load_state_dict(weights, strict=False)"
        )


@dataclass(frozen=True)
class Restart(Op):
    """Save, build and replicate a new model, and load."""

    owner = "replicate.training"

    def possible(self, state: State) -> bool:
        return state.started and not state.changed

    def advance(self, state: State) -> None:
        state.started = state.accumulating = state.comm_hook = False

    def run(self, side: "Side") -> None:
        has_optimizer = "optimizer" in side.names
        side.run(
            "saved = through_a_file({'model': model.state_dict()"
            + ", 'optimizer': optimizer.state_dict()" * has_optimizer
            + "})"
        )
        side["log"].append(side.model.seen)
        side.build()
        side.replicate()
        side.run("model.load_state_dict(saved['model'], strict=False)")
        if has_optimizer:
            side.build_optimizer()
            side.run("optimizer.init_state(); optimizer.load_state_dict(saved['optimizer'])")


@dataclass(frozen=True)
class Bystander(Op):
    """Another replicated module is trained, with other settings."""

    owner = "replicate.compose"
    sync: bool = owned("replicate.accumulate", True)

    def run(self, side: "Side") -> None:
        side.run("linear = nn.Linear(4, 4).to(device); fill(linear); other = replicate(linear)")
        if not self.sync:
            side.run("other.set_requires_gradient_sync(False)")
        side.run("loss(other(batch(0))).backward()")


@dataclass(frozen=True)
class Aside(Op):
    """The last rank trains another module in a group of its own, and the others take no part."""

    owner = "replicate.groups"

    def run(self, side: "Side") -> None:
        side.names["last"] = last = side.subject.world_size - 1
        side.names["only_last"] = hardware.subgroup((last,))
        lines = (
            "linear = nn.Linear(4, 4).to(device); fill(linear)",
            "other = replicate(linear, process_group=only_last)",
        )
        side.run(within("if rank == last", *lines, "loss(other(batch(0))).backward()"))


@dataclass(frozen=True)
class Refuse(Op):
    owner = "replicate.refusals"
    call: str = owned("replicate.refusals", "deepcopy", by_value=True)

    def possible(self, state: State) -> bool:
        return not state.case.siblings

    def run(self, side: "Side") -> None:
        if side.shown:
            side.refusal(REFUSED[self.call], REFUSED[self.call], AssertionError)


@dataclass(frozen=True)
class RefuseDevice(Op):
    owner = "replicate.device-id"
    kind: str = owned("replicate.device-id", "string", by_value=True)

    def run(self, side: "Side") -> None:
        if side.shown:
            side.refusal(
                f"replicate(nn.Linear(2, 2).to(device), device_id={BAD_DEVICES[self.kind]})",
                f"a {self.kind} for device_id",
                RuntimeError,
            )


@dataclass(frozen=True)
class RefuseSharded(Op):
    owner = "replicate.fully-shard"

    def run(self, side: "Side") -> None:
        side.names["mesh"] = hardware.mesh((side.subject.world_size,))
        if side.shown:
            side.refusal(
                "replicate(fully_shard(nn.Linear(2, 2).to(device), mesh=mesh))",
                "a module that fully_shard manages",
                RuntimeError,
            )
