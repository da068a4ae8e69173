"""The limits of Slurm's partitions. By default sbatch accepts a job that breaks them."""

import re
from collections.abc import Callable

from torchcrew.schedulers.request import slurm_seconds
from torchcrew.schedulers.tool import run_tool

_LIFTS_A_LIMIT = re.compile("Partition(TimeLimit|MaxNodes|MinNodes)")  # Flags of a QOS.


def fields(shown: str) -> dict[str, str]:
    """The first value of each name in what scontrol shows."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", shown)))


def broken_limits(names: str, nodes: str, time: str, show: Callable[[str], str]) -> str:
    """Why none of these partitions could ever start the job. It is empty if one may.

    sbatch --test-only cannot tell: it passes a job over the time limit, and fails one whose nodes
    are only drained.
    """
    broken = [_broken_limit(name, fields(show(name)), nodes, time) for name in names.split(",")]
    return ", and ".join(broken) if all(broken) else ""


def _broken_limit(name: str, partition: dict[str, str], nodes: str, time: str) -> str:
    limits = {key: int(value) for key, value in partition.items() if value.isdecimal()}
    if found := re.fullmatch(r"(\d+)(?:-(\d+))?", nodes):
        least, most = int(found[1]), int(found[2] or found[1])
        if least > (limit := min(limits.get(key, least) for key in ("MaxNodes", "TotalNodes"))):
            return f"partition {name} gives a job at most {limit} host(s), not {least}"
        if most < limits.get("MinNodes", 0):
            return f"partition {name} gives a job at least {limits['MinNodes']} hosts, not {most}"
    longest = slurm_seconds(partition.get("MaxTime", ""))
    if longest and (slurm_seconds(time) or 0) > longest:
        return f"partition {name} has a time limit of {partition['MaxTime']}"
    return ""


def limits_may_be_lifted() -> bool:
    """Whether the site has a QOS whose jobs may exceed a partition's limits."""
    answer = run_tool(["sacctmgr", "-nP", "show", "qos", "format=flags"], timeout=10)
    return bool(_LIFTS_A_LIMIT.search(answer.output))


def default_partition() -> str:
    """Empty where a site's plugin may choose another for the job."""
    if "JobSubmitPlugins=(null)" not in _scontrol("config").replace(" ", ""):
        return ""
    shown = map(fields, _scontrol("partition").splitlines())
    return next((each["PartitionName"] for each in shown if each.get("Default") == "YES"), "")


def show_partition(name: str) -> str:
    return _scontrol("partition", name) if name else ""


def _scontrol(*words: str) -> str:
    return run_tool(["scontrol", "--oneliner", "--all", "show", *words], timeout=10).output
