import pytest

from torchcrew.cluster.layout import HostResources, Layout, rank_counts
from torchcrew.errors import UsageError

GPUS = [HostResources("a", None, "cuda", 8, 64), HostResources("b", None, "cuda", 4, 32)]
CPUS = [HostResources("a", cpus=16), HostResources("b", cpus=8)]
SLOTS = [HostResources("a", 3, "cuda", 8), HostResources("b", 1, "cuda", 8)]


@pytest.mark.parametrize(
    ("layout", "offers", "counts"),
    [
        (Layout(), GPUS, [8, 4]),
        (Layout(), CPUS, [1, 1]),
        (Layout(), SLOTS, [3, 1]),
        (Layout(total=10), GPUS, [6, 4]),
        (Layout(total=5), CPUS, [3, 2]),
        (Layout(per_host=2), GPUS, [2, 2]),
        (Layout(per_host="gpu"), GPUS, [8, 4]),
        (Layout(per_host="auto"), CPUS, [16, 8]),
        (Layout(per_host="cpu"), GPUS, [64, 32]),
    ],
)
def test_ranks_on_each_host(layout, offers, counts):
    assert rank_counts(layout, offers) == counts


def test_in_an_allocation_accelerators_outrank_the_task_count():
    assert rank_counts(Layout(), SLOTS, slots_first=False) == [8, 8]


def test_more_ranks_than_slots_are_refused():
    with pytest.raises(UsageError, match="more than the 4 slots"):
        rank_counts(Layout(total=5), SLOTS)
