"""The caller's global random generators, which go to the ranks with a call and come back.

This imports neither torch nor NumPy. A generator that the caller has not loaded is left out.
"""

import random
import sys
from typing import Any

# torch starts from a seed of 64 random bits, and people choose smaller ones.
_LARGEST_CHOSEN_SEED = 2**44


def for_ranks() -> tuple[dict[str, Any], set[str]]:
    """The generators' states, and which of them have been seeded.

    The others move on by one number, so that no two calls start from the same state.
    """
    states, seeded = read(), set()
    if torch := sys.modules.get("torch"):
        if torch.initial_seed() < _LARGEST_CHOSEN_SEED:
            seeded.add("torch")
        else:
            torch.rand(1, device="cpu")
    if "numpy" in states:
        numpy = sys.modules["numpy.random"]
        if getattr(numpy.get_bit_generator(), "seed_seq", "unknown") is None:
            seeded.add("numpy")
        else:
            numpy.random()
    if seeded:  # Python's does not tell.
        seeded.add("python")
    else:
        random.random()
    return states, seeded


def read() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate()}
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(numpy.get_bit_generator(), numpy.MT19937):
        name, key, *rest = numpy.get_state()
        states["numpy"] = name, key.tolist(), *rest
    if torch := sys.modules.get("torch"):
        states["torch"] = bytes(torch.get_rng_state().tolist())
    return states


def write(states: dict[str, Any]) -> None:
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        sys.modules["numpy.random"].set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
