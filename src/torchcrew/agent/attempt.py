"""One attempt's ranks on this host."""

import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from torchcrew.agent import network
from torchcrew.agent.output import Flow
from torchcrew.agent.rank import Rank
from torchcrew.agent.rank_env import torchrun_variables
from torchcrew.agent.silence import SilenceWatch
from torchcrew.agent.stdin import Feeder
from torchcrew.agent.template import Template
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec, pack
from torchcrew.system.import_env import matters_in_script
from torchcrew.system.resources import oom_kills, usable_cpus
from torchcrew.text import signal_name


class Attempt:
    def __init__(
        self,
        spec: RunSpec,
        template: Template,
        window: int,
        send: Callable[[m.Message], None],
        *,
        repeated: bool,
    ) -> None:
        self.ranks: dict[int, Rank] = {}
        self.flow = Flow(send, window)
        self.feeder: Feeder | None = None
        self._spec, self._template, self._send = spec, template, send
        self._oom_kills = oom_kills()
        self._finishing = False
        self._repeated = repeated
        template.on_message, template.on_death = self._on_template, self._on_template_death

    def start(
        self,
        start: m.Start,
        env: Mapping[str, str],
        host: str,
        folder: str,
        listener: socket.socket | None,
        payload: Sequence[m.Payload],
    ) -> None:
        spec = self._spec
        if listener:
            self._template.spawn(m.SpawnStore(), [listener.fileno()])
        env = {**env, **network.interface_variables(spec, start.master_addr, env)}
        threads = 0 if env.get("OMP_NUM_THREADS") else max(1, _job_cpus(env) // start.count)
        if threads:
            env["OMP_NUM_THREADS"] = str(threads)
        if spec.command.kind == "program":
            env.setdefault("PYTHONUNBUFFERED", "1")
        fork = self._may_fork(env)
        for local_rank in range(start.count):
            number = start.first_rank + local_rank
            logs = self._log_folder(start.attempt, number)
            errors = os.path.join(logs or folder, "error.json" if logs else f"error{number}.json")
            args = tuple(a.replace("${local_rank}", str(local_rank)) for a in spec.command.args)
            order = m.Spawn(
                rank=number,
                command=replace(spec.command, args=args),
                cwd=spec.cwd,
                env=pack({**env, **torchrun_variables(spec, start, local_rank, env, errors)}),
                fork=fork,
                umask=spec.umask,
                threads=threads,
                report_after=spec.report_after,
                post_mortem=spec.post_mortem,
                import_path=spec.import_path,
                recorder=os.path.join(folder, f"r{number}"),
                exit_timeout=spec.shutdown_timeout,
                repeated=self._repeated,
            )
            silence = SilenceWatch(number, order.recorder, self._send)
            rank = Rank(
                number, local_rank, host, spec, logs, self.flow, self._send, payload, silence
            )
            self.ranks[number] = rank
            self._spawn(rank, order)

    def _spawn(self, rank: Rank, order: m.Spawn) -> None:
        mode = self._spec.streams.stdin if rank.rank == 0 else "none"
        with open(os.devnull) as nothing:
            stdin = 0 if mode == "inherit" else nothing.fileno()
            if mode == "forward":
                self.feeder = Feeder(self._send)
                stdin = self.feeder.reader
            rank.hand_over(stdin, lambda descriptors: self._template.spawn(order, descriptors))

    def _log_folder(self, attempt: int, rank: int) -> str | None:
        if not self._spec.logs.directory:
            return None
        folder = os.path.join(self._spec.logs.directory, f"attempt_{attempt}", str(rank))
        os.makedirs(folder, exist_ok=True)
        return folder

    def _may_fork(self, env: Mapping[str, str]) -> bool:
        if not wants_fork(self._spec, env):
            if self._spec.fork and (early := early_variables(self._spec, env)):
                self._say_slow(f"the script sets {early[0]}", "Export it instead")
            return False
        summary = self._template.summary
        if summary.unforkable:
            self._say_slow(summary.unforkable, "Leave that package out of --preload")
        elif early := early_variables(self._spec, env, summary.variables):
            self._say_slow(f"the script sets {early[0]}", "Export it instead")
        return not (summary.unforkable or early)

    def _say_slow(self, cause: str, remedy: str) -> None:
        self._send(m.Notice(NoticeCode.FORK_OBSTACLE, {"cause": cause, "remedy": remedy}))

    def signal(self, number: int, stop: bool) -> None:
        for rank in self.ranks.values():
            # A rank that has failed is left to finish its own clean-up.
            if not (stop and rank.is_failing):
                rank.signal(number, stop=stop)

    async def finish(self) -> None:
        self._finishing = True
        for rank in self.ranks.values():
            rank.signal(signal.SIGKILL, stop=True)
        await self._template.kill_all()
        for rank in self.ranks.values():
            rank.exited(None, lost="it cannot be killed, which points to a driver or a file system")
            rank.close()
        self.ranks.clear()
        if self.feeder:
            self.feeder.close()

    def _on_template(self, message: m.Message) -> None:
        match message:
            case m.Spawned(rank, pid) if rank in self.ranks:
                self.ranks[rank].started(pid)
            case m.Exited(rank, status) if rank in self.ranks:
                self.ranks[rank].exited(status, memory_ran_out=bool(status) and self._oom_killed())
            case m.Exited(status=status) if not self._finishing:
                how = signal_name(-status) if status < 0 else self._template.take_output()
                self._on_template_death(f"the process that hosts torch's store ended: {how}")

    def _oom_killed(self) -> bool:
        return oom_kills() > self._oom_kills

    def _on_template_death(self, reason: str) -> None:
        if reason.endswith("SIGKILL") and self._oom_killed():
            reason += ", out of memory"
        for rank in self.ranks.values():
            rank.exited(None, lost=reason)


def _job_cpus(env: Mapping[str, str]) -> int:
    """PBS often shares a host between jobs without confining them, and only tells their share."""
    share = env.get("NCPUS", "") if env.get("PBS_JOBID") else ""
    return min(usable_cpus(), int(share)) if share.isdecimal() else usable_cpus()


def early_variables(spec: RunSpec, env: Mapping[str, str], read: Sequence[str] = ()) -> list[str]:
    return [
        name
        for name, value in spec.early_variables.items()
        if matters_in_script(name, read) and (value is None or value != env.get(name))
    ]


def wants_fork(spec: RunSpec, env: Mapping[str, str]) -> bool:
    command = spec.command
    plain = command.kind != "program" and not command.python_flags
    return spec.fork and plain and not early_variables(spec, env)
