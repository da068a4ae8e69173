"""Saves at a failure under NCCL, where a rank's stream waits for the one that has failed."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torchcrew as tc
from tests.checkpoint.crashes import Case, Fault, check_faults, crash, safe_step, train
from tests.checkpoint.test_torn import FINGERPRINTED, check_changes
from tests.gpu.ranks import on_gpus
from tests.support.commands import wait_for
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_resume_after_a_fault_is_exact(strategy, tmp_path):
    points = "evaluation", "forward", "backward", "after_step"
    check_faults(Case(2, strategy), 0, tmp_path, on_gpus, points)


def test_a_replica_saves_for_a_killed_rank(tmp_path):
    case = Case(2, point="forward", rank=0, step=3, kill=True)
    assert safe_step(crash(case, tmp_path, on_gpus)) == 3
    assert [restored for restored, _ in on_gpus(2, train, case.sound, tmp_path)] == [3, 3]


def test_only_the_state_of_the_call_is_saved(tmp_path):
    check_changes(FINGERPRINTED, tmp_path)  # A single rank has no NCCL to check for.


def _objects():
    model = torch.nn.Sequential(torch.nn.Linear(96, 96), torch.nn.BatchNorm1d(96))
    model = tc.wrap_model(model.to(tc.get_device()))
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.GradScaler()
    history = tc.History()
    loss = model(torch.randn(4, 96).to(tc.get_device())).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    history.update({"loss": loss})
    return {"model": model, "optimizer": optimizer, "scaler": scaler, "history": history}


def _call_behind_a_busy_gpu(directory):
    from tests.gpu import device

    checkpointer = tc.Checkpointer(directory, **_objects())
    checkpointer.autosave(1)
    torch.cuda.synchronize()
    device.run_ahead()
    torch.cuda.set_sync_debug_mode("error")
    device.keep_busy(3)
    checkpointer.autosave(2)
    return torch.cuda.current_stream().query(), checkpointer._crash._records[-1].obstacle


def test_a_call_does_not_wait_for_the_gpu(tmp_path):
    assert on_gpus(2, _call_behind_a_busy_gpu, tmp_path) == [(False, "")] * 2


def _break_the_gpu(directory):
    from tests.gpu import device

    checkpointer = tc.Checkpointer(directory, **_objects())
    checkpointer.save(1)
    checkpointer.autosave(2)
    torch.cuda.synchronize()
    device.fail_an_assertion()
    torch.cuda.synchronize()
    raise Fault


def test_nothing_is_read_from_a_gpu_that_has_failed(tmp_path):
    with pytest.raises(tc.RunFailed, match="device-side assert") as caught:
        on_ranks(1, _break_the_gpu, tmp_path)
    assert safe_step(str(caught.value)) == 1
    assert str(caught.value).endswith("the device had failed or was stuck.")


def _step_behind_an_aborted_collective(directory):
    objects = _objects()
    checkpointer = tc.Checkpointer(directory, **objects)
    checkpointer.save(1)
    checkpointer.autosave(1)
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # Abort, and let the process live on.
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "10"
    group, gradient = (
        dist.new_group(timeout=timedelta(seconds=3)),
        objects["model"].module[0].weight.grad,
    )
    dist.all_reduce(gradient, group=group)
    if tc.get_rank() == 1:
        wait_for((directory / "stepped").exists, "rank 0's step")
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(gradient, group=group)
    objects["optimizer"].step()
    checkpointer.autosave(2)
    torch.cuda.synchronize()
    (directory / "stepped").touch()
    time.sleep(60)


def test_a_step_on_the_gradients_of_an_aborted_collective_is_not_saved(tmp_path):
    with pytest.raises(tc.RunFailed) as caught:
        on_gpus(2, _step_behind_an_aborted_collective, tmp_path)
    assert safe_step(str(caught.value)) == 1
    assert str(caught.value).endswith("a collective had failed before the call."), caught.value
