"""What sharded loaders and wrapped models tell each other about each rank's share of the data."""

import weakref
from dataclasses import dataclass

import torch.distributed as dist

from torchcrew.runtime.identity import get_rank, get_world_size


@dataclass(frozen=True)
class Share:
    """This rank's part in the current step."""

    weight: float = 1.0  # Its samples over the ranks' mean. 0 when it holds only repeats.
    padded: bool = False  # Whether any rank holds only repeats.


EVEN = Share()

# The step that each unfinished pass over a loader stands at, the latest last.
_steps: dict[object, Share] = {}
# Keyed by the default group, so that a mesh is forgotten together with its group.
_splits: "weakref.WeakKeyDictionary[object, tuple[int, int]]" = weakref.WeakKeyDictionary()


def enter_step(a_pass: object, share: Share) -> None:
    _steps.pop(a_pass, None)
    _steps[a_pass] = share


def end_pass(a_pass: object) -> None:
    _steps.pop(a_pass, None)


def current_share() -> Share:
    shares = list(_steps.values())  # A copy, because another thread may be drawing batches.
    return shares[-1] if shares else EVEN


def set_data_split(index: int, count: int) -> None:
    """Record that the data is split `count` ways, of which this rank takes number `index`."""
    _splits[dist.group.WORLD] = index, count


def get_data_split() -> tuple[int, int]:
    """Which share this rank takes, and of how many. Tensor-parallel peers take the same one."""
    if dist.is_initialized() and dist.group.WORLD in _splits:
        return _splits[dist.group.WORLD]
    return get_rank(), get_world_size()
