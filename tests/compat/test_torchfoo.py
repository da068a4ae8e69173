from dataclasses import dataclass

import pytest
import torch

from tests.support.ranks import on_ranks
from torchcrew.compat import torchfoo as tfoo


@dataclass
class Config:
    output: str
    epochs: int = 30
    lr: float = 0.1


@tfoo.dist.rank_zero_only
def save_checkpoint(model, path):
    torch.save(model.state_dict(), path)


@tfoo.dist.parallelize(world_size=2, backend="auto")
def train(cfg):
    rank, device = tfoo.dist.get_rank(), tfoo.current_device()
    assert tfoo.dist.is_distributed() and tfoo.dist.get_world_size() == 2
    tfoo.seed_everything(rank)
    model = tfoo.module.make_ddp(torch.nn.Linear(1, 1, bias=False).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=cfg.lr)
    for _ in range(cfg.epochs):
        optimizer.zero_grad()
        (model(torch.ones(1, 1, device=device)) - 4 * rank).square().mean().backward()
        optimizer.step()
    save_checkpoint(model, f"{cfg.output}/rank{rank}.pt")


def test_a_decorated_function_learns_from_both_ranks_and_saves_once(tmp_path):
    train(Config(str(tmp_path)))
    assert [file.name for file in tmp_path.iterdir()] == ["rank0.pt"]
    assert torch.load(tmp_path / "rank0.pt")["module.weight"].item() == pytest.approx(2, abs=0.01)


def seed_alone():
    model = torch.nn.Linear(1, 1)
    tfoo.seed_everything(1, deterministic=True)
    same = torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(1)))
    return same, torch.are_deterministic_algorithms_enabled(), tfoo.module.make_ddp(model) is model


def test_one_process_is_seeded_and_keeps_its_model():
    assert on_ranks(1, seed_alone) == [(True, True, True)]


def test_tied_parameters_count_once():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    kinds = ("all", "trainable", "frozen")
    assert [tfoo.module.count_parameters(model, only=kind) for kind in kinds] == [15, 12, 3]
    with pytest.raises(ValueError, match="only='some' is unknown"):
        tfoo.module.count_parameters(model, only="some")
