"""Training on GPUs gives what one process gives on the CPU."""

import copy
from itertools import islice

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.gpu.ranks import on_gpus
from tests.support.models import assert_same, make_data, make_loader, make_net

SAMPLES = 27  # The last step is short, and unequal between the ranks.


def train(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        tc.clip_grad_norm(model, 1.0)
        optimizer.step()
    return tc.full_state_dict(model)


@pytest.fixture(scope="module")
def on_one_cpu():
    """The weights and the BatchNorm statistics that plain torch arrives at."""
    model = make_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in DataLoader(make_data(SAMPLES), 12):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


def wrapped(**options):
    model = tc.wrap_model(make_net().to(tc.get_device()), **options)
    assert all(parameter.is_cuda for parameter in model.parameters())
    return model


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "hsdp"])
def test_weights_and_batchnorm_match_one_cpu_process(on_one_cpu, strategy):
    def run():
        model = wrapped(strategy=strategy)
        assert type(tc.unwrap(model).blocks[0].norm) is nn.SyncBatchNorm
        return train(model, make_loader(SAMPLES))

    assert_same(on_gpus(2, run)[0], on_one_cpu, 1e-6)


def test_fsdp_takes_a_model_from_the_cpu_on_three_ranks(on_one_cpu):
    def run():
        model = tc.wrap_model(make_net(), strategy="fsdp")
        assert all(parameter.is_cuda for parameter in model.parameters())
        return train(model, make_loader(SAMPLES))

    assert_same(on_gpus(3, run)[0], on_one_cpu, 1e-6)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_weights_that_only_rank_zero_has_on_the_cpu_are_loaded(on_one_cpu, strategy):
    def run():
        model = tc.wrap_model(make_net(seed=5).cuda(), strategy=strategy)
        tc.load_state_dict(model, make_net().state_dict() if tc.is_main() else None)
        return train(model, make_loader(SAMPLES))

    assert_same(on_gpus(2, run)[0], on_one_cpu, 1e-6)


def test_workers_and_pinned_memory_feed_the_same_batches(on_one_cpu):
    def run():
        options = {"pin_memory": True, "num_workers": 1, "persistent_workers": True}
        return train(wrapped(), make_loader(SAMPLES, **options))

    assert_same(on_gpus(2, run)[0], on_one_cpu, 1e-6)


@pytest.mark.parametrize("overlap", [True, False])
def test_communication_is_timed_with_events(on_one_cpu, overlap):
    def run():
        model = wrapped(overlap_config=tc.OverlapConfig(enabled=overlap, sync_timeout_secs=100))
        model.start_iteration()
        state = train(model, make_loader(SAMPLES))
        assert model.check_gradient_consistency()
        return state, model.get_overlap_stats()

    state, stats = on_gpus(2, run)[0]
    assert_same(state, on_one_cpu, 1e-6)
    assert stats["communication_ms"] >= stats["exposed_communication_ms"] > 0


def test_a_hook_compresses_gradients(on_one_cpu):
    def run():
        model = wrapped()
        model.register_comm_hook(None, fp16_compress_hook)
        return train(model, make_loader(SAMPLES))

    assert_same(on_gpus(2, run)[0], on_one_cpu, 1e-2)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_stays_near_one_cpu_process(on_one_cpu, strategy, dtype):
    def run():
        model = tc.wrap_model(make_net().float().cuda(), strategy=strategy, dtype=dtype)
        computed = set()
        tc.unwrap(model).head.register_forward_hook(lambda *call: computed.add(call[2].dtype))
        state = train(model, ((x.float(), y) for x, y in make_loader(SAMPLES)))
        assert computed == {dtype}
        return state

    torch.testing.assert_close(on_gpus(2, run)[0], on_one_cpu, rtol=0, atol=0.03, check_dtype=False)


def test_a_grad_scaler_skips_on_every_rank_a_step_that_overflows_on_one():
    def run():
        model = tc.wrap_model(nn.Linear(1, 1, bias=False).to(tc.get_device()))
        nn.init.zeros_(model.module.weight)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cuda", 64)
        for inputs in (1, 3), (1, 60000), (2, 4):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(torch.full((1, 1), inputs[tc.get_rank()] * 1.0).cuda()).float().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.module.weight.item(), scaler.get_scale()

    assert on_gpus(2, run) == [(-5, 32)] * 2


def test_gradients_are_averaged_by_hand():
    def run():
        model = tc.wrap_model(nn.Linear(2, 1).to(tc.get_device()))
        with model.no_sync():
            model(torch.full((1, 2), 1.0 + tc.get_rank())).sum().backward()
        model.register_gradient_async("bias", model.module.bias.grad)
        model.sync_gradients()
        return model.module.weight.grad.tolist(), model.module.bias.grad.tolist()

    assert on_gpus(2, run) == [([[1.5, 1.5]], [1.0])] * 2


def test_an_unused_parameter_is_named():
    def run():
        model = tc.DistributedDataParallel(nn.Linear(2, 2).to(tc.get_device()))
        model.module.forward = lambda x: x @ model.module.weight
        with pytest.raises(RuntimeError, match="bias"):
            model(torch.ones(2, 2, device=tc.get_device())).sum().backward()

    on_gpus(2, run)


def test_replicas_that_drift_apart_stop_the_run():
    def run():
        model = wrapped()
        with pytest.raises(tc.TorchcrewError, match=r"drifted apart.*head\.bias"):
            for batch in make_loader(120):
                train(model, [batch])
                model.module.head.bias.data += tc.get_rank()

    on_gpus(2, run)


def test_a_copy_of_the_unwrapped_model_evaluates_as_on_the_cpu():
    x = make_data(4).tensors[0]

    def run():
        return copy.deepcopy(tc.unwrap(wrapped())).eval()(x.to(tc.get_device())).detach().cpu()

    assert_same(on_gpus(2, run), [make_net().eval()(x)] * 2, 1e-6)


@pytest.mark.parametrize(("saved_by", "resumed_by"), [("ddp", "fsdp"), ("fsdp", "ddp")])
def test_a_resumed_run_matches_one_cpu_process(on_one_cpu, tmp_path, saved_by, resumed_by):
    def run(strategy, steps):
        model = wrapped(strategy=strategy)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        loader = make_loader(SAMPLES)
        checkpoints = tc.Checkpointer(tmp_path, model=model, optimizer=optimizer, loader=loader)
        done = checkpoints.restore()
        state = train(model, islice(loader, steps), optimizer)
        checkpoints.save(done + steps, blocking=strategy == "ddp")
        return state

    on_gpus(2, run, saved_by, 1)
    assert_same(on_gpus(2, run, resumed_by, 2)[0], on_one_cpu, 1e-6)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_dropout_differs_between_ranks_and_repeats_after_a_resume(tmp_path, strategy):
    def run():
        tc.seed_everything(0)
        layers = nn.Sequential(nn.Linear(5, 64), nn.Dropout(), nn.Linear(64, 3))
        masks, loader = [], make_loader(48)
        layers[1].register_forward_hook(lambda *call: masks.append(call[2].eq(0).tolist()))
        model = tc.wrap_model(layers.double().cuda(), strategy=strategy)
        optimizer = torch.optim.AdamW(model.parameters())
        checkpoints = tc.Checkpointer(tmp_path, model=model, optimizer=optimizer, loader=loader)
        step = checkpoints.restore()
        for batch in loader:
            state, step = train(model, [batch], optimizer), step + 1
            if step == 2:
                checkpoints.save(step)
        return masks, state

    (masks, state), (others_masks, _) = on_gpus(2, run)
    (resumed_masks, resumed_state), _ = on_gpus(2, run)
    assert masks[0] != others_masks[0] and masks[0] != masks[1]
    assert resumed_masks == masks[2:]
    assert_same(resumed_state, state)


def test_a_checkpoint_restores_the_random_numbers_of_the_gpu(tmp_path):
    def run():
        checkpoints = tc.Checkpointer(tmp_path, model=wrapped())
        torch.cuda.manual_seed(tc.get_rank())
        torch.rand(3, device=tc.get_device())
        checkpoints.save(1)
        first = torch.rand(3, device=tc.get_device()).tolist()
        checkpoints.restore()
        return first, torch.rand(3, device=tc.get_device()).tolist()

    (first, again), (others, others_again) = on_gpus(2, run)
    assert first == again != others == others_again
