import contextlib
import io
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import torchcrew as tc
from tests.runtime.bare import Died, by_hand, by_srun, in_processes
from tests.support.commands import free_port, wait_for
from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime import devices
from torchcrew.system.network import source_address
from torchcrew.system.resources import usable_cpus

EXPORTED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")


def place():
    local = tc.get_local_rank(), tc.get_local_world_size()
    return tc.get_rank(), tc.get_world_size(), *local, tc.get_node_rank()


def count_ranks(**options):
    tc.setup(**options)
    return tc.all_reduce(1)


def setup_stderr():
    with contextlib.redirect_stderr(io.StringIO()) as said:
        tc.setup()
        tc.setup()
    return said.getvalue()


def all_raise(results, kind, text):
    return all(isinstance(result, kind) and text in str(result) for result in results)


def test_a_lone_process_starts_no_group_and_exports_nothing():
    def alone():
        before = dict(os.environ)
        rank = tc.setup(seed=1)
        tc.barrier()
        state = rank, place(), tc.is_main(), tc.is_distributed(), dist.is_initialized()
        tc.synchronize()
        tc.cleanup()
        return state, tc.get_device(), before == dict(os.environ)

    expected = ((0, (0, 1, 0, 1, 0), True, False, False), torch.device("cpu"), True)
    assert in_processes([{}], alone) == [expected]


def test_rank_queries_and_log_load_neither_torch_nor_mpi():
    script = (
        "import sys, torchcrew as tc; tc.log(tc.get_world_size(), all_ranks=True); "
        "assert not {'torch', 'mpi4py', 'numpy'} & set(sys.modules)"
    )
    env = {**os.environ, "OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"[rank 2] 3\n"


def test_a_batch_script_runs_alone_and_says_so_once():
    (said,) = in_processes([{"SLURM_PROCID": 0, "SLURM_NTASKS": 4}], setup_stderr)
    assert said.count("\n") == 1
    assert "4 tasks" in said and "srun or torchcrew launch" in said


def test_uneven_srun_tasks_find_each_other_and_export_torchruns_variables():
    def join():
        before = place()
        assert tc.setup() == before[0]
        # As a library does that knows only torchrun.
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        assert dist.TCPStore(*address).add("visitors", 1) > 0
        tc.barrier()
        return before, place(), tuple(int(os.environ[name]) for name in EXPORTED)

    places = [(0, 3, 0, 2, 0), (1, 3, 1, 2, 0), (2, 3, 0, 1, 1)]
    assert in_processes(by_srun(2, 1), join) == [(each,) * 3 for each in places]


def test_two_jobs_on_one_host_stay_apart():
    def job_ids():
        tc.setup()
        return set(tc.all_gather(os.environ["SLURM_JOB_ID"]))

    envs = by_srun(2) + by_srun(2)
    assert in_processes(envs, job_ids) == [{str(env["SLURM_JOB_ID"])} for env in envs]


def test_a_rank_does_not_join_another_job_that_has_the_same_port(tmp_path):
    def job_ids():
        if os.environ["SLURM_PROCID"] == "1" and "OTHER" not in os.environ:
            wait_for((tmp_path / "refused").exists, "the other job's rank")
        try:
            tc.setup()
        finally:
            (tmp_path / "refused").touch()
        return set(tc.all_gather(os.environ["SLURM_JOB_ID"]))

    address = {"MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    ours, theirs = by_srun(2, **address), by_srun(2, OTHER=1, **address)
    *results, other = in_processes([*ours, theirs[1]], job_ids)
    assert results == [{str(ours[0]["SLURM_JOB_ID"])}] * 2
    assert all_raise([other], UsageError, "another job's rank 0")


def test_a_one_host_job_listens_on_loopback_only():
    def listeners():
        tc.setup()
        tc.should_stop()
        connections = psutil.Process().net_connections()
        return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}

    assert in_processes(by_srun(2), listeners) == [{"127.0.0.1"}] * 2


def test_what_the_launcher_leaves_out_comes_from_the_ranks_hosts():
    def join():
        socket.gethostname = lambda: "ab"[int(os.environ["RANK"]) % 2]
        tc.setup()
        return place()

    envs = by_hand(3)
    for env in envs:
        del env["LOCAL_RANK"], env["LOCAL_WORLD_SIZE"]
    assert in_processes(envs, join) == [(0, 3, 0, 2, 0), (1, 3, 0, 1, 1), (2, 3, 1, 2, 0)]


def test_an_ipv6_address_may_have_brackets():
    if source_address("::1") is None:
        pytest.skip("this host has no IPv6")

    # As on two hosts, for which the address is used as it is.
    for address in ("[::1]", "::1", "[0:0:0:0:0:0:0:1]"):
        ranks = by_hand(2, MASTER_ADDR=address, LOCAL_WORLD_SIZE=1, LOCAL_RANK=0)
        assert in_processes(ranks, lambda: count_ranks(timeout=60)) == [2, 2]


def test_one_host_needs_no_name_that_resolves():
    def join():
        socket.gethostname = socket.getfqdn = lambda: "no..name"
        return count_ranks(timeout=60)

    assert in_processes(by_hand(2, MASTER_ADDR="no..name"), join) == [2, 2]
    assert in_processes(by_srun(2, SLURM_STEP_NODELIST="no..name"), join) == [2, 2]


def test_all_ranks_fall_back_to_the_cpu_when_one_host_is_short_and_one_says_so():
    def join():
        look = devices.visible_devices
        gpus = {"accelerator": "cuda", "devices": ["A"], "backends": ["gloo", "nccl"]}
        devices.visible_devices = lambda request: replace(look(request), **gpus)
        return setup_stderr(), str(tc.get_device()), dist.get_backend()

    results = in_processes(by_srun(1, 2, TORCHCREW_DEVICE=""), join)
    assert "has 2 ranks but 1 accelerator, so all ranks use the CPU and Gloo\n" in results[0][0]
    assert [said.count("\n") for said, *_ in results] == [1, 0, 0]
    assert {result[1:] for result in results} == {("cpu", "gloo")}


@pytest.mark.parametrize("launcher", [by_hand, by_srun])
def test_setup_works_twice_and_again_after_cleanup(launcher):
    def rounds():
        totals = []
        for _ in range(3):
            totals += [count_ranks(), count_ranks(device="cpu"), tc.should_stop()]
            tc.cleanup()
            tc.cleanup()
            assert not dist.is_initialized()
        return totals

    assert in_processes(launcher(2), rounds) == [[2, 2, False] * 3] * 2


# "cuda:gloo" takes no CPU tensors, like a script's NCCL group.
@pytest.mark.parametrize("backend", ["gloo", "cuda:gloo"])
def test_a_group_that_the_script_started_is_used(backend, tmp_path):
    def join():
        rank = int(os.environ["MINE"])
        dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=2)
        before, group = place(), dist.group.WORLD
        total = count_ranks(), tc.all_reduce(torch.ones(1)).item(), tc.should_stop()
        tc.barrier()
        return before, place(), total, dist.group.WORLD is group

    assert in_processes([{"MINE": 0}, {"MINE": 1}], join) == [
        ((rank, 2, rank, 2, 0), (rank, 2, rank, 2, 0), (2, 2.0, False), True) for rank in (0, 1)
    ]


def test_a_restart_does_not_read_the_last_attempts_keys():
    def attempt(late):
        if tc.get_rank() == late:
            time.sleep(0.3)
        return count_ranks(timeout=60)

    def die_in_setup():
        dist.PrefixStore = time.sleep = lambda *_: os._exit(1)
        tc.setup()

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    envs = by_hand(2, MASTER_PORT=store.port, TORCHELASTIC_USE_AGENT_STORE=True)
    envs[1]["TORCHELASTIC_RESTART_COUNT"] = 5  # Agents on two hosts may disagree.
    assert in_processes(envs, attempt, 0) == [2, 2]
    assert in_processes(envs, attempt, 0) == [2, 2]
    for late in (0, 1):
        assert in_processes(envs[:1], die_in_setup) == [Died(1)]
        assert in_processes(envs, attempt, late) == [2, 2]


@pytest.mark.integration
def test_a_restart_under_real_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time, torchcrew as tc\n"
        "first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
        "setup = tc.setup\n"
        "time.sleep(2 if tc.is_main() and not first else 0)\n"
        "setup(timeout=60, device='cpu')\n"
        "if first: os._exit(1)\n"
        "tc.log('ranks:', tc.all_reduce(1))\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--nproc-per-node=2", "--max-restarts=1", "train.py"]
    assert b"ranks: 2\n" in subprocess.check_output(command, cwd=tmp_path)


def test_a_missing_rank_is_named():
    def join():
        tc.setup(timeout=2 if tc.is_main() else 60)

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    envs = by_hand(3, MASTER_PORT=store.port, TORCHELASTIC_USE_AGENT_STORE=True)
    assert all_raise(in_processes(envs[:1], join), PeerLost, "ranks 1-2 of 3 did not call setup()")
    alone = in_processes(envs[1:2], lambda: tc.setup(timeout=timedelta(seconds=0.5)))
    assert all_raise(alone, PeerLost, "rank 0 of 3 did not call setup()")


def test_a_busy_port_is_named():
    with socket.create_server(("", 0)) as held:
        port = held.getsockname()[1]
        results = in_processes(by_hand(2, MASTER_PORT=port)[:1], count_ranks)
    assert all_raise(results, UsageError, f"cannot listen on port {port}")


@pytest.mark.parametrize(
    ("envs", "message"),
    [
        (by_hand(2, GLOO_SOCKET_IFNAME="^lo"), 'GLOO_SOCKET_IFNAME="^lo" is not an interface'),
        (by_hand(2, MASTER_PORT="http"), 'MASTER_PORT="http" is not a port'),
        (by_hand(2, MASTER_ADDR="", MASTER_PORT=""), "set MASTER_ADDR to rank 0's host and"),
        (by_hand(2, TORCHCREW_DEVICE="tpu"), 'TORCHCREW_DEVICE="tpu" is not a device'),
        (by_srun(2, TORCHCREW_BACKEND="nccl"), "nccl does not work on cpu"),
        (by_srun(1, 1, MASTER_ADDR="localhost", MASTER_PORT=1), "cannot join ranks on several"),
    ],
)
def test_bad_variables_fail_on_every_rank(envs, message):
    assert all_raise(in_processes(envs, count_ranks), UsageError, message)


def test_ranks_that_count_differently_are_told():
    envs = by_hand(2)
    envs[1]["WORLD_SIZE"] = 3
    assert all_raise(in_processes(envs, count_ranks), UsageError, "rank 0 counts 2 ranks but rank")


@pytest.mark.parametrize(
    "options",
    [{"device": "gpu"}, {"backend": "glue"}, {"timeout": 0}, {"timeout": "5"}, {"seed": -1}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}="):
        tc.setup(**options)


def test_a_second_setup_cannot_change_the_device():
    def join():
        tc.setup(device="cpu")
        tc.setup(device="cuda")

    results = in_processes(by_hand(2, TORCHCREW_DEVICE=""), join)
    assert all_raise(results, UsageError, "already put this rank on cpu")


def test_a_collective_before_setup_says_what_to_call():
    assert all_raise(in_processes(by_hand(2), tc.barrier), UsageError, "torchcrew.setup() first")


def test_bare_ranks_share_the_cpus_unless_the_user_has_chosen():
    def threads(count):
        torch.set_num_threads(count)
        tc.setup()
        return torch.get_num_threads()

    cores = psutil.cpu_count(logical=False)
    share = min(cores, max(1, usable_cpus() // 2))
    odd = psutil.cpu_count() + 1
    assert in_processes(by_srun(2), threads, cores) == [share] * 2
    assert in_processes(by_srun(2, OMP_NUM_THREADS=cores), threads, cores) == [cores] * 2
    assert in_processes(by_srun(2), threads, odd) == [odd] * 2


def test_setup_works_without_cpu_affinity():
    def join():
        vars(os).pop("sched_getaffinity", None)
        return count_ranks()

    assert in_processes(by_srun(2), join) == [2, 2]


@pytest.mark.parametrize("end", ["cleanup", "destroy_process_group"])
def test_dropping_a_ddp_model_after_the_group_has_ended_does_not_deadlock(end):
    def main():
        tc.setup()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
        getattr(tc if end == "cleanup" else dist, end)()
        return dist.is_initialized()

    for _ in range(4):
        assert in_processes(by_hand(4), main) == [False] * 4


def test_cleanup_returns_while_a_collective_waits_for_a_rank(tmp_path):
    def main():
        if tc.setup() == 0:
            dist.all_reduce(torch.ones(1), async_op=True)
            tc.cleanup()
            (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.01)
        return True

    assert in_processes(by_hand(2), main) == [True, True]


def test_a_script_exits_cleanly_and_silently_without_cleanup():
    script = """if True:
        import glob, os, torch, torchcrew as tc
        tc.setup()
        tc.should_stop()
        # Gloo's threads get the CPU last, so that they are still at work when the script ends.
        for comm in glob.glob("/proc/self/task/*/comm"):
            task = int(comm.split("/")[4])
            os.sched_setaffinity(task, {min(os.sched_getaffinity(0))})
            if "runloop" in open(comm).read():
                os.sched_setscheduler(task, os.SCHED_IDLE, os.sched_param(0))
        tc.log(tc.all_reduce(torch.ones(1)).item())
    """
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env={**os.environ, **{name: str(value) for name, value in env.items()}},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for env in by_hand(2, TORCHCREW_DEVICE="cpu")
    ]
    try:
        outputs = [rank.communicate(timeout=150) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert outputs[0][0].endswith("2.0\n")
    assert [errors for _, errors in outputs] == ["", ""]


@pytest.mark.gpu
def test_each_rank_gets_an_accelerator_of_its_own():
    def join():
        tc.setup()
        total = tc.all_reduce(torch.ones(2, device=tc.get_device()))
        tc.synchronize()
        gathered = tc.all_gather({"total": total})
        assert {each["total"].device for each in gathered} == {total.device}
        return tc.get_device(), total.tolist(), tc.all_reduce(torch.ones(1)).item()

    count = max(torch.cuda.device_count(), torch.xpu.device_count(), 1)
    results = in_processes(by_hand(count, TORCHCREW_DEVICE=""), join)
    assert len({device for device, *_ in results if device.type != "cpu"}) == count
    assert all(result[1:] == ([count, count], count) for result in results)
