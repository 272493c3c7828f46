"""`deepspeed` with ZeRO stage 3, which also shards the gradients and the parameters."""

from functools import partial

from .deepspeed import Trainer

make_trainer = partial(Trainer, stage=3)
