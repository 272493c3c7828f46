"""What a drop-in for PyTorch's functional optimizers must do."""

from typing import Any

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import ALGORITHMS, SPARSE, TAKE_SPARSE, WITH_STEP_PARAM, Trajectory, Weight
from ..judge import play
from ..operations import MISCOUNTS, BuildEmpty, Edit, Miscount, Newcomers, RefuseSparse, Rival, Steps

# Every term matters with these, and no two options have the same value.
BUSY: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2},
    "Adam": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2, "amsgrad": True},
    "AdamW": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2, "amsgrad": True},
    "Adamax": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2},
    "Adagrad": {"lr_decay": 0.3, "weight_decay": 0.2, "initial_accumulator_value": 0.4, "eps": 0.05},
    "Adadelta": {"rho": 0.7, "eps": 0.05, "weight_decay": 0.2},
    "RMSprop": {"alpha": 0.7, "eps": 0.05, "weight_decay": 0.2, "momentum": 0.6, "centered": True},
    "Rprop": {"etas": (0.4, 1.5), "step_sizes": (0.03, 0.2)},
}


def busy(*algorithms: str, **fields: Any) -> list[Trajectory]:
    return [
        Trajectory(algorithm=name, options=BUSY[name], **{"ops": [Steps(4)], **fields})
        for name in algorithms or ALGORITHMS
    ]


@clause(
    "functional.step",
    "core",
    *(Trajectory(algorithm=name, ops=[Steps(4)]) for name in ALGORITHMS),
    *busy(ops=[Steps(4), Edit(), Steps(4)]),
    *busy(*ALGORITHMS[:-1], lr_shape=(1,)),
)
def step(subject: Subject, case: Trajectory) -> None:
    """Follows `torch.optim` over many steps, for every option, alone and combined, over its whole valid range."""
    play(subject, case)


@clause(
    "functional.step-param",
    "core",
    *busy(*WITH_STEP_PARAM, weights=[Weight(unlisted=True)] * 2),
    *busy(*WITH_STEP_PARAM, ops=[Steps(), Steps(by_param=True, omit=[0]), Steps(by_param=True), Steps()]),
    *busy(*WITH_STEP_PARAM, ops=[Newcomers(), Steps()]),
)
def step_param(subject: Subject, case: Trajectory) -> None:
    """For SGD, Adam and AdamW, `step_param` follows `torch.optim` too, in any order of parameters."""
    play(subject, case)


@clause(
    "functional.sparse",
    "core",
    *(
        Trajectory(algorithm=name, weights=[Weight((5, 2), gradients="repeated"), Weight()], ops=[Steps(4)])
        for name in TAKE_SPARSE
    ),
    Trajectory(options={"momentum": 0.8}, weights=[Weight(), Weight((5, 2), gradients="sparse")], ops=[Steps(4)]),
    # Without eps, an element that is updated though it has no gradient becomes 0/0.
    *(
        Trajectory(algorithm="Adagrad", options={"eps": 0.0}, weights=[Weight((3, 2), gradients=kind)], ops=[Steps(4)])
        for kind in SPARSE
    ),
    *(Trajectory(algorithm=name, ops=[RefuseSparse()]) for name in ALGORITHMS if name not in TAKE_SPARSE),
)
def sparse(subject: Subject, case: Trajectory) -> None:
    """SGD and Adagrad take sparse gradients. The others refuse (`RuntimeError`)."""
    play(subject, case)


@clause(
    "functional.isolation",
    "core",
    *(case for beside in ("decoys", "own", "reused") for case in busy(beside=beside)),
    *busy(ops=[Steps(), Rival(), Steps(2)]),
    *busy(beside="decoys", weights=[Weight(view="graph")]),
    *(Trajectory(algorithm=name, options={"maximize": True}, beside="reused", ops=[Steps(3)]) for name in ALGORITHMS),
    *(Trajectory(options={"momentum": 0.8, "nesterov": on}, beside="reused", ops=[Steps(3)]) for on in (False, True)),
    *(
        Trajectory(algorithm=name, options={"fused": True, "weight_decay": 0.2}, beside="reused", ops=[Steps(2)])
        for name in ("SGD", "Adam")
    ),
)
def isolation(subject: Subject, case: Trajectory) -> None:
    """Neither reads nor writes `.grad`. Neither changes nor keeps the gradients passed (`foreach` aside). Instances
    share nothing."""
    play(subject, case)


@clause(
    "functional.invalid",
    "core",
    *(
        Trajectory(algorithm=name, ops=[Miscount(how), Steps(), Miscount(how), Steps()])
        for name in ALGORITHMS
        for how in MISCOUNTS
    ),
    *(Trajectory(algorithm=name, ops=[BuildEmpty()]) for name in ALGORITHMS),
)
def invalid(subject: Subject, case: Trajectory) -> None:
    """Refuses a wrong number of gradients, and no parameters without the flag (`ValueError`)."""
    play(subject, case)
