"""The fake's commands other than qsub and mpiexec, and the entry point of all."""

import getopt
import json
import os
import shutil
import signal
import sys
import textwrap
import time

from tests.cluster.fake_pbs.qsub import Refusal, qsub
from tests.cluster.fake_pbs.server import Job


def _find(home, job_id):
    job = Job(home, job_id.partition(".")[0])
    if not job.alive:
        raise Refusal(f"Unknown Job Id {job_id}", 153)
    return job


def qstat(home, *argv):
    pairs, ids = getopt.getopt(list(argv), "fF:wx")
    options = dict(pairs)
    if "-x" in options:
        raise Refusal("PBS is not configured to maintain job history", 36)
    jobs = [_find(home, job_id) for job_id in ids] or [job for job in Job.all(home) if job.alive]
    if options.get("-F") == "json":
        header = {"timestamp": int(time.time()), "pbs_version": "23.06.06", "pbs_server": "login"}
        found = {job.id: _attributes(job) for job in jobs}
        print(json.dumps({**header, "Jobs": found} if found else header))
    elif "-f" in options:
        for job in jobs:
            _print_in_full(job, wrap="-w" not in options)
    else:
        for job in jobs:
            print(f"{job.id[:17]:17} {job['options']['-N'][:16]:16} root 0 {job['state']}")


def _attributes(job):
    state = job["state"]
    attributes = {"Job_Name": job["options"]["-N"], "job_state": state}
    if state in "RES":
        attributes["exec_host"] = "+".join(f"{host}/0" for host, _ in job["chunks"])
        attributes["exec_vnode"] = "+".join(_vnode(*each) for each in job["chunks"])
    elif state == "Q" and job["blocked"]:
        attributes["comment"] = (
            "Not Running: Insufficient amount of resource: ncpus (R: 64 A: 0 T: 64) in queue full"
        )
    return {**attributes, "Resource_List": job["resources"], "Variable_List": job["variables"]}


def _vnode(host, chunk):
    held = {"ncpus": 1, **{key: chunk[key] for key in ("ncpus", "ngpus", "mem") if key in chunk}}
    return f"({host}{''.join(f':{key}={value}' for key, value in held.items())})"


def _print_in_full(job, wrap):
    fields = _attributes(job)
    fields.update({f"Resource_List.{k}": v for k, v in fields.pop("Resource_List").items()})
    fields["Variable_List"] = ",".join(f"{k}={v}" for k, v in fields["Variable_List"].items())
    print(f"Job Id: {job.id}")
    for key, value in fields.items():
        line = f"    {key} = {value}"
        print("\n\t".join(textwrap.wrap(line, 78, drop_whitespace=False)) if wrap else line)
    print()


def qdel(home, *argv):
    status = 0
    for job_id in getopt.getopt(list(argv), "W:x")[1]:
        job = _find(home, job_id)
        if job["state"] == "E":
            print(f"qdel: Request invalid for state of job {job.id}", file=sys.stderr)
            status = 168
        else:
            job["request"] = "delete"
    return status


def qsig(home, *argv):
    options, ids = getopt.getopt(list(argv), "s:")
    name = dict(options).get("-s", "TERM").removeprefix("SIG")
    for job_id in ids:
        _find(home, job_id).send(int(name) if name.isdecimal() else signal.Signals[f"SIG{name}"])


def qrerun(home, job_id):
    """It takes an operator or a manager, even for one's own job."""
    raise Refusal(f"Unauthorized Request  {_find(home, job_id).id}", 159)


def pbs_tmrsh(home, host, *argv):
    if "PBS_JOBID" not in os.environ:
        raise Refusal("not executing under PBS", 255)
    job = _find(home, os.environ["PBS_JOBID"])
    command = getopt.getopt(list(argv), "nl:")[1]
    if host.partition(".")[0] not in job["slots"]:
        raise Refusal(f'host "{host}" is not a node in job <{job.id}>', 255)
    if not shutil.which(command[0], path="/usr/bin:/bin"):
        return 254
    return abs(job.spawn(host.partition(".")[0], command).wait())


def main(home, name, *argv):
    commands = {c.__name__: c for c in (qsub, qstat, qdel, qsig, qrerun, pbs_tmrsh)}
    try:
        return commands[name](home, *argv)
    except Refusal as refusal:
        message, status = refusal.args
        print(f"{name}: {message}", file=sys.stderr)
        return status
