"""What a drop-in for PyTorch's functional optimizers must do."""

from itertools import product
from typing import Any

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import ALGORITHMS, SPARSE, TAKE_SPARSE, WITH_STEP_PARAM, Trajectory, Weight
from ..judge import run_and_compare
from ..operations import BuildEmpty, Edit, Miscount, Newcomers, RefuseSparse, Rival, Steps
from ..operations.refusals import MISCOUNTS

# With these, every term of the update rule matters, and no two options have the same value.
_ALL_OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2},
    "Adam": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2, "amsgrad": True},
    "AdamW": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2, "amsgrad": True},
    "Adamax": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2},
    "Adagrad": {"lr_decay": 0.3, "weight_decay": 0.2, "initial_accumulator_value": 0.4, "eps": 0.05},
    "Adadelta": {"rho": 0.7, "eps": 0.05, "weight_decay": 0.2},
    "RMSprop": {"alpha": 0.7, "eps": 0.05, "weight_decay": 0.2, "momentum": 0.6, "centered": True},
    "Rprop": {"etas": (0.4, 1.5), "step_sizes": (0.03, 0.2)},
}


def with_all_options(*algorithms: str, **fields: Any) -> list[Trajectory]:
    """A case for each of the algorithms, or for all eight. It takes four steps, unless `ops` are given."""
    fields.setdefault("ops", [Steps(4)])
    return [Trajectory(algorithm=name, options=_ALL_OPTIONS[name], **fields) for name in algorithms or ALGORITHMS]


@clause(
    "functional.step",
    "core",
    *(Trajectory(algorithm=name, ops=[Steps(4)]) for name in ALGORITHMS),
    *with_all_options(ops=[Steps(4), Edit(), Steps(4)]),
    *with_all_options(*ALGORITHMS[:-1], lr_shape=(1,)),
)
def step(subject: Subject, case: Trajectory) -> None:
    """Follows `torch.optim` over many steps, for every option, alone and combined, over its whole valid range."""
    run_and_compare(subject, case)


@clause(
    "functional.step-param",
    "core",
    *with_all_options(*WITH_STEP_PARAM, weights=[Weight(unlisted=True)] * 2),
    *with_all_options(*WITH_STEP_PARAM, ops=[Steps(), Steps(by_param=True, omit=[0]), Steps(by_param=True), Steps()]),
    *with_all_options(*WITH_STEP_PARAM, ops=[Newcomers(), Steps()]),
)
def step_param(subject: Subject, case: Trajectory) -> None:
    """For SGD, Adam and AdamW, `step_param` follows `torch.optim` too, in any order of parameters."""
    run_and_compare(subject, case)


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
    run_and_compare(subject, case)


@clause(
    "functional.isolation",
    "core",
    *with_all_options(beside="decoys"),
    *with_all_options(beside="own"),
    *with_all_options(beside="reused"),
    *with_all_options(ops=[Steps(), Rival(), Steps(2)]),
    *with_all_options(beside="decoys", weights=[Weight(view="graph")]),
    *(Trajectory(algorithm=name, options={"maximize": True}, beside="reused", ops=[Steps(3)]) for name in ALGORITHMS),
    Trajectory(options={"momentum": 0.8, "nesterov": False}, beside="reused", ops=[Steps(3)]),
    Trajectory(options={"momentum": 0.8, "nesterov": True}, beside="reused", ops=[Steps(3)]),
    Trajectory(algorithm="SGD", options={"fused": True, "weight_decay": 0.2}, beside="reused", ops=[Steps(2)]),
    Trajectory(algorithm="Adam", options={"fused": True, "weight_decay": 0.2}, beside="reused", ops=[Steps(2)]),
)
def isolation(subject: Subject, case: Trajectory) -> None:
    """Neither reads nor writes `.grad`. Neither changes nor keeps the gradients passed (`foreach` aside). Instances
    share nothing."""
    run_and_compare(subject, case)


@clause(
    "functional.invalid",
    "core",
    *(
        Trajectory(algorithm=name, ops=[Miscount(how), Steps(), Miscount(how), Steps()])
        for name, how in product(ALGORITHMS, MISCOUNTS)
    ),
    *(Trajectory(algorithm=name, ops=[BuildEmpty()]) for name in ALGORITHMS),
)
def invalid(subject: Subject, case: Trajectory) -> None:
    """Refuses a wrong number of gradients, and no parameters without the flag (`ValueError`)."""
    run_and_compare(subject, case)
