"""Scripts that start their own NCCL group, or hide GPUs from themselves."""

import pytest

from tests.faults.scripts import report

OWN_GROUP = """
    import copy, sys, torch, torchcrew as tc
    from tests.gpu import device

    gpu = device.join(**({"device_id": device.own_gpu()} if "eager" in sys.argv else {}))
    rank = tc.setup()
    device.assert_cuda_and_nccl(tc.get_device())
    torch.manual_seed(0)
    data, alone = torch.randn(4, 3), torch.nn.Sequential(torch.nn.Linear(3, 2))
    own = copy.deepcopy(alone) if rank == 0 else torch.nn.Sequential(torch.nn.Linear(3, 2))
    model = tc.wrap_model(own, strategy="fsdp")
    assert all(parameter.is_cuda for parameter in model.parameters())
    for each, batch in (model, data[rank::2].to(gpu)), (alone, data):
        each(batch).square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    trained = tc.full_state_dict(model)
    if rank == 0:
        torch.testing.assert_close(trained, dict(alone.state_dict()), atol=1e-4, rtol=0)
        print("equal")
    """
MASKED = """
    import os, torch, torchcrew as tc
    {}
    tc.setup()
    print(tc.get_device(), "of", tc.get_world_size())
    """


@pytest.mark.parametrize("start", ["eager", "lazy"])
def test_fsdp_moves_a_model_from_the_cpu_over_the_scripts_own_group(warm, start):
    warm.write("job.py", OWN_GROUP)
    assert warm.run("run", "job.py", start).stdout == "equal\n"


@pytest.mark.several_gpus
def test_ranks_are_counted_under_the_scripts_own_mask(work):
    work.write("job.py", MASKED.format('os.environ["CUDA_VISIBLE_DEVICES"] = "1"'))
    assert work.run("launch", "job.py", env={"SHARE_GPUS": 0}).stdout == "cuda:0 of 1\n"


def test_a_mask_that_the_text_does_not_show_is_named_in_an_error(warm):
    warm.write("job.py", MASKED.format("os.environ.update(CUDA_VISIBLE_DEVICES=str(0))"))
    env = {"SHARE_GPUS": 0, "CUDA_VISIBLE_DEVICES": None}
    headline = report(warm.run("run", "job.py", env=env, status=1))[0]
    assert "the script sets CUDA_VISIBLE_DEVICES=0, so " in headline
    assert "has 2 ranks but 1 accelerator" in headline


def test_a_plain_script_that_hides_its_own_gpu_is_told_of_the_mask(warm):
    warm.write(
        "job.py",
        """
        import os, torch
        os.environ.update(CUDA_VISIBLE_DEVICES=str(0))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        """,
    )
    lines = report(warm.run("run", "job.py", status=1))
    assert "invalid device ordinal" in lines[0]
    assert any("If the script sets CUDA_VISIBLE_DEVICES" in line for line in lines)
