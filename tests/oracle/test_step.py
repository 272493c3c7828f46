"""The reference trainer's step: it trains all that it is asked to, or raises on all ranks."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import reference
from conformance.ranks import run_on_ranks

from ..conftest import run
from .trainers import ONES, flat_weights, line, squared_output, trainer, weight

pytestmark = pytest.mark.usefixtures("one_rank")


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))


def test_items_weigh_the_same_by_hand():
    def train():
        one = line(count=len)
        one.step([torch.full((1, 1), 5.0) if dist.get_rank() else torch.ones(3, 1)])
        return weight(one)

    assert run_on_ranks(train) == [1.0, 1.0]  # the gradient is -2 mean(1, 1, 1, 5)


@pytest.mark.parametrize("names", [lambda: iter(["weight"]), lambda: "weight", lambda: {"weight"}])
def test_names_in_any_form_are_trained_by_every_trainer_of_the_recipe(names):
    recipe = reference.Recipe(squared_output, groups=(group for group in [{"params": names()}]))
    for _ in range(2):
        one = reference.make_trainer(nn.Linear(4, 1), recipe)
        before = flat_weights(one)
        one.step(iter(ONES))
        assert [old != new for old, new in zip(before, flat_weights(one), strict=True)] == [True] * 4 + [False]


def test_a_scheduler_changes_neither_the_recipe_nor_another_group():
    rate = torch.tensor(0.5)
    one = trainer(
        options={"lr": rate},
        groups=[{"params": "weight"}, {"params": "bias"}],
        scheduler=lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda _: 0.5, lambda _: 0.25]),
    )
    assert [group["lr"] for group in one.optimizer.param_groups] == [0.25, 0.125]
    assert rate == one.recipe.options["lr"] == 0.5


def test_a_scheduler_that_needs_a_metric_is_left_to_the_caller():
    one = line(scheduler=lr_scheduler.ReduceLROnPlateau)
    one.step([torch.ones(1, 1)])
    assert (weight(one), one.scheduler.last_epoch) == (0.5, 0)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"precision": torch.float16}, ValueError, "precision"),
        ({"micro_batches": 0}, ValueError, "micro_batches"),
        ({"max_grad_norm": 0.0}, ValueError, "max_grad_norm"),
        ({"groups": {"params": ["weight"]}}, TypeError, "groups is a dict"),
        ({"groups": ["weight"]}, TypeError, "groups holds a str"),
        ({"groups": [{"lr": 1}]}, ValueError, "under 'params'"),
        ({"groups": [{"params": iter([])}]}, ValueError, "used up"),
        ({"groups": [{"params": [torch.ones(1)]}]}, TypeError, "holds a Tensor"),
        ({"groups": [{"params": ["head"]}]}, ValueError, "no such parameter"),
        ({"scheduler": lambda optimizer: None}, TypeError, "returned None"),
        ({"scheduler": lambda _: lr_scheduler.StepLR(line().optimizer, 1)}, ValueError, "another optimizer"),
        ({"model": nn.LazyLinear(1)}, ValueError, "lazy"),
    ],
)
def test_a_recipe_that_makes_no_sense(options, error, cause):
    with pytest.raises(error, match=cause):
        trainer(**options)


def only_bias(model, batch):
    return model.bias.sum()


@pytest.mark.parametrize(
    ("recipe", "batches", "error", "cause"),
    [
        ({"loss": lambda model, x: model(x).mean().detach()}, ONES, RuntimeError, "no gradient"),
        ({"loss": lambda model, x: model(x).mean().detach().requires_grad_()}, ONES, RuntimeError, "no gradient"),
        ({"loss": lambda model, x: nn.Linear(4, 1)(x).mean()}, ONES, RuntimeError, "no gradient"),
        ({"loss": lambda model, x: model(x).mean().item()}, ONES, ValueError, "is a float"),
        ({"loss": lambda model, x: model(x)}, ONES, ValueError, r"of shape \(2, 1\)"),
        ({"loss": only_bias, "groups": [{"params": "weight"}]}, ONES, RuntimeError, "would train nothing"),
        ({"groups": [{"params": []}]}, ONES, RuntimeError, "they are empty"),
        ({}, ONES * 2, ValueError, "got 2 micro-batches"),
        ({}, itertools.cycle(ONES), ValueError, "got 2 micro-batches"),
        ({}, {"inputs": ONES[0]}, TypeError, "pass a list"),
        ({"count": lambda batch: -1}, ONES, ValueError, "count returned -1"),
        ({"count": len}, [torch.ones(0, 4)], ValueError, "no rank has an item"),
    ],
)
def test_a_step_that_would_train_nothing_or_wrongly_raises(recipe, batches, error, cause):
    one = trainer(**recipe)
    before = flat_weights(one)
    with pytest.raises(error, match=cause):
        one.step(batches)
    assert flat_weights(one) == before


def test_a_step_without_gradients_or_with_a_new_layer_raises():
    one = trainer(two_layers())
    with torch.no_grad(), pytest.raises(RuntimeError, match="gradients are disabled"):
        one.step(ONES)
    one.model[1] = nn.Linear(3, 1)
    with pytest.raises(RuntimeError, match=r"'1\.weight' was added, removed or replaced"):
        one.step(ONES)


def test_a_loss_that_is_never_finite_does_not_skip_updates_for_ever():
    one = trainer(loss=lambda model, x: model(x).mean() * torch.nan, precision="float16")
    with pytest.raises(RuntimeError, match="every update is skipped"):
        for _ in range(41):
            one.step(ONES)


def test_a_sparse_layer_that_one_rank_or_none_uses():
    def train():
        model = nn.ModuleDict({name: nn.Embedding(2, 1, sparse=True) for name in ("some", "none")})
        model["dense"] = nn.Linear(1, 1)
        nn.init.zeros_(model["some"].weight)

        def loss(model, ids):
            return model["some"](ids).sum() if dist.get_rank() else model["dense"].bias.sum()

        one = trainer(model, loss, options={"lr": 1.0}, unused=True)
        one.step([torch.tensor([1])])
        return model["some"].weight.flatten().tolist(), model["none"].weight.grad

    assert run_on_ranks(train) == [([0.0, -0.5], None)] * 2


@pytest.mark.parametrize("change", ["unfrozen", "cast"])
def test_a_layer_that_is_changed_after_the_first_step_trains_as_in_one_process(change):
    rows = torch.randn(2, 2, 4, generator=torch.Generator().manual_seed(1))

    def train():
        model = two_layers()
        model[0].requires_grad_(change != "unfrozen")
        one = trainer(model, options={"lr": 0.1})
        batch = rows[dist.get_rank()] if dist.get_world_size() > 1 else rows
        one.step([batch])
        if change == "unfrozen":
            model[0].requires_grad_(True)
        else:
            model.double()
        one.step([batch.to(model[0].weight.dtype)])
        return flat_weights(one)

    first, second = run_on_ranks(train)
    assert first == second == pytest.approx(train(), rel=1e-5)


def test_what_goes_wrong_on_one_rank_raises_on_all():
    def errors():
        def loss(model, batch):
            return squared_output(model, batch) / float(batch[0, 0]) ** -dist.get_rank()

        one, found = trainer(two_layers(), loss), []
        before = flat_weights(one)
        for batches, rate in (([torch.zeros(1, 4)], 0.1), (ONES, 0.1 * (1 + dist.get_rank()))):
            one.optimizer.param_groups[0]["lr"] = rate
            with pytest.raises((ZeroDivisionError, RuntimeError)) as raised:
                one.step(batches)
            found.append(str(raised.value))
        assert flat_weights(one) == before
        return found

    (loss_0, rates_0), (loss_1, rates_1) = run_on_ranks(errors)
    assert loss_0 == f"rank 1 cannot compute its loss: ZeroDivisionError: {loss_1}"
    assert rates_0 == rates_1
    assert "rank 0 has ('lr', 0.1) where rank 1 has ('lr', 0.2)" in rates_0


def test_a_step_prints_nothing(tmp_path):
    script = """
import torch, reference
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
trainer = reference.make_trainer(torch.nn.Linear(1, 1), reference.Recipe(lambda model, x: model(x).sum()))
trainer.step([torch.ones(1)])
print("done")
"""
    output = run([sys.executable, "-c", script], tmp_path).output
    assert [text for text in output.splitlines() if not text.startswith("[Gloo]")] == ["done"]
