import os
import subprocess
import sys

import pytest

from torchcrew.cluster.hosts import Host
from torchcrew.errors import UsageError
from torchcrew.schedulers.allocation import Allocation
from torchcrew.schedulers.starters import agent_starts, choose_starter, direct_start, task_index

PBS = Allocation("pbs", "1.server", [Host("a")])
SLURM = Allocation("slurm", "1", [Host("a")])


@pytest.mark.parametrize(
    ("version", "dialect"),
    [
        ("mpiexec version 1.8.0 revision 1a2b built Jan 1", "pals"),
        ("mpiexec (OpenRTE) 4.1.4", "openmpi"),
        ("mpiexec (Open MPI) 5.0.3", "openmpi"),
        ("HYDRA build details:", "hydra"),
        ("Intel(R) MPI Library for Linux* OS, Version 2021.9", "intel"),
    ],
)
def test_the_dialect_comes_from_the_version_and_not_the_name(stub, version, dialect):
    stub("mpiexec", f"echo '{version}'")
    assert choose_starter(None, PBS, os.environ) == dialect
    assert choose_starter("mpiexec", None, os.environ) == dialect


def test_pbs_falls_back_to_pbs_tmrsh_and_then_ssh(stub):
    assert choose_starter(None, PBS, os.environ) == "ssh"
    stub("mpiexec", "echo something else")
    stub("pbs_tmrsh")
    assert choose_starter(None, PBS, os.environ) == "pbs_tmrsh"
    with pytest.raises(UsageError, match="says 'something else'"):
        choose_starter("mpiexec", PBS, os.environ)


@pytest.mark.parametrize(
    ("version", "best"), [("(Open MPI) 5.0.3", "pbs_tmrsh"), ("version 1.8.0 revision 1", "pals")]
)
def test_pbs_prefers_a_starter_that_needs_no_ssh(stub, version, best):
    stub("mpiexec", f"echo 'mpiexec {version}'")
    stub("pbs_tmrsh")
    assert choose_starter(None, PBS, os.environ) == best


def test_a_task_on_the_wrong_host_claims_that_hosts_place():
    assert task_index("intel", {"PMI_RANK": "1"}, [os.uname().nodename, "other"]) == 0


def test_slurm_uses_srun_and_no_job_uses_ssh(stub):
    for name in ("srun", "ssh", "mpiexec"):
        stub(name)
    assert choose_starter(None, SLURM, os.environ) == "srun"
    assert choose_starter(None, None, os.environ) == "ssh"


@pytest.mark.parametrize(
    ("requested", "allocation", "env", "cause"),
    [
        ("srun", None, {}, "only inside a slurm job"),
        ("pbs_tmrsh", SLURM, {}, "only inside a pbs job"),
        ("rsh", None, {}, "choose from"),
        (None, SLURM, {}, "srun .* not on PATH"),
        (None, PBS, {"TORCHCREW_MPIEXEC": "typo"}, "typo is not on PATH"),
        (None, None, {"TORCHCREW_SSH": "ssh '"}, "TORCHCREW_SSH"),
    ],
)
def test_an_impossible_starter_is_refused(stub, requested, allocation, env, cause):
    with pytest.raises(UsageError, match=cause):
        choose_starter(requested, allocation, {**os.environ, **env})


@pytest.mark.parametrize(
    ("starter", "unbound"),
    [
        ("srun", "--cpu-bind=none"),
        ("pals", "--cpu-bind none"),
        ("openmpi", "--bind-to none"),
        ("hydra", "-bind-to none"),
    ],
)
def test_agents_are_unbound_and_get_the_join_token_outside_argv(starter, unbound):
    env = {"TORCHCREW_JOIN_TOKEN": "s3cret"}
    [start] = agent_starts(starter, ["a", "b"], ["agent"], env)
    assert unbound in " ".join(start.argv)
    assert "s3cret" not in " ".join(start.argv)
    assert start.env == {"TORCHCREW_JOIN_TOKEN": "s3cret"}


def test_a_jobs_task_settings_do_not_confine_the_agent():
    stale = {"SLURM_CPUS_PER_TASK": "1", "SLURM_CPU_BIND": "mask_cpu:0x1", "SLURM_NTASKS": "8"}
    [start] = agent_starts(
        "srun", ["a"], ["agent"], {"SLURM_JOB_ID": "1", "TORCHCREW_SETUP_FD": "9", **stale}
    )
    assert start.env == {"SLURM_JOB_ID": "1"}


def over_ssh(stub, command, setup):
    stub("ssh", 'for last; do :; done; exec /bin/sh -c "$last"')
    start = agent_starts("ssh", ["a", "b"], command, os.environ, setup=setup)[1]
    assert not {"\n", "!"} & set(start.argv[-1])  # csh would act on them.
    return subprocess.run(start.argv, env=start.env, input="ours", capture_output=True, text=True)


def test_setup_lines_change_the_environment_but_not_the_pipe(stub):
    code = "import os, sys; print(sys.argv[1:], input(), os.environ['X'], 'X=1!' in open(9).read())"
    setup = ["echo hello; cat", "export X=1!\r\n"]
    done = over_ssh(stub, [sys.executable, "-Sc", code, "it's\n"], setup)
    assert (done.stdout, done.stderr) == ("[\"it's\\n\", '1'] ours 1! False\n", "hello\n")


def test_a_failing_setup_line_is_quoted_and_ends_the_start(stub):
    done = over_ssh(stub, ["cat"], ["true", "(exit 4)", "echo later"])
    assert (done.returncode, done.stdout) == (4, "")
    assert done.stderr.endswith("failed with status 4: (exit 4)\n")


def test_module_works_outside_a_login_shell(stub, tmp_path, monkeypatch):
    (tmp_path / "init").mkdir()
    (tmp_path / "init/bash").write_text('module() { export LOADED="$2"; }')
    monkeypatch.setenv("LMOD_PKG", str(tmp_path))
    for name in ("BASH_FUNC_module%%", "BASH_ENV"):
        monkeypatch.delenv(name, raising=False)
    assert over_ssh(stub, ["bash", "-c", "echo $LOADED"], ["module load cuda"]).stdout == "cuda\n"


def test_a_task_finds_its_host_by_slurms_name_before_its_rank():
    assert task_index("hydra", {"PMI_RANK": "0", "SLURMD_NODENAME": "a"}, ["b", "a.x"]) == 1
    assert task_index("pals", {"PALS_RANKID": "1"}, ["b", "a"]) == 1
    with pytest.raises(UsageError, match="OMPI_COMM_WORLD_RANK is not set"):
        task_index("openmpi", {"PMI_RANK": "0"}, ["a"])


@pytest.mark.parametrize("starter", ["ssh", "pbs_tmrsh", "pals"])
def test_direct_refuses_what_the_starter_cannot_place(starter):
    with pytest.raises(UsageError, match="drop --direct"):
        direct_start(starter, [Host("a", 1), Host("b", 2)], ["true"], {}, "/")
