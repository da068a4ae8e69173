"""A job's start: wait for each host's agent, configure it, and say why if one does not come."""

import math
from collections.abc import Sequence

from torchcrew import __version__
from torchcrew.errors import TorchcrewError
from torchcrew.hub.state import events
from torchcrew.hub.state.events import Context, Steps
from torchcrew.hub.state.membership import Membership, Node, NodeState
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HostStartError
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import HubConfig, SetupChanges
from torchcrew.schedulers.start_failures import read_failure, shows_failed_task
from torchcrew.text import some

QUIET_SECONDS = 15
LAST_CALL_SECONDS = 3.0
JOIN_SECONDS = 120
SETUP_SECONDS = 600  # Setup lines may install things.
_LAST_OUTPUT_SECONDS = 0.5
_OUTPUT_IN_FLIGHT = 1 << 20
_LEAST_WINDOW = 1 << 14
_MOST_KEPT = 1 << 15


class Startup:
    """The wait for a job's agents. It is over when each is configured, or with an `error`.

    An elastic job goes on without those that fail or are slow, if it has enough others.
    """

    def __init__(
        self,
        context: Context,
        config: HubConfig,
        setup: SetupChanges,
        membership: Membership,
        subscribers: Subscribers,
    ) -> None:
        self.ended_at: float | None = None
        self.error: TorchcrewError | None = None
        self._context, self._config, self._setup = context, config, setup
        self._membership, self._subscribers = membership, subscribers
        self._output: dict[str, str] = {}  # Each starter's, by its first host.
        self._notice_at = self._progress_at = context.now + QUIET_SECONDS
        self._joined_at = context.now
        self._failed_task: Sequence[str] = ()  # The hosts of its starter.
        self._fail_at = math.inf
        self._all_joined = False
        self._work = self._follow()

    @property
    def is_over(self) -> bool:
        return self.ended_at is not None

    def on_join(self, connection: events.Connection, join: m.Join) -> None:
        node = self._membership.admit(connection, join)
        self._progress_at = max(self._progress_at, self._context.now)
        self._joined_at = self._context.now
        if node is None:
            self._context.effects.append(events.Close(connection))
            self._give_up("two agents claim the same host; check the host list and the starter")
        elif join.version != __version__:
            self._give_up(
                f"{node.name} has torchcrew {join.version}, and this host has {__version__}; "
                "install the same version on all hosts"
            )

    def on_late_join(self, connection: events.Connection, join: m.Join) -> None:
        """Only an elastic job takes one, and not where it would lack the project's files."""
        earlier = self._membership.place_of(join)
        is_fit = earlier and not earlier.mirrored and join.version == __version__
        is_open = self._config.min_hosts and not self.error
        if is_open and is_fit and (node := self._membership.admit(connection, join)):
            self._context.send(connection, self._configuration(node))
        else:
            self._context.effects.append(events.Close(connection))

    def on_lost(self, node: Node) -> None:
        if not self._can_spare(0):
            self._give_up(f"{node.name} was lost while the others were starting: {node.loss}")

    def on_starter(self, event: events.StarterEvent) -> None:
        match event:
            case events.StarterOutput():
                self._keep_output(event.hosts, event.text)
            case events.StarterFailed():
                self._blame(event.hosts, event.reason)
            case events.NoStarter():
                self._give_up(event.message)

    def fail(self, error: TorchcrewError) -> None:
        if not self.is_over:
            self.error, self.ended_at = error, self._context.now

    def advance(self) -> None:
        if not self.is_over:
            events.advance(self._work)

    def _follow(self) -> Steps[None]:
        while self._membership.joining:
            self._keep_deadlines()
            if self._membership.joining:
                yield
        self._all_joined = True
        self._context.effects.append(events.RevokeToken())
        nodes = [node for node in self._membership.nodes if node.state is NodeState.ACTIVE]
        request = self._membership.ask(nodes, self._configuration)
        yield from request.wait()
        for node, answer in request.answers.items():
            node.mirrored = isinstance(answer, m.Configured) and answer.mirrored
        if error := request.error():
            self.fail(TorchcrewError(str(error)))  # No UsageError, since the launch was in order.
        self.ended_at = self._context.now

    def _keep_deadlines(self) -> None:
        timeout = SETUP_SECONDS if self._config.setup else JOIN_SECONDS
        if self._context.reached(self._notice_at):
            self._notice_at = math.inf
            absent = some(self._absent(self._hosts()))
            self._subscribers.notify(NoticeCode.HOSTS_AWAITED, hosts=absent)
        if self._can_spare(self._membership.joining):
            last_call = max(self._progress_at, self._joined_at + LAST_CALL_SECONDS)
            if self._context.reached(last_call):
                return self._blame(self._hosts(), "no answer yet")
        if not self._config.min_hosts and self._context.reached(self._fail_at):
            self._blame(self._failed_task, "a task failed")
        # A thousand hosts that read Python from one file system are slow, but keep arriving.
        if self._context.reached(self._progress_at + timeout):
            self._blame(self._hosts(), f"no answer in {timeout} s")

    def _configuration(self, node: Node) -> m.Configure:
        config = self._config
        name = f"{config.name}-{node.index}" if config.starter else config.name
        window = max(_LEAST_WINDOW, _OUTPUT_IN_FLIGHT // len(self._membership.nodes))
        return m.Configure(node.name, name, window, config.project, self._setup)

    def _can_spare(self, count: int) -> bool:
        left = self._membership.active + self._membership.joining - count
        return left >= (self._config.min_hosts or math.inf)

    def is_waiting(self) -> bool:
        """False once all have joined. From then on, a loss is reported as such."""
        return not (self.is_over or self._all_joined)

    def _give_up(self, message: str) -> None:
        if self.is_waiting():
            self.fail(TorchcrewError(message))

    def _keep_output(self, hosts: Sequence[str], text: str) -> None:
        output = self._output.get(hosts[0], "")
        if not self.is_waiting() or len(output) >= _MOST_KEPT:
            return
        output = self._output[hosts[0]] = output + text
        if len(hosts) > 1 and not self._failed_task and shows_failed_task(output):
            self._failed_task, self._fail_at = hosts, self._context.now + _LAST_OUTPUT_SECONDS

    def _blame(self, hosts: Sequence[str], reason: str) -> None:
        if not self.is_waiting():
            return
        absent = self._absent(hosts)
        suspects = absent or hosts
        output = self._output.get(suspects[0]) or self._output.get(hosts[0], "")
        if self._config.starter == "pbs_tmrsh" and not output:
            reason += "; PBS puts the reason in the job's own output file"
        failure = HostStartError(*read_failure(suspects, output), reason)
        if not self._can_spare(len(absent)):
            self.fail(failure)
        elif absent:
            self._subscribers.notify(NoticeCode.STARTING_WITHOUT, error=str(failure))
            for node in self._membership.nodes:
                if node.state is NodeState.JOINING and node.host.name in absent:
                    node.mirrored = self._config.project is not None  # For all that we know.
                    self._membership.lose(node, reason, 0.0)

    def _hosts(self) -> list[str]:
        return [node.host.name for node in self._membership.nodes]

    def _absent(self, hosts: Sequence[str]) -> list[str]:
        nodes = self._membership.nodes
        joining = {node.host.name for node in nodes if node.state is NodeState.JOINING}
        return [host for host in hosts if host in joining]
