"""What a sharded model refuses, its precision, and its state. test_like_plain.py has the rest."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchcrew as tc
from tests.models.test_like_plain import Layer, Stack, odd_net, skipping
from tests.support.models import assert_same, error_of, make_loader
from tests.support.ranks import on_ranks

X = torch.linspace(-1, 1, 8).view(2, 4)
shard = functools.partial(tc.wrap_model, strategy="fsdp")


def clamping(self, x):
    self.offset.data.clamp_(-0.1, 0.1)
    return self.encode(x)


def failing(self, x):
    return self.blocks[0](x[:, :3]) if len(x) == 1 else self.encode(x)


def _refusals():
    model = shard(Stack(failing))
    before = model(X)
    with pytest.raises(RuntimeError, match="shape"):
        model(X[:1])
    assert_same(model(X), before, 0)
    messages = [error_of(pickle.dumps, model), error_of(model.blocks[tc.get_rank()], X)]
    messages.append(error_of(shard(Stack(clamping)), X))
    model = shard(Stack(skipping, lambda: nn.BatchNorm1d(4)))
    messages.append(error_of(model, X, tc.get_rank()))
    reentrant = functools.partial(checkpoint, use_reentrant=True)
    model = shard(Stack(functools.partial(skipping, call=reentrant)))
    loss = model(X.clone().requires_grad_(), 1 + tc.get_rank()).sum()
    return [*messages, error_of(loss.backward), error_of(shard, nn.Embedding(4, 4, sparse=True))]


def test_what_cannot_be_right_is_refused_and_an_error_leaves_the_model_usable():
    words = ["full_state_dict", "calls blocks.", "changes offset in place"]
    words += ["blocks.0, but its BatchNorm", "use_reentrant=False", "sparse=False"]
    for messages in on_ranks(2, _refusals):
        for word, message in zip(words, messages, strict=True):
            assert word in message


def build_on_meta():
    with torch.device("meta"):
        net = Stack()
        net.register_buffer("mask", torch.ones(4, dtype=torch.bool), persistent=False)
        return net


def _unfilled_and_unfitting(strategy):
    model = tc.wrap_model(build_on_meta(), strategy=strategy).to_empty(device="cpu")
    state = Stack().state_dict()
    del state["stem.bias"]
    messages = [
        error_of(tc.load_state_dict, model, bad)
        for bad in (None, state, state | {"stem.bias": torch.ones(5), "more": X})
    ]
    result = tc.load_state_dict(model, state | {"more": X}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["stem.bias"], ["more"])
    messages.append(error_of(model, X))
    model.mask.fill_(True)
    nn.init.zeros_(model.stem.bias)
    assert model(X).isfinite().all()
    return messages


def _under_each_strategy():
    return [_unfilled_and_unfitting(strategy) for strategy in ("ddp", "fsdp")]


def test_unfilled_memory_and_a_state_that_does_not_fit_are_named():
    words = ["on rank 0", "lacks stem.bias", "[5] there and [4] here; only it has more"]
    words.append("filled stem.bias, mask.")
    for messages in [*_under_each_strategy(), *on_ranks(2, _under_each_strategy)[1]]:
        for word, message in zip(words, messages, strict=True):
            assert word in message


class Rotating(Layer):
    def __init__(self):
        super().__init__()
        self.speed = nn.Parameter(torch.rand(4) + 1)

    def forward(self, x, angles):
        return super().forward(x * (angles * self.speed).cos())


def rotating(self, x):
    for block in self.blocks:
        x = block(self.stem(x), torch.arange(3001.0, 3005.0))
    return self.head(x)


def _unfrozen_in_bfloat16():
    torch.manual_seed(0)
    model = shard(Stack(rotating, Rotating).requires_grad_(False), dtype=torch.bfloat16)
    output = model(X)
    model.requires_grad_(True)
    model(X).sum().backward()
    torch.optim.SGD(model.parameters(), 1e-5).step()
    assert copy.deepcopy(model.head)(X).dtype == model.head(X).dtype == torch.float32
    return output, tc.full_state_dict(model)


def test_bfloat16_narrows_only_what_autocast_does():
    assert_same(on_ranks(2, _unfrozen_in_bfloat16)[0], _unfrozen_in_bfloat16(), 1e-6)


def _with_own_policy():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
    expected = net(X)
    (output := shard(net, mp_policy=policy)(X)).sum().backward()
    assert_same(output, expected, 0.03)
    return torch.equal(output, output.bfloat16().float())


def test_a_scripts_own_precision_policy_is_followed():
    assert on_ranks(2, _with_own_policy) == [True, True]


def _resumed(folder, steps):
    torch.manual_seed(0)
    net = odd_net().double()
    net.blocks[0].gain.data = net.blocks[0].gain.data.float()
    model = shard(net)
    average = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    checkpointer = tc.Checkpointer(folder, model=model, average=average, optimizer=optimizer)
    for _ in range(checkpointer.restore(), steps):
        optimizer.zero_grad()
        (model(X.double()) - average(-X.double()).detach()).square().mean().backward()
        optimizer.step()
        average.load_state_dict(model.state_dict())
    checkpointer.save(steps)
    checkpointer.export(folder / "average.bin", name="average")
    assert "'ema'" in error_of(checkpointer.export, folder / "a.pt", name="ema")
    return tc.full_state_dict(model)


def test_scalars_mixed_types_and_copies_resume_at_another_world_size(tmp_path):
    expected = _resumed(tmp_path / "alone", 3)
    _resumed(tmp_path / "moved", 1)
    on_ranks(2, _resumed, tmp_path / "moved", 2)
    assert_same(torch.load(tmp_path / "moved/average.bin"), _resumed(tmp_path / "moved", 2), 0)
    assert_same(_resumed(tmp_path / "moved", 3), expected, 1e-5)


def _uneven_steps_without_forward():
    torch.manual_seed(0)
    model = shard(Stack().double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, _ in make_loader(17):
        optimizer.zero_grad()
        model.head(model.encode(x[:, :4])).square().mean().backward()
        optimizer.step()
    return tc.full_state_dict(model)


def test_methods_and_layers_are_weighed_by_their_samples():
    assert_same(on_ranks(2, _uneven_steps_without_forward)[0], _uneven_steps_without_forward())


def _compiled(how):
    torch.manual_seed(0)
    net = Stack()
    for block in net.blocks if how == "blocks" else ():
        block.compile(backend="aot_eager")
    model = shard(net)
    if how == "model":
        model = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()
    return tc.full_state_dict(model)


@pytest.mark.integration
@pytest.mark.parametrize("how", ["blocks", "model"])
def test_compiled_models_train_alike(how):
    assert_same(on_ranks(2, _compiled, how)[0], _compiled("not"), 1e-5)
