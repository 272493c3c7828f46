"""The generators."""

import math

import pytest
import torch
from conformance.replicate.models import LAYERS

from conformance import catalogue
from conformance.case import from_data, to_data
from conformance.named.optimizers import WRAPPED
from conformance.runner.settings import Settings
from properties.generation import generated_cases, spaces


def cases(clause_id, **options):
    return list(generated_cases(clause_id, Settings(**options)))


def test_cases_depend_on_the_seed_alone():
    assert cases("named.shards.count") == cases("named.shards.count") != cases("named.shards.count", seed=1)
    assert cases("named.shards.count", profile="quick") == []
    assert len(cases("named.shards.count", profile="deep")) > 5 * len(cases("named.shards.count"))


@pytest.mark.parametrize("seed", [0, 1])
def test_features_are_reached_whatever_the_seed(seed):
    assert {case.optimizer for case in cases("named.step", seed=seed)} == WRAPPED.keys() - {"LBFGS"}
    ids = ("replicate.gradients", "replicate.buffers", "replicate.sparse", "replicate.broadcast")
    kinds = {block.kind for id in ids for case in cases(id, seed=seed) for block in case.blocks}
    assert kinds == LAYERS.keys() - {"sync-batch-norm"}


def test_every_optimizer_of_torch_is_wrapped():
    stock = {cls for cls in vars(torch.optim).values() if isinstance(cls, type) and cls is not torch.optim.Optimizer}
    assert stock <= {wrapped.build for wrapped in WRAPPED.values()}


def test_an_accelerator_adds_features():
    assert "capturable" in spaces(accelerated=True)["named.load.resume"][0].axes["kernel"]
    assert "sync-batch-norm" in spaces(accelerated=True)["replicate.buffers"][0].axes["kind"]
    assert spaces().keys() <= catalogue.CLAUSES.keys()


def test_every_kind_of_case_survives_being_stored():
    pinned = [case for clause in catalogue.CLAUSES.values() for case in clause.pinned]
    for case in pinned + cases("named.save.format") + cases("replicate.compose"):
        stored = eval(repr(to_data(case)), {"inf": math.inf, "nan": math.nan})
        assert repr(from_data(type(case), stored)) == repr(case)
