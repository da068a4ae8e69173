"""A line in a file, by which a process shows what it is doing to one that waits for it."""

import os

_SIZE = 512


class ImportProgress:
    """The import that a template is busy with: its target, and the module that is executing."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._steps = 0

    def write(self, target: str, module: str) -> None:
        self._steps += 1
        line = f"{self._steps} {target} {module}".encode(errors="replace")
        os.pwrite(self.descriptor, line.ljust(_SIZE)[:_SIZE], 0)

    def read(self) -> tuple[str, str, str]:
        """A word that changes at each step, the target and the module. Empty before the first."""
        words = os.pread(self.descriptor, _SIZE, 0).decode(errors="replace").split()
        step, target, module = [*words, "", "", ""][:3]
        return step, target, module
