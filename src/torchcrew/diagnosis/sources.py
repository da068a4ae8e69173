"""Stacks as data: made from frames or read out of text, and printed again."""

import linecache
import os
import re

from torchcrew.diagnosis.observations import Category, Frame, Raised, Stack
from torchcrew.diagnosis.torch_output import categorize
from torchcrew.system.installed import OUR_FOLDER, SITE_PACKAGES, STANDARD_LIBRARY, is_installed
from torchcrew.text import printable

_LAUNCHER = tuple(
    os.path.join(OUR_FOLDER, part) for part in ("template/", "rank/", "torch_private/c10d_hooks.py")
)
_FRAME = re.compile(r'File "(.*)", line (\d+),? in (.*)')
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_EXCEPTION = re.compile(r"^([A-Za-z_][\w.]*)(?:: (.*))?$", re.MULTILINE)
_RAISE = re.compile(r"\n.*\braise ")
_TORCH_RAISERS = re.compile(r".*/torch/(distributed|utils/data)/")


def to_stack(places: list[tuple[str, int, str]], cwd: str) -> Stack:
    """From (file, line, function), outermost first, without the frames that started the rank."""
    frames: list[Frame] = []
    for file, line, function in places:
        if file.startswith(_LAUNCHER):
            if not any(frame.user and frame.file != "<string>" for frame in frames):
                frames.clear()
        elif not file.startswith("<frozen"):
            user = not is_installed(file)
            short = SITE_PACKAGES.sub("", file).removeprefix(
                os.path.join(cwd, "") if user else STANDARD_LIBRARY
            )
            code = linecache.getline(file, line).strip()[:200] if user else ""
            frames.append(Frame(printable(short), line, function, printable(code), user))
    return tuple(frames[-200:])


def _places(text: str) -> list[tuple[str, int, str]]:
    return [(file, int(line), function) for file, line, function in _FRAME.findall(text)]


def parse_dump(text: str, cwd: str, *, crashed: bool) -> Stack:
    """From faulthandler's output: the thread that crashed, or else the main thread."""
    threads = [
        part for part in re.split(r"(?m)^(?=Thread |Current thread )", text) if _places(part)
    ]
    current = [part for part in threads if crashed and part.startswith("Current")]
    linecache.clearcache()  # The agent outlives edits to the script.
    return to_stack(_places((current or threads or [""])[-1])[::-1], cwd)


def parse_traceback(stderr: str, cwd: str) -> tuple[Raised, Stack] | None:
    """The last traceback that a rank without our monitor printed."""
    heading = "Traceback (most recent call last):\n"
    _, found, text = _RANK_PREFIX.sub("", stderr).rpartition(heading)
    last = _EXCEPTION.search(text)
    if not found or not last:
        return None
    linecache.clearcache()
    innermost = text[: last.start()].rpartition('  File "')[2]
    if last[1] == "torchcrew.errors.PeerLost":
        category = Category.CONNECTION_LOST
    elif _RAISE.search(innermost) and not _TORCH_RAISERS.match(innermost):
        category = Category.OWN
    else:
        category = categorize(last[1], text[last.end(1) :].removeprefix(": "))
    raised = Raised(last[1], last[2] or "", text=heading + text, category=category)
    return raised, to_stack(_places(text), cwd)


def place(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code, or else the innermost of all."""
    return next((frame for frame in reversed(stack) if frame.user), stack[-1] if stack else None)


def stack_lines(stack: Stack, most: int = 6) -> list[str]:
    """The user's innermost frames, and the library function in which they ended up."""
    if any(frame.user for frame in stack):
        chosen = [frame for frame in stack if frame.user or frame is stack[-1]]
    else:
        chosen = list(stack)
    lines = [f"  ... {len(chosen) - most} outer frames"] if len(chosen) > most else []
    for frame in chosen[-most:]:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        if frame.code and frame.user:
            lines.append(f"    {frame.code}")
    return lines
