"""What goes into the state machine, and what comes out."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import NewType, TypeVar

from msgspec import Struct

from torchcrew.protocol import messages as m

Connection = NewType("Connection", int)  # The server's number for a link. None is used twice.
T = TypeVar("T")
# Work that spans events. It yields while it waits, is resumed in each step, and returns a T.
Steps = Generator[None, None, T]


class FromClient(Struct):
    """A client has sent a message."""

    connection: Connection
    message: m.ClientToHub


class FromAgent(Struct):
    """An agent has sent a message."""

    connection: Connection
    message: m.AgentToHub


class Disconnected(Struct):
    """A connection has ended. `time` is by the wall clock, as the times of ranks' exits are."""

    connection: Connection
    reason: str
    time: float


class Silent(Struct):
    """An agent has not been heard for this long. 0 says that it has been heard again."""

    connection: Connection
    seconds: int


class Congested(Struct):
    """A peer has left megabytes unread."""

    connection: Connection


class StarterOutput(Struct):
    """The ssh, srun or mpiexec that starts the agents of `hosts` has printed something."""

    hosts: Sequence[str]
    text: str


class StarterFailed(Struct):
    """The starter of `hosts` has ended, or will bring no agent for another reason."""

    hosts: Sequence[str]
    reason: str


class NoStarter(Struct):
    """No command to start the agents could be made."""

    message: str


class SchedulerEnding(Struct):
    """The scheduler is ending the job, and will kill what is left when its own time is up."""


class Tick(Struct):
    """The time of `HubState.wake_at` has come."""


StarterEvent = StarterOutput | StarterFailed | NoStarter
# A Signal is one that the hub's own process has received.
Event = (
    FromClient
    | FromAgent
    | Disconnected
    | Silent
    | Congested
    | m.Signal
    | StarterEvent
    | SchedulerEnding
    | Tick
)


class Send(Struct):
    """Send these messages on each of these connections."""

    connections: Sequence[Connection]
    messages: Sequence[m.HubToClient | m.HubToAgent]


class Close(Struct):
    """Hang up. With `again`, the agent may join anew."""

    connection: Connection
    again: bool = False


class RevokeToken(Struct):
    """Remove the JoinToken's file, since every agent has joined."""


class Log(Struct):
    """Write this to the hub's own stderr."""

    text: str


class End(Struct):
    """End the hub's process. `reason` completes "the job ended because"."""

    reason: str


Effect = Send | Close | RevokeToken | Log | End


class Context:
    """What all parts of the state share during one step: the time, and the effects so far."""

    def __init__(self, now: float) -> None:
        self.begin(now)

    def begin(self, now: float) -> None:
        self.now = now
        self.effects: list[Effect] = []
        self.wake_at = math.inf

    def send(self, connection: Connection | None, *messages: m.HubToClient | m.HubToAgent) -> None:
        """What is meant for a peer that has gone is dropped."""
        if connection is not None:
            self.effects.append(Send((connection,), messages))

    def broadcast(
        self, connections: Sequence[Connection], message: m.HubToClient | m.HubToAgent
    ) -> None:
        if connections:
            self.effects.append(Send(connections, (message,)))

    def reached(self, deadline: float) -> bool:
        """Whether the deadline has come. If it has not, the hub is woken when it does.

        Each step asks again about the deadlines that still matter, so none is ever cancelled.
        """
        if deadline > self.now:
            self.wake_at = min(self.wake_at, deadline)
        return deadline <= self.now

    def until(self, condition: Callable[[], object], timeout: float = math.inf) -> Steps[None]:
        """Wait until the condition holds, or the time is up."""
        deadline = self.now + timeout
        while not (condition() or self.reached(deadline)):
            yield


def advance(work: Steps[None]) -> bool:
    """Take the work as far as it can go now. Returns whether it has ended."""
    return next(work, True) is True
