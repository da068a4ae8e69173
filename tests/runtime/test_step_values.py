"""The values of each step reach all ranks, on one host without the process group."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchcrew as tc
from tests.support.ranks import on_ranks
from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime import peers, step_values


def through_the_group(action):
    before = dist.group.WORLD._get_sequence_number_for_group()
    action()
    return dist.group.WORLD._get_sequence_number_for_group() - before


def exchange(folder):
    rank, world = tc.get_rank(), dist.group.WORLD
    if folder:  # One relative address, which means a different place to rank 2.
        peers.ABSTRACT_ADDRESSES = False
        os.chdir(tempfile.mkdtemp(dir=folder) if rank == 2 else folder)
        tempfile.tempdir = "."
    for values in [7, 7, 7], [None, 1.5, "a"], ["a", "b" * 5000, "c"], ["d" * 5000] * 3:
        assert step_values.gather(values[rank], world, "tests") == values
    assert step_values.highest([rank, -rank, 2**61], world, "tests") == [2, 0, 2**61]
    assert step_values.highest([rank == 1] * 5000, world, "tests") == [1] * 5000
    pair = dist.new_group([0, 2])
    if rank != 1:
        assert step_values.gather(rank, pair, "tests") == [0, 2]
    return through_the_group(tc.should_stop)


@pytest.mark.parametrize("apart", [False, True])
def test_values_of_any_length_arrive_and_need_the_group_only_between_hosts(apart, tmp_path):
    assert on_ranks(3, exchange, tmp_path if apart else None) == [int(apart)] * 3


def count_a_step(options):
    os.environ["TORCHCREW_CHECKS"] = "0"
    model = tc.wrap_model(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), **options)

    def step():
        model(torch.ones(2 + tc.get_rank(), 4)).mean().backward()

    return [through_the_group(step) for _ in range(3)][-1]


def test_a_step_on_one_host_uses_the_group_only_for_gradients():
    assert on_ranks(2, count_a_step, {}) == [0, 0]
    assert on_ranks(2, count_a_step, {"shared_memory": False}) == [1, 1]


def test_sharding_uses_the_group_no_more_than_with_a_static_graph():
    options = {"strategy": "fsdp", "shard_layers": nn.Linear}
    static = on_ranks(2, count_a_step, {**options, "static_graph": True})
    assert on_ranks(2, count_a_step, options) == static


def part_ways():
    model = tc.wrap_model(nn.Linear(2, 2), shared_memory=False)
    loss = model(torch.ones(1, 2)).mean()
    with pytest.raises(UsageError) as raised:
        tc.should_stop() if tc.is_main() else loss.backward()
    assert not tc.should_stop()
    return str(raised.value)


def test_ranks_that_are_at_different_calls_all_raise():
    first, second = on_ranks(2, part_ways)
    assert "this one calls should_stop(), while rank 1 starts a backward pass" in first
    assert "this one starts a backward pass, while rank 0 calls should_stop()" in second


def lose_a_peer():
    tc.should_stop()
    if not tc.is_main():
        peers._close_inherited()
        return
    with pytest.raises(PeerLost, match="Rank 0 lost its connection to rank 1"):
        tc.should_stop()
    with pytest.raises(PeerLost, match="An earlier exchange"):
        tc.should_stop()


def test_a_lost_rank_is_named_and_no_later_call_takes_stale_values():
    on_ranks(2, lose_a_peer)
