"""A job's whole state, and the one function that changes it.

`HubState.step` hands an event to the part that it concerns, which notes what has happened. Then
each part advances as far as it now can. What spans several events, such as a run, is a generator
that yields while it waits. No step takes longer with more hosts, unless a phase ends or something
must go to all of them.
"""

import shlex
import signal

from torchcrew.diagnosis.overview import Overview
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.hub.state import events
from torchcrew.hub.state.departures import Departures
from torchcrew.hub.state.events import Connection, Context, Steps
from torchcrew.hub.state.launchers import Launchers
from torchcrew.hub.state.membership import Membership, Node, NodeState
from torchcrew.hub.state.outages import Outages
from torchcrew.hub.state.run import JobParts, RunState
from torchcrew.hub.state.startup import Startup
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.hub.state.sync import Sync
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import bug_in
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import HubConfig, SetupChanges, unpack
from torchcrew.text import signal_name

CREATOR_SECONDS = 60  # Whoever serves a batch job learns only by polling that it has started.
LINGER_SECONDS = 10  # For the creator of a job that could not start to come and learn why.
BUG = "of a bug in torchcrew"


class HubState:
    """One job, from the start of its hub. If it has an `owner`, it ends with that connection."""

    def __init__(
        self, config: HubConfig, setup: SetupChanges, owner: Connection | None, now: float
    ) -> None:
        self.run: RunState | None = None
        self._config, self._owner = config, owner
        context = self._context = Context(now)
        membership = self._membership = Membership(context, config.hosts)
        subscribers = self._subscribers = Subscribers(context)
        self._startup = Startup(context, config, setup, membership, subscribers)
        self._parts = JobParts(context, membership, subscribers, self._startup, config)
        self._outages = Outages(membership, subscribers)
        self._launchers = Launchers(context, membership, subscribers)
        self._departures = Departures(config, membership, self._dismiss)
        self._sync = Sync(membership)
        self._queued: dict[Connection, m.RunRequest] = {}
        self._replies: list[Steps[None]] = []  # To clients, once the agents have answered.
        self._launches = self._runs = 0  # A launch that only warms the templates is no run.
        self._record_id = ""
        self._last_status: int | None = None
        self._last_used = now
        self._ending: str | None = None  # Why the job is to end, once its run has.
        self._has_ended = False

    @property
    def wake_at(self) -> float:
        """When the next Tick is due, if no other event comes first. It may be infinite."""
        return self._context.wake_at

    def step(self, event: events.Event, now: float) -> list[events.Effect]:
        """What must be done about an event. `now` is by a clock that never goes back."""
        self._context.begin(now)
        self._handle(event)
        self._advance()
        return self._context.effects

    def _handle(self, event: events.Event) -> None:
        match event:
            case events.FromAgent():
                self._on_agent(event.connection, event.message)
            case events.FromClient():
                self._on_client(event.connection, event.message)
            case events.Disconnected():
                self._on_disconnected(event)
            case events.Silent():
                self._on_silent(event.connection, event.seconds)
            case events.Congested():
                self._subscribers.on_congested(event.connection)
            case m.Signal():
                self._on_signal(event.number, stop=event.stop)
            case events.StarterOutput() | events.StarterFailed() | events.NoStarter():
                self._startup.on_starter(event)
            case events.SchedulerEnding():
                if self.run and self.run.attempt:
                    self.run.attempt.has_deadline = False
            case events.Tick():
                pass

    def _advance(self) -> None:
        self._startup.advance()
        self._advance_run()
        if self._ending is None and self._departures.let_go(self.run):
            self._advance_run()
        self._subscribers.advance()
        self._replies = [reply for reply in self._replies if not events.advance(reply)]
        self._keep_deadlines()
        if self._ending is not None and not self.run and not self._has_ended:
            self._has_ended = True
            self._context.effects.append(events.End(self._ending))

    def _end(self, reason: str) -> None:
        if self._ending is None:
            self._ending = reason

    def _keep_deadlines(self) -> None:
        config, startup = self._config, self._startup
        if startup.ended_at is None:
            return
        linger_until = startup.ended_at + LINGER_SECONDS
        if startup.error and config.served and self._context.reached(linger_until):
            self._end(f"it could not start: {startup.error}")
        if config.idle_timeout and not self.run:
            timeout = max(config.idle_timeout, 0 if self._launches else CREATOR_SECONDS)
            if self._context.reached(self._last_used + timeout):
                self._end(f"it was idle for {config.idle_timeout:g} s")

    # Agents.

    def _on_agent(self, connection: Connection, message: m.AgentToHub) -> None:
        node = self._membership.node_on(connection)
        if node is None:
            if isinstance(message, m.Join):
                self._on_join(connection, message)
            return
        match message:
            case m.FromAttempt():
                if self.run and message.id == self.run.id:
                    self.run.on_agent(message.event)
            case m.Configured() | m.Prepared() | m.Snapshots() | m.Usage() | m.Done() | m.Refusal():
                self._membership.on_answer(node, message)
            case m.Signal(stop=True):
                self._on_stopped(node, message)
            case m.Signal():
                self._on_signal(message.number, stop=False)
            case m.Attach() | m.DebugLine() | m.Quit():
                self._on_client(connection, message)
            case m.Crashed():
                self._on_crash(node, message.traceback)
            case m.Join():
                pass  # It has joined already.

    def _on_join(self, connection: Connection, join: m.Join) -> None:
        is_late = bool(self.run and self.run.selection.has_begun)
        holder = self._membership.place_of(join)
        if self._launchers.turns_away(connection, join, is_late=is_late):
            return
        if holder and holder.state is NodeState.ACTIVE and holder.silence:
            self._drop(holder, "its connection closed")
        if self._config.rendezvous and join.launcher and self._ending is None:
            self._launchers.admit(connection, join)
        elif self._config.rendezvous or join.launcher:
            self._context.effects.append(events.Close(connection))
        elif self._startup.is_waiting():
            self._startup.on_join(connection, join)
        else:
            self._startup.on_late_join(connection, join)

    def _on_stopped(self, node: Node, stop: m.Signal) -> None:
        run = self.run
        if self._startup.is_over and not self._departures.is_needed(node, run):
            if stop.at_once:
                self._dismiss(node, stop.number)
            else:
                self._departures.add(node, stop.number, run)
        elif run and node.launcher:
            if not run.is_stopping:
                self._launchers.tell_of_stop(node, stop.number)
            run.stop(stop.number, at_once=stop.at_once)
        else:
            self._on_signal(stop.number, stop=True)

    def _dismiss(self, node: Node, number: int) -> None:
        if node.launcher:
            self._context.send(node.connection, m.Ended(128 + number, left=True))
        self._drop(
            node, f"its {'launcher' if node.launcher else 'agent'} received {signal_name(number)}"
        )

    def _on_silent(self, connection: Connection, seconds: int) -> None:
        node = self._membership.node_on(connection)
        stopping = bool(self.run and self.run.is_stopping)
        if node and self._outages.on_silent(node, seconds, stopping=stopping):
            self._drop(node, f"it has been silent for {seconds} s", again=self._config.is_open)

    def _drop(self, node: Node, reason: str, *, again: bool = False) -> None:
        assert node.connection is not None
        self._context.effects.append(events.Close(node.connection, again))
        self._on_disconnected(events.Disconnected(node.connection, reason, 0.0))

    def _on_crash(self, node: Node, traceback: str) -> None:
        bug = bug_in(f"agent on {node.name}", traceback)
        if self._config.served or not self.run:  # Otherwise the run's client prints it.
            self._context.effects.append(events.Log(str(bug)))
        self._startup.fail(bug)
        if self.run:
            self.run.abort(bug)
        if not self._startup.error:
            self._end(BUG)
        self._drop(node, "it crashed")  # It then kills its ranks.

    def _on_lost(self, node: Node) -> None:
        self._outages.forget(node)
        if self.run:
            if self._config.is_open and not (self.run.uses(node) or self.run.is_stopping):
                self._subscribers.notify(NoticeCode.HOST_LOST, host=node.name, reason=node.loss)
            self.run.on_lost(node)
        if not self._startup.is_over:
            self._startup.on_lost(node)
        elif not (self._startup.error or self._config.is_open):
            self._end(f"{node.name} was lost, since {node.loss}")

    def _on_signal(self, number: int, *, stop: bool) -> None:
        """For a signal to the hub or to an agent, as a scheduler sends them."""
        name = signal_name(number)
        if self.run and stop:
            is_news = self._config.served or self._config.starter  # Or its client had it too.
            if is_news and self._ending is None:
                self._subscribers.notify(NoticeCode.JOB_SIGNALLED, signal=name)
            self.run.stop(number)
        elif self.run:
            self.run.forward(number, echo=True)
        if stop:
            self._end(f"it received {name}")

    def _on_disconnected(self, event: events.Disconnected) -> None:
        if node := self._membership.node_on(event.connection):
            self._subscribers.forget(event.connection)
            self._membership.lose(node, event.reason, event.time)
            self._on_lost(node)
        else:
            self._on_client_gone(event.connection)

    # Clients.

    def _on_client(self, client: Connection, message: m.ClientToHub) -> None:
        run, subscribers = self.run, self._subscribers
        match message:
            case m.Signal(stop=True) if client in self._queued:
                del self._queued[client]
                subscribers.forget(client)
                self._context.send(client, m.Ended(128 + message.number))
            case m.Signal() | m.Written() | m.Input() | m.Resize() | m.Payload() | m.ResultTaken():
                if run and client == subscribers.client:
                    run.on_client(message)
            case m.RunRequest():
                self._launch(client, message)
            case m.Shutdown(run_only=True):
                if run:
                    subscribers.notify(NoticeCode.RUN_STOPPING)
                    run.stop(signal.SIGTERM)
            case m.Shutdown():
                self._shut_down()
            case m.GetStatus():
                self._context.send(client, self._status())
            case m.GetSnapshots():
                self._replies.append(self._send_snapshots(client))
            case m.GetOverview():
                self._replies.append(self._send_overview(client))
            case m.GetLogs():
                subscribers.send_log(client, follow=message.follow and run is not None)
            case m.Attach():
                subscribers.attach_debugger(client)
            case m.DebugLine():
                if run and message.rank in subscribers.prompts:
                    subscribers.on_debug_line(client, message.rank)
                    run.on_client(message)
            case m.Quit():
                if run:
                    run.quit()
            case m.FileList():
                self._context.send(
                    client, self._busy() if run else self._sync.wanted(message.files)
                )
            case m.FileChunk():
                self._sync.pass_on(message)
            case m.Commit():
                self._replies.append(self._commit(client))

    def _on_client_gone(self, client: Connection) -> None:
        if self.run and client in (self._owner, self._subscribers.client):
            self.run.stop(signal.SIGHUP, at_once=True)
        if client == self._owner:
            self._end("its owner has gone")
        self._subscribers.forget(client)
        self._queued.pop(client, None)

    def _launch(self, client: Connection, launch: m.RunRequest) -> None:
        if self.run and self._subscribers.client is None and self._ending is None:
            self._queued[client] = launch  # That run has lost its client, and is being killed.
            return
        if self._ending is not None:
            self._context.send(
                client, m.Refusal(TorchcrewError(f"the job is ending: {self._ending}"))
            )
        elif self.run:
            self._context.send(client, self._busy())
        else:
            self._launches += 1
            self._runs += not launch.warm_only
            self._record_id = launch.record_id
            self._subscribers.begin_run(client)
            self.run = RunState(self._parts, self._launches, launch)

    def _advance_run(self) -> None:
        if self.run:
            self.run.follow_hosts()
        while (run := self.run) and events.advance(run.work):
            self._end_run(run)
            queued, self._queued = self._queued, {}
            for client, launch in queued.items():
                self._launch(client, launch)

    def _end_run(self, run: RunState) -> None:
        outcome = run.outcome
        status = outcome.status if isinstance(outcome, m.Ended) else 1
        self._subscribers.end_run(outcome, status, self._queued.keys())
        self.run, self._last_used = None, self._context.now
        self._last_status = None if run.warm_only else status
        if self._config.rendezvous:
            self._end("its run has ended")

    def _shut_down(self) -> None:
        if self.run:
            self._subscribers.notify(NoticeCode.JOB_STOPPING)
            self.run.stop(signal.SIGTERM)
        self._end("it was stopped")

    def _send_snapshots(self, client: Connection) -> Steps[None]:
        attempt = self.run.attempt if self.run else None
        snapshots = (yield from attempt.placement.snapshots()) if attempt else []
        self._context.send(client, m.Snapshots(snapshots))

    def _send_overview(self, client: Connection) -> Steps[None]:
        attempt = self.run.attempt if self.run else None
        overview = (yield from attempt.pace.overview(self._membership)) if attempt else Overview()
        self._context.send(client, m.RunOverview(overview if self.run else None))

    def _commit(self, client: Connection) -> Steps[None]:
        self._last_used = self._context.now
        self._context.send(client, (yield from self._sync.commit()))

    def _busy(self) -> m.Refusal:
        return m.Refusal(
            UsageError(
                f"the job is busy running {self._status().command}; wait for it, interrupt it, or "
                "follow it with torchcrew logs --follow"
            )
        )

    def _status(self) -> m.HubStatus:
        status = m.HubStatus(
            name=self._config.name,
            state="ready" if self._startup.is_over else "starting",
            hosts=[node.name for node in self._membership.nodes],
            mirrored=bool(self._sync.mirrors),
            runs=self._runs,
            record_id=self._record_id,
            paused=sorted(self._subscribers.prompts),
            last_status=self._last_status,
        )
        if self.run:
            from torchcrew.redaction import redact_command, secret_values

            command, attempt = self.run.spec.command, self.run.attempt
            status.state = "running" if attempt else "starting"
            status.world_size = attempt.placement.world_size if attempt else 0
            words = [command.target or "@parallelize", *command.args[command.kind == "call" :]]
            known = secret_values(unpack(self.run.spec.env))
            status.command = shlex.join(redact_command(words, known))[:200]
        return status
