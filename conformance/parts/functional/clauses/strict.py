"""What a user takes for granted in a functional optimizer, and PyTorch's own get wrong."""

from typing import Any

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import ALGORITHMS, FUSE_ONLY_ON_CPU, WITH_STEP_PARAM, Trajectory, Weight
from ..judge import play
from ..operations import BuildInvalid, BuildValid, Steps, invalid_options, numeric_defaults
from .core import busy

# Sixty steps take Rprop to both of its default bounds.
_TELLING = [Weight(dtype="float64", gradients=kind) for kind in ("random", "steady", "alternating", "fading")]
_LATE_SLOTS: list[tuple[str, dict[str, Any]]] = [
    *((name, {"foreach": True}) for name in ("RMSprop", "Adamax", "Adadelta", "Adagrad")),
    ("RMSprop", {"maximize": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
]


@clause("functional.step-param.all", "strict", *busy(*ALGORITHMS[3:], ops=[Steps(4, by_param=True)]))
def step_param_all(subject: Subject, case: Trajectory) -> None:
    """All eight have `step_param`."""
    play(subject, case)


@clause(
    "functional.none-gradient",
    "strict",
    *busy(weights=[Weight()] * 3, ops=[Steps(none=[0, 1]), Steps(none=[1]), Steps(none=[0]), Steps()]),
    *busy(*WITH_STEP_PARAM, ops=[Steps(by_param=True, none=[0]), Steps(by_param=True, none=[1]), Steps(by_param=True)]),
)
def none_gradient(subject: Subject, case: Trajectory) -> None:
    """A `None` gradient skips that parameter, as in `torch.optim`."""
    play(subject, case)


@clause(
    "functional.defaults",
    "strict",
    *(Trajectory(algorithm=a, lr=None, weights=_TELLING, ops=[Steps(60)]) for a in ALGORITHMS),
)
def defaults(subject: Subject, case: Trajectory) -> None:
    """Defaults are those of `torch.optim`."""
    play(subject, case)


@clause(
    "functional.positional",
    "strict",
    *busy(positional=True),
    *(Trajectory(algorithm=name, options=options, positional=True, ops=[Steps(4)]) for name, options in _LATE_SLOTS),
)
def positional(subject: Subject, case: Trajectory) -> None:
    """Positional arguments mean what they do in `torch.optim`."""
    play(subject, case)


@clause(
    "functional.complex",
    "strict",
    *busy(weights=[Weight(dtype="complex64"), Weight()]),
    Trajectory(weights=[Weight(dtype="complex64", view="conjugate")], ops=[Steps(4)]),
)
def complex_parameters(subject: Subject, case: Trajectory) -> None:
    """Complex parameters follow `torch.optim`."""
    play(subject, case)


@clause(
    "functional.validation",
    "strict",
    *(
        Trajectory(algorithm=name, ops=[BuildInvalid(options)])
        for name in ALGORITHMS
        for options in invalid_options(name)
    ),
    *(
        Trajectory(algorithm=name, ops=[*map(BuildValid, ("lr", *numeric_defaults(name))), Steps()])
        for name in ALGORITHMS
    ),
    *busy("Rprop", lr_shape=(1,)),
    *busy(lr_shape=(), ops=[BuildInvalid()]),
    *busy(*FUSE_ONLY_ON_CPU, fused_on_card=True, beside="reused"),
)
def validation(subject: Subject, case: Trajectory) -> None:
    """Refuses the values that `torch.optim` refuses, and takes those that it takes."""
    play(subject, case)
