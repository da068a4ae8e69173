"""Whatever training has changed comes back, so that a run in two legs equals the whole run."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import default_per_channel_weight_fake_quant

import torchcrew as tc
from tests.support.models import assert_same, error_of, make_data
from tests.support.ranks import on_ranks

STEPS = 6


def make_mlp():
    torch.manual_seed(0)
    layers = nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)
    return nn.Sequential(*layers).double()


def loss_at(model, step):
    x, y = (t.chunk(tc.get_world_size())[tc.get_rank()] for t in make_data(12, step).tensors)
    return nn.functional.cross_entropy(model(x), y)


class Plain:
    """A run, which the subclasses vary."""

    def __init__(self, strategy):
        self.net = self.build()
        self.model = tc.wrap_model(self.net, strategy=strategy)
        self.optimizer = self.make_optimizer()

    def build(self):
        return make_mlp()

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=0.01)

    def before(self, step):
        pass

    def step(self, step):
        self.before(step)
        self.optimizer.zero_grad()
        loss_at(self.model, step).backward()
        self.optimizer.step()

    def after_save(self):
        pass


class Unfreezing(Plain):
    def build(self):
        net = make_mlp()
        net[0].requires_grad_(False)
        return net

    def before(self, step):
        if step == 1:
            self.net[0].requires_grad_(True)
            self.net[2].requires_grad_(False)


class AddedGroup(Unfreezing):
    def make_optimizer(self):
        return torch.optim.Adam(self.net[4].parameters(), lr=0.01)

    def before(self, step):
        if step == 1:
            self.net[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.net[0].parameters(), "lr": 0.003})
            self.optimizer.param_groups[0]["params"].append(self.net[2].bias)


class HeldInEval(Plain):
    def build(self):
        net = make_mlp()
        net[1] = nn.BatchNorm1d(6).double()
        net[0].bias = None  # Its gradient would be rounding noise, which Adam magnifies.
        return net

    def before(self, step):
        if step == 1:
            self.net[1].eval()


class Warming(nn.Module):
    """It counts its calls, and keeps a table that it makes again when that is too short."""

    def __init__(self):
        super().__init__()
        self.calls, self.table = 0, Table()

    def forward(self, x):
        self.calls += 1
        return x * self.table(self.calls)


class Table(nn.Module):
    length, values = 0, None

    def forward(self, index):
        if index >= self.length:
            self.length = 8
            self.values = torch.linspace(0, 1, self.length)
        return self.values[index]


class NewSettings(Plain):
    def build(self):
        net = make_mlp()
        net[1], net[3] = nn.LeakyReLU(0.1), Warming()
        return net

    def before(self, step):
        if step == 1:
            self.net[1].negative_slope = 0.5


class Accumulating(Plain):
    def context(self, step):
        return contextlib.nullcontext()

    def step(self, step):
        with self.context(step):
            loss_at(self.model, step).backward()
        if step in (0, 4, 5):
            self.optimizer.step()
            self.clear()

    def clear(self):
        self.optimizer.zero_grad()


class Unsynced(Accumulating):
    def context(self, step):
        return contextlib.nullcontext() if step in (0, 4, 5) else tc.no_sync(self.model)


class PartlySynced(Accumulating):
    def context(self, step):
        return tc.no_sync(self.model) if step == 2 else contextlib.nullcontext()

    def clear(self):
        self.optimizer.zero_grad(set_to_none=False)


class ClearsAfterTheSave(Plain):
    def step(self, step):
        loss_at(self.model, step).backward()
        self.optimizer.step()

    def after_save(self):
        self.optimizer.zero_grad()


class Zero(AddedGroup):
    def __init__(self, strategy):
        self.is_sharded = strategy == "ddp" and tc.get_world_size() > 1
        super().__init__(strategy)

    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        parameters = [*self.net[2].parameters(), *self.net[4].parameters()]
        if self.is_sharded:
            return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)
        return torch.optim.Adam(parameters, lr=0.01)

    def before(self, step):
        if step == 1:
            self.net[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": list(self.net[0].parameters()), "lr": 0.003})
        if step == 2:
            self.optimizer.param_groups[0]["lr"] /= 2


RUNS = Unfreezing, AddedGroup, HeldInEval, Accumulating, Unsynced, PartlySynced
RUNS += NewSettings, ClearsAfterTheSave, Zero


def leg(directory, strategy, stop):
    weights = {}
    for kind in RUNS:
        run = kind(strategy)
        folder = directory / kind.__name__
        checkpointer = tc.Checkpointer(folder, model=run.model, optimizer=run.optimizer)
        for step in range(checkpointer.restore(), stop):
            run.step(step)
            if step + 1 == stop < STEPS:
                checkpointer.save(stop, blocking=stop % 2 == 0)
                checkpointer.export(folder / "weights.pt")  # It waits for the save.
            run.after_save()
        weights[kind.__name__] = tc.full_state_dict(run.model)
    return weights


def _two_legs(directory, strategy):
    leg(directory, strategy, 3)
    return leg(directory, strategy, STEPS)


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.long)])
def test_a_run_in_legs_equals_one_process_at_any_size_and_strategy(tmp_path, strategy):
    whole = leg(tmp_path / "whole", "ddp", STEPS)
    assert_same(on_ranks(2, _two_legs, tmp_path, strategy)[1], whole)
    assert_same(leg(tmp_path, "ddp", STEPS), whole)
    on_ranks(3, leg, tmp_path, "fsdp" if strategy == "ddp" else "ddp", 4)
    assert_same(leg(tmp_path, "ddp", STEPS), whole)


@pytest.mark.integration
def test_gradients_wait_under_hsdp_too(tmp_path):
    def legs():
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
        for steps in range(3), range(3, STEPS):
            run = Unsynced.__new__(Unsynced)
            run.model = tc.wrap_model(make_mlp(), strategy="hsdp", mesh=mesh)
            run.optimizer = run.make_optimizer()
            checkpointer = tc.Checkpointer(tmp_path, model=run.model, optimizer=run.optimizer)
            checkpointer.restore()
            for step in steps:
                run.step(step)
            checkpointer.save(steps.stop)
        return tc.full_state_dict(run.model)

    assert_same(on_ranks(4, legs)[3], leg(tmp_path / "whole", "ddp", STEPS)["Unsynced"])


def _in_16_bits(directory, stops):
    for stop in stops:
        net = make_mlp().float()
        net[1] = nn.LayerNorm(6)  # Its weights are gathered apart, in their own type.
        model = tc.wrap_model(net, strategy="fsdp", dtype=torch.bfloat16)
        checkpointer = tc.Checkpointer(directory, model=model)
        for step in range(checkpointer.restore(), stop):
            with tc.no_sync(model) if step < 2 else contextlib.nullcontext():
                model(make_data(4, step + 9 * tc.get_rank()).tensors[0].float()).sum().backward()
        checkpointer.save(stop)
    return [parameter.grad.full_tensor() for parameter in model.parameters()]


def test_gradients_that_fsdp_accumulates_in_a_wider_type_come_back(tmp_path):
    def both():
        return _in_16_bits(tmp_path / "a", [3]), _in_16_bits(tmp_path / "b", [2, 3])

    assert_same(*on_ranks(2, both)[0], 1e-5)


def test_used_gradients_are_not_stored(tmp_path):
    tc.setup()
    run = Plain("ddp")
    run.step(0)
    tc.Checkpointer(tmp_path, model=run.model, optimizer=run.optimizer).save(1)
    assert '"gradients": {}' in (tmp_path / "step-00000001" / "rank-0.json").read_text()


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_resumed_run_may_begin_with_its_schedulers_step(tmp_path):
    for _ in range(2):
        run = Plain("ddp")
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        checkpointer = tc.Checkpointer(tmp_path, optimizer=run.optimizer, scheduler=scheduler)
        if not checkpointer.restore():
            run.step(0)
            checkpointer.save(1)
        scheduler.step()
    assert scheduler.get_last_lr() == [0.005]


def test_a_checkpointer_built_just_for_the_save_keeps_what_is_trainable(tmp_path):
    run, resumed = AddedGroup("ddp"), AddedGroup("ddp")
    run.net[0].requires_grad_(True)
    run.optimizer.add_param_group({"params": run.net[0].parameters()})
    tc.Checkpointer(tmp_path, model=run.model, optimizer=run.optimizer).save(1)
    tc.Checkpointer(tmp_path, model=resumed.model, optimizer=resumed.optimizer).restore()
    assert resumed.net[0].weight.requires_grad
    assert resumed.optimizer.param_groups[1]["params"][0] is resumed.net[0].weight


def test_restoring_only_the_weights_leaves_the_script_its_own_set_up(tmp_path):
    run = Unfreezing("ddp")
    checkpointer = tc.Checkpointer(tmp_path / "run", model=run.model, optimizer=run.optimizer)
    checkpointer.restore()
    run.step(1)
    loss_at(run.model, 2).backward()
    checkpointer.save(2)
    tc.Checkpointer(tmp_path / "weights", model=make_mlp()).save(1)
    for name in "run", "weights":
        net = Unfreezing("ddp").net.eval()
        tc.Checkpointer(tmp_path / name, model=net).restore()
        assert [layer.weight.requires_grad for layer in net[::2]] == [False, True, True]
        assert not any(module.training for module in net.modules())
        assert all(parameter.grad is None for parameter in net.parameters())


class Growing(nn.Linear):
    """Its buffers change shape, and only the observer's own loader expects that."""

    def __init__(self):
        super().__init__(4, 4)
        self.quantise = default_per_channel_weight_fake_quant()
        self.register_buffer("memory", torch.zeros(0))
        self.register_buffer("first", None)

    def forward(self, x):
        self.memory = torch.cat([self.memory, self.bias.detach()[:1]])
        self.first = self.bias.detach().clone() if self.first is None else self.first
        bias = self.bias + self.first * self.memory.sum()
        return nn.functional.linear(x, self.quantise(self.weight), bias)


def _grow(directory, stops, strategy):
    for stop in stops:
        torch.manual_seed(0)
        model = tc.wrap_model(Growing(), strategy=strategy)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        checkpointer = tc.Checkpointer(directory, model=model, optimizer=optimizer)
        for _ in range(checkpointer.restore(), stop):
            optimizer.zero_grad()
            model(torch.ones(2, 4)).square().mean().backward()
            optimizer.step()
        checkpointer.save(stop)
    return tc.full_state_dict(model)


def test_buffers_that_training_resized_or_filled_come_back(tmp_path):
    whole = _grow(tmp_path / "whole", [4], "ddp")
    results = on_ranks(2, lambda: [_grow(tmp_path / s, [1, 2, 4], s) for s in ("ddp", "fsdp")])
    assert_same(results[1], [whole, whole], 1e-6)


def test_a_modules_own_loader_decides_on_shapes_that_differed_from_the_start(tmp_path):
    used = Growing()
    fresh = copy.deepcopy(used)
    used(torch.ones(4))
    tc.Checkpointer(tmp_path, observer=used.quantise, whole=used).save(1)
    weight = fresh.weight.detach().zero_()
    assert "memory is [1] there and [0] here" in error_of(
        tc.Checkpointer(tmp_path, whole=fresh).restore
    )
    assert not weight.any()
    tc.Checkpointer(tmp_path, observer=fresh.quantise).restore()
    assert_same(fresh.quantise.state_dict(), used.quantise.state_dict(), 0)
