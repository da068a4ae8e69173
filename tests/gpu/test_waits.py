"""Stall reports under NCCL: none for a healthy run, and a true one for a run that hangs."""

from tests.faults.scripts import HOST, report
from tests.gpu.scripts import script

EVERY_CALL = """
    from torch.distributed.distributed_c10d import _coalescing_manager
    peer = 1 - rank
    def new(size=2):
        return torch.ones(size).to(gpu)
    def batch(group):
        transfers = [dist.P2POp(each, new(), peer, group) for each in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
    def coalesced(group, call, device=None):
        with _coalescing_manager(group, device):
            call(), call()
    calls = [
        batch,
        lambda g: (batch(g), batch(g), dist.all_reduce(new(), group=g)),
        lambda g: dist.barrier(g, device_ids=[gpu.index]),
        lambda g: (dist.recv if rank else dist.send)(new(), peer, g),
        lambda g: dist.all_gather([new(1), new(2)], new(rank + 1), group=g),
        lambda g: dist.reduce_scatter(new(rank + 1), [new(1), new(2)], group=g),
        lambda g: dist.all_to_all([new(), new()], [new(), new()], group=g),
        lambda g: dist.scatter(new(), None if rank else [new(), new()], 0, group=g),
        lambda g: coalesced(g, lambda: dist.all_reduce(new(), group=g)),
        lambda g: coalesced(g, lambda: dist.all_reduce(new(), group=g), gpu),
        lambda g: coalesced(g, lambda: dist.broadcast(new(), 0, group=g), gpu),
        lambda g: coalesced(g, lambda: dist.reduce_scatter_tensor(new(1), new(2), group=g), gpu),
    ]
    from torchcrew.rank.waits import WaitWatch
    group = dist.new_group()
    def overflow_the_recorder(group):
        for _ in range(250):
            dist.all_reduce(x, group=group)
    for call in [lambda g: dist.all_reduce(x, group=g), *calls, overflow_the_recorder, batch]:
        with expected_wait():  # NCCL may first have to connect.
            call(group)
            torch.cuda.synchronize()
        recorded = WaitWatch(0).current_calls([])
        assert recorded and all(each.waited is None for each in recorded), recorded
    for _ in range(60):
        time.sleep(0.1)
    """


def test_no_finished_call_is_taken_for_a_wait(warm):
    job, env = script(warm, EVERY_CALL), {"TORCH_FR_BUFFER_SIZE": 200}
    assert "Root cause" not in warm.run("run", "--stall-timeout", 4, job, env=env).stderr


def test_a_deep_queue_of_collectives_is_no_stall(warm):
    body = """
        for _ in range(20):
            device.keep_busy(0.3)
            dist.all_reduce(x)
        x.tolist()
        """
    assert "Root cause" not in warm.run("run", "--stall-timeout", 3, script(warm, body)).stderr


def test_a_batch_that_is_not_answered(warm):
    body = """
        def exchange():
            transfers = [dist.P2POp(each, x.clone(), 1 - rank) for each in (dist.isend, dist.irecv)]
            for work in dist.batch_isend_irecv(transfers):
                work.wait()
            x.tolist()
        with expected_wait():
            exchange()
        time.sleep(600 * rank)
        exchange()
        """
    lines = report(warm.run("run", "--stall-timeout", 4, script(warm, body), status=124))
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} has not entered batch_isend_irecv")


def test_a_rank_that_waits_in_torch_save_is_reported_and_timed_out(warm):
    body = """
        time.sleep(600 * rank)
        dist.all_reduce(x)
        torch.save(x, "weights.pt")
        """
    lines = report(warm.run("run", "--stall-timeout", 4, script(warm, body), status=124))
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} has not entered all_reduce #2")
    waiting = lines.index("Rank 0 waits in all_reduce #2 of float[2] with the GIL held at:")
    assert lines[waiting + 2].strip() == 'torch.save(x, "weights.pt")'


def test_torch_save_behind_a_long_kernel_is_no_stall(warm):
    body = """
        if rank == 0:
            device.keep_busy(8)
            torch.save(x, "weights.pt")
        """
    assert "Root cause" not in warm.run("run", "--stall-timeout", 3, script(warm, body)).stderr


HUNG_KERNEL = """
    if rank == 1:
        device.keep_busy(60)
    dist.all_reduce(x)
    x.tolist()
    """


def test_without_timing_a_hung_kernel_blames_no_rank(warm):
    lines = report(warm.run("run", "--stall-timeout", 4, script(warm, HUNG_KERNEL), status=124))
    assert lines[0].startswith("Root cause: unknown: all_reduce #2 has not finished")
    assert "TORCH_NCCL_ENABLE_TIMING=1" in lines[-1]


def test_with_timing_a_hung_kernel_blames_its_rank(warm):
    job, env = script(warm, HUNG_KERNEL), {"TORCH_NCCL_ENABLE_TIMING": 1}
    lines = report(warm.run("run", "--stall-timeout", 4, job, env=env, status=124))
    assert lines[0].startswith(f"Root cause: rank 1 on {HOST} has queued all_reduce #2, but its")
