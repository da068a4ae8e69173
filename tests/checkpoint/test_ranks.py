"""What differs by rank comes back to its rank. At another size it is merged, or refused."""

import numpy as np
import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.checkpoint.objects import Box, one_draw_of_each
from tests.support.models import assert_same, error_of
from tests.support.ranks import on_ranks
from torchcrew.runtime.checksums import checksum


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.expert = nn.Parameter(torch.full((2,), 10.0 + tc.get_rank(), dtype=torch.float64))
        ddp = nn.parallel.DistributedDataParallel
        ddp._set_params_and_buffers_to_ignore_for_model(self, ["expert"])

    def forward(self):
        return (self.shared * self.expert).square().sum()


def _train_experts(directory, stops):
    for stop in stops:
        model = tc.wrap_model(Experts())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        checkpointer = tc.Checkpointer(directory, model=model, optimizer=optimizer)
        for step in range(checkpointer.restore(), stop):
            model().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        checkpointer.save(stop)
    return tc.full_state_dict(model)


def test_parameters_that_differ_on_purpose_return_to_their_ranks(tmp_path):
    def both():
        return _train_experts(tmp_path / "whole", [6]), _train_experts(tmp_path / "legs", [3, 6])

    results = on_ranks(2, both)
    for whole, resumed in results:
        assert_same(resumed, whole, 0)
    assert results[0][1]["expert"][0] + 0.5 < results[1][1]["expert"][0]

    net = Experts()
    restore = tc.Checkpointer(tmp_path / "legs", model=net).restore
    message = error_of(restore)
    assert "differed in model.expert." in message and "world size 2" in message
    net.merge_state_dicts = lambda states: states[-1]
    restore()
    assert_same(dict(net.state_dict()), results[1][1], 0)


def _save_objects(directory):
    rank = tc.get_rank()
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    norm = tc.wrap_model(nn.BatchNorm1d(1), sync_batchnorm=False, broadcast_buffers=False)
    norm(torch.tensor([[0.0], [2.0 + rank]]))
    for _ in range(40):
        optimizer.step()
    objects = {
        "equal": Box(
            {"best": float("nan"), "mean": torch.ones(9000), "updates": 40, "s": {"a", 1}}
        ),
        "differing": Box({"total": torch.tensor([1.0 + rank]), "same": 1}),
        "counting": Box({"seen": {"samples": 160}, "tokens": torch.tensor(999.0)}),
    }
    tc.Checkpointer(directory, optimizer=optimizer, norm=norm, **objects).save(2)


def test_at_another_size_equal_objects_come_back_and_the_rest_is_merged_or_refused(tmp_path):
    on_ranks(2, _save_objects, tmp_path)
    equal, norm = Box({"updates": 0}), nn.BatchNorm1d(1)
    tc.Checkpointer(tmp_path, equal=equal, norm=norm).restore()
    assert equal.state["updates"] == 40 and equal.state["mean"].sum() == 9000
    assert norm.running_mean.item() == pytest.approx(0.1)

    differing, counting = Box(), Box({"seen": {"samples": 0}, "tokens": torch.tensor(0)})
    message = error_of(tc.Checkpointer(tmp_path, differing=differing).restore)
    assert "differed in differing.total." in message and differing.state is None
    restore = tc.Checkpointer(tmp_path, counting=counting).restore
    assert "counting.seen.samples (160), counting.tokens (999) may count" in error_of(restore)
    counting.merge_state_dicts = lambda states: states[0]
    restore()
    assert counting.state == {"seen": {"samples": 160}, "tokens": 999}

    differing.merge_state_dicts = lambda states: {"total": sum(each["total"] for each in states)}
    tc.Checkpointer(tmp_path, differing=differing).restore()
    assert differing.state["total"].tolist() == [3.0]


def _seed(kind, seed):
    tc.seed_everything(seed, per_rank=kind == "apart")
    if kind == "numpy apart":
        np.random.seed(seed + tc.get_rank())


def _save_and_draw(directory):
    draws = {}
    for kind in "alike", "apart", "numpy apart":
        _seed(kind, 0)
        tc.Checkpointer(directory / kind, box=Box()).save(1)
        draws[kind] = one_draw_of_each()
    return draws


def _restore_and_draw(directory):
    draws = {}
    for kind in "alike", "apart", "numpy apart":
        _seed(kind, 7)
        tc.Checkpointer(directory / kind, box=Box()).restore()
        draws[kind] = one_draw_of_each()
    return draws


@pytest.mark.parametrize("before", [1, 2])
def test_at_another_size_equal_random_states_go_on_and_others_stay_apart(tmp_path, before):
    first = on_ranks(before, _save_and_draw, tmp_path)[0]
    ranks = on_ranks(3, _restore_and_draw, tmp_path)
    assert [each["alike"] for each in ranks] == [first["alike"]] * 3
    assert len({draw for each in ranks for draw in each["apart"]}) == 9
    assert {each["numpy apart"][:2] for each in ranks} == {first["numpy apart"][:2]}
    assert len({each["numpy apart"][2] for each in ranks}) == 3


def _log(directory, stop):
    history, size = tc.History(), tc.get_world_size()
    checkpointer = tc.Checkpointer(directory, history=history)
    for step in range(checkpointer.restore(), stop):
        own = (torch.arange(6.0).double() + 6 * step).square().chunk(size)[tc.get_rank()]
        history.update({"weighted": own.mean()}, weight=len(own))
        history.update({"plain": own.mean()})
        if tc.is_main():
            history.update({"main": step})
    checkpointer.save(stop)
    return dict(history.flush()), history["plain"]


def test_unflushed_values_of_all_ranks_survive_changes_of_size(tmp_path):
    whole = _log(tmp_path / "whole", 4)
    on_ranks(2, _log, tmp_path, 1)
    on_ranks(3, _log, tmp_path, 3)
    means, steps = _log(tmp_path, 4)
    assert means == pytest.approx(whole[0]) and steps == pytest.approx(whole[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8])
def test_a_checksum_shows_any_changed_or_moved_value(dtype):
    tensor = (torch.arange(50_001) % 199).to(dtype)
    variants = [tensor, tensor.roll(1), tensor.roll(1024), tensor.flip(0), tensor[1:]]
    variants += [tensor.index_fill(0, torch.tensor(at), 250) for at in (0, 30_000, 50_000)]
    assert len(set(map(checksum, variants))) == len(variants)
    assert checksum(tensor[1:]) == checksum(tensor[1:].clone())
