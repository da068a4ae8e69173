"""Train a vision transformer on handwritten digits.

    torchcrew launch -n 2 examples/vit.py
    torchcrew launch examples/vit.py --data mine.npz --patch 4 --width 384 --strategy fsdp

A file given as --data holds `images`, of shape (count, channels, height, width), and `labels`.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import tqdm

import torchcrew as tc


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/vit"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--patch", type=int, default=2)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 16")
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--strategy", choices=["ddp", "fsdp", "hsdp"], default="ddp")
    parser.add_argument("--dtype", choices=["bfloat16"], help="compute precision")
    return parser.parse_args()


def load_data(path):
    if path:
        with np.load(path) as arrays:
            images, labels = arrays["images"], arrays["labels"]
    else:
        digits = load_digits()
        images, labels = digits.images[:, None], digits.target
    images = torch.tensor(images, dtype=torch.float32)
    return (images - images.mean()) / images.std(), torch.tensor(labels, dtype=torch.long)


class VisionTransformer(nn.Module):
    def __init__(self, shape, classes, patch, width, depth):
        super().__init__()
        channels, rows, columns = shape
        self.patches = nn.Conv2d(channels, width, patch, stride=patch)
        self.positions = nn.Parameter(
            0.5 * torch.randn((rows // patch) * (columns // patch), width)
        )
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = [
            nn.TransformerEncoderLayer(width, width // 16, 2 * width, **options)
            for _ in range(depth)
        ]
        self.blocks = nn.Sequential(*layers)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.blocks(tokens)).mean(1))


def main():
    args = parse_args()
    tc.setup(seed=0)
    images, labels = load_data(args.data)
    train_set, held_out = random_split(TensorDataset(images, labels), [0.8, 0.2])
    classes = int(labels.max()) + 1
    model = VisionTransformer(images.shape[1:], classes, args.patch, args.width, args.depth)
    model = tc.wrap_model(model.to(tc.get_device()), strategy=args.strategy, dtype=args.dtype)
    train = tc.shard(DataLoader(train_set, args.batch_size, shuffle=True))
    val = tc.shard(DataLoader(held_out, args.batch_size))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(train))
    history = tc.History(args.out, config=args)
    checkpoints = tc.Checkpointer(
        args.out / "checkpoints",
        model=model,
        optimizer=optimizer,
        schedule=schedule,
        loader=train,
        history=history,
    )
    step = checkpoints.restore()

    quiet = None if tc.is_main() else True  # With None, tqdm draws only on a terminal.
    for epoch in train.epochs(args.epochs):
        model.train()
        for x, y in tqdm(train, f"epoch {epoch + 1}", leave=False, disable=quiet):
            with history.timer("forward"):
                loss = nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)
            with history.timer("backward"):
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
            history.update({"train/loss": loss, "lr": schedule.get_last_lr()[0]}, weight=len(y))
            schedule.step()
            step += 1
            checkpoints.autosave(step)

        model.eval()
        with torch.no_grad():
            hits = torch.cat([val.gather(model(x).argmax(1) == y) for x, y in val])
        history.update({"val/accuracy": hits.float().mean()})
        tc.log(history.flush())

    checkpoints.export(args.out / "weights.safetensors")
    history.finalize()
    if tc.is_main():  # The weights are kept, and there is nothing left to resume.
        shutil.rmtree(args.out / "checkpoints", ignore_errors=True)


if __name__ == "__main__":
    main()
