import argparse
import json
import os
import pickle
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.checkpoint.objects import Box, Run, names
from tests.support.models import assert_same, error_of, make_net
from tests.support.ranks import on_ranks
from torchcrew.torch_private import features


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "bytes instead of": lambda folder: os.truncate(folder / "__0_0.distcp", 100),
    "checksum": lambda folder: flip_a_bit(folder / "__0_0.distcp"),
    ".metadata is missing": lambda folder: (folder / ".metadata").unlink(),
    "rank-0.json": lambda folder: os.truncate(folder / "rank-0.json", 0),
    "no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is damaged": lambda folder: os.truncate(folder / "manifest.json", 30),
    "did not write": lambda folder: edit_manifest(folder, format="other"),
    "that of step 3": lambda folder: edit_manifest(folder, step=3),
}


@pytest.mark.parametrize("symptom", DAMAGE)
def test_a_damaged_checkpoint_falls_back_loudly_and_never_to_zero(tmp_path, capsys, symptom):
    run = Run(tmp_path, keep=2)
    run.save(1)
    run.save(2)
    DAMAGE[symptom](tmp_path / "step-00000002")
    assert run.restore() == 1
    warning = capsys.readouterr().err
    assert "step-00000002" in warning and symptom in warning and "back to step 1" in warning
    run.save(2)
    assert "step-00000001" in names(tmp_path), "a damaged one does not count as kept"
    assert Run(tmp_path).restore() == 2
    for name in "step-00000001", "step-00000002.1":
        DAMAGE[symptom](tmp_path / name)
    assert symptom in error_of(Run(tmp_path).restore)


def _damage_one_file(directory):
    run = Run(directory, keep=2)
    run.save(1)
    run.save(2)
    for step in 2, 1:
        tc.rank_zero_only(flip_a_bit)(directory / f"step-0000000{step}" / "__1_0.distcp")
        tc.barrier()
        yield run.restore() if step == 2 else error_of(run.restore)


def test_all_ranks_fall_back_together(tmp_path):
    for step, message in on_ranks(2, lambda: list(_damage_one_file(tmp_path))):
        assert step == 1 and "__1_0.distcp" in message


def _restore_error(directory):
    return error_of(Run(directory).restore)


def test_a_newer_format_is_refused_and_not_skipped_or_removed(tmp_path):
    run = Run(tmp_path, keep=2)
    run.save(1)
    run.save(2)
    edit_manifest(tmp_path / "step-00000002", version=99, files="changed")
    for message in [*on_ranks(2, _restore_error, tmp_path), error_of(run.save, 3)]:
        assert "version 99" in message and "Upgrade" in message
    assert len(names(tmp_path)) == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_foreign_checkpoints_and_wrong_paths_do_not_restart_silently(tmp_path, capsys):
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path / "a" / "latest")
    (tmp_path / "b" / "checkpoint-500").mkdir(parents=True)
    Run(tmp_path / "c").save(1)
    (tmp_path / "last.pt").touch()
    expected = {
        "a": "latest",
        "a/latest": "did not write",
        "b": "checkpoint-500",
        "c/step-00000001": "single checkpoint",
        "last.pt": "is a file",
    }
    for path, word in expected.items():
        assert word in _restore_error(tmp_path / path)
    assert Run(tmp_path).checkpointer.restore() == 0
    assert "last.pt will not be loaded" in capsys.readouterr().err
    assert Run(tmp_path / "new").checkpointer.restore() == 0
    assert not capsys.readouterr().err


def _misfits(directory):
    def restore(net, make=torch.optim.Adam, part="", name="model"):
        model = tc.wrap_model(net, strategy="fsdp")
        before = tc.full_state_dict(model)
        optimizer = make(net.get_submodule(part).parameters())
        message = error_of(tc.Checkpointer(directory, **{name: model}, optimizer=optimizer).restore)
        assert_same(tc.full_state_dict(model), before, 0)
        return message

    renamed = make_net(1)
    renamed.top = renamed.head
    del renamed.head
    return {
        "stem.weight is [7, 5] there and [8, 5] here": restore(make_net(1, width=8)),
        "lacks top.bias, top.weight; only it has head.bias, head.weight": restore(renamed),
        "Adam there and SGD here": restore(make_net(1), torch.optim.SGD),
        "model.stem.bias in group 0": restore(make_net(1), part="blocks"),
        "but not net": restore(make_net(1), name="net"),
    }


def test_what_does_not_fit_is_named_on_every_rank_and_nothing_is_loaded(tmp_path):
    net = make_net()
    tc.Checkpointer(tmp_path, model=net, optimizer=torch.optim.Adam(net.parameters())).save(1)
    for messages in on_ranks(2, _misfits, tmp_path):
        for words, message in messages.items():
            assert words in message


def _unshared(directory):
    from torchcrew.checkpoint import directory as folders

    folders.LAG_SECONDS = 0.1
    empty = Run(directory / f"empty{tc.get_rank()}")
    used = Run(directory / f"used{tc.get_rank()}")
    differing = error_of(Run(directory).save, tc.get_rank())
    return [error_of(empty.restore), error_of(empty.save, 1), error_of(used.restore)], differing


def test_an_unshared_directory_and_differing_steps_are_named_on_every_rank(tmp_path):
    Run(tmp_path / "used0").save(1)
    for messages, differing in on_ranks(2, _unshared, tmp_path):
        assert all("rank 1" in message and "hosts share" in message for message in messages)
        assert "save(0)" in differing and "save(1)" in differing
    assert names(tmp_path / "empty0") == []


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_index_that_holds_code_is_refused_without_running_it(tmp_path):
    Run(tmp_path).save(1)
    folder, content = tmp_path / "step-00000001", pickle.dumps(MakesFolder(tmp_path / "ran"))
    (folder / ".metadata").write_bytes(content)
    files = json.loads((folder / "manifest.json").read_text())["files"]
    files[".metadata"] = {"size": len(content), "crc32": zlib.crc32(content)}
    edit_manifest(folder, files=files)
    assert "mkdir" in _restore_error(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_value_that_needs_code_to_restore_is_refused_when_saving(tmp_path):
    box = Box({"settings": [argparse.Namespace(lr=1)]})
    checkpointer = tc.Checkpointer(tmp_path, box=box)
    assert "box.settings.0 is a Namespace" in error_of(checkpointer.save, 1)
    with torch.serialization.safe_globals([argparse.Namespace]):
        checkpointer.save(1)
        box.state = None
        checkpointer.restore()
    assert box.state["settings"][0].lr == 1
    assert "add_safe_globals" in error_of(checkpointer.restore)


def test_bad_arguments_are_named(tmp_path):
    model = nn.Linear(1, 1)
    good = tc.Checkpointer(tmp_path, a=model, b=model)
    messages = {
        "nothing to save": error_of(tc.Checkpointer, tmp_path),
        "keep=0": error_of(tc.Checkpointer, tmp_path, keep=0, model=model),
        "OrderedDict": error_of(tc.Checkpointer, tmp_path, model=model.state_dict()),
        "shard": error_of(tc.Checkpointer, tmp_path, loader=DataLoader([1])),
        "s3://": error_of(tc.Checkpointer, "s3://bucket", model=model),
        "step=-1": error_of(good.save, -1),
        "step=1.5": error_of(good.save, 1.5),
        ".safetensors": error_of(good.export, tmp_path / "model.onnx"),
        "has a, b": error_of(good.export, tmp_path / "model.pt"),
    }
    for words, message in messages.items():
        assert words in message
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (torch.serialization, "_get_layout"),
        (dcp.filesystem, "_StorageInfo"),
        (dcp.metadata, "_MEM_FORMAT_ENCODING"),
    ],
)
def test_a_torch_without_the_indexs_records_is_refused(tmp_path, module, name):
    run = Run(tmp_path)
    run.save(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(module, name)
        features.lacking.cache_clear()
        errors = error_of(run.restore), error_of(lambda: run.save(2))
    features.lacking.cache_clear()
    assert all(name in error and "upgrade torchcrew" in error for error in errors)
    assert (names(tmp_path), run.restore()) == (["step-00000001"], 1)
