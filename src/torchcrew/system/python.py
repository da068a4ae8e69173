"""Starting our own processes."""

import sys
from collections.abc import Sequence


def our_python(module: str, *args: str, flags: Sequence[str] = ()) -> list[str]:
    """The command that calls `main()` of torchcrew.MODULE in this interpreter.

    Unlike -m, it keeps the working directory off sys.path, where a user's random.py or queue.py
    would shadow the standard library's.
    """
    code = (
        f"import sys;sys.path[:]=filter(None,sys.path);from torchcrew.{module} import main;main()"
    )
    return [sys.executable, *flags, "-c", code, *args]
