import collections
import math
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import torchcrew as tc
from tests.support.ranks import on_ranks
from torchcrew.errors import UsageError

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64]
Pair = collections.namedtuple("Pair", "loss count")


def tensors(rank):
    """Awkward tensors, of which only the last three differ in shape between ranks."""
    grid = torch.arange(6).reshape(2, 3) + rank
    return [
        *(grid.to(dtype) for dtype in DTYPES),
        grid.t(),
        grid[0, ::2],
        grid[:1, 0],
        torch.tensor(rank + 0.5),
        torch.tensor([1 + rank * 1j]).conj(),
        torch.ones(1).expand(3),
        torch.empty(0, 2),
        torch.arange(rank * 300.0),
        torch.ones((2,) * rank, dtype=DTYPES[rank]),
        torch.eye(rank + 1).to_sparse(),
    ]


def exchange_tensors():
    size = tc.get_world_size()
    for index, own in enumerate(tensors(tc.get_rank())):
        expected = [tensors(rank)[index] for rank in range(size)]
        torch.testing.assert_close(tc.all_gather(own), expected, rtol=0, atol=0)
        sent = own if tc.get_rank() == size - 1 else None
        torch.testing.assert_close(tc.broadcast(sent, size - 1), expected[-1], rtol=0, atol=0)
    return index + 1


@pytest.mark.parametrize("size", [1, 3])
def test_tensors_of_any_shape_and_type_arrive_unchanged(size):
    assert on_ranks(size, exchange_tensors) == [len(tensors(0))] * size


def exchange_objects():
    rank = tc.get_rank()
    for length in [0, *range(480, 510), 100_000]:  # Around the size that fits the first message.
        assert tc.all_gather(b"x" * (length + rank)) == [b"x" * (length + r) for r in range(3)]
        assert tc.broadcast(b"y" * length if rank == 1 else None, src=1) == b"y" * length
    loss = torch.ones(1, requires_grad=True) * rank
    nested = [each["loss"] for each in tc.all_gather({"loss": loss})]
    assert not any(each.requires_grad for each in nested)
    return [each.item() for each in nested], tc.all_gather(loss if rank else None)[0]


def test_objects_of_any_size_arrive_unchanged():
    assert on_ranks(3, exchange_objects) == [([0, 1, 2], None)] * 3


def count_collectives():
    counts = []
    for value in (3, {"loss": 0.5}, list(range(100_000))):
        before = dist.group.WORLD._get_sequence_number_for_group()
        tc.all_gather(value)
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return counts


def test_gathering_objects_takes_at_most_two_collectives():
    assert on_ranks(3, count_collectives) == [[1, 1, 2]] * 3


def reduce_tensors():
    size = tc.get_world_size()
    for index, own in enumerate(tensors(tc.get_rank())[:10]):
        before = own.clone()
        stack = torch.stack([tensors(rank)[index] for rank in range(size)]).double()
        answers = {
            "sum": stack.sum(0),
            "mean": stack.mean(0),
            "min": stack.amin(0),
            "max": stack.amax(0),
        }
        for op, answer in answers.items():
            torch.testing.assert_close(tc.all_reduce(own, op).double(), answer)
        assert torch.equal(own, before)
    assert not tc.all_reduce(torch.ones(1, requires_grad=True), "max").requires_grad
    return [tc.all_reduce(torch.ones(1, dtype=t), op).dtype for t in DTYPES for op in answers]


def test_tensors_reduce_to_the_same_types_at_every_world_size():
    alone, together = on_ranks(1, reduce_tensors), on_ranks(3, reduce_tensors)
    assert together == alone * 3


def reduce_values():
    rank = tc.get_rank()
    items = [("a", rank), ("b", [1.5, Pair(rank, 1)])]
    return [
        tc.all_reduce(2**70 + rank),
        tc.all_reduce(rank, "mean"),
        tc.all_reduce(0.5 if rank else 0),
        tc.all_reduce(rank == 1),
        tc.all_reduce(rank == 1, "max"),
        tc.all_reduce(dict(reversed(items) if rank else items)),
        tc.all_reduce(np.array([rank, -rank]), "max").tolist(),
        tc.all_reduce(torch.tensor(1.5) if rank else 0).item(),
        tc.all_reduce(torch.tensor([200], dtype=torch.uint8)).item(),
    ]


def test_numbers_and_containers_reduce_exactly():
    expected = [3 * 2**70 + 3, 1.0, 1.0, 1, True, {"a": 3, "b": [4.5, (3, 3)]}, [2, 0], 3.0, 600]
    assert on_ranks(3, reduce_values) == [expected] * 3


def reduce_nans():
    results = []
    for holder in range(3):
        value = math.nan if tc.get_rank() == holder else 1.0
        for op in ("min", "max"):
            nan, plain = tc.all_reduce(torch.tensor([value, 2.0]), op).tolist()
            results.append(math.isnan(nan) and plain == 2 and math.isnan(tc.all_reduce(value, op)))
    return results


def test_a_nan_on_any_rank_shows_in_the_extremes():
    assert on_ranks(3, reduce_nans) == [[True] * 6] * 3


def make_mistakes():
    rank = tc.get_rank()
    mistakes = {
        r"rank 0 has \(1,\) and rank 1 has \(2,\)": lambda: tc.all_reduce(torch.ones(rank + 1)),
        "the same structure": lambda: tc.all_reduce({f"key{rank}": 1}),
        "sum of NoneType and int": lambda: tc.all_reduce(rank or None),
        'rank 1 called all_reduce.op="max"': lambda: tc.all_reduce(1, ["sum", "max"][rank]),
        r"rank 1 called broadcast\(src=1\)": lambda: tc.broadcast(1, src=rank),
        "rank 1 cannot pickle": lambda: tc.all_gather(rank and threading.Lock()),
        "rank 0 cannot pickle": lambda: tc.broadcast(threading.Lock()),
        "op='avg' is unknown": lambda: tc.all_reduce(1, "avg"),
        "src=2 is not a rank": lambda: tc.broadcast(1, src=2),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UsageError, match=message):
            mistake()
    return tc.all_reduce(1)


def test_mistakes_raise_on_every_rank_and_leave_the_group_usable():
    assert on_ranks(2, make_mistakes) == [2, 2]
