"""One run: prepare the hosts, place the ranks, and try again as often as the user allows."""

import math
import signal
from collections.abc import Sequence
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from torchcrew.cluster.host_shares import idle_sentence, short_name
from torchcrew.cluster.layout import HostResources, rank_counts
from torchcrew.diagnosis.report import Report
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.hub.state.attempt import AttemptState
from torchcrew.hub.state.events import Context, Steps
from torchcrew.hub.state.failures import RepeatedFailures, evidence_against_host
from torchcrew.hub.state.membership import Membership, Node, NodeState, Request
from torchcrew.hub.state.placement import Placement
from torchcrew.hub.state.selection import HostSelection
from torchcrew.hub.state.startup import Startup
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import HubConfig, RunSpec
from torchcrew.system.network import LOOPBACK
from torchcrew.text import signal_name, some

ECHO_SECONDS = 0.5
RELEASE_SECONDS = 1.0


class JobParts(Struct, frozen=True):
    """The parts of a job's state that each of its runs uses."""

    context: Context
    membership: Membership
    subscribers: Subscribers
    startup: Startup
    config: HubConfig
    said: set[str] = set()  # What runs leave idle. A served job says each thing once.


class RunState:
    """Follows one RunRequest. When `work` has ended, `outcome` is the answer for its client."""

    def __init__(self, job: JobParts, number: int, launch: m.RunRequest) -> None:
        self.spec, self.warm_only = launch.spec, launch.warm_only
        self.id = m.AttemptId(run=number, attempt=0)
        self.work = self._follow()
        self.attempt: AttemptState | None = None
        self._job = job
        self._context, self._subscribers = job.context, job.subscribers
        self.selection = HostSelection(
            job.context, job.membership, job.subscribers, job.config, self.spec
        )
        self._failures = RepeatedFailures()
        self._restarts = 0  # Those that count against --max-restarts.
        self._is_regrouping = False  # The attempt has been stopped, for one on other hosts.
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

    @property
    def is_stopping(self) -> bool:
        return bool(self._stop_signal)

    def uses(self, node: Node) -> bool:
        return bool(self.attempt and self.attempt.placement.ranks_of(node))

    def follow_hosts(self) -> None:
        """Warm those that have come, and make room for them once they are."""
        if not self._job.startup.is_over or self._job.startup.error:
            return
        self.selection.advance(self.id)
        if self.attempt and self.attempt.is_undisturbed and (nodes := self.selection.newcomers()):
            hosts = some(node.name for node in nodes)
            self._subscribers.notify(NoticeCode.GROWING, hosts=hosts)
            self.regroup()

    def regroup(self) -> None:
        """Stop the ranks with time to save, and start them again on the hosts there are then."""
        if self.attempt and self.attempt.is_undisturbed:
            self._is_regrouping = True
            self.attempt.stop(signal.SIGTERM)

    def on_leaving(self) -> None:
        """A host of the attempt is to go. At a shutdown, its ranks may get the signal first."""
        if self.attempt:
            self.attempt.has_lost_host |= not self.attempt.is_undisturbed
            self.regroup()

    def on_lost(self, node: Node) -> None:
        self.selection.on_lost(node)
        if self.attempt:
            self.attempt.on_lost(node)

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
            self._subscribers.notify(NoticeCode.EARLY_SIGNAL, signal=signal_name(number))

    def quit(self) -> None:
        """After --post-mortem, the failed ranks go on to die, so that the usual report follows."""
        prompts = self._subscribers.prompts
        rendezvous = self._job.config.rendezvous
        is_obeyed = not rendezvous or rendezvous.key  # Or no launcher takes our line.
        if is_obeyed and prompts and all(each.kind == "post_mortem" for each in prompts.values()):
            for rank in prompts:
                self.on_client(m.DebugLine(rank, "continue"))
        else:
            self._subscribers.notify(NoticeCode.QUIT_FROM_DEBUGGER)
            self.stop(signal.SIGINT, at_once=True)

    def on_client(self, message: m.Control) -> None:
        if isinstance(message, m.Signal) and message.stop:
            self.stop(message.number, at_once=message.at_once)
        elif isinstance(message, m.Signal):
            self.forward(message.number)
        elif self.attempt and isinstance(message, m.Resize):
            self.attempt.placement.broadcast(message)
        elif self.attempt and isinstance(message, m.Payload):
            self.attempt.call.add(message)
        elif self.attempt:
            rank = message.rank if isinstance(message, m.Written | m.ForRank) else 0
            self.attempt.placement.send(rank, message)

    def on_agent(self, event: m.AttemptEvent) -> None:
        match event:
            case m.Output():
                self._subscribers.tell(event)
            case m.Notice():
                self._subscribers.tell_once(event)
            case m.Result() | m.InputTaken():
                self._context.send(self._subscribers.client, event)
            case m.GetPayload():
                if self.attempt:
                    self.attempt.call.ask(event)
            case m.Refusal():
                self.abort(event.error)
            case _:
                if self.attempt:
                    self.attempt.on_rank(event)

    def _follow(self) -> Steps[None]:
        while (prepared := (yield from self._prepare())) and (attempt := self._start(prepared)):
            began = self._context.now
            report = yield from attempt.follow()
            self._conclude(attempt, report)
            if self._stop_signal or not self._goes_on(attempt, report, self._context.now - began):
                return
            self.id = replace(self.id, attempt=self.id.attempt + 1)
        yield from self._release(self._job.membership.nodes)

    def _release(self, nodes: Sequence[Node]) -> Steps[None]:
        """The agents let go of what they have prepared in vain."""
        return self._job.membership.ask(list(nodes), lambda _: m.Finish(), RELEASE_SECONDS).wait()

    def _goes_on(self, attempt: AttemptState, report: Report | None, seconds: float) -> bool:
        """A change of hosts is no restart, in an elastic run."""
        selection, was_regrouping, self._is_regrouping = self.selection, self._is_regrouping, False
        if was_regrouping or not report:
            has_saved_to_leave = attempt.has_lost_host and attempt.agreed_signal
            return was_regrouping or bool(selection.is_elastic and has_saved_to_leave)
        if self._job.membership.lost and not selection.can_recover():
            return False
        is_free = selection.is_elastic and (
            attempt.has_lost_host or self._replace_host(attempt, report)
        )
        if not is_free and self._restarts >= self.spec.max_restarts:
            return False
        failures = self._failures
        is_futile = selection.is_elastic and failures.is_futile(
            report, seconds, hosts_fault=is_free
        )
        if is_futile:
            self._subscribers.notify(NoticeCode.NO_PROGRESS, count=failures.count)
        elif not is_free:
            self._restarts += 1
            limit = self.spec.max_restarts
            self._subscribers.notify(NoticeCode.RESTART, number=self._restarts, limit=limit)
        return not is_futile

    def _replace_host(self, attempt: AttemptState, report: Report) -> bool:
        """Whether the culprit's host is at fault, and can be done without."""
        if not (evidence := evidence_against_host(report)):
            return False
        placement = attempt.placement
        node = next(node for node in placement.nodes if report.rank in placement.ranks_of(node))
        return self.selection.set_aside({node: evidence})

    def _prepare(self) -> Steps[dict[Node, m.Prepared]]:
        """Each node's template, devices and port. It is empty if no rank is to start."""
        membership, startup, selection = self._job.membership, self._job.startup, self.selection
        yield from self._context.until(lambda: startup.is_over or self._stop_signal)
        is_bounded = not (selection.is_elastic or self._job.config.rendezvous)
        wanted = self.spec.layout.hosts if is_bounded else None
        if self._has_to_end(startup.error or _too_few(wanted, len(membership.nodes))):
            return {}
        while True:
            self.follow_hosts()
            if self._has_to_end((yield from selection.gather(unless=lambda: self._stop_signal))):
                return {}
            nodes = selection.choose()
            request = self._ask_to_prepare(nodes)
            yield from request.wait(unless=lambda: bool(self._stop_signal))
            if self._stop_signal or self.warm_only or not self._has_to_choose_again(request):
                break
            yield from self._release(nodes)
        if self._has_to_end(request.error()) or self.warm_only:
            return {}
        return {node: cast(m.Prepared, request.answers[node]) for node in nodes}

    def _ask_to_prepare(self, nodes: list[Node]) -> Request:
        membership = self._job.membership
        others = m.Prepare(self.id, self.spec, len(nodes) == 1, first=False, run=not self.warm_only)
        others.has_gpus = any(held.gpus for held in self._job.config.host_shares)
        first = replace(others, first=not self.warm_only)
        return membership.ask(nodes, lambda node: first if node is nodes[0] else others)

    def _has_to_choose_again(self, request: Request) -> bool:
        """Hosts may have come, gone or refused in the meantime."""
        if not self.selection.is_flexible:
            return False
        answers = request.answers.items()
        refusals = {node: str(each.error) for node, each in answers if isinstance(each, m.Refusal)}
        if refusals:
            return self.selection.set_aside(refusals)
        is_whole = all(node.state is NodeState.ACTIVE for node in request.nodes)
        return not is_whole or len(self.selection.choose()) > len(request.nodes)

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
            counts = self._rank_counts(list(prepared), hosts)
        except UsageError as contradiction:
            self._error = contradiction
            return None
        held = self._job.config.host_shares
        if self.selection.is_elastic:  # Its other hosts are spares, or are lost.
            used = {short_name(host.name) for host in hosts}
            held = tuple(each for each in held if short_name(each.name) in used)
        idle = idle_sentence(held, self.spec.layout, hosts, counts)
        if idle and idle not in self._job.said:
            self._job.said.add(idle)
            self._subscribers.notify(NoticeCode.IDLE, idle=idle)
        nodes, names = list(prepared), [host.name for host in hosts]
        self.selection.begin(nodes, sum(counts))
        self._subscribers.tell(
            m.Started(
                replace(self.spec, env={}), counts, names, self.id.attempt, self._job.config.name
            )
        )
        placement = Placement(self._job.membership, nodes, counts)
        self.attempt = AttemptState(self._context, self.spec, placement, self._subscribers)
        self._start_ranks(self.attempt, prepared[nodes[0]])
        return self.attempt

    def _rank_counts(self, nodes: list[Node], hosts: list[HostResources]) -> list[int]:
        layout, slots_first = self.spec.layout, self._job.config.slots_first
        if layout.total or not self._job.config.rendezvous:
            return rank_counts(layout, hosts, slots_first=slots_first)
        own = (node.launcher.layout if node.launcher else layout for node in nodes)
        return [rank_counts(each, [host])[0] for each, host in zip(own, hosts, strict=True)]

    def _start_ranks(self, attempt: AttemptState, first: m.Prepared) -> None:
        placement = attempt.placement
        address = _master_address(self.spec, placement.nodes, first)
        cpus = {short_name(held.name): held.cpus for held in self._job.config.host_shares}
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
    if len(nodes) == 1:
        return LOOPBACK
    if named := spec.master_addr or prepared.address:
        return named
    first = nodes[0]
    if first.address and first.address != first.hub_address:
        return first.address
    # The hub is on the first host, so the others have just reached that host.
    reached = (node.hub_address for node in nodes[1:] if node.address != node.hub_address)
    return next(reached, first.address or first.name)
