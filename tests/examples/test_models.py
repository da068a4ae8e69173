import json
import signal
import subprocess

import matplotlib.image
import pytest

import torchcrew as tc
from tests.examples.running import LAUNCH, command, run, values

pytestmark = pytest.mark.integration


def test_the_transformer_learns_alike_with_fsdp_and_with_tensor_parallelism(tmp_path):
    flags = "--steps 30 --eval-every 30 --width 32 --context 32 --depth 1 --lr 0.02"
    run(tmp_path, LAUNCH, "transformer.py", f"{flags} --out fsdp --batch-size 8")
    run(tmp_path, LAUNCH, "transformer.py", f"{flags} --out tp --batch-size 16 --tp 2")
    losses = values(tmp_path / "fsdp", "train/loss")
    assert values(tmp_path / "fsdp", "val/loss")[-1] < 3.3 < 5 < losses[0]
    assert values(tmp_path / "tp", "train/loss") == pytest.approx(losses, rel=0.01)


def test_the_transformer_goes_on_after_a_ctrl_c(tmp_path):
    flags = "--steps 60 --eval-every 5 --width 32 --context 32 --depth 1 --tp 2"
    words = command(LAUNCH, "transformer.py", flags)
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGINT)
        launcher.communicate()
    assert launcher.returncode == 130
    run(tmp_path, LAUNCH, "transformer.py", flags)
    resumed = tc.History.load(tmp_path / "runs/transformer")
    assert list(resumed["train/loss"]) == list(range(1, 61))
    assert len(json.loads((tmp_path / "runs/transformer/run.json").read_text())["attempts"]) == 2


def test_the_vision_transformer_learns(tmp_path):
    run(tmp_path, LAUNCH, "vit.py", "--epochs 5 --depth 1 --patch 4")
    assert values(tmp_path / "runs/vit", "val/accuracy")[-1] > 0.8


def test_the_diffusion_model_draws_the_digits_that_it_is_asked_for(tmp_path):
    run(tmp_path, LAUNCH, "diffusion.py", "--epochs 15 --width 128 --depth 2")
    assert values(tmp_path / "runs/diffusion", "samples/right_digit")[-1] > 0.5  # Chance is 0.1.
    grid = matplotlib.image.imread(tmp_path / "runs/diffusion/samples.png")
    assert grid.shape[:2] == (500, 800) and grid[..., 0].std() > 0.1


def test_fine_tuning_lowers_the_held_out_loss_and_saves_the_model(tmp_path):
    flags = "--steps 4 --layers 1 --context 32 --batch-size 2 --eval-windows 8"
    run(tmp_path, LAUNCH, "finetune.py", flags)
    before, after = values(tmp_path / "runs/finetune", "val/loss")
    assert after < before - 0.05
    from transformers import GPT2LMHeadModel

    folder = tmp_path / "runs/finetune/model"
    model, loading = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and model.transformer.wte.weight.shape == (50257, 768)
