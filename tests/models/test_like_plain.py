"""A wrapped model does what the plain one does. Each script runs plainly, and then on ranks.

A script gets `wrap` and its samples, and adds their losses one by one where the path through the
model depends on the sample. All run in one launch, which costs more than they do.
"""

import contextlib
import copy
import functools
import traceback
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import torchcrew as tc
from tests.support.models import assert_same
from tests.support.ranks import on_ranks

SCRIPTS = {}
RANKS = 3


def script(*variants, strategies=("ddp", "fsdp")):
    def register(function):
        for variant in variants or [None]:
            name = function.__name__ + (f"-{variant}" if variant else "")
            call = functools.partial(function, variant) if variant else function
            SCRIPTS.update({f"{name}-{strategy}": call for strategy in strategies})
        return function

    return register


def fsdp_script(*variants):
    return script(*variants, strategies=["fsdp"])


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Stack(nn.Module):
    """`run(self, *args)` is its forward."""

    def __init__(self, run=None, layer=Layer):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.offset = nn.Parameter(torch.randn(2, 4))
        self.blocks = nn.Sequential(layer(), layer(), layer())
        self.run = run or (lambda self, x: self.head(self.encode(x)))

    def forward(self, *args):
        return self.run(self, *args)

    def encode(self, x):
        return self.blocks(self.stem(x) + self.offset[0])

    def roll_out(self, x, steps):
        for _ in range(steps):
            x = self(x).tanh()
        return x

    def learn(self, x, optimizer):
        optimizer.zero_grad()
        self(x).square().mean().backward()
        optimizer.step()
        return self(x).detach()

    def set_offset(self, values):
        with torch.no_grad():
            self.offset.copy_(values)

    def count(self):
        return sum(parameter.numel() for parameter in self.parameters())


def fit(model, samples, loss_of, steps=3, optimizer=None):
    """With decay and momentum, a gradient of zeros is not the same as none."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, 0.5, weight_decay=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        torch.stack([loss_of(x, n + step).square().mean() for n, x in samples]).mean().backward()
        optimizer.step()
    return tc.full_state_dict(model)


def fit_plainly(model, samples, **options):
    return fit(model, samples, lambda x, _: model(x), **options)


PROBE = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 4)
OUTPUTS = {
    "object": (lambda y: SimpleNamespace(parts=[y]), lambda out: out.parts[0]),
    "distribution": (lambda y: torch.distributions.Normal(y, y.exp()), lambda out: out.entropy()),
    "closure": (lambda y: lambda: y, lambda out: out()),
    "view": (lambda y: y[:, :2], lambda out: out.relu_()),
}


@fsdp_script(*OUTPUTS)
def output(kind, wrap, samples):
    pack, unpack = OUTPUTS[kind]
    model = wrap(Stack(lambda self, x: pack(self.head(self.encode(x)))))
    return fit(model, samples, lambda x, _: unpack(model(x)))


@fsdp_script()
def loss_from_a_hook_on_a_block(wrap, samples):
    model, features = wrap(Stack()), []
    model.blocks[1].register_forward_hook(lambda _, args, output: features.append(output))
    return fit(model, samples, lambda x, _: (model(x), features.pop())[1])


@fsdp_script()
def output_that_is_a_weight(wrap, samples):
    model = wrap(Stack(lambda self, x: (self.encode(x), self.offset[1])))
    return fit(model, samples, lambda x, _: torch.mul(*model(x)))


class Recording(Layer):
    def forward(self, state, penalties):
        state.x = super().forward(state.x)
        penalties.append(self.linear(state.x).mean())


@fsdp_script()
def blocks_that_change_their_arguments(wrap, samples):
    def run(self, x):
        state, penalties = SimpleNamespace(x=x), []
        for block in self.blocks:
            block(state, penalties)
        return state.x + sum(penalties)

    return fit_plainly(wrap(Stack(run, Recording)), samples)


@script()
def marks_and_hooks_on_parameters(wrap, samples):
    net = Stack(lambda self, x: self.head(self.encode(x)) * self.head.weight.factor)
    net.head.weight.factor = net.blocks[0].linear.bias.factor = 0.5
    net.stem.weight.register_hook(lambda gradient: gradient.tril())
    model = wrap(net)
    net.blocks[1].linear.weight.register_hook(lambda gradient: gradient * 3)
    groups = [{"params": [p], "lr": 0.1 * getattr(p, "factor", 1)} for p in model.parameters()]
    return fit_plainly(model, samples, optimizer=torch.optim.SGD(groups))


class Gained(Layer):
    """It has a weight of another type than the rest."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((4,), 0.5, dtype=torch.float32))

    def forward(self, x):
        return super().forward(x) * self.gain


def scaled(self, x):
    return self.head(self.encode(x)) * self.scale


def odd_net():
    net = Stack(scaled, Gained)
    net.scale, net.spare = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.tensor(1.0))
    net.head.weight.data = net.head.weight.data.t()
    return net


@fsdp_script()
def mixed_types_scalars_and_strides(wrap, samples):
    model = wrap(odd_net())
    return fit(model, samples, lambda x, _: model(x) + model.scale.exp())


@fsdp_script()
def mixed_types_accumulated_and_clipped(wrap, samples):
    model = wrap(odd_net())
    for last in False, True:
        with contextlib.nullcontext() if last else tc.no_sync(model):
            torch.stack([model(x + last).square().mean() for _, x in samples]).mean().backward()
    norm = tc.clip_grad_norm(model, 0.1)
    torch.optim.AdamW(model.parameters(), foreach=True).step()
    return norm.double(), tc.full_state_dict(model)


def call(block, x):
    return block(x)


def skipping(self, x, n, call=call):
    for number, block in enumerate(self.blocks):
        x = x if number == n % 4 else call(block, x)
    return self.head(x)


def repeating(self, x, n):
    for _ in range(n % 3 + 1):
        x = self.blocks[1](self.blocks[0](x))
    return x


def discarding(self, x, n):
    return [block(x) for block in self.blocks][n % 2]


PATHS = {
    "skipped": skipping,
    "recomputed": functools.partial(
        skipping, call=functools.partial(checkpoint, use_reentrant=False)
    ),
    "repeated": repeating,
    "discarded": discarding,
    "reversed": lambda self, x, n: self.blocks[n % 2](self.blocks[1 - n % 2](x)),
    "experts": lambda self, x, n: self.blocks[n % 2](self.stem(x) if n % 3 else x),
}


@fsdp_script(*PATHS, "nested")
def paths(kind, wrap, samples):
    options = {"shard_layers": [Layer, nn.Linear]} if kind == "nested" else {}
    model = wrap(Stack(PATHS.get(kind, skipping)), **options)
    return fit(model, samples, model)


@fsdp_script("reentrant", "segments", "wrapper", "root")
def checkpointed(kind, wrap, samples):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def run(self, x):
        x = self.stem(x)
        if kind == "root":
            return checkpoint(self.head, self.blocks(x), use_reentrant=False)
        if kind == "wrapper":
            return self.blocks(x)
        return checkpoint_sequential([*self.blocks, self.head], 2, x, kind == "reentrant")

    layer = (lambda: checkpoint_wrapper(Gained())) if kind == "wrapper" else Gained
    return fit_plainly(wrap(Stack(run, layer)), samples)


@fsdp_script("default", "kept", "static")
def two_passes_and_two_backward_passes(kind, wrap, samples):
    options = {"kept": {"reshard_after_forward": False}, "static": {"static_graph": True}}
    model = wrap(Stack(), **options.get(kind, {}))
    x = torch.cat([x for _, x in samples])
    first, second = model(x), model(-x)
    (first * second).mean().backward(retain_graph=True)
    first.square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model(PROBE).detach(), tc.full_state_dict(model)


@fsdp_script()
def gradient_of_the_input(wrap, samples):
    model = wrap(Stack())

    def adversarial(x, _):
        x = x.clone().requires_grad_()
        return model(x.detach() + 0.1 * torch.autograd.grad(model(x).sum(), x)[0])

    return fit(model, samples, adversarial)


@fsdp_script("first", "last", "alone")
def gradient_penalty(when, wrap, samples):
    model = wrap(Stack(layer=Gained))

    def penalty(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    losses = {
        "first": lambda x, _: penalty(x) + model(-x),
        "last": lambda x, _: model(-x) + penalty(x),
        "alone": lambda x, _: penalty(x),
    }
    return fit(model, samples, losses[when])


@fsdp_script()
def derivative_inside_forward(wrap, samples):
    def forces(self, x):
        x = x.clone().requires_grad_()
        return self.head(torch.autograd.grad(self.encode(x).sum(), x, create_graph=True)[0])

    return fit_plainly(wrap(Stack(forces, Gained)), samples)


class Stashing(Layer):
    def forward(self, x):
        self.penalty = self.linear(x).square()
        return super().forward(x)


@fsdp_script()
def loss_that_is_only_stashed(wrap, samples):
    model = wrap(Stack(lambda self, x: self.encode(x).detach(), Stashing))
    return fit(model, samples, lambda x, _: (model(x), model.blocks[2].penalty)[1])


@script()
def optimizer_from_before_wrapping(wrap, samples):
    net = Stack()
    optimizer = torch.optim.AdamW(net.parameters(), 0.1)
    fit_plainly(net, [(0, PROBE)], steps=1, optimizer=optimizer)
    return fit_plainly(wrap(net), samples, optimizer=optimizer)


@fsdp_script()
def backward_to_chosen_parameters(wrap, samples):
    model = wrap(Stack())
    loss = torch.stack([model(x).square().mean() for _, x in samples]).mean()
    loss.backward(inputs=[*model.blocks[1].parameters(), model.stem.weight])
    torch.optim.SGD(model.parameters(), 0.1).step()
    return tc.full_state_dict(model)


@fsdp_script()
def layers_that_derive_their_weights(wrap, samples):
    normed = [nn.utils.spectral_norm(nn.Linear(4, 4)) for _ in range(2)]
    net = Stack(lambda self, x: self.blocks(self.head(self.stem(x)[0])))
    net.blocks, net.stem = nn.Sequential(*normed).eval(), nn.LSTM(4, 4)
    nn.utils.parametrizations.weight_norm(net.head)
    return fit_plainly(copy.deepcopy(wrap(net)), samples)


@script("penalty", "added", "product", "in_forward")
def weights_used_outside_their_layers(way, wrap, samples):
    def tied_decoder(self, x):
        return self.head(self.encode(x) @ self.blocks[0].linear.weight.t())

    model = wrap(Stack(tied_decoder if way == "in_forward" else None))

    x = torch.cat([x for _, x in samples])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        loss = (model(x) + x @ model.head.weight if way == "product" else model(x)).square().mean()
        if way == "added":
            loss += 0.1 * sum(torch.sum(p.abs()) for p in model.parameters() if p.dim() > 1)
        if way == "penalty":
            loss = loss + 0.01 * sum(p.square().sum() for p in model.parameters())
        loss.backward()
        optimizer.step()
    return tc.full_state_dict(model)


@script("with_grad", "no_grad", "inference_mode")
def evaluation_comes_first(mode, wrap, samples):
    model = wrap(Stack())
    with getattr(torch, mode, contextlib.nullcontext)():
        model(PROBE)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.clamp_(-0.3, 0.3)
    return fit_plainly(model, samples)


@script("method", "layers")
def trained_without_forward(way, wrap, samples):
    model = wrap(Stack())
    if way == "method":
        return fit(model, samples, lambda x, _: model.encode(x))
    return fit(model, samples, lambda x, _: model.head(model.blocks[1](x)))


@script()
def container_without_forward(wrap, samples):
    model = wrap(nn.ModuleDict({"first": Layer(), "second": Layer()}))
    return fit(model, samples, lambda x, _: model["second"](model["first"](x)))


@script()
def method_that_ends_sooner_on_some_ranks(wrap, samples):
    model = wrap(Stack())
    fit_plainly(model, samples, steps=1)
    with torch.no_grad():
        ends = [model.roll_out(x, n + 1) for n, x in samples]
    return torch.stack(tc.all_gather(ends[0]) if len(ends) == 1 else ends)


@fsdp_script()
def method_of_uneven_length_that_trains(wrap, samples):
    model = wrap(Stack())
    return fit(model, samples, lambda x, n: model.roll_out(x, n % 3 + 1))


@script()
def methods_that_change_weights(wrap, samples):
    model = wrap(Stack())
    assert not tc.is_main() or model.count() == 132
    model.set_offset(PROBE)
    model.learn(torch.cat([x for _, x in samples]), torch.optim.SGD(model.parameters(), 0.1))
    return tc.full_state_dict(model)


@script("whole", "part", "wrapped_again")
def copy_as_a_moving_average(kind, wrap, samples):
    model = wrap(Stack(layer=Gained))
    fit_plainly(model, samples, steps=1)
    source = model.blocks if kind == "part" else model
    average = AveragedModel(source, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    if kind == "wrapped_again":
        average.module = wrap(copy.deepcopy(tc.unwrap(model)).requires_grad_(False))
    outputs = []
    for _ in range(3):
        fit_plainly(model, samples, steps=1)
        average.update_parameters(source)
        outputs.append(average(PROBE).detach())
    return outputs


@script()
def copy_that_trains_on_its_own(wrap, samples):
    net = Stack()
    net.head.weight = net.stem.weight
    model = wrap(net)
    twin = copy.deepcopy(copy.deepcopy(model))
    return fit_plainly(twin, samples), tc.full_state_dict(model)


@script()
def frozen_twin(wrap, samples):
    student, teacher = wrap(Stack()), wrap(Stack().requires_grad_(False))
    for _ in range(2):
        fit(student, samples, lambda x, _: teacher(student(x)) - teacher(x), steps=1)
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.5)
    return tc.full_state_dict(teacher)


@script()
def unfrozen_and_frozen_later(wrap, samples):
    net = Stack().requires_grad_(False)
    net.head.requires_grad_(True)
    model = wrap(net)
    fit_plainly(model, samples, steps=1)
    tc.modules.unfreeze(model)
    tc.modules.freeze(model, "head", "blocks.1.norm")
    return fit_plainly(model, samples)


@script("method", "assign", "rank_zero")
def whole_state_is_loaded(way, wrap, samples):
    model, state = wrap(Stack(layer=Gained)), Stack(layer=Gained).state_dict()
    fit_plainly(model, samples, steps=1)
    if way == "rank_zero":
        tc.load_state_dict(model, state if tc.is_main() else None)
    else:
        model.load_state_dict(state, assign=way == "assign" and model is tc.unwrap(model))
    return fit_plainly(model, samples)


def tied_net():
    net = Stack(lambda self, x: self.head(self.encode(x)) * self.unsaved, Gained)
    net.head.weight = net.stem.weight
    net.register_buffer("unsaved", torch.arange(4.0), persistent=False)
    return net


@script()
def only_rank_zero_has_weights(wrap, samples):
    with torch.device("cpu" if tc.is_main() else "meta"):
        net = tied_net()
    return fit_plainly(wrap(net), samples)


@script("initialised", "loaded")
def built_on_the_meta_device(way, wrap, samples):
    state = tied_net().state_dict()
    del state["head.weight"]  # As in a safetensors file.
    with torch.device("meta"):
        net = tied_net()
    net.unsaved = torch.arange(4.0)
    model = wrap(net) if tc.is_distributed() else tc.wrap_model(net)
    if way == "loaded":
        tc.load_state_dict(model, state if tc.is_main() else None)
    else:
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            nn.init.normal_(parameter.data) if parameter.dim() > 1 else parameter.data.uniform_()
    assert net.head.weight is net.stem.weight
    return fit_plainly(model, samples)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4)), nn.Linear(4, 4)

    def forward(self, x):
        padding = torch.tensor([[False, False], [False, True]])
        return self.head(self.encoder(torch.stack([x, -x]), src_key_padding_mask=padding).mean(1))


@script("frozen", "trained")
def padded_positions_of_an_encoder(way, wrap, samples):
    """In evaluation, torch's fast path puts zeros there, unless the encoder gets gradients."""
    net = Pooled()
    net.encoder.eval().requires_grad_(way == "trained")
    model = wrap(net)
    weights = fit_plainly(model, samples)
    with torch.no_grad():
        return weights, model.eval()(PROBE), copy.deepcopy(model)(PROBE)


def run(name, wrap, numbers):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        data = torch.randn(RANKS, 2, 4)
        return SCRIPTS[name](wrap, [(number, data[number]) for number in numbers])
    finally:
        torch.set_default_dtype(torch.float32)


def _run_all(names):
    results = {}
    for name in names:
        wrap = functools.partial(tc.wrap_model, strategy=name.rpartition("-")[2])
        try:
            results[name] = run(name, wrap, [tc.get_rank()])
        except Exception:  # noqa: BLE001 (reported by the script's own test)
            results[name] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def results(request):
    chosen = [item for item in request.session.items if item.module is request.module]
    return on_ranks(RANKS, _run_all, [item.callspec.id for item in chosen])


@pytest.mark.parametrize("name", SCRIPTS)
def test_ranks_give_what_the_plain_model_gives(results, name):
    expected = run(name, lambda model, **_: model, range(RANKS))
    for result in results:
        assert not isinstance(result[name], str), result[name]
        assert_same(result[name], expected, 2e-6)  # Some weights are float32.
