"""torchcrew's own lines. They go to stderr, so that stdout is the ranks' alone."""

import sys


def say(text: str) -> None:
    # One write, so that the lines of several ranks do not tear each other.
    print(f"torchcrew: {text}\n", end="", file=sys.stderr, flush=True)
