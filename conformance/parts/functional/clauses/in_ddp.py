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
from ..judge import Run, play
from .core import busy


class _Linear(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self, gradients: list[Tensor]) -> Any:
        return sum((param * gradient).sum() for param, gradient in zip(self.params, gradients, strict=True))


@clause("functional.in-ddp", "core", *busy(*WITH_STEP_PARAM, in_ddp="one-bucket"), on_ranks=True)
def in_ddp(subject: Subject, case: Trajectory) -> None:
    """SGD, Adam and AdamW, run inside DDP's backward as its fused optimizer, train as DDP plus `torch.optim` does."""
    if not case.in_ddp:
        return play(subject, case)
    run = Run(subject, case)
    options: dict[str, Any] = (
        {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True} if case.in_ddp == "many-buckets" else {}
    )
    inputs = [
        [gradient * (subject.rank + 1) for gradient in row if gradient is not None] for row in run.course.gradients
    ]
    with trusted():
        plain = DistributedDataParallel(_Linear([nn.Parameter(start.clone()) for start in run.course.start]), **options)
        for step, row in enumerate(inputs):
            plain.zero_grad()
            plain(row).backward()
            run.course.gradients[step] = expect.snapshot([param.grad for param in plain.parameters()])
    names = {
        "DDP": DistributedDataParallel,
        "Linear": _Linear,
        "inputs": iter(inputs),
        "fuse": _torch_private.fuse_optimizer,
    }
    run.side.names |= names | {"register_with_pytorch": register_functional_optim}
    run.side.run(f"ddp = {call('DDP', 'Linear(params)', **sources(options))}")
    run.side.run(f"register_with_pytorch(key := type('Key', (), {{}}), functional_optim_map[optim.{case.algorithm}])")
    run.side.run(call("fuse", "ddp", "key", **sources(case.keywords())), "as DDP's optimizer")
    run.side.run(f"for _ in steps({len(inputs)}): ddp.zero_grad(); ddp(next(inputs)).backward()")
    run.conclude()
