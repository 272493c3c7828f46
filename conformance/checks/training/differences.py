"""Says how two courses of training differ, and whether that is the loop's fault."""

import torch

from conformance.compare.closeness import widen
from conformance.training.baseline import Baseline, Course, first_difference

from .layout import Layout
from .runs import Plan, Runs

_PARALLEL = 0.05  # of an update: what may remain beside a multiple of the baseline's


def other_names(found: Course, expected: Course) -> str:
    for step, weights in found.items():
        if odd := weights.keys() ^ expected[step].keys():
            return f"step {step}: weights() lists {min(odd)} in only one of the two runs"
    return ""


def exact_difference(found: Course, expected: Course) -> str:
    return other_names(found, expected) or str(first_difference(found, expected) or "")


def distant_difference(found: Course, baseline: Baseline) -> str:
    return other_names(found, baseline.course) or str(baseline.deviation(found) or "")


def update_factor(found: Course, expected: Course, step: int) -> float | None:
    """How many times the baseline's update this step's is, if it goes the same way and is of another size."""
    names = [
        name
        for name, value in expected[step].items()
        if value.is_floating_point()
        and all(name in course[at] for course in (found, expected) for at in (step - 1, step))
        if len({course[at][name].shape for course in (found, expected) for at in (step - 1, step)}) == 1
    ]
    if not names:
        return None
    ours, theirs = (
        torch.cat([(widen(course[step][name]) - widen(course[step - 1][name])).flatten() for name in names])
        for course in (found, expected)
    )
    factor = (ours @ theirs / (theirs @ theirs)).item()
    parallel = (ours - factor * theirs).norm() <= _PARALLEL * ours.norm()
    return factor if parallel and abs(factor - 1) > _PARALLEL else None


def one_skips(found: Course, expected: Course, step: int) -> bool:
    """Whether just one of two runs left all weights as they were in a step."""
    rests = [not exact_difference({0: course[step]}, {0: course[step - 1]}) for course in (found, expected)]
    return rests[0] != rests[1]


def natural_cause(runs: Runs) -> str:
    """Why the weights depend on the split whatever the loop does, if they do."""
    remedy = "Turn that off for this test, or pass only=('ranks', 'resume')"
    if runs.traits.statistics:
        return f"{min(runs.traits.statistics)} uses batch statistics, which depend on the split by nature. {remedy}"
    if runs.traits.draws:
        reseeded = runs.train(Plan(Layout(), seed="another step")).course
        if exact_difference(reseeded, runs.unbroken(Layout()).course):
            return f"the step draws random numbers, as dropout does, which depend on the split by nature. {remedy}"
    return ""
