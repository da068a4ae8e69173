"""When a link gives up its peer."""

import asyncio
import socket
import time

import pytest

from torchcrew.protocol import link as links
from torchcrew.protocol import messages as m


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(links, "PING_INTERVAL", 0.02)
    monkeypatch.setattr(links, "SILENCE", 0.2)


def losses(*, both_ping, suspension=0.0):
    async def watch():
        reasons = []
        ours, theirs = [await links.Link(m.HubToAgent).attach(end) for end in socket.socketpair()]
        ours.on_close = reasons.append
        for link in (ours, theirs) if both_ping else (ours,):
            link.keep_alive()
        for _ in range(30):
            await asyncio.sleep(0.02)
        time.sleep(suspension)
        for _ in range(30):
            await asyncio.sleep(0.02)
        ours.close()
        theirs.close()
        return reasons

    return asyncio.run(watch())


def test_a_silent_peer_is_lost():
    [reason] = losses(both_ping=False)
    assert reason.kind == "silent" and "has been silent" in str(reason)


def test_a_job_that_is_suspended_as_a_whole_loses_no_peer():
    assert losses(both_ping=True, suspension=0.5) == []
