"""Notes of tensors, from which each can later be had as it was, or be seen to have changed.

A small tensor is copied. Of a large one there is a fingerprint: its bits are laid out in rows, and
each column is summed. Nothing here waits for a device until a tensor is read back.

A CPU reads too slowly to fingerprint a large model at every step. There a `Guard` watches the ways
in which a tensor is changed, and a few samples of the content are noted.
"""

import ctypes
import functools
import hashlib
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcrew.checkpoint.failures import CheckpointError
from torchcrew.runtime import updates
from torchcrew.torch_private.autograd import sharing_memory
from torchcrew.torch_private.gradients import version_of

SMALL_BYTES = 1 << 14
_COLUMNS = 1021  # A prime, so that it does not fall in with a tensor's own rows.
_SAMPLES = 8
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_PLAIN = (Tensor, nn.Parameter)
_Form = tuple[torch.dtype, torch.Size, int, bool]
_FORM = operator.attrgetter("dtype", "shape", "nbytes", "is_cpu")
_PLACE = Tensor.data_ptr, operator.attrgetter("nbytes"), Tensor.is_contiguous
_QUEUED = ("cuda", "xpu")  # Their work may be held up for ever by a collective.


class DeviceFlag:
    """Turns true when a device has done the work queued so far. Looking makes no call to it."""

    def __init__(self, device: torch.device) -> None:
        self._flag = torch.zeros(1, device="cpu", pin_memory=True)
        self._flag.copy_(torch.ones(1, device=device), non_blocking=True)

    def __bool__(self) -> bool:
        return bool(self._flag)


class _FlatBuffer:
    """Flat tensors of one device and type, which are copied together."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self.length = 0
        self.joined: Tensor


_Span = tuple[_FlatBuffer, int, int]


class DeviceCopies:
    """What the notes of one moment need from devices. Add without gradients, and then `close`."""

    def __init__(self) -> None:
        self._by_kind: dict[tuple[torch.device, torch.dtype], _FlatBuffer] = {}
        self._flags: list[DeviceFlag] = []
        self.devices: set[torch.device] = set()  # Those with queued work.

    def add(self, *flats: Tensor) -> _Span:
        key = flats[0].device, flats[0].dtype
        buffer = self._by_kind.get(key) or self._by_kind.setdefault(key, _FlatBuffer())
        buffer.parts += flats
        start = buffer.length
        buffer.length += sum(map(Tensor.numel, flats))
        return buffer, start, buffer.length

    def close(self) -> None:
        for (device, _), buffer in self._by_kind.items():
            buffer.joined, buffer.parts = torch.cat(buffer.parts), []
            if device.type in _QUEUED:
                buffer.joined = buffer.joined.to("cpu", non_blocking=True)
                self.devices.add(device)
        self._flags = [DeviceFlag(device) for device in self.devices]

    @property
    def are_ready(self) -> bool:
        return all(self._flags)


class Guard:
    """Shows that tensors on the CPU are as they were when it was made.

    An operator raises a tensor's version. A fused optimizer does not, so steps are counted. Nor
    does a write through `.data`, so a tensor gets its fingerprint when that is asked of any tensor
    that shares its memory.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers, self._steps = optimizers, updates.steps_begun(optimizers)
        self.versions: dict[int, int] = {}  # By the tensor's id.
        self.fingerprints: dict[int, bytes] = {}
        self._watched: list[weakref.ref[Tensor]] = []
        _watch_data()
        _guards[:] = [*(each for each in _guards if each()), weakref.ref(self)]

    def watch(self, tensors: list[Tensor]) -> None:
        self.versions.update(zip(map(id, tensors), map(version_of, tensors), strict=True))
        self._watched += map(weakref.ref, tensors)
        vars(self).pop("_by_storage", None)  # A state_dict method may have used `.data` already.
        for tensor in sharing_memory([each for each in tensors if type(each) in _PLAIN]):
            if id(tensor) not in self.fingerprints:  # A write through an alias would show nowhere.
                self.fingerprints[id(tensor)] = _read(tensor)

    def shows_unchanged(self, tensor: Tensor) -> bool:
        if self.versions.get(id(tensor)) != version_of(tensor):
            return False
        if type(tensor) in _PLAIN and not tensor.untyped_storage().resizable():
            return False  # NumPy has had its memory.
        return updates.steps_begun(self._optimizers) == self._steps

    def before_write(self, storage: int) -> None:
        for reference in self._by_storage.pop(storage, ()):
            tensor = reference()
            if tensor is not None and self.shows_unchanged(tensor):
                self.fingerprints[id(tensor)] = _read(tensor)

    @functools.cached_property
    def _by_storage(self) -> dict[int, list["weakref.ref[Tensor]"]]:
        """The watched tensors that have no fingerprint yet, by their storage's address."""
        found = defaultdict(list)
        for reference in self._watched:
            tensor = reference()
            if id(tensor) not in self.fingerprints and (storage := _storage_of(tensor)):
                found[storage].append(reference)
        return found

    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:  # Its steps are not counted.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    self.versions.pop(id(parameter), None)


_guards: list["weakref.ref[Guard]"] = []


def note_step(optimizer: Optimizer) -> None:
    """Call it before each step of any optimizer, also of one that is not saved."""
    updates.begun[optimizer] = updates.begun.get(optimizer, 0) + 1
    for reference in _guards:
        if guard := reference():
            guard.before_step(optimizer)


@functools.cache
def _watch_data() -> None:
    plain: Any = Tensor.data

    def get(tensor: Tensor) -> Any:
        if not torch.compiler.is_compiling() and (storage := _storage_of(tensor)):
            for reference in _guards:
                if guard := reference():
                    guard.before_write(storage)
        return plain.__get__(tensor)

    def replace(tensor: Tensor, data: Tensor) -> None:
        if type(tensor) in _PLAIN:
            get(tensor)
        plain.__set__(tensor, data)

    Tensor.data = property(get, replace)  # type: ignore[assignment]


def _storage_of(tensor: Any) -> int:
    """The address of a plain tensor's storage, or 0."""
    try:
        return int(tensor.untyped_storage().data_ptr()) if type(tensor) in _PLAIN else 0
    except RuntimeError:  # A sparse tensor has none, nor has one inside vmap.
        return 0


class TensorNotes:
    """Of tensors that are noted alike. They are read at `close`, together, which is much faster.

    With `weakly` it keeps no memory from being freed, as when a script offloads the tensors.
    """

    def __init__(self, guard: Guard | None = None, *, weakly: bool = False) -> None:
        self.guard, self._weakly = guard, weakly
        self.tensors: list[Any] = []
        self.forms: list[_Form] = []
        self.contents: list[bytes | _Span] = []
        self._places: list[list[Any]] = []
        self._readers: list[Callable[[], bytes] | None] = []

    def add(self, tensor: Tensor) -> "Note":
        self.tensors.append(tensor)
        return Note(self, len(self.tensors) - 1)

    def close(self, copies: DeviceCopies, last: "TensorNotes | None" = None) -> None:
        """`last` are those of the call before. Where memory is as it was, so are the forms."""
        tensors, is_guarded = self.tensors, bool(self.guard)
        shards = [each if type(each) in _PLAIN else each.to_local() for each in tensors]
        self._places = [list(map(get, shards)) for get in _PLACE]
        if is_guarded and last and last.guard and last._places == self._places:
            self.forms, self._readers = last.forms, last._readers
        else:
            self.forms = list(map(_FORM, shards))
            self._readers = [
                _reader(address, dtype, size, is_guarded)
                if is_cpu and is_contiguous and not dtype.is_complex
                else None
                for (dtype, _, size, is_cpu), address, _, is_contiguous in zip(
                    self.forms, *self._places, strict=True
                )
            ]
        self.contents = [
            read() if read else _read(shard, is_guarded) if shard.is_cpu else _queue(shard, copies)
            for read, shard in zip(self._readers, shards, strict=True)
        ]
        if self.guard:
            pairs = zip(tensors, self.forms, strict=True)
            self.guard.watch([t for t, form in pairs if form[2] > SMALL_BYTES and form[3]])
        if self._weakly:
            self.tensors = [weakref.ref(t) if type(t) is Tensor else t for t in tensors]


class Note:
    """Of one dense tensor, or of this rank's shard of one."""

    __slots__ = ("_index", "notes")

    def __init__(self, notes: TensorNotes, index: int) -> None:
        self.notes, self._index = notes, index

    @property
    def tensor(self) -> Any:
        """The tensor as it is now, or None if it has been freed."""
        held = self.notes.tensors[self._index]
        return held() if isinstance(held, weakref.ref) else held

    @property
    def dtype(self) -> torch.dtype:
        return self.notes.forms[self._index][0]

    @property
    def shape(self) -> torch.Size:
        return self.notes.forms[self._index][1]

    @property
    def guard(self) -> Guard | None:
        """What stands in for a fingerprint, if only samples were noted."""
        _, _, size, is_cpu = self.notes.forms[self._index]
        return self.notes.guard if is_cpu and size > SMALL_BYTES else None

    @property
    def digest(self) -> str:
        """Equal for notes of the same content."""
        return self._digest(self._noted())

    @property
    def is_zero(self) -> bool:
        return not any(self._noted())

    def read(self, stuck: Collection[torch.device] = ()) -> Tensor | None:
        """A copy on the CPU of what was noted, or None if that is no longer there.

        The copy itself is checked, so another thread may be changing the tensor meanwhile.
        """
        tensor = self.tensor
        shard = tensor if tensor is None or type(tensor) in _PLAIN else tensor.to_local()
        has_form = shard is None or (shard.dtype, shard.shape) == (self.dtype, self.shape)
        if self.notes.forms[self._index][2] <= SMALL_BYTES and (has_form or not self.notes.guard):
            copy = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            ctypes.memmove(copy.data_ptr(), self._noted(), copy.nbytes)
            return copy
        if shard is None or not has_form or shard.device in stuck:
            return None
        copy, guard = shard.detach().to("cpu", copy=True), self.guard
        if _read(copy, bool(guard)) != self._noted():
            return None
        if guard and (whole := guard.fingerprints.get(id(tensor))):
            return copy if _read(copy) == whole else None
        return copy if not guard or guard.shows_unchanged(tensor) else None

    def digest_of(self, content: Tensor) -> str:
        """Equal for results of `read` that are equal, also where only samples were noted."""
        return self._digest(_read(content)) if self.guard else self.digest

    def _noted(self) -> bytes:
        if isinstance(content := self.notes.contents[self._index], bytes):
            return content
        buffer, start, stop = content
        part = buffer.joined[start:stop].cpu()
        return ctypes.string_at(part.data_ptr(), part.nbytes)

    def _digest(self, content: bytes) -> str:
        return hashlib.sha256(f"{self.dtype}{self.shape}".encode() + content).hexdigest()[:16]


def _read(tensor: Tensor, is_guarded: bool = False) -> bytes:
    """What is noted of a tensor on the CPU: its bits, or samples of them, or their fingerprint."""
    dense = tensor.detach().resolve_conj().contiguous()
    return _reader(dense.data_ptr(), dense.dtype, dense.nbytes, is_guarded)()


@functools.lru_cache(1 << 14)
def _reader(address: int, dtype: torch.dtype, size: int, is_guarded: bool) -> Callable[[], bytes]:
    """By address: `Tensor.numpy` is far slower, and keeps a storage from ever being resized."""
    if size and not address:
        raise CheckpointError("a tensor's memory had been freed")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else b""
    words = np.frombuffer(memory, f"i{min(dtype.itemsize, 8)}")
    if size <= SMALL_BYTES:
        return words.tobytes
    if is_guarded:
        return words[:: len(words) // _SAMPLES | 1].tobytes
    rows, last = _split(words)
    return lambda: np.add.reduce(rows, 0, rows.dtype).tobytes() + last.tobytes()


def _queue(tensor: Tensor, copies: DeviceCopies) -> _Span:
    """The same as `_read`, on a device. Whole numbers add up alike on all of them."""
    flat = tensor.resolve_conj().reshape(-1)
    if flat.nbytes <= SMALL_BYTES:
        return copies.add(flat)
    rows, last = _split(flat.contiguous().view(_WORDS[flat.element_size()]))
    return copies.add(rows.sum(0, dtype=rows.dtype), last)


def _split(words: Any) -> tuple[Any, Any]:
    """All rows but the last, and the last."""
    # The last row is never empty, because an even number of changed signs leaves a sum as it was.
    end = (len(words) - 1) // _COLUMNS * _COLUMNS
    return words[:end].reshape(-1, _COLUMNS), words[end:]
