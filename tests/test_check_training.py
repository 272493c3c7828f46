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

from . import loops
from .conftest import ROOT, processes_in
from .loops import Loop, batch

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
    check_training(Loop, batch)


@pytest.mark.parametrize("build", [loops.AdamUnderAutocast, loops.Averaged, loops.Sharded])
def test_other_builds_pass(build):
    check_training(build, batch, **SMALL)


@pytest.mark.parametrize("build", [loops.ByHand, loops.Compressed, loops.CountsInItsClass])
def test_other_reductions_pass(build):
    check_training(build, batch, **SMALL, only=["split", "ranks"], micro_batches=[2])


def test_the_reference_trainer_keeps_its_generators():
    def build(setup):
        def loss(model, piece):
            return torch.nn.functional.cross_entropy(model(piece.ids).flatten(0, 1), piece.labels.flatten())

        recipe = reference.Recipe(loss, optimizer=torch.optim.AdamW, micro_batches=setup.micro_batches)
        return reference.make_trainer(loops.transformer(dropout=0.2), recipe)

    check_training(build, batch, **SMALL, only="resume")


@pytest.mark.parametrize(
    ("build", "broken", "message"),
    [
        (
            loops.SumsMicroBatches,
            ["split"],
            r"step 1: \S+ at .*\([\d,]+ times the noise\).*wrong with 2 micro-batches on 1 rank, "
            r"right with 1 micro-batch on 2 ranks: look at the accumulation.*update is 2\.0 times the baseline's",
        ),
        (loops.SumsUnderAutocast, ["split"], "look at the accumulation"),
        (loops.NeverAveraged, ["split", "ranks"], "between processes.*rank 1 against rank 0, step 1"),
        (loops.LastMicroBatchStaysLocal, ["split", "ranks"], "2 micro-batches on 2 ranks.*reduction meet"),
        (loops.SchedulesByRank, ["split"], "step 2: .*steps before are right"),
    ],
)
def test_faults_of_the_step_are_narrowed(build, broken, message):
    found, text = failing(build, only=("split", "ranks"))
    assert found == broken
    assert re.search(f"(?s){message}", text), text


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (loops.LosesScheduler, "1 micro-batch on 1 rank, the run differs only after a resume.*look at the scheduler"),
        (loops.LosesAverage, "wrong as soon as load returns"),
        (loops.RoundsMomentum, "within round-off, but a resume must be exact"),
        (loops.SavesInTheOrderOfASet, "look at the optimizer's state"),
        (loops.SavingResets, "saving changes the run"),
        (loops.ForgetsTheFirstResume, "after a second resume in a row"),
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
    assert "on 2 ranks, the run differs only after a resume" in text
    assert "exact with 1 micro-batch on 1 rank" in text


def test_a_fault_of_another_world_size_alone():
    assert failing(loops.RescalesOnAnotherSize, micro_batches=[1])[0] == ["reshard"]


def test_a_fault_that_only_a_plain_baseline_shows():
    clips_more = with_(optimize=lambda self: torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9))
    _, text = failing(clips_more, plain=Loop, **ALONE)
    assert "with 1 micro-batch on 1 rank" in text
    assert "The update is 0.5 times" in text


def test_a_refused_world_size_and_a_layout_that_does_not_divide_are_warnings():
    with pytest.warns(UserWarning) as caught:
        check_training(loops.OwnFiles, partial(batch, rows=8), steps=3, only="reshard")
    left_out, refused = (str(warning.message) for warning in caught)
    assert "8 rows" in left_out
    assert left_out.count("on 3 ranks") == 2
    assert re.search("refuses another world size.*FileNotFoundError", refused)


def test_without_a_checkpoint_two_properties_are_left_out():
    build = with_(save=None, load=None)
    with pytest.warns(UserWarning, match="resume and reshard are left out"):
        check_training(build, batch, steps=2, world_sizes=[2], micro_batches=[1])
    with pytest.raises(CannotRun, match="no save and load"):
        check_training(build, batch, steps=2, only="resume")


@pytest.mark.parametrize(("build", "cause"), [(loops.Dropout, "as dropout does"), (loops.BatchNorm, "BatchNorm1d")])
def test_what_depends_on_the_split_by_nature_is_named(build, cause):
    with pytest.raises(CannotRun, match=f"^split and reshard cannot be judged: .*{cause}"):
        check_training(build, batch, steps=3, world_sizes=[2], micro_batches=[1])


def test_an_overflow_in_one_layout_alone_is_no_fault():
    with pytest.raises(CannotRun, match="step 1 is skipped in only one"):
        check_training(loops.Overflows, batch, **ALONE)


def test_a_breakdown_on_two_ranks_hides_no_fault_of_the_checkpoint():
    build = partial(type("Both", (loops.LosesScheduler, loops.OneRankFails), {}), how="raises")
    assert failing(build, micro_batches=[1])[0] == ["split", "resume"]


def test_dropout_hides_no_other_fault_and_a_lost_generator_is_a_warning():
    assert failing(type("Both", (loops.Dropout, loops.NeverAveraged), {}), only=["split", "ranks"])[0] == ["ranks"]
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
    check_training(Loop, draw, **ALONE)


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


def test_the_readmes_loop_fails_as_shown_and_passes_once_mended():
    readme = (ROOT / "README.md").read_text()
    code, shown = re.search(r"(?s)```python\n(.*?)```.*?```\n(.*?)```", readme).groups()
    with pytest.raises(AssertionError) as caught:
        exec(code, {"__name__": "readme"})
    words = partial(re.sub, r"[-\d.,]*\d|\s+", "")  # the last digits depend on the processor
    assert words(str(caught.value)) == words(shown)
    with pytest.warns(UserWarning, match="no save and load"):
        exec(code.replace("loss.backward()", "(loss / len(batches)).backward()"), {"__name__": "readme"})
