"""The agent's view of one rank: its descriptors, its monitor, its waits, and how it ended."""

import asyncio
import itertools
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from torchcrew.agent.silence import SilenceWatch
from torchcrew.agent.streams import Send, Stream
from torchcrew.agent.template import TemplateProcess
from torchcrew.diagnosis.observations import Category, RankExit, Snapshot
from torchcrew.diagnosis.sources import parse_dump, parse_traceback
from torchcrew.diagnosis.torch_output import category_of
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import ProtocolError
from torchcrew.protocol.frames import FrameParser, encode
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.pieces import Pieces
from torchcrew.system.event_loop import background
from torchcrew.system.processes import DUMP_SIGNAL, is_stopped
from torchcrew.system.signals import has_handler
from torchcrew.text import signal_name

_ANSWER_SECONDS = 2.0
_DUMP_SECONDS = 0.3
_HELD_SECONDS, _LOOKS_BEFORE_NOTICE = 0.25, 8


class RankProcess:
    """One rank, from the order to spawn it until its attempt is over."""

    def __init__(
        self,
        order: m.Spawn,
        host: str,
        streams: list[Stream],
        call: Pieces,
        send: Send,
    ) -> None:
        rank = self.rank = order.rank
        self.streams = streams
        self.pid = 0
        self.on_imports: Callable[[m.ImportNews], None] = lambda news: None
        self.gone = self.is_polling = False
        self.dumped_at = 0.0  # When a signal last asked for its stack.
        self.idle = 0.0  # Seconds without work. They are counted only under --stall-timeout.
        self._order, self._call, self._send = order, call, send
        self._exit = RankExit(rank=rank, host=host)
        self._is_exiting = self._monitored = self._told_to_stop = False
        self._early_signals: list[int] = []
        self._held: dict[int, asyncio.Task[None]] = {}  # By signal.
        self._answers: dict[int, asyncio.Future[Snapshot]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._sending = asyncio.Lock()
        self._silence = SilenceWatch(rank, order.recorder, send)
        self._parser = FrameParser(m.RankToAgent)
        self._dumps = Stream(rank, 0, None)
        self._monitor, self._their_end = socket.socketpair()
        self._monitor.setblocking(False)
        asyncio.get_running_loop().add_reader(self._monitor, self._read_monitor)

    def spawn(self, template: TemplateProcess, stdin: int) -> None:
        out, err, dumps = self.streams[0].writer, self.streams[-1].writer, self._dumps.writer
        template.spawn(self._order, [stdin, out, err, self._their_end.fileno(), dumps])
        for stream in (*self.streams, self._dumps):
            os.close(stream.writer)

    def started(self, pid: int) -> None:
        self.pid = pid
        self._their_end.close()  # Not before: macOS can shut a socket that is only in transit.
        for number in self._early_signals:
            self.signal(number)

    def signal(self, number: int, *, stop: bool = False) -> None:
        if self.gone:
            return
        self._told_to_stop |= stop
        if stop and not self._is_exiting:
            self._exit = replace(self._exit, stopped=True)
        if not self.pid:
            self._early_signals.append(number)
            return
        with suppress(OSError):
            # Only the rank: its DataLoader workers must live while it saves. But a shell script
            # passes nothing on.
            whole_group = stop and self._order.command.kind == "program"
            os.kill(-self.pid if whole_group else self.pid, number)
            if stop:
                os.kill(self.pid, signal.SIGCONT)

    def warn(self, number: int) -> None:
        """Send SIGUSR1 or SIGUSR2 once the rank has a handler. Until then it would kill it."""
        if number in self._held or self.gone:
            return
        if self.pid and has_handler(self.pid, number):
            self.signal(number)
        else:
            self._held[number] = background(self._hold(number))

    async def _hold(self, number: int) -> None:
        for look in itertools.count(1):
            had_started = bool(self.pid)  # At first, a fork has the template's handlers.
            await asyncio.sleep(_HELD_SECONDS)
            if self.gone or (had_started and has_handler(self.pid, number)):
                break
            if look == _LOOKS_BEFORE_NOTICE:
                self._send(m.Notice(NoticeCode.NO_HANDLER, {"signal": signal_name(number)}))
        del self._held[number]
        self.signal(number)

    @property
    def is_monitored(self) -> bool:
        return self._monitored and bool(self.pid)

    @property
    def has_completed(self) -> bool:
        return self._exit.status == 0 and not self._exit.stopped

    @property
    def is_failing(self) -> bool:
        return self._is_exiting and bool(self._exit.status)

    def send_to_monitor(self, *messages: m.AgentToRank) -> None:
        async def send() -> None:
            async with self._sending:
                for message in messages:
                    with suppress(OSError):
                        await asyncio.get_running_loop().sock_sendall(
                            self._monitor, encode(message)
                        )

        if self._monitored and not self.gone:
            task = background(send())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def snapshot(self, token: int) -> Snapshot:
        snapshot = await self._snapshot(token)
        if self.gone:
            snapshot = Snapshot(rank=self.rank, state="exited", stack=self._exit.stack)
        idle = None if snapshot.state in ("exited", "stopped") else self.idle
        return replace(
            snapshot, host=self._exit.host, thread_error=self._exit.thread_error, idle=idle
        )

    async def _snapshot(self, token: int) -> Snapshot:
        if is_stopped(self.pid):
            return Snapshot(rank=self.rank, state="stopped")
        if self.gone or not self._monitored:
            return Snapshot(rank=self.rank, state="unwatched")
        answer: asyncio.Future[Snapshot] = asyncio.get_running_loop().create_future()
        self._answers[token] = answer
        self.send_to_monitor(m.GetSnapshots(token=token))
        await asyncio.wait([answer], timeout=_ANSWER_SECONDS)
        if not answer.done() and self._monitored:
            self._dumps.tail = b""
            self.dumped_at = time.monotonic()
            self.signal(DUMP_SIGNAL)
            await asyncio.wait([answer], timeout=_DUMP_SECONDS)
        del self._answers[token]
        if answer.done():
            return answer.result()
        stack = parse_dump(
            self._dumps.tail.decode(errors="replace"), self._order.cwd, crashed=False
        )
        return Snapshot(
            rank=self.rank, state="busy", stack=stack, calls=await self._silence.calls()
        )

    def exited(self, status: int | None, *, lost: str = "", memory_ran_out: bool = False) -> None:
        """`memory_ran_out` says that the kernel has killed some process for it in this attempt."""
        if self.gone:
            return
        while self._read_monitor():
            pass
        self.gone = True
        self._silence.close()
        rank_exit = replace(self._with_stderr(self._exit), status=status, lost=lost)
        if not self._is_exiting:
            rank_exit = self._with_cause(replace(rank_exit, time=time.time()))
        elif self._exit.status or self._told_to_stop:
            # How its script ended stands, whatever we or its own failure did to it afterwards.
            rank_exit = replace(rank_exit, status=self._exit.status, lost="")
        if memory_ran_out and (
            rank_exit.status == -signal.SIGKILL or category_of(rank_exit) is Category.WORKER_KILLED
        ):
            rank_exit = replace(rank_exit, out_of_memory=True)
        self._exit = rank_exit
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(Snapshot(rank=self.rank))
        self._send(m.RankExited(rank_exit))

    def close(self) -> None:
        for task in (*self._tasks, *self._held.values()):
            task.cancel()
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._monitor)
        loop.remove_writer(self._monitor)
        self._monitor.close()
        self._their_end.close()
        for stream in (*self.streams, self._dumps):
            stream.close()

    def _with_cause(self, rank_exit: RankExit) -> RankExit:
        """For a rank that could not say why it ended, what Python printed as it did."""
        self._dumps.drain()
        dump, cwd = self._dumps.tail.decode(errors="replace"), self._order.cwd
        if "Fatal Python error" in dump:
            return replace(rank_exit, stack=parse_dump(dump, cwd, crashed=True))
        # After its traceback, Python can still abort on its way out, in a thread of Gloo.
        unwatched = rank_exit.status in (1, -signal.SIGABRT) and not self._monitored
        if unwatched and (printed := parse_traceback(rank_exit.stderr, cwd)):
            return replace(rank_exit, raised=printed[0], stack=printed[1])
        return rank_exit

    def _drain(self) -> None:
        for stream in self.streams:
            stream.drain()

    def _with_stderr(self, rank_exit: RankExit) -> RankExit:
        self._drain()
        stderr = self.streams[-1]
        text = stderr.tail.decode(errors="replace")
        return replace(rank_exit, stderr=text, stderr_hidden=stderr.credit is None)

    def _read_monitor(self) -> bool:
        try:
            data = self._monitor.recv(1 << 18)
            for message in self._parser.feed(data):
                self._on_message(message)
        except BlockingIOError:
            return False
        except (OSError, ProtocolError):
            data = b""
        if not data:
            # After an exec, the signal that asks for its stack would kill it.
            self._monitored = False
            asyncio.get_running_loop().remove_reader(self._monitor)
        return bool(data)

    def _on_message(self, message: m.RankToAgent) -> None:
        self._silence.hear(message)
        match message:
            case m.MonitorReady():
                self._monitored = True
            case m.Heartbeat():
                pass
            case m.Imported() | m.Changed():
                self.on_imports(message)
            case m.Polling():
                self.is_polling = message.is_polling
            case m.GetPayload():
                self._call.ask(message)
            case m.Snapshots():
                if (answer := self._answers.get(message.token)) and not answer.done():
                    answer.set_result(message.snapshots[0])
            case m.ThreadFailed():
                self._exit = replace(self._exit, thread_error=message.text)
            case m.Exiting():
                self._on_exiting(message.exit)
            case m.Prompt():
                self._drain()  # What it printed comes before the prompt.
                self._send(message)
            case _:
                self._send(message)

    def _on_exiting(self, told: RankExit) -> None:
        self._is_exiting, known = True, self._exit
        self._exit = self._with_stderr(
            replace(told, host=known.host, stopped=known.stopped, thread_error=known.thread_error)
        )
        if told.printed:
            self.streams[-1].log(told.printed.rstrip("\n").encode() + b"\n")
        if told.status:
            self._send(m.RankExited(self._exit, gone=False))
