"""The features of the part `named_optimizer`, and the constraints among them.

The generated cases depend on the names and the order of features, values and constraints, and on the order of the
random draws. Changing any of these changes the clauses' digests.
"""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from conformance.parts.named import operations as ops
from conformance.parts.named.cases import SEPARATORS, Param, Program, Redistributed, Shard, Shards
from conformance.parts.named.operations import groups, loading, protocol, refusals, training
from conformance.parts.named.optimizers import WRAPPED
from conformance.parts.named.sharded_tensors import RECOUNTS, RELAYOUTS
from conformance.parts.named.source import COPIES, NAMED_PARAMETERS_FORMS
from conformance.runner.settings import Settings

from .design import Among, Design, Feature, Row, Rule, excludes, fields, given, requires

# Sets of parameter names that might confuse an implementation.
_NAMES = {
    "": ["m", "b", "z", "a", "k", "c"],
    "dotted": ["layers.10.weight", "layers.2.weight", "layers.1.weight", "layers.1.weight_g", "layers.1", "head.bias"],
    "wrapper-like": ["module.w", "w", "_orig_mod.w", "module.module.w", "x.module.w", "_fsdp_wrapped_module.w"],
    "reserved": ["state", "params", "step", "lr", "param_groups", "exp_avg"],
    "digits": ["1", "0", "10", "2", "01", "-1"],
    "case-and-space": ["W", "w", " w", "", "größe", "权重"],
}
# Values for a key of the user's own in a group. "none" stands for None, which in a row means that there is no key.
_NOTES = Among(0, False, "", "decay", [1, 2], (None, (2, 3)), {"a": [0.5]}, float("inf"), 2**60 + 1, "none")
_FLAWS = (
    "",
    Among("no-dict", "foreign", "copy"),
    "repeated",
    Among("tensor-for-dict", "no-params", "non-tensor", "name"),
)
_FORMS_OF_PARAMS = ("", Among("tuple", "view"), "generator", "tensor")
_BOTH = (False, True)
_LOADS = [name for name in ops.__all__ if issubclass(getattr(ops, name), loading.Load)]
_LOADS_BUT_RESUME = [name for name in _LOADS if name != "Resume"]
_WITH_SCALARS = Among("NAdam", "ASGD")
_SHARDABLE = ("Adam", "AMSGrad", "SGD", "Momentum", "Adamax", "PlainNumbers")
_FORMS, _IDENTITY = "named.groups.forms", "named.load.group-identity"

# The optimizer, the parameters and the groups.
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
_PLAIN_SETUP = {name: getattr(values, "values", values)[0] for name, values in _SETUP.items()}
_FEATURES: dict[str, Any] = {
    **_SETUP,
    "form": _FORMS_OF_PARAMS,
    "given": list(NAMED_PARAMETERS_FORMS),
    "passing": ("", Among("factory", "partial"), Among("args", "keywords"), "module"),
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
    **{f"Resume_{field.name}": _BOTH for field in dataclasses.fields(ops.Resume)},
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
    "LoadPartial_omit": ("", Among("one-state", "all-state"), Among("one-group", "group-and-state", "all-groups")),
    "LoadDamaged_flaw": (
        "",
        Among("missing-key", "extra-key", "renamed-key"),
        Among("missing-option", "extra-option", "renamed-option"),
        Among(*refusals.NON_TENSORS),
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
    "ZeroGrad_arguments": ("", Among(*protocol.ZERO_GRAD_ARGUMENTS[1:])),
    "CheckpointHooks_edit": ("", *protocol.HOOK_EDITS),
    "Copy_how": ("", *COPIES),
    "copied": ("", Among(*COPIES)),
}


def _has_other_dtypes(optimizer: str, dtype: str) -> bool:
    return WRAPPED[optimizer].has_other_dtypes({dtype})


def _is_adam(optimizer: str) -> bool:
    return optimizer in ("Adam", "AMSGrad")


def _has_weight_decay(optimizer: str) -> bool:
    return "weight_decay" in WRAPPED[optimizer].wrong_options


def _only_with_optimizers(option: str, allowed: Callable[[str], bool]) -> Rule:
    return Rule(("optimizer", option), lambda optimizer, value: value is None or allowed(optimizer))


def _only_with_groups(option: str) -> Rule:
    return Rule((option, "filled_groups"), lambda value, filled_groups: value is None or filled_groups)


def _other_dtypes_need_precision(load: str) -> Rule:
    def holds(present: bool, precision: bool, optimizer: str, dtype: str) -> bool:
        return not present or precision or not _has_other_dtypes(optimizer, dtype)

    return Rule((load, "precision", "optimizer", "Param_dtype"), holds)


def _nadam_needs_precision(load: str) -> Rule:
    """On an accelerator: NAdam keeps `mu_product` on the CPU, and the cast in torch.optim's load moves it."""

    def holds(present: bool, precision: bool, optimizer: str) -> bool:
        return not present or precision or optimizer != "NAdam"

    return Rule((load, "precision", "optimizer"), holds)


def _scheduler_needs_live_groups(load: str) -> Rule:
    def holds(present: bool, scheduled: bool, live_groups: bool) -> bool:
        return live_groups or not (present and scheduled)

    return Rule((load, "Schedule", "live_groups"), holds)


def _not_after_a_final_init_state(operation: str) -> Rule:
    """For some optimizers, the steps after an initial `init_state()` may differ, so that it ends the case."""

    def holds(present: bool, init_state_first: bool, optimizer: str, dtype: str) -> bool:
        wrapped = WRAPPED[optimizer]
        can_go_on = wrapped.creates_state_in_init or (wrapped.has_functional_form and dtype != "float16")
        return can_go_on or not (present and init_state_first)

    return Rule((operation, "InitState_first", "optimizer", "Param_dtype"), holds)


_SETUP_CONSTRAINTS: list[Any] = [
    # What torch.optim takes.
    lambda optimizer, Param_shape: not WRAPPED[optimizer].matrices_only or Param_shape in ((2, 3), (70, 64)),
    lambda optimizer, Param_dtype: not WRAPPED[optimizer].real_only or Param_dtype != "complex64",
    lambda optimizer, Param_dtype: not WRAPPED[optimizer].sparse or "16" not in Param_dtype,
    lambda optimizer, Param_shape: not WRAPPED[optimizer].sparse or Param_shape == (2, 3),  # or a case takes seconds
    lambda optimizer, options_lr: not WRAPPED[optimizer].sparse or options_lr != 0,
    _only_with_optimizers("options_tensor_lr", _is_adam),
    _only_with_optimizers("groups_tensor_lr", _is_adam),
    _only_with_optimizers("options_fused", _is_adam),
    lambda optimizer, options_foreach: not options_foreach or WRAPPED[optimizer].has_functional_form,
    _only_with_optimizers("options_weight_decay", _has_weight_decay),
    _only_with_optimizers("groups_weight_decay", _has_weight_decay),
    lambda optimizer, all_options: not all_options or WRAPPED[optimizer].wrong_options,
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
    requires("empty_groups", "filled_groups"),
    requires("spare", "filled_groups"),
    requires("note", "filled_groups"),
    _only_with_groups("groups_lr"),
    _only_with_groups("groups_tensor_lr"),
    _only_with_groups("groups_weight_decay"),
    lambda groups_lr, groups_tensor_lr: groups_lr is None or not groups_tensor_lr,
]
_CONSTRAINTS: list[Any] = [
    *_SETUP_CONSTRAINTS,
    requires("form", "filled_groups"),
    requires("in_tuple", "filled_groups"),
    requires("in_generator", "filled_groups"),
    requires("listed_twice", "filled_groups"),
    *excludes("in_tuple", "in_generator"),
    requires("listed_twice", "tied"),
    requires("Resume_by_alias", "tied"),
    requires("LoadBothNames", "tied"),
    # `module=` is a ParameterDict, which takes only untied nn.Parameters with simple names.
    *excludes("passing", "names", "tied", "Param_plain_tensor", "confusable", when=lambda value: value == "module"),
    lambda confusable, count, filled_groups: confusable != "joined" or (count, filled_groups) == (4, 2),
    *excludes("confusable", "names", "spare", "tied", when=lambda value: value == "joined"),
    lambda confusable, empty_groups, filled_groups: confusable != "empty" or (filled_groups and not empty_groups),
    # What each strict flag is about, and which loads need it.
    requires("live_groups", "Resume"),
    requires("stateless", "Resume"),
    requires("precision", "Resume"),
    requires("identity", "Resume"),
    requires("identity", "confusable"),
    requires("confusable", "identity"),
    lambda precision, optimizer, Param_dtype: not precision or _has_other_dtypes(optimizer, Param_dtype),
    *map(_other_dtypes_need_precision, _LOADS),
    lambda stateless, optimizer, Look, Param_frozen: (
        not stateless or optimizer == "SGD" or (Look and Param_frozen and not WRAPPED[optimizer].creates_state_in_init)
    ),
    lambda Resume, stateless, optimizer: not Resume or stateless or optimizer != "SGD",
    *excludes(
        "optimizer",
        *_LOADS_BUT_RESUME,
        "Resume_primed",
        "Resume_by_alias",
        when=lambda value: value == "SGD",
    ),
    requires("atomic_loads", "LoadDamaged", "LoadReshaped", "LoadTooEarly"),
    requires("atomic_adds", "AddInvalid"),
    lambda AddInvalid_flaw, atomic_adds: atomic_adds or AddInvalid_flaw in ("", *groups.FLAWS_REFUSED_BY_ADD),
    lambda AddInvalid_flaw, optimizer: AddInvalid_flaw != "option" or WRAPPED[optimizer].validates_groups,
    requires("CheckpointHooks", "live_groups"),
    *map(_scheduler_needs_live_groups, _LOADS_BUT_RESUME),
    lambda Resume, Schedule, live_groups, Resume_before_scheduler: (
        live_groups or Resume_before_scheduler or not (Resume and Schedule)
    ),
    # What an operation acts on.
    requires("AddGroup", "spare"),
    lambda AddGroup, copied, optimizer: not (AddGroup and copied) or WRAPPED[optimizer].has_differentiable_option,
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
    *excludes(
        "optimizer",
        "Resume_regrown",
        "LoadTooEarly",
        "LoadAhead",
        when=lambda name: WRAPPED[name].creates_state_in_init,
    ),
    *excludes("optimizer", "Resume_primed", "InitState", "ScaledSteps", when=lambda name: WRAPPED[name].sparse),
    *excludes("optimizer", "LoadReshaped", when=lambda name: name in ("PlainNumbers", "MasterWeights")),
    lambda optimizer, LoadDamaged_flaw: (
        optimizer not in ("PlainNumbers", "MasterWeights") or LoadDamaged_flaw not in refusals.NON_TENSORS
    ),
    *excludes("optimizer", "Exchange", when=lambda name: not WRAPPED[name].has_differentiable_option),
    *excludes("precision", "Exchange", "CheckpointHooks", "InitState_first"),
    *(_not_after_a_final_init_state(name) for name in ops.__all__ if name != "InitState"),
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
    # A group of two takes all ungrouped parameters, and for these optimizers it cannot be added after the load.
    lambda LoadUnmatched_kind, AddGroup_size, optimizer: (
        LoadUnmatched_kind != "ungrouped" or not AddGroup_size or WRAPPED[optimizer].has_differentiable_option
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
    lambda layout, LoadDamaged_flaw: not layout or LoadDamaged_flaw not in refusals.NON_TENSORS,
]


def _order(first: str, second: str) -> Row | None:
    """The features that a case needs for `second` to come after `first`, or None if it cannot."""
    if first == "Schedule" and second in ("Schedule", "AddGroup", "Exchange"):
        return None  # there is one scheduler, and its groups are fixed
    if first == second == "StepHooks":
        return None
    if second == "ReadDefaults":  # a checkpoint holds no defaults, so the optimizer must still be the first one
        if first in ("Exchange", "LoadTooEarly", "LoadAhead"):
            return None
        if first == "Resume":
            return {"Resume_rewind": True}
    if first in _LOADS and second in ("SetOption", "ReadGroups", "Schedule"):
        return {"live_groups": True}
    if first == "Schedule" and second in _LOADS:
        return {"live_groups": True}
    if first == "AddInvalid":
        return {"atomic_adds": True}
    return {}


def _param_names(row: Row) -> list[str]:
    scheme = _NAMES[row["names"]]
    names = scheme[: row["count"]]
    for at in range(len(scheme), row["count"]):
        names.append(f"{scheme[at % len(scheme)]}_{at}")
    return names


def _group_indices(row: Row, details: random.Random) -> list[int | None]:
    """Each parameter's group, or None."""
    count = row["count"]
    filled = max(row["filled_groups"], 1)
    ungrouped = 0
    if row["spare"]:
        ungrouped = min(count - filled, 2 if count > 2 else 1)
    indices: list[int | None] = [(count - at) % filled for at in range(count - ungrouped)]
    indices += [None] * ungrouped
    if row.get("AddGroup") and details.random() < 0.5:
        details.shuffle(indices)
    return indices


def _ambiguous_groups(details: random.Random) -> tuple[list[str], list[int | None]]:
    """Four names and their groups. Joined by one of the separators, the names of both groups give the same string."""
    separator = details.choice(SEPARATORS)
    names = details.choice(
        [["a", "b", "c", f"a{separator}b{separator}c"], ["a", f"b{separator}c", f"a{separator}b", "c"]]
    )
    if len(names[2]) > 1:
        return names, [0, 0, 1, 1]
    return names, [0, 0, 0, 1]


def _params(row: Row, details: random.Random) -> list[Param]:
    """One has all the traits of the row. The others share some, and one has an ordinary shape."""
    count = row["count"]
    names = _param_names(row)
    params = [Param(names[0], **given(row, "Param"))]
    dtypes = [row["Param_dtype"]] * 2
    if not row.get("layout"):  # fully_shard takes only one dtype
        dtypes.append("float32")
    for at in range(1, count):
        shapes = [(2, 3)] if at == 1 else [row["Param_shape"], (2, 3), (3, 2)]
        params.append(Param(names[at], details.choice(shapes), details.choice(dtypes)))
    if row.get("tied"):
        for at in {0, details.randrange(count)}:
            alias = details.choice("~!") + names[at]  # it sorts after the name, or before it
            params[at] = dataclasses.replace(params[at], alias=alias)
    group_indices = _group_indices(row, details)
    if row.get("confusable") == "joined":
        names, group_indices = _ambiguous_groups(details)
    frozen_at = None
    if row["Param_frozen"]:
        frozen_at = details.randrange(count)
    for at, param in enumerate(params):
        params[at] = dataclasses.replace(param, name=names[at], group=group_indices[at], frozen=at == frozen_at)
    return details.sample(params, count)


def _group_options(row: Row, details: random.Random) -> list[Row]:
    """For the groups that have parameters. One of them gets the row's options."""
    options: list[Row] = []
    for at in range(row["filled_groups"]):
        if details.random() < 0.6:
            options.append({"lr": 0.01 * (at + 2)})
        else:
            options.append({})
    if options:
        chosen = details.choice(options)
        chosen.update(given(row, "groups"))
        if row["note"] == "none":
            chosen["note"] = None
        elif row["note"] is not None:
            chosen["note"] = row["note"]
        if "tensor_lr" in chosen:
            chosen.pop("lr", None)
    return options


def _build(row: Row, details: random.Random, kind: Any = Program) -> Program:
    params = _params(row, details)
    group_options = _group_options(row, details)
    empty_groups = row["empty_groups"]
    if row.get("confusable") == "empty":
        empty_groups = 2
    for number in range(empty_groups):
        inserted_at = details.randrange(len(group_options) + 1)
        group_options.insert(inserted_at, {"lr": 0.3 + number / 8})
        for at, param in enumerate(params):
            if param.group is not None and param.group >= inserted_at:
                params[at] = dataclasses.replace(param, group=param.group + 1)
    options = given(row, "options")
    if row["all_options"]:
        options = WRAPPED[row["optimizer"]].nondefault_options | options
    return kind(details.randrange(100), options=options, params=params, groups=group_options, **fields(row, kind))


def _read(case: Program) -> Iterator[tuple[str, Any]]:
    """The features of a finished case that are not fields of it."""
    state = case.start()
    names = {param.name for param in case.params}
    yield "count", len(names)
    for scheme, scheme_names in _NAMES.items():
        if scheme_names[0] in names:
            yield "names", scheme
    yield "spare", bool(state.ungrouped)
    yield "tied", bool(case.tied_params)
    all_options = state.wrapped.nondefault_options
    yield "all_options", bool(all_options) and all_options.items() <= case.options.items()

    empty_groups = 0
    if case.groups:
        empty_groups = state.groups.count([])
    yield "filled_groups", len(case.groups) - empty_groups
    yield "empty_groups", empty_groups
    for options in case.groups:
        if "note" in options:
            yield "note", "none" if options["note"] is None else options["note"]
    if not state.has_ambiguous_groups:
        yield "confusable", False
    elif empty_groups > 1:
        yield "confusable", "empty"
    else:
        yield "confusable", "joined"


def _build_redistributed(row: Row, details: random.Random) -> Program:
    return _build(_PLAIN_SETUP | row | {"count": 2, "layout": "rows"}, details, Redistributed)


def _build_shards(row: Row, details: random.Random) -> Shards:
    ranks = row["ranks"]
    targets = list(range(6))
    if row["relayout"] == "swap":  # the two shards must be on different ranks at any world size, or nothing changes
        if ranks == (1, 1):
            ranks = (1, 0)
        targets = [at for at, (one, other) in enumerate(itertools.pairwise(ranks)) if abs(one - other) == 1]
    shards = []
    for rank in ranks:
        rows = details.randrange(2, 5) if row["uneven"] else 2
        shards.append(Shard(rank, rows))
    return Shards(
        details.randrange(100),
        shards,
        target=details.choice(targets),
        overwritten=details.random() < 0.5,
        **fields(row, Shards),
    )


def _read_shards(case: Shards) -> Iterator[tuple[str, Any]]:
    yield "ranks", tuple(shard.rank for shard in case.shards)
    yield "uneven", any(shard.rows != 2 for shard in case.shards)


def _programs_design(device_type: str) -> Design:
    features, constraints = dict(_FEATURES), list(_CONSTRAINTS)
    if device_type != "cpu":
        # NAdam has a constraint of its own there, so it cannot count as one value with ASGD.
        others = [value for value in _SETUP["optimizer"] if value is not _WITH_SCALARS]
        features["optimizer"] = (*others, "NAdam", "ASGD")
        features["options_capturable"] = (None, True)
        constraints += [
            lambda options_capturable, optimizer: not options_capturable or _is_adam(optimizer),
            *excludes("options_capturable", "layout"),
            *map(_nadam_needs_precision, _LOADS),
        ]
    return Design(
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


def _redistributed_design() -> Design:
    """Each case takes a tenth of a second on every rank, so these vary only the set-up."""
    return Design(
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
        build=_build_redistributed,
        base=("named.dcp.resume",),
        read=_read,
    )


def _shards_design() -> Design:
    return Design(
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
            *excludes("relayout", "atomic", when=lambda value: value == "reordered"),
        ],
        build=_build_shards,
        base=("named.shards.load",),
        anchors={"named.shards.layout": [{"relayout": "swap"}]},
        read=_read_shards,
    )


def designs(settings: Settings) -> list[Design]:
    return [_programs_design(settings.placement.device), _redistributed_design(), _shards_design()]
