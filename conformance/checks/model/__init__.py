"""Checks that a user's model trains under their data-parallel wrapper as it does under plain DDP."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from conformance.checks.messages import printable_errors, warn
from conformance.errors import CannotRun, Mismatch, RankFailed, UsageError
from conformance.limits import require_count
from conformance.ranks import shared_launcher
from conformance.ranks.user_workers import Result, Workers, describe

from .job import Comparison, Job

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn

# Causes before effects: one rank's wrong weights or buffers make the gradients of all ranks wrong.
_KINDS = ("weights", "buffers", "gradients")
_DTYPES = ("bfloat16", "float16", "float32", "float64")


def check_model(
    build_model: Callable[[], "nn.Module"],
    build_batch: Callable[[int, int], Any],
    loss: Callable[[Any, Any], "Tensor"],
    wrap: Callable[[Any], Any],
    world_size: int | None = None,
    steps: int = 3,
    device: str = "cpu",
    *,
    share_devices: bool = False,
    ddp_options: Mapping[str, Any] | None = None,
    timeout: float = 120,
    compute_dtype: "dtype | str | None" = None,
    reduce_dtype: "dtype | str | None" = None,
    backward: Callable[[Any, "Tensor"], object] | None = None,
    gradient: Callable[[Any], "Tensor | None"] | None = None,
    zero_grad: Callable[[Any], object] | None = None,
) -> None:
    """Assert that `wrap(build_model())` has plain DDP's weights, buffers and gradients, on each rank at each step.

    `build_batch(rank, step)` gives what `loss(model, batch)` turns into a scalar. `wrap` returns what is to be called,
    or None if it works in place. `ddp_options` go to the DDP that judges, and `timeout` is the seconds for one step.
    `compute_dtype` and `reduce_dtype` state a wrapper's lower precision. `backward(wrapped, loss)`,
    `gradient(parameter)` and `zero_grad(wrapped)` serve a wrapper that does these things its own way.

    Without a `world_size` it checks 2 ranks and then 3, and warns if the second cannot be checked.

    Raises `AssertionError` with the first step, rank and tensor that differ, and `CannotRun` if it could not have
    failed, or cannot tell round-off from a fault. If plain DDP raises for the model, that is a `UsageError`.
    """
    __tracebackhide__ = True
    with printable_errors():
        _require_functions(build_model=build_model, build_batch=build_batch, loss=loss, wrap=wrap)
        own = {"backward": backward, "gradient": gradient, "zero_grad": zero_grad}
        _require_functions(**{name: function for name, function in own.items() if function is not None})
        dtypes = _dtype_name("compute_dtype", compute_dtype), _dtype_name("reduce_dtype", reduce_dtype)
        if world_size is not None:
            require_count("world_size", world_size, 2)
        require_count("steps", steps, 1)
        # The launcher's folder goes when this process ends, however it does.
        with TemporaryDirectory(dir=shared_launcher().folder) as folder:
            options = dict(ddp_options or {})
            job = Job(
                build_model, build_batch, loss, wrap, options, Path(folder), *dtypes, backward, gradient, zero_grad
            )
            check = _Check(job, world_size or 2, steps, device, share_devices, timeout)
            remarks = check.run()
        if world_size is None:
            remarks += _check_three_ranks(check)
    for remark in dict.fromkeys(remarks):  # both sizes may give the same one
        warn(remark)


def _check_three_ranks(passed: "_Check") -> list[str]:
    """One size cannot tell the world size from a constant. The user did not ask for this one, and may not serve it."""
    __tracebackhide__ = True
    with TemporaryDirectory(dir=shared_launcher().folder) as folder:
        job = replace(passed.job, folder=Path(folder), may_refuse=True)
        try:
            return replace(passed, job=job, world_size=3).run()
        except Mismatch as mismatch:
            mismatch.args = (f"{mismatch}\nThis is at world size 3, and 2 passes.",)
            raise
        except (CannotRun, UsageError) as error:
            reason = str(error).partition("\n")[0]
    return [
        "World size 3 was left out, so a wrapper that divides by a fixed 2 would pass. "
        f"With world_size=2 it is not tried. The reason: {reason}"
    ]


@dataclass
class _Check:
    """The runs take turns, each in processes of its own."""

    job: Job
    world_size: int
    steps: int
    device: str
    share_devices: bool
    timeout: float

    def run(self) -> list[str]:
        """Returns the warnings."""
        __tracebackhide__ = True
        lapses = self._record()
        doubts = self._measure() | lapses
        comparisons = self._compare("WrappedRun", self.steps)
        if difference := _first_difference(comparisons):
            self._require_repeatable(len(comparisons))
            lines = [difference, doubts.get(len(comparisons), "The oracle in float64 agrees with DDP.")]
            raise Mismatch("\n".join([*lines, *self._hint(comparisons[-1])]))
        if unsure := _first_difference(comparisons, ["unsure"]):
            self._require_repeatable(self.steps)
            raise CannotRun(f"this may be round-off or a fault; try a wider dtype: {unsure}")
        return [*list(doubts.values())[:1], *_controls([one for by_rank in comparisons for one in by_rank])]

    def _record(self) -> dict[int, str]:
        """For each step at which DDP itself failed to average, a remark."""
        with self._start("DDPRun") as workers:
            steps = range(1, self.steps + 1)
            lapses = {step: _trusted(workers, f"step {step}", methodcaller("record_step", step))[0] for step in steps}
        text = (
            "At step {} plain DDP itself left the ranks with different gradients for {}, so their mean decides. "
            "A loss that casts or moves the wrapped model does that."
        )
        return {number: text.format(number, _listed(names)) for number, names in lapses.items() if names}

    def _measure(self) -> dict[int, str]:
        """For each step at which the oracle has no say, the reason."""
        doubts = {}
        with self._start("OracleRun") as workers:
            for number in range(1, self.steps + 1):
                try:
                    doubts[number] = max(workers.call(methodcaller("measure", number)))
                except RankFailed as error:
                    reason = f"cannot run this model ({error.failure.message[:200]}), so DDP alone decides"
                    doubts |= dict.fromkeys(range(number, self.steps + 1), reason)
                    break
        text = "At step {} the oracle in float64 {}."
        return {number: text.format(number, doubt) for number, doubt in doubts.items() if doubt}

    def _compare(self, run: str, steps: int) -> list[list[Comparison]]:
        """By step and rank, up to the first step that differs."""
        __tracebackhide__ = True
        comparisons: list[list[Comparison]] = []
        call = _judged if run == "WrappedRun" else _trusted
        with self._start(run) as workers:
            call(workers, "wrapping the model", methodcaller("wrap"))
            while len(comparisons) < steps and not _first_difference(comparisons):
                number = len(comparisons) + 1
                comparisons.append(call(workers, f"step {number}", methodcaller("compare", number)))
        return comparisons

    def _hint(self, by_rank: list[Comparison]) -> list[str]:
        if self.job.compute_dtype or self.job.reduce_dtype or not all(one.slight for one in by_rank):
            return []
        return ["The difference is slight. If the wrapper uses 16 bits, state compute_dtype or reduce_dtype."]

    def _require_repeatable(self, steps: int) -> None:
        if difference := _first_difference(self._compare("RepeatedRun", steps), [*_KINDS, "unsure"]):
            raise CannotRun(
                f"two runs under plain DDP disagree, so seed what the model or the loss draws: {difference}"
            )

    @contextmanager
    def _start(self, run: str) -> Iterator[Workers[Any]]:
        with Workers[Any](self.world_size, self.device, self.timeout, share_devices=self.share_devices) as workers:
            workers.create(partial(_create, run, self.job))
            _trusted(workers, "setting up", methodcaller("build"))
            yield workers


def _first_difference(comparisons: list[list[Comparison]], kinds: Sequence[str] = _KINDS) -> str:
    for (number, by_rank), kind in product(enumerate(comparisons, 1), kinds):
        if ranks := [rank for rank, comparison in enumerate(by_rank) if getattr(comparison, kind)]:
            others = ", ".join(map(str, ranks[1:])) or "none"
            difference = getattr(by_rank[ranks[0]], kind)
            return f"step {number}, rank {ranks[0]}: {difference}\nOther ranks that differ: {others}."
    return ""


def _controls(comparisons: list[Comparison]) -> list[str]:
    """A pass counts only if a wrapper that averages nothing, or halves any one gradient, would have failed."""
    nonzero = {name for one in comparisons for name in one.nonzero}
    if not nonzero:
        raise CannotRun("every gradient is zero, so any wrapper would pass: change the loss or the batches")
    if blind := nonzero.difference(*(one.shows_halving for one in comparisons)):
        raise CannotRun(
            f"half of the gradient of {_listed(blind)} would pass, because the ranks' gradients cancel to within "
            "round-off: try other batches, fewer ranks or a wider dtype"
        )
    alike = nonzero.difference(*(one.shows_no_averaging for one in comparisons))
    if alike == nonzero:
        raise CannotRun(
            "all ranks have the same gradients of their own, so a wrapper that averages nothing would pass: "
            "let build_batch give each rank other data"
        )
    alike = alike.difference(*(one.ignored for one in comparisons))
    return [f"All ranks have the same gradient for {_listed(alike)}, so its averaging was not tested."] if alike else []


def _listed(names: set[str]) -> str:
    return min(names) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _trusted(workers: Workers[Any], when: str, function: Callable[[Any], Result]) -> list[Result]:
    try:
        return workers.call(function)
    except RankFailed as error:
        failure = error.failure
    kind = UsageError if failure.kind == "error" else CannotRun
    raise kind(f"plain DDP cannot train this model: {when}, rank {failure.rank}: {describe(failure)}")


def _judged(workers: Workers[Any], when: str, function: Callable[[Any], Result]) -> list[Result]:
    __tracebackhide__ = True
    try:
        return workers.call(function)
    except RankFailed as error:
        failure = error.failure
    raise Mismatch(f"{when}, rank {failure.rank}: under the wrapper: {describe(failure)}")


def _require_functions(**functions: object) -> None:
    for name, function in functions.items():
        is_module = hasattr(function, "named_parameters") and not isinstance(function, type)
        if not callable(function) or (is_module and name == "build_model"):
            raise UsageError(f"{name} is a {type(function).__name__} object: pass a function")


def _dtype_name(argument: str, dtype: object) -> str | None:
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    if name not in (None, *_DTYPES):
        raise UsageError(f"{argument} is {dtype}: give one of {', '.join(_DTYPES)}")
    return name


def _create(run: str, job: Job) -> Any:
    # Here, because torch is for the workers alone.
    from .ddp import DDPRun
    from .judge import RepeatedRun, WrappedRun
    from .oracle import OracleRun

    return {kind.__name__: kind for kind in (DDPRun, OracleRun, WrappedRun, RepeatedRun)}[run](job)
