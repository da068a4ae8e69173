"""Checking a wrapped model between its ranks, just after some of its reductions."""

import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torchcrew.models.consistency import findings
from torchcrew.models.consistency.bypass import StoreComparison
from torchcrew.models.consistency.comparison import (
    Difference,
    Part,
    checksum,
    compare,
    digest_of_inputs,
    digest_of_values,
    is_readable,
    with_nan,
)
from torchcrew.models.consistency.findings import CheckFailed, differ
from torchcrew.models.consistency.optimizers import (
    OptimizerRecord,
    coupled_starts,
    monitors,
    names_of,
    records,
    watch_optimizers,
)
from torchcrew.models.meshes import groups_of
from torchcrew.models.reductions import Reductions, on_gradients, reductions_of
from torchcrew.models.wrapped import bare_name, is_dtensor, is_sharded, unwrap
from torchcrew.runtime.groups import world
from torchcrew.runtime.objects import gather_by_rank
from torchcrew.runtime.shares import current_share
from torchcrew.torch_private.layers import batchnorm_layers, ignored_by_ddp, unsaved_buffers

_FIRST_STEPS = 4
_LONGEST_INTERVAL = 1024
_SAME_BATCHES = 3  # Checks in a row, so that a warm-up on dummy inputs says nothing.


def watch(model: nn.Module, mesh: DeviceMesh | None, options: Mapping[str, Any]) -> None:
    """Check `model`, which wrap_model has wrapped with these `options`, from now on."""
    if not findings.are_checks_on():
        return
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    groups: list[Any]
    groups = [model.process_group] if is_ddp else [group or world() for group in groups_of(mesh)]
    first = dist.get_global_rank(groups[0], 0) if is_ddp or mesh is None else int(mesh.mesh.min())
    shares_buffers = False not in map(options.get, ("broadcast_buffers", "forward_sync_buffers"))
    monitors[unwrap(model)] = ModelMonitor(model, groups, first, shares_buffers)
    watch_optimizers()


class RankState(NamedTuple):
    """What a rank adds to its checksums, to explain a difference."""

    may_differ: bool
    is_bypassed: bool
    learning_rates: list[float]


class ModelMonitor:
    """The checks of one model. Every rank reaches each verdict from the same gathered facts."""

    def __init__(
        self, model: nn.Module, groups: list[Any], first: int, shares_buffers: bool
    ) -> None:
        self.reductions: Reductions = reductions_of(model)
        self.reductions.listener = self
        self.first_rank = first
        self.is_bypassed = False  # Steps were taken on gradients that nothing reduced.
        self._has_split_data = False
        self._model = weakref.ref(unwrap(model))
        self._groups = groups
        self._by_store = None if is_sharded(model) else StoreComparison(groups[0])
        self._shares_buffers = shares_buffers
        self._steps_locally = False
        self._rounds_differently = False
        self._same_batches = 0
        self._differing_buffers: set[str] = set()  # At the latest check.
        self._said: set[str] = set()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Since the last check.
        self._inputs: list[bytes] = []
        self._buffer_sums: dict[str, Tensor] = {}  # Their checksums, before they were overwritten.
        self._handles: list[RemovableHandle] = []
        self._never_sharded = self._unsharded().keys()

    def is_due(self, number: int) -> bool:
        is_power_of_two = number & (number - 1) == 0
        return number <= _FIRST_STEPS or is_power_of_two or number % _LONGEST_INTERVAL == 0

    def before_forward(self, inputs: Any) -> None:
        if _is_capturing() or len(self._inputs) >= _FIRST_STEPS:
            return
        if not self._inputs:
            self._buffer_sums = {name: checksum(b) for name, b in self.buffers().items()}
            for record in self._recent_records():
                self._handles += on_gradients(record.outside.values(), record.couple)
        self._inputs.append(digest_of_inputs(inputs))

    def after_reduction(self) -> None:
        # In a padded step, some ranks repeat the others' samples.
        inputs = b"" if current_share().padded else b"".join(self._inputs)
        buffers = self._buffer_sums
        self._inputs, self._buffer_sums = [], {}
        while self._handles:
            self._handles.pop().remove()
        if _is_capturing():
            return
        outside = dict(self._outside_parts())
        self._stepped.clear()
        used = {name: p for name, p in self.parameters().items() if p.grad is not None}
        parts = [Part("weights", self.weights()), Part("buffers", buffers), *outside.values()]
        note = with_nan(used), inputs, self.state(), [part.label for part in outside.values()]
        differences, notes = compare(parts, note, self._gather)
        nans, batches, states, labels = ({r: n[i] for r, n in notes.items()} for i in range(4))
        when = f"by step {self.reductions.count}"
        if fault := findings.nan(nans, when):
            raise fault
        weights = differences.get("weights")
        if weights and self.reductions.count == 1:
            # A resumed run may have local steps ahead, which would explain this.
            self._rounds_differently, weights = True, None
        if fault := self.judge(weights, states, when):
            raise fault
        self._judge_buffers(differences.get("buffers"), states)
        for record, part in outside.items():
            is_everywhere = all(part.label in theirs for theirs in labels.values())
            if is_everywhere and part.label in differences:
                self._judge_outside(record, part, differences[part.label], when)
        if len(batches) > 1:
            self._judge_batches(set(batches.values()))

    def note_step(self, optimizer: Optimizer, holds_it: bool) -> None:
        self.reductions.catch_up()
        self._stepped.add(optimizer)
        if holds_it:
            self._optimizers.add(optimizer)
            self._steps_locally |= self.reductions.is_held_back

    def require_sharded(self, trained: Collection[int]) -> None:
        """Nothing reduces a parameter that came after FSDP. `trained` holds an optimizer's ids."""
        new = self._unsharded().items()
        if names := [n for n, p in new if id(p) in trained and n not in self._never_sharded]:
            raise findings.added_later(names)

    def note_bypass(self) -> None:
        """Steps were taken on gradients that nothing reduced, so no other check may ever come."""
        self.is_bypassed, by_store, self._by_store = True, self._by_store, None
        can_compare = not (self._rounds_differently or _is_capturing())
        if by_store and can_compare and by_store.differ(digest_of_values(self.weights())):
            when = "in steps on gradients that were not reduced"
            raise findings.drift("their weights differ", when, findings.BYPASSED)

    def _unsharded(self) -> dict[str, Tensor]:
        model = self._model()
        if model is None or not is_sharded(model):
            return {}
        return {name: p for name, p in self.parameters().items() if not is_dtensor(p)}

    def may_differ(self) -> bool:
        """Whether the script has asked for something that lets replicas part."""
        reductions = self.reductions
        is_local = self._steps_locally or reductions.is_held_back or reductions.is_custom
        return is_local or reductions.is_irregular

    def state(self) -> RankState:
        groups = (group for each in self._optimizers for group in each.param_groups)
        rates = sorted(float(group.get("lr") or 0) for group in groups)
        return RankState(self.may_differ(), self.is_bypassed, rates)

    def parameters(self) -> dict[str, Tensor]:
        model = self._model() or nn.Module()
        return {bare_name(model, name): p for name, p in model.named_parameters()}

    def weights(self) -> dict[str, Tensor]:
        """The parameters that must be equal. A frozen table gives the same rows when rescaled."""
        parameters = self.parameters()
        own = {name for name in self._rescaled() if not parameters[name].requires_grad}
        own.update(ignored_by_ddp(self._model() or nn.Module()))
        return {name: parameter for name, parameter in parameters.items() if name not in own}

    def buffers(self) -> dict[str, Tensor]:
        """Those that each forward pass overwrites, except BatchNorm's and unsaved caches."""
        if not self._shares_buffers or (model := self._model()) is None:
            return {}
        layers = batchnorm_layers(model)
        own = {id(buffer) for layer in layers for buffer in layer.buffers(recurse=False)}
        for layer in model.modules():
            own.update(id(getattr(layer, name, None)) for name in unsaved_buffers(layer))
        return {
            bare_name(model, name): buffer
            for name, buffer in model.named_buffers()
            if id(buffer) not in own and name not in ignored_by_ddp(model) and is_readable(buffer)
        }

    def judge(
        self, weights: Difference | None, states: Mapping[int, RankState], when: str
    ) -> CheckFailed | None:
        """Give the warnings, and return what stops the run."""
        if not weights:
            return None
        # Differences in rounding add up over a run, so once they are known, more is allowed.
        far = weights.beyond_rounding(1e9 if self._rounds_differently else 100)
        text = differ(far or weights.gaps, weights.ranks)
        if any(state.may_differ for state in states.values()):
            self._say("weights", findings.local_steps(text))
        elif not far:
            self._rounds_differently = True
            self._say("weights", findings.rounding(text))
        else:
            return findings.drift(text, when, self._cause(far, *map(states.get, weights.ranks)))
        return None

    def _judge_buffers(self, found: Difference | None, states: Mapping[int, RankState]) -> None:
        """One that differs only once was loaded on the first rank, to be handed on."""
        before, self._differing_buffers = self._differing_buffers, set()
        if found and not any(state.may_differ for state in states.values()):
            self._differing_buffers = set(found.beyond_rounding())
            if names := sorted(before & self._differing_buffers):
                raise findings.overwritten(differ(names, found.ranks))

    def _cause(self, names: list[str], first: Any, second: Any) -> str:
        if self._rescaled() & set(names):
            return findings.MAX_NORM
        if first.is_bypassed or second.is_bypassed:
            return findings.BYPASSED
        rates = first.learning_rates, second.learning_rates
        differ_in_rates = all(rates) and rates[0] != rates[1]
        return findings.LEARNING_RATES if differ_in_rates else findings.UNKNOWN_CAUSE

    def _judge_outside(
        self, record: OptimizerRecord, part: Part, found: Difference, when: str
    ) -> None:
        far = found.beyond_rounding()
        shared = [name for name in far if found.gaps[name].began_equal]
        if shared or (far and not record.is_own):
            text = differ(names_of(part.tensors[name] for name in shared or far), found.ranks)
            if shared:
                raise findings.unreduced(text, when)
            record.is_own = True
            self._say("outside", findings.own_parameters(text))

    def _judge_batches(self, digests: set[bytes]) -> None:
        # A model beside this one, such as a GAN's generator, may well get equal inputs.
        for monitor in monitors.values() if len(digests) > 1 else ():
            monitor._has_split_data = True
        self._same_batches = self._same_batches + 1 if len(digests) == 1 and all(digests) else 0
        if self._same_batches >= _SAME_BATCHES and not self._has_split_data:
            self._say("batches", findings.same_batch(type(self._model()).__name__))

    def _outside_parts(self) -> Iterator[tuple[OptimizerRecord, Part]]:
        """Optimizers are matched between ranks by what they hold, since some may be missing."""
        labels: list[str] = []
        for record in self._recent_records():
            tensors = {str(index): p for index, p in enumerate(record.outside.values())}
            labels.append(f"{record.kind} {hash(tuple(tuple(p.shape) for p in tensors.values()))}")
            label = f"{labels[-1]} {labels.count(labels[-1])}"
            yield record, Part(label, tensors, coupled_starts(tensors))

    def _recent_records(self) -> list[OptimizerRecord]:
        return [each for key, each in records.items() if each.outside and key in self._stepped]

    def _rescaled(self) -> set[str]:
        layers = (self._model() or nn.Module()).modules()
        tables = (x for x in layers if isinstance(x, nn.Embedding | nn.EmbeddingBag) and x.max_norm)
        weights = {id(table.weight) for table in tables}
        return {name for name, parameter in self.parameters().items() if id(parameter) in weights}

    def _gather(self, value: Any) -> dict[int, Any]:
        known = {dist.get_rank(): value}
        for group in self._groups:
            known = {
                r: v for theirs in gather_by_rank(group, known).values() for r, v in theirs.items()
            }
        return dict(sorted(known.items()))

    def _say(self, topic: str, text: str) -> None:
        if dist.get_rank() == self.first_rank and topic not in self._said:
            self._said.add(topic)
            findings.warn(text)


def _is_capturing() -> bool:
    """Nothing can be read from a GPU while a CUDA graph is recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
