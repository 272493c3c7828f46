"""That the judges demand nothing which is an accident of `torch.optim`."""

from math import inf, nan

import pytest
import torch

import reference
from conformance.compare import expect, tally, tolerance
from conformance.functional import judge
from conformance.functional.cases import Trajectory, Weight
from conformance.functional.operations import Steps
from conformance.named.cases import Param, Program
from conformance.named.optimizers import WRAPPED
from conformance.named.side import Side
from conformance.subject import Subject


def trained(case, names):
    side = Side(Subject(None, torch.device("cpu")), case)
    side.create_params(set())
    side.build_plain([(names, {})], {"lr": 0.1, **side.wrapped.base})
    side.run("for step in range(3):\n    set_gradients(params, step)\n    optimizer.step()")
    return side.params


@pytest.mark.parametrize("scale", [1.0, 1e-6])
@pytest.mark.parametrize("name", [name for name in WRAPPED if name != "LBFGS"])
def test_the_update_does_not_depend_on_the_order_of_parameters(name, scale):
    """A run that is resumed in another order is compared with one that kept the first order."""
    dtypes = ["float64", "float32"] + ["bfloat16", "float16"] * (not WRAPPED[name].sparse)
    case = Program(optimizer=name, scale=scale, params=[Param(dtype, dtype=dtype) for dtype in dtypes])
    expect.same("params", trained(case, dtypes[::-1]), trained(case, dtypes))


@pytest.mark.parametrize(
    ("before", "dtype", "demanded"),
    [
        ([1.0, 1.0], torch.complex64, True),
        ([nan, nan], torch.complex64, True),
        ([inf, 1.0], torch.complex64, False),
        ([-inf, inf], torch.complex64, False),
        ([1.0, nan], torch.complex64, False),
        ([inf, nan], torch.float32, True),
    ],
)
def test_nan_is_demanded_unless_complex_arithmetic_may_have_spread_it(before, dtype, demanded):
    exact = torch.tensor([before, [nan, nan], [nan, nan]], dtype=torch.float64)
    start = torch.ones(() if dtype.is_complex else 2, dtype=dtype)
    assert tolerance.rule(exact, exact[:, None], start, lr=0.1)[1:].unique().tolist() == [0 if demanded else inf]


def test_a_complex_weight_that_diverges_may_be_decayed_as_two_real_ones():
    case = Trajectory(
        algorithm="AdamW",
        options={"betas": (0.9, 0.0), "eps": 0.0},
        weights=[Weight((40,), dtype="complex64", gradients="gaps")],
        ops=[Steps(4)],
    )
    with tally.counting() as counted:
        judge.play(Subject(reference, torch.device("cpu")), case)
    assert counted.comparisons
