"""Sound scripts hear nothing from the checks, and none is left waiting by them."""

import copy
import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset

import torchcrew as tc
from tests.models.consistency.loops import WAYS, batch, loss_of, net, save, train, verdicts, wrap
from tests.models.consistency.test_findings import Centres, Counter
from tests.support.ranks import on_ranks


def a_gan(way, folder):
    maker, critic = wrap(net(), way), wrap(net(nn.utils.spectral_norm(nn.Linear(4, 4))), "ddp")
    first, second = (torch.optim.Adam(each.parameters()) for each in (maker, critic))
    for step in range(9):
        fake = maker(batch(step, rank=9))
        second.zero_grad()
        critic(fake.detach()).mean().backward()
        (-critic(batch(step)).mean()).backward()
        second.step()
        first.zero_grad()
        critic.requires_grad_(step % 2 == 0)
        (-critic(fake).mean()).backward()
        critic.requires_grad_(True)
        first.step()
    save(folder, maker=maker, critic=critic, first=first, second=second)


def accumulation(way, folder):
    def loss(model, step):
        loss_of(model, 20 + step).backward()
        with tc.no_sync(model):
            for extra in range(1 + tc.get_rank() * (way in ("ddp", "gloo"))):
                loss_of(model, 40 + extra).backward()
        return loss_of(model, step)

    model = wrap(net(), way)
    save(folder, model=model, optimizer=train(model, loss=loss))


def dropout_augmentation_and_local_batchnorm(way, folder):
    model = wrap(net(nn.Dropout(), nn.BatchNorm1d(4)), way, sync_batchnorm=False)
    tc.seed_everything(1, per_rank=True)
    train(model, loss=lambda model, step: model(batch(step) + torch.randn(4, 4)).square().mean())
    save(folder, model=model)


def buffers_of_each_ranks_own(way, folder):
    model = wrap(net(Counter()), way, broadcast_buffers=False)
    save(folder, model=model, optimizer=train(model))


def overflows(way, folder):
    model = wrap(net(), way)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    for step in range(9):
        optimizer.zero_grad()
        overflows = tc.is_main() and step in (0, 1, 2, 3, 6)
        scaler.scale(loss_of(model, step) * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**11
    save(folder, model=model, optimizer=optimizer)


class Stream(IterableDataset):
    def __iter__(self):
        return (batch(n, rank=0)[0] for n in range(tc.get_rank(), 72, tc.get_world_size()))


def a_stream_that_splits_itself(way, folder):
    batches = iter(DataLoader(Stream(), 2))
    train(wrap(net(), way), loss=lambda model, step: model(next(batches)).square().mean())


def one_sample(way, folder):
    model, loader = wrap(net(), way), tc.shard(DataLoader(batch(0, rank=0)[:1]))
    for _ in range(4):
        for x in loader:
            model(x).square().mean().backward()


def a_group_of_one(way, folder):
    train(wrap(net(), way, process_group=dist.new_subgroups(1)[0]))


def an_average_and_a_fast_forwarded_optimizer(way, folder):
    model = wrap(net(), way)
    idle = torch.optim.SGD(model.parameters())
    for _ in range(5):
        idle.step()
    average = torch.optim.swa_utils.AveragedModel(model)
    train(model, after=lambda *_: average.update_parameters(model))
    save(folder, model=model, average=average)


def a_loss_that_is_reduced_by_hand(way, folder):
    model, loss = wrap(net(), way), Centres()
    second = torch.optim.SGD(loss.parameters())

    def reduce(*_):
        loss.centres.grad = tc.all_reduce(loss.centres.grad, "mean")
        second.step()

    train(model, loss=loss, after=reduce)
    save(folder, model=model, loss=loss)


def a_probe_on_one_rank(way, folder):
    probe = net()
    second = torch.optim.SGD(probe.parameters())

    def fit(step, _):
        if tc.is_main():
            loss_of(probe, step).backward()
            second.step()

    train(wrap(net(), way), after=fit)


def joining(way, folder):
    model = wrap(net(), way)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            for step in range(1 + 4 * tc.get_rank()):
                optimizer.zero_grad()
                loss_of(model, step).backward()
                optimizer.step()
    save(folder, model=model, optimizer=train(model))


def evaluation_on_one_rank(way, folder):
    def evaluate(step, _):
        if tc.is_main():
            with torch.set_grad_enabled(step > 2):
                model(batch(0))
            loss_of(copy.deepcopy(tc.unwrap(model)), 0).backward()

    model = wrap(net(), way)
    save(folder, model=model, optimizer=train(model, 17, after=evaluate))


def evaluation_with_batchnorm_on_one_rank(way, folder):
    @torch.no_grad()
    def evaluate(*_):
        if tc.is_main():
            copy.deepcopy(model.eval())(model(batch(0)))
            model.train()

    model = wrap(net(nn.BatchNorm1d(4)), way)
    save(folder, model=model, optimizer=train(model, after=evaluate))


def timing_on_one_rank(way, folder):
    model = wrap(net(), way)
    train(model, 17, after=lambda *_: tc.is_main() and model.get_overlap_stats())


def subgroups(way, folder):
    group, _ = dist.new_subgroups(2)
    model = wrap(net(), way, process_group=group)
    train(model, 3 + 6 * (tc.get_rank() // 2))
    save(folder, model=model)


def parameters_that_ddp_ignores(way, folder):
    model = net()
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, ["0.bias"]
    )
    model = wrap(model, way)
    save(folder, model=model, optimizer=train(model))


def a_sharded_optimizer(way, folder):
    model = wrap(net(), way)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for step in range(5):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    save(folder, model=model)


def tensor_parallel_peers(way, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    layers = parallelize_module(net().append(nn.LayerNorm(4)), mesh["tp"], plan)
    model = tc.wrap_model(layers, strategy="fsdp", mesh=mesh["dp"])
    train(model, loss=lambda m, step: (m(batch(step, mesh["dp"].get_local_rank())) - 1).abs().sum())
    save(folder, model=model)


COMMON = [
    a_gan,
    accumulation,
    dropout_augmentation_and_local_batchnorm,
    buffers_of_each_ranks_own,
    overflows,
    a_stream_that_splits_itself,
    one_sample,
    an_average_and_a_fast_forwarded_optimizer,
    a_loss_that_is_reduced_by_hand,
    a_probe_on_one_rank,
]
ONLY_DDP = [
    joining,
    a_group_of_one,
    evaluation_on_one_rank,
    evaluation_with_batchnorm_on_one_rank,
    timing_on_one_rank,
    parameters_that_ddp_ignores,
    a_sharded_optimizer,
]
SCRIPTS = {
    "ddp": COMMON + ONLY_DDP,
    "gloo": [*COMMON, *ONLY_DDP, subgroups],
    "fsdp": COMMON,
    "hsdp": [*COMMON, tensor_parallel_peers],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(way):
        size = 4 if way in ("gloo", "hsdp") else 2
        return on_ranks(size, verdicts, SCRIPTS[way], way, tmp_path_factory.mktemp(way))[0]

    return of


@pytest.mark.parametrize(
    ("way", "script"),
    [
        pytest.param(way, each, marks=[pytest.mark.long] * (way in ("gloo", "hsdp")))
        for way in WAYS
        for each in SCRIPTS[way]
    ],
)
def test_nothing_is_said(results, way, script):
    assert results(way)[script.__name__] == (None, [])


def steps_that_are_checked():
    found = {}
    for way in ("ddp", "gloo", "fsdp"):
        calls, steps = [], found.setdefault(way, [])

        def note(step, _, calls=calls, steps=steps):
            steps.extend([step] * bool(calls))
            calls.clear()

        def spy(frame, event, argument, calls=calls):
            if frame.f_globals["__name__"].endswith("consistency.comparison") and event == "call":
                calls.append(frame.f_code.co_name)

        model = wrap(net(), way)
        sys.setprofile(spy)
        train(model, 34, after=note)
        sys.setprofile(None)
    return found


def test_tensors_are_read_only_in_the_first_steps_and_at_growing_intervals():
    for steps in on_ranks(2, steps_that_are_checked)[0].values():
        assert steps == [1, 2, 3, 4, 8, 16, 32]
