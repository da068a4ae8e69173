"""Batch jobs under Slurm. Nothing here needs its accounting database."""

import getpass
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torchcrew.cluster.environment import END_FILE, host_specific, portable
from torchcrew.cluster.host_shares import HostShare
from torchcrew.cluster.hosts import expand_counts, expand_hostlist
from torchcrew.errors import UsageError
from torchcrew.schedulers import partitions, shell
from torchcrew.schedulers.allocation import Allocation, current_allocation
from torchcrew.schedulers.partitions import fields
from torchcrew.schedulers.request import (
    BatchRequest,
    BatchState,
    Phase,
    Submission,
    clock,
    fill_log_pattern,
    pbs_seconds,
    safe_name,
    slurm_seconds,
    warning_seconds,
)
from torchcrew.schedulers.tool import run_tool
from torchcrew.text import as_text

SUBMIT = "sbatch"

_ALIASES = {
    **dict.fromkeys(("p", "queue"), "partition"),
    **dict.fromkeys(("A", "project"), "account"),
    **dict.fromkeys(("J", "name"), "job-name"),
    **dict.fromkeys(("c", "ncpus"), "cpus-per-task"),
    "N": "nodes",
    "n": "ntasks",
    "t": "time",
    "o": "output",
    "G": "gpus",
    "a": "array",
    "ngpus": "gpus-per-node",
    "mpiprocs": "ntasks-per-node",
}
# One of ours is left out when the user gives an option that sbatch would not take beside it.
_CONFLICTS = {
    "mem": {"mem-per-cpu", "mem-per-gpu"},
    "gpus-per-node": {"gres", "gpus", "gpus-per-task", "gpus-per-socket"},
    "cpus-per-task": {"cpus-per-gpu"},
    "mincpus": {"cpus-per-gpu", "cpus-per-task"},
    "requeue": {"no-requeue"},
}
_MAY_ADD_HOSTS = {"nodes", "ntasks", "gpus", "nodelist", "w", "nodefile", "F", "constraint", "C"}
_VARIABLES_ADDING_HOSTS = {"SBATCH_GPUS", "SBATCH_CONSTRAINT", "SLURM_HOSTFILE"}

# All that is matched in what Slurm's programs print.
JOB_ID = re.compile(r"\d+(;\S+)?")
GONE = re.compile("Invalid job id|already completing or completed")
ADVICE: dict[str, str] = {}
_CLUSTER_HEADING = "CLUSTER:"
_EXIT_CODE = re.compile(r"JobState=(\w+).*? ExitCode=(\d+):(\d+)")
_RUNNING = {"RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"}
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"}
_ENDED |= {"BOOT_FAIL", "DEADLINE", "PREEMPTED", "REVOKED"}
# By default sbatch accepts such a job, and leaves it in the queue for ever.
_HOPELESS = re.compile(
    r"Partition(Config|TimeLimit)|DependencyNeverSatisfied|(QOS|Assoc)Max\w+PerJob\w*"
)
_NODE_LIMIT = "PartitionNodeLimit"  # Also the reason while the partition's nodes are down.
_HOST_DETAIL = re.compile(r"\sNodes=(\S+) CPU_IDs=\S* Mem=\S*(?: GRES=(\S*))?")
_NO_ARRAY = "4294967294"


def submission(request: BatchRequest) -> Submission:
    argv = [SUBMIT, "--parsable"]
    for key, value in _options(request).items():
        flag = f"-{key}" if len(key) == 1 else f"--{key}"
        if value is True:
            argv.append(flag)
        elif value is not False:
            argv += [flag, as_text(value)] if len(key) == 1 else [f"{flag}={as_text(value)}"]
    # With exec, the command gets the batch shell's signals. The warning must not end a slow setup.
    trap = "trap : USR1\n" if request.warn_signal and request.setup else ""
    script = f"#!/bin/bash\n{trap}{request.preamble()}exec {request.command_line()}"
    # sbatch itself may need the Kerberos ticket.
    credentials = {k: v for k, v in request.env.items() if k == "KRB5CCNAME"}
    ending = {END_FILE: request.status_path} if request.status_path else {}
    return Submission(argv, script, {**portable(request.env), **credentials, **ending})


def host_counts(request: BatchRequest) -> range | None:
    options = _options(request)
    if found := re.fullmatch(r"(\d+)(?:-(\d+))?", str(options.get("nodes"))):
        return range(int(found[1]), int(found[2] or found[1]) + 1)
    may_spread = options.keys() & _MAY_ADD_HOSTS or request.env.keys() & _VARIABLES_ADDING_HOSTS
    return None if may_spread else range(1, 2)


def _options(request: BatchRequest) -> dict[str, object]:
    theirs = {k.replace("_", "-"): v for k, v in request.user_options(_ALIASES).items()}
    if "walltime" in theirs:
        written = str(theirs.pop("walltime"))
        theirs["time"] = clock(pbs_seconds(written), written)
    if theirs.get("requeue") is False:
        theirs["no-requeue"] = True
    warning = warning_seconds(slurm_seconds(str(theirs.get("time"))))
    many_tasks = any(key.startswith("ntasks") for key in theirs)
    ours = {
        "job-name": safe_name(request.name),
        "nodes": request.nodes,
        "mincpus" if many_tasks else "cpus-per-task": request.cpus,
        "gpus-per-node": request.gpus,
        "mem": request.memory_mb and f"{request.memory_mb}M",
        "chdir": request.cwd or "/",
        "output": str(request.log_path or os.devnull).replace("%", "%%"),
        "no-kill": request.elastic,
        "open-mode": "append",
        "export": "ALL",
        "signal": request.warn_signal and f"B:USR1@{warning}",
        "requeue" if request.requeue else "no-requeue": True,
    }
    if theirs.get("requeue"):
        ours.pop("no-requeue", None)
    kept = {k: v for k, v in ours.items() if v and not _CONFLICTS.get(k, set()) & theirs.keys()}
    options = {**kept, **theirs}
    folder = str(options["chdir"])
    for key in options.keys() & {"output", "error"} if re.search(r"[%\\]", folder) else ():
        # Slurm puts the folder before a relative name, and then reads the whole as a pattern.
        if "\\" in folder and not os.path.isabs(str(options[key])):
            raise UsageError(f"Slurm drops the backslash in {folder}; give -o {key}=/ANOTHER/FILE")
        options[key] = os.path.join(folder.replace("%", "%%"), str(options[key]))
    return options


def log_path(request: BatchRequest, job_id: str) -> str:
    options, number = _options(request), job_id.partition(";")[0]
    values = {"x": str(options["job-name"]), "u": getpass.getuser(), "A": number}
    values |= {"s": "batch", "n": "0", "t": "0"}
    if "array" not in options:  # Each task of an array has an id of its own.
        values |= {"j": number, "J": number, "a": _NO_ARRAY}
    pattern = str(options["output"])
    path = pattern.replace("\\", "") if "\\" in pattern else fill_log_pattern(pattern, values)
    return os.path.join(str(options["chdir"]), path)


def _about(job_id: str, program: str, *words: str) -> list[str]:
    """A command on the job's cluster, in which "{}" stands for the job's number there."""
    number, _, cluster = job_id.partition(";")
    where = [f"--clusters={cluster}"] if cluster else []
    return [program, *where, *(word.replace("{}", number) for word in words)]


def poll(job_id: str) -> BatchState:
    answer = run_tool(_about(job_id, "squeue", "-h", "--states=all", "-j", "{}", "-o", "%T|%B|%r"))
    if not answer.ok and not GONE.search(answer.error):
        return BatchState("unknown", "UNKNOWN", answer.error)
    states = [_state(line) for line in answer.output.splitlines() if line.count("|") >= 2]
    if not states:
        if answer.output and not answer.output.startswith(_CLUSTER_HEADING):
            return BatchState("unknown", "UNKNOWN", f"squeue said {answer.output[:200]!r}")
        return BatchState("ended", "ENDED", "Slurm no longer knows the job")
    # An array or a heterogeneous job has several lines, and lives while any of them does.
    state = min(states, key=lambda state: ("running", "waiting", "ended").index(state.phase))
    if state.reason == _NODE_LIMIT:
        return replace(state, hopeless=bool(_limits_broken_by(job_id)))
    return state


def _limits_broken_by(job_id: str) -> str:
    job = fields(_show(job_id, "job", "{}"))
    least_time = job.get("TimeLimit" if job.get("TimeMin", "N/A") == "N/A" else "TimeMin", "")
    asked = job.get("Partition", ""), job.get("NumNodes", ""), least_time
    return partitions.broken_limits(*asked, lambda name: _show(job_id, "partition", name))


def obstacle(request: BatchRequest, job_id: str | None) -> str | None:
    """Slurm itself gives a reason only once it has tried to place the job."""
    options, env = _options(request), request.env
    time = options.get("time-min") or options.get("time") or env.get("SBATCH_TIMELIMIT")
    if not (time or "nodes" in options):
        return ""
    if job_id:
        broken = _limits_broken_by(job_id)
    elif names := _partitions_of(options, env):
        asked = names, str(options.get("nodes")), str(time)
        broken = partitions.broken_limits(*asked, partitions.show_partition)
    else:
        return None
    return "" if not broken or partitions.limits_may_be_lifted() else broken


def _partitions_of(options: Mapping[str, object], env: Mapping[str, str]) -> str:
    """Empty unless they are known before the job is queued, and are this cluster's."""
    if options.keys() & {"clusters", "cluster", "M"} or "SBATCH_CLUSTERS" in env:
        return ""
    if names := options.get("partition") or env.get("SBATCH_PARTITION"):
        return as_text(names)
    is_reserved = "reservation" in options or "SBATCH_RESERVATION" in env
    return "" if is_reserved else partitions.default_partition()


def _show(job_id: str, *words: str) -> str:
    command = _about(job_id, "scontrol", "--oneliner", "--details", "show", *words)
    return run_tool(command, timeout=10).output


def is_ending(job_id: str) -> bool:
    job = fields(_show(job_id, "job", "{}"))
    return job.get("JobState") not in _RUNNING or job.get("PreemptTime", "None") != "None"


class JobGpus(NamedTuple):
    """The GPUs of the job around this process."""

    by_host: dict[str, int]
    kind: str = ""  # As in "a100:", if they are all of one type.
    inherited: bool = True  # A step that asks for no GPUs gets all those of its hosts.
    by_task: bool = False  # They were asked for by the task, and the job has no others.


def job_gpus(env: Mapping[str, str]) -> JobGpus:
    """By scontrol, since no variable tells of other hosts. Without it, by what was asked for."""
    if not (allocation := current_allocation(env)):
        return JobGpus({})
    shown = _show(allocation.job_id, "job", "{}")
    job, held, kinds = fields(shown), dict[str, int](), set[str]()
    for names, resources in _HOST_DETAIL.findall(shown):
        held |= dict.fromkeys(expand_hostlist(names), sum(_gpus(resources).values()))
        kinds |= _gpus(resources).keys()

    def asked(unit: str, variable: str) -> int:
        # Since 23.11, SLURM_TRES_PER_TASK is set in place of SLURM_GPUS_PER_TASK.
        text = job.get(f"TresPer{unit}") or env.get(f"SLURM_TRES_PER_{unit.upper()}", "")
        return sum((_gpus(text) or _gpus(f"gpu:{env.get(variable, 0)}")).values())

    per_task, per_node = asked("Task", "SLURM_GPUS_PER_TASK"), asked("Node", "SLURM_GPUS_PER_NODE")
    otherwise = per_task or asked("Job", "SLURM_GPUS") or asked("Socket", "SLURM_GPUS_PER_SOCKET")
    of_tasks = {k: n * per_task for k, n in by_host(env, "SLURM_TASKS_PER_NODE").items()}
    if not held and not per_task:
        own = env.get("SLURM_GPUS_ON_NODE", "")
        each = per_node or (int(own) if own.isdecimal() else 0)
        if not otherwise or per_node or len(allocation.hosts) == 1:
            return JobGpus({host.name: each for host in allocation.hosts})
        return JobGpus({}, inherited=False)
    held = held or of_tasks
    # An exclusive job holds every GPU of its hosts, even if it asked for none.
    inherited = not otherwise and set(held.values()) <= {per_node}
    kind = f"{min(kinds)}:" if len(kinds) == 1 and min(kinds) else ""
    return JobGpus(held, kind, inherited, bool(per_task) and held == of_tasks)


def _gpus(text: str) -> dict[str, int]:
    """The counts by type in a list such as `cpu=4,gres/gpu:a100=2` or `gpu:2(IDX:0,3)`."""
    counts: dict[str, int] = {}
    for item in re.sub(r"\(CNT(:\d+)\)|\([^)]*\)", r"\1", text).split(","):
        if found := re.fullmatch(r"(?:gres[:/])?gpu(?::([^:=]+))??(?:[:=](\d+))?", item):
            counts[found[1] or ""] = int(found[2] or 1)
    return counts


def by_host(env: Mapping[str, str], variable: str) -> dict[str, int]:
    """The counts in a variable such as SLURM_TASKS_PER_NODE."""
    names, counts = env.get("SLURM_JOB_NODELIST"), env.get(variable)
    if not names or not counts:
        return {}
    return dict(zip(expand_hostlist(names), expand_counts(counts), strict=False))


def host_shares(allocation: Allocation, env: Mapping[str, str]) -> list[HostShare]:
    gpus, cpus = job_gpus(env).by_host, by_host(env, "SLURM_JOB_CPUS_PER_NODE")
    ours = dict.fromkeys((host.name for host in allocation.hosts), 0)
    return [
        HostShare(name, count, cpus.get(name, 0), reachable=name in ours)
        for name, count in (ours | gpus).items()
    ]


def _state(line: str) -> BatchState:
    state, host, reason = (part.strip() for part in line.split("|", 2))
    phase: Phase = "running" if state in _RUNNING else "ended" if state in _ENDED else "waiting"
    reason = "" if reason == "None" else reason
    hopeless = state == "PENDING" and bool(_HOPELESS.fullmatch(reason))
    return BatchState(phase, state, reason, host if phase == "running" else None, hopeless)


def exit_status(request: BatchRequest, job_id: str) -> int | None:
    output = run_tool(_about(job_id, "scontrol", "--oneliner", "show", "job", "{}")).output
    statuses = [
        # A job that was cancelled in the queue, or stopped in good order at its limit, has 0:0.
        128 + int(signal) if 0 < int(signal) < 65 else int(code) or int(state != "COMPLETED")
        for state, code, signal in _EXIT_CODE.findall(output)
    ]
    return max(statuses, default=None)


def cancel_command(job_id: str) -> list[str]:
    return _about(job_id, "scancel", "{}")


def requeue(job_id: str) -> None:
    run_tool(_about(job_id, "scontrol", "requeue", "{}")).or_raise(f"requeue job {job_id}")


def successor(request: BatchRequest, job_id: str) -> str | None:
    return None  # A requeued job keeps its id.


def step_command(job_id: str, host: str, command: list[str]) -> list[str]:
    """Run `command` beside whatever the job is running on `host`."""
    # We may be inside another job, whose variables srun would read as options.
    stale = [name for name in os.environ if name.startswith("S") and host_specific(name)]
    return [
        *(["env", *(f"-u{name}" for name in stale)] if stale else []),
        *_about(job_id, "srun", "--jobid={}"),
        *beside_the_job(host),
        *shell.hide_from_starter(command),
    ]


def beside_the_job(host: str) -> list[str]:
    """srun's options for one task that takes nothing from the job's other steps."""
    return [
        *(f"--nodelist={host}", "--nodes=1", "--ntasks=1", "--overlap", "--gres=none"),
        *("--mpi=none", "--chdir=/", "--export=ALL", "--quiet"),
        "--unbuffered",  # Or output waits for a newline.
    ]
