"""Scripts around the Trainers of transformers and Lightning, and around accelerate: `tox -e scripts`."""

from pathlib import Path

import pytest

from torchcert import UsageError, check_script

from ..conftest import write
from ..training.verdicts import failing, result_of

PRELOADS = {
    "transformers": ["transformers.trainer", "transformers.models.llama.modeling_llama"],
    "lightning": ["lightning"],
    "accelerate": ["accelerate"],
}


@pytest.fixture(autouse=True)
def among_the_scripts(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "scripts")


def check(library, more="", **options):
    command = f"with_{library}.py --batch-size {{batch}} --accumulate {{micro_batches}} --out {{folder}} {more}"
    return result_of(check_script, command, resume="--resume {checkpoint}", preload=PRELOADS[library], **options)


@pytest.mark.parametrize(
    ("library", "options"),
    [
        ("transformers", {"metric": "loss"}),
        ("lightning", {}),
        ("accelerate", {"only": ["ranks", "split", "resume", "data", "crash"]}),
    ],
)
def test_a_correct_script_passes(library, options):
    result = check(library, **options)
    assert result.verdict == "passed", result


@pytest.mark.parametrize(
    ("library", "more", "name", "message"),
    [
        ("transformers", "--ignore-data-skip", "resume", "update 4 trains on the batch of update 1"),
        ("lightning", "--save-every 3", "resume", "update 4 trains on the batch of update 1"),
        ("accelerate", "--forget-the-ranks", "split", "the optimizer's lr is"),
        ("accelerate", "", "reshard", "the optimizer's lr is"),
    ],
)
def test_what_the_libraries_document_is_found(library, more, name, message):
    result = check(library, more, only=name, world_sizes=[2], micro_batches=[1])
    assert failing(result) == [name], result
    assert message in str(result)


@pytest.mark.parametrize("preload", [[], ["safetensors.torch"]])
def test_safetensors_does_not_overwrite_a_file_outside_the_scratch_folder(preload, tmp_path):
    best = write(tmp_path / "best.safetensors", "weeks of training")
    source = "import sys, torch, safetensors.torch\nsafetensors.torch.save_file({'a': torch.ones(1)}, sys.argv[1])"
    with pytest.raises(UsageError, match="would overwrite or remove"):
        check_script(str(write(tmp_path / "save.py", source)), str(best), preload=preload)
    assert best.read_text() == "weeks of training"
