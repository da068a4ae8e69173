"""What can go wrong with a checkpoint, and how all ranks come to know."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from torchcrew import text
from torchcrew.errors import TorchcrewError
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import get_rank, is_distributed, is_main
from torchcrew.text import say

T = TypeVar("T")


class CheckpointError(TorchcrewError, RuntimeError):
    """A checkpoint could not be saved, restored or exported."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are not as they were written. An earlier one may be."""


def run_on_all_ranks(context: str, action: Callable[[], T]) -> T:
    """Run `action` here and return its result. If it fails on any rank, raise on all.

    Every rank must call it. The error's message starts with `context`.
    """
    result = cause = None
    failure: CheckpointError | None = None
    try:
        result = action()
    except Exception as error:  # noqa: BLE001 - The others would wait for ever. Raised below.
        # Our own error is told in full below, and a report would show it twice.
        cause = error.__cause__ if isinstance(error, TorchcrewError) else error
        if isinstance(error, DamagedCheckpoint):
            failure = DamagedCheckpoint(str(error))
        else:
            foreign = is_distributed() and not isinstance(error, TorchcrewError)
            where = f" on rank {get_rank()}" if foreign else ""
            failure = CheckpointError(f"{context}{where}: {describe(error)}")
    for found in all_gather(failure):
        if found is not None:
            raise found from cause
    return cast(T, result)


def describe(error: BaseException) -> str:
    """The error in one line."""
    if isinstance(error, TorchcrewError):
        return str(error)
    # torch.save buries a full disk under errors about stream positions.
    root: BaseException | None = error
    while root is not None and not isinstance(root, OSError):
        root = root.__context__
    return f"{type(root or error).__name__}: {root or error}"


def some(names: Iterable[object]) -> str:
    return text.some(names, 10)


def say_on_main(message: str) -> None:
    if is_main():
        say(message)
