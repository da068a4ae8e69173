"""The manual's blocks for Slurm, PBS, ssh and MPI, as they are typed."""

import pytest

from tests.support import manual
from tests.support.commands import Workplace, wait_for
from tests.support.manual import for_each_block

NODES = {"node1", "node2"}
ONE_THREAD = {"OMP_NUM_THREADS": 1}  # The nodes claim more cores than the machine has.


@pytest.fixture
def site(login):
    """The login host, with the files that the blocks name and a `module` that loads nothing."""
    manual.write_scripts(login)
    login.write("hosts.txt", "node1\nnode2\n")
    login.write("train.sbatch", "#!/bin/bash\n#SBATCH --nodes=2\nexec torchcrew launch train.py\n")
    login.write(login.pbs.home / "bin/module", "#!/bin/sh\n").chmod(0o755)
    return login


@for_each_block("on a login node", "in a Slurm job")
def test_a_block_trains_on_both_nodes(site, block):
    inside = ["salloc", "-Q", "-N2"] if block.setting == "in a Slurm job" else []
    manual.run(site, block, inside, env=ONE_THREAD)
    wait_for(lambda: set(manual.hosts_that_ran(site)) == NODES, "ranks on both nodes", 120)


@for_each_block("with sbatch", "with qsub")
def test_a_batch_script_trains_on_both_nodes(site, block):
    submit = ["sbatch", "--wait"] if block.setting == "with sbatch" else ["qsub", "-Wblock=true"]
    done = site.execute([*submit, site.write("job.sh", block.code)], env=ONE_THREAD)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(manual.hosts_that_ran(site)) == NODES


@for_each_block("on each host")
def test_a_line_on_each_host_makes_one_run(site, block):
    words = manual.command(site, block)
    launchers = [Workplace.start(site, program=site.on(host, words)) for host in NODES]
    assert [launcher.wait(120) for launcher in launchers] == [0, 0]
    assert sorted(manual.hosts_that_ran(site)) == sorted(NODES)
