"""What the judge of the named optimizer takes for granted about the optimizers that it wraps."""

import pytest
import torch

from conformance.compare import expect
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
