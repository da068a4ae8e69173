"""The methods and settings that torch's class does not have."""

import sys
import time

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import torchcrew as tc
from tests.models.ddp.models import (
    TINY_BUCKETS,
    Branches,
    assert_step_is_right,
    assert_training_is_right,
    batch,
    both_transports,
    expected_gradients,
    gradients_of,
    loss_of,
    mlp,
    reductions_so_far,
    wrap,
)
from tests.support.ranks import on_ranks
from torchcrew.models.ddp import synchronizer

LAYER_MB = 72 * 4 / 2**20


def reductions_per_step(model):
    for _ in range(3):
        before = reductions_so_far(model)
        assert_step_is_right(model)
    return reductions_so_far(model) - before


def fill_buckets(shared):
    cases = [
        (tc.BucketConfig(), [12]),
        (tc.BucketConfig(max_bucket_size_mb=2 * LAYER_MB), [4, 4, 4]),
        (tc.BucketConfig(3 * LAYER_MB, min_bucket_size_mb=LAYER_MB), [2, 6, 4]),
        (tc.BucketConfig(enabled=False), [1] * 12),
    ]
    for config, counts in cases:
        model = wrap(mlp(depth=6), shared, bucket_config=config)
        assert [bucket.num_parameters for bucket in model.get_bucket_info()] == counts
        assert reductions_per_step(model) == model.get_sync_stats().num_buckets == len(counts)
        assert [bucket.num_parameters for bucket in model.get_bucket_info()] == counts
    model = wrap(mlp(depth=2), shared, bucket_cap_mb=LAYER_MB)
    assert reductions_per_step(model) == 2
    assert model.get_bucket_info() == [
        tc.BucketInfo(0, LAYER_MB, 2, ["1.0.bias", "1.0.weight"]),
        tc.BucketInfo(1, LAYER_MB, 2, ["0.0.bias", "0.0.weight"]),
    ]


@both_transports
def test_each_bucket_setting_changes_the_reductions_as_reported(shared):
    on_ranks(2, fill_buckets, shared)


def switch_bucketing(shared):
    model = wrap(mlp(), shared)
    seen = []
    for enabled, count in ((True, 1), (False, 6), (True, 1)):
        model.zero_grad()
        loss = loss_of(model)
        model.set_bucketing_enabled(enabled)  # In the middle of a step, which must not be lost.
        assert len(model.get_bucket_info()) == count
        loss.backward()
        seen.append(gradients_of(model))
        assert reductions_per_step(model) == count
        seen.append(gradients_of(model))
    for gradients in seen:
        torch.testing.assert_close(gradients, seen[0], rtol=0, atol=0)


@pytest.mark.parametrize(("world_size", "shared"), [(2, False), (2, True), (3, True)])
def test_bucketing_switches_at_run_time_with_identical_gradients(world_size, shared):
    on_ranks(world_size, switch_bucketing, shared)


def watch_overlap(shared, hooked, enabled):
    config = tc.OverlapConfig(enabled=enabled)
    model = wrap(mlp(), shared, bucket_config=TINY_BUCKETS, overlap_config=config)
    if hooked:
        model.register_comm_hook(None, allreduce_hook)
    untouched = model.get_overlap_stats()
    assert [untouched[key] for key in ("iteration", "used_parameters")] == [0, 0]
    assert all(value is None for key, value in untouched.items() if key.endswith(("_ms", "ratio")))
    seen = []

    def at_the_very_end(_):
        time.sleep(0.05)
        seen.append(reductions_so_far(model) - before)

    x = batch().requires_grad_()
    x.register_hook(at_the_very_end)
    before = reductions_so_far(model)
    loss = model(x.clone()).square().mean()
    # Otherwise a reduction may end before a busy host lets rank 0 go on with backward.
    loss.register_hook(lambda _: time.sleep(0.3 * tc.get_rank()))
    loss.backward()
    torch.testing.assert_close(gradients_of(model), expected_gradients(model))
    return seen[0], model.get_overlap_stats()


def watch_overlaps(shared, hooked):
    return [watch_overlap(shared, hooked, enabled) for enabled in (True, False)]


@pytest.mark.parametrize(("shared", "hooked"), [(True, False), (False, False), (False, True)])
def test_reduction_starts_during_backward_only_with_overlap(shared, hooked):
    (early, on), (none, off) = on_ranks(2, watch_overlaps, shared, hooked)[0]
    assert early > 0 == none
    assert 0 < on["overlap_ratio"] < 1
    assert off["overlap_ratio"] == pytest.approx(0, abs=1e-6)
    for stats in (on, off):
        assert stats["backward_ms"] >= 50
        hidden = stats["communication_ms"] - stats["exposed_communication_ms"]
        assert hidden == pytest.approx(stats["overlap_ratio"] * stats["communication_ms"], abs=1e-6)
        assert (stats["iteration"], stats["used_parameters"], stats["total_parameters"]) == (
            1,
            6,
            6,
        )
    assert (on["enabled"], off["enabled"], on["max_pending_syncs"]) == (True, False, 4)


def ask_late():
    synchronizer._SMALL_BYTES = 0  # A small model has the comm hook from the start.
    model = wrap(mlp(), False)
    assert_training_is_right(model)
    assert model._sync._by_reducer.hook is None and not model._sync.watcher.sees_gradients
    if tc.is_main():
        stats = model.get_overlap_stats()
        assert stats["communication_ms"] is None and stats["exposed_communication_ms"] > 0
    assert_training_is_right(model)
    assert model.check_gradient_consistency()
    return model.get_overlap_stats()["communication_ms"] is not None


def test_only_a_rank_that_asks_for_times_gets_hooks():
    assert on_ranks(3, ask_late) == [True, False, False]


def count_iterations(shared):
    model = wrap(Branches(), shared)
    assert not model.has_gradients()
    assert model.get_sync_stats() == tc.GradientSyncStats(6, 0, 0, 1, 2)
    for _ in range(2):
        with model.no_sync():
            loss_of(model).backward()
        loss_of(model).backward()
    with torch.no_grad():
        loss_of(model)
    assert model.has_gradients() and model.check_unused_parameters() == []
    assert model.get_sync_stats() == tc.GradientSyncStats(6, 6, 3 * LAYER_MB, 1, 2)
    assert model.get_overlap_stats()["iteration"] == 2
    model.start_iteration()
    assert len(model.check_unused_parameters()) == 6
    with model.no_sync():
        model(batch(), "b").sum().backward()  # The old gradients of `a` are still there.
    assert model.check_unused_parameters() == ["a.weight", "a.bias"]
    stats = model.get_overlap_stats()
    assert (stats["iteration"], stats["used_parameters"], stats["communication_ms"]) == (3, 4, None)
    model.zero_grad()
    assert not model.has_gradients()


@both_transports
def test_an_iteration_runs_from_forward_to_reduction(shared):
    on_ranks(2, count_iterations, shared)


def sync_by_hand(shared):
    def loss(model, rank):
        if rank == 2:
            return torch.zeros((), requires_grad=True)
        return (
            sum(model(batch(rank, step), "a").sum() for step in (0, 1))
            if rank
            else (model.trunk(batch(rank)).sum())
        )

    model = wrap(Branches(), shared, bucket_config=TINY_BUCKETS)
    with model.no_sync():
        loss(model if tc.get_rank() else model.module, tc.get_rank()).backward()
    assert not model.check_gradient_consistency()
    model.sync_gradients()
    torch.testing.assert_close(gradients_of(model), expected_gradients(model, loss))
    assert model.module.b.weight.grad is None and model.check_gradient_consistency()
    assert model.get_overlap_stats()["overlap_ratio"] == 0
    assert_training_is_right(model)


@both_transports
def test_sync_gradients_averages_whatever_the_ranks_hold(shared):
    on_ranks(3, sync_by_hand, shared)


def register_by_hand(shared):
    model = wrap(mlp(), shared, overlap_config=tc.OverlapConfig(max_pending_syncs=2))
    with model.no_sync():
        loss_of(model).backward()
    pending = []
    for name, parameter in list(model.named_parameters())[:4]:
        model.register_gradient_async(name, parameter.grad)
        pending.append(model.get_overlap_stats()["pending_syncs"])
    assert pending == [1, 2, 2, 2]
    for each in model._sync.registered.under_way:
        assert each.work.completed.wait(100)  # With no further call to drive it.
    model.sync_gradients()
    torch.testing.assert_close(gradients_of(model), expected_gradients(model))

    model.zero_grad()
    given = torch.full((8,), float(tc.get_rank()))
    model.register_gradient_async("0.0.bias", given)
    model.sync_gradients()
    assert given.tolist() == model.module[0][0].bias.grad.tolist() == [0.5] * 8

    model.register_gradient_async("0.0.bias", given)
    model.zero_grad()
    model.sync_gradients()
    assert not model.has_gradients()

    expected = expected_gradients(model)
    for name, parameter in model.module.named_parameters():
        parameter.register_hook(lambda g, name=name: model.register_gradient_async(name, g))
    with model.no_sync():
        loss_of(model).backward()
    model.sync_gradients()
    torch.testing.assert_close(gradients_of(model), expected)


@both_transports
def test_registered_gradients_start_at_once_within_the_bound(shared):
    on_ranks(2, register_by_hand, shared)


def restore_hooks(shared):
    model = wrap(mlp(), shared)
    model.register_gradient_hooks()
    model.register_gradient_hooks()
    assert reductions_per_step(model) == 1
    torch.manual_seed(1)
    for disturb in (
        lambda: setattr(model, "require_backward_grad_sync", False),
        lambda: model._remove_autograd_hooks(),
        lambda: model.module.append(nn.Linear(8, 8)),
        lambda: model.module[1].double().float(),
    ):
        disturb()
        model.register_gradient_hooks()
        assert reductions_per_step(model) == 1
    model.double()
    assert_step_is_right(model, lambda model, rank: model(batch(rank).double()).sum())


@both_transports
def test_register_gradient_hooks_makes_backward_reduce_exactly_once(shared):
    on_ranks(2, restore_hooks, shared)


def tamper():
    model = wrap(mlp(), True)
    loss_of(model).backward()
    assert str(model.check_gradient_consistency()) == "The gradients agree"
    first, second, third = (layer[0] for layer in model.module)
    if tc.get_rank() == 0:
        first.weight.grad[3, 5] = first.weight.grad[3, 5].nextafter(torch.tensor(9.0))
    if tc.get_rank() == 1:
        second.bias.grad[0] = float("nan")
    if tc.get_rank() == 2:
        third.bias.grad = None
    result = model.check_gradient_consistency()
    return bool(result), result.mismatches, str(result)


def test_one_changed_bit_a_nan_and_a_missing_gradient_are_named_on_every_rank():
    text = (
        "The gradients disagree: 0.0.weight differs on rank 0; 1.0.bias has a NaN on rank 1; "
        "2.0.bias differs on rank 2"
    )
    mismatches = {"0.0.weight": [0], "1.0.bias": [1], "2.0.bias": [2]}
    assert on_ranks(3, tamper) == [(False, mismatches, text)] * 3


def freeze_and_thaw(shared):
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        module = mlp()
        tc.modules.freeze(module, "2.0")
        model = wrap(module, shared, **options)
        assert_training_is_right(model)
        tc.modules.unfreeze(model, "2.0")
        assert_training_is_right(model)
        module[1].requires_grad_(False)  # torch's own way works too.
        assert_training_is_right(model)
        assert model.get_sync_stats().total_parameters == 4
        module.requires_grad_(False)
        model(batch().requires_grad_()).sum().backward()
        module.requires_grad_(True)
        assert_training_is_right(model)
    fixed = wrap(mlp(), shared)
    fixed._register_builtin_comm_hook(torch.distributed.BuiltinCommHookType.ALLREDUCE)
    assert_step_is_right(fixed)
    tc.modules.freeze(fixed, "0.0")
    with pytest.raises(tc.TorchcrewError, match=r"built-in comm hook.*wrap that again"):
        loss_of(fixed)
    tc.modules.freeze(model, "0.0" if tc.is_main() else "1.0")
    with pytest.raises(tc.TorchcrewError, match=r"0\.0\.weight is frozen .* on rank 0"):
        loss_of(model)


@both_transports
def test_freezing_and_unfreezing_keep_training_right(shared):
    on_ranks(2, freeze_and_thaw, shared)


def hooks_in_each_step():
    """For each step, whether a hook of the wrapper ran during backward."""
    model = tc.wrap_model(mlp(), shared_memory=False)
    seen = []

    def note(frame, event, argument):
        seen[-1] |= frame.f_globals["__name__"].endswith(("ddp.watcher", "ddp.unexpected"))

    for step in range(8):
        expected = expected_gradients(model)
        model.zero_grad()
        loss = loss_of(model)
        seen.append(False)
        sys.setprofile(note)
        loss.backward()
        sys.setprofile(None)
        torch.testing.assert_close(gradients_of(model), expected)
        if step == 6:
            stats = model.get_overlap_stats()
            assert (stats["iteration"], stats["used_parameters"]) == (7, 6)
            assert stats["backward_ms"] is None
    assert model.get_overlap_stats()["backward_ms"] > 0
    return seen


def test_a_default_step_has_no_hook_after_the_first_five_until_times_are_asked_for():
    assert on_ranks(2, hooks_in_each_step)[0] == [True] * 5 + [False, False, True]
