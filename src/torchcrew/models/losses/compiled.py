"""Run a compiled graph as plain Python if it hides what the ranks must do together.

Each graph of a training step is followed once on tensors without values, which takes no memory and
changes nothing. Most then run compiled from their first call.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction

from torchcrew.models.consistency.findings import are_checks_on
from torchcrew.models.losses import sources, sums, terms
from torchcrew.models.losses.backward import is_running
from torchcrew.models.losses.expressions import size_factor_in
from torchcrew.models.losses.factors import TINY
from torchcrew.models.losses.forwards import MarkedForward, latest
from torchcrew.models.losses.origins import Origin, Statistic, witness_of
from torchcrew.models.losses.totals import Total
from torchcrew.models.losses.tracing import is_followable, tracer
from torchcrew.models.losses.unfollowed import nodes_above
from torchcrew.runtime import rank_streams
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.identity import get_rank
from torchcrew.runtime.nested import leaves
from torchcrew.text import say_once
from torchcrew.torch_private import graphs
from torchcrew.torch_private.compiled import note_gap
from torchcrew.torch_private.features import Feature, available

_LOSS = "computes a loss that is no plain mean. Compute that outside the compiled code"
_FLOOR = "puts a floor under a count. Compute the loss outside the compiled code"
_STATISTIC = "may take a statistic across samples"
_CHOICE = "draws a single number for the whole batch. Draw that with the module `random`"
_OF_MASK = {"sum", "to", "float", "double", "type_as", "unsqueeze", "view", "flatten", "getitem"}


@functools.cache
def watch_compiled_code() -> None:
    if available(Feature.COMPILED_GRAPHS) and available(Feature.FUNCTION_MODES):
        graphs.watch_compiler(lambda plain, compiled: _Graph(plain, compiled).run, _enter_gap)


def _enter_gap() -> None:
    if rank_streams.running_model() is not None:
        note_gap()
        rank_streams.watch_choices()
        tracer.follow_model()


class _Graph:
    def __init__(self, plain: fx.GraphModule, compiled: graphs.Run) -> None:
        self._plain, self._compiled = plain, compiled
        self._is_judged = False
        self._obstacle: str | None = None
        self._origins: Sequence[Origin | None] = ()  # Of its results.

    def run(self, *args: Any) -> Any:
        if not self._is_judged:
            self._judge(args)
        if self._obstacle:
            if self._obstacle == _CHOICE:
                rank_streams.watch_choices(anew=True)
            tracer.follow_model()
            return self._plain(*args)
        if not (tracer.passes or tracer.watched):
            return self._compiled(*args)
        with tracer.aside():
            results = self._compiled(*args)
        pairs = zip(leaves(results), self._origins if tracer.passes else (), strict=False)
        tracer.adopt(leaves(args), [(each, _of_real(each, o)) for each, o in pairs if o])
        return results

    def _judge(self, args: Any) -> None:
        """At its first call between a model's call and the backward pass."""
        recent = [each for each in list(latest.values()) if each.is_recent and each.has_graph]
        if not (recent and torch.is_grad_enabled()) or is_running():
            return
        self._is_judged, model = True, rank_streams.running_model()
        forward = recent[-1] if model is None else latest.get(model, recent[-1])
        if forward.ranks == 1:
            return
        with tracer.aside():
            if model is not None and model.training and _draws_choice(self._plain, forward.samples):
                self._obstacle = _CHOICE
            elif all(map(is_followable, leaves(args))):
                self._obstacle = self._rehearse(args, forward, model is not None)
        if self._obstacle and get_rank() == 0:
            say_once(f"a graph of torch.compile runs uncompiled, since it {self._obstacle}")

    def _rehearse(self, args: Any, forward: MarkedForward, is_in_model: bool) -> str | None:
        def follow(fakes: list[Any]) -> list[Tensor]:
            for fake, origin in zip(fakes, given, strict=True):
                if origin:
                    stand_in.note(fake, origin)
            with stand_in:
                return leaves(self._plain(*fakes))

        def judge(results: list[Tensor]) -> str | None:
            """Outside the fake mode, which cannot read the numbers that autograd has kept."""
            origins = [stand_in.known(each) for each in results]
            self._origins = [each and _without_fakes(each) for each in origins]
            with torch.no_grad():
                pairs = zip(results, origins, strict=True)
                found = (_obstacle_in(each, origin or Origin(), forward) for each, origin in pairs)
                has_loss = any(each.numel() == 1 and each.grad_fn for each in results)
                if has_loss and size_factor_in(self._plain, forward.samples):
                    return _LOSS
                is_floored = has_loss and _hides_floor(self._plain)
                return _FLOOR if is_floored else next(filter(None, found), None)

        model = forward.model()
        state = () if model is None else (*model.parameters(), *model.buffers())
        stand_in = tracer.stand_in(forward.share, forward.samples, is_in_model)
        own = set(map(id, state))
        given = [
            stand_in.guess(each, tracer) if torch.is_tensor(each) and id(each) not in own else None
            for each in args
        ]
        try:
            return judge(graphs.with_fakes(follow, args, get_device().type))
        except Exception as error:  # noqa: BLE001 (an operator may fail without values)
            cause = f"could not be followed ({type(error).__name__})"
            return f"{cause}. TORCHCREW_CHECKS=0 compiles it" if are_checks_on() else None


def _draws_choice(graph: fx.GraphModule, samples: int) -> bool:
    names = ((getattr(node.target, "__name__", node.target), node) for node in graph.graph.nodes)
    return any(
        rank_streams.is_single_draw(name, node.meta.get("example_value"), samples)
        for name, node in names
    )


def _hides_floor(graph: fx.GraphModule) -> bool:
    """Whether a count has a floor, and is not that of a mask which would leave a sum empty."""

    def name_of(node: Any) -> Any:
        return getattr(target := getattr(node, "target", None), "__name__", target)

    def mask_in(node: Any) -> Any:
        return mask_in(node.args[0]) if name_of(node) in _OF_MASK and node.args else node

    nodes = [node for node in graph.graph.nodes if node.args]
    summed = (node.args[0] for node in nodes if name_of(node) == "sum")
    masks = [mask_in(each) for node in summed if name_of(node) == "mul" for each in node.args]
    for node in nodes:
        value, floor = node.meta.get("example_value"), (*node.args[1:], *node.kwargs.values())
        is_count = torch.is_tensor(value) and not (value.dim() or value.requires_grad)
        if is_count and floor and name_of(node) in sources.FLOORS:
            is_tiny = isinstance(floor[0], float) and floor[0] <= TINY
            if not (is_tiny or (floor[0] == 1 and mask_in(node.args[0]) in masks)):
                return True
    return False


def _obstacle_in(result: Tensor, origin: Origin, forward: MarkedForward) -> str | None:
    is_loss = result.numel() == 1 and result.grad_fn is not None
    if any(is_loss or not each.is_of_model for each in origin.statistics) and are_checks_on():
        return _STATISTIC if result.requires_grad or result.numel() > 1 else None
    if not is_loss:
        return _LOSS if origin.formula and result.requires_grad else None
    terms.mark(result.grad_fn, forward)
    found, _ = terms.read_loss([(result, None)])
    of_data = [term for term in found if terms.may_be_of_data(term.node)]
    kinds = map(terms.kind_of, nodes_above(result, found))
    is_in_pieces = of_data and any(kind.startswith(("Clamp", "Relu")) for kind in kinds)
    return _LOSS if is_in_pieces or not all(map(_is_plain_mean, of_data)) else None


def _is_plain_mean(term: terms.Term) -> bool:
    """Whether the divisors that a compiled graph shows are enough to weigh it."""
    samples = term.forward.samples or 1
    if term.kind == "other":
        return isinstance(term.node, BackwardCFunction)  # Nothing more would be seen of it.
    if term.kind == "joined" or tracer.averages_sums(term.node):
        return False
    if term.forward.share.samples is not None and not tracer.has_judged(term.node):
        is_in_loop = samples > 1 and terms.picks_one_sample(term, samples)
        if (is_in_loop and not term.divisors) or terms.statistic_in(term):
            return False
    if term.kind == "mean":
        computed: list[Any] = list(filter(graphs.is_fake, term.multipliers))
        return all(each.is_floating_point() for each in computed)
    counts = (graphs.is_fake(n) or sums.counts_elements(term, float(n)) for n in term.divisors)
    return any(counts)


def _without_fakes(origin: Origin) -> Origin:
    total = origin.formula
    kept = Total(total.kind, torch.empty(0), None, total.number) if type(total) is Total else None
    firm = (Statistic(s.name, torch.empty(0)) for s in origin.statistics if not s.is_of_model)
    return replace(origin, formula=kept, statistics=tuple(firm))


def _of_real(result: Tensor, origin: Origin) -> Origin:
    if result.numel() == 1 and result.grad_fn:
        return Origin(formula=Total.of("loss", result, tracer.samples), is_sure=False)
    witnessed = (each._replace(witness=witness_of(result)) for each in origin.statistics)
    origin = replace(origin, statistics=tuple(witnessed))  # Such as a maximum, to be logged.
    if type(total := origin.formula) is Total:
        return replace(origin, formula=Total.of(total.kind, result, total.number))
    return origin
