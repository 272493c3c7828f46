"""That the judges demand nothing which is an accident, and what their tolerances rest on."""

from math import inf, nan

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import reference
from conformance.clauses.subject import Subject
from conformance.compare import expect, tally, tolerance
from conformance.parts.functional import judge
from conformance.parts.functional.cases import Trajectory, Weight
from conformance.parts.functional.operations import Steps
from conformance.parts.named.cases import Param, Program
from conformance.parts.named.optimizers import WRAPPED
from conformance.parts.named.side import OptimizerSide
from conformance.parts.replicate.abs_grad_sums import AbsGradSums
from conformance.ranks import run_on_ranks


def trained(case, names):
    side = OptimizerSide(Subject(None, torch.device("cpu")), case)
    side.create_params(set())
    side.build_plain([(names, {})], {"lr": 0.1, **side.wrapped.base_options})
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
        judge.run_and_compare(Subject(reference, torch.device("cpu")), case)
    assert counted.comparisons


def test_a_global_step_hook_does_not_reach_the_functional_judge():
    def halve(optimizer, args, kwargs):
        optimizer.param_groups[0]["params"][0].mul_(0.5)

    with register_optimizer_step_post_hook(halve), tally.counting() as counted:
        judge.run_and_compare(Subject(reference, torch.device("cpu")), Trajectory(ops=[Steps(2)]))
    assert counted.comparisons


def test_an_abs_grad_sum_is_the_mean_over_ranks_of_the_finite_sizes_since_the_last_clearing():
    def after_each_pass():
        rank = torch.distributed.get_rank()
        model = nn.ParameterDict({"real": torch.ones(2, dtype=torch.bfloat16), "complex": torch.ones(()) * 1j})
        sums = AbsGradSums(Subject(None, torch.device("cpu"), rank, 2))
        sums.watch(model)
        for clears in (False, False, True):
            if clears:
                sums.clear()
            model["real"].backward(torch.tensor([-2.0, inf] if rank else [1.0, 4.0], dtype=torch.bfloat16))
            if rank:
                model["complex"].backward(torch.tensor(2 - 6j))
            sums.end_pass()
        sums.average_over_ranks()
        return [[sums.after_pass(step, name).tolist() for name in ("real", "complex", "other")] for step in (1, 2, 3)]

    once, twice = [[1.5, 2.0], [1.0, 3.0], 0.0], [[3.0, 4.0], [2.0, 6.0], 0.0]
    assert run_on_ranks(after_each_pass) == [[once, twice, once]] * 2
