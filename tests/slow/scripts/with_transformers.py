"""A tiny Llama under the Trainer of transformers."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int)
parser.add_argument("--accumulate", type=int)
parser.add_argument("--out")
parser.add_argument("--resume")
parser.add_argument("--ignore-data-skip", action="store_true")
args = parser.parse_args()

set_seed(0)
rows = []
for tokens in torch.randint(50, (72, 8)):
    rows.append({"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(8) > torch.randint(2, 8, ()), -100)})
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, attention_dropout=0.1, **sizes))
settings = TrainingArguments(
    args.out,
    per_device_train_batch_size=args.batch_size,
    gradient_accumulation_steps=args.accumulate,
    num_train_epochs=2,
    learning_rate=0.01,
    save_steps=3,
    logging_steps=2,
    ignore_data_skip=args.ignore_data_skip,
    use_cpu=True,
    disable_tqdm=True,
)
Trainer(model, settings, train_dataset=rows[:60]).train(resume_from_checkpoint=args.resume)
