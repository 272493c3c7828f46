"""Faults that the weights of a few arranged steps would hide, and correct loops that they would accuse."""

import re
from functools import partial

import pytest

from torchcert import check_training

from . import hidden_faults as loops
from .verdicts import failing, result_of

TWO_RANKS = {"world_sizes": [2], "micro_batches": [1], "steps": 3}
ONE_RANK = {"world_sizes": [1], "micro_batches": [2], "steps": 3}

# The loop, the smallest check that shows its fault, the property, the first stage that differs, and the message.
FAULTY = [
    (loops.SchedulerNotSaved, ONE_RANK, "resume", "rates", "StepLR is not restored.* will be 0.1 and not 0.01"),
    (loops.OwnSchedulerNotSaved, ONE_RANK, "resume", "rates", "Decay is not restored: 89. of its steps"),
    (loops.SchedulerOnlyOnRank0, TWO_RANKS, "resume", "rates", "on rank 1 but not on rank 0"),
    (loops.ScalerNotSaved, ONE_RANK, "resume", "state", "GradScaler is not restored"),
    (loops.UnlistedAverageNotSaved, ONE_RANK, "resume", "weights", "a module's .* is not restored"),
    (loops.CountLostBehindDropout, ONE_RANK, "resume", "gradient", "Every gradient is 0.5 times the unbroken run's"),
    (loops.MuonStateNotSaved, ONE_RANK | {"steps": 1}, "resume", "state", "momentum_buffer of 0.weight is missing"),
    (loops.NoFirstBroadcast, TWO_RANKS, "ranks", "start", "differs from the start: broadcast"),
    (loops.NoiseByRank, TWO_RANKS, "ranks", "gradient", "drift apart: update 1"),
    (loops.RunningBufferNamedWeight, TWO_RANKS, "ranks", "gradient", r"rank 1 against rank 0: 0\.weight"),
    (loops.HeadLeftOut, TWO_RANKS, "ranks", "start", r"Linear\.weight"),
    (loops.PrefixOnSeveralRanks, TWO_RANKS, "reshard", "weights", "loaded with 1 micro-batch on 1 rank, the weights"),
    (loops.SomeRanksRefuse, TWO_RANKS, "reshard", "breakdown", "rank 1: FileNotFoundError"),
    (loops.SumUnderAdam, ONE_RANK, "split", "gradient", r"Every gradient is 2\.0 times"),
    (loops.SumWithDropout, ONE_RANK, "split", "gradient", r"Every gradient is 2\.0 times"),
    (loops.SumBesideARunningBuffer, ONE_RANK, "split", "gradient", r"Every gradient is 2\.0 times"),
    (loops.SumBesideAGeneratorForLogging, ONE_RANK, "split", "gradient", r"Every gradient is 2\.0 times"),
    (loops.SumInARareBranch, ONE_RANK, "split", "gradient", "`0.weight`.* a branch that is taken by chance"),
    (loops.SumBehindClipping, ONE_RANK, "split", "gradient before clipping", r"Every gradient is 2\.0 times"),
    (
        loops.MeanOfMeansUnderWarmUp,
        TWO_RANKS | {"micro_batches": [1, 2]},
        "split",
        "gradient",
        "update 1: .*unequal weight.*couples rows.*only=",
    ),
]
CORRECT = [
    (loops.DropoutAndBatchNorm, None),
    (loops.Denoising, "split"),
    (loops.OtherNoise, "split"),
    (loops.RestoresGeneratorLate, "resume"),
    (loops.AutocastUnseen, "split"),
    (loops.ReducesInBfloat16, "split"),
    (loops.FunctionalGradients, ["split", "resume"]),
    (loops.RateMakesUpForTheSum, "split"),
    (loops.ReducesInsideTheStep, "split"),
    (loops.TurnsTF32On, "split"),
    (loops.RareBranch, "split"),
    (loops.ClipsLargeShards, "split"),
    (loops.HookTakesTheMean, "split"),
    (loops.GroupHoldsTheLayout, ["split", "ranks", "resume"]),
]


@pytest.mark.parametrize(
    ("build", "options", "name", "stage", "message"), FAULTY, ids=[one[0].__name__ for one in FAULTY]
)
def test_a_fault_is_named_by_its_first_stage(build, options, name, stage, message):
    result = result_of(check_training, build, loops.batch, only=name, **options)
    assert (failing(result), result.properties[name].stage) == ([name], stage), result
    assert re.search(f"(?s){message}", str(result)), result


@pytest.mark.parametrize(("build", "only"), CORRECT)
def test_a_correct_loop_passes(build, only):
    result = result_of(check_training, build, loops.batch, only=only, steps=3, world_sizes=[2], micro_batches=[2])
    assert result.verdict == "passed", result
    assert any("loses a global random generator" in note for note in result.notes) == (only is None)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (loops.Mixup, r"draws randperm over its rows \(hidden_faults.py:\d+\), as mixup does"),
        (loops.SpectralNorm, "the buffer 0.weight_u and computes with it, as spectral_norm does"),
        (loops.OwnNumPyGenerator, "a numpy.Generator of its own"),
        (loops.NumPyGeneratorForEachStep, "a numpy.Generator of its own"),
        (loops.RandomStateForEachStep, "by its place in the batch"),
        (loops.MixupByFlipping, "by its place in the batch, as mixup does"),
        (loops.MixupByRolling, "by its place in the batch, as mixup does"),
        (loops.NeverInitialised, "2.weight starts with NaN"),
        (loops.StartDependsOnTheLayout, "the starting weights are not the baseline's"),
    ],
)
def test_what_depends_on_the_split_by_nature_is_named(build, cause):
    layouts = ONE_RANK if build is loops.SpectralNorm else TWO_RANKS
    split = result_of(check_training, build, loops.batch, only="split", **layouts).properties["split"]
    assert split.status == "cannot be judged"
    assert re.search(cause, split.text), split.text


def test_other_noise_after_a_restart_is_a_note():
    result = result_of(check_training, loops.SeedsFromAnUnsavedCount, loops.batch, only="resume", **ONE_RANK)
    assert result.verdict == "passed", result
    assert "each step seeds itself otherwise" in str(result)


@pytest.mark.parametrize(("crashes", "message"), [(True, "exited with code 3"), (False, "AssertionError: once")])
def test_a_rank_that_fails_once_is_reported(crashes, message, tmp_path):
    build = partial(loops.FailsOnce, folder=tmp_path, crashes=crashes)
    result = result_of(check_training, build, loops.batch, only="split", steps=1, world_sizes=[2])
    assert failing(result) == ["split"]
    assert message in str(result)
