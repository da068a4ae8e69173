"""One step of a pass over a loader, and joining the ranks' per-sample values of it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from torchcrew.errors import UsageError
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.nested import map_leaves
from torchcrew.runtime.shares import EVEN, Share
from torchcrew.torch_private.loaders import forget_workers


@dataclass(slots=True)
class Step:
    """One step of a pass: how its samples are shared among the ranks."""

    index: int  # Which share this rank takes.
    counts: list[int]  # The samples in each share. One with 0 is padded with a repeat.
    position: int  # How far the pass has come once this step is done.
    uneven: bool = False  # Whether gradients are to be weighed by `counts`.
    last: bool = False

    def share(self) -> Share:
        return Share.of(self.counts, self.index)


def copy_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A loader of the same class and settings, whatever its constructor takes."""
    result = copy.copy(loader)
    # Without a generator of its own, each pass would draw from the script's random stream.
    generator = torch.Generator(torch.get_default_device())  # The loader draws on that device.
    vars(result).update(changes, generator=generator, in_order=True)
    forget_workers(result)
    return result


def gather_step(values: Any, step: Step, *, counted: bool) -> Any:
    """`counted` says that the step's counts are numbers of samples, to check `values` against."""
    devices = []

    def to_send(tensor: torch.Tensor) -> torch.Tensor:
        devices.append(tensor.device)
        return tensor.detach().to("cpu", copy=True)  # A view would be sent with all its storage.

    # Everything is checked after the exchange, so that every rank finds the same fault.
    ranks = all_gather((step.index, step.position, map_leaves(to_send, values)))
    if len({position for _, position, _ in ranks}) > 1:
        raise UsageError("The ranks called gather at different steps. Call it on every rank alike")
    shares = {index: part for index, _, part in reversed(ranks)}
    real = [index for index, count in enumerate(step.counts) if count]
    counts = [step.counts[index] for index in real] if counted else None
    joined = _join([shares[index] for index in real], counts, "values")
    return map_leaves(lambda tensor: tensor.to(devices[0]), joined) if devices else joined


def _join(parts: list[Any], counts: list[int] | None, name: str) -> Any:
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise UsageError(f"gather got different types as {name} on different ranks. Pass one type")
    if isinstance(first, Mapping):
        if any(part.keys() != first.keys() for part in parts):
            raise UsageError(f"gather got different keys in {name}. Pass the same on every rank")
        return {key: _join([p[key] for p in parts], counts, f"{name}[{key!r}]") for key in first}
    if isinstance(first, list | tuple) and _are_columns(parts, counts):
        columns = enumerate(zip(*parts, strict=True))
        joined = [_join(list(column), counts, f"{name}[{number}]") for number, column in columns]
        return type(first)(*joined) if hasattr(first, "_fields") else type(first)(joined)
    _check_lengths(parts, counts, name)
    if isinstance(first, list | tuple):
        return [item for part in parts for item in part]
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise UsageError(
            f"gather cannot join {name}: its samples have the shapes {sorted(shapes)} on "
            "different ranks. Pad them to one shape, or pass a list with one item for each sample"
        )
    return torch.cat(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)


def _are_columns(parts: list[Any], counts: list[int] | None) -> bool:
    """Whether these are like `(predictions, labels)`, and not one item for each sample."""
    lengths = [len(part) for part in parts]
    if len(set(lengths)) > 1 or any(isinstance(item, str | bytes | Number) for item in parts[0]):
        return False
    return isinstance(parts[0], tuple) or (counts is not None and lengths != counts)


def _check_lengths(parts: list[Any], counts: list[int] | None, name: str) -> None:
    for number, part in enumerate(parts):
        is_array = isinstance(part, torch.Tensor | np.ndarray) and part.ndim > 0
        if not (is_array or isinstance(part, list | tuple)):
            found = f"a single {type(part).__name__}"
        elif counts is not None and len(part) != counts[number]:
            found = f"{len(part)} long for a batch of {counts[number]}"
        else:
            continue
        raise UsageError(
            f"gather takes one value for each sample, but {name} is {found}. Pass a tensor, "
            'array or list that is as long as the batch, such as a loss with reduction="none"'
        )
