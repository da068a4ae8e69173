"""One launcher on each host, with this machine as every host."""

import json
import signal
import socket

import psutil
import pytest
from msgspec.structs import replace

from tests.support.commands import free_port, wait_for
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import Channel
from torchcrew.protocol.spec import Command, RunSpec

SHOW = 'echo "$WHO $RANK/$WORLD_SIZE $(basename "$PWD")"'
WAIT = 'echo "up $RANK/$WORLD_SIZE"; until [ -e finish ]; do sleep 0.1; done'


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def launch(work, port):
    def start(*words, nnodes="2", rank=None, script=None, **env):
        place = ["--rdzv-backend=c10d"] if rank is None else [f"--node-rank={rank}"]
        place += [f"--nnodes={nnodes}", f"--rdzv-endpoint=127.0.0.1:{port}"]
        command = ["sh", "-c", script] if script else []
        return work.start("launch", *place, *words, *command, env=env)

    return start


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_each_runs_its_own_command_and_prints_its_own_ranks(work, launch):
    (work.folder / "elsewhere").mkdir()
    second = launch(
        "--rdzv-id=a", "--nproc-per-node=2", rank=1, script=f"cd elsewhere; {SHOW}", WHO="second"
    )
    first = launch("--rdzv-id=a", "--nproc-per-node=1", rank=0, script=SHOW, WHO="first")
    assert (first.wait(), first.out, first.err) == (0, f"first 0/3 {work.folder.name}\n", "")
    assert (second.wait(), second.err) == (0, "")
    assert sorted(second.out.splitlines()) == ["second 1/3 elsewhere", "second 2/3 elsewhere"]
    work.assert_nothing_is_left()


def test_every_host_has_the_report_the_restart_and_the_status(work, launch):
    script = 'echo "$TORCHELASTIC_RUN_ID"; touch $RANK.$TORCHELASTIC_RESTART_COUNT; '
    script += "[ $RANK = 0 ] && exec sleep 600; "
    script += "until [ -e 0.$TORCHELASTIC_RESTART_COUNT ]; do sleep 0.1; done; exit 7"
    both = [launch("--max-restarts=1", script=script, TORCHCREW_KEY="shared") for _ in range(2)]
    assert [each.wait() for each in both] == [7, 7]
    assert both[0].err == both[1].err and both[0].out == both[1].out
    assert both[0].err.count("Root cause: rank 1") == 2 and "restart 1 of 1" in both[0].err
    work.assert_nothing_is_left()


def test_a_launcher_that_does_not_fit_is_told_why_and_the_others_go_on(work, launch, port):
    key = {"TORCHCREW_KEY": "shared"}
    first = launch("--rdzv-id=a", rank=0, script=SHOW, **key)
    wait_for(lambda: listening(port), "the hub")
    misfits = {
        "has the job id b, and": launch("--rdzv-id=b", rank=1, script=SHOW, **key),
        "has --nnodes 3, and": launch("--rdzv-id=a", nnodes=3, rank=1, script=SHOW, **key),
        "has another key": launch("--rdzv-id=a", rank=1, script=SHOW, TORCHCREW_KEY="other"),
        "has a key, and this one has none": launch("--rdzv-id=a", rank=1, script=SHOW),
        f"cannot listen on port {port}": launch("--rdzv-id=a", rank=0, script=SHOW, **key),
    }
    for reason, misfit in misfits.items():
        assert (misfit.wait(), misfit.out) == (2, "") and reason in misfit.err
    assert launch("--rdzv-id=a", rank=1, script=SHOW, **key).wait() == first.wait() == 0
    assert first.err.count("turned away") == 2


def test_two_jobs_with_no_id_on_one_port_do_not_mix(work, launch, port):
    for folder in "ab":
        work.write(f"{folder}/train.py", f"print('{folder}')")
    first = launch("--no-fork", "a/train.py", USER="ada")
    wait_for(lambda: listening(port), "the hub")
    for script, user in ("b/train.py", "ada"), ("a/train.py", "bob"):
        other = launch("--no-fork", script, USER=user)
        assert (other.wait(), other.out) == (2, "") and "an --rdzv-id" in other.err
    second = launch("--no-fork", "a/train.py", USER="ada")
    assert (first.wait(), second.wait(), first.out + second.out) == (0, 0, "a\na\n")


@pytest.mark.parametrize("ranks", [(None, None), (0, 1)])
def test_nor_do_the_runs_of_a_sweep(work, launch, port, ranks):
    work.write("train.py", "import os; print(os.environ['LR'], open('run.yaml').read())")
    work.write("run.yaml", "depth: 1")
    first = launch("--no-fork", "train.py", rank=ranks[0], LR=1, RACK="a")
    wait_for(lambda: listening(port), "the hub")
    for text, rate, cause in ("depth: 1", 2, "value of LR"), ("depth: 2", 1, "version of run.yaml"):
        work.write("run.yaml", text)
        other = launch("--no-fork", "train.py", rank=ranks[1], LR=rate)
        assert (other.wait(), other.out) == (2, "") and f"has another {cause} than" in other.err
    work.write("run.yaml", "depth: 1")
    second = launch("--no-fork", "train.py", rank=ranks[1], LR=1, RACK="b")
    assert (first.wait(), second.wait(), first.out + second.out) == (0, 0, "1 depth: 1\n" * 2)


def test_a_spare_takes_over_and_a_launcher_that_is_told_to_stop_leaves(work, launch):
    hub = launch("--rdzv-conf=is_host=1", nnodes="1:2", script=WAIT)
    second = launch("--rdzv-conf=is_host=0", nnodes="1:2", script=WAIT)
    second.expect("up 1/2")
    spare = launch(nnodes="1:2", script=WAIT)
    spare.expect("waiting as a spare")
    second.process.kill()
    spare.expect("up 1/2")
    spare.process.send_signal(signal.SIGTERM)
    assert spare.wait() == 143
    hub.expect("the run goes on without")
    wait_for(lambda: hub.out.endswith("up 0/1\n"), "the last host to go on alone")
    work.write("finish", "")
    assert hub.wait() == 0 and hub.err.count("Root cause: rank 1") == 1
    work.assert_nothing_is_left()


def test_the_end_of_the_hubs_launcher_ends_the_others(work, launch):
    first, second = (launch(rank=rank, script=WAIT) for rank in range(2))
    second.expect("up 1/2")
    wait_for(lambda: first.out, "rank 0")
    [hub] = psutil.Process(first.pid).children()
    hub.kill()
    assert second.wait() == 1 and "refuses connections" in second.err
    work.assert_nothing_is_left()


def test_stacks_top_and_the_debugger_work_beside_any_launcher(work, launch):
    work.write(
        "train.py", "import os\nif os.environ['RANK'] == '1':\n    breakpoint()\nprint('on')"
    )
    work.write(
        "wait.py", "import os, time\nwhile not os.path.exists('finish'):\n    time.sleep(0.1)"
    )
    own = {"TORCHCREW_RUNTIME_DIR": work.sockets / "own"}
    first = launch("--rdzv-id=a", "--no-fork", "wait.py", rank=0)
    second = launch("--rdzv-id=a", "--no-fork", "train.py", rank=1, **own)
    first.expect("torchcrew debug")
    shown = work.run("stacks", env=own).stdout
    assert "wait.py" in shown and "train.py" in shown
    assert len(json.loads(work.run("top", "--once", "--json", env=own).stdout)["ranks"]) == 2
    assert "TORCHCREW_KEY" in work.run("debug", input="attach 1\np 6 * 7\n").stdout
    assert "42" in work.run("debug", input="attach 1\np 6 * 7\ncontinue\n", env=own).stdout
    work.write("finish", "")
    assert (first.wait(), second.wait(), second.out) == (0, 0, "on\n")


def test_without_a_key_a_launcher_takes_no_command_variable_or_path_from_its_hub(
    work, launch, port
):
    theirs = RunSpec(
        command=Command("program", "touch", ("theirs",)),
        cwd="/",
        env={"WHO": b"theirs"},
        run_id="$(touch theirs)",
    )
    with socket.create_server(("127.0.0.1", port)) as server:
        launcher = launch(rank=1, script=f'{SHOW}; echo "$TORCHELASTIC_RUN_ID"', WHO="ours")
        server.settimeout(60)
        with server.accept()[0] as sock:
            hub = Channel(sock, m.AgentToHub | m.Ack | m.Bye)
            hub.send(m.Greeting("hub", keyed=False))
            assert isinstance(hub.receive(60), m.Join)
            hub.send(m.Ack(0))
            hub.send(m.Prepare(m.AttemptId(1, 0), replace(theirs, preload=("this",)), False, False))
            while not isinstance(hub.receive(60), m.Prepared):
                hub.send(m.Ack(0))
            hub.send(m.Start(1, 1, 2, 1, 2, "127.0.0.1", 1, 0))
            launcher.expect("\n", 2)
            hub.send(m.Payload(1, 0, 1, b"a pickle"))
            assert launcher.wait() == 1 and "no valid message" in launcher.err
    assert launcher.out.startswith(f"ours 1/2 {work.folder.name}\n")
    assert "theirs" not in launcher.out and not (work.folder / "theirs").exists()
