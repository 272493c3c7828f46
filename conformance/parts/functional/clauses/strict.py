"""What a user takes for granted in a functional optimizer, and PyTorch's own get wrong."""

from typing import Any

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import ALGORITHMS, FUSE_ONLY_ON_CPU, WITH_STEP_PARAM, Trajectory, Weight
from ..judge import run_and_compare
from ..operations import BuildInvalid, BuildValid, Steps
from ..options import invalid_options, numeric_defaults
from .core import with_all_options

# Every default shows in these. Sixty steps take Rprop to both of its default bounds.
_SENSITIVE_WEIGHTS = [Weight(dtype="float64", gradients=kind) for kind in ("random", "steady", "alternating", "fading")]
# Options that come late in the signature, where the positions are most likely to differ.
_LATE_OPTIONS: list[tuple[str, dict[str, Any]]] = [
    ("RMSprop", {"foreach": True}),
    ("Adamax", {"foreach": True}),
    ("Adadelta", {"foreach": True}),
    ("Adagrad", {"foreach": True}),
    ("RMSprop", {"maximize": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
]


@clause("functional.step-param.all", "strict", *with_all_options(*ALGORITHMS[3:], ops=[Steps(4, by_param=True)]))
def step_param_all(subject: Subject, case: Trajectory) -> None:
    """All eight have `step_param`."""
    run_and_compare(subject, case)


@clause(
    "functional.none-gradient",
    "strict",
    *with_all_options(weights=[Weight()] * 3, ops=[Steps(none=[0, 1]), Steps(none=[1]), Steps(none=[0]), Steps()]),
    *with_all_options(
        *WITH_STEP_PARAM, ops=[Steps(by_param=True, none=[0]), Steps(by_param=True, none=[1]), Steps(by_param=True)]
    ),
)
def none_gradient(subject: Subject, case: Trajectory) -> None:
    """A `None` gradient skips that parameter, as in `torch.optim`."""
    run_and_compare(subject, case)


@clause(
    "functional.defaults",
    "strict",
    *(Trajectory(algorithm=name, lr=None, weights=_SENSITIVE_WEIGHTS, ops=[Steps(60)]) for name in ALGORITHMS),
)
def defaults(subject: Subject, case: Trajectory) -> None:
    """Defaults are those of `torch.optim`."""
    run_and_compare(subject, case)


@clause(
    "functional.positional",
    "strict",
    *with_all_options(positional=True),
    *(Trajectory(algorithm=name, options=options, positional=True, ops=[Steps(4)]) for name, options in _LATE_OPTIONS),
)
def positional(subject: Subject, case: Trajectory) -> None:
    """Positional arguments mean what they do in `torch.optim`."""
    run_and_compare(subject, case)


@clause(
    "functional.complex",
    "strict",
    *with_all_options(weights=[Weight(dtype="complex64"), Weight()]),
    Trajectory(weights=[Weight(dtype="complex64", view="conjugate")], ops=[Steps(4)]),
)
def complex_parameters(subject: Subject, case: Trajectory) -> None:
    """Complex parameters follow `torch.optim`."""
    run_and_compare(subject, case)


def _validation_cases() -> list[Trajectory]:
    invalid, valid = [], []
    for name in ALGORITHMS:
        for options in invalid_options(name):
            invalid.append(Trajectory(algorithm=name, ops=[BuildInvalid(options)]))
        builds = [BuildValid(option) for option in ("lr", *numeric_defaults(name))]
        valid.append(Trajectory(algorithm=name, ops=[*builds, Steps()]))
    return invalid + valid


@clause(
    "functional.validation",
    "strict",
    *_validation_cases(),
    *with_all_options("Rprop", lr_shape=(1,)),
    *with_all_options(lr_shape=(), ops=[BuildInvalid()]),
    *with_all_options(*FUSE_ONLY_ON_CPU, fused_on_card=True, beside="reused"),
)
def validation(subject: Subject, case: Trajectory) -> None:
    """Refuses the values that `torch.optim` refuses, and takes those that it takes."""
    run_and_compare(subject, case)
