"""The call itself: what it returns, what it accepts and what it refuses."""

import copy
import dataclasses
from collections import OrderedDict, namedtuple
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...clause import clause
from ...compare import expect
from ...subject import Subject
from .. import models
from ..cases import Training
from ..judge import Contest

_Pair = namedtuple("_Pair", ["value", "label"])


@dataclasses.dataclass
class _Result:
    value: Tensor
    label: str = "label"


# For each output structure, how to pack a tensor into it and how to get it out.
_OUTPUTS: dict[str, tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]] = {
    "tensor": (lambda y: y, lambda out: out),
    "tuple": (lambda y: (None, y, 3), lambda out: out[1]),
    "single": (lambda y: (y,), lambda out: out[0]),
    "nested": (lambda y: {"a": [y.detach().long(), {"b": y}], "c": "text"}, lambda out: out["a"][1]["b"]),
    "ordered": (lambda y: OrderedDict(z=y, a=None), lambda out: out["z"]),
    "namedtuple": (lambda y: _Pair(y, "label"), lambda out: out.value),
    "dataclass": (_Result, lambda out: out.value),
}
_CALLS: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    "nothing": ((), {}),
    "positional": ((1, None, ("a", 2.0), [], {}), {}),
    "one-tuple": (((1, 2),), {}),
    "one-dict": (({"x": 1},), {}),
    "keywords": ((), {"x": 1, "mask": None, "module": 2, "args": 3, "kwargs": 4, "inputs": 5}),
    "both": ((0,), {"flag": False, "cache": {"keys": [1]}}),
}


class _Echo(nn.Module):
    """Takes any arguments, and remembers them."""

    def __init__(self, subject: Subject, pack: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, device=subject.device))
        self.factor, self.pack = 2.0 * subject.rank, pack
        self.calls: list[Any] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((args, kwargs))
        return self.pack(self.weight * self.factor)


def _plainly(output: Any) -> Any:
    return (type(output), vars(output) if dataclasses.is_dataclass(output) else output)


def _any_signature(subject: Subject, case: Training) -> None:
    pack, unpack = _OUTPUTS[case.variant]
    model = _Echo(subject, pack)
    hooked: list[str] = []
    model.register_forward_pre_hook(lambda *_: hooked.append("before"))
    model.register_forward_hook(lambda *_: hooked.append("after"))
    replicated = subject.impl.replicate(model, **case.options)
    for label, (args, kwargs) in _CALLS.items():
        model.weight.grad = None
        output = replicated(*args, **kwargs)
        unpack(output).sum().backward()
        got = model.calls.pop()
        expect.same(f"the arguments that forward got ({label})", got, (args, kwargs))
        for found, passed in zip((*got[0], *map(got[1].get, kwargs)), (*args, *kwargs.values()), strict=True):
            writable = isinstance(passed, list | dict)  # such as a cache that the caller reads afterwards
            expect.that(found is passed or not writable, f"forward got a copy of the argument {passed!r}")
        expect.same("the output", _plainly(output), _plainly(pack(model.weight * model.factor)))
        _expect_the_mean(subject, model)
    expect.same("the calls of the module's own hooks", hooked, ["before", "after"] * len(_CALLS))


def _returns_nothing(subject: Subject) -> None:
    kept: list[Tensor] = []
    model = _Echo(subject, kept.append)
    expect.same("the output", subject.impl.replicate(model)(), None)
    kept[0].sum().backward()
    _expect_the_mean(subject, model)


def _expect_the_mean(subject: Subject, model: _Echo) -> None:
    found, mean = model.weight.grad, torch.full_like(model.weight, subject.world_size - 1)
    expect.that(found is not None and torch.allclose(found, mean), f"the gradient is {found}, not {mean}")


def _namesakes(subject: Subject) -> None:
    """Classes that a factory makes share their name, and nothing else."""

    def scaled_by(factor: float) -> type[nn.Module]:
        class Scaled(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.weight = nn.Parameter(torch.ones(2, device=subject.device))

            def forward(self) -> Tensor:
                return self.weight * factor

        return Scaled

    for factor in (2.0, 3.0):
        plain_class = scaled_by(factor)
        model = plain_class()
        output = subject.impl.replicate(model)()
        output.sum().backward()
        expect.that(isinstance(model, plain_class), "of two classes with one name, an instance lost its own")
        expect.same("the output of one of two classes with one name", output.tolist(), [factor] * 2)


def _container(subject: Subject, kind: str) -> Any:
    layers = [nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)]
    builders: dict[str, Callable[[], nn.Module]] = {
        "Sequential": lambda: nn.Sequential(*layers),
        "named-Sequential": lambda: nn.Sequential(OrderedDict(zip("abc", layers, strict=True))),
        "ModuleList": lambda: nn.ModuleList(layers),
        "ModuleDict": lambda: nn.ModuleDict(dict(zip("abc", layers, strict=True))),
    }
    container = builders[kind]().to(subject.device)
    models.fill(subject, container)
    return container


def _identity(model: nn.Module) -> dict[str, Any]:
    return {
        "state_dict keys": list(model.state_dict()),
        "parameters": [(name, id(param), param.requires_grad) for name, param in model.named_parameters()],
        "buffers": [name for name, _ in model.named_buffers()],
        "modules": [(name, id(module), module.training) for name, module in model.named_modules()],
    }


@clause(
    "replicate.in-place",
    "core",
    Training(),
    *(
        Training(variant=kind, options=options)
        for kind in _OUTPUTS
        for options in ({}, {"find_unused_parameters": True})
    ),
    *(Training(variant=kind) for kind in ("Sequential", "ModuleList", "ModuleDict", "namesakes", "returns-nothing")),
)
def in_place(subject: Subject, case: Training) -> None:
    """Returns the same object, still an instance of its class, with the same `state_dict` keys and parameters
    (tensor-parallel ones may be replaced by local ones). Any forward signature and output structure works, and so does
    indexing a container."""
    if case.variant in _OUTPUTS:
        return _any_signature(subject, case)
    if case.variant == "namesakes":
        return _namesakes(subject)
    if case.variant == "returns-nothing":
        return _returns_nothing(subject)
    model: Any = _container(subject, case.variant) if case.variant else Contest(subject, case).theirs.model
    list(model.children())[-1].eval()
    plain_class, before, children = type(model), _identity(model), dict(model.named_children())
    attributes = dict(vars(plain_class))
    expect.that(subject.impl.replicate(model, **case.options) is model, "it returned another object")
    expect.that(isinstance(model, plain_class), f"it is no longer a {plain_class.__name__}")
    expect.that(dict(vars(plain_class)) == attributes, f"it changed the class {plain_class.__name__} for all instances")
    expect.same("after the call, the module", _identity(model), before)
    if case.variant:
        for name, child in children.items():
            key = name if case.variant == "ModuleDict" else int(name)
            expect.that(model[key] is child, f"module[{key!r}] is not the child that it was")
        return expect.same("len(module)", len(model), len(children))
    at = models.Moment(subject.rank, 1)
    model(models.batch(subject, case, at), at).sum().backward()
    expect.same("after the first step, the module", _identity(model), before)


@clause(
    "replicate.slice", "strict", *(Training(variant=kind) for kind in ("Sequential", "named-Sequential", "ModuleList"))
)
def slicing(subject: Subject, case: Training) -> None:
    """A replicated `Sequential` or `ModuleList` can be sliced."""
    model = _container(subject, case.variant)
    plain_class, children, x = type(model), list(model), torch.ones(2, device=subject.device)
    replicated = subject.impl.replicate(model)
    for _ in range(2):
        for cut in (slice(1, None), slice(2), slice(None, None, 2), slice(0)):
            piece = model[cut]  # whether `replicated` is `model` is for replicate.in-place to say
            expect.that(isinstance(piece, plain_class), f"module[{cut}] is a {type(piece).__name__}")
            expect.that(list(piece) == children[cut], f"module[{cut}] holds {list(piece)}, not {children[cut]}")
        if plain_class is nn.Sequential:
            replicated(x).sum().backward()
            with torch.no_grad():
                expect.same("the output of module[:2]", model[:2](x), children[1](children[0](x)))


@clause(
    "replicate.device-id",
    "core",
    *(Training(variant=variant) for variant in ("device", "index", "string", "float", "list")),
)
def device_id(subject: Subject, case: Training) -> None:
    """Takes a `torch.device`, CPU too, or an accelerator's index, and moves inputs there. Refuses other types
    (`RuntimeError`)."""
    contest, device = Contest(subject, case), subject.device
    invalid = {"string": str(device), "float": 0.0, "list": [device]}
    if case.variant in invalid:
        value = invalid[case.variant]
        return expect.refusal(f"device_id={value!r}", lambda: contest.wrap_theirs(device_id=value), RuntimeError)
    contest.wrap(device_id=device.index if case.variant == "index" and device.type != "cpu" else device)
    replicated = contest.theirs.called
    contest.theirs.call = lambda x, at: replicated(x.cpu(), at) if at.step % 2 else replicated(x=x.cpu(), at=at)
    contest.run().compare()


@clause("replicate.device-id.none", "strict", Training())
def device_id_none(subject: Subject, case: Training) -> None:
    """`device_id=None` is accepted."""
    Contest(subject, case).wrap(device_id=None).run().compare()


@clause("replicate.refusals", "core", *(Training(variant=when) for when in ("at-once", "after-training")))
def refusals(subject: Subject, case: Training) -> None:
    """Refuses deepcopy, and a second application (`AssertionError`)."""
    contest = Contest(subject, case).wrap_theirs()
    if case.variant == "after-training":
        contest.theirs.run()
    replicated = contest.theirs.called
    expect.refusal("deepcopy", lambda: copy.deepcopy(replicated), AssertionError)
    expect.refusal("deepcopy of a parent", lambda: copy.deepcopy(nn.Sequential(replicated)), AssertionError)
    expect.refusal("a second replicate", lambda: subject.impl.replicate(replicated), AssertionError)


@clause(
    "replicate.bad-option",
    "strict",
    *(
        Training(variant=keyword, options={"bucket_cap_mb": 1})
        for keyword in ("no_such_option", "find_unused_parameter", "bucket_cap", "self")
    ),
)
def bad_option(subject: Subject, case: Training) -> None:
    """An unknown keyword is refused at the call (`TypeError`), and the call can be made again."""
    contest = Contest(subject, case)
    for value in (True, None):
        options = {**case.options, case.variant: value}
        expect.refusal(f"{case.variant}={value}", lambda: subject.impl.replicate(contest.theirs.model, **options))  # noqa: B023
    contest.wrap().run().compare()
