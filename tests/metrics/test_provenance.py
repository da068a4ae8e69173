import argparse
import dataclasses
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torchcrew as tc
from tests.metrics.reading import contents, strict_json
from torchcrew.errors import UsageError


def attempt(directory, config):
    tc.History(directory, config=config).finalize()
    return strict_json((directory / "run.json").read_text())["attempts"][0]


def test_no_secret_reaches_any_file(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "UNHEARD_OF", "NCCL_AUTH_TOKEN", "TORCHCREW_JOB", "WANDB_API_KEY"):
        monkeypatch.setenv(name, f"s3cr3t-of-{name}")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    words = "t.py --lr 0.1 --hf-token s3cr3t --password=s3cr3t db.apiKey=s3cr3t --max-tokens 5"
    monkeypatch.setattr(sys, "argv", words.split())
    config = {
        "hub": {"accessToken": "s3cr3t", "AWS_SECRET_ACCESS_KEY": "s3cr3t"},
        "data": ["https://me:s3cr3t@example.org/x?page=2&sig=s3cr3t&token=s3cr3t"],
        "remark": "copied from s3cr3t-of-HF_TOKEN, or hf_s3cr3t" + "x" * 30,
    }
    found = attempt(tmp_path, config)
    assert not [name for name, data in contents(tmp_path).items() if b"s3cr3t" in data]
    assert found["environment"]["variables"]["NCCL_DEBUG"] == "INFO"
    assert found["environment"]["torch"] == torch.__version__
    assert " ".join(found["environment"]["command"]) == words.replace("s3cr3t", "[hidden]")
    assert "example.org/x?page=2" in found["config"]["data"][0]


def test_settings_that_only_sound_secret_are_kept(tmp_path):
    config = {
        "tokenizer": "gpt2",
        "max_tokens": 9,
        "pad_token": "<p>",
        "author": "A",
        "key_size": 8,
    }
    assert attempt(tmp_path, argparse.Namespace(**config))["config"] == config


def test_any_setting_becomes_valid_json(tmp_path):
    @dataclasses.dataclass
    class Config:
        values: tuple

    loop = []
    loop.append(loop)
    values = (Path("a"), math.inf, np.float32(2), torch.tensor(3), torch.bfloat16, {1: None}, loop)
    expected = ["a", "Infinity", 2, 3, "torch.bfloat16", {"1": None}, ["..."]]
    assert attempt(tmp_path, Config(values))["config"] == {"values": expected}


def test_a_config_that_has_no_names_is_refused():
    with pytest.raises(UsageError, match=r"config must be a mapping.*not a list"):
        tc.History(config=[1])
