"""What agents and probes see of a rank. Blame and stall verdicts are drawn from these alone."""

from typing import Literal

from msgspec import Struct

MOST_DETAILED = 32  # The ranks whose endings or snapshots a report keeps.


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str
    code: str = ""
    user: bool = True  # False in the standard library and in installed packages.


Stack = tuple[Frame, ...]  # Outermost first.


class Raised(Struct, frozen=True):
    type: str
    message: str
    causes: tuple[str, ...] = ()  # One line for each exception that it was raised from.
    text: str = ""  # As Python would have printed it.


class Ending(Struct, frozen=True, kw_only=True):
    """How a rank ended, or has said that it is ending."""

    rank: int
    host: str
    time: float = 0.0
    status: int | None = None  # Negative for a signal. None if it was lost.
    raised: Raised | None = None
    stack: Stack = ()  # Where it raised, exited or crashed.
    exit_message: str = ""
    caught: Raised | None = None  # The exception that it was handling when it called sys.exit.
    out_of_memory: bool = False
    stopped: bool = False  # We had signalled it before anything went wrong with it.
    lost: str = ""  # Why we can no longer see it.
    stderr: str = ""  # The last of it.
    stderr_hidden: bool = False
    thread_error: str = ""
    preempted: bool = False


class Call(Struct, frozen=True):
    """One communication call of one rank."""

    group: str
    operation: str
    number: int = 0  # Its place in the group's sequence. 0 when read off a stack.
    members: tuple[int, ...] = ()  # Global ranks. Empty for the whole world.
    tensors: str = ""  # Shapes and dtypes, for operations in which they must agree.
    waited: float | None = None  # Seconds so far. None once it has completed.


class Snapshot(Struct, frozen=True, kw_only=True):
    """A live rank at one moment."""

    rank: int
    host: str = ""
    state: Literal["running", "busy", "stopped", "paused", "exited", "unwatched"] = "running"
    stack: Stack = ()
    calls: tuple[Call, ...] = ()  # Those pending, oldest first, and each group's latest.
    excused: bool = False  # In a wait that may take any time.
    handling: str = ""  # The exception that its main thread is handling.
    thread_error: str = ""

    @property
    def wait(self) -> Call | None:
        return next((call for call in self.calls if call.waited is not None), None)


class Report(Struct, frozen=True, kw_only=True):
    """A verdict. With --log-dir it is also written as JSON, so its format has a version."""

    version: int = 1
    text: str
    status: int
    rank: int | None = None
    host: str | None = None
    likely: bool = False
    attempt: int = 0
    endings: tuple[Ending, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()
