"""Run every `gpu` test, then measure. It prints a line for each, and writes one JSON file."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# In a process of its own, so that this one holds nothing on the GPU while that is measured.
DESCRIBE = """
import json, torch
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
versions = {"torch": torch.__version__, "cuda": torch.version.cuda}
print(json.dumps({"gpus": gpus, **versions, "nccl": ".".join(map(str, torch.cuda.nccl.version()))}))
"""


class Report:
    """The results so far. The file is whole after each, in case the run is cut short."""

    def __init__(self, path):
        self.path, self.began = path, time.monotonic()
        self.content = {"passed": False, "machine": {}, "checks": [], "measurements": []}

    def add(self, section, name, passed, summary, **details):
        self.content[section].append({"name": name, "passed": passed, **details})
        verdict = {True: "ok", False: "FAIL", None: ""}[passed]
        print(f"{verdict:4} {name}: {summary}", file=sys.__stdout__, flush=True)
        self.write()

    def write(self):
        self.content["seconds"] = round(time.monotonic() - self.began)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.content, indent=1))

    def failures(self):
        results = self.content["checks"] + self.content["measurements"]
        return [each for each in results if each["passed"] is False]


class Checks:
    """A pytest plugin that adds each test to the report. One that is skipped has failed."""

    def __init__(self, report):
        self.report, self.phases = report, {}

    def pytest_collectreport(self, report):
        if not report.passed:
            self.add(report.nodeid, [report])

    def pytest_runtest_logreport(self, report):
        self.phases.setdefault(report.nodeid, []).append(report)
        if report.when not in ("setup", "call"):  # Its teardown, or the death of its worker.
            self.add(report.nodeid, self.phases.pop(report.nodeid))

    def add(self, name, phases):
        error = "\n".join(each.longreprtext or each.outcome for each in phases if not each.passed)
        seconds = round(sum(getattr(each, "duration", 0) for each in phases), 1)
        self.report.add("checks", name, not error, f"{seconds} s", seconds=seconds, error=error)


def check(report, gpus, tests):
    # The other files would import packages that a card's machine need not have.
    marked = [each for each in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in each.read_text()]
    paths = [ROOT / "tests/gpu", *(each for each in marked if each.parent.name != "gpu")]
    workers = min(4, max(2, len(os.sched_getaffinity(0)) // 4))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's own are none of ours.
    words = ["-p", "pytest_timeout", "-p", "xdist.plugin", f"--numprocesses={workers}"]
    chosen = "gpu" if gpus > 1 else "gpu and not several_gpus"
    chosen = report.content["marks"] = chosen + " and not long" * ("stand_ins" in sys.modules)
    print(f"The checks are the tests marked {chosen}.", flush=True)
    words += ["--dist=worksteal", "--tb=short", "-m", chosen]
    with report.path.with_suffix(".log").open("w") as log, redirect_stdout(log):
        status = pytest.main([*words, *map(str, tests or paths)], plugins=[Checks(report)])
    if status and not report.failures():
        report.add("checks", "pytest", False, f"status {status}", error=f"See {log.name}.")


def measure(report, on_stand_ins):
    from benchmarks.card import MEASUREMENTS

    for measurement in MEASUREMENTS:
        try:
            for figure in measurement(quick=on_stand_ins):
                # The stand-ins' times say nothing about a card's.
                passed = None if on_stand_ins and figure.is_timed else figure.meets_target
                report.add("measurements", figure.name, passed, figure.text, **figure.values)
        except (subprocess.SubprocessError, OSError, ValueError) as error:
            details = f"{error}\n{getattr(error, 'stderr', '')}"
            report.add("measurements", measurement.__name__, False, "no result", error=details)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the JSON file to write")
    parser.add_argument("tests", nargs="*", help="only these, as pytest takes them")
    arguments = parser.parse_args()
    report = Report(arguments.report)
    described = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True)
    if described.returncode:
        sys.exit(described.stderr)
    machine = {**json.loads(described.stdout), "python": platform.python_version()}
    report.content["machine"] = machine
    report.write()
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)

    check(report, len(machine["gpus"]), arguments.tests)
    measure(report, on_stand_ins="stand_ins" in sys.modules)

    failures = report.failures()
    report.content["passed"] = not failures
    report.write()
    for each in failures:
        print(f"\n== {each['name']}\n{each.get('error', 'It misses its target.')}")
    print(f"\n{len(failures)} failed, in {report.content['seconds']} s. See {report.path}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
