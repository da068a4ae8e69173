"""Each rank's own random numbers, during a pass over a sharded loader and in a wrapped forward.

Ranks that are seeded alike build the same models and splits from a common stream. Their noise must
differ, as that of the samples of one batch does. So a rank's own stream stands in for the common
one for a while. It is seeded from the state that it replaces, so that seeding, `fork_rng` and
activation checkpointing repeat it. If it was drawn from, the replaced stream then moves on by one
number, which keeps the ranks alike however much each drew.
"""

import ctypes
import functools
import hashlib
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch import nn
from torch.overrides import TorchFunctionMode

from torchcrew.runtime.devices import get_device
from torchcrew.runtime.nested import leaves
from torchcrew.runtime.positions import Position, position_of
from torchcrew.runtime.shares import get_data_split
from torchcrew.torch_private.autograd import untraced
from torchcrew.torch_private.compiled import never_compile_alone, runs_as_one_graph
from torchcrew.torch_private.features import Feature, available
from torchcrew.torch_private.modes import set_mode

TorchStates = dict[str, bytes]  # By the type of device.

_OWN_SEED = 0x7C0E  # The top 16 bits of the seeds given here. Any other seed is the script's.
_BETA = "_sample_dirichlet"  # It gives a number and its complement.
_DRAWS = {_BETA, "rand", "randn", "randint", "normal", "bernoulli", "rand_like", "randn_like"}
_DRAWS |= {"uniform_", "normal_", "bernoulli_", "random_", "exponential_", "_standard_gamma"}
# Watching for choices slows every operation, so it lasts for this many forward passes in training.
# It ends with the following of a new loss, so that compiled blocks are compiled anew only once.
_WATCH_AFTER_WRAP, _WATCH_AFTER_CHOICE = 9, 1000
_MT19937_BYTES = 625 * 4  # Its key and its position.


def get_torch_states() -> TorchStates:
    state = torch.default_generator.get_state()
    states = {"cpu": ctypes.string_at(state.data_ptr(), state.nbytes)}  # Faster than by NumPy.
    if module := _accelerator_of(device := get_device()):
        states[device.type] = module.get_rng_state(device).numpy().tobytes()
    return states


def set_torch_states(states: TorchStates) -> None:
    """Another type of device's state is ignored."""
    for kind, content in states.items():
        state = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        if kind == "cpu":
            torch.default_generator.set_state(state)
        elif kind == (device := get_device()).type:
            _accelerator_of(device).set_rng_state(state, device)


@functools.cache  # Each forward pass asks five times, and reading a device's type is slow.
def _accelerator_of(device: torch.device) -> Any:
    """torch's module for the device, or None for the CPU."""
    return None if device.type == "cpu" else torch.get_device_module(device.type)


def _own_seed(content: bytes) -> int:
    digest = hashlib.sha256(b"%d/%b" % (get_data_split()[0], content)).digest()
    return _OWN_SEED << 48 | int.from_bytes(digest[:6], "little")


def _seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if module := _accelerator_of(device := get_device()):
        module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


def _seeded_by_script() -> bool:
    return torch.default_generator.initial_seed() >> 48 != _OWN_SEED


class _TorchFork:
    """Puts the rank's own streams in torch's generators, and keeps those that they replace."""

    # The latest one's origin, seed and start. In a loop that draws nothing, they stay the same.
    _latest: tuple[object, int, TorchStates] = None, 0, {}

    def __init__(self) -> None:
        self.replaced = get_torch_states()
        origin = get_data_split()[0], get_device(), b"".join(self.replaced.values())
        known, seed, self.start = _TorchFork._latest
        if origin == known:
            _seed_torch(seed)
        else:
            _seed_torch(seed := _own_seed(origin[-1]))
            self.start = get_torch_states()
            _TorchFork._latest = origin, seed, self.start

    def was_used(self) -> bool:
        return get_torch_states() != self.start

    def end(self) -> None:
        was_used = self.was_used()
        set_torch_states(self.replaced)
        if was_used:
            torch.randint(2, (), device="cpu")


class _PassFork:
    """The rank's own streams of torch and NumPy, for as long as any pass is open."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.torch = _TorchFork()
        self.common_bits = get_bit_generator()
        seed = _own_seed(pickle.dumps(self.common_bits.state))
        set_bit_generator(type(self.common_bits)(seed))
        self.numpy_start = _numpy_digest()
        if saved:
            set_torch_states(saved["torch"])
            np.random.set_state(saved["numpy"])
            self.torch.start, self.numpy_start = saved["torch_start"], saved["numpy_start"]

    def end(self) -> None:
        if not _seeded_by_script():
            self.torch.end()
        was_used = _numpy_digest() != self.numpy_start
        set_bit_generator(self.common_bits)
        if was_used:
            np.random.random()

    def was_used(self) -> bool:
        return self.torch.was_used() or _numpy_digest() != self.numpy_start

    def saved(self) -> dict[str, Any]:
        """What a new fork goes on from."""
        return {
            "torch": get_torch_states(),
            "torch_start": self.torch.start,
            "numpy": _numpy_state(),
            "numpy_start": self.numpy_start,
        }


def numpy_mark(bits: Any = None) -> bytes:
    """It changes with each draw from NumPy's generator, and is much faster to read than a state."""
    bits = bits or get_bit_generator()
    if type(bits) is np.random.MT19937:
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    return pickle.dumps(bits.state)


def _numpy_state(bits: Any = None) -> dict[str, Any]:
    """Of the global generator, or of `bits` as they would be there. Callers share the result."""
    mark, (known, state) = numpy_mark(bits), _numpy_states.get(bits is None, (b"", {}))
    if mark != known or state["has_gauss"]:  # That number is used up without a draw.
        if bits is None:
            state = dict(np.random.get_state(legacy=False))
        else:
            state = {**bits.state, "has_gauss": 0, "gauss": 0.0}
        _numpy_states[bits is None] = mark, state
    return state


def _numpy_digest(bits: Any = None) -> bytes:
    return hashlib.sha256(pickle.dumps((bits or get_bit_generator()).state)).digest()


def reseeded(own: dict[str, Any]) -> dict[str, Any]:
    """Streams for this rank in place of another's saved ones. They count as used if those did."""
    seed, kind = _own_seed(b"".join(own["torch"].values())), type(get_bit_generator())
    states = {
        name: torch.Generator(name).manual_seed(seed).get_state().numpy().tobytes()
        for name in get_torch_states()
    }
    theirs, ours = kind(0), kind(seed)
    theirs.state = own["numpy"]
    fresh = own | {"torch": states, "numpy": {**ours.state, "has_gauss": 0, "gauss": 0.0}}
    if own["torch"] == own["torch_start"]:
        fresh["torch_start"] = states
    if _numpy_digest(theirs) == own["numpy_start"]:
        fresh["numpy_start"] = _numpy_digest(ours)
    return fresh


@dataclass
class _Forward:
    """A forward pass that is running, and what must be put back after it."""

    model: nn.Module
    thread: int
    fork: _TorchFork
    numpy_bits: Any
    inputs: Any
    watcher: "_ChoiceWatcher | None" = None
    is_watched: bool = False


@dataclass
class OwnStreams:
    """What a checkpoint keeps of the rank's own streams."""

    own: dict[str, Any] | None = None  # Those of an interrupted pass.
    watch: int = 0  # The forward passes that are still to be watched for choices.


@dataclass
class _Opening:
    """How a pass began."""

    is_whole: bool  # From its first batch.
    took_saved: bool  # It took up the own streams of a checkpoint.


_streams = OwnStreams()
_lock = threading.RLock()  # A prefetcher's thread may begin or end a pass.
_passes: dict[object, _Opening] = {}
_fork: _PassFork | None = None
_forwards: list[_Forward] = []
_numpy_states: dict[bool, tuple[bytes, dict[str, Any]]] = {}  # The latest, each with its mark.
_is_choice: dict[Position, bool] = {}  # By the place in the code that draws.


def begin_pass(a_pass: object, *, restored: bool, position: int) -> None:
    """A `restored` pass goes on with the own streams that were saved."""
    if get_data_split()[1] == 1:
        return
    with _lock:
        if restored and _streams.own and "common_after" in _streams.own:
            # The loop was left before the save, which moved the common streams on.
            if position and not _fork and _streams.own["common_after"] == _common_digest():
                set_torch_states(_streams.own["common_torch"])
                get_bit_generator().state = _streams.own["common_numpy"]
            else:
                _streams.own = None
        _passes[a_pass] = _Opening(not position, restored and not _fork and bool(_streams.own))
        _update_fork(resumed=restored)


def continue_pass() -> None:
    """Call it at each step, since a script that seeds torch in a pass makes the ranks alike."""
    if _fork and not _forwards and _seeded_by_script():
        _seed_torch(_own_seed(b"".join(get_torch_states().values())))


def end_pass(a_pass: object, *, trained: bool, may_resume: bool = False) -> None:
    """An evaluation within another pass leaves that its streams, since a resume may skip it."""
    with _lock:
        if a_pass not in _passes:
            return
        opening = _passes.pop(a_pass)
        if opening.is_whole and not trained and (_passes or opening.took_saved):
            with common_streams():  # It keeps them for a pass that has yet to begin again.
                return
        own = None
        if may_resume and _fork and not _forwards and _fork.was_used():
            common = {"common_torch": _fork.torch.replaced, "common_numpy": _fork.common_bits.state}
            own = _fork.saved() | common
        # Also while others are open, which after a resume may not have begun yet.
        _update_fork(renew=True)
        if own:
            _streams.own = own | {"common_after": _common_digest()}


def _common_digest() -> bytes:
    states = _fork.torch.replaced if _fork else get_torch_states()
    bits = _fork.common_bits if _fork else get_bit_generator()
    return hashlib.sha256(b"".join([*states.values(), pickle.dumps(bits.state)])).digest()


def _update_fork(*, resumed: bool = False, renew: bool = False) -> None:
    global _fork
    if _forwards:  # The last of them calls this again.
        return
    if _fork and (renew or not _passes):
        _fork.end()
        _fork = None
    if _passes and not _fork:
        _fork = _PassFork(_streams.own if resumed else None)
        if resumed:
            _streams.own = None


@contextmanager
def common_streams() -> Iterator[OwnStreams]:
    """In this block the generators hold the common streams. It may read or change the rest."""
    global _fork
    with _lock:
        if _forwards or not _fork:
            yield _streams
            return
        _streams.own = _fork.saved()
        set_torch_states(_fork.torch.replaced)
        set_bit_generator(_fork.common_bits)
        _fork = None
        try:
            yield _streams
        finally:
            _update_fork(resumed=True)


def read_streams() -> dict[str, Any]:
    """The states that `common_streams` would show, read without touching any generator."""
    with _lock:
        if _forwards or not _fork:
            return {"numpy": _numpy_state(), "torch": get_torch_states(), **vars(_streams)}
        return {
            "numpy": _numpy_state(_fork.common_bits),
            "torch": dict(_fork.torch.replaced),
            **vars(_streams),
            "own": _fork.saved(),
        }


def fork_in_forward(model: nn.Module) -> None:
    """Make each call of a wrapped model draw from the rank's own stream."""
    model.register_forward_pre_hook(before_forward, with_kwargs=True, prepend=True)
    model.register_forward_hook(after_forward, always_call=True)
    _streams.watch = _WATCH_AFTER_WRAP


def before_forward(model: nn.Module, args: Any, kwargs: Any) -> None:
    _enter_forward(model, (args, kwargs))


@untraced
def _enter_forward(model: nn.Module, inputs: Any) -> None:
    # A generator's state cannot be read or set while a CUDA graph is recorded.
    is_cuda = _accelerator_of(get_device()) is torch.cuda
    is_recording = is_cuda and torch.cuda.is_current_stream_capturing()
    if is_recording or get_data_split()[1] == 1:
        return
    with _lock:
        forward = _Forward(model, threading.get_ident(), _TorchFork(), None, inputs)
        _forwards.append(forward)
        if _fork:  # In a model, NumPy serves to choose layers and branches.
            forward.numpy_bits = get_bit_generator()
            set_bit_generator(_fork.common_bits)
    if _streams.watch and model.training and len(_forwards) == 1:
        _streams.watch -= 1
        forward.is_watched = True
        if not runs_as_one_graph(model):
            watch_choices()


def running_model() -> nn.Module | None:
    """The wrapped model whose forward pass is running, if the data is split."""
    return _forwards[-1].model if _forwards else None


def watch_choices(*, anew: bool = False) -> None:
    """For the rest of this forward pass, if it is one of those watched or a choice is coming."""
    forward = _forwards[0] if _forwards else None
    if not forward or forward.thread != threading.get_ident():
        return
    if forward.watcher and anew:  # Newer torch takes all modes out around a compiled graph.
        set_mode(forward.watcher, True)
    elif not forward.watcher and (forward.is_watched or anew):
        samples = next((len(tensor) for tensor in leaves(forward.inputs) if tensor.dim()), 0)
        forward.watcher = _ChoiceWatcher((_fork.torch if _fork else forward.fork).replaced, samples)
        never_compile_alone(_ChoiceWatcher.__torch_function__)
        forward.watcher.__enter__()


def is_single_draw(name: str, drawn: Any, samples: int) -> bool:
    """Whether a call of this name drew one number, and not one for each sample."""
    if name not in _DRAWS or not torch.is_tensor(drawn):
        return False
    shape = drawn.shape[:-1] if name == _BETA else drawn.shape
    return all(type(size) is int and size == 1 != samples for size in shape)


@untraced
def after_forward(model: nn.Module, args: Any, output: Any) -> None:
    with _lock:
        own = [each for each in _forwards if each.thread == threading.get_ident()]
        if not own or own[-1].model is not model:  # An earlier hook raised.
            return
        forward = own[-1]
        _forwards[:] = [each for each in _forwards if each is not forward]
        if forward.watcher and available(Feature.FUNCTION_MODES):
            set_mode(forward.watcher, False)  # The compiler may have moved it.
        elif forward.watcher:
            forward.watcher.__exit__(None, None, None)
        if forward.numpy_bits:
            set_bit_generator(forward.numpy_bits)
        forward.fork.end()
        _update_fork()


class _ChoiceWatcher(TorchFunctionMode):
    """Draws single numbers from the common stream: they choose for the whole batch."""

    def __init__(self, common: TorchStates, samples: int) -> None:
        super().__init__()
        self._common, self._samples = common, samples

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or getattr(func, "__name__", "") not in _DRAWS:
            return func(*args, **kwargs)
        return self._draw(func, args, kwargs, sys._getframe(1))

    @untraced
    def _draw(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        before = get_torch_states()
        drawn = func(*args, **kwargs)
        # Decided once, because in an uneven step some rank may hold a single sample.
        is_single = is_single_draw(func.__name__, drawn, self._samples)
        is_choice = _is_choice.setdefault(position_of(caller), is_single)
        is_choice &= is_single_draw(func.__name__, drawn, 0) and kwargs.get("generator") is None
        if not is_choice or _is_checkpointed():
            return drawn
        set_torch_states(self._common)
        drawn = func(*args, **kwargs)
        self._common.update(get_torch_states())
        set_torch_states(before)
        _streams.watch = _WATCH_AFTER_CHOICE
        return drawn


def _is_checkpointed() -> bool:
    """Whether this code runs again in the backward pass, where nothing watches its draws."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch.utils.checkpoint" in modules
