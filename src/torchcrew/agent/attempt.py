"""One attempt's ranks on this host."""

import asyncio
import os
import signal
import socket
from collections.abc import Mapping

from msgspec.structs import replace

from torchcrew.agent.forking import can_fork, changed_above_torch
from torchcrew.agent.movement import MovementWatch
from torchcrew.agent.preload_plan import PreloadPlan
from torchcrew.agent.rank import RankProcess
from torchcrew.agent.rank_env import shared_by_ranks, torchrun_variables
from torchcrew.agent.streams import InputPipe, OutputCredit, Send, Stream, open_streams
from torchcrew.agent.template import TemplateProcess
from torchcrew.cluster.layout import REPLICA_ID
from torchcrew.diagnosis.observations import Snapshot
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.pieces import Pieces
from torchcrew.protocol.spec import pack
from torchcrew.system.event_loop import background
from torchcrew.system.folders import make_folder
from torchcrew.system.processes import FORWARDED
from torchcrew.system.resources import oom_kills
from torchcrew.text import signal_name


class LocalAttempt:
    """Starts this host's ranks, passes the hub's orders to them, and kills them at the end.

    `plan` and `env` are as this host sees them.
    """

    def __init__(
        self,
        config: m.Configure,
        plan: PreloadPlan,
        env: Mapping[str, str],
        template: TemplateProcess,
        send: Send,
    ) -> None:
        self._config, self._spec, self._env = config, plan.spec, env
        self._plan = plan
        self._template, self._send = template, send
        self._call = Pieces(fetch=send, deliver=self._pass_to_rank)
        self._ranks: dict[int, RankProcess] = {}
        self._credit = OutputCredit(send, config.window)
        self._input: InputPipe | None = None
        self._watches: list[asyncio.Task[None]] = []
        self._oom_kills = oom_kills()
        self._has_started = self._finishing = False

    def start(self, start: m.Start, listener: socket.socket | None, *, repeated: bool) -> None:
        """The first host has the store's `listener`. A `repeated` run is not this agent's first."""
        self._has_started = True
        self._template.on_message = self._on_template
        self._template.on_death = self._on_template_death
        if listener:
            self._template.spawn(m.SpawnStore(), [listener.fileno()])
        try:
            self._start_ranks(start, repeated)
        except (TorchcrewError, OSError) as error:
            self._send(m.Refusal(UsageError(f"cannot start ranks on {self._config.host}: {error}")))
        if after := self._spec.report_after:
            ranks, paused = list(self._ranks.values()), self._credit.paused
            watch = MovementWatch(ranks, after, start.master_port, lambda: paused, self._send)
            self._watches.append(background(watch.run()))
            if timeout := self._spec.stall_timeout:
                from torchcrew.agent.idleness import count_idle_seconds

                counting = count_idle_seconds(ranks, timeout, start.master_port)
                self._watches.append(background(counting))

    def _start_ranks(self, start: m.Start, repeated: bool) -> None:
        spec, folder = self._spec, make_folder(self._config.name)
        env, threads = shared_by_ranks(spec, start, self._env)
        node = str(start.node_rank)
        env = {name: value.replace(REPLICA_ID, node) for name, value in env.items()}
        words = [word.replace(REPLICA_ID, node) for word in spec.command.args]
        fork = self._may_fork()
        for local_rank in range(start.count):
            rank = start.first_rank + local_rank
            logs = self._log_folder(start.attempt, rank)
            errors = os.path.join(logs or folder, "error.json" if logs else f"error{rank}.json")
            args = tuple(a.replace("${local_rank}", str(local_rank)) for a in words)
            order = m.Spawn(
                rank=rank,
                command=replace(spec.command, args=args),
                cwd=spec.cwd,
                env=pack({**env, **torchrun_variables(spec, start, local_rank, env, errors)}),
                fork=fork,
                umask=spec.umask,
                threads=threads,
                report_after=spec.report_after,
                post_mortem=spec.post_mortem,
                import_path=spec.import_path,
                recorder=os.path.join(folder, f"r{rank}"),
                exit_timeout=spec.shutdown_timeout,
                repeated=repeated,
                early_variables=spec.early_variables,
                set_below=spec.set_below,
                changing=spec.changing,
                import_folders=spec.import_folders,
            )
            self._spawn(order, open_streams(rank, local_rank, spec, logs, self._credit))
        if self._template.death:
            raise TorchcrewError(self._template.death)

    def control(self, message: m.Control | m.ForAllRanks) -> None:
        match message:
            case m.Signal():
                self._signal(message.number, stop=message.stop)
            case m.Written():
                self._credit.written(message.size)
            case m.Input():
                if self._input:
                    self._input.feed(message.data)
            case m.Payload():
                self._call.add(message)
            case m.DebugLine() | m.ResultTaken():
                self._pass_to_rank(message)
            case m.StopWaiting() | m.SaveLastCall() | m.SampleFaster():
                for each in self._ranks.values():
                    each.send_to_monitor(message)
            case m.Resize():
                for stream in (stream for rank in self._ranks.values() for stream in rank.streams):
                    if stream.number in message.terminals:
                        stream.resize(message.terminals[stream.number])

    def _pass_to_rank(self, message: m.ForRank) -> None:
        if rank := self._ranks.get(message.rank):
            rank.send_to_monitor(message)

    async def snapshots(self, token: int) -> list[Snapshot]:
        return await asyncio.gather(*(rank.snapshot(token) for rank in self._ranks.values()))

    def pids(self) -> dict[int, int]:
        return {rank: each.pid for rank, each in self._ranks.items() if each.pid and not each.gone}

    async def finish(self) -> None:
        """Kill every process of this attempt, and report the ranks that have not exited."""
        if not self._has_started:
            return
        self._finishing = True
        for watch in self._watches:
            watch.cancel()
        for rank in self._ranks.values():
            rank.signal(signal.SIGKILL, stop=True)
        await self._template.kill_all()
        for rank in self._ranks.values():
            rank.exited(None, lost="it cannot be killed, which points to a driver or a file system")
            rank.close()
        self._plan.finish(completed=all(rank.has_completed for rank in self._ranks.values()))
        self._ranks.clear()
        self._template.take_output()  # The store's warnings are no concern of the next run.
        if self._input:
            self._input.close()

    def _spawn(self, order: m.Spawn, streams: list[Stream]) -> None:
        rank = RankProcess(order, self._config.host, streams, self._call, self._send)
        rank.on_imports = self._plan.on_rank
        self._ranks[order.rank] = rank
        mode = self._spec.streams.stdin if order.rank == 0 else "none"
        if mode == "forward":
            self._input = InputPipe(self._send)
            rank.spawn(self._template, self._input.reader)
        else:
            with open(os.devnull) as nothing:
                rank.spawn(self._template, 0 if mode == "inherit" else nothing.fileno())

    def _log_folder(self, attempt: int, rank: int) -> str | None:
        if not self._spec.logs.directory:
            return None
        os.makedirs(self._spec.logs.directory, self._spec.logs.mode, exist_ok=True)
        folder = os.path.join(self._spec.logs.directory, f"attempt_{attempt}", str(rank))
        os.makedirs(folder, exist_ok=True)
        return folder

    def _may_fork(self) -> bool:
        spec = self._spec
        if not can_fork(spec):
            return False
        if cause := changed_above_torch(spec) or self._template.summary.unforkable:
            self._send(m.Notice(NoticeCode.FORK_OBSTACLE, {"cause": cause}))
        return not cause

    def _signal(self, number: int, *, stop: bool) -> None:
        for rank in self._ranks.values():
            if number in FORWARDED and not stop:
                rank.warn(number)
            elif not (stop and rank.is_failing):  # That one is left to finish its own clean-up.
                rank.signal(number, stop=stop)

    def _on_template(self, message: m.Spawned | m.Exited) -> None:
        rank = self._ranks.get(message.rank)
        if isinstance(message, m.Spawned):
            if rank:
                rank.started(message.pid)
        elif rank:
            rank.exited(message.status, memory_ran_out=bool(message.status) and self._oom_killed())
        elif not self._finishing:
            status = message.status
            how = signal_name(-status) if status < 0 else self._template.take_output()
            self._lose_ranks(f"the process that hosts torch's store ended: {how}", status)

    def _on_template_death(self, status: int | None) -> None:
        if self._ranks and (output := self._template.take_output()):
            self._send(m.Notice(NoticeCode.TEMPLATE_OUTPUT, {"output": output}))
        self._lose_ranks(self._template.death, status)

    def _lose_ranks(self, reason: str, status: int | None) -> None:
        """`status` is that of the process that they cannot do without."""
        if status == -signal.SIGKILL and self._oom_killed():
            reason += ", out of memory"
        for rank in self._ranks.values():
            rank.exited(None, lost=reason)

    def _oom_killed(self) -> bool:
        return oom_kills() > self._oom_kills
