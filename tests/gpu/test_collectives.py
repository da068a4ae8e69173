"""Collectives and metrics on GPU tensors."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.gpu.ranks import on_gpus
from tests.support.models import make_data, make_loader


@contextmanager
def never_waiting_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_collectives_give_their_results_on_the_gpu():
    def run():
        device, rank = tc.get_device(), tc.get_rank()
        x = torch.full((rank + 1,), float(rank), device=device)
        results = [
            *tc.all_gather(x),
            tc.broadcast(x, 1),
            tc.all_reduce(x[0].bfloat16(), "max"),
            tc.all_reduce(x[0] >= 0),
            tc.all_reduce({"x": x[0]}, "mean")["x"],
        ]
        assert {each.device for each in results} == {device}
        assert tc.broadcast(nn.Linear(1, 1).to(device), 1).weight.device == device
        return [each.tolist() for each in results]

    assert on_gpus(2, run) == [[[0], [1, 1], [1, 1], 1, 2, 0.5]] * 2


def test_a_loader_gathers_each_sample_once():
    def run():
        loader = make_loader(27)
        return torch.cat([loader.gather(y) for _, y in loader]).tolist()

    assert on_gpus(2, run) == [make_data(27).tensors[1].tolist()] * 2


def test_a_step_with_metrics_never_waits_for_the_gpu():
    def step(model, optimizer, history, x, y):
        with history.timer("step"):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
        tc.clip_grad_norm(model, 1.0)
        optimizer.step()
        history.update({"rank": torch.full((), float(tc.get_rank()), device=x.device)})
        assert not tc.should_stop()

    def run():
        model, history = tc.wrap_model(nn.Linear(5, 3).double().to(tc.get_device())), tc.History()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        # The first steps may wait: torch rebuilds its buckets, and the replicas are compared.
        for x, y in make_loader(8 * 12, pin_memory=True):
            step(model, optimizer, history, x, y)
        with never_waiting_for_the_gpu():
            for x, y in make_loader(6 * 12, pin_memory=True):
                step(model, optimizer, history, x, y)
            with pytest.raises(RuntimeError, match="synchronizing"):
                x.tolist()
        return history.flush()

    means = on_gpus(2, run)[0]
    assert means["rank"] == pytest.approx(0.5) and means["step"] > 0
