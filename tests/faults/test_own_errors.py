"""A script's own error is told from a failed communication by what raised it, not by its words."""

import pytest

from tests.faults.scripts import HOST, report, script

GLOO = "[gloo/transport/tcp/pair.cc:553] Connection closed by peer"
OWN_ERRORS = {
    "a timeout": 'raise RuntimeError("Timed out waiting for the data server")',
    "torch's very words": f"raise RuntimeError({GLOO!r})",
    "torch's type": 'raise dist.DistStoreError("wait timeout after 5ms")',
    "our type's name": "class PeerLost(RuntimeError): pass\nraise PeerLost('lost its connection')",
    "a socket": "import socket\na, b = socket.socketpair()\na.settimeout(0.01)\na.recv(1)",
    "a client library": (
        "import http.client, socket\nserver = socket.create_server(('127.0.0.1', 0))\n"
        "client = http.client.HTTPConnection(*server.getsockname(), timeout=0.01)\n"
        "client.request('GET', '/')\nclient.getresponse()"
    ),
    "chained": (
        f"try: raise RuntimeError({GLOO!r})\n"
        "except RuntimeError as error: raise ValueError('no data') from error"
    ),
    "raised again by a future": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        f"def fail(): raise RuntimeError({GLOO!r})\n"
        "ThreadPoolExecutor().submit(fail).result()"
    ),
    "raised again by a loader": (
        f"def fail(_): raise RuntimeError({GLOO!r})\n"
        "options = dict(num_workers=1, collate_fn=fail, multiprocessing_context='fork')\n"
        "list(torch.utils.data.DataLoader([0], **options))"
    ),
    "raised by torch for the script": f"torch._check(False, lambda: {GLOO!r})",
    "raised natively": "torch._assert_async(torch.zeros(1), 'Timed out waiting for the data')",
}
# Rank 0 has ended by then, so it would be blamed if rank 1 were taken for a victim.
AFTER_RANK_ZERO = "if rank == 0: sys.exit()\ntime.sleep(0.3)\n"


@pytest.mark.parametrize("code", OWN_ERRORS.values(), ids=OWN_ERRORS)
def test_the_rank_that_raised_is_blamed(warm, code):
    lines = report(warm.run("run", script(warm, AFTER_RANK_ZERO + code), status=1))
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} raised ")


@pytest.mark.parametrize(
    "handler",
    [
        "raise",
        "raise error",
        "raise ValueError('step failed') from error",
        "raise ValueError('step failed') from None",
        "sys.exit(1)",
    ],
)
def test_a_failed_collective_makes_a_victim_however_it_is_passed_on(warm, handler):
    body = f"{AFTER_RANK_ZERO}try: reduce()\nexcept RuntimeError as error: {handler}"
    lines = report(warm.run("run", script(warm, body), status=1))
    assert lines[0].startswith(f"Root cause: rank 0 on {HOST} exited with status 0 while")
    assert any(line.startswith("Rank 1 ") and "Error" in line for line in lines)


def test_an_error_is_not_hidden_by_a_collective_that_fails_in_its_clean_up(warm):
    body = f"{AFTER_RANK_ZERO}try: raise ValueError('bad batch')\nfinally: dist.barrier()"
    lines = report(warm.run("run", script(warm, body), status=1))
    assert lines[0].startswith(
        f"Root cause: rank 1 on {HOST} (likely) raised ValueError: bad batch"
    )


@pytest.mark.parametrize(
    ("code", "culprit"),
    [(OWN_ERRORS["torch's very words"], 1), ("reduce()", 0)],
    ids=["own", "gloo"],
)
def test_the_same_for_a_program_whose_traceback_is_all_that_we_see(warm, code, culprit):
    job = script(warm, "if rank == 0: os._exit(0)\ntime.sleep(0.3)\n" + code)
    lines = report(warm.run("run", "env", "python", job, status=1))
    assert lines[0].startswith(f"Root cause: rank {culprit} on {HOST} ")
