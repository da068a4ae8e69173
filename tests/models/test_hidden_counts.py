"""What a loss's graph does not show gives the weights of one process, or is refused."""

import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchcrew as tc
from tests.models.test_batch_statistics import dice
from tests.models.test_losses import (
    JOINED,
    LENGTH,
    Net,
    accumulated,
    differing,
    each,
    entropy,
    of_logits,
    sharded,
    tokens,
    trained,
)
from tests.support.models import assert_same, error_of
from tests.support.ranks import on_ranks
from torchcrew.models.losses import doubts, exchange, tracing


class Fused(torch.autograd.Function):
    """Cross entropy that computes its gradient at once, as a fused kernel does."""

    @staticmethod
    def forward(context, logits, y, over):
        kept = (y >= 0)[..., None]
        slopes = (logits.softmax(-1) - F.one_hot(y.clamp(min=0), logits.size(-1))) * kept
        total = each(logits, y).sum()
        if over == "nothing":
            context.save_for_backward(slopes)
            return total
        count = kept.sum().item() if over == "tokens" else len(y)
        context.save_for_backward(slopes / count)
        return total / count

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0] * gradient, None, None


def reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=True)


def squares(logits):
    return logits.tanh().square().sum()


STATE = SimpleNamespace(scale=101, factor=0.0123, weight=0.1)
RIGHT = {
    "over samples": lambda logits, y: Fused.apply(logits, y, "samples"),
    "no token left out": lambda logits, y: reentrant(entropy, logits, y.clamp(min=0)),
    "divided afterwards": lambda logits, y: Fused.apply(logits, y, "nothing") / tokens(y),
    "a count of all ranks": lambda logits, y: (
        squares(logits) / tc.all_reduce(int(tokens(y)), "mean")
    ),
    "a count that stays": lambda logits, y: (
        squares(logits) / torch.tensor(14 / tc.get_world_size()).item()
    ),
}
REFUSED = {
    "takes a count": [
        lambda logits, y: Fused.apply(logits, y, "tokens") / 2,
        lambda logits, y: reentrant(entropy, logits, y),
    ],
    "hides that it is a sum": [lambda logits, y: Fused.apply(logits, y, "nothing")],
    "same number in 8 updates": [
        lambda logits, y: squares(logits) / STATE.scale,
        lambda logits, y: squares(logits) * STATE.factor,
        lambda logits, y: STATE.weight * entropy(logits, y, reduction="sum"),
    ],
}


def _train(loss):
    return trained(tc.wrap_model(Net()), sharded(doubts.UPDATES * JOINED), of_logits(loss))


def _right():
    return {name: _train(loss) for name, loss in RIGHT.items()}


def test_a_count_that_the_graph_hides():
    assert differing(on_ranks(2, _right)[0], _right()) == {}


def _refusals():
    return [(words, error_of(_train, loss)) for words in REFUSED for loss in REFUSED[words]]


def test_what_would_be_weighed_wrongly_is_refused():
    for errors in on_ranks(2, _refusals):
        assert [(words, error) for words, error in errors if words not in error] == []


class Centred(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x - x.mean(self.dim, keepdim=True)


def _with_layer(layer):
    model = tc.wrap_model(nn.Sequential(Net(), layer.double(), nn.Tanh()))
    return trained(model, sharded(2 * JOINED + 1), of_logits(entropy))


def _harmless_layers():
    norm = nn.InstanceNorm1d(LENGTH, track_running_stats=True)
    return {"each sample": _with_layer(Centred(1)), "running statistics": _with_layer(norm)}


def _layers():
    return _harmless_layers(), error_of(_with_layer, Centred(0))


def test_only_a_layer_that_mixes_samples_is_refused():
    for results, error in on_ranks(2, _layers):
        assert differing(results, _harmless_layers()) == {}
        assert "across the batch" in error


def _gradient_of_a_rare_term():
    model = tc.wrap_model(Net())
    unchecked = mock.patch.dict("os.environ", TORCHCREW_CHECKS="0")  # Or its first step is refused.
    with mock.patch.object(tracing, "_FIRST_WAIT", 1), unchecked:
        for step, (x, _) in enumerate(sharded(60 * JOINED), 1):
            model.zero_grad()
            p = model(x).sigmoid()
            (p.mean() if step % 20 else dice(p, p.detach().round()).cosh().sin()).backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_term_that_comes_after_the_wait_has_ended_is_awaited_longer():
    assert_same(on_ranks(2, _gradient_of_a_rare_term), [_gradient_of_a_rare_term()] * 2)


def _missed_pass(loss):
    """The second rank begins only when the first has given up."""
    model = tc.wrap_model(Net())
    x, y = next(iter(sharded(JOINED)))
    with mock.patch.object(exchange, "_TIMEOUT", 0.01):
        for rank in range(2):
            if rank == tc.get_rank():
                with tc.no_sync(model):
                    loss(model(x), y).backward()
            tc.barrier()
    loss(model(x), y).backward()
    return "went on"


def _missed_passes():
    return _missed_pass(lambda logits, y: logits.mean()), error_of(_missed_pass, entropy)


def test_a_missed_pass_under_no_sync_is_refused_if_the_divisors_differ():
    for result, error in on_ranks(2, _missed_passes):
        assert result == "went on"
        assert "barrier()" in error


def _late_rank():
    model = tc.wrap_model(Net())
    accumulated(model, sharded(2 * JOINED), unsynced=True)
    with mock.patch.object(exchange, "_TIMEOUT", 0.01):
        time.sleep(0.3 * tc.get_rank())
        return accumulated(model, sharded(2 * JOINED), unsynced=True)


def test_ranks_that_have_kept_in_step_wait_for_a_late_one():
    assert_same(on_ranks(2, _late_rank), [_late_rank()] * 2)
