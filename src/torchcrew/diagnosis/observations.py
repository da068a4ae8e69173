"""What agents and monitors see of a rank. Blame and stall verdicts are drawn from these alone.

The fields of these types are stored in report.json, so none may be renamed or removed.
"""

from enum import Enum
from typing import Literal

from msgspec import Struct


class Frame(Struct, frozen=True):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str
    code: str = ""
    user: bool = True  # False in the standard library and in installed packages.


Stack = tuple[Frame, ...]  # Outermost first.


class Category(Enum):
    """What an error says about its cause."""

    OWN = "own"  # Nothing: it is the rank's own error.
    CONNECTION_LOST = "connection_lost"  # To another rank.
    TIMEOUT = "timeout"  # In a wait for another rank.
    SIZE_MISMATCH = "size_mismatch"  # Of the ranks' tensors.
    WORKER_KILLED = "worker_killed"  # One of a DataLoader's.
    NO_SUCH_DEVICE = "no_such_device"

    @property
    def is_communication(self) -> bool:
        """Whether another rank may have caused the error."""
        return self in (Category.CONNECTION_LOST, Category.TIMEOUT)


class Raised(Struct, frozen=True):
    """An exception that a rank's script did not recover from."""

    type: str
    message: str
    causes: tuple[str, ...] = ()  # One line for each exception that it was raised from.
    text: str = ""  # As Python would have printed it.
    category: Category = Category.OWN
    handling: str = ""  # The script's own exception, if communication failed in its handler.
    is_in_handler: bool = False  # It is not the communication error itself, but followed it.


class RankExit(Struct, frozen=True, kw_only=True):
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
    preempted: bool = False  # Its script had agreed to stop,
    stop_signal: int = 0  # for this signal.

    @property
    def error(self) -> Raised | None:
        return self.raised or self.caught

    @property
    def printed(self) -> str:
        """What plain Python would have written to stderr at this exit."""
        return self.raised.text if self.raised else self.exit_message


TOO_LATE = "the ranks did not finish saving in time"


class SafeStep(Struct, frozen=True):
    """The step that a failed run can go on from."""

    directory: str
    step: int | None = None
    at_failure: bool = False  # It was saved as the run failed.
    lost: tuple[int, ...] = ()  # The ranks for which it holds another rank's state.
    obstacle: str = ""  # Why the last call of autosave could not be saved.


class Call(Struct, frozen=True):
    """One communication call of one rank."""

    group: str  # Empty unless the call has a number.
    operation: str
    number: int = 0  # Its place in the group's sequence. 0 when that is not known.
    members: tuple[int, ...] = ()  # The global ranks that it needs. Empty for the whole world.
    tensors: str = ""  # Shapes and dtypes, for operations in which they must agree.
    waited: float | None = None  # Seconds so far. None once it has completed.
    kind: Literal["collective", "send", "recv", "unknown"] = "collective"
    peer: int | None = None  # The other end of a send or a recv.
    started: bool = False  # The device is known to have reached it.
    age: float | None = None  # Seconds since it was made or completed, if that is known.


class Snapshot(Struct, frozen=True, kw_only=True):
    """A live rank at one moment. A "busy" one holds the GIL."""

    rank: int
    host: str = ""
    state: Literal["running", "busy", "stopped", "paused", "exited", "unwatched"] = "running"
    stack: Stack = ()
    calls: tuple[Call, ...] = ()  # Those pending, oldest first, and each group's latest.
    excused: bool = False  # In a wait that may take any time.
    handling: str = ""  # The exception that its main thread is handling.
    thread_error: str = ""
    idle: float | None = None  # Seconds since it last worked. It is 0 unless they are counted.

    @property
    def wait(self) -> Call | None:
        return next((call for call in self.calls if call.waited is not None), None)
