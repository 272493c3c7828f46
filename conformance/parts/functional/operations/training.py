"""Steps, and what a training loop does between them."""

from dataclasses import dataclass

from conformance.clauses.case import count
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import call, within
from conformance.compare import expect

from ..cases import WITH_STEP_PARAM, Op, StepPlan, Trajectory, step_param_owner
from ..side import FunctionalSide


@dataclass(frozen=True)
class Steps(Op):
    """Call `step` for the listed weights, and `step_param` for the others in a random order.

    The weights after each step are recorded, and compared at the end of the case.
    """

    times: int = count(1)
    by_param: bool = owned(step_param_owner, False)  # `step_param` for all of them
    omit: list[int] = owned(step_param_owner, [])  # `step_param` is not called for these
    none: list[int] = owned("functional.none-gradient", [])  # these get None for a gradient

    def possible(self, case: Trajectory) -> bool:
        return self.by_param or not self.omit

    def add_to_plan(self, plan: StepPlan, case: Trajectory) -> None:
        plan.absent += [case.wrap_indices(self.omit + self.none)] * self.times

    def run(self, side: FunctionalSide) -> None:
        case = side.case
        together = [] if self.by_param else case.listed()
        one_by_one = sorted(set(range(len(case.weights))) - set(together) - case.wrap_indices(self.omit))
        lines = []
        if len(together) == len(case.weights):
            lines.append("optimizer.step(gradients)")
        elif together:
            lines.append(f"optimizer.step([gradients[at] for at in {together}])")
        for at in side.call_order.sample(one_by_one, len(one_by_one)):
            lines.append(f"optimizer.step_param(params[{at}], gradients[{at}])")
        keywords = {}
        if self.omit or self.none:
            keywords["absent"] = str(sorted(case.wrap_indices(self.omit + self.none)))
        steps = call("steps", str(self.times), **keywords)
        side.run(within(f"for gradients in {steps}", "\n".join(lines) or "pass"))


@dataclass(frozen=True)
class Edit(Op):
    """Halve the weights from outside the optimizer, as a load or a constraint would change them."""

    owner = "functional.step"
    replaces: bool = owned("functional.step", False)  # they get new memory

    def add_to_plan(self, plan: StepPlan, case: Trajectory) -> None:
        plan.weights_halved_before.append(plan.next_step)

    def run(self, side: FunctionalSide) -> None:
        if self.replaces:
            side.run("for param in params: param.data = param.data * 0.5")
        else:
            side.run("for param in params: param.data.mul_(0.5)")


@dataclass(frozen=True)
class HalveRate(Op):
    """Halve a tensor `lr` in place, which is how a scheduler changes it."""

    owner = "functional.step"

    def possible(self, case: Trajectory) -> bool:
        return case.lr_shape is not None and case.lr is not None

    def add_to_plan(self, plan: StepPlan, case: Trajectory) -> None:
        plan.lr_halved_before.append(plan.next_step)

    def run(self, side: FunctionalSide) -> None:
        side.run("lr.mul_(0.5)")
        side.expected_lr /= 2


@dataclass(frozen=True)
class Rival(Op):
    """A second optimizer steps the same parameters, which are then restored. The first must not be affected."""

    owner = "functional.isolation"

    def run(self, side: FunctionalSide) -> None:
        options = {**side.case.keywords(), "lr": 0.77, "maximize": not side.case.options.get("maximize")}
        side.run(
            "weights = [param.detach().clone() for param in params]\n"
            f"rival = {side.plain_constructor_source('params', options)}\n"
            "rival.step([torch.full_like(param, 9) for param in params])\n"
            "for param, weight in zip(params, weights): param.detach().copy_(weight)"
        )


@dataclass(frozen=True)
class Newcomers(Op):
    """Create, step and drop four equal parameters in turn. They must all end up equal.

    Each may get the `id` and the memory of the one before, and must not inherit its state.
    """

    owner = "functional.step-param"

    def possible(self, case: Trajectory) -> bool:
        return case.algorithm in WITH_STEP_PARAM

    def run(self, side: FunctionalSide) -> None:
        side.run(
            "ends = []\n"
            "for _ in range(4):\n"
            "    newcomer = nn.Parameter(torch.ones(2, device=device))\n"
            "    for size in (1, -2): optimizer.step_param(newcomer, torch.full_like(newcomer, size))\n"
            "    ends.append(newcomer.tolist())\n"
            "    del newcomer"
        )
        expect.same("ends", side["ends"], side["ends"][:1] * 4)
