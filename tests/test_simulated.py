"""A quick share of what runs on the simulated accelerator. `tox -e simulated` runs it all."""

import contextlib
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.backends.cuda import cudnn_sdp_enabled

from conformance.clauses.subject import trusted
from conformance.compare import expect, tally
from conformance.errors import CannotRun, Inapplicable, RankFailed
from conformance.parts import catalogue
from conformance.parts.named.cases import Fsdp
from conformance.ranks import World, Worlds, devices, hardware, sending
from conformance.ranks.launcher import Placement
from conformance.runner import selection
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings
from conformance.verdict.outcome import Trial
from torchcert import check_model

from .conftest import suite_launcher, write
from .faults.catalogue import DEVICE_FAULTS
from .faults.hunt import first_failure
from .simulated import build

pytestmark = pytest.mark.skipif(not build.has_compiler(), reason="the simulated device needs a C++ compiler")

SIM = Placement("sim")


@pytest.fixture(scope="module", autouse=True)
def workers_have_the_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(build.HERE / "site")  # workers import as this process would
        for name, value in build.variables(cards=2).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def world():
    with contextlib.closing(World(suite_launcher(), SIM)) as world:
        yield world


def call(world, function, size=1, **options):
    return world.run(partial(_call, sending.received(function)), size, **options)


def _call(receive):
    return receive()()


def test_the_device_mixes_with_nothing_but_a_scalar(world):
    def refused():
        here, outcomes = torch.ones(2, device="sim:0"), []
        for other in (torch.ones(2), torch.ones(2, device="sim:1"), torch.tensor(1.0), here):
            outcomes.append(expect.refused("it", partial(torch.add, here, other), RuntimeError))
        return outcomes

    assert call(world, refused) == [[True, True, False, False]]


def test_its_sync_batch_norm_equals_batch_norm_on_the_whole_batch(world):
    def distance():
        whole, found = torch.randn(5, 3, 2, generator=torch.Generator().manual_seed(0)), []
        rows = slice(2) if dist.get_rank() else slice(2, 5)
        for layer, inputs, mine in (
            (nn.BatchNorm1d(3), whole.clone(), rows),
            (nn.SyncBatchNorm(3).to("sim"), whole[rows].to("sim"), slice(None)),
        ):
            output = layer(inputs.requires_grad_())
            output.pow(3).sum().backward()
            found.append([output[mine], inputs.grad[mine], layer.running_mean, layer.running_var])
        return max((plain - synced.cpu()).abs().max().item() for plain, synced in zip(*found, strict=True))

    assert max(call(world, distance, size=2)) < 1e-5


def test_no_simulated_card_counts_as_physical():
    placement, facts = devices.settle(suite_launcher(), Placement("sim", shared=True), 3)
    assert placement == Placement("sim", "simccl", shared=True)
    assert (facts["physical_devices"], facts["simulated_devices"]) == (0, 2)
    with pytest.raises(CannotRun, match="share_devices=True"):
        devices.usable(suite_launcher(), SIM, 3)


def test_the_reference_passes_a_clause_of_each_part():
    ids = ["named.load.in-place", "functional.sparse", "replicate.device-id", "trainer.accumulate"]
    with contextlib.closing(Worlds(suite_launcher(), SIM)) as worlds:
        runner = ClauseRunner(worlds, Settings(placement=SIM, profile="quick", world_sizes=(2,), most_ranks=2))
        for outcome in map(runner.run, catalogue.select(only=ids)):
            assert (outcome.failure, outcome.not_run) == (None, "")
            assert outcome.compared == outcome.cases > 0


@pytest.mark.parametrize("name", ["state-created-on-cpu", "inputs-not-moved", "count-reduced-on-cpu"])
def test_a_device_fault_is_caught(name, tmp_path):
    fault = DEVICE_FAULTS[name]
    outcome = first_failure(fault.plant(tmp_path), [catalogue.CLAUSES[fault.clause]], generated=False, placement=SIM)
    assert "cpu" in outcome.failure.message


def test_fsdp_resumes_where_each_machine_uses_one_of_its_two_cards(monkeypatch):
    """FSDP's global metadata then names the wrong card, and the clause must not depend on that."""
    monkeypatch.setattr(suite_launcher(), "machine", lambda rank: rank)
    with contextlib.closing(Worlds(suite_launcher(), SIM)) as worlds:
        assert call(worlds.of(2), lambda: hardware.current_device().index, size=2) == [0, 0]
        runner = ClauseRunner(worlds, Settings(placement=SIM))
        assert runner.attempt(catalogue.CLAUSES["named.fsdp.resume"], Trial(Fsdp(sharded_state=True), 2)) is None


def test_equal_numbers_on_another_device_are_not_the_same(world):
    with pytest.raises(RankFailed, match="the device of it"):
        call(world, lambda: expect.same("it", torch.tensor(1.0), torch.tensor(1.0, device="sim")))


@pytest.mark.parametrize(("side", "ending"), [(trusted, Inapplicable), (contextlib.nullcontext, RankFailed)])
def test_a_difference_counts_unless_the_judge_does_not_repeat_itself(world, side, ending):
    def differ():
        values = torch.ones(2, device="sim")
        with tally.counting():
            with side():
                values.put_(torch.zeros(2, dtype=torch.long, device="sim"), values.cumsum(0))  # either value may win
            expect.same("it", values, -values)

    with pytest.raises(ending, match="it at"):
        call(world, differ)


def attention_gradient(kernel):
    inputs = torch.linspace(-1, 1, 24).view(1, 2, 3, 4).to("sim").requires_grad_()
    arguments = () if kernel == "flash" else (None, True)
    output = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")(inputs, inputs, inputs, *arguments)[0]
    return torch.autograd.grad(output.square().sum(), inputs)[0]


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_attention_repeats_itself_and_an_operator_that_cannot_is_no_error(world, kernel):
    def attend_twice():
        with tally.counting() as counted, trusted():
            repeats = torch.equal(attention_gradient(kernel), attention_gradient(kernel))
        values = torch.ones(2, device="sim")
        values.put_(torch.zeros(2, dtype=torch.long, device="sim"), values.cumsum(0))
        return repeats, counted.unrepeatable, cudnn_sdp_enabled()

    assert call(world, attend_twice) == [(True, "", False)]


def test_attention_is_left_alone_where_the_user_turns_determinism_off(world):
    def attend_twice():
        torch.use_deterministic_algorithms(False)
        repeats = torch.equal(attention_gradient("flash"), attention_gradient("flash"))
        return repeats, torch.are_deterministic_algorithms_enabled()

    assert call(world, attend_twice) == [(False, False)]


@pytest.mark.parametrize("differs_within", [False, True])
def test_a_judge_that_varies_is_noticed_in_every_case_though_torch_warns_once(world, differs_within):
    def differ():
        with tally.counting():
            with trusted():
                gradient = attention_gradient("cudnn")
                expect.same("it", gradient, -gradient if differs_within else gradient)
            expect.same("it", gradient, -gradient)

    for _ in range(2):
        with pytest.raises(Inapplicable, match="does not repeat itself"):
            call(world, differ)


def test_pytorchs_fused_functional_optimizers_fail_no_core_clause_on_a_card():
    with contextlib.closing(Worlds(suite_launcher(), SIM)) as worlds:
        runner = ClauseRunner(worlds, Settings(impl="torch", placement=SIM))
        outcome = runner.run(catalogue.CLAUSES["functional.isolation"], explain=False)
        assert (outcome.failure, outcome.not_run) == (None, "")

        strict = catalogue.CLAUSES["functional.validation"]
        fused = [case for case in strict.pinned if case.keywords().get("fused")]
        assert [case.algorithm for case in fused] == ["Adam", "AdamW", "Adagrad"]
        for case in fused:
            assert "same device" in runner.judge_with_blame(strict, Trial(case, 1)).message
            assert ClauseRunner(worlds, Settings(placement=SIM)).attempt(strict, Trial(case, 1)) is None


def test_workers_on_the_cpu_see_no_card_and_later_ones_of_their_fork_server_do(world):
    def seen():
        return torch.accelerator.is_available(), torch.accelerator.device_count()

    with contextlib.closing(World(suite_launcher())) as on_cpu:
        assert call(on_cpu, seen) == [(False, 0)]
    assert call(world, seen) == [(True, 2)]


def test_an_implementation_may_need_a_card_to_be_imported_for_a_run_on_cards(tmp_path):
    source = "import torch\nfrom reference import replicate\nassert torch.accelerator.is_available()"
    settings = Settings(impl=str(write(tmp_path / "mine.py", source)), placement=SIM)
    identity, _ = selection.choose(suite_launcher(), settings)
    assert identity["parts"] == ["replicate"]


def test_check_model_leaves_out_a_third_rank_that_has_no_card():
    with pytest.warns(UserWarning, match="World size 3 was left out.*there are 2.*share_devices=True"):
        check_model(
            lambda: nn.Linear(2, 2),
            lambda rank, step: torch.randn(2, 2),
            lambda model, inputs: model(inputs).square().mean(),
            nn.parallel.DistributedDataParallel,
            steps=1,
            device="sim",
        )


def test_ranks_that_spin_are_ended_by_the_timeout(world):
    def spin():
        while True:
            pass

    with pytest.raises(RankFailed, match="hang: no answer after 1 s"):
        call(world, spin, timeout=1, idle_timeout=0.1)


def fail_before_the_judge():
    torch.sim.fail_later()
    with trusted():
        torch.ones(1, device="sim").item()


def fail_last():
    torch.sim.fail_later()


def fail_in_the_judge():
    with trusted():
        torch.sim.fail_later()


@pytest.mark.parametrize(
    ("function", "ending"),
    [(fail_before_the_judge, RankFailed), (fail_last, RankFailed), (fail_in_the_judge, Inapplicable)],
)
def test_a_late_error_goes_to_the_side_that_caused_it_and_costs_the_worker(world, function, ending):
    first = world.run(os.getpid)
    with pytest.raises(ending, match="an earlier kernel failed"):
        call(world, function)
    assert world.run(os.getpid) != first


def test_an_ordinary_error_does_not_cost_the_worker(world):
    first = world.run(os.getpid)
    with pytest.raises(RankFailed):
        world.run(partial(int, "x"))
    assert world.run(os.getpid) == first


def test_after_a_failure_ranks_are_replaced_and_never_leave_their_group(world):
    def fail_with_a_group_that_cannot_be_left():
        dist.destroy_process_group = partial(os._exit, 1)
        raise ValueError(hardware.current_device())

    first = world.run(os.getpid, 2)
    with pytest.raises(RankFailed, match="sim:0"):
        call(world, fail_with_a_group_that_cannot_be_left, size=2)
    assert set(world.run(os.getpid, 2)).isdisjoint(first)


def test_a_shared_card_of_16_gib_holds_at_most_8_workers():
    with contextlib.closing(Worlds(suite_launcher(), Placement("sim", shared=True))) as worlds:
        used = []
        for size in (3, 2, 3, 4):
            used.append(worlds.of(size))
            used[-1].run(int, size)
        assert [world.processes for world in used] == [3, 0, 3, 4]
