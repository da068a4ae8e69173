"""A hub in a Slurm or PBS job knows that job's resources, variables and end."""

import asyncio
import os
from contextlib import suppress

from msgspec.structs import replace

from torchcrew.cluster.environment import describes_job
from torchcrew.cluster.host_shares import HostShare
from torchcrew.cluster.hosts import is_this_host
from torchcrew.cluster.launchers import launched
from torchcrew.errors import UsageError
from torchcrew.hub.server import Server
from torchcrew.hub.state import events
from torchcrew.protocol.spec import HubConfig, SetupChanges
from torchcrew.schedulers.allocation import Allocation, current_allocation, in_slurm_step
from torchcrew.system.event_loop import background


def make_server(config: HubConfig, setup: SetupChanges) -> Server:
    """The hub's server, which also answers to the job around it, if there is one."""
    job = None
    with suppress(UsageError):  # --standalone needs no node file.
        job = current_allocation(os.environ)
    if job is None:
        return Server(config, setup)
    setup = setup if config.rendezvous else _variables() | setup  # Each launcher has its own.
    server = Server(replace(config, host_shares=_host_shares(job, config)), setup)
    _leave_end_to_scheduler(server, job)
    return server


def _leave_end_to_scheduler(server: Server, job: Allocation) -> None:
    """After SIGTERM, a scheduler that is ending the job decides how long the ranks may save."""
    from torchcrew.schedulers.batch import SCHEDULERS

    asking: asyncio.Task[None] | None = None

    async def ask() -> None:
        if await asyncio.to_thread(SCHEDULERS[job.scheduler].is_ending, job.job_id):
            server.post(events.SchedulerEnding())

    def on_signal() -> None:
        nonlocal asking
        if not asking or asking.done():  # Every agent reports the same signal.
            asking = background(ask())

    server.on_terminated = on_signal


def _host_shares(job: Allocation, config: HubConfig) -> tuple[HostShare, ...]:
    from torchcrew.schedulers import srun
    from torchcrew.schedulers.batch import SCHEDULERS

    if launched(os.environ) and not config.rendezvous:  # Other tasks have runs of their own.
        return ()
    found = SCHEDULERS[job.scheduler].host_shares(job, os.environ)
    if config.starter or config.rendezvous:
        return tuple(found)
    name, withheld = config.hosts[0].name, srun.cpus_withheld(os.environ)
    return tuple(
        replace(each, name=name, cpus_withheld=withheld) if is_this_host(each.name) else each
        for each in found
    )


def _variables() -> SetupChanges:
    """Those that describe the whole job. Starters drop them, or put a step's in their place."""
    is_step = in_slurm_step(os.environ)
    return {
        name: (None, os.fsencode(value))
        for name, value in os.environ.items()
        if describes_job(name, in_step=is_step)
    }
