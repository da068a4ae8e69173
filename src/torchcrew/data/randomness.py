"""Random streams that depend on a seed alone, and not on what else the script has drawn."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# For each kind of generator: how to read its state, to write it, and to make one from a seed.
_Kind = tuple[Callable[[Any], Any], Callable[[Any, Any], object], Callable[[Any, int], Any]]
_PYTHON: _Kind = (
    lambda g: g.getstate(),
    lambda g, state: g.setstate(state),
    lambda g, seed: random.Random(seed).getstate(),
)
_NUMPY: _Kind = (
    lambda g: _with_listed_key(g.get_state(legacy=False)),
    lambda g, state: g.set_state(state),
    lambda g, seed: np.random.RandomState(seed % 2**32).get_state(legacy=False),
)
_TORCH: _Kind = (
    lambda g: g.get_state(),
    lambda g, state: g.set_state(state),
    lambda g, seed: torch.Generator(g.device).manual_seed(seed).get_state(),
)
_KINDS: dict[type, _Kind] = {
    random.Random: _PYTHON,
    np.random.RandomState: _NUMPY,
    torch.Generator: _TORCH,
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
        lambda g, seed: type(g.bit_generator)(seed).state,
    ),
}


def _with_listed_key(state: dict[str, Any]) -> dict[str, Any]:
    """NumPy sets its state from a list in a twentieth of the time that an array takes."""
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def derive(*parts: object) -> int:
    """A seed that is unrelated to the seed of any other `parts`."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _generators_of(owner: object) -> dict[str, Any]:
    attributes = getattr(owner, "__dict__", {})
    return {name: value for name, value in attributes.items() if type(value) in _KINDS}


def get_generator_states(owner: object) -> dict[str, Any]:
    """The states of the generators among an object's attributes, by name."""
    return {name: _KINDS[type(each)][0](each) for name, each in _generators_of(owner).items()}


def set_generator_states(owner: object, states: dict[str, Any]) -> None:
    for name, generator in _generators_of(owner).items():
        if name in states:
            _KINDS[type(generator)][1](generator, states[name])


def seed_generators(owner: object, seed: int) -> None:
    for name, generator in _generators_of(owner).items():
        _, write, make = _KINDS[type(generator)]
        write(generator, make(generator, derive(seed, name)))


class PrivateRandomness:
    """Stand-in states for the global generators, and for those that `owners` hold."""

    def __init__(self, seed: int, owners: Iterable[object] = ()) -> None:
        found = {random: _PYTHON, np.random: _NUMPY, torch.default_generator: _TORCH}
        for owner in owners:
            found |= {each: _KINDS[type(each)] for each in _generators_of(owner).values()}
        self._generators = list(found.items())
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        self._states = [
            make(generator, derive(seed, number))
            for number, (generator, (_, _, make)) in enumerate(self._generators)
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for number, (generator, (read, write, _)) in enumerate(self._generators):
            state = read(generator)
            write(generator, self._states[number])
            self._states[number] = state


class SeededLoading:
    """Loads a batch under a seed of its own, as a worker does, and leaves the script's streams."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)
        self.draws = False  # Whether loading has been seen to draw a number.

    def load(self, batches: Iterator[Any], seed: int) -> Any:
        python, numpy = random.getstate(), get_bit_generator()
        state = torch.default_generator.get_state()
        set_bit_generator(self._bits)
        try:
            seed_globals(seed)
            batch = next(batches)
            if not self.draws:
                after = _next_numbers()
                seed_globals(seed)
                self.draws = after != _next_numbers()
            return batch
        finally:
            random.setstate(python)
            set_bit_generator(numpy)
            torch.default_generator.set_state(state)


def _next_numbers() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), device="cpu").item()


@dataclass
class SeededIndices:
    """A batch's indices, which seed a loader's worker as it unpickles them to plain `indices`.

    A batch's noise then depends on its place in the run, not on what the worker loaded before,
    which is what lets a pass resume in the middle. Wrapping the dataset instead would change
    what `get_worker_info().dataset` is.
    """

    seed: int
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self.seed, self.indices)


def _seed_and_return(seed: int, indices: Any) -> Any:
    seed_globals(seed)
    return indices
