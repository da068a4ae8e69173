import gc
import json
import math
import tracemalloc
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch

import torchcrew as tc
from tests.metrics.reading import stored_rows
from tests.support.ranks import on_ranks
from torchcrew.errors import UsageError
from torchcrew.metrics import history as history_module


class OnDevice(torch.Tensor):
    """Stands in for a tensor on an accelerator, and counts the reads that would wait for it."""

    is_cpu = False
    reads = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "cpu", "__float__", "__bool__"):
            cls.reads += 1
        return super().__torch_function__(function, types, args, kwargs)


def on_device(value, dtype=None):
    return torch.tensor(value, dtype=dtype).as_subclass(OnDevice)


def test_every_kind_of_number_is_taken():
    values = [1, 1.0, True, Fraction(1), np.float16(1), np.int64(1), np.bool_(1), np.ones((1, 1))]
    kinds = (torch.bfloat16, torch.float64, torch.int8, torch.bool)
    values += [torch.ones(1, dtype=dtype) for dtype in kinds]
    values += [on_device([1], dtype) for dtype in kinds] + [on_device(1.0)]
    history = tc.History()
    history.update({str(i): value for i, value in enumerate(values)}, weight=torch.tensor(3))
    assert json.loads(json.dumps(history.flush())) == {str(i): 1 for i in range(len(values))}


def test_the_arithmetic_is_float64():
    history = tc.History()
    for value in (2.0**24, 1.0):
        history.update({"x": torch.tensor(value), "huge": 1.5e308, "tenth": 0.1}, weight=3)
    assert history.flush() == {"x": 2**23 + 0.5, "huge": 1.5e308, "tenth": 0.1}


@pytest.mark.parametrize("make", [torch.tensor, on_device])
def test_no_graph_is_kept_and_later_changes_do_not_reach_the_history(make):
    history, leaf = tc.History(), make(2.0).detach().requires_grad_()
    loss = leaf * leaf
    history.update({"loss": loss})
    with torch.no_grad():
        loss += 100
    alive = weakref.ref(leaf)
    del leaf, loss
    gc.collect()
    assert alive() is None
    assert history.flush() == {"loss": 4}


def test_a_device_is_read_once_for_each_flush_and_never_by_an_update():
    history, OnDevice.reads = tc.History(), 0
    for step in range(10):
        history.update({"a": on_device(float(step)), "b": on_device(1.0)}, weight=on_device(2.0))
    assert OnDevice.reads == 0
    assert history.flush() == pytest.approx({"a": 4.5, "b": 1})
    assert OnDevice.reads == 1


@pytest.mark.gpu
def test_tensors_and_timers_on_a_real_accelerator():
    history, matrix = tc.History(), torch.ones(512, 512, device=tc.get_device())
    assert matrix.device.type != "cpu"
    with history.timer("product"):
        history.update({"x": (matrix @ matrix).mean()}, weight=matrix[0].sum())
    means = history.flush()
    assert means["x"] == 512 and means["product"] > 0


def log_dtensors():
    from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh

    mesh, history = init_device_mesh("cpu", (2,)), tc.History()
    history.update({"norm": DTensor.from_local(torch.tensor(3.0), mesh, [Replicate()])})
    with pytest.raises(UsageError, match="full_tensor"):
        history.update({"part": DTensor.from_local(torch.tensor(3.0), mesh, [Partial()])})
    return history.flush()


def test_a_dtensor_is_taken_only_if_this_rank_holds_its_whole_value():
    assert on_ranks(2, log_dtensors) == [{"norm": 3}] * 2


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        ({"x": "0.5"}, {}, "'x' must be one real number, not the str '0.5'"),
        ({"x": torch.ones(2, 3)}, {}, r"'x' .* tensor of shape \(2, 3\).*mean"),
        ({"x": torch.ones(0)}, {}, r"shape \(0,\)"),
        ({"x": np.ones(2)}, {}, r"array of shape \(2,\)"),
        ({"x": np.str_("1")}, {}, "one real number"),
        ({"x": torch.tensor(1j)}, {}, "complex"),
        ({"x": torch.ones(1, device="meta")}, {}, "meta"),
        ({"x": None}, {}, "None"),
        ({"x": {"y": 1}}, {}, "dict"),
        ({3: 1}, {}, "needs a name.*not 3"),
        ({"": 1}, {}, "needs a name"),
        ({"\udc80": 1}, {}, "not valid Unicode"),
        ({}, {"weight": -1}, "not negative, not -1"),
        ({}, {"weight": math.nan}, "finite"),
        ({}, {"weight": math.inf}, "finite"),
        ({}, {"weight": "2"}, "the weight must be"),
        ({}, {"step": 1.5}, "whole number.*1.5"),
        ({}, {"step": -1}, "whole number.*-1"),
    ],
)
def test_a_bad_update_is_refused_whole(metrics, options, message):
    history = tc.History()
    history.update({"good": 1})
    with pytest.raises(UsageError, match=message):
        history.update({"good": 5, **metrics}, **options)
    assert str(history.flush()) == "step 0  good=1"


def test_update_wants_a_mapping():
    with pytest.raises(UsageError, match=r"mapping.*not a float"):
        tc.History().update(0.5)


def log_a_negative_weight_on_a_device():
    history = tc.History()
    history.update({"x": tc.get_rank()}, weight=on_device(-1.0 if tc.get_rank() else 1.0))
    with pytest.raises(UsageError, match=r"rank 1, step 0: .*not -1"):
        history.flush()
    return history["x"]


def test_a_bad_weight_on_a_device_is_raised_by_the_flush_on_every_rank():
    assert on_ranks(2, log_a_negative_weight_on_a_device) == [{0: 0}] * 2


def test_a_step_begins_when_a_name_is_logged_again():
    history = tc.History()
    for epoch in range(2):
        for _ in range(2):
            history.update({"loss": 1})
            history.update({"rate": 1})
        history.flush()
        history.update({"accuracy": 1})
        history.update({"by_epoch": 1}, step=epoch)
        history.flush()
    steps = {name: list(history[name]) for name in history}
    assert steps == {
        "loss": [0, 1, 2, 3],
        "rate": [0, 1, 2, 3],
        "accuracy": [1, 3],
        "by_epoch": [0, 1],
    }


def test_a_step_that_is_logged_around_a_flush_is_read_as_one():
    history = tc.History()
    history.update({"x": 10}, step=np.int64(7))
    history.flush()
    history.update({"x": 0}, step=torch.tensor(7), weight=3)
    assert history.flush() == {"x": 0}
    assert history["x"] == {7: 2.5}


def test_an_unknown_metric_names_the_near_ones():
    history = tc.History()
    history.update({"train/loss": 1})
    history.flush()
    assert "train/loss" in history and "loss" not in history
    with pytest.raises(KeyError, match=r"'loss'.*'train/loss'"):
        history["loss"]


@pytest.fixture
def device(monkeypatch):
    """A clock that moves only when the work queued on a device is waited for."""

    class Device:
        now = queued = 0.0

        def synchronize(self):
            self.now, self.queued = self.now + self.queued, 0.0

    device = Device()
    monkeypatch.setattr(history_module, "synchronize", device.synchronize)
    monkeypatch.setattr(history_module, "perf_counter", lambda: device.now)
    return device


def test_a_timer_holds_its_own_queued_work_at_the_step_of_its_update(device, tmp_path):
    history = tc.History(tmp_path)
    for step in (10, 20):
        device.queued += 100
        with history.timer("whole"):
            with history.timer("forward"):
                device.queued += step / 1000
            history.update({"loss": 1}, step=step)
            device.queued += 1
    assert str(history.flush()) == "step 20  loss=1  forward=15ms  whole=1.02s"
    assert history["forward"] == pytest.approx({10: 0.01, 20: 0.02})
    assert history["whole"] == pytest.approx({10: 1.01, 20: 1.02})
    totals = stored_rows(tmp_path)[-1]["timers"]["forward"]
    assert totals == {"seconds": [pytest.approx(0.03)], "calls": [2]}


def test_timers_alone_count_steps_and_a_block_that_raises_is_left_out(device):
    history = tc.History()
    for seconds in (1, 2):
        with history.timer("work"):
            device.queued += seconds
    with pytest.raises(ZeroDivisionError), history.timer("work"):
        device.queued += 1 / 0
    history.flush()
    assert history["work"] == {0: 1, 1: 2}


@pytest.mark.parametrize("stored", [True, False])
def test_memory_does_not_grow_with_the_steps(tmp_path, stored):
    history = tc.History(tmp_path if stored else None)

    def held_after(flushes):
        for _ in range(flushes):
            for _ in range(200):
                history.update({"loss": 1.0})
            history.flush()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        early, late = held_after(2), held_after(40)
    finally:
        tracemalloc.stop()
    assert late - early < 8000 * 4  # Less than any record of 8,000 steps would take.
