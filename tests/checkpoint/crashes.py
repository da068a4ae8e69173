"""A training run with a fault at a chosen point, and the check of what it leaves behind."""

import contextlib
import functools
import hashlib
import os
import random
import re
import signal
import tempfile
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc
from tests.support.ranks import on_ranks

EVERY = 5
# From one call of autosave to the next. At these the weights are as they were at the call.
WHOLE = (
    "after_autosave",
    "evaluation",
    "loading",
    "before_forward",
    "forward",
    "after_forward",
    "backward",
    "late_backward",
)
# Here another rank may take the next step, and at the rest the failing one has changed its weights.
RACING = ("after_backward", "before_step")
TORN = ("mid_step", "after_step", "after_scheduler")
POINTS = WHOLE + RACING + TORN


class Fault(Exception):
    pass


@dataclass(frozen=True)
class Case:
    size: int = 2
    strategy: str = "ddp"
    fused: bool = False
    width: int = 136  # Some shards are then too large to be copied. From 512 on, a Guard watches.
    passes: int = 2  # Of four steps each.
    # The fault: it comes after the call of autosave with this step.
    point: str = ""
    step: int = 4
    rank: int = 0
    kill: bool = False

    @property
    def sound(self):
        return Case(self.size, self.strategy, self.fused, self.width, self.passes)


class Net(nn.Module):
    def __init__(self, width, trip):
        super().__init__()
        self.trip = trip
        self.stem = nn.Linear(128, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.2))
            for _ in range(2)
        )
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.stem(x)
        for block, point in zip(self.blocks, ("late_backward", "backward"), strict=True):
            if x.requires_grad:
                x.register_hook(lambda _, point=point: self.trip(point))
            x = block(x).relu()
            self.trip("forward" if self.training else "evaluation")
        return self.head(x)


def _wrap(model, strategy):
    if strategy == "torch":
        return nn.parallel.DistributedDataParallel(model)
    if strategy == "hsdp":
        mesh = init_device_mesh(tc.get_device().type, (2, 2), mesh_dim_names=("copy", "shard"))
        return tc.wrap_model(model, strategy="hsdp", mesh=mesh)
    return tc.wrap_model(model, strategy="fsdp" if strategy == "fsdp" else "ddp")


def train(case, directory):
    """Returns the step that was restored, and a digest of this rank's state at the end."""
    step, device = 0, tc.get_device()

    def trip(point):
        if (point, step, tc.get_rank()) == (case.point, case.step, case.rank):
            if point == "mid_step":
                optimizer.param_groups[0]["params"][0].data.mul_(0.9)
            if case.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise Fault(f"{point}, in the run from step {restored}")

    tc.seed_everything(0)
    model = _wrap(Net(case.width, trip).to(device), case.strategy)
    build = torch.optim.AdamW
    if case.strategy == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        build = functools.partial(ZeroRedundancyOptimizer, optimizer_class=build)
    optimizer = build(model.parameters(), lr=0.01, fused=case.fused)
    optimizer.register_step_pre_hook(lambda *_: trip("mid_step"))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = TensorDataset(torch.randn(48, 128), torch.randint(3, (48,)))
    loader = tc.shard(DataLoader(data, batch_size=12 // case.size, shuffle=True))
    history, seen = tc.History(), {"losses": [], "noise": torch.zeros(())}
    checkpointer = tc.Checkpointer(
        directory,
        keep=1,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        loader=loader,
        history=history,
        seen=seen,
    )
    step = restored = checkpointer.restore()
    for _ in loader.epochs(case.passes):
        for x, y in loader:
            trip("loading")
            noise = torch.randn(x.shape) * np.random.rand() * random.random()
            seen["noise"] += noise.sum()
            optimizer.zero_grad()
            trip("before_forward")
            loss = nn.functional.cross_entropy(model(x.to(device) + noise.to(device)), y.to(device))
            history.update({"loss": loss})
            seen["losses"].append(loss.item())
            trip("after_forward")
            loss.backward()
            trip("after_backward")
            tc.clip_grad_norm(model, 1.0)
            trip("before_step")
            optimizer.step()
            trip("after_step")
            scheduler.step()
            trip("after_scheduler")
            step += 1
            checkpointer.autosave(step, every=EVERY)
            trip("after_autosave")
            with torch.no_grad(), contextlib.ExitStack() as stack:
                stack.callback(model.train)
                model.eval()(x.to(device))
    weights = b"".join(each.cpu().numpy().tobytes() for each in tc.full_state_dict(model).values())
    ending = hashlib.sha256(weights).hexdigest(), seen["losses"], float(seen["noise"])
    return restored, (*ending, history.flush()["loss"])


@functools.cache
def uninterrupted(case, run=on_ranks):
    with tempfile.TemporaryDirectory() as directory:
        return [ending for _, ending in run(case.size, train, case, directory)]


def crash(case, directory, run=on_ranks):
    """The report, once it is certain that the failure is told as it would be without a save."""
    with pytest.raises(tc.RunFailed) as caught:
        run(case.size, train, case, directory)
    failure, report = caught.value, str(caught.value)
    how, status = ("was killed by SIGKILL", 137) if case.kill else (f"Fault: {case.point}", 1)
    assert how in report.splitlines()[0], report
    assert (failure.rank, failure.exit_code) == (case.rank, status), report
    return report


def safe_step(report):
    last = report.splitlines()[-1]
    found = re.match(r"The run is safe at step (\d+),", last)
    assert found or last.startswith("No step could be saved"), report
    return int(found[1]) if found else 0


def check_faults(setup, seed, directory, run=on_ranks, points=POINTS):
    """One run that fails at each point in turn, at a seeded step and rank, and is resumed.

    Its last weights and all its losses are right only if every one of the resumes was exact.
    """
    draw, safe = random.Random(seed), 0
    setup = replace(setup, passes=len(points) // 2 + 1)
    for point in draw.sample(points, len(points)):
        step, rank = safe + draw.randint(1, 2), draw.randrange(setup.size)
        report = crash(replace(setup, point=point, step=step, rank=rank), directory, run)
        assert f"in the run from step {safe}" in report.splitlines()[0], report
        regular = step // EVERY * EVERY
        before, safe = max(regular, safe), safe_step(report)
        # A replica that the fault holds back has the weights that the failing rank has changed.
        if point in WHOLE or (point in RACING and setup.strategy in ("ddp", "torch")):
            assert safe == step, report
        elif point in TORN and (setup.size == 1 or setup.strategy == "fsdp"):
            assert safe == before, report
        assert safe in (step, before), report
        assert ("could be saved" in report) == (safe != step), report
        assert not list(directory.glob(".torchcrew-unfinished-*")), report
        if regular:  # Though keep=1.
            assert list(directory.glob(f"step-{regular:08d}*")), report
    restored, endings = zip(*run(setup.size, train, setup, directory), strict=True)
    assert set(restored) == {safe}
    assert list(endings) == uninterrupted(setup, run)
