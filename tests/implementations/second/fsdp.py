"""Translation between the parameters that FullyShardedDataParallel makes and the model's own names."""

from dataclasses import replace

from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from .transfer import snapshot


def gather(module, optimizer):
    """The state and the groups of `optimizer`, under the model's names."""
    numbered = snapshot(optimizer.state_dict())
    numbered["state"] = {index: entry for index, entry in numbered["state"].items() if entry}
    # No offloading: state belongs on its own device, and on a CPU FSDP would return views of one reused buffer.
    settings = FSDP.get_state_dict_type(module)
    config = replace(settings.optim_state_dict_config, offload_to_cpu=False)
    with FSDP.state_dict_type(module, settings.state_dict_type, settings.state_dict_config, config):
        named = FSDP.optim_state_dict(module, optimizer, numbered)
    return named.get("state", {}), named.get("param_groups", [])  # Empty on other ranks, under rank0_only.


def scatter(module, optimizer, checkpoint, names):
    """This rank's part of `checkpoint`, under the `names` of the optimizer's parameters."""
    try:
        numbered = FSDP.optim_state_dict_to_load(module, optimizer, snapshot(checkpoint))
    except KeyError as error:
        raise ValueError(f"the checkpoint and the model disagree about {error}") from error
    name = dict(enumerate(names[param] for group in optimizer.param_groups for param in group["params"]))
    return {
        "state": {name.get(index, index): entry for index, entry in numbered["state"].items()},
        "param_groups": [{**g, "params": [name[i] for i in g["params"]]} for g in numbered.get("param_groups", ())],
    }
