"""Notes of tensors, from which each can later be had as it was, or be seen to have changed.

A small tensor is copied. Of a large one there is a fingerprint: its bits are laid out in rows, and
each column is summed. Nothing here waits for a device until a tensor is read back.
"""

import hashlib
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from torchcrew.runtime import updates
from torchcrew.torch_private.gradients import version_of

SMALL_BYTES = 1 << 14
# Both are primes, so that they do not fall in with a tensor's own rows.
_COLUMNS = 1021
_SAMPLES = 61
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_PLAIN = (Tensor, torch.nn.Parameter)
_QUEUED = ("cuda", "xpu")  # Their work may be held up for ever by a collective.


class DeviceFlag:
    """Turns true when a device has done the work queued so far. Looking makes no call to it."""

    def __init__(self, device: torch.device) -> None:
        self._flag = torch.zeros(1, device="cpu", pin_memory=True)
        self._flag.copy_(torch.ones(1, device=device), non_blocking=True)

    def __bool__(self) -> bool:
        return bool(self._flag)


class _Lane:
    """Flat tensors of one device and type, which are copied together."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self.length = 0
        self.joined: Tensor


class Notes:
    """The notes that are taken at one moment. Take them without gradients, and then `close`."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[torch.device, torch.dtype], _Lane] = {}
        self._flags: list[DeviceFlag] = []
        self.devices: set[torch.device] = set()  # Those with queued work.

    def copy(self, flat: Tensor) -> tuple[_Lane, int, int]:
        key = flat.device, flat.dtype
        lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane())
        lane.parts.append(flat)
        start = lane.length
        lane.length += flat.numel()
        return lane, start, lane.length

    def close(self) -> None:
        for (device, _), lane in self._lanes.items():
            lane.joined, lane.parts = torch.cat(lane.parts), []
            if device.type in _QUEUED:
                lane.joined = lane.joined.to("cpu", non_blocking=True)
                self.devices.add(device)
        self._flags = [DeviceFlag(device) for device in self.devices]

    @property
    def are_ready(self) -> bool:
        return all(self._flags)


class Note:
    """Of one dense tensor, or of this rank's shard of one.

    An `optimizer` vouches for its state, of which a few samples are then read in place of all.
    With `weakly` the note keeps no memory from being freed, as when a script offloads it.
    """

    __slots__ = ("_span", "_tensor", "_voucher", "_words", "dtype", "is_copy", "shape", "trains")

    def __init__(
        self, tensor: Any, notes: Notes, weakly: bool = False, optimizer: Optimizer | None = None
    ) -> None:
        local = tensor if type(tensor) in _PLAIN else tensor.to_local()
        self.dtype, self.shape, self.trains = local.dtype, local.shape, tensor.requires_grad
        self.is_copy = local.nbytes <= SMALL_BYTES
        self._tensor: Any = tensor
        self._words: list[Any] = []
        self._span: tuple[_Lane, int, int] | None = None
        self._voucher: tuple[Optimizer, int, int] | None = None
        if self.is_copy:
            self._span = notes.copy(local if len(self.shape) == 1 else local.reshape(-1))
            return
        if weakly and local is tensor:
            self._tensor = weakref.ref(tensor)
        if not local.is_cpu:
            (lane, start, _), (_, _, stop) = map(notes.copy, _fingerprint(local))
            self._span = lane, start, stop
        elif optimizer:
            self._voucher = optimizer, updates.begun.get(optimizer, 0), version_of(tensor)
            self._words = [_samples(local)]
        else:
            self._words = _fingerprint(local)

    @property
    def tensor(self) -> Any:
        """The tensor as it is now, or None if it has been freed."""
        return self._tensor() if isinstance(self._tensor, weakref.ref) else self._tensor

    @property
    def digest(self) -> str:
        """Equal for notes of the same content."""
        return self._digest(self._noted())

    @property
    def is_zero(self) -> bool:
        return not any(words.any() for words in self._noted())

    def read(self, stuck: Collection[torch.device] = ()) -> Tensor | None:
        """A copy on the CPU of what was noted, or None if that is no longer there.

        The copy itself is checked, so another thread may be changing the tensor meanwhile.
        """
        if self.is_copy:
            return self._copied().reshape(self.shape).clone()
        if (tensor := self.tensor) is None or tensor.device in stuck:
            return None
        local = tensor if type(tensor) in _PLAIN else tensor.to_local()
        if (local.dtype, local.shape) != (self.dtype, self.shape):
            return None
        copy: Tensor = local.detach().to("cpu", copy=True)
        found = [_samples(copy)] if self._voucher else _fingerprint(copy)
        if self._digest(found) != self.digest:
            return None
        if self._voucher:
            optimizer, steps, version = self._voucher
            if (updates.begun.get(optimizer, 0), version_of(tensor)) != (steps, version):
                return None
        return copy

    def digest_of(self, content: Tensor) -> str:
        """Equal for results of `read` that are equal, also where only samples were noted."""
        return self._digest(_fingerprint(content)) if self._voucher else self.digest

    def _copied(self) -> Tensor:
        assert self._span
        lane, start, stop = self._span
        return lane.joined[start:stop].cpu()

    def _noted(self) -> list[Any]:
        return self._words or [_as_words(self._copied())]

    def _digest(self, parts: list[Any]) -> str:
        content = b"".join(part.tobytes() for part in parts)
        return hashlib.sha256(f"{self.dtype}{self.shape}".encode() + content).hexdigest()[:16]


def _as_words(tensor: Tensor) -> Any:
    """The bits as whole numbers: an array on the CPU, where NumPy sums columns twice as fast."""
    size = tensor.element_size()
    words = (tensor.reshape(-1) if size > 8 else tensor).view(_WORDS[size])
    return (words.numpy() if words.is_cpu else words).reshape(-1)


def _fingerprint(tensor: Tensor) -> list[Any]:
    """The columns' sums, and the last row. Whole numbers add up alike on every device."""
    words = _as_words(tensor)
    # The last row is never empty, because an even number of changed signs leaves a sum as it was.
    end = (len(words) - 1) // _COLUMNS * _COLUMNS
    sums, last = words[:end].reshape(-1, _COLUMNS).sum(0, dtype=words.dtype), words[end:]
    return [sums, last.copy() if isinstance(last, np.ndarray) else last]


def _samples(tensor: Tensor) -> Any:
    words = _as_words(tensor)
    return words[:: len(words) // _SAMPLES].copy()
