"""The fake's qsub. Queue workq runs jobs at once, and queue full never does."""

import getopt
import os
import re
import shlex
import sys
import time
from pathlib import Path

from tests.cluster.fake_pbs import server

HOSTS = ("node1", "node2")
FLAGS = "A:e:hj:k:l:M:m:N:o:P:q:r:S:v:VW:"
CHUNK_RESOURCES = {"ncpus", "ngpus", "mem", "mpiprocs", "ompthreads", "vmem", "host", "arch"}
CHUNK_RESOURCES |= {"gpu_model"}  # The site's own.
JOB_RESOURCES = {"select", "place", "walltime", "filesystems"}


class Refusal(Exception):
    """Its arguments are the message and the exit status."""


def qsub(home, *argv):
    given, rest = _options(argv)
    direct = "--" in argv
    script = "" if direct else _read_script(rest)
    options, resources = {}, {}
    for flag, value in [*_directives(script), *given]:
        if flag in ("-l", "-W"):
            pairs = dict(item.partition("=")[::2] for item in value.split(","))
            (resources if flag == "-l" else options).update(pairs)
        else:
            options[flag] = value
    options.setdefault("-N", Path(rest[0]).name if rest and not direct else "STDIN")
    _check(options, resources)
    if os.uname().nodename in HOSTS and Path(home, "only-login-submits").exists():
        raise Refusal("Bad UID for job execution", 175)
    chunks = _place(resources)
    slots = [host for host, chunk in chunks for _ in range(int(chunk.get("mpiprocs", 1)))]

    job = server.Job.create(home)
    (job.folder / "script").write_text(script, errors="surrogateescape")
    (job.folder / "script").chmod(0o700)
    (job.home / "aux" / job.id).write_text("".join(f"{host}\n" for host in slots))
    job["argv"] = rest if direct else [options.get("-S", "/bin/bash"), "-c", f"{job.folder}/script"]
    job["options"], job["resources"], job["slots"] = options, resources, slots
    job["variables"] = _variables(job, options, chunks[0][1])
    job["chunks"] = chunks
    job["walltime"] = _seconds(resources.get("walltime", "1:00:00"))
    job["blocked"] = "-h" in options or options.get("-q") == "full"
    _route_output(job, options)
    job["state"] = "H" if "-h" in options else "Q"
    print(job.id, flush=True)
    _start_server(job)
    while options.get("block") == "true" and job.alive:
        time.sleep(0.1)
    if options.get("block") == "true":
        return 3 if job["status"] is None else job["status"] % 256
    return 0


def _options(words):
    try:
        return getopt.getopt(list(words), FLAGS)
    except getopt.GetoptError as error:
        raise Refusal(f"{error}\nusage: qsub [options] [script | -- command]", 2) from None


def _read_script(paths):
    if len(paths) > 1:
        raise Refusal("a script takes no arguments", 2)
    script = os.fsdecode(Path(paths[0]).read_bytes() if paths else sys.stdin.buffer.read())
    if "\r\n" in script:
        raise Refusal("script contains cr, lf", 1)
    return script


def _directives(script):
    for line in script.splitlines():
        if line.startswith("#PBS"):
            yield from _options(shlex.split(line[4:]))[0]
        elif line.strip() and not line.startswith("#"):
            return


def _check(options, resources):
    if not re.fullmatch(r"[A-Za-z0-9_+.-]{1,230}", options["-N"]):
        raise Refusal("illegal -N value", 2)
    if options.get("-q", "workq") not in ("workq", "full"):
        raise Refusal("Unknown queue", 170)
    misplaced = resources.keys() & {"nodes", *CHUNK_RESOURCES}
    if misplaced and resources.keys() & {"select", "place"}:
        said = '"-lresource=" cannot be used with "select" or "place"'
        raise Refusal(f"{said}, resource is: {min(misplaced)}", 2)
    if unknown := resources.keys() - JOB_RESOURCES - CHUNK_RESOURCES:
        raise Refusal(f"Unknown resource: {min(unknown)}", 187)


def _place(resources):
    """Each chunk with its host. Without scatter, chunks share a host."""
    chunks = []
    for text in resources.get("select", "1").split("+"):
        parts = text.split(":")
        count = int(parts.pop(0)) if parts[0].isdecimal() else 1
        chunk = dict(part.split("=") for part in parts)
        if unknown := chunk.keys() - CHUNK_RESOURCES:
            raise Refusal(f"Unknown resource: {min(unknown)}", 187)
        chunks += [chunk] * count
    hosts = HOSTS if "scatter" in resources.get("place", "") else HOSTS[:1] * len(chunks)
    if len(chunks) > len(hosts):
        raise Refusal("Job violates queue and/or server resource limits", 188)
    return list(zip(hosts, chunks, strict=False))


def _seconds(clock):
    return sum(int(part) * 60**power for power, part in enumerate(clock.split(":")[::-1]))


def _variables(job, options, chunk):
    passed = dict(os.environ) if "-V" in options else {}
    for item in filter(None, options.get("-v", "").split(",")):
        name, equals, value = item.partition("=")
        if not equals and name not in os.environ:
            raise Refusal("cannot send environment with the job", 1)
        passed[name] = value if equals else os.environ[name]
    queue, cpus = options.get("-q", "workq"), chunk.get("ncpus", "1")
    return {
        **passed,
        **{f"PBS_O_{name}": os.environ.get(name, "") for name in ("HOME", "PATH")},
        "PBS_O_WORKDIR": os.getcwd(),
        "PBS_O_HOST": os.uname().nodename,
        "PBS_O_QUEUE": queue,
        "PBS_JOBID": job.id,
        "PBS_JOBNAME": options["-N"],
        "PBS_QUEUE": queue,
        "PBS_JOBDIR": str(Path.home()),
        "PBS_JOBCOOKIE": "0F" * 16,
        "PBS_MOMPORT": "15003",
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "PBS_NODEFILE": str(job.home / "aux" / job.id),
        "NCPUS": cpus,
        "OMP_NUM_THREADS": chunk.get("ompthreads", cpus),
        "TMPDIR": str(job.folder / "tmp"),
    }


def _route_output(job, options):
    destinations, spool = [], []
    for letter, suffix in (("o", "OU"), ("e", "ER")):
        path = Path(options.get(f"-{letter}", f"{options['-N']}.{letter}{job.number}")).absolute()
        destinations.append(str(path / f"{job.id}.{suffix}" if path.is_dir() else path))
        spool.append(destinations[-1] if "d" in options.get("-k", "") else f"{job.folder}/{suffix}")
    if options.get("-j") == "oe":
        destinations[1], spool[1] = destinations[0], spool[0]
    job["destinations"], job["spool"] = destinations, spool


def _start_server(job):
    if os.fork():
        return
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(job.folder / "server.log", os.O_WRONLY | os.O_CREAT), stream)
        server.run(job)
    finally:
        os._exit(0)
