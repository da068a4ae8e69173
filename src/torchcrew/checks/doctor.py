"""doctor's rounds: reach as many hosts as can be reached, and then put every check to them."""

import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from torchcrew.checks import limits, network, outcome, software, surroundings, survey
from torchcrew.checks.check import Check, Finding, combine, passed
from torchcrew.checks.facts import HostFacts, Question, RankFacts
from torchcrew.checks.runner import Visit
from torchcrew.cluster.layout import Layout
from torchcrew.errors import TorchcrewError
from torchcrew.protocol.spec import HubConfig
from torchcrew.text import some

_MOST_RETRIES = 8  # Each unreachable host may cost one, and a connection's timeout with it.
_BEFORE_ALL_REDUCE = ("torch", "backends", "interfaces", "settings")


@dataclass
class Examination:
    config: HubConfig
    env: Mapping[str, str]
    folder: str
    layout: Layout = field(default_factory=Layout)
    interface: str | None = None
    unplaced: str = ""  # Why the hosts of the job cannot be used, so that this one stands in.
    hosts: list[HostFacts] = field(default_factory=list)
    ranks: list[RankFacts] = field(default_factory=list)
    reached: bool = False
    reaching: list[Finding] = field(default_factory=list)
    reducing: list[Finding] = field(default_factory=list)
    fork_error: str = ""
    fork_obstacle: str = ""

    def gather(self) -> None:
        with closing(Visit(self.config, self.env)) as visit:
            with ExitStack() as stack:
                self._survey(visit, _marker(self.folder, stack) if self.config.starter else "")
            if not self.reached:  # What is wrong here may well be why.
                here = survey.look(Question(self.folder))
                self.hosts = [replace(here, name=socket.gethostname())]
                self.reaching.append(Finding("fail", "so the checks below are of this host alone"))
            elif passed(check for check in self.checks() if check.name in _BEFORE_ALL_REDUCE):
                self._reduce(visit)

    def _survey(self, visit: Visit, marker: str) -> None:
        fork = True
        for _ in range(_MOST_RETRIES):
            first = visit.config.hosts[0].name.rpartition("@")[2] if visit.config.hosts else ""
            try:
                self.hosts = visit.survey(Question(self.folder, marker, first), fork=fork)
            except TorchcrewError as error:
                if lost := visit.leave_out_unreachable(error):
                    self.reaching += _unreachable(lost, str(error))
                    if not visit.config.hosts:
                        return
                elif fork:  # Perhaps torch cannot be imported, and this survey does without.
                    visit.close()  # A template that holds torch would be used again.
                    fork, self.fork_error = False, str(error).partition("\n")[0]
                else:
                    remedy = "Mend that first, since every launch goes this way"
                    self.reaching.append(Finding("fail", str(error), remedy))
                    return
            else:
                self.reached = True
                reasons = (text for text in visit.notices if "imports torch by itself" in text)
                self.fork_obstacle = next(reasons, "").partition(", so each")[0]
                self.reaching.append(Finding("ok", some([host.name for host in self.hosts], 8)))
                return

    def _reduce(self, visit: Visit) -> None:
        layout = self.layout if visit.config.hosts == self.config.hosts else Layout()
        try:
            self.ranks = visit.trial("reduce", layout, self.interface, fork=not self.fork_error)
        except TorchcrewError as error:
            remedy = (
                "Mend the other failures first. Between hosts, see that no firewall blocks their "
                "TCP ports, or try another --iface. On GPUs, NCCL_DEBUG=INFO tells more"
            )
            self.reducing = [Finding("fail", str(error), remedy)]
        else:
            self.reducing = list(outcome.all_reduce(self.ranks))

    def checks(self) -> list[Check]:
        hosts, env, count = self.hosts, self.env, len(self.hosts)
        world_size, forks = len(self.ranks) or count, sys.platform == "linux"
        # --iface takes the place of these in the ranks.
        unused = ("NCCL_SOCKET_IFNAME",) if self.interface else ()
        obeyed = {name: value for name, value in env.items() if name not in unused}
        # A torch that cannot be imported explains a failed fork, and so does a failed launch.
        explained = any(host.torch.error for host in hosts) or not self.reached
        error = "" if explained else self.fork_error

        def each(judge: Callable[[HostFacts], Iterable[Finding]]) -> list[Finding]:
            return [replace(found, host=host.name) for host in hosts for found in judge(host)]

        findings: dict[str, Iterable[Finding]] = {
            "scheduler": surroundings.scheduler(self.config, env, self.unplaced),
            "mpi": surroundings.mpi(env),
            "rank-variables": surroundings.rank_variables(env),
            "hosts": self.reaching,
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
            "all-reduce": self.reducing,
        }
        several = len(self.config.hosts) > 1
        return [
            combine(name, found, name_hosts=several and name != "hosts")
            for name, found in findings.items()
        ]


def _marker(folder: str, stack: ExitStack) -> str:
    with suppress(OSError):
        file = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".torchcrew-", dir=folder))  # noqa: SIM115
        return os.path.basename(file.name)
    return ""


def _unreachable(hosts: list[str], report: str) -> Iterator[Finding]:
    """The report's lines are what failed, the starter's own words indented, and perhaps a hint."""
    first, *rest = report.splitlines()
    hint = rest.pop() if rest and not rest[-1].startswith(" ") else ""
    remedy = hint or "See that the host is up, and that the job, if there is one, still runs"
    return (Finding("fail", "\n".join([first, *rest]), remedy, host) for host in hosts)
