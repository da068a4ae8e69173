"""The faults that need GPUs or many hosts, given as facts."""

import pytest
from msgspec.structs import replace

from torchcrew.checks import environment, limits, software, training
from torchcrew.checks.check import combine, warn
from torchcrew.checks.doctor import Doctor
from torchcrew.checks.facts import HostFacts, Interface, RankFacts, TorchFacts
from torchcrew.checks.host_probe import gpu_vendors
from torchcrew.cluster.hosts import Host
from torchcrew.protocol.spec import HubConfig

TORCH = TorchFacts(
    version="2.13.0+cu130",
    build="CUDA",
    build_version="13.0",
    backends=["gloo", "nccl"],
    accelerator="cuda",
    devices=["H100"] * 4,
)
BLIND = replace(TORCH, accelerator="", devices=[])
CPU_ONLY = replace(BLIND, build="", backends=["gloo"])
NO_GROUP_LIST = {"GROUP_LIST": ("_world.pg_map",)}
HEALTHY = HostFacts(
    python="3.12.3",
    executable="/env/bin/python",
    torch=TORCH,
    forked=True,
    gpu_vendors=["NVIDIA"],
    hostname="node",
    own_address="10.0.0.1",
    first_host_address="10.0.0.1",
    interfaces={
        "lo": Interface(("127.0.0.1", "::1")),
        "eth0": Interface(("10.0.0.1",)),
        "ib0": Interface(("10.1.0.1",)),
        "ib1": Interface(up=False),
    },
    route="eth0",
    infiniband=["mlx5_0"],
    shared_memory=1 << 36,
    descriptors=(1024, 4096),
    cpus=list(range(32)),
    usable_cpus=32,
    granted_cpus=32,
    temporary_folder="/tmp",
    folder_shared=True,
)


def examine(env=(), **faults):
    """Three hosts, of which c has the faults."""
    hosts = [replace(HEALTHY, name=name, **(faults if name == "c" else {})) for name in "abc"]
    config = HubConfig(name="job", hosts=tuple(map(Host, "abc")), starter="ssh")
    doctor = Doctor(config, {"PATH": "", **dict(env)}, "/project", hosts=hosts)
    return {check.name: check for check in doctor.checks()}


def troubles(checks):
    return {name: each.status for name, each in checks.items() if each.status in ("warn", "fail")}


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"GLOO_SOCKET_IFNAME": "ib0,eth0", "NCCL_SOCKET_IFNAME": "^lo,docker"},
        {"NCCL_SOCKET_IFNAME": "ib", "NCCL_IB_HCA": "=mlx5_0:1", "NCCL_DEBUG": "info"},
        {"NCCL_SOCKET_FAMILY": "AF_INET", "NCCL_DEBUG_FILE": "x", "NCCL_IB_TC": "1"},
        {"TORCHCREW_BACKEND": "cpu:gloo,cuda:nccl", "TORCHCREW_DEVICE": "cuda"},
        {"MASTER_ADDR": "a", "MASTER_PORT": "29500", "WORLD_SIZE": "12"},
        {"OMP_NUM_THREADS": "64", "NCPUS": "64", "PBS_JOBID": "1.server"},
    ],
)
def test_sound_hosts_and_settings_raise_no_alarm(env):
    checks = examine(env)
    assert troubles(checks) == {}
    assert checks["accelerators"].message == "4 x H100"


@pytest.mark.parametrize(
    ("faults", "name", "status", "remedy"),
    [
        ({"python": "3.11.9"}, "python", "fail", "the same Python"),
        ({"python": "3.12.9"}, "python", "warn", "the same Python"),
        ({"torch": replace(TORCH, version="2.12.0+cu130")}, "torch", "fail", "same build"),
        ({"torch": replace(TORCH, version="2.5.1")}, "torch", "fail", "torch>=2.6"),
        ({"torch": replace(TORCH, missing_features=NO_GROUP_LIST)}, "torch", "warn", "upgrade"),
        ({"torch": CPU_ONLY}, "accelerators", "fail", "torch for CUDA"),
        ({"torch": BLIND, "gpu_vendors": ["AMD"]}, "accelerators", "fail", "torch for ROCm"),
        ({"torch": CPU_ONLY, "gpu_vendors": ["Intel"]}, "accelerators", "warn", "torch for XPU"),
        ({"torch": BLIND}, "accelerators", "fail", "nvidia-smi"),
        ({"torch": BLIND, "masks": {"CUDA_VISIBLE_DEVICES": ""}}, "accelerators", "warn", "mask"),
        ({"torch": BLIND, "gpu_vendors": []}, "accelerators", "warn", "as many on each host"),
        ({"torch": replace(TORCH, device_error="no kernel")}, "accelerators", "fail", "driver"),
        ({"torch": replace(TORCH, backends=["gloo"])}, "backends", "fail", "Install a torch"),
        ({"torch": replace(TORCH, backends=["nccl"])}, "backends", "fail", "Install a torch"),
        ({"own_address": "127.0.1.1"}, "names", "warn", "GLOO_SOCKET_IFNAME"),
        ({"first_host_address": None}, "names", "warn", "MASTER_ADDR"),
        ({"route": None}, "interfaces", "warn", "--iface one of eth0, ib0"),
        ({"shared_memory": 0}, "shared-memory", "fail", "--shm-size"),
        ({"descriptors": (256, 256)}, "descriptors", "warn", "limits.conf"),
        ({"cpus": [0, 1], "usable_cpus": 2}, "cpus", "warn", "SLURM_CPU_BIND"),
        ({"folder_exists": False}, "working-directory", "fail", "torchcrew serve"),
        ({"folder_shared": False}, "working-directory", "warn", "torchcrew serve"),
    ],
)
def test_a_fault_of_one_host_is_named_once_with_its_remedy(faults, name, status, remedy):
    checks = examine(**faults)
    assert troubles(checks) == {name: status}
    assert checks[name].hosts == ("c",) and checks[name].message.startswith("c: ")
    assert remedy in checks[name].remedy


@pytest.mark.parametrize(
    ("variable", "value", "name", "status", "remedy"),
    [
        ("GLOO_SOCKET_IFNAME", "lo", "settings", "fail", "one of eth0, ib0"),
        ("GLOO_SOCKET_IFNAME", "ib1", "settings", "fail", "one of eth0, ib0"),
        ("GLOO_SOCKET_IFNAME", "ib", "settings", "fail", "one of eth0, ib0"),
        ("NCCL_SOCKET_IFNAME", "=ib", "settings", "fail", "one of eth0, ib0"),
        ("NCCL_SOCKET_IFNAME", "^eth,ib", "settings", "fail", "one of eth0, ib0"),
        ("NCCL_SOCKET_IF_NAME", "ib0", "settings", "warn", "mean NCCL_SOCKET_IFNAME"),
        ("NCCL_IB_HCA", "mlx4", "settings", "warn", "mlx5_0"),
        ("NCCL_IB_DISABLE", "1", "settings", "warn", "Unset NCCL_IB_DISABLE"),
        ("NCCL_P2P_DISABLE", "1", "settings", "warn", "Unset NCCL_P2P_DISABLE"),
        ("NCCL_BLOCKING_WAIT", "1", "settings", "warn", "TORCH_NCCL_BLOCKING_WAIT"),
        ("NCCL_DEBUG", "1", "settings", "warn", "INFO"),
        ("TORCHCREW_DEVICE", "xpu", "accelerators", "fail", "Unset TORCHCREW_DEVICE"),
        ("TORCHCREW_BACKEND", "mpi", "backends", "fail", "gloo, nccl"),
        ("OMP_NUM_THREADS", "64", "cpus", "warn", "Unset OMP_NUM_THREADS"),
        ("LOCAL_RANK", "3", "rank-variables", "warn", "unset LOCAL_RANK"),
        ("TORCHELASTIC_USE_AGENT_STORE", "True", "rank-variables", "warn", "unset TORCHELASTIC"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(variable, value, name, status, remedy):
    checks = examine({variable: value})
    assert troubles(checks) == {name: status}
    assert variable in checks[name].message and remedy in checks[name].remedy


def test_a_gpu_may_go_unused_on_request():
    assert troubles(examine({"TORCHCREW_DEVICE": "cpu"}, torch=CPU_ONLY)) == {}


def test_a_batch_script_s_own_variables_are_not_stale():
    env = {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}
    assert combine("", environment.rank_variables(env)).status == "ok"


def test_gpus_are_found_by_their_drivers_files(tmp_path):
    def add(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return gpu_vendors(tmp_path)

    assert add("dev/nvidiactl") == add("dev/dri/renderD128") == []
    assert add("sys/class/drm/renderD128/device/vendor", "0x8086\n") == ["Intel"]
    assert add("dev/nvidia3") == ["NVIDIA", "Intel"]
    assert add("dev/kfd") == ["NVIDIA", "AMD", "Intel"]


def ring(compute, slow_host=None):
    """A rank on each host. The links of `slow_host` have a tenth of the speed."""
    count = len(compute)
    return [
        RankFacts(
            rank=index,
            host=f"n{index}",
            device="cuda:0",
            compute_seconds=seconds,
            link_bytes_per_second={
                other % count: 1e9 if slow_host in (index, other % count) else 1e10
                for other in (index - 1, index + 1)
            },
        )
        for index, seconds in enumerate(compute)
    ]


@pytest.mark.parametrize(
    ("ranks", "hosts", "message"),
    [
        (ring([1, 1.2, 0.9, 1]), (), "none"),
        (ring([3, 1]), ("n0",), "rank 0 on cuda:0 computes 3.0 times as slowly"),
        (ring([1, 1, 0.5, 2]), ("n3",), "computes 2.0 times"),
        (ring([1] * 3, slow_host=1), ("n1",), "1.0 GB/s, 10.0 times less"),
        (ring([1] * 8, slow_host=0), ("n0",), "1.0 GB/s, 10.0 times less"),
        (ring([1] * 2, slow_host=0), (), "slowest link 1.0 GB/s"),
    ],
)
def test_the_slow_host_is_named_and_its_neighbours_are_not(ranks, hosts, message):
    check = combine("", training.slow_hosts(ranks))
    assert check.hosts == hosts and message in check.message


def test_accelerators_that_went_unused_are_a_warning():
    ranks = [RankFacts(rank=rank, device="cpu", cpu_fallback="too few GPUs") for rank in (0, 1)]
    check = combine("", training.devices(ranks))
    assert (check.status, check.message) == ("warn", "too few GPUs")


def test_nan_passes_for_neither_a_fallen_loss_nor_equal_weights():
    nan = float("nan")
    ranks = [RankFacts(rank=rank, first_loss=1.0, last_loss=nan, weight_gap=nan) for rank in (0, 1)]
    assert {combine("", judge(ranks)).status for judge in (training.loss, training.weights)} == {
        "fail"
    }


def test_a_host_without_dev_shm_or_forks_as_on_macos_has_no_fault():
    mac = replace(HEALTHY, shared_memory=None, forked=False)
    verdicts = [*limits.shared_memory(mac), *software.fork(mac, "", "", supported=False)]
    assert [verdict.status for verdict in verdicts] == ["skip", "skip"]


def test_all_problems_of_one_host_are_listed_but_not_those_of_all_hosts():
    own = [warn(f"problem {number}", host="node0") for number in range(12)]
    others = [warn(f"problem of {number}", host=f"node{number}") for number in range(1, 20)]
    lines = combine("torch", own + others).message.splitlines()
    assert lines == [*(each.message for each in own), "and 19 more"]
