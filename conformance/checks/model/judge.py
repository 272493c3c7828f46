"""The last run of the model check: the recorded steps under the user's wrapper, compared with DDP's."""

from typing import Any

from torch import Tensor, nn

from conformance.compare.gathering import assign, by_plain_name, unflattened, whole
from conformance.errors import CannotRun, UsageError
from conformance.training.refusals import is_accident

from .ddp import UnderDDP
from .job import Comparison
from .run import Run, restore
from .step import State, Step
from .tally import Tally


class Replay(Run):
    """Starts from DDP's weights, and takes DDP's batches."""

    def build(self) -> None:
        super().build()
        start: State = self.record.read("start")
        restore(dict(self.model.named_parameters()), start.weights)
        restore(dict(self.model.named_buffers()), start.buffers)
        self.names = self._plain_names(self.model)

    def compare(self, number: int) -> Comparison:
        step: Step = self.record.read(f"step {number}")
        if number > 1:  # DDP's own update, so that the weights stay equal to the bit and round-off cannot build up
            self.clear_own()
            with unflattened(self.holder, writing=True):
                for name, param in self._parameters().items():
                    assign(param, step.before.weights[name].load())
        self.draw_batch(number)  # for its effect on any state that it shares with the loss
        self.batch = step.batch
        self.differentiate(number)

        tally = Tally(self, step)
        with unflattened(self.holder, writing=False):
            for name, param in self._parameters().items():
                tally.weight(name, _whole(param))
                tally.gradient(name, _whole(self.gradient(param)))
        buffers = by_plain_name(self.model.named_buffers())
        for name, plain in zip(step.after.buffers, by_plain_name(step.after.buffers.items()), strict=True):
            tally.buffer(name, _whole(buffers.get(plain)))
        return tally.conclude()

    @property
    def holder(self) -> nn.Module:
        """The outermost module."""
        return self.called if isinstance(self.called, nn.Module) else self.model

    def gradient(self, param: Tensor) -> Tensor | None:
        return param.grad

    def clear_own(self) -> None:
        """What the wrapper keeps of the last step's gradients."""

    def _plain_names(self, module: nn.Module) -> dict[str, str]:
        return by_plain_name((name, name) for name, _ in module.named_parameters())

    def _parameters(self) -> dict[str, Tensor]:
        """By DDP's names, and in its order."""
        params = by_plain_name(self.model.named_parameters())
        return {name: params[plain] for plain, name in self.names.items()}


class WrappedRun(Replay):
    def wrap(self) -> None:
        try:
            wrapped = self.job.wrap(self.model)
        except Exception as error:
            if self.job.may_refuse and not is_accident(error):
                raise CannotRun(f"the wrapper refuses it: {type(error).__name__}: {error}") from None
            raise
        self.called = self.model if wrapped is None else wrapped
        # The wrapper may hold the model, be the model, or hold a copy of it.
        candidates = (*self.holder.modules(), self.model)
        inner = next((one for one in candidates if self._plain_names(one).keys() == self.names.keys()), None)
        if inner is None:
            raise CannotRun(
                "the wrapper renames or flattens the parameters, so they cannot be matched with DDP's "
                "(FullyShardedDataParallel needs use_orig_params=True)"
            )
        self.model = inner

    def backward(self, number: int, loss: Tensor) -> None:
        if self.job.backward is None:
            loss.backward()
        else:
            self.job.backward(self.called, loss)

    def gradient(self, param: Tensor) -> Tensor | None:
        if self.job.gradient is None or not param.requires_grad:  # libraries set nothing up for a frozen one
            return param.grad
        found: Any = self.job.gradient(param)
        if not isinstance(found, Tensor | None):
            raise UsageError(f"gradient returned a {type(found).__name__}, and must return a tensor or None")
        return found

    def clear_own(self) -> None:
        if self.job.zero_grad is not None:
            self.job.zero_grad(self.called)


class RepeatedRun(UnderDDP, Replay):
    """The control of a failure: plain DDP in the wrapper's place must pass."""

    def build(self) -> None:
        super().build()
        self.lower_precision()


def _whole(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else whole(tensor).detach().to_dense().cpu()
