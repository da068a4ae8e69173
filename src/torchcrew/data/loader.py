"""`shard`, and the loader that it returns."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from torchcrew.data.indexed import IndexedSource, samplers_of
from torchcrew.data.steps import Step, gather_step
from torchcrew.data.streamed import StreamedSource
from torchcrew.errors import UsageError
from torchcrew.runtime import shares
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.identity import get_world_size
from torchcrew.runtime.nested import map_leaves

_STATE_VERSION = 1


def shard(loader: DataLoader[Any], *, seed: int | None = None) -> "ShardedLoader":
    """This rank's share of `loader`, with its settings kept and its batches on the device.

    Call it on every rank. Step k of W ranks with batch size B covers the samples of step k of
    one rank with batch size W x B, and each pass shuffles anew. `seed` fixes the order; by
    default rank 0 draws it from the loader's generator, or else from torch's.
    """
    _check_loader(loader)
    if seed is not None and (isinstance(seed, bool) or not hasattr(seed, "__index__")):
        raise UsageError(f"shard needs a whole number as its seed, such as 0, not {seed!r}")
    if get_world_size() > 1 and not dist.is_initialized():
        raise UsageError("shard needs the other ranks: call torchcrew.setup() first")
    dataset = loader.dataset
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    size = len(dataset) if indexed else None  # type: ignore[arg-type]
    ranks = all_gather((_draw_seed(loader) if seed is None else int(seed), size, loader.batch_size))
    seeds, sizes, batch_sizes = zip(*ranks, strict=True)
    if 0 in sizes:
        raise UsageError(
            f"The dataset ({type(dataset).__name__}) is empty on rank {sizes.index(0)}. "
            "Check its path and its filters"
        )
    for what, values in ("dataset's length", sizes), ("batch size", batch_sizes):
        if len(set(values)) > 1:
            raise UsageError(
                f"The {what} differs between the ranks: {list(values)}. Give shard the same "
                "loader, over the whole dataset, on every rank"
            )
    return ShardedLoader(loader, seeds[0])


class ShardedLoader:
    """One rank's share of a DataLoader. Settings such as `dataset` read as on the original."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._original = loader
        iterable = isinstance(loader.dataset, IterableDataset)
        self._source = StreamedSource(loader) if iterable else IndexedSource(loader)
        self._seed = seed
        self._next = self._reached = 0, 0  # Each a pass, and a position in it.
        self._current: tuple[Step, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._original, name)

    def __len__(self) -> int:
        """The steps of a whole pass, the same on every rank."""
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        epoch, start = self._next
        self._next = epoch + 1, 0
        device, this_pass, step = get_device(), object(), None
        moves = device.type != "cpu"
        try:
            for step, batch in self._source.steps(self._seed, epoch, start):
                if moves:
                    batch = move(batch, device, non_blocking=self._original.pin_memory)
                self._current = step, batch
                self._reached = (epoch + 1, 0) if step.last else (epoch, step.position)
                shares.enter_step(this_pass, step.share(), batch)
                yield batch
        finally:
            shares.end_pass(this_pass)
        self._current, self._reached = None, self._next
        if step is None and start:  # The state was saved after the last step of a stream.
            yield from self
        elif step is None:
            raise UsageError(self._why_no_steps())

    def gather(self, values: Any) -> Any:
        """The current step's per-sample values from all ranks, in order and without padding.

        `values` is a tensor, array or list with one entry for each sample of this rank's batch,
        or a tuple or dict of those. Every rank must call this, and every rank gets the result.
        """
        if self._current is None:
            raise UsageError(
                "gather joins the values of the current step, and there is none. "
                "Call it inside the loop over this loader"
            )
        step, batch = self._current
        counted = self._original.batch_sampler is not None
        if values is batch and type(values) is list and all(map(_is_column, values)):
            return list(gather_step(tuple(values), step, counted=counted))
        return gather_step(values, step, counted=counted)

    def state_dict(self) -> dict[str, int]:
        """The place after the batch that was handed out last. It is the same on every rank."""
        epoch, position = self._reached
        return {"version": _STATE_VERSION, "seed": self._seed, "epoch": epoch, "position": position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Make the next pass continue from `state`, which may come from another world size."""
        expected = self.state_dict().keys()
        if not isinstance(state, dict) or state.get("version") != 1 or state.keys() != expected:
            raise UsageError(
                f"{state!r:.200} is not the state of a sharded loader, version {_STATE_VERSION}. "
                "Pass what state_dict() returned, and upgrade torchcrew if a newer one saved it"
            )
        self._seed = state["seed"]
        self._next = self._reached = state["epoch"], state["position"]

    def _why_no_steps(self) -> str:
        if getattr(self._original.batch_sampler, "drop_last", False):
            return (
                "With drop_last=True the loader has no step: the data does not fill one batch on "
                f"each of {shares.get_data_split()[1]} ranks. Lower the batch size, or drop nothing"
            )
        return (
            "The loader gave no batch in this pass. Its sampler or dataset is empty, or is an "
            "iterator that an earlier pass used up: give it one that can start again"
        )


def move(batch: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    """`batch` with its tensors, and other objects that have a `to` method, on `device`."""

    def to_device(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=non_blocking)
        moved = value.to(device)
        return value if moved is None else moved

    return map_leaves(to_device, batch, lambda value: callable(getattr(value, "to", None)))


def _is_column(value: Any) -> bool:
    return isinstance(value, torch.Tensor | list | tuple | dict)


def _check_loader(loader: object) -> None:
    if isinstance(loader, ShardedLoader):
        raise UsageError("This loader is already sharded. Call shard once, on the DataLoader")
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"shard takes a torch DataLoader, not a {type(loader).__name__}, "
            "as in shard(DataLoader(dataset, batch_size=32))"
        )
    for sampler in samplers_of(loader):
        if isinstance(sampler, DistributedSampler):
            raise UsageError(
                f"This loader is already sharded by its {type(sampler).__name__}. "
                "Remove that sampler, and pass shuffle=True to the DataLoader to shuffle"
            )


def _draw_seed(loader: DataLoader[Any]) -> int:
    generators = [getattr(owner, "generator", None) for owner in [*samplers_of(loader), loader]]
    generator = next((g for g in generators if isinstance(g, torch.Generator)), None)
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))
