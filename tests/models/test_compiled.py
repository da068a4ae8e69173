"""Compiled code gives the weights of one process or is refused, and stays compiled where it can."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchcrew as tc
from tests.models.test_batch_statistics import JOINABLE, JOINED, Segmenter, images, negatives
from tests.models.test_losses import differing
from tests.support.models import error_of
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.integration


def entropy(logits, y):
    return F.cross_entropy(logits, y, ignore_index=0)


def dice_after_a_break(logits, y):
    for _ in range(1):  # In a loop, a break leaves the whole function to Python.
        torch._dynamo.graph_break()
        loss = JOINABLE["smoothed"](logits, y)
    return loss


def layer_drop(logits, y):
    for _ in range(3):
        if torch.rand([]) < 0.5:
            logits = logits + logits.tanh()
    return mixed(logits, y)


def mixed(logits, y):
    share = torch.distributions.Beta(0.4, 0.4, validate_args=False).sample()
    return entropy(logits * share + logits.tanh() * torch.rand(1), y)


LOSSES = {
    "entropy": entropy,
    "masked": lambda logits, y: (logits[:, 0].square() * (y > 0)).sum() / (y > 0).sum(),
    "weighted": lambda logits, y: 3 * entropy(logits, y) + 0.5 * logits.square().sum() / len(y),
    "dice": JOINABLE["beside entropy"],
    "sum": lambda logits, y: 0.1 * logits.tanh().sum(),
    "root": lambda logits, y: logits.square().mean().sqrt(),
    "break": dice_after_a_break,
    "layer drop": layer_drop,
    "mixed": mixed,
    "negatives": negatives,
    "centred": lambda logits, y: checkpoint(lambda z: z - z.mean(0), logits, use_reentrant=False),
}


def _trained(name, where, steps=2, after=lambda loss: loss):
    """The weights, and how often a compiled graph ran."""
    torch.compiler.reset()
    model, loss, calls = Segmenter(), LOSSES[name], []

    def backend(graph, inputs):
        run = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: calls.append(graph) or run(*args)

    def compiled(code, place):
        is_chosen = where == place and tc.get_world_size() > 1
        return torch.compile(code, backend=backend) if is_chosen else code

    tc.seed_everything(0)
    wrapped = tc.wrap_model(compiled(model, "inside"))
    call, apart = compiled(wrapped, "outside"), compiled(loss, "loss")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for x, y in images(steps * JOINED):
        optimizer.zero_grad()
        after(apart(call(x), y) if where == "loss" else call(x, y, loss)).backward()
        optimizer.step()
    return {"": tc.full_state_dict(wrapped)}, len(calls)


@pytest.mark.parametrize(
    ("name", "where", "steps"),
    [
        ("dice", "outside", 10),
        pytest.param("dice", "loss", 2, marks=pytest.mark.long),
        ("sum", "loss", 10),
        pytest.param("root", "inside", 2, marks=pytest.mark.long),
        ("break", "inside", 2),
        ("layer drop", "outside", 10),
        ("mixed", "inside", 10),
    ],
)
def test_the_weights_are_those_of_one_process(name, where, steps):
    weights, _ = on_ranks(2, _trained, name, where, steps)[0]
    assert differing(weights, _trained(name, where, steps)[0]) == {}


def hinge(loss):
    return F.relu(loss - 1.05).square()


@pytest.mark.parametrize(
    ("name", "after"), [("entropy", hinge), ("masked", torch.sqrt), ("weighted", torch.clone)]
)
def test_a_plain_mean_runs_compiled_from_the_first_step(name, after):
    weights, calls = on_ranks(2, _trained, name, "outside", 3, after)[0]
    assert calls == 3
    assert differing(weights, _trained(name, "outside", 3, after)[0]) == {}


def _with_a_compiled_block():
    """The script needs two compilations, and allows no more."""
    block = torch.compile(lambda z: z.tanh(), backend="eager", fullgraph=True)
    model = tc.wrap_model(Segmenter())
    with torch._dynamo.config.patch(cache_size_limit=2):
        block(torch.ones(1))
        for x, y in images(11 * JOINED):
            model(x, y, lambda logits, y: entropy(block(logits), y)).backward()
    return {"": {name: each.grad for name, each in tc.unwrap(model).named_parameters()}}


def test_following_calls_leaves_the_script_its_recompilations():
    assert differing(on_ranks(2, _with_a_compiled_block)[0], _with_a_compiled_block()) == {}


def _by_a_compiled_maximum():
    """It has run once before the model is wrapped."""
    largest = torch.compile(lambda z: z.max(), backend="eager")
    ((x, _),) = batches = images(JOINED)
    largest(Segmenter()(x).detach())
    model = tc.wrap_model(Segmenter())
    for x, _ in batches:
        logits = model(x)
        (logits / largest(logits.detach())).mean().backward()


def _refusals():
    return [
        error_of(_by_a_compiled_maximum),
        error_of(_trained, "negatives", "outside"),
        error_of(_trained, "centred", "inside", 2, lambda values: values.square().mean()),
    ]


def test_a_statistic_across_samples_is_refused():
    for of_result, of_loss, of_layer in on_ranks(2, _refusals):
        assert "takes the max across the batch" in of_result
        assert "takes the product across the batch" in of_loss
        assert "takes the sum, mean or norm across the batch" in of_layer
