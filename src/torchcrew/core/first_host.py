"""Where rank 0 may be, when the launcher names no address for it."""

from collections.abc import Mapping
from pathlib import Path


def job_hosts(env: Mapping[str, str]) -> list[str]:
    """The hosts that `launch --direct` names, or else those of the PBS job, each once."""
    if listed := env.get("TORCHCREW_HOSTS"):
        names = listed.replace(",", " ").split()
    else:
        try:
            names = Path(env["PBS_NODEFILE"]).read_text().split()
        except (KeyError, OSError):  # PBS need not write the file on any host but the first.
            return []
    by_short_name = {}
    for name in names:
        is_address = name.replace(".", "").isdecimal()
        by_short_name.setdefault(name if is_address else name.partition(".")[0].lower(), name)
    return list(by_short_name.values())
