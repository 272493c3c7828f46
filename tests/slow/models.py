"""A correct loop around tiny models of transformers, with their default dropout, and three mistakes to plant in it."""

import contextlib

import torch
import torch.distributed as dist
import transformers as tf
from torch import nn

VOCABULARY, LENGTH = 50, 8
_ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = _ENCODER | {"vocab_size": VOCABULARY, "num_key_value_heads": 2}
_SPECIAL = {"bos_token_id": 0, "eos_token_id": 0}
# The classes are named here, so that a worker has imported them before its first run.
MODELS = {
    "llama": (tf.LlamaForCausalLM, lambda: tf.LlamaConfig(**_DECODER)),
    "gpt2": (
        tf.GPT2LMHeadModel,
        lambda: tf.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2, **_SPECIAL),
    ),
    "bert": (tf.BertForMaskedLM, lambda: tf.BertConfig(vocab_size=VOCABULARY, **_ENCODER)),
    "t5": (
        tf.T5ForConditionalGeneration,
        lambda: tf.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2),
    ),
    "mixtral": (tf.MixtralForCausalLM, lambda: tf.MixtralConfig(num_local_experts=4, **_DECODER)),
    "vit": (tf.ViTForImageClassification, lambda: tf.ViTConfig(image_size=16, patch_size=4, num_labels=5, **_ENCODER)),
    "resnet": (
        tf.ResNetForImageClassification,
        lambda: tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=5),
    ),
}
ON_IMAGES = ("vit", "resnet")


def batch(name, seed, step):
    """Some targets are left out, so that the pieces of a batch have unequal numbers of them."""
    torch.manual_seed(1000 * seed + step)
    if name in ON_IMAGES:
        inputs, targets = torch.randn(12, 3, 16, 16), torch.randint(5, (12,))
        targets[[1, 2, 4]] = -100
        return inputs, targets
    inputs, targets = torch.randint(VOCABULARY, (2, 12, LENGTH))
    return inputs, targets.masked_fill(torch.arange(LENGTH) > torch.randint(LENGTH, (12, 1)), -100)


class Loop:
    def __init__(self, name, seed, in_bfloat16, optimizer, fault, setup):
        self.name, self.in_bfloat16, self.fault, self.setup = name, in_bfloat16, fault, setup
        torch.manual_seed(seed)
        kind, make_config = MODELS[name]
        self.model = kind(make_config()).train()
        self.ddp = nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)
        torch.manual_seed(seed + setup.rank)
        matrices = [one for one in self.model.parameters() if one.ndim == 2 and optimizer == "muon"]
        self.optimizers = [torch.optim.AdamW([one for one in self.model.parameters() if one not in set(matrices)])]
        if matrices:
            self.optimizers.append(torch.optim.Muon(matrices, lr=0.005))

    def step(self, batches):
        self.model.zero_grad()
        items = torch.tensor(float(sum((targets >= 0).sum() for _, targets in batches)))
        dist.all_reduce(items)
        for number, (inputs, targets) in enumerate(batches, 1):
            with self.ddp.no_sync() if number < len(batches) else contextlib.nullcontext():
                total = self.summed_loss(inputs, targets)
                if self.fault == "mean-of-means":
                    (total / (targets >= 0).sum().clamp(min=1) / len(batches)).backward()
                else:
                    (total / items * (1 if self.fault == "no-world-size" else self.setup.world_size)).backward()
            if number == len(batches) or self.fault == "clips-each":
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        for optimizer in self.optimizers:
            optimizer.step()

    def summed_loss(self, inputs, targets):
        more = {"decoder_input_ids": inputs} if self.name == "t5" else {}
        with torch.autocast("cpu", torch.bfloat16, enabled=self.in_bfloat16):
            logits = self.ddp(inputs, **more).logits
        return nn.functional.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), reduction="sum")

    def weights(self):
        return self.model.state_dict()

    def save(self, folder):
        if self.setup.rank == 0:
            torch.save([part.state_dict() for part in (self.model, *self.optimizers)], folder / "state.pt")

    def load(self, folder):
        for part, state in zip((self.model, *self.optimizers), torch.load(folder / "state.pt"), strict=True):
            part.load_state_dict(state)
