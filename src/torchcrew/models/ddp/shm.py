"""CPU ranks of one host average tensors through memory that they share.

They wake each other, and notice a death, through Unix sockets. A word sent through the kernel
orders the sender's writes to memory before the receiver's reads on every processor.
"""

import hashlib
import mmap
import os
import queue
import socket
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchcrew.errors import PeerLost, UsageError
from torchcrew.models.ddp.agreement import managed_parameters
from torchcrew.models.ddp.chunks import ShmBuffer
from torchcrew.models.ddp.watcher import UnusedParameters, Work, name_some, unused_error
from torchcrew.runtime.activity import Exchange
from torchcrew.runtime.peers import Peers, Unavailable

_WORD_BYTES = 8
_GIVING_UP = b"give up".ljust(_WORD_BYTES)


class OutOfStep(UsageError):
    """The ranks entered different reductions. All of them raise this, and can carry on."""


def _out_of_step(action: str) -> OutOfStep:
    return OutOfStep(
        f"The ranks are out of step: this one {action}, and another does not. Every rank must run "
        "backward, sync_gradients() and register_gradient_async() in the same order and with the "
        "same names"
    )


class Reduction:
    """A prepared average of tensors like `templates`. `label` tells it from any other."""

    def __init__(self, buffer: ShmBuffer, label: str, templates: Sequence[Tensor]) -> None:
        self.label = label
        self.plan = buffer.plan(templates)
        identity = repr((label, [(t.shape, t.stride(), t.dtype) for t in templates]))
        self.word = b"+" + hashlib.sha256(identity.encode()).digest()[: _WORD_BYTES - 1]


class ShmCommunicator:
    """A group's shared buffer and sockets. Reductions run in the order of the calls.

    Making one is collective, and raises Unavailable on every rank or on none.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self._buffer = ShmBuffer(group.rank(), group.size())
        self._peers = Peers(group, "reducing gradients through shared memory")
        self._peers.run_on_all_ranks("the shared buffer could not be allocated", self._map_buffer)
        self._exchange = Exchange(f"shared memory {self._peers.name}", self._peers.ranks)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._latest: Work | None = None
        self._broken: str | None = None

    def __deepcopy__(self, memo: object) -> "ShmCommunicator":
        return self  # Copying a model is not collective, so the copy cannot make its own.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickle may be loaded anywhere.

    def prepare(self, label: str, templates: Sequence[Tensor]) -> Reduction:
        return Reduction(self._buffer, label, templates)

    def average(
        self, reduction: Reduction, tensors: Sequence[Tensor], timeout: float | None
    ) -> None:
        """Replace `tensors` with their mean over the ranks."""
        self._drain()
        self._average(reduction, tensors, timeout)

    def start(
        self,
        reduction: Reduction,
        tensors: Sequence[Tensor],
        timeout: float | None,
        after: Work | None = None,
    ) -> Work:
        """The same on another thread. If the work `after` fails, this one fails untried."""
        work = self._latest = Work(torch.device("cpu"))

        def job() -> None:
            error = after.error if after else None
            if error is None:
                work.begin()
                try:
                    self._average(reduction, tensors, timeout, work)
                except Exception as raised:  # noqa: BLE001 (whoever waits for the work raises it)
                    error = raised
            work.complete(error)

        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            name = "torchcrew gradient reduction"
            threading.Thread(target=_work, args=(self._jobs,), name=name, daemon=True).start()
            weakref.finalize(self, self._jobs.put, None).atexit = False
        self._jobs.put(job)
        return work

    def all_same(self, message: bytes, timeout: float | None) -> bool:
        """Whether every rank has this `message`. It costs one word through the sockets."""
        self._drain()
        word = b"=" + hashlib.blake2b(message, digest_size=_WORD_BYTES - 1).digest()
        heard: set[bytes] = set()

        def collective() -> None:
            heard.update(self._peers.swap(word, timeout, eager=True))
            if any(other[:1] != word[:1] for other in heard):
                raise _out_of_step("starts a backward pass")

        self._guarded(collective)
        return len(heard) == 1

    def give_up(self, unused: Sequence[str], timeout: float | None) -> None:
        """In place of the next reduction, raise UnusedParameters here and on every other rank."""
        self._drain()

        def collective() -> None:
            self._peers.swap(_GIVING_UP, timeout, eager=False)
            raise self._unused_everywhere(unused, timeout)

        self._guarded(collective)

    def _unused_everywhere(self, unused: Sequence[str], timeout: float | None) -> UnusedParameters:
        barrier = partial(self._peers.swap, _GIVING_UP, timeout, eager=False)
        notes = self._buffer.swap_notes(name_some(unused), barrier)
        return unused_error({r: [n] for r, n in zip(self._peers.ranks, notes, strict=True) if n})

    def _drain(self) -> None:
        if self._latest is not None:
            self._latest.completed.wait()
            self._latest = None

    def _average(
        self,
        reduction: Reduction,
        tensors: Sequence[Tensor],
        timeout: float | None,
        work: Work | None = None,
    ) -> None:
        def barrier() -> None:
            # Once training stands still for the work, its thread takes no core from backward.
            eager = work is None or work.is_awaited
            heard = set(self._peers.swap(reduction.word, timeout, eager=eager))
            if _GIVING_UP in heard:
                raise self._unused_everywhere([], timeout)
            if len(heard) > 1:
                raise _out_of_step(f"reduces {reduction.label}")

        with torch.set_grad_enabled(False):
            self._guarded(partial(reduction.plan.run, tensors, barrier))

    def _guarded(self, collective: Callable[[], object]) -> None:
        if self._broken:
            raise PeerLost(f"An earlier reduction through shared memory failed: {self._broken}")
        self._exchange.started += 1
        try:
            collective()
        except (OutOfStep, UnusedParameters):  # All ranks stopped at the same signal.
            self._exchange.finished += 1
            raise
        except BaseException as error:
            # Signals are now unanswered, and a later reduction would take them for its own.
            self._broken = str(error) or type(error).__name__
            raise
        self._exchange.finished += 1

    def _map_buffer(self) -> None:
        """The first rank makes a file without a name, and hands it over through the sockets."""
        sockets, size = self._peers.sockets, self._buffer.total_bytes
        if self.group.rank() == 0:
            file = _nameless_file(size)
        else:
            _, descriptors, _, _ = socket.recv_fds(sockets[self._peers.ranks[0]], 1, 1)
            if not descriptors:
                raise OSError("the first rank sent none")
            file = open(descriptors[0], "r+b", buffering=0)  # noqa: SIM115
        with file:
            memory = mmap.mmap(file.fileno(), size)
            if self.group.rank() == 0:
                for connection in sockets.values():
                    socket.send_fds(connection, [b"\0"], [file.fileno()])
        self._buffer.memory = torch.frombuffer(memory, dtype=torch.uint8)


def _nameless_file(size: int) -> IO[bytes]:
    """It vanishes with its last user. Its pages are claimed now: a later lack is a SIGBUS."""
    file: IO[bytes]
    if hasattr(os, "memfd_create"):
        file = open(os.memfd_create("torchcrew-gradients"), "r+b")  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.write(bytes(size))
            file.flush()
    except OSError:
        file.close()
        raise
    return file


def _work(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    if torch.get_num_threads() > 1:
        from threadpoolctl import threadpool_limits

        # OpenMP's limit is per thread. A second team would fight backward's for the cores.
        threadpool_limits(1, user_api="openmp")
    while job := jobs.get():
        job()
        del job  # It would keep the communicator alive, whose end is what stops this thread.


def connect(
    module: nn.Module, options: dict[str, Any], group: dist.ProcessGroup, asked: bool
) -> ShmCommunicator | None:
    """Collective. Shared memory if it applies. If it was `asked` for and does not, say why."""
    parameters = managed_parameters(module).values()
    try:
        if not all(p.is_cpu and type(p.data) is Tensor for p in parameters):
            raise Unavailable("the parameters are not plain CPU tensors")
        if options.get("delay_all_reduce_named_params") or options.get("mixed_precision"):
            raise Unavailable("delayed reduction and mixed_precision need torch's reducer")
        return ShmCommunicator(group)
    except Unavailable as reason:
        if asked:
            message = f"shared_memory=True, but {reason}. Gradients go through the process group"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return None
