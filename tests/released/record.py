"""Write stored.tar.gz. Run `python -m tests.released.record` with the release on PYTHONPATH."""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

import torchcrew as tc
from tests.released import archives, programs
from tests.support.commands import Workplace, wait_for


def library_files(stored, job):
    def on_ranks(count, function, *args, **kwargs):
        return tc.parallelize(count, job=job, all_results=True)(function)(*args, **kwargs)

    for layout, count in programs.LAYOUTS.items():
        on_ranks(count, programs.train, stored / layout, layout, until=8)
    shutil.copytree(stored / "ddp", stored / "resumed")
    on_ranks(2, programs.train, stored / "resumed", "ddp", finalize=True)
    _, weights = on_ranks(2, programs.train, stored / "finished", "ddp", finalize=True)[0]
    on_ranks(2, programs.log_odd_values, stored / "odd")
    (stored / "values").mkdir()
    torch.save(programs.public_values(), stored / "values/values.pt")
    return {"weights": weights, "places": on_ranks(2, programs.save_places, stored / "places")}


def job_files(stored, work):
    """Of a job that has reached its idle timeout, and of one that a stand-in for Slurm queues."""
    work.write("train.py", "")
    work.run("serve", "--job=ended/job.json", "--no-fork", "--idle-timeout=1", "-n2", "train.py")
    (log,) = work.folder.glob("ended/*.log")
    wait_for(log.read_text, "the idle timeout")
    for name, answer in {"sbatch": "42", "squeue": "PENDING||Resources"}.items():
        work.write(f"bin/{name}", f"#!/bin/sh\ncat >/dev/null; echo '{answer}'").chmod(0o755)
    env = {"PATH": f"{work.folder}/bin:{os.environ['PATH']}", "XDG_STATE_HOME": work.folder}
    words = "serve --job=queued/job.json --scheduler=slurm --nnodes=2 -o time=60 train.py"
    work.start(*words.split(), env=env)
    wait_for((work.folder / "queued/job.json").exists, "the job file")
    work.end_commands()
    for name in "ended", "queued":
        shutil.copytree(work.folder / name, stored / "jobs" / name)


def outputs(work, job):
    """The examples' metrics, and the lines that the manual's programs print at every run."""
    for top in "examples", "docs":
        archives.unpack("manual", top, work.folder)
    examples, blocks = {}, {}
    for name, words in programs.EXAMPLES.items():
        work.run("run", job, *f"examples/{words} --out {name}".split(), timeout=300)
        examples[name] = programs.means(work.folder / name)
    for name, code in archives.python_blocks().items():
        scripts = [work.write(f"{name}-{run}/block.py", code) for run in (1, 2)]
        first, second = (work.run("run", job, each, cwd=each.parent).stdout for each in scripts)
        blocks[name] = [line for line in first.splitlines() if line in second.splitlines()]
    return {"examples": examples, "blocks": blocks}


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    is_redrawn = member.name.endswith(("metric-plots", "report.html"))
    return None if is_redrawn else member


def main(folder):
    target = archives.FOLDER / "stored.tar.gz"
    if tc.__version__ != archives.FOLDER.name or target.exists():
        sys.exit(f"Only release {archives.FOLDER.name} writes {target}, and only once")
    stored, work = folder / "stored", Workplace(folder / "work")
    os.chdir(folder)
    preload = ["torch.distributed.checkpoint", "sklearn.datasets"]
    try:
        with tc.serve(["-n", "2"], state_path=folder / "job.json", preload=preload) as job:
            numbers = library_files(stored, job)
            job_files(stored, work)
            numbers |= outputs(work, f"--job={folder}/job.json")
    finally:
        work.close()
    (stored / "numbers.json").write_text(json.dumps(numbers))
    with tarfile.open(target, "w:gz") as tar:
        for path in sorted(stored.iterdir()):
            tar.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
