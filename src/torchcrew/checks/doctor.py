"""Run the probes on the hosts, through a hub as any launch goes, and apply the checks."""

import io
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from torchcrew.checks import environment, facts, host_probe, limits, network, software, training
from torchcrew.checks.check import Check, Verdict, combine, fail, ok, passed
from torchcrew.checks.facts import HostFacts, HostQuery, RankFacts
from torchcrew.client.hub import OwnHub
from torchcrew.client.hub_start import new_name
from torchcrew.client.options import plan
from torchcrew.client.options.launch import LaunchOptions
from torchcrew.client.run import RunClient
from torchcrew.cluster.layout import HostResources, Layout, rank_counts
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol.errors import HostStartError
from torchcrew.protocol.messages import Notice
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import Command, HubConfig, RunSpec
from torchcrew.text import some

T = TypeVar("T")
_STALL_SECONDS = 90.0
_TWO_RANKS = Layout(per_host=2)
# A launch refuses to start if one of these is wrong, and the host probe is how we find out why.
_HIDDEN_FROM_HOST_PROBE = ("GLOO_SOCKET_IFNAME", "TORCHCREW_DEVICE", "TORCHCREW_BACKEND")
_MOST_RETRIES = 8  # Each unreachable host may cost one, and a connection's timeout with it.
_BEFORE_ALL_REDUCE = ("torch", "backends", "interfaces", "settings")


def checked_layout(options: LaunchOptions, config: HubConfig) -> Layout:
    """The counts that the user asked for. Wrong ones are bad usage, and not a failed check."""
    layout = replace(plan.layout(options), hosts=None)  # `config` has only the hosts to use.
    hosts = [HostResources(host.name, host.slots) for host in config.hosts] or [HostResources("")]
    if layout.total == 1:
        raise UsageError("-n 1 leaves no other rank to talk to; give 2 or more, or leave it out")
    if not isinstance(layout.per_host, str):
        rank_counts(layout, hosts, slots_first=config.slots_first)
    return layout


class CheckRunner:
    """Runs the probes. One hub serves all the runs, so that each host imports torch once."""

    def __init__(self, config: HubConfig, env: Mapping[str, str]) -> None:
        self.config = config
        self.fork_obstacle = ""  # Why a run's ranks were not forked, if a host has said so.
        self._env = dict(env)
        if path := env.get("PYTHONPATH"):  # The ranks run in another folder.
            self._env["PYTHONPATH"] = ":".join(map(os.path.abspath, path.split(":")))
        self._hub: OwnHub | None = None

    def close(self) -> None:
        hub, self._hub = self._hub, None
        if hub:
            hub.close()

    def leave_out(self, names: Collection[str]) -> None:
        """Make the later runs without these hosts."""
        self.close()
        left = tuple(host for host in self.config.hosts if host.name not in names)
        self.config = replace(self.config, hosts=left)

    def probe_hosts(self, query: HostQuery, *, fork: bool) -> list[HostFacts]:
        """Each host's facts, in the order of the hosts."""
        env = {k: v for k, v in self._env.items() if k not in _HIDDEN_FROM_HOST_PROBE}
        spec = _spec("host_probe", msgspec.json.encode(query).decode(), env, fork)
        found, names = self._run(replace(spec, layout=Layout(per_host=1)), HostFacts)
        found.sort(key=lambda host: int(host.name))
        return [replace(host, name=name) for host, name in zip(found, names, strict=True)]

    def probe_ranks(
        self,
        work: Literal["reduce", "train"],
        layout: Layout,
        interface: str | None,
        *,
        fork: bool = True,
    ) -> list[RankFacts]:
        """Each rank's facts. There are as many as a launch would have, but at least two."""
        spec = replace(
            _spec("rank_probe", work, self._env, fork), layout=layout, interface=interface
        )
        found, names = self._run(spec, RankFacts)
        if len(found) == 1:
            found, names = self._run(replace(spec, layout=_TWO_RANKS), RankFacts)
        found.sort(key=lambda rank: rank.rank)
        return [replace(rank, host=names[rank.node_rank]) for rank in found]

    def _run(self, spec: RunSpec, kind: type[T]) -> tuple[list[T], tuple[str, ...]]:
        self._hub = self._hub or OwnHub(plan.with_keys(replace(self.config, name=new_name())))
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()):
            result = RunClient(
                self._hub.channel, spec, on_notice=self._on_notice, record_id=None
            ).result()
        found = facts.received(out.getvalue(), kind)
        if len(found) != result.world_size:
            raise TorchcrewError(
                f"only {len(found)} of {result.world_size} ranks answered, though none failed"
            )
        return found, result.hosts

    def _on_notice(self, notice: Notice) -> None:
        if notice.code is NoticeCode.FORK_OBSTACLE and not self.fork_obstacle:
            self.fork_obstacle = str(notice.fields["cause"])


def _spec(module: str, argument: str, env: Mapping[str, str], fork: bool) -> RunSpec:
    command = Command("code", f"from torchcrew.checks.{module} import main; main()", (argument,))
    spec = plan.base_spec(command, "/", env)  # The user's folder may not be on every host.
    return replace(spec, fork=spec.fork and fork, stall_after=0, stall_timeout=_STALL_SECONDS)


@dataclass
class Doctor:
    """One run of doctor. `gather` fills in the facts, and `checks` judges them."""

    config: HubConfig
    env: Mapping[str, str]
    folder: str
    layout: Layout = field(default_factory=Layout)
    interface: str | None = None
    placement_error: str = ""  # Why the job's hosts cannot be used. This one then stands in.
    # The rest is what `gather` finds.
    hosts: list[HostFacts] = field(default_factory=list)
    ranks: list[RankFacts] = field(default_factory=list)
    reached: bool = False
    host_verdicts: list[Verdict] = field(default_factory=list)
    reduce_verdicts: list[Verdict] = field(default_factory=list)
    fork_error: str = ""
    fork_obstacle: str = ""

    def gather(self) -> None:
        marker = _marker_file(self.folder) if self.config.starter else nullcontext("")
        with closing(CheckRunner(self.config, self.env)) as runner:
            with marker as name:
                self._probe_hosts(runner, name)
            self.fork_obstacle = runner.fork_obstacle
            if not self.reached:  # What is wrong here may well be why.
                here = host_probe.probe(HostQuery(self.folder))
                self.hosts = [replace(here, name=socket.gethostname())]
                self.host_verdicts.append(fail("so the checks below are of this host alone"))
            elif passed(check for check in self.checks() if check.name in _BEFORE_ALL_REDUCE):
                self._reduce(runner)

    def _probe_hosts(self, runner: CheckRunner, marker: str) -> None:
        """Try again without each host that cannot be started on, and then without forking."""
        for _ in range(_MOST_RETRIES):
            first = runner.config.hosts[0].name.rpartition("@")[2] if runner.config.hosts else ""
            query = HostQuery(self.folder, marker, first)
            try:
                self.hosts = runner.probe_hosts(query, fork=not self.fork_error)
            except HostStartError as error:
                remedy = error.hint or "See that the host is up, and that its job, if any, runs"
                self.host_verdicts += [fail(error.cause, remedy, host) for host in error.hosts]
                runner.leave_out(error.hosts)
                if not runner.config.hosts:
                    return
            except TorchcrewError as error:
                if self.fork_error:
                    remedy = "Mend that first, since every launch goes this way"
                    self.host_verdicts.append(fail(str(error), remedy))
                    return
                # Perhaps torch cannot be imported. A probe that is not forked does without it.
                runner.close()  # A template that holds torch would be used again.
                self.fork_error = str(error).partition("\n")[0]
            else:
                self.reached = True
                self.host_verdicts.append(ok(some([host.name for host in self.hosts], 8)))
                return

    def _reduce(self, runner: CheckRunner) -> None:
        layout = self.layout if runner.config.hosts == self.config.hosts else Layout()
        try:
            self.ranks = runner.probe_ranks(
                "reduce", layout, self.interface, fork=not self.fork_error
            )
        except TorchcrewError as error:
            remedy = (
                "Mend the other failures first. Between hosts, see that no firewall blocks their "
                "TCP ports, or try another --iface. On GPUs, NCCL_DEBUG=INFO tells more"
            )
            self.reduce_verdicts = [fail(str(error), remedy)]
        else:
            self.reduce_verdicts = list(training.all_reduce(self.ranks))

    def checks(self) -> list[Check]:
        hosts, env, count = self.hosts, self.env, len(self.hosts)
        world_size, forks = len(self.ranks) or count, sys.platform == "linux"
        # --iface takes the place of these in the ranks.
        unused = ("NCCL_SOCKET_IFNAME",) if self.interface else ()
        obeyed = {name: value for name, value in env.items() if name not in unused}
        # A torch that cannot be imported explains a failed fork, and so does a failed launch.
        explained = any(host.torch.error for host in hosts) or not self.reached
        error = "" if explained else self.fork_error

        def each(judge: Callable[[HostFacts], Iterable[Verdict]]) -> list[Verdict]:
            return [replace(found, host=host.name) for host in hosts for found in judge(host)]

        verdicts: dict[str, Iterable[Verdict]] = {
            "scheduler": environment.scheduler(self.config, env, self.placement_error),
            "mpi": environment.mpi(env),
            "rank-variables": environment.rank_variables(env),
            "hosts": self.host_verdicts,
            "python": each(lambda host: software.python(host, hosts)),
            "torch": each(lambda host: software.torch(host, hosts)),
            "accelerators": each(lambda host: software.accelerators(host, hosts, env)),
            "backends": each(lambda host: software.backends(host, env)),
            "names": each(lambda host: network.names(host, hosts[0].name, count)),
            "interfaces": each(lambda host: network.interfaces(host, self.interface, count)),
            "settings": [
                *network.settings(env),
                *each(lambda host: network.settings_on_host(host, obeyed, count)),
            ],
            "shared-memory": each(limits.shared_memory),
            "descriptors": each(lambda host: limits.descriptors(host, world_size)),
            "cpus": each(lambda host: limits.cpus(host, self.ranks, env)),
            "working-directory": each(lambda h: limits.working_directory(h, self.folder, count)),
            "temporary-folder": each(limits.temporary_folder),
            "fork": each(lambda h: software.fork(h, error, self.fork_obstacle, supported=forks)),
            "trackers": software.trackers(hosts[0], env),  # Only rank 0 feeds them.
            "all-reduce": self.reduce_verdicts,
        }
        several = len(self.config.hosts) > 1
        return [
            combine(name, found, name_hosts=several and name != "hosts")
            for name, found in verdicts.items()
        ]


@contextmanager
def _marker_file(folder: str) -> Iterator[str]:
    """The name of a new file in `folder`, or an empty string if none can be made."""
    try:
        file = tempfile.NamedTemporaryFile(prefix=".torchcrew-", dir=folder)  # noqa: SIM115
    except OSError:
        yield ""
    else:
        with file:
            yield os.path.basename(file.name)
