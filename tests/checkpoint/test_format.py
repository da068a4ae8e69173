"""Every release must open the stored checkpoints. Never write them again: add one for a new format.

version-1 was written by `on_ranks(2, write_fixture, directory)`.
"""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.checkpoint.test_resume import Box
from tests.support.ranks import on_ranks

FIXTURE = Path(__file__).parent / "version-1"


def build(strategy):
    model = tc.wrap_model(nn.Linear(2, 3), strategy=strategy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    loader = tc.shard(DataLoader(range(10), batch_size=4 // tc.get_world_size()))
    return {"model": model, "optimizer": optimizer, "loader": loader, "box": Box()}


def take_step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.tensor([[1.0, 2.0]])).sum().backward()
    state["optimizer"].step()


def write_fixture(directory):
    state = build("fsdp")
    for parameter in state["model"].parameters():
        nn.init.zeros_(parameter)
    take_step(state)
    next(iter(state["loader"]))
    state["box"].state = {"rank": tc.get_rank(), 2: (torch.tensor([tc.get_rank()]), b"x")}
    tc.Checkpointer(directory, **state).save(1)


def _continue(directory, strategy):
    state = build(strategy)
    step = tc.Checkpointer(directory, **state).restore()
    take_step(state)
    weights = {key: value.tolist() for key, value in tc.full_state_dict(state["model"]).items()}
    rest = [state["loader"].gather(batch).tolist() for batch in state["loader"]]
    return step, weights, rest, state["box"].state


@pytest.mark.parametrize(("world_size", "strategy"), [(1, "ddp"), (2, "fsdp")])
def test_version_1_opens(tmp_path, world_size, strategy):
    shutil.copytree(FIXTURE, tmp_path / "run")
    weights = {"weight": [[-1.25, -2.5]] * 3, "bias": [-1.25] * 3}
    for rank, result in enumerate(on_ranks(world_size, _continue, tmp_path / "run", strategy)):
        own = rank if world_size == 2 else 0
        box = {"rank": own, 2: (torch.tensor([own]), b"x")}
        assert result == (1, weights, [[4, 5, 6, 7], [8, 9]], box)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_alone_reads_the_tensors(tmp_path):
    on_ranks(2, write_fixture, tmp_path)
    tensors = {"model.weight": torch.empty(3, 2)}
    dcp.load(tensors, checkpoint_id=tmp_path / "step-00000001")
    assert tensors["model.weight"].tolist() == [[-0.5, -1.0]] * 3
    written, stored = (sorted(p.name for p in d.glob("step-*/*")) for d in (tmp_path, FIXTURE))
    assert written == stored
