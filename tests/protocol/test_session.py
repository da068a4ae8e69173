"""A session loses and repeats no message, whatever happens to its connections."""

import asyncio
import random
import socket
import time

import pytest

from torchcrew.protocol import messages as m
from torchcrew.protocol import session as sessions
from torchcrew.protocol.link import Link


@pytest.fixture(autouse=True)
def short_ticks(monkeypatch):
    monkeypatch.setattr(sessions, "TICK", 0.02)


async def connect(ends):
    sockets = socket.socketpair()
    for session, sock in zip(ends, sockets, strict=True):
        await asyncio.get_running_loop().create_connection(lambda: Attached(session), sock=sock)  # noqa: B023


class Attached(Link):
    def __init__(self, session):
        super().__init__(m.Input)
        self.session = session

    def connection_made(self, transport):
        super().connection_made(transport)
        self.session.attach(self)


def test_messages_arrive_once_and_in_order_across_broken_connections():
    async def converse(seed):
        chance, ends = random.Random(seed), [sessions.Session(m.Input) for _ in range(2)]
        sent, received = [[], []], [[], []]
        for index, session in enumerate(ends):
            session.on_message = received[1 - index].append
        for number in range(600):
            index = chance.randrange(2)
            sent[index].append(m.Input(b"%d" % number * chance.choice([1, 20000])))
            ends[index].send(sent[index][-1])
            if chance.random() < 0.03 and ends[index].link:
                ends[index].link.transport.abort()
            elif chance.random() < 0.05:
                await connect(ends)
            elif chance.random() < 0.3:
                await asyncio.sleep(0)
        await connect(ends)
        while sum(map(len, received)) < 600:
            await asyncio.sleep(0.01)
        assert received == sent
        for session in ends:
            session.close()
        await asyncio.sleep(0.01)

    for seed in range(5):
        asyncio.run(asyncio.wait_for(converse(seed), 60))


def test_silence_is_counted_so_a_job_that_is_suspended_as_a_whole_loses_no_peer():
    async def watch():
        ends, counts = [sessions.Session(m.Input) for _ in range(2)], []
        ends[0].on_tick = lambda: counts.append(ends[0].silence)
        await connect(ends)
        time.sleep(0.5)
        while len(counts) < 10:
            await asyncio.sleep(0.02)
        assert max(counts) < sessions.DOUBT
        ends[1].link.transport.write = lambda data: None
        while not ends[0].is_in_doubt:
            await asyncio.sleep(0.02)
        for session in ends:
            session.close()
        await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(watch(), 60))
