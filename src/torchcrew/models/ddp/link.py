"""The fast path: CPU ranks of one host average tensors through memory that they share."""

import hashlib
import mmap
import os
import queue
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchcrew.errors import PeerLost, UsageError
from torchcrew.models.ddp import groups
from torchcrew.models.ddp.chunks import Board
from torchcrew.models.ddp.flight import Flight
from torchcrew.models.ddp.peers import WORD_BYTES, Peers, Unavailable
from torchcrew.models.ddp.unused import UnusedParameters, name_some, unused_error
from torchcrew.runtime.activity import Exchange
from torchcrew.runtime.groups import backends

_GIVING_UP = b"give up".ljust(WORD_BYTES)


class OutOfStep(UsageError):
    """The ranks entered different reductions. All of them raise this, and can carry on."""


class Reduction:
    """A prepared average of tensors like `templates`. `label` tells it from any other."""

    def __init__(self, board: Board, label: str, templates: Sequence[Tensor]) -> None:
        self.label = label
        self.plan = board.plan(templates)
        identity = repr((label, [(t.shape, t.stride(), t.dtype) for t in templates]))
        self.word = hashlib.sha256(identity.encode()).digest()[:WORD_BYTES]


class Link:
    """A group's shared buffer and sockets. Reductions run in the order of the calls.

    Making one is collective, and raises Unavailable on every rank or on none.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        if backends(group).get("cpu") != "gloo":
            raise Unavailable("the process group does not use Gloo for CPU tensors")
        self.group = group
        self._board = Board(group.rank(), group.size())
        self._peers = Peers(group)
        self._peers.connect()
        self._peers.together("the shared buffer could not be allocated", self._map_buffer)
        self._exchange = Exchange(self._peers.name, self._peers.ranks)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._latest: Flight | None = None
        self._broken: str | None = None

    def __deepcopy__(self, memo: object) -> "Link":
        return self  # Copying a model is not collective, so the copy cannot make its own.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickle may be loaded anywhere.

    def prepare(self, label: str, templates: Sequence[Tensor]) -> Reduction:
        return Reduction(self._board, label, templates)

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
        after: Flight | None = None,
    ) -> Flight:
        """The same on another thread. If the flight `after` fails, this one fails untried."""
        flight = self._latest = Flight(groups.CPU)

        def job() -> None:
            error = after.error if after else None
            if error is None:
                flight.take_off()
                try:
                    self._average(reduction, tensors, timeout, flight)
                except Exception as raised:  # noqa: BLE001 (whoever waits for the flight raises it)
                    error = raised
            flight.land(error)

        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            name = "torchcrew gradient reduction"
            threading.Thread(target=_work, args=(self._jobs,), name=name, daemon=True).start()
            weakref.finalize(self, self._jobs.put, None).atexit = False
        self._jobs.put(job)
        return flight

    def give_up(self, unused: Sequence[str], timeout: float | None) -> None:
        """In place of the next reduction, raise UnusedParameters here and on every other rank."""
        self._drain()

        def collective() -> None:
            self._peers.meet(_GIVING_UP, timeout, eager=False)
            raise self._unused_everywhere(unused, timeout)

        self._guarded(collective)

    def _unused_everywhere(self, unused: Sequence[str], timeout: float | None) -> UnusedParameters:
        meet = partial(self._peers.meet, _GIVING_UP, timeout, eager=False)
        notes = self._board.swap_notes(name_some(unused), meet)
        return unused_error({r: [n] for r, n in zip(self._peers.ranks, notes, strict=True) if n})

    def _drain(self) -> None:
        if self._latest is not None:
            self._latest.landed.wait()
            self._latest = None

    def _average(
        self,
        reduction: Reduction,
        tensors: Sequence[Tensor],
        timeout: float | None,
        flight: Flight | None = None,
    ) -> None:
        def meet() -> None:
            # Once training stands still for a flight, its thread takes no core from backward.
            eager = flight is None or flight.is_awaited
            heard = self._peers.meet(reduction.word, timeout, eager=eager)
            if _GIVING_UP in heard:
                raise self._unused_everywhere([], timeout)
            if len(heard) > 1:
                raise OutOfStep(
                    f"The ranks are out of step: this one reduces {reduction.label}, and another "
                    "does not. Every rank must run backward, sync_gradients() and "
                    "register_gradient_async() in the same order and with the same names"
                )

        with torch.no_grad():
            self._guarded(lambda: reduction.plan.run(tensors, meet))

    def _guarded(self, collective: Callable[[], object]) -> None:
        if self._broken:
            raise PeerLost(f"An earlier reduction through shared memory failed: {self._broken}")
        self._exchange.started += 1
        try:
            collective()
        except (OutOfStep, UnusedParameters):  # All ranks stopped at the same signal.
            self._board.turn = 0
            self._exchange.finished += 1
            raise
        except BaseException as error:
            # Signals are now unanswered, and a later reduction would take them for its own.
            self._broken = str(error) or type(error).__name__
            raise
        self._exchange.finished += 1

    def _map_buffer(self) -> None:
        """The first rank makes a file without a name, and hands it over through the sockets."""
        sockets, size = self._peers.sockets, self._board.total_bytes
        if len(sockets) < self.group.size() - 1:
            raise OSError("a peer's connection could not be accepted")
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
        self._board.memory = torch.frombuffer(memory, dtype=torch.uint8)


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
        del job  # It would keep the link alive, whose end is what stops this thread.
