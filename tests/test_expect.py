"""The assertions that every check rests on."""

import math

import pytest
import torch

from conformance.compare import expect
from conformance.compare.closeness import Closeness
from conformance.compare.difference import first_difference
from conformance.compare.gradients import ExpectedGradient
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
    abs_sum = torch.tensor([torch.finfo(torch.float32).max, 1.0])
    gradient = ExpectedGradient(torch.tensor(expected), abs_sum, torch.float32, world_size=2, additions=3)
    assert (gradient.measure("it", torch.tensor(actual)).difference is None) == close


def test_a_gradient_names_its_worst_element_in_any_piece():
    value = torch.ones(3, 100_000)
    actual = value.clone()
    actual[0, 5] = 1.25
    actual[2, 7] = 1.5
    measured = ExpectedGradient(value, value, torch.float32, 2, 3, round_off=0.125).measure("it", actual)
    assert str(measured.difference) == "it at [2, 7]: expected 1.0, got 1.5 (off by 0.5, tolerance 0.125)"
    assert measured.excess == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize(
    ("what", "actual", "expected", "text"),
    [
        ("it", {"a": [ONE, torch.tensor([1.0, 2.0])]}, {"a": [ONE, ONE]}, "it['a'][1] at [1]: expected 1.0, got 2.0"),
        ("it", 1, 1.0, "it: expected 1.0, got 1 (int in place of float)"),
        ("", torch.tensor([3.0, 2.0]), ONE, "at [0]: expected 1.0, got 3.0"),
        ("", torch.tensor(2), torch.tensor(1), "expected 1, got 2"),
        ("", ONE.double(), ONE, "the dtype: expected torch.float32, got torch.float64"),
    ],
)
def test_the_first_difference_in_words(what, actual, expected, text):
    assert str(first_difference(what, actual, expected)) == text


def test_an_accident_is_no_refusal():
    assert expect.refused("it", lambda: int("x"))
    assert not expect.refused("it", int)
    with pytest.raises(Mismatch, match="raised KeyError"):
        expect.refusal("it", lambda: {}["key"], AssertionError)
