"""What can only be a fault stops every rank. What a script may mean gets one line."""

import copy
import functools
import gc
import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

import torchcrew as tc
from tests.models.consistency.loops import batch, loss_of, net, save, train, verdicts, wrap
from tests.support.ranks import on_ranks

ALL, REPLICATED, DDP = ("ddp", "gloo", "fsdp", "hsdp"), ("ddp", "gloo", "hsdp"), ("ddp", "gloo")
CASES = {}


def case(ways, stops=None, says=None):
    def register(script):
        CASES[script] = ways, stops, says
        return script

    return register


@torch.no_grad()
def change(model, how, at=None):
    """On the last rank, now or as `after` for train()."""
    if at is not None:
        return lambda step, _: change(model, how) if step == at else None
    bias = tc.unwrap(model)[0].bias
    if tc.get_rank() == tc.get_world_size() - 1:
        how(bias.to_local() if hasattr(bias, "to_local") else bias)


def nudge(values):
    values[0] += 1e-3


@case(REPLICATED, stops=r"drifted apart by step 16: 0\.bias differs between ranks \d and \d")
def a_late_change_on_one_rank(way, folder):
    model = wrap(net(), way)
    train(model, 17, after=change(model, nudge, at=9))


@case(REPLICATED, stops=r"drifted apart in the state that was just saved: 0\.bias")
def a_change_after_the_last_check(way, folder):
    model = wrap(net(), way)
    train(model, 2, after=change(model, nudge, at=2))
    try:
        save(folder, model=model)
    finally:
        assert tc.Checkpointer(folder, model=model).restore() == 1


@case(REPLICATED, says=r"equal only up to rounding: 0\.bias")
def one_bit(way, folder):
    model = wrap(net(), way)
    train(model, after=change(model, lambda b: b.copy_(b.nextafter(b + 1)), at=1))


@case(REPLICATED, stops="by step 3: .*learning rates differ")
def a_scheduler_on_one_rank(way, folder):
    def halve(step, optimizer):
        optimizer.param_groups[0]["lr"] /= 1 + tc.is_main()

    train(wrap(net(), way), after=halve)


@case(("ddp",), stops=r"drifted apart by step 3: 0\.bias")
def a_change_beside_compressed_gradients(way, folder):
    model = wrap(net(), way)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, after=change(model, nudge, at=2))


@case(("ddp",))
def no_change_beside_power_sgd(way, folder):
    model = wrap(net(), way)
    state = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, power.powerSGD_hook)
    train(model)


@case(DDP, stops="drifted apart by step 2")
def an_optimizer_on_one_rank(way, folder):
    model = wrap(net(), way)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        loss_of(model, step).backward()
        if tc.is_main():
            optimizer.step()


@case(ALL, stops=r"NaN by step 8: 0\.bias on rank \d\. .*learning rate")
def a_nan(way, folder):
    model = wrap(net(), way)
    train(model, after=change(model, lambda bias: bias.fill_(torch.nan), at=7))


@case(ALL, stops=r"NaN in the state that was just saved: model\.0\.bias")
def a_nan_at_a_save(way, folder):
    model = wrap(net(), way)
    checkpointer = tc.Checkpointer(folder, keep=1, model=model)
    checkpointer.save(1)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.step()
    change(model, lambda bias: bias.fill_(torch.nan))
    try:
        checkpointer.save(2, blocking=False)
    finally:
        assert len(list(folder.glob("step-*"))) == 2


@case(DDP, stops=r"by step 2: 0\.weight differs .*max_norm")
def max_norm(way, folder):
    model = wrap(nn.Sequential(nn.Embedding(9, 4, max_norm=0.1)), way)
    train(model, loss=lambda model, step: model(torch.tensor(tc.get_rank())).sum())


@case(DDP, stops="drifted apart in steps on gradients that were not reduced: .*unwrap")
def through_unwrap(way, folder):
    model = wrap(net(), way)
    train(tc.unwrap(model), after=lambda *_: tc.barrier())


@case(DDP, stops="not reduced: .*before wrapping")
def the_wrapper_dropped(way, folder):
    train(wrap(model := net(), way), 2)
    gc.collect()
    train(model, after=lambda *_: tc.barrier())


@case(DDP, says="SGD steps on gradients that were not reduced: Seq")
def through_unwrap_and_averaged_by_hand(way, folder):
    model = wrap(net(), way)
    train(tc.unwrap(model), after=lambda *_: average(model))


@case(("ddp",), stops="just saved: .*unwrap", says="not reduced")
def through_unwrap_on_one_rank(way, folder):
    model = wrap(net(), way)
    if tc.is_main():
        train(tc.unwrap(model))
    save(folder, model=model)


@case(("fsdp", "hsdp"), stops=r"added to a sharded model after wrap_model: 0\.weight, 0\.bias")
def a_layer_replaced_after_sharding(way, folder):
    model = wrap(net(), way)
    model[0] = net()[0]
    train(model, 1)


class Centres(nn.Module):
    def __init__(self, start=1.0):
        super().__init__()
        self.centres = nn.Parameter(torch.full((4,), start))

    def forward(self, model, step):
        return (model(batch(step)) - self.centres).square().mean()


@case(ALL, stops=r"outside the wrapped model .* by step 2: Centres\.centres differs .*wrap_model")
def a_loss_with_parameters(way, folder):
    model, loss = wrap(net(), way), Centres()
    train(model, loss=loss, parameters=[{"params": m.parameters()} for m in (model, loss)])


@case(ALL, stops=r"outside the wrapped model .* by step 2: Centres\.centres")
def a_loss_with_its_own_optimizer(way, folder):
    loss = Centres()
    second = torch.optim.Adagrad(loss.parameters(), initial_accumulator_value=1)
    train(wrap(net(), way), loss=loss, after=lambda *_: second.step())


@case(ALL, stops=r"outside the wrapped model .* just saved: loss\.centres")
def a_loss_with_parameters_for_one_step(way, folder):
    model, loss = wrap(net(), way), Centres()
    groups = [{"params": each.parameters()} for each in (model, loss)]
    save(folder, model=model, loss=loss, optimizer=train(model, 1, loss, parameters=groups))


@case(ALL, says=r"its own parameters .*Centres\.centres")
def parameters_of_each_ranks_own(way, folder):
    model, loss = wrap(net(), way), Centres(1.0 + tc.get_rank())
    optimizer = train(
        model, 4, loss, parameters=[{"params": m.parameters()} for m in (model, loss)]
    )
    save(folder, model=model, loss=loss, optimizer=optimizer)


@case(("ddp",), says=r"its own parameters .*model\.0\.weight")
def a_model_that_was_never_wrapped(way, folder):
    model = net()
    save(folder, model=model, optimizer=train(model))


@case(ALL, stops=r"SGD has trained nothing .*Sequential\.0\.weight.*another copy")
def the_optimizer_of_a_copy(way, folder):
    other = copy.deepcopy(model := net())
    train(wrap(model, way), parameters=other.parameters())


@case(ALL, says=r"Adagrad has trained nothing .*Centres\.centres")
def a_second_optimizer_without_gradients(way, folder):
    unused = Centres()
    second = torch.optim.Adagrad(unused.parameters())
    train(wrap(net(), way), after=lambda *_: second.step())


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().sum()
        return x


@case(ALL, stops=r"Buffers are overwritten: 1\.total differs .*broadcast_buffers=False")
def a_buffer_that_forward_updates(way, folder):
    model = wrap(net(Counter()), way)
    train(model)
    save(folder, model=model)


@case(ALL)
def a_buffer_that_each_rank_keeps(way, folder):
    train(wrap(net(Counter()), way, broadcast_buffers=False))


@case(ALL, says=r"All ranks train Sequential on the same batches.*torchcrew\.shard")
def the_same_batches(way, folder):
    train(wrap(net(), way), loss=lambda model, step: model(batch(step, rank=0)).square().mean())


@torch.no_grad()
def average(model):
    for parameter in model.parameters():
        parameter.copy_(tc.all_reduce(parameter, "mean"))


@case(DDP, says="not equal: .*local SGD")
def local_sgd_under_no_sync(way, folder):
    model = wrap(net(), way)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(9):
        optimizer.zero_grad()
        with tc.no_sync(model if step % 3 else nn.Module()):
            loss_of(model, step).backward()
        optimizer.step()
        if step == 4:
            average(model)
    save(folder, model=model)


@case(DDP, says="not equal: .*local SGD")
def local_sgd_by_torchs_hook(way, folder):
    model = wrap(net(), way)
    alone, _ = dist.new_subgroups(1)
    model.register_comm_hook(
        local_sgd.PostLocalSGDState(None, alone, 2), local_sgd.post_localSGD_hook
    )
    save(folder, model=model, optimizer=train(model))


@case(ALL)
def with_the_checks_off(way, folder):
    os.environ["TORCHCREW_CHECKS"] = "0"
    try:
        a_nan(way, folder)
        a_buffer_that_forward_updates(way, folder)
    finally:
        del os.environ["TORCHCREW_CHECKS"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(way):
        scripts = [script for script, (ways, _, _) in CASES.items() if way in ways]
        size, folder = 4 if way == "hsdp" else 2, tmp_path_factory.mktemp(way)
        return on_ranks(size, verdicts, scripts, way, folder)[0]

    return of


@pytest.mark.parametrize(
    ("way", "script"),
    [
        pytest.param(way, script, marks=[pytest.mark.long] * (way == "hsdp"))
        for way in ALL
        for script in CASES
        if way in CASES[script][0]
    ],
)
def test_the_verdict(results, way, script):
    _, stops, says = CASES[script]
    error, lines = results(way)[script.__name__]
    assert re.search(stops, error or "") if stops else error is None, error
    assert len(lines) == bool(says), lines
    assert all(re.search(says, line) and "\n" not in line for line in lines), lines


def test_a_warning_is_one_line_of_a_runs_output(warm):
    warm.write(
        "train.py",
        """
        import torch, torchcrew as tc
        tc.setup(seed=0)
        model = tc.wrap_model(torch.nn.Linear(4, 1))
        for step in range(20):
            model(torch.randn(8, 4)).sum().backward()
        """,
    )
    (line,) = warm.run("run", "train.py").stderr.splitlines()
    assert "All ranks train Linear on the same batches" in line
