"""The errors of hubs and agents, and the values that carry them to a client."""

import traceback
from collections.abc import Sequence

from msgspec import Struct

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.text import some


class ProtocolError(TorchcrewError):
    """The peer sent something that is no frame of ours."""


class VersionMismatch(ProtocolError):
    """The peer is another version of torchcrew, whose messages this one cannot read."""

    def __init__(self, theirs: int, ours: int) -> None:
        super().__init__(theirs, ours)
        self.theirs, self.ours = theirs, ours

    def __str__(self) -> str:
        return (
            f"the peer speaks protocol {self.theirs} and this torchcrew speaks {self.ours}; "
            "install the same version on both sides"
        )


class HostStartError(TorchcrewError):
    """No agent could be started on `hosts`.

    `output` has the lines of ssh, srun or mpiexec that matter, `hint` the remedy if one is known,
    and `reason` how the failure showed.
    """

    def __init__(self, hosts: Sequence[str], output: Sequence[str], hint: str, reason: str) -> None:
        super().__init__(hosts, output, hint, reason)
        self.hosts, self.output, self.hint, self.reason = tuple(hosts), tuple(output), hint, reason

    @property
    def cause(self) -> str:
        """The message without the hint."""
        quoted = (f"  {line}" for line in self.output)
        return "\n".join([f"cannot start on {some(self.hosts)}: {self.reason}", *quoted])

    def __str__(self) -> str:
        return f"{self.cause}\n{self.hint}" if self.hint else self.cause


class Failure(Struct, frozen=True, tag=True):
    """A TorchcrewError with nothing but its message."""

    message: str

    def exception(self) -> TorchcrewError:
        return TorchcrewError(self.message)


class BadUsage(Struct, frozen=True, tag=True):
    """A UsageError."""

    cause: str
    remedy: str = ""

    def exception(self) -> TorchcrewError:
        return UsageError(self.cause, self.remedy)


class StartFailure(Struct, frozen=True, tag=True):
    """A HostStartError."""

    hosts: tuple[str, ...]
    output: tuple[str, ...]
    hint: str
    reason: str

    def exception(self) -> TorchcrewError:
        return HostStartError(self.hosts, self.output, self.hint, self.reason)


class Bug(Struct, frozen=True, tag=True):
    """An exception that torchcrew did not expect. `where` is "hub", or names an agent."""

    where: str
    traceback: str

    def exception(self) -> TorchcrewError:
        return TorchcrewError(f"a bug in torchcrew's {self.where}:\n{self.traceback.rstrip()}")


Error = Failure | BadUsage | StartFailure | Bug


def as_error(exception: TorchcrewError) -> Error:
    if isinstance(exception, UsageError):
        return BadUsage(exception.cause, exception.remedy)
    return Failure(str(exception))


def on_hosts(error: Error, hosts: Sequence[str]) -> Error:
    """The same error, saying where it happened."""
    if isinstance(error, BadUsage):
        return BadUsage(f"on {some(hosts)}: {error.cause}", error.remedy)
    return Failure(f"on {some(hosts)}: {error.exception()}")


def traceback_of(exception: BaseException) -> str:
    """As text that a frame can hold, whatever file names are in it."""
    return "".join(traceback.format_exception(exception)).encode(errors="backslashreplace").decode()
