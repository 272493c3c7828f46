"""Each planted device fault is caught on the device that TORCHCERT_DEVICE names."""

import os

import pytest

from conformance.parts import catalogue
from conformance.ranks import devices
from conformance.ranks.launcher import Placement
from conformance.runner.settings import LARGEST_NEEDED

from ..conftest import suite_launcher
from ..faults.catalogue import DEVICE_FAULTS
from ..faults.hunt import first_failure


@pytest.fixture(scope="module")
def placement():
    return devices.usable(suite_launcher(), Placement(os.environ["TORCHCERT_DEVICE"], shared=True), LARGEST_NEEDED)


@pytest.mark.parametrize("name", DEVICE_FAULTS)
def test_caught(name, placement, tmp_path):
    if name == "count-reduced-on-cpu" and placement.backend == "gloo":
        pytest.skip("the ranks fell back to gloo, which takes tensors on the CPU too")
    fault = DEVICE_FAULTS[name]
    outcome = first_failure(fault.plant(tmp_path), [catalogue.CLAUSES[fault.clause]], placement=placement)
    assert outcome
    print(f"case {outcome.cases}: {outcome.failure.message}")
    assert outcome.failure.kind in ("mismatch", "error")
