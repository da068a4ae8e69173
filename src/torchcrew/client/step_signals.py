"""Hear the signals that Slurm sends only to a job's steps, in a launch that has no step."""

import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from torchcrew.protocol.notices import NoticeCode
from torchcrew.schedulers import srun
from torchcrew.system.processes import die_with_parent
from torchcrew.text import say


@contextmanager
def step_signals(host: str, env: Mapping[str, str], send: Callable[[int], None]) -> Iterator[None]:
    """Keep an idle step on `host`, and `send` what it receives, as when a grace time begins."""
    argv, step_env = srun.listener_command(host, env)
    try:
        step = subprocess.Popen(
            argv,
            env=step_env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
    except OSError:  # As in a container that has no srun.
        yield
        return
    threading.Thread(target=_pass_on, args=(step.stdout, send), daemon=True).start()
    try:
        yield
    finally:
        assert step.stdin
        with suppress(OSError, subprocess.TimeoutExpired), step.stdin:
            step.stdin.write(b"\n")  # Killed, it would show as cancelled in the accounts.
            step.wait(1)


def _pass_on(lines: Iterable[bytes], send: Callable[[int], None]) -> None:
    for line in lines:
        if number := signal.Signals.__members__.get(line.decode(errors="replace").strip()):
            send(number)
            if number == signal.SIGTERM:
                with suppress(OSError):
                    say(NoticeCode.JOB_SIGNALLED.sentence.format(signal=number.name))
