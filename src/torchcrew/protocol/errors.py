"""The errors of hubs and agents, and the form in which an error travels to a client."""

from collections.abc import Sequence
from traceback import format_exception

from torchcrew.errors import RunFailed, TorchcrewError, UsageError
from torchcrew.text import printable, some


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


class Closed(TorchcrewError):
    """The peer has gone."""


class HubLost(Closed):
    """The connection to a hub has closed, or the hub has stopped answering."""

    def __init__(self, reason: str, host: str = "") -> None:
        lost = f"the job's hub was lost{host and f' on {host}'}"
        super().__init__(f"{lost}, and its ranks end with it: {reason}")
        self.reason = reason


class HubSilent(HubLost):
    """The connection is open, but the hub has not answered in time."""


def to_fields(error: TorchcrewError) -> dict[str, object]:
    """What a frame holds of an error: the fields that a client may act on, or else its text."""
    if isinstance(error, UsageError):
        return {"cause": error.cause, "remedy": error.remedy}
    if isinstance(error, RunFailed):
        return {"text": str(error), "status": error.exit_code}
    return vars(error) if isinstance(error, HostStartError) else {"text": str(error)}


def from_fields(_: type, fields: object) -> TorchcrewError:
    match fields:
        case {"cause": str(cause), "remedy": str(remedy)}:
            return UsageError(cause, remedy)
        case {"hosts": [*hosts], "output": [*output], "hint": str(hint), "reason": str(reason)}:
            return HostStartError(hosts, output, hint, reason)
        case {"text": str(text), "status": int(status)}:
            return RunFailed(text, exit_code=status)
        case {"text": str(text)}:
            return TorchcrewError(text)
    raise ValueError("these are not the fields of an error")


def on_hosts(error: TorchcrewError, hosts: Sequence[str]) -> TorchcrewError:
    """The same error, saying where it happened."""
    if isinstance(error, RunFailed):  # It names its host.
        return error
    if isinstance(error, UsageError):
        return UsageError(f"on {some(hosts)}: {error.cause}", error.remedy)
    return TorchcrewError(f"on {some(hosts)}: {error}")


def bug_in(where: str, traceback: str) -> TorchcrewError:
    """For an exception that torchcrew did not expect. `where` is "hub", or names an agent."""
    return TorchcrewError(f"a bug in torchcrew's {where}:\n{traceback.rstrip()}")


def traceback_of(exception: BaseException) -> str:
    """As text that a frame can hold, whatever file names are in it."""
    return printable("".join(format_exception(exception)))
