import os
import sys
from pathlib import Path

import pytest

from tests.cluster.fake_pbs import FakePbs
from tests.cluster.hosts import Cluster
from tests.cluster.login import Login
from tests.support.commands import wait_for


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cluster)


@pytest.fixture(scope="session")
def cluster():
    """The test bed. Set CLUSTER_DIR to keep apart from another run of these tests."""
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("the three-host test bed needs root on Debian (make test-cluster)")
    bed = Cluster()
    ours = bed.bed("status", check=False).returncode != 0
    bed.bed("up")
    yield bed
    if ours:
        bed.bed("down")


@pytest.fixture(autouse=True)
def tidy_cluster(cluster):
    """Mend the hosts that a test cut, and cancel the jobs that it left."""
    before = cluster.jobs()
    yield
    was_cut = sorted(cluster.cut_hosts)
    for host in was_cut:
        cluster.mend(host)
    if left := cluster.jobs() - before:
        cluster.run(["scancel", *left])
        wait_for(lambda: not left & cluster.jobs(), "cancelled jobs to end")
    if was_cut and cluster.run("sinfo -hp cpu -o %D:%t").stdout.strip() != "2:idle":
        cluster.bed("down")  # Quicker than waiting for Slurm to trust the host again.
        cluster.bed("up")


@pytest.fixture
def pbs(cluster, tmp_path_factory):
    """A fake PBS on the bed's hosts: `pbs.run(...)`, `pbs.env`, `pbs.mpiexec`, `pbs.jobs()`."""
    fake = FakePbs(cluster, tmp_path_factory.mktemp("pbs"))
    yield fake
    fake.delete_all()


@pytest.fixture
def login(pbs, tmp_path):
    """Like `work`, on the bed's login host: `login.run("launch", "--hosts", "node1", ...)`."""
    place = Login(pbs, tmp_path)
    yield place
    place.close()
