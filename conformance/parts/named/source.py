"""Pieces of Python source, from which the operations put together the lines that they run."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from conformance.clauses.transcript import call

from .cases import Param

NAMED_PARAMETERS_FORMS = {
    "": "{}",
    "read-only": "MappingProxyType({})",
    "pairs": "list({}.items())",
    "generator": "iter({}.items())",
}
CONSTRUCTOR_STYLES = ("", "factory", "partial", "args", "keywords", "module")
GROUP_FORMS = {
    "": "[{}]",
    "tuple": "tuple([{}])",
    "generator": "iter([{}])",
    "view": "dict(enumerate([{}])).values()",
    "tensor": "{}",  # only for a group with one parameter
}
COPIES = {"deepcopy": "copy.deepcopy({})", "pickle": "pickle.loads(pickle.dumps({}))"}
SCHEDULERS = {
    "step": "lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)",
    "lambda": "lr_scheduler.LambdaLR(optimizer, inverse_decay)",
    "cosine": "lr_scheduler.CosineAnnealingLR(optimizer, T_max=7)",
    "one-cycle": "lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=2000, cycle_momentum=False)",
    "swa": "optim.swa_utils.SWALR(optimizer, swa_lr=0.05)",
    "one-cycle-momentum": "lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=2000)",
    "cyclic-momentum": "lr_scheduler.CyclicLR(optimizer, 0.01, 0.3, step_size_up=3)",
}


def options_source(options: dict[str, Any]) -> dict[str, str]:
    """The source of each option's value. `tensor_lr` becomes an `lr` that is a tensor."""
    sources = {}
    for key, value in options.items():
        if isinstance(value, Tensor):
            sources[key] = f"torch.tensor({value.item()!r})"
        else:
            sources[key] = repr(value)
    if "tensor_lr" in sources:
        sources["lr"] = f"torch.tensor({sources.pop('tensor_lr')})"
    return sources


def group_source(names: list[str], options: dict[str, Any], form: str = "") -> str:
    if form == "tensor" and len(names) != 1:
        form = ""
    members = ", ".join(f"params[{name!r}]" for name in names)
    entries = {"params": GROUP_FORMS[form].format(members), **options_source(options)}
    return "{" + ", ".join(f"{key!r}: {value}" for key, value in entries.items()) + "}"


def group_list_source(groups: Sequence[tuple[list[str], dict[str, Any]]]) -> str:
    """Empty if there are no groups, so that `call` leaves the argument out."""
    if not groups:
        return ""
    return "[" + ", ".join(group_source(names, options) for names, options in groups) + "]"


def parameter_source(param: Param, frozen: bool) -> str:
    arguments = [repr(tuple(param.shape)), repr(param.name)]
    if param.dtype != "float32":
        arguments.append(f"torch.{param.dtype}")
    values = call("randn", *arguments)
    if param.masked:
        values = f"masked({values})"
    if param.transposed and len(param.shape) > 1:
        values += ".mT.contiguous().mT"
    if param.plain_tensor and frozen:
        return values
    if param.plain_tensor:
        return f"{values}.requires_grad_()"
    if frozen:
        return f"nn.Parameter({values}, requires_grad=False)"
    return f"nn.Parameter({values})"
