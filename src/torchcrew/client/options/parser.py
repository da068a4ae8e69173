"""An argument parser that keeps out of the user's command and reports errors in one line."""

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

    def split(self, argv: list[str]) -> tuple[list[str], list[str]]:
        """The leading options, and the command after them, which argparse must never see."""
        index = 0
        while index < len(argv) and argv[index].startswith("-") and argv[index] != "--":
            word = argv[index]
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            action = self._option_string_actions.get(name)
            if action is None:
                self._refuse(word.partition("=")[0])
            index += 2 if action.nargs != 0 and name == word else 1
        command = argv[index:]
        return argv[:index], command[command[:1] == ["--"] :]

    def add_verbatim_epilog(self, text: str) -> None:
        self.epilog, self.formatter_class = text, argparse.RawDescriptionHelpFormatter

    def _refuse(self, flag: str) -> NoReturn:
        from difflib import get_close_matches

        known = list(self._option_string_actions)
        close = [name for name in known if name.startswith(flag)] or get_close_matches(flag, known)
        self.error(f"unknown option {flag}" + (f"; did you mean {close[0]}?" if close else ""))
