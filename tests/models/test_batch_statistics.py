"""A loss with statistics across samples gives the weights of one process, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc
from tests.models.test_losses import differing
from tests.support.models import assert_same, error_of
from tests.support.ranks import on_ranks

JOINED, CLASSES = 6, 3  # On two ranks, a batch has as many samples as there are classes.
WEIGHTS = torch.tensor([1.0, 2.0, 4.0]).double()


class Segmenter(nn.Module):
    """It computes `loss` itself if it is given one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Conv2d(4, CLASSES, 1)
        ).double()

    def forward(self, x, y=None, loss=None):
        return self.layers(x) if loss is None else loss(self.layers(x), y)


def images(size):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(size, 2, 2, 4, generator=generator, dtype=torch.float64)
    y = torch.randint(CLASSES, (size, 2, 4), generator=generator)
    y[::2].clamp_(max=1)  # A rank may lack a class.
    return tc.shard(DataLoader(TensorDataset(x, y), JOINED // tc.get_world_size()))


def hot(y):
    return F.one_hot(y, CLASSES).permute(0, 3, 1, 2).double()


def dice(p, t, dims=None, smooth=1.0):
    return 1 - (2 * (p * t).sum(dims) + smooth) / (p.sum(dims) + t.sum(dims) + smooth)


def flat_dice(logits, y):
    p, t = logits[:, 0].sigmoid().reshape(-1), (y == 0).double().view(-1)
    return 1 - (2 * torch.dot(p, t) + 1) / (torch.sum(p) + (torch.sum(t) + 1))


def dice_of_present_classes(logits, y):
    p, t = logits.softmax(1).view(len(y), CLASSES, -1), hot(y).reshape(len(y), CLASSES, -1)
    scores = 2 * torch.sum(p * t, dim=(0, 2)) / torch.sum(p + t, dim=(0, 2)).clamp_min(1e-7)
    loss = 1 - scores
    loss *= (t.sum((0, 2)) > 0).to(loss.dtype)
    return loss.mean()


def generalised_dice(logits, y):
    p, t = (each.transpose(0, 1).reshape(CLASSES, -1) for each in (logits.softmax(1), hot(y)))
    weights = 1 / (t.sum(-1) ** 2).clamp(min=1)
    return 1 - 2 * ((p * t).sum(-1) * weights).sum() / ((p + t).sum(-1) * weights).sum()


def filled_in(logits, y):
    losses = torch.zeros(CLASSES, dtype=torch.float64)
    for c in range(CLASSES):
        losses[c] = dice(logits[:, c].sigmoid(), (y == c).double())
    return losses.mean()


def balance(logits, y):
    """As a mixture of experts spreads its tokens."""
    p = logits.permute(0, 2, 3, 1).reshape(-1, CLASSES).softmax(-1)
    return (F.one_hot(p.argmax(-1), CLASSES).double().mean(0) * p.mean(0)).sum()


def balance_by_counts(logits, y):
    chosen, shares, rows = torch.zeros(CLASSES), torch.zeros(CLASSES), 0.0
    for layer in logits, -logits:
        p = layer.permute(0, 2, 3, 1).reshape(-1, CLASSES).softmax(-1)
        chosen = chosen + p.argmax(-1).double().histc(CLASSES, 0, CLASSES)
        shares, rows = shares + p.sum(0), rows + len(p)
    return (chosen / rows * (shares / rows)).sum()


def embedded(logits):
    return F.normalize(logits.flatten(2), dim=-1).unbind(1)[:2]


def by_class(logits, y, **options):
    return dice(logits.softmax(1), hot(y), (0, 2, 3), **options)


def negatives(logits, y):
    queries, keys = embedded(logits)
    return F.cross_entropy(queries @ keys.T / 0.1, torch.arange(len(y)))


def gathered(values):
    return torch.cat(tc.all_gather(values))


def standardised(values):
    return (values - values.mean()) / values.std()


def with_gathered_advantages(logits, y):
    rewards = y.double().mean((1, 2))
    scaled = (rewards - gathered(rewards).mean()) / gathered(rewards).std()
    return (logits.mean((1, 2, 3)) * scaled).mean()


JOINABLE = {
    "smoothed": lambda logits, y: dice(logits.sigmoid(), hot(y)),
    "flat": flat_dice,
    "for each class": lambda logits, y: by_class(logits, y).mean(),
    "weighted classes": lambda logits, y: (by_class(logits, y) * WEIGHTS).sum() / WEIGHTS.sum(),
    "present classes": dice_of_present_classes,
    "generalised": generalised_dice,
    "beside entropy": lambda logits, y: (
        F.cross_entropy(logits, y, ignore_index=0) + 0.5 * by_class(logits, y).mean()
    ),
    "times entropy": lambda logits, y: (
        F.cross_entropy(logits, y, ignore_index=0) * by_class(logits, y).mean()
    ),
    "a loop over classes": lambda logits, y: (
        sum(dice(logits[:, c].sigmoid(), (y == c).double()) for c in range(CLASSES)) / CLASSES
    ),
    "a loop over totals": lambda logits, y: sum(each**2 for each in by_class(logits, y)),
    "filled in": filled_in,
    "log cosh": lambda logits, y: dice(logits.sigmoid(), hot(y)).cosh().log(),
    "chosen pixels": lambda logits, y: dice(logits[:, 0][y > 0].sigmoid(), y[y > 0].double() / 2),
    "balance": balance,
    "balance by counts": balance_by_counts,
    "half the union": lambda logits, y: (
        ((p := logits.sigmoid()) * hot(y)).sum() / ((p.sum() + hot(y).sum()) / 2 + 1)
    ),
    "squared means": lambda logits, y: logits.mean(0).square().sum(),
    "squared means by hand": lambda logits, y: (logits.sum(0) / len(y)).square().sum(),
    "entropy of the mean": lambda logits, y: ((p := logits.softmax(1).mean(0)) * p.log()).mean(),
    "hinge": lambda logits, y: F.relu(F.cross_entropy(logits, y) - 1.05),
    "relative error": lambda logits, y: (logits[:, 0] - y).norm() / y.double().norm(),
    "a count plus one": lambda logits, y: (logits[:, 0] * (y > 1)).sum() / ((y > 1).sum() + 1),
}
PER_SAMPLE = {
    "dice": lambda logits, y: dice(logits.sigmoid(), hot(y), (2, 3)).mean(),
    "dice in a loop": lambda logits, y: sum(map(dice, logits.sigmoid(), hot(y))) / len(y),
    "classes first": lambda logits, y: logits.transpose(0, 1).logsumexp(0).square().mean(),
    "hard pixels": lambda logits, y: logits.flatten(1).topk(3).values.mean(),
    "prototypes": lambda logits, y: F.cross_entropy(
        logits.mean((2, 3)) @ WEIGHTS.diag().T, y[:, 0, 0]
    ),
    "own pairs": lambda logits, y: torch.mm((pair := embedded(logits))[0], pair[1].T).diag().mean(),
    "shifted": lambda logits, y: F.cross_entropy(logits - logits.max(), y),
    "shifted, by hand": lambda logits, y: (
        (e := (logits - logits.max().detach()).exp()) / e.sum(1, keepdim=True) * hot(y)
    ).mean(),
    "cosines": lambda logits, y: F.cosine_similarity(*embedded(logits)).mean(),
    "a count plus epsilon": lambda logits, y: (logits[:, 0] * y).sum() / (y.sum() + 1e-12),
}
GATHERED = {
    "variance": lambda logits, y: gathered(logits).var(0).mean(),
    "hardest": lambda logits, y: gathered(logits.square().mean((1, 2, 3))).topk(2).values.mean(),
    "dice": lambda logits, y: by_class(gathered(logits), gathered(y)).mean(),
    "negatives": lambda logits, y: negatives(gathered(logits), gathered(y)),
    "sum": lambda logits, y: gathered(logits).tanh().sum(),
    "advantages": with_gathered_advantages,
}
REFUSED = {
    "var": lambda logits, y: logits.var(0).mean(),
    "max": lambda logits, y: logits.max(),
    "topk": lambda logits, y: logits.flatten().topk(5).values.mean(),
    "softmax": lambda logits, y: (logits.softmax(0) * logits).mean(),
    "product": negatives,
    "product of differences": lambda logits, y: (logits[:, None] - logits[None]).abs().mean(),
    "sum of centred values": lambda logits, y: (logits - logits.mean(0)).square().mean(),
    "max without a gradient": lambda logits, y: (logits / logits.detach().max()).mean(),
    "product of cosines": lambda logits, y: F.cosine_similarity(
        logits.flatten(1)[:, None], logits.flatten(1)[None], -1
    ).mean(),
    "sum inside a mean": lambda logits, y: logits[:, 0].tanh().sum(0).mean(),
    "roll": lambda logits, y: (logits * logits.roll(1, 0)).mean(),
    "corrcoef": lambda logits, y: torch.stack(logits[:, :2, 0, 0].unbind(1)).corrcoef()[0, 1],
    "sum through item": lambda logits, y: (logits - logits.mean().item()).square().mean(),
    "sum as class weights": lambda logits, y: F.cross_entropy(
        logits, y, weight=1 / (1 + y.flatten().bincount(minlength=CLASSES).double())
    ),
    "std of targets": lambda logits, y: (logits[:, 0] * standardised(y.double())).mean(),
}


def _trained(losses, size, inside=False, strategy="ddp"):
    results = {}
    for name, loss in losses.items():
        model = tc.wrap_model(Segmenter(), strategy=strategy)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for x, y in images(size):
            optimizer.zero_grad()
            (model(x, y, loss) if inside else loss(model(x), y)).backward()
            optimizer.step()
        results[name] = tc.full_state_dict(model)
    return results


def _of_table(name, *args):
    return _trained(globals()[name], *args)


# The last step has 5 samples, which divide unevenly, or 2, which leave a rank with a repeat.
@pytest.mark.parametrize(
    ("ranks", "table", "options"),
    [
        (2, "JOINABLE", (17,)),
        (3, "JOINABLE", (8,)),
        (2, "JOINABLE", (11, True, "fsdp")),
        (2, "PER_SAMPLE", (9,)),
        (2, "GATHERED", (11,)),
    ],
)
def test_the_weights_are_those_of_one_process(ranks, table, options):
    results = on_ranks(ranks, _of_table, table, *options)[-1]
    assert differing(results, _of_table(table, *options)) == {}


def _a_long_run():
    """The weights, and whether calls are still followed after a plain loss's first steps."""
    model = tc.wrap_model(Segmenter())
    for x, y in images(20 * JOINED):
        loss = F.cross_entropy(model(x), y)
        is_followed = torch.overrides.has_torch_function((loss,))
        loss.backward()
    return _trained({"dice": JOINABLE["beside entropy"]}, 20 * JOINED), is_followed


def test_only_a_loss_that_needs_it_is_followed_for_good():
    results, is_followed = on_ranks(2, _a_long_run)[0]
    assert not is_followed
    assert differing(results, _a_long_run()[0]) == {}


def _gradient_after_a_warm_up():
    model = tc.wrap_model(Segmenter())
    for step, (x, y) in enumerate(images(14 * JOINED)):
        model.zero_grad()
        logits = model(x)
        (logits.square().mean() + (step >= 12) * by_class(logits, y).mean()).backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_term_whose_weight_is_0_at_first_is_joined():
    assert_same(on_ranks(2, _gradient_after_a_warm_up), [_gradient_after_a_warm_up()] * 2)


def _refusals():
    errors = {name: error_of(_trained, {name: loss}, 6) for name, loss in REFUSED.items()}
    return errors | {"product inside": error_of(_trained, {"": negatives}, 6, True)}


def test_what_cannot_be_joined_is_refused_on_all_ranks():
    errors, others = on_ranks(2, _refusals)
    assert errors == others
    named = {name: f"takes the {name.split()[0]}" in error for name, error in errors.items()}
    assert named == dict.fromkeys(errors, True)
    assert all("all_gather" in error for error in errors.values())


def _compiled(is_whole):
    torch.compiler.reset()
    model, loss = tc.wrap_model(Segmenter()), JOINABLE["beside entropy"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    call = (lambda x, y: F.cross_entropy(model(x), y)) if is_whole else model
    call = torch.compile(call, backend="aot_eager") if tc.get_world_size() > 1 else call
    for x, y in images(10 * JOINED):
        optimizer.zero_grad()
        (call(x, y) if is_whole else loss(call(x), y)).backward()
        optimizer.step()
    return {"": tc.full_state_dict(model)}


def _graphs_of_a_compiled_step():
    torch.compiler.reset()
    model, graphs = tc.wrap_model(Segmenter()), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x, y):
        F.cross_entropy(model(x), y).backward()

    for x, y in images(10 * JOINED):
        step(x, y)
    return len(graphs)


@pytest.mark.integration
def test_the_tracer_is_not_compiled_with_a_step():
    assert max(on_ranks(2, _graphs_of_a_compiled_step)) <= 3


@pytest.mark.integration
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_compiled_model(is_whole):
    assert differing(on_ranks(2, _compiled, is_whole)[0], _compiled(is_whole)) == {}
