"""Every release must open the stored checkpoints. Never write them again: add one for a new format.

version-1 was written by `on_ranks(2, write_fixture, directory)`, and version-2 likewise by
`write_second_fixture`.
"""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.checkpoint.objects import Box
from tests.support.ranks import on_ranks
from torchcrew.checkpoint.manifest import read_manifest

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


def test_version_1_says_whose_objects_the_ranks_get_at_another_size(tmp_path, capsys):
    shutil.copytree(FIXTURE, tmp_path / "run")
    box = Box()
    restore = tc.Checkpointer(tmp_path / "run", box=box).restore
    assert restore() == 1 and "every rank gets rank 0's box" in capsys.readouterr().err
    box.merge_state_dicts = lambda states: [state[2][0].item() for state in states]
    assert restore() == 1 and box.state == [0, 1]


def _build_second(directory):
    net = nn.Linear(2, 3)
    nn.init.zeros_(net.weight), nn.init.zeros_(net.bias).requires_grad_(False)
    model = tc.wrap_model(net)
    optimizer = torch.optim.SGD([net.weight], lr=0.5)
    history, box = tc.History(), Box(torch.tensor([tc.get_rank()]))
    box.merge_state_dicts = lambda states: torch.cat(list(states))
    checkpointer = tc.Checkpointer(
        directory, model=model, optimizer=optimizer, history=history, box=box
    )
    checkpointer.restore()
    return net, model, optimizer, history, box, checkpointer


def write_second_fixture(directory):
    net, model, optimizer, history, _, checkpointer = _build_second(directory)
    optimizer.add_param_group({"params": [net.bias.requires_grad_()], "lr": 2.0})
    with tc.no_sync(model):
        model(torch.tensor([[1.0, 2.0 + tc.get_rank()]])).sum().backward()
    history.update({"loss": tc.get_rank()})
    checkpointer.save(1)


def _continue_second(directory):
    net, _, optimizer, history, box, _ = _build_second(directory)
    optimizer.step()
    weights = net.weight.tolist(), net.bias.tolist(), net.bias.requires_grad
    return weights, history.flush()["loss"], box.state.tolist()


@pytest.mark.parametrize("world_size", [1, 2])
def test_version_2_opens(tmp_path, world_size):
    shutil.copytree(FIXTURE.with_name("version-2"), tmp_path / "run")
    weights = [[-0.5, -1.25]] * 3, [-2.0] * 3, True
    for rank, result in enumerate(on_ranks(world_size, _continue_second, tmp_path / "run")):
        assert result == (weights, 0.5, [rank] if world_size == 2 else [0, 1])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_alone_reads_the_tensors(tmp_path):
    on_ranks(2, write_fixture, tmp_path)
    tensors = {"model.weight": torch.empty(3, 2)}
    dcp.load(tensors, checkpoint_id=tmp_path / "step-00000001")
    assert tensors["model.weight"].tolist() == [[-0.5, -1.0]] * 3
    written, stored = (sorted(p.name for p in d.glob("step-*/*")) for d in (tmp_path, FIXTURE))
    assert written == stored


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_has_saved_again_is_read(tmp_path, encoding):
    clean = Path(__file__).parent / "version-2" / "step-00000001"
    text = (clean / "manifest.json").read_text()
    (tmp_path / "manifest.json").write_text(text, encoding, newline="\r\n")
    assert read_manifest(tmp_path) == read_manifest(clean)
