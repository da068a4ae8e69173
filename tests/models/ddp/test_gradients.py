"""The gradients equal one process's on the global batch, and all ranks hold the same bits."""

import copy
import random
from itertools import pairwise

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.models.ddp.models import (
    TINY_BUCKETS,
    assert_step_is_right,
    assert_training_is_right,
    batch,
    gradients_of,
    mlp,
    wrap,
)
from tests.support.ranks import on_ranks
from torchcrew.models.ddp import chunks

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.integration)


def random_case(seed, shared):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    # Small chunks, so that small layers are split and packed in every way.
    chunks.PAIR_CHUNK_BYTES = chunks.GROUP_CHUNK_BYTES = choose.choice([64, 192, 1024, 65536])
    dtype = choose.choice(list(TOLERANCES))
    widths = [choose.choice([1, 2, 3, 7, 16, 33]) for _ in range(choose.randint(2, 6))]
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=choose.random() < 0.7), nn.Tanh()]
    module = nn.Sequential(*layers).to(dtype)
    alone = copy.deepcopy(module).double()
    model = wrap(
        module,
        shared,
        bucket_config=tc.BucketConfig(choose.choice([1e-5, 1e-3, 25]), enabled=seed % 4 > 0),
        overlap_config=tc.OverlapConfig(enabled=choose.random() < 0.7),
        gradient_as_bucket_view=choose.random() < 0.3,
    )
    for step in range(3):
        batches = [batch(r, step, (3, widths[0])).to(dtype) for r in range(tc.get_world_size())]
        model.zero_grad(set_to_none=choose.random() < 0.5)
        alone.zero_grad()
        model(batches[tc.get_rank()]).square().mean().backward()
        alone(torch.cat(batches).double()).square().mean().backward()
        bound = TOLERANCES[dtype]
        torch.testing.assert_close(
            gradients_of(model), gradients_of(alone), rtol=bound, atol=bound, check_dtype=False
        )
    return gradients_of(model)


def random_cases(shared):
    return [random_case(100 * tc.get_world_size() + seed, shared) for seed in range(12)]


@pytest.mark.parametrize(
    ("world_size", "shared"),
    [(2, True), (3, True), (4, True), (2, False), slow(3, False), slow(4, False)],
)
def test_random_models_get_the_gradients_of_one_process_with_identical_bits(world_size, shared):
    first, *others = on_ranks(world_size, random_cases, shared)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


class Oddities(nn.Module):
    """Several dtypes, a scalar, an empty tensor, and layouts other than row-major."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(6, 9, 3).to(memory_format=torch.channels_last)
        self.scalar = nn.Parameter(torch.tensor(2.0))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.wide = nn.Parameter(torch.randn(50, 9, dtype=torch.float64).t())
        # Old versions of torch cannot broadcast a complex weight over Gloo.
        dtype = torch.complex64 if torch.__version__ >= "2.13" else torch.float32
        self.complex = nn.Parameter(torch.randn(9, dtype=dtype))

    def forward(self, x):
        x = self.conv(x).mean((2, 3)) * self.scalar + self.empty.sum()
        return (x.double() @ self.wide).mean() + (x * self.complex).abs().mean()


def train_oddities():
    chunks.PAIR_CHUNK_BYTES = chunks.GROUP_CHUNK_BYTES = 256
    model = wrap(Oddities(), True, bucket_config=TINY_BUCKETS)
    assert_training_is_right(model, lambda model, rank: model(batch(rank, shape=(2, 6, 4, 4))))
    # A gradient that is laid out unlike its parameter, on one rank only.
    values = torch.arange(450.0, dtype=torch.float64).view(9, 50)
    model.module.wide.grad.copy_(values)
    if tc.is_main():
        model.module.wide.grad = values * (tc.get_world_size() + 1)
    model.sync_gradients()
    torch.testing.assert_close(model.module.wide.grad, 2 * values)


@pytest.mark.parametrize("world_size", [2, slow(5)])
def test_unusual_parameters_pass_through_shared_memory(world_size):
    on_ranks(world_size, train_oddities)


def reduce_extremes():
    model = wrap(nn.Linear(3, 1, bias=False).half(), True)
    x = [60000, float("inf") if tc.is_main() else 1, float("nan") if tc.is_main() else 1]
    model(torch.tensor(x).half()).sum().backward()
    return model.module.weight.grad


@pytest.mark.parametrize("world_size", [2, 4])
def test_half_precision_does_not_overflow_and_a_scaler_sees_infinities(world_size):
    expected = torch.tensor([[60000, float("inf"), float("nan")]]).half()
    for gradient in on_ranks(world_size, reduce_extremes):
        torch.testing.assert_close(gradient, expected, equal_nan=True)


class Aliasing(nn.Module):
    """The gradient of `shift` is a view of the one that flows on to the layers before it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(8, 8)
        self.last = nn.ParameterDict({"other": torch.ones(8), "shift": torch.ones(4, 8)})
        self.after_other = None

    def forward(self, x):
        x = self.first(x).view(1, 4, 8)
        if self.after_other:
            x.register_hook(self.after_other)
        extra = self.last.other.square().sum()
        return (x + self.last.shift.view(1, 4, 8)).square().mean() + extra


def train_aliasing():
    model = wrap(Aliasing(), True, bucket_config=tc.BucketConfig(enabled=False))

    def let_the_reduction_finish(_):
        if work := model._shm._latest:
            work.wait()
            waited.append(True)

    waited = []
    model.module.after_other = let_the_reduction_finish
    assert_step_is_right(model, lambda model, rank: model(batch(rank)))
    assert waited


def test_reducing_during_backward_leaves_what_backward_still_reads_alone():
    on_ranks(2, train_aliasing)


class Twins(nn.Module):
    """Its two gradients lie in the same memory."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(32)), nn.Parameter(torch.ones(32))

    def forward(self, x):
        return (self.a.view(4, 8) + self.b.view(4, 8)) * x


def train_twins():
    model = wrap(Twins(), True)
    assert_step_is_right(model)
    assert model.module.a.grad.data_ptr() == model.module.b.grad.data_ptr()


def test_gradients_that_share_memory_are_averaged_once():
    on_ranks(2, train_twins)


def train_beyond_the_buffer(threads):
    torch.set_num_threads(threads)
    model = wrap(mlp(width=700), True)
    assert sum(p.nbytes for p in model.parameters()) > model._shm._buffer.memory.nbytes
    assert_step_is_right(model, lambda model, rank: model(batch(rank, shape=(2, 700))).sum())
    assert model.check_gradient_consistency()
    assert torch.get_num_threads() == threads  # The reduction thread's limit is its own.


@pytest.mark.parametrize(("world_size", "threads"), [(2, 1), slow(3, 2)])
def test_a_model_may_be_larger_than_the_buffer(world_size, threads):
    on_ranks(world_size, train_beyond_the_buffer, threads)
