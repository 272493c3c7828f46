"""Trajectories for the functional optimizers."""

from collections.abc import Callable, Sequence
from typing import Any

from conformance.functional.cases import ALGORITHMS, TAKE_SPARSE, WITH_STEP_PARAM, Trajectory, Weight
from conformance.functional.clauses.stepping import BUSY

from .space import Choose, Space

_DECAY = (0.0, 0.3, 1e-3, 2.0)
_EPS = (1e-8, 0.0, 1e-3, 0.5)
_FLAG = (False, True)
_BETAS = ((0.9, 0.999), (0.5, 0.7), (0.0, 0.9), (0.9, 0.0), (0.0, 0.0), (0.99, 0.5), (0.999, 0.9999))
_ADAM: dict[str, Sequence[Any]] = {"betas": _BETAS, "eps": _EPS, "weight_decay": _DECAY}

# Each option's valid range: its edges, and values large enough for its term to matter.
_OPTIONS: dict[str, dict[str, Sequence[Any]]] = {
    "SGD": {
        "momentum": (0.0, 0.9, 0.3, 1.0, 1.2),
        "dampening": (0.0, 0.4, 1.0, 1.5, -0.5),
        "weight_decay": _DECAY,
        "nesterov": _FLAG,
    },
    "Adam": {**_ADAM, "amsgrad": _FLAG},
    "AdamW": {**_ADAM, "amsgrad": _FLAG},
    "Adamax": _ADAM,
    "Adagrad": {
        "lr_decay": (0.0, 0.5, 1e-3, 3.0),
        "weight_decay": _DECAY,
        "initial_accumulator_value": (0.0, 0.3, 10.0),
        "eps": _EPS,
    },
    "Adadelta": {"rho": (0.9, 0.0, 0.4, 1.0), "eps": (1e-6, *_EPS[1:]), "weight_decay": _DECAY},
    "RMSprop": {
        "alpha": (0.99, 0.0, 0.5, 1.0),
        "eps": _EPS,
        "weight_decay": _DECAY,
        "momentum": (0.0, 0.8, 1.0),
        "centered": _FLAG,
    },
    "Rprop": {
        "etas": ((0.5, 1.2), (0.1, 3.0), (0.9, 1.01)),
        "step_sizes": ((1e-6, 50.0), (0.05, 0.2), (0.0, 0.01), (0.5, 0.5), (2.0, 9.0)),
    },
}
_FUSED = ("SGD", "Adam", "AdamW", "Adagrad")
_REAL = ("float32", "float64", "bfloat16", "float16")
_DENSE = ("random", "steady", "alternating", "fading", "gaps", "zeros", "nan", "late")
_ABSENCES = ([1], [2], [1, 2, 3], [2, 4], list(range(1, 41)), [3, 4, 5])


def _options(choose: Choose, algorithm: str) -> dict[str, Any]:
    forced = choose.forced[0]
    names = [name for name in (*_OPTIONS[algorithm], "maximize") if name in choose.axes]
    options = {name: choose(name) for name in names if choose.wants(name) or choose.chance()}
    if forced == "dampening":
        options["momentum"] = options.get("momentum") or 0.9  # without which it has no effect
    if options.get("nesterov") and forced in ("momentum", "dampening"):
        del options["nesterov"]
    if options.get("nesterov"):
        options |= {"momentum": options.get("momentum") or 0.9, "dampening": 0.0}
    if options.get("centered") and options.get("alpha") == 0:  # the variance would be round-off alone
        del options["centered" if forced == "alpha" else "alpha"]
    return options


def _trajectory(algorithm: str, given: dict[str, Any] | None = None) -> Callable[[Choose], Trajectory]:
    def build(choose: Choose) -> Trajectory:
        def pick(axis: str, otherwise: Any, one_in: int = 2) -> Any:
            return choose.rarely(axis, one_in) if axis in choose.axes else otherwise

        options = _options(choose, algorithm) if given is None else dict(given)
        kernel, steps = pick("kernel", "", 4), pick("steps", 6, 4)
        weights = []
        for _ in range(pick("count", 2)):
            shape, dtype, gradients = pick("shape", (4,)), pick("dtype", "float32"), pick("gradients", "random")
            trait = pick("trait", "", 4)
            if trait == "transposed" and kernel == "fused":  # fused kernels ignore strides
                trait = ""
            view = pick("view", "", 4)
            view = "" if kernel == "fused" else view
            shape = (3, 2) if "transposed" in (trait, view) else shape
            gradients = "random" if gradients == "nan" and (algorithm == "Rprop" or kernel == "fused") else gradients
            if algorithm == "SGD" and kernel == "fused" and "16" in dtype:  # torch.optim itself is wrong there
                dtype = "float32"
            if options.get("centered") and dtype == "float16":  # squares underflow, and luck decides on a NaN
                dtype = "bfloat16"
            weights.append(
                Weight(shape, dtype, gradients, pick("absent", []), view=view, **{trait: True} if trait else {})
            )
        if "absent" in choose.axes and choose.chance():
            weights.insert(choose.number(0, len(weights)), Weight())
        options |= {kernel: True} if kernel else {}
        variant = choose("variant") if "variant" in choose.axes else ""
        rest = (steps, pick("scale", 1.0, 3), pick("flat", False, 4), variant)
        return Trajectory(choose.number(0, 99), algorithm, choose("lr"), options, weights, *rest)

    return build


def _busy(algorithm: str, decay: bool) -> Callable[[Choose], Trajectory]:
    """Every term at once, so that each kind of gradient meets each. Decay would hide a gradient of zero."""
    options = {name: value for name, value in BUSY[algorithm].items() if decay or name != "weight_decay"}
    return _trajectory(algorithm, options)


def _unequal_betas(choose: Choose) -> Trajectory:
    """Long enough for one bias correction to reach 1 while the other is far from it."""
    options = {"betas": choose("betas")}
    return Trajectory(0, choose("algorithm"), 0.01, options, [Weight((2,), "float64", "steady")], steps=70)


def _long(choose: Choose) -> Trajectory:
    """Past the step counts at which a counter in bfloat16 stalls (256), and a bias correction might be dropped."""
    algorithm = choose("algorithm")
    options: dict[str, Any] = (
        {"betas": (0.99, 0.999)} if "betas" in _OPTIONS[algorithm] else {"momentum": 0.9} if algorithm == "SGD" else {}
    )
    options |= {"lr_decay": 0.1} if algorithm == "Adagrad" else {}
    weights = [Weight((2,), "float64", "steady"), Weight((2,), "bfloat16", "late", from_zero=True)]
    return Trajectory(0, algorithm, 0.01, options, weights, steps=1100)


def spaces() -> dict[str, list[Space]]:
    def over(algorithms: Sequence[str], each: int, without: Sequence[str] = (), **more: Sequence[Any]) -> list[Space]:
        def axes(algorithm: str) -> dict[str, Sequence[Any]]:
            options = {"lr": (0.1, 0.0, 1e-3, 1.5), **_OPTIONS[algorithm], "maximize": _FLAG, **more}
            if "kernel" in options and algorithm in _FUSED:
                options["kernel"] = (*options["kernel"], "fused")
            return {name: values for name, values in options.items() if name not in without}

        return [Space(_trajectory(algorithm), axes(algorithm), each) for algorithm in algorithms]

    def busily(algorithms: Sequence[str], **axes: Sequence[Any]) -> list[Space]:
        builds = [_busy(algorithm, decay) for algorithm in algorithms for decay in _FLAG]
        return [Space(build, {"lr": (0.1,), **axes}, 1) for build in builds]

    tensors: dict[str, Any] = {
        "shape": ((4,), (), (0,), (2, 3), (1,), (3, 1, 13)),
        "dtype": _REAL,
        "gradients": _DENSE,
        "scale": (1.0, 1e-4, 1e3, 1e-9),
        "count": (2, 1, 5),
        "steps": (6, 1, 40),
        "trait": ("", "from_zero", "transposed", "plain_tensor"),
        "view": ("", "strided", "transposed"),
        "flat": _FLAG,
    }
    kernels: dict[str, Any] = {"kernel": ("", "foreach")}
    by_param = ("", "listed", "mixed")
    rest = [name for name in ALGORITHMS if name not in WITH_STEP_PARAM]
    sparse: dict[str, Any] = {
        "gradients": ("repeated", "sparse", "random"),
        "shape": ((5, 2), (4,), (1, 3)),
        "dtype": _REAL[:2],
    }
    return {
        "functional.step": [
            *over(ALGORITHMS, 3, **tensors, **kernels),
            *busily(ALGORITHMS, gradients=_DENSE, dtype=_REAL),
            Space(_long, {"algorithm": ALGORITHMS}, 1),
            *(
                Space(_unequal_betas, {"algorithm": [name], "betas": ((0.5, 0.999), (0.999, 0.5))}, 1)
                for name in _OPTIONS
                if "betas" in _OPTIONS[name]
            ),
        ],
        "functional.step-param": [
            *over(WITH_STEP_PARAM, 2, **tensors, **kernels, variant=by_param),
            *busily(WITH_STEP_PARAM, gradients=_DENSE),
        ],
        "functional.step-param.all": over(rest, 2, dtype=_REAL, count=(2, 5), variant=by_param),
        "functional.none-gradient": over(ALGORITHMS, 2, absent=_ABSENCES, count=(2, 1, 4), variant=("", "with-none")),
        "functional.complex": [
            *over(
                ALGORITHMS,
                2,
                dtype=("complex64", "complex128", "float32"),
                shape=((4,), (), (2, 2)),
                view=("", "strided"),
                variant=by_param[:2],
            ),
            *busily(ALGORITHMS, dtype=("complex64",), view=("conjugate",), variant=by_param[:2]),
        ],
        "functional.defaults": over(ALGORITHMS, 2, lr=(None,), dtype=("float64",), scale=(1.0, 1e-6)),
        "functional.positional": over(ALGORITHMS, 2, lr=(0.1,)),
        "functional.isolation": [
            *over(ALGORITHMS, 2, lr=(0.1,), dtype=_REAL[:3]),
            *over(WITH_STEP_PARAM, 2, lr=(0.1,), variant=("by-param",)),
        ],
        "functional.invalid": over(
            ALGORITHMS,
            2,
            [name for table in _OPTIONS.values() for name in table],
            lr=(0.1,),
            count=(1, 2, 5),
            variant=("fewer", "more", "none"),
        ),
        "functional.sparse": [
            *over(TAKE_SPARSE, 3, ["weight_decay"], **sparse),
            *over(["SGD"], 2, ["weight_decay"], **sparse, variant=("listed",)),
            *over(
                [name for name in ALGORITHMS if name not in TAKE_SPARSE],
                2,
                ["betas", "eps"],
                lr=(0.1,),
                gradients=("sparse",),
            ),
        ],
        "functional.in-ddp": over(
            WITH_STEP_PARAM, 2, ["betas", "eps", "dampening"], lr=(0.1,), variant=("", "many-buckets")
        ),
    }
