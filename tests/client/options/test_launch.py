"""A launch's options mean the same after submit or serve has stored them."""

import json
import os
import re
import shlex
from dataclasses import FrozenInstanceError

import pytest
from msgspec.structs import asdict

from torchcrew.cli.main import main
from torchcrew.client.jobs import job
from torchcrew.client.options import plan
from torchcrew.client.options.command import parse_command
from torchcrew.client.options.launch import (
    LaunchOptions,
    launch_options,
    launch_parser,
    parse_launch,
)

# Every option that a served job can have, in several spellings.
EVERYTHING = (
    "-n4 --nproc_per_node 4 --nnodes 1:1 --iface lo --prefix --preload json --preload=csv,re "
    "--no-fork --stall-after 0.5 --stall-timeout 1e3 --post-mortem --standalone --run-path "
    "--max-restarts 0 --shutdown-timeout 7 --signals-to-handle SIGTERM,SIGUSR1 --log-dir /dev/null "
    "-r 0:1,1:3 -t 2 --local-ranks-filter 0,2 --local-addr 127.0.0.1 --master-port 2345 --role '' "
    "--virtual-local-rank --rdzv-id=-a=b train.py --job 'two words' -n 3"
)
LAUNCHES = [EVERYTHING, "--no-fork torchrun --nproc-per-node 2 -m train --dry-run", "-- -x.py -y"]


def parsed(words):
    return launch_options(vars(parse_launch(launch_parser("launch"), words)))


def planned(words):
    """What `torchcrew launch WORDS` would tell its hub."""
    options, cwd = parsed(words).with_variables(os.environ), os.getcwd()
    command = parse_command(options, cwd, os.environ, print)
    spec = plan.run_spec(options, command, cwd, os.environ)
    return comparable(options, spec)


def comparable(options, spec):
    return {**asdict(spec), "run_id": options.rdzv_id, "signals": options.signals_to_handle}


@pytest.fixture
def project(work, monkeypatch):
    work.write("train.py", "")
    monkeypatch.chdir(work.folder)
    monkeypatch.setattr(os, "environ", work.environment({"PET_MAX_RESTARTS": 3}))
    return work


@pytest.mark.parametrize("launch", LAUNCHES[:2])
def test_submit_gives_the_same_plan_as_launch(project, capsys, launch):
    words = shlex.split(launch)
    assert main(["submit", "--scheduler=slurm", "--dry-run", *words]) == 0
    (queued,) = re.findall(r"-m torchcrew launch (.*?) <", capsys.readouterr().out)
    assert planned(shlex.split(queued)) == planned(words)


@pytest.mark.parametrize("launch", LAUNCHES[:2])
def test_serve_gives_the_same_plan_as_launch(project, launch):
    words = shlex.split(launch.replace("--preload json --preload=csv,re", ""))
    project.run("serve", *words, env={"PET_MAX_RESTARTS": 9, "PET_TEE": 3})
    stored = json.loads((project.folder / ".torchcrew/job.json").read_text())["argv"]
    assert parsed(stored) == parsed(words)
    assert comparable(*job.plan_run(job.load(None), LaunchOptions(), {})) == planned(words)


@pytest.mark.parametrize("launch", LAUNCHES)
def test_options_survive_being_written_as_words(launch):
    options = parsed(shlex.split(launch))
    assert parsed(options.argv()) == options


def test_options_are_frozen_values():
    options = parsed(shlex.split(EVERYTHING))
    assert (options.n, options.node_count, options.stall_timeout) == (4, 1, 1000.0)
    assert (options.preload, options.redirects) == (("json", "csv", "re"), {0: 1, 1: 3})
    assert options.command == ("train.py", "--job", "two words", "-n", "3")
    assert "--shutdown-timeout=7" in options.flags()  # torchrun would refuse 7.0.
    with pytest.raises(FrozenInstanceError):
        options.n = 2
