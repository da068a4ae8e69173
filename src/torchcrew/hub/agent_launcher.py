"""Start an agent on each host, and say why if one does not arrive."""

import asyncio
import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

import msgspec

from torchcrew.cluster.environment import JOIN_TOKEN
from torchcrew.hub.membership import Membership
from torchcrew.protocol import messages as m
from torchcrew.protocol.errors import HostStartError
from torchcrew.protocol.link import CloseReason, Link
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import HubConfig, JoinToken
from torchcrew.schedulers.starters import Start, agent_starts
from torchcrew.system.processes import our_python
from torchcrew.text import some

_QUIET_SECONDS = 15
_JOIN_SECONDS = 120
_SETUP_SECONDS = 600  # Setup lines may install things.
_MOST_SSH_AT_ONCE = 32
_MOST_KEPT = 1 << 15
_MOST_QUOTED = 8
# After any of these, srun or mpiexec would go on waiting for the other hosts.
_TASK_FAILED = re.compile(
    r"srun: error: .*tasks? .*: (Exited|Killed|Segm|Abort)|launch failed"
    r"|torchcrew: .* ended with status|ssh: (Could not|connect to)|Permission denied \("
    r"|Host key verification failed"
)
_HINTS = {
    r"No module named '?torchcrew": "Install torchcrew there, for {python}",
    r"{python}.*(No such file|not found)|execve\(\)": "Every host needs this Python, at {python}",
    r"Permission denied \(|Too many authentication": (
        "ssh must work without a password prompt: set up a key with ssh-copy-id"
    ),
    r"Host key verification failed": "Connect once with ssh, and accept the host's key",
    r"Could not resolve|Connection (refused|timed out)|No route to|is unreachable": (
        "Check the host's name, and that ssh reaches it"
    ),
}


class AgentLauncher:
    def __init__(self, config: HubConfig, crew: Membership, port: int) -> None:
        self._config, self._crew, self._port = config, crew, port
        self._processes: list[asyncio.subprocess.Process] = []
        self._watchers: list[asyncio.Future[None]] = []
        self._said: dict[str, str] = {}
        self._ticket_file = ""
        self._dialing = asyncio.Semaphore(_MOST_SSH_AT_ONCE)

    async def gather(self, say: Callable[[m.Notice], None]) -> None:
        for start in self._starts():
            self._watchers.append(asyncio.ensure_future(self._run(start)))
        complete, names = self._crew.complete, [host.name for host in self._config.hosts]
        await asyncio.wait([complete], timeout=_QUIET_SECONDS)
        if not complete.done():
            say(m.Notice(NoticeCode.HOSTS_AWAITED, {"hosts": some(self._absent(names))}))
        patience = _SETUP_SECONDS if self._config.setup else _JOIN_SECONDS
        # A thousand hosts that read Python from one file system are slow, but keep arriving.
        while not complete.done():
            before = self._absent(names)
            await asyncio.wait([complete], timeout=patience)
            if self._absent(names) == before:
                self._fail(names, f"no answer in {patience} s")
        await self._crew.complete
        self._remove_ticket()

    async def disband(self) -> None:
        """Agents end when their connection does. This waits for that, and then insists."""
        for watcher in self._watchers:
            watcher.cancel()
        joined = all(member.link and not member.lost for member in self._crew.members)
        for patience, end in ((3 if joined else 0.3, "terminate"), (2, "kill"), (1, "kill")):
            living = [each for each in self._processes if each.returncode is None]
            if living:
                await asyncio.wait(
                    [asyncio.ensure_future(each.wait()) for each in living], timeout=patience
                )
            for process in living:
                with suppress(ProcessLookupError):
                    getattr(process, end)()
        self._remove_ticket()

    def _remove_ticket(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._ticket_file)

    def _starts(self) -> list[Start]:
        config, env = self._config, dict(os.environ)
        assert config.starter
        names = [host.name for host in config.hosts]
        if config.starter == "ssh":
            command = our_python("agent.main", "stdio")
            return agent_starts("ssh", names, command, env, setup=config.setup)
        assert config.keys
        ticket = JoinToken(_own_addresses(), self._port, config.keys, config.starter, tuple(names))
        text = msgspec.json.encode(ticket).decode()
        if config.starter != "pbs_tmrsh":
            command = our_python("agent.main", "variable")
            return agent_starts(config.starter, names, command, {**env, JOIN_TOKEN: text})
        # pbs_tmrsh carries nothing but argv, which every user can read.
        descriptor, self._ticket_file = tempfile.mkstemp(
            prefix=".torchcrew-", dir=os.path.expanduser("~")
        )
        with open(descriptor, "w") as file:
            file.write(text)
        command = our_python("agent.main", "file", self._ticket_file)
        return agent_starts(config.starter, names, command, env)

    async def _run(self, start: Start) -> None:
        try:
            process = await (self._open_pipe if self._config.starter == "ssh" else self._spawn)(
                start
            )
        except OSError as error:
            self._fail(start.hosts, f"cannot run {start.argv[0]}: {error.strerror}")
            return
        output = process.stderr or process.stdout
        assert output
        key, loop = start.hosts[0], asyncio.get_running_loop()
        while data := await output.read(1 << 16):
            said = self._said.get(key, "")
            if len(said) < _MOST_KEPT:
                said = self._said[key] = said + data.decode(errors="replace")
                if start.hosts[1:] and _TASK_FAILED.search(said):
                    loop.call_later(0.5, self._fail, start.hosts, "a task failed")
        status = await process.wait()
        self._fail(start.hosts, f"{os.path.basename(start.argv[0])} exited with status {status}")

    async def _spawn(
        self, start: Start, channel: socket.socket | None = None
    ) -> asyncio.subprocess.Process:
        process = await asyncio.create_subprocess_exec(
            *start.argv,
            env=start.env,
            stdin=channel.fileno() if channel else asyncio.subprocess.DEVNULL,
            stdout=channel.fileno() if channel else asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE if channel else asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    async def _open_pipe(self, start: Start) -> asyncio.subprocess.Process:
        """Over ssh, the channel is the agent's own stdin and stdout."""
        await self._dialing.acquire()  # A jump host drops a crowd of new connections.
        ours, theirs = socket.socketpair()
        link = Link(m.AgentToHub, skip_greeting=True)

        def on_first(message: m.Message) -> None:
            self._dialing.release()
            if isinstance(message, m.Join):
                self._crew.admit(link, message)

        def on_garbage(reason: CloseReason) -> None:
            if reason.kind != "hung_up":  # Then ssh's words say more.
                self._fail(start.hosts, str(reason))

        link.on_message, link.on_close = on_first, on_garbage
        await link.attach(ours)
        with theirs:
            return await self._spawn(start, theirs)

    def _absent(self, names: list[str]) -> list[str]:
        pairs, asked = zip(self._config.hosts, self._crew.members, strict=True), set(names)
        return [host.name for host, member in pairs if host.name in asked and not member.link]

    def _fail(self, names: list[str], what: str) -> None:
        if self._crew.complete.done():
            return
        absent = self._absent(names)
        said = self._said.get((absent or names)[0]) or self._said.get(names[0], "")
        if self._config.starter == "pbs_tmrsh" and not said:
            what += "; PBS puts the reason in the job's own output file"
        self._crew.give_up(_complaint(absent or names, what, said))


def _complaint(absent: list[str], what: str, said: str) -> HostStartError:
    """`said` is the starter's output, in which mpiexec buries the cause under pages of advice."""
    lines = [line for line in dict.fromkeys(said.splitlines()) if line.strip(" -")]
    quoted, hints = lines[-_MOST_QUOTED:], []
    for pattern, hint in _HINTS.items():
        pattern = pattern.replace("{python}", re.escape(sys.executable))
        if any(re.search(pattern, line) for line in lines):
            quoted = [
                line for line in lines if re.search(pattern, line) or _TASK_FAILED.search(line)
            ]
            hints = [hint.format(python=sys.executable)]
            break
    # The other absent hosts may merely be slower.
    words = {word.partition(".")[0] for word in re.findall(r"[\w.-]+", " ".join(quoted))}
    blamed = [name for name in absent if name.partition(".")[0] in words] or absent
    return HostStartError(blamed, quoted[:_MOST_QUOTED], "".join(hints), what)


def _own_addresses() -> tuple[str, ...]:
    """Where agents may find us, the likeliest first: the one that our name resolves to."""
    import psutil

    from torchcrew.system.network import resolve

    found = [
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == family and not entry.address.startswith(("127.", "::1", "fe80"))
    ]
    named = resolve(socket.gethostname())
    return tuple(sorted(found, key=lambda address: address != named)) or ("127.0.0.1",)
