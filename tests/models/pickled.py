"""The models in pickles-0.1.0, which that release wrote with `torchcrew launch -n 2 pickled.py`.

They are made of torch's layers alone, so that the files name no class of the tests.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import torchcrew as tc

OPTIONS = {
    "float32": {
        "bucket_config": tc.BucketConfig(max_bucket_size_mb=0.0002),
        "overlap_config": tc.OverlapConfig(enabled=False, max_pending_syncs=2),
        "find_unused_parameters": True,
    },
    "bfloat16": {"dtype": torch.bfloat16},
}


def samples():
    return torch.randn(7, 4, generator=torch.Generator().manual_seed(1))


def build():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3), nn.SyncBatchNorm(3)
    )


def train(model):
    """One step on 7 samples, which two ranks cannot share evenly. Returns the state after it."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for x in tc.shard(DataLoader(samples(), batch_size=8 // tc.get_world_size())):
        optimizer.zero_grad()
        (model(x) - x[:, :3]).square().mean().backward()
        optimizer.step()
    return tc.full_state_dict(model)


@torch.no_grad()
def evaluate(model):
    return model.eval()(samples())


if __name__ == "__main__":
    tc.setup()
    folder, numbers = Path(sys.argv[1]), {}
    for name, options in OPTIONS.items():
        model = tc.wrap_model(build(), **options)
        train(model)
        if tc.is_main():
            torch.save(model, folder / f"{name}-wrapped.pt")
            torch.save(tc.unwrap(model), folder / f"{name}-unwrapped.pt")
        numbers[name] = {"output": evaluate(model), "next state": train(model)}
    if tc.is_main():
        torch.save(numbers, folder / "numbers.pt")
