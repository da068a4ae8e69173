"""A dimension that is only as long as the batch is not taken for it, and rare losses are seen."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc
from tests.models.test_batch_statistics import dice
from tests.models.test_losses import differing
from tests.support.models import assert_same, error_of
from tests.support.ranks import on_ranks

SIZE = 4  # Of every dimension, and of the batch on each of two ranks.
MATRIX = torch.arange(SIZE * SIZE).double().cos().view(SIZE, SIZE)
CAUSAL = torch.full((SIZE, SIZE), -math.inf).double().triu(1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(SIZE, SIZE).double()
        self.prototypes = nn.Parameter(MATRIX.clone())

    def forward(self, x, result="plain"):
        if result == "time first":
            return torch.stack([self.layer(each) for each in x.unbind(1)])
        if result == "with prototypes":
            return self.layer(x[:, 0]), F.normalize(self.prototypes)
        return self.layer(x)


def batches(steps):
    generator, size = torch.Generator().manual_seed(1), 2 * SIZE * steps
    x = torch.randn(size, SIZE, SIZE, generator=generator, dtype=torch.float64)
    return tc.shard(DataLoader(TensorDataset(x), 2 * SIZE // tc.get_world_size()))


def teacher(x):
    return F.linear(x, nn.Parameter(MATRIX, requires_grad=False))


def with_prototypes(model, x):
    embeddings, prototypes = model(x, "with prototypes")
    penalty = prototypes.var(0).mean() + (prototypes.sum(0) - 1).square().mean()
    return (embeddings @ prototypes.T).logsumexp(1).mean() + penalty


def dice_of_each_sequence(model, x):
    return dice(model(x, "time first").sigmoid(), x.transpose(0, 1).sigmoid(), 0).mean()


def under_a_device(model, x):
    with torch.device("cpu"):
        output = model(x)
    return dice(output.sigmoid(), x.sigmoid())


def after_a_backward_pass(model, x):
    p = model(x).sigmoid()
    p.mean().backward(retain_graph=True)
    return dice(p, x.sigmoid())


def tasks(model, x):
    """Two losses, whose counts differ between the ranks."""
    output, chosen = model(x[:, 0]), x[:, 1] > 0
    return torch.stack([output.square().mean(), output[chosen].exp().mean()])


def with_learnt_weights(model, x):
    weights = tc.unwrap(model).prototypes[0, :2]
    return (tasks(model, x) * (-weights).exp() + weights).sum()


def with_a_parameter_for_each_total(model, x):
    output, prototypes = model(x), tc.unwrap(model).prototypes
    return (output.mean(0) - prototypes).square().mean()


def gathered_by_hand(values):
    if not tc.is_distributed():
        return values
    parts = [torch.zeros_like(values) for _ in range(tc.get_world_size())]
    dist.all_gather(parts, values.detach())
    parts[tc.get_rank()] = values
    return torch.cat(parts)


def with_own_gathering(model, x):
    embeddings = gathered_by_hand(model(x[:, 0]))
    loss = F.cross_entropy(embeddings @ embeddings.T, torch.arange(2 * SIZE).roll(1))
    return (loss + embeddings.sum(0).square().mean() / 100) * tc.get_world_size()


LOSSES = {
    "fixed task weights": lambda model, x: (tasks(model, x) * MATRIX[0, :2]).sum(),
    "prototypes as task weights": with_learnt_weights,
    "prototypes as targets": with_a_parameter_for_each_total,
    "own gathering": with_own_gathering,
    "frozen teacher": lambda model, x: F.mse_loss(model(x[:, 0]), teacher(x[:, 0])),
    "fixed matrix": lambda model, x: F.mse_loss(model(x[:, 0]), x[:, 0] @ MATRIX.T),
    "causal mask": lambda model, x: F.mse_loss(model(x), (x + CAUSAL).softmax(-1)),
    "pairs": lambda model, x: model(torch.cat([x[:, 0], x[:, 1]])).log_softmax(1)[:, 0].mean(),
    "pairs taken apart": lambda model, x: (
        model(torch.cat([x[:, 0], x[:, 1]])).mean(1).view(2, -1).log_softmax(0)[0].mean()
    ),
    "tokens": lambda model, x: model(x[:, :3].flatten(0, 1)).log_softmax(1)[:, 0].mean(),
    "time-first input": lambda model, x: model(x.transpose(0, 1)).amax(0).mean(),
    "time-first output": lambda model, x: model(x, "time first").amax(0).mean(),
    "dice of each sequence": dice_of_each_sequence,
    "prototypes": with_prototypes,
    "under a device": under_a_device,
    "after a backward pass": after_a_backward_pass,
}


def _trained(losses=LOSSES):
    results = {}
    for name, loss in losses.items():
        model = Encoder()
        model.prototypes.requires_grad_(name.startswith("prototypes"))
        model = tc.wrap_model(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for (x,) in batches(2):
            optimizer.zero_grad()
            loss(model, x).backward()
            optimizer.step()
        results[name] = tc.full_state_dict(model)
    return results


def _trained_and_refused():
    negatives = {"": lambda model, x: (model(x[:, 0]) @ teacher(x[:, 1]).T).logsumexp(1).mean()}
    return _trained(), error_of(_trained, negatives)


def test_the_weights_are_those_of_one_process():
    results, error = on_ranks(2, _trained_and_refused)[0]
    assert differing(results, _trained()) == {}
    assert "takes the product across the batch" in error


def _gradient_of_a_lazy_term():
    model = tc.wrap_model(Encoder().layer)
    for step, (x,) in enumerate(batches(24), 1):
        model.zero_grad()
        p = model(x).sigmoid()
        (p.mean() if step % 12 else p.mean() + 3 * p.square().mean().sqrt()).backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_term_of_every_twelfth_step_that_the_graph_shows_is_weighed():
    assert_same(on_ranks(2, _gradient_of_a_lazy_term), [_gradient_of_a_lazy_term()] * 2)


def _two_views():
    """The last batch, doubled, is as long as the one before."""
    x = torch.arange(5.0 * SIZE).double().sin().view(5, SIZE)
    model = tc.wrap_model(Encoder().layer)
    for (batch,) in tc.shard(DataLoader(TensorDataset(x), 4 // tc.get_world_size())):
        model.zero_grad()
        model(torch.cat([batch, batch.cos()])).tanh().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_two_views_of_a_short_batch_are_not_taken_for_the_batch_before():
    assert_same(on_ranks(2, _two_views), [_two_views()] * 2)


def _activations_alive():
    """After an evaluation without `no_grad`."""
    model, storages = tc.wrap_model(Encoder().layer), []
    for (x,) in batches(5):
        p = model(x).sigmoid()
        storages.append(StorageWeakRef(p.untyped_storage()))
        (dice(p, x.sigmoid()).exp() + p.square().mean()).item()
        del p
    return sum(not each.expired() for each in storages)


def test_a_loss_without_a_backward_pass_is_freed():
    assert on_ranks(2, _activations_alive) == [0, 0]
