"""Scripts with heavy imports, against torchrun.

Both take five steps at 4 ranks, offline and on a tiny model, so their time is that of starting.
`benchmarks/fine_tune.py` uses Hugging Face's Trainer with datasets, peft and scikit-learn, and
`benchmarks/lightning_fit.py` uses Lightning. A first launch has no record of an earlier one. "By
hand" is `--no-preload` with a `--preload` of the script's heavy modules. "One import" is one
process that imports the script's packages with the collector off. Times are the mean of two turns,
from the start of the command to its exit, and the median of five for `torchcrew run` on a served
job. Memory is the proportional set size (PSS) of all processes together, at the end of a second
launch. Every run must print the result that torchrun's does.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import commands
from benchmarks.commands import ENV, HERE, TORCHCREW, megabytes, ours, run, table, torchrun

RANKS = 4
SCRIPTS = {
    "Trainer": (
        "fine_tune",
        "datasets,peft,sklearn.metrics,transformers.trainer,transformers.models.bert.modeling_bert",
    ),
    "Lightning": ("lightning_fit", "lightning"),
}


def _measure_script(name: str, folder: Path, turns: int) -> list[str]:
    module, by_hand = SCRIPTS[name]
    script, results = HERE / f"{module}.py", set()

    def timed(argv, state="by-hand"):
        ENV["XDG_STATE_HOME"] = str(folder / state)
        wall, _, output = commands.timed_output(argv)
        results.add(next(line for line in output.splitlines() if line.startswith("result:")))
        return wall

    samples = [
        [
            timed(torchrun(RANKS, script)),
            timed(ours(RANKS, "--no-preload", "--preload", by_hand, script)),
            timed(ours(RANKS, script), f"turn{turn}"),
            timed(ours(RANKS, script), f"turn{turn}"),
        ]
        for turn in range(turns)
    ]
    theirs, hand, first, second = map(statistics.mean, zip(*samples, strict=True))
    memory = megabytes(ours(RANKS, script, "hold"), b"result:")
    their_memory = megabytes(torchrun(RANKS, script, "hold"), b"result:")
    job = ["--job", folder / "job.json"]
    run([*TORCHCREW, "serve", *job, "-n", str(RANKS), script])
    try:
        served = statistics.median(timed([*TORCHCREW, "run", *job], "turn0") for _ in range(5))
    finally:
        run([*TORCHCREW, "stop", *job])
    if len(results) != 1:
        raise SystemExit(f"the runs of {script.name} differ: {sorted(results)}")
    floor = f"import gc, os; gc.disable(); import torch._dynamo, benchmarks.{module}; os._exit(0)"
    one_import, _ = commands.timed([sys.executable, "-c", floor])
    return [
        f"{theirs:.2f} s",
        *(f"{wall:.2f} s ({theirs / wall:.1f} times as fast)" for wall in (first, second, served)),
        f"{hand:.2f} s (the second launch takes {second / hand:.0%} of that)",
        f"{one_import:.2f} s",
        f"{memory:,.0f} MB ({memory / their_memory:.0%})",
        f"{their_memory:,.0f} MB",
    ]


def measure(quick: bool = False) -> str:
    ENV["HF_HUB_OFFLINE"] = "1"
    columns = {}
    for name in list(SCRIPTS)[: 1 if quick else None]:
        with tempfile.TemporaryDirectory() as folder:
            columns[name] = _measure_script(name, Path(folder), 1 if quick else 2)
    rows = (
        *("torchrun", "first launch", "second launch", "served", "by hand", "one import"),
        *("memory", "torchrun's memory"),
    )
    return table(("script", *columns), *zip(rows, *columns.values(), strict=True))


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
