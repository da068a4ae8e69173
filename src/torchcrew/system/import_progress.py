"""A line in a file, by which a process shows what it is doing to one that waits for it."""

import mmap
import os

_SIZE = 512


class ImportProgress:
    """The import that a template is busy with: its target, and the module that is executing."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._steps = 0
        self._line: mmap.mmap | None = None  # Quicker than a write for each module.

    def write(self, target: str, module: str) -> None:
        if self._line is None:
            os.pwrite(self.descriptor, b" " * _SIZE, 0)
            self._line = mmap.mmap(self.descriptor, _SIZE)
        self._steps += 1
        line = f"{self._steps} {target} {module}".encode(errors="replace")
        self._line[:] = line.ljust(_SIZE)[:_SIZE]

    def close(self) -> None:
        if self._line is not None:
            self._line.close()
        os.close(self.descriptor)

    def read(self) -> tuple[str, str, str]:
        """A word that changes at each step, the target and the module. Empty before the first."""
        words = os.pread(self.descriptor, _SIZE, 0).decode(errors="replace").split()
        step, target, module = [*words, "", "", ""][:3]
        return step, target, module
