"""The property `crash`: a restart from an interrupted save goes on from the old checkpoint or the new, or raises."""

import shutil
from dataclasses import replace
from typing import Any

from conformance.record.records import RunRecord
from conformance.result import Result

from .. import restarts, rows
from ..driver import BrokeDown, Checkpoint, Driver, TrainingRun
from ..layout import counted
from ..scripts import snapshots
from . import common
from .resume import no_checkpoint

_MOST_STATES = 16


def judge(driver: Driver, result: Result) -> None:
    layouts = driver.checkpoint_layouts()
    layout = layouts[min(1, len(layouts) - 1)]  # several ranks write more files
    try:
        unbroken = driver.natural(layout)
        pair = _consecutive_saves(driver, unbroken)
        if pair is None:
            reason = "it saves once, and only a second save can spoil the first. Make it save more often"
            if not restarts.usable_checkpoints(driver, unbroken):
                reason = no_checkpoint(unbroken)
            result.add("crash", "cannot be judged", reason)
            return
        _try_states(driver, unbroken, *pair, result)
    except BrokeDown as error:
        common.report_breakdown("crash", error, result)


def _consecutive_saves(driver: Driver, unbroken: TrainingRun) -> tuple[Checkpoint, Checkpoint] | None:
    usable = {one.done: one for one in unbroken.checkpoints if one.done < unbroken.record.updates}
    for new in reversed(usable.values()):
        previous = snapshots.manifest_of(new.folder).previous
        if previous in usable:
            return usable[previous], new
    return None


def _try_states(driver: Driver, unbroken: TrainingRun, old: Checkpoint, new: Checkpoint, result: Result) -> None:
    def restart(checkpoint: Checkpoint) -> RunRecord:
        return driver.run(replace(restarts.plan_from(driver, unbroken, checkpoint), updates=1, saves=False)).record

    states = snapshots.interrupted(old.folder, new.folder)
    if not states:
        result.add("crash", "holds", "a save replaces its checkpoint in one step")
        return
    if len(states) > _MOST_STATES:
        states = [states[index * (len(states) - 1) // (_MOST_STATES - 1)] for index in range(_MOST_STATES)]
    sound = [_start(restart(old)), _start(restart(new))]
    refused = []
    for words, steps, is_cut in states:
        folder = driver.new_folder() / "interrupted"
        snapshots.build(folder, old.folder, new.folder, steps, is_cut)
        when = f"with {unbroken.plan.layout}, killed in the save after update {new.done} {words}"
        try:
            start = _start(restart(Checkpoint(old.done, folder)))
        except BrokeDown as error:
            if error.kind == "hang":
                result.add("crash", "fails", f"{when}, the restart hangs: {error.details}", "breakdown")
                return
            refused.append((words, steps))
            continue
        finally:
            shutil.rmtree(folder)
        if not any(_is_alike(start, one) for one in sound):
            result.add("crash", "fails", f"{when}, {_mixture(start, sound, old, new)}", "state", "the checkpoint")
            return
    _note_refusals(refused, old, result)
    outcome = f"raises after {len(refused)} of them, and goes on rightly after the others"
    if len(refused) in (0, len(states)):
        outcome = "raises" if refused else "goes on rightly"
    text = f"after {counted(len(states), 'kill')} within a save, a restart {outcome}"
    result.add("crash", "holds", text)


def _note_refusals(refused: list[tuple[str, Any]], old: Checkpoint, result: Result) -> None:
    if not refused:
        return
    old_files = snapshots.manifest_of(old.folder).listing
    for words, steps in refused:
        if any(path in old_files and snapshots.holds_tensors(old.folder / path) for one in steps for path in one.files):
            result.note(f"killed {words}, the only checkpoint is lost: write under another name, and then rename")
            return
    result.note(f"killed {refused[0][0]}, the restart raises until that unfinished save is removed")


def _start(record: RunRecord) -> dict[str, Any]:
    """What a restart begins with, on all ranks."""
    updates = record.by_rank(1) if record.updates else []
    from_loader = rows.at_loader(record)
    return {
        "weights": [{name: one.digest for name, one in update.before.items()} for update in updates],
        "the optimizer's state": [{name: one.digest for name, one in update.state.items()} for update in updates],
        "the rates": [update.rates for update in updates],
        "the scheduler": [facts.future_rates for facts in record.facts],
        "the loss scale": [update.loss_scales for update in updates],
        "other modules": [_moving(update.module_tensors) for update in updates],
        "the position in the data": [
            [batch.position for batch in update.batches] if from_loader else None for update in updates
        ],
        "the samples": [list(map(rows.identity, rows.samples(update, from_loader))) for update in updates],
        "generators": [update.generator_digests.get("start") for update in updates],
    }


def _moving(tensors: dict[str, list[bytes]]) -> dict[str, list[bytes]]:
    return {name: sorted(digests) for name, digests in tensors.items()}


def _differing(start: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """Other random numbers are no fault, and nor are the other samples that may come of them."""
    left_out = ["generators"] if start["generators"] == other["generators"] else ["generators", "the samples"]
    return [name for name in start if name not in left_out and start[name] != other[name]]


def _is_alike(start: dict[str, Any], other: dict[str, Any]) -> bool:
    return not _differing(start, other)


def _mixture(start: dict[str, Any], sound: list[dict[str, Any]], old: Checkpoint, new: Checkpoint) -> str:
    what = f"the weights of neither update {old.done} nor update {new.done}"
    for checkpoint, one in zip((old, new), sound, strict=True):
        if start["weights"] == one["weights"]:
            others = [name for name in _differing(start, one) if name != "other modules"] or ["other modules"]
            what = f"the weights of update {checkpoint.done}, and without {common.listed(others[:3])} of that update"
    return f"the restart goes on silently with {what}. Write one file or folder under another name, and then rename it"
