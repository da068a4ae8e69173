"""The template: it imports torch once, forks each rank, and outlives their descendants.

It does no tensor work and has no threads or event loop, since none of those survive a fork.
"""

import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import Channel, readable
from torchcrew.protocol.errors import Closed
from torchcrew.system.import_progress import ImportProgress
from torchcrew.system.processes import (
    Descendants,
    die_with_parent,
    name_process,
    reap,
    remove_openmp_file,
    stays_in_session,
)
from torchcrew.template import after_fork, batch, preload
from torchcrew.template.heap import with_room_for_frames

STORE = -1
_NAME = "torchcrew-tmpl"
# A scheduler signals every process of a job. The agent decides what that means.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Template:
    """The template's loop, which forks on its agent's orders and reports each child's exit."""

    def __init__(self, channel: int, descriptors: int, progress: int, folder: str) -> None:
        self.channel: Channel[m.AgentToTemplate] = Channel(
            socket.socket(fileno=channel), m.AgentToTemplate
        )
        self.descriptor_socket = socket.socket(fileno=descriptors)
        self.descendants = Descendants()
        self.ranks: dict[int, int] = {}  # By pid.
        self.loaded = preload.Loaded(ImportProgress(progress))
        self.folder = folder
        self.detach = os.setpgrp if stays_in_session() else os.setsid
        self.wakeup, self.alarm = os.pipe()

    @with_room_for_frames
    def serve(self, packages: list[str]) -> None:
        self.tie_to_agent()
        summary = preload.load(self.loaded, packages)
        die_with_parent(False)
        os.set_blocking(self.alarm, False)
        signal.set_wakeup_fd(self.alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.channel.send(summary)
        while True:
            while message := self.channel.receive(0):
                self.handle(message)
            reap(self.on_exit)
            watching = self.ranks and not self.descendants.adopts
            if watching:
                self.descendants.remember()
            ready = readable([self.channel.fileno(), self.wakeup], 0.5 if watching else None)
            if self.wakeup in ready:
                os.read(self.wakeup, 4096)

    def tie_to_agent(self) -> None:
        """While it imports, it cannot see its channel close."""
        die_with_parent()
        self.channel.receive(0)  # Raises if the parent had gone by then.

    def take_over(self) -> None:
        name_process(_NAME)
        # Since Python 3.12, asyncio unsets this in a fork.
        signal.set_wakeup_fd(self.alarm, warn_on_full_buffer=False)
        self.descendants = Descendants()
        self.tie_to_agent()
        self.channel.send(m.TakenOver(os.getpid()))

    def handle(self, message: m.AgentToTemplate) -> None:
        match message:
            case m.Spawn():
                pid = self.fork(
                    message.rank, lambda fds: after_fork.start_rank(message, fds, self.loaded)
                )
                self.channel.send(m.Spawned(message.rank, pid))
            case m.SpawnStore():
                self.fork(STORE, lambda fds: _host_store(fds[0], self.loaded))
            case m.Preload():
                self.tie_to_agent()
                summary = batch.preload(message, self.loaded, self.folder, self.take_over)
                die_with_parent(False)
                importlib.invalidate_caches()  # Once for all the ranks.
                self.channel.send(summary)
            case m.CountDevices():
                self.tie_to_agent()
                devices = preload.count_devices(message.env, self.loaded)
                die_with_parent(False)
                self.channel.send(devices)
            case m.KillAll():
                self.kill_all()
                self.channel.send(m.AllKilled(lingering=reap(self.on_exit)))

    def fork(self, rank: int, body: Callable[[list[int]], NoReturn]) -> int:
        _, descriptors, _, _ = socket.recv_fds(self.descriptor_socket, 1, 8)
        # Held back until the child has a rank's handlers, so that none is lost in between.
        signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)
        pid = os.fork()
        if pid == 0:
            self.detach()
            die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self.channel.close()
            self.descriptor_socket.close()
            os.close(self.wakeup)
            os.close(self.alarm)
            self.loaded.progress.close()
            if rank != STORE:
                for number in _IGNORED:
                    signal.signal(number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED)
            try:
                body(descriptors)
            except SystemExit:  # A rank that needs the interpreter's own exit.
                raise
            except BaseException:  # noqa: BLE001 - It must never return into the template's loop.
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED)
        for descriptor in descriptors:
            os.close(descriptor)
        self.ranks[pid] = rank
        return pid

    def on_exit(self, pid: int, status: int) -> None:
        if pid in self.ranks:
            with suppress(Closed):
                self.channel.send(m.Exited(self.ranks.pop(pid), status))

    def kill_all(self) -> None:
        if not self.descendants.adopts:
            self.descendants.remember()
        for pid in self.ranks:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        # Usually nothing else lives, and then the process table need not be read.
        while self.ranks and readable([self.wakeup], 0.5):
            os.read(self.wakeup, 4096)
            reap(self.on_exit)
        self.descendants.end(self.on_exit)
        self.ranks.clear()  # An exit that comes later would be taken for one of the next attempt.


def _host_store(listener: int, loaded: preload.Loaded) -> NoReturn:
    """Become the process that hosts torch's store for one attempt, on a socket that is bound."""
    name_process("torchcrew-store")
    gc.disable()
    loaded.journal.unhide()  # All at once is quicker.
    try:
        from torchcrew.runtime.store import host_store
    except Exception:
        readable([listener], None)  # A run that never dials the store needs no working torch.
        raise

    host_store(socket.socket(fileno=listener), in_rank=False)
    while True:  # Until the template kills it.
        time.sleep(3600)


def main() -> None:
    channel, descriptors, progress, folder, *packages = sys.argv[1:]
    gc.disable()
    name_process(_NAME)
    for number in _IGNORED:
        signal.signal(number, lambda *_: None)
    template = Template(int(channel), int(descriptors), int(progress), folder)
    with suppress(Closed):
        template.serve(packages)
    template.kill_all()
    shutil.rmtree(folder, ignore_errors=True)
    remove_openmp_file(os.getpid())
    os._exit(0)
