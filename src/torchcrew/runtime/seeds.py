"""Seeding every random generator that a training script uses."""

import hashlib
import operator
import random

import numpy
import torch

from torchcrew.errors import UsageError
from torchcrew.runtime.identity import get_rank


def seed_everything(seed: int, *, per_rank: bool = False) -> None:
    """Seed Python, NumPy and torch, on every device.

    All ranks get the same streams, so that their initial weights and data splits agree. With
    `per_rank`, each gets its own, for noise and dropout; rank 0 keeps that of a lone process.
    """
    seed = check_seed(seed)
    if per_rank and (rank := get_rank()):
        # With seed + rank, runs with neighbouring seeds would share most of their streams.
        seed = int.from_bytes(hashlib.sha256(f"{seed}/{rank}".encode()).digest()[:8], "little")
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def check_seed(seed: int) -> int:
    """The seed as a plain int, or an error."""
    try:
        if not isinstance(seed, bool) and 0 <= operator.index(seed) < 2**64:
            return operator.index(seed)
    except TypeError:
        pass
    raise UsageError(f"seed={seed!r} must be a whole number from 0 to 2**64 - 1")
