"""Two hosts under Slurm, against `srun torchrun`.

Two hosts with two ranks each run `benchmarks/five_steps.py`. Both launches start inside one
allocation, so neither waits in the queue. The warm run is `torchcrew run`, from the login host to
a job that `torchcrew serve` holds. Each time runs from the start of the command to its exit, and
is the median of three turns. A turn in which torchrun hangs is repeated.

The hosts are those of the test bed: network namespaces that share this machine's cores. With cores
of their own, torchrun's imports would overlap more, and the cold ratio would be smaller.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import FIVE_STEPS, HERE, TORCHCREW, interleaved, run, table

BED = HERE.parent / "tests/cluster/bed"
LAYOUT = ["--nnodes=2", "--nproc-per-node=2"]


def _in_allocation(rounds):
    torchrun = ["timeout", "40", "srun", Path(sys.executable).with_name("torchrun"), *LAYOUT]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", FIVE_STEPS]
    cold = [*TORCHCREW, "launch", *LAYOUT, FIVE_STEPS]
    run([*TORCHCREW, "serve", "--scheduler=slurm", *LAYOUT, FIVE_STEPS])
    try:
        times = interleaved([torchrun, cold, [*TORCHCREW, "run"]], rounds)
    finally:
        run([*TORCHCREW, "stop"])
    theirs, cold, warm = (wall for wall, _ in times)
    return table(
        ("start", "time", "times as fast"),
        ("`srun torchrun`", f"{theirs:.2f} s", ""),
        ("`torchcrew launch`", f"{cold:.2f} s", f"{theirs / cold:.2f}"),
        ("`torchcrew run`", f"{warm:.2f} s", f"{theirs / warm:.1f}"),
    )


def measure(quick: bool = False) -> str:
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "CLUSTER_DIR": "/mnt/cluster-bench", "XDG_STATE_HOME": folder}
        env["PYTHONPATH"] = str(HERE.parent)
        inside = ["salloc", "--quiet", "--nodes=2", "--ntasks-per-node=1", sys.executable]
        inside += ["-m", "benchmarks.two_hosts", "--rounds", "1" if quick else "3"]
        try:
            subprocess.run([BED, "up"], env=env, stdout=sys.stderr, check=True)
            argv = [BED, "run", "login", "--", *inside]
            return subprocess.check_output(argv, env=env, cwd=folder, text=True).strip()
        finally:
            subprocess.run([BED, "down"], env=env, check=True)


if __name__ == "__main__":
    if "--rounds" in sys.argv:
        print(_in_allocation(int(sys.argv[-1])))
    else:
        print(measure(quick="--quick" in sys.argv))
