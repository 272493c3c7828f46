"""Translation between FullyShardedDataParallel's flat parameters and the model's own names."""

from torch.distributed.fsdp import FullyShardedDataParallel

from .values import duplicate


def applies(module):
    return isinstance(module, FullyShardedDataParallel)


def export(module, inner):
    checkpoint = duplicate(FullyShardedDataParallel.optim_state_dict(module, inner))
    for group in checkpoint.get("param_groups", ()):
        group["params"] = sorted(group["params"])
    return checkpoint


def flatten(module, inner, names, checkpoint):
    numbered = FullyShardedDataParallel.optim_state_dict_to_load(module, inner, duplicate(checkpoint))
    order = [names.first[param] for group in inner.param_groups for param in group["params"]]
    return {
        "state": {order[number]: state for number, state in numbered["state"].items()},
        "param_groups": [{**g, "params": [order[number] for number in g["params"]]} for g in numbered["param_groups"]],
    }
