"""torchcrew as the first process of a container, in a real PID namespace."""

import os
import signal

import psutil
import pytest

from tests.support.commands import TORCHCREW, wait_for

pytestmark = [pytest.mark.linux, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]
CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *TORCHCREW]
LAUNCH = ["launch", "-n", 2, "sh", "-c"]
SAVES = 'trap "sleep 0.5; echo saved; exit 0" TERM INT; echo up; while :; do sleep 0.1; done'


def test_it_reaps_orphans_and_stops_at_sigterm_with_time_to_save(work):
    run = work.start(*LAUNCH, SAVES, program=CONTAINER)
    run.expect("up", 2)
    (first,) = psutil.Process(run.pid).children()
    before = set(first.children())
    # As `kubectl exec` does: the shell ends at once, and process 1 inherits what it left.
    orphaning = ["nsenter", "--pid", "--target", first.pid, "sh", "-c", "sleep 600 >&- 2>&- &"]
    assert work.execute(orphaning).returncode == 0
    (orphan,) = set(first.children()) - before
    orphan.kill()
    wait_for(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped")
    first.send_signal(signal.SIGTERM)
    assert (run.wait(), run.out.count("saved")) == (143, 2)
    work.assert_nothing_is_left()


def test_its_status_is_the_runs(work):
    assert work.start(*LAUNCH, "exit 7", program=CONTAINER).wait() == 7


def test_one_ctrl_c_counts_once(work):
    terminal, inside = os.openpty()
    program = ["setsid", "--wait", "--ctty", *CONTAINER]
    run = work.start(*LAUNCH, SAVES, program=program, stdin=inside)
    run.expect("up", 2)
    os.write(terminal, b"\x03")
    assert (run.wait(), run.out.count("saved")) == (130, 2)
    os.close(terminal)
    os.close(inside)
