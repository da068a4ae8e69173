"""breakpoint() in a rank, as a user at a real terminal meets it."""

import json
import signal
import sys
import time

import pexpect
import pytest

from tests.support.commands import TORCHCREW, wait_for

ONE_PAUSES = """
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
if rank == 1:
    breakpoint()
dist.barrier()
print("finished", rank)
"""
ALL_PAUSE = """
import os

def step(rank):
    odd = rank % 2
    breakpoint()
    print("finished", rank, odd)

step(int(os.environ["RANK"]))
"""
ONE_RAISES = """
import json, torch.distributed as dist

def parse(text):
    return json.loads(text)

dist.init_process_group("gloo")
parse("1" if dist.get_rank() == 0 else "{oops")
dist.barrier()
"""
HOME = "(torchcrew) "
STOPS_EARLY = sys.version_info >= (3, 13)  # pdb stops at breakpoint(), not at the line after it.
PLACE = f"train.py:{6 - STOPS_EARLY} in step"


def pdb(rank):
    return f"[rank {rank}] (Pdb) "


class Terminal:
    def __init__(self, place, argv):
        program, *words = map(str, argv)
        self.child = pexpect.spawn(
            program, words, cwd=place.folder, env=place.environment(), encoding="utf-8", timeout=60
        )

    def until(self, text):
        """What is shown before this text."""
        self.child.expect_exact(text)
        return self.child.before.replace("\r\n", "\n")

    def ask(self, line, prompt):
        """The answer, up to the next prompt."""
        self.child.sendline(line)
        self.until(f"{line}\r\n")
        return self.until(prompt)

    def end(self):
        """The exit status, and the rest of the output."""
        rest = self.until(pexpect.EOF)
        return self.child.wait(), rest


@pytest.fixture
def terminal():
    opened = []

    def open_terminal(place, *words, program=TORCHCREW):
        opened.append(Terminal(place, [*program, *words]))
        return opened[-1]

    yield open_terminal
    for each in opened:
        each.child.close(force=True)


def paused(place):
    return json.loads(place.run("status", "--json").stdout)["paused"]


def start_paused(place, source, *options, ranks=(1,)):
    place.write("train.py", source)
    run = place.start("run", *options, "train.py")
    run.expect("To attach, run: torchcrew debug")
    wait_for(lambda: paused(place) == list(ranks), "the ranks to pause")
    return run


def test_a_filtered_rank_prompts_in_the_launchs_terminal_and_quit_ends_the_run(work, terminal):
    work.write("train.py", ONE_PAUSES)
    launch = terminal(work, "launch", "-n", 2, "--local-ranks-filter", 0, "train.py")
    assert "Rank 1 reached a breakpoint" in launch.until(pdb(1))
    assert launch.ask("p rank", pdb(1)) == "1\n"
    # A launch is reached from another terminal as well.
    assert "(Pdb) 2\n" in work.run("debug", input="attach 1\np rank + 1\n").stdout
    launch.child.sendline("q")
    status, rest = launch.end()
    assert (status, "finished" in rest) == (130, False)
    assert "the run was ended from the debugger" in rest
    work.assert_nothing_is_left()


def test_it_is_real_pdb_with_only_the_scripts_frames(warm, terminal):
    warm.write(
        "train.py",
        """
        import time

        def double(value):
            return 2 * value

        time.sleep(0.5)  # The stall watch looks at this frame meanwhile.
        breakpoint()
        total = double(2)
        for step in range(3):
            total += step
        print("total", total)
        """,
    )
    run = terminal(warm, "run", "-n", 1, "--stall-after", 0.2, "train.py")
    assert "Unknown" not in run.until(pdb(0))
    if STOPS_EARLY:
        run.ask("next", pdb(0))
    assert run.ask("step", pdb(0)).startswith("--Call--\n")
    frames = [line for line in run.ask("where", pdb(0)).splitlines() if line[:2] != "->"]
    assert [line.rpartition("/")[2] for line in frames] == [
        "train.py(8)<module>()",
        "train.py(3)double()",
    ]
    assert "NameError" in run.ask("p absent", pdb(0))
    run.ask("break 10, step == 2", pdb(0))
    assert "reached a breakpoint" in run.ask("continue", pdb(0))
    assert run.ask("print(total, step, end='')", pdb(0)) == "5 2\n"
    run.ask("!total = 100", pdb(0))
    run.ask("next", pdb(0))
    run.ask("next", pdb(0))
    assert "total 102" in run.ask("next", pdb(0))
    run.child.sendline("next")  # Off the end of the script.
    assert run.end()[0] == 0


def test_ranks_that_pause_together_are_visited_in_turn(warm, terminal):
    warm.write("train.py", ALL_PAUSE)
    run = terminal(warm, "run", "train.py")
    wait_for(lambda: paused(warm) == [0, 1], "both ranks")
    run.until("(Pdb) ")
    run.child.sendline("attach 0")
    run.until(f"Rank 0 is at {PLACE}")
    run.child.sendline("continue")
    run.until(pdb(1))
    assert paused(warm) == [1]
    run.child.sendline("continue")
    status, rest = run.end()
    assert (status, "finished 1 1" in rest) == (0, True)


def test_another_terminal_lists_attaches_casts_and_continues(warm, terminal):
    run = start_paused(warm, ALL_PAUSE, "-n", 3, ranks=(0, 1, 2))
    assert f"reached a breakpoint at {PLACE}" in run.err
    assert "paused: ranks 0-2; attach with torchcrew debug" in warm.run("status").stdout
    debug = terminal(warm, "debug")
    listing = f"Ranks 0-2 are paused at {PLACE}\n"
    assert debug.until(HOME).startswith(listing)
    assert debug.ask("list", HOME) == listing
    assert debug.ask("cast all p odd", HOME) == "Ranks 0, 2:\n  0\nRank 1:\n  1\n"
    assert debug.ask("cast 0,2-5 p rank", HOME) == "Rank 0:\n  0\nRank 2:\n  2\n"
    assert debug.ask("attach 7", HOME) == "No such rank is paused.\n" + listing
    assert "one rank at a time" in debug.ask("attach 0-1", HOME)
    for mistake in ("attach", "attach x", "cast 0", "cast p rank", "p rank", "help"):
        assert "cast RANKS COMMAND" in debug.ask(mistake, HOME)
    debug.ask("attach 2", pdb(2))
    debug.ask("odd = 'changed'", pdb(2))
    assert debug.ask("detach", HOME) == ""
    debug.child.sendline("continue")
    assert debug.end() == (0, f"continue\n{HOME}\nThe run has ended.\n")
    assert run.wait() == 0
    assert sorted(run.out.splitlines()) == ["finished 0 0", "finished 1 1", "finished 2 changed"]


def test_a_debugger_that_leaves_or_dies_leaves_the_rank_paused(warm, terminal):
    run = start_paused(warm, ONE_PAUSES)
    for leave in ("sendeof", "sendintr", "kill"):
        debug = terminal(warm, "debug")
        debug.until(HOME)
        debug.ask("attach 1", pdb(1))
        debug.ask("rank += 1", pdb(1))
        getattr(debug.child, leave)(*[signal.SIGKILL] * (leave == "kill"))
        rest = debug.end()[1]
        assert leave != "sendeof" or "Rank 1 stays paused" in rest
        assert paused(warm) == [1]
    # The end of piped input is no empty line, which would repeat the command.
    assert warm.run("debug", input="attach 1\np rank\n").stdout.count("(Pdb) 4\n") == 1
    warm.run("debug", input="continue")
    assert (run.wait(), sorted(run.out.splitlines())) == (0, ["finished 0", "finished 4"])


@pytest.mark.parametrize("command", ["quit", "cast all q"])
def test_quit_from_another_terminal_ends_the_run_and_keeps_the_job(warm, command):
    run = start_paused(warm, ONE_PAUSES)
    warm.run("debug", input=command)
    assert (run.wait(), run.out) == (130, "")
    assert "ready" in warm.run("status").stdout
    assert "no run of yours is live" in warm.run("debug", status=1).stderr


def test_after_ctrl_d_the_launchs_prompt_returns_at_the_next_breakpoint(warm, terminal):
    warm.write("train.py", "for step in range(2):\n    breakpoint()\n    pass")
    run = terminal(warm, "run", "-n", 1, "train.py")
    run.until(pdb(0))
    run.child.sendeof()
    run.until("Rank 0 stays paused. To attach again, run: torchcrew debug")
    warm.run("debug", input="continue")
    run.until(pdb(0))
    assert run.ask("p step", pdb(0)) == "1\n"


def test_ctrl_c_at_the_prompt_ends_the_run(warm, terminal):
    warm.write("train.py", ONE_PAUSES)
    run = terminal(warm, "run", "train.py")
    run.until(pdb(1))
    run.child.sendintr()
    status, rest = run.end()
    assert (status, "Root cause" in rest) == (130, False)


def test_a_terminal_that_cannot_show_the_prompt_is_told_how_to_attach(warm, terminal):
    warm.write("train.py", ONE_PAUSES)
    log = warm.write("errors.log", "")
    shell = ["sh", "-c", 'exec "$@" 2>errors.log', "sh", *TORCHCREW]
    run = terminal(warm, "run", "train.py", program=shell)
    wait_for(lambda: "To attach, run: torchcrew debug" in log.read_text(), "the notice")
    warm.run("debug", input="continue\n")
    assert run.end()[0] == 0


def test_while_a_rank_is_paused_nothing_stalls_or_times_out(warm):
    source = """
        import torch, torchcrew as tc

        if tc.get_rank() == 1:
            breakpoint()
        rank = tc.setup(timeout=3)
        model = tc.wrap_model(torch.nn.Linear(2, 2))
        tc.should_stop()
        loss = model(torch.ones(2)).sum()
        for wait in (tc.barrier, tc.should_stop, loss.backward):  # Each has a clock of its own.
            if rank == 1:
                breakpoint()
            wait()
        """
    run = start_paused(warm, source, "--stall-after=2", "--stall-timeout=3")
    for count in (1, 2, 3, 4):
        run.expect("reached a breakpoint", count)
        time.sleep(3.5)
        warm.run("debug", input="continue\n")
    assert (run.wait(), len(run.err.splitlines())) == (0, 4), run.err


def test_a_lifted_timeout_still_ends_a_run_that_hangs_by_itself(warm):
    source = """
        import datetime, time, torch.distributed as dist

        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=3))
        if dist.get_rank() == 1:
            time.sleep(600)
            breakpoint()
        dist.barrier()
        """
    warm.write("train.py", source)
    done = warm.run("run", "--stall-after=0", "train.py", status=124)
    assert "Root cause: rank 1" in done.stderr


def test_a_step_into_a_collective_says_what_it_may_wait_for(warm, terminal):
    run = start_paused(warm, ONE_PAUSES.replace("rank == 1", "True"), ranks=(0, 1))
    debug = terminal(warm, "debug")
    debug.until(HOME)
    if STOPS_EARLY:
        debug.ask("cast all next", HOME)
    assert "Rank 0 is still running" in debug.ask("cast 0 next", HOME)
    debug.child.sendline("cast 1 next")
    wait_for(lambda: paused(warm) == [0, 1], "both to pass the barrier")
    debug.until("Rank 0 answered")
    debug.child.sendline("continue")
    assert run.wait() == 0


def test_post_mortem_opens_in_the_users_code_and_the_report_follows(warm, terminal):
    warm.write("train.py", ONE_RAISES)
    run = terminal(warm, "run", "--post-mortem", "train.py")
    opening = run.until(pdb(1))
    assert "Rank 1 raised JSONDecodeError" in opening.replace("json.decoder.", "")
    assert opening.endswith("train.py(4)parse()\n-> return json.loads(text)\n")
    assert run.ask("p text", pdb(1)) == "'{oops'\n"
    assert "loads()" in run.ask("down", pdb(1))
    run.child.sendline("quit")
    status, rest = run.end()
    assert (status, "Root cause: rank 1" in rest) == (1, True)


def test_post_mortem_without_a_terminal_waits_for_a_debugger(warm):
    run = start_paused(warm, ONE_RAISES, "--post-mortem")
    assert "at train.py:4 in parse" in run.err
    assert "'{oops'" in warm.run("debug", input="cast 1 p text\ncontinue\n").stdout
    assert (run.wait(), "Root cause: rank 1" in run.err) == (1, True)


def test_a_parallelized_function_prompts_in_its_callers_terminal(warm, terminal):
    warm.write(
        "script.py",
        """
        import torchcrew as tc

        @tc.parallelize(job=tc.job_load())
        def train(value):
            if tc.get_rank() == 1:
                breakpoint()
            return tc.all_reduce(value)

        if __name__ == "__main__":
            print("sum", train(1))
        """,
    )
    caller = terminal(warm, "script.py", program=[sys.executable])
    caller.until(pdb(1))
    assert len(caller.ask("where", pdb(1)).splitlines()) == 2
    caller.ask("value = 10", pdb(1))
    caller.child.sendline("c")
    assert caller.end() == (0, "c\nsum 11\n")


def test_timeouts_are_lifted_only_for_a_parallelized_function_that_may_pause(warm):
    template = """
        import torch.distributed as dist
        from torchcrew.torch_private.groups import timeout_of

        def {}():
            if dist.get_rank() > 1:
                {}
            return timeout_of(dist.group.WORLD) > 1800
        """
    warm.write("pausing.py", template.format("imported", "breakpoint()"))
    warm.write("steady.py", template.format("plain", "pass"))
    source = (
        "import torchcrew as tc\n"
        "on_job = tc.parallelize(job=tc.job_load())\n"
        "from pausing import imported\n"
        "from steady import plain\n"
        "for function in (imported, plain, lambda: plain() if plain else breakpoint()):\n"
        "    print(on_job(function)())"
    )
    assert warm.execute([sys.executable, "-c", source]).stdout == "True\nFalse\nTrue\n"


def test_breakpoints_are_skipped_when_turned_off_and_in_loader_workers(warm):
    warm.write(
        "train.py",
        """
        import os, torch

        def collate(batch):
            breakpoint()
            return batch

        torch.multiprocessing.set_start_method("fork")
        print(*torch.utils.data.DataLoader([7], num_workers=1, collate_fn=collate))
        os.environ["PYTHONBREAKPOINT"] = "0"
        breakpoint()
        """,
    )
    done = warm.run("run", "-n", 1, "train.py")
    assert (done.stdout, "set num_workers=0" in done.stderr) == ("[7]\n", True)


def test_among_several_runs_one_is_chosen_by_name_or_from_a_menu(work, terminal):
    runs = {}
    for name in ("first", "second"):
        work.write(f"{name}.py", f"name = {name!r}\nbreakpoint()\npass")
        runs[name] = work.start("launch", "--no-fork", "-n", 1, f"{name}.py")
    for run in runs.values():
        run.expect("torchcrew debug")
    heading, *rows = work.run("debug", status=2).stderr.splitlines()
    assert "several runs are live" in heading
    assert "does not name one live run" in work.run("debug", "zzz", status=2).stderr
    name, *_, script = rows[1].split()
    chosen = repr(script.removesuffix(".py"))
    assert chosen in work.run("debug", name, input="cast 0 p name").stdout
    debug = terminal(work, "debug")
    debug.until("Which run? ")
    debug.ask("2", HOME)
    assert chosen in debug.ask("cast 0 p name", HOME)


def test_among_several_runs_the_paused_one_needs_no_name(work):
    work.write("busy.py", "import time; print('busy'); time.sleep(600)")
    work.write("paused.py", "name = 'paused'\nbreakpoint()\npass")
    work.start("launch", "--no-fork", "busy.py").expect("busy")
    work.start("launch", "--no-fork", "paused.py").expect("torchcrew debug")
    assert "'paused'" in work.run("debug", input="cast 0 p name").stdout
