"""The training check must name what is wrong with a faulty loop, and pass correct ones however they are built."""

import os
import random
import re
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch

import reference
from conformance.errors import CannotRun, UsageError
from torchcert import check_training

from .. import loops
from ..conftest import ROOT, processes_in
from ..loops import Loop, batch

pytestmark = pytest.mark.filterwarnings("error")
SMALL = {"steps": 4, "world_sizes": (2,)}
ALONE = {"steps": 2, "world_sizes": (1,), "micro_batches": (2,), "only": "split"}


def failing(build, **options):
    """The names of the properties that fail, and the message."""
    with pytest.raises(AssertionError) as caught:
        check_training(build, batch, **SMALL | options)
    return re.findall(r"(?m)^(\w+) fails: ", str(caught.value)), str(caught.value)


def with_(**methods):
    return type("Changed", (Loop,), methods)


def test_ddp_passes_with_the_defaults():
    result = check_training(Loop, batch)
    assert [one.status for one in result.properties.values()] == ["holds"] * 4
    assert "reshard holds: from 2 to 1, 1 to 2, 3 to 2 and 2 to 3 ranks" in repr(result)


@pytest.mark.parametrize("build", [loops.AdamUnderAutocast, loops.Averaged, loops.Sharded])
@pytest.mark.slow
def test_other_builds_pass(build):
    assert check_training(build, batch, **SMALL, micro_batches=[2]).verdict == "passed"


@pytest.mark.parametrize("build", [loops.ByHand, loops.Compressed, loops.CountsInItsClass])
def test_other_reductions_pass(build):
    assert check_training(build, batch, **SMALL, only=["split", "ranks"], micro_batches=[2]).verdict == "passed"


def test_the_reference_trainer_keeps_its_generators():
    def build(setup):
        def loss(model, piece):
            return torch.nn.functional.cross_entropy(model(piece.ids).flatten(0, 1), piece.labels.flatten())

        recipe = reference.Recipe(loss, optimizer=torch.optim.AdamW, micro_batches=setup.micro_batches)
        return reference.make_trainer(loops.transformer(dropout=0.2), recipe)

    assert check_training(build, batch, **SMALL, only="resume").notes == []


@pytest.mark.parametrize(
    ("build", "broken", "message"),
    [
        (
            loops.SumsMicroBatches,
            ["split"],
            r"update 1: the gradient of .*\([\d,]+ times the noise\).*Every gradient is 2\.0 times the baseline's.*"
            r"wrong with 2 micro-batches on 1 rank, right with 1 micro-batch on 2 ranks: look at the accumulation",
        ),
        (loops.SumsUnderAutocast, ["split"], "look at the accumulation"),
        (loops.NeverAveraged, ["split", "ranks"], "between processes.*update 1, rank 1 against rank 0"),
        (loops.LastMicroBatchStaysLocal, ["split", "ranks"], "2 micro-batches on 2 ranks.*reduction meet"),
        (loops.SchedulesByRank, ["split"], "update 2: the optimizer's lr is .*look at the scheduler"),
    ],
)
def test_faults_of_the_step_are_narrowed(build, broken, message):
    found, text = failing(build, only=("split", "ranks"))
    assert found == broken
    assert re.search(f"(?s){message}", text), text


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            loops.LosesScheduler,
            "1 micro-batch on 1 rank, after a restart from update 1, in update 3 .*look at the scheduler",
        ),
        (loops.LosesAverage, "a module's .* is not restored"),
        (loops.RoundsMomentum, "the optimizer's state is not restored: momentum_buffer of"),
        (loops.SavesInTheOrderOfASet, "the optimizer's state is not restored"),
        (loops.SavingResets, "saving changes the run"),
        (loops.ForgetsTheFirstResume, "after a second restart in a row"),
    ],
)
def test_faults_of_the_checkpoint_are_narrowed(build, message):
    found, text = failing(build, only="resume", world_sizes=[1], micro_batches=[1])
    assert found == ["resume"]
    assert re.search(f"(?s){message}", text), text


def test_state_that_only_rank_0_saves():
    def optimize(self):
        mine = list(self.model.parameters())[self.setup.rank :: self.setup.world_size]
        return torch.optim.SGD(mine, lr=0.1, momentum=0.9)

    def step(self, batches):
        self.model.zero_grad()
        Loop.step(self, batches)
        for index, parameter in enumerate(self.model.parameters()):
            torch.distributed.broadcast(parameter.data, index % self.setup.world_size)

    def parts(self):
        return [self.model, self.scheduler, self.optimizer][: 2 if self.setup.rank else 3]

    def load(self, folder):
        for part, state in zip(self.parts(), torch.load(folder / "state.pt"), strict=False):
            part.load_state_dict(state)

    _, text = failing(with_(optimize=optimize, step=step, parts=parts, load=load), only="resume", micro_batches=[1])
    assert "on rank 1 but not on rank 0, the optimizer's state is not restored" in text
    assert "exact with 1 micro-batch on 1 rank" in text


def test_a_fault_of_another_world_size_alone():
    assert failing(loops.RescalesOnAnotherSize, micro_batches=[1])[0] == ["reshard"]


def test_a_fault_that_only_a_plain_baseline_shows():
    clips_more = with_(optimize=lambda self: torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9))
    _, text = failing(clips_more, plain=Loop, **ALONE | {"micro_batches": (1, 2)})
    assert "with 1 micro-batch on 1 rank" in text
    assert "the optimizer's lr is 0.05, not 0.1" in text


def test_a_refused_world_size_and_a_layout_that_does_not_divide_are_warnings():
    def load(self, folder):
        if len(list(folder.iterdir())) != self.setup.world_size:
            raise ValueError("another world size")
        loops.OwnFiles.load(self, folder)

    with pytest.warns(UserWarning) as caught:
        result = check_training(
            type("Refusing", (loops.OwnFiles,), {"load": load}), partial(batch, rows=8), steps=3, only="reshard"
        )
    left_out, refused = (str(warning.message) for warning in caught)
    assert "8 rows" in left_out
    assert left_out.count("on 3 ranks") == 2
    assert re.search("refuses another world size.*ValueError", refused)
    assert "nothing was resharded" in result.properties["reshard"].text


def test_an_accident_in_a_load_is_no_refusal():
    def load(self, folder):
        if len(list(folder.iterdir())) != self.setup.world_size:
            raise NameError("reshard")
        loops.OwnFiles.load(self, folder)

    assert failing(type("Broken", (loops.OwnFiles,), {"load": load}), only="reshard", micro_batches=[1])[0] == [
        "reshard"
    ]


def test_without_a_checkpoint_two_properties_are_left_out():
    build = with_(save=None, load=None)
    with pytest.warns(UserWarning, match="resume and reshard are left out"):
        check_training(build, batch, steps=2, world_sizes=[2], micro_batches=[1])
    with pytest.raises(CannotRun, match="no save and load"):
        check_training(build, batch, steps=2, only="resume")


def test_an_overflow_in_one_layout_alone_is_no_fault():
    with pytest.raises(CannotRun, match="update 1 is skipped in only one"):
        check_training(loops.Overflows, batch, **ALONE)


def test_a_breakdown_on_two_ranks_hides_no_fault_of_the_checkpoint():
    build = partial(type("Both", (loops.LosesScheduler, loops.OneRankFails), {}), how="raises")
    assert failing(build, micro_batches=[1])[0] == ["split", "resume"]


def test_dropout_hides_no_other_fault_and_a_lost_generator_is_a_warning():
    assert failing(type("Both", (loops.Dropout, loops.NeverAveraged), {}), only=["split", "ranks"])[0] == [
        "split",
        "ranks",
    ]
    with pytest.warns(UserWarning, match="loses a global random generator"):
        check_training(loops.Dropout, batch, steps=3, only="resume", world_sizes=[1], micro_batches=[1])


@pytest.mark.parametrize(
    ("how", "message"), [("raises", "ZeroDivisionError"), ("crashes", "exited with code 3"), ("hangs", "hang")]
)
def test_trouble_on_one_rank_is_a_clear_failure(how, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timeout = 4 if how == "hangs" else 120
    found, text = failing(partial(loops.OneRankFails, how=how), micro_batches=[1], timeout=timeout, steps=1)
    assert found == ["split"]
    assert re.search(f"on 2 ranks, step 1, rank 1: .*{message}", text), text
    assert processes_in(tmp_path) == [os.getpid()]


def sgd(rate):
    return with_(optimize=lambda self: torch.optim.SGD(self.model[2].parameters(), lr=rate))


@pytest.mark.parametrize(
    ("build", "draw", "message"),
    [
        (with_(loss=lambda self, piece: Loop.loss(self, piece) * random.SystemRandom().random()), batch, "two equal"),
        (sgd(0.0), batch, "the weights do not move"),
        (sgd(1e-6), batch, "half of one would pass"),
        (with_(loss=lambda self, piece: Loop.loss(self, piece) * torch.nan), batch, "not finite after step 1"),
        (Loop, lambda step: loops.Tokens(*torch.randint(13, (2, 1, 4)).expand(2, 12, 4)), "all pieces .* are equal"),
    ],
)
def test_what_could_not_have_failed_does_not_pass(build, draw, message):
    with pytest.raises(CannotRun, match=message):
        check_training(build, draw, **ALONE)


def test_a_batch_may_keep_a_generator_of_its_own():
    generator = numpy.random.default_rng()
    draw = lambda step: SimpleNamespace(ids=(ids := torch.tensor(generator.integers(13, size=(4, 4)))), labels=ids)  # noqa: E731
    assert check_training(Loop, draw, **ALONE).verdict == "passed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch": lambda step: (torch.ones(4), torch.ones(6))}, "tensors of 4 and 6 rows"),
        ({"batch": lambda step: "text"}, "no tensor that has rows"),
        ({"batch": partial(batch, rows=5), "world_sizes": [2]}, "5 rows cannot be cut.*multiple of 4"),
        ({"batch": lambda: None}, r"batch\(1\) failed: TypeError"),
        ({"build": with_(step=None)}, "no method step"),
        ({"build": with_(weights=None)}, "no method weights"),
        ({"build": with_(load=None)}, "has save and no load"),
        ({"build": with_(weights=lambda self: list(self.model.parameters()))}, "must return a dict"),
        ({"build": lambda setup: 1 / 0}, "baseline cannot train.*ZeroDivisionError"),
        ({"build": "loop"}, "pass a function"),
        ({"only": ["splits"]}, "one of split, ranks"),
        ({"world_sizes": [1000]}, "from 1 to 16"),
        ({"micro_batches": []}, "is empty"),
        ({"steps": 0}, "steps must be"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
def test_bad_usage(change, message):
    with pytest.raises(UsageError, match=message):
        check_training(**{"build": Loop, "batch": batch, **ALONE, **change})


def test_a_model_that_does_not_fit_is_refused_with_the_estimate(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(CannotRun, match=r"needs about 1\.5 GB of memory on 3 ranks, and 0\.0 GB are free"):
        check_training(Loop, batch)


def test_the_manuals_loop_passes_and_fails_as_shown():
    page = (ROOT / "docs" / "training-loops.md").read_text()
    code, *shown = re.search(r"(?s)```python\n(.*?)```.*?```\n(.*?)```.*?```\n(.*?)```", page).groups()
    words = partial(re.sub, r"[-\d.,]*\d|\s+", "")  # the last digits depend on the processor
    printed = []
    exec(code, {"__name__": "manual", "print": printed.append})
    assert words(str(printed[0])) == words(shown[0])
    with pytest.raises(AssertionError) as caught:
        exec(
            code.replace(", self.scheduler]", "]").replace(
                "torch.randn(12, 1)))", "torch.randn(12, 1)), only='resume')"
            ),
            {"__name__": "manual"},
        )
    assert words(shown[1]) in words(str(caught.value))
