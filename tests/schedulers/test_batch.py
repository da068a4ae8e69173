import itertools
import os
import shlex
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.schedulers import batch
from torchcrew.schedulers.request import BatchRequest, BatchState


def request(**fields):
    defaults = {"name": "x", "command": ["true"], "cwd": None, "log_path": None, "env": os.environ}
    return BatchRequest(**{**defaults, **fields})


def words(scheduler, **fields):
    return set(shlex.split(batch.describe(scheduler, request(**fields)).partition("<<")[0]))


@pytest.mark.parametrize(
    ("scheduler", "options", "present", "absent"),
    [
        ("slurm", {}, "--nodes=2 --cpus-per-task=4 --gpus-per-node=8 --mem=100M", ""),
        ("slurm", {"queue": "gpu", "walltime": 90}, "--partition=gpu --time=00:01:30", ""),
        ("slurm", {"N": 3, "mem_per_cpu": "1G"}, "--nodes=3 --mem-per-cpu=1G", "--mem=100M"),
        ("slurm", {"gres": "gpu:a100:2"}, "--gres=gpu:a100:2", "--gpus-per-node=8"),
        ("slurm", {"ntasks-per-node": 2}, "--mincpus=4", "--cpus-per-task=4"),
        ("slurm", {"exclusive": True, "hold": False, "qos": None}, "--exclusive", "--hold --qos"),
        ("slurm", {"requeue": True, "exclude": ["a", "b"]}, "--exclude=a,b", "--no-requeue"),
        ("pbs", {}, "select=2:ncpus=4:ngpus=8:mem=100mb place=scatter", "-V"),
        ("pbs", {"partition": "gpu", "time": "1-2"}, "-q gpu walltime=26:00:00", ""),
        ("pbs", {"time": 30, "account": "ml"}, "walltime=00:30:00 -A ml", ""),
        ("pbs", {"ngpus": 1, "mem": "64G"}, "select=2:ncpus=4:ngpus=1:mem=64gb", "ngpus=1"),
        ("pbs", {"mem": 64000}, "select=2:ncpus=4:ngpus=8:mem=64000mb", ""),
        ("pbs", {"mem": 0, "vmem": "8gb"}, "select=2:ncpus=4:ngpus=8:vmem=8gb", "vmem=8gb"),
        ("pbs", {"select": "2+1:ngpus=1", "ncpus": 8}, "select=2:ncpus=8+1:ngpus=1:ncpus=8", ""),
        ("pbs", {"v": "A=1"}, "A=1,TORCHCREW_ENVIRONMENT", ""),
        ("pbs", {"l": "select=5,place=pack"}, "select=5 place=pack", "place=scatter"),
        (
            "pbs",
            {"filesystems": "a:b", "exclusive": True},
            "filesystems=a:b place=scatter:excl",
            "",
        ),
    ],
)
def test_options_are_translated_and_win_over_ours(scheduler, options, present, absent):
    given = words(scheduler, nodes=2, cpus=4, gpus=8, memory_mb=100, options=options)
    assert set(present.split()) <= given
    assert not set(absent.split()) & given


@pytest.mark.parametrize(("time", "warning"), [("2:00:00", 120), ("2", 30), ("UNLIMITED", 120)])
def test_the_warning_leaves_a_short_job_time_to_work(time, warning):
    assert f"--signal=B:USR1@{warning}" in words("slurm", warn_signal=True, options={"time": time})


@pytest.mark.parametrize(
    "options", [{"time": "2 hours"}, {"": 1}, {"a b": 1}, {"select": "1:mem=1gb", "mem": 1}]
)
def test_a_malformed_option_is_refused(options):
    with pytest.raises(UsageError):
        words("pbs", options=options)


@pytest.mark.parametrize(("scheduler", "program"), [("slurm", "sbatch"), ("pbs", "qsub")])
def test_secrets_reach_the_command_but_not_argv_or_a_dry_run(stub, scheduler, program):
    stub(program, 'echo "$@" >argv; cat >script; bash script >log; echo Welcome; echo 12')
    secret = "TORCHCREW_END\n$(s3cret)\n"
    env = {**os.environ, "TOKEN": "s3cret"}
    asked = request(command=["cat"], log_path="log", stdin=secret, env=env)
    assert batch.submit(scheduler, asked) == "12"
    assert Path("log").read_text() == secret
    assert "s3cret" not in Path("argv").read_text() + batch.describe(scheduler, asked)


def test_submitting_from_inside_a_job_leaks_none_of_its_settings(stub):
    stub("sbatch", "env >seen; echo '12;other'")
    stale = {"SLURM_CPU_BIND": "quiet,mask_cpu:0x1", "SLURM_CPUS_PER_TASK": "1"}
    job = batch.submit("slurm", request(env={**os.environ, **stale, "SLURM_CONF": "/site"}))
    assert "SLURM_CONF=/site" in Path("seen").read_text()
    assert "SLURM_CPU" not in Path("seen").read_text()
    assert batch.SCHEDULERS["slurm"].cancel_command(job) == ["scancel", "--clusters=other", "12"]


def test_a_missing_scheduler_is_named(stub):
    with pytest.raises(TorchcrewError, match=r"sbatch .* not on PATH"):
        batch.submit("slurm", request())
    with pytest.raises(UsageError, match="neither sbatch nor qsub"):
        batch.installed_scheduler()


@pytest.mark.parametrize(
    ("program", "script", "phase"),
    [
        ("squeue", "echo 'PENDING|n/a|Resources'", "waiting"),
        ("squeue", "echo 'COMPLETING|a|None'", "waiting"),
        ("squeue", "echo 'COMPLETED|a|None'; echo 'RUNNING|a|None'", "running"),
        ("squeue", "echo 'TIMEOUT|a|TimeLimit'", "ended"),
        ("squeue", "echo 'error: Invalid job id specified' >&2; exit 1", "ended"),
        ("squeue", "echo 'CLUSTER: other'", "ended"),
        ("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1", "unknown"),
        ("squeue", "echo '{\"jobs\": []}'", "unknown"),
        ("qstat", "echo 'qstat: Unknown Job Id 1' >&2; exit 153", "ended"),
        ("qstat", "echo 'qstat: 1 Job has finished, use -x or -H' >&2; exit 35", "ended"),
        ("qstat", "echo 'cannot connect to server' >&2; exit 1", "unknown"),
    ],
)
def test_only_the_schedulers_word_ends_a_job(stub, program, script, phase):
    stub(program, script)
    assert batch.SCHEDULERS[{"squeue": "slurm", "qstat": "pbs"}[program]].poll("1").phase == phase


@pytest.mark.parametrize(
    ("program", "error", "gone"),
    [
        ("scancel", "scancel: error: Kill job error on job id 1: Invalid job id specified", True),
        (
            "scancel",
            "scancel: error: Kill job error on job id 1: Job/step already completing or completed",
            True,
        ),
        ("scancel", "scancel: error: Kill job error on job id 1: Access/permission denied", False),
        ("qdel", "qdel: Unknown Job Id 1.server", True),
        ("qdel", "qdel: Job has finished 1.server", True),
        ("qdel", "qdel: Request invalid for state of job 1.server", True),
        ("qdel", "qdel: Unauthorized Request  1.server", False),
    ],
)
def test_a_cancel_fails_unless_the_job_is_gone(stub, program, error, gone):
    stub(program, f"echo '{error}' >&2; exit 1")
    with nullcontext() if gone else pytest.raises(TorchcrewError, match=error):
        batch.cancel({"scancel": "slurm", "qdel": "pbs"}[program], "1")


@pytest.mark.parametrize(
    ("reason", "hopeless"),
    [
        ("PartitionConfig", True),
        ("PartitionTimeLimit", True),
        ("DependencyNeverSatisfied", True),
        ("QOSMaxWallDurationPerJobLimit", True),
        ("AssocMaxNodePerJobLimit", True),
        ("QOSMaxJobsPerUserLimit", False),
        ("Dependency", False),
        ("Resources", False),
    ],
)
def test_only_a_reason_that_waiting_cannot_cure_is_hopeless(stub, reason, hopeless):
    stub("squeue", f"echo 'PENDING|n/a|{reason}'")
    assert batch.SCHEDULERS["slurm"].poll("1").hopeless == hopeless


@pytest.mark.parametrize(
    ("nodes", "partitions", "hopeless"),
    [("4-4", "big", False), ("9", "big", True), ("4", "short", True), ("4", "short,big", False)],
)
def test_nodes_that_are_down_for_now_are_waited_for(stub, nodes, partitions, hopeless):
    stub("squeue", "echo 'PENDING|n/a|PartitionNodeLimit'")
    limits = "*big) echo MaxNodes=UNLIMITED TotalNodes=8;; *short) echo MaxNodes=2 TotalNodes=8;;"
    stub(
        "scontrol", f'case "$*" in {limits} *) echo Partition={partitions} NumNodes={nodes};; esac'
    )
    assert batch.SCHEDULERS["slurm"].poll("1").hopeless == hopeless


def test_the_scheduler_is_asked_seldom():
    times = list(itertools.accumulate(itertools.islice(batch.pauses(), 200)))
    assert times[0] >= 1 and sum(each < 60 for each in times) <= 10
    assert sum(each < 3600 for each in times) <= 130


def test_a_pbs_script_holds_no_value_of_the_environment_and_is_what_a_dry_run_shows(stub):
    stub(
        "qsub",
        "cat >script; env -u HF_TOKEN bash script; echo 1",
    )
    env = {**os.environ, "HF_TOKEN": "hf_s3cret,\n'x"}
    asked = request(
        command=["bash", "-c", 'echo "$HF_TOKEN$TORCHCREW_ENVIRONMENT"'], log_path="log", env=env
    )
    batch.submit("pbs", asked)
    assert Path("log").read_text() == "hf_s3cret,\n'x\n"
    assert "s3cret" not in Path("script").read_text()
    assert batch.describe("pbs", asked).endswith(f"\n{Path('script').read_text()}SCRIPT")


def test_a_task_of_a_pbs_array_submits_only_itself_again(stub, tmp_path):
    stub("qsub", 'echo "$@" >argv; echo "8[].server"')
    options = {"array": "0-9", "hold": True, "output": "%j.log"}
    mark = ["touch", f"{tmp_path}/torchcrew-requeue.7[3].server"]
    asked = request(command=mark, env={}, requeue=True, options=options)
    submission = batch.SCHEDULERS["pbs"].submission(asked)
    Path("script").write_text(submission.script)
    env = {**submission.env, "PBS_JOBID": "7[3].server", "PBS_ARRAY_INDEX": "3"}
    env |= {"PATH": os.environ["PATH"], "TMPDIR": str(tmp_path)}
    subprocess.run(["bash", "script"], env=env, check=True, timeout=60)
    sent = Path("argv").read_text()
    assert "-J 3-4:2" in sent and "0-9" not in sent and "-h" not in sent.split()
    said = "torchcrew: after 7[3].server, the run goes on as job 8[].server\n"
    assert Path("7_3.log").read_text() == said


def test_qstat_is_read_despite_wrapped_lines_and_odd_variables(stub):
    Path("answer").write_text(
        "Job Id: 1.server\n    job_state = R\n    exec_host = a-long-\n\tname/0*8+b/0*8\n"
        "    Variable_List = X=007,F=() { echo \\'\n    job_state = F\n}\n"
    )
    stub("qstat", "cat answer")
    assert batch.SCHEDULERS["pbs"].poll("1") == BatchState("running", "RUNNING", host="a-long-name")


def test_waiting_says_each_change_once_and_survives_a_failed_poll(stub):
    answers = ["PENDING||Priority"] * 2 + ["timeout", "PENDING||Resources", "FAILED||BadNode"]
    Path("answers").write_text("\n".join(answers) + "\n")
    stub("squeue", '{ read -r a; rest=$(cat); } <answers; echo "$rest" >answers; echo "$a"')
    said = []
    with pytest.raises(TorchcrewError, match=r"job 1 ended .* FAILED \(BadNode\)"):
        batch.wait_until_running("slurm", "1", said.append)
    assert said[::2] == ["job 1 is PENDING (Priority)", "job 1 is PENDING (Resources)"]
    assert len(said) == 3 and "UNKNOWN" in said[1]


@pytest.mark.parametrize(
    ("state", "code", "status"),
    [
        ("COMPLETED", "0:0", 0),
        ("FAILED", "3:0", 3),
        ("TIMEOUT", "0:15", 143),
        ("CANCELLED", "0:0", 1),
    ],
)
def test_a_slurm_job_succeeds_only_if_it_completed(stub, state, code, status):
    stub("scontrol", f"echo JobId=1 JobState={state} Reason=None ExitCode={code} RunTime=1")
    assert batch.SCHEDULERS["slurm"].exit_status(request(), "1") == status
