"""Scripts that fail or hang, and the report that a launch prints of them."""

import socket
import textwrap
from pathlib import Path

import pytest

FAULTY = Path(__file__).with_name("faulty.py")
HOST = socket.gethostname()
WAYS = pytest.mark.parametrize(
    "way", [[], pytest.param(["--no-fork"], marks=pytest.mark.integration)], ids=["fork", "exec"]
)


def script(place, body):
    """`body` runs after the ranks have joined, with `rank` and `reduce()` at hand."""
    start = (
        "import atexit, os, signal, sys, threading, time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo'); rank = dist.get_rank()\n"
        "def reduce(**options): dist.all_reduce(torch.ones(4), **options)\n"
        "reduce()\n"
    )
    return place.write("job.py", start + textwrap.dedent(body).lstrip("\n")).name


def report(done):
    """The lines from the headline on."""
    assert done.stderr.count("Root cause") == 1, done.stderr
    return done.stderr[done.stderr.index("Root cause") :].splitlines()
