"""Batch jobs under OpenPBS and PBS Professional. Nothing here needs the job history."""

import os
import re
from pathlib import Path

from torchcrew.cluster.environment import portable
from torchcrew.schedulers import shell
from torchcrew.schedulers.request import (
    BatchRequest,
    BatchState,
    Submission,
    as_text,
    clock,
    pbs_seconds,
    safe_name,
    slurm_seconds,
    warning_seconds,
)
from torchcrew.schedulers.tool import run_tool

SUBMIT = "qsub"

# Any other option of one letter is a flag of qsub, and any longer one a resource for -l.
_ALIASES = {
    **dict.fromkeys(("queue", "partition"), "q"),
    **dict.fromkeys(("name", "job-name"), "N"),
    "account": "A",
    "project": "P",
    "output": "o",
    "mail-user": "M",
    "hold": "h",
    "array": "J",
    "cpus-per-task": "ncpus",
    "gpus-per-node": "ngpus",
    "ntasks-per-node": "mpiprocs",
    "dependency": "depend",
    "requeue": "r",
}
_ATTRIBUTES = ("depend", "group_list", "umask", "sandbox", "stagein", "stageout")

# All that is matched in what PBS's programs print.
JOB_ID = re.compile(r"\d+(\[\])?(\.\S+)?")
GONE = re.compile("Unknown Job Id|Job has finished")
_FIELD = re.compile(r"(?m)^    (\w+) = (.*)$")
_STATES = {
    "Q": "QUEUED",
    "H": "HELD",
    "W": "WAITING",
    "T": "IN_TRANSIT",
    "M": "MOVED",
    "E": "EXITING",
    "R": "RUNNING",
    "B": "RUNNING",
    "S": "SUSPENDED",
    "U": "SUSPENDED",
    "F": "FINISHED",
    "X": "FINISHED",
    "C": "FINISHED",
}

# PBS sends TERM to every process of the job. Passing it on would deliver it twice.
_SUPERVISE = """\
child=$!
trap 'kill -USR1 $child' USR1
trap 'kill -USR2 $child' USR2
trap : TERM INT HUP
while kill -0 $child 2>/dev/null; do wait $child; done
wait $child
"""


def submission(request: BatchRequest) -> Submission:
    theirs = _user_options(request)
    select = _take_select(request, theirs)
    log = _log_pattern(request)
    theirs.pop("o", None)
    options: dict[str, object] = {
        "N": safe_name(request.name),
        "S": "/bin/bash",
        "r": "y" if request.requeue else "n",
        "j": "oe",
        # The script writes the log itself. This file gets what PBS and pbs_tmrsh have to say.
        "o": os.devnull if log == os.devnull else f"{log.replace('%j', 'job')}.pbs",
        "select": select,
        "place": "scatter:excl" if theirs.pop("exclusive", False) else "scatter",
        **theirs,
    }
    argv = [SUBMIT, *(word for item in options.items() for word in _words(*item))]
    limit = pbs_seconds(str(options.get("walltime")))
    return Submission(argv, _script(request, log, limit), dict(request.env))


def _user_options(request: BatchRequest) -> dict[str, object]:
    options = request.user_options(_ALIASES)
    if "time" in options:
        written = str(options.pop("time"))
        options["walltime"] = clock(slurm_seconds(written), written)
    if isinstance(options.get("r"), bool):
        options["r"] = "y" if options["r"] else "n"
    # Resources given as l="a=1,b=2" must win over ours too.
    if re.fullmatch(r"[^'\"]+", listed := as_text(options.get("l", ""))):
        del options["l"]
        for resource in listed.split(","):
            key, _, value = resource.partition("=")
            options[key] = value
    return options


def _take_select(request: BatchRequest, options: dict[str, object]) -> str:
    """One chunk for each host. PBS refuses a chunk's resources beside select, so they move in."""
    if "select" in options:
        return str(options.pop("select"))
    memory = request.memory_mb and f"{request.memory_mb}mb"
    ours = {"ncpus": request.cpus, "ngpus": request.gpus, "mem": memory, "mpiprocs": None}
    chunk = {key: options.pop(key, value) for key, value in ours.items()}
    if chunk["mem"]:  # Slurm's 64G is 64gb here.
        chunk["mem"] = re.sub(r"(?<=[kmgt])$", "b", str(chunk["mem"]).lower())
    nodes = options.pop("nodes", request.nodes or 1)
    return ":".join([str(nodes), *(f"{key}={value}" for key, value in chunk.items() if value)])


def _words(key: str, value: object) -> list[str]:
    if len(key) > 1:
        return ["-W" if key in _ATTRIBUTES else "-l", f"{key}={as_text(value)}"]
    if isinstance(value, bool):
        return [f"-{key}"] if value else []
    return [f"-{key}", as_text(value)]


def _script(request: BatchRequest, log: str, limit: int | None) -> str:
    target = '"${PBS_JOBID%%.*}"'.join(map(shell.quote, log.split("%j")))
    script = f"#!/bin/bash\nexec >>{target} 2>&1 || exit 2\n"
    if request.status_path:
        status = shell.quote(str(request.status_path))
        script += f"rm -f {status}\ntrap {shell.quote(f'echo $? >{status}')} EXIT\n"
    # PBS sets this to ncpus, for each rank alike. And -V would mangle values with newlines.
    script += "unset OMP_NUM_THREADS\n" + shell.exports(portable(request.env))
    if request.warn_signal and limit:  # PBS itself gives no warning.
        script += f"(sleep {limit - warning_seconds(limit)} && kill -USR1 $$) &\n"
    script += request.preamble()
    if not request.status_path:
        return f"{script}exec {request.command_line()}"
    # Without the trap, a command in the background would ignore SIGINT.
    return f"{script}(trap - INT QUIT; exec {request.command_line(') &')}{_SUPERVISE}"


def _log_pattern(request: BatchRequest) -> str:
    path = request.user_options(_ALIASES).get("o") or request.log_path or os.devnull
    return os.path.join(request.cwd or "", str(path))


def log_path(request: BatchRequest, job_id: str) -> str:
    return _log_pattern(request).replace("%j", job_id.partition(".")[0])


def poll(job_id: str) -> BatchState:
    # Not -F json, which is often not JSON.
    answer = run_tool(["qstat", "-f", job_id])
    if not answer.ok and GONE.search(answer.error):
        return BatchState("ended", "FINISHED")
    unwrapped = answer.output.replace("\n\t", "")
    fields = dict(reversed(_FIELD.findall(unwrapped)))
    if "job_state" not in fields:
        return BatchState("unknown", "UNKNOWN", answer.error[:200])
    state = _STATES.get(fields["job_state"], fields["job_state"])
    if state in ("RUNNING", "SUSPENDED"):
        return BatchState("running", state, host=fields.get("exec_host", "").split("/")[0] or None)
    reason = "" if state == "EXITING" else fields.get("comment", "")
    return BatchState("ended" if state == "FINISHED" else "waiting", state, reason)


def exit_status(request: BatchRequest, job_id: str) -> int | None:
    try:
        return int(Path(request.status_path or "").read_text())
    except (OSError, ValueError):
        return None


def cancel_command(job_id: str) -> list[str]:
    return ["qdel", job_id]


def requeue_command(job_id: str) -> list[str]:
    return ["qrerun", job_id]
