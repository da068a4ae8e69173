"""The agent's view of one rank: its descriptors, its probe, and how it ended."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from torchcrew.agent.output import Flow, Stream
from torchcrew.agent.silence import SilenceWatch
from torchcrew.diagnosis.blame import lost_a_worker
from torchcrew.diagnosis.observations import RankExit, Snapshot
from torchcrew.diagnosis.sources import parse_dump, parse_traceback
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import ProtocolError
from torchcrew.protocol.frames import FrameParser, encode
from torchcrew.protocol.spec import STDERR, STDOUT, RunSpec
from torchcrew.system.processes import DUMP_SIGNAL

_ANSWER_SECONDS = 2.0
_DUMP_SECONDS = 0.3


class Rank:
    def __init__(
        self,
        rank: int,
        local_rank: int,
        host: str,
        spec: RunSpec,
        log_folder: str | None,
        flow: Flow,
        send: Callable[[m.Message], None],
        payload: Sequence[m.Payload],
        silence: SilenceWatch,
    ) -> None:
        self.rank = rank
        self.pid = 0
        self.gone = False
        self._spec, self._send, self._payload = spec, send, payload
        self._ending = RankExit(rank=rank, host=host)
        self._has_left = self._armed = self._told_to_stop = False
        self._early_signals: list[int] = []
        self._answers: dict[int, asyncio.Future[Snapshot]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._sending = asyncio.Lock()
        self._silence = silence
        self._parser = FrameParser(m.RankToAgent)
        self.streams = _open_streams(rank, local_rank, spec, log_folder, flow)
        self._dumps = Stream(rank, 0, None)
        self._probe, self._their_probe = socket.socketpair()
        self._probe.setblocking(False)
        asyncio.get_running_loop().add_reader(self._probe, self._read_probe)

    def hand_over(self, stdin: int, spawn: Callable[[list[int]], None]) -> None:
        writers = [self.streams[0].writer, self.streams[-1].writer]
        spawn([stdin, *writers, self._their_probe.fileno(), self._dumps.writer])
        for stream in (*self.streams, self._dumps):
            os.close(stream.writer)

    def started(self, pid: int) -> None:
        self.pid = pid
        self._their_probe.close()  # Not before: macOS can shut a socket that is only in transit.
        for number in self._early_signals:
            self.signal(number)

    def signal(self, number: int, *, stop: bool = False) -> None:
        if self.gone:
            return
        self._told_to_stop |= stop
        if stop and not self._has_left:
            self._ending = replace(self._ending, stopped=True)
        if not self.pid:
            self._early_signals.append(number)
            return
        with suppress(OSError):
            # Only the rank: its DataLoader workers must live while it saves. But a shell script
            # passes nothing on.
            whole_group = stop and self._spec.command.kind == "program"
            os.kill(-self.pid if whole_group else self.pid, number)
            if stop:
                os.kill(self.pid, signal.SIGCONT)
        if stop and number == signal.SIGINT:
            self.tell(m.Signal(number))

    @property
    def is_failing(self) -> bool:
        return self._has_left and bool(self._ending.status)

    def tell(self, *messages: m.Message) -> None:
        async def send() -> None:
            async with self._sending:
                for message in messages:
                    with suppress(OSError):
                        await asyncio.get_running_loop().sock_sendall(self._probe, encode(message))

        if self._armed and not self.gone:
            task = asyncio.ensure_future(send())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def look(self, token: int) -> Snapshot:
        snapshot = await self._look(token)
        if self.gone:
            snapshot = Snapshot(rank=self.rank, state="exited", stack=self._ending.stack)
        return replace(snapshot, host=self._ending.host, thread_error=self._ending.thread_error)

    async def _look(self, token: int) -> Snapshot:
        if _is_stopped(self.pid):
            return Snapshot(rank=self.rank, state="stopped")
        if self.gone or not self._armed:
            return Snapshot(rank=self.rank, state="unwatched")
        answer: asyncio.Future[Snapshot] = asyncio.get_running_loop().create_future()
        self._answers[token] = answer
        self.tell(m.GetSnapshots(token=token))
        await asyncio.wait([answer], timeout=_ANSWER_SECONDS)
        if not answer.done() and self._armed:
            self._dumps.tail = b""
            self.signal(DUMP_SIGNAL)
            await asyncio.wait([answer], timeout=_DUMP_SECONDS)
        del self._answers[token]
        if answer.done():
            return answer.result()
        stack = parse_dump(self._dumps.tail.decode(errors="replace"), self._spec.cwd, crashed=False)
        return Snapshot(
            rank=self.rank, state="busy", stack=stack, calls=await self._silence.calls()
        )

    def exited(self, status: int | None, *, lost: str = "", memory_ran_out: bool = False) -> None:
        """`memory_ran_out` says that the kernel has killed some process for it in this attempt."""
        if self.gone:
            return
        while self._read_probe():
            pass
        self.gone = True
        self._silence.close()
        self._dumps.drain()
        ending = replace(self._with_stderr(), status=status, lost=lost)
        if not self._has_left:
            ending = replace(ending, time=time.time())
            dump = self._dumps.tail.decode(errors="replace")
            # After its traceback, Python can still abort on its way out, in a thread of Gloo.
            unwatched = status in (1, -signal.SIGABRT) and not self._armed
            if "Fatal Python error" in dump:
                ending = replace(ending, stack=parse_dump(dump, self._spec.cwd, crashed=True))
            elif unwatched and (printed := parse_traceback(ending.stderr, self._spec.cwd)):
                ending = replace(ending, raised=printed[0], stack=printed[1])
        elif self._ending.status or self._told_to_stop:
            # How its script ended stands, whatever we or its own failure did to it afterwards.
            ending = replace(ending, status=self._ending.status, lost="")
        if memory_ran_out and (ending.status == -signal.SIGKILL or lost_a_worker(ending)):
            ending = replace(ending, out_of_memory=True)
        self._ending = ending
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(Snapshot(rank=self.rank))
        self._send(m.RankEnded(ending))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._probe)
        loop.remove_writer(self._probe)
        self._probe.close()
        self._their_probe.close()
        for stream in (*self.streams, self._dumps):
            stream.close()

    def _with_stderr(self) -> RankExit:
        for stream in self.streams:
            stream.drain()
        stderr = self.streams[-1]
        text = stderr.tail.decode(errors="replace")
        return replace(self._ending, stderr=text, stderr_hidden=stderr.flow is None)

    def _read_probe(self) -> bool:
        try:
            data = self._probe.recv(1 << 18)
            for message in self._parser.feed(data):
                self._on_message(message)
        except BlockingIOError:
            return False
        except (OSError, ProtocolError):
            data = b""
        if not data:
            self._armed = False  # After an exec, the signal that asks for its stack would kill it.
            asyncio.get_running_loop().remove_reader(self._probe)
        return bool(data)

    def _on_message(self, message: m.Message) -> None:
        self._silence.hear(message)
        match message:
            case m.Armed():
                self._armed = True
            case m.Heartbeat():
                pass
            case m.GetCall():
                self.tell(*self._payload)
            case m.Snapshots():
                if (answer := self._answers.get(message.token)) and not answer.done():
                    answer.set_result(message.snapshots[0])
            case m.ThreadFailed():
                self._ending = replace(self._ending, thread_error=message.text)
            case m.Exiting():
                self._on_leaving(message)
            case _:
                if isinstance(message, m.Prompt):  # What it printed comes before the prompt.
                    self._with_stderr()
                self._send(message)

    def _on_leaving(self, news: m.Exiting) -> None:
        self._has_left = True
        self._ending = replace(
            self._with_stderr(),
            time=news.time,
            status=news.status,
            raised=news.raised,
            stack=news.stack,
            exit_message=news.exit_message,
            caught=news.caught,
            preempted=news.preempted,
        )
        printed = news.raised.text if news.raised else news.exit_message
        if printed:
            self.streams[-1].log(printed.rstrip("\n").encode() + b"\n")
        if news.status:
            self._send(m.RankEnded(self._ending, gone=False))


def _open_streams(
    rank: int, local_rank: int, spec: RunSpec, log_folder: str | None, flow: Flow
) -> list[Stream]:
    streams = []
    # One pipe for both keeps their order, where the user reads them as one anyway.
    merged = spec.streams.merged and not log_folder
    for number, name in [(STDOUT, "stdout.log"), (STDERR, "stderr.log")][: 1 if merged else 2]:
        shown = spec.logs.on_console(local_rank, number)
        log = log_folder and os.path.join(log_folder, name)
        terminal = spec.streams.terminals.get(number) if shown else None
        streams.append(Stream(rank, number, flow if shown else None, log, terminal))
    return streams


def _is_stopped(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return bool(pid) and psutil.Process(pid).status() in stopped
    return False
