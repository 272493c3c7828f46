"""The clauses as text: the list, one explained, and the specification page."""

import inspect
import textwrap
from collections.abc import Iterable

from conformance.clauses.case import to_data
from conformance.clauses.clause import Clause

_INTRODUCTION = """\
# Specification

This page is the output of `torchcert clauses --markdown`. `torchcert clauses ID` shows a clause's cases and its check.

- **core** is what a drop-in for PyTorch's own must do. **strict** is what users take for granted beyond that.
- A clause is about public behaviour. It reads no private attribute and demands no message text.
- To **refuse** is to raise the type named, or `ValueError` or `TypeError`. Where a clause names no type, an `assert`
  with a message counts too. Any other exception is an accident.
"""
_PARTS = {
    "named_optimizer": """\
`NamedOptimizer(named_parameters, optimizer_class, param_groups=None, module=None, *args, **kwargs)`

The judge is the wrapped optimizer alone, never interrupted. After a load, core checks read options through
`state_dict()` and do not change them. They use at most one empty group, and no state of another dtype than its
parameter. A scheduler's own options are `initial_lr`, `max_lr`, `min_lr`, `base_momentum`, `max_momentum` and `swa_lr`.
A warning may come through `warnings` or `logging`. On an accelerator, saved state is on the device of the live state.
A checkpoint may list its groups in any order, but for empty ones among each other.

An optimizer whose checkpoints have another layout fails the clauses that read or edit one: `named.save.format`,
`named.tied`, `named.fsdp.resume`, `named.shards.*`, and of `named.load.*` `partial`, `mismatch`, `shape`, `atomic`,
`unmatched` and `group-identity`. The others hand its checkpoint back as it is, and compare the weights. They also
compare the live `state` and `param_groups`, if those are right after the plainest resume.""",
    "functional": """\
`functional_optim_map`, `register_functional_optim(key, optim)`, `as_functional_optim(optim_cls, *args, **kwargs)`

A functional optimizer is built as `cls(params, *args, _allow_empty_param_list=False, **kwargs)` and takes gradients as
arguments: `step(gradients)` for its `params`, `step_param(param, grad)` for any one. The judge is the `torch.optim`
class. Core checks pass options by keyword, `lr` among them, and only those that PyTorch's functional class takes
too. The map need not be mutable.""",
    "replicate": """\
`replicate(module, ignored_modules=None, **kwargs)`, where `kwargs` are `device_id` and those of
`DistributedDataParallel`.

Set-up waits until the first forward. The judges are plain DDP on a twin model, and the mean gradient computed in one
process. Where they disagree, DDP decides. Buffers, sparse gradients and the root's hooks that use weights are
strict.""",
    "trainer": """\
`make_trainer(model, recipe)`, which returns a trainer. [The manual](adapters.md) has the methods and the recipe.

The judge is plain PyTorch in one process, on the whole batch. `NotImplementedError` from `make_trainer` says that a
feature is not offered, which fails the clause that owns the feature and no other. A checkpoint is refused by an
exception from `load` on all ranks, where a sound one of the same world size loads. `NameError`, `AttributeError`,
`TypeError` and `ImportError` are accidents there, and no refusals.""",
}
_NOT_REQUIRED = """\
## Not required

Plain DDP fails these too: two forwards and then two separate backwards; `static_graph` with sync off on the first step;
with unused parameters, discarding what was accumulated without sync, or a forward with sync and no backward of its own;
reentrant checkpointing of one layer twice; freezing, unfreezing, casting or replacing layers after the first forward;
tensor parallelism with a `no_grad` forward first. Also open: calling `.forward()` directly, `Join`, pickling a
replicated module, whether `state_dict()` gives a copy or a live view, and resuming LBFGS."""


def listing(clauses: Iterable[Clause]) -> str:
    lines = []
    for clause in clauses:
        requirement = textwrap.shorten(clause.requirement, 84, placeholder=" ...")
        lines.append(f"{clause.id:<27} {clause.level:<6} {requirement}")
    return "\n".join(lines)


def explanation(clause: Clause) -> str:
    where = "on several ranks" if clause.on_ranks else "in one process"
    lines = [f"{clause.id} ({clause.level}, part {clause.part})", "", textwrap.fill(clause.requirement, 118), ""]
    lines += [f"It runs {where}, and is checked by {clause.check.__name__} in {inspect.getsourcefile(clause.check)}."]
    lines.append("Its pinned cases:")
    for case in clause.pinned:
        lines.append(f"  {to_data(case)}")
    return "\n".join(lines)


def markdown(clauses: Iterable[Clause]) -> str:
    lines = [_INTRODUCTION]
    for part, preamble in _PARTS.items():
        lines += [f"## {part}", "", preamble, "", "| clause | level | requirement |", "| --- | --- | --- |"]
        for clause in clauses:
            if clause.part == part:
                lines.append(f"| `{clause.id}` | {clause.level} | {clause.requirement} |")
        lines.append("")
    return "\n".join([*lines, _NOT_REQUIRED])
