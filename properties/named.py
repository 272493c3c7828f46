"""The features of the part `named_optimizer`, and the constraints among them."""

import dataclasses
import itertools
import random
from collections.abc import Iterator
from typing import Any

from conformance.parts.named import operations as ops
from conformance.parts.named.cases import GLUES, Param, Program, Redistributed, Shard, Shards
from conformance.parts.named.clauses.shards import RECOUNTS, RELAYOUTS
from conformance.parts.named.operations import groups, loading, protocol, refusals, training
from conformance.parts.named.optimizers import WRAPPED
from conformance.parts.named.side import COPIES, GIVEN, PASSINGS
from conformance.runner.settings import Settings

from .design import Among, Design, Feature, Row, Rule, excludes, fields, given, requires

_NAMES = {
    "": ["m", "b", "z", "a", "k", "c"],
    "dotted": ["layers.10.weight", "layers.2.weight", "layers.1.weight", "layers.1.weight_g", "layers.1", "head.bias"],
    "wrapper-like": ["module.w", "w", "_orig_mod.w", "module.module.w", "x.module.w", "_fsdp_wrapped_module.w"],
    "reserved": ["state", "params", "step", "lr", "param_groups", "exp_avg"],
    "digits": ["1", "0", "10", "2", "01", "-1"],
    "case-and-space": ["W", "w", " w", "", "größe", "权重"],
}
_NOTES = Among(0, False, "", "decay", [1, 2], (None, (2, 3)), {"a": [0.5]}, float("inf"), 2**60 + 1, "none")
_FLAWS = ("", Among(*groups.FLAWS_OF_ADDITIONS[:3]), "repeated", Among(*list(groups.FLAWS)[4:]))
_FORMS_OF_PARAMS = ("", Among("tuple", "view"), "generator", "tensor")
_BOTH = (False, True)
_LOADS = [name for name in ops.__all__ if issubclass(getattr(ops, name), loading.Load)]
_WITH_SCALARS = Among("NAdam", "ASGD")
_SHARDABLE = ("Adam", "AMSGrad", "SGD", "Momentum", "Adamax", "PlainNumbers")
_FORMS, _IDENTITY = "named.groups.forms", "named.load.group-identity"

_SETUP: dict[str, Any] = {
    "optimizer": (
        *("Adam", Among("AMSGrad", "AdamW"), "SGD", Among("Momentum", "Nesterov"), "Adagrad", "Rprop"),
        Among("Adamax", "Adadelta", "RMSprop", "CenteredRMSprop", "RAdam"),
        *(_WITH_SCALARS, Among("Adafactor", "Muon"), "SparseAdam", "SparseMomentum"),
        *("PlainNumbers", "Factored", "PerAxis", "Bookkeeping", Among("MasterWeights", "Containers")),
    ),
    "count": Feature((4, 1, 2, 12), costly=1),
    "names": list(_NAMES),
    "Param_shape": Feature(((2, 3), (), (1,), Among((0,), (2, 0)), Among((3,), (2, 1, 2), (1, 1)), (70, 64)), costly=1),
    "Param_dtype": ("float32", "float64", "bfloat16", "float16", "complex64"),
    **dict.fromkeys(("Param_frozen", "Param_masked", "Param_transposed", "Param_plain_tensor", "flat"), _BOTH),
    "scale": (1.0, 1e-6),
    "options_lr": (None, 0.0, Among(1 / 3, 1)),
    "options_tensor_lr": (None, 0.2),
    "options_weight_decay": (None, 0.1),
    "options_foreach": (None, True),
    "options_fused": (None, True),
    "all_options": _BOTH,
    "filled_groups": Feature((0, 1, 2, 3, 11), _FORMS, costly=1),
    "empty_groups": Feature((0, 1), _FORMS),
    "spare": Feature(_BOTH, _FORMS),
    "groups_lr": Feature((None, 0.0), _FORMS),
    "groups_tensor_lr": Feature((None, 0.3), _FORMS),
    "groups_weight_decay": Feature((None, 0.2, 0.0), _FORMS),
    "note": Feature((None, _NOTES), _FORMS),
}
_FEATURES: dict[str, Any] = {
    **_SETUP,
    "form": _FORMS_OF_PARAMS,
    "given": list(GIVEN),
    "passing": ("", Among(*PASSINGS[1:3]), Among(*PASSINGS[3:5]), "module"),
    "tied": Feature(_BOTH, "named.tied"),
    "confusable": Feature(("", "joined", "empty"), _IDENTITY),
    "layout": Feature(("", Among("rows", "columns")), costly=1),
    **dict.fromkeys(("in_tuple", "in_generator", "listed_twice", "live_groups", "stateless", "precision"), _BOTH),
    **dict.fromkeys(("identity", "atomic_loads", "atomic_adds"), _BOTH),
    "Step_times": (0, Among(3, 6)),
    "Step_skip": ([], Among([0], [1], [1, 2]), list(range(12))),
    "Step_scale": (None, 0.0, 1e25),
    "Step_closure": ("", *training.CLOSURES),
    "Schedule_kind": ("", "lambda", "cosine", "one-cycle", "swa"),
    "Schedule_momentum": ("", "one-cycle-momentum", "cyclic-momentum"),
    "BuildInvalid_flaw": _FLAWS,
    **{f"Resume_{f.name}": _BOTH for f in dataclasses.fields(ops.Resume)},
    "Resume_primed": (
        "",
        "plainly",
        "beside-some-state",
        "after-thawing",
        Among("twice", "after-a-look", "without-grad", "at-a-rate-of-zero"),
    ),
    "AddGroup_size": (0, 2),
    "AddGroup_options": ({}, Among({"lr": 0.07}, {"lr": 0.0}, {"note": 0})),
    "AddGroup_form": _FORMS_OF_PARAMS,
    "AddInvalid_flaw": (*_FLAWS, "option"),
    "LoadPartial_omit": ("", Among(*loading.OMISSIONS[:2]), Among(*loading.OMISSIONS[2:])),
    "LoadDamaged_flaw": (
        "",
        Among(*refusals.MISMATCHES[:6:2]),
        Among(*refusals.MISMATCHES[1:6:2]),
        Among(*refusals.MISMATCHES[6:]),
    ),
    "LoadReshaped_how": ("", "leading-one", Among("scalar", "row", "ones"), Among("flat", "transposed", "shorter")),
    "LoadUnmatched_kind": (
        "",
        Among("prefixed", "extra-name"),
        Among("extra-group", "extra-empty-group"),
        "merged",
        "split",
        "ungrouped",
    ),
    **dict.fromkeys(
        (
            "LoadTooEarly_stepped",
            "LoadTooEarly_looked_at",
            "LoadAhead_looked_at",
            "LoadAhead_damaged",
            "LoadAhead_frozen",
        ),
        _BOTH,
    ),
    "LoadAhead_overwritten": Feature(_BOTH, "named.load.missing-state"),
    **dict.fromkeys(("InitState_twice", "InitState_first", "StepHooks_raising", "CheckpointHooks_raising"), _BOTH),
    "ZeroGrad_arguments": ("", Among(*protocol.CLEARINGS[1:])),
    "CheckpointHooks_edit": ("", *protocol.EDITS),
    "Copy_how": ("", *COPIES),
    "copied": ("", Among(*COPIES)),
}


def _other_dtypes(optimizer: str, dtype: str) -> bool:
    return WRAPPED[optimizer].foreign_state or (WRAPPED[optimizer].own_dtypes and dtype != "float32")


def _ends(optimizer: str, dtype: str) -> bool:
    """Whether the steps after an initial `init_state()` are left open, so that no operation can follow it."""
    return not WRAPPED[optimizer].eager and (not WRAPPED[optimizer].in_registry or dtype == "float16")


_OF_THE_SETUP: list[Any] = [
    # What torch.optim takes.
    lambda optimizer, Param_shape: not WRAPPED[optimizer].matrices_only or Param_shape in ((2, 3), (70, 64)),
    lambda optimizer, Param_dtype: not WRAPPED[optimizer].real_only or Param_dtype != "complex64",
    lambda optimizer, Param_dtype: not WRAPPED[optimizer].sparse or "16" not in Param_dtype,
    lambda optimizer, Param_shape: not WRAPPED[optimizer].sparse or Param_shape == (2, 3),  # or a case takes seconds
    lambda optimizer, options_lr: not WRAPPED[optimizer].sparse or options_lr != 0,
    *(
        Rule(("optimizer", name), lambda o, on: on is None or o in ("Adam", "AMSGrad"))
        for name in ("options_tensor_lr", "groups_tensor_lr", "options_fused")
    ),
    lambda optimizer, options_foreach: not options_foreach or WRAPPED[optimizer].in_registry,
    *(
        Rule(("optimizer", name), lambda o, on: on is None or "weight_decay" in WRAPPED[o].decoys)
        for name in ("options_weight_decay", "groups_weight_decay")
    ),
    lambda optimizer, all_options: not all_options or WRAPPED[optimizer].decoys,
    lambda options_lr, options_tensor_lr: options_lr is None or not options_tensor_lr,
    lambda options_weight_decay, all_options: not (options_weight_decay and all_options),
    *excludes("options_foreach", "options_fused", "options_tensor_lr", "groups_tensor_lr"),
    *excludes("Param_transposed", "flat"),
    lambda Param_masked, Param_dtype: not Param_masked or Param_dtype != "complex64",
    lambda options_fused, Param_dtype: not options_fused or Param_dtype != "complex64",
    lambda Param_transposed, Param_shape: not Param_transposed or Param_shape in ((2, 3), (70, 64)),
    # What there are enough parameters and groups for.
    lambda count, filled_groups, spare: filled_groups + spare <= count,
    lambda count, Param_frozen: count > 1 or not Param_frozen,
    *(requires(name, "filled_groups") for name in ("empty_groups", "spare", "note")),
    *(
        Rule((name, "filled_groups"), lambda value, filled: value is None or filled)
        for name in ("groups_lr", "groups_tensor_lr", "groups_weight_decay")
    ),
    lambda groups_lr, groups_tensor_lr: groups_lr is None or not groups_tensor_lr,
]
_CONSTRAINTS: list[Any] = [
    *_OF_THE_SETUP,
    *(requires(name, "filled_groups") for name in ("form", "in_tuple", "in_generator", "listed_twice")),
    *excludes("in_tuple", "in_generator"),
    requires("listed_twice", "tied"),
    requires("Resume_by_alias", "tied"),
    requires("LoadBothNames", "tied"),
    *excludes(
        "passing", "names", "tied", "Param_plain_tensor", "confusable", when="module".__eq__
    ),  # a ParameterDict's
    lambda confusable, count, filled_groups: confusable != "joined" or (count, filled_groups) == (4, 2),
    *excludes("confusable", "names", "spare", "tied", when="joined".__eq__),
    lambda confusable, empty_groups, filled_groups: confusable != "empty" or (filled_groups and not empty_groups),
    # What a demand is about, and which loads need it.
    *(requires(name, "Resume") for name in ("live_groups", "stateless", "precision", "identity")),
    requires("identity", "confusable"),
    requires("confusable", "identity"),
    lambda precision, optimizer, Param_dtype: not precision or _other_dtypes(optimizer, Param_dtype),
    *(
        Rule((load, "precision", "optimizer", "Param_dtype"), lambda on, p, *of: not on or p or not _other_dtypes(*of))
        for load in _LOADS
    ),
    lambda stateless, optimizer, Look, Param_frozen: (
        not stateless or optimizer == "SGD" or (Look and Param_frozen and not WRAPPED[optimizer].eager)
    ),
    lambda Resume, stateless, optimizer: not Resume or stateless or optimizer != "SGD",
    *excludes(
        "optimizer",
        *(name for name in _LOADS if name != "Resume"),
        "Resume_primed",
        "Resume_by_alias",
        when="SGD".__eq__,
    ),
    requires("atomic_loads", "LoadDamaged", "LoadReshaped", "LoadTooEarly"),
    requires("atomic_adds", "AddInvalid"),
    lambda AddInvalid_flaw, atomic_adds: atomic_adds or AddInvalid_flaw in ("", *groups.FLAWS_OF_ADDITIONS),
    lambda AddInvalid_flaw, optimizer: AddInvalid_flaw != "option" or WRAPPED[optimizer].checks_groups,
    requires("CheckpointHooks", "live_groups"),
    *(
        Rule((load, "Schedule", "live_groups"), lambda on, scheduled, live: live or not (on and scheduled))
        for load in _LOADS
        if load != "Resume"
    ),
    lambda Resume, Schedule, live_groups, Resume_before_scheduler: (
        live_groups or Resume_before_scheduler or not (Resume and Schedule)
    ),
    # What an operation acts on.
    requires("AddGroup", "spare"),
    lambda AddGroup, copied, optimizer: not (AddGroup and copied) or WRAPPED[optimizer].differentiable,
    lambda AddGroup_size, count: not AddGroup_size or count > 2,
    lambda BuildInvalid_flaw, filled_groups: BuildInvalid_flaw != "repeated" or filled_groups > 1,
    lambda Schedule_momentum, optimizer: not Schedule_momentum or WRAPPED[optimizer].has_momentum,
    *excludes("Schedule_momentum", "Schedule_kind"),
    requires("Resume_before_scheduler", "Schedule"),
    requires("Resume_after_warm_up", "Resume_before_scheduler"),
    *excludes(
        "Resume_rewind",
        "Resume_reorder",
        "Resume_defaults",
        "Resume_regrown",
        "Resume_primed",
        "Resume_before_scheduler",
    ),
    lambda Resume_rewind, Resume_again, Resume_in_place: not (Resume_rewind and Resume_again) or Resume_in_place,
    lambda Resume_rewind, Resume_direct, Resume_in_place: not (Resume_rewind and Resume_direct and Resume_in_place),
    *excludes("Resume_alike", "Resume_rewind", "Resume_defaults"),
    *excludes("Resume_direct", "Resume_cpu"),
    *excludes("Resume_reorder", "Resume_before_scheduler"),
    lambda Resume_regrown, filled_groups: not Resume_regrown or filled_groups > 1,
    *excludes("Resume_regrown", "empty_groups", "confusable"),
    *excludes("optimizer", "Resume_regrown", "LoadTooEarly", "LoadAhead", when=lambda name: WRAPPED[name].eager),
    *excludes("optimizer", "Resume_primed", "InitState", "ScaledSteps", when=lambda name: WRAPPED[name].sparse),
    *excludes("optimizer", "LoadReshaped", when=lambda name: name in ("PlainNumbers", "MasterWeights")),
    lambda optimizer, LoadDamaged_flaw: (
        optimizer not in ("PlainNumbers", "MasterWeights") or LoadDamaged_flaw not in refusals.MISMATCHES[6:]
    ),
    *excludes("optimizer", "Exchange", when=lambda name: not WRAPPED[name].differentiable),
    *excludes("precision", "Exchange", "CheckpointHooks", "InitState_first"),
    *(
        Rule(
            (name, "InitState_first", "optimizer", "Param_dtype"),
            lambda on, first, *of: not (on and first and _ends(*of)),
        )
        for name in ops.__all__
        if name != "InitState"
    ),
    *excludes("Exchange", "tied", "confusable", "Schedule"),
    lambda LoadAhead, count, spare, Param_frozen: not LoadAhead or count - spare - Param_frozen > 1,
    lambda LoadReshaped_how, count, Param_shape: (
        LoadReshaped_how in ("", "longer", "leading-one") or count > 2 or Param_shape == (2, 3)
    ),
    lambda LoadUnmatched_kind, filled_groups: LoadUnmatched_kind != "merged" or filled_groups > 1,
    lambda LoadUnmatched_kind, count, filled_groups, spare: (
        LoadUnmatched_kind != "split" or count - spare > max(filled_groups, 1)
    ),
    lambda LoadUnmatched_kind, spare: LoadUnmatched_kind != "ungrouped" or spare,
    # Such a group takes all spare parameters, and cannot be added after the load.
    lambda LoadUnmatched_kind, AddGroup_size, optimizer: (
        LoadUnmatched_kind != "ungrouped" or not AddGroup_size or WRAPPED[optimizer].differentiable
    ),
    lambda ScaledSteps, Param_dtype: not ScaledSteps or Param_dtype in ("float32", "float64"),
    lambda count, spare, Param_frozen: count > 2 or not (spare and Param_frozen),
    # What fully_shard and DTensor take.
    lambda layout, optimizer: not layout or optimizer in _SHARDABLE,
    lambda layout, Param_shape: not layout or Param_shape in ((2, 3), (1,), (3,)),
    lambda layout, Param_dtype: not layout or Param_dtype != "complex64",
    *excludes(
        "layout",
        "Param_transposed",
        "Param_plain_tensor",
        "flat",
        "options_fused",
        "options_foreach",
        "Copy",
        "copied",
        "ScaledSteps",
    ),
    lambda layout, count: not layout or count < 12,
    lambda layout, LoadDamaged_flaw: not layout or LoadDamaged_flaw not in refusals.MISMATCHES[6:],
]


def _order(first: str, second: str) -> Row | None:
    """A scheduler's groups are fixed, and there is one. A checkpoint has no defaults."""
    restarting = ("Exchange", "LoadTooEarly", "LoadAhead")
    if (first == "Schedule" and second in ("Schedule", "AddGroup", "Exchange")) or first == second == "StepHooks":
        return None
    if second == "ReadDefaults" and first in (*restarting, "Resume"):
        return None if first in restarting else {"Resume_rewind": True}
    reads_groups = ("SetOption", "ReadGroups", "Schedule")
    live = (first in _LOADS and second in reads_groups) or (first == "Schedule" and second in _LOADS)
    return ({"live_groups": True} if live else {}) | ({"atomic_adds": True} if first == "AddInvalid" else {})


def _params(row: Row, details: random.Random) -> list[Param]:
    """One has all the traits of the row. The others share some, and one has an ordinary shape."""
    count, names = row["count"], _NAMES[row["names"]]
    names = [names[at % 6] + (f"_{at}" if at >= 6 else "") for at in range(count)]
    params = [Param(names[0], **given({k: v for k, v in row.items() if k != "Param_frozen"}, "Param"))]
    for at, name in enumerate(names[1:]):
        shapes = [(2, 3)] if at == 0 else [row["Param_shape"], (2, 3), (3, 2)]
        dtypes = [row["Param_dtype"]] * 2 + ([] if row.get("layout") else ["float32"])
        params.append(Param(name, details.choice(shapes), details.choice(dtypes)))
    if row.get("tied"):  # an alias sorts before its name, or after it
        for at in {0, details.randrange(count)}:
            params[at] = dataclasses.replace(params[at], alias=details.choice("~!") + params[at].name)
    filled = max(row["filled_groups"], 1)
    spares = row["spare"] * min(count - filled, 1 + (count > 2))
    places: list[int | None] = [*((count - at) % filled for at in range(count - spares)), *[None] * spares]
    if row.get("AddGroup") and details.random() < 0.5:
        details.shuffle(places)
    if row.get("confusable") == "joined":
        glue = details.choice(GLUES)
        names = details.choice([["a", "b", "c", f"a{glue}b{glue}c"], ["a", f"b{glue}c", f"a{glue}b", "c"]])
        places = [0, 0, int(len(names[2]) > 1), 1]
    frozen = details.randrange(count) if row["Param_frozen"] else None
    params = [
        dataclasses.replace(p, name=names[at], group=places[at], frozen=at == frozen) for at, p in enumerate(params)
    ]
    return details.sample(params, count)


def _build(row: Row, details: random.Random, kind: Any = Program) -> Program:
    params = _params(row, details)
    groups: list[Row] = [
        {"lr": 0.01 * (at + 2)} if details.random() < 0.6 else {} for at in range(row["filled_groups"])
    ]
    if groups:
        own = details.choice(groups)
        own |= given(row, "groups") | (
            {} if row["note"] is None else {"note": None if row["note"] == "none" else row["note"]}
        )
        own.pop("lr" if "tensor_lr" in own else "", None)
    for number in range(2 if row.get("confusable") == "empty" else row["empty_groups"]):
        at = details.randrange(len(groups) + 1)
        groups.insert(at, {"lr": 0.3 + number / 8})
        params = [p if p.group is None else dataclasses.replace(p, group=p.group + (p.group >= at)) for p in params]
    options = (WRAPPED[row["optimizer"]].others if row["all_options"] else {}) | given(row, "options")
    return kind(details.randrange(100), options=options, params=params, groups=groups, **fields(row, kind))


def _read(case: Program) -> Iterator[tuple[str, Any]]:
    state, names = case.start(), {param.name for param in case.params}
    filled = sum(map(bool, state.groups)) if case.groups else 0
    yield from {"count": len(names), "filled_groups": filled, "empty_groups": len(case.groups) - filled}.items()
    yield from (("names", scheme) for scheme, some in _NAMES.items() if some[0] in names)
    yield from {"spare": bool(state.spare), "tied": any(param.alias is not None for param in case.params)}.items()
    yield "all_options", bool(state.wrapped.others) and state.wrapped.others.items() <= case.options.items()
    yield from (("note", "none" if own["note"] is None else own["note"]) for own in case.groups if "note" in own)
    yield "confusable", state.is_confusable and ("empty" if len(case.groups) - filled > 1 else "joined")


def _shards(row: Row, details: random.Random) -> Shards:
    ranks, targets = row["ranks"], list(range(6))
    if row["relayout"] == "swap":  # of two shards that are on different ranks at any world size, or nothing changes
        ranks = (1, 0) if ranks == (1, 1) else ranks
        targets = [at for at, (one, other) in enumerate(itertools.pairwise(ranks)) if abs(one - other) == 1]
    cut = [Shard(rank, details.randrange(2, 5) if row["uneven"] else 2) for rank in ranks]
    return Shards(
        details.randrange(100),
        cut,
        target=details.choice(targets),
        overwritten=details.random() < 0.5,
        **fields(row, Shards),
    )


def designs(settings: Settings) -> list[Design]:
    features, constraints = dict(_FEATURES), list(_CONSTRAINTS)
    if settings.placement.device != "cpu":
        features["optimizer"] = (*(one for one in _SETUP["optimizer"] if one is not _WITH_SCALARS), "NAdam", "ASGD")
        features["options_capturable"] = (None, True)
        constraints += [
            lambda options_capturable, optimizer: not options_capturable or optimizer in ("Adam", "AMSGrad"),
            *excludes("options_capturable", "layout"),
            # NAdam keeps `mu_product` on the CPU, and the cast in torch.optim's load moves it to the card.
            *(
                Rule((load, "precision", "optimizer"), lambda on, precision, o: not on or precision or o != "NAdam")
                for load in _LOADS
            ),
        ]
    programs = Design(
        kinds=(Program, Param),
        features=features,
        constraints=constraints,
        build=_build,
        base=("named.step", _FORMS),
        operations=[getattr(ops, name) for name in ops.__all__],
        filler=ops.Step,
        order=_order,
        read=_read,
        anchors={
            "named.load.resume": [{"Resume": True}],
            "named.init-state": [{"Resume_primed": "plainly"}],
            "named.init-state.pure": [{"InitState_first": True}],
        },
        further={
            "named.load.resume": 40,
            "named.groups.add": 30,
            "named.protocol": 40,
            "named.tied": 30,
            "named.load.atomic": 30,
        },
        explored=4,
        density=0.1,
    )
    # Each case takes a tenth of a second on every rank, so these meet the set-up only.
    redistributed = Design(
        kinds=(Redistributed, Param),
        features={
            "onto": ("same", "fewer", "more"),
            "optimizer": Feature(
                ("Adam", Among("Momentum", "RMSprop", "Adadelta"), "PlainNumbers"), "named.dcp.resume"
            ),
            "Param_dtype": Feature(("float32", Among("bfloat16", "float64")), "named.dcp.resume"),
            "Param_shape": Feature(((5, 2), Among((1,), (2, 3, 2))), "named.dcp.resume"),
            "filled_groups": Feature((0, 2), "named.dcp.resume"),
            "names": Feature(("", "dotted"), "named.dcp.resume"),
        },
        constraints=[],
        build=lambda row, details: _build(_PLAIN | row | {"count": 2, "layout": "rows"}, details, Redistributed),
        base=("named.dcp.resume",),
        read=_read,
    )
    shards = Design(
        kinds=(Shards,),
        features={
            "ranks": (
                (0, 1),
                Among((1, 0), (1, 1)),
                (0, 1, 0, 1, 0, 1),
                Among((2, 1, 0), (0, 0, 0, 1), (1, 2, 1, 1, 0, 2)),
            ),
            "uneven": _BOTH,
            "dim": (0, 1),
            "dtype": ("float32", Among("float64", "bfloat16")),
            "recount": ("", *RECOUNTS),
            "relayout": ("", *RELAYOUTS),
            "atomic": _BOTH,
        },
        constraints=[
            *excludes("recount", "relayout"),
            requires("atomic", "recount", "relayout"),
            *excludes("relayout", "atomic", when="reordered".__eq__),
        ],
        build=_shards,
        base=("named.shards.load",),
        anchors={"named.shards.layout": [{"relayout": "swap"}]},
        read=lambda case: [
            ("ranks", tuple(s.rank for s in case.shards)),
            ("uneven", any(s.rows != 2 for s in case.shards)),
        ],
    )
    return [programs, redistributed, shards]


_PLAIN = {name: getattr(values, "values", values)[0] for name, values in _SETUP.items()}
