import os
import sys

import pytest

from torchcrew.agent import direct


@pytest.mark.linux
@pytest.mark.parametrize(
    ("bound", "cgroup", "told", "threads"),
    [(16, 16, None, 2), (16, 64, 16, 2), (32, 64, None, 8), (4, 64, 64, 4), (64, 64, 4, 1)],
    ids=["a cgroup", "the job's mask", "a socket", "its own cores", "fewer CPUs than tasks"],
)
def test_eight_tasks_share_the_jobs_cpus(monkeypatch, bound, cgroup, told, threads):
    mask, started = set(range(bound)), {}

    def set_mask(_, wanted):
        mask.clear()
        mask.update(cpu for cpu in wanted if cpu < cgroup)

    env = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "8"}
    monkeypatch.setattr(os, "environ", env | ({"SLURM_CPUS_ON_NODE": str(told)} if told else {}))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
    monkeypatch.setattr(os, "sched_setaffinity", set_mask)
    monkeypatch.setattr("torchcrew.system.resources.cgroup_folders", lambda *_: [])
    monkeypatch.setattr(direct, "become", lambda _, env: started.update(env))
    monkeypatch.setattr(sys, "argv", ["direct", "8", "true"])
    direct.main()
    assert (started["OMP_NUM_THREADS"], len(mask)) == (str(threads), bound)
