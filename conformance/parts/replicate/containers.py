"""The checks of a `Container` case: a replicated container is indexed or sliced, or two classes share a name."""

from collections import OrderedDict
from functools import partial

import torch
from torch import nn

from conformance.clauses.subject import Subject
from conformance.clauses.transcript import Scope
from conformance.compare import expect

from . import values
from .cases import Container
from .observer import OriginalModule, structure_of

CONTAINERS = {
    "Sequential": "nn.Sequential(*layers)",
    "named-Sequential": "nn.Sequential(OrderedDict(zip('abc', layers)))",
    "ModuleList": "nn.ModuleList(layers)",
    "ModuleDict": "nn.ModuleDict(dict(zip('abc', layers)))",
}


def check_indexing(subject: Subject, case: Container) -> None:
    """The container is replicated in place, and still gives its children by index or key."""
    scope = _scope_with_container(subject, case)
    model = scope["model"]
    original = OriginalModule(model)
    structure = structure_of(model)
    expect.interface(scope.read("replicate(model) is model"), "it returned another object")
    original.expect_same_class(model)
    expect.same("after the call, the module", structure_of(model), structure)
    keys = ("a", "b", "c") if case.kind == "ModuleDict" else (0, 1, -1)
    for position, key in enumerate(keys):
        is_same_child = scope.read(f"model[{key!r}] is layers[{position}]")
        expect.interface(is_same_child, f"module[{key!r}] is not the child that it was")
    expect.same("len(module)", scope.read("len(model)"), 3)


def check_classes_with_one_name(subject: Subject) -> None:
    """Classes that a factory makes share their name, and nothing else. Each instance must keep its own."""
    scope = _scope(subject)
    for factor in (2.0, 3.0):
        scope.run(f"class Scaled(nn.Linear):\n    def forward(self): return self.weight * 0 + {factor}")
        scope.run("model = Scaled(1, 1, bias=False).to(device); output = replicate(model)(); output.sum().backward()")
        has_own_class = scope.read("isinstance(model, Scaled)")
        expect.interface(has_own_class, "of two classes with one name, an instance lost its own")
        expect.same("the output of one of two classes with one name", scope["output"].item(), factor)


def check_slicing(subject: Subject, case: Container) -> None:
    """A slice is a container of the same layers, before and after a backward."""
    scope = _scope_with_container(subject, case)
    original_class = type(scope["model"])
    scope.run("replicated, x = replicate(model), torch.ones(2, device=device)")
    for _ in range(2):
        for span in ("1:", ":2", "::2", ":0", ":"):
            piece = scope.read(f"model[{span}]")  # whether `replicated` is `model` is for replicate.in-place to say
            expect.interface(isinstance(piece, original_class), f"module[{span}] is a {type(piece).__name__}")
            expect.interface(list(piece) == scope.read(f"layers[{span}]"), f"module[{span}] holds {list(piece)}")
        if original_class is nn.Sequential:
            scope.run("replicated(x).sum().backward()")
            with torch.no_grad():
                output = scope.read("model[:2](x)")
                expect.same("the output of module[:2]", output, scope.read("layers[1](layers[0](x))"))


def _scope(subject: Subject) -> Scope:
    return Scope(
        {
            "torch": torch,
            "nn": nn,
            "OrderedDict": OrderedDict,
            "fill": partial(values.fill, subject),
            "replicate": subject.impl.replicate,
            "device": subject.device,
        }
    )


def _scope_with_container(subject: Subject, case: Container) -> Scope:
    scope = _scope(subject)
    scope.run("layers = [nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2).eval()]")
    scope.run(f"model = {CONTAINERS[case.kind]}.to(device); fill(model)")
    return scope
