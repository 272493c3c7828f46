"""The generated cases: that features meet, and that every case is valid as it is built."""

import itertools
import math
from functools import cache

import pytest
import torch

from conformance.clauses import ownership
from conformance.clauses.case import from_data, to_data
from conformance.parts import catalogue
from conformance.parts.named.optimizers import WRAPPED
from conformance.parts.replicate.layers import LAYERS
from conformance.parts.replicate.model import USAGE
from conformance.parts.trainer.cases import Job
from conformance.ranks.launcher import Placement
from conformance.runner.settings import Settings
from properties import functional, named, replicate, trainer
from properties.covering import Cover
from properties.design import Design, Feature, as_rule
from properties.exploring import explored
from properties.generation import generated_cases, missing, tables
from properties.table import Table


@cache
def cases(clause_id, **options):
    return list(generated_cases(clause_id, Settings(**options)))


def lacking(clause_id, some, **options):
    return missing(clause_id, Settings(**options), [(case, frozenset()) for case in some])[0]


@pytest.mark.parametrize("id", catalogue.CLAUSES)
def test_every_valid_pair_is_in_a_finished_case(id):
    assert lacking(id, cases(id)) == []
    for case in (*catalogue.CLAUSES[id].pinned, *cases(id)):
        assert case.effective() == case
        levels = {catalogue.CLAUSES[owner].level for owner in ownership.owners(case)}
        assert levels <= {"core", catalogue.CLAUSES[id].level}
    for case in (*catalogue.CLAUSES[id].pinned, *cases(id)[::10]):
        stored = eval(repr(to_data(case)), {"inf": math.inf, "nan": math.nan})
        assert repr(from_data(type(case), stored)) == repr(case)


def test_a_pair_that_is_missing_is_named():
    id = "replicate.accumulate"
    without = [case for case in cases(id) if not case.autocast]
    assert "Accumulate=True, autocast=True" in lacking(id, without)
    only_one_way = [case for case in cases(id) if all(type(op).__name__ != "Watch" for op in case.ops[1:])]
    assert "Accumulate before Watch" in lacking(id, only_one_way)
    assert "Watch before Accumulate" not in lacking(id, cases(id))
    found, due = missing(id, Settings(), [(case, frozenset([id])) for case in cases(id)])
    assert len(found) > 0.9 * due


@pytest.mark.parametrize("id", ["trainer.schedule", "named.shards.layout"])
def test_deep_has_every_triple(id):
    assert lacking(id, cases(id), profile="deep")
    assert lacking(id, cases(id, profile="deep"), profile="deep") == []


@pytest.mark.parametrize(("optimizer", "due"), [("Adam", True), ("Factored", False)])
def test_no_operation_is_due_after_one_that_ends_the_case(optimizer, due):
    (table,) = tables("named.init-state.pure", Settings())
    items = [table.item("InitState_first", True), table.item("optimizer", optimizer), table.item("Resume", True)]
    assert bool(table.extend([0] * len(table.names), (), items, max(table.positions))) == due


@pytest.mark.parametrize("kind", ["scalar", "slices"])
def test_no_replica_is_recomputed_after_one_of_its_gradients_is_ready(kind):
    table = tables("replicate.compose", Settings())[0]
    items = (table.item("siblings", True), table.item("Block_checkpointed", "plain"), table.item("kind", kind))
    cover = Cover(table, "replicate.compose", 0)
    found = [cover.case_with(table.combination(items), density=0) for _ in range(20)]
    assert {block.kind for case in found for block in case.blocks if block.checkpointed} == {"linear"}


def test_shards_are_swapped_only_between_ranks():
    swaps = [case for case in cases("named.shards.layout") if case.relayout == "swap"]
    pairs = [case.shards[case.target % (len(case.shards) - 1) :][:2] for case in swaps]
    assert pairs
    assert all(one.rank % size != other.rank % size for one, other in pairs for size in (2, 3))


@pytest.mark.parametrize("strength", [2, 3])
def test_a_table_against_all_rows_written_out(strength):
    values = {"model": ("mlp", "attention", "tiny"), "optimizer": ("sgd", "adamw"), "micro_batches": (1, 2, 3)}
    values |= {"clip": (False, True), "tied": ("", "module", "first-name")}
    rules = [
        lambda model, tied: model != "tiny" or not tied,
        lambda optimizer, clip, tied: optimizer == "sgd" or clip or tied,
    ]
    design = Design((Job,), values, rules, lambda row, _: Job(**row), ("trainer.step",))
    table, ids = (
        Table(design, catalogue.CLAUSES, strength),
        ["trainer.step", "trainer.accumulate", "trainer.clip", "trainer.tied"],
    )
    rows = [{name: getattr(case, name) for name in values} for id in ids for case in Cover(table, id, 0).cases()]
    every = [dict(zip(values, one, strict=True)) for one in itertools.product(*values.values())]
    valid = [r for r in every if rules[0](r["model"], r["tied"]) and rules[1](r["optimizer"], r["clip"], r["tied"])]

    def combinations(some):
        present = (
            [(name, value) for name, value in row.items() if value and (name, value) != ("micro_batches", 1)]
            for row in some
        )
        return {one for row in present for one in itertools.combinations(row, strength)}

    assert all(row in valid for row in rows)
    assert combinations(rows) == combinations(valid)


def test_a_feature_that_building_loses_is_reported():
    design = Design((Job,), {"clip": Feature((False, True))}, [], lambda row, _: Job(), ("trainer.clip",))
    table = Table(design, catalogue.CLAUSES, 2)
    assert list(Cover(table, "trainer.clip", 0).cases()) == []
    assert list(map(table.describe, table.due("trainer.clip"))) == ["clip=True"]


@pytest.mark.parametrize("part", [named, functional, replicate, trainer])
def test_every_constraint_applies_somewhere(part):
    designs = part.designs(Settings())
    applied = {rule.names for design in designs for rule in design.rules()}
    assert {as_rule(one).names for design in designs for one in design.constraints} - applied == set()


def test_only_limits_the_features_that_are_drawn():
    def owners(**options):
        return {owner for case in cases("replicate.comm-hook", **options) for owner in ownership.owners(case)}

    assert owners(only=("replicate.comm-hook",)) == {"replicate.comm-hook", "replicate.gradients"}
    assert owners(only=("replicate.comm-hook", "*.unused")) - owners(only=("replicate.comm-hook",)) == {
        "replicate.unused"
    }
    assert "replicate.accumulate" in owners()


def test_cases_depend_on_the_seed_alone():
    id = "replicate.groups"
    assert list(generated_cases(id, Settings())) == cases(id) != cases(id, seed=1)
    assert cases(id, profile="quick") == []


def test_hypothesis_goes_on_from_the_state_that_a_case_has_reached():
    (table,) = tables("named.load.mismatch", Settings())
    found = list(explored(Cover(table, "named.load.mismatch", 0), 80))
    kinds = [[type(op).__name__ for op in case.ops if type(op).__name__ != "Step"] for case in found]
    assert len(found) >= 60
    assert any(max(map(one.count, one)) > 2 for one in kinds)  # the cover has no kind more than twice


def test_every_optimizer_and_layer_is_drawn():
    stock = {cls for cls in vars(torch.optim).values() if isinstance(cls, type) and cls is not torch.optim.Optimizer}
    assert stock <= {wrapped.cls for wrapped in WRAPPED.values()}
    assert {case.optimizer for id in catalogue.CLAUSES if "load." in id for case in cases(id)} == WRAPPED.keys() - {
        "LBFGS"
    }
    ids = [id for id in catalogue.CLAUSES if id.startswith("replicate.")]
    assert {block.kind for id in ids for case in cases(id) for block in case.blocks} == LAYERS.keys() - {
        "sync-batch-norm"
    }


@pytest.mark.parametrize("id", ["replicate.ignored", "replicate.fully-shard"])
def test_ranks_use_the_same_layers_where_a_layer_communicates(id):
    """Otherwise the order of collectives differs between ranks, and plain DDP aborts too."""
    communicating = [case for case in cases(id) if any(block.sharded or block.own_replica for block in case.blocks)]
    usages = {block.used for case in communicating for block in case.blocks}
    assert "never" in usages
    assert [usage for usage in usages if "rank" in USAGE[usage]] == []


def test_an_accelerator_adds_features():
    on_a_card = {"placement": Placement("cuda"), "only": ("named.load.resume", "replicate.buffers")}
    assert any("capturable" in case.options for case in cases("named.load.resume", **on_a_card))
    assert any(
        block.kind == "sync-batch-norm" for case in cases("replicate.buffers", **on_a_card) for block in case.blocks
    )


def test_on_an_accelerator_a_fused_step_count_is_strict_and_still_covered():
    on_a_card = {"placement": Placement("cuda"), "only": ("functional.step", "functional.validation")}
    fused = {}
    for id in on_a_card["only"]:
        found = cases(id, **on_a_card)
        assert lacking(id, found, **on_a_card) == []
        fused[id] = {case.algorithm for case in found if case.keywords().get("fused")}
    assert fused["functional.step"] == {"SGD"}
    assert fused["functional.validation"] == {"SGD", "Adam", "AdamW", "Adagrad"}
