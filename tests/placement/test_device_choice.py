import pytest

from torchcrew.cluster.device_choice import (
    DeviceRequest,
    VisibleDevices,
    choose,
    read_request,
)
from torchcrew.errors import UsageError

BUILDS = {"cuda": ("gloo", "nccl"), "xpu": ("gloo", "xccl"), "mps": ("gloo",), None: ("gloo",)}
NCCL, XCCL = "cpu:gloo,cuda:nccl", "cpu:gloo,xpu:xccl"


def host(kind, *views, name="a", device=None, backend=None, built=None):
    """One rank for each view, which has a letter for each device that the rank sees."""
    request = DeviceRequest(device, backend)
    return [
        VisibleDevices(name, rank, kind, list(view), built or BUILDS[kind], request)
        for rank, view in enumerate(views)
    ]


MACHINES = {
    "a laptop": (host(None, ""), "cpu", "gloo"),
    "CPU ranks": (host(None, "", ""), "cpu cpu", "gloo"),
    "a Mac": (host("mps", "A"), "mps", "gloo"),
    "one process among GPUs": (host("cuda", "ABCD"), "cuda:0", "gloo"),
    "NVIDIA or AMD": (host("cuda", "AB", "AB"), "cuda:0 cuda:1", NCCL),
    "GPUs to spare": (host("cuda", "ABCD", "ABCD"), "cuda:0 cuda:1", NCCL),
    "Intel": (host("xpu", "AB", "AB"), "xpu:0 xpu:1", XCCL),
    "one GPU bound to each task": (host("cuda", *"ABCD"), "cuda:0 cuda:0 cuda:0 cuda:0", NCCL),
    "two GPUs bound to each pair": (
        host("cuda", "AB", "CD", "AB", "CD"),
        "cuda:0 cuda:1 cuda:1 cuda:0",
        NCCL,
    ),
    "unequal hosts": (
        host("cuda", "AB", "AB") + host("cuda", "AB", name="b"),
        "cuda:0 cuda:1 cuda:0",
        NCCL,
    ),
    "the CPU on request": (host("cuda", "AB", "AB", device="cpu"), "cpu cpu", "gloo"),
    "Gloo on request": (host("cuda", "AB", "AB", backend="gloo"), "cuda:0 cuda:1", "gloo"),
    "NCCL on request": (host("cuda", "AB", "AB", backend="nccl"), "cuda:0 cuda:1", NCCL),
    "a backend for each device": (host("cuda", "AB", "AB", backend=NCCL), "cuda:0 cuda:1", NCCL),
    "sharing on request": (
        host("cuda", "A", "A", device="cuda", backend="gloo"),
        "cuda:0 cuda:0",
        "gloo",
    ),
    "a named GPU": (host("cuda", "AB", device="cuda:1"), "cuda:1", "gloo"),
    "a named GPU that another rank would take": (
        host("cuda", "AB", device="cuda") + host("cuda", "AB", device="cuda:0"),
        "cuda:1 cuda:0",
        NCCL,
    ),
}

SHORTAGES = {
    "a has 3 ranks but 2 accelerators": host("cuda", "AB", "AB", "AB"),
    "a has 2 ranks but 1 accelerator,": host("cuda", "A", "A"),
    "b has 2 ranks but 1": host("cuda", "AB", "AB") + host("cuda", "C", "C", name="b"),
    "rank 1 on b sees no cuda device": host("cuda", "A") + host(None, "", name="b"),
    "rank 0 on a sees no cuda device": host(None, "") + host("cuda", "A", name="b"),
    "rank 1 on c sees no cuda device": host("cuda", "A") + host("xpu", "A", name="c"),
    "no backend joins ranks on mps": host("mps", "A") + host("mps", "A", name="b"),
    "torch on a was built without xccl": host("xpu", "AB", "AB", built=("gloo",)),
    "Gloo does not work on xpu": host("xpu", "AB", "AB", backend="gloo"),
}

REFUSALS = {
    "rank 0 on a sees no cuda device": host(None, "", device="cuda"),
    "3 ranks but 2 accelerators": host("cuda", "AB", "AB", "AB", device="cuda"),
    "2 ranks but 1 accelerator": host("cuda", "A", "A", backend="nccl"),
    "built without nccl": host("cuda", "AB", "AB", backend="nccl", built=("gloo",)),
    "built without mpi": host(None, "", "", backend="mpi"),
    "nccl does not work on cpu": host("cuda", "AB", "AB", device="cpu", backend="nccl"),
    "no cuda:2, only 2 visible": host("cuda", "AB", device="cuda:2"),
    "two ranks on a ask for cuda:0": host("cuda", "AB", "AB", device="cuda:0"),
    "but rank 1 for device=cpu": host("cuda", "AB") + host("cuda", "AB", device="cpu"),
}


@pytest.mark.parametrize("name", MACHINES)
def test_each_machine_gets_its_devices_and_backend(name):
    seats, devices, backend = MACHINES[name]
    choice = choose(seats)
    assert (choice.devices, choice.backend, choice.notice) == (devices.split(), backend, None)


@pytest.mark.parametrize("reason", SHORTAGES)
def test_a_shortage_anywhere_puts_all_ranks_on_the_cpu(reason):
    choice = choose(SHORTAGES[reason])
    assert (set(choice.devices), choice.backend) == ({"cpu"}, "gloo")
    assert reason in choice.notice


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_request_that_cannot_be_met_is_refused(reason):
    with pytest.raises(UsageError, match=reason):
        choose(REFUSALS[reason])


def test_the_environment_overrides_the_arguments():
    env = {"TORCHCREW_DEVICE": "CPU", "TORCHCREW_BACKEND": "gloo"}
    assert read_request(env, "cuda", "nccl") == DeviceRequest("cpu", "gloo")
    assert read_request({"TORCHCREW_DEVICE": ""}, "cuda:1", "auto") == DeviceRequest("cuda:1", None)


@pytest.mark.parametrize("value", ["gpu", "cuda:x", "cuda:-1", "cpu:glue"])
@pytest.mark.parametrize("name", ["TORCHCREW_DEVICE", "TORCHCREW_BACKEND"])
def test_unknown_overrides_are_named(name, value):
    with pytest.raises(UsageError, match=f'{name}="{value}" is not a'):
        read_request({name: value})
