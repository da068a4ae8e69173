"""Where the numbers that multiply and divide a loss come from, as the tracer's calls show it."""

import sys
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchcrew.models.losses import expressions
from torchcrew.models.losses.batch_dims import argument
from torchcrew.models.losses.expressions import Meaning
from torchcrew.models.losses.factors import TINY
from torchcrew.models.losses.terms import constant_of, kind_of, node_of
from torchcrew.torch_private.modes import DISPATCHING

FLOORS = {"clamp", "clamp_min", "clip", "maximum", "max"}
_COPIES = {"to", "type", "type_as", "float", "double", "long", "int", "detach", "clone", "cpu"}
_KEEPING = {*_COPIES, "add", "mul", "div", "reciprocal"}
_READS = {"item", "int", "float", "len", "numel", "size", "shape"}
_BETWEEN = ("torchcrew.", *DISPATCHING)
_NUMBERS_KEPT = 64


class Source(NamedTuple):
    """What is known of a number."""

    meaning: Meaning = Meaning()
    is_count: bool = False  # Whether it comes from a sum without a gradient, or has a floor.
    least: float = 0.0  # To which a smaller count is raised.
    count: Any = None  # From before that, if it was seen.


# By tensor, which autograd also makes of a Python number. One with a floor has its value too.
_sources: Any = WeakIdKeyDictionary()
_taken_out: dict[float, Source] = {}  # The counts that have become Python numbers in this pass.
_read_at: dict[tuple[CodeType, int], float | None] = {}  # What a line has asked for, if one number.


def of(number: Any) -> Source | None:
    source, value = _sources.get(number, (None, None)) if type(number) is Tensor else (None, None)
    # A collective may have changed it in place.
    return source if value is None or value == number else Source(is_count=True)


def floor_in(name: str, args: Any, kwargs: Any) -> Source | None:
    """That of a call which is about to put a floor under a count, maybe in place."""
    if name not in FLOORS or not (args and _is_single(args[0])):
        return None
    count, least = args[0], argument(args, kwargs, 1, "min", "other")
    if _is_single(least) and of(least) and not of(count):
        count, least = least, count
    if not (_is_single(least) or (type(least) in (int, float) and name != "max")) or least <= TINY:
        return None
    is_weight = least < 1 and not of(count)
    return None if is_weight else Source(is_count=True, least=float(least), count=count.clone())


def note(
    name: str, args: Any, result: Any, floor: Source | None, samples: int, is_in_model: bool
) -> None:
    """A call has returned. `floor` is what `floor_in` said of it."""
    if name in ("lt", "gt", "bool") and args and of(args[0]):  # As Python's `max` and `or` do.
        _note_read(name, args[0], args[0].item())
    elif not isinstance(result, Tensor):
        if name in _READS and args:
            _note_read(name, args[0], result)
    elif result.requires_grad:
        # A sum's elements may be divided first, but layers divide theirs for other reasons.
        if name in ("mul", "div") and (result.numel() == 1 or not is_in_model):
            _note_operand(args, node_of(result), samples)
    elif _is_single(result):
        if floor or name in ("sum", "count_nonzero"):
            _set(result, floor or Source(is_count=True))
        elif name in _KEEPING and args and (source := of(args[0])):
            _sources.pop(result, None)
            # A floor outlasts a factor, and a count an epsilon.
            is_kept = bool(source.least) == (name != "add") and not any(map(of, args[1:]))
            if is_kept or name in _COPIES:
                _set(result, source)


def end_pass() -> None:
    _taken_out.clear()
    _read_at.clear()


def _set(number: Tensor, source: Source) -> None:
    _sources[number] = source, number.clone() if source.least else None


def _note_read(name: str, tensor: Tensor, result: Any) -> None:
    number = result[0] if type(result) is torch.Size and result else result
    if type(number) not in (int, float):
        return
    if name in ("item", "int", "float") and (source := of(tensor)):
        if len(_taken_out) >= _NUMBERS_KEPT:
            del _taken_out[next(iter(_taken_out))]
        _taken_out[number] = source
    frame = _caller()
    if _read_at.setdefault(line := (frame.f_code, frame.f_lineno), number) != number:
        _read_at[line] = None


def _note_operand(args: Any, node: Any, samples: int) -> None:
    if not (node and len(args) == 2 and (kind := kind_of(node)) in ("Mul", "Div")):
        return
    if all(isinstance(each, Tensor) for each in args):
        # Reading one from the node would make a checkpoint run its forward pass once more.
        kept = args[0] if kind == "Mul" and args[1].requires_grad else args[1]
    else:
        kept = constant_of(node, kind)
    if kept is None or not _is_single(kept) or (of(kept) or Source()).least:
        return
    number = next((each for each in args if type(each) in (int, float)), kept)
    frame, is_mul = _caller(), kind == "Mul"
    plain = None if number is kept else number
    meaning, floor = expressions.read_operand(frame, plain, samples, may_be_left=is_mul)
    if floor and floor.least > TINY and not (is_mul and floor.is_whole):  # That is a weight's.
        count = floor.count
        if floor.is_whole and (number is kept or number > floor.least):
            count = number
        elif not (_is_single(count) or type(count) in (int, float)):
            lines = ((frame.f_code, line) for line in floor.lines)
            read = {_read_at[line] for line in lines if line in _read_at}
            count = read.pop() if len(read) == 1 else None
        if floor.is_whole or count is not None:
            _set(kept, Source(is_count=True, least=floor.least, count=count))
            return
    if number is not kept:
        # A number whose meaning shows is only by chance one that was taken out.
        _set(kept, (_taken_out.get(number) if meaning.power is None else None) or Source(meaning))


def _is_single(value: Any) -> bool:
    """Whether it is a tensor of one real number, without a gradient."""
    if type(value) is not Tensor or value.requires_grad or value.is_nested:
        return False
    if value.numel() != 1 or value.is_complex() or value.is_meta:
        return False
    with suppress(RuntimeError):  # Inside `vmap` it has no memory, and no value that can be read.
        return bool(value.data_ptr())
    return False


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    return frame
