"""Operations that change the model: before its first forward, by loading weights, or by a restart."""

from dataclasses import dataclass

from conformance.clauses.ownership import owned

from ..cases import Early, Op, TrainingState
from ..set_up import apply_replicate, build_model
from ..side import Side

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
# What two of them undo. It is done before `replicate`.
_PREPARATIONS = {"thaw": "model.requires_grad_(False)", "materialise": "model.to('meta')"}


@dataclass(frozen=True)
class Change(Early):
    """One of the `CHANGES`."""

    owner = "replicate.broadcast"
    kind: str = owned("replicate.broadcast", "load", by_value=True)
    buffers: bool = owned("replicate.buffers", False)  # the model also gets its first buffers

    def prepare(self, side: Side) -> None:
        if self.kind in _PREPARATIONS:
            side.run(_PREPARATIONS[self.kind])

    def advance(self, state: TrainingState) -> None:
        if self.kind != "load":
            state.changed = True

    def run(self, side: Side) -> None:
        if self.kind == "penalise":
            side.watch_gradients()
        side.run(CHANGES[self.kind])
        if self.buffers:
            side.run("model.b1 = nn.BatchNorm1d(4).to(device); fill(model.b1)")
        if self.kind == "load":
            for name, block in zip(side.model.names, side.case.blocks, strict=True):
                if block.sharded:  # nobody broadcasts it, so the ranks must load the same values
                    side.run(f"fill(model.{name})")


@dataclass(frozen=True)
class Reload(Op):
    """Other weights are loaded into the model."""

    owner = "replicate.training"

    def run(self, side: Side) -> None:
        side.run(
            "weights = {key: -value for key, value in model.state_dict().items() if key.endswith(('weight', 'gain'))}\n"
            "model.load_state_dict(weights, strict=False)"
        )


@dataclass(frozen=True)
class Restart(Op):
    """Save, build and replicate a new model, and load."""

    owner = "replicate.training"

    def possible(self, state: TrainingState) -> bool:
        return state.started and not state.changed

    def advance(self, state: TrainingState) -> None:
        state.started = False
        state.accumulating = False
        state.comm_hook = False

    def run(self, side: Side) -> None:
        has_optimizer = "optimizer" in side.names
        if has_optimizer:
            side.run("saved = through_a_file({'model': model.state_dict(), 'optimizer': optimizer.state_dict()})")
        else:
            side.run("saved = through_a_file({'model': model.state_dict()})")
        side["log"].append(side.model.calls_seen)  # or they would be lost with the old model
        build_model(side)
        apply_replicate(side)
        side.run("model.load_state_dict(saved['model'], strict=False)")
        if has_optimizer:
            side.build_optimizer()
            side.run("optimizer.init_state(); optimizer.load_state_dict(saved['optimizer'])")
