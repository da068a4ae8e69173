import collections
import os
import pathlib
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.checkpoint.objects import Box, one_draw_of_each
from tests.support.models import assert_same, make_loader, make_net, train_step
from tests.support.ranks import on_ranks


def noisy_run(directory, options, stop_at=None):
    """Single precision and noise from every generator, so that any slip shows."""
    tc.seed_everything(0, per_rank=True)
    net = make_net(width=33).float()
    net.head = nn.Sequential(nn.Dropout(0.3), net.head)
    model = tc.wrap_model(net, **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))
    loader = make_loader(29, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    checkpointer = tc.Checkpointer(directory, **state)
    step = checkpointer.restore()
    assert (step > 0) == any(directory.glob("step-*")), "starting again would end alike"
    for _ in range(step // len(loader), 2):
        for x, y in loader:
            train_step(model, optimizer, x.float() + random.random() * np.random.rand(), y)
            scheduler.step()
            step += 1
            if step == stop_at:
                return checkpointer.save(step, blocking=step % 2 == 0)
    return tc.full_state_dict(model), torch.rand(3)


def _whole_and_in_legs(directory, options):
    whole = noisy_run(directory / "whole", options)
    for stop_at in 1, 3, 4:
        noisy_run(directory / "legs", options, stop_at)
    return whole, noisy_run(directory / "legs", options)


@pytest.mark.parametrize(
    ("world_size", "options"),
    [
        (1, {}),
        (3, {}),
        (3, {"shared_memory": False}),
        (2, {"strategy": "fsdp"}),
        pytest.param(3, {"strategy": "fsdp"}, marks=pytest.mark.integration),
        (2, {"sync_batchnorm": False, "broadcast_buffers": False}),
    ],
    ids=str,
)
def test_a_resumed_run_equals_the_uninterrupted_one_bit_for_bit(tmp_path, world_size, options):
    for whole, resumed in on_ranks(world_size, _whole_and_in_legs, tmp_path, options):
        assert_same(resumed, whole, 0)


def _save_own(directory):
    rank = tc.get_rank()
    tc.seed_everything(0, per_rank=True)
    tc.Checkpointer(directory, box=Box([rank, torch.full((rank + 1,), rank)])).save(1)
    return one_draw_of_each()


def _restore_own(directory):
    tc.seed_everything(5)
    box = Box()
    assert tc.Checkpointer(directory, box=box).restore() == 1
    return one_draw_of_each(), (box.state[0], box.state[1].tolist())


def test_ranks_get_their_own_state_back(tmp_path):
    draws = on_ranks(2, _save_own, tmp_path)
    assert on_ranks(2, _restore_own, tmp_path) == [(draws[0], (0, [0])), (draws[1], (1, [1, 1]))]


def _resume_with_batch(directory, global_batch):
    checkpointer = tc.Checkpointer(directory, loader=make_loader(48, global_batch))
    if not checkpointer.restore():
        checkpointer.save(1)


def test_a_restore_at_another_size_says_if_the_global_batch_changes(tmp_path, capsys):
    on_ranks(2, _resume_with_batch, tmp_path, 12)
    for global_batch, said in ((12, []), (6, ["12 to 6"])):
        _resume_with_batch(tmp_path, global_batch)
        assert (
            re.findall(r"global batch changes from (.*) samples", capsys.readouterr().err) == said
        )


def _with_history(directory):
    history = tc.History(directory)
    checkpointer = tc.Checkpointer(directory / "checkpoints", history=history)
    if checkpointer.restore():
        history.flush()
        return history["loss"]
    history.update({"loss": 1.0 + tc.get_rank()})
    history.flush()
    history.update({"loss": 5.0 + tc.get_rank()})
    return checkpointer.save(1)


def test_a_history_goes_on_with_what_each_rank_had_not_flushed(tmp_path):
    on_ranks(2, _with_history, tmp_path)
    losses = on_ranks(2, _with_history, tmp_path)[0]
    assert list(losses.values()) == [1.5, 5.5]


def test_values_come_back_with_their_types(tmp_path):
    plain = {
        1: (2**80, -0.1, float("inf"), "é", None, True, b"\0", 1j),
        ("a", 2): [{3}, frozenset("b"), collections.deque([1], 2), pathlib.Path("a/b")],
        "maps": [collections.Counter([3, 3]), collections.defaultdict(list, a=[1]), {}],
        "scalars": [np.float32(0.1), np.float64(2), torch.float16, torch.Size([2])],
    }
    tensors = {"a.b": torch.ones(0, 2), "a": {"b": torch.eye(2).T.bool()}}
    tensors |= {"sparse": torch.eye(2).to_sparse(), "array": np.arange(3), "0d": torch.tensor(2)}
    tc.Checkpointer(tmp_path, plain=Box(plain), tensors=Box(tensors)).save(0)
    boxes = {"plain": Box(), "tensors": Box()}
    tc.Checkpointer(tmp_path, **boxes).restore()
    assert repr(boxes["plain"].state) == repr(plain)
    assert_same(boxes["tensors"].state, tensors, 0)


OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, centered=True),
    "nadam": torch.optim.NAdam,
}


def _two_legs(directory, strategy, steps):
    results = {}
    for name, make in OPTIMIZERS.items():
        net = make_net()
        net.stem.requires_grad_(False)
        net.spare = nn.Linear(2, 2).double()
        options = {"find_unused_parameters": True} if strategy == "ddp" else {}
        model = tc.wrap_model(net, strategy=strategy, **options)
        rest = [*net.blocks.parameters(), *net.spare.parameters()]
        optimizer = make([{"params": net.head.parameters(), "lr": 0.02}, {"params": rest}])
        average = Box({key: value.clone() for key, value in net.head.state_dict().items()})
        checkpointer = tc.Checkpointer(directory / name, o=optimizer, m=model, average=average)
        start = checkpointer.restore()
        for x, y in list(make_loader(48))[start : start + steps]:
            train_step(model, optimizer, x, y)
            average.state["bias"] += net.head.bias.detach()
        checkpointer.save(start + steps)
        assert net.spare.weight not in optimizer.state
        bias = average.state["bias"]
        results[name] = tc.full_state_dict(model), getattr(bias, "full_tensor", bias.clone)()
    return results


@pytest.mark.integration
def test_optimizers_with_groups_and_idle_parameters_and_sharded_objects_move(tmp_path):
    on_ranks(2, _two_legs, tmp_path, "fsdp", 1)
    on_ranks(2, _two_legs, tmp_path, "ddp", 1)
    moved = on_ranks(4, _two_legs, tmp_path, "fsdp", 2)[0]
    assert_same(moved, _two_legs(tmp_path / "whole", "ddp", 4), 1e-7)


def _from_meta(directory):
    with torch.device("meta"):
        net = make_net()
    model = tc.wrap_model(net, strategy="fsdp").to_empty(device="cpu")
    tc.Checkpointer(directory, model=model).restore()
    return tc.full_state_dict(model)


def test_a_model_built_on_the_meta_device_restores_only_its_part_of_the_state(tmp_path):
    tc.Checkpointer(tmp_path, model=make_net(5), other=Box(1)).save(1)
    assert_same(on_ranks(2, _from_meta, tmp_path)[1], dict(make_net(5).state_dict()), 0)


@pytest.mark.integration
@pytest.mark.linux
@pytest.mark.parametrize("layers", [16, 160])
def test_no_rank_holds_the_whole_model_while_saving_or_restoring(tmp_path, layers):
    from benchmarks.checkpoint import peak_parts

    assert max(on_ranks(4, peak_parts, tmp_path, layers)[0]) < 0.75


def _tied():
    net = make_net()
    net.blocks[1].linear.weight = net.blocks[0].linear.weight
    return net


def _export(directory, strategy):
    model = torch.compile(tc.wrap_model(_tied(), strategy=strategy), backend="eager")
    checkpointer = tc.Checkpointer(directory, model=model, teacher=make_net(1))
    for name in "weights.pt", "weights.safetensors":
        checkpointer.export(directory / "out" / name)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_exported_weights_load_strictly_into_the_bare_model(tmp_path, strategy):
    from safetensors.torch import load_file

    on_ranks(2, _export, tmp_path, strategy)
    files = sorted((tmp_path / "out").iterdir())
    for weights in torch.load(files[0], weights_only=True), load_file(files[1]):
        assert_same(weights, dict(_tied().state_dict()), 0)
    assert len(files) == 2 and files[0].stat().st_mode == files[1].stat().st_mode


CRASHING = """
import os, torch, torchcrew as tc
from tests.support.models import make_loader, make_net, train_step


def train(directory, crash_at):
    net = make_net().float()
    net.head = torch.nn.Sequential(torch.nn.Dropout(0.3), net.head)
    model = tc.wrap_model(net, strategy="fsdp")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = make_loader(41, shuffle=True)
    checkpointer = tc.Checkpointer(directory, model=model, optimizer=optimizer, loader=loader)
    step = checkpointer.restore()
    tc.log(directory, "starts at", step, flush=True)
    for _ in range(step // len(loader), 3):
        for x, y in loader:
            train_step(model, optimizer, x.float(), y)
            step += 1
            if step % 3 == 0:
                checkpointer.save(step, blocking=False)
            if step == crash_at and tc.get_rank() == 1:
                os.kill(os.getpid(), 9)
    checkpointer.export(f"{directory}.pt")


tc.setup()
train("crashed", crash_at=6 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else None)
train("whole", crash_at=None)
"""


def test_a_crash_under_max_restarts_ends_with_the_uninterrupted_weights(tmp_path, pytestconfig):
    (tmp_path / "train.py").write_text(CRASHING)
    command = [sys.executable, "-m", "torchcrew", "launch", "-n", "2", "--max-restarts", "1"]
    env = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)}
    run = subprocess.run(
        [*command, "train.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=170
    )
    assert run.returncode == 0, run.stderr
    # The crash comes as step 6 is being written, and may be too late to stop that.
    assert re.findall(r"starts at (\d+)", run.stdout) in (["0", "3", "0"], ["0", "6", "0"])
    assert_same(torch.load(tmp_path / "crashed.pt"), torch.load(tmp_path / "whole.pt"), 0)
