"""Starting ranks on GPUs, and the example from its first line to its last."""

import json
import os

import pytest
import torch

import torchcrew as tc
from tests.checks.reports import Report
from tests.examples.running import EXAMPLES, values
from tests.gpu.ranks import on_gpus


def test_a_rank_is_a_fork_with_a_context_on_its_own_gpu_alone():
    def run():
        import psutil

        tc.all_reduce(torch.ones(1, device=tc.get_device()))
        tc.all_gather({"x": torch.ones(1, device=tc.get_device())})
        gpus = range(torch.cuda.device_count())
        is_fork = psutil.Process().cmdline() == psutil.Process(os.getppid()).cmdline()
        return is_fork, [gpu for gpu in gpus if torch._C._cuda_hasPrimaryContext(gpu)]

    assert on_gpus(2, run) == [(True, [rank % torch.cuda.device_count()]) for rank in range(2)]


@pytest.mark.several_gpus
def test_by_default_there_is_a_rank_for_each_gpu(work):
    work.write(
        "x.py",
        """
        import torchcrew as tc
        from tests.gpu import device

        tc.setup()
        device.assert_cuda_and_nccl(tc.get_device())
        tc.log(tc.all_gather(tc.get_device().index))
        """,
    )
    assert json.loads(work.run("launch", "x.py").stdout) == [*range(torch.cuda.device_count())]


def test_ranks_share_a_gpu_over_nccl_only_with_an_nccl_hostid_each(warm):
    warm.write(
        "x.py",
        """
        import torch
        import torchcrew as tc
        from tests.gpu import device

        tc.setup(device="cuda")
        device.assert_cuda_and_nccl(tc.get_device())
        tc.log(tc.all_reduce(torch.ones(1, device=tc.get_device())))
        """,
    )
    warm.write("plain.py", "from tests.gpu import device; device.join(device_id=device.own_gpu())")
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    assert warm.run("run", "x.py", env=one_gpu).stdout == "tensor([2.], device='cuda:0')\n"

    unshared = {"env": {**one_gpu, "SHARE_GPUS": 0}, "status": 1}
    assert "2 ranks but 1 accelerator" in warm.run("run", "x.py", **unshared).stderr
    assert "invalid usage" in warm.run("run", "plain.py", **unshared).stderr


def test_the_test_command_trains_over_nccl(work):
    report = Report(work.run("test", "-n", 2, "--json"))
    report.expect("all-reduce", "ok", "on cuda with nccl")
    assert report["passed"]


def test_the_digits_example_reaches_95_percent(warm):
    warm.write(
        "x.py",
        f"""
        import runpy

        import torchcrew as tc
        from tests.gpu import device

        runpy.run_path({str(EXAMPLES / "digits.py")!r}, run_name="__main__")
        device.assert_cuda_and_nccl(tc.get_device())
        """,
    )
    assert "Held-out accuracy" in warm.run("run", "x.py", timeout=170).stdout
    assert values(warm.folder / "runs/digits", "val/accuracy")[-1] >= 0.95
