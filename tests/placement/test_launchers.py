import json
from pathlib import Path

import pytest

from torchcrew.cluster.launchers import (
    RANK_VARIABLES,
    detect,
    idle_tasks,
    launched,
    size_is_guessed,
)
from torchcrew.errors import UsageError

DATA = Path(__file__).with_name("data") / "environments.json"
SITUATIONS = json.loads(DATA.read_text())["situations"]
PALS = {"PALS_RANKID": "23", "PALS_LOCAL_RANKID": "5", "PALS_LOCAL_SIZE": "6"}


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def numbers(env):
    found = detect(env)
    return found.rank, found.world_size, found.local_rank, found.local_world_size


@pytest.mark.parametrize("name", SITUATIONS)
def test_recorded_launches_are_read_correctly(name):
    processes = SITUATIONS[name]["processes"]
    hosts = list(dict.fromkeys(process["host"] for process in processes))
    for process in processes:
        env, expected = process["env"], process["expected"]
        found = detect(env)
        assert {field: getattr(found, field) for field in expected} == expected
        assert found.node_rank in (None, hosts.index(process["host"]))
        assert launched(env) == (expected["world_size"] > 1)
        assert not launched({key: env[key] for key in env.keys() - RANK_VARIABLES})


@pytest.mark.parametrize(
    ("text", "expected", "is_rank"),
    [
        ("", (0, 1, 0, 1), False),
        ("RANK= WORLD_SIZE=", (0, 1, 0, 1), False),
        ("LOCAL_RANK=3", (0, 1, 0, 1), False),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", (0, 1, 0, 1), True),
        ("RANK=1 WORLD_SIZE=2", (1, 2, None, None), True),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", (0, 1, 0, 1), False),
        (
            "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1",
            (0, 1, 0, 1),
            False,
        ),
        (
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_NAME=interactive",
            (1, 2, None, None),
            True,
        ),
        # A batch script exported RANK=$SLURM_PROCID before srun, so it is 0 in every task.
        ("RANK=0 WORLD_SIZE=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (1, 2, None, None), True),
        ("PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4", (5, 8, 1, 4), True),
        ("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 PMI_RANK=3", (3, 4, 1, None), True),
        (
            "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_LOCAL_SIZE=2",
            (1, 2, 1, 2),
            True,
        ),
    ],
)
def test_one_launcher_gives_all_the_numbers(text, expected, is_rank):
    assert numbers(variables(text)) == expected
    assert launched(variables(text)) == is_rank


def test_uneven_slurm_nodes_have_their_own_local_sizes():
    step = variables("SLURM_STEP_NUM_TASKS=5 SLURM_STEP_TASKS_PER_NODE=2(x2),1")
    tasks = [
        detect({**step, "SLURM_PROCID": str(rank), "SLURM_NODEID": node})
        for rank, node in enumerate("00112")
    ]
    assert [task.local_world_size for task in tasks] == [2, 2, 2, 2, 1]
    assert [task.node_rank for task in tasks] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    "nodes",
    ["a.site\na.site\nb.site\nc.site\nA\nd.site\n", "\ufeff# my nodes\r\na slots=2\rb\nc:4\nd"],
)
def test_pals_takes_its_size_from_the_distinct_hosts_of_the_job(tmp_path, nodes):
    nodefile = tmp_path / "nodes"
    nodefile.write_text(nodes)
    env = {**PALS, "PBS_NODEFILE": str(nodefile)}
    assert numbers(env) == (23, 24, 5, 6)
    assert size_is_guessed(env)
    env["TORCHCREW_WORLD_SIZE"] = "26"
    assert numbers(env) == (23, 26, 5, 6)
    assert not size_is_guessed(env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (PALS, "set TORCHCREW_WORLD_SIZE"),
        ({**PALS, "PBS_NODEFILE": "/no/such/file"}, "set TORCHCREW_WORLD_SIZE"),
        (variables("RANK=two WORLD_SIZE=4"), 'RANK="two" must be a whole number'),
        (variables("RANK=-1 WORLD_SIZE=4"), 'RANK="-1" must be a whole number'),
        (variables("RANK=4 WORLD_SIZE=4"), "RANK=4 does not fit a world size of 4"),
        (variables("RANK=0 WORLD_SIZE=0"), "world size of 0"),
    ],
)
def test_bad_variables_are_named(env, message):
    with pytest.raises(UsageError, match=message):
        detect(env)


def test_only_a_batch_script_is_told_about_idle_tasks():
    idle = {name: idle_tasks(each["processes"][0]["env"]) for name, each in SITUATIONS.items()}
    assert {name: tasks for name, tasks in idle.items() if tasks} == {"sbatch_body": 4}
