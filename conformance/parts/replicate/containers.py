"""Modules of other classes than the usual model: containers, and two classes with one name."""

from collections import OrderedDict
from functools import partial

import torch
from torch import nn

from conformance.clauses.subject import Subject
from conformance.clauses.transcript import Scope
from conformance.compare import expect

from .cases import Container
from .helpers import outline
from .model import fill

CONTAINERS = {
    "Sequential": "nn.Sequential(*layers)",
    "named-Sequential": "nn.Sequential(OrderedDict(zip('abc', layers)))",
    "ModuleList": "nn.ModuleList(layers)",
    "ModuleDict": "nn.ModuleDict(dict(zip('abc', layers)))",
}


def _scope(subject: Subject) -> Scope:
    names = {"torch": torch, "nn": nn, "OrderedDict": OrderedDict, "fill": partial(fill, subject)}
    return Scope(names | {"replicate": subject.impl.replicate, "device": subject.device})


def _built(subject: Subject, case: Container) -> Scope:
    side = _scope(subject)
    side.run("layers = [nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2).eval()]")
    side.run(f"model = {CONTAINERS[case.kind]}.to(device); fill(model)")
    return side


def index(subject: Subject, case: Container) -> None:
    if case.kind == "namesakes":
        return _namesakes(_scope(subject))
    side = _built(subject, case)
    model = side["model"]
    plain_class, before, attributes = type(model), outline(model), dict(vars(type(model)))
    expect.interface(side.read("replicate(model) is model"), "it returned another object")
    expect.interface(isinstance(model, plain_class), f"it is no longer a {plain_class.__name__}")
    expect.interface(
        dict(vars(plain_class)) == attributes, f"it changed the class {plain_class.__name__} for all instances"
    )
    expect.same("after the call, the module", outline(model), before)
    for at, key in enumerate("abc" if case.kind == "ModuleDict" else (0, 1, -1)):
        expect.interface(side.read(f"model[{key!r}] is layers[{at}]"), f"module[{key!r}] is not the child that it was")
    expect.same("len(module)", side.read("len(model)"), 3)


def _namesakes(side: Scope) -> None:
    """Classes that a factory makes share their name, and nothing else."""
    for factor in (2.0, 3.0):
        side.run(f"class Scaled(nn.Linear):\n    def forward(self): return self.weight * 0 + {factor}")
        side.run("model = Scaled(1, 1, bias=False).to(device); output = replicate(model)(); output.sum().backward()")
        expect.interface(
            side.read("isinstance(model, Scaled)"), "of two classes with one name, an instance lost its own"
        )
        expect.same("the output of one of two classes with one name", side["output"].item(), factor)


def cut(subject: Subject, case: Container) -> None:
    side = _built(subject, case)
    plain_class = type(side["model"])
    side.run("replicated, x = replicate(model), torch.ones(2, device=device)")
    for _ in range(2):
        for span in ("1:", ":2", "::2", ":0", ":"):
            piece = side.read(f"model[{span}]")  # whether `replicated` is `model` is for replicate.in-place to say
            expect.interface(isinstance(piece, plain_class), f"module[{span}] is a {type(piece).__name__}")
            expect.interface(list(piece) == side.read(f"layers[{span}]"), f"module[{span}] holds {list(piece)}")
        if plain_class is nn.Sequential:
            side.run("replicated(x).sum().backward()")
            with torch.no_grad():
                expect.same("the output of module[:2]", side.read("model[:2](x)"), side.read("layers[1](layers[0](x))"))
