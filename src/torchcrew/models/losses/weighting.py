"""Weigh each rank's part of a loss, so that the ranks' mean gradient is the global batch's.

A wrapped model marks its outputs. When backward starts from a loss that comes from them, the ranks
compare the loss's terms, and scale the gradient of each. That is above synchronised BatchNorm,
which mixes the ranks' gradients.
"""

import functools
import pickle
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchcrew.models.losses import closures, exchange, sums, terms, totals
from torchcrew.models.losses.accounts import LossAccount, account_of
from torchcrew.models.losses.backward import Roots, Run, around_backward
from torchcrew.models.losses.curves import Curve, Number, Operand
from torchcrew.models.losses.factors import (
    RankNumbers,
    by_samples,
    factors_of,
    factors_of_unpaired,
    line_up,
)
from torchcrew.models.losses.forwards import MarkedForward, latest, waiting_for
from torchcrew.models.losses.gradients import scale_terms, times
from torchcrew.models.losses.refusals import refuse_unweighable
from torchcrew.models.losses.terms import Term
from torchcrew.models.losses.tracing import tracer
from torchcrew.models.losses.unfollowed import with_statistics
from torchcrew.runtime import shares, updates
from torchcrew.runtime.devices import get_device
from torchcrew.torch_private.layers import is_joining

# The latest plain mean that needed no weighing: all that its account depends on, the account, and
# its pickle.
_unweighed: tuple[object, LossAccount, bytes] | None = None


@functools.cache
def install() -> None:
    around_backward(_weighed)
    updates.watch()


def _weighed(roots: Roots, options: dict[str, Any], run: Run) -> None:
    if is_followed := tracer.is_stacked:
        tracer.enter_backward(bool(options.get("retain_graph")))
    if not (latest and dist.is_initialized()):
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
        for each in list(latest.values()):
            each.is_recent = False


def _outline_of(roots: Roots) -> tuple[object, Any]:
    """All that the account of a plain mean depends on, and its forward pass. Else both are None."""
    if len(roots) > 1 or roots[0][1] is not None or tracer.passes or closures.running:
        return None, None
    if tracer.watched:
        return None, None
    outline, forward = terms.outline_of(roots[0][0])
    if forward is None:
        return None, None
    exchanges = (forward.by_store.count, forward.by_store.missed) if forward.by_store else 0
    return (outline, forward.share, forward.samples, exchanges), forward


def _weigh(
    roots: Roots,
    is_whole: bool,
    outline: object,
    heard: tuple[list[LossAccount], int] | None,
    undo: ExitStack,
) -> MarkedForward | None:
    """Returns the loss's forward pass. If the ranks have exchanged already, `heard` has that."""
    global _unweighed
    found, curves = terms.read_loss(roots)
    forward = next((term.forward for term in found if term.forward), None) or waiting_for(roots)
    if forward is None:
        return None
    values: list[Tensor] = []
    account = with_statistics(account_of(found, curves, forward, values), roots, found)
    accounts, place = heard or _exchange(account, forward, is_whole)
    joined = {(term.node, term.output): term for term in found if term.kind == "joined"}
    formulas = [terms.formula_of(node) for node, _ in joined]
    forms = {
        (bool(each.operands), frozenset((row.form(), row.operations) for row in each.rows))
        for each in accounts
    }
    tracer.end_pass(frozenset(forms), formulas)
    if any(each.needs_watching for each in accounts):
        tracer.watch()
    refuse_unweighable(accounts, forward)
    factors: list[Any]
    if (has_floor := any(row.floor for row in account.rows)) and len(accounts) == 1:
        accounts = accounts * forward.ranks
    if not accounts:  # The others may never come. The loader's counts are all that is known.
        weights = ((term.forward or forward).share.weight for term in found)
        factors = [
            forward.ranks * (weight > 0) if row.is_total else weight
            for row, weight in zip(account.rows, weights, strict=True)
        ]
        if forward.by_store and is_whole and not forward.is_synced:
            divisors = [(row.own_divisor, row.divisors) for row in account.rows]
            forward.by_store.miss((divisors, account.operands, [float(each) for each in values]))
    elif not (values or has_floor) and all(each == account for each in accounts):
        factors = [forward.ranks if row.is_total else 1 for row in account.rows]
        if outline:
            _unweighed = outline, account, pickle.dumps(account)
    else:
        everyones = _compare(accounts, found, curves, _table(accounts, values, forward), undo)
        factors = [each[place].item() if each.is_cpu else each[place] for each in everyones]
        factors = [factors[min(number, len(factors) - 1)] for number in range(len(found))]
    if joined and accounts:
        factors = [1 if t.kind == "joined" else f for t, f in zip(found, factors, strict=True)]
        is_real = forward.share.weight > 0
        for edge, formula in zip(joined, formulas, strict=True):
            totals.join(formula, GradientEdge(*edge), forward.groups, is_real, undo)
    scale_terms(found, factors, undo)
    if closures.running and accounts and found and roots[0][0].numel() == 1:
        first = next((number for number, term in enumerate(found) if term.forward), 0)
        closures.running[-1].groups = forward.groups
        closures.running[-1].correction += (factors[first] - 1) * roots[0][0].reshape(())
    return forward


def _compare(
    accounts: list[LossAccount],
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


def _exchange(
    account: LossAccount, forward: MarkedForward, is_whole: bool
) -> tuple[list[LossAccount], int]:
    """The ranks' accounts and this rank's place. Only its own if all are known to be the same."""
    if (by_store := forward.by_store) is None:
        return exchange.gather(account, forward.groups)
    model, (group,) = forward.model(), forward.groups
    if model is None or is_joining(model):
        return [], 0
    if forward.is_spent or not (forward.is_synced and is_whole):
        kind = (forward.share.samples is None,) if is_whole and not forward.is_spent else None
        return by_store.gather(account, kind) or [], dist.get_rank(group)
    forward.is_spent = True
    by_store.close()
    all_same, message = getattr(model, "_all_same", None), _pickled(account)
    if all_same and all_same(message) and not account.on_device:
        accounts, place = [account], 0
    else:
        messages, place = exchange.gather(message, forward.groups)
        accounts = [account if each == message else pickle.loads(each) for each in messages]
    by_store.reopen([each.store_exchanges for each in accounts])
    return accounts, place


def _pickled(account: LossAccount) -> bytes:
    return _unweighed[2] if _unweighed and account is _unweighed[1] else pickle.dumps(account)


def _table(
    accounts: list[LossAccount], values: list[Tensor], forward: MarkedForward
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

    done: dict[Curve, tuple[list[Tensor], list[Tensor]]] = {}

    # It is given itself, since a closure that refers to itself would keep the graph in a cycle.
    def join(curve: Curve, recurse: Any) -> tuple[list[Tensor], list[Tensor]]:
        if curve in done:
            return done[curve]
        columns, owns, joined = iter(columns_of[curve]), [], []
        for operand in curve.operands:
            owns.append(rest := next(columns))
            factor, even = factor_of(operand)
            total: Number = 0.0
            for inner, _ in operand.inner:
                coefficients = next(columns)
                if columns_of[inner]:
                    on_ranks, on_all = (inner.at(*values) for values in recurse(inner, recurse))
                    rest = rest - coefficients * on_ranks
                    if is_total(inner.operands[0]) and not is_total(operand):
                        on_all = on_all / (even > 0).sum()  # Each coefficient has one rank's count.
                    total = total + times(coefficients, even).mean() * on_all
            joined.append(total + times(rest, factor).mean())
        return done.setdefault(curve, (owns, joined))

    return {curve: join(curve, join)[1] for curve, columns in columns_of.items() if columns}
