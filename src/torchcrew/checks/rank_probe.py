"""The program that all ranks run together: an all-reduce for doctor, and training for test."""

import os
import signal
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from torchcrew.checks import facts
from torchcrew.checks.facts import RankFacts
from torchcrew.cluster.device_choice import choose, read_request
from torchcrew.models.wrap import wrap_model
from torchcrew.runtime import devices, groups, identity, lifecycle
from torchcrew.runtime.collectives import all_gather, barrier, broadcast
from torchcrew.system.resources import affinity

_LONGEST_SECONDS = 600
_STEPS, _BATCH, _FEATURES, _CLASSES = 60, 64, 16, 4
_CPU_BYTES, _ACCELERATOR_BYTES = 8 << 20, 128 << 20


def main() -> None:
    """Print this rank's facts. The argument is "reduce" or "train"."""
    signal.alarm(_LONGEST_SECONDS)  # For a wait that the stall timeout cannot see.
    found = RankFacts(rank=identity.get_rank(), node_rank=identity.get_node_rank(), cpus=affinity())
    if identity.is_distributed():  # If not, the client asks again with two ranks.
        lifecycle.setup(seed=0)
        device = devices.get_device()
        _reduce(found, device)
        if sys.argv[1] == "train":
            found.cpu_fallback = _cpu_fallback()
            _train(found, device)
            _measure(found, device)
        barrier()
    facts.send(found)


def _reduce(found: RankFacts, device: torch.device) -> None:
    found.device, found.backend = str(device), groups.backends()[device.type]
    if device.type != "cpu":
        found.device_name = torch.get_device_module(device).get_device_name(device)
    size = identity.get_world_size()
    for place in dict.fromkeys((device, torch.device("cpu"))):  # Each has a backend of its own.
        # Long enough for torch to share the work among threads, which a bad fork would not survive.
        values = torch.full((1 << 17,), found.rank + 1, device=place)
        dist.all_reduce(values)
        if len(wrong := values[values != size * (size + 1) // 2]):
            found.wrong_sum = f"{int(wrong[0])} on {place}, not {size * (size + 1) // 2}"


def _cpu_fallback() -> str:
    """The reason that `setup` had for leaving the accelerators unused."""
    return choose(all_gather(devices.visible_devices(read_request(os.environ)))).notice or ""


def _train(found: RankFacts, device: torch.device) -> None:
    """Learn a fixed linear rule. Ranks have their own data, so only communication aligns them."""
    os.environ["TORCHCREW_CHECKS"] = "0"  # A drift is to be measured, and not to end the probe.
    rule = torch.randn(_FEATURES, _CLASSES)
    layers = torch.nn.Linear(_FEATURES, 64), torch.nn.ReLU(), torch.nn.Linear(64, _CLASSES)
    model = wrap_model(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    stream, losses = torch.Generator().manual_seed(1 + found.rank), []
    for _ in range(_STEPS):
        inputs = torch.randn(_BATCH, _FEATURES, generator=stream)
        labels = (inputs @ rule).argmax(1)
        loss = torch.nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    found.first_loss, found.last_loss = losses[0], statistics.fmean(losses[-10:])
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    found.weight_gap = (weights - broadcast(weights)).abs().max().item()


def _measure(found: RankFacts, device: torch.device) -> None:
    size = _CPU_BYTES if device.type == "cpu" else _ACCELERATOR_BYTES
    small, large = torch.zeros(1, device=device), torch.zeros(size // 4, device=device)
    found.latency_seconds = _median_seconds(lambda: dist.all_reduce(small), 30)
    found.bytes_per_second = size / _median_seconds(lambda: dist.all_reduce(large), 5)
    if int(os.environ["GROUP_WORLD_SIZE"]) > 1:  # These figures only compare hosts.
        found.link_bytes_per_second = _link_speeds(large)
        barrier()
        found.compute_seconds = _compute_seconds(device)


def _link_speeds(payload: torch.Tensor) -> dict[int, float]:
    """The hosts' first ranks form a ring. A collective would only show the pace of the slowest."""
    local_ranks = all_gather(identity.get_local_rank())
    leaders = [rank for rank, local_rank in enumerate(local_ranks) if local_rank == 0]
    hosts, own, speeds = int(os.environ["GROUP_WORLD_SIZE"]), identity.get_rank(), {}
    # Every other link at first, so that the time taken does not grow with the number of hosts.
    for host in sorted(range(hosts if hosts > 2 else hosts - 1), key=lambda index: index % 2):
        following = (host + 1) % hosts
        if own == leaders[host]:
            speeds[following] = _round_trip_speed(payload, leaders[following], first=True)
        elif own == leaders[following]:
            speeds[host] = _round_trip_speed(payload, leaders[host], first=False)
    return speeds


def _round_trip_speed(payload: torch.Tensor, peer: int, *, first: bool) -> float:
    def there_and_back() -> None:
        for transfer in (dist.send, dist.recv) if first else (dist.recv, dist.send):
            transfer(payload, peer)

    return 2 * payload.nbytes / _median_seconds(there_and_back, 3)


def _compute_seconds(device: torch.device) -> float:
    """The same work on every rank, with no communication, so that nobody waits for another."""
    torch.set_num_threads(1)  # Hosts may have different numbers of ranks and of CPUs.
    side = 384 if device.type == "cpu" else 4096
    matrix = torch.randn(side, side, device=device)
    return _median_seconds(lambda: [torch.mm(matrix, matrix) for _ in range(10)], 9)


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        work()
        devices.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])  # The first also waits for peers, and connects to them.
