"""The recorder for a script, which has to find out for itself where each update begins and ends.

An update is the optimizer steps that follow a backward. The next forward with gradients, or backward, begins another.
"""

import os
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from conformance.compare.containers import tensors_in
from conformance.errors import CannotRun, UsageError
from conformance.ranks import sending
from conformance.record.recorder import Recorder
from conformance.record.records import Observation, Update

from .. import room
from . import feeding
from .assignment import Assignment
from .flow import DataFlow
from .loaders import LoaderProbe, Yielded, row_digests
from .saves import SaveWatch
from .writes import WriteWatch


class _ModelCall:
    def __init__(self, rows: list[bytes]) -> None:
        self.rows = rows


class ScriptRecorder(Recorder):
    """`stop()` ends the process."""

    def __init__(self, assignment: Assignment, rank: int, stop: Callable[[], NoReturn]) -> None:
        plan = assignment.plan
        super().__init__(plan.probes, assignment.record, rank)
        self._assignment, self._stop = assignment, stop
        self.share = (rank // assignment.model_parallel, max(plan.layout.ranks // assignment.model_parallel, 1))
        if assignment.model_parallel > 1:
            self.facts.data_share = self.share
        self._loaders = LoaderProbe(self._replace_batch, self._on_batch, self.measuring)
        self._feeder = None
        if plan.feed is not None:
            self._feeder = feeding.Feeder(plan.feed, rank, self.share, plan.layout.micro_batches, plan.shuffles_rows)
        self._writes = WriteWatch(assignment)
        self._saves = None
        if plan.saves:
            output = assignment.workspace.output
            self._saves = SaveWatch(self._writes, output, assignment.record, rank, plan.layout.ranks)
        self._is_child = False
        self._was_skipped = False
        self._used: set[Any] = set()
        self._used_batches: list[Yielded] = []
        self._model_inputs: list[bytes] = []
        self._calls = 0  # of the model, in this update
        self._model_call: _ModelCall | None = None

    def install_for_script(self, call: Callable[..., Any]) -> DataFlow:
        self.install()
        self._loaders.install(self.hooks)
        self._writes.install(self.hooks)
        if self._saves is not None:
            self._saves.install(self.hooks)
        if self.share[1] < self._assignment.plan.layout.ranks:
            self.watch_masks()
        self.hooks.wrap(torch.amp.GradScaler, "update", self._update_loss_scale)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_child", True))
        self._flow = DataFlow(self, call, watches_noise=not self.probes.controlled and self.share[1] > 1)
        return self._flow

    def finish_script(self, ended_by_itself: bool) -> None:
        if ended_by_itself and self.update is not None and self._is_over():
            self.update.is_final = True
            self._end()
        if ended_by_itself and self._saves is not None:
            self._saves.look(self.facts.updates, is_last=True)
        self.facts.ended_by_itself = ended_by_itself
        self.facts.finished_epochs = self._loaders.finished_epochs(was_stopped=not ended_by_itself)
        with self.measuring():
            self.finish()

    # Where updates begin and end

    def _is_over(self) -> bool:
        return self.optimizer_probe.has_stepped or self._was_skipped

    def _enter_update(self) -> Update:
        if self.update is not None and self._is_over():
            self._end()
        if self.update is None:
            self._was_skipped, self._calls = False, 0
            self.begin_update()
            if self.number == 1:
                self._require_room()
        assert self.update is not None
        return self.update

    def _end(self) -> None:
        assert self.update is not None
        self._used_batches.sort(key=lambda batch: batch.serial)
        self.update.batches = [self._loaders.as_used(batch) for batch in self._used_batches]
        if self._assignment.keeps_rows:
            rows = ([batch.content for batch in self._used_batches], self._model_inputs)
            feeding.rows_file(self.folder, self.number).write_bytes(pickle.dumps(rows))
        for batch in self._used_batches:
            batch.content = b""
        self._used_batches, self._model_inputs = [], []
        self.end_update()

    def _require_room(self) -> None:
        if self._assignment.most_ranks:
            try:
                room.require_room(self.measure_model(), self._assignment.most_ranks, self.folder, saves=True)
            except CannotRun as error:
                raise UsageError(str(error)) from None

    def backward_begins(self) -> None:
        if self.is_followed():
            self._enter_update()
            super().backward_begins()

    def counts_step(self) -> bool:
        """Torch's distributed checkpoint steps an optimizer without a backward, only to create its state."""
        return self.update is not None and self._has_backward and not self._is_child

    def optimizer_begins(self) -> None:
        assert self.update is not None
        sys.stdout.flush()
        sys.stderr.flush()
        self.update.output_bytes = os.fstat(1).st_size
        if self._saves is not None:
            self._saves.look(self.facts.updates)
        if self.facts.updates >= self._assignment.updates:
            self._stop()
        super().optimizer_begins()

    def _update_loss_scale(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.counts_step() and not self._is_over():
            self.optimizer_begins()
            self._was_skipped = True
        return original(*args, **kwargs)

    # Rows

    def is_followed(self) -> bool:
        return not (self._is_child or self._loaders.is_loading or self.is_measuring)

    def is_noise(self) -> bool:
        """A draw outside the model may choose or make the samples, unless it copies a shape or a batch is at hand."""
        if not self.is_followed():
            return False
        if self.depth > 0 or self._flow.is_drawing_like or self._loaders.has_waiting_batch():
            return True
        return self._loaders.yielded > 0 and self.update is not None and not self._is_over()

    def reached(self, marks: Iterable[Any]) -> None:
        """A backward has come to something that was computed from these. Each counts for the first update alone."""
        if self.update is None:
            return
        for mark in marks:
            if mark in self._used:
                continue
            self._used.add(mark)
            if isinstance(mark, Yielded):
                mark.note_use()
                self._used_batches.append(mark)
            elif isinstance(mark, Observation):
                self.update.added_noise.append(mark)
            else:
                self.update.model_rows += mark.rows

    def _replace_batch(self, serial: int, batch: Any) -> Any:
        return self._feeder.batch(serial, batch) if self._feeder else batch

    def _on_batch(self, yielded: Yielded, batch: Any) -> None:
        if self._assignment.keeps_rows:
            yielded.content = sending.pickled(batch)
        self._flow.mark(tensors_in(batch), yielded)

    def model_begins(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        self._model_call = None
        if not self.is_followed() or not torch.is_grad_enabled() or next(model.parameters(), None) is None:
            return args, kwargs
        self._enter_update()
        with self.measuring():
            inputs = _with_rows((args, kwargs))
            if not inputs or any(tensor.grad_fn is not None for tensor in inputs):
                return args, kwargs  # it goes on with another module's output
            if self._feeder:
                args, kwargs = self._feeder.model_inputs(self.number, self._calls, (args, kwargs))
                inputs = _with_rows((args, kwargs))
            self._calls += 1
            self._model_call = _ModelCall(row_digests(inputs, len(inputs[0])))
            if self._assignment.keeps_rows:
                self._model_inputs.append(pickle.dumps([tensor.detach().cpu().clone() for tensor in inputs]))
        return args, kwargs

    def model_ends(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        call, self._model_call = self._model_call, None
        if call is not None:
            with self.measuring():
                for tensor in tensors_in(output):
                    if tensor.grad_fn is not None:
                        tensor.grad_fn.register_prehook(lambda _: self.reached([call]))


def _with_rows(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.ndim]
