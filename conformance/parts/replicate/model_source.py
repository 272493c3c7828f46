"""Writes the lines of source that build the model of a case."""

import torch
from torch import nn

from conformance.clauses.transcript import call

from .cases import Block, Training
from .layers import LAYERS, layer, subclassed
from .model import USAGE, Model, Nest, ReplicatedByName
from .values import cast

# What the lines use, besides `device`.
NAMES = {
    "torch": torch,
    "nn": nn,
    "Model": Model,
    "Nest": Nest,
    "ReplicatedByName": ReplicatedByName,
    "cast": cast,
    "layer": layer,
    "subclassed": subclassed,
}
_LAYERS_WITH_A_WEIGHT = ("nn.Linear", "nn.Conv", "nn.Embedding", "nn.LayerNorm", "nn.BatchNorm")


def name_of(index: int) -> str:
    """One block's name starts another's (b1, b10), to expose matching by prefix."""
    return "b1" + "0" * index


def path_of(index: int, depth: int) -> str:
    """The source of the module that lies `depth` containers down in a block."""
    return f"model.{name_of(index)}" + ".b1" * depth


def lines(case: Training) -> list[str]:
    """They make the variable `model`, whose values are still to be filled in."""
    arguments = []
    if case.output:
        arguments.append(repr(case.output))
    for index, block in enumerate(case.blocks):
        arguments.append(f"{name_of(index)}={_constructor(block, case.subclass)}")
    model_class = "ReplicatedByName" if case.subclass else "Model"

    source = [f"model = {call(model_class, *arguments)}.to(device)"]
    if case.dtype != "float32":
        source.append(f"cast(model, torch.{case.dtype})")
    for index in range(len(case.blocks)):
        source += _settings(case, index)
    return source


def _constructor(block: Block, subclass: bool) -> str:
    source = LAYERS[block.kind]
    if subclass:
        source = f"subclassed({source})"
    for _ in range(block.depth):
        source = f"Nest({source})"
    return source


def _settings(case: Training, index: int) -> list[str]:
    """The lines that cast, tie or freeze one block, and say when and how it runs."""
    block = case.blocks[index]
    path = path_of(index, block.depth)
    previous = path_of(index - 1, case.blocks[index - 1].depth)
    source = []
    if block.dtype:
        source.append(f"cast({path}, torch.{block.dtype})")
    if block.tied == "module":
        source.append(f"{path} = {previous}")
    if block.tied == "weight" and LAYERS[block.kind].startswith(_LAYERS_WITH_A_WEIGHT):
        source.append(f"{path}.weight = {previous}.weight")
    if block.frozen == "all":
        source.append(f"{path}.requires_grad_(False)")
    if block.frozen == "first":
        source.append(f"for param in list({path}.parameters())[:1]: param.requires_grad_(False)")
    if block.in_eval:
        source.append(f"{path}.eval()")
    if block.used != "always":
        source.append(f"model.used[{name_of(index)!r}] = lambda at: {USAGE[block.used]}")
    if block.checkpointed:
        source.append(f"model.checkpointed[{name_of(index)!r}] = {block.checkpointed!r}")
    return source
