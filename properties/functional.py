"""The features of the part `functional`. Each algorithm is code of its own, and so has a design of its own.

The generated cases depend on the names and the order of features, values and constraints, and on the order of the
random draws. Changing any of these changes the clauses' digests.
"""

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
    lookup_owner,
    step_param_owner,
    tensor_lr_owner,
)
from conformance.parts.functional.operations import registry
from conformance.parts.functional.options import invalid_options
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
    invalid = [options for options in invalid_options(algorithm) if "nan" not in repr(options)]  # NaN equals nothing
    features: dict[str, Any] = {}
    for name, values in _OPTIONS[algorithm].items():
        features[f"options_{name}"] = values
    features |= {
        "options_maximize": _ON,
        "options_foreach": _ON,
        "lr": Feature((0.1, 1e-3, Among(1.5, 1), 0.0), "functional.step", costly=1),
        "default_lr": Feature(_BOTH, "functional.defaults"),
        "lr_shape": Feature((None, ()), "functional.step"),
        "lr_vector": Feature((None, (1,)), tensor_lr_owner(Trajectory(algorithm=algorithm, lr_shape=(1,))), "lr_shape"),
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
        "looked_up": Feature(_BOTH, lookup_owner(Trajectory(algorithm=algorithm))),
        "beside": ("", "decoys", "own", "reused"),
        "positional": _BOTH,
        "Miscount_how": ("", Among("fewer", "none"), "more-none"),
        "BuildInvalid_options": ({}, Among(*invalid)),
    }
    if algorithm == "SGD":
        features["sparse"] = Feature(("", "sparse", "repeated", "elements"), _SPARSE, "Weight_gradients")
    elif algorithm in TAKE_SPARSE:
        features["sparse"] = Feature(("", *SPARSE), _SPARSE, "Weight_gradients")
    else:
        features["RefuseSparse_stepped"] = _BOTH
    return features


_CONSTRAINTS: list[Any] = [
    lambda options_nesterov, options_momentum, options_dampening: (
        not options_nesterov or (options_momentum and not options_dampening)
    ),
    requires("options_dampening", "options_momentum"),  # without which it has no effect
    *excludes("options_foreach", "options_fused", "beside"),
    *excludes("options_fused", "Weight_transposed", "Weight_view", "complex", "sparse"),  # fused kernels ignore strides
    lambda options_fused, Weight_gradients: not options_fused or Weight_gradients not in ("nan", "inf"),
    # Fused SGD is wrong in 16 bits. `options_momentum` limits the rule to the designs that have that option.
    lambda options_fused, options_momentum, Weight_dtype: not options_fused or "16" not in Weight_dtype,
    # The variance would be round-off alone. In float16 squares underflow, and luck decides on a NaN.
    lambda options_centered, options_alpha, Weight_dtype: (
        not options_centered or (options_alpha != 0 and Weight_dtype != "float16")
    ),
    lambda options_centered, options_weight_decay, Weight_gradients, scale: (
        not (options_centered and options_weight_decay)
        or (scale >= 1 and Weight_gradients in ("random", "steady", "alternating"))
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
    lambda lr_shape, options_foreach: lr_shape is None or not options_foreach,
    lambda lr_shape, options_fused: lr_shape is None or not options_fused,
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
    lambda options_fused, options_momentum, Steps_omit: not (options_fused and options_momentum and Steps_omit),
    lambda options_fused, options_momentum, Steps_none: not (options_fused and options_momentum and Steps_none),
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
# Only AdamW decays by default, so only there must a masked weight have the decay turned off.
_MASK_NEEDS_ZERO_DECAY = Rule(
    ("Weight_masked", "options_weight_decay"), lambda masked, decay: not masked or decay is not None
)


def _build(algorithm: str, row: Row, details: random.Random) -> Trajectory:
    """One weight has all the traits of the row. The others share some."""
    traits = given(row, "Weight")
    for name, field in (("complex", "dtype"), ("conjugate", "view"), ("sparse", "gradients")):
        if row.get(name):
            traits[field] = row[name]
    weights = [Weight(**traits)]
    for _ in range(row["count"] - 1):
        shared = {}
        for name in ("shape", "dtype", "unlisted"):
            if name in traits and details.random() < 0.5:
                shared[name] = traits[name]
        weights.append(Weight(**shared))
    case_fields = fields(row, Trajectory)
    if row.get("default_lr"):
        case_fields["lr"] = None
    if row.get("lr_vector"):
        case_fields["lr_shape"] = row["lr_vector"]
    return Trajectory(
        details.randrange(100),
        algorithm,
        options=given(row, "options"),
        weights=details.sample(weights, len(weights)),
        **case_fields,
    )


def _read(case: Trajectory) -> Iterator[tuple[str, Any]]:
    """The features of a finished case that are not fields of it."""
    yield "count", len(case.weights)
    yield "default_lr", case.lr is None
    # A row has the plain value beside `default_lr`, `complex` or `sparse`, which then replaces it in the case.
    if case.lr is None:
        yield "lr", 0.1
    for weight in case.weights:
        if "complex" in weight.dtype:
            yield "Weight_dtype", "float32"
        if weight.gradients in SPARSE:
            yield "Weight_gradients", "random"


def _build_for_accelerator(algorithm: str, row: Row, details: random.Random) -> Trajectory:
    case = _build(algorithm, row | {"options_fused": None}, details)
    return dataclasses.replace(case, fused_on_card=bool(row["options_fused"]))


def _algorithm_design(algorithm: str, device_type: str) -> Design:
    features, build = _features(algorithm), _build
    if device_type != "cpu" and algorithm in FUSE_ONLY_ON_CPU:
        features["options_fused"] = Feature(_ON, "functional.validation", "fused_on_card")
        build = _build_for_accelerator
    operations = [ops.Steps, ops.Edit, ops.HalveRate, ops.Rival, ops.Miscount, ops.BuildEmpty, ops.BuildInvalid]
    if algorithm in WITH_STEP_PARAM:
        operations.append(ops.Newcomers)
    further = {"functional.step": 20, "functional.sparse": 0}
    if algorithm in TAKE_SPARSE:
        further["functional.sparse"] = 30
    else:
        operations.append(ops.RefuseSparse)
    constraints = list(_CONSTRAINTS)
    if algorithm == "AdamW":
        constraints.append(_MASK_NEEDS_ZERO_DECAY)
    return Design(
        kinds=(Trajectory, Weight),
        features=features,
        constraints=constraints,
        build=partial(build, algorithm),
        base=("functional.step",),
        operations=operations,
        filler=partial(ops.Steps, 3),
        read=_read,
        further=further,
        explored=1,
        fixed={"algorithm": algorithm, "in_ddp": ""},
    )


def _build_in_ddp(algorithm: str, row: Row, details: random.Random) -> Trajectory:
    case = _build(algorithm, row | {"count": 2}, details)
    return dataclasses.replace(case, ops=[ops.Steps(4)])


def _in_ddp_design(algorithm: str) -> Design:
    """Cases on ranks are slow, so these vary only a few options."""
    features: dict[str, Any] = {}
    for name, values in _OPTIONS[algorithm].items():
        if name in ("momentum", "nesterov", "amsgrad"):
            features[f"options_{name}"] = Feature(values[:3], "functional.in-ddp")
    features["options_weight_decay"] = Feature((None, 0.3), "functional.in-ddp")
    features["options_maximize"] = Feature(_ON, "functional.in-ddp")
    features["in_ddp"] = ("one-bucket", "many-buckets")
    return Design(
        kinds=(Trajectory, Weight),
        features=features,
        constraints=[requires("options_nesterov", "options_momentum")],
        build=partial(_build_in_ddp, algorithm),
        base=("functional.in-ddp",),
        fixed={"algorithm": algorithm},
    )


def _build_long_run(row: Row, details: random.Random) -> Trajectory:
    """Past the step counts at which a counter in bfloat16 stalls (256), and a bias correction might be dropped."""
    algorithm = row["algorithm"]
    options: dict[str, Any] = {}
    if algorithm == "SGD":
        options["momentum"] = 0.9
    elif algorithm == "Adagrad":
        options["lr_decay"] = 0.1
    elif "betas" in _OPTIONS[algorithm]:
        options["betas"] = (0.9, 0.999)
    weights = [Weight((2,), "float64", "steady"), Weight((2,), "bfloat16", "late", from_zero=True)]
    return Trajectory(algorithm=algorithm, lr=0.01, options=options, weights=weights, ops=[ops.Steps(1100)])


def _long_run_design() -> Design:
    return Design(
        kinds=(Trajectory,),
        features={"algorithm": ALGORITHMS},
        constraints=[],
        build=_build_long_run,
        base=("functional.step",),
        fixed={"lr": 0.01},
    )


def _registry_design() -> Design:
    return Design(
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


def designs(settings: Settings) -> list[Design]:
    by_algorithm = [_algorithm_design(algorithm, settings.placement.device) for algorithm in ALGORITHMS]
    return [*by_algorithm, _long_run_design(), *map(_in_ddp_design, WITH_STEP_PARAM), _registry_design()]
