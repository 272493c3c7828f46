"""One side of the comparison: a model under the implementation's `replicate`, or under plain DDP."""

import contextlib
import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import reference
from conformance import _torch_private
from conformance.clauses.subject import Subject
from conformance.clauses.transcript import Scope
from conformance.compare import expect
from conformance.compare.gathering import assign
from conformance.errors import Interruption
from conformance.parts.named.helpers import through_a_file

from . import helpers, model_source, values
from .abs_grad_sums import AbsGradSums
from .cases import Training
from .comm_hooks import comm_hook
from .groups import own_group
from .layers import ForwardInfo
from .model import Model
from .observer import ObservedParameter, OriginalModule, observe, structure_of
from .plain_ddp import PlainDDP, names_under

# On a card `foreach` is the default, and refuses a mix of sharded and plain tensors.
OPTIMIZERS = {
    "momentum": "torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1, foreach=False",
    "adam": "torch.optim.Adam, lr=0.05, eps=0.01, foreach=False",
}
# What the lines of a case may use, besides the variables of their side.
_NAMES = {
    **model_source.NAMES,
    "torch": torch,
    "nn": nn,
    "copy": copy,
    "suppress": contextlib.suppress,
    "fully_shard": fully_shard,
    "set_ignore_list": _torch_private.set_ignore_list,
    "NamedOptimizer": reference.NamedOptimizer,
    "Interruption": Interruption,
    "ForwardInfo": ForwardInfo,
    "comm_hook": comm_hook,
    "names_under": names_under,
    "structure_of": structure_of,
    "through_a_file": through_a_file,
    "loss": values.loss,
    "perturb_weights": values.perturb_weights,
    "shrink": values.shrink,
    "ReplicatedBlocks": helpers.ReplicatedBlocks,
    "eager_backend": helpers.eager_backend,
    "flatten_gradients": helpers.flatten_gradients,
    "no_process_group": helpers.no_process_group,
    "penalty": helpers.penalty,
}


@dataclass
class PassRecord:
    """What one pass left on this rank."""

    output: Tensor | None
    parameters: dict[str, ObservedParameter]
    buffers: dict[str, Tensor]


class Side(Scope):
    """Runs the lines of a case, and records each pass. The implementation's side is given DDP's, which has run already.

    Among its variables are `model`, `replicated`, and `log`, a list that must end the same on both sides. A
    communication hook writes to `bucket_sizes` and `bucket_problems`.
    """

    original: OriginalModule  # the model as it was before `replicate`

    def __init__(self, subject: Subject, case: Training, ddp: "Side | None" = None) -> None:
        self.subject = subject
        self.case = case
        self.state = case.start()
        self.ddp = ddp
        self.is_implementation = ddp is not None
        self.peers, self.group_keywords = own_group(subject, case)
        self.records: list[PassRecord] = []
        self.abs_grad_sums = AbsGradSums(subject)  # only DDP's side fills them
        self.counts_buckets = False
        self.stopped = False  # by a refusal that is allowed, so the rest of the case does not run
        self.syncs = True
        self.training = True
        variables = {
            "replicate": subject.impl.replicate if self.is_implementation else PlainDDP,
            "rank": subject.rank,
            "device": subject.device,
            "fill": partial(values.fill, subject),
            "batch": partial(values.batch, subject, case.seed, subject.rank),
            "log": [],
            "bucket_sizes": [],
            "bucket_problems": [],
        }
        super().__init__({**_NAMES, **variables, **self.group_keywords}, shown=self.is_implementation)

    @property
    def model(self) -> Model:
        return self["model"]

    @property
    def pass_number(self) -> int:
        """Of the pass that is under way, from 1."""
        return len(self.records) + 1

    @property
    def group_source(self) -> str:
        """The source of the process group. Empty for the default one."""
        if "device_mesh" in self.group_keywords:
            return "device_mesh.get_group()"
        if "process_group" in self.group_keywords:
            return "process_group"
        return ""

    def paths_with(self, flag: str) -> list[str]:
        """The source of a module for each block that has this flag.

        It lies half way down the block's containers, so that it can both be in a container and be one.
        """
        paths = []
        for index, block in enumerate(self.case.blocks):
            if getattr(block, flag):
                paths.append(model_source.path_of(index, block.depth // 2))
        return paths

    def expect_refusal(self, source: str, what: str, *named: type[Exception]) -> None:
        """The implementation must refuse `source`. DDP's side does not run it."""
        if self.is_implementation:
            expect.refusal(what, lambda: self.run(source, "must be refused"), *named)

    def set_training(self, training: bool) -> None:
        """It makes a call only for a change, so the implementation has to remember the setting."""
        if training != self.training:
            self.run(f"replicated.train({training})")
            self.training = training

    def set_gradient_sync(self, sync: bool) -> None:
        """It makes a call only for a change, so the implementation has to remember the setting."""
        if sync != self.syncs:
            self.run(f"replicated.set_requires_gradient_sync({sync})")
            self.syncs = sync

    def before_first_forward(self) -> None:
        self.watch_gradients()
        if self.case.gathered:
            for path in self.paths_with("sharded"):
                self.run(f"{path}.unshard()")

    def watch_gradients(self) -> None:
        """From now on, DDP's side adds up the sizes of this rank's gradients, from which their tolerance comes."""
        if not self.is_implementation:
            self.abs_grad_sums.watch(self.model)

    def record(self, output: Tensor | None) -> None:
        """Ends a pass."""
        replicated = self.model if self.case.siblings else self["replicated"]
        if self.is_implementation:
            parameters = observe(self.subject.impl, replicated, self.model)
        else:
            parameters = observe(None, replicated, self.model)
            self.abs_grad_sums.end_pass()
        buffers = expect.snapshot(dict(self.model.named_buffers()))
        self.records.append(PassRecord(expect.snapshot(output), parameters, buffers))

    def build_optimizer(self) -> None:
        """If the case has one, and it is not built yet."""
        if self.case.optimizer and "optimizer" not in self.names:
            self.run(f"optimizer = NamedOptimizer(model.named_parameters(), {OPTIMIZERS[self.case.optimizer]})")

    def update_weights(self) -> None:
        """The weights of both sides stay equal to the bit: the update ignores the gradients, or it uses DDP's."""
        if not self.case.optimizer:
            self.run("shrink(model)")
            return
        self.build_optimizer()
        if self.ddp is not None:
            self._take_gradients(self.ddp.records[len(self.records) - 1])  # its own are recorded already
        self.run("optimizer.step()")

    def _take_gradients(self, record: PassRecord) -> None:
        for name, param in self.model.named_parameters():
            if param.grad is None or name not in record.parameters:
                continue
            gradient = record.parameters[name].gradient
            if gradient is not None and gradient.shape == param.grad.shape:
                assign(param.grad, gradient)
