"""One script gives the same weights and score at any world size, interrupted or not."""

import functools
import math

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.support.models import assert_same, make_loader, make_net
from tests.support.ranks import on_ranks

EPOCHS = 3


def script(directory, strategy, size, stop_at=None):
    model = tc.wrap_model(make_net(seed=tc.get_rank()), strategy=strategy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    loader = make_loader(size, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    checkpointer = tc.Checkpointer(directory, **state)
    step = checkpointer.restore()
    assert (step > 0) == any(directory.glob("step-*")), "starting again would end alike"
    for _ in range(step // len(loader), EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            tc.clip_grad_norm(model, 1.0)
            optimizer.step()
            scheduler.step()
            step += 1
            if step == stop_at:
                return checkpointer.save(step)
    model.eval()
    held_out = make_loader(101)
    with torch.no_grad():
        hits = torch.cat([held_out.gather(model(x).argmax(1) == y) for x, y in held_out])
    return tc.full_state_dict(model), hits


@functools.cache
def with_plain_torch(size):
    model = make_net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    loader = make_loader(size, shuffle=True)
    assert len(loader) == math.ceil(size / 12)
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
    x, y = make_loader(101).dataset.tensors
    hits = model.eval()(x).argmax(1) == y
    assert hits.sum() > 60, "it has learnt"
    return dict(model.state_dict()), hits


def _each_strategy(directory, size):
    return [script(directory, strategy, size) for strategy in ("ddp", "fsdp")]


# The last step has 5 samples, which no world size divides, or 2, which leave ranks with none.
RUNS = [(1, 29), (2, 29), (3, 29), (4, 26)]
RUNS += [pytest.param(*run, marks=pytest.mark.integration) for run in [(3, 26), (4, 29)]]


@pytest.mark.parametrize(("world_size", "size"), RUNS)
def test_the_same_weights_and_score_at_every_world_size(tmp_path, world_size, size):
    for results in on_ranks(world_size, _each_strategy, tmp_path, size):
        assert_same(results, [with_plain_torch(size)] * 2, 1e-7)


SHORT = [(2, "fsdp", 1), (1, "ddp", 4), (3, "ddp", None)]
LONG = [(4, "fsdp", 1), (3, "ddp", 3), (2, "fsdp", 5), (3, "fsdp", 7), (4, "ddp", None)]


@pytest.mark.parametrize("legs", [SHORT, pytest.param(LONG, marks=pytest.mark.integration)])
def test_the_same_when_each_leg_of_the_run_has_another_world_size_and_strategy(tmp_path, legs):
    for world_size, strategy, stop_at in legs:
        results = on_ranks(world_size, script, tmp_path, strategy, 26, stop_at)
    assert_same(results, [with_plain_torch(26)] * world_size, 1e-7)
