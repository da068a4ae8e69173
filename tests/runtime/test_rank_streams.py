"""Ranks that are seeded alike draw their own noise, and make the same choices."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.support.models import assert_same
from tests.support.ranks import on_ranks


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


class Noise:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor(draws())


def _noise(strategy):
    tc.seed_everything(0)
    model = tc.wrap_model(nn.Sequential(nn.Linear(1, 64), nn.Dropout()), strategy=strategy)
    loader = tc.shard(DataLoader(Noise(), 2))
    own, common = [], []

    def mask():
        with torch.no_grad():
            return tuple((model(torch.ones(1)) == 0).tolist())

    for _ in range(2):
        for batch in loader:
            own += [*batch.flatten().tolist(), mask()]
            own += [*torch.rand(len(batch)).tolist(), *np.random.rand(len(batch))]
            common.append(random.random())
        own += [mask(), mask()]
        common += draws()
    for _ in loader:
        own += [mask(), torch.rand(()).item()]
        torch.manual_seed(len(common))
        common.append(len(common))
    repeats = []
    for _ in range(2):
        tc.seed_everything(1)
        repeats.append([mask(), *(draws() for _ in loader)])
    return own, common, repeats


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_no_two_samples_share_noise_and_the_common_stream_stays_common(strategy):
    (own, common, repeats), (other, other_common, _) = on_ranks(2, _noise, strategy)
    assert len({*own, *other}) == len(own) + len(other)
    assert common == other_common
    assert repeats[0] == repeats[1]


def _noise_on_a_mesh():
    tc.seed_everything(0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = tc.wrap_model(nn.Sequential(nn.Linear(1, 64), nn.Dropout()), mesh=mesh["dp"])
    with torch.no_grad():
        passes = [(x.tolist(), torch.rand(2).tolist()) for x in tc.shard(DataLoader(Noise(), 2))]
        return passes, model(torch.ones(1)).tolist()


def test_tensor_parallel_peers_draw_alike():
    first, first_peer, second, second_peer = on_ranks(4, _noise_on_a_mesh)
    assert first == first_peer and second == second_peer
    assert first[0] != second[0] and first[1] != second[1]


def test_a_lone_process_draws_what_a_plain_script_draws():
    def run(wrap, shard):
        tc.seed_everything(0)
        model = wrap(nn.Sequential(nn.Linear(3, 8), nn.Dropout()))
        return [(model(x).tolist(), draws()) for x in shard(Noise())], draws()

    def plain(data):
        return DataLoader(data, 2, generator=torch.Generator(), collate_fn=stack)

    def stack(samples):
        return torch.stack(samples).float()

    assert run(tc.wrap_model, lambda data: tc.shard(plain(data), seed=0)) == run(lambda m: m, plain)


CHOICES = {
    "torch.rand([])": lambda: torch.rand([]),
    "torch.rand(1)": lambda: torch.rand(1).item(),
    "uniform_": lambda: torch.empty(1).uniform_(),
    "NumPy": lambda: np.random.uniform(),
    "Python": lambda: random.random(),
}


class LayerDrop(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.first, self.choose = nn.Linear(4, 4), choose
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            if self.choose() < 0.6:
                x = x + block(x).tanh()
        return x


def _with_layer_drop(strategy):
    weights = {}
    options = {"find_unused_parameters": True} if strategy == "ddp" else {}
    for name, choose in CHOICES.items():
        tc.seed_everything(0)
        model = tc.wrap_model(LayerDrop(choose).double(), strategy=strategy, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = tc.shard(DataLoader(torch.randn(19, 4).double(), 4 // tc.get_world_size()))
        for _ in range(2):
            for x in loader:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
        weights[name] = tc.full_state_dict(model)
    return weights


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_layer_drop_skips_the_layers_that_one_process_skips(strategy):
    assert_same(on_ranks(2, _with_layer_drop, strategy)[0], _with_layer_drop(strategy), 1e-9)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.scale, self.reentrant = nn.Parameter(torch.ones(())), reentrant

    def block(self, x):
        return nn.functional.dropout(x * torch.rand(())) * self.scale

    def forward(self, x):
        if self.reentrant is None:
            return self.block(x)
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


def _replays():
    tc.seed_everything(0)
    matches = []
    for inner, outer in (False, None), (True, None), (None, False), (None, True):
        model = tc.wrap_model(Checkpointed(inner))
        for batches in [None], tc.shard(DataLoader(range(4))):
            for _ in batches:
                x = torch.ones(2, 32, requires_grad=True)
                y = model(x) if outer is None else checkpoint(model, x, use_reentrant=outer)
                y.sum().backward()
                matches.append(torch.equal(x.grad == 0, y == 0))
    return matches


def test_activation_checkpointing_replays_the_same_masks():
    assert on_ranks(2, _replays) == [[True] * 12] * 2
