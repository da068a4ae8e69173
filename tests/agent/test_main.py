"""An agent as ssh starts it."""

import subprocess
import time

from torchcrew.system.processes import our_python


def test_one_that_is_ended_as_it_starts_leaves_no_folder(work):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    argv, deadline = our_python("agent.main", "stdio", "job", "0"), time.monotonic() + 60
    with subprocess.Popen(argv, stdin=subprocess.PIPE, env=work.environment(), **quiet) as agent:
        while not (has_begun := any(work.sockets.iterdir())) and time.monotonic() < deadline:
            time.sleep(0)
        agent.terminate()
    assert has_begun
    work.assert_nothing_is_left()
