"""Run the ssh, srun or mpiexec that starts each host's agent, and tell the server what it does."""

import asyncio
import itertools
import os
import random
import socket
import tempfile
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from contextlib import nullcontext, suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from torchcrew.cluster.environment import JOIN_TOKEN
from torchcrew.errors import TorchcrewError
from torchcrew.hub.server import Server, allow_descriptors
from torchcrew.hub.state import events
from torchcrew.protocol import messages as m
from torchcrew.protocol.link import CloseReason, Link
from torchcrew.protocol.spec import HubConfig, JoinToken
from torchcrew.schedulers.shell import login_was_dropped
from torchcrew.schedulers.starters import StarterCommand, agent_starts
from torchcrew.system.event_loop import background
from torchcrew.system.network import own_addresses
from torchcrew.system.processes import our_python

_MOST_SSH_AT_ONCE = 32
_MOST_SSH_IF_DROPPED = 8  # By default, sshd begins to drop logins at 10 unfinished ones.
_LOGIN_PAUSES = (1, 1, 2, 4, 8)  # The longest, before each further try of a dropped login.
_REDIAL_PAUSES = (0.5, 1, 2, *[4] * 30, 30)  # In the end rarely, lest a server ban us.
# Whether the server dropped a login before it began. None, for one that will not be tried again.
_Dropped = asyncio.Future[bool] | None


class AgentLauncher:
    """The starters' processes, from the job's start to its end. Agents dial the hub's `port`."""

    def __init__(self, config: HubConfig, server: Server, port: int) -> None:
        self._config, self._server, self._port = config, server, port
        self._processes: list[Process] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._redials: dict[int, asyncio.Task[None]] = {}  # By the host's index.
        self._token_file = ""
        self._dialing = asyncio.Semaphore(_MOST_SSH_AT_ONCE)
        self._narrowed: asyncio.Semaphore | None = None
        self._addresses = own_addresses()
        server.on_all_joined = self._remove_token_file

    def start(self) -> None:
        allow_descriptors(4 * len(self._config.hosts) + 256)
        try:
            starts = self._starts()
        except (TorchcrewError, OSError) as error:
            return self._server.post(events.NoStarter(str(error)))
        if self._config.starter != "ssh":
            self._watchers = [background(self._watch(start)) for start in starts]
            return

        def dial(index: int, *, first: bool = False) -> None:
            if index not in self._redials or self._redials[index].done():
                self._redials[index] = background(self._reach(index, starts[index], first))

        self._server.on_out_of_reach = dial
        for index in range(len(starts)):
            dial(index, first=True)

    async def close(self) -> None:
        """Agents end when their connection does. This waits for that, then signals the starters."""
        all_connected = len(self._server.agents) == len(self._config.hosts)
        self._server.close_agents()
        for task in (*self._watchers, *self._redials.values()):
            task.cancel()
        first_wait = 3 if all_connected else 0.3
        for timeout, end in ((first_wait, Process.terminate), (2, Process.kill), (1, Process.kill)):
            living = [each for each in self._processes if each.returncode is None]
            if living:
                exits = [asyncio.create_task(each.wait()) for each in living]
                await asyncio.wait(exits, timeout=timeout)
            for process in living:
                with suppress(ProcessLookupError):
                    end(process)
        self._remove_token_file()

    def _remove_token_file(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._token_file)

    def _starts(self) -> list[StarterCommand]:
        config, env = self._config, dict(os.environ)
        assert config.starter
        names = [host.name for host in config.hosts]
        starts = partial(agent_starts, config.starter, names, wrapping=config.wrapping)
        if config.starter == "ssh":
            command = our_python("agent.main", "stdio", config.name)
            return starts(command, env, setup=config.setup)
        assert config.keys
        token = JoinToken(self._addresses, self._port, config.keys, config.starter, tuple(names))
        text = msgspec.json.encode(token).decode()
        if config.starter != "pbs_tmrsh":
            command = our_python("agent.main", "variable")
            return starts(command, {**env, JOIN_TOKEN: text})
        # pbs_tmrsh carries nothing but argv, which every user can read.
        home = os.path.expanduser("~")
        descriptor, self._token_file = tempfile.mkstemp(prefix=".torchcrew-", dir=home)
        with open(descriptor, "w") as file:
            file.write(text)
        command = our_python("agent.main", "file", self._token_file)
        return starts(command, env)

    async def _reach(self, index: int, start: StarterCommand, first: bool) -> None:
        """Run ssh until it leads to an agent: the host's own if that lives, and else a new one."""
        pauses = itertools.chain(_REDIAL_PAUSES, itertools.repeat(_REDIAL_PAUSES[-1]))
        while first or self._is_missed(index):
            if await self._log_in(start):
                return
            first = False
            self._server.on_dial_failed(index)
            await asyncio.sleep(next(pauses))

    async def _log_in(self, start: StarterCommand) -> bool:
        """A jump host drops a crowd of new connections. They are tried again, a few at once."""
        for pause in _LOGIN_PAUSES:
            dropped: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
            if (answered := await self._dial_in_turn(start, dropped)) or not await dropped:
                return answered
            self._narrowed = self._narrowed or asyncio.Semaphore(_MOST_SSH_IF_DROPPED)
            await asyncio.sleep(random.uniform(0.1, pause))
        return await self._dial_in_turn(start, None)

    async def _dial_in_turn(self, start: StarterCommand, dropped: _Dropped) -> bool:
        async with self._dialing, self._narrowed or nullcontext():
            return await self._dial(start, dropped)

    def _is_missed(self, index: int) -> bool:
        reached = self._server.reaches(index)
        return bool(self._config.min_hosts) if reached is None else not reached

    async def _dial(self, start: StarterCommand, dropped: _Dropped) -> bool:
        """Whether an agent has answered. The link is its own stdin and stdout."""
        ours, theirs = socket.socketpair()
        link, answered = (
            Link(m.Join, skip_greeting=True),
            asyncio.get_running_loop().create_future(),
        )

        def on_join(join: m.Join) -> None:
            _settle(dropped, False)
            if join.hub_address not in ("", *self._addresses):  # A tunnel's, or a jump host's.
                join = replace(join, hub_address=self._addresses[0])
            self._server.add_agent(link, join)
            if not answered.done():
                answered.set_result(not (join.resumes and link.closed))

        def on_close(reason: CloseReason) -> None:
            if reason.kind != "hung_up":  # Then ssh's own output says more.
                _settle(dropped, False)
                self._fail(start, str(reason))
            if not answered.done():
                answered.set_result(False)

        link.on_message, link.on_close = on_join, on_close
        await link.attach(ours)
        self._watchers = [each for each in self._watchers if not each.done()]
        self._watchers.append(background(self._watch(start, theirs, dropped)))
        return bool(await answered)

    async def _watch(
        self, start: StarterCommand, channel: socket.socket | None = None, dropped: _Dropped = None
    ) -> None:
        try:
            with channel or nullcontext():
                process = await self._spawn(start, channel)
        except OSError as error:
            _settle(dropped, False)
            self._fail(start, f"cannot run {start.argv[0]}: {error.strerror}")
            return
        output = process.stderr or process.stdout
        assert output
        said = ""
        while text := (await output.read(1 << 16)).decode(errors="replace"):
            said = (said + text)[-4096:]
            self._server.post(events.StarterOutput(start.hosts, text))
        status = await process.wait()
        self._processes.remove(process)
        if not _settle(dropped, login_was_dropped(said)):
            self._fail(start, f"{os.path.basename(start.argv[0])} exited with status {status}")

    async def _spawn(self, start: StarterCommand, channel: socket.socket | None) -> Process:
        process = await asyncio.create_subprocess_exec(
            *start.argv,
            env=start.env,
            stdin=channel.fileno() if channel else DEVNULL,
            stdout=channel.fileno() if channel else PIPE,
            stderr=PIPE if channel else STDOUT,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def _fail(self, start: StarterCommand, reason: str) -> None:
        self._server.post(events.StarterFailed(start.hosts, reason))


def _settle(dropped: _Dropped, value: bool) -> bool:
    """Returns whether this has made it True."""
    if dropped is None or dropped.done():
        return False
    dropped.set_result(value)
    return value
