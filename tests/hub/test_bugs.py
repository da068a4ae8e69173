"""An unexpected exception in the hub's process ends the launch with its traceback."""

import pytest

# Each place is reached in another way: in a task, from a link, from a timer, and from a reader.
PLACES = [
    "agent.agent:Agent._prepare",
    "agent.agent:Agent._start",
    "hub.state.attempt:AttemptState._stop_ranks",
    "agent.streams:OutputCredit.pass_on",
]
BREAK = """
import importlib, sys
if "torchcrew.hub.main" in " ".join(sys.orig_argv):
    module, name = {place!r}.split(":")
    owner, method = name.split(".")
    owner = getattr(importlib.import_module("torchcrew." + module), owner)
    def broken(*args, **options):
        raise AttributeError("on purpose")
    async def broken_later(*args):
        broken()
    setattr(owner, method, broken_later if method == "_prepare" else broken)
"""


@pytest.mark.parametrize("place", PLACES)
def test_a_bug_ends_the_launch_and_leaves_nothing(work, place):
    work.write("site/sitecustomize.py", BREAK.format(place=place))
    script = "echo up; [ $RANK = 0 ] && sleep 600"
    done = work.run("launch", "-n2", "sh", "-c", script, env={"PYTHONPATH": "site"}, status=1)
    assert done.stderr.startswith("torchcrew: a bug in torchcrew's hub:\nTraceback")
    assert done.stderr.endswith("AttributeError: on purpose\n")
    work.assert_nothing_is_left()
