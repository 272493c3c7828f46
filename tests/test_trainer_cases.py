"""The cases of the part `trainer`: that the recipes can show what they are there for."""

import math
from dataclasses import replace

import pytest
import torch

from conformance.clauses import ownership
from conformance.clauses.ownership import OwnedFeature
from conformance.clauses.subject import Subject
from conformance.errors import Mismatch, UsageError
from conformance.parts.trainer import batches, damage, models, recipes, timeline
from conformance.parts.trainer.cases import BY_PIECE, MODELS, Job, Overflow, Resume, Steps
from conformance.parts.trainer.comparisons import TrainerComparisons
from conformance.parts.trainer.plain import PlainRun
from conformance.parts.trainer.record import TrainerRecord
from conformance.runner.settings import Settings
from properties.generation import generated_cases


def test_without_a_shared_folder_checkpoints_keep_to_the_first_machine(tmp_path):
    job = Settings(world_sizes=(2, 3, 8), most_ranks=8, job_size=8, machine_ranks=4)
    for settings, most in ((job, 4), (replace(job, shared_folder=tmp_path), 8)):
        cases = [*generated_cases("trainer.ranks", settings), *generated_cases("trainer.resume", settings)]
        assert max(max(case.stages(case.ranks)) for case in cases if case.uses_folder) == most
        assert max(case.ranks for case in cases) == 8
    with pytest.raises(UsageError, match="no folder that exists"):
        replace(job, shared_folder=tmp_path / "absent")


def test_a_feature_takes_with_it_those_that_depend_on_it():
    case = Job(precision="float16", clip=True, ops=[Overflow(), Resume(3), Steps()])
    names = {feature.name for feature in ownership.features(case)}
    assert names == {"precision float16", "clip", "Overflow", "Resume", "Resume_ranks"}
    plainer = ownership.without(
        case, {OwnedFeature("trainer.mixed", "precision float16"), OwnedFeature("trainer.reshard", "Resume_ranks")}
    )
    assert plainer == Job(clip=True, ops=[Steps(), Resume(), Steps()])


def test_a_case_without_its_overflows_still_reaches_its_last_step():
    case = Job(precision="float16", ops=[Overflow(), Overflow(), Steps(2)])
    assert ownership.without(case, {OwnedFeature("trainer.overflow", "Overflow")}).ops == [Steps(), Steps(), Steps(2)]


def plain_run(case, ranks=2):
    steps = timeline.all_steps(timeline.stages(case, ranks))
    return PlainRun(Subject(None, torch.device("cpu")), case, steps)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", MODELS[:2])
def test_steps_lie_on_both_sides_of_the_limit_and_half_an_update_would_show(model, precision):
    for seed in range(3):
        case = Job(seed, model=model, precision=precision, clip=True)
        found, limit = plain_run(case), recipes.MAX_GRAD_NORM * batches.gradient_scale(case)
        assert min(found.gradient_norms) < limit < max(found.gradient_norms)
        assert found.baseline.detects_half_an_update()


def test_the_plain_run_by_hand():
    case = Job(model="tiny", items="empty", micro_batches=2, ops=[Steps(1)])
    step = timeline.stages(case, 2)[0].steps[0]
    pieces = [piece for rank in range(2) for piece in batches.of_rank(case, step, rank)]
    model = models.build(case)
    assert math.isnan(recipes.loss(model, pieces[-1]).item())
    items = [batches.count(piece) for piece in pieces[:-1]]
    (sum(n * recipes.loss(model, piece) for n, piece in zip(items, pieces, strict=False)) / sum(items)).backward()
    expected = model.gain - 0.1 * model.gain.grad
    assert plain_run(case).baseline.weights[1]["gain"].item() == pytest.approx(expected.item())


def test_a_branch_that_only_empty_pieces_take_is_not_updated():
    found = plain_run(Job(items="empty", micro_batches=2, branches=BY_PIECE, optimizer="adamw"))
    assert all(f"branches.{BY_PIECE.index('empty-pieces')}.weight" in names for names in found.untouched.values())


def test_the_running_buffers_are_those_that_a_forward_updates():
    case = Job(modal=True, running=True)
    model = models.build(case)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    recipes.loss(model, batches.whole(case, timeline.PlannedStep(1, 1, Steps())))
    changed = {name for name, buffer in model.named_buffers() if not torch.equal(buffer, before[name])}
    assert changed == set(models.RUNNING_BUFFERS)


def test_running_buffers_may_differ_among_ranks_and_not_after_a_resume():
    comparisons = TrainerComparisons(Subject(None, torch.device("cpu")), Job(), timeline.stages(Job(), 2))
    weights = {"shift": torch.tensor([0.0, math.nan]), "modal.norm.running_mean": torch.zeros(2)}
    other_buffer = {"shift": -weights["shift"], "modal.norm.running_mean": torch.ones(2)}
    comparisons.check_ranks_agree(TrainerRecord({1: weights}, differing_ranks={1: {1: other_buffer}}))
    with pytest.raises(Mismatch, match=r"step 1: modal.norm.running_mean at \[0\]: expected 0, got 1"):
        comparisons.check_resume_is_exact(TrainerRecord({1: other_buffer}), TrainerRecord({1: weights}))

    other_weight = weights | {"shift": torch.tensor([1.0, math.nan])}
    with pytest.raises(Mismatch, match="rank 1 differs from rank 0: step 1: shift"):
        comparisons.check_ranks_agree(TrainerRecord({1: weights}, differing_ranks={1: {1: other_weight}}))


def test_each_file_is_damaged_in_turn():
    files, earlier = {"meta": b"new meta", "rank0": b"zero", "rank1": b"one!"}, {"meta": b"old meta", "rank0": b"zero"}
    assert [set(files) - set(left) for _, left in damage.variants(files, "missing", earlier)] == [{n} for n in files]
    assert [left["meta"] for _, left in damage.variants(files, "stale", earlier)] == [b"old meta"]
    exchanged = [(left["rank0"], left["rank1"]) for _, left in damage.variants(files, "exchanged", earlier)]
    assert exchanged == [(b"one!", b"zero"), (b"zero", b"zero")]
    assert {left["meta"] for _, left in damage.variants(files, "cut", earlier)} == {b"new meta", b"new "}
