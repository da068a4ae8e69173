"""Live frames and exceptions, as data for a report."""

import traceback
from types import FrameType

from torchcrew.diagnosis.observations import Raised, Stack
from torchcrew.diagnosis.sources import place, printable, to_stack

_MOST_TEXT = 32_000


def of_frame(frame: FrameType | None, cwd: str) -> Stack:
    places = [_place(*each) for each in traceback.walk_stack(frame)] if frame else []
    return to_stack(places[::-1], cwd)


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


def _place(frame: FrameType, line: int | None) -> tuple[str, int, str]:
    return frame.f_code.co_filename, line or 0, frame.f_code.co_name


def describe(error: BaseException, cwd: str) -> Raised:
    causes: list[str] = []
    cause = _cause(error)
    while cause is not None and len(causes) < 8:
        frame = place(of_traceback(cause, cwd))
        where = f" ({frame.file}, line {frame.line})" if frame and frame.user else ""
        causes.append(one_line(cause) + where)
        cause = _cause(cause)
    more = [*getattr(error, "__notes__", ()), *map(one_line, _members(error))]
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__package__") == __package__:
        start = start.tb_next
    text = "".join(traceback.format_exception(type(error), error, start))
    message = "\n".join([_message(error), *map(str, more)])
    return Raised(_type(error), _clipped(message), tuple(causes), _clipped(text))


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
