"""The agent's handle on its template process."""

import asyncio
import os
import socket
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.link import Link
from torchcrew.system.event_loop import background
from torchcrew.system.import_env import import_settings
from torchcrew.system.processes import Descendants, detached, our_python, remove_openmp_file
from torchcrew.text import how_it_ended

_MOST_OUTPUT = 1 << 14
_EXIT_SECONDS = 1.0


class TemplateProcess:
    """A template that imports `packages` with this environment, and the link to it."""

    def __init__(self, packages: tuple[str, ...], env: Mapping[str, str], folder: str) -> None:
        self.packages = packages
        self.on_message: Callable[[m.Spawned | m.Exited], None] = lambda message: None
        self.on_death: Callable[[int | None], None] = lambda status: None
        self.summary = m.TemplateReady()
        self.death = ""  # How it has ended, if it has.
        self.lingering = False  # Processes that it has killed have yet to exit.
        self._env = env
        self._descendants = Descendants()
        self._replies: asyncio.Queue[m.Message | None] = asyncio.Queue()
        self._printed = b""
        ours, theirs = socket.socketpair()
        self._descriptor_socket, their_descriptor_socket = socket.socketpair()
        self._output, their_output = os.pipe()
        descriptors = (theirs.fileno(), their_descriptor_socket.fileno())
        self._process = subprocess.Popen(
            our_python("template.main", *map(str, descriptors), folder, *packages, flags=["-u"]),
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=their_output,
            stderr=their_output,
            pass_fds=descriptors,
            **detached(),
        )
        theirs.close()
        their_descriptor_socket.close()
        os.close(their_output)
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read_output)
        self._link = Link(m.TemplateToAgent)
        self._link.on_message, self._link.on_close = self._dispatch, self._on_close
        self._starting = background(self._start(ours))

    async def _start(self, sock: socket.socket) -> None:
        await self._link.attach(sock)
        if isinstance(reply := await self._replies.get(), m.TemplateReady):
            self.summary = reply

    async def ready(self) -> None:
        await asyncio.shield(self._starting)  # An interrupted run leaves it importing for the next.
        if self.summary.error:
            self.end()
            raise UsageError(self.summary.error)
        if self.death:
            cause = f"{self.death} while it imported {', '.join(self.packages)}"
            raise TorchcrewError(f"{cause}\n{self.take_output()}".rstrip())

    def suits(self, packages: tuple[str, ...], env: Mapping[str, str]) -> bool:
        """Whether a fork of it is as good as a new interpreter with that environment."""
        read = set(self.summary.variables)
        with suppress(OSError):
            return (
                set(packages) <= set(self.packages)
                and import_settings(env, read) == import_settings(self._env, read)
                and all(os.stat(k).st_mtime_ns == v for k, v in self.summary.site_folders.items())
            )
        return False

    def take_output(self) -> str:
        """What it has printed since the last call, such as torch's warnings."""
        printed, self._printed = self._printed, b""
        return printed.decode(errors="replace").strip()

    async def ask(self, question: m.CountDevices | m.KillAll) -> m.Message | None:
        """None if it has died."""
        self._link.send(question)
        return None if self.death else await asyncio.shield(self._replies.get())

    async def kill_all(self) -> None:
        """Kill its descendants, and wait a few seconds for them to exit."""
        reply = await self.ask(m.KillAll())
        self.lingering = isinstance(reply, m.AllKilled) and reply.lingering

    def spawn(self, order: m.Spawn | m.SpawnStore, descriptors: list[int]) -> None:
        with suppress(OSError):  # It has died, and we are about to hear of that.
            socket.send_fds(self._descriptor_socket, [b"."], descriptors)
            self._link.send(order)

    def end(self) -> None:
        """Kill it, with all that descends from it."""
        if not self.death:
            self.death = "the template was ended"
            self._process.kill()
            self._process.wait()
            self._clean_up()

    def _dispatch(self, message: m.TemplateToAgent) -> None:
        if isinstance(message, m.Spawned | m.Exited):
            self.on_message(message)
        else:
            self._replies.put_nowait(message)

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._output, 1 << 16)
            self._printed = (self._printed + data)[-_MOST_OUTPUT:]
            if not data:
                asyncio.get_running_loop().remove_reader(self._output)

    def _on_close(self, _: object) -> None:
        if self.death:
            return
        # After an exception, Python closes the link long before it has unloaded torch. The status
        # is then unknown, and our own SIGKILL must not be taken for it.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        status = self._process.returncode
        self._process.kill()
        self._process.wait()
        self._read_output()
        how = "failed" if status is None else how_it_ended(status)
        last_line = self._printed.decode(errors="replace").strip().rpartition("\n")[2]
        has_raised = last_line and (status is None or status > 0)
        self.death = f"torchcrew's template process {how}" + (
            f" ({last_line})" if has_raised else ""
        )
        self._clean_up()
        self.on_death(status)

    def _clean_up(self) -> None:
        self._descendants.end()
        remove_openmp_file(self._process.pid)
        asyncio.get_running_loop().remove_reader(self._output)
        os.close(self._output)
        self._descriptor_socket.close()
        self._replies.put_nowait(None)
