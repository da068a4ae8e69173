"""The global random generators of Python, NumPy and torch: their seeds and their state."""

import hashlib
import operator
import random
from typing import Any

import numpy as np
import torch

from torchcrew.errors import UsageError
from torchcrew.runtime.identity import get_rank
from torchcrew.runtime.rank_streams import common_streams, read_streams, set_torch_states


def seed_everything(seed: int, *, per_rank: bool = False) -> None:
    """Seed Python, NumPy and torch, on every device.

    All ranks get the same streams, so that their initial weights and data splits agree. Each
    draws its own noise in a pass over a sharded loader and in a wrapped model's forward. With
    `per_rank` it does so everywhere, and rank 0 keeps the seed of a lone process.
    """
    seed = check_seed(seed)
    if per_rank and (rank := get_rank()):
        # With seed + rank, runs with neighbouring seeds would share most of their streams.
        seed = int.from_bytes(hashlib.sha256(f"{seed}/{rank}".encode()).digest()[:8], "little")
    with common_streams() as streams:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        streams.own = None


def check_seed(seed: int) -> int:
    """The seed as a plain int, or an error."""
    try:
        if not isinstance(seed, bool) and 0 <= operator.index(seed) < 2**64:
            return operator.index(seed)
    except TypeError:
        pass
    raise UsageError(f"seed={seed!r} must be a whole number from 0 to 2**64 - 1")


def get_random_state() -> dict[str, Any]:
    """The state of this rank's generators, its device's included, in plain values and arrays.

    "python", "numpy" and "torch" are the common streams, also in a pass over a sharded loader.
    """
    return {"python": random.getstate(), **read_streams()}


def set_random_state(state: dict[str, Any]) -> None:
    """Restore what `get_random_state` returned. Only the common streams must be there."""
    with common_streams() as streams:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        set_torch_states(state["torch"])
        streams.own, streams.watch = state.get("own"), state.get("watch", streams.watch)
