"""All loops of the tests with the default settings, and every kind of model parallelism: `tox -e loops`."""

from functools import partial

import pytest
import torch

from torchcert import check_training

from .. import loops
from ..training import hidden_faults, parallel_loops
from ..training.parallel_loops import ContextParallel, ExpertParallel, Pipeline, TensorParallel
from ..training.test_hidden_faults import CORRECT, FAULTY
from ..training.test_parallel import check
from ..training.verdicts import failing, result_of
from . import other_loops

KINDS = {
    "tensor": (TensorParallel, {}, [2, 3]),
    "sequence": (TensorParallel, {"sp": True, "bias": True}, [2]),
    "fsdp2-and-tensor": (TensorParallel, {"sp": True, "tp": 2}, [2, 4]),
    "gpipe": (Pipeline, {}, [2, 3]),
    "1f1b": (Pipeline, {"schedule": "1F1B", "tied": True}, [2]),
    "experts": (ExpertParallel, {"experts": True}, [2, 3]),
    "context": (ContextParallel, {}, [2, 3]),
}


@pytest.mark.parametrize(("build", "name"), [(one[0], one[2]) for one in FAULTY])
def test_the_defaults_catch_it(build, name):
    assert name in failing(result_of(check_training, build, hidden_faults.batch))


@pytest.mark.parametrize("build", [one[0] for one in CORRECT])
def test_the_defaults_pass_it(build):
    result = result_of(check_training, build, hidden_faults.batch)
    assert result.verdict == "passed", result


@pytest.mark.parametrize(
    "more", [{}, {"dropout": 0.1, "opt": "adamw", "bf16": True}], ids=["sgd", "dropout-adamw-bf16"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_correct_parallel_loop_passes(kind, more):
    loop, options, sizes = KINDS[kind]
    result = check(loop, options | more, world_sizes=sizes, micro_batches=[2], steps=3)
    assert result.verdict == "passed", result


@pytest.mark.parametrize("build", other_loops.ALL)
def test_a_loop_on_other_parts_of_torch_passes(build):
    result = result_of(check_training, build, loops.batch, micro_batches=[2], steps=4)
    assert result.verdict == "passed", result


@pytest.mark.parametrize("fault", parallel_loops.FAULTS)
def test_a_known_mistake_is_caught_where_it_begins(fault):
    loop, options, name, origin = parallel_loops.FAULTS[fault]
    result = check(loop, options | {"opt": "adamw"}, fault, only=name, world_sizes=[2], micro_batches=[1], steps=2)
    assert (failing(result), result.properties[name].origin) == ([name], origin), result


def test_a_replicated_dtensor_that_drifts_is_seen_though_weights_gathers_it():
    class Drifting(TensorParallel):
        def step(self, batches):
            super().step(batches)
            self.model.norm.weight.data.to_local().add_(1e-6 * self.setup.rank)

        def weights(self):
            return {
                name: getattr(one, "full_tensor", partial(torch.clone, one))()
                for name, one in super().weights().items()
            }

    assert failing(check(Drifting, {"sp": True}, only="ranks", world_sizes=[2], micro_batches=[1], steps=1)) == [
        "ranks"
    ]
