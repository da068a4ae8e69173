"""What a job holds, in each release's words, and the sentence for what a run leaves idle."""

import os

import pytest

from torchcrew.agent.rank_env import torchrun_variables
from torchcrew.cluster.host_shares import HostShare, idle_sentence
from torchcrew.cluster.hosts import Host
from torchcrew.cluster.layout import HostResources, Layout, rank_counts
from torchcrew.protocol.messages import Start
from torchcrew.protocol.spec import Command, RunSpec
from torchcrew.schedulers import pbs, slurm
from torchcrew.schedulers.allocation import Allocation, current_allocation
from torchcrew.schedulers.starters import agent_starts

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "4(x2)"}


@pytest.mark.parametrize(
    ("asked", "held", "flags"),
    [
        ("TresPerTask=gres:gpu:a100:1", "gpu:a100:4(IDX:0-1,4,6)", ["--gpus=a100:8"]),
        ("TresPerTask=cpu=4,gres/gpu:2080ti=1", "gpu:2080ti:4(IDX:0-3)", ["--gpus=2080ti:8"]),
        ("TresPerJob=gres/gpu:8", "gpu:a:1(IDX:0),gpu:b:3(IDX:1-3),nvme(CNT:9)", ["--gpus=8"]),
        ("TresPerNode=gres/gpu", "gpu(CNT:4)", ["--gpus=8"]),
        ("TresPerNode=gres/gpu:4,gres/gpumem:9", "gpu:4(IDX:0-3),gpumem:9", []),
    ],
)
def test_gpus_of_any_type_and_spelling_are_counted(stub, asked, held, flags):
    stub("scontrol", f"echo 'NumNodes=2 Nodes=n[1-2] CPU_IDs=0-3,8 Mem=0 GRES={held} {asked}'")
    assert slurm.job_gpus(JOB).by_host == {"n1": 4, "n2": 4}
    [start] = agent_starts("srun", ["n1", "n2"], ["agent"], JOB)
    assert [word for word in start.argv if "gpus" in word] == flags


@pytest.mark.parametrize(
    "variable",
    ["SLURM_GPUS_PER_TASK=a100:1", "SLURM_TRES_PER_TASK=gres/gpu:1", "SLURM_GPUS_PER_NODE=4"],
)
def test_without_scontrol_the_request_is_read(stub, variable):
    assert slurm.job_gpus(dict([*JOB.items(), variable.split("=")])).by_host == {"n1": 4, "n2": 4}


def test_a_task_of_an_array_is_not_named_by_the_arrays_id():
    task = {**JOB, "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
    assert current_allocation(task).job_id == "7_2"


def test_pbs_chunks_on_one_host_add_up(stub):
    vnodes = "(a[0]:ncpus=4:ngpus=1+a[1]:ncpus=4)+(a[1]:ncpus=2:ngpus=2)+(b:ncpus=1)"
    stub("qstat", f"echo 'Job Id: 1\n    exec_host = a/0*8+a/1*2+b/0\n    exec_vnode = {vnodes}'")
    job = Allocation("pbs", "1", [Host("a.x"), Host("b.x")])
    assert pbs.host_shares(job, os.environ) == [HostShare("a.x", 3, 10), HostShare("b.x", 0, 1)]


@pytest.mark.parametrize(
    ("layout", "seen", "idle", "cause"),
    [
        (Layout(), 4, "", ""),
        (Layout(per_host=8), None, "", ""),
        (Layout(per_host=4), 0, "8 of the job's 8 GPUs", "torch sees none of the 4 on a"),
        (Layout(per_host=1), None, "6 of the job's 8 GPUs", "it asks for --nproc-per-node 1"),
        (Layout(total=5), 4, "3 of the job's 8 GPUs", "it asks for 5 ranks (-n)"),
        (Layout(total=1), None, "1 of the job's 2 hosts and 7 of the job's 8 GPUs", "1 rank (-n)"),
        (Layout(hosts=1), 4, "1 of the job's 2 hosts and 4 of the job's 8 GPUs", "1 host"),
        (Layout(), 1, "6 of the job's 8 GPUs", "torch sees 1 of the 4 on a"),
        (Layout(), 0, "8 of the job's 8 GPUs", "torch sees none of the 4 on a"),
    ],
)
def test_the_sentence_says_what_is_idle_and_why(layout, seen, idle, cause):
    hosts = [HostResources(name, None, "cuda", seen) for name in ("A.x", "b.x")]
    hosts = hosts[: layout.hosts][: layout.total]
    job = [HostShare("a", 4, 8), HostShare("b", 4, 8)]
    sentence = idle_sentence(job, layout, hosts, rank_counts(layout, hosts))
    assert sentence.partition(", because ")[0] == (idle and f"this run leaves {idle} idle")
    assert sentence.count(cause) == 1


def test_ranks_that_are_no_mpi_tasks_get_oneccl_settings_that_need_none():
    site = {"CCL_PROCESS_LAUNCHER": "pmix", "CCL_ATL_TRANSPORT": "mpi", "CCL_KVS_MODE": "mpi"}
    spec = RunSpec(command=Command("code"), cwd="/", env={}, run_id="x")
    start = Start(
        first_rank=6,
        count=6,
        world_size=12,
        node_rank=1,
        nodes=2,
        master_addr="a",
        master_port=1,
        attempt=0,
    )
    ours = torchrun_variables(spec, start, 2, site, "")
    names = (*site, "CCL_LOCAL_RANK", "CCL_LOCAL_SIZE")
    assert [ours[name] for name in names] == ["none", "ofi", "pmi", "2", "6"]
    assert not any("CCL_LOCAL" in name for name in torchrun_variables(spec, start, 2, {}, ""))
