"""The global random generators. They are the training loop's to save, so runs that are compared get the same draws."""

import random
import zlib

import numpy
import torch

from conformance.ranks import hardware


def seed_everything(*occasion: object) -> None:
    seed = zlib.crc32(repr(occasion).encode())
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if hardware.current_device().type != "cpu":
        torch.manual_seed(seed)  # where there is no accelerator, this costs more than a small step
