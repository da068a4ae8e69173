"""The parser that every subcommand builds on."""

import argparse
from typing import NoReturn

from torchcrew.errors import UsageError


class Parser(argparse.ArgumentParser):
    """The parser of one subcommand. It raises UsageError in place of exiting."""

    def __init__(self, command: str, description: str, usage: str | None = None) -> None:
        super().__init__(
            prog=f"torchcrew {command}", description=description, usage=usage, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")
