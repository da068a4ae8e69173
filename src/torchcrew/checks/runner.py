"""Run the probes on the hosts, through a hub, as any launch goes."""

import io
import os
from collections.abc import Collection, Mapping
from contextlib import redirect_stderr, redirect_stdout
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from torchcrew.checks import facts
from torchcrew.checks.facts import HostFacts, HostQuery, RankFacts
from torchcrew.client.hub import OwnHub, new_name
from torchcrew.client.options import plan
from torchcrew.client.options.launch import LaunchOptions
from torchcrew.client.run import RunClient
from torchcrew.cluster.layout import HostResources, Layout, rank_counts
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol.messages import Notice
from torchcrew.protocol.spec import Command, HubConfig, RunSpec

T = TypeVar("T")
_STALL_SECONDS = 90.0
_TWO_RANKS = Layout(per_host=2)
# A launch refuses to start if one of these is wrong, and the host probe is how we find out why.
_HIDDEN_FROM_HOST_PROBE = ("GLOO_SOCKET_IFNAME", "TORCHCREW_DEVICE", "TORCHCREW_BACKEND")


def checked_layout(options: LaunchOptions, config: HubConfig) -> Layout:
    """The counts that the user asked for. Wrong ones are bad usage, and no finding."""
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
        self.notices: list[Notice] = []  # Those of all the runs so far.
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
        env = {
            name: value for name, value in self._env.items() if name not in _HIDDEN_FROM_HOST_PROBE
        }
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
            result = RunClient(self._hub.channel, spec, on_notice=self.notices.append).result()
        found = facts.received(out.getvalue(), kind)
        if len(found) != result.world_size:
            raise TorchcrewError(
                f"only {len(found)} of {result.world_size} ranks answered, though none failed"
            )
        return found, result.hosts


def _spec(module: str, argument: str, env: Mapping[str, str], fork: bool) -> RunSpec:
    command = Command("code", f"from torchcrew.checks.{module} import main; main()", (argument,))
    spec = plan.base_spec(command, "/", env)  # The user's folder may not be on every host.
    return replace(spec, fork=spec.fork and fork, stall_after=0, stall_timeout=_STALL_SECONDS)
