"""Averaging gradients, all at once, when a backward pass ends."""

import weakref
from functools import partial

import torch
import torch.distributed as dist

from .buckets import arrange


def relay(method, param, *_):
    # Weak, because the collector cannot see a cycle that runs through an autograd node.
    if (target := method()) is not None:
        target(param)


class Averager:
    def __init__(self, params, sparse, group, settings):
        self.params, self.group, self.settings = params, group, settings
        self.buckets = arrange(params, sparse, settings.bucket_bytes(), settings.gradient_as_bucket_view)
        self.hook = None
        self.armed = False
        self.arrived = set()  # reached by the backward pass that is to be averaged
        self.used = set()  # given a gradient since the last average, passes without sync included
        # Holding the nodes keeps autograd from making new ones, which would lack the hook.
        self.nodes = [torch.autograd.graph.get_gradient_edge(param).node for param in params]
        for node, param in zip(self.nodes, params, strict=True):
            node.register_hook(partial(relay, weakref.WeakMethod(self._on_gradient), param))

    def check_idle(self):
        recomputing = torch._C._current_graph_task_id() != -1
        if self.arrived and not recomputing:
            raise RuntimeError("the last backward pass missed some parameters: set find_unused_parameters=True")

    def _on_gradient(self, param):
        if param.grad is not None:
            self.used.add(param)
        if self.armed:
            self.arrived.add(param)
            self._schedule()

    def _schedule(self, *_):
        torch.autograd.Variable._execution_engine.queue_callback(self._on_backward_end)

    def _on_backward_end(self):
        if not self.arrived:
            return
        complete = len(self.arrived) == len(self.params)
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None and (self.settings.static_graph or not complete):
            # Only a reentrant checkpoint's inner pass has ended. Try again when the outer one has.
            for node, _ in enclosing.next_functions:
                if node is not None:
                    node.register_prehook(self._schedule)
        elif complete or self.settings.tolerates_unused():
            self._average()

    @torch.no_grad()
    def _average(self):
        unused = self._unused_everywhere() if self.settings.tolerates_unused() else set()
        self.armed = False
        self.arrived.clear()
        self.used.clear()
        for bucket in self.buckets:
            bucket.pack()
            bucket.unpack(self._communicate(bucket), unused)

    def _unused_everywhere(self):
        votes = torch.tensor([int(param in self.used) for param in self.params], device=self.params[0].device)
        dist.all_reduce(votes, group=self.group)
        return {param for param, count in zip(self.params, votes.tolist(), strict=True) if count == 0}

    def _communicate(self, bucket):
        if self.hook is not None:
            state, function = self.hook
            result = function(state, bucket).wait()
            return result[0] if isinstance(result, list) else result
        # Divided first: the sum may overflow where the mean does not.
        share = bucket.buffer() / dist.get_world_size(self.group)
        dist.all_reduce(share, group=self.group)
        return share
