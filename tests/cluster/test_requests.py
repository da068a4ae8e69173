"""However a job asks for GPUs, CPUs and tasks, the ranks get them all, or a line says why not."""

import re
import shlex
import sys

import pytest

from tests.cluster.login import PROBE, facts
from tests.support.commands import wait_for

pytestmark = pytest.mark.each_slurm

# The request, and the CPUs and GPUs that Slurm gives it on node1 and node2.
FORMS = {
    "--ntasks-per-node=4 --gpus-per-task=1 -c2": ([8, 8], [4, 4]),
    "--gpus=4": ([1, 1], [3, 1]),
    "--ntasks=3 --gpus-per-task=2": ([2, 1], [4, 2]),
    "--exclusive --gres=gpu:3 --mem=10G": ([32, 32], [8, 8]),
    "--ntasks-per-node=2 -c3 --gpus-per-node=4": ([6, 6], [4, 4]),
    "--ntasks-per-node=1 -c4 --gpus-per-task=2": ([4, 4], [2, 2]),
    "--ntasks=2 --tres-per-task=gres/gpu:2": ([1, 1], [2, 2]),
    "--gpus=16": ([1, 1], [8, 8]),
    "--gpus=2 --ntasks-per-gpu=2": ([2, 2], [1, 1]),
    "--gres=gpu:3 --cpus-per-gpu=2 --mem-per-gpu=1G": ([6, 6], [3, 3]),
    "--ntasks-per-node=2 --gres=gpu:2 --gpu-bind=single:1": ([2, 2], [2, 2]),
    "--gpus-per-socket=2 --sockets-per-node=1": ([1, 1], [2, 2]),
    "--exclusive": ([32, 32], [8, 8]),
}
# As `srun --pty bash` would, it holds a GPU. These variables would contradict its options.
_OPTIONS = ("GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "NTASKS_PER_GPU", "TRES_PER_TASK")
ONE_TASK = f"env {' '.join(f'-uSLURM_{name}' for name in _OPTIONS)} srun -N1 -n1 -wnode1 --gpus=1"
# It starts an agent's step on both hosts and on each, with none of a launch's cost.
AGENTS = """
import os, subprocess, sys
from torchcrew.schedulers.starters import agent_starts
show = ["sh", "-c", "echo $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"]
for names in (["node1", "node2"], ["node1"], ["node2"]):
    for start in agent_starts("srun", names, show, os.environ):
        subprocess.run(start.argv, env=start.env, check=True, timeout=20)
"""
LISTENER = """
import os, subprocess
from torchcrew.schedulers.srun import listener_command
argv, env = listener_command("node1", os.environ)
subprocess.run(argv, env=env, input=b"\\n", check=True, timeout=20)
"""


def forms(in_ci):
    marks = [()] * in_ci + [pytest.mark.long] * len(FORMS)
    cases = [pytest.param(form, marks=mark) for form, mark in zip(FORMS, marks, strict=False)]
    return pytest.mark.parametrize("form", cases)


@pytest.fixture
def request_of(cluster):
    def words(form):
        if "--tres-per-task" in form and cluster.slurm == "22.05":
            pytest.skip("Slurm 22.05 has no --tres-per-task")
        return f"-N2 {form}"

    return words


def gpus(fact):
    return set(fact["env"]["CUDA_VISIBLE_DEVICES"].split(","))


def idle_lines(output):
    return re.findall(r"torchcrew: (this run leaves .*)", output)


@forms(in_ci=2)
@pytest.mark.parametrize("step", ["", ONE_TASK], ids=["shell", "inside a step"])
def test_an_agent_gets_all_that_the_job_has_on_its_host(login, request_of, form, step):
    inside = f"salloc -Q {request_of(form)} {step}".split()
    done = login.execute([*inside, sys.executable, "-c", AGENTS])
    assert done.returncode == 0, done.stderr
    seen = sorted(line.split() for line in done.stdout.splitlines())
    cpus, counts = FORMS[form]
    assert [(int(each), len(mask.split(","))) for _, each, mask in seen] == [
        (cpus[host], counts[host]) for host in (0, 0, 1, 1)
    ]


@forms(in_ci=0)
def test_a_step_that_listens_for_signals_starts_and_ends_well(login, request_of, form):
    inside = f"salloc -Q {request_of(form)}".split()
    done = login.execute([*inside, sys.executable, "-c", LISTENER])
    assert (done.returncode, done.stderr) == (0, "")


@forms(in_ci=1)
def test_the_ranks_of_a_batch_job_see_every_gpu_and_the_jobs_variables(login, request_of, form):
    script = login.job_script("launch", "--nproc-per-node=1", *PROBE)
    script.write_text(script.read_text().replace("\ncd ", "\nenv >job.env\ncd "))
    submit = ["sbatch", "--output=job.log", *request_of(form).split(), script]
    login.execute(submit, check=True)
    wait_for(lambda: not login.cluster.jobs(), "the job to end", 120)
    found, held = facts(login.read("job.log")), FORMS[form][1]
    assert [len(gpus(fact)) for fact in found] == held
    wanted = r"(?m)^(SLURM_(?:\w+_PER_(?:TASK|NODE|GPU)|GPUS|JOB_NUM_NODES|NTASKS))=(.*)"
    described = dict(re.findall(wanted, login.read("job.env")))
    for fact in found:
        assert {name: fact["env"].get(name) for name in described} == described
    idle = f"{sum(held) - 2} of the job's {sum(held)} GPUs idle"
    idle += ", because it asks for --nproc-per-node 1"
    assert idle_lines(login.read("job.log")) == [f"this run leaves {idle}"] * (sum(held) > 2)


@forms(in_ci=2)
def test_direct_has_a_rank_for_each_gpu_of_each_host(login, request_of, form):
    show = "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"
    inside = ["salloc", "-Q", *request_of(form).split()]
    done = login.run("launch", "--direct", "sh", "-c", show, inside=inside)
    ranks = [line.split() for line in done.stdout.splitlines()]
    for host, count in zip(("node1", "node2"), FORMS[form][1], strict=True):
        masks = [mask for name, mask in ranks if name == host]
        assert (len(masks), len(set(",".join(masks).split(",")))) == (count, count), done.stdout
    assert not idle_lines(done.stderr)


@pytest.mark.long
def test_direct_gives_fewer_ranks_the_cpus_of_the_spare_tasks(login):
    inside = shlex.split("salloc -Q -N2 --ntasks-per-node=4 -c2 --gpus-per-task=1")
    show = "echo $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"  # srun would cut the probe's long line.
    done = login.run("launch", "--direct", "--nproc-per-node=1", "sh", "-c", show, inside=inside)
    ranks = map(str.split, done.stdout.splitlines())
    assert [(cpus, len(mask.split(","))) for cpus, mask in ranks] == [("8", 4)] * 2
    assert "6 of the job's 8 GPUs" in idle_lines(done.stderr)[0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("inside", "options", "said"),
    [
        ("-N2 --gpus=16", "--nnodes=1", "1 of the job's 2 hosts and 16 of .* torch sees none"),
        ("-N1 : -N1", "", "1 of the job's 2 hosts idle, because only the first component"),
        ("-N1 -n4 srun -n1 --exact", "", "3 of the job's 4 CPUs idle, because the srun step"),
    ],
)
def test_one_line_says_what_is_idle(login, inside, options, said):
    words = ["launch", *options.split(), *PROBE]
    done = login.run(*words, inside=["salloc", "-Q", *inside.split()])
    [line] = idle_lines(done.stderr)
    assert re.search(said, line) and facts(done.stdout)


@pytest.mark.long
@pytest.mark.parametrize(
    ("step", "said"),
    [("", "all of job"), ("srun -N1 -n1", "1 of the job's 2 hosts and 3 of the job's 4 GPUs")],
)
def test_a_launch_that_torchrun_takes_over_says_what_is_idle(login, step, said):
    inside = f"salloc -Q -N2 --gpus-per-node=2 {step}".split()
    done = login.run("launch", "--torchrun", "--dry-run", *PROBE, inside=inside)
    assert said in idle_lines(done.stderr)[0]


@pytest.mark.long
def test_a_pbs_job_is_told_of_idle_gpus_too(login):
    status, log = login.qsub("2:ncpus=2:ngpus=4", "launch", "--nproc-per-node=1", *PROBE)
    assert status == 0 and "6 of the job's 8 GPUs idle" in idle_lines(log)[0], log


@pytest.mark.long
@pytest.mark.parametrize("option", ["--nproc-per-node=2", "-n2"])
def test_gpus_that_torch_cannot_see_are_told_of_with_a_given_number_of_ranks(login, option):
    words = "launch", "--no-fork", option, "python", "-c", "pass"
    [line] = idle_lines(login.run(*words, inside=["salloc", "-Q", "--gpus=2"]).stderr)
    assert "2 of the job's 2 GPUs idle, because torch sees none" in line
