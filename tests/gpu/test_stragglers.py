"""`top` and stragglers under NCCL, where the CPU runs ahead of the GPU."""

import json
import sys
import time

import pytest
import torch

from tests.gpu.scripts import script

TRAINING = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.PReLU().to(gpu))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def load():
        time.sleep({load})
    def hook(gradient):
        time.sleep({hook})
    print("training", flush=True)
    while True:
        device.keep_busy({before})
        load()
        device.keep_busy({kernel})
        loss = model(x).sum()
        loss.register_hook(hook)
        loss.backward()
        {step}
        {end}
    """
DEFAULTS = {"load": 0.01, "hook": 0, "before": 0, "kernel": 0.1}
DEFAULTS |= {"step": "optimizer.step()", "end": "loss.item()"}


def start(warm, timed=False, **changes):
    env = {"TORCH_NCCL_ENABLE_TIMING": 1} if timed else {}
    run = warm.start("run", script(warm, TRAINING.format(**DEFAULTS | changes)), env=env)
    run.expect("training", count=2)
    return run


def top(warm):
    return json.loads(warm.run("top", "--json").stdout)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("changes", "function"),
    [
        ({"load": "0.1 + 0.1 * rank", "kernel": 0.01, "end": "pass"}, "load"),
        long({"load": "0.1 * rank", "step": "pass"}, "load"),
        long({"hook": "0.2 * rank"}, "hook"),
        long({"load": "0.1 * rank", "timed": True}, "load"),
        long({"kernel": "0.1 + 0.1 * rank", "timed": True}, None),
    ],
)
def test_the_straggler_is_named_with_its_line_and_top_shows_the_gpus(warm, changes, function):
    start(warm, **changes).expect("Straggler: rank 1 on")
    shown = top(warm)
    assert (shown["straggler"]["rank"], shown["straggler"]["function"]) == (1, function)
    first, second = shown["ranks"]
    assert first["waiting"] > second["waiting"] + 0.1
    assert first["steps_per_second"] == pytest.approx(second["steps_per_second"], rel=0.25)
    for each in shown["ranks"]:
        assert 0 < each["gpu_memory"] <= each["gpu_memory_total"] and 0 <= each["gpu_load"] <= 1
    if "stand_ins" in sys.modules and torch.cuda.device_count() > 1:
        assert (first["gpu_load"], second["gpu_load"]) == (0.1, 0.2)
    assert "GPU memory  GPU load" in warm.run("top", "--once").stdout


def test_torch_is_not_asked_to_time_collectives(warm):
    body = """
        from torchcrew.torch_private import recorder
        while not all(entry.retired for entry in recorder.entries()):
            time.sleep(0.1)
        assert {entry.duration_ms for entry in recorder.entries()} == {None}
        """
    warm.run("run", script(warm, body))


@pytest.mark.long
def test_slow_loading_behind_a_busy_gpu_costs_nothing(warm):
    run = start(warm, before=0.2, load="0.1 * rank", kernel=0)
    time.sleep(30)
    assert "Straggler" not in run.err and top(warm)["straggler"] is None
