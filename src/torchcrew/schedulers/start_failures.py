"""What the output of ssh, srun or mpiexec says about an agent that did not start."""

import re
import sys
from collections.abc import Sequence

from torchcrew.cluster.host_shares import short_name
from torchcrew.schedulers.mpi import TASK_FAILED

_MOST_QUOTED = 8
# After any of these, srun or mpiexec would go on waiting for the other hosts.
_TASK_FAILURES = (
    r"srun: error: .*tasks? .*: (Exited|Killed|Segm|Abort)|launch failed"
    r"|ssh: (Could not|connect to)|Permission denied \(|Host key verification failed"
    f"|{re.escape(TASK_FAILED)}"
)
_HINTS = {
    r"No module named '?torchcrew": f"Install torchcrew there, for {sys.executable}",
    re.escape(sys.executable) + r".*(No such file|not found)|execve\(\)": (
        f"Every host needs this Python, at {sys.executable}"
    ),
    r"Permission denied \(|Too many authentication": (
        "ssh must work without a password prompt: set up a key with ssh-copy-id"
    ),
    r"Host key verification failed": "Connect once with ssh, and accept the host's key",
    r"Could not resolve|Connection (refused|timed out)|No route to|is unreachable": (
        "Check the host's name, and that ssh reaches it"
    ),
}


def shows_failed_task(output: str) -> bool:
    return bool(re.search(_TASK_FAILURES, output))


def read_failure(suspects: Sequence[str], output: str) -> tuple[Sequence[str], list[str], str]:
    """The hosts to blame, the lines that show the cause, and the remedy if one is known."""
    lines, hint = _relevant_lines(output)
    # The other absent hosts may merely be slower.
    words = {short_name(word.rstrip(".")) for word in re.findall(r"[\w.-]+", " ".join(lines))}
    blamed = [host for host in suspects if short_name(host.rpartition("@")[2]) in words]
    return blamed or suspects, lines[:_MOST_QUOTED], hint


def _relevant_lines(output: str) -> tuple[list[str], str]:
    """The lines that show the cause, which mpiexec buries under pages of advice, and a hint."""
    lines = [line for line in dict.fromkeys(output.splitlines()) if line.strip(" -")]
    for pattern, hint in _HINTS.items():
        if any(re.search(pattern, line) for line in lines):
            return [line for line in lines if re.search(f"{pattern}|{_TASK_FAILURES}", line)], hint
    return lines[-_MOST_QUOTED:], ""
