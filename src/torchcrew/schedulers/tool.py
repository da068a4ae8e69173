"""Run one of a scheduler's or an MPI's own programs."""

import os
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from torchcrew.errors import TorchcrewError


class ToolResult(NamedTuple):
    """How a program ended. `error` is its stderr, or else the best account that there is."""

    program: str
    ok: bool
    output: str
    error: str

    def or_raise(self, what: str) -> str:
        if not self.ok:
            raise TorchcrewError(f"{self.program} did not {what}: {self.error}")
        return self.output


def run_tool(
    argv: list[str], *, stdin: str = "", env: Mapping[str, str] | None = None, timeout: float = 60
) -> ToolResult:
    """Run the program. One that is missing or does not answer gives a failed result too."""
    if env is None:  # A user's default filters would hide the job.
        env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            argv, input=os.fsencode(stdin), env=env, capture_output=True, timeout=timeout
        )
    except FileNotFoundError:
        return ToolResult(argv[0], False, "", "it is not on PATH; run this on a login node")
    except (OSError, subprocess.TimeoutExpired) as error:
        return ToolResult(argv[0], False, "", str(error))
    output, stderr = (data.decode(errors="replace").strip() for data in (done.stdout, done.stderr))
    reason = stderr or output or f"it ended with status {done.returncode}"
    return ToolResult(argv[0], done.returncode == 0, output, reason)
