"""The client's standard input."""

import os


def is_foreground() -> bool:
    """Whether stdin is a terminal that this process may read without being suspended."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def may_read() -> bool:
    return not os.isatty(0) or is_foreground()


def read() -> bytes:
    try:
        return os.read(0, 1 << 16)
    except OSError:
        return b""
