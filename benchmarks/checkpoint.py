"""How long a save holds training up, and how much memory saving and restoring take.

For the time, two CPU ranks save an FSDP model with its AdamW state into the temporary directory,
blocking and in the background in turn. The medians of the time inside `save` on rank 0 are
compared. That leaves out the processor time that the writing thread takes from CPU training.

For the memory, four ranks hold a quarter each of a model, and of one ten times as large. The
figure is a rank's shard plus the most that its resident size grows during the call, on the rank
where that is highest, as a part of the whole model. It needs Linux.
"""

import ctypes
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch
from torch import nn

import torchcrew as tc

LAYER_MB = 4


def _sharded(layers: int) -> nn.Module:
    with torch.device("meta"):
        net = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
    model = tc.wrap_model(net, strategy="fsdp").to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.constant_(parameter, 1e-3)
    return model


def _finish_writing(checkpointer: tc.Checkpointer) -> None:
    checkpointer.restore()  # Any call waits for the background, and this one writes nothing.


def _median_saves(directory: str, layers: int, rounds: int) -> list[float]:
    model = _sharded(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 1024)).sum().backward()
    optimizer.step()
    checkpointer = tc.Checkpointer(directory, keep=1, model=model, optimizer=optimizer)
    samples: list[list[float]] = [[], []]
    for step in range(2 * rounds + 2):
        tc.barrier()
        start = perf_counter()
        checkpointer.save(step, blocking=step % 2 == 0)
        samples[step % 2].append(perf_counter() - start)
        if step % 2:
            _finish_writing(checkpointer)
    return [statistics.median(seconds[1:]) for seconds in samples]


def _status_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _growth_mb(action: Callable[[], object]) -> float:
    ctypes.CDLL(None).malloc_trim(0)  # Or reusing freed memory would not show.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_mb("VmRSS")
    action()
    return _status_mb("VmHWM") - before


def peak_parts(directory: str, layers: int) -> list[float]:
    """The most that any rank holds in a save, a background save and a restore, over the model."""
    warm = tc.Checkpointer(f"{directory}/warm", model=_sharded(1))
    warm.save(1)  # So that the code which a first call loads is not counted.
    warm.restore()
    checkpointer = tc.Checkpointer(f"{directory}/run", keep=1, model=_sharded(layers))

    def in_background() -> None:
        checkpointer.save(2, blocking=False)
        _finish_writing(checkpointer)

    actions = lambda: checkpointer.save(1), in_background, checkpointer.restore
    growths = tc.all_reduce([_growth_mb(action) for action in actions], "max")
    return [1 / tc.get_world_size() + growth / (layers * LAYER_MB) for growth in growths]


def _time_table(quick: bool) -> str:
    lines = ["| checkpoint | blocking | background | ratio |", "|---|---|---|---|"]
    for layers in (2,) if quick else (4, 40):
        with tempfile.TemporaryDirectory() as directory:
            run = tc.parallelize(2, backend="gloo")(_median_saves)
            blocking, background = run(directory, layers, 1 if quick else 7)
        lines.append(
            f"| {3 * layers * LAYER_MB} MB | {blocking * 1e3:.0f} ms | {background * 1e3:.0f} ms "
            f"| {background / blocking:.2f} |"
        )
    return "\n".join(lines)


def _memory_table(quick: bool) -> str:
    lines = ["| model | save | background save | restore |", "|---|---|---|---|"]
    for layers in (8,) if quick else (16, 160):
        with tempfile.TemporaryDirectory() as directory:
            parts = tc.parallelize(4, backend="gloo")(peak_parts)(directory, layers)
        cells = " | ".join(f"{part:.0%}" for part in parts)
        lines.append(f"| {layers * LAYER_MB} MB | {cells} |")
    return "\n".join(lines)


def measure(quick: bool = False) -> str:
    tables = (_time_table, _memory_table) if sys.platform == "linux" else (_time_table,)
    return "\n\n".join(table(quick) for table in tables)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
