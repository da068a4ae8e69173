"""A served job on this host: its life, and how fresh each run is."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import torchcrew as tc
from tests.support.commands import Workplace, wait_for

CREATOR = """
import torchcrew as tc
tc.serve(["torchrun", "--nproc-per-node=2", "--standalone", "train.py", "--lr", "3"])
"""
SLEEP = "import time\nprint('asleep')\ntime.sleep(600)\n"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with a job whose creator has exited."""
    place = Workplace(tmp_path_factory.mktemp("project"))
    place.write("train.py", "")
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(place):
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        done = place.execute([sys.executable, "-c", CREATOR])
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
        yield place


@pytest.fixture
def job(project, monkeypatch):
    """The project's job, loaded by this process, whose environment suits its template."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(os, "environ", project.environment())
    yield tc.job_load()
    if project.end_commands():
        wait_for(lambda: tc.job_load().status().state == "ready", "the job to be free")


def named(place, name):
    if sys.platform != "linux":
        pytest.skip("only Linux names processes")
    (process,) = [each for each in place.processes() if each.name() == f"torchcrew-{name}"]
    return process


def test_another_process_runs_the_served_command(project, job, capfd):
    project.write(
        "train.py",
        """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print(total.item(), *sys.argv)
        """,
    )
    before = job.status()
    result = job.run_spmd()
    assert capfd.readouterr() == ("3 train.py --lr 3\n" * 2, "")
    assert (result.world_size, result.hosts, result.restarts) == (2, before.hosts, 0)
    after = job.status()
    assert (after.state, after.runs, after.last_status) == ("ready", before.runs + 1, 0)
    assert job.sync() == 0


def test_quick_edits_of_the_same_size_take_effect(project, job, capfd):
    for number in range(6):
        project.write("settings.py", f"VALUE = {number}")
        os.utime("settings.py", (1e9, 1e9))  # As if all the edits fell within one second.
        project.write(f"new{number}.py", "")
        project.write("train.py", f"import settings, new{number}\nprint({number}, settings.VALUE)")
        job.run_spmd()
        assert capfd.readouterr().out == f"{number} {number}\n" * 2
    assert list(project.folder.glob("__pycache__/settings.*"))


def test_a_run_has_the_callers_present_environment_and_nothing_of_the_last(project, job, capfd):
    project.write(
        "train.py",
        """
        import os, torch
        print(*map(os.environ.get, ("COLOUR", "SIZE", "LEFT")), torch.get_default_dtype())
        os.environ["LEFT"] = "over"
        torch.set_default_dtype(torch.float64)
        """,
    )
    template = named(project, "tmpl")
    os.environ["COLOUR"] = "red"
    job.run_spmd(env={"SIZE": 3})
    assert capfd.readouterr().out == "red 3 None torch.float32\n" * 2
    del os.environ["COLOUR"]
    job.run_spmd(env={"TERM": "another"})
    assert capfd.readouterr().out == "None None None torch.float32\n" * 2
    assert named(project, "tmpl") == template


def test_another_command_runs_where_it_is_given_and_the_jobs_own_where_it_was_served(
    project, job, capfd, tmp_path, monkeypatch
):
    source = "import os\nprint(os.getcwd(), os.environ['WORLD_SIZE'])"
    project.write("train.py", source)
    (tmp_path / "other.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    job.run_spmd()
    assert capfd.readouterr().out == f"{project.folder} 2\n" * 2
    job.run_spmd([Path("other.py")])
    assert capfd.readouterr().out == f"{tmp_path} 2\n" * 2
    assert job.run_spmd(["torchrun", "--nproc_per_node", 3, "other.py"]).world_size == 3


def test_a_failed_run_raises_its_report_and_leaves_the_job_ready(project, job):
    project.write("train.py", "import os, sys\nsys.exit(5 * int(os.environ['RANK']))")
    with pytest.raises(tc.RunFailed, match=r"^Root cause: rank 1 on ") as caught:
        job.run_spmd()
    failure = caught.value
    assert (failure.rank, failure.host, failure.exit_code) == (1, job.status().hosts[0], 5)
    assert (job.status().state, job.status().last_status) == ("ready", 5)
    project.write("train.py", "def broken(:")
    with pytest.raises(tc.TorchcrewError, match=r"train\.py cannot run: SyntaxError"):
        job.run_spmd()
    with pytest.raises(tc.TorchcrewError, match="must be a list of words"):
        job.run_spmd("train.py --lr 3")
    project.write("train.py", "")
    for env in ({"A=B": "1"}, {"A": "\0"}, {"A": None}, {1: "1"}, ["A=1"]):
        with pytest.raises(tc.TorchcrewError, match=r"^env"):
            job.run_spmd(env=env)
    job.run_spmd()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_the_job_ready_at_once(project, job, number):
    project.write("sleep.py", SLEEP)
    project.write("train.py", "")
    run = project.start("run", "sleep.py")
    run.expect("asleep", 2)
    ranks = named(project, "tmpl").children()
    run.process.send_signal(number)
    assert run.wait() == (-number if number == signal.SIGKILL else 128 + number)
    job.run_spmd()
    assert not any(rank.is_running() for rank in ranks)


def test_a_second_run_is_refused_while_status_and_logs_show_the_first(project, job):
    project.write(
        "wait.py",
        """
        import os, time
        print("begun")
        while not os.path.exists("go"):
            time.sleep(0.05)
        print("finished")
        """,
    )
    run = project.start("run", "wait.py")
    run.expect("begun", 2)
    assert "the job is busy running wait.py" in project.run("run", status=2).stderr
    with pytest.raises(tc.TorchcrewError, match="busy"):
        tc.parallelize(job=job)(os.getpid)()
    status = json.loads(project.run("status", "--json").stdout)
    assert (status["state"], status["command"], status["world_size"]) == ("running", "wait.py", 2)
    assert "run:    wait.py on 2 ranks" in project.run("status").stdout
    assert project.run("logs").stdout == "begun\n" * 2
    follower = project.start("logs", "--follow")
    follower.expect("begun", 2)
    project.write("go", "")
    assert (run.wait(), follower.wait()) == (0, 0)
    assert run.out == follower.out == "begun\n" * 2 + "finished\n" * 2


def test_logs_hold_the_latest_run_with_its_report(project, job):
    project.write("train.py", "import os\nprint('step')\nassert os.environ['RANK'] == '0', 'bad'")
    run, logs = project.run("run", "--prefix", status=1), project.run("logs")
    assert "[1] step\n" in logs.stdout
    assert (logs.stdout, logs.stderr) == (run.stdout, run.stderr)
    assert "raised AssertionError: bad" in logs.stderr
    assert "last:   exit status 1" in project.run("status").stdout


def test_the_run_command_forwards_stdin_and_has_a_dry_run(project, job):
    project.write("train.py", "import sys\nprint(sys.stdin.read().upper(), end='')")
    assert project.run("run", input="hello\n").stdout == "HELLO\n"
    assert project.run("run", "--dry-run").stdout.endswith("train.py --lr 3\n")
    assert "hosts are fixed" in project.run("run", "--hosts", "a,b", status=2).stderr
    assert "more than the 1 host" in project.run("run", "--nnodes=2", "-n", 2, status=2).stderr
    assert job.status().state == "ready"


def test_progress_bars_show_promptly_and_other_ranks_lines_stay_whole(project, job):
    project.write(
        "train.py",
        """
        import os, sys, time
        if os.environ["RANK"] == "0":
            for step in range(10**6):
                sys.stderr.write("\\r%d" % step)
                time.sleep(0.01)
                if os.path.exists("seen"):
                    break
        else:
            for _ in range(20):
                print("x" * 10_000)
            sys.stdout.buffer.write(b"\\xff\\xfe\\nno newline")
        """,
    )
    run = project.start("run")
    run.expect("\r3")
    project.write("seen", "")
    assert run.wait() == 0
    assert run.out.split("\n") == [*["x" * 10_000] * 20, "\ufffd\ufffd", "no newline"]


def test_a_second_serve_leaves_the_live_job_alone(project, job, tmp_path):
    file = Path(".torchcrew/job.json")
    before, processes = file.read_bytes(), set(project.processes())
    assert "belongs to a job that is ready" in project.run("serve", status=2).stderr
    # The job is found from a terminal that keeps its sockets elsewhere, too.
    elsewhere = {"TORCHCREW_RUNTIME_DIR": project.sockets / "other"}
    assert "a job that is ready" in project.run("serve", env=elsewhere, status=2).stderr
    assert (file.read_bytes(), set(project.processes())) == (before, processes)


@pytest.mark.integration
def test_a_hub_that_does_not_answer_is_not_taken_for_ended(project, job):
    hub = named(project, "hub")
    hub.suspend()
    try:
        assert "a job that is unreachable" in project.run("serve", status=2).stderr
    finally:
        hub.resume()
    assert job.status().state == "ready"


@pytest.mark.integration
def test_memory_and_descriptors_stay_flat_over_200_runs(project, job):
    project.write(
        "train.py",
        """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        print("x" * 10_000)
        dist.barrier()
        assert not os.environ.get("FAIL")
        """,
    )

    def run(times):
        for number in range(times):
            if number % 20:
                job.run_spmd()
            else:
                with pytest.raises(tc.RunFailed):
                    job.run_spmd(env={"FAIL": 1})
        keepers = [named(project, "hub"), named(project, "tmpl"), psutil.Process()]
        wait_for(lambda: len(keepers[0].net_connections("unix")) <= sockets, "the client to leave")
        counts = [(each.num_fds(), each.num_threads()) for each in keepers]
        files = sorted(project.sockets.rglob("*"))
        return [each.memory_info().rss for each in keepers], (counts, files, project.processes())

    sockets = len(named(project, "hub").net_connections("unix"))
    (memory, held), (later_memory, later_held) = run(20), run(200)
    assert later_held == held
    assert max(b - a for a, b in zip(memory, later_memory, strict=True)) < 3e6


def test_a_job_whose_template_was_killed_makes_another(project, job):
    project.write("train.py", "")
    template = named(project, "tmpl")
    template.kill()
    wait_for(lambda: not template.is_running(), "the hub to notice")
    assert job.run_spmd().world_size == 2


def test_stop_ends_a_run_and_leaves_nothing(work):
    work.write("sleep.py", SLEEP)
    assert "torchcrew run --job a/b.json" in work.run("serve", "--job", "a/b.json").stderr
    job = tc.job_load(work.folder / "a/b.json")
    assert "served without a command" in work.run("run", "--job", "a/b.json", status=2).stderr
    run = work.start("run", "--job", "a/b.json", "-n", 2, "sleep.py")
    run.expect("asleep", 2)
    work.run("stop", "--job", "a/b.json")
    assert run.wait() == 128 + signal.SIGTERM
    assert "the job is being stopped" in run.err
    work.assert_nothing_is_left()
    assert os.listdir(work.folder / "a") == [".gitignore"]
    assert job.status().state == "ended"
    with pytest.raises(tc.TorchcrewError, match="has ended"):
        job.run_spmd([work.folder / "sleep.py"])
    job.stop()


def test_a_job_that_has_ended_says_why_and_gives_way_to_the_next(work):
    # Without fork, nothing imports torch.
    work.run("serve", "--no-fork", "--idle-timeout", 3)
    work.assert_nothing_is_left(timeout=30)
    for command in (["run", "true"], ["logs"]):
        assert "has ended because it was idle for 3 s" in work.run(*command, status=1).stderr
    assert "state:  ended" in work.run("status", status=1).stdout
    with pytest.raises(tc.TorchcrewError, match="start another with torchcrew serve"):
        tc.job_load(work.folder / ".torchcrew/job.json")

    work.run("serve", "--no-fork")
    named(work, "hub").kill()
    work.assert_nothing_is_left(timeout=30)
    assert "has ended" in work.run("run", "true", status=1).stderr
    work.run("stop")
    assert os.listdir(work.folder / ".torchcrew") == [".gitignore"]


def test_of_two_serves_at_once_one_wins(work):
    serves = [work.start("serve", "--no-fork") for _ in range(2)]
    assert sorted(each.wait() for each in serves) == [0, 2]
    work.run("stop")
    work.assert_nothing_is_left()


def test_a_with_block_stops_its_job(work):
    source = "import torchcrew as tc\nwith tc.serve(['--no-fork', 'false']) as job: job.run_spmd()"
    assert "RunFailed" in work.execute([sys.executable, "-c", source]).stderr
    work.assert_nothing_is_left()


@pytest.mark.linux
def test_a_serve_that_is_interrupted_or_fails_leaves_nothing(work):
    serve = work.start("serve")
    wait_for(lambda: len(work.processes()) >= 3, "the template")
    wait_for(lambda: "tmpl" in "".join(each.name() for each in work.processes()), "its name")
    serve.process.send_signal(signal.SIGINT)
    assert serve.wait() == 130
    work.assert_nothing_is_left()
    assert "cannot preload absent" in work.run("serve", "--preload", "absent", status=2).stderr
    work.assert_nothing_is_left()
    assert os.listdir(work.folder / ".torchcrew") == [".gitignore"]


@pytest.mark.integration
@pytest.mark.linux
def test_preload_keeps_a_heavy_package_warm(work):
    pytest.importorskip("transformers")
    work.write(
        "script.py",
        """
        import os, sys
        import torchcrew as tc

        def look():
            warm = "tokenizers" in open("/proc/self/maps").read()
            from transformers import GPT2Config, GPT2Model

            GPT2Model(GPT2Config(n_layer=1, n_embd=8, n_head=1))
            return warm, os.getppid()

        if __name__ == "__main__":
            with tc.serve(["-n", "2"], preload=["transformers.modeling_utils"]) as job:
                first, second = (tc.parallelize(job=job)(look)() for _ in range(2))
                print(first[0], first == second)
        """,
    )
    done = work.execute([sys.executable, "script.py"])
    assert (done.stdout, done.stderr) == ("True True\n", "")
