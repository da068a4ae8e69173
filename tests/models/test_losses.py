"""Losses and loops of every usual form give the weights of one process."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchcrew as tc
from tests.support.models import assert_same, error_of
from tests.support.ranks import on_ranks

JOINED, LENGTH, WORDS = 6, 5, 7
CLASS_WEIGHTS = torch.arange(1.0, WORDS + 1).double()


class Net(nn.Module):
    """A language model, which computes `loss` itself if it is given one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Linear(3, 4), nn.Linear(4, WORDS)
        self.log_variance = nn.Parameter(torch.full((1,), 0.3))
        self.double()

    def forward(self, x, y=None, loss=None):
        hidden = self.embed(x).tanh()
        self.penalty = hidden.square().mean()
        logits = self.head(hidden) * self.log_variance.exp()
        return logits if loss is None else {"logits": logits, "loss": loss(logits, y)}


def sentences(size, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, LENGTH, 3, generator=generator, dtype=torch.float64)
    y = torch.randint(WORDS, (size, LENGTH), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (size, 1), generator=generator)
    return TensorDataset(x, y.masked_fill(torch.arange(LENGTH) >= lengths, -100))


def sharded(size, seed=1):
    return tc.shard(DataLoader(sentences(size, seed), JOINED // tc.get_world_size()))


def entropy(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def each(logits, y):
    return entropy(logits, y, reduction="none").view_as(y)


def masked(logits, y, mask=None):
    mask = y >= 0 if mask is None else mask
    return (each(logits, y) * mask).sum() / mask.sum().clamp(min=1)


def tokens(y):
    return (y >= 0).sum().double()


def guarded(logits, y):
    return logits[y == 2].square().mean() if (y == 2).any() else logits.sum() * 0


def with_a_rare_term(logits, y):
    loss = entropy(logits, y)
    return loss + logits[y == 2].square().mean() if (y == 2).any() else loss


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gradient_penalty(model, x, y):
    x = x.clone().requires_grad_()
    logits = model(x)
    (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
    return entropy(logits, y) + 0.1 * (slope.flatten(1).norm(dim=1) - 1).square().mean()


def ratio(logits, y):
    weights = logits[..., 0].sigmoid()
    return (each(logits, y) * weights).sum() / weights.sum()


def rewards(y):
    return y.double().cos() + 1.5


def weighted(logits, y):
    return logits[..., 0].tanh() * rewards(y)


def filled_in(logits, y):
    losses = torch.zeros(3, dtype=torch.float64)
    losses[0] = entropy(logits, y)
    losses[1] += logits.square().mean()
    losses[0] *= 1.5
    return losses.sum()


def in_a_vector_of_one(logits, y):
    loss = torch.zeros(1, dtype=torch.float64)
    loss += entropy(logits, y)
    return (loss + logits.square().mean()).sum()


def with_a_sum_over_weights(model, x, y):
    weight = tc.unwrap(model).embed.weight
    logits, divergence = model(x, y, lambda logits, _: (logits, weight.T.square().sum()))["loss"]
    return entropy(logits, y) + divergence


OF_LOGITS = {
    "ignored": entropy,
    "class weights": functools.partial(entropy, weight=CLASS_WEIGHTS),
    "smoothed": functools.partial(entropy, label_smoothing=0.1),
    "channels first": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y),
    "masked": masked,
    "masked, often empty": lambda logits, y: masked(logits, y, y == 2),
    "divided first": lambda logits, y: (each(logits, y) / tokens(y)).sum(),
    "by the inverse": lambda logits, y: each(logits, y).sum() * (1 / tokens(y)),
    "mask of sum 1": lambda logits, y: (each(logits, y) * ((y >= 0) / tokens(y))).sum(),
    "mask of mean 1": lambda logits, y: (
        each(logits, y) * ((y >= 0) * (y.numel() / tokens(y)))
    ).mean(),
    "clamped": lambda logits, y: entropy(logits, y).clamp(max=100),
    "dice": lambda logits, y: (
        1 - 2 * (logits.sigmoid() * CLASS_WEIGHTS).sum() / (logits.sigmoid().sum() + tokens(y))
    ),
    "selected": lambda logits, y: logits[y >= 0].square().mean(),
    "guarded": guarded,
    "a rare term": with_a_rare_term,
    "for each sentence": lambda logits, y: (each(logits, y).sum(1) / (y >= 0).sum(1)).mean(),
    "looped": lambda logits, y: sum(map(F.cross_entropy, logits, y)) / len(y),
    "indexed": lambda logits, y: torch.stack(
        [F.cross_entropy(logits[i], y[i]) for i in range(len(y))]
    ).mean(),
    "two divisors": lambda logits, y: entropy(logits, y) + 0.3 * F.mse_loss(logits, logits * 0),
    "stacked": lambda logits, y: torch.stack([entropy(logits, y), logits.square().mean()]).sum(),
    "mean, then sum": lambda logits, y: logits.square().mean(0).sum() * 0.1,
    "mean, then bare sum": lambda logits, y: logits.tanh().square().mean((0, 1)).sum(),
    "sum over the batch size": lambda logits, y: each(logits, y).sum() / len(y),
    "root": lambda logits, y: (masked(logits, y) + 0.1).sqrt(),
    "product": lambda logits, y: entropy(logits, y) * logits.square().mean(),
    "ratio": ratio,
    "sum": functools.partial(entropy, reduction="sum"),
    "sum after pooling": lambda logits, y: F.mse_loss(
        (logits / 3).mean(-2).sigmoid(), logits.detach()[:, 0] * 0, reduction="sum"
    ),
    "a weighted sum": lambda logits, y: 0.03 * logits.tanh().square().sum(),
    "a sum of weighted squares": lambda logits, y: (0.1 * logits.tanh() ** 2).sum(),
    "a sum of products": lambda logits, y: (logits.tanh() * logits.sigmoid()).sum() * 0.1,
    "a mean and a sum": lambda logits, y: entropy(logits, y) + 0.01 * logits.abs().sum(),
    "soft labels": lambda logits, y: -(logits.detach().softmax(-1) * logits.tanh()).sum(),
    "by the inverse batch size": lambda logits, y: logits.square().sum() * (1 / len(y)),
    "by the inverse of a Python count": lambda logits, y: (
        logits.square().sum() * (1 / int(tokens(y)))
    ),
    "norm": lambda logits, y: (logits - 1).norm(),
    "squared norm": lambda logits, y: (logits - 1).norm() ** 2 / len(y),
    "norm over the batch size": lambda logits, y: (logits - 1).norm() / len(y),
    "root over a count": lambda logits, y: 3 * logits.square().sum().sqrt() / (y >= 0).sum(),
    "log of that": lambda logits, y: ((logits - 1).norm() / logits.numel() + 0.1).log(),
    "root of a squared norm's mean": lambda logits, y: ((logits - 1).norm() ** 2 / len(y)).sqrt(),
    "a loop that only adds": lambda logits, y: sum(map(F.cross_entropy, logits, y)),
    "a sum of a stack": lambda logits, y: torch.stack(
        [logits[i].tanh().square().mean() for i in range(len(y))]
    ).sum(),
    "weights, times the ranks": lambda logits, y: weighted(logits, y).sum() * tc.get_world_size(),
    "weights, divided last": lambda logits, y: weighted(logits, y).sum() / rewards(y).sum(),
    "root of a sum": lambda logits, y: 0.3 * logits.square().sum().sqrt(),
    "nested": lambda logits, y: -20 * torch.log10(1 / (entropy(logits, y) + 1).sqrt()) / 20,
    "scale-invariant": lambda logits, y: (
        (errors := logits[y >= 0] - 1).square().mean() - 0.85 * errors.mean() ** 2
    ).sqrt(),
    "focal": lambda logits, y: (1 - (-(loss := entropy(logits, y))).exp()) ** 2 * loss,
    "used twice": lambda logits, y: (root := entropy(logits, y).sqrt()) * root.log1p(),
    "free bits": lambda logits, y: entropy(logits, y).clamp(min=2.05),
    "a ratio for each sample": lambda logits, y: (
        sum((row.sigmoid()[0].sum() + 1) / (row.exp().sum() + 1) for row in logits) / len(y)
    ),
    "a root for each sample": lambda logits, y: (
        sum(row.square().mean().sqrt() for row in logits.split(1)) / len(y)
    ),
    "sum times the ranks": lambda logits, y: each(logits, y).sum() * tc.get_world_size(),
    "over a constant, times the ranks": lambda logits, y: (
        logits.square().sum() / 101 * tc.get_world_size()
    ),
    "by hand": lambda logits, y: each(logits, y).sum() / tc.all_reduce(tokens(y), "mean"),
    "as Hugging Face": lambda logits, y: (
        entropy(logits, y, reduction="sum") / tc.all_reduce(tokens(y)) * tc.get_world_size()
    ),
    "mean, weighed by hand": lambda logits, y: (
        entropy(logits, y) * (tokens(y) / tc.all_reduce(tokens(y), "mean"))
    ),
    "filled in": filled_in,
    "in a vector of one": in_a_vector_of_one,
    "concatenated": lambda logits, y: torch.cat(
        [entropy(logits, y).view(1), logits.square().mean()[None]]
    ).sum(),
    "log-density": lambda logits, y: (
        -0.01 * Normal(logits, 2.0).log_prob(logits.new_ones(())).sum()
    ),
    "a weight over the batch size": lambda logits, y: logits.square().sum() * (0.0137 / len(y)),
    "rows, often none": lambda logits, y: (
        logits[y == 2].square().sum() / (y == 2).sum().clamp(min=1)
    ),
    "checkpointed": lambda logits, y: checkpoint(entropy, logits, y, use_reentrant=False),
}
OF_MODEL = {
    "inside": lambda model, x, y: model(x, y, entropy)["loss"] / 2,
    "all checkpointed": lambda model, x, y: entropy(
        checkpoint(model, x.clone().requires_grad_(), use_reentrant=True), y
    ),
    "stashed": lambda model, x, y: entropy(model(x), y) + tc.unwrap(model).penalty,
    "L2": lambda model, x, y: (
        entropy(model(x), y) + 0.1 * whole(sum(p.square().sum() for p in model.parameters()))
    ),
    "gradient penalty": gradient_penalty,
    "a sum over weights": with_a_sum_over_weights,
    "learnt weight": lambda model, x, y: (
        entropy(model(x), y) * (-tc.unwrap(model).log_variance).exp()
    ),
}
ONLY_DDP = {"gradient penalty", "learnt weight", "a sum over weights"}


def trained(model, batches, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches:
        optimizer.zero_grad()
        loss(model, x, y).backward()
        optimizer.step()
    return tc.full_state_dict(model)


def of_logits(loss):
    return lambda model, x, y: loss(model(x), y)


def differing(results, expected):
    def gap(name):
        return max(
            (results[name][key] - value).abs().max() for key, value in expected[name].items()
        )

    assert results.keys() == expected.keys()
    return {name: float(gap(name)) for name in expected if not gap(name) < 1e-9}


def _every_loss(strategy, size):
    losses = {name: of_logits(loss) for name, loss in OF_LOGITS.items()} | OF_MODEL
    return {
        name: trained(tc.wrap_model(Net(), strategy=strategy), sharded(size), loss)
        for name, loss in losses.items()
        if strategy == "ddp" or name not in ONLY_DDP
    }


# The last step has 5 samples, which divide unevenly, or 2, which leave a rank with a repeat.
@pytest.mark.parametrize(
    ("ranks", "strategy", "size"),
    [
        (2, "ddp", 17),
        (3, "ddp", 14),
        (2, "fsdp", 13),
        pytest.param(2, "fsdp", 17, marks=pytest.mark.integration),
    ],
)
def test_each_form_of_loss(ranks, strategy, size):
    results = on_ranks(ranks, _every_loss, strategy, size)[-1]
    assert differing(results, _every_loss(strategy, size)) == {}


def ahead(batches, change, depth=1):
    waiting = []
    for batch in batches:
        waiting.append([change(tensor) for tensor in batch])
        if len(waiting) > depth:
            yield waiting.pop(0)
    yield from waiting


def accumulated(model, batches, unsynced=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    batches = iter(batches)
    while group := list(itertools.islice(batches, 2)):
        optimizer.zero_grad()
        for number, (x, y) in enumerate(group, 1):
            holds = unsynced and number < len(group)
            with tc.no_sync(model) if holds else contextlib.nullcontext():
                (entropy(model(x), y) / len(group)).backward()
        optimizer.step()
    return tc.full_state_dict(model)


def by_tokens_of_the_group(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    group = list(batches)
    for x, y in group:
        (each(model(x), y).sum() / sum(tokens(y) for _, y in group)).backward()
    optimizer.step()
    return tc.full_state_dict(model)


def zipped(model, size):
    def loss(model, first, second):
        outputs = model(first[0]), model(second[0] * 1)
        return entropy(outputs[0], first[1]) + outputs[1].square().mean()

    return trained(model, zip(sharded(size), sharded(30, seed=2), strict=False), loss)


def by_hand(sizes):
    """Batches that no loader of ours gave, of which the first rank takes `sizes`."""
    for size, (x, y) in zip(sizes, DataLoader(sentences(24), JOINED), strict=True):
        if tc.get_world_size() > 1:
            x, y = (t.tensor_split([size, size + 1][: tc.get_world_size() - 1]) for t in (x, y))
            x, y = x[tc.get_rank()], y[tc.get_rank()]
        yield x, y


def own_sampler():
    data, size = sentences(24), tc.get_world_size()
    sampler = DistributedSampler(data, size, tc.get_rank(), shuffle=False)
    return DataLoader(data, JOINED // size, sampler=sampler)


def _every_loop(strategy, size):
    loss = of_logits(entropy)

    def two_passes():
        return itertools.chain(loader := sharded(size), loader)

    loops = {
        "prefetched": lambda m: trained(m, ahead(sharded(size), lambda t: t), loss),
        "copied": lambda m: trained(m, ahead(sharded(size), torch.clone, 2), loss),
        "copied across passes": lambda m: trained(m, ahead(two_passes(), torch.clone), loss),
        "kept": lambda m: trained(m, list(sharded(size)) * 2, loss),
        "then by hand": lambda m: trained(m, itertools.chain(sharded(size), own_sampler()), loss),
        "accumulated": lambda m: accumulated(m, sharded(size)),
        "without sync": lambda m: accumulated(m, two_passes(), unsynced=True),
        "zipped": lambda m: zipped(m, size),
        "own sampler": lambda m: accumulated(m, own_sampler(), unsynced=True),
        "own tokens": lambda m: by_tokens_of_the_group(m, own_sampler()),
        "sizes": lambda m: trained(m, by_hand([1, 4, 3, 2]), loss),
        "sizes, mean first": lambda m: trained(
            m, by_hand([1, 4, 3, 2]), of_logits(OF_LOGITS["mean, then sum"])
        ),
    }
    return {name: loop(tc.wrap_model(Net(), strategy=strategy)) for name, loop in loops.items()}


@pytest.mark.parametrize(("ranks", "strategy", "size"), [(3, "ddp", 20), (2, "fsdp", 19)])
def test_each_form_of_loop(ranks, strategy, size):
    results = on_ranks(ranks, _every_loop, strategy, size)[-1]
    assert differing(results, _every_loop(strategy, size)) == {}


def _compiled():
    losses = {name: OF_LOGITS[name] for name in ("ignored", "masked", "two divisors")}
    results = {}
    for name, loss in losses.items():
        torch.compiler.reset()
        model = tc.wrap_model(Net())
        if tc.get_world_size() > 1:
            model = torch.compile(model, backend="aot_eager")
        results[name] = trained(model, sharded(11), lambda m, x, y, f=loss: m(x, y, f)["loss"])
    return results


@pytest.mark.integration
def test_a_loss_inside_a_compiled_model():
    assert differing(on_ranks(2, _compiled)[0], _compiled()) == {}


def _fused_means():
    def loss(logits, y):
        return masked(logits, y) + logits.square().mean()

    model = torch.compile(tc.wrap_model(Net()), backend="aot_eager")
    x, y = sentences(2).tensors
    y = y.clamp(min=0).masked_fill(torch.arange(LENGTH) > tc.get_rank(), -100)
    return error_of(model(x, y, loss)["loss"].backward)


@pytest.mark.integration
def test_means_that_the_compiler_has_fused_are_refused():
    assert all("outside the compiled code" in error for error in on_ranks(2, _fused_means))


def _unequal_steps_without_sync():
    model = tc.wrap_model(Net())
    x, _ = sentences(2, seed=tc.get_rank()).tensors
    for _ in range(2):
        with tc.no_sync(model):
            for _ in range(2 * tc.get_rank()):
                model(x).mean().backward()
        model(x).mean().backward()
    return tc.unwrap(model).head.bias.grad


def test_ranks_may_take_unequal_numbers_of_steps_without_sync():
    one_step = Net().log_variance.detach().exp() / WORDS
    for gradient in on_ranks(2, _unequal_steps_without_sync):
        assert_same(gradient, (4 * one_step).expand(WORDS))


class Normalised(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(LENGTH, track_running_stats=False).double()

    def forward(self, x):
        return super().forward(checkpoint(self.norm, x.sin(), use_reentrant=False))

    def last_penalty(self):
        return self.penalty


def _with_batchnorm():
    losses = gradient_penalty, lambda model, x, y: entropy(model(x), y) + model.last_penalty()
    return [
        trained(tc.wrap_model(Normalised()), ahead(sharded(7), torch.clone), loss)
        for loss in losses
    ]


def test_padding_stays_out_of_batchnorm_in_derivatives_and_recomputations():
    assert_same(on_ranks(2, _with_batchnorm), [_with_batchnorm()] * 2)


def _critics(options):
    """A gradient penalty with a backward pass of its own leaves the last bias out."""

    def penalty(critic, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (slope.flatten(1).norm(dim=1) - 1).square().mean()

    def last(critic, x, step):
        critic(x).mean().backward()
        (-critic(x.cos()).mean()).backward()
        penalty(critic, x).backward()

    def first(critic, x, step):
        loss = critic(x).square().mean()
        penalty(critic, x).backward()
        loss.backward()

    def by_turns(critic, x, step):
        (critic(x).square().mean() if step % 3 else penalty(critic, x)).backward()

    results = {}
    for train in last, first, by_turns:
        critic = tc.wrap_model(Net(), **options)
        optimizer = torch.optim.AdamW(critic.parameters(), eps=1e-4)
        for step, (x, _) in enumerate(sharded(47)):
            optimizer.zero_grad()
            train(critic, x, step)
            optimizer.step()
        results[train.__name__] = tc.full_state_dict(critic)
    return results


@pytest.mark.parametrize("options", [{}, {"shared_memory": False}], ids=["memory", "group"])
def test_a_gradient_penalty_with_its_own_backward_pass(options):
    assert differing(on_ranks(2, _critics, options)[0], _critics({})) == {}


def _one_rank_alone():
    model = tc.wrap_model(Net())
    x, y = sentences(2, seed=tc.get_rank()).tensors
    (entropy(model(x), y) + entropy(model(-x), y)).backward()
    model.zero_grad()
    if tc.is_main():
        entropy(tc.unwrap(model)(x), y).backward()
    return tc.unwrap(model).head.bias.grad


def test_one_rank_alone_may_run_backward_through_the_bare_model():
    x, y = sentences(2, seed=0).tensors
    entropy((net := Net())(x), y).backward()
    assert_same(on_ranks(2, _one_rank_alone), [net.head.bias.grad, None])


def _joining_two_batches():
    model = tc.wrap_model(Net())
    for (x, _), (u, _) in zip(sharded(1), sharded(6), strict=False):
        return error_of(model, torch.cat([x, u]))


def test_a_forward_pass_that_joins_padding_with_another_batch_is_refused():
    assert all("drop_last=True" in error for error in on_ranks(2, _joining_two_batches))


def _a_mean_for_each_class():
    model = tc.wrap_model(Net())
    logits = model(sentences(2).tensors[0])[:, 0]
    classes = torch.tensor([0, tc.get_rank()])
    return error_of(sum(logits[classes == c].mean() for c in classes.unique()).backward)


def test_means_that_cannot_be_paired_are_refused():
    assert all("[1, 2]" in error for error in on_ranks(2, _a_mean_for_each_class))


def _sums_over_small_numbers():
    def over(divisor):
        model = tc.wrap_model(Net())
        return trained(model, sharded(17), lambda m, x, y: m(x).tanh().sum() / divisor(y))

    # The second is a count that happens to be the same on both ranks.
    return over(lambda y: 2), over(lambda y: torch.tensor(4 // tc.get_world_size()))


def test_a_number_in_the_script_is_told_from_a_count():
    assert_same(on_ranks(2, _sums_over_small_numbers), [_sums_over_small_numbers()] * 2)


def _weighted_sums():
    model = tc.wrap_model(Net())
    x, y = next(iter(sharded(6)))
    losses = [
        lambda values: -values.sum(),
        lambda values: (values.tanh() / rewards(y)).sum(),
        lambda values: 0.1 * values.sum() + values.square().mean(),
    ]
    errors = [error_of(loss(weighted(model(x), y)).backward) for loss in losses]
    shares = rewards(y) / rewards(y).sum()
    return [*errors, error_of((each(model(x), y) * shares).sum().backward)]


def test_a_sum_whose_weights_may_make_it_a_mean_is_refused():
    for errors in on_ranks(2, _weighted_sums):
        assert [("get_world_size" in each, "divide last" in each) for each in errors] == [
            (True, True)
        ] * 4


def _loop_over_time():
    """As many steps in time as a rank has samples."""

    def loss(model, x, y):
        steps = model(x)[:, :3].transpose(0, 1)
        return sum(map(F.cross_entropy, steps, y.clamp(min=0).T))

    return trained(tc.wrap_model(Net()), sharded(12), loss)


def test_a_loop_over_time_is_not_taken_for_one_over_samples():
    assert_same(on_ranks(2, _loop_over_time), [_loop_over_time()] * 2)


def _line_search():
    model = tc.wrap_model(Net())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    for x, y in sharded(11):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := entropy(model(x), y)).backward()
            return loss

        loss = optimizer.step(closure)
    return tc.full_state_dict(model), loss.detach()


def test_a_line_search_sees_the_loss_of_the_global_batch():
    assert_same(on_ranks(2, _line_search), [_line_search()] * 2, 1e-7)


def _contrastive(size=11):
    def loss(model, x, y):
        queries, keys = model(x)[:, :2].unbind(1)
        parts = tc.all_gather({"keys": keys, "size": len(keys)})
        first = sum(part["size"] for part in parts[: tc.get_rank()])
        logits = queries @ torch.cat([part["keys"] for part in parts]).T
        spread = torch.cat(tc.all_gather(queries)).var(0).mean()
        return F.cross_entropy(logits, first + torch.arange(len(x))) + spread

    return trained(tc.wrap_model(Net()), sharded(size), loss)


def test_padding_among_the_negatives_is_refused():
    assert all("drop_last=True" in error for error in on_ranks(2, error_of, _contrastive, 7))


def test_gradients_flow_back_through_all_gather():
    def loss(model, x, y):
        queries, keys = model(x)[:, :2].unbind(1)
        return F.cross_entropy(queries @ keys.T, torch.arange(len(x))) + queries.var(0).mean()

    expected = trained(Net(), sharded(11), loss)
    assert_same([_contrastive(), *on_ranks(2, _contrastive)], [expected] * 3)


def _float16_errors(strategy):
    """How far the gradient is from float64's, as a share of its size, for each way to step."""
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 64)), torch.randn(16, 4)
    y = net(x).detach() + 1
    exact = copy.deepcopy(net).double()
    (F.mse_loss(exact(x.double()), y.double()) * 1e-5).backward()
    expected = torch.cat([p.grad.flatten() for p in exact.parameters()])
    x, y = (t.chunk(tc.get_world_size())[tc.get_rank()] for t in (x, y))
    errors = []
    for scaler in torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu"):
        model = tc.wrap_model(copy.deepcopy(net), strategy=strategy, dtype=torch.float16)
        with tc.no_sync(model):
            scaler.scale(F.mse_loss(model(x), y) * 0.5e-5).backward()
        scaler.scale(F.mse_loss(model(x), y) * 0.5e-5).backward()
        got = torch.cat([whole(p.grad).flatten() for p in model.parameters()]) / scaler.get_scale()
        errors.append(float((got - expected).norm() / expected.norm()))
    sizes = []
    for _ in range(12):  # Too large for float16 at first, on one rank.
        model.zero_grad()
        (F.mse_loss(model(x), y) * (1e4 if tc.get_rank() == 0 else 1.5)).backward()
        sizes.append(float(tc.clip_grad_norm(model, 1.0)))
    return errors, sizes


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_float16_keeps_small_gradients_and_drops_those_that_overflow(ranks, strategy):
    for errors, sizes in on_ranks(ranks, _float16_errors, strategy):
        assert max(errors) < 0.01
        assert sizes[0] == 0 < sizes[-1] < float("inf")
