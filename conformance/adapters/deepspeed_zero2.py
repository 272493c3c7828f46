"""`deepspeed` with ZeRO stage 2, which also shards the gradients."""

from functools import partial

from .deepspeed import Trainer

make_trainer = partial(Trainer, stage=2)
