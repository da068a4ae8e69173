"""Following the calls between a batch and its loss, for what the graph does not show.

That slows each call. So it lasts for a few steps after a new model or a new form of loss, and goes
on only while the loss has totals to join.
"""

import enum
import math
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchcrew.models.losses import sources
from torchcrew.models.losses.batch_dims import GONE, UNKNOWN
from torchcrew.models.losses.exported import Exports
from torchcrew.models.losses.hidden import HiddenCalls
from torchcrew.models.losses.origins import EXCHANGED, SPREAD, Call, Origin, Statistic
from torchcrew.models.losses.terms import mark_formula, node_of
from torchcrew.models.losses.totals import Formula
from torchcrew.runtime import shares
from torchcrew.runtime.nested import leaves
from torchcrew.torch_private.autograd import untraced
from torchcrew.torch_private.compiled import never_compile_alone, runs_as_one_graph
from torchcrew.torch_private.features import Feature, available
from torchcrew.torch_private.modes import set_mode

_PASSES = 8  # Backward passes that are followed after something new.
_FIRST_WAIT = 128  # For a loss that was not followed to come again, as a lazy penalty does.
_NUMBERS_KEPT = 64
_JUDGED = "torchcrew.judged"  # On the node, since a set of nodes would keep their graphs alive.
_SEEN = "torchcrew.seen"
_NAMES = {"rsub": "sub", "rdiv": "div", "rpow": "pow", "true_divide": "div", "divide": "div"}
_NAMES |= {"multiply": "mul", "subtract": "sub", "special_softmax": "softmax"}
_UNFOLLOWED = {"backward", "grad", "set", "shape", "size", "dim", "requires_grad", "grad_fn"}
_KEEP_SAMPLES = "conv", "linear", "embedding"
_PASSED_ON = {"add", "sub", "neg", "mul", "div", "to", "float", "double"}  # The graph shows these.


class _Place(enum.Enum):
    NOWHERE = enum.auto()
    MODEL = enum.auto()
    SCRIPT = enum.auto()


class _Tracer(TorchFunctionMode):
    """Knows the origins of the tensors that were made since the last backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.passes = self.passes_in_models = 0  # That are still to be followed.
        self.watched = 0  # Those in which at least the counts are, which takes far less time.
        self.is_stacked = self._was_in_script = self._has_time_first = False
        self._has_lost_track = self._shapes_mislead = self._is_retained = False
        self.has_gathered = False  # By torch.distributed, since the last backward pass.
        self._place = _Place.NOWHERE
        self._is_model_due = False  # Whether a compiled model runs, in a pass that is followed.
        self._forms: set[object] = set()
        self._missed: dict[object, int] = {}  # Forms that came unfollowed, each at which pass.
        self._awaited: dict[object, int] = {}  # Until which pass.
        self._count = 0  # Of backward passes.
        self._are_inputs_clear = False  # Whether only their first dimension fits the batch.
        self._may_confuse = False  # Whether another dimension may have been taken for theirs.
        self._hidden = HiddenCalls()
        self._exports = Exports()
        self._read: dict[float, tuple[Statistic, ...]] = {}  # Numbers taken out of tensors.
        self._share, self.samples = shares.EVEN, 1
        self._origins: Any = WeakIdKeyDictionary()

    def look_again(self) -> None:
        self.passes = max(self.passes, _PASSES)
        self.passes_in_models = max(self.passes_in_models, _PASSES)

    def enter_model(
        self, model: nn.Module, inputs: Sequence[Tensor], share: shares.Share, samples: int
    ) -> None:
        self._forget_retained()
        self._share, self.samples = share, samples or 1
        if not self.passes_in_models:
            self._watch_model(model)
            return
        self._has_time_first = any(vars(m).get("batch_first") is False for m in model.modules())
        for tensor in inputs:
            if (dim := self._dim_in(tensor)) != GONE and not self.known(tensor):
                self.note(tensor, Origin(1 if self._is_transposed_batch(tensor) else dim))
        self._has_lost_track = self._may_confuse = False
        self._are_inputs_clear = share.samples is not None and all(
            self._dim_in(each) == 0 and samples not in each.shape[1:2] and each.size(0) == samples
            for each in inputs
            if each.dim()
        )
        self._is_model_due = True
        if not runs_as_one_graph(model):
            self.follow_model()

    def follow_model(self) -> None:
        """In a compiled model, that begins only where Python runs a part of it."""
        if self._is_model_due:
            self._go(_Place.MODEL)
        elif self._place is not _Place.NOWHERE:  # Newer torch takes all modes out around a graph.
            self._go(self._place)

    @contextmanager
    def aside(self) -> Iterator[None]:
        place, self._place = self._place, _Place.NOWHERE
        try:
            yield
        finally:
            self._place = place

    def stand_in(self, share: shares.Share, samples: int, is_in_model: bool) -> "_Tracer":
        """Another tracer, for a rehearsal of a part of this step."""
        other = _Tracer()
        other._share, other.samples = share, samples or 1
        other._place = _Place.MODEL if is_in_model else _Place.SCRIPT
        other._has_time_first, other._are_inputs_clear = (
            self._has_time_first,
            self._are_inputs_clear,
        )
        return other

    def guess(self, tensor: Tensor, informed: "_Tracer") -> Origin | None:
        """The origin of a rehearsal's input, by its shape unless the other tracer knows it."""
        if known := informed.known(tensor):
            return replace(known, statistics=())
        return None if (dim := self._dim_in(tensor)) == GONE else Origin(dim)

    def adopt(self, inputs: Sequence[Tensor], results: Sequence[tuple[Tensor, Origin]]) -> None:
        """Compiled code has run, and its rehearsal has shown these origins."""
        if self._place is _Place.NOWHERE and not self._is_model_due:
            return
        with self.aside():
            earlier = tuple(s for each in inputs for s in (self.known(each) or Origin()).statistics)
            for tensor, origin in results:
                if origin.formula:
                    origin.formula.is_of_model = self._place is not _Place.SCRIPT
                self.note(tensor, replace(origin, statistics=earlier + origin.statistics))

    def watch(self) -> None:
        self.watched = _FIRST_WAIT

    def _watch_model(self, model: nn.Module) -> None:
        self._has_lost_track, self._is_model_due = True, bool(self.watched)
        if self.watched and not runs_as_one_graph(model):
            self.follow_model()

    def leave_model(self, outputs: Sequence[Tensor]) -> None:
        was_followed = self._place is _Place.MODEL and not self._has_lost_track
        self.stop()
        outputs = outputs if self.passes else ()
        was_followed &= any(each.requires_grad and self.known(each) for each in outputs)
        for tensor in outputs:
            known, by_shape = self.known(tensor), self._dim_in(tensor)
            dim = known.dim if known else GONE
            if not tensor.dim() or (known and known.formula):
                continue
            if was_followed and not known and tensor.requires_grad:  # Such as learnt prototypes.
                self._shapes_mislead |= by_shape != GONE
            elif dim >= 0 and tensor.size(dim) == self.samples > 1:
                self._shapes_mislead |= by_shape != dim
            else:
                dim = max(dim, UNKNOWN) if by_shape == GONE else by_shape
            self.note(tensor, Origin(dim, statistics=known.statistics if known else ()))
        self._go(_Place.SCRIPT)

    def pause(self) -> None:
        """A model is called, which may be one that is not followed, such as a teacher."""
        self._was_in_script = self._place is _Place.SCRIPT
        self._go(_Place.NOWHERE)

    def enter_next_layer(self) -> None:
        """A model's method, whose earlier layers have returned, calls another."""
        if self._place is _Place.SCRIPT and torch.is_grad_enabled():
            is_followed = self.passes_in_models or self.watched
            self._has_lost_track |= not self.passes_in_models
            self._go(_Place.MODEL if is_followed else _Place.NOWHERE)

    def resume(self) -> None:
        if self._was_in_script:
            self._go(_Place.SCRIPT)

    def stop(self) -> None:
        self._was_in_script = False
        self._go(_Place.NOWHERE)

    def enter_backward(self, retains_graph: bool) -> None:
        self._is_retained = retains_graph and self._place is _Place.SCRIPT
        self.stop()
        self._hidden.settle()

    def leave_backward(self) -> None:
        """A graph that was retained may give another loss."""
        if self._is_retained and self.is_stacked:  # torch is about to put it back.
            self._place = _Place.SCRIPT
        elif self._is_retained:
            self._go(_Place.SCRIPT)

    def leave_stack(self) -> None:
        """At an optimizer's step, once `backward()` has returned."""
        if self._place is _Place.NOWHERE or self._is_retained:
            self._forget_retained()
            self.stop()

    def _forget_retained(self) -> None:
        if self._is_retained:
            self._forget_origins()
        self._is_retained = False

    def _forget_origins(self) -> None:
        # `clear` would revive each key. Before torch 2.10 that frees a tensor twice if Gloo's
        # thread has just dropped it.
        self._origins = WeakIdKeyDictionary()

    def end_pass(self, form: object, joined: Sequence[Formula]) -> None:
        """A backward pass begins, from a loss that has this `form` on the ranks."""
        self._count += 1
        self.watched = max(self.watched - 1, 0)
        sources.end_pass()
        self._awaited = {f: end for f, end in self._awaited.items() if end > self._count}
        is_new = form not in self._forms
        if is_new and not self.passes:
            gap = self._count - self._missed.get(form, self._count)
            self._missed[form] = self._count
            self._awaited[form] = self._count + max(_FIRST_WAIT, 2 * gap)
        if self.passes:
            self._forms.add(form)
            self._awaited.pop(form, None)
            self._read.clear()
            self._exports = Exports()
            self._is_retained &= self.passes > 1
            if not self._is_retained:
                self._forget_origins()
            self.has_gathered &= self._is_retained
            self.passes -= 1
            self.passes_in_models = max(self.passes_in_models - 1, 0)
        if joined:  # A loop may have other losses in between.
            self.passes = 1 << 62
            parts = (part for each in joined for part in each.parts())
            if self._shapes_mislead or any(getattr(part, "is_of_model", False) for part in parts):
                self.passes_in_models = self.passes
        if self._awaited or is_new:
            self.look_again()

    def statistics_in(self, loss: Tensor) -> list[tuple[str, list[float]]]:
        origin = self.known(loss) or Origin()
        return [
            (name, witness.tolist())
            for name, witness, is_of_model, *_ in origin.statistics
            if not is_of_model
        ]

    def has_read(self, number: float) -> bool:
        """Whether the script took this number out of a tensor, as with `item()`."""
        return self._read_as(number) is not None

    def _read_as(self, number: float) -> tuple[Statistic, ...] | None:
        """An epsilon may have been added since."""
        alike = (s for value, s in self._read.items() if math.isclose(value, number, rel_tol=1e-6))
        return next(alike, None)

    def has_judged(self, node: Node) -> bool:
        """Whether the node is a total of samples that were followed all the way from a model."""
        return _JUDGED in node.metadata  # type: ignore[operator]

    def has_seen(self, node: Node) -> bool:
        """Whether a followed call made the node, if that is of a number or a vector."""
        return _SEEN in node.metadata  # type: ignore[operator]

    def averages_sums(self, node: Node) -> bool:
        return bool(node.metadata.get(_JUDGED))  # type: ignore[attr-defined]

    def _go(self, place: _Place) -> None:
        self._place, is_on = place, place is not _Place.NOWHERE
        self._is_model_due = False
        if (is_on or self.is_stacked) and available(Feature.FUNCTION_MODES):
            # Inside `Tensor.backward` torch has taken it out, and will put it back.
            self.is_stacked = is_on or not set_mode(self, False)
            if is_on:
                never_compile_alone(_Tracer.__torch_function__)
                set_mode(self, True)

    def _dim_in(self, tensor: Tensor) -> int:
        """By its shape. Only a sharded loader tells for sure how many samples there are."""
        shape, samples = tensor.shape if not tensor.is_nested else (), self.samples
        if self._share.samples is None and len(shape) < 4:
            return UNKNOWN if samples in shape[:1] else GONE
        is_second = samples in shape[1:2]
        if samples in shape[:1]:
            return UNKNOWN if is_second and self._has_time_first else 0
        if is_second:  # Or it has a row for each token or box, and that many classes.
            return 1 if self._has_time_first and len(shape) > 2 else UNKNOWN
        return 0 if samples > 1 and 2 * samples in shape[:1] else GONE  # Two views of each.

    def _is_transposed_batch(self, tensor: Tensor) -> bool:
        is_second = is_followable(tensor) and self.samples > 1 and self.samples in tensor.shape[1:2]
        is_transposed = is_second and 0 < tensor.stride(0) < tensor.stride(1)
        return is_transposed and not self._has_time_first and shares.is_of_current_batch(tensor)

    def note(self, tensor: Tensor, origin: Origin) -> None:
        self._origins[tensor] = origin, tensor.requires_grad

    def known(self, tensor: Tensor) -> Origin | None:
        if found := self._origins.get(tensor):
            # The result of a custom autograd function gets its graph afterwards.
            return found[0] if found[1] >= tensor.requires_grad or tensor.is_leaf else Origin()
        return None

    def _origin(self, tensor: Tensor) -> Origin | None:
        if (known := self.known(tensor)) or self._place is _Place.MODEL:
            return known
        is_weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        if is_weight or tensor.shape[:1] != (self.samples,):
            return None
        is_target = tensor.dim() > 1 or shares.is_of_current_batch(tensor)
        return Origin(self._dim_in(tensor)) if is_target else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._place is _Place.NOWHERE:
            return func(*args, **kwargs)
        return self._call(func, args, kwargs)

    @untraced
    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name  # type: ignore[attr-defined]
        name = _NAMES.get(name.strip("_"), name.strip("_"))
        if torch.is_grad_enabled():
            self._hidden.settle()
        floor = sources.floor_in(name, args, kwargs)
        if self.watched and not self.passes:
            result = func(*args, **kwargs)
        else:
            result = self._followed(func, name, args, kwargs)
            self._exports.note(func, name, args, result, self._is_of_batch)
            if type(result) is Tensor and result.dim() <= 1 and (node := node_of(result)):
                node.metadata[_SEEN] = True
            if name in ("item", "int", "float") and type(result) in (int, float):
                self._note_number(result, args[0])
        sources.note(name, args, result, floor, self.samples, self._place is _Place.MODEL)
        if torch.is_grad_enabled():  # The call may have ended a `no_grad` block.
            self._hidden.settle()
        else:
            origin = self.known(result) if type(result) is Tensor else None
            self._hidden.note(name, args, kwargs, result, origin)
        return result

    def _is_of_batch(self, tensor: Tensor) -> bool:
        origin = self._origin(tensor) if is_followable(tensor) else None
        return origin is not None and (origin.dim != GONE or origin.formula is not None)

    def _note_number(self, number: float, tensor: Tensor) -> None:
        origin = self.known(tensor) or Origin()
        statistics = origin.statistics
        if origin.formula and origin.is_sure and self._place is _Place.SCRIPT:
            statistics += (Statistic(SPREAD, torch.tensor([number], device="cpu")),)
        if len(self._read) >= _NUMBERS_KEPT:
            del self._read[next(iter(self._read))]
        # A number with few digits may as well be one that is written in the script.
        self._read[number] = () if math.isclose(number, round(number, 3)) else statistics

    def _followed(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        tensors = leaves((args[:1], ()) if name in ("to", "type_as") else (args, kwargs))
        can_follow = all(is_followable(tensor) for tensor in tensors)
        self._has_lost_track |= not can_follow
        inputs = [(tensor, self._origin(tensor)) for tensor in tensors] if can_follow else []
        if name in _UNFOLLOWED or name.startswith("new_") or not any(o for _, o in inputs):
            return func(*args, **kwargs)
        if collective := _collective_in(func, name):
            for tensor in tensors:  # The script joins them itself.
                self.note(tensor, EXCHANGED)
            has_floats = any(tensor.is_floating_point() for tensor in tensors)
            self.has_gathered |= "gather" in collective and has_floats
            return func(*args, **kwargs)
        if name in ("to", "type_as"):  # Without the tensor that only lends its type.
            result = func(*args, **kwargs)
            call = Call(Tensor.to, name, (args[0], result.dtype), {}, inputs, self.samples)
        else:
            call = Call(func, name, args, kwargs, inputs, self.samples)
            result = func(*args, **kwargs)
        is_several = isinstance(result, tuple | list)
        for number, tensor in enumerate(leaves(args[0] if name == "setitem" else result)):
            if is_followable(tensor):
                self.note(tensor, self._follow(call, tensor, number if is_several else None))
        return result

    def _follow(self, call: Call, result: Tensor, number: int | None) -> Origin:
        try:
            origin = call.origin_of(result)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError):
            return Origin()  # The rules know the usual ways to call a function, and not all.
        if origin.formula and number is not None:  # Of several results, as in a loop over classes.
            item = Formula(operator.getitem, ((origin.formula, number), {}))
            origin = replace(origin, formula=item)
        if self._read and call.name in ("add", "sub", "div") and call.of_samples:
            read = (s for n in call.args if type(n) is float for s in self._read_as(n) or ())
            spread = (s for s in read if call.name != "div" or s.name != SPREAD)  # Else a count.
            origin = replace(origin, statistics=(*origin.statistics, *spread))
        if returned := self._exports.statistics_in(call, result, origin.dim):
            origin = replace(origin, statistics=(*origin.statistics, *returned))
        if self._is_square(result) and not call.name.startswith(_KEEP_SAMPLES):
            is_new = not any(self._is_square(tensor) for tensor, _ in call.inputs)
            self._may_confuse |= is_new or number is not None
        if self._share.samples is None:
            origin = replace(origin, statistics=())
        elif self._place is _Place.MODEL and origin.statistics:
            origin = replace(origin, statistics=self._in_model(origin.statistics, call))
        if call.name in ("add", "sub", "mul") and origin.dim >= 0:
            for tensor, known in call.inputs:  # Such as targets, which may be added up next.
                if (not known or known.dim == UNKNOWN) and tensor.shape == result.shape:
                    self.note(tensor, replace(known or Origin(), dim=origin.dim))
        if origin.formula is None:
            return origin
        origin.formula.is_of_model = self._place is _Place.MODEL
        if result.numel() == 1 and (node := result.grad_fn):
            is_passed_on = call.is_linear() and all(t.numel() == 1 for t, _ in call.inputs)
            if origin.needs_joining and not (is_passed_on and call.name in _PASSED_ON):
                mark_formula(node, origin.formula)
            if origin.is_sure and not any(each.is_of_model for each in origin.statistics):
                node.metadata[_JUDGED] = call.averages_sums()  # type: ignore[index]
        return origin

    def _in_model(self, statistics: Sequence[Statistic], call: Call) -> tuple[Statistic, ...]:
        """Layers do much that the rules do not know. So a new one counts only beyond doubt."""
        earlier = {id(each.witness) for _, o in call.inputs if o for each in o.statistics}
        is_square = self._may_confuse and any(self._is_square(t) for t, _ in call.inputs)
        is_clear = self._are_inputs_clear and not (is_square or self._has_lost_track)
        norm = call.normalises_by()
        of_norm = {id(each.witness) for each in norm.statistics} if norm else set()

        def judged(each: Statistic) -> Statistic:
            if is_new := id(each.witness) not in earlier:
                is_doubtful = not (each.is_firm and is_clear)
                each = each._replace(is_of_model=is_doubtful, is_sure=each.is_sure and is_clear)
            # One without a gradient may only be kept as a record, or make an index.
            normalises = norm and (is_new or id(each.witness) in of_norm)
            may_cancel = each.is_shift or (call.name == "sub" and "max" in each.name)
            is_firm = normalises and each.is_sure and not may_cancel
            return each._replace(is_of_model=False) if is_firm else each

        return tuple(map(judged, statistics))

    def _is_square(self, tensor: Tensor) -> bool:
        return tensor.shape[:2] == (self.samples,) * 2


def _collective_in(func: Callable[..., Any], name: str) -> str | None:
    """The name of the function of torch.distributed that this call is, or is made by."""
    if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        return name
    if name != "is_complex":  # In torch 2.6, this question is all that a mode sees of a collective.
        return None
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = (f for f in frames if f.f_globals.get("__name__") == dist.all_gather.__module__)
    return next((frame.f_code.co_name for frame in callers), None)


def is_followable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return (
        is_dense and not hasattr(tensor, "device_mesh") and not torch.nn.parameter.is_lazy(tensor)
    )


tracer = _Tracer()
