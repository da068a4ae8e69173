"""Things that one rank does for all. Only `rank_zero_first` loads torch."""

import functools
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime import activity
from torchcrew.runtime.identity import get_rank, is_distributed, is_main

P = ParamSpec("P")
T = TypeVar("T")

_in_rank_zero_first = False  # Inside, the other ranks are elsewhere and cannot be waited for.


def log(*values: object, all_ranks: bool = False, **print_options: Any) -> None:
    """Print on rank 0 only, or with `all_ranks` on every rank, each line after `[rank N]`.

    It takes the options of `print`, and flushes unless told not to.
    """
    if not (all_ranks or is_main()):
        return
    file = print_options.pop("file", None) or sys.stdout
    flush = print_options.pop("flush", True)
    buffer = io.StringIO()
    print(*values, file=buffer, **print_options)
    text = buffer.getvalue()
    if all_ranks:
        text = "".join(f"[rank {get_rank()}] {line}" for line in text.splitlines(keepends=True))
    print(text, end="", file=file, flush=flush)  # One write, so that ranks do not tear lines.


def rank_zero_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Decorate a function so that it runs on rank 0, and returns None at once on the others.

    The others do not wait, so the function must not call a collective.
    """
    if not callable(function):
        raise UsageError(f"rank_zero_only decorates a function, not {function!r}")

    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if is_main() else None

    return on_rank_zero


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Run a block on rank 0, then on the other ranks: to download or cache something once.

    The wait has no time limit, and all ranks leave together. If the block raises on one rank,
    the others raise too. It must not call a collective.
    """
    global _in_rank_zero_first
    if _in_rank_zero_first or not is_distributed():
        yield
        return
    _in_rank_zero_first = True
    try:
        _wait_for_all(None)  # Connects the ranks now: later, rank 0 could die unnoticed.
        if not is_main():
            _check(_wait_for_all(None))
        try:
            yield
        except BaseException as error:
            _wait_for_all(f"rank {get_rank()} raised {type(error).__name__}: {error}")
            raise
        if is_main():
            _wait_for_all(None)
        _check(_wait_for_all(None))
    finally:
        _in_rank_zero_first = False


def _wait_for_all(failure: str | None) -> list[str | None]:
    from torchcrew.runtime.groups import untimed_group
    from torchcrew.runtime.objects import gather_objects

    with activity.expected_wait():
        return gather_objects(failure, untimed_group())


def _check(failures: list[str | None]) -> None:
    if failure := next(filter(None, failures), None):
        raise PeerLost(f"inside rank_zero_first(), {failure}")
