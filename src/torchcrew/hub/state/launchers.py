"""Hosts that have their own launchers: which are let in, and how one leaves."""

from collections.abc import Callable

from torchcrew import __version__
from torchcrew.errors import UsageError
from torchcrew.hub.state.events import Close, Connection, Context
from torchcrew.hub.state.membership import Membership, Node, NodeState
from torchcrew.hub.state.run import RunState
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec
from torchcrew.text import signal_name


class Launchers:
    """The first to join runs the hub. One that is turned away or leaves does not end the run."""

    def __init__(
        self,
        context: Context,
        membership: Membership,
        subscribers: Subscribers,
        drop: Callable[[Node, str], None],
    ) -> None:
        self._context, self._membership, self._subscribers = context, membership, subscribers
        self._drop = drop
        self._first: Node | None = None
        self._leaving: dict[Node, int] = {}  # With the signal that each has received.

    def on_join(self, connection: Connection, join: m.Join) -> None:
        ours = self._first.launcher if self._first else None
        if ours and (reason := _objection(join, ours, self._membership.place_of(join))):
            self._context.send(connection, m.Refusal(UsageError(reason)))
            self._context.effects.append(Close(connection))
            self._subscribers.tell_once(m.Notice(NoticeCode.TURNED_AWAY, {"reason": reason}))
        else:
            node = self._membership.admit(connection, join)
            self._first = self._first or node
            self._subscribers.launchers.add(connection)

    def on_stopped(self, run: RunState, node: Node, stop: m.Signal) -> None:
        """That stops the run if it has the hub, or ranks that no other host may take over."""
        is_needed = node is self._first or (run.uses(node) and not run.roster.is_elastic)
        if is_needed and not run.is_stopping:
            name = signal_name(stop.number)
            notice = m.Notice(NoticeCode.LAUNCHER_SIGNALLED, {"host": node.name, "signal": name})
            others = [each for each in self._subscribers.launchers if each != node.connection]
            self._context.broadcast(others, notice)
        if is_needed or run.is_stopping:
            run.stop(stop.number, at_once=stop.at_once)
        elif stop.at_once:
            self._dismiss(node, stop.number)
        else:
            self._leaving.setdefault(node, stop.number)
            if run.uses(node):
                run.regroup()

    def let_go(self, run: RunState) -> bool:
        """Those that are leaving, once they have no ranks. Returns whether there were any."""
        free = [] if run.is_stopping else [node for node in self._leaving if not run.uses(node)]
        for node in free:
            self._dismiss(node, self._leaving.pop(node))
        return bool(free)

    def _dismiss(self, node: Node, number: int) -> None:
        if node.state is NodeState.ACTIVE:
            self._context.send(node.connection, m.Ended(128 + number))
            self._drop(node, f"its launcher received {signal_name(number)}")


def shared_settings(spec: RunSpec) -> dict[str, str]:
    """The options that the hub applies to the whole run, by flag. All launchers must agree."""
    most = spec.layout.hosts
    settings = {
        "--nnodes": f"{spec.min_hosts}:{most}" if spec.min_hosts else most,
        "-n": spec.layout.total,
        "--max-restarts": spec.max_restarts,
        "--host-timeout": spec.host_timeout,
        "--shutdown-timeout": spec.shutdown_timeout,
        "--stall-after": spec.stall_after,
        "--stall-timeout": spec.stall_timeout,
        "--post-mortem": "" if spec.post_mortem else None,
    }
    return {
        flag: str(value).removesuffix(".0") for flag, value in settings.items() if value is not None
    }


def _objection(join: m.Join, ours: m.Launcher, holder: Node | None) -> str:
    """Why it cannot join, or else "". `ours` runs the hub, and `holder` has its node rank."""
    theirs = join.launcher
    assert theirs
    guest, hub = f"the launcher on {theirs.host}", f"the one on {ours.host}"
    if join.version != __version__:
        return (
            f"{guest} has torchcrew {join.version}, and {hub} has {__version__}; "
            "install the same version on all hosts"
        )
    if theirs.job_id != ours.job_id:
        return (
            f"{guest} has the job id {theirs.job_id or '(none)'}, and {hub} has "
            f"{ours.job_id or '(none)'}; give one run's launchers the same --rdzv-id, and each run "
            "a port of its own"
        )
    for flag in {**ours.settings, **theirs.settings}:
        if theirs.settings.get(flag) != ours.settings.get(flag):
            return (
                f"{guest} has {_setting(theirs, flag)}, and {hub} has {_setting(ours, flag)}; "
                "give every launcher the same"
            )
    if holder:
        return (
            f"{guest} has node rank {theirs.node_rank}, as the one on {holder.name} has; "
            "give each its own --node-rank"
        )
    return ""


def _setting(launcher: m.Launcher, flag: str) -> str:
    value = launcher.settings.get(flag)
    return f"no {flag}" if value is None else f"{flag} {value}".rstrip()
