"""Run a test's function on real ranks."""

import multiprocessing
import os
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def _rank(payload, env, pipe):
    os.environ.clear()
    os.environ.update(env)
    import torch

    import torchcrew as tc

    torch.set_num_threads(1)
    torch.seed()
    try:
        function, args, kwargs = cloudpickle.loads(payload)
        tc.setup()
        keep = torch.distributed.group.WORLD  # noqa: F841
        reply = (True, function(*args, **kwargs))
        tc.barrier()
    except BaseException:  # noqa: BLE001
        reply = (False, traceback.format_exc())
    pipe.send_bytes(cloudpickle.dumps(reply))
    sys.stdout.flush()
    os._exit(0)


def on_ranks(world_size, function, *args, **kwargs):
    """Each rank's result of `function(*args, **kwargs)`, called after `tc.setup()`.

    Raises `tc.RunFailed` if a rank raises or dies.
    """
    import torchcrew as tc

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    payload = cloudpickle.dumps((function, args, kwargs))
    processes, pipes, results = [], {}, [None] * world_size
    try:
        for rank in range(world_size):
            env = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GROUP_RANK="0")
            env.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
            env.update(LOCAL_WORLD_SIZE=str(world_size))
            ours, theirs = CONTEXT.Pipe(False)
            processes.append(CONTEXT.Process(target=_rank, args=(payload, env, theirs)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + 170
        while pipes:
            ready = wait(list(pipes), deadline - time.monotonic())
            assert ready, "the ranks hang"
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    ok, results[rank] = cloudpickle.loads(pipe.recv_bytes())
                except EOFError:
                    raise tc.RunFailed(f"rank {rank} died", rank) from None
                if not ok:
                    raise tc.RunFailed(results[rank], rank)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
