"""A LoRA fine-tune with Trainer, on a tokenizer and a data set that it makes itself."""

import os
import sys

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HOME"] = "cache"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
print("before:", [name for name in ("torch", "transformers", "datasets") if name in sys.modules])

import accelerate
import datasets
import huggingface_hub
import peft
import tokenizers
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

datasets.disable_progress_bars()
state = accelerate.PartialState(cpu=True)
rank = state.process_index
print("home:", os.path.relpath(huggingface_hub.constants.HF_HOME))

words = [f"w{number}" for number in range(30)]
texts = [" ".join(words[(row + at) % 30] for at in range(8)) for row in range(64)]
vocabulary = {word: number for number, word in enumerate(words)}
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
with state.main_process_first():
    if rank == 0:
        datasets.Dataset.from_dict({"text": texts}).save_to_disk("cache/rows")

# A function that cannot be hashed gets a random fingerprint, which must be each rank's own.
unhashable = (number for number in [1])
with state.main_process_first():
    rows = datasets.load_from_disk("cache/rows").map(lambda _: {"by": rank if unhashable else 0})
print("mapped by", rows[0]["by"], "on", rank)
ids = [tokenizer.encode(text).ids for text in texts]
rows = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})

transformers.set_seed(0)
config = GPT2Config(vocab_size=30, n_positions=8, n_embd=16, n_layer=1, n_head=2)
config.bos_token_id = config.eos_token_id = 0
lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
model = peft.get_peft_model(GPT2LMHeadModel(config), lora)
arguments = TrainingArguments(
    "cache/trainer",
    max_steps=4,
    per_device_train_batch_size=4,
    learning_rate=1e-2,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(transformers.PrinterCallback)  # It prints the time.
print("loss:", trainer.train().training_loss)
if rank == 0:
    model.save_pretrained("adapter")
    tokenizer.save("adapter/tokenizer.json")
state.wait_for_everyone()
torch.distributed.destroy_process_group()
