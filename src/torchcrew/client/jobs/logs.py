"""Show a run's output from another terminal: what its hub has kept, or its job's log."""

import sys
import time
from typing import TYPE_CHECKING

from torchcrew.client.terminal.display import Display
from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel
from torchcrew.system.files import copy_from

if TYPE_CHECKING:
    from torchcrew.client.jobs.runs import KnownRun

_READ_EVERY = 0.2


def show_recent_output(channel: HubChannel, *, follow: bool) -> int:
    """Returns the command's exit status."""
    display = Display(lambda: None, most_pending=64)
    try:
        channel.send(m.GetLogs(follow))
        while not (display.failure or isinstance(message := channel.receive(0.5), m.Done)):
            if isinstance(message, m.Logged):
                display.show(message)
            elif isinstance(message, m.Refusal):
                raise message.error
    finally:
        display.close(None)
    return display.status


def show_log_file(run: "KnownRun", *, follow: bool) -> None:
    """A submitted job's log."""
    from torchcrew.client.jobs.runs import find
    from torchcrew.schedulers.batch import pauses

    path, read, delays = run.record.log or "", 0, pauses()
    next_look = time.monotonic()
    while True:
        try:
            read = copy_from(path, read, sys.stdout.buffer)
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            if not (follow and run.may_live):
                raise TorchcrewError(
                    f"run {run.record.id} is {run.state}, and its log {path} cannot be read: "
                    f"{error.strerror}"
                ) from None
        if not (follow and run.state in ("queued", "running")):
            return
        time.sleep(_READ_EVERY)
        if time.monotonic() > next_look:
            run, next_look = find(run.record.id), time.monotonic() + next(delays)
