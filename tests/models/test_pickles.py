"""What users have stored with torch.save(model) opens, and what they store now needs only torch."""

import copy
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.models import pickled
from tests.support.models import assert_same
from tests.support.ranks import on_ranks

STORED = Path(__file__).with_name("pickles-0.1.0")
# Processors round 16-bit sums differently.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


def load(path):
    return torch.load(path, weights_only=False)


def precision_inside(model):
    seen = []
    tc.unwrap(model)[0].register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    pickled.evaluate(model)
    return str(seen[0]).removeprefix("torch.")


@pytest.mark.parametrize("name", TOLERANCES)
def test_an_unwrapped_model_of_the_first_release_computes_the_same(name):
    model, numbers = load(STORED / f"{name}-unwrapped.pt"), load(STORED / "numbers.pt")[name]
    assert precision_inside(model) == name
    assert_same(pickled.evaluate(model), numbers["output"], TOLERANCES[name])
    assert_same(pickled.train(model), numbers["next state"], TOLERANCES[name])


def _go_on(folder):
    results = {}
    for name in TOLERANCES:
        model = load(folder / f"{name}-wrapped.pt")
        assert type(model) is tc.DistributedDataParallel
        assert precision_inside(model) == name
        if name == "float32":
            assert model.get_overlap_stats()["max_pending_syncs"] == 2
            assert len(model.get_bucket_info()) == 1 and model.find_unused_parameters
        results[name] = {"output": pickled.evaluate(model), "next state": pickled.train(model)}
    return results


def check_wrapped(folder):
    for results in on_ranks(2, _go_on, folder):
        for name, tolerance in TOLERANCES.items():
            assert_same(results[name], load(STORED / "numbers.pt")[name], tolerance)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="they hold classes of torch 2.13's DDP")
def test_a_wrapped_model_of_the_first_release_trains_on_through_an_uneven_step():
    check_wrapped(STORED)


def test_the_old_paths_hold_nothing_else():
    for path in "torchcrew.train.wrap", "torchcrew.train.ddp.link":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(path)


def _save(folder):
    for name, options in pickled.OPTIONS.items():
        model = tc.wrap_model(pickled.build(), **options)
        pickled.train(model)
        if tc.is_main():
            torch.save(model, folder / f"{name}-wrapped.pt")
            torch.save(tc.unwrap(model), folder / f"{name}-unwrapped.pt")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    on_ranks(2, _save, folder)
    return folder


def test_a_wrapped_model_keeps_its_batchnorm_precision_and_sample_weights(saved):
    check_wrapped(saved)


WITHOUT_TORCHCREW = """
import sys, torch
sys.modules["torchcrew"] = None
x = torch.load("x.pt")
models = [torch.load(f"{name}-unwrapped.pt", weights_only=False) for name in sys.argv[1:]]
torch.save([model.eval()(x) for model in models], "outputs.pt")
"""


def test_an_unwrapped_model_opens_without_torchcrew_as_the_plain_model(saved):
    alone = tc.wrap_model(pickled.build(), dtype=torch.bfloat16)
    torch.save(alone, saved / "alone-unwrapped.pt")
    torch.save(pickled.samples(), saved / "x.pt")
    names = [*TOLERANCES, "alone"]
    command = [sys.executable, "-c", WITHOUT_TORCHCREW, *names]
    subprocess.run(command, cwd=saved, check=True, timeout=120)
    for name, output in zip(names, load(saved / "outputs.pt"), strict=True):
        path = saved / f"{name}-unwrapped.pt"
        assert b"torchcrew" not in path.read_bytes()
        model, plain = load(path), pickled.build()
        assert list(map(type, model)) == list(map(type, plain))
        plain.load_state_dict(model.state_dict())
        assert_same(output, pickled.evaluate(plain), 0)
        twin = copy.deepcopy(model)
        nn.init.zeros_(model[0].weight)
        assert_same(pickled.evaluate(twin), output, 0)
