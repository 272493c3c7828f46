"""Checks a small GPT-2, with dropout and tied embeddings. It needs transformers, and downloads nothing."""

import torch

from reference import replicate
from torchcert import check_model

VOCABULARY = 128


def build_model():
    from transformers import GPT2Config, GPT2LMHeadModel  # slow to import, and only the ranks need it

    sizes = {"n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes))
    assert model.lm_head.weight is model.transformer.wte.weight
    return model


if __name__ == "__main__":
    check_model(
        build_model,
        build_batch=lambda rank, step: torch.randint(VOCABULARY, (4, 16)),
        loss=lambda model, tokens: model(input_ids=tokens, labels=tokens).loss,
        wrap=replicate,
    )
    print("GPT-2 trains under replicate as it does under plain DDP")
