"""Run a function in plain processes with chosen variables, and no setup() done for it."""

import multiprocessing
import os
import sys
import traceback
import uuid
from dataclasses import dataclass

import cloudpickle

from tests.support.commands import free_port
from torchcrew.cluster.launchers import RANK_VARIABLES

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


@dataclass
class Died:
    status: int


def _process(payload, env, pipe):
    os.environ.clear()
    os.environ.update(env)
    function, args = cloudpickle.loads(payload)
    try:
        result = function(*args)
    except Exception as error:  # noqa: BLE001
        traceback.print_exc()
        result = error
    pipe.send_bytes(cloudpickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)


def in_processes(envs, function, *args):
    """For each environment, the function's result, the exception that it raised, or Died."""
    chosen = ("MASTER_", "SLURM", "GLOO_", "TORCHELASTIC_", "OMP_NUM", "MKL_NUM", *RANK_VARIABLES)
    base = {name: value for name, value in os.environ.items() if not name.startswith(chosen)}
    payload = cloudpickle.dumps((function, args))
    running = []
    try:
        for env in envs:
            ours, theirs = CONTEXT.Pipe(False)
            env = {**base, "TORCHCREW_DEVICE": "cpu", **{k: str(v) for k, v in env.items()}}
            process = CONTEXT.Process(target=_process, args=(payload, env, theirs))
            process.start()
            theirs.close()
            running.append((process, ours))
        return [_result(*each) for each in running]
    finally:
        for process, _ in running:
            process.kill()
            process.join()


def _result(process, pipe):
    assert pipe.poll(120), "a process hangs"
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        process.join()
        return Died(process.exitcode)


def by_hand(size, **extra):
    """torchrun's variables, for ranks on one host of which the first hosts the store."""
    common = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
    common.update({"MASTER_PORT": free_port(), **extra})
    return [{"RANK": rank, "LOCAL_RANK": rank, **common} for rank in range(size)]


def by_srun(*counts, **extra):
    """srun's variables, with `counts` tasks on hosts that are all this one."""
    common = {
        "SLURM_JOB_ID": uuid.uuid4().int,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": sum(counts),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, counts)),
        "SLURM_STEP_NODELIST": "localhost",
        **extra,
    }
    places = [(node, local) for node, count in enumerate(counts) for local in range(count)]
    return [
        {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": local, **common}
        for rank, (node, local) in enumerate(places)
    ]
