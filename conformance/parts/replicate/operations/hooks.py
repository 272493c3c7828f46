"""Operations that register a hook: for communication, around the forward, or on a gradient."""

from dataclasses import dataclass
from typing import Any

from conformance.clauses.ownership import owned
from conformance.clauses.transcript import call
from conformance.compare import expect

from ..cases import Early, Op, TrainingState
from ..side import Side
from .passes import Train

WEIGHT_HOOKS = {
    "pre": "model.register_forward_pre_hook(lambda m, _: m.kept.update(shift=penalty(m)))",
    "prepended": "model.register_forward_pre_hook(lambda m, _: m.kept.update(shift=penalty(m)), prepend=True)",
    "forward": "model.register_forward_hook(lambda m, _, out: m.packed(m.unpacked(out) + penalty(m)))",
}
GRADIENT_HOOKS = {
    "tensor": "model.gain.register_hook(lambda gradient: gradient / 2**rank)",
    "accumulated": "model.gain.register_post_accumulate_grad_hook(lambda param: log.append(param.grad is None))",
}


@dataclass(frozen=True)
class CommHook(Op):
    """Registers a communication hook. A `late` one comes after the first forward, and may be refused."""

    owner = "replicate.comm-hook"
    kind: str = owned("replicate.comm-hook", "maximum", by_value=True)  # see comm_hooks.py
    late: bool = owned("replicate.comm-hook.late", False)
    midway: bool = owned("replicate.comm-hook.late", False)  # between the forward and the backward of a further pass

    def possible(self, state: TrainingState) -> bool:
        if state.comm_hook or (self.midway and not self.late):
            return False
        return self.late == state.started

    def advance(self, state: TrainingState) -> None:
        state.comm_hook = True
        if self.midway:
            Train().advance(state)

    def phase(self, case: Any) -> int:
        if self.late:
            return 0
        return -2

    def run(self, side: Side) -> None:
        if self.midway:
            Train().run_once(side, before_backward=self._register)
        else:
            self._register(side)

    def _register(self, side: Side) -> None:
        hook = call("comm_hook", repr(self.kind), "bucket_problems", side.group_source)
        if not self.late:
            side.run(f"replicated.register_comm_hook(bucket_sizes, {hook})")
            return
        side.run("register = replicated.register_comm_hook")  # outside of `refused`: a missing method is no refusal
        source = f"register(bucket_sizes, {hook})"
        side.stopped = expect.refused("a late hook", lambda: side.run(source), RuntimeError, AssertionError)


@dataclass(frozen=True)
class CountBuckets(Early):
    """Buckets can be seen only through a hook. Whether there are hooks at all is for replicate.comm-hook to say."""

    owner = "replicate.options"

    def run(self, side: Side) -> None:
        side.counts_buckets = True
        if hasattr(side["replicated"], "register_comm_hook"):
            CommHook("mean").run(side)


@dataclass(frozen=True)
class Watch(Op):
    """Hooks on the root that use no weight."""

    owner = "replicate.in-place"
    before_call: bool = owned("replicate.in-place", False)

    def run(self, side: Side) -> None:
        side.run("model.register_forward_pre_hook(lambda *_: log.append('before'))")
        side.run("model.register_forward_hook(lambda m, _, out: log.append('after') or m.packed(m.unpacked(out) / 2))")


@dataclass(frozen=True)
class WeightHook(Op):
    """A hook on the root that uses weights, also some that the forward does not."""

    owner = "replicate.pre-hook"
    kind: str = owned("replicate.pre-hook", "pre", by_value=True)
    before_call: bool = owned("replicate.pre-hook", False)

    def run(self, side: Side) -> None:
        side.run(WEIGHT_HOOKS[self.kind])


@dataclass(frozen=True)
class GradientHook(Op):
    """A hook on one parameter's gradient."""

    owner = "replicate.compose"
    kind: str = owned("replicate.compose", "tensor", by_value=True)

    def run(self, side: Side) -> None:
        side.run(GRADIENT_HOOKS[self.kind])
