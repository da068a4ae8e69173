"""Joining the ranks' per-sample values of one step."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from torchcrew.data.steps import LoaderStep
from torchcrew.errors import UsageError
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.nested import map_leaves


def gather_step(values: Any, step: LoaderStep, batch: Any, loader: DataLoader[Any]) -> Any:
    """All ranks' `values` for `step`, in which this rank got `batch` from `loader`."""
    devices = []

    def to_send(tensor: torch.Tensor) -> torch.Tensor:
        devices.append(tensor.device)
        return tensor.detach().to("cpu", copy=True)  # A view would be sent with all its storage.

    counted = loader.batch_sampler is not None  # Whether the step's counts are those of samples.
    reader = _Reader(batch, step.counts[step.index] * counted, loader.collate_fn)
    sent = map_leaves(to_send, reader.read(values))
    # Everything is checked after the exchange, so that every rank finds the same fault.
    ranks = all_gather((step.index, step.position, reader.is_in_doubt, sent))
    if len({position for _, position, _, _ in ranks}) > 1:
        raise UsageError("The ranks called gather at different steps. Call it on every rank alike")
    if any(is_in_doubt for _, _, is_in_doubt, _ in ranks):
        raise UsageError(
            "gather got a tuple that is as long as the batch, and cannot tell whether it holds "
            "samples or columns. Pass a list with one item for each sample, or a dict of columns"
        )
    shares = {index: part for index, _, _, part in reversed(ranks)}
    real = [index for index, count in enumerate(step.counts) if count]
    counts = [step.counts[index] for index in real] if counted else None
    joined = _join([shares[index] for index in real], counts, "values")
    joined = list(joined) if type(values) is list else joined
    return map_leaves(lambda tensor: tensor.to(devices[0]), joined) if devices else joined


class _Reader:
    """Writes columns as tuples and samples as lists, which a collate function need not do."""

    def __init__(self, batch: Any, samples: int, collate: Any) -> None:
        self._batch, self._samples, self._collate = batch, samples, collate
        parts = list(batch.values()) if isinstance(batch, Mapping) else batch
        self._parts = {id(part) for part in parts} if isinstance(parts, list | tuple) else set()
        self.is_in_doubt = False

    def read(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self.read(item) for key, item in value.items()}
        if type(value) not in (list, tuple) or not value:
            return value
        return tuple(map(self.read, value)) if self._is_columns(value) else list(value)

    def _is_columns(self, value: Any) -> bool:
        if any(isinstance(item, str | bytes | Number) for item in value):
            return False
        is_tuple, is_batch = type(value) is tuple, value is self._batch
        is_collated = is_batch or id(value) in self._parts
        if is_collated and self._collate is default_collate:
            return True
        if is_batch and self._collate in (list, tuple):
            return False
        if len(value) != self._samples or len({type(item) for item in value}) > 1:
            return is_tuple or is_batch
        are_dicts = isinstance(value[0], Mapping)
        fit = not are_dicts and all(_length(item) == self._samples for item in value)
        if is_batch:
            return is_tuple or fit
        if is_collated:
            self.is_in_doubt |= is_tuple and fit and self._samples > 1
            return False
        self.is_in_doubt |= is_tuple and are_dicts and len({frozenset(item) for item in value}) == 1
        return is_tuple


def _length(value: Any) -> int | None:
    is_array = isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
    return len(value) if is_array or isinstance(value, list | tuple) else None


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
        if _length(part) is None:
            found = f"a single {type(part).__name__}"
        elif counts is not None and len(part) != counts[number]:
            found = f"{len(part)} long for a batch of {counts[number]}"
        else:
            continue
        raise UsageError(
            f"gather takes one value for each sample, but {name} is {found}. Pass a tensor, "
            'array or list that is as long as the batch, such as a loss with reduction="none"'
        )
