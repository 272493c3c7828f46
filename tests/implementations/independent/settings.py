"""The keywords of replicate, checked at the call."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class Settings:
    device_id: object = None
    device_ids: object = None
    process_group: object = None
    device_mesh: object = None
    init_sync: bool = True
    broadcast_buffers: object = None
    forward_sync_buffers: object = None
    bucket_cap_mb: object = None
    find_unused_parameters: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    mixed_precision: object = None
    # The rest tune DDP's speed or do nothing in one process per device.
    output_device: object = None
    dim: int = 0
    check_reduction: bool = False
    delay_all_reduce_named_params: object = None
    param_to_hook_all_reduce: object = None
    skip_all_reduce_unused_params: bool = False
    bucket_cap_mb_list: object = None
    batched_grad_copy: bool = False

    def __post_init__(self):
        if not isinstance(self.device_id, int | torch.device | None):
            raise TypeError(f"device_id is a torch.device or an index, not {self.device_id!r}")
        if self.device_mesh is not None and (self.process_group is not None or self.device_mesh.ndim != 1):
            raise ValueError("give a process group or a mesh of one dimension")
        if self.mixed_precision is not None:
            raise NotImplementedError("use torch.autocast in place of mixed_precision")

    def group(self):
        if self.device_mesh is not None:
            return self.device_mesh.get_group()
        return dist.group.WORLD if self.process_group is None else self.process_group

    def input_device(self):
        device = self.device_ids[0] if self.device_ids else self.device_id
        return None if device is None else torch.device(device)

    def bucket_bytes(self):
        return (25 if self.bucket_cap_mb is None else self.bucket_cap_mb) * 2**20

    def tolerates_unused(self):
        return self.find_unused_parameters or self.static_graph

    def buffers_at_start(self):
        return self.forward_sync_buffers is not None or self.buffers_at_forward()

    def buffers_at_forward(self):
        if self.forward_sync_buffers is not None:
            return self.forward_sync_buffers
        return self.broadcast_buffers is None or self.broadcast_buffers
