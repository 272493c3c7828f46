"""The assertions that every check rests on."""

import contextlib
import math

import pytest
import torch

from conformance.compare import expect
from conformance.compare.closeness import Closeness
from conformance.errors import Mismatch

ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (1, 1.0),
        (False, 0),
        ([1], (1,)),
        ([1], [1, 2]),
        ({"a": 1, "b": 2}, {"a": 1}),
        (ONE.double(), ONE),
        (ONE[None], ONE),
        (ONE.to_sparse(), ONE),
        (torch.nextafter(ONE, 2 * ONE), ONE),
        (ONE * math.nan, ONE),
        (None, ONE),
        (torch.tensor(1.0), 1.0),
    ],
)
def test_same_tells_apart(actual, expected):
    with pytest.raises(Mismatch):
        expect.same("it", {"key": actual}, {"key": expected})
    expect.same("it", expect.snapshot(actual), actual)


@pytest.mark.parametrize(
    ("actual", "expected", "tolerance", "close"),
    [
        (1.25, 1.0, 0.25, True),
        (1.5, 1.0, 0.25, False),
        (math.nan, 1.0, 9.0, False),
        (1.0, math.inf, 9.0, False),
        (1.0, math.nan, math.nan, False),
        (math.nan, math.inf, 0.0, False),
        (-math.inf, math.nan, 9.0, False),
        (-math.inf, math.inf, 9.0, False),
        (math.inf, math.inf, 0.0, True),
        (math.nan, math.nan, 0.0, True),
        (math.nan, 1.0, math.inf, True),
    ],
)
def test_closeness(actual, expected, tolerance, close):
    closeness = Closeness()
    closeness.add(3, "it", torch.tensor([0.0, actual]), torch.tensor([0.0, expected]), tolerance)
    if close:
        assert closeness.conclude() is None
    else:
        with pytest.raises(Mismatch, match=r"step 3: it at \[1\]"):
            closeness.conclude()


@pytest.mark.parametrize(
    ("actual", "expected", "close"),
    [
        ([math.nan, math.nan], [math.inf, math.nan], True),
        ([-math.inf, 1.0], [math.nan, 1.0], True),
        ([1.0, math.nan], [1.0, math.inf], False),
        ([-math.inf, 1.0], [math.inf, 1.0], False),
        ([math.nan, 1.0], [1.0, 1.0], False),
    ],
)
def test_only_a_sum_that_may_overflow_may_turn_an_infinity_into_nan(actual, expected, close):
    closeness = Closeness()
    closeness.add(1, "it", torch.tensor(actual), torch.tensor(expected), 0.0, torch.tensor([True, False]))
    with contextlib.nullcontext() if close else pytest.raises(Mismatch):
        closeness.conclude()


def test_an_accident_is_no_refusal():
    assert expect.refused("it", lambda: int("x"))
    assert not expect.refused("it", int)
    with pytest.raises(Mismatch, match="raised KeyError"):
        expect.refusal("it", lambda: {}["key"], AssertionError)
