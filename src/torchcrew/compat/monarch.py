"""The names of Monarch's SPMD jobs: `from torchcrew.compat.monarch import job_load, serve`."""

import os
from collections.abc import Mapping
from typing import Any

from torchcrew.client.jobs import job
from torchcrew.client.jobs.serve import serve as _serve

__all__ = ["job_load", "serve"]

_STATE_PATH = ".monarch/job_state.pkl"  # Monarch's name for it. The content is our JSON.


def serve(
    appdef: Any,
    scheduler: str = "local",
    scheduler_cfg: Mapping[str, Any] | None = None,
    **options: Any,
) -> job.Job:
    """Reserve hosts for a torchrun command list or an AppDef. See `torchcrew.serve`."""
    return _serve(appdef, scheduler, scheduler_cfg, **{"state_path": _STATE_PATH, **options})


def job_load(filename: str | os.PathLike[str] = _STATE_PATH) -> job.Job:
    """The job that `serve` started from this directory, in this process or an earlier one."""
    return job.job_load(filename)
