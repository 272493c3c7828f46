"""The bundled adapters, their survey, and the adapter that the manual shows."""

import importlib.util
import json
import os
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from conformance.errors import CannotRun
from conformance.loading.implementation import ADAPTERS, PARTS, bundled
from conformance.ranks import hardware
from conformance.verdict import known_failures
from reference import Recipe

from . import survey_implementations as survey
from .conftest import ROOT, write

EXAMPLE = ROOT / "examples" / "my_trainer.py"


def test_the_documented_trainer_passes_the_core(certify):
    result = certify(f"--impl={EXAMPLE}", "--profile=quick", "--level=core")
    assert result.certificate["parts"] == ["trainer"]
    assert {clause["status"] for clause in result.clauses.values()} == {"passed"}, result.output
    assert result.code == 0


def test_the_manual_shows_that_trainer():
    code = EXAMPLE.read_text().partition("\n\n")[2]
    assert f"```python\n{code}```" in (ROOT / "docs" / "adapters.md").read_text()


@pytest.mark.parametrize("name", sorted(bundled().keys() - {"reference"}))
def test_each_adapter_has_its_known_failures_and_its_row(name):
    assert (ADAPTERS / "known_failures" / f"{name}.toml").exists()
    assert f"`{name}`" in (ROOT / "docs" / "implementations.md").read_text().partition("\n## ")[0]


def test_the_matrix_leads_with_silent_failures_and_shows_blocked_clauses():
    def clause(name, status, harm=None):
        return {"id": name, "part": "trainer", "level": "strict", "status": status, "failure": {"harm": harm}}

    harms = {"c": "not-offered", "d": "raises", "e": "lost-state", "f": "wrong-numbers"}
    clauses = [clause("a", "passed"), clause("b", "not-run")]
    clauses += [clause(name, "known-failure", harm) for name, harm in harms.items()]
    assert survey.part_table("trainer", {"mine": {"parts": ["trainer"], "clauses": clauses}}).splitlines()[2:] == [
        "| `f` | strict | **wrong** |",
        "| `e` | strict | **lost** |",
        "| `d` | strict | raises |",
        "| `c` | strict | not offered |",
        "| `a` | strict | pass |",
        "| `b` | strict | blocked |",
        "| passed |  | 1 of 6 |",
    ]


def listed(name, part, **notes):
    clause = {"id": name, "part": part, "level": "strict", "status": "known-failure"}
    clause["failure"] = {"harm": "wrong-numbers"}
    for key, value in notes.items():
        clause[f"known_failure_{key}"] = value
    return clause


@pytest.mark.parametrize("part", PARTS)
def test_the_matrix_tells_a_defect_from_what_is_none_and_links_its_report(part):
    clauses = [
        listed("a", part, category="defect", upstream="https://tracker.example/1"),
        listed("b", part),
        listed("c", part, category="not-offered"),
        listed("d", part, category="by-design"),
        listed("e", part, category="set-up"),
    ]
    defect = "**wrong**" if part == "trainer" else "**fail**"
    assert survey.part_table(part, {"mine": {"parts": [part], "clauses": clauses}}).splitlines()[2:] == [
        f"| `a` | strict | [{defect}](https://tracker.example/1) |",
        f"| `b` | strict | {defect} |",
        "| `c` | strict | not offered |",
        "| `d` | strict | by design |",
        "| `e` | strict | our set-up |",
        "| passed |  | 0 of 5 |",
    ]


def test_the_matrix_tells_a_refusal_from_a_pass():
    def clause(name, status="passed", **counts):
        return {"id": name, "part": "trainer", "level": "strict", "status": status, "cases": 20, **counts}

    clauses = [
        clause("a", refused=3, refused_its_point=1),
        clause("b", refused=3, refused_its_point=0),  # it refused something else, such as a scalar parameter
        clause("c", "not-run", refused=3, refused_its_point=3),
        listed("d", "trainer", category="by-design") | {"refused": 3, "refused_its_point": 3},
    ]
    assert survey.part_table("trainer", {"mine": {"parts": ["trainer"], "clauses": clauses}}).splitlines()[2:] == [
        "| `a` | strict | refuses 3 of 20 |",
        "| `b` | strict | pass |",
        "| `c` | strict | blocked |",
        "| `d` | strict | by design |",
        "| passed |  | 2 of 4 |",
    ]


@pytest.mark.parametrize("path", sorted((ADAPTERS / "known_failures").glob("*.toml")), ids=lambda path: path.stem)
def test_each_bundled_known_failure_says_whether_it_is_a_defect(path):
    entries = known_failures.read_all(path, torch.__version__)
    assert [clause for clause, entry in entries.items() if not entry.category] == []


def test_the_findings_name_each_script_and_no_other():
    page = (ROOT / "docs" / "implementations.md").read_text()
    scripts = {path.name for path in (ROOT / "examples" / "defects").glob("*.py")}
    assert set(re.findall(r"\.\./examples/defects/(\w+\.py)", page)) == scripts


@pytest.fixture
def surveyed(monkeypatch, tmp_path):
    """Runs the survey with made-up certificates. Returns the names that it certified, and the page."""
    page = write(tmp_path / "page.md", f"{survey.BEGIN}old\n{survey.END}")

    def run(*names, verdict="certified"):
        certified = []

        def certify(name, folder, jobs):
            certified.append(name)
            found = {"format": 1, "verdict": verdict, "implementation": {"name": name}, "clauses": []}
            found |= {"level": "strict", "parts": list(PARTS), "unclaimed_parts": [], "profile": "certify"}
            write(folder / "certificate.json", json.dumps(found | {"versions": {"torch": "2"}, "device": "cpu"}))

        monkeypatch.setattr(survey, "certify", certify)
        survey.main([f"--reports={tmp_path}", f"--page={page}", *names])
        return certified, page.read_text()

    return run


def test_a_survey_of_some_names_writes_the_matrix_only_with_all_certificates(surveyed):
    *others, last = survey.names()
    certified, page = surveyed(*others)
    assert certified == others and "old" in page
    certified, page = surveyed(last)
    assert certified == [last] and "old" not in page


def test_a_survey_reuses_good_certificates_and_makes_an_interrupted_one_again(surveyed):
    surveyed("fabric")
    with pytest.raises(SystemExit, match="incomplete"):
        surveyed("megatron", verdict="incomplete")
    certified, _ = surveyed("--reuse", "fabric", "megatron")
    assert certified == ["megatron"]


def test_a_survey_of_some_names_fails_for_a_bad_verdict_or_name(surveyed):
    with pytest.raises(SystemExit, match=r"^fabric: its verdict is failed[^\n]*$"):
        surveyed("fabric", verdict="failed")
    with pytest.raises(SystemExit, match=r"^2$"):
        surveyed("fabrik")


CPU, SECOND_CARD = torch.device("cpu"), torch.device("cuda", 1)
LIBRARIES = {
    "accelerate": ["accelerate", "accelerate.state"],
    "deepspeed": ["deepspeed", "deepspeed.utils", "deepspeed.comm.torch"],
    "fabric": ["lightning_fabric", "lightning_fabric.plugins", "lightning_fabric.strategies"],
    "megatron": ["megatron", "megatron.core", "megatron.core.distributed", "megatron.core.transformer"],
}


@pytest.fixture
def adapter(monkeypatch):
    """Imports an adapter afresh, with mocks for its library, in a worker of 4 on a machine that claims to have GPUs."""
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "3"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: SECOND_CARD.index)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)

    def load(name, device=CPU):
        monkeypatch.setattr(hardware, "current_device", lambda: device)
        for library in LIBRARIES.get(name, ()):
            monkeypatch.setitem(sys.modules, library, mock.MagicMock())
        spec = importlib.util.find_spec(bundled()[name])
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


def recipe(device=CPU, **fields):
    return Recipe(loss=mock.Mock(), optimizer=mock.Mock(), device=device, **fields)


def deepspeed_on(adapter, device):
    module = adapter("deepspeed", device)
    module.deepspeed.get_accelerator().device_name.return_value = os.environ.get("DS_ACCELERATOR", "cuda")
    module.deepspeed.initialize.return_value = [mock.Mock()]
    return module


@pytest.mark.parametrize(("device", "local_rank"), [(CPU, "3"), (SECOND_CARD, "1")])
def test_deepspeed_takes_the_device_of_the_run(adapter, device, local_rank):
    deepspeed_on(adapter, device).make_trainer(nn.Linear(1, 1), recipe(device))
    assert (os.environ["DS_ACCELERATOR"], os.environ["LOCAL_RANK"]) == (device.type, local_rank)


def test_deepspeed_is_not_blamed_if_it_was_preloaded_for_another_device(adapter):
    with pytest.raises(CannotRun, match="set DS_ACCELERATOR=cuda"):
        deepspeed_on(adapter, CPU).make_trainer(nn.Linear(1, 1), recipe(SECOND_CARD))


@pytest.mark.parametrize(("device", "buffers"), [(CPU, CPU), (SECOND_CARD, SECOND_CARD.index)])
def test_megatron_puts_its_buffers_on_the_device_of_the_recipe(adapter, device, buffers):
    module = adapter("megatron", device)
    module.DistributedDataParallel.side_effect = lambda *_: mock.Mock(buffers_on=torch.cuda.current_device())
    trainer = module.make_trainer(mock.MagicMock(), recipe(device))
    assert trainer.wrapped.buffers_on == buffers
    assert torch.cuda.current_device() == SECOND_CARD.index


@pytest.mark.parametrize("device", [CPU, SECOND_CARD])
def test_fabric_takes_the_device_of_the_recipe(adapter, device):
    module = adapter("fabric", device)
    module.Fabric().setup.return_value = (mock.Mock(), mock.Mock())
    module.make_trainer(nn.Linear(1, 1), recipe(device))
    assert module.DDPStrategy.call_args.kwargs["parallel_devices"] == [device] * 4
    assert module.Fabric.call_args.kwargs["accelerator"] == device.type
    assert "devices" not in module.Fabric.call_args.kwargs


def test_accelerate_is_told_that_the_ranks_share_one_batch(adapter):
    module = adapter("accelerate")
    module.Accelerator().prepare.return_value = (mock.Mock(), mock.Mock(), None)
    module.make_trainer(nn.Linear(1, 1), recipe())
    module.DataLoaderConfiguration.assert_called_once_with(split_batches=True)
    assert module.Accelerator.call_args.kwargs["dataloader_config"] is module.DataLoaderConfiguration()


def test_fsdp2_does_not_offer_unused_parameters_where_torch_has_no_switch(adapter):
    module = adapter("torch-fsdp2")
    module.fully_shard = lambda model, **_: model
    module.Trainer(nn.Linear(1, 1), recipe(), mesh=None)
    with pytest.raises(NotImplementedError, match="set_reduce_scatter_unused_params"):
        module.Trainer(nn.Linear(1, 1), recipe(unused=True), mesh=None)


@pytest.mark.parametrize("fields", [{"options": {"fused": True}}, {"groups": [{"params": ["bias"], "fused": True}]}])
def test_fsdp2_says_before_the_first_step_that_a_fused_optimizer_is_not_offered(adapter, fields):
    module = adapter("torch-fsdp2")
    module.DTensor = mock.Mock(from_local=lambda tensor, mesh: tensor)
    fused = recipe(**fields)
    fused.optimizer.return_value.step.side_effect = NotImplementedError("no sharding strategy")
    with pytest.raises(NotImplementedError, match="no sharding strategy"):
        module.Trainer(nn.Linear(1, 1), fused, mesh=None)


def test_replicate_with_fsdp_is_told_of_unused_parameters(adapter):
    module = adapter("torch-fsdp")
    module.replicate_with_fsdp = lambda model, **_: model
    model = nn.Linear(1, 1)
    with pytest.raises(NotImplementedError):
        module.replicate(model, device_mesh=mock.Mock(), find_unused_parameters=True)
    model.set_reduce_scatter_unused_params = mock.Mock()
    module.replicate(model, device_mesh=mock.Mock())
    module.replicate(model, device_mesh=mock.Mock(), find_unused_parameters=True)
    model.set_reduce_scatter_unused_params.assert_called_once_with(True)


def test_replicate_with_fsdp_is_reset_only_after_a_forward_that_raised(adapter):
    module = adapter("torch-fsdp")
    module.replicate_with_fsdp = lambda model, **_: model
    model = nn.Linear(1, 1)
    model.reset_iter_state = mock.Mock()
    module.replicate(model, device_mesh=mock.Mock())
    model(torch.ones(1))
    with pytest.raises(TypeError):
        model("no tensor")
    model.reset_iter_state.assert_called_once_with()
