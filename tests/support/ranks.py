"""Run a test's function on real ranks."""

import atexit
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import torchcrew as tc
from torchcrew.protocol import generators

_PRELOAD = ("torch.distributed.checkpoint", "pytest", "hypothesis")


@functools.cache
def _job():
    """One for this process. With a job, even a single rank is a process of its own."""
    folder = tempfile.mkdtemp(prefix="torchcrew-tests-")
    atexit.register(shutil.rmtree, folder)
    path = Path(folder, "job.json")
    job = tc.serve(["--stall-timeout=150"], state_path=path, preload=_PRELOAD, idle_timeout=1200)
    atexit.register(job.stop)
    return job


def _with_one_thread(function, args, kwargs):
    import torch

    torch.set_num_threads(1)  # So that sums round alike at every world size.
    result = function(*args, **kwargs)
    tc.barrier()
    return result


def _unseed():
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.set_bit_generator(numpy.MT19937())


def on_ranks(world_size, function, *args, **kwargs):
    """Each rank's result of `function(*args, **kwargs)`, called after `tc.setup()`.

    Raises `tc.RunFailed` if a rank raises or dies. A model that is passed ends up as rank 0
    leaves it.
    """
    call = tc.parallelize(world_size, job=_job(), all_results=True)(_with_one_thread)
    states = generators.read()
    _unseed()  # Or the ranks would be seeded by whichever test came before.
    try:
        return call(function, args, kwargs)
    finally:
        generators.write(states)
