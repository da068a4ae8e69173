"""A quick, fixed part of the differential test. `make test-differential` runs 2,000 seeds."""

from dataclasses import replace

import pytest

from tests.differential import comparison
from tests.differential.compositions import CHOICES, Composition, Leg, compose

QUICK = [compose(seed) for seed in (*range(4), 33, 239, 1658)]


def _on(*legs, seed=1, **choices):
    return Composition(seed, tuple(Leg(*leg) for leg in legs), **choices)


# The smallest form of each fault that the generator has found.
FOUND = [
    _on((2, "ddp"), loss="sum"),
    _on((2, "ddp"), blocks="batchnorm", extra="gradient_penalty", rest=1),
    _on(
        (2, "ddp"),
        blocks="batchnorm",
        checkpointing="each_block",
        extra="stashed",
        rest=1,
        ahead="copies",
    ),
    _on((2, "ddp"), full_steps=0, rest=1),
    _on((2, "ddp", 2), (2, "ddp"), scheduler="each_pass"),
    _on((2, "ddp", 1), (2, "ddp"), ahead="copies", scheduler="each_pass"),
    _on((2, "ddp_by_group"), branch="unused", output="object"),
    _on((2, "ddp_by_group"), branch="unused_output", output="dataclass"),
    _on((2, "ddp_by_group"), branch="unused", extra="weight_penalty"),
    _on((2, "ddp_by_group"), branch="experts", checkpointing="reentrant"),
    _on((3, "ddp_by_group", 2), (3, "ddp_by_group"), ema="copy"),
    _on((2, "fsdp"), branch="experts", extra="gradient_penalty"),
    _on((2, "ddp"), extra="separate_penalty", batch=2, rest=3),
    _on((2, "fsdp"), extra="separate_penalty", batch=2, rest=3),
    _on((3, "fsdp"), seed=69, extra="separate_penalty", branch="rare", checkpointing="all_blocks"),
    _on((2, "fsdp"), blocks="batchnorm", branch="experts", call="method"),
    _on((2, "ddp"), loss="sum", order="stream", batch=2, rest=2),
    _on(
        (2, "ddp"),
        seed=488,
        loss="token_sum",
        order="stream",
        batch=2,
        full_steps=1,
        rest=2,
        accumulation=3,
    ),
    _on((3, "ddp"), seed=343, loss="token_mean", order="stream", full_steps=1, rest=1),
    _on((2, "fsdp"), blocks="batchnorm", frozen="block", checkpointing="each_block", call="method"),
    _on(
        (2, "fsdp"),
        blocks="transformer",
        call="method",
        extra="stashed",
        order="batch_sampler",
        batch=3,
    ),
    # What the first leaves in its prefetcher must not be taken for a batch of the second.
    _on((2, "ddp", 2), (2, "ddp"), rest=1, ahead="three"),
    _on((2, "ddp"), loss="contrastive", ahead="copies"),
]


@pytest.mark.timeout(600)
def test_compositions_train_as_in_one_plain_process():
    faults = comparison.faults_of(QUICK + FOUND)
    assert not faults, "\n".join(comparison.report(c, fault) for c, fault in faults.items())


def test_a_difference_from_one_process_is_a_failure(monkeypatch):
    in_one_process = comparison.in_one_process
    monkeypatch.setattr(
        comparison, "in_one_process", lambda c: in_one_process(replace(c, optimizer="momentum"))
    )
    (fault,) = comparison.faults_of([Composition(1)]).values()
    assert fault.startswith("weights: stem.weight: ")


def test_a_refusal_is_a_failure_and_the_other_compositions_still_run():
    refused = _on((2, "ddp"), loss="contrastive", rest=1)
    faults = comparison.faults_of([refused, Composition(1)])
    assert list(faults) == [refused] and "drop_last" in faults[refused]


def test_the_seeds_give_distinct_compositions_with_every_choice():
    compositions = [compose(seed) for seed in range(2000)]
    assert len(set(map(str, compositions))) == 2000
    for name, choices in CHOICES.items():
        assert {getattr(c, name) for c in compositions} == set(choices)
