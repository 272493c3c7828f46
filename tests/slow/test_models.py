"""Correct loops around real architectures pass, and three common mistakes are caught on each: `tox -e models`."""

from functools import partial

import pytest

from torchcert import check_training

from ..training.verdicts import failing, result_of
from . import models

PRECISIONS = pytest.mark.parametrize("in_bfloat16", [False, True], ids=["float32", "bfloat16"])
ARCHITECTURES = pytest.mark.parametrize("name", models.MODELS)


def check(name, seed, in_bfloat16, optimizer, fault="", **options):
    build = partial(models.Loop, name, seed, in_bfloat16, optimizer, fault)
    return result_of(check_training, build, partial(models.batch, name, seed), **options)


@ARCHITECTURES
@PRECISIONS
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_all_properties_hold(name, in_bfloat16, optimizer):
    result = check(name, 0, in_bfloat16, optimizer)
    assert [one.status for one in result.properties.values()] == ["holds"] * 4, result


@ARCHITECTURES
@PRECISIONS
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("seed", [1, 2])
def test_split_holds_with_other_seeds(name, in_bfloat16, optimizer, seed):
    result = check(
        name, 2 * seed + in_bfloat16, in_bfloat16, optimizer, only="split", world_sizes=[1], micro_batches=[3]
    )
    assert result.verdict == "passed", result


@ARCHITECTURES
@PRECISIONS
@pytest.mark.parametrize("fault", ["mean-of-means", "no-world-size", "clips-each"])
def test_a_mistake_is_caught(name, in_bfloat16, fault):
    layout = {"world_sizes": [2], "micro_batches": [1]} if fault == "no-world-size" else {"world_sizes": [1]}
    assert failing(check(name, 0, in_bfloat16, "adamw", fault, only="split", steps=1, **layout)) == ["split"]
