"""A functional optimizer as DDP's fused one."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.optim.utils import register_functional_optim
from torch.nn.parallel import DistributedDataParallel

from conformance import _torch_private
from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject, trusted
from conformance.clauses.transcript import call, sources
from conformance.compare import expect

from ..cases import WITH_STEP_PARAM, Trajectory
from ..judge import compare_results, run_and_compare
from ..side import FunctionalSide
from .core import with_all_options


class _Linear(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self, gradients: list[Tensor]) -> Any:
        return sum((param * gradient).sum() for param, gradient in zip(self.params, gradients, strict=True))


@clause("functional.in-ddp", "core", *with_all_options(*WITH_STEP_PARAM, in_ddp="one-bucket"), on_ranks=True)
def in_ddp(subject: Subject, case: Trajectory) -> None:
    """SGD, Adam and AdamW, run inside DDP's backward as its fused optimizer, train as DDP plus `torch.optim` does."""
    if not case.in_ddp:
        run_and_compare(subject, case)
        return
    side = FunctionalSide(subject, case)
    ddp_options: dict[str, Any] = {}
    if case.in_ddp == "many-buckets":
        ddp_options = {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True}
    inputs = []
    for gradients in side.expected.gradients:
        inputs.append([gradient * (subject.rank + 1) for gradient in gradients if gradient is not None])

    with trusted():  # torch.optim is given the gradients that plain DDP has averaged
        params: list[Tensor] = [nn.Parameter(initial.clone()) for initial in side.expected.initial_weights]
        plain = DistributedDataParallel(_Linear(params), **ddp_options)
        for step, step_inputs in enumerate(inputs):
            plain.zero_grad()
            plain(step_inputs).backward()
            side.expected.gradients[step] = expect.snapshot([param.grad for param in plain.parameters()])

    side.names.update(
        DDP=DistributedDataParallel,
        Linear=_Linear,
        inputs=iter(inputs),
        fuse=_torch_private.fuse_optimizer,
        register_with_pytorch=register_functional_optim,
    )
    side.run(f"ddp = {call('DDP', 'Linear(params)', **sources(ddp_options))}")
    side.run("key = type('Key', (), {})")
    side.run(f"register_with_pytorch(key, functional_optim_map[optim.{case.algorithm}])")
    side.run(call("fuse", "ddp", "key", **sources(case.keywords())), "as DDP's optimizer")
    side.run(f"for _ in steps({len(inputs)}): ddp.zero_grad(); ddp(next(inputs)).backward()")
    compare_results(side)
