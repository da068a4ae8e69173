"""The rank's side of @parallelize."""

import importlib.util
import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import msgspec

from torchcrew.errors import UsageError
from torchcrew.protocol import calls
from torchcrew.protocol import messages as m
from torchcrew.rank import script
from torchcrew.rank.monitor import Monitor
from torchcrew.runtime import activity

_WINDOW = 3  # The pieces that a rank may have on their way, in each direction.
_RESULTS_IN_FLIGHT, _LEAST_PIECE = 16 << 20, 1 << 14  # Of all ranks together.


def run(spawn: m.Spawn, monitor: Monitor) -> None:
    payload = _fetch(monitor)
    preamble = msgspec.msgpack.decode(pickle.load(payload), type=calls.Preamble)
    sys.path[:] = spawn.import_path
    sys.argv = list(spawn.command.args)
    for name, lines in preamble.sources.items():
        linecache.cache[name] = (0, None, lines, name)
    assert activity.launch
    activity.launch.may_pause |= preamble.may_pause
    _import_main(spawn.command.target, preamble.main_module)
    if preamble.home:  # Before the group starts, as in a script. Its breakpoints then count too.
        importlib.import_module(preamble.home)
    from torchcrew.rank.caller_state import CallerGenerators, CallerObjects
    from torchcrew.runtime import lifecycle

    lifecycle.setup(backend=preamble.backend)  # First, so that tensors can land on the device.
    unpickler = pickle.Unpickler(payload)
    function, args, kwargs = unpickler.load()
    received, caller_state = unpickler.load()
    _make_picklable(received)
    objects = CallerObjects(caller_state)
    random = CallerGenerators(caller_state.generators, caller_state.seeded)
    try:
        result = function(*args, **kwargs)
    except NameError as error:
        if error.name in preamble.main_globals:
            error.args = (
                f"{error}. The script sets it under its __main__ guard, which the ranks do not "
                "run; pass it as an argument",
            )
        raise
    data = memoryview(b"")
    with objects.changes() as changes:
        if spawn.rank == 0:
            answer = result, changes, random.changes()
            data = _pickled(answer, received + caller_state.objects, objects.stand_in)
        elif preamble.all_results:
            data = _pickled((result, [], {}), received, lambda value: value)
    _return(data, monitor)
    lifecycle.cleanup()


def _fetch(monitor: Monitor) -> io.BytesIO:
    payload, count, asked, received = io.BytesIO(), 1, 0, 0
    with activity.expected_wait():
        while received < count:
            while asked < min(count, received + _WINDOW):
                monitor.send(m.GetPayload(monitor.spawn.rank, asked))
                asked += 1
            piece = monitor.inbox.get()
            assert isinstance(piece, m.Payload)
            payload.seek(piece.index * m.CHUNK)  # One that the agent had at hand may overtake.
            payload.write(piece.data)
            count, received = piece.count, received + 1
    payload.seek(0)
    return payload


def _return(data: memoryview, monitor: Monitor) -> None:
    share = _RESULTS_IN_FLIGHT // _WINDOW // int(os.environ.get("WORLD_SIZE", 1))
    size = min(max(share, _LEAST_PIECE), m.CHUNK)
    with activity.expected_wait():
        for index, at in enumerate(range(0, len(data), size)):
            if index >= _WINDOW:
                monitor.inbox.get()
            monitor.send(m.Result(monitor.spawn.rank, bytes(data[at : at + size])))


def _import_main(path: str, module_name: str | None) -> None:
    module = script.new_main(calls.RANK_MAIN if path else "__main__")
    if not path:
        return
    if module_name:  # python -m: its relative imports need their package.
        module.__spec__ = importlib.util.find_spec(module_name)
        module.__package__ = module_name.rpartition(".")[0]
    calls.importing_main = True
    try:
        script.run_file(os.path.abspath(path), module)
    finally:
        calls.importing_main = False


def _make_picklable(received: list[Any]) -> None:
    """Let what came by value be pickled again: by torch.save, and for DataLoader workers."""
    main = sys.modules["__main__"]
    for each in received:
        if each.__module__ == "__main__" and each.__qualname__.isidentifier():
            vars(main).setdefault(each.__qualname__, each)
    identities = set(map(id, received))
    earlier = getattr(ForkingPickler, "reducer_override", lambda *_: NotImplemented)

    def by_value(pickler: object, value: object) -> object:
        if id(value) in identities:
            return cloudpickle.loads, (cloudpickle.dumps(value),)
        return earlier(pickler, value)

    if received:
        ForkingPickler.reducer_override = by_value  # type: ignore[assignment,method-assign]


def _pickled(
    answer: tuple[Any, ...], received: list[Any], gathered: Callable[[Any], Any]
) -> memoryview:
    import torch

    def stand_in(value: object) -> object:
        """The caller has no process group, and should not have an accelerator started for it."""
        if isinstance(value, torch.nn.parallel.DistributedDataParallel):
            return value.module
        if (whole := gathered(value)) is not value:
            return whole
        if type(value).__name__ == "DTensor":
            raise TypeError("it is sharded over the ranks, and tc.full_state_dict() would join it")
        if not isinstance(value, torch.Tensor) or value.device.type in ("cpu", "meta"):
            return value.detach() if isinstance(value, torch.Tensor) and value.grad_fn else value
        if isinstance(value, torch.nn.Parameter):
            return torch.nn.Parameter(value.detach().cpu(), value.requires_grad)
        return value.detach().cpu()

    file = io.BytesIO()
    try:
        calls.ResultPickler(file, received, stand_in).dump(answer)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise UsageError(
            f"the function's result, a {type(answer[0]).__name__}, cannot be sent back: "
            f"{error}. Return plain data, such as a state dict"
        ) from None
    return memoryview(file.getvalue())  # A view of the file itself would fail its close at exit.
