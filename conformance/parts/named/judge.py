"""Runs a case on the implementation and on `torch.optim` side by side.

The weights must be equal, bit for bit, after every operation. Each operation says what else it compares.
"""

from collections.abc import Iterable

from conformance.clauses.subject import Subject
from conformance.compare import expect
from conformance.errors import Mismatch, about_saved_state

from .cases import Op, Program
from .operations import Step
from .pair import OptimizerPair


def run_and_compare(subject: Subject, case: Program) -> None:
    """Build both optimizers, run the case's operations, and take two more steps, which show any wrong state."""
    case = case.effective()
    pair = OptimizerPair(subject, case)
    if not case.listed_twice:
        pair.build_tested()
    elif expect.refused("a parameter listed twice", pair.build_tested):
        return
    run_operations(pair, case.ops)
    if case.optimizer == "LBFGS":
        run_operations(pair, [Step(times=2, closure="positional")])
    else:
        run_operations(pair, [Step(times=2)])


def run_operations(pair: OptimizerPair, ops: Iterable[Op]) -> None:
    for op in ops:
        if pair.stopped or pair.state.finished:
            break
        try:
            op.run(pair)
            pair.expect_same_weights()
        except Mismatch as mismatch:
            when = f"step {pair.steps}"
            if pair.loads:
                when += " of a resumed run"
            with about_saved_state(pair.loads > 0):
                raise Mismatch(f"{when}: {mismatch}", cause=mismatch.cause) from None
        op.advance(pair.state)
