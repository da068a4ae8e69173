"""Batch jobs under OpenPBS and PBS Professional. Nothing here needs the job history."""

import base64
import getpass
import gzip
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torchcrew.cluster.environment import portable
from torchcrew.cluster.host_shares import HostShare, short_name
from torchcrew.errors import UsageError
from torchcrew.schedulers import shell
from torchcrew.schedulers.allocation import Allocation
from torchcrew.schedulers.request import (
    BatchRequest,
    BatchState,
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
# PBS refuses these beside select, so they go into its chunks.
_IN_CHUNKS = (
    *("ncpus", "ngpus", "mem", "mpiprocs", "ompthreads", "vmem", "host", "vnode", "arch"),
    *("aoe", "eoe", "accelerator", "accelerator_memory", "accelerator_model", "naccelerators"),
)
_FIRST_JOB_ONLY = ("h", "a", "depend", "J", "v")
# The environment, packed: -V would mangle values with newlines, and a script is no place for it.
_ENVIRONMENT = "TORCHCREW_ENVIRONMENT"

# All that is matched in what PBS's programs print.
JOB_ID = re.compile(r"\d+(\[\])?(\.\S+)?")
GONE = re.compile("Unknown Job Id|Job has finished|invalid for state of job")  # That is, exiting.
ADVICE = {'used with "select"': "Put it in the chunk, as in -o select=2:ncpus=8:NAME=VALUE"}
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
torchcrew_status=$?
"""
# Only an operator may use qrerun. So a job that has been told to return submits itself again.
_RESUBMIT = """\
torchcrew_mark=${{TMPDIR:-/tmp}}/torchcrew-requeue.$PBS_JOBID
if [ -O "$torchcrew_mark" ] && rm "$torchcrew_mark"; then
    if torchcrew_next=$({environment}=$torchcrew_environment {qsub} "$torchcrew_script"); then
        torchcrew_next=${{torchcrew_next##*$'\\n'}}
        echo "torchcrew: after $PBS_JOBID, the run goes on as job $torchcrew_next"
    else
        echo "torchcrew: qsub did not accept the next job from $HOSTNAME." \\
            "To go on from the last checkpoint, run the same torchcrew submit again"
    fi
fi
"""


def submission(request: BatchRequest) -> Submission:
    options = _options(request)
    exports = os.fsencode(shell.exports(portable(request.env)))
    env = {**request.env, _ENVIRONMENT: base64.b64encode(gzip.compress(exports, mtime=0)).decode()}
    return Submission(_qsub(options), _script(request, options), env)


def _qsub(options: Mapping[str, object]) -> list[str]:
    return [SUBMIT, *(word for item in options.items() for word in _words(*item))]


def _options(request: BatchRequest) -> dict[str, object]:
    theirs = _user_options(request)
    select = _take_select(request, theirs)
    theirs.pop("o", None)
    log = _log_path(request, "job", "task")
    return {
        "N": safe_name(request.name),
        "S": "/bin/bash",
        "r": "y" if request.requeue or "J" in theirs else "n",  # PBS demands it of an array.
        "j": "oe",
        # The script writes the log itself. This file gets what PBS and pbs_tmrsh have to say.
        "o": os.devnull if log == os.devnull else f"{log}.pbs",
        "select": select,
        "place": "scatter:excl" if theirs.pop("exclusive", False) else "scatter",
        **theirs,
        "v": ",".join(filter(None, (as_text(theirs.get("v", "")), _ENVIRONMENT))),
    }


def _user_options(request: BatchRequest) -> dict[str, object]:
    options = request.user_options(_ALIASES)
    if "time" in options:
        written = str(options.pop("time"))
        options["walltime"] = clock(slurm_seconds(written), written)
    if "mem" in options:  # As Slurm reads it: 64G is 64gb, and a bare number is megabytes.
        size = re.sub(r"(?<=[kmgt])$", "b", str(options["mem"]).lower())
        options["mem"] = (int(size) and f"{size}mb") if size.isdecimal() else size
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
    """The user's chunks, or else one for each host, with the resources that belong in them."""
    given = {key: options.pop(key) for key in _IN_CHUNKS if key in options}
    if "select" in options:
        chunks = str(options.pop("select")).split("+")
        named = {key for chunk in chunks for key in re.findall(r"(\w+)=", chunk)}
        if twice := (named & given.keys()) | ({"nodes"} & options.keys()):
            raise UsageError(f"-o select already says what -o {min(twice)} does; drop one of them")
    else:
        chunks = [str(options.pop("nodes", request.nodes or 1))]
        memory = request.memory_mb and f"{request.memory_mb}mb"
        given = {"ncpus": request.cpus, "ngpus": request.gpus, "mem": memory, **given}
    resources = "".join(f":{key}={value}" for key, value in given.items() if value)
    return "+".join(chunk + resources for chunk in chunks)


def host_counts(request: BatchRequest) -> range | None:
    options = _options(request)
    firsts = (chunk.partition(":")[0] for chunk in str(options["select"]).split("+"))
    chunks = sum(int(first) if first.isdecimal() else 1 for first in firsts)
    return range(chunks if "scatter" in str(options["place"]).split(":") else 1, chunks + 1)


def obstacle(request: BatchRequest, job_id: str | None) -> str | None:
    return ""  # qsub itself refuses a job that breaks its queue's limits.


def _words(key: str, value: object) -> list[str]:
    if len(key) > 1:
        return ["-W" if key in _ATTRIBUTES else "-l", f"{key}={as_text(value)}"]
    if isinstance(value, bool):
        return [f"-{key}"] if value else []
    return [f"-{key}", as_text(value)]


def _script(request: BatchRequest, options: Mapping[str, object]) -> str:
    # Unless it is asked for a number, PBS gives each rank as many threads as the host has CPUs.
    threads = "" if "ompthreads=" in str(options["select"]) else " OMP_NUM_THREADS"
    script = (
        "#!/bin/bash\n"
        # The jobs that continue a run write to the log of its first.
        "torchcrew_first=${TORCHCREW_FIRST_JOB:-${PBS_JOBID%%[!0-9]*}}\n"
        f"exec >>{_log_word(request)} 2>&1 || exit 2\n"
        f'torchcrew_script=$(realpath "$0") torchcrew_environment=${_ENVIRONMENT}\n'
        f"unset TORCHCREW_FIRST_JOB {_ENVIRONMENT}{threads}\n"
        'torchcrew_exports=$(base64 -d <<<"$torchcrew_environment" | gzip -d) || exit 2\n'
        'eval "$torchcrew_exports"\n'
    )
    if request.status_path:
        path = shell.quote(str(request.status_path))
        script += (
            f'torchcrew_tell() {{ [ ! -e {path} ] || echo "$PBS_JOBID $*" >>{path}; }}\n'
            "torchcrew_tell started\ntrap 'torchcrew_tell $? $torchcrew_next' EXIT\n"
        )
    if request.warn_signal:
        script += "trap : USR1\n"  # The warning must not end a slow setup.
        if limit := pbs_seconds(str(options.get("walltime"))):  # PBS itself gives none.
            script += f"(sleep {limit - warning_seconds(limit)} && kill -USR1 $$) &\n"
    script += request.preamble()
    if not (request.status_path or request.requeue):
        return f"{script}exec {request.command_line()}"
    # Without the trap, a command in the background would ignore SIGINT.
    script += f"(trap - INT QUIT; exec {request.command_line(') &')}{_SUPERVISE}"
    if request.requeue:
        script += _RESUBMIT.format(environment=_ENVIRONMENT, qsub=_next_qsub(options))
    return f"{script}exit $torchcrew_status\n"


def _next_qsub(options: Mapping[str, object]) -> str:
    """The command, in bash, that submits this job, or this one task of an array, again."""
    words = shell.join(_qsub({k: v for k, v in options.items() if k not in _FIRST_JOB_ONLY}))
    words += f' -v {shell.quote(str(options["v"]))},TORCHCREW_FIRST_JOB="$torchcrew_first"'
    # PBS wants a range of two or more. With this step, it has one index.
    only_this = ' -J "$PBS_ARRAY_INDEX-$((PBS_ARRAY_INDEX + 1)):2"'
    return words + only_this * ("J" in options)


def _log_pattern(request: BatchRequest) -> str:
    options = request.user_options(_ALIASES)
    pattern = str(options.get("o") or str(request.log_path or os.devnull).replace("%", "%%"))
    if "J" in options:  # As under Slurm, %j tells an array's tasks apart.
        pattern = re.sub(r"%%|(%\d*j)", lambda m: f"{m[1]}_%a" if m[1] else m[0], pattern)
    return os.path.join((request.cwd or "").replace("%", "%%"), pattern)


def _log_path(request: BatchRequest, number: str, index: str) -> str:
    fields = {**_log_fields(request), **dict.fromkeys("jJA", number), "a": index}
    return fill_log_pattern(_log_pattern(request), fields)


def _log_fields(request: BatchRequest) -> dict[str, str]:
    name = request.user_options(_ALIASES).get("N", safe_name(request.name))
    return {"x": str(name), "u": getpass.getuser()}


def _log_word(request: BatchRequest) -> str:
    """The log's path as a word of bash, which fills in the numbers."""
    word = ""
    for piece in filter(None, re.split(r"(%\d*.)", _log_pattern(request))):
        if found := re.fullmatch(r"%(\d*)([jJAa])", piece):
            number = "${PBS_ARRAY_INDEX:-0}" if found[2] == "a" else "$torchcrew_first"
            word += f'"$(printf %0{min(int(found[1] or 1), 10)}d "{number}")"'
        else:
            word += shell.quote(fill_log_pattern(piece, _log_fields(request)))
    return word


def log_path(request: BatchRequest, job_id: str) -> str:
    is_array = "J" in request.user_options(_ALIASES)
    return _log_path(request, re.split(r"[\[.]", job_id)[0], "%a" if is_array else "0")


def _attributes(shown: str) -> dict[str, str]:
    return dict(reversed(_FIELD.findall(shown.replace("\n\t", ""))))


def poll(job_id: str) -> BatchState:
    # Not -F json, which is often not JSON.
    answer = run_tool(["qstat", "-f", job_id])
    if not answer.ok and GONE.search(answer.error):
        return BatchState("ended", "FINISHED")
    fields = _attributes(answer.output)
    if "job_state" not in fields:
        return BatchState("unknown", "UNKNOWN", answer.error[:200])
    state = _STATES.get(fields["job_state"], fields["job_state"])
    if state in ("RUNNING", "SUSPENDED"):
        return BatchState("running", state, host=fields.get("exec_host", "").split("/")[0] or None)
    reason = "" if state == "EXITING" else fields.get("comment", "")
    return BatchState("ended" if state == "FINISHED" else "waiting", state, reason)


def is_ending(job_id: str) -> bool:
    return True  # qstat may show a job as running between PBS's SIGTERM and its SIGKILL.


def host_shares(allocation: Allocation, env: Mapping[str, str]) -> list[HostShare]:
    """By qstat, which some sites do not have on their compute hosts."""
    fields = _attributes(run_tool(["qstat", "-f", allocation.job_id], timeout=10).output)
    hosts = [short_name(each.partition("/")[0]) for each in fields.get("exec_host", "").split("+")]
    chunks: dict[str, str] = {}
    for host, chunk in zip(hosts, fields.get("exec_vnode", "").split(")+("), strict=False):
        chunks[host] = chunks.get(host, "") + chunk

    def held(host: str, resource: str) -> int:
        return sum(map(int, re.findall(rf":{resource}=(\d+)", chunks.get(short_name(host), ""))))

    return [
        HostShare(h.name, held(h.name, "ngpus"), held(h.name, "ncpus")) for h in allocation.hosts
    ]


def _status_fields(request: BatchRequest, job_id: str) -> list[str]:
    """What the job last wrote to the status file: its status, and the id of a job that follows."""
    try:
        lines = [line.split() for line in Path(request.status_path or "").read_text().splitlines()]
    except OSError:
        return []
    number = job_id.partition(".")[0]
    own = [words[1:] for words in lines if words and words[0].partition(".")[0] == number]
    return own[-1] if own else []


def exit_status(request: BatchRequest, job_id: str) -> int | None:
    status = "".join(_status_fields(request, job_id)[:1])
    return int(status) if status.isdecimal() else None


def successor(request: BatchRequest, job_id: str) -> str | None:
    return next(filter(JOB_ID.fullmatch, _status_fields(request, job_id)[1:]), None)


def successor_in_log(log: str, job_id: str) -> str | None:
    """The same, for whoever did not wait for the job."""
    start = f"torchcrew: after {job_id}, the run goes on as job "
    with suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - (1 << 16)))
        found = re.search(rf"{re.escape(start)}(\S+)", file.read().decode(errors="replace"))
        return found[1] if found and JOB_ID.fullmatch(found[1]) else None
    return None


def cancel_command(job_id: str) -> list[str]:
    return ["qdel", job_id]


def requeue(job_id: str) -> None:
    """Leave the mark that the job's script looks for."""
    Path(os.environ.get("TMPDIR") or "/tmp", f"torchcrew-requeue.{job_id}").touch()
