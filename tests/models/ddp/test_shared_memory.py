"""The fast path falls back, cleans up and fails as it should."""

import datetime
import multiprocessing
import os
import resource
import signal
import socket
import tempfile
import time

import pytest
import torch.distributed as dist

import torchcrew as tc
from tests.models.ddp.models import TINY_BUCKETS, assert_training_is_right, loss_of, mlp, wrap
from tests.support.ranks import on_ranks
from torchcrew.errors import PeerLost
from torchcrew.runtime import activity, peers


def count_collectives():
    os.environ["TORCHCREW_CHECKS"] = "0"  # They go through Gloo.
    model = tc.wrap_model(mlp())
    before = dist.group.WORLD._get_sequence_number_for_group()
    assert_training_is_right(model)
    (exchange,) = activity.exchanges
    through_gloo = dist.group.WORLD._get_sequence_number_for_group() - before
    return through_gloo, exchange.name, exchange.ranks, exchange.started, exchange.finished


def test_it_is_automatic_and_tells_the_launcher_of_each_reduction():
    first, *others = on_ranks(3, count_collectives)
    # Each of the three steps compares the ranks' losses, then reduces.
    assert (first[0], *first[2:]) == (0, (0, 1, 2), 6, 6)
    assert others == [first, first]


def fall_back(reason):
    with pytest.warns(RuntimeWarning, match=reason):
        model = tc.DistributedDataParallel(mlp(), shared_memory=True)
    assert_training_is_right(model)
    return model.get_overlap_stats()["transport"]


def run_short_of_memory():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if tc.is_main():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    return fall_back("could not be allocated")


def test_all_ranks_fall_back_when_memory_is_short():
    assert on_ranks(3, run_short_of_memory) == ["gloo"] * 3


def live_apart(folder):
    # One relative address, which means a different place to each rank.
    peers.ABSTRACT_ADDRESSES = False
    os.chdir(tempfile.mkdtemp(dir=folder) if tc.get_rank() == 2 else folder)
    tempfile.tempdir = "."
    return fall_back("do not share a host")


def test_all_ranks_fall_back_when_one_cannot_reach_the_others(tmp_path):
    assert on_ranks(3, live_apart, tmp_path) == ["gloo"] * 3


def without_linux(folder):
    peers.ABSTRACT_ADDRESSES = False
    for name in ("memfd_create", "posix_fallocate"):
        vars(os).pop(name, None)
    os.chdir(folder)
    tempfile.tempdir = "."
    socket.setdefaulttimeout(100)
    model = wrap(mlp(), True)
    assert_training_is_right(model)
    return os.listdir()


def test_it_works_without_linux_and_holds_no_file_that_a_kill_could_leave(tmp_path):
    assert on_ranks(3, without_linux, tmp_path) == [[]] * 3


def outlive_a_peer(rank, store, results, release):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    model = wrap(mlp(), True, bucket_config=TINY_BUCKETS)
    loss_of(model, rank).backward()
    if rank == 2:
        if os.fork() == 0:  # Like a DataLoader's worker.
            release.poll(100)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:  # Rank 1 is busy elsewhere, which must not delay the news.
        for _ in range(2):
            try:
                loss_of(model, rank).backward()
            except PeerLost as error:
                results.send(str(error))
    release.poll(100)
    os._exit(0)


def start_and_kill(store):
    results, sender = multiprocessing.Pipe(False)
    release, releaser = multiprocessing.Pipe(False)
    children = []
    for rank in range(3):
        if (pid := os.fork()) == 0:
            try:
                outlive_a_peer(rank, store, sender, release)
            finally:
                os._exit(1)
        children.append(pid)
    messages = [results.recv() for _ in range(2) if results.poll(40)]
    releaser.send(None)
    for pid in children:
        os.waitpid(pid, 0)
    return messages


def test_a_killed_peer_is_noticed_though_its_child_lives(tmp_path):
    ((first, second),) = on_ranks(1, start_and_kill, tmp_path / "store")
    assert "lost its connection to rank 2" in first
    assert "An earlier reduction" in second and first in second


def set_timeout(seconds):
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds))


def meet_the_groups_timeout():
    side = dist.new_group()
    model = wrap(mlp(), True)
    if tc.is_main():
        set_timeout(0.3)
        with pytest.raises(PeerLost, match=r"timed out after 0\.3 s: rank 1 did not arrive"):
            loss_of(model).backward()
        set_timeout(100)
    dist.barrier(side)


def test_the_groups_timeout_holds():
    on_ranks(2, meet_the_groups_timeout)


def lengthen_the_timeout():
    model = wrap(mlp(), True)
    if tc.is_main():
        set_timeout(1)
        wait = peers.wait

        def wait_under_a_debugger(*args):
            set_timeout(100)
            return wait(*args)

        peers.wait = wait_under_a_debugger
    else:
        time.sleep(1.5)
    assert_training_is_right(model)


def test_a_timeout_that_is_lengthened_during_the_wait_holds():
    on_ranks(2, lengthen_the_timeout)
