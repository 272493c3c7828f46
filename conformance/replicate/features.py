"""What a `replicate` may lack, and still get a true answer from the other clauses."""

from dataclasses import replace
from functools import partial

from ..errors import Mismatch
from ..feature import REFUSALS, Feature
from .cases import Block, Pass, Training


def _without_option(name: str, case: Training) -> Training:
    return replace(case, options={key: value for key, value in case.options.items() if key != name})


def _all_used(case: Training) -> Training:
    if "find_unused_parameters" not in case.options:
        return case
    blocks = [replace(block, used="always") for block in case.blocks]
    return replace(_without_option("find_unused_parameters", case), blocks=blocks)


def _without_scalars(case: Training) -> Training:
    return replace(case, blocks=[replace(b, kind="linear") if b.kind == "scalar" else b for b in case.blocks])


def _no_backward_in_eval(case: Training) -> Training:
    return replace(case, passes=[replace(one, mode="train") if one.mode == "eval" else one for one in case.passes])


def _means_are_cleared(case: Training) -> Training:
    """Gradients are kept only while they are local."""
    passes, reduced = [], False
    for _, one in case.steps():
        passes.append(replace(one, times=1, before="none" if reduced and one.before == "keep" else one.before))
        reduced = one.sync and one.trains
    unchanged = [one.before for one in passes] == [one.before for _, one in case.steps()]
    return case if unchanged else replace(case, passes=passes)


OPTIONS = [
    Feature("replicate.options", Training(options={name: value}), partial(_without_option, name), REFUSALS)
    for name, value in {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True, "static_graph": True}.items()
]
# Every rank has as many gradients as the others, so that one that ignores usage is wrong without hanging.
FINDS_UNUSED = Feature(
    "replicate.unused",
    Training(blocks=[Block(used="rank-0"), Block(used="other-ranks")], options={"find_unused_parameters": True}),
    _all_used,
)
TAKES_GROUPS = Feature("replicate.groups", Training(groups="alone"), lambda case: replace(case, groups=""), REFUSALS)
WAITS_FOR_A_FORWARD = Feature(
    "replicate.broadcast",
    Training(variant="assign", blocks=[Block(frozen="first"), Block()]),
    lambda case: replace(case, variant="") if case.variant in ("assigned-late", "sharded-late") else case,
    (Mismatch, RuntimeError, *REFUSALS),
)
TAKES_SCALARS = Feature("replicate.gradients", Training(blocks=[Block("scalar")]), _without_scalars, REFUSALS)
REDUCES_IN_EVAL = Feature("replicate.gradients", Training(passes=[Pass("eval"), Pass()]), _no_backward_in_eval)
ADDS_TO_MEANS = Feature("replicate.gradients", Training(passes=[Pass(), Pass(before="keep")]), _means_are_cleared)
