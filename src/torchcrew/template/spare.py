"""An import cannot be undone, so the template keeps a copy of itself from before a doubtful one."""

import os
import signal
import tempfile
from typing import NoReturn

from torchcrew.protocol.channel import readable
from torchcrew.system.processes import name_process


class Spare:
    """A fork that waits, and takes its parent's place if the parent ends.

    The constructor returns at once in the parent. In the fork it returns when the parent has
    ended, with `has_taken_over` set, and with the parent's `message` unless that has crashed.
    """

    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        parent, (reader, self._writer) = os.getpid(), os.pipe()
        self._pid = os.fork()
        self.has_taken_over = self._pid == 0
        self.message = b""
        if self.has_taken_over:
            name_process("torchcrew-spare")
            os.close(self._writer)
            # The pipe only wakes it early. A process that an import has started may hold it open.
            while os.getppid() == parent:
                readable([reader], 0.5)
            with self._file:
                self._file.seek(0)
                self.message = self._file.read()
        os.close(reader)

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.close(self._writer)
        self._file.close()

    def hand_over(self, message: bytes) -> NoReturn:
        self._file.write(message)
        self._file.flush()
        os._exit(0)
