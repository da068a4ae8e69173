"""One run: prepare the hosts, place the ranks, and try again as often as the user allows."""

import math
import signal
from collections.abc import Sequence
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from torchcrew.cluster.holdings import Holding, idle_sentence, short_name
from torchcrew.cluster.layout import HostResources, rank_counts
from torchcrew.diagnosis.report import Report
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.hub.state.attempt import AttemptState
from torchcrew.hub.state.events import Context, Steps
from torchcrew.hub.state.membership import Membership, Node, NodeState, Placement
from torchcrew.hub.state.startup import Startup
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec
from torchcrew.system.network import LOOPBACK
from torchcrew.text import signal_name

ECHO_SECONDS = 0.5
RELEASE_SECONDS = 1.0


class JobParts(Struct, frozen=True):
    """The parts of a job's state that each of its runs uses."""

    context: Context
    membership: Membership
    subscribers: Subscribers
    startup: Startup
    slots_first: bool
    holdings: Sequence[Holding] = ()
    said: set[str] = set()  # What runs leave idle. A served job says each thing once.


class RunState:
    """Follows one RunRequest. When `work` has ended, `outcome` is the answer for its client."""

    def __init__(
        self, job: JobParts, number: int, launch: m.RunRequest, payload: Sequence[m.Payload]
    ) -> None:
        self.spec, self.warm_only = launch.spec, launch.warm_only
        self.id = m.AttemptId(run=number, attempt=0)
        self.work = self._follow()
        self.attempt: AttemptState | None = None
        self._job, self._payload = job, payload
        self._context, self._subscribers = job.context, job.subscribers
        self._error: TorchcrewError | None = None
        self._stop_signal = 0
        self._ended = m.Ended(0)  # As far as the last attempt goes.
        self._forwarded: dict[int, float] = {}  # When each signal last was.

    @property
    def outcome(self) -> m.Ended | m.Refusal:
        if self._error:
            return m.Refusal(self._error)
        if self._stop_signal:
            return replace(self._ended, status=128 + self._stop_signal)
        return self._ended

    def stop(self, number: int, *, at_once: bool = False) -> None:
        self._stop_signal = self._stop_signal or number
        if self.attempt:
            self.attempt.stop(number, at_once=at_once)

    def abort(self, error: TorchcrewError) -> None:
        """End the run with an error that is no rank's fault."""
        self._error = self._error or error
        self.stop(signal.SIGTERM, at_once=True)

    def forward(self, number: int, *, echo: bool = False) -> None:
        """An `echo` comes from the scheduler, which may have signalled each of our processes."""
        now = self._context.now
        if echo and now - self._forwarded.get(number, -math.inf) < ECHO_SECONDS:
            return
        self._forwarded[number] = now
        if self.attempt:
            self.attempt.placement.broadcast(m.Signal(number))
        else:
            self._subscribers.tell(
                m.Notice(NoticeCode.EARLY_SIGNAL, {"signal": signal_name(number)})
            )

    def quit(self) -> None:
        """After --post-mortem, the failed ranks go on to die, so that the usual report follows."""
        prompts = self._subscribers.prompts
        if prompts and all(each.kind == "post_mortem" for each in prompts.values()):
            for rank in prompts:
                self.on_client(m.DebugLine(rank, "continue"))
        else:
            self._subscribers.tell(m.Notice(NoticeCode.QUIT_FROM_DEBUGGER))
            self.stop(signal.SIGINT, at_once=True)

    def on_client(self, message: m.Control) -> None:
        if isinstance(message, m.Signal) and message.stop:
            self.stop(message.number, at_once=message.at_once)
        elif isinstance(message, m.Signal):
            self.forward(message.number)
        elif self.attempt and isinstance(message, m.Resize):
            self.attempt.placement.broadcast(message)
        elif self.attempt:
            rank = message.rank if isinstance(message, m.Written | m.DebugLine) else 0
            self.attempt.placement.send(rank, message)

    def on_agent(self, event: m.AttemptEvent) -> None:
        match event:
            case m.Output():
                self._subscribers.tell(event)
            case m.Notice():
                self._subscribers.tell_once(event)
            case m.Result() | m.InputTaken():
                self._context.send(self._subscribers.client, event)
            case m.Refusal():
                self.abort(event.error)
            case _:
                if self.attempt:
                    self.attempt.on_rank(event)

    def _follow(self) -> Steps[None]:
        while (prepared := (yield from self._prepare())) and (attempt := self._start(prepared)):
            report = yield from attempt.follow()
            self._conclude(attempt, report)
            limit, number = self.spec.max_restarts, self.id.attempt + 1
            if not report or self._stop_signal or number > limit or self._job.membership.lost:
                return
            self.id = replace(self.id, attempt=number)
            self._subscribers.tell(m.Notice(NoticeCode.RESTART, {"number": number, "limit": limit}))
        membership = self._job.membership  # The agents let go of what they have prepared in vain.
        yield from membership.ask(membership.nodes, lambda _: m.Finish(), RELEASE_SECONDS).wait()

    def _prepare(self) -> Steps[dict[Node, m.Prepared]]:
        """Each node's template, devices and port. It is empty if no rank is to start."""
        membership, startup, layout = self._job.membership, self._job.startup, self.spec.layout
        yield from self._context.until(lambda: startup.is_over or self._stop_signal)
        if self._has_to_end(startup.error or _too_few(layout.hosts, len(membership.nodes))):
            return {}
        nodes = membership.nodes[: layout.hosts][: layout.total]
        for piece in self._payload:
            membership.broadcast(nodes, piece)
        others = m.Prepare(self.id, self.spec, len(nodes) == 1, first=False, run=not self.warm_only)
        first = replace(others, first=not self.warm_only)
        request = membership.ask(nodes, lambda node: first if node is nodes[0] else others)
        yield from request.wait(unless=lambda: bool(self._stop_signal))
        if self._has_to_end(request.error()) or self.warm_only:
            return {}
        return {node: cast(m.Prepared, request.answers[node]) for node in nodes}

    def _has_to_end(self, error: TorchcrewError | None) -> bool:
        """Whether the run has been stopped, or else fails with this error."""
        if not self._stop_signal:
            self._error = error
        return bool(self._stop_signal or error)

    def _start(self, prepared: dict[Node, m.Prepared]) -> AttemptState | None:
        hosts = [
            HostResources(node.name, node.host.slots, has.accelerator, has.accelerators, has.cpus)
            for node, has in prepared.items()
        ]
        try:
            counts = rank_counts(self.spec.layout, hosts, slots_first=self._job.slots_first)
        except UsageError as contradiction:
            self._error = contradiction
            return None
        idle = idle_sentence(self._job.holdings, self.spec.layout, hosts, counts)
        if idle and idle not in self._job.said:
            self._job.said.add(idle)
            self._subscribers.tell(m.Notice(NoticeCode.IDLE, {"idle": idle}))
        nodes, names = list(prepared), [host.name for host in hosts]
        self._subscribers.tell(
            m.Started(replace(self.spec, env={}), counts, names, self.id.attempt)
        )
        placement = Placement(self._job.membership, nodes, counts)
        self.attempt = AttemptState(self._context, self.spec, placement, self._subscribers)
        self._start_ranks(self.attempt, prepared[nodes[0]])
        return self.attempt

    def _start_ranks(self, attempt: AttemptState, first: m.Prepared) -> None:
        placement = attempt.placement
        address = _master_address(self.spec, placement.nodes, first)
        cpus = {short_name(held.name): held.cpus for held in self._job.holdings}
        for node_rank, node in enumerate(placement.nodes):
            ranks = placement.ranks_of(node)
            start = m.Start(
                first_rank=ranks.start,
                count=len(ranks),
                world_size=placement.world_size,
                node_rank=node_rank,
                nodes=len(placement.nodes),
                master_addr=address,
                master_port=first.port,
                attempt=self.id.attempt,
                cpus=cpus.get(short_name(node.name), 0),
            )
            self._context.send(node.connection, start)
            if node.state is NodeState.LOST:  # Since it answered.
                attempt.on_lost(node)

    def _conclude(self, attempt: AttemptState, report: Report | None) -> None:
        number = attempt.agreed_signal
        self.attempt, self._ended = None, m.Ended(128 + number, True) if number else m.Ended(0)
        if report and not self._error:
            self._ended = m.Ended(report.status)
            self._subscribers.tell(m.Failed(replace(report, attempt=self.id.attempt)))


def _too_few(wanted: int | None, hosts: int) -> UsageError | None:
    if wanted is None or wanted <= hosts:
        return None
    return UsageError(
        f"--nnodes {wanted} is more than the {hosts} host(s) of this job; lower it, or reserve more"
    )


def _master_address(spec: RunSpec, nodes: Sequence[Node], prepared: m.Prepared) -> str:
    """An address of the first host that is known to work, since its name may not resolve."""
    if spec.master_addr or len(nodes) == 1:
        return spec.master_addr or LOOPBACK
    if prepared.address:
        return prepared.address
    first = nodes[0]
    if first.address and first.address != first.hub_address:
        return first.address
    # The hub is on the first host, so the others have just reached that host.
    reached = (node.hub_address for node in nodes[1:] if node.address != node.hub_address)
    return next(reached, first.address or first.name)
