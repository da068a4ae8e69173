"""The global random generators of Python, NumPy and torch: their seeds and their state."""

import hashlib
import operator
import random
from typing import Any

import numpy as np
import torch

from torchcrew.errors import UsageError
from torchcrew.runtime.devices import get_device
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
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def check_seed(seed: int) -> int:
    """The seed as a plain int, or an error."""
    try:
        if not isinstance(seed, bool) and 0 <= operator.index(seed) < 2**64:
            return operator.index(seed)
    except TypeError:
        pass
    raise UsageError(f"seed={seed!r} must be a whole number from 0 to 2**64 - 1")


def get_random_state() -> dict[str, Any]:
    """The state of this rank's generators, its device's included, in plain values and arrays."""
    device = get_device()
    generators = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        generators[device.type] = torch.get_device_module(device.type).get_rng_state(device)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": {kind: state.numpy().tobytes() for kind, state in generators.items()},
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Restore what `get_random_state` returned. Another type of device's state is ignored."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    device = get_device()
    for kind, content in state["torch"].items():
        tensor = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        if kind == "cpu":
            torch.set_rng_state(tensor)
        elif kind == device.type:
            torch.get_device_module(kind).set_rng_state(tensor, device)
