"""Train a conv net on handwritten digits, with DDP, metrics, exact evaluation and resume.

    python examples/digits.py
    torchcrew launch -n 2 examples/digits.py
    torchrun --nproc-per-node 2 examples/digits.py

Stop it at any time: it saves, and the next run continues from that step, on any number of ranks.
After a run that finished, the next one starts afresh.
"""

import argparse
import shutil
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import tqdm

import torchcrew as tc


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/digits"))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--tracker", action="append", default=[], help="such as tensorboard")
    return parser.parse_args()


def load_data():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    data = TensorDataset(images, torch.tensor(digits.target))
    return random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))


def conv_net(width):
    return nn.Sequential(
        nn.Conv2d(1, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(2 * width * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    # gather leaves out the repeats that pad the last step, so each image counts once.
    hits = [loader.gather(model(images).argmax(1) == labels) for images, labels in loader]
    return torch.cat(hits).float().mean().item()


def main():
    args = parse_args()
    tc.setup(seed=0)
    model = tc.wrap_model(conv_net(args.width).to(tc.get_device()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.85)
    train_set, held_out = load_data()
    train = tc.shard(DataLoader(train_set, args.batch_size, shuffle=True))
    val = tc.shard(DataLoader(held_out, args.batch_size))

    history = tc.History(args.out, trackers=args.tracker, config=args)
    checkpoints = tc.Checkpointer(
        args.out / "checkpoints",
        model=model,
        optimizer=optimizer,
        schedule=schedule,
        loader=train,
        history=history,
    )
    step = checkpoints.restore()
    if step:
        tc.log(f"Resuming {args.out} after step {step}. To start afresh, choose another --out.")

    quiet = None if tc.is_main() else True  # With None, tqdm draws only on a terminal.
    for epoch in train.epochs(args.epochs):
        model.train()
        for images, labels in tqdm(train, f"epoch {epoch + 1}", leave=False, disable=quiet):
            with history.timer("train_step"):
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            history.update({"train/loss": loss}, weight=len(labels))
            step += 1
            checkpoints.autosave(step)  # Saves by the clock, on a signal and at a crash.
        schedule.step()
        history.update({"val/accuracy": accuracy(model, val)})
        tc.log(f"epoch {epoch + 1:2}  {history.flush()}")

    tc.log(f"Held-out accuracy: {accuracy(model, val):.1%} of {len(held_out)} images")
    checkpoints.export(args.out / "weights.safetensors")
    history.finalize()
    if tc.is_main():  # The weights are kept, and there is nothing left to resume.
        shutil.rmtree(args.out / "checkpoints", ignore_errors=True)


if __name__ == "__main__":
    main()
