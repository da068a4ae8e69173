"""Programs that follow the manual of 0.1.0. That release began them, and this one goes on."""

import random

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import torchcrew as tc

LAYOUTS = {"alone": 1, "ddp": 2, "fsdp": 2, "tensor-parallel": 4}
SAVED_STEP, LAST_STEP = 6, 12
# Python's own text, which two examples read by default, differs between its versions.
TEXT = "--text docs/performance.md"
SMALL = f"{TEXT} --steps 12 --eval-every 6 --width 32 --context 32 --depth 1"
EXAMPLES = {
    "digits": "digits.py --epochs 2 --width 8",
    "transformer": f"transformer.py {SMALL}",
    "tensor-parallel": f"transformer.py {SMALL} --tp 2",
    "vit": "vit.py --epochs 2 --depth 1 --patch 4",
    "vit-fsdp": "vit.py --epochs 1 --depth 2 --patch 4 --strategy fsdp",
    "diffusion": "diffusion.py --epochs 15 --width 128 --depth 2",
    "finetune": f"finetune.py {TEXT} --steps 4 --layers 1 --context 32 --batch-size 2",
}


def means(directory):
    """A History's values by metric, without those that are times."""
    history = tc.History.load(directory)
    return {name: list(history[name].values()) for name in history if "/" in name}


def network():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def _wrap(net, layout):
    """The wrapped model, and the number of ranks that share out the data."""
    if layout != "tensor-parallel":
        strategy = "fsdp" if layout == "fsdp" else "ddp"
        return tc.wrap_model(net, strategy=strategy), tc.get_world_size()
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    parallel.parallelize_module(net, mesh["tp"], plan)
    return tc.wrap_model(net, strategy="fsdp", mesh=mesh["dp"]), 2


def train(folder, layout, until=LAST_STEP, *, finalize=False):
    """Three epochs of four steps. The newest save is amid an epoch, and between two flushes."""
    tc.seed_everything(0)
    model, ways = _wrap(network(), layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
    values = torch.arange(46 * 4.0).reshape(46, 4).square().sin()
    data = TensorDataset(values, (values.sum(1) > 0).long())
    loader = tc.shard(DataLoader(data, 12 // ways, shuffle=True), seed=1)
    history = tc.History(folder, config={"lr": 0.05, "model": {"width": 8}})
    state = {"optimizer": optimizer, "scheduler": scheduler, "loader": loader, "history": history}
    checkpointer = tc.Checkpointer(folder / "checkpoints", model=model, **state)
    first = step = checkpointer.restore()
    for _ in range(step // len(loader), until // len(loader)):
        for x, y in loader:
            with history.timer("forward"):
                loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            history.update({"train/loss": loss}, step=step, weight=len(x))
            if step in (3, SAVED_STEP):
                checkpointer.save(step, blocking=step == 3)
        history.flush()
    if finalize:
        history.finalize()
        checkpointer.export(folder / "weights.pt")
        checkpointer.export(folder / "weights.safetensors")
    return first, {name: tensor.tolist() for name, tensor in tc.full_state_dict(model).items()}


class Stream(IterableDataset):
    def __init__(self, start=0, step=1):
        self.start, self.step = start, step

    def __iter__(self):
        numbers = list(range(self.start, 24, self.step))
        if worker := torch.utils.data.get_worker_info():
            numbers = numbers[worker.id :: worker.num_workers]
        random.shuffle(numbers)
        return iter(numbers)


def loaders(seed):
    size, samples = 6 // tc.get_world_size(), range(23)
    plain = {
        "shuffled": DataLoader(samples, size, shuffle=True),
        "in_last_step": DataLoader(range(11), size, shuffle=True),
        "workers": DataLoader(samples, size, shuffle=True, num_workers=2),
        "sampler": DataLoader(samples, size, sampler=WeightedRandomSampler([1] * 23, 23)),
        "batches": DataLoader(samples, batch_sampler=[[n, 22 - n] for n in range(8)]),
        "stream": DataLoader(Stream(), size),
        "stream_workers": DataLoader(Stream(), size, num_workers=2),
        "stream_by_rank": DataLoader(Stream(tc.get_rank(), tc.get_world_size()), size),
    }
    return {name: tc.shard(loader, seed=seed) for name, loader in plain.items()}


def steps(loader, batches):
    return [loader.gather(batch).tolist() for batch in batches]


def draws():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def save_places(folder):
    """Saves each loader after two steps of its second pass. Returns what follows the save."""
    sharded = loaders(seed=2)
    passes = {}
    for name, loader in sharded.items():
        list(loader)
        passes[name] = iter(loader)
        next(passes[name]), next(passes[name])
    tc.seed_everything(3, per_rank=True)
    tc.Checkpointer(folder, **sharded).save(1)
    if tc.is_main():
        torch.save(
            {name: each.state_dict() for name, each in sharded.items()}, folder / "states.pt"
        )
    following = {"draws": draws()}
    for name, loader in sharded.items():
        following[name] = steps(loader, passes[name]), steps(loader, loader)
    return following


def log_odd_values(folder):
    history = tc.History(folder)
    for step, value in enumerate([0.5, float("nan"), float("inf"), -float("inf")]):
        history.update({"=odd name/ü": value if tc.get_rank() else 1}, step=step, weight=step + 1)
        history.flush()
        if tc.is_main():
            history.update({"first/rank": step}, step=step)
    history.finalize()


def public_values():
    """Objects of torchcrew's classes that a script may put into a file of its own."""
    model = tc.DistributedDataParallel(nn.Linear(2, 2))
    nn.init.zeros_(model.module.weight)
    history = tc.History()
    history.update({"loss": 2.0})
    return [
        tc.BucketConfig(max_bucket_size_mb=5),
        tc.OverlapConfig(max_pending_syncs=2),
        model.get_bucket_info(),
        model.get_sync_stats(),
        model.check_gradient_consistency(),
        tc.modules.module_info(model),
        tc.modules.diagnose(model),
        tc.modules.check_training_readiness(model),
        history.flush(),
    ]
