"""The errors that torchcrew raises."""


class TorchcrewError(Exception):
    """The base of every error that torchcrew raises."""


class UsageError(TorchcrewError, ValueError):
    """Bad input. The message names the cause, the value and the remedy.

    Where a caller needs the two apart, raise it with a separate `remedy`. The text is then
    "cause: remedy". Otherwise `cause` is the whole text.
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}: {remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy


class PeerLost(TorchcrewError, RuntimeError):
    """Another rank died or did not answer in time. The rank that raises this is a victim."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class RunFailed(TorchcrewError):
    """A run failed. The text is the root-cause report.

    `rank` and `host` name the culprit, and are None when there is none. `exit_code` is the
    status that `torchcrew launch` would have returned.
    """

    def __init__(
        self, report: str, rank: int | None = None, host: str | None = None, exit_code: int = 1
    ) -> None:
        super().__init__(report)
        self.rank = rank
        self.host = host
        self.exit_code = exit_code
