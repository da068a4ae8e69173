"""A call on several ranks leaves the caller's objects and generators as a plain call would."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import torchcrew as tc
from tests.client.workplace import python
from tests.support.models import assert_same, make_data, make_net, train_step
from tests.support.ranks import _job, _unseed


def on(size, function, **options):
    return tc.parallelize(size, job=_job() if size > 1 else None, **options)(function)


def fit(model, optimizer):
    x, y = (part.chunk(tc.get_world_size())[tc.get_rank()] for part in make_data(12).tensors)
    for _ in range(2):
        train_step(model, optimizer, x, y)


def train_in_cells(size, strategy):
    net = make_net()
    net.calls = 0
    net.stem.requires_grad_(False)
    optimizer = torch.optim.SGD(net.blocks.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    weight, seen = net.blocks[0].linear.weight, []
    net.head.register_forward_hook(lambda *_: seen.append(None))

    def train(scheduler):
        if not net.calls:
            net.stem.requires_grad_(True)
            optimizer.add_param_group({"params": list(net.stem.parameters())})
        net.calls += 1
        model = tc.wrap_model(net, strategy=strategy)
        fit(model, optimizer)
        scheduler.step()
        net.head.eval()
        return net.blocks

    for _ in range(2):
        assert on(size, train)(scheduler) is net.blocks
    assert net.blocks[0].linear.weight is weight is optimizer.param_groups[0]["params"][0]
    assert (net.calls, net.head.training, net.stem.weight.requires_grad) == (2, False, True)
    seen.clear()
    fit(net, optimizer)  # The caller goes on with them, and its hook still works.
    assert len(seen) == 2
    return net.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_callers_model_optimizer_and_scheduler_end_up_trained(strategy):
    assert_same(train_in_cells(2, strategy), train_in_cells(1, strategy))


def _fine_tune(net, strategy):
    torch.manual_seed(1)
    net.head = nn.Sequential(nn.Linear(7, 3).double())
    net.register_buffer("scratch", torch.ones(2), persistent=False)
    model = tc.wrap_model(net, strategy=strategy)
    fit(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return model


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_argument_gets_its_new_head_and_weights_and_stays_a_plain_model(strategy):
    net, expected = make_net(), _fine_tune(make_net(), strategy)
    assert on(2, _fine_tune)(net, strategy) is net
    assert_same(net.state_dict(), expected.state_dict())
    assert vars(net).keys() == vars(make_net()).keys() and net.scratch.sum() == 2
    assert type(net.head) is nn.Sequential
    assert_same(net(make_data(4).tensors[0]), expected(make_data(4).tensors[0]))


def test_lazy_layers_parametrizations_and_loose_tensors_come_back_too():
    def change(net, scale, untouched):
        torch.manual_seed(0)
        net(torch.ones(3))
        parametrizations.weight_norm(net[1])
        net.double()
        with torch.no_grad():
            scale *= 2
            net[1].parametrizations.weight.original0 += 1
        untouched += 1

    results = []
    for size in 1, 2:
        torch.manual_seed(0)
        net = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2))
        scale, data = torch.ones(1, requires_grad=True), torch.zeros(1)
        on(size, change)(net, scale, data)
        results.append((net(torch.ones(3).double()), scale))
    assert_same(*results)
    assert data.item() == 0, "data stays on the ranks"


def test_each_rank_returns_its_own_copy_and_the_caller_gets_rank_zeros():
    def fill(layer):
        nn.init.constant_(layer.bias, tc.get_rank() + 5)
        return layer

    layer = nn.Linear(1, 1)
    first, second = on(2, fill, all_results=True)(layer)
    assert first is layer and (layer.bias.item(), second.bias.item()) == (5, 6)


def _draw():
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_the_callers_seed_reaches_the_ranks_and_its_streams_go_on():
    tc.seed_everything(3)
    expected = [_draw() for _ in range(3)]
    tc.seed_everything(3)
    calls = [on(2, _draw, all_results=True)() for _ in range(2)]
    assert calls == [[expected[0]] * 2, [expected[1]] * 2] and _draw() == expected[2]


def test_without_a_seed_calls_and_ranks_differ():
    _unseed()
    draw = on(2, lambda: _draw() if tc.get_rank() else None, all_results=True)
    draws = [draw()[1], draw()[1], *on(2, _draw, all_results=True)()]
    assert len({number for each in draws for number in each}) == 12


@pytest.mark.parametrize("stored", [False, True])
def test_a_history_can_be_returned_or_passed_in_and_goes_on(tmp_path, stored):
    def log(history, step):
        if history is None:
            history = tc.History(tmp_path if stored else None)
        history.update({"loss": step + tc.get_rank()}, step=step)
        history.flush()
        return history

    history = on(2, log)(None, 1)
    assert history["loss"] == {1: 1.5}
    assert on(2, log)(history, 2) is history
    assert log(history, 3)["loss"] == {1: 1.5, 2: 2.5, 3: 3}


def test_a_returned_history_does_not_pass_one_ranks_values_for_the_mean():
    history = tc.History()
    on(2, lambda: history.update({"loss": tc.get_rank()}))()
    with pytest.raises(tc.TorchcrewError, match=r"flush\(\) before returning"):
        history.flush()


def test_a_scripts_global_model_starts_from_the_callers_weights_and_ends_up_trained(warm):
    source = """
        import torch

        model = torch.nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)

        def step():
            optimizer.zero_grad()
            tc.wrap_model(model)(torch.ones(1)).backward()
            optimizer.step()

        @on_job
        def train():
            step()

        @on_job
        def rebuild():
            model.weight = torch.nn.Parameter(torch.ones(2, 2))
            return "kept"

        if __name__ == "__main__":
            torch.nn.init.constant_(model.weight, 10)
            train(), train()
            print(model.weight.item(), rebuild())
            for use in (model.state_dict, train, lambda: model(torch.ones(1))):
                try:
                    use()
                except ValueError as error:
                    print("out of date" in str(error), end=" ")
            model.load_state_dict({"weight": torch.ones(1, 1)})
            print(model(torch.ones(1)).item())
        """
    done = python(warm, source)
    assert done.stdout == "7.5 kept\nTrue True True 1.0\n", done.stderr
