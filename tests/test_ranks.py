"""Which workers run a case, and how their tensors are gathered."""

import contextlib
import os
import pickle
from types import SimpleNamespace

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from conformance.compare import expect
from conformance.compare.gathering import whole
from conformance.parts.trainer.record import copy_weights
from conformance.ranks import Worlds, hardware, run_on_ranks

from .conftest import suite_launcher


def test_each_size_keeps_its_workers_until_the_ranks_are_done():
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        two, three, two_again = (worlds.of(size).run(os.getpid, size) for size in (2, 3, 2))
        worlds.keep_up_to(1)
        two_later = worlds.of(2).run(os.getpid, 2)
    assert two == two_again
    assert set(two).isdisjoint([*three, *two_later])


def test_gathering_gives_the_whole_of_uneven_and_empty_shards():
    def wrong_layouts():
        mesh, value = hardware.mesh((2, 2)), torch.arange(15.0).view(3, 5)
        layouts = [(one, other) for one in (Replicate(), Shard(0), Shard(1)) for other in (Shard(0), Shard(1))]
        return [str(one) for one in layouts if not torch.equal(whole(distribute_tensor(value, mesh, one)), value)]

    assert run_on_ranks(wrong_layouts, world_size=4) == [[]] * 4


def test_weights_travel_whole_in_any_dtype_and_layout():
    listed = {"half": torch.arange(6.0).view(2, 3).bfloat16().T, "count": torch.tensor(3), "empty": torch.ones(0, 2)}
    listed |= {"complex": torch.tensor([1 + 2j]).conj(), "mask": torch.tensor([True, False])}
    expect.same("weights", dict(pickle.loads(pickle.dumps(copy_weights(SimpleNamespace(weights=listed.copy))))), listed)
