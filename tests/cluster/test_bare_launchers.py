"""setup() across real hosts, under launchers that know nothing of torch."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.placement.test_hostlist import LISTS
from torchcrew.cluster.hosts import expand_hostlist

SCRIPT = """
import json, os, pathlib, socket, sys, time
import torchcrew as tc

setup = tc.setup
if len(sys.argv) > 2:  # Two jobs: both rank 0s listen before any other rank looks.
    pathlib.Path(f"{sys.argv[1]}{tc.get_rank()}.ready").touch()
    while len(list(pathlib.Path().glob("*.ready"))) < int(sys.argv[2]):
        time.sleep(0.05)
    time.sleep(tc.get_rank())
setup(timeout=90)
place = [socket.gethostname(), tc.get_node_rank(), tc.get_local_rank(), tc.get_local_world_size()]
everyone = tc.all_gather([sys.argv[1], os.environ["MASTER_ADDR"], tc.should_stop()])
assert everyone == everyone[:1] * tc.get_world_size(), everyone
tc.log(json.dumps([everyone[0][1], tc.all_gather(place)]))
"""

# What PALS sets on Aurora, and nothing of Slurm's, which starts the tasks in its place.
AS_PALS = """
export PALS_RANKID=$SLURM_PROCID PALS_LOCAL_RANKID=$SLURM_LOCALID PALS_NODEID=$SLURM_NODEID
export PALS_LOCAL_SIZE=$(($(tr -cd , <<< $SLURM_GTIDS | wc -c) + 1)) PALS_APID=a$SLURM_JOB_ID
unset ${!SLURM@}
exec "$@"
"""
# Open MPI 5 lists no hosts, so that PMIx must be asked.
AS_OPEN_MPI_5 = 'unset ${!OMPI_MCA_orte@}; exec "$@"'
# As on a host whose own name is mapped to a loopback address.
AS_LOCALHOST = """exec unshare --uts bash -c 'hostname localhost; exec "$@"' - "$@" """

ADDRESSES = {"node1": "10.77.0.11", "node2": "10.77.0.12"}
UNEVEN = [["node1", 0, 0, 2], ["node1", 0, 1, 2], ["node2", 1, 0, 1]]
CYCLIC = [["node1", 0, 0, 2], ["node2", 1, 0, 1], ["node1", 0, 1, 2]]
FORWARD = [["node1", 0, 0, 1], ["node2", 1, 0, 1]]
BACKWARD = [["node2", 0, 0, 1], ["node1", 1, 0, 1]]


@pytest.fixture
def run(cluster, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "nodefile").write_text("node1\nnode1\nnode2\n")
    for name, text in {"pals": AS_PALS, "ompi5": AS_OPEN_MPI_5, "lo": AS_LOCALHOST}.items():
        (tmp_path / name).write_text(text)

    def run(launcher, arguments="job", host="login"):
        return cluster.run(f"{launcher} {sys.executable} train.py {arguments}", host, cwd=tmp_path)

    return run


def outcome(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("launcher", "places"),
    [
        ("srun -N2 -n3", UNEVEN),
        ("mpirun -H node1:2,node2:2 --map-by node -np 3", CYCLIC),
        ("mpirun -H node2:1,node1:1 -np 2", BACKWARD),
        ("mpirun -H node2:1,node1:1 -np 2 bash ompi5", BACKWARD),
        ("salloc -Q -N2 mpirun --map-by node -np 2", FORWARD),
        ("mpiexec.mpich -hosts node1:2,node2:1 -n 3", UNEVEN),
        ("MASTER_ADDR=node2 mpiexec.mpich -hosts node2,node1 -n 2", BACKWARD),
        ("salloc -Q -N2 mpiexec.mpich -ppn 1 -n 2", FORWARD),
        ("PBS_NODEFILE=nodefile srun -N2 bash pals", FORWARD),
        ("TORCHCREW_HOSTS=node1,node2 TORCHCREW_WORLD_SIZE=3 srun -N2 -n3 bash pals", UNEVEN),
    ],
)
def test_ranks_find_each_other(run, launcher, places):
    address, found = outcome(run(launcher))
    assert found == places
    assert address in (places[0][0], ADDRESSES[places[0][0]])


def test_mpirun_may_run_on_rank_zeros_host(run):
    assert outcome(run("mpirun -H node1:2,node2:1 -np 3", host="node1"))[1] == UNEVEN


def test_hosts_whose_names_mean_loopback_still_connect(run):
    places = [["localhost", 0, 0, 1], ["localhost", 1, 0, 1]]
    assert outcome(run("srun -N2 bash lo")) == [ADDRESSES["node1"], places]


@pytest.mark.parametrize(
    "launcher",
    ["srun -N2", "mpirun -H node1:1,node2:1 -np 2", "mpiexec.mpich -hosts node1,node2 -n 2"],
)
def test_two_jobs_share_the_same_hosts(run, launcher):
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(lambda name: run(launcher, f"{name} 4"), ("red", "blue")))
    assert [outcome(job)[1] for job in jobs] == [FORWARD] * 2


@pytest.mark.parametrize(
    ("launcher", "advice"),
    [
        ("srun -N2 bash pals", "set TORCHCREW_WORLD_SIZE"),
        ("TORCHCREW_WORLD_SIZE=2 srun -N2 bash pals", "set MASTER_ADDR"),
        ("srun -K -N2 env SLURM_STEP_NODELIST=alias[1-2]", "cannot resolve alias1, alias2: set"),
    ],
)
def test_where_there_is_no_way_it_names_the_variable(run, launcher, advice):
    done = run(launcher)
    assert done.returncode != 0
    assert advice in done.stderr


def test_host_lists_expand_as_in_slurm(cluster):
    for text in LISTS.keys() - {"", "n[1-2]-ib"}:  # This Slurm takes no suffix.
        shown = cluster.run(["scontrol", "show", "hostnames", text]).stdout
        assert expand_hostlist(text) == shown.split()
