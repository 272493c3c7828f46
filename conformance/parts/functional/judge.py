"""Runs a case on the implementation, and compares its weights after every step with those of `torch.optim`."""

import gc

from conformance.clauses.subject import Subject
from conformance.compare import expect
from conformance.errors import Mismatch, is_worded_assert

from .cases import Trajectory
from .side import FunctionalSide


def run_and_compare(subject: Subject, case: Trajectory) -> None:
    side = FunctionalSide(subject, case.effective())
    try:
        side.build_optimizer()
        for op in side.case.ops:
            op.run(side)
    except Exception as error:
        is_refusal = isinstance(error, RuntimeError | TypeError | ValueError) or is_worded_assert(error)
        if is_refusal and any(weight.view == "conjugate" for weight in case.weights):
            return  # most of torch.optim raises at a conjugate view too
        raise
    compare_results(side)


def compare_results(side: FunctionalSide) -> None:
    """Compare the weights of all steps. The caller's `lr` and the dtypes must be unchanged, and no graph kept."""
    if side.case.lr_shape is not None:
        lr = side["lr"]
        if lr != lr.new_tensor(side.expected_lr):
            raise Mismatch(f"the caller's tensor lr has become {lr.item()}")
    expected_dtypes = [initial.dtype for initial in side.expected.initial_weights]
    expect.same("the dtypes", [param.dtype for param in side["params"]], expected_dtypes)
    if side.weights_by_step:
        side.expected.compare(side.weights_by_step)
    if _keeps_old_graphs(side):
        gc.collect()
        expect.that(not _keeps_old_graphs(side), "the graphs of earlier gradients are kept alive")


def _keeps_old_graphs(side: FunctionalSide) -> bool:
    old_graphs = side.graphs[: -len(side.case.weights)]  # the suite itself still holds those of the last step
    return any(graph() is not None for graph in old_graphs)
