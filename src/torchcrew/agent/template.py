"""The agent's handle on its template process."""

import asyncio
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from torchcrew.agent import template_start
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.link import Link
from torchcrew.system.event_loop import background
from torchcrew.system.import_env import import_settings
from torchcrew.system.import_progress import ImportProgress
from torchcrew.system.processes import Descendants, remove_openmp_file
from torchcrew.text import how_it_ended

_MOST_OUTPUT = 1 << 14
_EXIT_SECONDS = 1.0
_ANSWER_SECONDS = 60  # For an order to start a rank, or to kill them all.


class TemplateProcess:
    """A template that imports `packages` with this environment, and the link to it.

    `work` is what it was last asked to import or count. It takes no other order until that is done.
    """

    def __init__(self, packages: tuple[str, ...], env: Mapping[str, str], folder: str) -> None:
        self.packages = packages
        self.on_message: Callable[[m.Spawned | m.Exited], None] = lambda message: None
        self.on_death: Callable[[int | None], None] = lambda status: None
        self.summary = m.TemplateReady()
        self.devices = m.Devices()
        self.is_preloading = self.is_counting = False
        self.death = ""  # How it has ended, if it has.
        self.lingering = False  # Processes that it has killed have yet to exit.
        self._env = env
        self._unanswered = self._silence = 0
        self._deadline: asyncio.Task[None] | None = None
        self._descendants = Descendants()
        self._replies: asyncio.Queue[m.Message | None] = asyncio.Queue()
        self._printed, self._last_import = b"", ""
        started = template_start.start(packages, env, folder)
        self._descriptor_socket, self._output = started.descriptor_socket, started.output
        self._process, self._progress_file = started.process, started.progress_file
        self.progress = ImportProgress(self._progress_file.fileno())
        self.pid = self._process.pid  # Until a spare takes its place.
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read_output)
        self._link = Link(m.TemplateToAgent)
        self._link.on_message, self._link.on_close = self._dispatch, self._on_close
        self.work = background(self._start(started.channel))

    async def _start(self, sock: socket.socket) -> None:
        await self._link.attach(sock)
        await self._take_reply()

    async def _take_reply(self) -> None:
        reply = await self._replies.get()
        if isinstance(reply, m.TemplateReady):
            self.summary = reply
        elif isinstance(reply, m.Devices):
            self.devices = reply
        self.is_preloading = self.is_counting = False

    def begin(self, order: m.Preload | m.CountDevices) -> None:
        """Its answer goes to `summary` or `devices`."""
        self.is_preloading = isinstance(order, m.Preload)
        self.is_counting = not self.is_preloading
        self._link.send(order)
        self.work = background(self._take_reply())

    def give_up_import(self) -> None:
        """Have its spare take over, which leaves the current import to the ranks."""
        with suppress(OSError):
            os.kill(self.pid, signal.SIGKILL)

    def raise_if_failed(self) -> None:
        if self.summary.error:
            self.end()
            raise UsageError(self.summary.error)
        if self.death:
            cause = f"{self.death} while it imported {self._last_import or 'torchcrew'}"
            raise TorchcrewError(f"{cause}\n{self.take_output()}".rstrip())

    def suits(self, env: Mapping[str, str]) -> bool:
        """Whether a fork of it is as good as a new interpreter with that environment."""
        read = set(self.summary.variables)
        with suppress(OSError):
            return (
                bool(self.packages)
                and import_settings(env, read) == import_settings(self._env, read)
                and all(os.stat(k).st_mtime_ns == v for k, v in self.summary.site_folders.items())
            )
        return False

    def take_output(self) -> str:
        """What it has printed since the last call, such as torch's warnings."""
        printed, self._printed = self._printed, b""
        return printed.decode(errors="replace").strip()

    async def kill_all(self) -> None:
        """Kill its descendants, and wait a few seconds for them to exit."""
        self._link.send(m.KillAll())
        self._expect_answer()
        reply = None if self.death else await asyncio.shield(self._replies.get())
        self.lingering = isinstance(reply, m.AllKilled) and reply.lingering

    def spawn(self, order: m.Spawn | m.SpawnStore, descriptors: list[int]) -> None:
        with suppress(OSError):  # It has died, and we are about to hear of that.
            socket.send_fds(self._descriptor_socket, [b"."], descriptors)
            self._link.send(order)
        if isinstance(order, m.Spawn):
            self._expect_answer()

    def _expect_answer(self) -> None:
        self._unanswered += 1
        self._deadline = self._deadline or background(self._keep_deadline())

    async def _keep_deadline(self) -> None:
        """Counted, since the clock runs on while a job is suspended."""
        while self._unanswered and not self.death and self._silence < _ANSWER_SECONDS:
            await asyncio.sleep(1)
            self._silence += bool(self._unanswered)
        self._deadline = None
        if self._unanswered and not self.death:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def end(self) -> None:
        """Kill it, with all that descends from it."""
        if not self.death:
            self.death = "the template was ended"
            self._kill()
            self._clean_up()

    def _kill(self) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)  # Its spares are in its group.
        self._wait(None)

    def _wait(self, seconds: float | None) -> int | None:
        """Its exit status, if it ends in time."""
        if self.pid == self._process.pid:
            with suppress(subprocess.TimeoutExpired):
                return self._process.wait(seconds)
            return None
        deadline = time.monotonic() + (seconds or 0)
        with suppress(ChildProcessError):  # A spare is our child only by adoption.
            while not (ended := os.waitpid(self.pid, os.WNOHANG if seconds else 0))[0]:
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.01)
            return os.waitstatus_to_exitcode(ended[1])
        return None

    def _dispatch(self, message: m.TemplateToAgent) -> None:
        if self.death:
            return
        if isinstance(message, m.Spawned | m.AllKilled):
            self._unanswered, self._silence = self._unanswered - 1, 0
        if isinstance(message, m.Spawned | m.Exited):
            self.on_message(message)
        elif isinstance(message, m.TakenOver):
            self._wait(None)
            remove_openmp_file(self.pid)
            self.pid = message.pid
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
        status = self._wait(_EXIT_SECONDS)
        self._kill()
        self._read_output()
        how = "failed" if status is None else how_it_ended(status)
        if self._silence >= _ANSWER_SECONDS:
            how = f"did not answer for {_ANSWER_SECONDS} s"
        last_line = self._printed.decode(errors="replace").strip().rpartition("\n")[2]
        has_raised = last_line and (status is None or status > 0)
        self.death = f"torchcrew's template process {how}" + (
            f" ({last_line})" if has_raised else ""
        )
        self._clean_up()
        self.on_death(status)

    def _clean_up(self) -> None:
        self._descendants.end()
        remove_openmp_file(self.pid)
        _, self._last_import, _ = self.progress.read()
        self._progress_file.close()
        asyncio.get_running_loop().remove_reader(self._output)
        os.close(self._output)
        self._descriptor_socket.close()
        self._replies.put_nowait(None)
