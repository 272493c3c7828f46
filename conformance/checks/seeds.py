"""The global random generators. They are the training loop's to save, so runs that are compared get the same draws."""

import random
import zlib

import numpy
import torch


def seed_everything(*occasion: object) -> None:
    seed = zlib.crc32(repr(occasion).encode())
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
