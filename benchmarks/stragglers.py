"""Finding stragglers, and raising no false alarm.

Each run is `benchmarks/uneven.py` on 2 to 4 ranks, under torch's DDP, the shared-memory reduce or
FSDP, with steps of 50 to 250 ms that vary by a tenth. A seed decides all of that. The steps
sleep, and 14 runs go on side by side on served jobs, so they also disturb each other.

In two thirds of the runs one rank is late at every step, by 12% to 50% of the slowed step. It
counts as found if the report names it within 30 s of the first step. The other runs are watched
for 30 s, and any report is a false alarm. Their delays are as large: one that moves to another
rank after 1, 3 or 30 steps, one that ends after 10 s, or rank 0's at every 8th to 80th step.
"""

import json
import queue
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import NamedTuple

from benchmarks.commands import ENV, HERE, TORCHCREW, run, table
from benchmarks.uneven import Case

SCRIPT = HERE / "uneven.py"
LATE = ("load", "forward", "backward")
INNOCENT = ("balanced", "moving", "warm-up", "evaluation", "save")
RUNS, JOBS, SECONDS = 150, 14, 30
_REPORT = re.compile(r"^Straggler: rank (\d+) on \S+ costs the run (\d+)%.*\n.*\n(?:.*line (\d+))?")


class Outcome(NamedTuple):
    case: Case
    rank: int | None = None  # The one that was reported.
    share: float = 0.0
    code: str = ""  # The line that was reported.
    seconds: float = 0.0

    @property
    def is_found(self):
        return self.rank == self.case.rank

    @property
    def has_line(self):
        return self.is_found and self.code.endswith(f"# {self.case.kind}")

    @property
    def error(self):
        return abs(self.share - self.case.delay / (self.case.step + self.case.delay))


def draw(seed):
    """A number of ranks, and a case."""
    chance = random.Random(seed)
    ranks, step, cost = chance.randint(2, 4), chance.uniform(0.05, 0.25), chance.uniform(0.12, 0.5)
    kind = chance.choice(LATE) if seed % 3 else INNOCENT[seed // 3 % len(INNOCENT)]
    strategy = chance.choice(("ddp", "shared memory", "fsdp"))
    delay = step * cost / (1 - cost)
    return ranks, Case(kind, strategy, chance.randrange(ranks), step, delay, chance.getrandbits(30))


def watch(job, ranks, case):
    """Run a case until it is reported, or the time is up."""
    argv = [*TORCHCREW, "run", "--job", job, "-n", str(ranks), SCRIPT, json.dumps(case._asdict())]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, env=ENV, text=True, **streams) as client:
        said = []
        while "training" not in (line := client.stdout.readline()):
            said.append(line)
            if not line:
                raise SystemExit(f"{case} did not start:\n{''.join(said)}")
        began, timer = monotonic(), threading.Timer(SECONDS, client.kill)
        timer.start()
        for line in client.stdout:
            said.append(line)
            if line.startswith("Straggler:"):
                report = line + client.stdout.readline()
                report += client.stdout.readline() if report.endswith(":\n") else ""
                timer.cancel()
                client.kill()  # The job ends the ranks of a client that has gone.
                rank, percent, number = _REPORT.match(report).groups()
                code = SCRIPT.read_text().splitlines()[int(number) - 1] if number else ""
                return Outcome(case, int(rank), int(percent) / 100, code, monotonic() - began)
        timer.cancel()
    if monotonic() < began + SECONDS:
        raise SystemExit(f"{case} has ended by itself:\n{''.join(said)}")
    return Outcome(case)


def outcomes(seeds, jobs):
    left = queue.SimpleQueue()
    for seed in [*seeds, *[None] * jobs]:
        left.put(seed)

    def work(job):
        run([*TORCHCREW, "serve", "--job", job, "-n", "4"])
        try:
            return [watch(job, *draw(seed)) for seed in iter(left.get, None)]
        finally:
            run([*TORCHCREW, "stop", "--job", job])

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        shares = pool.map(work, [f"{folder}/{index}.json" for index in range(jobs)])
        return [outcome for share in shares for outcome in share]


def _late_row(name, own):
    found = [each for each in own if each.is_found]
    if not found:
        return name, len(own), 0, 0, "-", "-"
    seconds = [each.seconds for each in found]
    return (
        name,
        len(own),
        f"{len(found)} ({len(found) / len(own):.0%})",
        sum(each.has_line for each in own),
        f"{statistics.median(seconds):.0f} s ({max(seconds):.0f} s)",
        f"{statistics.median(each.error for each in found):.1%}",
    )


def measure(quick: bool = False) -> str:
    done = outcomes(range(3), 3) if quick else outcomes(range(RUNS), JOBS)
    for each in done:
        if not each.has_line if each.case.kind in LATE else each.rank is not None:
            print(f"wrong: {each}", file=sys.stderr)
    of = {kind: [each for each in done if each.case.kind == kind] for kind in LATE + INNOCENT}
    late = [_late_row(kind, of[kind]) for kind in LATE]
    late.append(_late_row("all", [each for kind in LATE for each in of[kind]]))
    quiet = [(k, len(of[k]), sum(each.rank is not None for each in of[k])) for k in INNOCENT]
    heading = "late in", "runs", "found", "with its line", "after (at most)", "error of the cost"
    return f"{table(heading, *late)}\n\n{table(('no straggler', 'runs', 'false alarms'), *quiet)}"


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
