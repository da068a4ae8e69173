"""Fine-tune distilgpt2 on the Python language reference, or on any file given as --text.

    torchcrew launch -n 2 examples/finetune.py
    torchcrew launch examples/finetune.py --model openai-community/gpt2 --layers 12 --steps 500

The first run downloads the model (350 MB). Only its last --layers blocks are trained.
"""

import argparse
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import trange
from transformers import AutoTokenizer, GPT2LMHeadModel

import torchcrew as tc


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/finetune"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, or its folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--eval-every", type=int, default=8)
    parser.add_argument("--eval-windows", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=3, help="for each rank")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--strategy", choices=["ddp", "fsdp", "hsdp"], default="ddp")
    parser.add_argument("--dtype", choices=["bfloat16"], help="compute precision")
    return parser.parse_args()


def load_windows(tokenizer, path, context):
    # The reference repeats itself, and a repeat would leak into the held-out set.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    prose = "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    text = path.read_text(encoding="utf-8") if path else prose
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    windows = tokens.unfold(0, context + 1, context)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def window_losses(model, windows):
    logits, targets = model(windows[:, :-1], use_cache=False).logits, windows[:, 1:]
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    loss = torch.cat([loader.gather(window_losses(model, windows)) for windows in loader]).mean()
    model.train()
    return {"val/loss": loss, "val/perplexity": loss.exp()}


def endless(loader):
    while True:
        yield from loader


def main():
    args = parse_args()
    tc.setup(seed=0)
    with tc.rank_zero_first():  # Rank 0 downloads, and the others then read its cache.
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = GPT2LMHeadModel.from_pretrained(args.model)
    model.requires_grad_(False)
    model.transformer.h[-args.layers :].requires_grad_(True)
    model = tc.wrap_model(model.to(tc.get_device()), strategy=args.strategy, dtype=args.dtype)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr)
    windows = load_windows(tokenizer, args.text, args.context)
    val = tc.shard(DataLoader(windows[: args.eval_windows], args.batch_size))
    train = tc.shard(DataLoader(windows[args.eval_windows :], args.batch_size, shuffle=True))
    history = tc.History(args.out, config=args)
    checkpoints = tc.Checkpointer(
        args.out / "checkpoints",
        model=model,
        optimizer=optimizer,
        loader=train,
        history=history,
    )

    done = checkpoints.restore()
    if not done:
        history.update(evaluate(model, val), step=0)
        tc.log(history.flush())
    progress = trange(done + 1, args.steps + 1, disable=None if tc.is_main() else True)
    for step, batch in zip(progress, endless(train), strict=False):
        loss = window_losses(model, batch).mean()
        optimizer.zero_grad()
        loss.backward()
        tc.clip_grad_norm(model, 1.0)
        optimizer.step()
        history.update({"train/loss": loss}, step=step, weight=len(batch) * args.context)
        checkpoints.autosave(step)
        if step % args.eval_every == 0 or step == args.steps:
            history.update(evaluate(model, val), step=step)
            means = history.flush()
            if tc.is_main():
                progress.write(str(means))

    checkpoints.export(args.out / "model" / "model.safetensors")
    if tc.is_main():  # With these, from_pretrained opens the folder.
        model.config.save_pretrained(args.out / "model")
        tokenizer.save_pretrained(args.out / "model")
    history.finalize()
    if tc.is_main():  # The weights are kept, and there is nothing left to resume.
        shutil.rmtree(args.out / "checkpoints", ignore_errors=True)
    tc.log(f"Model: {args.out / 'model'}")


if __name__ == "__main__":
    main()
