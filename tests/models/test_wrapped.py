import contextlib
import itertools

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.support.models import assert_same, error_of, make_loader, make_net
from tests.support.ranks import on_ranks


def build(strategy, compiled):
    net = model = make_net()
    if compiled == "before":
        model = torch.compile(model, backend="eager")
    model = tc.wrap_model(model, strategy=strategy)
    return net, torch.compile(model, backend="eager") if compiled == "after" else model


def _accumulate_and_clip(strategy, compiled):
    net, model = build(strategy, compiled)
    assert tc.unwrap(model) is net
    for number, (x, y) in enumerate(make_loader(29)):
        with tc.no_sync(model) if number < 2 else contextlib.nullcontext():
            nn.functional.cross_entropy(model(x), y).backward()
    norm = tc.clip_grad_norm(model, 0.25)
    torch.optim.SGD(model.parameters(), lr=1).step()
    return norm, tc.full_state_dict(model)


def _under_each_strategy(compiled):
    return [_accumulate_and_clip(strategy, compiled) for strategy in ("ddp", "fsdp")]


@pytest.mark.parametrize(
    "compiled", ["no", "before", pytest.param("after", marks=pytest.mark.integration)]
)
def test_accumulating_and_clipping_match_plain_torch(compiled):
    plain = make_net()
    for x, y in make_loader(29):
        nn.functional.cross_entropy(plain(x), y).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.25)
    torch.optim.SGD(plain.parameters(), lr=1).step()
    assert norm > 0.25
    for result in itertools.chain(*on_ranks(2, _under_each_strategy, compiled)):
        assert_same(result, (norm, dict(plain.state_dict())))
        assert type(result[0]) is torch.Tensor


def _backward_alone(strategy):
    model = tc.wrap_model(nn.Linear(1, 1, bias=False), strategy=strategy)
    with tc.no_sync(model):
        with tc.no_sync(model):
            pass
        model(torch.tensor([[1.0 + tc.get_rank()]])).sum().backward()
    inside = tc.unwrap(model).weight.grad
    inside = None if inside is None else inside.item()
    model(torch.zeros(1, 1)).sum().backward()
    return inside, tc.clip_grad_norm(model, 10).item()


def test_no_sync_keeps_gradients_local_even_when_nested():
    ranks = on_ranks(2, lambda: [_backward_alone("ddp"), _backward_alone("fsdp")])
    assert ranks == [[(1, 1.5), (None, 1.5)], [(2, 1.5), (None, 1.5)]]


def _with_a_child_named_module():
    return nn.ModuleDict({"module": nn.Linear(2, 2), "part": nn.Linear(2, 2)})


def _nested_wrappers(directory):
    net = _with_a_child_named_module()
    net.part = torch.compile(net.part, backend="eager")
    model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="eager"))
    assert tc.unwrap(model) is net
    tc.Checkpointer(directory, model=model).save(1)
    return tc.full_state_dict(model)


def test_wrapper_prefixes_go_and_a_real_child_named_module_stays(tmp_path):
    state = on_ranks(2, _nested_wrappers, tmp_path)[0]
    tc.Checkpointer(tmp_path, model=(bare := _with_a_child_named_module())).restore()
    assert_same(state, dict(bare.state_dict()), 0)


def test_the_full_state_is_a_copy():
    model = make_net()
    state = tc.full_state_dict(model)
    nn.init.zeros_(model.head.weight)
    assert_same(state, dict(make_net().state_dict()), 0)


def _evaluate_on_rank_zero():
    model = tc.wrap_model(make_net())
    model(torch.randn(4, 5).double()).sum().backward()
    shape = tc.unwrap(model).eval()(torch.ones(2, 5).double()).shape if tc.is_main() else None
    tc.barrier()
    return shape


def test_rank_zero_evaluates_alone_through_unwrap():
    assert on_ranks(2, _evaluate_on_rank_zero) == [(2, 3), None]


def _evaluate_before_the_update():
    model = tc.wrap_model(make_net().eval(), strategy="fsdp")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    x = torch.ones(2, 5).double()
    model(x).sum().backward()
    with torch.no_grad():
        model(x)
        optimizer.step()
        return model(x)


def test_an_evaluation_leaves_no_stale_weights_under_fsdp():
    assert_same(on_ranks(2, _evaluate_before_the_update)[0], _evaluate_before_the_update())


def test_bad_input_is_named():
    assert "generator" in error_of(tc.clip_grad_norm, make_net().parameters(), 1.0)
    assert "-1" in error_of(tc.clip_grad_norm, make_net(), -1)
    assert tc.clip_grad_norm(make_net(), 1.0) == 0
