"""Hugging Face's Trainer, as its users write it."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
config = GPT2Config(vocab_size=32, n_positions=16, n_embd=32, n_layer=1, n_head=2)
config.bos_token_id = config.eos_token_id = 0
rows = (torch.randint(32, (128, 1)) + torch.arange(16)) % 32
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=8,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data)
    trainer.train()
assert arguments.world_size > 1
if trainer.is_world_process_zero():
    print("losses:", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
