"""Takes the implementation through a trajectory, and compares its weights after every step with `torch.optim`'s."""

import gc
import inspect
import random
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from conformance.clauses import transcript
from conformance.clauses.subject import Subject, in_one_buffer, masked, trusted
from conformance.clauses.transcript import Scope, call, sources
from conformance.compare import expect
from conformance.errors import Inapplicable, Mismatch, is_worded_assert

from .cases import Trajectory, Weight
from .course import Course, as_passed
from .operations import numeric_defaults


def play(subject: Subject, case: Trajectory) -> None:
    run = Run(subject, case.effective())
    try:
        run.side.run(f"optimizer = {run.construction(run.listed(), case.keywords())}")
        for op in run.case.ops:
            op.run(run)
    except Exception as error:
        refusal = isinstance(error, RuntimeError | TypeError | ValueError) or is_worded_assert(error)
        if not refusal or all(weight.view != "conjugate" for weight in case.weights):
            raise
        return  # most of torch.optim raises at a conjugate view too
    run.conclude()


class Run:
    """The implementation's side. Its variables are `params`, `optimizer` and `steps`."""

    def __init__(self, subject: Subject, case: Trajectory) -> None:
        if not case.weights:
            raise Inapplicable("the case has no parameters")
        self.case, self.order, self.lr = case, random.Random(case.seed), case.lr or 0.0
        with trusted():
            self.course = Course(subject, case)
        self.found: list[list[Tensor]] = []
        self._graphs: list[weakref.ref[Any]] = []  # of the gradients that had one
        names = {name: getattr(subject.impl, name) for name in ("functional_optim_map", "as_functional_optim")}
        names |= {"torch": torch, "nn": nn, "optim": torch.optim, "device": subject.device, "steps": self.steps}
        self.side = Scope(names | {"randn": self._randn, "in_one_buffer": in_one_buffer, "masked": masked})
        self.side.run("params = [" + ", ".join(_parameter(at, weight) for at, weight in enumerate(case.weights)) + "]")
        if case.flat:
            self.side.run(
                "for param, piece in zip(params, in_one_buffer([p.detach() for p in params])): param.data = piece"
            )
        if case.lr_shape is not None:
            wide = any(weight.dtype in ("float64", "complex128") for weight in case.weights)
            self.side.run(f"lr = torch.full({case.lr_shape}, {case.lr}, dtype=torch.float{64 if wide else 32})")
        kinds = [f"{weight.gradients}{f' ({weight.view})' * bool(weight.view)}" for weight in case.weights]
        transcript.remark(
            f"steps() gives gradients that are {', '.join(kinds)}{f', times {case.scale}' * (case.scale != 1)}."
        )

    def _randn(self, shape: tuple[int, ...], at: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.course.subject.random(shape, dtype, self.case.seed, at)

    def listed(self) -> str:
        listed = self.case.listed()
        source = (
            "params"
            if len(listed) == len(self.case.weights)
            else f"[params[at] for at in {listed}]"
            if listed
            else "[]"
        )
        return f"tuple({source})" if self.case.in_tuples else source

    def construction(self, params: str, options: dict[str, Any], plainly: bool = False) -> str:
        """`plainly` leaves out how the case passes its options. Only a case about defaults omits those."""
        case = self.case
        given = sources(
            options
            if case.lr is None
            else options | {k: v for k, v in numeric_defaults(case.algorithm).items() if k not in options}
        )
        if case.lr_shape is not None and "lr" in options:
            given["lr"] = "lr" if options["lr"] == case.lr else f"torch.full_like(lr, {given['lr']})"
        args = _by_position(case.algorithm, given) if case.positional and not plainly else []
        if case.looked_up and not plainly:
            return call("as_functional_optim", f"optim.{case.algorithm}", *args, **given)
        flag = {"_allow_empty_param_list": "True"} if not plainly and not case.listed() else {}
        return call(f"functional_optim_map[optim.{case.algorithm}]", params, *args, **given | flag)

    def refusal(self, source: str, what: str, *named: type[Exception]) -> None:
        expect.refusal(what, lambda: self.side.run(source, "must be refused"), *named)

    def steps(self, times: int, absent: Collection[int] = ()) -> Iterator[Any]:
        """Hands out each step's gradients, and then notes what became of them and of the weights."""
        params, beside = self.side["params"], self.case.beside
        for _ in range(times):
            true = self.course.gradients[len(self.found)]
            passed = [
                None if at in absent else as_passed(true[at], weight) for at, weight in enumerate(self.case.weights)
            ]
            held = [torch.full_like(param, 9) for param in params] if beside == "decoys" else [None] * len(params)
            for param, gradient in zip(params, passed if beside == "own" else held, strict=True) if beside else ():
                param.grad = gradient
            expected = true if beside == "own" else expect.snapshot(held)
            self._graphs += [_watched(one.grad_fn) for one in passed if beside and one is not None and one.grad_fn]
            yield tuple(passed) if self.case.in_tuples else list(passed)
            self.found.append([param.detach().clone() for param in params])
            if beside:
                expect.same(f"step {len(self.found)}: .grad", [param.grad for param in params], expected)
                expect.same(f"step {len(self.found)}: the gradients passed", passed, true)
            for gradient in passed if beside == "reused" else ():
                if gradient is not None:
                    gradient.detach().mul_(-3)

    def conclude(self) -> None:
        if self.case.lr_shape is not None and (lr := self.side["lr"]) != lr.new_tensor(self.lr):
            raise Mismatch(f"the caller's tensor lr has become {lr.item()}")
        expect.same(
            "the dtypes", [param.dtype for param in self.side["params"]], [one.dtype for one in self.course.start]
        )
        if self.found:
            self.course.compare(self.found)
        # The last step's are still in use here.
        earlier = self._graphs[: -len(self.case.weights)]
        if any(graph() is not None for graph in earlier):
            gc.collect()
            expect.that(all(graph() is None for graph in earlier), "the graphs of earlier gradients are kept alive")


def _watched(node: Any) -> weakref.ref[Any]:
    """It is dead once autograd has freed the node."""
    node.metadata["witness"] = witness = torch.empty(0)
    return weakref.ref(witness)


def _parameter(at: int, weight: Weight) -> str:
    values = call("randn", repr(tuple(weight.shape)), str(at), f"torch.{weight.dtype}" * (weight.dtype != "float32"))
    values += ".zero_()" * weight.from_zero
    values = f"masked({values})" if weight.masked else values
    values += ".mT.contiguous().mT" * (weight.transposed and len(weight.shape) > 1)
    return values if weight.plain_tensor else f"nn.Parameter({values})"


def _by_position(algorithm: str, given: dict[str, str]) -> list[str]:
    """Takes out of `given` what `torch.optim` takes by position."""
    _, *parameters = inspect.signature(getattr(torch.optim, algorithm)).parameters.values()
    slots = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    last = max((index for index, slot in enumerate(slots) if slot.name in given), default=-1)
    return [given.pop(slot.name, repr(slot.default)) for slot in slots[: last + 1]]
