"""Weigh each rank's part of a loss, so that the ranks' mean gradient is the global batch's.

A wrapped model marks its outputs. When backward starts from a loss that comes from them, the ranks
compare the loss's terms, and scale the gradient of each. That is above synchronised BatchNorm,
which mixes the ranks' gradients.
"""

import functools
import itertools
import math
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchcrew.errors import UsageError
from torchcrew.models.batchnorm import Groups, prepare_for_padding
from torchcrew.models.consistency.findings import are_checks_on
from torchcrew.models.losses import exchange, sums, terms, totals
from torchcrew.models.losses.backward import Roots, Run, around_backward, is_running
from torchcrew.models.losses.curves import Curve, Number, Operand
from torchcrew.models.losses.factors import (
    OnDevice,
    RankNumbers,
    Sent,
    TermAccount,
    by_samples,
    factors_of,
    factors_of_unpaired,
    line_up,
)
from torchcrew.models.losses.terms import Term
from torchcrew.models.losses.tracing import tracer
from torchcrew.runtime import shares
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.nested import leaves
from torchcrew.torch_private.autograd import untraced
from torchcrew.torch_private.layers import is_joining


@dataclass
class MarkedForward:
    """A forward pass of a wrapped model, as the graph remembers it."""

    model: "weakref.ref[nn.Module]"
    groups: Sequence[exchange.Group]
    by_store: exchange.StoreExchange | None  # None for a sharded model.
    share: shares.Share
    samples: int
    is_synced: bool  # False under DDP's no_sync.
    has_graph: bool
    is_recent: bool = True  # Whether no backward pass has run since.
    is_spent: bool = False  # DDP reduces once for each forward pass.


class _LossAccount(NamedTuple):
    """What a rank tells the others at the start of a backward pass."""

    rows: list[TermAccount]
    operands: list[tuple[Sent, ...]]  # For each curve: values, each with its inner coefficients.
    samples: int  # For ranks whose losses have different terms.
    on_device: int
    store_exchanges: int
    statistics: tuple[tuple[str, list[float]], ...] = ()  # See origins.Statistic.


@dataclass
class _Closure:
    """What the backward passes inside an optimizer's closure have shown."""

    groups: Sequence[exchange.Group] = ()
    correction: Number = 0.0  # From this rank's loss to its part of the joined one.


_INSIDE_CURVE = "inside a curve"

_latest: "weakref.WeakKeyDictionary[nn.Module, MarkedForward]" = weakref.WeakKeyDictionary()
_closures: list[_Closure] = []
# The latest plain mean that needed no weighing: all that its account depends on, and the account.
_unweighed: tuple[object, _LossAccount] | None = None
# For each model's sums, by their place in the loss: the factor so far, if it is a fixed weight.
_weights: "weakref.WeakKeyDictionary[Any, dict[object, float | None]]" = weakref.WeakKeyDictionary()


def weigh_by_hooks(model: nn.Module, peers: Groups | None = None) -> None:
    """For FSDP and torch's DDP. Our DDP calls the two functions itself, and needs no hook."""
    if peers is not None:
        vars(model)["_weighed_over"] = peers
    model.register_forward_pre_hook(before_forward, with_kwargs=True, prepend=True)
    model.register_forward_hook(after_forward)


@untraced
def before_forward(model: nn.Module, args: Any, kwargs: Any) -> None:
    if not dist.is_initialized():
        return
    if tracer.is_stacked:
        tracer.pause()
    inputs = leaves((args, kwargs))
    share = shares.take_step(inputs)
    if share.padded:
        prepare_for_padding(model)
    # A reentrant checkpoint runs a training step's forward pass without a graph at first.
    is_waiting = model in _latest and _latest[model].is_recent and _latest[model].has_graph
    if not torch.is_grad_enabled() and (is_waiting or not model.training):
        return
    if not any(parameter.requires_grad for parameter in model.parameters()):
        _latest.pop(model, None)  # Its backward pass does not communicate.
        return
    if model not in _latest:
        _install()
        tracer.look_again()
    samples = share.samples
    if samples is None:
        samples = next((each.size(0) for each in inputs if each.dim()), 1)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        groups = [None if model.process_group is dist.group.WORLD else model.process_group]
        by_store, reduces = exchange.store_exchange_of(groups[0]), model.require_backward_grad_sync
    else:
        groups = vars(model).get("_weighed_over", Groups([None])).groups
        by_store, reduces = None, True
    _latest[model] = MarkedForward(
        weakref.ref(model), groups, by_store, share, samples, reduces, torch.is_grad_enabled()
    )
    if tracer.passes and torch.is_grad_enabled() and not is_running():
        tracer.enter_model(model, inputs, share, samples)


@untraced
def after_forward(model: nn.Module, args: Any, output: Any) -> Any:
    if torch.is_grad_enabled() and (forward := _latest.get(model)):
        for tensor in leaves(output):
            if tensor.grad_fn is not None:
                terms.mark(tensor.grad_fn, forward)
        for tensor in leaves(args):  # A gradient penalty's graph leads here, past the outputs.
            if type(tensor) is Tensor and tensor.is_leaf and tensor.requires_grad:
                terms.mark(torch.autograd.graph.get_gradient_edge(tensor).node, forward)
        if tracer.passes and not is_running():
            tracer.leave_model(leaves(output))
    elif tracer.passes:
        tracer.resume()
    return output


@functools.cache
def _install() -> None:
    around_backward(_weighed)


def _weighed(roots: Roots, options: dict[str, Any], run: Run) -> None:
    if is_followed := tracer.is_stacked:
        tracer.enter_backward(bool(options.get("retain_graph")))
    if not (_latest and dist.is_initialized()):
        run()
        return
    is_whole, heard, is_even = options.get("inputs") is None, None, False
    outline, forward = _outline_of(roots)
    if _unweighed and _unweighed[0] == outline:
        accounts, _ = heard = _exchange(_unweighed[1], forward, is_whole)
        is_even = 0 < accounts.count(_unweighed[1]) == len(accounts)
    if is_even:
        run()
    else:
        with ExitStack() as undo:
            with torch.no_grad():
                forward = _weigh(roots, is_whole, outline, heard, undo)
            run()
    if is_followed:
        tracer.leave_backward()
    if forward is not None:
        shares.finish_step()
        for each in list(_latest.values()):
            each.is_recent = False


def _outline_of(roots: Roots) -> tuple[object, Any]:
    """All that the account of a plain mean depends on, and its forward pass. Else both are None."""
    if len(roots) > 1 or roots[0][1] is not None or tracer.passes or _closures:
        return None, None
    outline, forward = terms.outline_of(roots[0][0])
    if forward is None:
        return None, None
    exchanges = forward.by_store.count if forward.by_store else 0
    return (outline, forward.share, forward.samples, exchanges), forward


def _weigh(
    roots: Roots,
    is_whole: bool,
    outline: object,
    heard: tuple[list[_LossAccount], int] | None,
    undo: ExitStack,
) -> MarkedForward | None:
    """Returns the loss's forward pass. If the ranks have exchanged already, `heard` has that."""
    global _unweighed
    found, curves = terms.read_loss(roots)
    forward = next((term.forward for term in found if term.forward), None) or _by_leaves(roots)
    if forward is None:
        return None
    values: list[Tensor] = []
    account = _account(found, curves, forward, values)
    if tracer.passes:
        statistics = (each for root, _ in roots for each in tracer.statistics_in(root))
        account = account._replace(statistics=tuple(statistics))
    accounts, place = heard or _exchange(account, forward, is_whole)
    joined = {(term.node, term.output): term for term in found if term.kind == "joined"}
    formulas = [terms.formula_of(node) for node, _ in joined]
    forms = {
        (len(each.operands), *((r.form(), r.operations) for r in each.rows)) for each in accounts
    }
    tracer.end_pass(frozenset(forms), formulas)
    _refuse_ambiguous_sums(accounts)
    _refuse_statistics(accounts)
    _refuse_unlike_formulas(accounts)
    factors: list[Any]
    if not accounts:  # The others may never come. The loader's counts are all that is known.
        factors = [(term.forward or forward).share.weight for term in found]
    elif not values and all(each == account for each in accounts):
        factors = [_ranks_of(forward) if row.is_total else 1 for row in account.rows]
        if outline:
            _unweighed = outline, account
    else:
        everyones = _compare(accounts, found, curves, _table(accounts, values, forward), undo)
        factors = [each[place].item() if each.is_cpu else each[place] for each in everyones]
        factors = [factors[min(number, len(factors) - 1)] for number in range(len(found))]
    if joined and accounts:
        factors = [1 if t.kind == "joined" else f for t, f in zip(found, factors, strict=True)]
        is_real = forward.share.weight > 0
        for edge, formula in zip(joined, formulas, strict=True):
            totals.join(formula, GradientEdge(*edge), forward.groups, is_real, undo)
    _scale_terms(found, factors, undo)
    if _closures and accounts and found and roots[0][0].numel() == 1:
        first = next((number for number, term in enumerate(found) if term.forward), 0)
        _closures[-1].groups = forward.groups
        _closures[-1].correction += (factors[first] - 1) * roots[0][0].reshape(())
    return forward


def _refuse_ambiguous_sums(accounts: list[_LossAccount]) -> None:
    if any(row.is_ambiguous for each in accounts for row in each.rows):
        raise UsageError(
            "This loss is a sum with a weight for each element, and nothing shows whether the "
            "weights make a mean of it, so it may be right to add the ranks' gradients up or to "
            "average them. For a sum, multiply it by torchcrew.get_world_size(). For a mean, "
            "divide last, as in (values * weights).sum() / weights.sum()"
        )


def _refuse_statistics(accounts: list[_LossAccount]) -> None:
    names = [row.statistic for each in accounts for row in each.rows if row.statistic]
    if any(each.statistics for each in accounts):
        taken = [each.statistics for each in accounts if each.samples > 1]
        seen = [{value for _, witness in each for value in witness} for each in taken]
        alike = set.intersection(*seen) if seen else set()
        names += sorted(name for each in taken for name, own in each if alike.isdisjoint(own))
    if names and are_checks_on():
        raise UsageError(
            f"This loss takes the {names[0]} across the batch, and each rank sees only its own "
            f"samples. {totals.REMEDY}. To keep it within each rank, set TORCHCREW_CHECKS=0"
        )


def _refuse_unlike_formulas(accounts: list[_LossAccount]) -> None:
    formulas = [[row.formula for row in each.rows if row.formula] for each in accounts]
    if any(each != formulas[0] for each in formulas):
        raise totals.not_joinable("its form or its constants differ between the ranks")
    if any(_INSIDE_CURVE in each for each in formulas):
        raise totals.not_joinable("it is inside a function of a value that cannot be followed")


def _compare(
    accounts: list[_LossAccount],
    found: list[Term],
    curves: list[Curve],
    table: RankNumbers,
    undo: ExitStack,
) -> list[Tensor]:
    """All ranks' factors for each term, or one set for all terms if they cannot be paired."""
    columns = line_up([each.rows for each in accounts])
    if columns is None:
        totals = factors_of_unpaired([each.rows for each in accounts], table)
        return [
            by_samples([each.samples for each in accounts], table) if totals is None else totals
        ]
    factors = [factors_of(rows, table) for rows in columns]
    if len({(len(each.rows), *map(len, each.operands)) for each in accounts}) == 1:
        columns_of = {
            curve: [table.column(column) for column in zip(*sent, strict=True)]
            for curve, *sent in zip(curves, *(each.operands for each in accounts), strict=True)
        }
        for curve, values in _joined_operands(columns_of, found, factors).items():
            undo.callback(curve.derive_at(values).remove)
    return factors


def _ranks_of(forward: MarkedForward) -> int:
    return math.prod(map(dist.get_world_size, forward.groups))


def _by_leaves(roots: Roots) -> MarkedForward | None:
    """The forward pass that waits for a loss which reaches its parameters, but no output."""
    waiting = [pair for pair in list(_latest.items()) if pair[1].is_recent and pair[1].is_synced]
    nodes = list(terms.walk([root.grad_fn for root, _ in roots], set())) if waiting else []
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    for model, forward in waiting:
        if forward.has_graph and not reached.isdisjoint(map(id, model.parameters())):
            return forward
        if not forward.has_graph and any(_recomputes(node, model) for node in nodes):
            return forward
    return None


def _recomputes(node: Any, model: nn.Module) -> bool:
    """Whether the node is a reentrant checkpoint of the model, or of what may call it."""
    function = getattr(node, "run_function", None)
    owner = getattr(function, "__self__", function)
    is_layer = isinstance(owner, nn.Module) and model not in owner.modules()
    return function is not None and not is_layer


def _account(
    found: list[Term], curves: list[Curve], forward: MarkedForward, values: list[Tensor]
) -> _LossAccount:
    """`values` receives the numbers that lie on a device."""

    def send(number: Any) -> Sent:
        if not isinstance(number, Tensor):
            return float(abs(number) if isinstance(number, complex) else number)
        if hasattr(number, "to_local"):
            number = number.to_local()
        if _is_at_hand(number):
            return send(number.item())
        values.append(number)
        return OnDevice(len(values) - 1)

    constants = [_total_factor(term, (number, len(found))) for number, term in enumerate(found)]
    has_total = 1 in constants
    picks = [terms.picks_one_sample(term, forward.samples or 1) for term in found]
    loops = sum(picks) % (forward.samples or 1) == 0
    is_summed = loops and _is_summed_loop(list(itertools.compress(found, picks)), forward)
    rows = []
    for term, constant, is_pick in zip(found, constants, picks, strict=True):
        if term.kind == "joined":
            outline = _INSIDE_CURVE if term.below else terms.formula_of(term.node).outline()
            rows.append(TermAccount("joined", 1, is_real=True, is_of_data=True, formula=outline))
            continue
        if terms.is_of_shards(term):
            rows.append(TermAccount("other", 1, is_real=True, is_of_data=False))
            continue
        own, is_sum = term.forward or forward, sums.is_undivided(term)
        # Weights that add up to 1 make a mean of a sum.
        is_weighted = is_sum and not (term.multipliers or has_total or sums.is_unweighted(term))
        # With a script's own batches, what may be a sum is averaged, as DDP does.
        is_counted = own.share.samples is not None or terms.may_be_mean(term)
        is_total = constant is not None or (is_sum and has_total) or (is_pick and is_summed)
        is_shared = _ranks_of(own) > 1
        rows.append(
            TermAccount(
                term.kind,
                samples=own.samples if is_counted else 1,
                is_real=own.share.weight > 0,
                is_of_data=term.forward is not None and not term.below,
                is_total=is_total,
                constant=None if has_total or is_summed else constant,
                is_per_sample=is_weighted or (is_pick and (loops or term.is_selection)),
                is_selection=term.is_selection,
                shape=None if sums.is_over_a_count(term) else term.shape,
                own_divisor=send(term.count),
                elements=send(term.elements) if term.divisors else 0.0,
                divisors=tuple(map(send, term.divisors)),
                multipliers=tuple(map(send, term.multipliers)),
                statistic=_statistic_in(term) if is_shared and tracer.passes else None,
                operations=zlib.crc32("".join(node.name() for node in term.way[:3]).encode()),
                is_ambiguous=is_shared and not is_total and sums.may_be_weighted_mean(term),
            )
        )
    of_one_sample = {
        number for number, row in enumerate(rows) if row.is_per_sample and picks[number]
    }

    def numbers_of(curve: Curve) -> Iterator[Number]:
        below = {number for operand in curve.operands for number in operand.terms}
        if 0 < len(below & of_one_sample) * (forward.samples or 1) <= len(of_one_sample):
            return  # It is of one sample, in a loop over them, and right as it is.
        for operand in curve.operands:
            yield operand.value
            yield from (coefficient for _, coefficient in operand.inner)

    operands = [tuple(map(send, numbers_of(curve))) for curve in curves]
    exchanges = forward.by_store.count if forward.by_store else 0
    samples = next((row.samples for row in rows if row.is_of_data), forward.samples)
    return _LossAccount(rows, operands, samples, len(values), exchanges)


def _statistic_in(term: Term) -> str | None:
    """By the graph, for a term that the tracer could not follow, such as one inside a model."""
    is_judged = tracer.has_gathered or tracer.has_judged(term.node)
    return None if is_judged else terms.statistic_in(term)


def _is_summed_loop(picked: list[Term], forward: MarkedForward) -> bool:
    """Whether these terms, each of one sample of a sharded batch, are meant as a sum."""
    if not picked or (samples := forward.share.samples) is None:
        return False
    known = _weights.setdefault(forward.model(), {})
    if samples > 1:  # With one sample, `output[0]` is no sign of a loop.
        known["loop"] = 1.0 if len(picked) == samples and sums.is_plain_loop(picked) else None
    return known.get("loop") is not None


def _is_at_hand(number: Tensor) -> bool:
    return number.is_cpu


def _total_factor(term: Term, place: object) -> float | None:
    """The factor of a sum that can only be meant as one. One over a count changes in time."""
    if term.kind != "sum" or term.forward is None or (model := term.forward.model()) is None:
        return None
    known = _weights.setdefault(model, {})
    if term.divisors and known.get(place, 1) is None:
        return None  # A closer look may wait for the device.
    factor = sums.constant_factor(term, _ranks_of(term.forward))
    if factor == 1 and not term.divisors:
        is_one_over_one = known.get(place, 1) is None and 1 in map(float, term.multipliers)
        return None if is_one_over_one else factor
    is_fixed = known[place] == factor if place in known else factor and sums.is_weight(term, factor)
    known[place] = factor if is_fixed else None
    return known[place]


def _exchange(
    account: _LossAccount, forward: MarkedForward, is_whole: bool
) -> tuple[list[_LossAccount], int]:
    """The ranks' accounts and this rank's place. Only its own if all are known to be the same."""
    if (by_store := forward.by_store) is None:
        return exchange.gather(account, forward.groups)
    model, (group,) = forward.model(), forward.groups
    if model is None or is_joining(model):
        return [], 0
    if forward.is_spent or not (forward.is_synced and is_whole):
        in_step = is_whole and not forward.is_spent and forward.share.samples is not None
        return by_store.gather(account, in_step) or [], dist.get_rank(group)
    forward.is_spent = True
    by_store.close()
    all_same = getattr(model, "_all_same", None)
    if all_same and all_same(repr(account).encode()) and not account.on_device:
        accounts, place = [account], 0
    else:
        accounts, place = exchange.gather(account, forward.groups)
    by_store.reopen([each.store_exchanges for each in accounts])
    return accounts, place


def _table(
    accounts: list[_LossAccount], values: list[Tensor], forward: MarkedForward
) -> RankNumbers:
    length = max(account.on_device for account in accounts)
    if not length:
        return RankNumbers(None)
    device = get_device()
    own = torch.zeros(length, dtype=torch.float64, device=device)
    if values:
        own[: len(values)] = torch.stack([v.to(device, torch.float64).reshape(()) for v in values])
    return RankNumbers(exchange.gather_on_device(own, forward.groups))


def _joined_operands(
    columns_of: dict[Curve, list[Tensor]], found: list[Term], factors: list[Tensor]
) -> dict[Curve, list[Tensor]]:
    """Each curve's operands on the global batch, from what the ranks have sent for it."""

    def is_total(operand: Operand) -> bool:
        return len(operand.terms) == 1 and sums.is_total_inside(found[operand.terms[0]], operand)

    def factor_of(operand: Operand) -> tuple[Tensor, Tensor]:
        """The ranks' factors for what lies right below it, and the same with a mean of 1."""
        if not operand.terms:
            return (one := torch.ones((), device="cpu")), one
        is_direct = {n: found[n].below[-1] is operand for n in operand.terms}
        best = max(operand.terms, key=lambda n: (is_direct[n], found[n].forward is not None))
        even = factors[best] / factors[best].mean()
        if is_total(operand):
            return (even > 0) * len(even), even
        return factors[best] if is_direct[best] else even, even

    @functools.cache
    def join(curve: Curve) -> tuple[list[Tensor], list[Tensor]]:
        columns, owns, joined = iter(columns_of[curve]), [], []
        for operand in curve.operands:
            owns.append(rest := next(columns))
            factor, even = factor_of(operand)
            total: Number = 0.0
            for inner, _ in operand.inner:
                coefficients = next(columns)
                if columns_of[inner]:
                    on_ranks, on_all = (inner.at(*values) for values in join(inner))
                    rest = rest - coefficients * on_ranks
                    if is_total(inner.operands[0]) and not is_total(operand):
                        on_all = on_all / (even > 0).sum()  # Each coefficient has one rank's count.
                    total = total + _times(coefficients, even).mean() * on_all
            joined.append(total + _times(rest, factor).mean())
        return owns, joined

    return {curve: join(curve)[1] for curve, columns in columns_of.items() if columns}


def _scale_terms(found: list[Term], factors: list[Any], undo: ExitStack) -> None:
    edges: dict[object, list[tuple[Term, Any]]] = {}
    for term, factor in zip(found, factors, strict=True):
        edges.setdefault((term.parent, term.node, term.output), []).append((term, factor))
    for branches in edges.values():
        term, factor = branches[0]
        if len(branches) > 1:
            factor = _scale_branches(branches, undo)
        if getattr(factor, "is_cpu", True) and factor == 1:
            continue
        node, place = term.parent or (term.node, term.output)
        register = node.register_hook if term.parent else node.register_prehook
        undo.callback(register(functools.partial(_scale, place, factor)).remove)


def _scale_branches(branches: list[tuple[Term, Any]], undo: ExitStack) -> Any:
    """The factor for a compiled loss of several terms. A stored divisor is changed instead."""
    fixed = [factor for term, factor in branches if term.stored is None]
    common, *others = fixed or [sum(factor for _, factor in branches) / len(branches)]
    if any(abs(other - common) > 1e-6 for other in others):
        raise UsageError(
            "This loss adds up means whose divisors differ between the ranks, and torch.compile "
            "has fused them, so they cannot be weighed apart. Compute the loss outside the "
            "compiled code, or return each mean by itself and add them up there"
        )
    for stored, factor in {t.stored: f for t, f in branches if t.stored is not None}.items():
        undo.callback(stored.data.copy_, stored.clone())
        ratio = torch.ones_like(stored, dtype=torch.float64) * common / factor
        stored.data.mul_(ratio.nan_to_num(1.0, 1.0))
    return common


def _scale(place: int, factor: Any, gradients: Any, *_: Any) -> Any:
    if gradients[place] is None:
        return None
    return (*gradients[:place], _times(gradients[place], factor), *gradients[place + 1 :])


def _times(value: Tensor, factor: Any) -> Tensor:
    """A factor of 0 gives 0, also of the NaN that a rank without any token has."""
    if not torch.is_tensor(factor):
        return value * factor if factor else torch.zeros_like(value)
    return torch.where(factor == 0, 0, value * factor).to(value.dtype)


def _join_closure(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """L-BFGS chooses its steps by the loss, so every rank must see that of the global batch."""
    if tracer.is_stacked and not torch.compiler.is_compiling():
        tracer.leave_stack()
    if not isinstance(optimizer, torch.optim.LBFGS):
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": functools.partial(_joined_loss, kwargs["closure"])}
    return (args[0], *(functools.partial(_joined_loss, each) for each in args[1:])), kwargs


def _joined_loss(closure: Callable[[], Any]) -> Any:
    _closures.append(seen := _Closure())
    try:
        loss = closure()
    finally:
        _closures.pop()
    if not seen.groups:
        return loss
    with torch.no_grad():
        parts, _ = exchange.gather(float(loss + seen.correction), seen.groups)
    joined = math.fsum(parts) / len(parts)
    return torch.full_like(loss, joined) if torch.is_tensor(loss) else joined


# Not with the rest: the first forward pass may be inside a step already.
register_optimizer_step_pre_hook(_join_closure)
