"""Model parallelism, in a few small checks. `tox -e loops` has all kinds with all options."""

import re
from functools import partial

import pytest

from torchcert import check_training

from ..conftest import ROOT
from . import parallel_loops as loops
from .verdicts import failing, result_of

SMALL = {"world_sizes": [2], "micro_batches": [1], "steps": 2}


def check(kind, options, fault="", **settings):
    plain = partial(loops.Plain, **{key: one for key, one in options.items() if key not in ("sp", "tp", "schedule")})
    return result_of(check_training, partial(kind, fault=fault, **options), loops.batch, plain=plain, **settings)


@pytest.mark.parametrize(
    ("kind", "options"), [(loops.Pipeline, {"tied": True}), (loops.ExpertParallel, {"experts": True})]
)
def test_correct_loops_pass(kind, options):
    result = check(kind, options, only=["split", "ranks"], **SMALL)
    assert result.verdict == "passed", result


@pytest.mark.parametrize(
    "fault", ["other_masks", "stage_clip", "experts_unscaled", "gather_without_gradient", "local_mask"]
)
def test_a_known_mistake_is_caught_where_it_begins(fault):
    kind, options, name, origin = loops.FAULTS[fault]
    result = check(kind, options, fault, only=name, **SMALL)
    assert (failing(result), result.properties[name].origin) == ([name], origin), result


class LosesAShardOfMomentum(loops.TensorParallel):
    def load(self, folder):
        super().load(folder)
        if self.setup.rank == 1:
            self.optimizer.state[self.model.embed.weight]["momentum_buffer"].to_local().zero_()


@pytest.mark.parametrize(("kind", "stage"), [(loops.TensorParallel, ""), (LosesAShardOfMomentum, "state")])
def test_state_that_comes_back_with_other_placements_is_judged_as_a_whole(kind, stage):
    """The momentum of a row-wise embedding is replicated, and sharded after a load."""
    found = check(kind, {}, only="resume", **SMALL).properties["resume"]
    assert (found.status, found.stage) == ("fails" if stage else "holds", stage), found


def test_a_loop_that_does_not_say_so_is_not_accused():
    silent = type("Silent", (loops.Pipeline,), {"data_share": None})
    result = check(silent, {}, only=["split", "ranks"], **SMALL)
    assert result.verdict == "incomplete"
    assert "data_share" in result.properties["split"].text


def test_the_manuals_example_passes_and_fails_as_shown():
    page = (ROOT / "docs" / "model-parallelism.md").read_text()
    code, shown = re.search(r"(?s)```python\n(.*?)```.*?```\n(.*?)```", page).groups()
    assert "result = check_training(" in code
    names = {"__name__": "manual"}
    exec(code, names)
    assert names["result"].verdict == "passed"
    assert "one rank is left out" in str(names["result"])
    with pytest.raises(AssertionError) as caught:
        exec(re.sub(r".*all_reduce.*\n", "", code), {"__name__": "manual"})
    assert shown.splitlines()[1].strip() in str(caught.value)
