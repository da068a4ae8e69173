"""Start a run on a hub, and handle its output, signals, input and outcome."""

import errno
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from torchcrew.client.hub_start import new_name
from torchcrew.client.terminal.debugger import Debugger
from torchcrew.client.terminal.display import Display, describe_streams
from torchcrew.client.terminal.signals import SignalPipe
from torchcrew.diagnosis.report import Report
from torchcrew.errors import RunFailed, TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HUB_SILENCE, HubChannel, readable
from torchcrew.protocol.spec import STDERR, RunSpec
from torchcrew.system.processes import FORWARDED, STOPPING
from torchcrew.system.run_records import RunOutcome
from torchcrew.text import GO_ON, signal_name, stopped_early

if TYPE_CHECKING:
    from torchcrew.client.recorder import RunRecorder

_HINT_SECONDS = 2.5
_LAST_ANSWER_SECONDS = 4.0
_LAST_WRITE_SECONDS = 1.0
_FOR_OUTPUT = (0, 128 + signal.SIGPIPE)  # It ended by itself, or we stopped it for its output.


@dataclass(frozen=True)
class RunResult:
    """What a run that succeeded tells about itself. One that fails raises RunFailed instead."""

    world_size: int
    hosts: tuple[str, ...]
    seconds: float
    restarts: int


class RunClient:
    """The client's side of one run, on a channel to its hub.

    With `as_command` it prints a failure's report. Otherwise `result` raises the report. `go_on`
    is what the command prints if the script has stopped early on a signal, and can be resumed.
    The run is recorded under `record_id`, by default a new one, unless that is None.
    """

    def __init__(
        self,
        channel: HubChannel,
        spec: RunSpec,
        *,
        payload: bytes = b"",
        as_command: bool = False,
        stopping: Collection[int] = STOPPING,
        warm_only: bool = False,
        go_on: str = GO_ON,
        on_notice: Callable[[m.Notice], None] | None = None,
        record_id: str | None = "",
        is_submitted: bool = False,
    ) -> None:
        self.results: dict[int, bytearray] = {}
        self.ended: m.Ended | None = None
        self._channel, self._spec, self._payload = channel, spec, payload
        self._as_command, self._stopping, self._warm_only = as_command, stopping, warm_only
        self._on_notice, self._go_on = on_notice, go_on
        self._record_id = None if warm_only or record_id is None else record_id or new_name()
        self._is_submitted = is_submitted
        self._recorder: RunRecorder | None = None
        self._started: m.Started | None = None
        self._report: Report | None = None
        self._stacks_shown: str | None = None
        self._stopped_by = 0
        self._hint_at: float | None = None
        self._input_wanted = False
        self._hub_is_late = False
        self._debugger: Debugger | None = None
        self._began = time.monotonic()
        self._terminals = describe_streams().terminals

    def execute(self) -> int:
        """Execute the run, and return its exit status."""
        self._signals = SignalPipe({*self._stopping, *FORWARDED, signal.SIGWINCH})
        template = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        self._display = Display(self._signals.wake, template)
        ending = RunOutcome(1, "its launcher failed")
        try:
            self._launch()
            if self._record_id is not None:  # After the request, so that the start is no slower.
                from torchcrew.client.recorder import RunRecorder

                self._recorder = RunRecorder(
                    self._record_id,
                    self._spec,
                    self._channel.address,
                    is_submitted=self._is_submitted,
                )
            while self.ended is None:
                self._poll()
            if self.ended.preempted:
                self._say(stopped_early(self.ended.status - 128, self._go_on))
            elif self.ended.left:
                self._say(self._ending(self.ended).reason)
            elif self._stopped_by in self._stopping and self._as_command:
                self._say(f"the run was stopped by {signal_name(self._stopped_by)}")
            ending = self._ending(self.ended)
        except TorchcrewError as error:
            status = 2 if isinstance(error, UsageError) else 1
            ending = RunOutcome(
                error.exit_code if isinstance(error, RunFailed) else status, str(error)
            )
            raise
        finally:
            self._note(ending)  # Now, since a reader may never take the rest of the output.
            self._drain()
            if self.ended and (last := self._ending(self.ended)) != ending:
                self._note(last)
            if self._recorder:
                self._recorder.close()
            self._signals.close()
        return self._ending(self.ended).status

    def _ending(self, ended: m.Ended) -> RunOutcome:
        if self._display.status and ended.status in _FOR_OUTPUT:
            reason = f"its output could not be written: {self._display.failure}"
            return RunOutcome(self._display.status, reason)
        if ended.left:
            reason = f"this host has left the run, after {signal_name(ended.status - 128)}"
            return RunOutcome(ended.status, reason, stopped=True)
        if ended.status > 128 and not (self._report and self._report.status == ended.status):
            reason = f"the run was stopped by {signal_name(ended.status - 128)}"
            return RunOutcome(ended.status, reason, stopped=True)
        return RunOutcome(ended.status)

    def _note(self, event: m.Started | m.Stalled | m.Failed | m.Notice | RunOutcome) -> None:
        if self._recorder:
            self._recorder.note(event)

    def result(self) -> RunResult:
        """Execute the run for a caller in Python."""
        status = self.execute()
        if self._stopped_by in self._stopping:
            signal.raise_signal(self._stopped_by)  # It was meant for the caller as well.
        if report := self._report:
            raise RunFailed(report.text, report.rank, report.host, report.status)
        if status == 1 and self._display.failure:
            raise RunFailed(f"The run's output could not be written: {self._display.failure}")
        if status:
            has_returned = self.ended and self.ended.preempted and self.results
            text = f"The run was stopped by {signal_name(status - 128)}."
            _pass_on_stop(RunFailed(text, exit_code=status), has_returned=bool(has_returned))
        started = self._started or m.Started(self._spec, [], [], 0)
        seconds = time.monotonic() - self._began
        return RunResult(sum(started.counts), tuple(started.hosts), seconds, started.attempt)

    def _launch(self) -> None:
        streams = replace(describe_streams(), stdin=self._spec.streams.stdin)
        spec = replace(self._spec, streams=streams)
        self._channel.send(m.RunRequest(spec, self._warm_only, self._record_id or ""))
        self._channel.wait_out(max(m.Lease(spec.host_timeout).seconds(), _LAST_ANSWER_SECONDS))
        if _is_foreground() and STDERR in streams.terminals and not self._warm_only:
            self._debugger = Debugger(self._channel.send, self._display.show, foreground=True)
            self._channel.send(m.Attach())

    def _poll(self) -> None:
        paused = bool(self._debugger and self._debugger.wants_input)
        reading = (paused or self._input_wanted) and (not os.isatty(0) or _is_foreground())
        descriptors = [self._channel.fileno(), self._signals.reader, *([0] if reading else [])]
        ready = readable(descriptors, 0.25)
        for _ in range(1000):  # A flood of output must not keep a Ctrl-C waiting.
            if self.ended or (message := self._channel.receive(0)) is None:
                break
            self._on_message(message)
        else:
            self._signals.wake()
        if self.ended:
            return
        for number in self._signals.take():
            self._on_signal(number)
        for rank, size in self._display.take_written().items():
            self._channel.send(m.Written(rank, size))
        if 0 in ready:
            self._on_input(read_stdin(), paused)
        self._on_time()

    def _on_message(self, message: m.HubToClient) -> None:
        if isinstance(message, m.Started | m.Stalled | m.Failed | m.Notice):
            self._note(message)
        match message:
            case m.Output():
                self._display.show(message)
            case m.Started():
                self._started, self._report = message, None
                self.results.clear()
                self._display.show(message)
                self._input_wanted = self._spec.streams.stdin == "forward"
            case m.InputTaken():
                self._input_wanted = True
            case m.Result():
                self.results.setdefault(message.rank, bytearray()).extend(message.data)
                self._channel.send(m.ResultTaken(message.rank))
            case m.GetPayload():
                at, count = message.index * m.CHUNK, math.ceil(len(self._payload) / m.CHUNK)
                piece = self._payload[at : at + m.CHUNK]
                self._channel.send(m.Payload(message.rank, message.index, count, piece))
            case m.Notice():
                (self._on_notice or self._display.show)(message)
            case m.Stalled():
                self._stacks_shown = message.report.details
                self._display.show(message)
            case m.Failed():
                self._on_failure(message.report)
            case m.Prompt() | m.Resumed():
                if self._debugger:
                    self._debugger.on_event(message)
            case m.Refusal():
                raise message.error
            case m.Ended():
                self.ended = message
            case m.Ping() | m.Done() | m.HubStatus() | m.RunOverview() | m.Snapshots() | m.Wanted():
                pass

    def _on_failure(self, report: Report) -> None:
        self._report = report
        if self._as_command or self._stopped_by or report.attempt < self._spec.max_restarts:
            repeated = report.details == self._stacks_shown
            self._display.show(m.Failed(replace(report, repeated=repeated)))
        if self._spec.logs.directory:
            folder = os.path.join(self._spec.logs.directory, f"attempt_{report.attempt}")
            with suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                with open(os.path.join(folder, "report.json"), "wb") as file:
                    file.write(report.to_json())

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._channel.send(m.Resize(describe_streams().terminals))
        elif number not in self._stopping:
            self._channel.send(m.Signal(number))
        else:
            again = bool(self._stopped_by) and number == signal.SIGINT
            self._channel.send(m.Signal(number, stop=True, at_once=again))
            if again:
                self._channel.silence_limit = _LAST_ANSWER_SECONDS
            if not self._stopped_by:
                self._stopped_by, self._hint_at = number, time.monotonic() + _HINT_SECONDS

    def _on_input(self, data: bytes, paused: bool) -> None:
        if paused and self._debugger:
            self._debugger.on_input(data)
        else:
            self._input_wanted = False
            self._channel.send(m.Input(data))

    def _on_time(self) -> None:
        now = time.monotonic()
        if self._display.failure and not self._stopped_by:
            # A closed terminal can fail a write before its SIGHUP comes, which gives time to save.
            hung_up = self._display.failure.errno == errno.EIO and self._terminals
            self._stopped_by = signal.SIGHUP if hung_up else signal.SIGPIPE
            self._channel.send(m.Signal(self._stopped_by, stop=True))
        if self._hint_at and now > self._hint_at:
            self._hint_at = None
            limit = self._spec.shutdown_timeout
            self._say(f"the ranks have up to {limit:g} s to end; Ctrl-C kills them now")
        was_late, self._hub_is_late = self._hub_is_late, self._channel.silence > HUB_SILENCE
        if self._hub_is_late and not was_late:
            self._say(
                "the hub is silent, as in an outage or when a file system hangs; waiting up to "
                f"{self._channel.silence_limit:.0f} s for it"
            )
        if self._debugger:
            self._debugger.on_time()

    def _drain(self) -> None:
        """Wait for a slow reader, unless the user wants out."""
        while not self._display.close(_LAST_WRITE_SECONDS):
            signalled = set(self._signals.take()) & set(self._stopping)
            if signalled or self._stopped_by in self._stopping:
                return

    def _say(self, text: str) -> None:
        self._display.show(f"torchcrew: {text}\n")


def _is_foreground() -> bool:
    """Whether stdin is a terminal that this process may read without being suspended."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def read_stdin() -> bytes:
    try:
        return os.read(0, 1 << 16)
    except OSError:
        return b""


def _pass_on_stop(stop: RunFailed, *, has_returned: bool) -> None:
    """Raise it, unless the function has returned after should_stop(). The script's status tells."""
    from torchcrew.system import exit_status
    from torchcrew.system.installed import is_installed

    if not has_returned:
        exit_status.replace(stop.exit_code, after=stop)
        raise stop
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    if script.endswith(".py") and not is_installed(script):  # A tool's status is its own.
        exit_status.replace(stop.exit_code)
