"""The generated cases of each clause."""

import os
from collections.abc import Iterator

from hypothesis import configuration
from hypothesis.internal.conjecture import providers

from conformance.case import Case
from conformance.runner.settings import Settings

from . import functional, named, replicate, trainer
from .space import Space

_FACTORS = {"quick": 0, "certify": 1, "deep": 20}
_STRENGTHS = {"certify": 2, "deep": 3}  # how many features meet in all of their values
_DESIGNS = {"trainer": trainer.design}


def spaces(accelerated: bool = False) -> dict[str, list[Space]]:
    """By clause id. With `accelerated`, they have the features that only an accelerator offers."""
    return named.spaces(accelerated) | functional.spaces() | replicate.spaces(accelerated)


def generated_cases(clause_id: str, settings: Settings) -> Iterator[Case]:
    """They depend on the clause, profile, seed, world sizes and kind of device alone. None comes twice."""
    if not (factor := _FACTORS[settings.profile]):
        return
    if design := _DESIGNS.get(clause_id.partition(".")[0]):
        yield from design(settings).cases(clause_id, _STRENGTHS[settings.profile], settings.seed)
        return
    seen = set()
    for index, space in enumerate(spaces(settings.placement.device != "cpu").get(clause_id, [])):
        for case in space.sample(f"{settings.seed} {clause_id} {index}", factor):
            if (key := hash(repr(case))) not in seen:
                seen.add(key)
                yield case


def isolate_hypothesis() -> None:
    """For a process of our own. Hypothesis would keep caches in the user's folder, and mine their code for constants.

    No draw of ours can take such a constant, and with torch built from source the mining takes minutes.
    """
    configuration.set_hypothesis_home_dir(os.devnull)
    vars(providers)["is_local_module_file"] = lambda path: False
