import os
import types
from pathlib import Path

import pytest

from torchcrew.system import processes
from torchcrew.system.resources import cgroup_folders, oom_kills, usable_cpus


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 64),
        ({"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/cpu.max": "450000 100000"}, 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "800000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            8,
        ),
    ],
)
def test_usable_cpus_heed_the_tightest_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cpus(machine(tmp_path, files)) == cpus


def test_without_affinity_or_cgroups_every_cpu_counts(tmp_path, monkeypatch):
    """As on macOS."""
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert (usable_cpus(tmp_path), oom_kills(tmp_path)) == (os.cpu_count(), 0)


def test_without_proc_gloos_threads_are_given_a_fixed_time(tmp_path, monkeypatch):
    naps = []
    monkeypatch.setattr(processes, "_TASKS", str(tmp_path / "absent"))
    monkeypatch.setattr(processes, "time", types.SimpleNamespace(sleep=naps.append))
    processes.await_gloo_threads()
    assert len(naps) == 1 and naps[0] > 0


def test_kills_for_memory_are_counted_in_our_own_cgroup_first(tmp_path):
    files = {"proc/self/cgroup": "0::/job", "proc/vmstat": "oom_kill 9"}
    assert oom_kills(machine(tmp_path, files)) == 9
    files["sys/fs/cgroup/job/memory.events"] = "oom 3\noom_kill 2\n"
    assert oom_kills(machine(tmp_path, files)) == 2


@pytest.fixture
def small_cgroup():
    """A child of our own memory cgroup, with 1 GB."""
    for parent in cgroup_folders("memory"):
        if (parent / "memory.limit_in_bytes").exists() and os.access(parent, os.W_OK):
            folder = Path(parent, f"torchcrew-test-{os.getpid()}")
            folder.mkdir()
            (folder / "memory.limit_in_bytes").write_text("1G")
            (folder / "memory.swappiness").write_text("0")
            yield folder
            folder.rmdir()
            return
    pytest.skip("needs a writable version 1 memory cgroup")


HOG = """
import os, pathlib, sys, time

def hog(*_):
    pathlib.Path("/proc/self/oom_score_adj").write_text("1000")  # So that it is the victim.
    return len(b"x" * 2 * 10**9)

if os.environ["RANK"] == "1" and sys.argv[1] == "worker":
    from torch.utils.data import DataLoader
    list(DataLoader([0], num_workers=1, collate_fn=hog, multiprocessing_context="fork"))
elif os.environ["RANK"] == "1":
    hog()
time.sleep(600)
"""


def starve(cgroup, work, victim, status):
    def enter():
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))

    script = work.write("hog.py", HOG)
    done = work.run("launch", "-n2", "--no-fork", script, victim, preexec_fn=enter, status=status)
    return done.stderr


def test_a_rank_that_the_kernel_kills_for_memory_is_reported_so(small_cgroup, work):
    headline = starve(small_cgroup, work, "rank", 137).splitlines()[0]
    assert headline.endswith("was killed by SIGKILL: out of memory")
    assert "rank 1 " in headline


def test_a_worker_that_the_kernel_kills_for_memory_is_reported_so(small_cgroup, work):
    stderr = starve(small_cgroup, work, "worker", 1)
    report = stderr[stderr.index("Root cause: rank 1 ") :]
    assert "DataLoader worker" in report.splitlines()[0]
    assert ": out of memory" in report
