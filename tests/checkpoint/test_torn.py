"""A torn state is never saved, whatever has changed it since the last call of autosave."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.checkpoint.crashes import Fault, safe_step
from tests.support.ranks import on_ranks

REGULAR, LAST = 2, 3
# Rows of the embedding: too many to be copied, and too many for a CPU to read at each call.
FINGERPRINTED, GUARDED = 200, 9000


def build(rows):
    tc.seed_everything(0)
    layers = nn.Embedding(rows, 64, max_norm=1.0), nn.Linear(64, 96), nn.BatchNorm1d(96)
    model = nn.Sequential(*layers, nn.Dropout(0.5)).to(tc.get_device())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "best": {"losses": []}}


def state_of(objects):
    states = {k: v if k == "best" else v.state_dict() for k, v in objects.items()}
    return copy.deepcopy({**states, "random": torch.get_rng_state()})


def fused_step(run):
    run.optimizer.step()


def step_of_another_fused_optimizer(run):
    torch.optim.SGD(run.model.parameters(), lr=1.0, fused=True).step()


def one_number_through_data(run):
    run.model[0].weight.data[77, 13] += 1e-3


def one_number_through_an_old_alias(run):
    run.alias[77, 13] += 1e-3


def one_number_through_data_of_a_view(run):
    run.model[0].weight[77].data[13] += 1e-3


def one_number_through_data_of_a_state_dict(run):
    run.model.state_dict()["0.weight"].data[77, 13] += 1e-3


def one_moment_through_data(run):
    run.optimizer.state[run.model[0].weight]["exp_avg"].data[77, 13] += 1e-3


def one_moment_through_numpy(run):
    moment = run.optimizer.state[run.model[0].weight]["exp_avg"]
    (moment.numpy() if moment.is_cpu else moment)[77, 13] += 1e-3


def one_moment_through_an_old_alias(run):
    run.alias[77, 13] += 1e-3


def one_number_through_numpy(run):
    weight = run.model[0].weight.detach()
    (weight.numpy() if weight.is_cpu else weight)[77, 13] += 1e-3


def one_number_in_new_data(run):
    changed = run.model[0].weight.detach().clone()
    changed[77, 13] += 1e-3
    run.model[0].weight.data = changed


def max_norm(run):
    with torch.no_grad():
        run.model[0](torch.tensor([77], device=tc.get_device()))


def ema_copied_in(run):
    run.model.load_state_dict(run.ema.state_dict())


def ema_swapped_in(run):
    for own, average in zip(run.model.parameters(), run.ema.parameters(), strict=True):
        own.data, average.data = average.data, own.data


def moments_reset_through_data(run):
    run.optimizer.state[run.model[1].weight]["exp_avg"].data.zero_()


def ema_swapped_in_and_out(run):
    ema_swapped_in(run)
    ema_swapped_in(run)


def read_through_numpy(run):
    run.model[0].weight.detach().cpu().numpy().sum()


def batchnorm_statistics(run):
    run.model[1:](torch.randn(8, 64, device=tc.get_device())).sum().backward()


def small_state(run):
    run.scheduler.step()
    run.best["losses"].append(0.0)
    run.model[1].bias.data += 1


TEARING = [
    fused_step,
    step_of_another_fused_optimizer,
    one_number_through_data,
    one_number_through_an_old_alias,
    one_number_through_data_of_a_view,
    one_number_through_data_of_a_state_dict,
    one_moment_through_data,
    one_moment_through_numpy,
    one_moment_through_an_old_alias,
    one_number_through_numpy,
    one_number_in_new_data,
    max_norm,
    ema_copied_in,
    ema_swapped_in,
    moments_reset_through_data,
]
HARMLESS = [ema_swapped_in_and_out, read_through_numpy, batchnorm_statistics, small_state]


def _fail_after_each(changes, rows, folder):
    """One failure ends runs that are alike but for the change, each with a directory of its own."""
    checkpointers = []
    for change in changes:
        objects, directory = build(rows), folder / change.__name__
        run = SimpleNamespace(**objects, ema=copy.deepcopy(objects["model"]))
        if change is one_number_through_an_old_alias:
            run.alias = run.model[0].weight.data
        if change is read_through_numpy:
            change(run)
        checkpointers.append(tc.Checkpointer(directory, keep=1, **objects))
        for step in range(1, LAST + 1):
            run.optimizer.zero_grad()
            loss = run.model(torch.randint(64, (8,)).to(tc.get_device())).sin().mean()
            loss.backward()
            run.optimizer.step()
            if change is one_moment_through_an_old_alias and step == 1:
                run.alias = run.optimizer.state[run.model[0].weight]["exp_avg"].data
            run.scheduler.step()
            run.best["losses"].append(loss.item())
            torch.save(state_of(objects), folder / f"{change.__name__}-{step}.pt")
            checkpointers[-1].autosave(step, every=REGULAR)
        change(run)
    raise Fault


def _restore_each(changes, rows, folder):
    steps = {}
    for change in changes:
        objects = build(rows)
        step = steps[change.__name__] = tc.Checkpointer(
            folder / change.__name__, **objects
        ).restore()
        found, true = state_of(objects), torch.load(folder / f"{change.__name__}-{step}.pt")
        for state in found, true:
            state["moments"] = state["optimizer"].pop("state")
        for key in "model", "moments", "random":
            torch.testing.assert_close(found.pop(key), true.pop(key), rtol=0, atol=0)
        assert found == true
    return steps


def check_changes(rows, folder):
    changes = TEARING + HARMLESS
    with pytest.raises(tc.RunFailed, match=r"raised .*Fault") as caught:
        on_ranks(1, _fail_after_each, changes, rows, folder)
    due = {change.__name__: REGULAR if change in TEARING else LAST for change in changes}
    assert on_ranks(1, _restore_each, changes, rows, folder) == [due], caught.value
    lines = dict(zip(sorted(due), str(caught.value).splitlines()[-len(due) :], strict=True))
    assert {name: safe_step(line) for name, line in lines.items()} == due
    assert lines["fused_step"].endswith("could be saved: the next optimizer step had begun.")
    assert lines["max_norm"].endswith("model.0.weight had changed since the last call of autosave.")


@pytest.mark.parametrize("rows", [FINGERPRINTED, GUARDED])
def test_only_the_state_of_the_call_is_saved(rows, tmp_path):
    check_changes(rows, tmp_path)


def _diverge(directory, value):
    model = nn.Linear(4, 4)
    checkpointer = tc.Checkpointer(directory, model=model)
    checkpointer.autosave(1, every=1)
    model.weight.data[0, 0] = float(value)
    checkpointer.autosave(2, every=9)
    raise Fault


@pytest.mark.parametrize("value", ["NaN", "Inf"])
def test_nan_is_not_saved_at_a_failure(tmp_path, value):
    with pytest.raises(tc.RunFailed, match=rf"safe at step 1, .* model.weight held {value}\.$"):
        on_ranks(1, _diverge, tmp_path, value)
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000001"]


def _step_an_unsaved_optimizer(directory):
    model = nn.Embedding(GUARDED, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, fused=True)
    checkpointer = tc.Checkpointer(directory, model=model)
    checkpointer.autosave(1)
    model(torch.tensor([77])).sum().backward()
    optimizer.step()
    raise Fault


def test_a_fused_optimizer_that_is_not_saved_may_change_a_single_row(tmp_path):
    with pytest.raises(tc.RunFailed, match=r"No step could be saved .* model.weight had changed"):
        on_ranks(1, _step_an_unsaved_optimizer, tmp_path)
    assert not list(tmp_path.glob("step-*"))
