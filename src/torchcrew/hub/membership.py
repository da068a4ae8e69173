"""A job's agents: admitting them, asking them, and noticing when one is lost."""

import asyncio
import itertools
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from torchcrew import __version__
from torchcrew.cluster.hosts import Host
from torchcrew.errors import TorchcrewError
from torchcrew.protocol import messages as m
from torchcrew.protocol.frames import encode
from torchcrew.protocol.link import Link
from torchcrew.text import some


class Node:
    def __init__(self, host: Host) -> None:
        self.name = host.name.rpartition("@")[2]
        self.slots = host.slots
        self.link: Link | None = None
        self.join = m.Join(0, "")
        self.mirrored = False
        self.lost = ""
        self.answers: dict[int, asyncio.Future[m.Answer | None]] = {}

    def send(self, message: m.Message | bytes) -> None:
        if self.link:
            self.link.send(message)


class Membership:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self.members = [Node(host) for host in hosts]
        self.on_message: Callable[[m.Message], None] = lambda message: None
        self.on_lost: Callable[[Node], None] = lambda member: None
        self.complete: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._absent = len(hosts)
        self._tokens = itertools.count(1)

    def admit(self, link: Link, join: m.Join, *, remote: bool = True) -> None:
        if not 0 <= join.index < len(self.members) or self.members[join.index].link:
            link.close()
            self.give_up("two agents claim the same host; check the host list and the starter")
            return
        member = self.members[join.index]
        if join.version != __version__:
            self.give_up(
                f"{member.name} has torchcrew {join.version}, and this host has {__version__}; "
                "install the same version on all hosts"
            )
        member.link, member.join = link, join
        link.parser.expect(m.AgentToHub)
        link.on_message = lambda message: self._dispatch(member, message)
        link.on_close = lambda reason: self._lose(member, str(reason))
        if remote:
            link.keep_alive()
        self._absent -= 1
        if not self._absent and not self.complete.done():
            self.complete.set_result(None)

    def give_up(self, reason: str | TorchcrewError) -> None:
        """While they are still gathering. Later, a lost agent speaks for itself."""
        if not self.complete.done():
            self.complete.set_exception(
                TorchcrewError(reason) if isinstance(reason, str) else reason
            )

    def broadcast(self, members: Sequence[Node], message: m.Message) -> None:
        frame = encode(message)
        for member in members:
            member.send(frame)

    async def ask(
        self,
        members: Sequence[Node],
        question: Callable[[Node], m.Question],
        timeout: float | None = None,
    ) -> list[m.Answer | None]:
        """Each one's answer, or None from one that is lost or too late."""
        token, loop = next(self._tokens), asyncio.get_running_loop()
        futures: list[asyncio.Future[m.Answer | None]] = [loop.create_future() for _ in members]
        for member, future in zip(members, futures, strict=True):
            if member.lost:
                future.set_result(None)
            else:
                member.answers[token] = future
                member.send(replace(question(member), token=token))
        try:
            if futures:
                await asyncio.wait(futures, timeout=timeout)
        finally:
            for member in members:
                member.answers.pop(token, None)
        return [future.result() if future.done() else None for future in futures]

    async def demand(
        self, members: Sequence[Node], question: Callable[[Node], m.Question]
    ) -> list[m.Answer]:
        """Like `ask`, but raises unless all succeed, naming the hosts if there are several."""
        answers = await self.ask(members, question)
        for member, answer in zip(members, answers, strict=True):
            if answer is None:
                raise TorchcrewError(f"{member.name} was lost: {member.lost}")
            if isinstance(answer, m.Refusal):
                pairs = zip(members, answers, strict=True)
                alike = [each.name for each, other in pairs if other == answer]
                where = f"on {some(alike)}: " if member.join.address or members[1:] else ""
                error = answer.error.exception()
                raise type(error)(f"{where}{error}")
        return [answer for answer in answers if answer]

    def dismiss(self) -> None:
        for member in self.members:
            if member.link:
                member.link.close()

    def _dispatch(self, member: Node, message: m.Message) -> None:
        if not isinstance(message, m.Answer) or not message.token:
            self.on_message(message)
        elif future := member.answers.pop(message.token, None):
            future.set_result(message)

    def _lose(self, member: Node, reason: str) -> None:
        member.lost = reason
        while member.answers:
            member.answers.popitem()[1].set_result(None)
        self.give_up(f"{member.name} was lost while the others were starting: {reason}")
        self.on_lost(member)
