"""The hub's port for agents on other hosts."""

import asyncio
import ssl
import tracemalloc

from torchcrew.hub.main import _listen
from torchcrew.protocol import messages as m
from torchcrew.protocol.keys import make_keys, tls_context
from torchcrew.protocol.link import Link


class Echo:
    """In the place of a hub's server, it returns each message to its sender."""

    def accept(self, *, remote):
        link = Link(m.Input)
        link.on_message = link.send
        return link


async def echoed(port, context, data):
    link, answer = Link(m.Input), asyncio.get_running_loop().create_future()
    link.on_message, link.on_close = answer.set_result, answer.set_result
    await asyncio.get_running_loop().create_connection(lambda: link, "127.0.0.1", port, ssl=context)
    link.send(m.Input(data))
    await asyncio.wait_for(answer, 60)
    link.close()
    await asyncio.sleep(0.1)
    return answer.result()


def test_a_large_message_passes_and_only_with_the_key_of_the_job():
    async def converse():
        keys, data = make_keys(), bytes(range(256)) * 8192
        port = await _listen(Echo(), keys, findable=False)
        assert await echoed(port, tls_context(keys, server=False), data) == m.Input(data)
        keyless = ssl.create_default_context(cadata=keys.certificate)
        keyless.check_hostname, keyless.verify_flags = False, ssl.VERIFY_DEFAULT
        assert (await echoed(port, keyless, b"x")).kind == "hung_up"

    asyncio.run(converse())


def test_a_connection_takes_little_memory():
    async def bytes_for_each(count):
        port = await _listen(Echo(), make_keys(), findable=False)
        tracemalloc.start()
        try:
            streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(count)]
            await asyncio.sleep(0.2)
            used, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        for _, writer in streams:
            writer.close()
        await asyncio.sleep(0.1)
        return used / count

    assert asyncio.run(bytes_for_each(50)) < 100_000
