"""The cases of the part `trainer`: that features meet, and that the recipes can show what they are there for."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from conformance import catalogue, ownership
from conformance.case import from_data, to_data
from conformance.errors import UsageError
from conformance.ownership import Owned
from conformance.runner.settings import Settings
from conformance.subject import Subject
from conformance.trainer import batches, damage, models, recipes, script
from conformance.trainer.cases import BY_PIECE, MODELS, Job, Overflow, Resume, Steps
from conformance.trainer.judge import Judge
from properties import trainer
from properties.covering import Design, Feature, Table

CLAUSES = [clause.id for clause in catalogue.select(["trainer"])]


def combinations(row, strength):
    return set(itertools.combinations(sorted(row.items()), strength))


def test_every_valid_pair_is_in_some_case_that_keeps_it():
    design, reached, cases = trainer.design(Settings()), set(), []
    for id in CLAUSES:
        rows = list(Table(design, id).needed_rows(2, f"0 {id}"))
        reached.update(*(combinations(row, 2) for row in rows))
        cases += [design.build(row, random.Random(0)) for row in rows]
    # A pair is valid if any clause's table completes it.
    tables = [Table(design, id) for id in CLAUSES]
    values = [(name, at) for name, feature in sorted(design.features.items()) for at in range(len(feature.values))]
    valid = [
        tuple((name, design.features[name].values[at]) for name, at in pair)
        for pair in itertools.combinations(values, 2)
        if pair[0][0] != pair[1][0]
        and any(
            all(at < len(table.values[name]) for name, at in pair) and table.completes(dict(pair)) for table in tables
        )
    ]
    assert len(valid) > 2000
    assert [pair for pair in valid if pair not in reached] == []
    assert len(cases) >= 300
    assert [case for case in cases if case.effective() != case] == []
    for case in cases:
        assert from_data(Job, eval(repr(to_data(case)))) == case


def test_a_table_against_all_rows_written_out():
    owners = ["trainer.step", "trainer.step", "trainer.clip", "trainer.tied", "trainer.tied"]
    features = {name: Feature(owner, (0, 1, 2)) for name, owner in zip("abcde", owners, strict=True)}
    constraints = [lambda a, b: a <= b, lambda b, c, d: b + c + d != 3]
    table = Table(Design(features, constraints, None), "trainer.tied")
    every = [dict(zip("abcde", values, strict=True)) for values in itertools.product(range(3), repeat=5)]
    valid = [r for r in every if r["a"] <= r["b"] and r["b"] + r["c"] + r["d"] != 3 and (r["d"] or r["e"])]
    for strength in (2, 3):
        rows = list(table.rows(strength, "salt"))
        assert all(row in valid for row in rows)
        assert len(rows) < len(valid) / 2
        reached, wanted = (set().union(*(combinations(row, strength) for row in some)) for some in (rows, valid))
        assert reached == wanted


def test_a_clause_draws_no_feature_of_a_later_one():
    design = trainer.design(Settings())
    for id in ("trainer.clip", "trainer.ranks", "trainer.unused"):
        owners = {feature.owner for case in design.cases(id, 2, 0) for feature in ownership.features(case)}
        assert id in owners
        assert {catalogue.CLAUSES[owner].level for owner in owners} <= {"core", catalogue.CLAUSES[id].level}


def test_without_a_shared_folder_checkpoints_keep_to_the_first_machine(tmp_path):
    job = Settings(world_sizes=(2, 3, 8), most_ranks=8, job_size=8, machine_ranks=4)
    for settings, most in ((job, 4), (replace(job, shared_folder=tmp_path), 8)):
        cases = list(trainer.design(settings).cases("trainer.ranks", 2, 0))
        assert max(max(case.stages(case.ranks)) for case in cases if case.uses_folder) == most
        assert max(case.ranks for case in cases) == 8
    with pytest.raises(UsageError, match="no folder that exists"):
        replace(job, shared_folder=tmp_path / "absent")


def test_a_feature_takes_with_it_those_that_depend_on_it():
    case = Job(precision="float16", clip=True, ops=[Overflow(), Resume(3), Steps()])
    names = {feature.name for feature in ownership.features(case)}
    assert names == {"precision float16", "clip", "Overflow", "Resume", "ranks"}
    plainer = ownership.without(case, {Owned("trainer.mixed", "precision float16"), Owned("trainer.reshard", "ranks")})
    assert plainer == Job(clip=True, ops=[Resume(), Steps()])


def judge(case, ranks=2):
    moments = [moment for stage in script.stages(case, ranks) for moment in stage.moments]
    return Judge(Subject(None, torch.device("cpu")), case, moments)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", MODELS[:2])
def test_steps_lie_on_both_sides_of_the_limit_and_half_an_update_would_show(model, precision):
    for seed in range(3):
        case = Job(seed, model=model, precision=precision, clip=True)
        found, limit = judge(case), recipes.LIMIT * batches.unit(case)
        assert min(found.norms) < limit < max(found.norms)
        assert found.baseline.tells_half_an_update()


def test_the_judge_by_hand():
    case = Job(model="tiny", items="empty", micro_batches=2, ops=[Steps(1)])
    moment = script.stages(case, 2)[0].moments[0]
    pieces = [piece for rank in range(2) for piece in batches.of_rank(case, moment, rank)]
    model = models.build(case)
    assert math.isnan(recipes.loss(model, pieces[-1]).item())
    items = [batches.count(piece) for piece in pieces[:-1]]
    (sum(n * recipes.loss(model, piece) for n, piece in zip(items, pieces, strict=False)) / sum(items)).backward()
    assert judge(case).baseline.course[1]["gain"].item() == pytest.approx((model.gain - 0.1 * model.gain.grad).item())


def test_a_branch_that_only_empty_pieces_take_rests():
    found = judge(Job(items="empty", micro_batches=2, branches=BY_PIECE, optimizer="adamw"))
    assert all(f"branches.{BY_PIECE.index('empty-pieces')}.weight" in names for names in found.resting.values())


def test_damage_strikes_each_file():
    files, earlier = {"meta": b"new meta", "rank0": b"zero", "rank1": b"one!"}, {"meta": b"old meta", "rank0": b"zero"}
    assert [set(files) - set(left) for _, left in damage.damaged(files, "missing", earlier)] == [{n} for n in files]
    assert [left["meta"] for _, left in damage.damaged(files, "stale", earlier)] == [b"old meta"]
    exchanged = [(left["rank0"], left["rank1"]) for _, left in damage.damaged(files, "exchanged", earlier)]
    assert exchanged == [(b"one!", b"zero"), (b"zero", b"zero")]
    assert {left["meta"] for _, left in damage.damaged(files, "cut", earlier)} == {b"new meta", b"new "}
