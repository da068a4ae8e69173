"""On one host, torch's store listens on loopback, and serves only the run's own user."""

import os
import shutil
import socket
import struct
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support.commands import free_port, wait_for
from torchcrew.system.gate import guard
from torchcrew.system.network import listen

pytestmark = pytest.mark.linux
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
STRANGER = 54321
# The store's greeting, and then a request to add 1 to "/visits", which it answers with the sum.
VISIT = struct.pack("<BIBQ7sq", 0, 0x3C85F7CE, 4, 7, b"/visits", 1)
CALLER = """
import os, socket, sys
uid, port, source, message = *map(int, sys.argv[1:4]), bytes.fromhex(sys.argv[4])
os.setuid(uid)
try:
    with socket.socket() as caller:
        caller.settimeout(30)
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            caller.setsockopt(socket.SOL_SOCKET, option, 1)
        caller.bind(("127.9.9.9", source))
        caller.connect(("127.0.0.1", port))
        caller.sendall(message)
        print(caller.recv(64).hex() if sys.argv[5] == "reads" else "", end="")
except (ConnectionError, PermissionError):
    pass
except OSError as error:
    print(error.strerror, end="")
"""
# Its user has no privilege, as the tests' own often has.
SERVER = """
    import encodings.idna, os, socket
    from torchcrew.system.gate import guard
    from torchcrew.system.network import listen
    if {without_sock_diag}:
        socket.AF_NETLINK = socket.AF_UNSPEC
    os.setuid({uid})
    hidden, gate = guard(listen(0, loopback=True))
    gate.start_thread()
    print("port", hidden.getsockname()[1], flush=True)
    while True:
        with hidden.accept()[0] as caller:
            caller.sendall(caller.recv(64))
"""
WAIT = """
    import os, time, torch.distributed as dist
    {start}
    dist.barrier()
    print("port", os.environ["MASTER_PORT"], flush=True)
    time.sleep(600)
"""
WITHOUT_GATE = """
    import pwd, psutil
    from torchcrew.system import gate, other_users
    gate._SO_ATTACH_REUSEPORT_CBPF = 9999
    other_users._NSSWITCH = "{nsswitch}"
    own = psutil.Process()
    own.info = dict(uids=own.uids(), name="{service}")
    psutil.process_iter = psutil.process_iter if {sees_all} else lambda *names: [own]
    pwd.getpwall = lambda: [pwd.struct_passwd(("bob", "x", {uid}, {uid}, "", "/", "{shell}"))]
"""
ECHO = "launch", "-n", 2, "sh", "-c", "echo ran"


def call(uid, port, message, source=0, then="reads"):
    argv = [sys.executable, "-IS", "-c", CALLER, uid, port, source, message.hex(), then]
    return subprocess.check_output(list(map(str, argv)), text=True, timeout=60)


def assert_private(processes, port):
    listening = {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}
    if os.geteuid() == 0:
        assert call(STRANGER, port, VISIT) == ""
    assert call(os.geteuid(), port, VISIT) == struct.pack("<q", 1).hex()


@pytest.mark.parametrize("own_port", [False, True])
def test_an_unchanged_script_has_a_private_store(warm, own_port):
    address = f"MASTER_ADDR=os.uname().nodename, MASTER_PORT='{free_port()}'" if own_port else ""
    start = f"os.environ.update({address}); dist.init_process_group('gloo')"
    warm.write("wait.py", WAIT.format(start=start))
    run = warm.start("run", "--master-addr", socket.gethostname(), "wait.py")
    run.expect("port", 2)
    assert_private(warm.processes(), int(run.out.split()[1]))


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs MPI")
def test_so_it_has_under_direct(work):
    work.write("wait.py", WAIT.format(start="dist.init_process_group('gloo')"))
    env = dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), 1)
    run = work.start("launch", "--direct", "--hosts=localhost:2", "wait.py", env=env)
    run.expect("port", 2, timeout=180)
    ranks = [each for each in work.processes() if "LOCAL_RANK" in each.environ()]
    assert_private(ranks, int(run.out.split()[1]))


def test_ranks_started_by_hand_have_one_too_and_leave_no_process(work):
    work.write("wait.py", WAIT.format(start="import torchcrew; torchcrew.setup()"))
    port = free_port()
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": port}
    ranks = [
        work.start("wait.py", program=[sys.executable], env={**env, "RANK": n}) for n in (0, 1)
    ]
    ranks[0].expect("port", timeout=180)
    assert_private(work.processes(), port)
    work.end_commands()
    work.assert_nothing_is_left(30)


@needs_root
@pytest.mark.parametrize("without_sock_diag", [False, True])
def test_an_ordinary_user_can_keep_others_out(work, without_sock_diag):
    work.write("server.py", SERVER.format(uid=STRANGER + 1, without_sock_diag=without_sock_diag))
    server = work.start("server.py", program=[sys.executable])
    server.expect("\n")
    port = int(server.out.split()[1])
    for _ in range(8):  # Left alone, the kernel would give the server every other connection.
        assert (call(STRANGER, port, b"\x01"), call(STRANGER + 1, port, b"\x01")) == ("", "01")


def without_gate(
    work, shell="/bin/false", sources="files [NOTFOUND=continue] systemd", service="sshd"
):
    """A host that runs only `service`, or with None this host's real processes."""
    nsswitch = work.write("nsswitch.conf", f"passwd: {sources} # nis")
    text = WITHOUT_GATE.format(
        uid=STRANGER, shell=shell, nsswitch=nsswitch, service=service, sees_all=service is None
    )
    return {"PYTHONPATH": work.write("old/sitecustomize.py", text).parent}


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({"shell": "/bin/zsh"}, "another user (bob) has an account"),
        ({"sources": "files sss"}, "a directory service (sss)"),
    ],
)
def test_without_a_gate_a_host_where_another_user_could_log_in_is_refused(work, host, cause):
    env = without_gate(work, **host)
    refused = work.run(*ECHO, env=env, status=2)
    assert not refused.stdout and cause in refused.stderr and "OPEN_STORE=1" in refused.stderr
    assert work.run(*ECHO, env=env | {"TORCHCREW_OPEN_STORE": 1}).stdout == "ran\nran\n"


@pytest.mark.parametrize("host", [{}, {"shell": "/bin/bash", "service": "tini"}])
def test_a_host_or_container_that_nobody_else_can_enter_is_not(work, host):
    assert work.run(*ECHO, env=without_gate(work, **host)).stdout == "ran\nran\n"


@needs_root
def test_a_host_where_a_user_with_no_login_runs_programs_is_refused(work):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=STRANGER):
        refused = work.run(*ECHO, env=without_gate(work, service=None), status=2)
        assert "runs programs on" in refused.stderr
        assert work.run(*ECHO).stdout == "ran\nran\n"


@needs_root
def test_the_gate_is_not_passed_by_hanging_up_early_or_from_its_own_port():
    hidden, gate = guard(listen(0, loopback=True))
    port, heard = hidden.getsockname()[1], []

    def serve():
        for _ in range(2):
            connection, (_, source) = hidden.accept()
            with connection:
                heard.append((connection.recv(64), source))

    server = threading.Thread(target=serve, daemon=True)
    server.start()
    call(STRANGER, port, b"gone before the check", then="leaves")
    gate.start_thread()
    call(0, port, b"first")
    wait_for(lambda: heard, "the first call")
    assert call(STRANGER, port, b"as the gate", source=heard[0][1]) == "Address already in use"
    call(0, port, b"second")
    server.join(60)
    hidden.close()
    assert [text for text, _ in heard] == [b"first", b"second"]
