"""torchrec 1.8.0: `KeyedOptimizer.load_state_dict` leaves sparse state as it was, and raises nothing.

It copies into a detached tensor. For a sparse one, that does not reach the original.

    python torchrec_sparse_state.py
"""

import copy
from functools import partial

import torch
from torchrec.optim.keyed import KeyedOptimizerWrapper


def after_one_step(gradient: float) -> KeyedOptimizerWrapper:
    embedding = torch.nn.Embedding(1, 1, sparse=True)
    optimizer = KeyedOptimizerWrapper(dict(embedding.named_parameters()), partial(torch.optim.SGD, momentum=0.9))
    (gradient * embedding(torch.tensor([0]))).sum().backward()
    optimizer.step()
    return optimizer


checkpoint = copy.deepcopy(after_one_step(1.0).state_dict())
loader = after_one_step(5.0)
loader.load_state_dict(checkpoint)
found = loader.state_dict()["state"]["weight"]["momentum_buffer"].to_dense().item()
assert found == 1.0, f"saved a momentum of 1.0, and has {found} after the load"
