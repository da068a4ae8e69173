"""Checks of what the ranks did together: the sum, the training, and each host's speed."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from torchcrew.checks.check import Check, Verdict, combine, fail, ok, skip, warn
from torchcrew.checks.facts import RankFacts
from torchcrew.text import counted, grouped, rank_list

_ROUNDING = 1e-4  # Different processors may round the optimizer's arithmetic differently.
_SLOW_COMPUTE = 1.5
_SLOW_LINK = 3.0  # Transfers vary more, and hosts on one switch are closer than the rest.
_SUSPECT_HARDWARE = (
    "Run it again on other hosts, and with TORCHCREW_DEVICE=cpu, to tell a faulty host or "
    "device from a faulty installation"
)


def checks(ranks: Sequence[RankFacts], *, name_hosts: bool) -> list[Check]:
    """All the checks of torchcrew test."""
    verdicts = {
        "devices": devices(ranks),
        "all-reduce": all_reduce(ranks),
        "loss": loss(ranks),
        "weights": weights(ranks),
        "speed": speed(ranks),
        "slow-hosts": slow_hosts(ranks),
    }
    return [combine(name, found, name_hosts=name_hosts) for name, found in verdicts.items()]


def devices(ranks: Sequence[RankFacts]) -> Iterator[Verdict]:
    if ranks[0].cpu_fallback:
        remedy = "To test accelerators, use two or more, with one rank for each"
        yield warn(ranks[0].cpu_fallback, remedy)
    for own in grouped(ranks, lambda rank: rank.host):
        places = ", ".join(dict.fromkeys(rank.device for rank in own))
        cards = ", ".join(dict.fromkeys(rank.device_name for rank in own))
        message = f"{rank_list(rank.rank for rank in own)} on {places}"
        yield ok(f"{message} ({cards})" if cards else message, host=own[0].host)


def all_reduce(ranks: Sequence[RankFacts]) -> Iterator[Verdict]:
    for rank in ranks:
        if rank.wrong_sum:
            yield fail(f"the sum was {rank.wrong_sum}", _SUSPECT_HARDWARE, rank.host)
    hosts, first = counted(len({rank.host for rank in ranks}), "host"), ranks[0]
    kind = first.device.partition(":")[0]
    yield ok(f"{len(ranks)} ranks on {hosts} agree, on {kind} with {first.backend}")


def figures(ranks: Sequence[RankFacts]) -> dict[str, float]:
    return {
        "first_loss": statistics.fmean(rank.first_loss for rank in ranks),
        "last_loss": statistics.fmean(rank.last_loss for rank in ranks),
        "latency_seconds": statistics.median(rank.latency_seconds for rank in ranks),
        "bytes_per_second": statistics.median(rank.bytes_per_second for rank in ranks),
    }


def loss(ranks: Sequence[RankFacts]) -> Iterator[Verdict]:
    first, last = (figures(ranks)[name] for name in ("first_loss", "last_loss"))
    if last < first / 2:
        yield ok(f"fell from {first:.3f} to {last:.3f}")
    else:
        remedy = "Run torchcrew doctor, and try TORCHCREW_DEVICE=cpu to rule out the device"
        yield fail(f"went from {first:.3f} to {last:.3f}, and should halve", remedy)


def weights(ranks: Sequence[RankFacts]) -> Iterator[Verdict]:
    differing = (rank for rank in ranks if not rank.weight_gap <= _ROUNDING)  # NaN too.
    for own in grouped(differing, lambda rank: rank.host):
        who, gap = rank_list(rank.rank for rank in own), max(rank.weight_gap for rank in own)
        message = f"those of {who} differ from rank 0's, by up to {gap:.2g}"
        yield fail(message, _SUSPECT_HARDWARE, own[0].host)
    yield ok(f"the same on all {len(ranks)} ranks")


def speed(ranks: Sequence[RankFacts]) -> Iterator[Verdict]:
    found = figures(ranks)
    latency, bandwidth = found["latency_seconds"] * 1e3, _rate(found["bytes_per_second"])
    yield ok(f"all-reduce latency {latency:.3g} ms, bandwidth {bandwidth}")


def slow_hosts(ranks: Sequence[RankFacts]) -> Iterator[Verdict]:
    by_host = {own[0].host: own for own in grouped(ranks, lambda rank: rank.host)}
    if len(by_host) == 1:
        yield skip("one host has no other to be compared with")
        return
    # Every step waits for a host's slowest rank.
    slowest = {host: max(own, key=lambda r: r.compute_seconds) for host, own in by_host.items()}
    seconds = {host: rank.compute_seconds for host, rank in slowest.items()}
    for host, ratio in _slower_than_median(seconds, _SLOW_COMPUTE):
        rank = slowest[host]
        yield warn(
            f"rank {rank.rank} on {rank.device} computes {ratio:.1f} times as slowly as other "
            "hosts, and every step waits for it",
            "Look there for another user's processes, too few CPUs or a throttled device, or leave "
            "the host out (Slurm: --exclude)",
            host,
        )
    # A slow host has two slow links, and each of its neighbours only one.
    best = {host: max(own[0].link_bytes_per_second.values()) for host, own in by_host.items()}
    for host, ratio in _slower_than_median(
        {host: 1 / rate for host, rate in best.items()}, _SLOW_LINK
    ):
        yield warn(
            f"its network carries {_rate(best[host])}, {ratio:.1f} times less than other hosts'",
            "Check that host's link and its speed (ethtool, ibstat), or name a faster --iface",
            host,
        )
    spread = max(seconds.values()) / min(seconds.values())
    rates = [rate for rank in ranks for rate in rank.link_bytes_per_second.values()]
    message = f"none: compute times are within {spread:.2f} times; slowest link {_rate(min(rates))}"
    yield ok(message)


def _slower_than_median(seconds: Mapping[str, float], factor: float) -> Iterator[tuple[str, float]]:
    usual = statistics.median_low(seconds.values())  # Of two hosts, the faster.
    return ((host, own / usual) for host, own in seconds.items() if own > factor * usual)


def _rate(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.1f} GB/s"
    return f"{bytes_per_second / 1e6:.0f} MB/s"
