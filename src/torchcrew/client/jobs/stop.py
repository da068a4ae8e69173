"""End a served job of any version, and return only when it is known to have ended."""

import os
import signal
import sys
import time
from contextlib import closing, suppress

import psutil

from torchcrew.client.hub import dial_socket, hub_process, request
from torchcrew.client.jobs.job_file import JobRecord, job_end
from torchcrew.client.jobs.routes import DialError, connect
from torchcrew.cluster.hosts import is_this_host
from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HubLost
from torchcrew.schedulers import batch, shell
from torchcrew.schedulers.tool import run_tool
from torchcrew.system.folders import socket_path
from torchcrew.system.processes import our_python

_EXIT_SECONDS = 40.0  # By default, ranks have 30 s to save.
_CANCEL_SECONDS = 120.0


def stop(record: JobRecord) -> None:
    """Raises TorchcrewError if the job may still be running."""
    # A connection may close for other reasons than the hub's end, so this alone proves nothing.
    with suppress(DialError, HubLost), closing(connect(record)[0]) as channel:
        channel.send(m.Shutdown())
        while True:  # While the hub answers, its ranks have their time to save.
            channel.receive(1)
            request(channel, m.GetStatus(), m.HubStatus)
    if record.job_id:
        cancel(record)
    elif is_this_host(record.host):
        _end_hub(record.name, record.sockets)
    elif record.host:
        command = our_python("client.jobs.stop", record.name, record.sockets)
        run_tool(shell.ssh_command(record.host, command, os.environ)).or_raise(
            f"end the hub on {record.host}"
        )


def cancel(record: JobRecord) -> None:
    """End a batch job, and wait until it has ended."""
    batch.cancel(record.scheduler, record.job_id)
    deadline, pauses = time.monotonic() + _CANCEL_SECONDS, batch.pauses()
    scheduler = batch.SCHEDULERS[record.scheduler]
    while not job_end(record) and (state := scheduler.poll(record.job_id)).phase != "ended":
        if time.monotonic() > deadline:
            raise TorchcrewError(f"job {record.job_id} was cancelled, but is still {state}")
        time.sleep(next(pauses))


def _end_hub(name: str, sockets: str) -> None:
    """SIGTERM ends a hub in good order. SIGKILL could cut a save short, so it is the user's."""
    if hub := hub_process(name):
        deadline = time.monotonic() + _EXIT_SECONDS
        with suppress(psutil.NoSuchProcess):
            hub.send_signal(signal.SIGTERM)
            hub.resume()
            while hub.is_running() and hub.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    raise TorchcrewError(
                        f"its hub still runs {_EXIT_SECONDS:.0f} s after SIGTERM. Its ranks may be "
                        f"saving; if not, run on {os.uname().nodename}: kill -9 {hub.pid}"
                    )
                time.sleep(0.02)
    if channel := dial_socket(socket_path(name, sockets)):
        channel.close()
        raise TorchcrewError(
            "its hub still listens, and its process cannot be seen from here. Stop the job "
            "where it was served, such as inside the same container"
        )


def main() -> None:
    """On the hub's host, for a client elsewhere. Arguments: the job's name and socket folder."""
    try:
        _end_hub(*sys.argv[1:])
    except TorchcrewError as error:
        sys.exit(str(error))
