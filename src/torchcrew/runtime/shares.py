"""What sharded loaders and wrapped models tell each other about each rank's share of the data.

A loop may draw batches long before it trains on them, and from several loaders. So a forward pass
is tied to its batch: by memory if it can be, else by size, and else by the order of drawing.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from torchcrew.errors import UsageError
from torchcrew.runtime.identity import get_rank, get_world_size
from torchcrew.runtime.nested import leaves

_STEPS_KEPT = 1024  # Of each pass.
_ENDED_PASSES_KEPT = 4


@dataclass(frozen=True)
class Share:
    """This rank's part in a step."""

    weight: float = 1.0  # Its samples over the ranks' mean. 0 when it holds only repeats.
    padded: bool = False  # Whether any rank holds only repeats.
    samples: int | None = None  # None for a batch that no sharded loader gave.

    @classmethod
    def of(cls, counts: Sequence[int], index: int) -> "Share":
        """Share number `index`, of a step whose shares hold `counts` samples."""
        return cls(counts[index] * len(counts) / sum(counts), 0 in counts, counts[index])


EVEN = Share()


@dataclass(eq=False)
class _DrawnStep:
    """A step that was drawn, and what its batch is known by."""

    number: int
    share: Share
    memory: list["weakref.ref[Any]"]
    sizes: set[int]


@dataclass(eq=False)
class _FollowedPass:
    """A pass over a loader, and how far forward passes have followed it."""

    steps: deque[_DrawnStep] = field(default_factory=lambda: deque(maxlen=_STEPS_KEPT))
    taken: _DrawnStep | None = None  # By the latest forward pass.
    is_due: bool = True  # Whether there has been a draw or a backward pass since.
    is_followed: bool = False  # Whether a forward pass took a step before it ended.
    draws_ahead: bool = False
    has_ended: bool = False

    def unused(self) -> int:
        return self.steps[-1].number - (self.taken.number if self.taken else -1)

    def likely(self) -> Iterator[_DrawnStep]:
        """The steps that a forward pass may be at, the likeliest first."""
        again = [self.taken] if self.taken and (self.draws_ahead or not self.has_ended) else []
        yield from () if self.is_due else again
        yield from (self.steps[-back] for back in range(min(self.unused(), len(self.steps)), 0, -1))
        yield from again if self.is_due else ()

    def of_size(self, sizes: Sequence[int]) -> list[_DrawnStep]:
        """The likely steps that fit. Two views of a short last batch are not the batch before."""
        past = self.taken if self.unused() and not self.draws_ahead else None
        return [s for s in self.likely() if s is not past and s.sizes.intersection(sizes)]

    def is_under_way(self) -> bool:
        return not self.has_ended or (self.is_followed and self.unused() > 0)


_passes: dict[object, _FollowedPass] = {}  # The one that was drawn from or taken last comes last.
# Keyed by the default group, so that a mesh is forgotten together with its group.
_splits: "weakref.WeakKeyDictionary[object, tuple[int, int]]" = weakref.WeakKeyDictionary()


def enter_step(a_pass: object, share: Share, batch: Any = None) -> None:
    """A loader hands out `batch`."""
    # Until a model is wrapped, only uneven steps matter, and following the rest slows a loader.
    if not (_splits or _passes or share.padded or share.weight != 1):
        return
    known = _passes.pop(a_pass, None) or _FollowedPass()
    number = known.steps[-1].number + 1 if known.steps else 0
    memory, sizes = _marks(batch)
    known.steps.append(
        _DrawnStep(number, share, [weakref.ref(each) for each in memory], set(sizes))
    )
    known.is_due = True
    _passes[a_pass] = known


def end_pass(a_pass: object) -> None:
    if known := _passes.get(a_pass):
        known.has_ended = True
    ended = [key for key, each in list(_passes.items()) if each.has_ended]
    for key in ended[:-_ENDED_PASSES_KEPT]:
        _passes.pop(key, None)


def unused_steps(a_pass: object) -> int:
    """How many steps were drawn after that of the latest forward pass. 0 if there was none."""
    known = _passes.get(a_pass)
    return known.unused() if known and known.taken else 0


def take_step(inputs: Any) -> Share:
    """A forward pass begins: the share of the step from which its `inputs` come."""
    if not (_passes and leaves(inputs)):  # A method may return what the last call has left.
        return current_share()
    # A copy, because another thread may be drawing batches.
    passes = list(_passes.items())[::-1]
    found = _find_step([known for _, known in passes], inputs)
    if found is None:
        for _, known in passes:
            known.draws_ahead &= known.is_under_way()
        return EVEN
    known, step = found
    known.is_followed |= not known.has_ended
    known.draws_ahead |= step is not known.steps[-1] or known.has_ended
    known.taken, known.is_due = step, False
    key = next(key for key, each in passes if each is known)
    _passes[key] = _passes.pop(key, known)
    return step.share


def _find_step(passes: list[_FollowedPass], inputs: Any) -> tuple[_FollowedPass, _DrawnStep] | None:
    memory, sizes = _marks(inputs)
    held = set(map(id, memory))
    running = [known for known in passes if known.is_under_way()]
    for known in dict.fromkeys([*running, *passes]):
        # A script may keep its batches to train on them again, and then the last one matters.
        is_open = known in running or not running
        for step in itertools.chain(known.likely() if is_open else (), [known.steps[-1]]):
            if any(id(reference()) in held for reference in step.memory):
                return known, step
    # A prefetcher may begin the next pass before the loop has finished this one.
    running.sort(key=lambda known: not (known.has_ended and known.steps[-1].share.padded))
    fitting = {known: steps for known in running or passes if (steps := known.of_size(sizes[:1]))}
    choices = fitting or {known: list(known.likely()) for known in running}
    padded = {steps[0 if known.taken else -1].share.padded for known, steps in choices.items()}
    if not fitting and len(padded) > 1 and torch.is_grad_enabled():
        raise UsageError(
            "One loader's last step leaves some ranks with only padding, and this forward pass "
            "cannot be told from one on another loader's batch, or joins the two. Give each "
            "batch to the model by itself, or pass drop_last=True to the DataLoaders"
        )
    return next(((known, steps[0]) for known, steps in choices.items()), None)


def _marks(batch: Any) -> tuple[list[Any], list[int]]:
    """The storages of the batch's tensors, and their lengths."""
    tensors = [tensor for tensor in leaves(batch) if type(tensor) is torch.Tensor and tensor.dim()]
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
    storages = []
    with suppress(NotImplementedError):  # Inside torch.func's transforms there are none.
        storages = [tensor.untyped_storage() for tensor in dense]
    return storages, [tensor.size(0) for tensor in tensors]


def finish_step() -> None:
    """A backward pass has run, so the next forward pass may be on the next batch."""
    for known in list(_passes.values()):
        known.is_due = True


def _current() -> tuple[_FollowedPass, _DrawnStep] | None:
    for known in list(_passes.values())[::-1]:
        if known.taken and known.draws_ahead:
            return known, known.taken
        if not known.has_ended:
            return known, known.steps[-1]
    return None


def current_share() -> Share:
    """The share of the step that the script is at, for code that is not shown its batch."""
    found = _current()
    return found[1].share if found else EVEN


def is_of_current_batch(tensor: torch.Tensor) -> bool:
    found, (memory, _) = _current(), _marks(tensor)
    return any(each() is own for own in memory for each in found[1].memory) if found else False


def without_repeats(weight: Any) -> Any:
    """The weight of a value that was computed from the current batch: 0 if that is padding."""
    found = _current()
    if found is None or found[1].share.weight:
        return weight
    known, step = found
    # Behind a prefetcher nothing says when the last step is over, and sums over the pass follow.
    is_of_step = not known.has_ended or (isinstance(weight, int | float) and weight in step.sizes)
    return 0.0 if is_of_step else weight


def set_data_split(index: int, count: int) -> None:
    """Record that the data is split `count` ways, of which this rank takes number `index`."""
    _splits[dist.group.WORLD] = index, count
    for known in list(_passes.values()):  # A new model gets no batch that an earlier loop has left.
        known.is_followed &= not known.has_ended


def get_data_split() -> tuple[int, int]:
    """Which share this rank takes, and of how many. Tensor-parallel peers take the same one."""
    if (group := dist.group.WORLD) is not None and (split := _splits.get(group)):
        return split
    return get_rank(), get_world_size()
