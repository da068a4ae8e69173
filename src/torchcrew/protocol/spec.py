"""What a user asks for: a job's hosts, and one run on them."""

import os
import sys
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from torchcrew.cluster.host_shares import HostShare
from torchcrew.cluster.hosts import Host
from torchcrew.cluster.layout import Layout
from torchcrew.cluster.wrapping import Wrapping

STDOUT, STDERR = 1, 2  # Descriptors, and also the bits of torchrun's --redirects and --tee.
ANYTHING = "*"  # Any variable, or a stream, a tracer or another setting that imports depend on.
SetupChanges = dict[str, tuple[bytes | None, bytes]]  # Variables before and after setup lines.


class Command(Struct, frozen=True):
    """What each rank runs. All but a "program" run in our interpreter, under our monitor."""

    kind: Literal["script", "module", "code", "call", "program"]
    target: str = ""
    args: tuple[str, ...] = ()
    python_flags: tuple[str, ...] = ()

    def words(self) -> list[str]:
        """As a shell would run it."""
        if self.kind == "program":
            return [self.target, *self.args]
        return [sys.executable, "-u", *self.python_flags, *self.switch(), self.target, *self.args]

    def folder(self, cwd: str) -> str:
        """The one that Python puts first on sys.path."""
        if self.kind in ("script", "call") and self.target:
            return os.path.dirname(os.path.realpath(os.path.join(cwd, self.target)))
        return cwd

    def switch(self) -> list[str]:
        """What tells Python that the target is no script."""
        return {"module": ["-m"], "code": ["-c"]}.get(self.kind, [])


class Logs(Struct, frozen=True):
    """Where output goes. The stream masks are by local rank, with -1 for all the others."""

    directory: str | None = None
    mode: int = 0o777  # That folder's, before the umask.
    redirects: dict[int, int] = {}
    tee: dict[int, int] = {}
    shown: tuple[int, ...] | None = None  # Local ranks.
    prefix: bool = False

    def on_console(self, local_rank: int, stream: int) -> bool:
        if self.shown is not None and local_rank not in self.shown:
            return False
        return self.teed(local_rank, stream) or not _selects(self.redirects, local_rank, stream)

    def teed(self, local_rank: int, stream: int) -> bool:
        return _selects(self.tee, local_rank, stream)


def _selects(masks: dict[int, int], local_rank: int, stream: int) -> bool:
    return bool(masks.get(local_rank, masks.get(-1, 0)) & stream)


class Streams(Struct, frozen=True):
    """The client's standard streams, which the ranks' own imitate."""

    terminals: dict[int, tuple[int, int]] = {}  # Rows and columns, by stream.
    merged: bool = False  # stdout and stderr are one file, so their order matters.
    stdin: Literal["inherit", "forward", "none"] = "none"


class Imports(Struct, frozen=True):
    """What a script's text says that it imports."""

    # Modules and their attributes, as in transformers.Trainer. False for one inside a function.
    targets: dict[str, bool] = {}
    own: tuple[str, ...] = ()  # The user's modules, which are never preloaded.


class RunSpec(Struct, frozen=True, kw_only=True):
    """One run: what its ranks execute, in which environment, and how they are watched."""

    command: Command
    cwd: str
    env: dict[str, bytes]  # Bytes, because a value need not be valid UTF-8.
    run_id: str
    umask: int = 0o022
    layout: Layout = Layout()
    logs: Logs = Logs()
    streams: Streams = Streams()
    role: str = "default"
    master_addr: str | None = None
    master_port: int = 0
    interface: str | None = None
    virtual_local_rank: bool = False
    preload: tuple[str, ...] = ()
    imports: Imports | None = Imports()  # None with --no-preload.
    fork: bool = True
    early_variables: dict[str, str] = {}  # Constants that the script sets above its heavy imports.
    set_below: dict[str, tuple[str, ...]] = {}  # The imports that may come before each of those.
    # The other variables that it may set, or ANYTHING, with the imports that surely come before.
    changing: dict[str, tuple[str, ...]] = {}
    import_folders: tuple[str, ...] = ()  # What it may add to sys.path.
    device_masks: dict[str, str] = {}  # Those that it always sets, like CUDA_VISIBLE_DEVICES.
    import_path: tuple[str, ...] = ()  # The caller's sys.path, for a "call".
    max_restarts: int = 0
    min_hosts: int | None = None  # The MIN of --nnodes MIN:MAX. `layout.hosts` is its MAX.
    host_timeout: float | None = None  # How long a silent host is waited for.
    shutdown_timeout: float = 30.0
    stall_after: float = 20.0  # 0 turns stall reports off.
    stall_timeout: float | None = None
    post_mortem: bool = False

    @property
    def report_after(self) -> float:
        """How long a rank waits before it tells the hub. 0 is for ever."""
        return min(filter(None, (self.stall_after, self.stall_timeout)), default=0.0)


class Keys(Struct, frozen=True):
    """A job's one certificate, which both ends of a connection must hold."""

    certificate: str
    private_key: str


class Project(Struct, frozen=True):
    """The folder that a served job mirrors on hosts that do not share it."""

    root: str
    marker: str  # A file under the root: a host that sees it shares the folder.
    parent: str | None = None  # Where the mirror goes on a host that does not.


EDITABLE = "version of "  # It begins the traits of a launcher that may change during a run.


class Rendezvous(Struct, frozen=True, kw_only=True):
    """Where the launchers of one run meet, when each host has its own."""

    host: str  # A name or an address. It is resolved anew at each try.
    port: int
    is_host: bool | None = None  # None: if `host` is this host, and the port is still free.
    node_rank: int | None = None  # None: the hub chooses.
    job_id: str = ""  # Launchers with another one are turned away.
    traits: dict[str, str] = {}  # Digests that stand in for a missing id, by what each is of.
    join_timeout: float = 600.0  # For the endpoint to answer, and for MIN hosts to come.
    dial_timeout: float | None = None  # If given, it takes the place of the first of those two.
    last_call: float = 3.0  # With MIN hosts, the wait for more before the first attempt.
    local_addr: str | None = None  # Where the other hosts reach this one.
    expected: tuple[str, ...] = ()  # The hosts' names, if known, to name those that are absent.
    key: str = ""  # TORCHCREW_KEY.


class HubConfig(Struct, frozen=True, kw_only=True):
    """One job: its hosts, how their agents are started, and how long it lives."""

    name: str
    hosts: tuple[Host, ...] = ()  # None at all means this host, or a batch job's allocation.
    slots_first: bool = True  # Slot counts outrank accelerators, except in an allocation.
    min_hosts: int | None = None  # With this many it goes on, and it takes lost ones back.
    starter: str | None = None
    wrapping: Wrapping = Wrapping()
    setup: tuple[str, ...] = ()
    served: bool = False
    batch: bool = False
    host_shares: tuple[HostShare, ...] = ()  # Of the batch job. The hub finds them itself.
    idle_timeout: float | None = None
    keys: Keys | None = None
    project: Project | None = None
    rendezvous: Rendezvous | None = None  # Then it has no `hosts`: they come by themselves.

    @property
    def is_open(self) -> bool:
        """Whether hosts may join the job after its start, and leave it."""
        return bool(self.rendezvous or self.min_hosts)


class JoinToken(Struct, frozen=True):
    """What an agent needs to find its hub."""

    addresses: tuple[str, ...]
    port: int
    keys: Keys
    starter: str
    hosts: tuple[str, ...]


class JobEnd(Struct, frozen=True, kw_only=True):
    """Why a served job ended. Its hub writes this to the job's log, as a last line of JSON."""

    version: int = 1
    job: str  # Its name, since a log that the user has named may hold earlier jobs too.
    reason: str


def pack(env: Mapping[str, str]) -> dict[str, bytes]:
    return {name: os.fsencode(value) for name, value in env.items()}


def unpack(env: Mapping[str, bytes]) -> dict[str, str]:
    return {name: os.fsdecode(value) for name, value in env.items()}


def with_instead(
    imports: Mapping[str, tuple[str, ...]], instead: Mapping[str, list[str]]
) -> dict[str, tuple[str, ...]]:
    """Add to each list of imports what is shared in place of those that are left to the ranks."""
    return {
        name: (*targets, *(module for target in targets for module in instead.get(target, ())))
        for name, targets in imports.items()
    }
