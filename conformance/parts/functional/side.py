"""The implementation's functional optimizer, with its parameters."""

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
from conformance.errors import Inapplicable

from .cases import Trajectory, Weight
from .gradients import Gradients, copy_to_pass
from .history import ExpectedHistory
from .options import numeric_defaults, positional_options


class FunctionalSide(Scope):
    """Runs lines of source on the variables `params` and `optimizer`, and records the weights after each step."""

    def __init__(self, subject: Subject, case: Trajectory) -> None:
        if not case.weights:
            raise Inapplicable("the case has no parameters")
        self.subject = subject
        self.case = case
        self.call_order = random.Random(case.seed)  # of `step_param`
        self.expected_lr = case.lr or 0.0
        self.weights_by_step: list[list[Tensor]] = []
        self.graphs: list[weakref.ref[Any]] = []  # of the gradients that had one
        with trusted():
            self.expected = ExpectedHistory(subject, case)
        variables = {
            "functional_optim_map": subject.impl.functional_optim_map,
            "as_functional_optim": subject.impl.as_functional_optim,
            "torch": torch,
            "nn": nn,
            "optim": torch.optim,
            "device": subject.device,
            "steps": self.steps,
            "randn": self._randn,
            "in_one_buffer": in_one_buffer,
            "masked": masked,
        }
        super().__init__(variables)
        self._create_params()
        if case.lr_shape is not None:
            self._create_tensor_lr()
        transcript.remark(f"steps() gives gradients that are {_describe_gradients(case)}.")

    def _randn(self, shape: tuple[int, ...], index: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.subject.random(shape, dtype, self.case.seed, index)

    def _create_params(self) -> None:
        params = [_parameter_source(index, weight) for index, weight in enumerate(self.case.weights)]
        self.run(f"params = [{', '.join(params)}]")
        if self.case.flat:
            self.run("for param, piece in zip(params, in_one_buffer([p.detach() for p in params])): param.data = piece")

    def _create_tensor_lr(self) -> None:
        dtype = "float32"
        if any(weight.dtype in ("float64", "complex128") for weight in self.case.weights):
            dtype = "float64"
        self.run(f"lr = torch.full({self.case.lr_shape}, {self.case.lr}, dtype=torch.{dtype})")

    def build_optimizer(self) -> None:
        listed = self.case.listed()
        if len(listed) == len(self.case.weights):
            params = "params"
        elif listed:
            params = f"[params[at] for at in {listed}]"
        else:
            params = "[]"
        if self.case.in_tuples:
            params = f"tuple({params})"
        self.run(f"optimizer = {self.constructor_source(params, self.case.keywords())}")

    def constructor_source(self, params: str, options: dict[str, Any]) -> str:
        """The call that builds an optimizer, in the style that the case asks for."""
        case = self.case
        keywords = self._options_source(options)
        args = []
        if case.positional:
            args = _pop_positional(case.algorithm, keywords)
        if case.looked_up:
            return call("as_functional_optim", f"optim.{case.algorithm}", *args, **keywords)
        if not case.listed():
            keywords["_allow_empty_param_list"] = "True"
        return call(f"functional_optim_map[optim.{case.algorithm}]", params, *args, **keywords)

    def plain_constructor_source(self, params: str, options: dict[str, Any]) -> str:
        """The call of the class itself, with keywords, whatever the case's style."""
        return call(f"functional_optim_map[optim.{self.case.algorithm}]", params, **self._options_source(options))

    def _options_source(self, options: dict[str, Any]) -> dict[str, str]:
        case = self.case
        keywords = sources(options)
        if case.lr is not None:  # only the cases of `functional.defaults` rely on the implementation's defaults
            for name, default in numeric_defaults(case.algorithm).items():
                keywords.setdefault(name, repr(default))
        if case.lr_shape is not None and "lr" in options:
            if options["lr"] == case.lr:
                keywords["lr"] = "lr"
            else:
                keywords["lr"] = f"torch.full_like(lr, {keywords['lr']})"
        return keywords

    def expect_refusal(self, source: str, what: str, *errors: type[Exception]) -> None:
        expect.refusal(what, lambda: self.run(source, "must be refused"), *errors)

    def steps(self, times: int, absent: Collection[int] = ()) -> Iterator[Any]:
        """Yield the gradients of each step, and record the weights once the caller has taken it.

        In a case about isolation, the step must also leave `.grad` and the gradients unchanged.
        """
        params, beside = self["params"], self.case.beside
        for _ in range(times):
            originals = self.expected.gradients[len(self.weights_by_step)]
            passed: Gradients = []
            for index, weight in enumerate(self.case.weights):
                passed.append(None if index in absent else copy_to_pass(originals[index], weight))
            if beside:
                expected_grads = self._set_grads(passed, originals)
                self._watch_graphs(passed)

            yield tuple(passed) if self.case.in_tuples else list(passed)

            self.weights_by_step.append([param.detach().clone() for param in params])
            if beside:
                step = len(self.weights_by_step)
                expect.same(f"step {step}: .grad", [param.grad for param in params], expected_grads)
                expect.same(f"step {step}: the gradients passed", passed, originals)
            if beside == "reused":  # an optimizer that kept one of them now goes wrong
                for gradient in passed:
                    if gradient is not None:
                        gradient.detach().mul_(-3)

    def _set_grads(self, passed: Gradients, originals: Gradients) -> Gradients:
        """Set each parameter's `.grad`. Returns the values that it must still have after the step."""
        expected: Gradients = []
        for index, param in enumerate(self["params"]):
            if self.case.beside == "own":
                param.grad = passed[index]
                expected.append(originals[index])
            elif self.case.beside == "decoys":
                param.grad = torch.full_like(param, 9)
                expected.append(param.grad.clone())
            else:
                param.grad = None
                expected.append(None)
        return expected

    def _watch_graphs(self, gradients: Gradients) -> None:
        for gradient in gradients:
            if gradient is not None and gradient.grad_fn:
                # The marker lives as long as autograd's node does.
                marker = torch.empty(0)
                gradient.grad_fn.metadata["marker"] = marker  # type: ignore[index]
                self.graphs.append(weakref.ref(marker))


def _describe_gradients(case: Trajectory) -> str:
    parts = []
    for weight in case.weights:
        if weight.view:
            parts.append(f"{weight.gradients} ({weight.view})")
        else:
            parts.append(weight.gradients)
    if case.scale != 1:
        parts.append(f"times {case.scale}")
    return ", ".join(parts)


def _parameter_source(index: int, weight: Weight) -> str:
    arguments = [repr(tuple(weight.shape)), str(index)]
    if weight.dtype != "float32":
        arguments.append(f"torch.{weight.dtype}")
    values = call("randn", *arguments)
    if weight.from_zero:
        values += ".zero_()"
    if weight.masked:
        values = f"masked({values})"
    if weight.transposed and len(weight.shape) > 1:
        values += ".mT.contiguous().mT"
    if weight.plain_tensor:
        return values
    return f"nn.Parameter({values})"


def _pop_positional(algorithm: str, keywords: dict[str, str]) -> list[str]:
    """Remove from `keywords` what `torch.optim` takes by position. Gaps are filled with its defaults."""
    options = positional_options(algorithm)
    while options and options[-1].name not in keywords:
        options.pop()
    return [keywords.pop(option.name, repr(option.default)) for option in options]
