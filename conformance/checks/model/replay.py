"""The last run of the model check: the recorded steps under the user's wrapper, compared with DDP's."""

from typing import Any

from torch import Tensor, nn

from conformance.compare.gathering import assign, by_plain_name, plain_name, unflattened, whole
from conformance.errors import CannotRun, UsageError
from conformance.training.refusals import is_accident

from .answers import RankAnswer
from .ddp import DDPRank
from .judge import StepJudge
from .rank import ModelRank, restore
from .step import StoredModel, StoredStep


class ReplayingRank(ModelRank):
    """Starts from DDP's weights, and takes DDP's batches."""

    def build(self) -> None:
        super().build()
        start: StoredModel = self.record.read("start")
        restore(dict(self.model.named_parameters()), start.weights)
        restore(dict(self.model.named_buffers()), start.buffers)
        self.ddp_names = _names_by_plain_name(self.model)

    def compare(self, number: int) -> RankAnswer:
        step: StoredStep = self.record.read(f"step {number}")
        if number > 1:
            # The update is copied from DDP, so that the weights stay equal to the bit and round-off cannot build up.
            self.clear_wrappers_gradients()
            with unflattened(self.outermost, writing=True):
                for name, param in self._parameters().items():
                    assign(param, step.before.weights[name].load())
        self.draw_batch(number)  # for its effect on any state that it shares with the loss
        self.batch = step.batch
        self.differentiate(number)

        judge = StepJudge(self, step)
        with unflattened(self.outermost, writing=False):
            for name, param in self._parameters().items():
                judge.compare_weight(name, _whole(param))
                judge.compare_gradient(name, _whole(self.gradient(param)))
        buffers = by_plain_name(self.model.named_buffers())
        for name in step.after.buffers:
            judge.compare_buffer(name, _whole(buffers.get(plain_name(name))))
        return judge.conclude()

    @property
    def outermost(self) -> nn.Module:
        """A wrapper need not be a module."""
        if isinstance(self.wrapped, nn.Module):
            return self.wrapped
        return self.model

    def gradient(self, param: Tensor) -> Tensor | None:
        return param.grad

    def clear_wrappers_gradients(self) -> None:
        """Clears what the wrapper keeps of the last step's gradients outside of `.grad`."""

    def _parameters(self) -> dict[str, Tensor]:
        """By DDP's names, and in its order."""
        params = by_plain_name(self.model.named_parameters())
        return {name: params[plain] for plain, name in self.ddp_names.items()}


class WrapperRank(ReplayingRank):
    """Replays the steps under the user's wrapper."""

    def wrap(self) -> None:
        try:
            wrapped = self.arguments.wrap(self.model)
        except Exception as error:
            if self.arguments.wrap_may_refuse and not is_accident(error):
                raise CannotRun(f"the wrapper refuses it: {type(error).__name__}: {error}") from None
            raise
        self.wrapped = self.model if wrapped is None else wrapped
        self.model = self._find_model()

    def _find_model(self) -> nn.Module:
        """The module with DDP's parameters. The wrapper may hold the model, be the model, or hold a copy of it."""
        for module in (*self.outermost.modules(), self.model):
            if _names_by_plain_name(module).keys() == self.ddp_names.keys():
                return module
        raise CannotRun(
            "the wrapper renames or flattens the parameters, so they cannot be matched with DDP's "
            "(FullyShardedDataParallel needs use_orig_params=True)"
        )

    def backward(self, number: int, loss: Tensor) -> None:
        if self.arguments.backward is None:
            loss.backward()
        else:
            self.arguments.backward(self.wrapped, loss)

    def gradient(self, param: Tensor) -> Tensor | None:
        if self.arguments.gradient is None or not param.requires_grad:  # libraries set nothing up for a frozen one
            return param.grad
        found: Any = self.arguments.gradient(param)
        if not isinstance(found, Tensor | None):
            raise UsageError(f"gradient returned a {type(found).__name__}, and must return a tensor or None")
        return found

    def clear_wrappers_gradients(self) -> None:
        if self.arguments.zero_grad is not None:
            self.arguments.zero_grad(self.wrapped)


class RepeatedDDPRank(DDPRank, ReplayingRank):
    """Replays the steps under plain DDP. If that differs too, a difference is not the wrapper's fault."""

    def build(self) -> None:
        super().build()
        self.lower_precision()


def _whole(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    return whole(tensor).detach().to_dense().cpu()


def _names_by_plain_name(module: nn.Module) -> dict[str, str]:
    return {plain_name(name): name for name, _ in module.named_parameters()}
