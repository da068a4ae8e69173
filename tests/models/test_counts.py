"""A number that divides or multiplies a loss is joined over the ranks only if it is a count."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc
from tests.models.test_hidden_counts import Fused, reentrant
from tests.models.test_losses import (
    JOINED,
    LENGTH,
    WORDS,
    Net,
    differing,
    each,
    entropy,
    of_logits,
    sentences,
    sharded,
    trained,
)
from tests.support.models import error_of
from tests.support.ranks import on_ranks

SCALE = 12
SETTINGS = SimpleNamespace(
    weight=3, scale=12, steps=2, factor=0.0123, tokens=JOINED * LENGTH * WORDS
)
STATE = SimpleNamespace(scale=12)
# In each step, which samples have a positive. The last two come after the followed passes.
POSITIVES = [[0], [2, 3], [], *[list(range(JOINED))] * 7, [5], [], [0]]


def errors(logits):
    return (logits.tanh() * 0.3 - 0.1).square()


def with_positives(steps):
    x, y = sentences(len(steps) * JOINED - 1).tensors
    y = torch.zeros_like(y)
    for step, samples in enumerate(steps):
        y[[step * JOINED + each for each in samples], 0] = 1
    return tc.shard(DataLoader(TensorDataset(x, y), JOINED // tc.get_world_size()))


def in_place(logits, y):
    count = y.sum().double()
    count.clamp_(min=1)
    return errors(logits).sum() / count


def reassigned(logits, y):
    count = y.sum().item()
    count = max(count, 1)
    assert torch.vmap(lambda row: row.sum().clamp(min=1) > 0)(y).all()
    loss = errors(logits).sum()
    loss /= count
    return loss


def as_detr(logits, y):
    count = tc.all_reduce(y.sum().double())
    return errors(logits).sum() / torch.clamp(count / tc.get_world_size(), min=1).item()


FLOORED = {
    "clamp": lambda logits, y: errors(logits).sum() / y.sum().clamp(min=1),
    "a higher floor": lambda logits, y: errors(logits).sum() / (2 * y.sum().clamp_min(3).double()),
    "maximum": lambda logits, y: errors(logits).sum() / torch.max(torch.tensor(1), y.sum()),
    "inverse": lambda logits, y: errors(logits).sum() * (1 / y.sum().double().clamp(min=1)),
    "max of a tensor": lambda logits, y: errors(logits).sum() / max(y.sum(), 1),
    "max of an item": lambda logits, y: errors(logits).sum() / max(1, y.sum().item()),
    "max of a length": lambda logits, y: errors(logits).sum() / max(len(y.nonzero()), 1),
    "max, doubled": lambda logits, y: errors(logits).sum() / (2 * max(int(y.sum()), 1)),
    "divided first": lambda logits, y: (errors(logits) / y.sum().clamp(min=1)).sum(),
    "where": lambda logits, y: errors(logits)[..., 0].where(y > 0, 0).sum() / y.sum().clamp(min=1),
    "beside a mean": lambda logits, y: (
        0.5 * each(logits, y).sum() / y.sum().clamp(min=1) + logits.square().mean()
    ),
    "in place": in_place,
    "reassigned": reassigned,
    "as DETR": as_detr,
}


def _floored():
    losses = {name: of_logits(loss) for name, loss in FLOORED.items()}
    losses["in the model"] = lambda model, x, y: model(x, y, FLOORED["clamp"])["loss"]
    results = {
        name: trained(tc.wrap_model(Net()), with_positives(POSITIVES), loss)
        for name, loss in losses.items()
    }
    epsilon = of_logits(lambda logits, y: 1e-13 * errors(logits).sum() / (y.sum().double() + 1e-12))
    return results | {"epsilon": trained(tc.wrap_model(Net()), with_positives(POSITIVES), epsilon)}


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.long)])
def test_a_count_gets_its_floor_after_the_ranks_have_added_it_up(ranks):
    assert differing(on_ranks(ranks, _floored)[0], _floored()) == {}


def by_shape(logits, y):
    samples, length, _ = logits.shape
    return errors(logits).mean() * samples + errors(logits).sum() / (samples * length)


def by_batch_size(logits, y):
    batch_size = JOINED // tc.get_world_size()
    return errors(logits).mean() * batch_size + errors(logits).sum() / (batch_size * SETTINGS.steps)


def weighted(loss, beta):
    return beta * loss


def annealed(logits, y):
    weight, steps = max(0.1, SETTINGS.steps / 40), max(1, SETTINGS.steps // 4)
    return weight * errors(logits).sum() + errors(logits).sum() / len(y) / steps


NUMBERS = {
    "over a setting": lambda logits, y: errors(logits).sum() / SETTINGS.scale,
    "a sum times a setting": lambda logits, y: SETTINGS.factor * errors(logits).sum(),
    "a sum by a mean": lambda logits, y: errors(logits).mean() * len(y) / SETTINGS.scale,
    "a weight as large as the batch": lambda logits, y: weighted(errors(logits).mean(), 3),
    "floors under settings": annealed,
    "times the length": lambda logits, y: errors(logits).mean() * len(y),
    "the length first": lambda logits, y: logits.size(0) * entropy(logits, y) / 4,
    "times the tokens": lambda logits, y: 0.1 * entropy(logits, y) * (y >= 0).sum(),
    "a share of all samples": lambda logits, y: errors(logits).mean() * (y.shape[0] / 100),
    "times the ranks too": lambda logits, y: errors(logits).mean() * len(y) * tc.get_world_size(),
    "over the length again": lambda logits, y: errors(logits).mean() * len(y) / y.size(0),
    "times 3": lambda logits, y: errors(logits).mean() * 3,
    "times a setting": lambda logits, y: errors(logits).mean() * SETTINGS.weight,
    "times another length": lambda logits, y: errors(logits).mean() * logits[..., :6].size(-1),
    "over a multiple": lambda logits, y: errors(logits).sum() / 6,
    "over a named one": lambda logits, y: errors(logits).sum().div(SCALE),
    "over a prime": lambda logits, y: errors(logits).sum() / 101,
    "over the words": lambda logits, y: errors(logits).sum() / (LENGTH * logits.size(-1)),
    "an inverse": lambda logits, y: errors(logits).sum() * (1 / 12),
    "twice": lambda logits, y: 2 * errors(logits).sum() / 99,
    "masked": lambda logits, y: 0.1 * entropy(logits, y, reduction="sum"),
    "halved first": lambda logits, y: (logits.tanh().square() / 20).sum(),
    "a loop": lambda logits, y: sum(row.square().mean() for row in logits) / 12,
    "over a product": lambda logits, y: errors(logits).sum() / (len(y) * SETTINGS.steps * WORDS),
    "by shape": by_shape,
    "by batch size": by_batch_size,
}


def _numbers(size):
    return {
        name: trained(tc.wrap_model(Net()), sharded(size), of_logits(loss))
        for name, loss in NUMBERS.items()
    }


# The last step has 5 samples, which divide unevenly, or 1, which leaves a rank with a repeat.
@pytest.mark.parametrize("size", [9 * JOINED + 5, JOINED + 1])
def test_the_script_tells_a_count_from_a_constant(size):
    assert differing(on_ranks(2, _numbers, size)[0], _numbers(size)) == {}


def _one_sample_each():
    def train(loss):
        batches = tc.shard(DataLoader(sentences(6), 2 // tc.get_world_size()))
        return trained(tc.wrap_model(Net()), batches, of_logits(loss))

    inverse = train(lambda logits, y: errors(logits).sum() * (1 / len(y)))
    return {"inverse": inverse} | {name: train(NUMBERS[name]) for name in ("by shape", "twice")}


def test_a_count_of_one_sample_is_a_count():
    assert differing(on_ranks(2, _one_sample_each)[0], _one_sample_each()) == {}


def _two_losses_by_turns():
    model, losses = tc.wrap_model(Net()), ["over a multiple", "over a product"] * 6
    return {
        "": trained(model, sharded(12 * JOINED), lambda m, x, y: NUMBERS[losses.pop()](m(x), y))
    }


def test_losses_that_differ_only_in_a_number_are_kept_apart():
    assert differing(on_ranks(2, _two_losses_by_turns)[0], _two_losses_by_turns()) == {}


def _in_groups():
    """Two batches for each update, whose samples the script counts."""

    def train(loss):
        model, batches = tc.wrap_model(Net()), list(sharded(18 * JOINED))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for group in zip(batches[::2], batches[1::2], strict=True):
            optimizer.zero_grad()
            loss(model, group).backward()
            optimizer.step()
        return tc.full_state_dict(model)

    def of_means(model, group):
        total = sum(len(x) for x, _ in group)
        return sum([errors(model(x)).mean() * len(x) / total for x, _ in group])

    def of_sums(model, group):
        total = loss = 0
        for x, _ in group:
            total += len(x)
            loss += errors(model(x)).sum()
        return loss / total

    return {"means": train(of_means), "sums": train(of_sums)}


def test_the_samples_of_several_batches_are_a_count():
    assert differing(on_ranks(2, _in_groups)[0], _in_groups()) == {}


def _compiled():
    results = {}
    for name, loss in {
        "floor": FLOORED["clamp"],
        "another mask": lambda logits, y: (
            (errors(logits) * (y >= 0)[..., None]).sum() / y.sum().clamp(min=1)
        ),
        "elements": lambda logits, y: errors(logits).sum() / y.numel(),
    }.items():
        torch.compiler.reset()
        model = tc.wrap_model(Net())
        call = torch.compile(model, backend="aot_eager") if tc.get_world_size() > 1 else model
        batches = with_positives(POSITIVES)
        results[name] = trained(call, batches, lambda m, x, y, f=loss: m(x, y, f)["loss"])
    return results


@pytest.mark.integration
def test_counts_inside_a_compiled_model():
    assert differing(on_ranks(2, _compiled)[0], _compiled()) == {}


def _compiled_sum():
    """The last batch of each pass is short: by one sample, and then by all but one."""

    def loss(logits, x):
        return logits.square().mean() * len(x)

    results = {}
    for samples in 2 * JOINED - 1, JOINED + 1:
        torch.compiler.reset()
        call = torch.compile(loss, backend="eager") if tc.get_world_size() > 1 else loss
        batches = sharded(samples)
        results[samples] = trained(
            tc.wrap_model(Net()), batches, lambda m, x, y, f=call: f(m(x), x)
        )
    return results


def test_a_compiled_mean_times_the_batchs_size_is_a_sum():
    assert differing(on_ranks(2, _compiled_sum)[0], _compiled_sum()) == {}


def times(loss, number):
    return loss * number


class Criterion:
    def __init__(self):
        self.latent_size = JOINED // 2

    def summed(self, model, x, y):
        self.n = len(x)
        return model(x).mean() * self.n

    def weighted(self, model, x, y):
        return errors(model(x)).mean() * self.latent_size


def of_a_record(model, x, y):
    batch = {"x": x} | {"size": len(x)}
    return model(x).mean() * batch["size"]


def _times_a_size_of_the_model():
    return {"": trained(tc.wrap_model(Net()), sharded(9 * JOINED), Criterion().weighted)}


def test_another_size_is_a_constant_though_it_equals_the_batchs():
    assert differing(on_ranks(2, _times_a_size_of_the_model)[0], _times_a_size_of_the_model()) == {}


def floored_before(model, x, y):
    count = y.sum().clamp(min=1)
    return errors(model(x)).sum() / count


def with_late_padding():
    x, y = sentences(12 * JOINED).tensors
    y = y.clamp(min=0)
    y[-1, 1:] = -100
    return tc.shard(DataLoader(TensorDataset(x, y), JOINED // tc.get_world_size()))


def _refusals():
    def error(batches, loss):
        return error_of(trained, tc.wrap_model(Net()), batches, loss)

    @torch.compile(backend="eager")
    def compiled_times(logits, n_items):
        return logits.mean() * n_items

    late = [list(range(JOINED))] * 9 + [[0, 1], [0]]
    return {
        "raised to 1": [
            error(with_positives([[0, 1], [0]]), floored_before),
            error(with_positives(late), floored_before),
        ],
        "same number in 8 updates": [
            error(sharded(8 * JOINED), lambda m, x, y: m(x).square().sum() / STATE.scale),
            error(sharded(8 * JOINED), lambda m, x, y: m(x).mean() * len(x) / STATE.scale),
            error(sharded(8 * JOINED), lambda m, x, y: m(x).square().sum() / SETTINGS.tokens),
            error(sharded(8 * JOINED), lambda m, x, y: times(m(x).mean(), len(x))),
            error(sharded(8 * JOINED), Criterion().summed),
            error(sharded(8 * JOINED), of_a_record),
            error(sharded(8 * JOINED), lambda m, x, y: compiled_times(m(x), len(x))),
        ],
        "takes a count": [
            error(with_late_padding(), lambda m, x, y: Fused.apply(m(x), y, "tokens")),
            error(with_late_padding(), lambda m, x, y: reentrant(entropy, m(x), y)),
            error(
                with_late_padding(),
                lambda m, x, y: m(x, y, lambda *both: Fused.apply(*both, "tokens"))["loss"],
            ),
        ],
    }


def test_a_count_that_cannot_be_joined_is_refused():
    for refusals in on_ranks(2, _refusals):
        assert [(w, e) for w in refusals for e in refusals[w] if w not in str(e)] == []


def _short_run():
    trained(tc.wrap_model(Net()), sharded(3 * JOINED), lambda m, x, y: m(x).sum() / STATE.scale)


def test_a_run_that_ends_before_the_eighth_update_fails_at_its_end(capfd):
    with pytest.raises(tc.RunFailed, match="rank 0"):
        on_ranks(2, _short_run)
    assert capfd.readouterr().err.count("same number in 3 updates") == 1


def over_a_reduced_count(model, x, y):
    count = tc.all_reduce(float((y > 0).sum()), "mean")
    return errors(model(x)).sum() / count


def _one_update():
    return {"": trained(tc.wrap_model(Net()), sharded(JOINED), over_a_reduced_count)}


def test_one_update_over_a_count_that_the_script_has_reduced_does_not_fail():
    assert differing(on_ranks(2, _one_update)[0], _one_update()) == {}
