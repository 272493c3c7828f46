"""Runs one schedule on plain DDP and on the implementation, and compares what each pass left behind."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from .. import _torch_private
from ..compare import expect, tolerance
from ..compare.closeness import Closeness, widen
from ..ranks import hardware
from ..subject import Subject, trusted
from ..training.loop import Loop
from . import models
from .cases import Training
from .models import Model, Moment
from .observer import Observation, observe

GROUPINGS: dict[str, Callable[[list[int]], list[list[int]]]] = {
    "": lambda ranks: [ranks],
    "world": lambda ranks: [ranks],
    "mesh": lambda ranks: [ranks],
    "alone": lambda ranks: [[rank] for rank in ranks],
    "all-but-first": lambda ranks: [ranks[:1], ranks[1:]],
    "halves": lambda ranks: [ranks[: len(ranks) // 2], ranks[len(ranks) // 2 :]],
    "alternate": lambda ranks: [ranks[::2], ranks[1::2]],
    "mesh-columns": lambda ranks: [ranks[::2], ranks[1::2]],
    "mesh-rows": lambda ranks: [ranks[at : at + 2] for at in range(0, len(ranks), 2)],
}
_MODES: dict[str, Callable[[], Any]] = {
    "train": torch.enable_grad,
    "eval": torch.enable_grad,
    "no_grad": torch.no_grad,
    "eval-no_grad": torch.no_grad,
    "inference": torch.inference_mode,
}


@dataclass
class Record:
    """What one pass left on this rank. `mass` is the judge's sum of absolute contributions to each gradient."""

    output: Tensor
    parameters: Observation
    buffers: dict[str, Tensor]
    mass: dict[str, Tensor] = field(default_factory=dict)


class ReplicaLoop(Loop):
    """A model, and the object through which it is called. No callback refers back to it, so its records go at once."""

    model: Model

    def __init__(self, subject: Subject, case: Training, model: Model) -> None:
        super().__init__(model)
        self.subject, self.case, self.passes = subject, case, dict(case.steps())
        self.called: Any = None
        self.call: Callable[[Tensor, Moment], Tensor] | None = None  # in place of a plain call
        self.records: list[Record] = []
        self.syncing = True
        self.after_backward: Callable[[], object] = partial(shrink_weights, model)
        self.before_pass: Callable[[int], object] = lambda step: None

    def run(self) -> None:
        self.train(*self.passes)

    def clear(self, number: int) -> None:
        self.before_pass(number)
        self.clear_gradients(self.passes[number].before)

    def forward(self, number: int) -> Tensor | None:
        one = self.passes[number]
        if self.model.training == one.mode.startswith("eval"):
            # A wrapper has a mode of its own, and that is the one that a user sets.
            (self.called if isinstance(self.called, nn.Module) else self.model).train(not self.model.training)
        at = Moment(self.subject.rank, number, one.sync)
        autocast = torch.autocast(self.subject.device.type, torch.bfloat16, enabled=self.case.autocast)
        call = self.called if self.call is None else self.call
        outputs = []
        with _MODES[one.mode](), autocast:
            for index in range(one.forwards):
                with self.sync(one.sync ^ (one.alternating and index % 2 == 1)):
                    outputs.append(call(models.batch(self.subject, self.case, at, index), at))
            if one.interrupted:
                with self.sync(one.sync), torch.no_grad():
                    call(models.batch(self.subject, self.case, at), at)
        self._output = outputs[0].detach()
        return sum(models.loss(output, self.case) for output in outputs) if one.trains else None  # type: ignore[return-value]

    def backward(self, number: int, loss: Tensor) -> None:
        with self.sync(self.passes[number].sync ^ self.passes[number].toggled):
            loss.backward()

    def update(self, number: int) -> None:
        self.record(self._output.clone())
        if self.passes[number].sync and self.passes[number].trains:
            self.after_backward()

    def record(self, output: Tensor) -> None:
        buffers = expect.snapshot(dict(self.model.named_buffers()))
        self.records.append(Record(output, self.observe(), buffers))

    def observe(self) -> Observation:
        return observe(self.subject.impl, self.called, self.model)

    @contextlib.contextmanager
    def sync(self, wanted: bool) -> Iterator[None]:
        """Only a change is announced, so the setting has to last."""
        if wanted != self.syncing:
            self.called.set_requires_gradient_sync(wanted)
            self.syncing = wanted
        yield

    def clear_gradients(self, how: str) -> None:
        for param in self.model.parameters():
            if how == "none":
                param.grad = None
            elif how == "zero" and param.grad is not None:
                param.grad.zero_()


@torch.no_grad()
def shrink_weights(model: nn.Module) -> None:
    """Weights move between passes without regard to gradients, so both sides keep bit-equal weights."""
    for param in model.parameters():
        if param.is_floating_point() or param.is_complex():
            param.mul_(0.875)


class DdpLoop(ReplicaLoop):
    """Plain DDP. It also weighs what goes into each gradient, because that bounds the round-off of any reduction."""

    def __init__(self, subject: Subject, case: Training, model: Model) -> None:
        super().__init__(subject, case, model)
        self.mass: dict[str, Tensor] = {}

    def run(self) -> None:
        for name, param in self.model.named_parameters():
            shape = param.shape if param.requires_grad else ()
            self.mass[name] = widen(torch.zeros(shape, dtype=param.dtype, device=self.subject.device))
            if param.requires_grad:
                param.register_hook(partial(_weigh, self.mass[name], 1 / self.subject.world_size))
        super().run()
        self._share_masses()

    def _share_masses(self) -> None:
        masses = [mass for record in self.records for mass in record.mass.values()]
        flat = torch.cat([mass.flatten() for mass in masses])
        dist.all_reduce(flat)
        for mass, total in zip(masses, flat.split([mass.numel() for mass in masses]), strict=True):
            mass.copy_(total.view_as(mass))

    def clear_gradients(self, how: str) -> None:
        super().clear_gradients(how)
        for mass in self.mass.values() if how != "keep" else ():
            mass.zero_()

    def record(self, output: Tensor) -> None:
        super().record(output)
        self.records[-1].mass = expect.snapshot(self.mass)

    def observe(self) -> Observation:
        return observe(None, self.called, self.model)

    def sync(self, wanted: bool) -> Any:
        return contextlib.nullcontext() if wanted else self.called.no_sync()


def _weigh(mass: Tensor, share: float, gradient: Tensor | None) -> None:
    if gradient is not None and type(gradient) is Tensor:
        mass.add_(widen(gradient).abs_().nan_to_num_(nan=0.0, posinf=0.0), alpha=share)


class Contest:
    """Twin models. Ranks start from equal weights unless `apart`, so that only its own clause needs the broadcast.

    Buffers and ignored blocks always start apart. With a `backend`, they train in a process group of that kind.
    """

    def __init__(self, subject: Subject, case: Training, apart: bool = False, backend: str | None = None) -> None:
        self.subject, self.case = subject, case
        with trusted():
            self.peers, self.group_options = _grouping(subject, case, backend)
            seed = subject.rank if apart else self.peers[0]
            self.ddp = DdpLoop(subject, case, self._model(seed))
            self.theirs = ReplicaLoop(subject, case, self._model(seed))

    def _model(self, seed: int) -> Model:
        subject, model = self.subject, Model(self.case).to(self.subject.device)
        models.fill(subject, model, self.case.seed, seed, buffers_seed=subject.rank)
        for index, block in enumerate(model.marked("ignored")):
            models.fill(subject, block, self.case.seed, index, subject.rank)
        for index, block in enumerate(model.marked("sharded")):
            models.fill(subject, block, self.case.seed, index)
        if self.case.variant != "sharded-late":
            self.shard(model)
        return model

    def shard(self, model: Model) -> None:
        for block in model.marked("sharded"):
            fully_shard(block, mesh=hardware.mesh((self.subject.world_size,)))

    def options(self) -> dict[str, Any]:
        return {**self.case.options, **self.group_options}

    def wrap(self, **extra: Any) -> "Contest":
        """Apply `replicate` and DDP. `extra` are further arguments for `replicate`."""
        return self.wrap_theirs(**extra).wrap_ddp()

    def wrap_theirs(self, **extra: Any) -> "Contest":
        self.theirs.called = self.subject.impl.replicate(self.theirs.model, **self.options(), **extra)
        return self

    def wrap_ddp(self) -> "Contest":
        model = self.ddp.model
        with trusted():
            _torch_private.set_ignore_list(model, names_under(model, model.marked("ignored") + model.marked("sharded")))
            self.ddp.called = DistributedDataParallel(model, **self.options())
        return self

    def run(self) -> "Contest":
        with trusted():
            self.ddp.run()
        self.theirs.run()
        return self

    def compare(self, slack: Callable[[int, str], float] = lambda step, name: 0.0) -> None:
        """Weights and buffers must be equal, since no arithmetic differs. Gradients may differ by their reduction."""
        closeness = Closeness()
        for step, (theirs, ddp) in enumerate(zip(self.theirs.records, self.ddp.records, strict=True), 1):
            expect.same("the names of the parameters", sorted(theirs.parameters), sorted(ddp.parameters))
            for name, (weight, _) in ddp.parameters.items():
                closeness.add(step, f"the weight {name}", theirs.parameters[name][0], weight, 0.0)
            closeness.next_phase()
            for name, buffer in ddp.buffers.items():
                closeness.add(step, f"the buffer {name}", theirs.buffers.get(name), buffer, 0.0)
            closeness.next_phase()
            for name, (weight, gradient) in ddp.parameters.items():
                found = theirs.parameters[name][1]
                if not _equal(found, gradient):
                    allowed = self._tolerance(step, ddp.mass[name], weight.dtype) + slack(step, name)
                    # `mass` is a mean of the finite terms, and a reduction may add before it divides.
                    overflows = ddp.mass[name] * self.subject.world_size >= torch.finfo(weight.dtype).max
                    closeness.add(step, f"the gradient of {name}", found, gradient, allowed, overflows)
            closeness.add(step, "the output", theirs.output, ddp.output, 0.0)
        closeness.conclude()

    def _tolerance(self, step: int, mass: Tensor, dtype: torch.dtype) -> Tensor:
        size = self.subject.world_size
        additions = size + (step if any(one.before == "keep" for one in self.case.passes) else 1)
        # `mass` is a mean over the world, and a gradient may be that of a smaller group.
        return tolerance.reduction(mass, dtype, additions * size / len(self.peers))


def _equal(actual: Tensor | None, expected: Tensor | None) -> bool:
    if actual is None or expected is None or actual.is_sparse or expected.is_sparse:
        return actual is expected
    return actual.dtype == expected.dtype and torch.equal(actual, expected)


def names_under(model: nn.Module, blocks: list[nn.Module]) -> list[str]:
    """Every name of every tensor that lies under one of the blocks."""
    inside = {tensor for block in blocks for tensor in (*block.parameters(), *block.buffers())}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return [name for name, tensor in tensors if tensor in inside]


def _grouping(subject: Subject, case: Training, backend: str | None) -> tuple[list[int], dict[str, Any]]:
    """The ranks that this one trains with, and the options that say so."""
    size, groups = subject.world_size, GROUPINGS[case.groups](list(range(subject.world_size)))
    peers = next(group for group in groups if subject.rank in group)
    if case.groups == "mesh":
        return peers, {"device_mesh": hardware.mesh((size,))}
    if case.groups.startswith("mesh-"):
        return peers, {"device_mesh": hardware.mesh((size // 2, 2), ("columns", "rows"))[case.groups[5:]]}
    if not case.groups and not backend:
        return peers, {}
    made = {tuple(group): hardware.subgroup(tuple(group), backend) for group in groups}
    return peers, {"process_group": made[tuple(peers)]}


def broadcasts(subject: Subject) -> bool:
    """Whether the implementation broadcasts at all. If not, that is for `replicate.broadcast` alone to say."""
    model = nn.Linear(1, 1, bias=False).to(subject.device)
    nn.init.constant_(model.weight, subject.rank)
    output = subject.impl.replicate(model)(torch.ones(1, device=subject.device))
    output.sum().backward()
    worst = output.detach().abs().clone()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return bool(worst == 0)
