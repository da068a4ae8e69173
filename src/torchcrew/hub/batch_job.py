"""The hub's dealings with the Slurm or PBS job around it: its resources, variables and signals."""

import asyncio
import os
from collections.abc import Callable

from msgspec.structs import replace

from torchcrew.cluster.environment import describes_job
from torchcrew.cluster.holdings import Holding
from torchcrew.cluster.hosts import is_this_host
from torchcrew.cluster.launchers import launched
from torchcrew.hub.state import events
from torchcrew.protocol.spec import HubConfig, SetupChanges
from torchcrew.schedulers import batch, srun
from torchcrew.schedulers.allocation import Allocation, in_slurm_step
from torchcrew.system.event_loop import background


class BatchJob:
    """The job in which the hub runs."""

    def __init__(self, allocation: Allocation, config: HubConfig) -> None:
        self._allocation, self._config = allocation, config
        self._scheduler = batch.SCHEDULERS[allocation.scheduler]
        self._asking: asyncio.Task[None] | None = None

    def holdings(self) -> tuple[Holding, ...]:
        """Nothing, if this launch is one task of several, which share the job."""
        if launched(os.environ):
            return ()
        found = self._scheduler.holdings(self._allocation, os.environ)
        if self._config.starter:
            return tuple(found)
        name, withheld = self._config.hosts[0].name, srun.cpus_withheld(os.environ)
        return tuple(
            replace(each, name=name, cpus_withheld=withheld) if is_this_host(each.name) else each
            for each in found
        )

    def variables(self) -> SetupChanges:
        """Those that describe the whole job. Starters drop them, or put a step's in their place."""
        is_step = in_slurm_step(os.environ)
        return {
            name: (None, os.fsencode(value))
            for name, value in os.environ.items()
            if describes_job(name, in_step=is_step)
        }

    def on_stop_signal(self, post: Callable[[events.Event], None]) -> None:
        """If the scheduler is ending the job, it decides how long the ranks may save."""

        async def ask() -> None:
            if await asyncio.to_thread(self._scheduler.is_ending, self._allocation.job_id):
                post(events.SchedulerEnding())

        if not self._asking or self._asking.done():
            self._asking = background(ask())
