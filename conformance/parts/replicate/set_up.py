"""Builds the model of a case on one side, and calls `replicate` on it with the case's options."""

from conformance import _torch_private
from conformance.clauses.transcript import call, sources, within
from conformance.ranks import hardware

from . import model_source
from .observer import OriginalModule
from .side import Side

# By the value of `Training.ignored_in`: what holds the `ignored_modules`. A "reused" list is cleared after the call.
IGNORED_CONTAINERS = {"": "[{}]", "set": "{{{}}}", "tuple": "({},)", "generator": "iter([{}])", "reused": "[{}]"}


def build_model(side: Side) -> None:
    """Makes the variable `model`, and gives it values."""
    case = side.case
    first_rank = side.peers[0]
    side.run("\n".join(model_source.lines(case)))
    if case.apart and not case.slightly:
        side.run(f"fill(model, {case.seed}, rank)")
    else:
        side.run(f"fill(model, {case.seed}, {first_rank})")
    if case.slightly:
        side.run(f"perturb_weights(model, rank - {first_rank}, {case.slightly!r})")
    for path in side.paths_with("ignored"):
        side.run(f"fill({path}, rank)")
    for path in side.paths_with("sharded"):
        side.run(f"fill({path})")
    if not case.sharded_late:
        _shard(side)

    # After a restart, these are left from the old model.
    side.syncs = True
    side.training = True
    side.names.pop("optimizer", None)

    if case.optimizer_first:
        side.build_optimizer()
    side.original = OriginalModule(side.model)


def apply_replicate(side: Side) -> None:
    """Makes the variable `replicated`, with all that the case does right before and after the call."""
    case = side.case
    on_ignore_list, ignored_modules = _split_ignored(side)
    if ignored_modules:
        side.run(f"ignored = {IGNORED_CONTAINERS[case.ignored_in].format(', '.join(ignored_modules))}")
    if on_ignore_list and case.ignore_list != "late":
        _set_ignore_list(side, on_ignore_list)
    keywords = _keywords(side, bool(ignored_modules))
    if case.bad_option:
        _expect_bad_option_refused(side, keywords)
    if case.compiled and side.is_implementation:
        _torch_private.forget_compilations()
        if case.compiled == "inside":
            side.run("model.compile(backend=eager_backend)")
    for path in side.paths_with("own_replica"):
        side.run(f"model.wrapped_blocks[{path.removeprefix('model.')!r}] = replicate({path})")

    _call_replicate(side, keywords)

    if case.compiled == "outside":
        if side.is_implementation:
            side.run("compiled = torch.compile(replicated, backend=eager_backend)")
        else:
            side.run("compiled = replicated")
    if ignored_modules and case.ignored_in == "reused":
        side.run("ignored.clear()")
    if case.ignore_list == "late":
        _set_ignore_list(side, on_ignore_list)
    if case.sharded_late:
        _shard(side)


def _call_replicate(side: Side, keywords: dict[str, str]) -> None:
    if side.case.siblings:
        source = f"replicated = ReplicatedBlocks(model, lambda block: {call('replicate', 'block', **keywords)})"
    else:
        source = f"replicated = {call('replicate', 'model', **keywords)}"
    if side.case.before_init and side.is_implementation:
        try:
            side.run(within("with no_process_group()", source), "may raise")
        except Exception:
            side.stopped = True
    else:
        side.run(source)


def _keywords(side: Side, has_ignored_modules: bool) -> dict[str, str]:
    """The source of each keyword for `replicate`. One that is empty is left out of the call."""
    keywords = sources(side.case.options())
    for name in side.group_keywords:
        keywords[name] = name
    if has_ignored_modules:
        keywords["ignored_modules"] = "ignored"
    device_ids = {"": "", "device": "device", "index": "device.index", "none": "None"}
    if side.subject.device.type == "cpu":
        device_ids["index"] = "device"  # the CPU has no index
    keywords["device_id"] = device_ids[side.case.device_id]
    return keywords


def _expect_bad_option_refused(side: Side, keywords: dict[str, str]) -> None:
    """The refused calls also ignore every block. If that sticks, the proper call after them shows it."""
    name = side.case.bad_option
    for value in ("True", "None"):
        bad_keywords = {**keywords, "ignored_modules": "model.children()", name: value}
        side.expect_refusal(call("replicate", "model", **bad_keywords), f"{name}={value}", TypeError)


def _split_ignored(side: Side) -> tuple[list[str], list[str]]:
    """The ignored blocks that go on DDP's ignore list, and those that go into `ignored_modules`."""
    paths = side.paths_with("ignored")
    if not side.case.ignore_list:
        return [], paths
    if side.case.ignore_list == "beside":
        return paths[:1], paths[1:]
    return paths, []


def _set_ignore_list(side: Side, paths: list[str]) -> None:
    keywords = {}
    if side.case.ignore_list == "first":
        keywords["parameters"] = "1"
    names = call("names_under", "model", f"[{', '.join(paths)}]", **keywords)
    side.run(f"set_ignore_list(model, {names})")


def _shard(side: Side) -> None:
    for path in side.paths_with("sharded"):
        side.names["mesh"] = hardware.mesh((side.subject.world_size,))
        side.run(f"fully_shard({path}, mesh=mesh)")
