"""Writes one rank's record. It works through torch's own entry points, and needs nothing from the code that trains."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from conformance import _torch_private
from conformance.compare.containers import tensors_in
from conformance.errors import CannotRun
from conformance.ranks import hardware

from . import buffers, generators, live, measuring, records
from .activations import ActivationProbe
from .control import Control
from .draws import FixedDraws
from .hooks import Hooks, users_line
from .names import memory_of
from .noise import RoundingNoise
from .optimizers import OptimizerProbe
from .own_generators import OwnGeneratorProbe
from .precision import PrecisionWatch
from .probes import Probes
from .records import Observation, RankFacts, Update
from .schedulers import SchedulerProbe

_SEARCHED_UPDATES = 2  # what a run builds late, such as a moving average, is there by then


class Recorder:
    """A driver calls `install`, then `begin_update` and `end_update` around each update, and last `finish`."""

    def __init__(self, probes: Probes, folder: Path, rank: int) -> None:
        self.probes, self.folder, self.rank = probes, folder, rank
        self.facts, self.hooks = RankFacts(), Hooks()
        self.update: Update | None = None
        self.noise: RoundingNoise | None = None
        if probes.noise_seed is not None:
            self.noise = RoundingNoise(probes.noise_seed, probes.noise_precision)
        self.optimizer_probe = OptimizerProbe(self)
        self.is_measuring = False
        self.depth = 0  # of module calls
        self._live = live.LiveObjects()
        self._buffers = buffers.BufferProbe(probes.freezes_buffers)
        self._schedulers = SchedulerProbe(self.hooks)
        self._control = Control(self.facts.arranged, probes.keeps_autocast)
        self._draws = FixedDraws(self._is_fixed_draw, self.facts.draws, hardware.current_device(), probes.low_draws)
        self._precision = PrecisionWatch(self._phase)
        self._activations: ActivationProbe | None = None
        self._has_forward = self._has_backward = False  # in this update
        self._update_hooks = Hooks()
        self._own_generators = OwnGeneratorProbe(probes.shifts_own_generators)

    @property
    def number(self) -> int:
        """Of the update that is under way, or comes next."""
        return self.facts.updates + 1

    @property
    def keeps_state(self) -> bool:
        return self.probes.keeps_state or self.number == 1

    def install(self) -> None:
        self.hooks.wrap(nn.Module, _torch_private.MODULE_CALL, self._call_module)
        self.hooks.wrap(torch.autograd, "backward", self._backward)
        self.hooks.wrap(torch.autograd, "grad", self._backward)
        self.optimizer_probe.install(self.hooks)
        if self.probes.controlled:
            self._control.install(self.hooks, hardware.current_device().type)
            self._draws.install(self.hooks)
        if self.probes.watches_precision:
            self.hooks.enter_context(torch.compiler.set_stance("force_eager"))

    def watch_masks(self) -> None:
        """For ranks that share their rows."""
        if not self.probes.controlled:
            self.hooks.wrap(nn.functional, "dropout", self._dropout)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Marks the probes' own work, which is no part of the run."""
        was_measuring, self.is_measuring = self.is_measuring, True
        try:
            with _torch_private.without_modes():
                yield
        finally:
            self.is_measuring = was_measuring

    def watching_precision(self) -> contextlib.AbstractContextManager[Any]:
        """For the driver to enter around the user's code."""
        return self._precision if self.probes.watches_precision else contextlib.nullcontext()

    def search(self) -> live.LiveObjects:
        self._live = live.find()
        return self._live

    def list_weights(self, listed: Mapping[str, Tensor]) -> None:
        """Before the first update."""
        self.optimizer_probe.names.learn_listing(listed)
        self.facts.start = {name: measuring.summarise(tensor) for name, tensor in listed.items()}

    def measure_model(self) -> int:
        tensors: set[Tensor] = set()
        for module in self.search().modules:
            tensors.update(module.parameters(recurse=False))
        self.facts.model_bytes = sum(one.nbytes for one in tensors if not nn.parameter.is_lazy(one) and not one.is_meta)
        return self.facts.model_bytes

    # An update

    def begin_update(self, listed: Mapping[str, Tensor] | None = None) -> None:
        """`listed` is needed only for noise, which has to reach weights that are in no module."""
        self.update = Update()
        self._has_forward = self._has_backward = False
        self.optimizer_probe.begin_update()
        self._draws.begin_update()
        with self.measuring():
            if self.number <= _SEARCHED_UPDATES:
                self.search()
            self._note_state("start")
            if self.probes.controlled:
                self._control.turn_tf32_off()
            if self.noise is not None:
                self._add_noise(self.noise, listed or {})
        self._activations = None
        if self.probes.traces_update == self.number:
            self._activations = ActivationProbe(self.update, self.measuring)

    def counts_step(self) -> bool:
        return self.update is not None

    def optimizer_begins(self) -> None:
        """The first optimizer of this update is about to change the weights."""
        if self.probes.keeps_state and not self.probes.controlled and self.noise is None:
            self._schedulers.discover(self._live)
            self._schedulers.take_copies(self._live)

    def end_update(self, listed: Mapping[str, Tensor] | None = None) -> None:
        update, self.update = self.update, None
        assert update is not None
        self._update_hooks.close()
        with self.measuring():
            update.generator_digests["end"] = generators.digests(generators.states())
            self._record_weights(update, listed or {})
        self.facts.updates += 1
        self._write(records.update_file(self.folder, self.rank, self.facts.updates), update)

    @contextlib.contextmanager
    def watching_own_generators(self) -> Iterator[None]:
        """For a driver that deals the rows itself, so that any draw within a step is noise."""
        if not self.probes.controlled:
            yield
            return
        with Hooks() as hooks:
            self._own_generators.begin_update(self._live.generators, hooks)
            yield
        self.facts.own_generators |= self._own_generators.drawn_from()

    def finish(self) -> None:
        self._update_hooks.close()
        self.hooks.close()
        facts, names = self.facts, self.optimizer_probe.names
        for parameter in filter(names.knows, self.optimizer_probe.parameters()):
            facts.trained_elements += parameter.numel()
            facts.ties.update(dict.fromkeys(names.of(parameter)[1:], names.of(parameter)[0]))
        facts.listed_names = names.from_listing
        facts.running_buffers = self._buffers.running_floats()
        facts.precision = self._precision.precision
        facts.future_rates = self._schedulers.future_rates()
        self._write(records.facts_file(self.folder, self.rank), facts)

    def _record_weights(self, update: Update, listed: Mapping[str, Tensor]) -> None:
        by_memory = {}
        for name, tensor in listed.items():
            if memory_of(tensor) not in by_memory:
                by_memory[memory_of(tensor)] = measuring.summarise(tensor)
            update.listed[name] = by_memory[memory_of(tensor)]
        parameters = self.optimizer_probe.parameters()
        known = {parameter: by_memory.get(memory_of(parameter)) for parameter in parameters}
        update.trained = self.optimizer_probe.summaries(parameters, known)
        update.running = self._buffers.running_among(listed, update.listed, update.trained)

    def _write(self, file: Path, content: object) -> None:
        try:
            file.write_bytes(pickle.dumps(content))
        except OSError as error:
            raise CannotRun(f"cannot write to {self.folder} ({error.strerror}): set TMPDIR to another disk") from None

    def _note_state(self, moment: str) -> None:
        """At the start of an update and again at its first forward, since some code restores its state in between."""
        assert self.update is not None
        self.update.loss_scales = [scaler.state_dict() for scaler in self._live.scalers if scaler.is_enabled()]
        states = generators.states()
        self.update.generator_digests[moment] = generators.digests(states)
        if self.probes.keeps_state:
            self.update.generators[moment] = states
        if self.probes.generators_from is not None:
            folder, done = self.probes.generators_from
            if records.update_file(folder, self.rank, done + self.number).exists():
                wanted = records.read_update(folder, self.rank, done + self.number).generators
                generators.restore(wanted.get(moment, states))

    def _add_noise(self, noise: RoundingNoise, listed: Mapping[str, Tensor]) -> None:
        weights: dict[Any, Tensor] = {}
        for module in self._live.modules:
            for parameter in module.parameters(recurse=False):
                if parameter.requires_grad and measuring.has_values(parameter):
                    weights[memory_of(parameter)] = parameter
        if not weights:
            weights = {memory_of(tensor): tensor for tensor in listed.values()}
        noise.on_weights(weights.values())
        if (self.number > 1 and self.optimizer_probe.optimizers) or self.probes.noise_precision.gradient == "float32":
            return
        for weight in weights.values():
            if weight.requires_grad:
                self._update_hooks.enter_context(weight.register_hook(self._disturb_gradient))

    def _disturb_gradient(self, gradient: Tensor) -> Tensor:
        assert self.noise is not None
        with self.measuring():
            return self.noise.on_unseen_gradient(gradient)

    # Forward and backward

    def model_begins(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The outermost module is about to be called. Returns its arguments."""
        return args, kwargs

    def model_ends(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """The outermost module has returned."""

    def is_noise(self) -> bool:
        """Whether a random draw at this moment is noise, and neither chooses samples nor makes data."""
        return self.update is not None

    def _is_fixed_draw(self) -> bool:
        return not self.is_measuring and self.is_noise()

    def _call_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.depth > 0 or _torch_private.is_in_backward():
            return self._call_within(call, module, args, kwargs)
        args, kwargs = self.model_begins(module, args, kwargs)
        with self.measuring():
            self._before_model(module, (args, kwargs))
            copies = self._buffers.before_forward(module) if self.update is not None else []
        output = self._call_within(call, module, args, kwargs)
        with self.measuring():
            self._buffers.after_forward(copies)
        self.model_ends(args, kwargs, output)
        return output

    def _before_model(self, model: nn.Module, inputs: Any) -> None:
        if self.probes.controlled:
            self._control.turn_tf32_off()
        if self._activations is not None:
            self._activations.learn_names(model)
        if self.update is None or self._has_forward:
            return
        self._has_forward = True
        self._note_state("forward")
        if self.probes.keeps_state:
            for tensor in tensors_in(inputs):
                if tensor.layout == torch.strided and not tensor.is_nested and measuring.has_values(tensor):
                    self.update.first_inputs.append(measuring.digest(tensor))
        if self.probes.keeps_state and self.rank == 0:
            trained = set(self.optimizer_probe.parameters())
            self.update.module_tensors = buffers.persistent_tensors(self._live.roots(), trained)

    def _call_within(self, call: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Any:
        if self.number == 1 and not isinstance(module, FSDPModule):  # that one gathers its shards first
            for parameter in module.parameters(recurse=False):
                if isinstance(parameter, DTensor) and any(one.is_shard() for one in parameter.placements):
                    self.facts.computes_on_shards = True
        self.depth += 1
        try:
            if self._activations is None or self.update is None:
                output = call(module, *args, **kwargs)
            else:
                output = self._activations.call(call, module, args, kwargs)
        finally:
            self.depth -= 1
        if self.noise is None or self.update is None:
            return output
        with self.measuring():
            return self.noise.on_output(module, output)

    def backward_begins(self) -> None:
        if self.update is not None and not self._has_backward:
            with self.measuring():
                self.update.generator_digests["backward"] = generators.digests(generators.states())
        self._has_backward = True

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not _torch_private.is_in_backward() and self.depth == 0:
            self.backward_begins()
        return original(*args, **kwargs)

    def _dropout(self, original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.update is None or _torch_private.is_in_backward():
            return original(tensor, *args, **kwargs)
        with self.measuring():
            before = measuring.digest(tensor)
        result = original(tensor, *args, **kwargs)
        with self.measuring():
            if measuring.local(result).count_nonzero() > 0:
                self.update.masks.append(Observation(measuring.digest(result), before, users_line()))
        return result

    def _phase(self) -> str | None:
        if self.update is None or self.is_measuring:
            return None
        if self.depth > 0:
            return "forward"
        if self.optimizer_probe.is_stepping or self.optimizer_probe.has_stepped:
            return "update"
        return "gradient" if self._has_backward else "forward"
