"""No command waits for ever on a silent hub, and no call fills a hub's memory."""

import re
import signal
import socket
import sys

import pytest

from tests.client.workplace import hub
from torchcrew.protocol import channel
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HubLost, HubSilent

pytestmark = pytest.mark.linux

MOVING = "import time\nprint('training')\nwhile True: time.sleep(0.05)"
LARGE_CALL = """
import random, psutil, torchcrew as tc

@tc.parallelize(2, all_results=True)
def reverse(data):
    return data[::-1]

if __name__ == "__main__":
    (hub,) = reverse(b"") and psutil.Process().children()
    print(open(f"/proc/{hub.pid}/status").read())
    data = random.Random(0).randbytes(150_000_000)
    assert reverse(data) == [data[::-1]] * 2
    print(open(f"/proc/{hub.pid}/status").read())
"""


def test_a_second_ctrl_c_ends_a_launch_whose_hub_is_silent(work):
    run = work.start("launch", "--no-fork", work.write("job.py", MOVING))
    run.expect("training")
    hub(work).suspend()
    run.process.send_signal(signal.SIGINT)
    run.expect("Ctrl-C kills them now")
    run.process.send_signal(signal.SIGINT)
    assert run.wait() == 1
    assert "it has been silent for" in run.err
    work.assert_nothing_is_left()


@pytest.mark.integration
def test_every_command_gives_up_a_hub_that_falls_silent(work):
    work.run("serve", "--no-fork")
    commands = [work.start("run", work.write("job.py", MOVING))]
    commands[0].expect("training")
    commands.append(work.start("logs", "--follow"))
    commands[1].expect("training")
    hub(work).suspend()
    commands.append(work.start("run", "job.py"))
    assert [each.wait() for each in commands] == [1, 1, 1]
    assert all(re.search("silent|does not answer", each.err) for each in commands)


def test_a_hub_that_is_only_held_up_gets_longer(work, monkeypatch):
    monkeypatch.setattr(channel, "HUB_SILENCE", 0.1)
    held_up = work.start("-c", "input()", program=[sys.executable], stdin=-1)
    ours, theirs = socket.socketpair()
    with ours, theirs, held_up.process.stdin:
        link = channel.HubChannel(ours, held_up.pid)
        assert link.receive(0.6) is None
        held_up.process.send_signal(signal.SIGSTOP)
        with pytest.raises(HubSilent):
            link.receive(60)
        with pytest.raises(HubLost):
            link.send(m.Input(bytes(10_000_000)))


@pytest.mark.integration
def test_a_large_call_passes_through_a_small_hub(work):
    done = work.execute([sys.executable, work.write("call.py", LARGE_CALL)], timeout=300)
    assert done.returncode == 0, done.stderr
    before, after = map(int, re.findall(r"VmHWM:\s*(\d+) kB", done.stdout))
    assert after - before < 100_000


@pytest.mark.long
def test_a_template_that_does_not_answer_fails_the_run_and_is_replaced(work):
    shorter = "from torchcrew.agent import template\ntemplate._ANSWER_SECONDS = 4\n"
    env = {"PYTHONPATH": work.write("site/sitecustomize.py", shorter).parent}
    work.run("serve", "--no-fork", "python", "-c", "pass", env=env)
    (template,) = [each for each in work.processes() if each.name() == "torchcrew-tmpl"]
    template.suspend()
    assert "template process did not answer for 4 s" in work.run("run", status=1).stderr
    work.run("run")
