"""Everything that crosses a socket. The unions at the end say what each link may carry.

docs/architecture.md shows the order in which a run sends them.
"""

from typing import Literal

from msgspec import Struct

from torchcrew.cluster.layout import Layout
from torchcrew.diagnosis.observations import RankExit, SafeStep, Snapshot
from torchcrew.diagnosis.overview import Overview
from torchcrew.diagnosis.report import Report
from torchcrew.diagnosis.stragglers import Period
from torchcrew.errors import TorchcrewError
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import Command, Project, RunSpec, SetupChanges
from torchcrew.system.resources import Gpu

CHUNK = 1 << 20  # Calls, results and files travel in pieces of this size.
SPARE_TIMEOUT, HOST_TIMEOUT = 8.0, 300.0  # If the run can do without a silent host, and if not.
PauseKind = Literal["breakpoint", "post_mortem"]


class Message(Struct, tag=True):
    """The base of all messages. On the wire, each is tagged with its class's name."""


class Question(Message, kw_only=True):
    """A request whose answer repeats its token, so that a late answer is known for one."""

    token: int = 0


class Answer(Message, kw_only=True):
    """The reply to the question with the same token."""

    token: int = 0


class Ping(Message):
    """A sign of life, for a peer on another host."""


class Refusal(Answer):
    """What was asked for cannot be done."""

    error: TorchcrewError


class Done(Answer):
    """What was asked for has been done."""


class Notice(Message):
    """A remark for the user. Code that acts on one looks at `code` and `fields`."""

    code: NoticeCode
    fields: dict[str, str | int | float] = {}

    @property
    def text(self) -> str:
        return self.code.sentence.format_map(self.fields)


# From a client to the hub.


class RunRequest(Message):
    """A request for a run."""

    spec: RunSpec
    warm_only: bool = False  # Start the templates, and no rank.
    record_id: str = ""


class Payload(Message):
    """The piece of a pickled call that a rank has asked for. Each but the last has CHUNK bytes."""

    rank: int
    index: int
    count: int  # Of the call's pieces.
    data: bytes


class ResultTaken(Message):
    """The client has taken a Result, so its rank may send another."""

    rank: int


class Signal(Message):
    """A signal for the ranks. With `stop`, the run is to end."""

    number: int
    stop: bool = False
    at_once: bool = False  # Give the ranks no time to save.


class StopWaiting(Message):
    """The run has failed or is deadlocked, so an exiting rank's device may never finish."""


class SampleFaster(Message):
    """Some rank's cost is too near the limit to judge, so sample more often for a while."""


class Input(Message):
    """A piece of rank 0's standard input. An empty one ends it."""

    data: bytes


class Resize(Message):
    """The new rows and columns of the client's terminals, by stream."""

    terminals: dict[int, tuple[int, int]]


class Written(Message):
    """The client has written this much of a rank's output, so its agent may send more."""

    rank: int
    size: int


class GetStatus(Message):
    """A request for the job's HubStatus."""


class GetOverview(Message):
    """A request for the RunOverview."""


class GetLogs(Message):
    """A request for the latest run's output, which Done ends."""

    follow: bool = False


class Attach(Message):
    """A request for the debugger's events. Done follows the prompts that are open."""


class DebugLine(Message):
    """A line for a paused rank's pdb."""

    rank: int
    line: str


class Quit(Message):
    """A request from the debugger to end the run."""


class Shutdown(Message):
    """A request to end the job. The hub hangs up when it has."""

    run_only: bool = False  # End its run, and leave the job.


class FileList(Message):
    """The project's files, which the hub answers with Wanted."""

    files: dict[str, str]  # A stamp that changes with the file, by relative path.


class FileChunk(Message):
    """A piece of a project's file. One that is shorter than CHUNK is the last."""

    path: str
    mode: int
    data: bytes
    first: bool


class Commit(Question):
    """A request to confirm the files that were sent, and to remove these."""

    removed: tuple[str, ...] = ()


# From the hub to a client.


class HubStatus(Message, kw_only=True):
    """What the job is doing."""

    name: str
    state: Literal["starting", "ready", "running"]
    hosts: list[str]
    mirrored: bool = False
    runs: int = 0
    record_id: str = ""  # Of its latest run, if it is known.
    command: str = ""
    world_size: int = 0
    paused: list[int] = []
    last_status: int | None = None


class Started(Message):
    """An attempt's ranks have been placed."""

    spec: RunSpec
    counts: list[int]  # Ranks on each host.
    hosts: list[str]
    attempt: int
    hub: str = ""  # Its name.


class RunOverview(Message):
    """What `top` shows. It is None if no run is live."""

    overview: Overview | None


class Stalled(Message):
    """The report of a stall that does not end the run."""

    report: Report


class Failed(Message):
    """The report of an attempt that has failed."""

    report: Report


class Ended(Message):
    """The run is over, and nothing of it lives."""

    status: int
    preempted: bool = False  # The script has ended itself early on a signal, and can go on.
    left: bool = False  # It is over for this launcher alone, whose host has left it.


class Wanted(Message):
    """The files of a FileList that the mirrors lack."""

    paths: list[str]


# Between the hub and an agent.


class AttemptId(Struct, frozen=True, array_like=True):
    """Names one attempt of one run, for as long as the hub lives."""

    run: int
    attempt: int


class Greeting(Message):
    """What a hub says first to a launcher, and in the clear. If it is `keyed`, TLS follows."""

    hub: str
    keyed: bool


class LauncherInfo(Struct, frozen=True):
    """What a host that has its own launcher says of itself."""

    host: str
    node_rank: int | None
    job_id: str
    settings: dict[str, str]  # Those that all must share.
    layout: Layout
    traits: dict[str, str] = {}  # See Rendezvous.


class Join(Message):
    """An agent's first message on each link. `index` is its host's place in the job's list."""

    index: int
    version: str
    address: str = ""  # Its own, on the route to the hub.
    hub_address: str = ""
    agent: str = ""  # Random, so that the hub knows it again, and nobody else can pose as it.
    resumes: bool = False  # It goes on with its session.
    launcher: LauncherInfo | None = None


class Ack(Message):
    """A sign of life, and how many of a session's messages have arrived."""

    received: int


class Bye(Message):
    """The end of a session. With `again`, the agent ends its ranks and joins anew."""

    again: bool = False


class Lease(Message):
    """How long the hub and an agent wait for each other.

    A `replaceable` agent ends its ranks just before the hub may go on without them.
    """

    timeout: float | None = None
    replaceable: bool = False

    def seconds(self, *, needed: bool = False) -> float:
        default = SPARE_TIMEOUT if self.replaceable and not needed else HOST_TIMEOUT
        return default if self.timeout is None else self.timeout


class Configure(Question):
    """What an agent needs to know of its job."""

    host: str
    name: str
    window: int  # How much output may be on its way to the client.
    project: Project | None = None
    setup: SetupChanges = {}  # By the batch script's setup lines.


class Configured(Answer):
    """The agent is ready. It is `mirrored` if its host does not share the project's folder."""

    mirrored: bool = False


class Prepare(Question):
    """A request to warm a template, count the devices and bind the store's port."""

    id: AttemptId
    spec: RunSpec
    alone: bool  # The run has one host.
    first: bool  # This host has the store.
    run: bool = True  # False when it only warms the template.
    has_gpus: bool = False  # The scheduler has given the job some.


class Prepared(Answer):
    """What a host offers to an attempt."""

    accelerator: str = ""
    accelerators: int | None = None  # None if they were not counted.
    cpus: int = 1
    port: int = 0  # The store's, from the first host.
    address: str = ""  # That of the interface that the user named.


class Start(Message):
    """An order to start one host's ranks."""

    first_rank: int
    count: int
    world_size: int
    node_rank: int
    nodes: int
    master_addr: str
    master_port: int
    attempt: int
    cpus: int = 0  # The batch job's on this host, if its scheduler has told.


class GetSnapshots(Question):
    """A request for a snapshot of each rank: to the hub, to an agent or to one rank."""


class Snapshots(Answer):
    """One snapshot for each rank that was asked."""

    snapshots: list[Snapshot]


class GetUsage(Question):
    """A request for a host's Usage."""

    with_gpus: bool


class Usage(Answer):
    """What a host's ranks use."""

    memory: dict[int, int]  # Resident bytes, by rank.
    gpus: dict[str, Gpu]  # By UUID.


class Finish(Question):
    """An order to end whatever still lives of the attempt."""


class SaveLastCall(Message):
    """The run has failed, so the ranks are to save the state of their last call of autosave."""

    gone: tuple[int, ...]  # The ranks that will not take part.


class Output(Message):
    """What a rank has written to one of its streams."""

    rank: int
    stream: int
    data: bytes
    is_warning: bool = False  # The data is one of Python's warnings, whole.


class InputTaken(Message):
    """Rank 0's pipe has taken the last Input, so the client may send another."""


class RankExited(Message):
    """How a rank has ended."""

    exit: RankExit
    gone: bool = True  # False while it is still on its way out.


class FromAttempt(Message):
    """An event with the attempt that it belongs to, so that a late one can be told apart."""

    id: AttemptId
    event: "AttemptEvent"


class Crashed(Message):
    """The agent has met an unexpected exception."""

    traceback: str


# From a rank, most of them passed on to the hub.


class MonitorReady(Message):
    """The rank's monitor listens, and the signal for a stack dump has its handler."""


class GetPayload(Message):
    """A request for one Payload."""

    rank: int
    index: int


class Result(Message):
    """A piece of what a rank's call returned, pickled."""

    rank: int
    data: bytes


class Exiting(Message):
    """The rank's script has ended, and its process is about to."""

    exit: RankExit  # As far as the rank knows it. Its agent adds the rest.


class Autosaving(Message):
    """The directories into which a rank would save at a failure, and how long that may take."""

    rank: int
    seconds: dict[str, float]


class Saved(Message):
    """A directory's newest step. It is `final` once the save at a failure is over."""

    safe: SafeStep
    final: bool = False


class Imported(Message):
    """The installed modules that a rank has imported since its last such message."""

    modules: list[str]


class Changed(Message):
    """The variables that a forked rank has changed, and the modules that it has replaced."""

    variables: list[str] = []
    late: bool = False  # A preloaded module would have been different for it.
    modules: list[str] = []
    left: dict[str, str] = {}  # The modules to leave to the ranks from now on, and why.


class ThreadFailed(Message):
    """One of the script's threads has raised."""

    text: str


class Waiting(Message):
    """A rank has waited in communication for this long."""

    rank: int
    seconds: float
    timeout: float | None = None  # The groups' own, where it was lifted for the debugger.


class Heartbeat(Message):
    """A sign that the rank's monitor runs, with what its agent needs to stand in for it."""

    groups: dict[str, tuple[int, ...]]  # Each group's members, by its name in the flight recorder.
    report_after: float
    timeout: float | None  # As in Waiting.


class Timing(Message):
    """How a rank has spent the last second or so."""

    rank: int
    seconds: float
    waited: float
    waits: dict[int, float]  # Seconds, by a moment that has the same number on every rank.
    period: Period | None = None  # If steps have ended.
    gpu: str = ""  # The UUID of its own.
    is_relative: bool = False  # Its waits include its GPU's work, so only differences tell.


class Moving(Message):
    """A rank that was Waiting no longer is."""

    rank: int


class Still(Message):
    """Nothing has moved in one host's live ranks for this long. With 0, something has again."""

    ranks: tuple[int, ...]
    seconds: float


class Polling(Message):
    """Whether a rank's main thread waits for a DataLoader's workers, and wakes only to check."""

    is_polling: bool


class Prompt(Message):
    """A rank's pdb waits for a line."""

    rank: int
    place: str
    output: str
    prompt: str
    reason: str = ""  # For the user. Set only when it has just paused.
    kind: PauseKind = "breakpoint"


class Resumed(Message):
    """A rank has left pdb."""

    rank: int
    output: str = ""


# Between an agent and its template.


class TemplateReady(Message):
    """The template has imported its packages, or has failed to."""

    error: str = ""
    variables: list[str] = []  # Those that the preloaded packages read as they were imported.
    site_folders: dict[str, int] = {}  # Modification times.
    unforkable: str = ""
    # In answer to a Preload:
    is_stale: bool = False  # What it has imported for earlier runs does not suit this one.
    left: dict[str, str] = {}  # Why each of these modules is left to the ranks.
    instead: dict[str, list[str]] = {}  # What it has imported in place of each import that is.


class Preload(Message, kw_only=True):
    """An order to import what a run needs."""

    targets: dict[str, str]  # Modules and attributes, with the script's import behind each, if any.
    required: tuple[str, ...]  # Those that the user has named.
    may_guess: bool
    is_tried: bool  # An earlier launch has tried most of them, so few will be left.
    left: dict[str, str]
    guarded: dict[str, tuple[str, ...]]  # Variables that only these imports may read.
    changing: dict[str, tuple[str, ...]]  # As in RunSpec, and so is the next.
    set_below: dict[str, tuple[str, ...]]
    folders: tuple[str, ...]  # They may come first on a rank's sys.path.
    shadowed: list[str]  # Modules that the ranks are known to find elsewhere.


class TakenOver(Message):
    """The template has ended, and the spare with this pid takes its place."""

    pid: int


class CountDevices(Message):
    """A request for the Devices that torch sees with this environment."""

    env: dict[str, bytes]


class Devices(Message):
    """A host's accelerators."""

    kind: str = ""
    count: int = 0
    error: str = ""  # How the count has failed.


class Spawn(Message, kw_only=True):
    """An order to start a rank. Its descriptors travel beside the channel."""

    rank: int
    command: Command
    cwd: str
    env: dict[str, bytes]
    fork: bool
    umask: int = 0o022
    threads: int = 0  # 0 when the user chose.
    report_after: float = 0.0
    post_mortem: bool = False
    import_path: tuple[str, ...] = ()
    recorder: str = ""  # The path of a socket at which it may serve its flight recorder.
    exit_timeout: float = 0.0  # For the work that its devices still have queued at its end.
    repeated: bool = False  # This agent has run the user's code before.
    # As in RunSpec:
    early_variables: dict[str, str] = {}
    set_below: dict[str, tuple[str, ...]] = {}
    changing: dict[str, tuple[str, ...]] = {}
    import_folders: tuple[str, ...] = ()


class SpawnStore(Message):
    """An order to start torch's store, on the socket that travels beside the channel."""


class Spawned(Message):
    """A rank's process exists."""

    rank: int
    pid: int


class Exited(Message):
    """A child of the template has exited."""

    rank: int  # -1 for the store.
    status: int


class KillAll(Message):
    """An order to end all the template's descendants."""


class AllKilled(Message):
    """The template has killed its descendants."""

    lingering: bool = False  # Some have yet to exit, as while a driver frees their device.


# What each link carries in each direction. Anything else is refused as it is decoded.

ForRank = Payload | ResultTaken | DebugLine  # For one rank's script.
Control = Signal | Written | Input | Resize | ForRank  # For the ranks of a live attempt.
RankNews = Timing | Waiting | Moving | Still | Prompt | Resumed | Autosaving | Saved
RankEvent = Notice | Result | RankNews  # An agent passes these on.
AttemptEvent = RankEvent | GetPayload | Output | InputTaken | RankExited | Refusal
_Query = GetStatus | GetOverview | GetSnapshots | GetLogs | Attach
_Reply = HubStatus | RunOverview | Snapshots | Wanted | Done | Refusal
Logged = Started | Output | Notice | Stalled | Failed  # What a terminal shows of a run.
_AgentAnswer = Configured | Usage | Prepared | Snapshots | Done | Refusal
_Call = GetPayload | Result
_Sync = FileChunk | Commit

ClientToHub = RunRequest | Control | _Query | FileList | _Sync | Quit | Shutdown
FirstToHub = Join | ClientToHub  # It shows whether the peer is an agent or a client.
HubToClient = Ping | _Reply | Logged | InputTaken | _Call | Ended | Prompt | Resumed
ForAllRanks = StopWaiting | SaveLastCall | SampleFaster
_ForAttempt = Prepare | Start | Control | GetSnapshots | ForAllRanks | Finish
HubToAgent = Configure | GetUsage | _ForAttempt | _Sync | Lease
# A launcher's agent obeys these from the network as they are, so none may lead to running code.
HarmlessOrder = Signal | GetUsage | GetSnapshots | ForAllRanks | Finish
HubToLauncher = Prepare | Start | DebugLine | Lease | HarmlessOrder | HubToClient
Debugging = Attach | DebugLine | Quit  # From a launcher's client.
AgentToHub = Join | _AgentAnswer | FromAttempt | Signal | Crashed | Debugging
AgentToTemplate = Spawn | SpawnStore | Preload | CountDevices | KillAll
TemplateToAgent = TemplateReady | TakenOver | Spawned | Exited | Devices | AllKilled
AgentToRank = GetSnapshots | ForRank | ForAllRanks
ImportNews = Imported | Changed
_Signs = MonitorReady | Heartbeat | Polling
RankToAgent = _Signs | GetPayload | Snapshots | ThreadFailed | ImportNews | Exiting | RankEvent
