"""What the reference promises beyond the clauses."""

import collections
import contextlib
import copy
import doctest
import io
import sys
from types import MappingProxyType, SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
from torch import nn

import reference
from conformance.ranks import run_on_ranks
from reference.containers import map_tensors

from ..conftest import ROOT, run


def test_importing_it_needs_torch_alone_and_changes_nothing_there(tmp_path):
    script = """
import sys, torch
from torch.distributed.optim.utils import functional_optim_map
watched = [torch.optim.Optimizer, torch.optim.SGD, torch.nn.Module, torch.nn.parallel.DistributedDataParallel]
look = lambda: ([dict(vars(cls)) for cls in watched], dict(functional_optim_map), torch.get_rng_state().tolist())
before = look()
sys.modules.update(dict.fromkeys(["conformance", "properties", "pytest", "hypothesis", "cloudpickle"]))
import reference
assert look() == before
"""
    result = run([sys.executable, "-c", script], tmp_path)
    assert result.code == 0, result.output


def test_tensors_are_reached_in_any_container():
    class Output(dict):
        update = None

    batch = [Output(a=torch.ones(1)), MappingProxyType({"b": SimpleNamespace(c=[torch.ones(1)], d="text")}), torch.relu]
    first, second, function = map_tensors(torch.neg, batch)
    assert (type(first), first["a"], second["b"].c[0], second["b"].d, function) == (Output, -1, -1, "text", torch.relu)
    assert batch[0]["a"] == batch[1]["b"].c[0] == 1


def test_adam_by_hand():
    weight = torch.tensor([1.0])
    reference.as_functional_optim(torch.optim.Adam, lr=0.1, eps=0.0).step_param(weight, torch.tensor([5.0]))
    assert weight.item() == pytest.approx(0.9)  # the first step is lr, whatever the gradient's size


def test_the_oracle_by_hand():
    model = nn.ParameterDict({name: torch.ones(1) for name in ("both", "one", "none")})
    Batch = collections.namedtuple("Batch", "inputs")
    batches = [Batch({"both": torch.tensor(2.0), "one": torch.tensor(6.0)}), Batch({"both": torch.tensor(4.0)})]
    means = reference.mean_gradients(model, batches, lambda m, b: sum(m[name] * x for name, x in b.inputs.items()))
    assert {name: None if mean is None else mean.item() for name, mean in means.items()} == {
        "both": 3.0,
        "one": 3.0,
        "none": None,
    }
    assert means["both"].dtype == torch.float64
    assert (model["both"].grad, model["both"].dtype) == (None, torch.float32)
    with pytest.raises(ValueError, match="one batch for each rank"):
        reference.mean_gradients(model, [], None)


def test_the_oracle_of_the_suite_agrees_with_ddp():
    def distances():
        import torch.distributed as dist

        from conformance.clauses.subject import Subject
        from conformance.parts.replicate import judge, oracle
        from conformance.parts.replicate.cases import Block, Training
        from conformance.parts.replicate.operations import Evaluate, Train
        from conformance.parts.replicate.side import Side

        subject = Subject(reference, torch.device("cpu"), dist.get_rank(), 3)
        blocks = [Block(kind) for kind in ("attention", "embedding", "dropout", "conv")]
        case = Training(blocks=blocks, ops=[Train(), Train(in_eval=True, before="keep"), Evaluate(), Train()])
        ddp = Side(subject, case)
        judge.run_case(ddp)
        return [
            (record.parameters[name][1] - exact).abs().max().item()
            for record, gradients in zip(ddp.records, oracle.gradients(subject, case), strict=True)
            for name, exact in gradients.items()
            if exact is not None
        ]

    found = run_on_ranks(distances, 3)[0]
    assert len(found) == 4 * 8
    assert 0 < max(found) < 1e-6


def test_a_refusal_names_the_parameter_both_values_and_the_remedy():
    optimizer = reference.NamedOptimizer({"head.weight": nn.Parameter(torch.ones(2, 3))}, torch.optim.Adam)
    optimizer.init_state()
    checkpoint = optimizer.state_dict()
    checkpoint["state"]["head.weight"]["exp_avg"] = torch.ones(3)
    with pytest.raises(ValueError, match=r"'head.weight'.*\[3\].*\[2, 3\].*load it into"):
        optimizer.load_state_dict(checkpoint)
    checkpoint["state"]["head.weight"]["exp_avg"] = torch.ones(2, 3, device="meta")
    with pytest.raises(ValueError, match="meta device"):
        optimizer.load_state_dict(checkpoint)
    with pytest.raises(ValueError, match="lacks"):
        optimizer.load_state_dict({"state": {}})


def test_what_cannot_be_keyed_by_name_is_refused():
    weight = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match="two parameters are named"):
        reference.NamedOptimizer([("w", weight), ("w", nn.Parameter(torch.ones(1)))], torch.optim.SGD)
    optimizer = reference.NamedOptimizer({"w": weight}, torch.optim.SGD)
    optimizer.state["count"] = 3
    with pytest.raises(ValueError, match="'count'"):
        optimizer.state_dict()


def test_the_examples_in_the_manual_run():
    blocks = (ROOT / "docs" / "oracle.md").read_text().split("```python\n")[1:]
    assert len(blocks) >= 2
    for block in blocks:
        exec(block.partition("```")[0], {})


def test_tensors_within_a_list_of_state_go_to_the_parameters_device():
    weight = torch.nn.Parameter(torch.ones(2, device="meta"))
    optimizer = reference.NamedOptimizer({"w": weight}, torch.optim.SGD)
    optimizer.state[weight] = {"history": []}
    optimizer.load_state_dict({"state": {"w": {"history": [torch.ones(2), 3]}}, "param_groups": []})
    tensor, number = optimizer.state[weight]["history"]
    assert (tensor.device.type, number) == ("meta", 3)


def stepped_adam():
    weights = {name: nn.Parameter(torch.ones(2)) for name in "ab"}
    optimizer = reference.NamedOptimizer(weights, torch.optim.Adam)
    optimizer.init_state()
    return optimizer


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        ("ckpt.pt", "not a str: read the file with torch.load"),
        (ROOT / "ckpt.pt", "torch.load"),
        (None, "must be a dict, not a NoneType"),
        ({"state": [], "param_groups": []}, "'state' must be a dict"),
        ({"state": {"a": torch.ones(2)}, "param_groups": []}, "the state of 'a' must be a dict"),
        ({"state": {}, "param_groups": {"params": ["a"]}}, "'param_groups' must be a list"),
        ({"state": {}, "param_groups": [["a"]]}, "group 0 of the checkpoint must be a dict"),
        ({"state": {}, "param_groups": [{"lr": 1}]}, "'params' of group 0 must be a list"),
        ({"state": {}, "param_groups": [{"params": "ab"}]}, "'params' of group 0 must be a list"),
    ],
)
def test_what_is_no_checkpoint_is_named(checkpoint, cause):
    with pytest.raises(TypeError, match=cause):
        stepped_adam().load_state_dict(checkpoint)


@pytest.mark.parametrize(
    ("given", "held"),
    [
        (nn.Linear(2, 2), "Linear"),
        (list(nn.Linear(2, 2).parameters()), "Parameter"),
        ({"a": 1.0}, "float"),
        ([("a",)], "str"),
    ],
)
def test_parameters_without_names_are_named(given, held):
    with pytest.raises(TypeError, match=rf"holds a {held}: pass model.named_parameters\(\)"):
        reference.NamedOptimizer(given, torch.optim.SGD)


def test_state_of_no_parameter_is_refused_and_not_left_out():
    optimizer = stepped_adam()
    optimizer.state["global"] = {"step": 3}
    with pytest.raises(ValueError, match="keeps state under 'global'"):
        optimizer.state_dict()


@pytest.mark.parametrize(
    ("saved", "live", "loads"),
    [
        *((saved, torch.float32, False) for saved in (torch.uint8, torch.int8, torch.bool, torch.complex64)),
        *((saved, torch.uint8, False) for saved in (torch.float32, torch.int8)),
        *((saved, torch.float32, True) for saved in (torch.float64, torch.bfloat16, torch.int64)),
        (torch.uint8, torch.uint8, True),
        (torch.int16, torch.int64, True),
        (torch.complex64, torch.int64, False),
        (torch.complex128, torch.complex64, True),
    ],
)
def test_quantised_state_loads_only_into_its_own_kind(saved, live, loads):
    optimizer = stepped_adam()
    first, second = optimizer.state.values()
    second["exp_avg"] = second["exp_avg"].to(live)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["state"]["a"]["exp_avg"] = torch.ones(2)
    checkpoint["state"]["b"]["exp_avg"] = torch.ones(2, dtype=saved)
    with contextlib.nullcontext() if loads else pytest.raises(ValueError, match=f"'exp_avg' of 'b' is {saved}"):
        optimizer.load_state_dict(checkpoint)
    assert first["exp_avg"].tolist() == second["exp_avg"].tolist() == [loads, loads]
    assert second["exp_avg"].dtype == live


@pytest.mark.parametrize("nested", [False, True])
def test_fsdp_with_original_parameters_saves_each_moment_on_the_cpu(nested):
    def states():
        from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp

        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
        model = copy.deepcopy(plain)
        if nested:
            model[1] = Fsdp(model[1], device_id=torch.device("cpu"), use_orig_params=True)
        model = Fsdp(model, device_id=torch.device("cpu"), use_orig_params=True)
        named = reference.NamedOptimizer(model.named_parameters(), torch.optim.Adam, module=model)
        judge = torch.optim.Adam(plain.parameters())
        for module, optimizer in ((model, named), (plain, judge)):
            module(torch.ones(2, 3)).square().sum().backward()
            optimizer.step()
        settings = copy.deepcopy(Fsdp.get_state_dict_type(model))
        expected = {name: judge.state[param] for name, param in plain.named_parameters()}
        torch.testing.assert_close(named.state_dict()["state"], expected)
        return settings == Fsdp.get_state_dict_type(model)

    assert run_on_ranks(states) == [True, True]


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_options_and_state_from_numpy_come_back_through_a_file():
    def build(rate):
        optimizer = reference.NamedOptimizer(nn.Linear(1, 1).named_parameters(), torch.optim.Adam, lr=rate)
        optimizer.init_state()
        for state in optimizer.state.values():
            state["history"] = collections.deque([rate], maxlen=2)
        return optimizer

    checkpoint = through_a_file(build(numpy.float32(0.5)).state_dict())
    assert checkpoint["param_groups"][0]["lr"] == 0.5
    resumed = build(0.1)
    resumed.load_state_dict(checkpoint)
    assert repr(resumed.param_groups[0]["lr"]) == repr(numpy.float32(0.5))
    assert [list(state["history"]) for state in resumed.state.values()] == [[0.5], [0.5]]


class Counting(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"count": 3}


class Nested(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.inner = torch.optim.Adagrad(self.param_groups[0]["params"])


@pytest.mark.parametrize(("optimizer", "cause"), [(Counting, r"adds \['count'\]"), (Nested, "Nested.inner is an")])
def test_state_that_a_named_checkpoint_would_lose_is_refused(optimizer, cause):
    with pytest.raises(ValueError, match=cause):
        reference.NamedOptimizer(nn.Linear(1, 1).named_parameters(), optimizer).state_dict()


def test_a_generator_that_was_used_up_is_refused():
    model = nn.Linear(1, 1)
    used = model.parameters()
    list(used)
    with pytest.raises(ValueError, match="used up"):
        reference.NamedOptimizer(model.named_parameters(), torch.optim.SGD, [{"params": used}])
    with pytest.raises(ValueError, match="used up"):
        reference.replicate(model, ignored_modules=used)
    with pytest.raises(ValueError, match="used up"):
        reference.mean_gradients(model, used, None)


def test_the_oracle_refuses_a_loss_of_another_model():
    model = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="reaches no trainable parameter"):
        reference.mean_gradients(model, [torch.ones(1)], lambda _, batch: model(batch.float()).sum())


CHANGES = {
    "'0.weight' was unfrozen": lambda model: model[0].requires_grad_(True),
    "'1.weight' was cast or moved": lambda model: model.double().float(),
    "'1.bias' was added or replaced": lambda model: setattr(model[1], "bias", nn.Parameter(torch.ones(1))),
    "'1.bias' was frozen or removed": lambda model: model[1].bias.requires_grad_(False),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_replicate_refuses_a_change_that_ddp_would_miss_until_it_is_reset(cause):
    def gradients():
        model = reference.replicate(nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1)))
        batch = torch.full((1,), 1.0 + torch.distributed.get_rank())
        model(batch).backward()
        CHANGES[cause](model)
        with pytest.raises(RuntimeError, match=cause):
            model(batch)
        reference.replicate.state(model).reset()
        model.zero_grad()
        model(batch).backward()
        return [parameter.grad.item() for parameter in model.parameters() if parameter.requires_grad]

    first, second = run_on_ranks(gradients)
    assert first == second != []


@pytest.mark.parametrize("name", [name for name in reference.__all__ if callable(getattr(reference, name))])
def test_the_examples_of_what_it_exports_run(name, one_rank):
    runner = doctest.DocTestRunner()
    with mock.patch.dict(reference.functional_optim_map):
        for example in doctest.DocTestFinder(recurse=False).find(getattr(reference, name), name, globs={}):
            runner.run(example)
    assert (runner.failures, runner.tries > 0) == (0, True)
