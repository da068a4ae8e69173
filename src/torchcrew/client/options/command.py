"""What the words after the options mean: a script, a module, code, or another program."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

from torchcrew.client.options.launch import LaunchOptions
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import Command

_PYTHON = re.compile(r"python[\d.]*t?")
_FLAGS_WITH_VALUES = ("-W", "-X", "--check-hash-based-pycs")


def parse_command(
    options: LaunchOptions, cwd: str, env: Mapping[str, str], say: Callable[[str], None]
) -> Command:
    if not options.command:
        raise UsageError("name what to run, as in: torchcrew launch -n 2 train.py")
    if options.module and options.no_python:
        raise UsageError("-m runs a Python module, and --no-python a program; give one of them")
    target, *args = options.command
    args = args[args[:1] == ["--"] :] if target.endswith(".py") else args  # As torchrun does.
    if options.module:
        return _in_python(["-m", target, *args], cwd, env)
    path = _locate(target, cwd, env)
    if options.run_path or (target.endswith(".py") and not options.no_python):
        found_on_path = path and not os.path.exists(os.path.join(cwd, target))
        return _in_python([path if path and found_on_path else target, *args], cwd, env)
    if path is None and options.may_enter_image:
        return Command("program", target, tuple(args))
    if path is None:
        raise UsageError(f"there is no script or program {target}, neither in {cwd} nor on PATH")
    if _PYTHON.fullmatch(os.path.basename(target)):
        if _is_our_python(path):
            command = _python_command(args, cwd)
            if "-S" in command.python_flags:  # Its ranks cannot import torchcrew.
                return Command("program", path, ("-u", *args))
            return command
        say(f"{path} is not the Python that runs torchcrew, so its ranks start slowly, unwatched")
    elif not options.no_python and _is_python_source(path):
        return _in_python([path, *args], cwd, env)
    if not os.access(path, os.X_OK) or os.path.isdir(path):
        raise UsageError(
            f"{target} is not executable; put its interpreter first, as in: bash {target}"
        )
    _check_first_line(path, target)
    return Command(
        "program", target if shutil.which(target, path=env.get("PATH")) else path, tuple(args)
    )


def _check_first_line(path: str, target: str) -> None:
    """The system would only say "No such file or directory", or "Exec format error"."""
    with suppress(OSError), open(path, "rb") as file:
        first = file.readline(512)
        if first.startswith(b"#!") and b"\r" in first:
            cause = "has Windows line ends (CRLF), so its #! line names no program"
        elif first.startswith((b"\xef\xbb\xbf#!", b"\xff\xfe#\0")):
            cause = "has a byte-order mark before its #! line"
        else:
            return
        raise UsageError(f"{target} {cause}; convert it, as with: dos2unix {shlex.quote(target)}")


def _locate(target: str, cwd: str, env: Mapping[str, str]) -> str | None:
    local = os.path.normpath(os.path.join(cwd, target))
    on_path = None if "/" in target else shutil.which(target, path=env.get("PATH"))
    if target and os.path.exists(local) and not (on_path and os.path.isdir(local)):
        return local
    return on_path or (sys.executable if target in ("python", "python3") else None)


def _is_our_python(path: str) -> bool:
    # Virtual environments share one binary, and differ in the folder of the link to it.
    folders = {os.path.realpath(os.path.dirname(each)) for each in (path, sys.executable)}
    return len(folders) == 1 and os.path.realpath(path) == os.path.realpath(sys.executable)


def _is_python_source(path: str) -> bool:
    """For a name without .py: an installed command of our own interpreter, or a runnable folder."""
    if os.path.isdir(path):
        return os.path.exists(os.path.join(path, "__main__.py"))
    try:
        with open(path, "rb") as file:
            first = os.fsdecode(file.readline(512)).strip()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not os.access(path, os.X_OK):  # torchrun gives any file to Python.
        return "python" in first if first.startswith("#!") else not path.endswith(".sh")
    return first.startswith("#!/") and _is_our_python(first[2:])


def _in_python(words: list[str], cwd: str, env: Mapping[str, str]) -> Command:
    if other := env.get("PYTHON_EXEC"):
        path = shutil.which(other, path=env.get("PATH"))
        if path is None:
            raise UsageError(f"PYTHON_EXEC={other} is no program; correct it or unset it")
        if not _is_our_python(path):
            return Command("program", other, ("-u", *words))
    return _python_command(words, cwd)


def _python_command(words: list[str], cwd: str) -> Command:
    flags: list[str] = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if joined := re.fullmatch(r"-([bBdEiIOPqsSuvx]*)([mc])(.*)", word, re.DOTALL):
            flags += [f"-{letter}" for letter in joined[1] if letter != "u"]
            if not (rest := [*filter(None, [joined[3]]), *rest]):
                break
            if joined[2] == "m":
                return Command("module", rest[0], tuple(rest[1:]), tuple(flags))
            return Command("code", rest[0], tuple(rest[1:]), tuple(flags))
        if word != "-u":  # Ranks are unbuffered anyway.
            flags += [word, rest.pop(0)] if word in _FLAGS_WITH_VALUES and rest else [word]
    if not rest or rest[0] == "-":
        raise UsageError(f"python {shlex.join(words)}: name a script, as in: python train.py")
    if os.path.isdir(os.path.join(cwd, rest[0])) or rest[0].endswith((".zip", ".pyz", ".pyc")):
        return Command("program", sys.executable, ("-u", *words))
    return Command("script", rest[0], tuple(rest[1:]), tuple(flags))
