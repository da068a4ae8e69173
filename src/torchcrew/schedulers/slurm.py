"""Batch jobs under Slurm. Nothing here needs its accounting database."""

import getpass
import os
import re

from torchcrew.cluster.environment import host_specific, portable
from torchcrew.schedulers import shell
from torchcrew.schedulers.request import (
    BatchRequest,
    BatchState,
    Phase,
    Submission,
    as_text,
    clock,
    pbs_seconds,
    safe_name,
    slurm_seconds,
    warning_seconds,
)
from torchcrew.schedulers.tool import run_tool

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

# All that is matched in what Slurm's programs print.
JOB_ID = re.compile(r"\d+(;\S+)?")
GONE = re.compile("Invalid job id|already completing or completed")
_CLUSTER_HEADING = "CLUSTER:"
_EXIT_CODE = re.compile(r"JobState=(\w+).*? ExitCode=(\d+):(\d+)")
_RUNNING = {"RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"}
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"}
_ENDED |= {"BOOT_FAIL", "DEADLINE", "PREEMPTED", "REVOKED"}
# By default sbatch accepts such a job, and leaves it in the queue for ever.
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|DependencyNeverSatisfied|(QOS|Assoc)Max\w+PerJob\w*"
)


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
    return Submission(argv, script, {**portable(request.env), **credentials})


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
        "open-mode": "append",
        "export": "ALL",
        "signal": request.warn_signal and f"B:USR1@{warning}",
        "requeue" if request.requeue else "no-requeue": True,
    }
    if theirs.get("requeue"):
        ours.pop("no-requeue", None)
    kept = {k: v for k, v in ours.items() if v and not _CONFLICTS.get(k, set()) & theirs.keys()}
    return {**kept, **theirs}


def log_path(request: BatchRequest, job_id: str) -> str:
    options, number = _options(request), job_id.partition(";")[0]
    fields = {"%": "%", "j": number, "A": number, "x": options["job-name"], "u": getpass.getuser()}
    path = re.sub(r"%(.)", lambda m: str(fields.get(m[1], m[0])), str(options["output"]))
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
    return min(states, key=lambda state: ("running", "waiting", "ended").index(state.phase))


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


def requeue_command(job_id: str) -> list[str]:
    return _about(job_id, "scontrol", "requeue", "{}")


def step_command(job_id: str, host: str, command: list[str]) -> list[str]:
    """Run `command` beside whatever the job is running on `host`."""
    # We may be inside another job, whose variables srun would read as options.
    stale = [name for name in os.environ if name.startswith("S") and host_specific(name)]
    return [
        *(["env", *(f"-u{name}" for name in stale)] if stale else []),
        *_about(job_id, "srun", "--jobid={}", f"--nodelist={host}", "--nodes=1", "--ntasks=1"),
        *("--overlap", "--gres=none", "--mpi=none", "--chdir=/", "--export=ALL", "--quiet"),
        "--unbuffered",  # Or output waits for a newline.
        *shell.hide_from_starter(command),
    ]
