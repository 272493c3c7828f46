"""The features of the part `functional`. Each algorithm is code of its own, and so has a design of its own."""

import dataclasses
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from conformance.parts.functional import operations as ops
from conformance.parts.functional.cases import (
    ALGORITHMS,
    DENSE,
    FUSE_ONLY_ON_CPU,
    SPARSE,
    TAKE_SPARSE,
    WITH_STEP_PARAM,
    Registry,
    Trajectory,
    Weight,
    step_param_owner,
)
from conformance.parts.functional.clauses import registry
from conformance.runner.settings import Settings

from .design import Among, Design, Feature, Row, Rule, excludes, fields, given, requires

_BOTH, _ON = (False, True), (None, True)
_DECAY, _EPS = (None, 0.0, 0.3, Among(1e-3, 2.0, 1)), (None, 0.0, Among(1e-3, 0.05), 0.5)
_BETAS = (
    None,
    (0.5, 0.7),
    (0.0, 0.9),
    (0.9, 0.0),
    (0.0, 0.0),
    (0.5, 0.999),
    (0.999, 0.5),
    Among((0.99, 0.999), (0.999, 0.9999)),
)
_ADAM = {"betas": _BETAS, "eps": _EPS, "weight_decay": _DECAY}

# Each option's valid range: its edges, and values large enough for its term to matter. None leaves it out.
_OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {
        "momentum": (None, 0.0, 0.9, 0.3, Among(1.0, 1.2, 1)),
        "dampening": (None, 0.4, 1.0, Among(1.5, -0.5)),
        "weight_decay": _DECAY,
        "nesterov": _ON,
        "fused": _ON,
    },
    "Adam": {**_ADAM, "amsgrad": _ON, "fused": _ON},
    "AdamW": {**_ADAM, "amsgrad": _ON, "fused": _ON},
    "Adamax": _ADAM,
    "Adagrad": {
        "lr_decay": (None, 0.5, Among(1e-3, 3.0)),
        "weight_decay": _DECAY,
        "initial_accumulator_value": (None, 0.3, Among(10.0, 1)),
        "eps": _EPS,
        "fused": _ON,
    },
    "Adadelta": {"rho": (None, 0.0, 0.4, 1.0), "eps": _EPS, "weight_decay": _DECAY},
    "RMSprop": {
        "alpha": (None, 0.0, 0.5, 1.0),
        "eps": _EPS,
        "weight_decay": _DECAY,
        "momentum": (None, 0.8, 1.0),
        "centered": _ON,
    },
    "Rprop": {
        "etas": (None, (0.1, 3.0), (0.9, 1.01)),
        "step_sizes": (None, (0.05, 0.2), (0.0, 0.01), (0.5, 0.5), (2.0, 9.0)),
    },
}
_COMPLEX, _SPARSE = "functional.complex", "functional.sparse"


def _features(algorithm: str) -> dict[str, Any]:
    by_param = step_param_owner(Trajectory(algorithm=algorithm))
    found: dict[str, Any] = {
        **{
            f"options_{name}": values
            for name, values in (_OPTIONS[algorithm] | {"maximize": _ON, "foreach": _ON}).items()
        },
        "lr": Feature((0.1, 1e-3, Among(1.5, 1), 0.0), "functional.step", costly=1),
        "default_lr": Feature(_BOTH, "functional.defaults"),
        "lr_shape": Feature((None, ()), "functional.step"),
        "lr_vector": Feature(
            (None, (1,)), f"functional.{'validation' if algorithm == 'Rprop' else 'step'}", "lr_shape"
        ),
        "count": (2, 1, 5),
        "scale": Feature((1.0, 1e-4, 1e3, 1e-9), costly=1),
        "Weight_shape": ((4,), (), (0,), (2, 3), Among((1,), (3, 1, 13))),
        "Weight_dtype": Feature(("float32", "float64", "bfloat16", "float16"), "functional.step"),
        "Weight_gradients": Feature(DENSE, "functional.step"),
        "Weight_view": Feature(("", "strided", "transposed", "graph"), "functional.step"),
        **dict.fromkeys(("Weight_transposed", "Weight_from_zero", "Weight_plain_tensor", "flat", "in_tuples"), _BOTH),
        **dict.fromkeys(("Weight_masked", "Edit_replaces"), _BOTH),
        "Steps_times": Feature((0, 6, 70), costly=1),
        "complex": Feature(("", Among("complex64", "complex128")), _COMPLEX, "Weight_dtype"),
        "conjugate": Feature(("", "conjugate"), _COMPLEX, "Weight_view"),
        "Weight_unlisted": Feature(_BOTH, by_param),
        "Steps_by_param": Feature(_BOTH, by_param),
        "Steps_omit": Feature(([], Among([0], [1])), by_param),
        "Steps_none": ([], [0], Among([1], [0, 1])),
        "looked_up": Feature(_BOTH, "functional.lookup" if algorithm in WITH_STEP_PARAM else by_param),
        "beside": ("", "decoys", "own", "reused"),
        "positional": _BOTH,
        "Miscount_how": ("", Among("fewer", "none"), "more-none"),
        "BuildInvalid_options": ({}, Among(*(one for one in ops.invalid_options(algorithm) if "nan" not in repr(one)))),
    }
    if algorithm in TAKE_SPARSE:
        return found | {"sparse": Feature(("", *SPARSE[: 3 + (algorithm == "Adagrad")]), _SPARSE, "Weight_gradients")}
    return found | {"RefuseSparse_stepped": _BOTH}


_CONSTRAINTS: list[Any] = [
    lambda options_nesterov, options_momentum, options_dampening: (
        not options_nesterov or (options_momentum and not options_dampening)
    ),
    requires("options_dampening", "options_momentum"),  # without which it has no effect
    *excludes("options_foreach", "options_fused", "beside"),
    *excludes("options_fused", "Weight_transposed", "Weight_view", "complex", "sparse"),  # they ignore strides
    lambda options_fused, Weight_gradients: not options_fused or Weight_gradients not in ("nan", "inf"),
    lambda options_fused, options_momentum, Weight_dtype: (
        not options_fused or "16" not in Weight_dtype
    ),  # SGD's is wrong
    # The variance would be round-off alone. In float16 squares underflow, and luck decides on a NaN.
    lambda options_centered, options_alpha, Weight_dtype: (
        not options_centered or (options_alpha != 0 and Weight_dtype != "float16")
    ),
    lambda options_centered, options_weight_decay, Weight_gradients, scale: (
        not (options_centered and options_weight_decay) or (scale >= 1 and Weight_gradients in DENSE[:3])
    ),
    # Decay feeds the weights back into the gradients. Over many steps that can be chaotic, and no tolerance holds.
    lambda Steps_times, options_weight_decay: Steps_times < 70 or not options_weight_decay,
    # A weight that comes back to exactly 0 would leave 0 / 0.
    lambda options_eps, options_weight_decay, Weight_from_zero: (
        options_eps != 0 or not (options_weight_decay and Weight_from_zero)
    ),
    lambda options_etas, Weight_gradients: Weight_gradients != "nan",
    lambda default_lr, lr, lr_shape: not default_lr or (lr == 0.1 and lr_shape is None),
    lambda lr_vector, lr_shape: not lr_vector or lr_shape is None,
    *excludes("lr_vector", "default_lr", "options_foreach", "options_fused"),
    *(
        Rule(("lr_shape", name), lambda shape, on: shape is None or not on)
        for name in ("options_foreach", "options_fused")
    ),
    lambda Weight_shape, Weight_transposed, Weight_view: (
        Weight_shape == (2, 3) or not (Weight_transposed or Weight_view == "transposed")
    ),
    *excludes("flat", "Weight_transposed"),
    *excludes("Weight_masked", "options_weight_decay", "complex"),
    lambda Weight_masked, Weight_shape: not Weight_masked or Weight_shape != (0,),
    lambda complex, Weight_dtype: not complex or Weight_dtype == "float32",
    lambda complex, Weight_gradients: not complex or Weight_gradients not in ("nan", "inf"),
    lambda HalveRate, lr_shape, lr_vector: not HalveRate or lr_shape is not None or lr_vector,
    # Fused SGD raises where only some parameters have momentum yet.
    *(
        Rule(("options_fused", "options_momentum", name), lambda *on: not all(on))
        for name in ("Steps_omit", "Steps_none")
    ),
    requires("conjugate", "complex"),
    *excludes("conjugate", "Weight_view"),
    requires("Steps_omit", "Steps_by_param"),
    *excludes("looked_up", "Weight_unlisted"),
    lambda Miscount_how, looked_up, Weight_unlisted, count: (
        Miscount_how != "fewer" or not (looked_up or (Weight_unlisted and count == 1))
    ),
    lambda sparse, Weight_gradients, Weight_shape, Weight_dtype: (
        not sparse or (Weight_gradients == "random" and Weight_shape not in ((), (0,)) and "16" not in Weight_dtype)
    ),
    *excludes("sparse", "options_weight_decay", "Weight_view", "complex", "options_foreach"),
    # On the CPU, adding single elements to a slice counts the slice's offset twice, and writes beyond its end.
    lambda sparse, flat, Weight_shape: not (sparse and flat) or (Weight_shape == (2, 3) and sparse != "elements"),
    lambda sparse, Weight_shape: sparse != "elements" or Weight_shape == (2, 3),
]
# AdamW alone decays by default.
_UNDECAYED = Rule(("Weight_masked", "options_weight_decay"), lambda masked, decay: not masked or decay is not None)


def _build(algorithm: str, row: Row, details: random.Random) -> Trajectory:
    """One weight has all the traits of the row. The others share some."""
    traits = given(row, "Weight")
    for name, field in (("complex", "dtype"), ("conjugate", "view"), ("sparse", "gradients")):
        traits |= {field: row[name]} if row.get(name) else {}
    weights = [Weight(**traits)]
    for _ in range(row["count"] - 1):
        shared = [name for name in ("shape", "dtype", "unlisted") if name in traits and details.random() < 0.5]
        weights.append(Weight(**{name: traits[name] for name in shared}))
    own: Row = fields(row, Trajectory) | ({"lr": None} if row.get("default_lr") else {})
    own |= {"lr_shape": row["lr_vector"]} if row.get("lr_vector") else {}
    return Trajectory(
        details.randrange(100),
        algorithm,
        options=given(row, "options"),
        weights=details.sample(weights, len(weights)),
        **own,
    )


def _read(case: Trajectory) -> Iterator[tuple[str, Any]]:
    yield from {"count": len(case.weights), "default_lr": case.lr is None}.items()
    # These take the place of the plain values.
    yield from [("lr", 0.1)] * (case.lr is None)
    yield from (("Weight_dtype", "float32") for weight in case.weights if "complex" in weight.dtype)
    yield from (("Weight_gradients", "random") for weight in case.weights if weight.gradients in SPARSE)


def _build_for_a_card(algorithm: str, row: Row, details: random.Random) -> Trajectory:
    case = _build(algorithm, row | {"options_fused": None}, details)
    return dataclasses.replace(case, fused_on_card=bool(row["options_fused"]))


def _design(algorithm: str, device_type: str) -> Design:
    features, build = _features(algorithm), _build
    if device_type != "cpu" and algorithm in FUSE_ONLY_ON_CPU:
        features["options_fused"] = Feature(_ON, "functional.validation", "fused_on_card")
        build = _build_for_a_card
    operations = [ops.Steps, ops.Edit, ops.HalveRate, ops.Rival, ops.Miscount, ops.BuildEmpty, ops.BuildInvalid]
    operations += [ops.Newcomers] * (algorithm in WITH_STEP_PARAM) + [ops.RefuseSparse] * (algorithm not in TAKE_SPARSE)
    return Design(
        kinds=(Trajectory, Weight),
        features=features,
        constraints=_CONSTRAINTS + [_UNDECAYED] * (algorithm == "AdamW"),
        build=partial(build, algorithm),
        base=("functional.step",),
        operations=operations,
        filler=partial(ops.Steps, 3),
        read=_read,
        further={"functional.step": 20, "functional.sparse": 30 * (algorithm in TAKE_SPARSE)},
        explored=1,
        fixed={"algorithm": algorithm, "in_ddp": ""},
    )


def _in_ddp(algorithm: str) -> Design:
    """On ranks, so it meets the options alone."""
    options = {
        name: values for name, values in _OPTIONS[algorithm].items() if name in ("momentum", "nesterov", "amsgrad")
    }
    options |= {"weight_decay": (None, 0.3), "maximize": _ON}
    features = {f"options_{name}": values[:3] for name, values in options.items()}
    return Design(
        kinds=(Trajectory, Weight),
        features={name: Feature(values, "functional.in-ddp") for name, values in features.items()}
        | {"in_ddp": ("one-bucket", "many-buckets")},
        constraints=[requires("options_nesterov", "options_momentum")],
        build=lambda row, details: dataclasses.replace(
            _build(algorithm, row | {"count": 2}, details), ops=[ops.Steps(4)]
        ),
        base=("functional.in-ddp",),
        fixed={"algorithm": algorithm},
    )


def _lasting(row: Row, details: random.Random) -> Trajectory:
    """Past the step counts at which a counter in bfloat16 stalls (256), and a bias correction might be dropped."""
    slow = {"momentum": 0.9} if row["algorithm"] == "SGD" else {"lr_decay": 0.1, "betas": (0.9, 0.999)}
    options = {name: value for name, value in slow.items() if name in _OPTIONS[row["algorithm"]]}
    weights = [Weight((2,), "float64", "steady"), Weight((2,), "bfloat16", "late", from_zero=True)]
    return Trajectory(0, row["algorithm"], 0.01, options=options, weights=weights, ops=[ops.Steps(1100)])


def designs(settings: Settings) -> list[Design]:
    keys = Design(
        kinds=(Registry,),
        features={
            "kind": list(registry.KEYS),
            "Register_key": (0, 1, 2),
            "Register_value": ("", *registry.VALUES),
            "Register_again": _BOTH,
            "LookUp_key": (0, 1, 2),
            "LookUp_arguments": list(registry.ARGUMENTS),
        },
        constraints=[],
        build=lambda row, details: Registry(kind=row["kind"], algorithm=details.choice(ALGORITHMS)),
        base=("functional.register",),
        operations=(registry.Register, registry.LookUp),
        filler=registry.Register,
        explored=20,
    )
    lasting = Design((Trajectory,), {"algorithm": ALGORITHMS}, [], _lasting, ("functional.step",), fixed={"lr": 0.01})
    by_algorithm = [_design(algorithm, settings.placement.device) for algorithm in ALGORITHMS]
    return [*by_algorithm, lasting, *map(_in_ddp, WITH_STEP_PARAM), keys]
