"""What works with torch's class works with ours."""

import copy
import gc
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

import torchcrew as tc
from tests.models.ddp.models import (
    TINY_BUCKETS,
    Branches,
    assert_step_is_right,
    assert_training_is_right,
    batch,
    both_transports,
    expected_gradients,
    gloo_only_in_integration,
    gradients_of,
    loss_of,
    mlp,
    wrap,
)
from tests.support.ranks import on_ranks

Stock = nn.parallel.DistributedDataParallel


def train_beside_stock(shared):
    def build():
        torch.manual_seed(tc.get_rank())
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))

    models = (
        Stock(build(), None, None, 0),
        tc.DistributedDataParallel(build(), None, None, 0, shared_memory=shared),
    )
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            with model.no_sync():
                loss_of(model, step=10 + step).backward()
            loss_of(model, step=step).backward()
            optimizer.step()
    assert isinstance(models[1], Stock)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)


@both_transports
def test_weights_and_buffers_equal_torchs_bit_for_bit(shared):
    on_ranks(2, train_beside_stock, shared)


def train_small_over_gloo(dtype, **options):
    """Past the checked steps, with one rank that measures, and then under join()."""
    models = Stock(mlp().to(dtype), **options), wrap(mlp().to(dtype), False, **options)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def train(steps, model=model, optimizer=optimizer):
            for step in steps:
                optimizer.zero_grad()
                model(batch(step=step).to(dtype)).square().mean().backward()
                optimizer.step()

        train(range(7))
        if tc.is_main() and model is models[1]:
            model.start_iteration()
        train(range(7, 9))
        with model.join(divide_by_initial_world_size=dtype != torch.float64):
            train(range(tc.get_rank()))
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)


def train_small_models():
    train_small_over_gloo(torch.float32, bucket_cap_mb=0.0002)
    train_small_over_gloo(torch.float64, gradient_as_bucket_view=True)
    train_small_over_gloo(torch.bfloat16, find_unused_parameters=True)
    assert_training_is_right(wrap(mlp(), False, static_graph=True, bucket_config=TINY_BUCKETS))
    model = wrap(mlp(), False)
    with model.join():  # The first rank never runs forward.
        for _ in range(tc.get_rank()):
            loss_of(model).backward()
    assert_step_is_right(model)
    model = wrap(mlp(), False)
    assert_step_is_right(model)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    assert_step_is_right(model)


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.integration)])
def test_small_models_over_gloo_equal_torchs_bit_for_bit(world_size):
    on_ranks(world_size, train_small_models)


def profile_a_step():
    model = wrap(mlp(), True)
    with torch.autograd.profiler.profile() as profile:
        assert_step_is_right(model)
    return [event.name for event in profile.function_events].count(
        "DistributedDataParallel.forward"
    )


def test_a_profile_shows_the_forward_pass():
    assert on_ranks(2, profile_a_step) == [1, 1]


def compress():
    for overlap in (True, False):
        for hook in (default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook):
            config = tc.OverlapConfig(enabled=overlap)
            model = wrap(mlp(), True, bucket_config=TINY_BUCKETS, overlap_config=config)
            model.register_comm_hook(None, hook)
            narrow = torch.float16 if hook is default_hooks.fp16_compress_hook else torch.bfloat16
            for enabled in (True, False):  # The hook outlives the reducer.
                model.set_bucketing_enabled(enabled)
                assert_step_is_right(model, rtol=2e-2, atol=2e-3)
                assert all(
                    torch.equal(g, g.to(narrow).float()) for g in gradients_of(model).values()
                )
    with pytest.raises(tc.TorchcrewError, match="already has a comm hook"):
        model.register_comm_hook(None, default_hooks.allreduce_hook)


def test_compression_hooks_do_the_reducing():
    on_ranks(2, compress)


def power_sgd():
    model = wrap(mlp(width=32), True, bucket_config=TINY_BUCKETS)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step in range(6):
        model.zero_grad()
        model(batch(step=step, shape=(16, 32))).square().mean().backward()
        assert model.check_gradient_consistency()
    assert len(model.get_bucket_info()) > 1
    return torch.linalg.matrix_rank(model.module[0][0].weight.grad).item()


def test_power_sgd_works_with_several_buckets_on_gloo():
    assert on_ranks(2, power_sgd) == [2, 2]


def train_unevenly():
    variants = [{}, {"overlap_config": tc.OverlapConfig(enabled=False, sync_timeout_secs=100)}]
    for options in variants:
        for find_unused in (False, True):
            for by_initial in (True, False):
                common = {"find_unused_parameters": find_unused, "bucket_cap_mb": 0.0002}
                models = Stock(mlp(), **common), wrap(mlp(), True, **common, **options)
                for model in models:
                    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                    loss_of(model).backward()
                    with model.join(divide_by_initial_world_size=by_initial):
                        for step in range(2 * tc.get_rank()):
                            optimizer.zero_grad()
                            loss_of(model, step=step).backward()
                            optimizer.step()
                torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


def test_join_gives_torchs_weights():
    on_ranks(3, train_unevenly)


def leave_heads_out(shared):
    def by_rank(model, rank):
        return model(batch(rank), "a" if rank else "ab").square().mean()

    def never_b(model, rank):
        return model(batch(rank), "a").square().mean()

    for overlap in (tc.OverlapConfig(), tc.OverlapConfig(enabled=False)):
        options = {"bucket_config": TINY_BUCKETS, "overlap_config": overlap}
        model = wrap(Branches(), shared, find_unused_parameters=True, **options)
        assert_training_is_right(model, by_rank)
        assert model.check_unused_parameters() == (["b.weight", "b.bias"] if tc.get_rank() else [])
        assert_training_is_right(model, never_b)
        assert model.module.b.weight.grad is None
        model = wrap(Branches(), shared, static_graph=True, **options)
        assert_training_is_right(model, never_b)
        assert model.check_unused_parameters() == ["b.weight", "b.bias"]
        assert model.get_overlap_stats()["iteration"] == 3


@both_transports
def test_find_unused_parameters_and_static_graph_allow_unused_parameters(shared):
    on_ranks(2, leave_heads_out, shared)


class Checkpointed(nn.Module):
    def __init__(self, reentrant, order=(0, 1, 2)):
        super().__init__()
        self.layers, self.reentrant, self.order = mlp(), reentrant, order

    def forward(self, x):
        x.requires_grad_()
        for index in self.order:
            x = checkpoint(self.layers[index], x, use_reentrant=self.reentrant)
        return x


def train_with_checkpoints(shared):
    for overlap in (tc.OverlapConfig(), tc.OverlapConfig(enabled=False)):
        options = {"bucket_config": TINY_BUCKETS, "overlap_config": overlap}
        assert_training_is_right(wrap(Checkpointed(True), shared, **options))
        assert_training_is_right(wrap(Checkpointed(False, (2, 0, 1, 2)), shared, **options))
        reused = Checkpointed(True, (2, 0, 1, 2))
        assert_training_is_right(wrap(reused, shared, static_graph=True, **options))
    model = wrap(Checkpointed(True, (0, 2, 1, 2)), shared, bucket_config=TINY_BUCKETS)
    with pytest.raises((RuntimeError, tc.TorchcrewError), match="static_graph"):
        loss_of(model).backward()
    tc.barrier()


@gloo_only_in_integration
def test_activation_checkpointing(shared):
    on_ranks(2, train_with_checkpoints, shared)


def train_compiled(shared):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = wrap(Branches(), shared)  # Within any DDP, torch leaves a bare Sequential uncompiled.
    outside = torch.compile(model, backend=backend)
    for _ in range(3):
        assert_step_is_right(model, lambda m, rank: loss_of(outside if m is model else m, rank))
    assert len(graphs) == 1
    inside = wrap(torch.compile(mlp(), backend="aot_eager"), shared)
    loss_of(inside).backward()
    torch.testing.assert_close(gradients_of(inside.module._orig_mod), expected_gradients(mlp()))
    assert "0.0.weight" in inside.get_bucket_info()[0].parameter_names


@pytest.mark.integration
@both_transports
def test_torch_compile_on_either_side(shared):
    on_ranks(2, train_compiled, shared)


class Words(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out = nn.Embedding(20, 8, sparse=sparse), nn.Linear(8, 20)
        if not sparse:
            self.out.weight = self.embed.weight

    def forward(self, rank):
        return self.out(self.embed(torch.tensor([1, 1, 5 + rank]))).square().mean()


def train_embeddings(shared):
    for sparse in (False, True):
        for options in ({}, {"overlap_config": tc.OverlapConfig(enabled=False)}):
            model = wrap(Words(sparse), shared, **options)
            for _ in range(2):
                names = [name for b in model.get_bucket_info() for name in b.parameter_names]
                assert sorted(names) == sorted(gradients_of(model))
                assert_training_is_right(model, lambda model, rank: model(rank))
            assert model.module.embed.weight.grad.is_sparse == sparse
            assert model.check_gradient_consistency()
    model.zero_grad()
    if tc.is_main():
        with model.no_sync():
            model(0).backward()
    model.sync_gradients()
    halved = {name: g / 2 for name, g in expected_gradients(model, Words.forward, [0]).items()}
    torch.testing.assert_close(gradients_of(model), halved)


@both_transports
def test_tied_weights_and_sparse_gradients(shared):
    on_ranks(2, train_embeddings, shared)


def train_in_subgroups(shared):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    ours, theirs = groups[tc.get_rank() % 2], groups[1 - tc.get_rank() % 2]
    with pytest.raises(tc.TorchcrewError, match="only on the members"):
        tc.DistributedDataParallel(mlp(), process_group=theirs)
    model = wrap(mlp(), shared, process_group=ours)
    assert_training_is_right(model, ranks=dist.get_process_group_ranks(ours))
    assert model.get_sync_stats().world_size == 2
    model.module[0][0].bias.grad[0] += tc.get_rank() >= 2
    return model.check_gradient_consistency().mismatches


@gloo_only_in_integration
def test_subgroups_reduce_apart_and_are_named_by_global_rank(shared):
    assert on_ranks(4, train_in_subgroups, shared) == [{"0.0.bias": [2]}, {"0.0.bias": [3]}] * 2


def train_copies(shared):
    model = wrap(mlp(), shared, bucket_config=TINY_BUCKETS)
    assert_training_is_right(model)
    if tc.is_main():
        copy.deepcopy(model)  # As for a moving average: no other rank takes part.
    twin, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert twin._transport() == model._transport()
    assert len(twin.get_bucket_info()) == len(loaded.get_bucket_info()) > 1
    for each in (twin, model, loaded):
        assert_training_is_right(each)


@both_transports
def test_copies_train_by_themselves(shared):
    on_ranks(2, train_copies, shared)


def use_autograd_freely(shared):
    def with_penalty(model, rank):
        x = batch(rank).requires_grad_()
        y = model(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y.mean() + slope.square().mean()

    def two_forwards(model, rank):
        return loss_of(model, rank) + loss_of(model, rank, step=1)

    for loss in (with_penalty, two_forwards):
        assert_training_is_right(wrap(mlp(), shared, bucket_config=TINY_BUCKETS), loss)
    first, second = (wrap(mlp(), shared, bucket_config=TINY_BUCKETS) for _ in range(2))
    loss_of(nn.Sequential(first, second)).backward()
    expected = expected_gradients(nn.Sequential(mlp(), mlp()))
    torch.testing.assert_close(gradients_of(nn.Sequential(first.module, second.module)), expected)


@gloo_only_in_integration
def test_gradient_penalties_repeated_forwards_and_chained_models(shared):
    on_ranks(2, use_autograd_freely, shared)


def wrap_again():
    module = mlp()
    model = wrap(module, True, bucket_config=TINY_BUCKETS)
    loss_of(model).backward()
    (worker,) = [thread for thread in threading.enumerate() if "gradient" in thread.name]
    loss_of(model)
    del model
    gc.collect()
    worker.join()
    module.zero_grad()
    loss_of(module).backward()
    torch.testing.assert_close(
        gradients_of(module), expected_gradients(module, ranks=[tc.get_rank()])
    )
    assert_training_is_right(wrap(module, True))


def test_a_dropped_wrapper_leaves_no_hook_and_no_thread():
    on_ranks(2, wrap_again)


def test_a_single_process_needs_no_group():
    model = tc.DistributedDataParallel(Branches(), bucket_config=TINY_BUCKETS)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    with model.join():
        assert_training_is_right(model)
    model.set_bucketing_enabled(False)
    model.zero_grad()
    with model.no_sync():
        model(batch(), "a").sum().backward()
    model.register_gradient_async("a.bias", model.module.a.bias.grad)
    model.register_gradient_hooks()
    model.sync_gradients()
    assert model.module.a.bias.grad.tolist() == [4] * 8
    assert model.check_unused_parameters() == ["b.weight", "b.bias"]
    assert model.check_gradient_consistency()
    assert model.get_sync_stats() == tc.GradientSyncStats(6, 4, 144 * 4 / 2**20, 6, 1)
    stats = model.get_overlap_stats()
    assert (stats["iteration"], stats["communication_ms"], stats["overlap_ratio"]) == (
        4,
        None,
        None,
    )
    assert_training_is_right(copy.deepcopy(model))
    assert not dist.is_initialized()
