"""One run: prepare the hosts, place the ranks, and try again as often as the user allows."""

import asyncio
import signal
import time
from typing import Any

from msgspec.structs import replace

from torchcrew.cluster.layout import HostResources, rank_counts
from torchcrew.errors import UsageError
from torchcrew.hub.attempt import Attempt
from torchcrew.hub.membership import Membership, Node
from torchcrew.hub.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec
from torchcrew.system.network import LOOPBACK
from torchcrew.text import signal_name

_ECHO_SECONDS = 0.5


class Run:
    def __init__(
        self,
        launch: m.Launch,
        payload: list[m.Payload],
        crew: Membership,
        audience: Subscribers,
        slots_first: bool,
    ) -> None:
        self.spec = launch.spec
        self.attempt: Attempt | None = None
        self._warm_only = launch.warm_only
        self._payload, self._crew, self._audience = payload, crew, audience
        self._slots_first = slots_first
        self._stop_signal = 0
        self._stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._refusal = ""
        self._echoes: dict[int, float] = {}

    async def execute(self, assembled: "asyncio.Future[None]") -> m.Ended:
        for number in range(self.spec.max_restarts + 1):
            prepared = await self._unless_stopped(assembled)
            if prepared is None or self._warm_only:
                await self._crew.ask(self._crew.members, lambda _: m.Finish(), 1.0)
                return m.Ended(self._stop_signal and 128 + self._stop_signal)
            attempt = self.attempt = self._start(*prepared, number)
            report = await attempt.supervise()
            self.attempt = None
            if self._refusal:
                raise UsageError(self._refusal)
            if report:
                self._audience.tell(m.Failed(replace(report, attempt=number)))
            preempted = any(ending.preempted for ending in attempt.endings.values())
            if self._stop_signal:
                return m.Ended(128 + self._stop_signal)
            if report is None:
                return m.Ended(0, preempted)
            if number == self.spec.max_restarts or any(each.lost for each in self._crew.members):
                break
            self._audience.tell(
                m.Notice(
                    NoticeCode.RESTART, {"number": number + 1, "limit": self.spec.max_restarts}
                )
            )
        assert report
        return m.Ended(report.status)

    def stop(self, number: int, *, at_once: bool = False) -> None:
        self._stop_signal = self._stop_signal or number
        if not self._stopped.done():
            self._stopped.set_result(None)
        if self.attempt:
            self.attempt.stop(number, at_once=at_once)

    def forward(self, number: int, *, echo: bool = False) -> None:
        """An `echo` comes from the scheduler, which may have signalled each of our processes."""
        now = time.monotonic()
        if echo and now - self._echoes.get(number, -_ECHO_SECONDS) < _ECHO_SECONDS:
            return
        self._echoes[number] = now
        if self.attempt:
            self._crew.broadcast(self.attempt.members, m.Signal(number))
        else:
            self._audience.tell(m.Notice(NoticeCode.EARLY_SIGNAL, {"signal": signal_name(number)}))

    def quit(self) -> None:
        """After --post-mortem, the failed ranks go on to die, so that the usual report follows."""
        prompts = self._audience.prompts.values()
        if self.attempt and prompts and all(each.kind == "post_mortem" for each in prompts):
            for rank in self._audience.prompts:
                self.attempt.member_of(rank).send(m.DebugLine(rank, "continue"))
        else:
            self._audience.tell(m.Notice(NoticeCode.QUIT_FROM_DEBUGGER))
            self.stop(signal.SIGINT, at_once=True)

    def on_agent(self, message: m.Message) -> None:
        match message:
            case m.Output():
                self._audience.tell(message)
            case m.Notice():
                self._audience.tell_once(message)
            case m.Result() | m.InputTaken() if self._audience.client:
                self._audience.client.send(message)
            case m.Refusal():
                self._refusal = self._refusal or str(message.error.exception())
                self.stop(signal.SIGTERM, at_once=True)
            case _ if self.attempt:
                self.attempt.on_message(message)

    def on_client(self, message: m.Message) -> None:
        if isinstance(message, m.Signal):
            if message.stop:
                self.stop(message.number, at_once=message.at_once)
            else:
                self.forward(message.number)
        elif self.attempt and isinstance(message, m.Resize):
            self._crew.broadcast(self.attempt.members, message)
        elif self.attempt:
            self.attempt.member_of(getattr(message, "rank", 0)).send(message)

    async def _unless_stopped(
        self, assembled: "asyncio.Future[None]"
    ) -> tuple[list[Node], list[m.Prepared]] | None:
        preparing = asyncio.ensure_future(self._prepare(assembled))
        either: list[asyncio.Future[Any]] = [preparing, self._stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._stop_signal:
            preparing.cancel()
            return None
        return preparing.result()

    async def _prepare(
        self, assembled: "asyncio.Future[None]"
    ) -> tuple[list[Node], list[m.Prepared]]:
        await asyncio.shield(assembled)
        layout, everyone = self.spec.layout, self._crew.members
        if (layout.hosts or 0) > len(everyone):
            raise UsageError(
                f"--nnodes {layout.hosts} is more than the {len(everyone)} host(s) of this job; "
                "lower it, or reserve more"
            )
        members = everyone[: layout.hosts][: layout.total]
        for piece in self._payload:
            self._crew.broadcast(members, piece)
        prepare = m.Prepare(self.spec, len(members) == 1, first=False, run=not self._warm_only)
        first = replace(prepare, first=not self._warm_only)
        answers = await self._crew.demand(
            members, lambda member: first if member is members[0] else prepare
        )
        return members, [answer for answer in answers if isinstance(answer, m.Prepared)]

    def _start(self, members: list[Node], answers: list[m.Prepared], number: int) -> Attempt:
        offers = [
            HostResources(member.name, member.slots, each.accelerator, each.accelerators, each.cpus)
            for member, each in zip(members, answers, strict=True)
        ]
        counts = rank_counts(self.spec.layout, offers, slots_first=self._slots_first)
        placed = list(zip(members, counts, strict=True))
        attempt = Attempt(self.spec, self._crew, placed, self._audience)
        names = [member.name for member in members]
        self._audience.tell(m.Started(replace(self.spec, env={}), counts, names, number))
        attempt.start(_master_address(self.spec, members, answers[0]), answers[0].port, number)
        for member in members:
            if member.lost:
                attempt.on_lost(member)
        return attempt


def _master_address(spec: RunSpec, members: list[Node], first: m.Prepared) -> str:
    """An address of the first host that is known to work, since its name may not resolve."""
    if spec.master_addr or len(members) == 1:
        return spec.master_addr or LOOPBACK
    if first.address:
        return first.address
    join = members[0].join
    if join.address and join.address != join.hub_address:
        return join.address
    # The hub is on the first host, so the others have just reached that host.
    others = (each.join for each in members[1:] if each.join.address != each.join.hub_address)
    return next((each.hub_address for each in others), join.address or members[0].name)
