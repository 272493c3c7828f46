"""Which programs each clause of the named optimizer gets."""

from collections.abc import Sequence
from typing import Any

from conformance.named.clauses import construction, loading, protocol, refusals, shards
from conformance.named.optimizers import WRAPPED

from . import programs as draw
from .programs import Axes
from .space import Space

_ALL = [name for name in WRAPPED if name != "LBFGS"]
_STATEFUL = [name for name in _ALL if WRAPPED[name].stateful]
_CORE = [name for name in _STATEFUL if not WRAPPED[name].foreign_state]
_DENSE = [name for name in _CORE if not WRAPPED[name].sparse]
_FEW = ["Adam", "Momentum", "Adagrad", "Factored", "PlainNumbers"]
_WITH_TENSORS = _FEW[:-1]
_LOOKS = ("", "looked-at")
_SCHEDULERS = ("step", "lambda", "cosine", "one-cycle", "swa")


def spaces(accelerated: bool) -> dict[str, list[Space]]:
    def programs(
        script: str,
        optimizers: Sequence[str],
        each: int,
        about: str = "",
        any_dtype: bool = False,
        amend: Any = None,
        **own: Any,
    ) -> Space:
        """`about` names the axes of the set-up that are forced beside the optimizer and the clause's own, or is `*`."""
        own |= {"event": draw.EVENTS} if {"?", "!"} & set(script) else {}
        own |= {"resumption": ("", *loading.RESUMPTIONS)} if "resume" in script else {}
        axes = draw.setup_axes(optimizers, accelerated, **own)
        background = () if about == "*" else axes.keys() - {"optimizer", *own, *about.split()}
        return Space(draw.program(script, any_dtype, amend), axes, each, background)

    def crossed(script: str, optimizers: Sequence[str], amend: Any = None, **axes: Sequence[Any]) -> list[Space]:
        """Each optimizer with each value of each axis. They differ in which state is a scalar, and in its dtype."""
        alone = ({axis: [value]} for axis, values in axes.items() for value in values)
        return [programs(script, optimizers, 1, "", False, amend, **one) for one in alone]

    def layouts(each: int, *variants: str) -> list[Space]:
        owners = [(0, 1), (1, 0), (1, 1), (0, 1, 0, 1, 0, 1), (2, 1, 0), (0, 0, 0, 1), (1, 2, 1, 1, 0, 2)]
        axes = {"owners": owners, "even": (True, False), "dim": (0, 1), "dtype": draw.DTYPES[:3]}
        return [Space(draw.shards, axes | ({"variant": variants} if variants else {}), each)]

    damage = (*refusals.MISMATCHES, *refusals.RESHAPES)
    spread: Axes = {
        "optimizer": ["Adam", "AMSGrad", "Momentum", "RMSprop", "Adadelta", "PlainNumbers"],
        "dtype": draw.DTYPES[:3],
        "shape": [(6, 6), (1,), (5, 2), (2, 3, 2)],
    }
    forms = construction.FORMS
    return {
        "named.construct": [programs("", _ALL, 2, "grouping options trait", variant=construction.CONSTRUCTIONS)],
        "named.step": [
            programs("? step ? ?", _ALL, 3, "*", any_dtype=True),
            programs("? schedule step ?", _FEW, 2, scheduler=_SCHEDULERS[:3]),
        ],
        "named.groups.forms": [
            programs("?", _FEW, 3, "trait shapes", variant=forms, note=draw.NOTES, grouping=draw.GROUPINGS[1:])
        ],
        "named.groups.invalid": [
            programs("", _FEW, 4, variant=construction.INVALID_GROUPS, grouping=draw.GROUPINGS[2:], count=(3, 2, 6))
        ],
        "named.groups.add": [
            programs(
                "? add ? step add step resume !",
                _CORE,
                2,
                "names options",
                amend=draw.with_spares,
                variant=construction.INVALID_ADDITIONS,
                form=forms,
            )
        ],
        "named.groups.add-atomic": [
            programs(
                "? add ?",
                _FEW,
                2,
                amend=draw.with_spares,
                variant=construction.INVALID_GROUPS,
                form=forms,
                count=(6, 3, 12),
            )
        ],
        "named.groups.generator": [programs("step", _FEW, 2, variant=forms, grouping=draw.GROUPINGS[1:])],
        "named.tied": [
            programs(
                "step ?",
                _FEW,
                3,
                "grouping names",
                amend=draw.with_aliases,
                variant=construction.TIES,
                alias=("~", "!"),
            )
        ],
        "named.save.format": [programs("? step ?", _CORE, 2, "*", note=draw.NOTES)],
        "named.load.resume": [
            programs("? step ? resume ! resume", _CORE, 5, "*", note=draw.NOTES),
            programs("skip resume", _CORE, 2),
            *crossed("step step resume", _CORE, shapes=["scalars"], dtype=["bfloat16"]),
            programs("step resume", _FEW[:1], 2, "options", amend=draw.with_shared_options, grouping=("two", "three")),
            programs("step set resume add", _FEW[:2], 2, amend=draw.with_a_late_addition, form=forms[:1]),
        ],
        "named.load.in-place": [programs("step ?", _CORE, 2, "*", note=draw.NOTES)],
        "named.load.uninitialised": [
            programs("step", [name for name in _CORE if name != "Adagrad"], 2, variant=_LOOKS)
        ],
        "named.load.mismatch": [
            programs("step ?", _CORE, 4, "grouping options", variant=refusals.MISMATCHES, note=draw.NOTES[:3])
        ],
        "named.load.partial": [programs("step ?", _FEW, 4, "grouping names", variant=loading.OMISSIONS)],
        "named.load.live-groups": [
            programs("step ? resume set step ? resume set", _FEW, 2, "grouping options", note=draw.NOTES[:5]),
            programs("schedule step resume step ! resume", _FEW, 2, scheduler=_SCHEDULERS),
            programs("step resume add step set", _FEW, 2, amend=draw.with_spares, form=forms[:1]),
        ],
        "named.load.scheduler-order": [
            programs(
                "schedule step !",
                _FEW,
                2,
                "grouping options",
                variant=("load-first", "scheduler-first"),
                scheduler=_SCHEDULERS,
            ),
            programs(
                "schedule step",
                _FEW[:2],
                2,
                variant=("load-first", "scheduler-first"),
                scheduler=("one-cycle-momentum", "cyclic-momentum"),
            ),
        ],
        "named.load.atomic": [
            programs(
                "step ?",
                [*_FEW, "Containers"],
                4,
                "grouping",
                variant=(*damage, *refusals.STRANGERS[:5], "missing-state", "uninitialised"),
            )
        ],
        "named.load.shape": [
            programs("step", [*_WITH_TENSORS, "Adafactor"], 4, "shapes", variant=list(refusals.RESHAPES))
        ],
        "named.load.precision": [
            programs(
                "step ? resume ! resume",
                ["MasterWeights", "Containers", "SparseMomentum", "NAdam", "ASGD", "PlainNumbers", "Adam"],
                3,
                "dtype shapes",
                any_dtype=True,
            )
        ],
        "named.load.unmatched": [
            programs(
                "step",
                _FEW,
                3,
                "names",
                variant=refusals.STRANGERS[:-1],
                grouping=("two", "three", "empty"),
                count=(6, 3),
            )
        ],
        "named.load.group-identity": [
            programs(
                "step resume",
                _FEW,
                2,
                amend=draw.with_confusable_groups,
                names=list(draw.JOINED),
                count=(6,),
                confusion=[(0, 0, 1, 2, 2, 2), (0, 2, 1, 1, 0, 2), (1, 1, 0, 3, 3, 4)],
                empty_groups=(0, 1, 3),
            )
        ],
        "named.load.stateless": [programs("? resume ! resume", ["SGD"], 2, "grouping options", note=draw.NOTES[:5])],
        "named.load.missing-state": [
            programs("step", [name for name in _CORE if name != "Adagrad"], 2, "dtype", count=(3, 2, 6), variant=_LOOKS)
        ],
        "named.init-state": [
            programs(
                "",
                _DENSE,
                2,
                "dtype grouping trait shapes kernel options",
                variant=(*_LOOKS, "some-have-state", "no-grad", "rate-of-zero"),
            )
        ],
        "named.init-state.pure": [
            programs("", draw.REGISTRY, 3, "dtype grouping trait options kernel", amend=draw.pure_variant),
            programs("skip", [*_DENSE, "SGD"], 2, amend=draw.pure_variant),
            *crossed(
                "",
                draw.REGISTRY,
                draw.pure_variant,
                shapes=["scalars", "empty"],
                dtype=draw.DTYPES[2:5],
                options=["all"],
            ),
            programs("skip look", _FEW, 2, amend=draw.pure_variant),
        ],
        "named.protocol": [
            programs(
                "step",
                _FEW,
                2,
                "grouping",
                variant=[use for use in protocol.USES if use not in ("OneCycleLR", "GradScaler")],
                dtype=draw.DTYPES[:2],
            ),
            programs(
                "step resume",
                _FEW[:2],
                2,
                variant=[use for use in protocol.USES if use != "defaults"],
                dtype=draw.DTYPES[:2],
                trait=("", "transposed"),
            ),
            *(
                programs("step", _FEW[:1], 2, "kernel", variant=[use], dtype=draw.DTYPES[:2], trait=[""])
                for use in ("GradScaler", "deepcopy")
            ),
        ],
        "named.shards.load": layouts(2),
        "named.shards.count": layouts(2, *shards.RECOUNTS),
        "named.shards.layout": layouts(2, *shards.RELAYOUTS),
        "named.shards.atomic": layouts(2, *shards.RECOUNTS, *shards.RELAYOUTS),
        "named.dtensor.resume": [
            Space(
                draw.sharded("step skip resume"),
                spread | {"layout": ("rows", "columns", "hybrid"), "resumption": ("", "rewind", "reorder", "shuffle")},
                2,
            )
        ],
        "named.dcp.resume": [Space(draw.sharded("step step"), spread | {"variant": ("same", "fewer", "more")}, 2)],
    }
