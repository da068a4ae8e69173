import socket
import uuid
from contextlib import ExitStack

import pytest

from tests.placement.test_launchers import SITUATIONS, variables
from torchcrew.cluster.launchers import detect
from torchcrew.errors import UsageError
from torchcrew.runtime import discovery
from torchcrew.runtime.discovery import LOOPBACK, plan_search
from torchcrew.system import network

OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_NAMESPACE=7 "
    "OMPI_MCA_orte_hnp_uri=0 OMPI_MCA_orte_local_daemon_uri=2"
)


def search(env):
    return plan_search(env, detect(env))


def test_the_tasks_of_one_step_share_a_key_that_no_other_step_has():
    keys = []
    for name, situation in SITUATIONS.items():
        if name.startswith("srun") and len(situation["processes"]) > 1:
            searches = [search(process["env"]) for process in situation["processes"]]
            assert all(each.hosts == [LOOPBACK, "node1", "node2"] for each in searches)
            assert len({each.key for each in searches}) == 1
            keys.append(searches[0].key)
    env = SITUATIONS["srun_2x2"]["processes"][0]["env"]
    keys.append(search({**env, "SLURM_STEP_ID": "1"}).key)
    assert len(set(keys)) == len(keys) > 5


@pytest.mark.parametrize(
    ("extra", "hosts"),
    [
        ("OMPI_MCA_orte_node_regex=login,n[3:9-10]x@0(3)", [LOOPBACK, "login", "n009x", "n010x"]),
        ("SLURM_JOB_NODELIST=n[1-2]", [LOOPBACK, "n1", "n2"]),
        ("TORCHCREW_HOSTS=b,a SLURM_JOB_NODELIST=n[1-2]", [LOOPBACK, "b", "a"]),
        ("MASTER_ADDR=c TORCHCREW_HOSTS=b,a", ["c"]),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=2", [LOOPBACK]),
        ("OMPI_MCA_orte_local_daemon_uri=0", [LOOPBACK]),
    ],
)
def test_the_best_source_of_hosts_is_used(extra, hosts):
    assert search({**OPEN_MPI, **variables(extra)}).hosts == hosts


def test_a_wrapper_may_copy_slurms_numbers_to_torchruns_names():
    env = SITUATIONS["srun_2x2"]["processes"][3]["env"]
    assert search({**env, **variables("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1")}) == search(env)


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        (OPEN_MPI, "set MASTER_ADDR to rank 0's host and MASTER_PORT .*mpirun -x"),
        (variables("RANK=1 WORLD_SIZE=2"), "set MASTER_ADDR .* left over"),
        (variables("RANK=1 WORLD_SIZE=2 MASTER_ADDR=a"), "set MASTER_PORT"),
        (variables("PALS_RANKID=1 PMI_SIZE=2 PALS_APID=x"), "PALS does not .* set MASTER_ADDR"),
        (variables("PALS_RANKID=1 PMI_SIZE=2 MASTER_ADDR=a"), "PALS does not .* set MASTER_PORT"),
    ],
)
def test_without_a_way_it_names_the_variables_to_set(env, advice):
    with pytest.raises(UsageError, match=advice):
        search(env)


def test_two_launches_that_draw_the_same_ports_each_find_their_own(monkeypatch):
    ports = discovery.ports_for(uuid.uuid4().hex)
    monkeypatch.setattr(discovery, "ports_for", lambda key: ports)
    with (
        discovery.announce("one", 1111, loopback=True),
        discovery.announce("two", 2222, loopback=True),
    ):
        assert discovery.find("one", [LOOPBACK]) == (LOOPBACK, 1111)
        assert discovery.find("two", [LOOPBACK]) == (LOOPBACK, 2222)


def test_a_silent_program_on_the_first_port_is_passed_over():
    key = uuid.uuid4().hex
    with (
        socket.create_server((LOOPBACK, discovery.ports_for(key)[0])),
        discovery.announce(key, 4321, loopback=True),
    ):
        assert discovery.find(key, [LOOPBACK]) == (LOOPBACK, 4321)


def test_no_free_port_is_reported(monkeypatch):
    with ExitStack() as stack:
        held = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        monkeypatch.setattr(discovery, "ports_for", lambda key: [held.getsockname()[1]])
        with pytest.raises(UsageError, match="MASTER_PORT to a free port"):
            stack.enter_context(discovery.announce("key", 1, loopback=True))


def test_loopback_addresses_belong_to_the_loopback_interface():
    assert network.interface_towards("127.0.0.1") in ("lo", "lo0")
    assert network.interface_towards("localhost") in ("lo", "lo0")
    assert network.interface_towards("no..name") is None
