"""A training run with a fault at a chosen point, and the check of what it leaves behind.

`make soak` runs the test at the end of this file, whose name keeps it out of `make test`.
"""

import contextlib
import functools
import hashlib
import os
import random
import signal
import tempfile
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc
from tests.support.ranks import on_ranks

STEPS, EVERY = 8, 3  # Two passes of four steps.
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
SETUPS = (
    (1, "ddp"),
    (2, "ddp"),
    (3, "torch"),
    (2, "zero"),
    (2, "fsdp"),
    (3, "fsdp"),
    (4, "hsdp"),
)


class Fault(Exception):
    pass


@dataclass(frozen=True)
class Case:
    size: int = 2
    strategy: str = "ddp"
    fused: bool = False
    width: int = 96  # The large weights then get a fingerprint, and are not copied.
    # The fault: it comes after the call of autosave with this step.
    point: str = ""
    step: int = 4
    rank: int = 0
    kill: bool = False

    def __str__(self):
        return "-".join(map(str, vars(self).values()))

    @property
    def sound(self):
        return Case(self.size, self.strategy, self.fused, self.width)


class Net(nn.Module):
    def __init__(self, width, trip):
        super().__init__()
        self.trip = trip
        self.stem = nn.Linear(64, width)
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
        return tc.wrap_model(model, strategy="hsdp", shard_size=2)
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
            raise Fault(point)

    tc.seed_everything(0)
    model = _wrap(Net(case.width, trip).to(device), case.strategy)
    build = torch.optim.AdamW
    if case.strategy == "zero":
        build = functools.partial(ZeroRedundancyOptimizer, optimizer_class=build)
    optimizer = build(model.parameters(), lr=0.01, fused=case.fused)
    optimizer.register_step_pre_hook(lambda *_: trip("mid_step"))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = TensorDataset(torch.randn(48, 64), torch.randint(3, (48,)))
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
    for _ in loader.epochs(2):
        for x, y in loader:
            trip("loading")
            noise = torch.randn(x.shape) * np.random.rand() * random.random()
            seen["noise"] += noise.sum()
            optimizer.zero_grad()
            trip("before_forward")
            loss = nn.functional.cross_entropy(model((x + noise).to(device)), y.to(device))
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
    weights = b"".join(each.numpy().tobytes() for each in tc.full_state_dict(model).values())
    ending = hashlib.sha256(weights).hexdigest(), seen["losses"], float(seen["noise"])
    return restored, (*ending, history.flush()["loss"])


@functools.cache
def uninterrupted(case, run=on_ranks):
    with tempfile.TemporaryDirectory() as directory:
        return [ending for _, ending in run(case.size, train, case, directory)]


def crash(case, directory, run=on_ranks):
    """The failure, once it is certain that it is reported as it would be without a save."""
    with pytest.raises(tc.RunFailed) as caught:
        run(case.size, train, case, directory)
    failure = caught.value
    how, status = ("was killed by SIGKILL", 137) if case.kill else (f"Fault: {case.point}", 1)
    assert how in str(failure).splitlines()[0], failure
    assert (failure.rank, failure.exit_code) == (case.rank, status), failure
    return failure


def check(case, directory, run=on_ranks):
    report = str(crash(case, directory, run))
    regular = case.step // EVERY * EVERY
    assert not regular or (directory / f"step-{regular:08d}").is_dir(), report
    assert not list(directory.glob(".torchcrew-unfinished-*")), report
    restored, endings = zip(*run(case.size, train, case.sound, directory), strict=True)
    assert list(endings) == uninterrupted(case.sound, run), report
    # A replica that the fault holds back has the weights that the failing rank has changed.
    is_replicated = case.strategy in ("ddp", "torch")
    if case.point in WHOLE or (case.point in RACING and is_replicated):
        assert restored[0] == case.step, report
    elif case.point in TORN and (case.size == 1 or case.strategy == "fsdp"):
        assert restored[0] == regular, report
    assert restored[0] in (case.step, regular), report
    said = f"The run is safe at step {restored[0]}," if restored[0] else "No step could be saved"
    assert report.splitlines()[-1].startswith(said), report
    assert ("could be saved" in report) == (restored[0] != case.step), report


def cases(seeds):
    """Every point under every setup in turn, with a seeded step, rank and optimizer."""
    points = WHOLE + RACING + TORN
    for seed in seeds:
        draw, (size, strategy) = random.Random(seed), SETUPS[seed % len(SETUPS)]
        case = Case(size, strategy, fused=draw.random() < 0.5, point=points[seed % len(points)])
        yield replace(case, step=draw.randrange(1, STEPS), rank=draw.randrange(size))


@pytest.mark.parametrize("case", cases(range(273)), ids=str)
def test_a_fault_at_any_point_of_a_step(case, tmp_path):
    check(case, tmp_path)
