"""Notice a script that sets a variable for a package which the template has already imported.

The client finds most of these in the script's text, and then no rank is forked. This catches the
rest, such as a .env file's, and starts the rank again by exec before it has joined its peers.
"""

import builtins
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torchcrew.diagnosis.sources import is_installed
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.system.import_env import matters_in_script
from torchcrew.template.preload import Loaded
from torchcrew.torch_private.forking import COMPILER, COMPILER_BACKEND

_COMPILER_VARIABLES = ("TORCH", "INDUCTOR", "AOT")


class LateVariables:
    """The hooks that watch os.environ until the script has imported the preloaded packages."""

    def __init__(
        self,
        loaded: Loaded,
        start_over: Callable[[m.Notice], NoReturn],
        send: Callable[[m.Message], None],
    ) -> None:
        self._readers = loaded.readers
        self._unseen = set(loaded.packages)  # Those that the script has yet to import.
        self._start_over = start_over
        self._send = send
        self._pid = os.getpid()
        self._import, self._putenv, self._unsetenv = builtins.__import__, os.putenv, os.unsetenv

    def install(self) -> None:
        builtins.__import__ = self._on_import
        os.putenv, os.unsetenv = self._on_put, self._on_unset  # type: ignore[assignment]

    def _on_import(self, name: str, *args: Any, **options: Any) -> Any:
        if self._unseen:
            module = name.replace(COMPILER_BACKEND, COMPILER) + "."
            self._unseen -= {each for each in self._unseen if module.startswith(each + ".")}
        if not self._unseen and builtins.__import__ == self._on_import:
            builtins.__import__ = self._import
            os.putenv, os.unsetenv = self._putenv, self._unsetenv
        return self._import(name, *args, **options)

    def _on_put(self, name: str | bytes, value: str | bytes) -> None:
        self._check(os.fsdecode(name), os.fsdecode(value))
        self._putenv(name, value)

    def _on_unset(self, name: str | bytes) -> None:
        self._check(os.fsdecode(name), None)
        self._unsetenv(name)

    def _check(self, name: str, value: str | None) -> None:
        if os.environ.get(name) == value or not matters_in_script(name, self._readers):
            return
        reader = self._readers.get(name, "torch")
        if reader not in self._unseen or os.getpid() != self._pid:
            return
        if "torch" not in self._unseen and _set_by_a_library():
            return
        if reader == COMPILER and not name.startswith(_COMPILER_VARIABLES):
            return
        cause = f"the script sets {name}, which {reader} reads as it is imported"
        distributed = sys.modules["torch.distributed"]
        if not (distributed.is_available() and distributed.is_initialized()):
            self._start_over(m.Notice(NoticeCode.STARTED_OVER, {"cause": cause}))
        self._send(m.Notice(NoticeCode.LATE_VARIABLE, {"cause": cause}))


def _set_by_a_library() -> bool:
    frame = sys._getframe()
    plumbing = (__name__, "os", "collections.abc", "_collections_abc")
    while frame.f_back and frame.f_globals.get("__name__") in plumbing:
        frame = frame.f_back
    return is_installed(frame.f_code.co_filename)
