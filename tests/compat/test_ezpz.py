import time

import pytest
import torch

import torchcrew as tc
from tests.runtime.bare import by_srun, in_processes
from torchcrew.compat import ezpz


def script(directory, options):
    rank = ezpz.setup_torch(seed=42)
    assert rank == ezpz.get_rank() == ezpz.get_local_rank() < ezpz.get_world_size()
    device = ezpz.get_torch_device()
    model = ezpz.wrap_model(torch.nn.Linear(8, 2).to(device), **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    history = ezpz.History(directory)
    batch = torch.randn(4, 8).to(device)
    losses, lines = [], []
    for i in range(8):
        t0 = time.perf_counter()
        loss = model(batch).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ezpz.synchronize()
        lines.append(history.update({"iter": i, "loss": loss, "dt": time.perf_counter() - t0}))
        losses.append(loss.item())
    ezpz.barrier()
    if rank == 0:
        history.finalize()
    ezpz.cleanup()
    return losses, lines


@pytest.mark.parametrize("options", [{}, {"use_fsdp": True, "dtype": "bf16"}])
def test_a_script_trains_and_reports_from_rank_zero_alone(options, tmp_path):
    (first, lines), (second, same_lines) = in_processes(by_srun(2), script, tmp_path, options)
    assert first != second  # Each rank drew its own batch.
    assert lines == same_lines and all(isinstance(line, str) and "loss" in line for line in lines)
    means = list(tc.History.load(tmp_path)["loss"].values())
    assert means == pytest.approx([(a + b) / 2 for a, b in zip(first, second, strict=True)])
    assert means[-1] < means[0]
    assert list(tmp_path.glob("*.html"))


def test_the_same_script_runs_alone_with_no_directory():
    ((losses, lines),) = in_processes([{}], script, None, {})
    assert losses[-1] < losses[0]
    assert len(lines) == 8


def test_a_history_with_nothing_in_it_writes_nothing(tmp_path):
    assert ezpz.History(tmp_path / "run").finalize() is None
    assert not list(tmp_path.iterdir())


def test_a_restore_takes_the_state_of_its_history_for_no_setting(tmp_path, capsys):
    for step in (1, 2):
        saver = tc.Checkpointer(tmp_path, history=(history := ezpz.History()))
        assert saver.restore() == step - 1
        history.update({"loss": 1.0})
        saver.save(step)
    assert "WARNING" not in capsys.readouterr().err
