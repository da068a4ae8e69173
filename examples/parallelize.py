"""Start ranks from plain Python, with no launcher, and get the result back.

    python examples/parallelize.py

It tries a few learning rates on the Wisconsin breast cancer data, each on all ranks.
"""

import argparse

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import trange

import torchcrew as tc


@tc.parallelize(world_size=torch.cuda.device_count() or 2)
def train(lr, epochs, width):
    """Runs on every rank, already set up. The caller gets what rank 0 returns."""
    tc.seed_everything(0)
    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    features = ((features - features.mean(0)) / features.std(0)).float()
    train_set, held_out = random_split(TensorDataset(features, labels), [0.8, 0.2])
    model = nn.Sequential(nn.Linear(30, width), nn.ReLU(), nn.Linear(width, 2))
    model = tc.wrap_model(model.to(tc.get_device()))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    loader = tc.shard(DataLoader(train_set, batch_size=16, shuffle=True))

    for _ in trange(epochs, desc=f"lr {lr}", leave=False, disable=None if tc.is_main() else True):
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    val = tc.shard(DataLoader(held_out, batch_size=64))
    with torch.no_grad():
        hits = torch.cat([val.gather(model(x).argmax(1) == y) for x, y in val])
    return hits.float().mean().item(), tc.full_state_dict(model)


# The ranks import this file to find train(), so the guard is needed.
if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-5, 1e-4, 1e-3])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--width", type=int, default=64)
    args = parser.parse_args()
    for lr in args.lr:
        accuracy, weights = train(lr, args.epochs, args.width)
        count = sum(tensor.numel() for tensor in weights.values())
        tc.log(f"lr {lr}: {accuracy:.1%} held-out accuracy, {count:,} weights returned")
