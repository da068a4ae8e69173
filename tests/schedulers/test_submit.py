import os
import shlex
import sys
from pathlib import Path

import pytest

from torchcrew.cli.main import main
from torchcrew.system import run_records


def test_a_dry_run_shows_the_job_and_passes_launch_its_own_words(stub, capsys):
    ours = "--scheduler slurm -o time=1:00:00 -oexclusive --setup=true --dry-run --wait"
    theirs = "--nnodes=2 --nproc-per-node=4 train.py -o 1 --wait"
    assert main(["submit", *ours.split(), *theirs.split()]) == 0
    shown = capsys.readouterr().out
    wanted = "--nodes=2 --time=1:00:00 --exclusive --requeue --open-mode=append --job-name=train"
    assert {*wanted.split(), "--signal=B:USR1@120"} <= set(shown.split())
    assert (
        f"exec env TORCHCREW_REQUEUE=1 {shlex.quote(sys.executable)} -m torchcrew launch {theirs} <"
        in shown
    )


@pytest.mark.parametrize(("nnodes", "outlives"), [("2", False), ("1:2", True)])
def test_only_an_elastic_job_outlives_a_node_that_fails(stub, capsys, nnodes, outlives):
    Path("train.py").touch()
    assert main(["submit", "--scheduler=slurm", "--dry-run", "--nnodes", nnodes, "train.py"]) == 0
    shown = capsys.readouterr().out.split()
    assert "--nodes=2" in shown and ("--no-kill" in shown) == outlives


def test_no_warning_is_asked_for_where_srun_would_pass_it_straight_to_the_script(stub, capsys):
    Path("train.py").touch()
    assert main(["submit", "--scheduler=slurm", "--dry-run", "--direct", "train.py"]) == 0
    shown = capsys.readouterr().out
    assert "--direct" in shown and "--signal" not in shown


@pytest.mark.parametrize(("program", "job"), [("sbatch", "12"), ("qsub", "12.server")])
def test_the_id_and_the_log_are_printed(stub, capsys, program, job):
    stub(program, f"env >seen; cat >>seen; echo {job}")
    Path("train.py").touch()
    assert main(["submit", "-o", "output=logs/run-%j.txt", "train.py"]) == 0
    assert capsys.readouterr().out == f"job: {job}\nlog: {Path.cwd()}/logs/run-12.txt\n"
    assert Path("logs").is_dir()
    assert "TORCHCREW_REQUEUE=1" in Path("seen").read_text()


@pytest.mark.parametrize("program", ["sbatch", "qsub"])
def test_a_name_and_a_log_are_taken_as_they_were_meant(stub, capsys, monkeypatch, program):
    stub(program, 'echo "$@" >argv; echo 12')
    Path("train.py").touch()
    monkeypatch.setenv("HOME", str(Path.cwd() / "home"))
    assert main(["submit", "-o", "job-name=True", "-o", "output=~/%x-%4j%%.log", "train.py"]) == 0
    assert capsys.readouterr().out == f"job: 12\nlog: {Path.cwd()}/home/True-0012%.log\n"
    assert {"--job-name=True", "True"} & set(Path("argv").read_text().split())
    assert not Path("~").exists()


def test_wait_shows_only_this_jobs_output_and_returns_its_status(stub, capfd):
    Path("log").write_text("an earlier job\n")
    Path("train.py").touch()
    stub("sbatch", "echo ours >>log; echo 12")
    stub("squeue", "echo 'FAILED|a|NonZeroExitCode'")
    stub("scontrol", "echo JobState=FAILED ExitCode=5:0")
    assert main(["submit", "--wait", "-o", "output=log", "train.py"]) == 5
    assert capfd.readouterr().out == "ours\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--nnodes 4 -o nodes=2 train.py", "more than the 2 host"),
        ("--scheduler pbs --nnodes 4 -o select=1+2 train.py", "more than the 3 host"),
        ("--nnodes 2 -n 3 --nproc-per-node 2 train.py", "contradicts"),
        ("-n 16 --nproc-per-node 8 train.py", "contradicts"),
        ("-o nodes=2 -n 3 --nproc-per-node 2 train.py", "contradicts"),
        ("--scheduler pbs -o select=2 -n 2 --nproc-per-node 2 train.py", "contradicts"),
        ("-n 20000 train.py", "over the limit"),
        ("--direct --nproc-per-node cpu train.py", "give --nproc-per-node a number"),
        ("--setup true --standalone --nnodes 2 train.py", "--standalone means one host"),
        ("--hosts a,b train.py", "picks the hosts"),
        ("--starter pbs_tmrsh train.py", "only inside a pbs job"),
        ("--direct --starter ssh train.py", "needs srun or mpiexec"),
        ("-o nodes=2 --numa-binding node train.py", "a copy on each host"),
        ("-o job-name train.py", "has no value"),
        ("--wait -o output=%N.log train.py", "cannot follow"),
        ("-o output=%4j/log train.py", "only in its name"),
        ("-o time= train.py", "has no value"),
        ("--wait -o array=0-3 train.py", "array"),
        ("-o output=train.py/log train.py", "cannot make the folder"),
        ("trian.py", "trian.py"),
    ],
)
def test_bad_input_is_refused_before_the_queue(stub, capsys, words, cause):
    stub("sbatch", "echo 12")
    Path("train.py").touch()
    assert main(["submit", *words.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("option", ["gpus=16", "ntasks=16", "nodes=1-2"])
def test_ranks_are_not_refused_while_slurm_may_yet_give_the_hosts_for_them(stub, option):
    stub("sbatch", "echo 12")
    Path("train.py").touch()
    assert main(["submit", "-o", option, "-n16", "--nproc-per-node=8", "train.py"]) == 0


@pytest.mark.parametrize(
    ("options", "qos", "cause"),
    [
        ("-o time=11", "", "partition short has a time limit of 00:10:00"),
        ("--nnodes=3 -o partition=short", "", "at most 2 host(s), not 3"),
        ("-o time=10 --nnodes=2", "", ""),
        ("-o time=11 -o time-min=5", "", ""),
        ("-o time=11 -o partition=short,long", "", ""),
        ("-o time=11", "PartitionTimeLimit", ""),
    ],
)
def test_a_job_over_its_partitions_limits_is_never_queued(stub, capsys, options, qos, cause):
    short = "PartitionName=short Default=YES MaxNodes=2 MaxTime=00:10:00 TotalNodes=8"
    cases = "*config) echo 'JobSubmitPlugins = (null)';; *long) echo MaxTime=UNLIMITED;;"
    stub("scontrol", f'case "$*" in {cases} *) echo {short};; esac')
    stub("sacctmgr", f"echo {qos}")
    stub("sbatch", "touch queued; echo 12")
    Path("train.py").touch()
    assert main(["submit", *options.split(), "train.py"]) == bool(cause)
    assert cause in capsys.readouterr().err and Path("queued").exists() != bool(cause)


def test_a_job_that_a_plugin_has_put_over_a_limit_is_cancelled_before_it_has_a_reason(stub, capsys):
    job = "Partition=short NumNodes=1 TimeLimit=00:11:00 TimeMin=N/A"
    stub("scontrol", f'case "$*" in *short) echo MaxTime=00:10:00;; *12) echo {job};; esac')
    stub("sbatch", "echo 12")
    stub("squeue", "echo 'PENDING|n/a|None'")
    stub("scancel", "touch cancelled")
    Path("train.py").touch()
    assert main(["submit", "-o", "time=11", "train.py"]) == 1
    assert "time limit of 00:10:00" in capsys.readouterr().err and Path("cancelled").exists()


@pytest.mark.parametrize(("state", "is_kept"), [("Q", True), ("F", False)])
def test_an_old_snapshot_is_kept_for_the_next_job_of_its_run(stub, monkeypatch, state, is_kept):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd() / ".state"))
    stub("qsub", "echo 7.head")
    stub("qstat", f'[ $2 = 9.head ] && s={state}; echo "Job Id: $2\n    job_state = ${{s:-F}}"')
    Path("train.py").touch()
    assert main(["submit", "--snapshot", "train.py"]) == 0
    [snapshot], [record] = Path().glob(".torchcrew/submitted/*"), run_records.read_all()
    record.stopped = True
    run_records.write(record)
    Path(record.log).write_text("torchcrew: after 7.head, the run goes on as job 9.head\n")
    os.utime(snapshot, (0, 0))
    stub("qsub", "echo 10.head")
    assert main(["submit", "train.py"]) == 0
    assert snapshot.exists() == is_kept
