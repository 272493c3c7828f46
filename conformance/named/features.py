"""What a named optimizer may lack, and still get a true answer from the other clauses."""

from dataclasses import replace

from ..feature import Feature
from .cases import STEP, Op, Param, Program


def _never(how: str, case: Program) -> Program:
    return replace(case, ops=[replace(op, how=[other for other in op.how if other != how]) for op in case.ops])


def _without(do: str, case: Program) -> Program:
    return replace(case, ops=[op for op in case.ops if op.do != do])


def _thawed(case: Program) -> Program:
    params = [replace(param, frozen=False) for param in case.params]
    return replace(_never("freeze", _without("freeze", case)), params=params)


def _empty_group_stays(case: Program) -> Program:
    filled = {param.group % len(case.groups) for param in case.params if param.group is not None and case.groups}
    return case if len(filled) == len(case.groups) else _never("reorder", _never("shuffle", case))


ADDS_GROUPS = Feature(
    "named.groups.add",
    Program(variant="repeated", params=[Param("b"), Param("a", group=None)], groups=[{}], ops=[Op("add", [1])]),
    lambda case: _without("add", case),
)
LOADS_FROZEN = Feature("named.load.resume", Program(ops=[STEP, Op("resume", how=["freeze"])]), _thawed)
MOVES_EMPTY_GROUP = Feature(
    "named.load.resume",
    Program(groups=[{}, {"lr": 0.3}], ops=[STEP, Op("resume", how=["shuffle"])]),
    _empty_group_stays,
)
# Otherwise the optimizer trains the checkpoint's own tensors, and a second load finds them changed.
LOADS_IN_PLACE = Feature("named.load.in-place", Program(ops=[STEP]), lambda case: _never("twice", case))
