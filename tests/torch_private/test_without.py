"""With any private name of torch gone, training gives what one plain process gives."""

import contextlib
import io
import pkgutil
import re

import pytest
import torch
from torch import nn

import torchcrew as tc
from tests.support.models import assert_same, error_of, make_loader, make_net, train_step
from tests.support.ranks import on_ranks
from torchcrew.runtime import step_values
from torchcrew.torch_private.features import Feature, available, lacking

Stock = nn.parallel.DistributedDataParallel
OUR_DDP_NEEDS = {Feature.REDUCER_CONTROL, Feature.BACKWARD_CALLBACK, Feature.VIEW_BASE}
BUCKETS = tc.BucketConfig(max_bucket_size_mb=0.0002)


def trained(model, samples=17):
    """A whole step and an uneven one."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in make_loader(samples):
        train_step(model, optimizer, x, y)
    return tc.full_state_dict(model)


def torch_works():
    try:
        trained(Stock(make_net()), 24)
    except (AttributeError, NameError):
        return False
    return True


@contextlib.contextmanager
def without(feature, need):
    """Delete the name if torch can do without it. Else torch would have renamed it throughout."""
    home, _, name = re.fullmatch(r"(.*)([.:])(\w+)", re.split(r"[(\[ ]", need)[0]).groups()
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        stack.callback(lacking.cache_clear)
        with contextlib.suppress(AttributeError, TypeError):  # Inherited, or of a built-in type.
            if not need.endswith("]"):  # Those name attributes of instances.
                patch.delattr(pkgutil.resolve_name(home), name)
        lacking.cache_clear()
        if available(feature) or not torch_works():
            patch.undo()
            patch.setattr(feature, "needs", (f"{home.partition(':')[0]}:{name}_as_it_was",))
            lacking.cache_clear()
        assert not available(feature)
        patch.setattr(step_values, "_channels", {})  # They were opened while torch had the name.
        yield


def _lose_each_name():
    results = []
    for feature in filter(available, Feature):
        for need in feature.needs:
            with without(feature, need):
                model = tc.wrap_model(make_net())
                assert (type(model) is Stock) == (feature in OUR_DDP_NEEDS), need
                results.append(trained(model))
                if feature is Feature.GROUP_TIMEOUT:
                    assert model.get_overlap_stats()["transport"] == "gloo"
                if feature is Feature.STORAGE_USERS:
                    results.append(trained(tc.wrap_model(make_net(), bucket_config=BUCKETS)))
                if feature in (Feature.VIEW_BASE, Feature.UNSAVED_BUFFERS, Feature.BATCHNORM_BASE):
                    results.append(trained(tc.wrap_model(make_net(), strategy="fsdp")))
    return results


def test_training_is_right_with_each_name_removed_in_turn():
    expected = trained(make_net())
    for results in on_ranks(2, _lose_each_name):
        assert len(results) > len(Feature)
        assert_same(results, [expected] * len(results))


def _lose_reducer_control_on_one_rank(folder):
    if tc.get_rank() == 1:
        del torch.distributed.Reducer._check_reducer_finalized
        lacking.cache_clear()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        models = [tc.wrap_model(make_net()), tc.wrap_model(make_net(), shared_memory=False)]
    assert [type(model) for model in models] == [Stock, Stock]
    state = trained(models[0])
    tc.Checkpointer(folder, model=models[0]).save(1)
    assert tc.Checkpointer(folder, model=models[1]).restore() == 1
    assert_same(tc.full_state_dict(models[1]), state, 0)
    errors = [
        error_of(tc.wrap_model, make_net(), bucket_config=BUCKETS),
        error_of(tc.wrap_model, make_net(), shared_memory=True),
        error_of(tc.DistributedDataParallel, make_net()),
    ]
    return state, said.getvalue(), errors


def test_all_ranks_take_torchs_class_if_one_must_and_say_so_once(tmp_path):
    states, said, errors = zip(
        *on_ranks(3, _lose_reducer_control_on_one_rank, tmp_path), strict=True
    )
    assert_same(states, (trained(make_net()),) * 3)
    (line,) = "".join(said).splitlines()
    assert "_check_reducer_finalized" in line and "torch's own DistributedDataParallel" in line
    for bucket_config, shared_memory, direct in errors:
        assert "which bucket_config needs" in bucket_config
        assert "which shared_memory needs" in shared_memory
        assert "On rank 1" in direct and "Use wrap_model" in direct


def test_a_script_launches_and_trains_when_names_are_gone_before_torchcrew_is_imported(work):
    work.write(
        "site-packages/changed_torch.py",
        """
        import torch._dynamo
        del torch._disable_dynamo, torch.distributed.Reducer._check_reducer_finalized
        vars(torch._C).pop("_storage_Use_Count", None)
        """,
    )
    work.write(
        "train.py",
        """
        import torch, torchcrew as tc
        tc.setup()
        model = tc.wrap_model(torch.nn.Linear(1, 1))
        model(torch.full((1, 1), 1.0 + tc.get_rank())).backward()
        tc.log(type(model).__module__, model.module.weight.grad.item())
        """,
    )
    words = "launch", "-n", 2, "--preload", "changed_torch", "train.py"
    done = work.run(*words, env={"PYTHONPATH": work.folder / "site-packages"})
    assert "torch.nn.parallel.distributed 1.5" in done.stdout
    assert done.stderr.count("torch's own DistributedDataParallel") == 1
