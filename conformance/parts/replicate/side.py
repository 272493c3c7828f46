"""One model under `replicate`: the implementation's, or plain DDP's that judges it."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import reference
from conformance import _torch_private
from conformance.clauses.subject import Subject
from conformance.clauses.transcript import Scope, call, sources, within
from conformance.compare import expect
from conformance.compare.gathering import assign
from conformance.errors import Interruption
from conformance.parts.named.helpers import through_a_file
from conformance.ranks import hardware

from . import helpers, layers, model
from .cases import SPARSE, Training
from .masses import Masses
from .observer import Observation, observe
from .plain import PlainDdp, names_under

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
# On a card `foreach` is the default, and refuses a mix of sharded and plain tensors.
OPTIMIZERS = {
    "momentum": "torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1, foreach=False",
    "adam": "torch.optim.Adam, lr=0.05, eps=0.01, foreach=False",
}
HOLDERS = {"": "[{}]", "set": "{{{}}}", "tuple": "({},)", "generator": "iter([{}])", "reused": "[{}]"}
_NAMES = {
    **vars(layers),
    **vars(model),
    **vars(helpers),
    **{"copy": copy, "suppress": contextlib.suppress, "Interruption": Interruption, "through_a_file": through_a_file},
    **{"NamedOptimizer": reference.NamedOptimizer, "fully_shard": fully_shard, "names_under": names_under},
    "set_ignore_list": _torch_private.set_ignore_list,
}


@dataclass
class Record:
    """What one pass left on this rank."""

    output: Tensor | None
    parameters: Observation
    buffers: dict[str, Tensor]


class Side(Scope):
    """Its variables are `model`, `replicated` and `log`, a list that must end the same on both sides.

    The implementation's side is given the `judge`, which has run already.
    """

    def __init__(self, subject: Subject, case: Training, judge: "Side | None" = None) -> None:
        self.subject, self.case, self.judge, self.state = subject, case, judge, case.start()
        self.peers, self._group = _grouping(subject, case)
        own = {"rank": subject.rank, "device": subject.device, "log": [], "sizes": [], "oddities": [], **self._group}
        own |= {"fill": partial(model.fill, subject), "batch": partial(model.batch, subject, case.seed, subject.rank)}
        own["replicate"] = subject.impl.replicate if judge else PlainDdp
        super().__init__({**_NAMES, **own}, shown=judge is not None)
        self.records: list[Record] = []
        self.stopped, self._syncs, self._training = False, True, True
        self.masses = Masses(subject)  # they stay empty on the implementation's side

    @property
    def model(self) -> model.Model:
        return self["model"]

    @property
    def group(self) -> str:
        """The source of the process group, for a hook."""
        return "device_mesh.get_group()" if "device_mesh" in self._group else "process_group" * bool(self._group)

    def play(self) -> None:
        self.build()
        for op in self.case.ops:
            op.run(self) if op.before_call else op.prepare(self)
        self.replicate()
        for op in self.case.ops:
            if not op.before_call and not self.stopped:
                op.run(self)
            op.advance(self.state)

    def build(self) -> None:
        case = self.case
        self.run("\n".join(model.source(case)))
        self.run(f"fill(model, {case.seed}, {'rank' if case.apart and not case.slightly else self.peers[0]})")
        if case.slightly:
            self.run(f"set_apart(model, rank - {self.peers[0]}, {case.slightly!r})")
        for path in self._marked("ignored"):
            self.run(f"fill({path}, rank)")
        for path in self._marked("sharded"):
            self.run(f"fill({path})")
        if not case.sharded_late:
            self._shard()
        self._syncs = self._training = True
        self.names.pop("optimizer", None)
        if case.optimizer_first:
            self.build_optimizer()
        self.names["before"] = (type(self.model), dict(vars(type(self.model))), list(self.model.parameters()))

    def replicate(self) -> None:
        case, ignored = self.case, self._marked("ignored")
        listed = {"": [], "beside": ignored[:1]}.get(case.ignore_list, ignored)
        names = call("names_under", "model", f"[{', '.join(listed)}]", parameters="1" * (case.ignore_list == "first"))
        listing = f"set_ignore_list(model, {names})"
        options = sources(case.options()) | {name: name for name in self._group}
        if rest := ", ".join(ignored[len(listed) :]):
            self.run(f"ignored = {HOLDERS[case.ignored_in].format(rest)}")
            options["ignored_modules"] = "ignored"
        index = "device.index" if self.subject.device.type != "cpu" else "device"
        options["device_id"] = {"": "", "device": "device", "index": index, "none": "None"}[case.device_id]
        if listed and case.ignore_list != "late":
            self.run(listing)
        for value in ("True", "None") if case.bad_option and self.shown else ():
            self.refusal(
                call("replicate", "model", **options | {"ignored_modules": "model.children()", case.bad_option: value}),
                f"{case.bad_option}={value}",
                TypeError,
            )
        if case.compiled and self.shown:
            _torch_private.forget_compilations()
            if case.compiled == "inside":
                self.run("model.compile(backend=as_captured)")
        for path in self._marked("own_replica"):
            self.run(f"model.routes[{path.removeprefix('model.')!r}] = replicate({path})")
        applied = call("replicate", "block" if case.siblings else "model", **options)
        applied = f"replicated = {f'EachApart(model, lambda block: {applied})' if case.siblings else applied}"
        if not (case.before_init and self.shown):
            self.run(applied)
        else:
            try:
                self.run(within("with no_process_group()", applied), "may raise")
            except Exception:
                self.stopped = True
        if case.compiled == "outside":
            self.run(f"compiled = {'torch.compile(replicated, backend=as_captured)' if self.shown else 'replicated'}")
        if rest and case.ignored_in == "reused":
            self.run("ignored.clear()")
        if case.ignore_list == "late":
            self.run(listing)
        if case.sharded_late:
            self._shard()

    def build_optimizer(self) -> None:
        if self.case.optimizer and "optimizer" not in self.names:
            self.run(f"optimizer = NamedOptimizer(model.named_parameters(), {OPTIMIZERS[self.case.optimizer]})")

    def _marked(self, flag: str) -> list[str]:
        """Half way down a block's containers, so that a marked module can both lie in one and be one."""
        blocks = ((at, block) for at, block in enumerate(self.case.blocks) if getattr(block, flag))
        return [f"model.{model.name_of(at)}" + ".b1" * (block.depth // 2) for at, block in blocks]

    def _shard(self) -> None:
        for path in self._marked("sharded"):
            self.names["mesh"] = hardware.mesh((self.subject.world_size,))
            self.run(f"fully_shard({path}, mesh=mesh)")

    def reshard(self) -> None:
        """After a forward alone, FSDP leaves a block gathered or not by whether it is its root, which is free."""
        for path in self._marked("sharded"):
            self.run(f"{path}.reshard()")

    def refusal(self, source: str, what: str, *named: type[Exception]) -> None:
        expect.refusal(what, lambda: self.run(source, "must be refused"), *named)

    # Pieces of a pass

    def switch(self, sync: bool, training: bool | None = None) -> None:
        """Only a change is announced, so a setting has to last."""
        if training is not None and training != self._training:
            self.run(f"replicated.train({training})")
            self._training = training
        if sync != self._syncs:
            self.run(f"replicated.set_requires_gradient_sync({sync})")
            self._syncs = sync

    def forward(self, sync: bool, *part: int, fails: bool = False) -> str:
        """The source of a call."""
        if not self.state.started:
            self.weigh()
            for path in self._marked("sharded") if self.case.gathered else ():
                self.run(f"{path}.unshard()")
        step = len(self.records) + 1
        x = call("batch", *map(str, (step, *part))) + ".cpu()" * (self.case.device_id in ("device", "index"))
        at = call("Moment", "rank", str(step), sync="False" * (not sync), fails="True" * fails)
        return call(
            "compiled" if self.case.compiled == "outside" else "replicated",
            model.ARGUMENTS[self.case.arguments].format(x, at),
        )

    def record(self, output: Tensor | None) -> None:
        called = self.model if self.case.siblings else self["replicated"]
        parameters = observe(self.subject.impl if self.judge else None, called, self.model)
        buffers = expect.snapshot(dict(self.model.named_buffers()))
        self.records.append(Record(expect.snapshot(output), parameters, buffers))
        if not self.judge:
            self.masses.end_pass()

    def update(self) -> None:
        """An optimizer gets the judge's gradients, once its own are recorded. So the weights stay bit-equal."""
        if not self.case.optimizer:
            return self.run("shrink(model)")
        self.build_optimizer()
        for name, param in self.model.named_parameters() if self.judge else ():
            _, gradient = self.judge.records[len(self.records) - 1].parameters.get(name, (None, None))  # type: ignore[union-attr]
            if param.grad is not None and gradient is not None and param.grad.shape == gradient.shape:
                assign(param.grad, gradient)
        self.run("optimizer.step()")

    def weigh(self) -> None:
        if not self.judge:
            self.masses.watch(self.model)


def _grouping(subject: Subject, case: Training) -> tuple[list[int], dict[str, Any]]:
    """The ranks that this one trains with, and the options that say so."""
    size, groups = subject.world_size, GROUPINGS[case.groups](list(range(subject.world_size)))
    peers = next(group for group in groups if subject.rank in group)
    # NCCL cannot reduce a sparse tensor, so plain DDP too needs a gloo group beside it.
    backend = "gloo" if any(block.kind in SPARSE for block in case.blocks) and dist.get_backend() != "gloo" else None
    if case.groups == "mesh" and not backend:
        return peers, {"device_mesh": hardware.mesh((size,))}
    if case.groups.startswith("mesh-") and not backend:
        return peers, {"device_mesh": hardware.mesh((size // 2, 2), ("columns", "rows"))[case.groups[5:]]}
    if not case.groups and not backend:
        return peers, {}
    made = {tuple(group): hardware.subgroup(tuple(group), backend) for group in groups}
    return peers, {"process_group": made[tuple(peers)]}
