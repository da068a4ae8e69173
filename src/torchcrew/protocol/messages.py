"""Everything that crosses a channel. docs/architecture.md shows who sends what, and when."""

from typing import Literal

from msgspec import Struct

from torchcrew.diagnosis.observations import Ending, Raised, Report, Snapshot, Stack
from torchcrew.protocol.spec import Command, Project, RunSpec

CHUNK = 1 << 20  # Calls, results and files travel in pieces of this size.


class Message(Struct, tag=True):
    pass


class Question(Message, kw_only=True):
    """The hub asks agents, and matches their answers by the token."""

    token: int = 0


class Answer(Message, kw_only=True):
    token: int = 0
    error: str = ""
    usage: bool = True  # Whether the error is the user's input.


class Ping(Message):
    pass


class Refusal(Message):
    text: str
    usage: bool = False


# From a client to the hub.


class Launch(Message):
    spec: RunSpec
    warm_only: bool = False  # Start the templates, and no rank.


class Payload(Message):
    """A piece of a pickled call. An empty one ends it."""

    data: bytes


class Signal(Message):
    number: int
    stop: bool = False
    at_once: bool = False  # Give the ranks no time to save.


class Input(Message):
    data: bytes  # Empty at the end of the file.


class Resize(Message):
    terminals: dict[int, tuple[int, int]]


class Written(Message):
    """The client has written this much of a rank's output, so its agent may send more."""

    rank: int
    size: int


class GetStatus(Message):
    pass


class GetStacks(Message):
    pass


class GetLogs(Message):
    follow: bool = False


class Attach(Message):
    """Subscribe to the debugger's events."""


class DebugLine(Message):
    rank: int
    line: str


class Quit(Message):
    """End the run from the debugger."""


class Shutdown(Message):
    pass


class Manifest(Message):
    files: dict[str, str]  # A stamp that changes with the file, by relative path.


class FileChunk(Message):
    path: str
    mode: int
    data: bytes
    first: bool


class Commit(Question):
    """Put the files that were sent in place, and remove these."""

    removed: tuple[str, ...] = ()


# From the hub to a client.


class Status(Message, kw_only=True):
    name: str
    state: Literal["starting", "ready", "running"]
    hosts: list[str]
    mirrored: bool = False
    runs: int = 0
    command: str = ""
    world_size: int = 0
    paused: list[int] = []
    last_status: int | None = None


class Started(Message):
    spec: RunSpec
    counts: list[int]  # Ranks on each host.
    hosts: list[str]
    attempt: int


class Notice(Message):
    text: str


class Stalled(Message):
    report: Report


class Failed(Message):
    report: Report


class Ended(Message):
    status: int
    preempted: bool = False


class Stacks(Answer):
    snapshots: list[Snapshot]


class Wanted(Message):
    paths: list[str]


class Done(Answer):
    pass


# Between the hub and an agent.


class Join(Message):
    index: int
    version: str
    address: str = ""  # Its own, on the route to the hub.
    hub_address: str = ""


class Adopt(Question):
    host: str
    name: str
    window: int  # How much output may be on its way to the client.
    project: Project | None = None
    setup: dict[str, tuple[bytes | None, bytes]] = {}  # What a batch script's setup changed.


class Adopted(Answer):
    mirrored: bool = False


class Prepare(Question):
    spec: RunSpec
    alone: bool  # The run has one host.
    first: bool  # This host has the store.
    run: bool = True  # False when it only warms the template.


class Prepared(Answer):
    accelerator: str = ""
    accelerators: int = 0
    cpus: int = 1
    port: int = 0  # The store's, from the first host.
    address: str = ""  # That of the interface that the user named.


class Start(Message):
    first_rank: int
    count: int
    world_size: int
    node_rank: int
    nodes: int
    master_addr: str
    master_port: int
    attempt: int


class Look(Question):
    """Take a snapshot of every rank."""


class Finish(Question):
    """End whatever still lives of this attempt."""


class Output(Message):
    rank: int
    stream: int
    data: bytes


class InputTaken(Message):
    pass


class RankEnded(Message):
    ending: Ending
    gone: bool = True  # False while it is still on its way out.


# From a rank, most of them passed on to the hub.


class Armed(Message):
    """The probe listens, and the signal for a stack dump has its handler."""


class GetCall(Message):
    pass


class Result(Message):
    rank: int
    data: bytes


class Leaving(Message):
    time: float
    status: int
    raised: Raised | None = None
    stack: Stack = ()
    exit_message: str = ""
    preempted: bool = False
    caught: Raised | None = None


class ThreadFailed(Message):
    text: str


class Waiting(Message):
    rank: int
    seconds: float
    timeout: float | None = None  # The groups' own, where it was lifted for the debugger.


class Moving(Message):
    rank: int


class Prompt(Message):
    """A rank's pdb waits for a line."""

    rank: int
    place: str
    output: str
    prompt: str
    reason: str = ""  # Set when it has just paused.


class Resumed(Message):
    rank: int
    output: str = ""


# Between an agent and its template.


class TemplateReady(Message):
    error: str = ""
    variables: list[str] = []  # Those that the preloaded packages read as they were imported.
    site_folders: dict[str, int] = {}  # Modification times.
    unforkable: str = ""


class CountDevices(Message):
    env: dict[str, bytes]


class Devices(Message):
    kind: str = ""
    count: int = 0


class Spawn(Message, kw_only=True):
    """Start a rank. Its descriptors travel beside the channel."""

    rank: int
    command: Command
    cwd: str
    env: dict[str, bytes]
    fork: bool
    umask: int = 0o022
    threads: int = 0  # 0 when the user chose.
    patience: float = 0.0
    post_mortem: bool = False
    import_path: tuple[str, ...] = ()


class SpawnStore(Message):
    pass


class Spawned(Message):
    rank: int
    pid: int


class Exited(Message):
    rank: int  # -1 for the store.
    status: int


class Sweep(Message):
    pass


class Swept(Message):
    pass


def _leaves(kind: type[Message]) -> list[type[Message]]:
    children = kind.__subclasses__()
    return [leaf for child in children for leaf in _leaves(child)] if children else [kind]


KINDS = tuple(_leaves(Message))
