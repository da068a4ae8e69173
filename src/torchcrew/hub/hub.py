"""The hub: it owns a job's state, and answers its clients."""

import asyncio
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Coroutine
from typing import Any

from torchcrew.errors import TorchcrewError
from torchcrew.hub.membership import Membership, Node
from torchcrew.hub.run import Run
from torchcrew.hub.subscribers import Subscribers
from torchcrew.hub.sync import Sync
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import BadUsage, Failure, as_bug, as_error
from torchcrew.protocol.link import Link
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import HubConfig
from torchcrew.text import signal_name

_CREATOR_SECONDS = 60  # Whoever serves a batch job learns only by polling that it has started.


class Hub:
    def __init__(self, config: HubConfig, crew: Membership) -> None:
        self.config, self.crew = config, crew
        loop = asyncio.get_running_loop()
        self.assembled: asyncio.Future[None] = loop.create_future()
        self.ending: asyncio.Future[str] = loop.create_future()  # Why the job ends.
        self.links: set[Link] = set()
        self._audience = Subscribers(keep=config.served)
        self._sync = Sync(crew)
        self._run: Run | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._runs = 0
        self._has_been_used = False
        self._last_status: int | None = None
        self._last_used = time.monotonic()
        crew.on_message, crew.on_lost = self._on_agent, self._on_lost

    def welcome(self, link: Link, *, owner: bool = False, remote: bool = False) -> None:
        """An owner's departure ends the job."""
        payload: list[m.Payload] = []
        self.links.add(link)

        def on_close(_: object) -> None:
            self.links.discard(link)
            self._audience.forget(link)
            if self._run and (owner or link is self._audience.client):
                self._run.stop(signal.SIGHUP, at_once=True)
            if owner:
                self.end("")

        link.on_message = lambda message: self._on_client(link, payload, message)
        link.on_close = on_close
        if remote or self.config.batch:
            link.keep_alive(listen=False)

    def end(self, reason: str) -> None:
        if not self.ending.done():
            self.ending.set_result(reason)

    def say(self, notice: m.Notice) -> None:
        self._audience.tell(notice)

    def on_signal(self, number: int, stop: bool) -> None:
        if not stop:
            if self._run:
                self._run.forward(number, echo=True)
            return
        if self._run:
            elsewhere = self.config.served or self.config.starter  # Or its client had it too.
            if elsewhere and not self.ending.done():
                self.say(m.Notice(NoticeCode.JOB_SIGNALLED, {"signal": signal_name(number)}))
            self._run.stop(number)
        self.end(f"it received {signal_name(number)}")

    async def live(self) -> str:
        """Returns why the job ends, once its last run is over."""
        timeout = self.config.idle_timeout
        while not self.ending.done():
            idle = 0.0 if self._run else time.monotonic() - self._last_used
            awaited = not self._has_been_used and idle < _CREATOR_SECONDS
            if timeout and idle >= timeout and self.assembled.done() and not awaited:
                self.end(f"it was idle for {timeout:g} s")
            await asyncio.wait([self.ending], timeout=timeout and max(0.1, timeout - idle))
        if self._run:
            await asyncio.wait(self._tasks)
        return self.ending.result()

    def _on_client(self, link: Link, payload: list[m.Payload], message: m.Message) -> None:
        match message:
            case m.Payload():
                payload.append(message)
            case m.Launch():
                self._launch(link, message, payload.copy())
                payload.clear()
            case m.GetStatus():
                link.send(self._status())
            case m.GetStacks():
                self._reply(link, self._stacks())
            case m.GetLogs():
                self._audience.replay(link)
                if message.follow and self._run:
                    self._audience.followers.add(link)
                else:
                    link.send(m.Done())
            case m.Attach():
                self._audience.debuggers.add(link)
                for prompt in self._audience.prompts.values():
                    link.send(prompt)
                link.send(m.Done())
            case m.DebugLine() if self._run and message.rank in self._audience.prompts:
                self._audience.askers[message.rank] = link
                self._run.on_client(message)
            case m.Quit() if self._run:
                self._run.quit()
            case m.Shutdown():
                if self._run:
                    self._audience.tell(m.Notice(NoticeCode.JOB_STOPPING))
                    self._run.stop(signal.SIGTERM)
                self.end("it was stopped")
            case m.FileList():
                link.send(self._busy() if self._run else self._sync.wanted(message))
            case m.FileChunk():
                self._sync.pass_on(message)
            case m.Commit():
                self._last_used = time.monotonic()
                self._reply(link, self._sync.commit())
            case m.Signal() | m.Written() | m.Input() | m.Resize():
                if self._run and link is self._audience.client:
                    self._run.on_client(message)

    def _on_agent(self, message: m.Message) -> None:
        if isinstance(message, m.Signal):
            self.on_signal(message.number, message.stop)
        elif self._run:
            self._run.on_agent(message)

    def _on_lost(self, member: Node) -> None:
        if self._run and self._run.attempt:
            self._run.attempt.on_lost(member)
        if self.assembled.done():
            self.end(f"{member.name} was lost, since {member.lost}")

    def _busy(self) -> m.Refusal:
        return m.Refusal(
            BadUsage(
                f"the job is busy running {self._status().command}; "
                "wait for it, interrupt it, or follow it with torchcrew logs --follow",
            )
        )

    def _launch(self, link: Link, launch: m.Launch, payload: list[m.Payload]) -> None:
        if link.closed:  # While it waited below.
            return
        if self.ending.done():
            link.send(m.Refusal(Failure(f"the job is ending: {self.ending.result()}")))
        elif self._run and self._audience.client and self._audience.client.closed:
            # That run's client was killed, and its ranks are being cleared away.
            asyncio.get_running_loop().call_later(0.02, self._launch, link, launch, payload)
        elif self._run:
            link.send(self._busy())
        else:
            if link.pings:  # So that the client watches for our silence from the start.
                link.send(m.Ping())
            self._has_been_used = True
            self._audience.begin(link)
            self._run = Run(launch, payload, self.crew, self._audience, self.config.slots_first)
            self._runs += not launch.warm_only
            self._reply(link, self._conduct(self._run, launch.warm_only))

    async def _conduct(self, run: Run, warm_only: bool) -> m.Ended:
        outcome, client = m.Ended(1), self._audience.client
        try:
            outcome = await run.execute(self.assembled)
            return outcome
        except TorchcrewError:
            await self.crew.ask(self.crew.members, lambda _: m.Finish(), 1.0)
            raise
        finally:
            self._run = self._audience.client = None
            self._last_used = time.monotonic()
            self._last_status = None if warm_only else outcome.status
            for follower in self._audience.followers:
                follower.send(m.Done())
            self._audience.followers.clear()
            for debugger in self._audience.debuggers - {client}:
                debugger.send(outcome)
            self._audience.debuggers.clear()

    def _reply(self, link: Link, work: Coroutine[Any, Any, m.Message]) -> None:
        async def respond() -> None:
            try:
                link.send(await work)
            except TorchcrewError as error:
                link.send(m.Refusal(as_error(error)))
            except Exception as error:  # noqa: BLE001 - Its state is unknown now, so the job ends.
                traceback.print_exc(file=sys.stderr)
                link.send(m.Refusal(as_bug(error, "hub")))
                self.end("of a bug in torchcrew")

        task = asyncio.ensure_future(respond())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _stacks(self) -> m.Stacks:
        attempt = self._run and self._run.attempt
        return m.Stacks(await attempt.look() if attempt else [])

    def _status(self) -> m.Status:
        status = m.Status(
            name=self.config.name,
            state="ready" if self.assembled.done() else "starting",
            hosts=[member.name for member in self.crew.members],
            mirrored=bool(self._sync.mirrors),
            runs=self._runs,
            paused=sorted(self._audience.prompts),
            last_status=self._last_status,
        )
        if self._run:
            command, attempt = self._run.spec.command, self._run.attempt
            status.state = "running" if attempt else "starting"
            status.world_size = attempt.world_size if attempt else 0
            words = [command.target or "@parallelize", *command.args[command.kind == "call" :]]
            status.command = shlex.join(words)[:200]
        return status
