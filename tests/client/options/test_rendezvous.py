"""Which launches join others, and where, for each way of writing a torchrun line."""

import re
import shlex

import pytest

from torchcrew.cli.main import main
from torchcrew.client.options import plan
from torchcrew.client.options.launch import launch_options, launch_parser, parse_launch
from torchcrew.client.options.rendezvous import plan_rendezvous
from torchcrew.errors import UsageError
from torchcrew.schedulers.starters import agent_starts

JOB = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-3] SLURM_PROCID=0"
TASK = (
    f"{JOB} SLURM_STEP_ID=4 SLURM_STEP_NODELIST=n[2-3] SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 "
    "SLURM_NODEID=1 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1(x2)"
)
ONE_OF_SEVERAL_STEPS = f"{JOB} SLURM_STEP_ID=4 SLURM_STEP_NUM_TASKS=1"
C10D = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint a"


def parsed(flags):
    return launch_options(vars(parse_launch(launch_parser("launch"), shlex.split(flags))))


def meeting(flags, variables=""):
    env = dict(pair.split("=", 1) for pair in variables.split())
    return plan_rendezvous(parsed(flags).with_variables(env), env)


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("--nnodes 2 --master-addr a", "", ("a", 29500, 0, True)),
        ("--nnodes 2 --node-rank 1 --master-addr a --master-port 5", "", ("a", 5, 1, False)),
        ("--nnodes 2 --node-rank 1", "", ("127.0.0.1", 29500, 1, False)),
        ("--nnodes 2 --node-rank 1 --rdzv-endpoint [::1]:6", "", ("::1", 6, 1, False)),
        ("--nnodes 2 --node-rank 0 --master-addr a", JOB, ("a", 29500, 0, True)),
        ("--nnodes 2 --rdzv-endpoint ::1", "", ("::1", 29500, 0, True)),
        (C10D, "", ("a", 29400, None, None)),
        (f"{C10D}:5 --node-rank 0", TASK, ("a", 5, None, None)),
        (f"{C10D} --rdzv-conf is_host=T", "", ("a", 29400, None, True)),
        (C10D, "PALS_RANKID=1 PBS_JOBID=1 PBS_NODEFILE=/absent", ("a", 29400, None, None)),
        (C10D, ONE_OF_SEVERAL_STEPS, ("a", 29400, None, None)),
        (C10D, "PBS_JOBID=1 PBS_NODEFILE=/absent PBS_TASKNUM=3", ("a", 29400, None, None)),
        ("--master-addr a", TASK, ("a", 29500, 1, None)),
        ("--master-port 5", TASK, ("n2", 5, 1, False)),
        ("--master-port 5", f"{TASK} RANK=1 WORLD_SIZE=2 LOCAL_RANK=0", ("n2", 5, 1, False)),
        ("--node-rank 0", "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=a", ("a", 29500, 0, True)),
    ],
)
def test_a_launch_joins_where_torchrun_would(flags, variables, expected):
    found = meeting(flags, variables).rendezvous
    assert (found.host, found.port, found.node_rank, found.is_host) == expected


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --nnodes 1:4", ""),
        ("", "PET_NNODES=1 PET_NODE_RANK=0 PET_MASTER_ADDR=a"),
        ("--nnodes 2 --master-addr a --hosts a,b", ""),
        (C10D, JOB),
        ("--standalone", TASK),
        ("--nnodes 1", TASK),
        ("", f"{TASK} TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=2 LOCAL_RANK=0"),
    ],
)
def test_others_wait_for_no_launcher(flags, variables):
    assert meeting(flags, variables).rendezvous is None


def test_each_step_of_a_job_is_a_run_of_its_own():
    first, second = (meeting("", f"{TASK} SLURM_STEP_ID={step}") for step in (0, 1))
    assert (first.options.node_count, first.rendezvous.expected) == (2, ("n2", "n3"))
    assert (first.rendezvous.job_id, second.rendezvous.job_id) == ("7.0", "7.1")
    assert first.rendezvous.port != second.rendezvous.port


def test_rdzv_conf_is_obeyed_and_what_has_no_effect_is_named():
    conf = "join_timeout=7,read_timeout=6,last_call_timeout=5,keep_alive_interval=4,typo=1"
    found = meeting(f"{C10D} --rdzv-conf {conf} --node-rank 1 --master-port 9")
    times = found.rendezvous.join_timeout, found.rendezvous.dial_timeout, found.rendezvous.last_call
    assert (*times, found.options.host_timeout) == (7, 6, 5, 12)
    assert found.unused == ("--rdzv-conf typo", "--node-rank", "--master-port")
    assert meeting("--nnodes 2 --node-rank 1 --rdzv-conf timeout=3").rendezvous.join_timeout == 3


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--node-rank 1", "", "needs --nnodes"),
        ("--nnodes 2 --node-rank 2", "", "must be below --nnodes 2"),
        (f"{C10D}:0", "", "cannot find port 0"),
        (f"{C10D}:$PORT", "", "must be HOST:PORT"),
        (f"{C10D} --rdzv-conf timeout", "", "must be KEY=VALUE"),
        (f"{C10D} --rdzv-conf timeout=soon", "", "must be a number"),
        (f"{C10D} --rdzv-conf is_host=maybe", "", "must be true or false"),
        ("--node-rank 0 --master-addr n2", TASK, "task 1 was given --node-rank 0"),
        ("--hosts a,b", TASK, "--hosts would have each start every host"),
        ("", f"{TASK} SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=2,1", "share a host"),
        ("--nnodes 3", TASK, "2 copies of this launch"),
    ],
)
def test_a_launch_that_could_only_wait_is_refused(flags, variables, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        meeting(flags, variables)


def test_unique_prefixes_of_torchruns_flags_are_taken_and_no_others():
    short = parsed("--nnode=1 --nproc_per 2 --stand --max-r 3 t.py --nno")
    assert short == parsed("--nnodes 1 --nproc-per-node 2 --standalone --max-restarts 3 t.py --nno")
    for flags in ("--rdzv 1", "--master a", "--pref"):
        with pytest.raises(UsageError, match="unknown option"):
            parsed(flags)


def test_the_starters_options_come_after_ours_and_the_prefix_before_the_agent():
    options = parsed(
        "--starter-option '--comment=a b' --starter-option '-c 2' --agent-prefix \"box 'c d'\""
    )
    assert parsed(shlex.join(options.argv())) == options
    (start,) = agent_starts("srun", ["a"], ["agent"], {}, wrapping=plan.wrapping(options))
    place, prefix = start.argv.index("--comment=a b"), start.argv.index("box")
    assert start.argv[place : place + 4] == ["--comment=a b", "-c", "2", "/bin/sh"]
    assert place < prefix and start.argv[prefix + 1] == "c d" and start.argv[-1] == "agent"


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f"torchrun {C10D}:29500", 0),
        ("srun torchrun --nnodes 2 --node_rank $SLURM_NODEID --master_addr $HEAD", 0),
        ("--nnodes 2 srun -l torchrun --nnodes 2", 2),
        ("--nnodes 2 --numa-binding node", 2),
        ("--nnodes 2 --torchrun", 2),
        ("--direct --max-restarts 2", 2),
        ("--starter bogus", 2),
    ],
)
def test_submit_queues_no_job_that_can_only_hang_or_fail(capsys, line, status):
    assert main(["submit", "--scheduler=slurm", "--dry-run", *line.split(), __file__]) == status
    queued = re.findall(r"-m torchcrew launch (.*?) <", capsys.readouterr().out)
    assert queued == [f"--nnodes=2 {__file__}"] * (status == 0)
