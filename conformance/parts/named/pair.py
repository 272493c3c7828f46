"""The implementation's optimizer beside the plain one, and what the operations do with them."""

from collections.abc import Callable, Collection
from typing import Any, Literal

from conformance.clauses import transcript
from conformance.clauses.subject import Subject, trusted
from conformance.compare import expect
from conformance.errors import Inapplicable

from .cases import Program
from .checkpoint_layout import require_standard_layout
from .helpers import Checkpoint, reverse_groups
from .side import GroupSpec, OptimizerSide
from .source import SCHEDULERS, group_source

# The options of a restarted optimizer: values that a load must overwrite, its class's defaults, or the first one's.
RestartOptions = Literal["wrong", "defaults", "same"]


class OptimizerPair:
    """`tested` is the implementation. `plain` is the wrapped optimizer alone, which is never saved or restarted.

    The constructor builds only `plain`, because some cases allow `build_tested` to raise.
    """

    def __init__(self, subject: Subject, case: Program, ranks: int = 0) -> None:
        if not case.params:
            raise Inapplicable("the case has no parameters")
        self.subject = subject
        self.case = case
        self.state = case.start()
        self.steps = 0
        self.loads = 0
        self.stopped = False  # the implementation made a valid choice after which the two cannot be compared
        self.options = {"lr": 0.1, **self.state.wrapped.base_options, **case.options}
        self.plain = OptimizerSide(subject, case, ranks=ranks)
        self.tested = OptimizerSide(subject, case, subject.impl.NamedOptimizer, ranks)
        for names, options in zip(self.state.groups, case.groups, strict=False):
            self.tested.group_specs.append(GroupSpec(list(names), options))
        with trusted():
            self.plain.create_params(self.state.frozen)
            self.plain.build_plain(self.tested.group_specs, self.options)
            self.plain.copy_if_asked()

    def build_tested(self) -> None:
        if self.case.scale != 1 and self.tested.shown:
            transcript.remark(f"All gradients are {self.case.scale} times their usual size.")
        self.tested.create_params(self.state.frozen)
        self.tested.build_named(self.tested.group_specs, self.options)
        self.tested.copy_if_asked()

    def run_on_both(self, source: str) -> None:
        with trusted():
            self.plain.run(source)
        self.tested.run(source)

    def expect_same(self, expression: str) -> None:
        with trusted():
            expected = self.plain.read(expression)
        expect.same(expression, self.tested.read(expression, "must be as with torch.optim alone"), expected)

    def expect_same_weights(self) -> None:
        expect.same("params", self.tested.params, self.plain.params)

    def clear_hook_logs(self) -> None:
        self.plain["log"].clear()
        self.tested["log"].clear()

    # The methods below act on `tested` alone, as a job does that is stopped and started again.

    def save(self, direct: bool = False, to_cpu: bool = False) -> None:
        """Set the variable `checkpoint`. Unless `direct`, it goes through `torch.save` and `torch.load`."""
        if direct:
            self.tested.run("checkpoint = optimizer.state_dict()")
        elif to_cpu:
            self.tested.run("checkpoint = through_a_file(optimizer.state_dict(), 'cpu')")
        else:
            self.tested.run("checkpoint = through_a_file(optimizer.state_dict())")
        if self.state.scheduler:
            self.tested.run("schedule = copy.deepcopy(scheduler.state_dict())")

    def save_to_edit(self) -> Checkpoint:
        """Set the variables `checkpoint` and `other`, a checkpoint with other values. Returns `other`."""
        self.tested.run("checkpoint = cloned(optimizer.state_dict())")
        require_standard_layout(self.subject, self.tested["checkpoint"])
        self.tested.run("other = with_other_values(checkpoint)")
        return self.tested["other"]

    def restart(
        self,
        options: RestartOptions = "wrong",
        reorder: bool = False,
        add_last_group: bool = False,
        with_scheduler: bool = True,
    ) -> None:
        """Replace the parameters by equal ones, and the optimizer by a new one without state."""
        tested = self.tested
        if self.state.has_step_hooks:
            self.run_on_both("for handle in handles: handle.remove()")
        if reorder:
            tested.reversed = not tested.reversed
            backwards = reverse_groups(tested.group_specs, lambda group: group.names)
            tested.group_specs = [GroupSpec(group.names[::-1], group.options) for group in backwards]
        groups = list(tested.group_specs)
        if options != "same":
            groups = [GroupSpec(group.names, self._with_wrong_values(group.options)) for group in groups]
        added_later = None
        if add_last_group and len(groups) > 1:
            added_later = groups.pop()

        tested.run("weights = params")
        tested.create_params(self.state.frozen)
        tested.run("copy_weights(params, weights)")
        tested.build_named(groups, self._constructor_options(options))
        if added_later:
            tested.run(f"optimizer.add_param_group({group_source(added_later.names, added_later.options)})")
        tested.copy_if_asked()
        if self.state.scheduler and with_scheduler:
            tested.run(f"scheduler = {SCHEDULERS[self.state.scheduler]}\nscheduler.load_state_dict(schedule)")

    def _constructor_options(self, which: RestartOptions) -> dict[str, Any]:
        if which == "same":
            return self.options
        wrong = {"lr": 0.77, **self.state.wrapped.wrong_options}
        options = self._with_wrong_values(self.options) | wrong
        if which == "defaults":
            for key in (*wrong, "tensor_lr"):
                options.pop(key, None)
            options.update(self.state.wrapped.base_options)
        return options

    def _with_wrong_values(self, options: dict[str, Any]) -> dict[str, Any]:
        """The same keys with other values. `note` stands for a user's own key, which no step reads."""
        wrong = {"lr": 0.77, "tensor_lr": 0.77, "foreach": False, "note": "decoy", **self.state.wrapped.wrong_options}
        return {key: wrong.get(key, value) for key, value in options.items()}

    def perturb_optimizer_state(self, names: Collection[str] | None = None) -> None:
        """Give these parameters wrong state, which a load must overwrite. By default, all that should have state."""
        if names is None:
            names = self.state.with_state
        self.tested.run(
            f"perturb_optimizer_state(optimizer, params, {sorted(names)})", "other state, and the same weights"
        )
        self.tested["log"].clear()

    def load(self, checkpoint: str = "checkpoint", comment: str = "") -> None:
        self.loads += 1
        self.tested.run(f"optimizer.load_state_dict({checkpoint})", comment)

    def try_load(self, what: str, checkpoint: str, *errors: type[Exception]) -> bool:
        """Returns whether the load was refused. `errors` are the types that the clause names, if it must be.

        With `atomic_loads`, a refusal must change nothing, and its type is left for other cases to check.
        """
        comment = "must be refused" if errors else "may be refused"
        if self.case.atomic_loads:
            return self.raises_and_changes_nothing("a refused load", lambda: self.load(checkpoint, comment))
        return expect.refused(what, lambda: self.load(checkpoint, comment), *errors)

    def raises_and_changes_nothing(self, what: str, action: Callable[[], object]) -> bool:
        """Returns whether `action` raised. If it did, `state_dict()` must be as before."""
        before = self.tested.read("snapshot(optimizer.state_dict())")
        try:
            action()
        except Exception:
            transcript.remark("That was refused.")
            expect.same(f"after {what}, state_dict()", self.tested.read("snapshot(optimizer.state_dict())"), before)
            return True
        return False
