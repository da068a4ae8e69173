"""How a batch gets from a loader's worker to its rank.

torch hands over each tensor's memory as a file descriptor, through a connection of its own. For a
small tensor, such as the labels, that takes many times as long as sending its bytes.
"""

import ctypes
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

_SMALL_BYTES = 16 << 10  # Several fit into a pipe, so that the worker does not wait for the rank.


def collate_to_send(collate: Callable[[Any], Any], samples: Any) -> "_Outgoing":
    """A `collate_fn` for workers. The rank receives what `collate` returns."""
    return _Outgoing(collate(samples))


@dataclass
class _Outgoing:
    """A batch that is pickled as torch would, but with its small storages by value."""

    batch: Any

    def __reduce__(self) -> tuple[Any, ...]:
        pickler = ForkingPickler(file := io.BytesIO())
        pickler.dispatch_table[UntypedStorage] = _reduce
        pickler.dump(self.batch)
        return pickle.loads, (file.getvalue(),)


def _reduce(storage: UntypedStorage) -> Any:
    if storage.device.type == "cpu" and 0 < storage.nbytes() <= _SMALL_BYTES:
        return _storage_of, (ctypes.string_at(storage.data_ptr(), storage.nbytes()),)
    return reduce_storage(storage)


def _storage_of(content: bytes) -> UntypedStorage:
    storage = UntypedStorage(len(content), device="cpu")
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage
