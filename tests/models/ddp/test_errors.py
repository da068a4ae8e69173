"""Mistakes are named, on every rank, without a hang."""

import types

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.models.ddp.models import (
    TINY_BUCKETS,
    Branches,
    assert_training_is_right,
    batch,
    both_transports,
    expected_gradients,
    gradients_of,
    loss_of,
    mlp,
    wrap,
)
from tests.support.ranks import on_ranks

UNUSED = r"b\.weight, b\.bias on .*find_unused_parameters=True"


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        *[(tc.BucketConfig, "max_bucket_size_mb", v) for v in (0, -1, float("nan"), "25", True)],
        *[(tc.BucketConfig, "min_bucket_size_mb", v) for v in (-1, 26, None)],
        (tc.BucketConfig, "enabled", "no"),
        *[(tc.OverlapConfig, "max_pending_syncs", v) for v in (0, 1.5, True)],
        *[(tc.OverlapConfig, "sync_timeout_secs", v) for v in (0, -3, float("inf"))],
        (tc.OverlapConfig, "enabled", None),
        (tc.OverlapConfig, "detect_unused_parameters", 1),
    ],
)
def test_a_nonsensical_setting_is_named(kind, field, value):
    with pytest.raises(tc.TorchcrewError, match=f"{field}={value!r}"):
        kind(**{field: value})


def test_only_the_default_minimum_gives_way_to_a_smaller_maximum():
    assert tc.BucketConfig(0.5).min_bucket_size_mb == 0.5
    with pytest.raises(tc.TorchcrewError, match="is above"):
        tc.BucketConfig(0.5, 1.0)


def build_badly():
    def linear(*shape, **options):
        return nn.Linear(*(shape or (2, 2)), **options)

    swapped = linear()
    swapped._parameters["weight"] = swapped._parameters.pop("weight")
    with_buffer = linear()
    with_buffer.register_buffer("count", torch.zeros(1))
    cases = [
        (linear(2, 3), {}, r"weight is .*\(2, 2\).* on ranks 0, 2, but .*\(3, 2\).* on rank 1"),
        (linear(bias=False), {}, "parameter bias is .* but missing on rank 1"),
        (linear().double(), {}, "torch.float64 .* on rank 1"),
        (swapped, {}, "order holds parameter weight on ranks 0, 2, but parameter bias on rank 1"),
        (with_buffer, {}, "buffer count is missing on ranks 0, 2"),
        (linear().requires_grad_(False), {}, r"weight is .* but frozen .* on rank 1"),
        (nn.ReLU(), {}, "On rank 1: ReLU has no trainable parameter"),
        (linear(device="meta"), {}, "On rank 1: bias is on meta"),
        (nn.LazyLinear(2), {}, "On rank 1: .*no shape yet: weight, bias"),
        ("model", {}, "On rank 1: .*not a str"),
        (linear(), {"device_ids": [0]}, r"On rank 1: device_ids=\[0\], but bias is on cpu"),
        (linear(), {"bucket_config": 25}, "On rank 1: bucket_config=25"),
        (linear(), {"shared_memory": "yes"}, "On rank 1: shared_memory='yes'"),
        (linear(), {"bucket_cap_mb": -1}, "On rank 1: bucket_cap_mb .* not -1"),
        (linear(), {"bucket_cap_mb": 1, "bucket_config": TINY_BUCKETS}, "not both"),
        (linear(), {"bucket_config": TINY_BUCKETS}, "bucket sizes is .* on rank 1"),
        (linear(), {"find_unused_parameters": True}, "find_unused_parameters is .* True on rank 1"),
    ]
    for module, options, message in cases:
        if tc.get_rank() != 1:
            module, options = linear(), {}
        with pytest.raises(tc.TorchcrewError, match=message):
            tc.DistributedDataParallel(module, **options)
    assert_training_is_right(wrap(mlp(), True))


def test_one_ranks_bad_model_or_setting_is_named_on_all():
    on_ranks(3, build_badly)


def test_a_launched_rank_without_a_group_is_told_to_set_up(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tc.TorchcrewError, match=r"torchcrew\.setup\(\) first"):
        tc.DistributedDataParallel(mlp())


def register_badly(shared):
    module = Branches()
    module.b.requires_grad_(False)
    model = wrap(module, shared)
    for name, gradient, message in [
        ("trunk.wieght", torch.ones(8, 8), "no parameter 'trunk.wieght'. It has trunk.weight"),
        ("b.bias", torch.ones(8), "b.bias is frozen"),
        ("a.bias", torch.ones(7), r"shape \(7,\).* shape \(8,\)"),
        ("a.bias", None, "got None"),
    ]:
        with pytest.raises(tc.TorchcrewError, match=message):
            model.register_gradient_async(name, gradient)
    for name in ["a.bias", "trunk.bias"][:: 1 if tc.is_main() else -1]:
        model.register_gradient_async(name, torch.ones(8))
    with pytest.raises(tc.TorchcrewError, match="in the same order"):
        model.sync_gradients()
    assert not model.has_gradients()
    assert_training_is_right(model)


@both_transports
def test_a_bad_registration_is_named_and_changes_nothing(shared):
    on_ranks(2, register_badly, shared)


class Opaque(Branches):
    def forward(self, *args):
        return types.SimpleNamespace(value=super().forward(*args))


def leave_out_everywhere(shared):
    for options in (
        {},
        {"bucket_config": TINY_BUCKETS},
        {"overlap_config": tc.OverlapConfig(False)},
    ):
        model = wrap(Branches(), shared, **options)
        for _ in range(2):  # In the first step, and in a later one with old gradients in place.
            with pytest.raises(RuntimeError, match=UNUSED):
                model(batch(), "a").sum().backward()
            assert model.check_unused_parameters() == ["b.weight", "b.bias"]
            assert_training_is_right(model)
    with pytest.raises(RuntimeError, match=UNUSED):
        model(batch(shape=(2, 4, 8)), "a").div_(2).sum().backward()
    model = wrap(Opaque(), shared)
    with pytest.raises(RuntimeError, match=UNUSED):
        model(batch(), "a").value.sum().backward()


@both_transports
def test_unused_parameters_raise_in_their_own_backward(shared):
    on_ranks(2, leave_out_everywhere, shared)


def leave_out_late():
    checked = wrap(Branches(), False, overlap_config=tc.OverlapConfig())
    default = wrap(Branches(), False)
    for model in (checked, default) * 2:
        assert_training_is_right(model)
    with pytest.raises(RuntimeError, match=UNUSED):
        checked(batch(), "a").sum().backward()
    default(batch(), "a").sum().backward()
    with pytest.raises(RuntimeError, match="find_unused_parameters=True"):
        default(batch())


def test_after_the_first_steps_backward_raises_with_overlap_config_and_else_the_next_forward():
    on_ranks(2, leave_out_late)


def leave_out_on_one_rank(shared):
    def loss(model, rank):
        return model(batch(rank), "b" if rank == 1 else "ab").sum()

    model = wrap(Branches(), shared, bucket_config=TINY_BUCKETS)
    message = None
    try:
        loss(model, tc.get_rank()).backward()
    except tc.TorchcrewError as error:
        message = str(error)
    else:
        torch.testing.assert_close(gradients_of(model), expected_gradients(model, loss))
    assert_training_is_right(model)
    return message and "a.weight, a.bias on rank 1." in message


def test_no_rank_waits_for_one_that_left_parameters_out():
    assert on_ranks(3, leave_out_on_one_rank, True) == [True] * 3
    assert on_ranks(3, leave_out_on_one_rank, False) == [None, True, None]


class TwoNets(Branches):
    def forward(self, x):
        return self.a(self.trunk(x)).sum(), self.b(x).sum()


def go_without_detection(shared):
    config = tc.OverlapConfig(detect_unused_parameters=False)
    model = wrap(TwoNets(), shared, overlap_config=config, bucket_config=TINY_BUCKETS)
    for loss in model(batch()):
        loss.backward()
    expected = expected_gradients(model, lambda model, rank: sum(model(batch(rank))))
    torch.testing.assert_close(gradients_of(model), expected)
    model(batch())[0].backward()
    assert model.check_unused_parameters() == ["b.weight", "b.bias"]
    with pytest.raises(RuntimeError, match=UNUSED):
        model(batch())


@both_transports
def test_without_detection_backward_may_come_in_parts(shared):
    on_ranks(2, go_without_detection, shared)


def wait_in_vain(shared, by_hand, side):
    model = wrap(mlp(), shared, overlap_config=tc.OverlapConfig(sync_timeout_secs=0.2))
    if tc.is_main():
        with pytest.raises(tc.TorchcrewError, match=r"timed out after 0\.2 s"):
            model.sync_gradients() if by_hand else loss_of(model).backward()
    torch.distributed.barrier(side)
    if not (tc.is_main() or shared):  # Gloo's collective is still open.
        torch.distributed.all_reduce(torch.zeros(6)) if by_hand else loss_of(model).backward()


def wait_in_vain_everywhere(shared):
    side = torch.distributed.new_group()
    for by_hand in (False, True):
        wait_in_vain(shared, by_hand, side)


@both_transports
def test_sync_timeout_bounds_the_wait_for_a_rank(shared):
    on_ranks(2, wait_in_vain_everywhere, shared)
