"""`top` and the report of a straggler, on real runs that go on side by side."""

import json
import re
import socket

import pexpect
import pytest
import torch

from benchmarks.stragglers import SCRIPT
from tests.support.commands import TORCHCREW, Workplace, wait_for
from torchcrew.diagnosis.overview import Overview, RankFigures

HOST = socket.gethostname().partition(".")[0]
CASES = {
    "backward": (3, {"strategy": "ddp", "rank": 2}),
    "load": (2, {"strategy": "shared memory", "rank": 0}),
    "forward": (2, {"strategy": "fsdp", "rank": 1}),
    "moving": (2, {"seed": 1}),
    "evaluation": (2, {"seed": 2}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By kind, a run's workplace and its launch. Half of each run's time is delay."""
    started = {}
    for kind, (ranks, case) in CASES.items():
        place = Workplace(tmp_path_factory.mktemp(kind))
        place.write("train.py", SCRIPT.read_text())
        argument = json.dumps({"kind": kind, "step": 0.1, "delay": 0.1, **case})
        env = {"TORCHCREW_DEVICE": "cpu", "XDG_STATE_HOME": place.folder}
        started[kind] = place, place.start("launch", "-n", ranks, "train.py", argument, env=env)
    yield started
    for place, _ in started.values():
        place.close()


def top(place):
    return json.loads(place.run("top", "--json").stdout)


@pytest.mark.parametrize(
    ("kind", "function"), [("backward", "in_backward"), ("load", "load"), ("forward", "forward")]
)
def test_the_straggler_is_named_unasked_and_by_top(runs, kind, function):
    (place, launch), (ranks, case) = runs[kind], CASES[kind]
    if case["strategy"] == "fsdp" and torch.__version__ < "2.8":
        pytest.skip("this torch's own FSDP does not run on CPU")
    launch.expect(f"time.sleep(case.delay)  # {kind}\n", timeout=150)
    assert re.findall(r"(?m)^Straggler: rank (\d+) on (\S+)", launch.err) == [
        (str(case["rank"]), HOST)
    ]
    shown = top(place)
    straggler, lines = shown["straggler"], SCRIPT.read_text().splitlines()
    assert (straggler["rank"], straggler["file"]) == (case["rank"], "train.py")
    assert straggler["function"] == function and lines[straggler["line"] - 1].endswith(f"# {kind}")
    assert [(each["rank"], each["host"]) for each in shown["ranks"]] == [
        (rank, HOST) for rank in range(ranks)
    ]
    least = min(shown["ranks"], key=lambda each: each["waiting"])
    assert least["rank"] == case["rank"] and 0 < least["steps_per_second"] < 5.5
    assert straggler["share"] == pytest.approx(0.1 * least["steps_per_second"], abs=0.15)
    assert least["memory"] > 50e6 and least["gpu_memory"] is None


def test_moving_delays_are_shown_and_blame_no_one(runs):
    place, launch = runs["moving"]
    launch.expect("training", timeout=150)
    said = "No straggler. Delays that move from rank to rank cost"
    wait_for(lambda: said in place.run("top", "--once").stdout, "the delays to show")
    assert top(place)["straggler"] is None and "Straggler" not in launch.err


def test_evaluations_on_rank_0_get_no_report(runs):
    place, launch = runs["evaluation"]
    runs["backward"][1].expect("Straggler", timeout=150)
    assert top(place)["straggler"] is None and "Straggler" not in launch.err


def test_on_a_terminal_it_goes_on_until_q_or_the_end_of_the_run(runs):
    place, launch = runs["backward"]
    launch.expect("Straggler", timeout=150)
    for by_key in (True, False):
        env = place.environment({"TERM": "xterm"})
        terminal = pexpect.spawn(TORCHCREW[0], [*TORCHCREW[1:], "top"], env=env, timeout=60)
        for _ in range(2):
            terminal.expect("steps/s.*?Straggler: rank 2.*?q quits")
        if by_key:
            terminal.send("q")
        else:
            launch.process.terminate()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
        left_on_screen = terminal.before.decode().rpartition("\x1b[?1049l")[2]
        assert "train.py" in left_on_screen
    assert "The run has ended." in left_on_screen


def test_counting_steps_does_not_break_the_graph_of_a_compiled_optimizer(warm):
    source = """
        import torch
        class Halving(torch.optim.Optimizer):
            def step(self):
                self.param_groups[0]["params"][0].mul_(0.5)
        weight = torch.ones(1)
        step = torch.compile(Halving([weight], {}).step, backend="eager", fullgraph=True)
        step(), step()
        print(weight.item())
        """
    assert warm.run("run", "-n", 1, warm.write("compiled.py", source)).stdout == "0.25\n"


def test_without_a_run_it_says_so(work):
    assert "no run of yours is live" in work.run("top", status=1).stderr


def test_a_run_that_makes_no_step_is_not_called_healthy():
    stuck = [RankFigures(0, HOST, 0.0, waiting=1.0), RankFigures(1, HOST, 0.0, waiting=0.0)]
    assert "torchcrew stacks" in Overview(stuck).lines(40)[-1]
    moving = [RankFigures(rank, HOST, 5.0, waiting=0.1) for rank in range(2)]
    assert Overview(moving).lines(40)[-1] == "No straggler so far."
