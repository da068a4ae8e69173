"""A training loop with room for mistakes, and what the checks say of it."""

import gc
import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import torchcrew as tc

WAYS = {
    "ddp": {},
    "gloo": {"shared_memory": False},
    "fsdp": {"strategy": "fsdp"},
    "hsdp": {"strategy": "hsdp"},
}


def net(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *more, nn.Tanh(), nn.Linear(4, 4))


def wrap(model, way, **options):
    if way == "hsdp":
        shape = 2, tc.get_world_size() // 2
        options["mesh"] = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    return tc.wrap_model(model, **WAYS[way], **options)


def batch(step, rank=None):
    rank = tc.get_rank() if rank is None else rank
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, step):
    return (model(batch(step)) - 1).square().mean()


def train(model, steps=9, loss=loss_of, after=None, parameters=None):
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=0.1, momentum=0.5)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        if after:
            after(step, optimizer)
    return optimizer


def save(folder, **state):
    tc.Checkpointer(folder, **state).save(1)


def verdict(script, *args):
    """The error that stops `script`, or None, and the warnings of all ranks."""
    gc.collect()
    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            script(*args)
        except tc.TorchcrewError as raised:
            error = str(raised)
    ours = [str(each.message) for each in caught if each.filename == "torchcrew"]
    assert len(set(tc.all_gather(error is None))) == 1, error
    return error, [line for lines in tc.all_gather(ours) for line in lines]


def verdicts(scripts, way, folder):
    gc.freeze()  # So that each collection is quick.
    return {each.__name__: verdict(each, way, folder / each.__name__) for each in scripts}
