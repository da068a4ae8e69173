import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.support.models import assert_same, make_loader
from tests.support.ranks import on_ranks
from torchcrew.models import batchnorm
from torchcrew.models.losses import marking


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


LAYERS = {
    "1d": (lambda: nn.BatchNorm1d(3), (3,)),
    "sequence": (lambda: nn.BatchNorm1d(3, momentum=None), (3, 4)),
    "2d": (lambda: nn.BatchNorm2d(3, eps=0.1, momentum=0.3), (3, 2, 4)),
    "3d": (lambda: nn.BatchNorm3d(3, affine=False), (3, 2, 2, 2)),
    "untracked": (lambda: nn.BatchNorm1d(3, track_running_stats=False), (3,)),
    "subclass": (lambda: WithActivation(3), (3, 2, 2)),
    "torch's 2d": (lambda: nn.SyncBatchNorm(3), (3, 2, 4)),
    "torch's": (lambda: nn.SyncBatchNorm(3), (3, 2)),
}


def two_steps(name, sizes, dtype=torch.float64, offset=0.0):
    """This rank's outputs and input gradients, the state, and the weights' gradients."""
    make, shape = LAYERS[name]
    torch.manual_seed(0)
    net = nn.Sequential(make(), nn.PReLU()).to(dtype)
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    model = tc.wrap_model(net)
    start = sum(sizes[: tc.get_rank()])
    rows = slice(start, start + sizes[tc.get_rank()])
    for _ in range(2):
        x, target = torch.randn(2, sum(sizes), *shape).to(dtype)
        x = (x[rows] + offset).requires_grad_()
        output = model(x)
        (output * target[rows]).sum().backward()
    gradients = [parameter.grad * len(sizes) for parameter in model.parameters()]
    return output.detach(), x.grad, tc.full_state_dict(model), gradients


def _every_layer(sizes):
    return {name: two_steps(name, sizes) for name in LAYERS}


def check(ranks, alone, tolerance=1e-9):
    for column in 0, 1:
        assert_same(torch.cat([result[column] for result in ranks]), alone[column], tolerance)
    for result in ranks:
        assert_same(result[2:], alone[2:], tolerance)


@pytest.mark.parametrize("sizes", [(4, 4), (5, 1, 2), (1, 0, 1)])
def test_outputs_gradients_and_statistics_are_those_of_the_global_batch(sizes):
    ranks = on_ranks(len(sizes), _every_layer, sizes)
    for name in LAYERS:
        check([results[name] for results in ranks], two_steps(name, [sum(sizes)]))


def test_a_large_mean_does_not_swamp_the_variance():
    ranks = on_ranks(2, two_steps, "2d", (3, 5), torch.float32, 1000.0)
    check(ranks, two_steps("2d", [8], torch.float32, 1000.0), 2e-3)


def _pad_beside_torchs_layer():
    # As on an accelerator, where the layers are torch's own until a step is padded.
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)).double()
    if tc.get_world_size() > 1:
        batchnorm.synchronise(net[1], batchnorm.Groups([None]), "cuda")
        assert type(net[1]) is nn.SyncBatchNorm and "forward" not in vars(net[1])
        marking.weigh_by_hooks(net)
    for x, _ in make_loader(2):
        net(x)
    return net[1].running_var


def test_torchs_layer_is_left_alone_until_a_rank_holds_only_padding():
    assert_same(on_ranks(3, _pad_beside_torchs_layer), [_pad_beside_torchs_layer()] * 3)


def _one_value():
    with pytest.raises(ValueError, match="more than 1 value"):
        two_steps("1d", (1, 0))
    return True


def test_a_single_value_is_refused_on_every_rank_as_in_one_process():
    assert on_ranks(2, _one_value) == [True, True]
