"""Hosts that have their own launchers: which are let in."""

from torchcrew import __version__
from torchcrew.errors import UsageError
from torchcrew.hub.state.events import Close, Connection, Context
from torchcrew.hub.state.membership import Membership, Node
from torchcrew.hub.state.subscribers import Subscribers
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import EDITABLE, RunSpec
from torchcrew.text import signal_name


class Launchers:
    """The first to join runs the hub. One that is turned away does not end the run."""

    def __init__(self, context: Context, membership: Membership, subscribers: Subscribers) -> None:
        self._context, self._membership, self._subscribers = context, membership, subscribers
        self._first: m.LauncherInfo | None = None

    def turns_away(self, connection: Connection, join: m.Join, *, is_late: bool) -> bool:
        """It `is_late` if ranks have started."""
        ours, theirs, holder = self._first, join.launcher, self._membership.place_of(join)
        if not (ours and theirs):
            return False
        reason = _why_refused(join, ours, holder if holder and not holder.silence else None)
        reason = reason or _why_another_run(ours, theirs, is_late)
        if reason:
            self._context.send(connection, m.Refusal(UsageError(reason)))
            self._subscribers.tell_once(m.Notice(NoticeCode.TURNED_AWAY, {"reason": reason}))
            self._context.effects.append(Close(connection))
        return bool(reason)

    def admit(self, connection: Connection, join: m.Join) -> None:
        assert join.launcher
        self._membership.admit(connection, join)
        self._subscribers.launchers.add(connection)
        self._first = self._first or join.launcher

    def tell_of_stop(self, node: Node, number: int) -> None:
        name = signal_name(number)
        notice = m.Notice(NoticeCode.LAUNCHER_SIGNALLED, {"host": node.name, "signal": name})
        others = [each for each in self._subscribers.launchers if each != node.connection]
        self._context.broadcast(others, notice)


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


def _why_refused(join: m.Join, ours: m.LauncherInfo, holder: Node | None) -> str:
    """Why it cannot join, or else "". `ours` runs the hub, and `holder` has its node rank."""
    theirs = join.launcher
    assert theirs
    newcomer, hub = f"the launcher on {theirs.host}", f"the one on {ours.host}"
    if join.version != __version__:
        return (
            f"{newcomer} has torchcrew {join.version}, and {hub} has {__version__}; "
            "install the same version on all hosts"
        )
    if theirs.job_id != ours.job_id:
        return (
            f"{newcomer} has the job id {theirs.job_id or '(none)'}, and {hub} has "
            f"{ours.job_id or '(none)'}; give one run's launchers the same --rdzv-id, and each run "
            "a port of its own"
        )
    for flag in {**ours.settings, **theirs.settings}:
        if theirs.settings.get(flag) != ours.settings.get(flag):
            return (
                f"{newcomer} has {_setting(theirs, flag)}, and {hub} has {_setting(ours, flag)}; "
                "give every launcher the same"
            )
    if holder:
        return (
            f"{newcomer} has node rank {theirs.node_rank}, as the one on {holder.name} has; "
            "give each its own --node-rank"
        )
    return ""


def _why_another_run(ours: m.LauncherInfo, theirs: m.LauncherInfo, is_late: bool) -> str:
    for what, digest in theirs.traits.items():
        # Files may have been written since the run began, and a restart reads them on all hosts.
        if ours.traits.get(what, digest) != digest and not (is_late and what.startswith(EDITABLE)):
            return (
                f"the launcher on {theirs.host} has another {what} than the one on {ours.host}, "
                "and nothing says that they are one run; give each run a port of its own, or one "
                "run's launchers an --rdzv-id"
            )
    return ""


def _setting(launcher: m.LauncherInfo, flag: str) -> str:
    value = launcher.settings.get(flag)
    return f"no {flag}" if value is None else f"{flag} {value}".rstrip()
