"""The features of the part `trainer`, and the constraints among them."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from conformance.parts.trainer import cases
from conformance.parts.trainer.cases import Job, Op, Overflow, Recovery, Resume, Save, Steps
from conformance.runner.settings import LARGEST_NEEDED, Settings

from .design import Design, Feature, Row, fields

# `s` is a step, `!` a save and `|` a resume. A lost schedule shows in the second step after one.
_HISTORIES = {
    "": "ssss",
    "at-start": "|ssss",
    "early": "s|sss",
    "over-a-save": "s!ss|ss",
    "twice": "ss|s|ss",
}
# Which steps overflow. Every history has a fourth.
_OVERFLOWS = {"": (), "first": (1,), "in-a-row": (2, 3), "apart": (1, 3)}


def designs(settings: Settings) -> list[Design]:
    sizes = sorted({1, *settings.world_sizes, min(LARGEST_NEEDED, settings.most_ranks)})
    with_folder = [size for size in sizes if size <= settings.most_ranks_with_folder]
    features: dict[str, Any] = {
        "model": cases.MODELS[:3],
        "optimizer": cases.OPTIMIZERS,
        "option": ("", "maximize", "nesterov", "initial_accumulator_value"),
        "micro_batches": (1, 2, 3),
        "clip": (False, True),
        "groups": ("", *cases.GROUPINGS),
        "frozen": ("", *cases.FREEZINGS),
        "scheduler": ("", *cases.SCHEDULERS),
        "tied": ("", *cases.TIES),
        "modal": (False, True),
        "running": (False, True),
        "identical": (False, True),
        "apart": (False, True),
        "branches": ((), cases.BY_STEP, cases.BY_PIECE),
        "items": ("", *cases.ITEMS),
        "precision": ("float32", "bfloat16", "float16"),
        "magnitude": ("", *cases.MAGNITUDES),
        "ranks": sizes,
        "history": Feature(list(_HISTORIES), "trainer.resume"),
        "overflow": Feature(list(_OVERFLOWS), "trainer.overflow"),
        "resize": Feature(("", "fewer", "more"), "trainer.reshard"),
        "order": Feature(("", *cases.ORDERS), path="Resume_order"),
        "damage": Feature(("", *cases.DAMAGES), path="Resume_damage"),
    }
    constraints: list[Callable[..., bool]] = [
        # The tiny model has two numbers, and nothing to tie or freeze. Their gradients are sums that nearly cancel, so
        # in 16 bits they have more round-off than the tolerance allows.
        lambda model, tied: model != "tiny" or not tied,
        lambda model, frozen: model != "tiny" or not frozen,
        lambda model, precision: model != "tiny" or precision == "float32",
        lambda model, modal: model != "tiny" or not modal,
        lambda model, running: model != "tiny" or not running,
        lambda items, running: items != "empty" or not running,
        lambda optimizer, option: not option or optimizer in cases.OPTIONS[option],
        lambda groups, frozen: bool(groups) or frozen in ("", "listed"),
        lambda ranks, identical: ranks > 1 or not identical,
        lambda ranks, apart: ranks > 1 or not apart,
        lambda precision, magnitude: precision != "float32" or not magnitude,
        lambda magnitude, clip: magnitude != "small-gradients" or not clip,  # the norm would be near the 1e-6
        lambda precision, overflow: precision == "float16" or not overflow,
        lambda ranks, history: ranks in with_folder or not history,
        lambda history, resize: bool(history) or not resize,
        lambda history, order: bool(history) or not order,
        lambda history, damage: bool(history) or not damage,
        lambda ranks, resize: not resize or bool(_resized(ranks, resize, with_folder)),
        lambda history, damage: damage != "stale" or history in ("over-a-save", "twice"),
        lambda ranks, damage: damage != "exchanged" or ranks > 1,
    ]

    def build(row: Row, details: random.Random) -> Job:
        ranks = 0
        if row["resize"]:
            ranks = details.choice(_resized(row["ranks"], row["resize"], with_folder))
        ops = _ops(row, Resume(ranks, row["order"], row["damage"]), details)
        return Job(details.randrange(100), ops=ops, **fields(row, Job))

    def build_recovery(row: Row, details: random.Random) -> Recovery:
        return Recovery(resumed=row["resumed"])

    return [
        Design((Job, Resume), features, constraints, build, ("trainer.step",), read=_read_features, density=0.3),
        Design((Recovery,), {"resumed": (False, True)}, [], build_recovery, ("trainer.loss-scale",)),
    ]


def _read_features(case: Job) -> Iterator[tuple[str, Any]]:
    """The values of the features that are no fields of the case, as far as its operations match one."""
    history = ""
    overflowing_steps = []
    for op in case.ops:
        if isinstance(op, Steps):
            history += "s" * op.times
        elif isinstance(op, Save):
            history += "!"
        elif isinstance(op, Resume):
            history += "|"
        else:
            history += "s"
            overflowing_steps.append(history.count("s"))
    for name, known in _HISTORIES.items():
        if known == history:
            yield "history", name
    for name, steps in _OVERFLOWS.items():
        if steps == tuple(overflowing_steps):
            yield "overflow", name
    for size in case.stages(case.ranks):
        if size < case.ranks:
            yield "resize", "fewer"
        elif size > case.ranks:
            yield "resize", "more"


def _resized(ranks: int, resize: str, sizes: Sequence[int]) -> list[int]:
    if resize == "fewer":
        return [size for size in sizes if size < ranks]
    return [size for size in sizes if size > ranks]


def _ops(row: Row, changing_resume: Resume, details: random.Random) -> list[Op]:
    """`changing_resume` takes the place of one of the history's resumes."""
    history = _HISTORIES[row["history"]]
    resumes = [index for index, sign in enumerate(history) if sign == "|"]
    # Damage ends a case. Any other change may come at the first resume, so that a plain one follows it.
    if changing_resume.damage:
        resumes = resumes[-1:]
    changing_index = details.choice(resumes) if resumes else None

    ops: list[Op] = []
    step = 0
    for index, sign in enumerate(history):
        if sign == "!":
            ops.append(Save())
        elif sign == "|":
            ops.append(changing_resume if index == changing_index else Resume())
        else:
            step += 1
            if step in _OVERFLOWS[row["overflow"]]:
                ops.append(_overflow(details))
            elif ops and isinstance(ops[-1], Steps):
                ops[-1] = Steps(ops[-1].times + 1)
            else:
                ops.append(Steps())
    return ops


def _overflow(details: random.Random) -> Overflow:
    value = details.choice(("inf", "-inf", "nan"))
    element = details.choice((None, 0, 5, -1))
    return Overflow(rank=details.randrange(4), piece=details.randrange(3), value=value, element=element)
