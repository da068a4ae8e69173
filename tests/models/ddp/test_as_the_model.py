"""The wrapper does all that the plain model does, and every way to train it reduces."""

import copy
import pickle
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.models.ddp.models import both_transports, mlp
from tests.support.models import assert_same
from tests.support.ranks import on_ranks


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.dim = nn.Linear(4, 4), nn.Linear(4, 4), 4
        self.double()

    def forward(self, x, views=0):
        if views:
            return [self.checkpointed(x * (1 + view)) for view in range(views)]
        return self.head(self.body(x).tanh())

    def checkpointed(self, x):
        return checkpoint(self.forward, x.requires_grad_(), use_reentrant=True)

    def encode(self, x):
        return self.body(x)

    def loss(self, x):
        return error(self(x))

    def learn(self, x):
        self.loss(x).backward()

    @torch.no_grad()
    def generate(self, x):
        return self(x) * self.dim


def error(y):
    return (y - 1).square().mean()


def twice(model, x):
    first, second = error(model(x)), error(model(2 * x))
    first.backward()
    second.backward()


def retained(model, x):
    y = model(x)
    error(y).backward(retain_graph=True)
    y.mean().backward()


def accumulated(model, x):
    with tc.no_sync(model):
        model.loss(2 * x).backward()
    model.loss(x).backward()


def in_turns(model, x, step):
    (error(model(x)) if step < 6 or step % 2 else error(model.encode(x))).backward()


def swapping(model, x, step):
    model.body.requires_grad_(step % 4 < 2)
    model.head.requires_grad_(step % 4 >= 2)
    model.loss(x).backward()


def peeking(model, x, step):
    loss = error(model(x))
    if step == 6 and tc.is_main():
        model.head.weight.norm()
        model.generate(x)
    loss.backward()


def with_a_separate_penalty(model, x, step):
    error(model(x)).backward()
    if tc.is_main():
        with torch.no_grad():
            model.generate(x)
    sum(parameter.square().sum() for parameter in model.parameters()).backward()


WAYS = {
    "a method": lambda model, x, _: model.loss(x).backward(),
    "a method with its own backward": lambda model, x, _: model.learn(x),
    "two methods": lambda model, x, _: (error(model.encode(x)) + model.loss(x)).backward(),
    "a method and forward": lambda model, x, _: error(model.encode(x) + model(x)).backward(),
    "layers": lambda model, x, _: error(model.head(model.body(x))).backward(),
    "checkpoints": lambda model, x, _: error(model.checkpointed(x) * x).backward(),
    "a layer in two checkpoints": lambda model, x, _: error(sum(model(x, views=2))).backward(),
    "two forwards, then two backwards": lambda model, x, _: twice(model, x),
    "a retained graph": lambda model, x, _: retained(model, x),
    "accumulation": lambda model, x, _: accumulated(model, x),
    "forward and a method in turns": in_turns,
    "freezing": swapping,
    "a separate penalty": with_a_separate_penalty,
    "a look from one rank": peeking,
}


def train(model, way, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batches = torch.randn(9, 8, 4, generator=torch.Generator().manual_seed(1)).double()
    for step, x in enumerate(batches):
        optimizer.zero_grad()
        way(model, x.chunk(parts)[tc.get_rank() % parts].clone(), step)
        optimizer.step()
    return tc.full_state_dict(model)


def assert_trains_alike(model, plain, name="a method"):
    actual, expected = train(model, WAYS[name], parts=2), train(plain, WAYS[name])
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, msg=name)


def train_in_every_way(shared):
    for name in WAYS:
        assert_trains_alike(tc.wrap_model(Net(), shared_memory=shared), Net(), name)
    for name in ("forward and a method in turns", "a retained graph"):
        model = tc.wrap_model(Net(), shared_memory=shared, find_unused_parameters=True)
        assert_trains_alike(model, Net(), name)


@both_transports
def test_every_way_to_backward_gives_one_processs_weights(shared):
    on_ranks(2, train_in_every_way, shared)


class Boxed(Net):
    def forward(self, x, layers):
        return types.SimpleNamespace(**{name: getattr(self, name)(x) for name in layers})


def leave_the_head_out(shared):
    def penalty(model):
        return sum(parameter.square().sum() for parameter in model.parameters())

    losses = [
        ("static_graph", lambda model, x: error(model(x, ["body"]).body)),
        ("find_unused_parameters", lambda model, x: error(model(x, ["body", "head"]).body)),
        (
            "find_unused_parameters",
            lambda model, x: error(model(x, ["body"]).body) + penalty(model),
        ),
        (
            "find_unused_parameters",
            lambda model, x: error(model(x, ["body"]).body + model(x, ["head"]).head),
        ),
    ]
    for option, loss in losses:

        def way(model, x, step, loss=loss):
            loss(model, x).backward()

        model = tc.wrap_model(Boxed(), shared_memory=shared, **{option: True})
        assert_same(train(model, way, parts=2), train(Boxed(), way))


@both_transports
def test_the_loss_decides_which_parameters_are_unused(shared):
    on_ranks(2, leave_the_head_out, shared)


def on_uneven_batches(name):
    """A mean over the rows that a mask keeps, of 8, 8 and 3 samples."""
    model = tc.wrap_model(Net())
    body, x = model.body, torch.randn(19, 4, generator=torch.Generator().manual_seed(1)).double()
    backward = {
        "a method": lambda x: model.loss(x).backward(),
        "a method with its own backward": lambda x: model.learn(x),
        "layers": lambda x: model.head(model.body(x))[x > 0].mean().backward(),
        "a layer that was kept": lambda x: error(body(x)).backward(),
    }[name]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in tc.shard(DataLoader(x, 8 // tc.get_world_size())):
        optimizer.zero_grad()
        backward(batch)
        optimizer.step()
    assert b"torchcrew" not in pickle.dumps(tc.unwrap(model))
    return tc.full_state_dict(model)


def on_all_uneven_batches():
    names = "a method", "a method with its own backward", "layers", "a layer that was kept"
    return {name: on_uneven_batches(name) for name in names}


def test_methods_and_layers_weigh_the_ranks_as_forward_does():
    assert_same(on_ranks(2, on_all_uneven_batches)[0], on_all_uneven_batches())


def drop_out_in_a_method():
    net = Net()
    net.head = nn.Dropout()
    model = tc.wrap_model(net)
    return model.generate(torch.ones(16, 4).double()) == 0, torch.rand(())


def test_forward_draws_each_ranks_own_numbers_when_a_method_calls_it():
    (first, common), (second, also_common) = on_ranks(2, drop_out_in_a_method)
    assert not torch.equal(first, second) and common == also_common


def use_attributes():
    model, x = tc.wrap_model(Net()), torch.ones(1, 4).double()
    assert model and model.dim == 4 and model.head is model.module.head
    model.dim, model.label = 2, "new"
    assert (model.module.dim, model.module.label) == (2, "new")
    del model.label
    assert not hasattr(model, "label")
    if tc.is_main():
        assert_same(model.generate(x), 2 * Net()(x))
        with tc.no_sync(model):
            model.learn(x)
    layers = tc.wrap_model(mlp())
    assert len(layers) == 3 and list(layers) == list(layers.module) and layers[-1] in layers
    assert_same(layers[:2](torch.ones(8)), mlp()[:2](torch.ones(8)))


def test_attributes_and_items_are_the_models_and_one_rank_may_use_them():
    on_ranks(2, use_attributes)


def replace_the_head(shared):
    for name in ("a method", "a retained graph"):
        model, plain = tc.wrap_model(Net(), shared_memory=shared), Net()
        assert_trains_alike(model, plain, name)
        for each, seed in ((model, tc.get_rank()), (plain, 0)):
            torch.manual_seed(seed if name != "a method" else 0)
            each.requires_grad_(False).head = nn.Linear(4, 2).double()
        assert_trains_alike(model, plain, name)


@both_transports
def test_a_new_layer_trains_from_rank_0s_weights(shared):
    on_ranks(2, replace_the_head, shared)


def load_states():
    for build in (Net, lambda: nn.ModuleDict({"module": Net()})):
        state = {key: value + 1 for key, value in build().state_dict().items()}
        for prefix in ("", "module."):
            model = tc.wrap_model(build())
            model.load_state_dict({prefix + key: value for key, value in state.items()})
            assert_same(tc.full_state_dict(model), state)
    model, plain, bias = tc.wrap_model(Net()), Net(), torch.ones(4).double()
    for each in (model, plain):
        result = each.load_state_dict({"head.bias": bias.clone()}, strict=False, assign=True)
        assert result.missing_keys == ["body.weight", "body.bias", "head.weight"]
    assert_trains_alike(model, plain, "a retained graph")
    with pytest.raises(RuntimeError, match=r'Missing key.*"body\.weight"'):
        model.load_state_dict({"other": bias})


def test_load_state_dict_takes_the_plain_keys_and_the_wrappers():
    on_ranks(2, load_states)


def freeze_and_copy(shared):
    x = torch.ones(1, 4).double()
    teacher = tc.wrap_model(Net().requires_grad_(False), shared_memory=shared)
    for twin in (copy.deepcopy(teacher), pickle.loads(pickle.dumps(teacher)), teacher):
        assert not any(parameter.requires_grad for parameter in twin.parameters())
        twin(x.clone().requires_grad_()).sum().backward()
        assert_same(twin(x), Net()(x))
        assert_trains_alike(twin.requires_grad_(True), Net(), "a retained graph")
    model = tc.wrap_model(Net(), shared_memory=shared, process_group=dist.new_group())
    assert_same(AveragedModel(model).module.generate(x), Net().generate(x))
    assert_trains_alike(copy.deepcopy(model), Net())


@both_transports
def test_frozen_models_and_copies_work_and_train_once_unfrozen(shared):
    on_ranks(2, freeze_and_copy, shared)
