"""Two launchers, each with the words and variables that a platform gives to torchrun."""

import json
import shlex

import pytest

from tests.support.commands import free_port

STATIC = "PET_NNODES=2 PET_NODE_RANK={node} PET_MASTER_ADDR=localhost PET_MASTER_PORT={port}"
ELASTIC = "PET_NNODES=2:3 PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=localhost:{port}"
# Each has the variables of a host, and torchrun's flags.
PLATFORMS = {
    "Kubeflow Trainer": (f"{STATIC} PET_NPROC_PER_NODE=2 JOB_COMPLETION_INDEX={{node}}", ""),
    "PyTorchJob": (
        f"{STATIC} PET_NPROC_PER_NODE=2 MASTER_ADDR=localhost MASTER_PORT={{port}} "
        "RANK={node} WORLD_SIZE=4",
        "",
    ),
    "elastic PyTorchJob": (
        f"{ELASTIC} PET_NPROC_PER_NODE=2 PET_RDZV_ID=job PET_MAX_RESTARTS=3 "
        "PET_RDZV_CONF=last_call_timeout=0",
        "",
    ),
    "JobSet": (
        "JOB_COMPLETION_INDEX={node} RANK={node} MASTER_ADDR=localhost MASTER_PORT={port}",
        "--rdzv_id=123 --nnodes=2 --nproc_per_node=2 --master_addr=localhost "
        "--master_port={port} --node_rank={node}",
    ),
    "SkyPilot": (
        "SKYPILOT_NODE_RANK={node} SKYPILOT_NUM_NODES=2 'SKYPILOT_NODE_IPS=127.0.0.1\n127.0.0.2'",
        "--nnodes=2 --nproc_per_node=2 --master_addr=127.0.0.1 --master_port={port} "
        "--node_rank={node}",
    ),
    "SageMaker": (
        """SM_HOST_COUNT=2 SM_CURRENT_HOST_RANK={node} 'SM_HOSTS=["algo-1","algo-2"]'""",
        "--nnodes=2 --nproc_per_node=2 --master_addr=localhost --master_port={port} "
        "--node_rank={node}",
    ),
    "torchx": (
        "TORCHX_RANK0_HOST=localhost",
        "--rdzv_backend c10d --rdzv_endpoint localhost:{port} --rdzv_id app --nnodes 2 "
        "--nproc_per_node 2 --tee 3 --role '' --log-dir logs",
    ),
    "Pyxis": (
        "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=localhost,other SLURM_LOCALID=0 "
        "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID={node} "
        "SLURM_NODEID={node} RANK={node} WORLD_SIZE=2 LOCAL_RANK=0",
        "--nproc-per-node 2 --master-port {port}",
    ),
}
RECORD = "import json, os; json.dump(dict(os.environ), open(os.environ['RANK'] + '.json', 'w'))"


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_word_torchrun_is_all_that_changes(work, platform):
    work.write("record.py", RECORD)
    port, launchers = free_port(), {}
    for node in (1, 0):
        variables, flags = (
            shlex.split(t.format(node=node, port=port)) for t in PLATFORMS[platform]
        )
        env = dict(pair.split("=", 1) for pair in variables) | {"NODE": node}
        launchers[node] = work.start("launch", "--no-fork", *flags, "record.py", env=env)
    for launcher in launchers.values():
        assert launcher.wait(120) == 0, launcher.err
        assert "not needed" not in launcher.err
    ranks = [json.loads((work.folder / f"{rank}.json").read_text()) for rank in range(4)]
    names = "LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE".split()
    assert [[int(env[name]) for name in names] for env in ranks] == [
        [rank % 2, rank // 2, rank, 4, 2, 2] for rank in range(4)
    ]
    shared = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_MAX_RESTARTS")
    assert len({tuple(env[name] for name in shared) for env in ranks}) == 1
    assert ranks[0]["MASTER_PORT"] != str(port)
    nodes = [env["NODE"] for env in ranks]
    assert nodes == list("0011") or ("c10d" in "".join(PLATFORMS[platform]) and nodes == [*"1100"])
    work.assert_nothing_is_left()


@pytest.mark.parametrize(
    "flags",
    [
        "--node-rank 1 --rdzv-conf timeout=1",
        "--rdzv-backend c10d --rdzv-conf is_host=false,read_timeout=1",
        "--rdzv-backend c10d --rdzv-conf join_timeout=1",
    ],
)
def test_a_launcher_that_stays_alone_gives_up_at_the_timeout_that_it_was_given(work, flags):
    words = ["--nnodes=2", f"--rdzv-endpoint=localhost:{free_port()}", *flags.split()]
    assert " 1 s" in work.run("launch", *words, "touch", "ran", status=1).stderr
    assert not (work.folder / "ran").exists()
    work.assert_nothing_is_left()
