"""Reserve hosts, and keep a hub and warm templates on them."""

import math
import os
import shlex
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from torchcrew.client.hub import OwnHub
from torchcrew.client.hub_start import new_name
from torchcrew.client.jobs import job_file, sync
from torchcrew.client.jobs.job import Job, connection, environment, load, without_hub
from torchcrew.client.jobs.job_file import JobRecord
from torchcrew.client.jobs.project import project_root
from torchcrew.client.jobs.routes import DialError, DialFailure, connect
from torchcrew.client.options import app as apps
from torchcrew.client.options import plan
from torchcrew.client.options.command import parse_command
from torchcrew.client.options.launch import LaunchOptions, launch_options
from torchcrew.client.options.preview import describe_preload
from torchcrew.client.run import RunClient
from torchcrew.cluster.hosts import Host
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol.calls import refuse_while_importing
from torchcrew.protocol.spec import Command, HubConfig, Project, RunSpec
from torchcrew.system.files import StrPath
from torchcrew.system.folders import state_root
from torchcrew.system.processes import our_python
from torchcrew.text import as_text, say

if TYPE_CHECKING:
    from torchcrew.schedulers.request import BatchRequest

SCHEDULERS = ("local", "local_cwd", "ssh", "slurm", "pbs")
_BATCH = ("slurm", "pbs")
_OUR_KEYS = ("setup", "hosts", "hostfile", "starter", "sync_dir", "sync_limit_mb")
_HUB_SECONDS = 600  # Setup lines may install things.
_ROUTE_SECONDS = 120


def serve(
    app: Any,
    scheduler: str = "local",
    scheduler_cfg: Mapping[str, Any] | None = None,
    *,
    state_path: StrPath | None = None,
    preload: Sequence[str] = (),
    idle_timeout: float | None = 3600,
) -> Job:
    """Reserve hosts and import torch on them, so that each `run_spmd()` starts at once.

    It returns when the job is ready, and the job outlives this process.

    Args:
        app: a command list, such as ["torchrun", "--nproc-per-node=4", "train.py"], or a torchx
            AppDef with one role.
        scheduler: "local", "ssh", "slurm" or "pbs".
        scheduler_cfg: options of sbatch or qsub, such as {"partition": "gpu", "time": "1:00:00"},
            and ours: `setup` (lines of bash), `hosts`, `hostfile`, `starter`, `sync_dir` and
            `sync_limit_mb`.
        state_path: the job file, by default .torchcrew/job.json.
        preload: installed packages to keep imported, such as "transformers".
        idle_timeout: seconds without a run after which the job ends. None is never.
    """
    refuse_while_importing("serve")
    name = new_name()
    wanted = apps.read_app(app, name, plan.working_directory())
    packages = launch_options({"preload": as_text(preload) if preload else None})
    wanted.options = wanted.options.over(packages)
    return JobRequest(name, wanted, scheduler, scheduler_cfg or {}, idle_timeout).serve(state_path)


def _replace_only_ended(path: str) -> None:
    if os.path.lexists(path):
        earlier = load(path)
        if (status := earlier.status()).state != "ended":
            state = f"{status.state}: {status.detail}" if status.detail else status.state
            raise UsageError(
                f"{path} belongs to a job that is {state}. Use that job, end it with "
                "torchcrew stop, or give this one another path"
            )
        job_file.remove(path, job_file.read(path))


class JobRequest:
    """A job as it was asked for. Making one checks everything that can be checked from here."""

    def __init__(
        self,
        name: str,
        app: apps.App,
        scheduler: str,
        cfg: Mapping[str, Any],
        idle_timeout: float | None,
    ) -> None:
        if scheduler not in SCHEDULERS:
            raise UsageError(
                f"there is no scheduler {scheduler!r}; choose local, ssh, slurm or pbs"
            )
        self._app, cwd = app, plan.working_directory()
        self._passed = {key: value for key, value in cfg.items() if key not in _OUR_KEYS}
        if self._passed and scheduler not in _BATCH:
            raise UsageError(
                f"the {scheduler} scheduler has no option {next(iter(self._passed))!r}; "
                f"it takes {', '.join(_OUR_KEYS)}"
            )
        named = {key: as_text(cfg[key]) for key in ("hosts", "hostfile", "starter") if cfg.get(key)}
        options = app.options.over(launch_options(named))
        self._options = apps.with_variables(options)
        lines = (
            [cfg["setup"]] if isinstance(cfg.get("setup"), str) else list(cfg.get("setup") or ())
        )
        self._setup = (f"cd {shlex.quote(cwd)} 2>/dev/null || true", *lines) if lines else ()
        self._sync_dir = cfg.get("sync_dir")
        self.record = JobRecord(
            name=name,
            scheduler=scheduler.removesuffix("_cwd"),
            cwd=cwd,
            argv=options.argv(),
            env=self._app.env,
            sync_limit_mb=_positive(cfg.get("sync_limit_mb", sync.LIMIT_MB), "sync_limit_mb"),
        )
        self._command = Command("code")
        if options.command and not lines:  # A typing mistake should not cost a wait in the queue.
            self._command = parse_command(self._options, cwd, os.environ, lambda _: None)
        self._warming_spec(Job("", self.record))
        idle = _positive(idle_timeout, "idle_timeout") if idle_timeout else None
        config = _hosts(self.record.scheduler, self._options, bool(lines))
        self.config = replace(config, name=name, served=True, idle_timeout=idle)

    def _warming_spec(self, job: Job) -> RunSpec:
        spec = plan.run_spec(self._options, self._command, self.record.cwd, environment(job, {}))
        return replace(spec, layout=replace(spec.layout, hosts=None, total=None))

    def describe(self) -> str:
        if self.config.batch:
            from torchcrew.schedulers import batch

            return batch.describe(self.record.scheduler, self._request("..."))
        hosts = ", ".join(host.name for host in self.config.hosts) or socket.gethostname()
        preload = describe_preload(self._warming_spec(Job("", self.record)))
        return "\n".join([f"hosts:  {hosts}", *preload, f"run:    {shlex.join(self.record.argv)}"])

    def serve(self, state_path: StrPath | None) -> Job:
        """Start the job, and return when it is ready."""
        path = job_file.absolute(state_path)
        with job_file.claimed(path):
            _replace_only_ended(path)
            job = Job(path, self.record)
            try:
                self._start(path)
                with connection(job) as channel:
                    RunClient(channel, self._warming_spec(job), warm_only=True).result()
                if not os.path.exists(path):  # A stop came before the hub listened, and found none.
                    raise TorchcrewError("the job was stopped while it started")
            except BaseException:
                with suppress(TorchcrewError):
                    job.stop()
                raise
        return job

    def _start(self, path: str) -> None:
        record = self.record
        if self.config.batch or self.config.starter:
            record.project = _mark_project(record, self._sync_dir)
        self.config = plan.with_keys(replace(self.config, project=record.project))
        if self.config.batch:
            self._start_batch(path)
            return
        record.host = socket.gethostname()
        record.log = os.path.join(os.path.dirname(path), f"{record.name}.log")
        job_file.write(path, record)
        with open(os.open(record.log, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as log:
            hub = OwnHub(replace(self.config, setup=self._setup), log=log)
        if not hub.detach():
            raise TorchcrewError(f"the job's hub did not start: {job_file.log_tail(record, 10)}")

    def _request(self, config: str) -> "BatchRequest":
        from torchcrew.schedulers.request import BatchRequest

        # Not beside the job file: a job that cannot open its log fails, and that folder may be
        # one that only this host has.
        return BatchRequest(
            name="torchcrew",
            command=our_python("hub.main", "0"),
            cwd=None,
            log_path=os.path.join(state_root(), f"{self.record.name}.log"),
            env=dict(os.environ),
            nodes=plan.layout(self._options).hosts,
            options=self._passed,
            setup=self._setup,
            cpus=self._app.cpus,
            gpus=self._app.gpus,
            memory_mb=self._app.memory_mb,
            stdin=config,
            elastic=bool(self._options.min_nodes),
        )

    def _start_batch(self, path: str) -> None:
        from torchcrew.client.jobs.submit import submit
        from torchcrew.schedulers import batch

        record = self.record
        record.keys = self.config.keys
        queued = submit(record.scheduler, self._request(msgspec.json.encode(self.config).decode()))
        record.job_id, record.log = queued.id, str(queued.log)
        job_file.write(path, record)  # Before the wait, so that stop works from anywhere.
        try:
            record.host = batch.wait_until_running(record.scheduler, queued.id, say).host or ""
            _await_hub(record)
        except TorchcrewError as error:
            raise TorchcrewError(f"{error}\n{job_file.log_tail(record, 10)}".strip()) from None
        job_file.write(path, record)


def _await_hub(record: JobRecord) -> None:
    from torchcrew.schedulers import batch

    began = next_poll = time.monotonic()
    pauses = batch.pauses()
    while True:
        try:
            connect(record)[0].close()
            if record.route != "tls":  # The hub may have come up after TLS was tried.
                record.route = ""
                connect(record)[0].close()
            return
        except DialError as error:
            failure = error
        waited = time.monotonic() - began
        if began + waited >= next_poll:
            next_poll = time.monotonic() + next(pauses)
            state, detail = without_hub(record, failure)
            if state == "ended":
                raise TorchcrewError(f"job {record.job_id} ended before it could be used")
            if waited > (_HUB_SECONDS if failure.failure is DialFailure.NO_HUB else _ROUTE_SECONDS):
                raise TorchcrewError(f"job {record.job_id} is running, but {detail}")
        time.sleep(min(10.0, 0.1 + waited / 5))  # A dial may start a step, which Slurm records.


def _hosts(scheduler: str, options: LaunchOptions, has_setup: bool) -> HubConfig:
    named, wrapping = plan.named_hosts(options), plan.wrapping(options)
    if scheduler in _BATCH:
        if named:
            raise UsageError(f"{scheduler} picks the hosts; drop the host list, or serve by ssh")
        return HubConfig(
            name="",
            batch=True,
            starter=options.starter,
            wrapping=wrapping,
            min_hosts=options.min_nodes,
        )
    if scheduler == "ssh" and not named:
        raise UsageError("the ssh scheduler needs the option hosts or hostfile, as in hosts=a,b")
    if scheduler == "local" and (named or (plan.layout(options).hosts or 1) > 1):
        raise UsageError("the local scheduler has one host; for more, choose ssh, slurm or pbs")
    config = plan.placement(options, os.environ) if named else HubConfig(name="", wrapping=wrapping)
    if wrapping.options and not config.starter:
        raise UsageError("--starter-option: the local scheduler has no starter; drop it")
    if (has_setup or wrapping.prefix) and not config.starter:  # Those come on the way to an agent.
        return replace(config, hosts=config.hosts or (Host(socket.gethostname()),), starter="ssh")
    return config


def _mark_project(record: JobRecord, parent: object) -> Project:
    root = project_root(record.cwd)
    marker = os.path.join(".torchcrew", f"{record.name}.shared")
    try:
        job_file.make_ignored_folder(os.path.join(root, ".torchcrew"))
        open(os.path.join(root, marker), "w").close()
    except OSError:  # A read-only folder is taken to be shared wherever it exists.
        marker = "."
    return Project(root, marker, str(parent) if parent else None)


def _positive(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise UsageError(f"{name}={value!r} must be a number above 0")
