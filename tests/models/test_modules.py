import re

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.support.ranks import on_ranks

NAMES = ["embed.weight", "layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(10, 4)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self):
        return self.head(self.layers(self.embed(torch.arange(6)))).square().mean()


def frozen(module):
    return [name for name, p in module.named_parameters() if not p.requires_grad]


def test_module_info_counts_tied_weights_once_and_describes_children():
    net = Net()
    net.layers[0].eval().requires_grad_(False)
    info = tc.modules.module_info(net)
    assert (info.name, info.mode, list(info.children)) == (
        "Net",
        "train",
        ["embed", "layers", "head"],
    )
    assert (info.total_parameters, info.trainable_parameters, info.frozen_parameters) == (
        68,
        48,
        20,
    )
    assert (info.parameter_bytes, info.buffer_bytes) == (68 * 4, 8 * 4 + 8)
    linear = info.children["layers"].children["0"]
    assert (linear.name, linear.mode, linear.total_parameters) == ("Linear", "eval", 20)
    assert tc.modules.module_info(nn.LazyLinear(2)).total_parameters == 0


def test_diagnose_names_each_fault_and_nothing_else():
    net = Net()
    net.register_buffer("mask", torch.tensor([0, float("-inf")]))
    assert tc.modules.diagnose(net) == []
    linear, norm = net.layers
    with torch.no_grad():
        net.embed.weight[0, 0] = float("nan")
        linear.weight.zero_()
        norm.weight[0] = -2e3
        norm.running_mean[0] = float("nan")
    linear.weight.grad = torch.full((4, 4), float("inf"))
    linear.bias.grad = torch.zeros(4)
    norm.bias.grad = torch.tensor([0, 0, 0, 5e3]).to_sparse()
    assert [str(finding) for finding in tc.modules.diagnose(net)] == [
        "embed.weight: non-finite weight",
        "layers.0.weight: dead weight",
        "layers.0.weight: non-finite gradient",
        "layers.0.bias: dead gradient",
        "layers.1.weight: exploding weight",
        "layers.1.bias: exploding gradient",
        "layers.1.running_mean: non-finite buffer",
    ]
    assert "exploding" not in {f.fault for f in tc.modules.diagnose(net, exploding_above=1e4)}


def poisoned():
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.bias, float("inf"))
    return layer


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (nn.ReLU, "no parameters"),
        (lambda: Net().requires_grad_(False), "Every parameter is frozen"),
        (lambda: Net().eval(), "model.train()"),
        (lambda: nn.LazyLinear(2), "No shape yet in weight, bias"),
        (lambda: nn.Linear(2, 2, device="meta"), "No memory yet for weight, bias"),
        (poisoned, "Non-finite values in bias"),
    ],
)
def test_readiness_gives_the_reason(build, problem):
    readiness = tc.modules.check_training_readiness(build())
    assert not readiness and len(readiness.problems) == 1 and problem in str(readiness)


def test_a_fresh_model_is_ready_unless_gradients_are_off():
    assert tc.modules.check_training_readiness(Net())
    with torch.no_grad():
        assert "no_grad" in str(tc.modules.check_training_readiness(Net()))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("bias", ["1.bias", "10.bias"]),
        ("1", ["1.weight", "1.bias"]),
        ("1.", ["1.weight", "1.bias"]),
        ("1*.weight", ["1.weight", "10.weight"]),
        ("10.bias", ["10.bias"]),
        ("eight", []),
        (re.compile(r"^\d\d\.w"), ["10.weight"]),
    ],
)
def test_patterns_match_whole_parts(pattern, expected):
    layers = nn.ModuleDict({"1": nn.Linear(1, 1), "10": nn.Linear(1, 1)})
    assert tc.modules.parameter_names_matching(layers, pattern) == expected


def test_frozen_parameters_stay_put_under_an_optimizer_that_holds_them():
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.1)
    net().backward()
    assert tc.modules.freeze(net, "head", "layers.1") == frozen(net) == [NAMES[0], *NAMES[3:]]
    before = tc.modules.clone_parameters(net)
    optimizer.step()
    moved = [name for name, p in net.named_parameters() if not torch.equal(p, before[name])]
    assert moved == NAMES[1:3]
    assert not any(copy.requires_grad for copy in before.values())
    net.steps = nn.Parameter(torch.zeros(1, dtype=torch.long), requires_grad=False)
    assert tc.modules.unfreeze(net) == NAMES and frozen(net) == ["steps"]


def test_bad_input_is_named_and_changes_nothing():
    net = Net()
    for call, message in [
        (lambda: tc.modules.freeze(net, "embed", "encoder"), "matches 'encoder'.*embed.weight"),
        (lambda: tc.modules.freeze(net, 3), "not 3"),
        (lambda: tc.modules.freeze(net.parameters()), "freeze takes a torch.nn.Module"),
        (lambda: tc.modules.parameters_by_type(net, 3), "not 3"),
        (lambda: tc.modules.diagnose(net, exploding_above=0), "exploding_above=0"),
    ]:
        with pytest.raises(tc.TorchcrewError, match=message):
            call()
    assert frozen(net) == []


def test_parameters_by_type_takes_a_class_a_name_or_a_role():
    net = Net()
    by_type = tc.modules.parameters_by_type
    assert list(by_type(net, nn.BatchNorm1d)) == list(by_type(net, "BatchNorm1d")) == NAMES[3:]
    assert list(by_type(net, nn.Sequential)) == NAMES[1:]
    assert by_type(net, "bias")["layers.0.bias"] is net.layers[0].bias
    assert {kind: list(found) for kind, found in by_type(net).items()} == {
        "Embedding": NAMES[:1],
        "Linear": [*NAMES[1:3], NAMES[0]],
        "BatchNorm1d": NAMES[3:],
    }


def look_through_wrappers():
    wrappers = {
        "ours": tc.DistributedDataParallel,
        "compiled": lambda net: torch.compile(tc.DistributedDataParallel(net), backend="eager"),
        "stock": nn.parallel.DistributedDataParallel,
        "fsdp": lambda net: tc.wrap_model(net, strategy="fsdp", sync_batchnorm=False),
    }
    refusals = {}
    for kind, wrapper in wrappers.items():
        net = Net()
        nn.init.zeros_(net.layers[0].weight[:2])  # One rank's whole shard.
        nn.init.constant_(net.layers[1].weight[3:], 1e6)
        weights, info = tc.modules.clone_parameters(net), tc.modules.module_info(net)
        model = wrapper(net)
        assert tc.modules.module_info(model) == info
        assert tc.modules.parameter_names_matching(model, "*") == NAMES
        assert list(tc.modules.parameters_by_type(model)) == ["Embedding", "Linear", "BatchNorm1d"]
        assert list(map(str, tc.modules.diagnose(model))) == ["layers.1.weight: exploding weight"]
        assert tc.modules.check_training_readiness(model)
        torch.testing.assert_close(tc.modules.clone_parameters(model), weights)
        try:
            tc.modules.freeze(model, "embed")
        except tc.TorchcrewError as error:
            assert frozen(model) == []
            refusals[kind] = str(error).partition(": ")[2]
    return refusals


def test_wrapped_models_give_the_same_answers_or_refuse_with_the_remedy():
    refusals = {
        "stock": "call freeze() before wrapping, or wrap with torchcrew.wrap_model",
    }
    assert on_ranks(2, look_through_wrappers) == [refusals] * 2
