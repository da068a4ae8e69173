"""Launchers with no id: what tells two runs apart, and what may differ between one run's hosts."""

import pytest

from torchcrew.client.script.traits import traits
from torchcrew.protocol.spec import EDITABLE, Command

PROJECT = {
    "train.py": """
import os  # Start it with job.sh, or with old.yaml, which reads RACK.
from dotenv import load_dotenv
def main(config_path="conf"):
    if os.environ["LR"]:
        from lib import model
    print(os.environ["HOME"], os.environ["NODE_RANK"], os.environ["HF_TOKEN"], "metrics.json")
    print("SCRATCH", "WANDB_NAME", "POD_UID", "AWS_BATCH_JOB_NODE_INDEX", "hparams.yaml", "job.sh")
""",
    "lib/__init__.py": "",
    "lib/model.py": "from . import sizes",
    "lib/sizes.py": "names = 'DEPTH', 'APP_', 'RECIPE'",
    "conf/model/small.yaml": "seed: ${oc.env:SEED}\nbase: base.toml",
    "base.toml": "a = 1",
    ".env": "WIDTH=1",
    "run.json": "{}",
    "recipe.txt": "a",
    "metrics.json": "{}",
    "job.sh": "launch --node-rank 0",
    "old.yaml": "a: 1",
    "hparams.yaml": "began: 1",
}
ENV = {"LR": "1", "SEED": "0", "APP_SIZE": "1", "RECIPE": "recipe.txt", "HF_TOKEN": "hf_one"}
ARGS = "--from={folder}/run.json --node_rank {node} --lora-rank 4"


def differences(tmp_path, files=(), env=(), args=ARGS, kind="script", target="train.py"):
    """Between two hosts with a folder each, of which the second has these changes."""
    both = []
    for node, (own_files, own_env, own_args) in enumerate([((), (), ARGS), (files, env, args)]):
        folder = tmp_path / f"host{node}"
        for name, text in (PROJECT | dict(own_files)).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        command = Command(kind, target, tuple(own_args.format(folder=folder, node=node).split()))
        variables = ENV | {"HOME": str(folder), "NODE_RANK": str(node)} | dict(own_env)
        both.append(traits(command, str(folder), variables, numbered=True))
    return [what for what, digest in both[0].items() if both[1].get(what, digest) != digest]


@pytest.mark.parametrize("command", [{}, {"kind": "module", "target": "train"}])
@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"args": ARGS.replace("4", "8")}, "command"),
        ({"env": {"LR": "2"}}, "value of LR"),
        ({"env": {"SEED": "1"}}, "value of SEED"),
        ({"env": {"APP_SIZE": "2"}}, "value of APP_SIZE"),
        ({"env": {"DEPTH": "2"}}, "choice of the variables that its script names"),
        ({"files": {"lib/sizes.py": PROJECT["lib/sizes.py"] + ", 2"}}, "version of the code"),
        ({"files": {"base.toml": "a = 2"}}, "version of base.toml"),
        ({"files": {".env": "WIDTH=2"}}, "version of .env"),
        ({"files": {"run.json": "[]"}}, "text in ./run.json"),
        ({"files": {"recipe.txt": "b"}}, "text in recipe.txt"),
    ],
)
def test_the_runs_of_a_sweep_differ(tmp_path, command, change, what):
    assert differences(tmp_path, **change, **command) == [what]


def test_the_hosts_of_one_run_do_not(tmp_path):
    env = {"HF_TOKEN": "hf_two", "RACK": "b", "HOSTNAME": "b", "CUDA_VISIBLE_DEVICES": "1"}
    env |= {"SCRATCH": "/b", "WANDB_NAME": "b", "POD_UID": "b", "AWS_BATCH_JOB_NODE_INDEX": "1"}
    files = {"metrics.json": "[1]", "job.sh": "launch --node-rank 1", "old.yaml": "a: 2"}
    assert differences(tmp_path, files, env) == []


def test_what_the_run_may_have_written_does_not_keep_a_host_from_coming_back(tmp_path):
    (what,) = differences(tmp_path, {"hparams.yaml": "began: 2"})
    assert what.startswith(EDITABLE)
