"""Statistics through NumPy, in layers, of single samples and in late terms are right or refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.models.test_batch_statistics import (
    CLASSES,
    JOINABLE,
    PER_SAMPLE,
    REFUSED,
    Segmenter,
    dice,
    hot,
    images,
    standardised,
)
from tests.models.test_losses import differing
from tests.support.models import assert_same, error_of
from tests.support.ranks import on_ranks


def _trained(loss, joined=6, steps=2, inside=False, after=0):
    """The first `after` steps have a plain loss."""
    model = tc.wrap_model(Segmenter())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    loader = DataLoader(images((after + steps) * joined).dataset, joined // tc.get_world_size())
    for step, (x, y) in enumerate(tc.shard(loader)):
        optimizer.zero_grad()
        chosen = loss if step >= after else F.cross_entropy
        (model(x, y, chosen).mean() if inside else chosen(model(x), y)).backward()
        optimizer.step()
    return tc.full_state_dict(model)


def _outcomes(right, refused, options):
    tables = globals()
    weights = {name: _trained(loss, **options) for name, loss in tables[right].items()}
    losses = tables[refused] if tc.get_world_size() > 1 else {}
    return weights, {name: _error_of(loss, options) for name, loss in losses.items()}


def _error_of(loss, options):
    try:
        return error_of(lambda: _trained(loss, **options))
    except AssertionError:
        return ""


def check(right, refused, cause, **options):
    (weights, errors), (_, others) = on_ranks(2, _outcomes, right, refused, options)
    assert errors == others
    assert [name for name, error in errors.items() if cause not in error] == []
    assert differing(weights, _outcomes(right, refused, options)[0]) == {}


def array(tensor):
    return tensor.detach().numpy()


@torch.library.custom_op("torchcrew_tests::spread", mutates_args=())
def spread(values: torch.Tensor) -> torch.Tensor:
    return values.std(0)


def with_a_metric(logits, y):
    array(logits).mean()
    return (logits * (1 / 3) - torch.from_numpy(np.sin(np.arange(4.0)))).square().mean()


def logged_by_one_rank(logits, y):
    if tc.get_rank() == 0:
        logits.argmax(1).tolist()
    return (logits * (1 / 3)).square().mean()


def of_matched_rows(logits, y):
    rows = torch.as_tensor(array(logits).reshape(-1, 4).argmax(1))
    return F.cross_entropy(logits.reshape(-1, 4), rows)


BY_SAMPLE = {
    "metric": with_a_metric,
    "one rank's metric": logged_by_one_rank,
    "matching": of_matched_rows,
    "distances": lambda logits, y: (logits * torch.from_numpy(np.cos(array(logits)))).mean(),
    "own scale": lambda logits, y: (
        logits / torch.tensor(array(logits).std((1, 2, 3), keepdims=True))
    ).mean(),
}
EXPORTED = {
    "number": lambda logits, y: (logits / array(logits).std()).mean(),
    "list": lambda logits, y: (logits - max(logits.flatten().tolist())).square().mean(),
    "row": lambda logits, y: (logits - torch.from_numpy(array(logits).mean(0))).square().mean(),
    "advantages": lambda logits, y: (logits * torch.tensor(standardised(array(logits)))).mean(),
    "class weights": lambda logits, y: F.cross_entropy(
        logits, y, weight=1 / torch.tensor(np.bincount(y.numpy().ravel(), None, CLASSES) + 1.0)
    ),
    "custom operator": lambda logits, y: (logits / spread(logits.detach())).mean(),
}


def test_a_statistic_that_comes_back_from_numpy_is_refused():
    check("BY_SAMPLE", "EXPORTED", "NumPy, Python or C++ code across the batch", joined=10)


def _traced_dice():
    traced = torch.jit.trace(lambda p, t: dice(p, t), (torch.ones(2), torch.ones(2)))
    return error_of(_trained, lambda logits, y: traced(logits.sigmoid(), hot(y)))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_function_of_sums_in_torchscript_is_refused():
    assert all("TorchScript" in error for error in on_ranks(2, _traced_dice))


LAYERS = {
    "own norm": lambda h, y: h / h.detach().std((1, 2, 3), keepdim=True),
    "shifted": lambda h, y: (h - h.detach().max()).softmax(1).square(),
    "count": lambda h, y: h * (y > 0)[:, None] / (y >= 0).double().mean(),
}
ACROSS = {
    "square": lambda h, y: (h - h.mean(0)).square(),
    "centred": lambda h, y: (h - h.detach().mean(0)).square(),
    "scaled": lambda h, y: h / (h.detach().std() + 1e-5),
    "largest": lambda h, y: h / h.abs().max(),
}


def test_a_layer_that_normalises_across_samples_is_refused_without_a_gradient_too():
    check("LAYERS", "ACROSS", "across the batch", inside=True)


SINGLE = PER_SAMPLE | {name: JOINABLE[name] for name in ("smoothed", "flat", "for each class")}
SINGLE["squeezed"] = lambda logits, y: dice(logits.sigmoid().squeeze(), hot(y).squeeze())
SINGLE["tokens of each"] = lambda logits, y: (
    logits[:, 0].flatten().square().view(len(y), -1).sum(1) / (y >= 0).flatten(1).sum(1)
).mean()
SINGLE["added in a loop"] = lambda logits, y: sum(map(F.mse_loss, logits, hot(y)))


def test_one_sample_on_each_rank():
    check("SINGLE", "REFUSED", "across the batch", joined=2)


def with_entropy(loss):
    return lambda logits, y: F.cross_entropy(logits, y) + loss(logits, y)


SHOWN = {
    "penalty": with_entropy(lambda logits, y: logits.square().sum(1).sqrt().mean()),
    "root": lambda logits, y: logits.square().mean().sqrt(),
    "dice of each": PER_SAMPLE["dice"],
    "dice in a loop": PER_SAMPLE["dice in a loop"],
}
LATE = {name: JOINABLE[name] for name in ("smoothed", "for each class", "log cosh", "hinge")}
LATE |= {name: REFUSED[name] for name in ("var", "max", "softmax", "product")}


def _late(name):
    """After a new term, calls are followed for long. So each needs processes of its own."""
    options = {"joined": 10, "after": 9, "steps": 1}
    return _trained(SHOWN[name], **options) if name in SHOWN else _error_of(LATE[name], options)


@pytest.mark.parametrize("name", SHOWN)
def test_a_late_term_that_the_graph_shows_is_right_in_its_first_step(name):
    assert_same(on_ranks(2, _late, name)[0], _late(name))


@pytest.mark.parametrize("name", LATE)
def test_another_late_term_is_refused_in_its_first_step(name):
    assert all("with a weight of 0" in error for error in on_ranks(2, _late, name))


def _changes_views_of_weights():
    layer = torch.nn.Linear(2, 1)
    loss = tc.wrap_model(layer)(torch.ones(3, 2)).mean()
    with torch.no_grad():  # As a model's initialisation does, while the loss is being followed.
        other = torch.nn.Embedding(3, 2, padding_idx=0)
        other.weight[1].fill_(2).mul_(3).div_(2)
        other.weight[2, 0].zero_()
    loss.backward()
    return other.weight[:2].tolist(), layer.weight.grad.tolist()


def test_following_a_loss_does_not_disturb_writes_to_views_of_weights():
    assert on_ranks(2, _changes_views_of_weights) == [([[0, 0], [3, 3]], [[1, 1]])] * 2


def _runs_of_a_checkpoint():
    runs, last = [], torch.nn.Linear(2, 1).requires_grad_(False)

    def scaled(hidden):
        runs.append(None)
        return hidden * torch.full((2,), 0.5) / torch.tensor(3.0)

    hidden = tc.wrap_model(torch.nn.Linear(2, 2))(torch.ones(3, 2))
    last(checkpoint(scaled, hidden, use_reentrant=False)).square().mean().backward()
    return len(runs)


def test_following_a_loss_does_not_make_a_checkpoint_run_once_more():
    assert on_ranks(2, _runs_of_a_checkpoint) == [_runs_of_a_checkpoint()] * 2 == [2, 2]
