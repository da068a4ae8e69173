"""Train a diffusion model to draw a given digit, and write a grid of its drawings.

    torchcrew launch -n 2 examples/diffusion.py

At time t an image is mixed with noise as cos(t) image + sin(t) noise, from 0 (the image) to a
right angle (pure noise). The model predicts the rate of change of that mixture.
"""

import argparse
import math
import shutil
from pathlib import Path

import torch
from matplotlib.image import imsave
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import torchcrew as tc


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/diffusion"))
    parser.add_argument("--epochs", type=int, default=120)
    parser.add_argument("--sample-every", type=int, default=10, help="epochs")
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--depth", type=int, default=3)
    return parser.parse_args()


class Denoiser(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, 1.5, 16))
        self.pixels, self.times = nn.Linear(64, width), nn.Linear(32, width)
        self.labels = nn.Embedding(10, width)
        nn.init.normal_(self.labels.weight, std=0.2)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
            )
            for _ in range(depth)
        )
        self.head = nn.Linear(width, 64)

    def forward(self, noisy, time, labels):
        phases = time * self.frequencies
        condition = self.times(torch.cat([phases.sin(), phases.cos()], 1)) + self.labels(labels)
        x = self.pixels(noisy)
        for block in self.blocks:
            x = x + block(x + condition)
        return self.head(x)


@torch.no_grad()
def draw(model, labels, steps=25):
    """Walk from pure noise back to images, by DDIM. The noise is the same at every call."""
    x = torch.randn(len(labels), 64, generator=torch.Generator().manual_seed(0)).to(labels.device)
    stride = math.pi / 2 / steps
    for remaining in range(steps, 0, -1):
        time = torch.full((len(labels), 1), remaining * stride, device=labels.device)
        x = math.cos(stride) * x - math.sin(stride) * model(x, time, labels)
    return x.clamp(-1, 1).cpu()


def save_grid(drawings, path):
    """One row for each digit, enlarged."""
    tiles = nn.functional.pad(drawings.view(10, -1, 8, 8), (1, 1, 1, 1), value=-1)
    grid = tiles.permute(0, 2, 1, 3).reshape(100, -1)
    imsave(path, torch.kron(grid, torch.ones(5, 5)), cmap="gray_r", vmin=-1, vmax=1)


def main():
    args = parse_args()
    tc.setup(seed=0)
    device, digits = tc.get_device(), load_digits()
    images = torch.tensor(digits.data, dtype=torch.float32) / 8 - 1
    labels = torch.tensor(digits.target)
    model = tc.wrap_model(Denoiser(args.width, args.depth).to(device))
    train = tc.shard(DataLoader(TensorDataset(images, labels), args.batch_size, shuffle=True))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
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

    wanted = torch.arange(10).repeat_interleave(16)
    epochs, quiet = train.epochs(args.epochs), None if tc.is_main() else True
    progress = tqdm(epochs, total=args.epochs, initial=step // len(train), disable=quiet)
    for epoch in progress:
        for x, y in train:
            time, noise = torch.rand(len(x), 1, device=device) * math.pi / 2, torch.randn_like(x)
            noisy = time.cos() * x + time.sin() * noise
            velocity = time.cos() * noise - time.sin() * x
            loss = nn.functional.mse_loss(model(noisy, time, y), velocity)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            history.update({"train/loss": loss}, weight=len(x))
            step += 1
            checkpoints.autosave(step)

        if (epoch + 1) % args.sample_every == 0 or epoch + 1 == args.epochs:
            if tc.is_main():
                # Unwrapped, because DDP's forward pass would wait for the other ranks.
                drawings = draw(tc.unwrap(model), wanted.to(device))
                distance, nearest = torch.cdist(drawings, images).min(1)
                right = (labels[nearest] == wanted).float().mean()
                history.update({"samples/right_digit": right, "samples/distance": distance.mean()})
            means = history.flush()
            if tc.is_main():
                save_grid(drawings, args.out / "samples.png")
                progress.write(str(means))

    checkpoints.export(args.out / "weights.safetensors")
    history.finalize()
    if tc.is_main():  # The weights are kept, and there is nothing left to resume.
        shutil.rmtree(args.out / "checkpoints", ignore_errors=True)
    tc.log(f"Samples: {args.out / 'samples.png'}")


if __name__ == "__main__":
    main()
