import pytest

from torchcrew.cluster.hosts import Host
from torchcrew.errors import UsageError
from torchcrew.schedulers.allocation import Allocation, current_allocation

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[08-10]", "SLURM_TASKS_PER_NODE": "2(x2),1"}


@pytest.mark.parametrize(
    ("more", "slots"),
    [
        ({}, [None] * 3),
        ({"SLURM_NTASKS": "5"}, [2, 2, 1]),
        ({"SLURM_NTASKS": "5", "SLURM_STEP_ID": "4294967290"}, [2, 2, 1]),
        ({"SLURM_NTASKS": "1", "SLURM_STEP_ID": "0", "SLURM_TASKS_PER_NODE": "1"}, [None] * 3),
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_STEP_ID": "0"}, [4, 4, 4]),
    ],
    ids=["nodes only", "uneven tasks", "salloc's shell", "srun --pty", "per node, in a step"],
)
def test_slurm_hosts_have_slots_only_when_tasks_were_asked_for(more, slots):
    hosts = list(map(Host, ["n08", "n09", "n10"], slots))
    assert current_allocation({**JOB, **more}) == Allocation("slurm", "7", hosts)


@pytest.mark.parametrize(
    ("lines", "hosts"),
    [
        ("a.x a.x b.x b.x a.x", [Host("a.x", 3), Host("b.x", 2)]),
        ("a a b", [Host("a", 2), Host("b", 1)]),
        ("NodeB NodeA", [Host("NodeB"), Host("NodeA")]),
    ],
)
def test_a_pbs_node_file_gives_each_host_once_as_pbs_spells_it(tmp_path, lines, hosts):
    (tmp_path / "nodes").write_text(lines.replace(" ", "\n"))
    env = {"PBS_JOBID": "3.server", "PBS_NODEFILE": str(tmp_path / "nodes")}
    assert current_allocation(env) == Allocation("pbs", "3.server", hosts)


def test_a_missing_node_file_names_the_remedy(tmp_path):
    with pytest.raises(UsageError, match=r"PBS_NODEFILE.*first host"):
        current_allocation({"PBS_JOBID": "3", "PBS_NODEFILE": str(tmp_path / "absent")})


def test_settings_alone_are_no_allocation():
    assert current_allocation({"SLURM_CONF": "/etc/slurm.conf", "PBS_SERVER": "x"}) is None
