"""What can go wrong with a checkpoint, and how all ranks come to know."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from torchcrew import text
from torchcrew.errors import TorchcrewError
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import is_distributed, is_main
from torchcrew.text import say

T = TypeVar("T")


class CheckpointError(TorchcrewError, RuntimeError):
    """A checkpoint could not be saved, restored or exported."""


class Damaged(CheckpointError):
    """A checkpoint's files are not as they were written. An earlier one may be."""


def together(doing: str, action: Callable[[], T]) -> T:
    """Run `action` here and return its result. If it fails on any rank, raise on all."""
    result = cause = failure = None
    try:
        result = action()
    except Exception as error:  # noqa: BLE001 - The others would wait for ever. Raised below.
        cause = error
        ours = isinstance(error, TorchcrewError)
        failure = type(error) if isinstance(error, Damaged) else None, ours, describe(error)
    for rank, found in enumerate(all_gather(failure)):
        if found is not None:
            kind, ours, text = found
            where = f" on rank {rank}" if is_distributed() and not ours else ""
            raise (kind(text) if kind else CheckpointError(f"{doing}{where}: {text}")) from cause
    return cast(T, result)


def describe(error: BaseException) -> str:
    if isinstance(error, TorchcrewError):
        return str(error)
    # torch.save buries a full disk under errors about stream positions.
    root: BaseException | None = error
    while root is not None and not isinstance(root, OSError):
        root = root.__context__
    return f"{type(root or error).__name__}: {root or error}"


def some(names: Iterable[object]) -> str:
    return text.some(names, 10)


def tell(message: str) -> None:
    if is_main():
        say(message)
