"""Starting our own processes, and becoming other programs."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from torchcrew.errors import UsageError


def our_python(module: str, *args: str, flags: Sequence[str] = ()) -> list[str]:
    """The command that calls `main()` of torchcrew.MODULE in this interpreter.

    Unlike -m, it keeps the working directory off sys.path, where a user's random.py or queue.py
    would shadow the standard library's.
    """
    code = (
        f"import sys;sys.path[:]=filter(None,sys.path);from torchcrew.{module} import main;main()"
    )
    return [sys.executable, *flags, "-c", code, *args]


def become(argv: list[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process with a program, which starts as it would from a shell."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        raise UsageError(f"cannot run {argv[0]}: {error.strerror}") from None
