"""Live frames and exceptions, as data for a report."""

import dis
import traceback
from collections.abc import Iterator
from itertools import islice
from types import FrameType

from torchcrew.diagnosis.observations import Category, Raised, Stack
from torchcrew.diagnosis.sources import place, to_stack
from torchcrew.diagnosis.torch_output import categorize
from torchcrew.errors import PeerLost
from torchcrew.rank.frames import FrameCopy, Frames
from torchcrew.system.installed import is_installed
from torchcrew.text import printable

_MOST_TEXT = 32_000
_MOST_CAUSES = 8
# Elsewhere, torch raises errors in the script's own words, as for a DataLoader worker.
_TORCH_RAISERS = ("torch.distributed.", "torch.utils.data.")


def of_frames(frames: Frames, cwd: str) -> Stack:
    return to_stack([_place(frame, frame.f_lineno) for frame in reversed(frames)], cwd)


def of_traceback(error: BaseException, cwd: str) -> Stack:
    steps = list(traceback.walk_tb(error.__traceback__))
    if (caught := caught_before(error)) and caught.__traceback__:
        frames, handler = [frame for frame, _ in steps], caught.__traceback__.tb_frame
        if handler in frames:  # Where it went wrong says more than where it gave up.
            steps[frames.index(handler) :] = traceback.walk_tb(caught.__traceback__)
    places = [_place(*each) for each in steps]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno, "<module>"))
    return to_stack(places, cwd)


def caught_before(error: BaseException) -> Exception | None:
    """Hydra, and many scripts, print an exception and call sys.exit(1), in victims too."""
    cause = _cause(error) if isinstance(error, SystemExit) and error.code else None
    return cause if isinstance(cause, Exception) else None


def _place(frame: FrameType | FrameCopy, line: int | None) -> tuple[str, int, str]:
    return frame.f_code.co_filename, line or 0, frame.f_code.co_name


def describe(error: BaseException, cwd: str) -> Raised:
    chain = list(islice(_chain(error), _MOST_CAUSES + 1))
    causes = []
    for cause in chain[1:]:
        frame = place(of_traceback(cause, cwd))
        where = f" ({frame.file}, line {frame.line})" if frame and frame.user else ""
        causes.append(one_line(cause) + where)
    more = [*getattr(error, "__notes__", ()), *map(one_line, _members(error))]
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__package__") == __package__:
        start = start.tb_next
    text = "".join(traceback.format_exception(type(error), error, start))
    message = "\n".join([_message(error), *map(str, more)])
    return Raised(_type(error), _clipped(message), tuple(causes), _clipped(text), *_origin(chain))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = _cause(error)


def _origin(chain: list[BaseException]) -> tuple[Category, str, bool]:
    """A chain's category, the script's own exception at its start, and whether one ends it.

    A script may wrap a failed collective in an error of its own, even with `from None`. It may
    also make a collective while it handles an error of its own, as in a `finally` block.
    """
    hidden = chain[-1].__context__
    links = [*chain, hidden] if hidden else chain
    categories = [_category(each) for each in links]
    failed = [at for at, category in enumerate(categories) if category.is_communication]
    if not failed:
        return categories[0], "", False
    own = (each for each in chain[failed[-1] + 1 :] if _passed_through_script(each))
    return categories[failed[-1]], next(map(one_line, own), ""), failed[0] > 0


def _category(error: BaseException) -> Category:
    """By its type and by what raised it. Only torch's own errors are then told by their text."""
    if isinstance(error, PeerLost):
        return Category.TIMEOUT if error.timed_out else Category.CONNECTION_LOST
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return Category.OWN
    frame = last.tb_frame
    by_statement = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if by_statement and not str(frame.f_globals.get("__name__")).startswith(_TORCH_RAISERS):
        return Category.OWN
    kind = type(error)
    return categorize(
        f"{kind.__module__}.{kind.__name__}".removeprefix("builtins."), _message(error)
    )


def _passed_through_script(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(not is_installed(frame.f_code.co_filename) for frame, _ in frames)


def one_line(error: BaseException) -> str:
    message = _message(error).strip().partition("\n")[0][:1000]
    return f"{_type(error)}: {printable(message)}" if message else _type(error)


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return getattr(error, "exceptions", ()) if "ExceptionGroup" in _type(error) else ()


def _cause(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _type(error: BaseException) -> str:
    return type(error).__name__


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # noqa: BLE001 - The user's own __str__.
        return "<the exception could not be printed>"


def _clipped(text: str) -> str:
    half = _MOST_TEXT // 2
    return printable(text if len(text) <= _MOST_TEXT else f"{text[:half]}\n...\n{text[-half:]}")
