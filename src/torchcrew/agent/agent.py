"""The agent: it does on one host what the hub asks."""

import asyncio
import os
import shutil
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from torchcrew.agent import rank_env
from torchcrew.agent.attempt import LocalAttempt
from torchcrew.agent.forking import why_no_fork
from torchcrew.agent.mirror import Mirror
from torchcrew.agent.preload_plan import PreloadPlan
from torchcrew.agent.streams import Send
from torchcrew.agent.template import TemplateProcess
from torchcrew.agent.template_start import template_env
from torchcrew.agent.template_wait import wait_for_template
from torchcrew.agent.usage import usage
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import RunSpec, SetupChanges, pack, unpack
from torchcrew.system.event_loop import background
from torchcrew.system.folders import make_folder
from torchcrew.system.network import check_gloo_interfaces, interface_names, listen
from torchcrew.system.other_users import refuse_open_store
from torchcrew.system.resources import may_have_accelerators, usable_cpus

_SLOW_EXIT_SECONDS = 60.0


class HubEnd(Protocol):
    """An agent's way to its hub."""

    on_message: Callable[[Any], None]

    def send(self, message: m.Message, /) -> None: ...


class Agent:
    """Answers the hub on `link`. A `remote` one is on another host than the user."""

    def __init__(self, link: HubEnd, *, remote: bool, setup: SetupChanges) -> None:
        self._link, self._remote, self._setup = link, remote, dict(setup)
        self._config = m.Configure("", "", 0)
        self._folder = ""
        self._mirror: Mirror | None = None
        self._template: TemplateProcess | None = None
        self._has_run = False
        self._one_at_a_time = asyncio.Lock()  # A spare may be called on while it is warming.
        # These belong to one attempt, and Finish drops them.
        self._listener: socket.socket | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._attempt: LocalAttempt | None = None
        link.on_message = self._on_message

    def close(self) -> None:
        if self._template:
            self._template.end()
        if self._mirror:
            self._mirror.remove()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _on_message(self, message: m.HubToAgent) -> None:
        match message:
            case (
                m.Signal()
                | m.Written()
                | m.Input()
                | m.DebugLine()
                | m.Payload()
                | m.ResultTaken()
                | m.Resize()
                | m.StopWaiting()
                | m.SaveLastCall()
                | m.SampleFaster()
            ):
                if self._attempt:
                    self._attempt.control(message)
            case m.Configure():
                self._answer(message, self._configure(message))
            case m.Prepare():
                task = self._answer(message, self._prepare_in_turn(message))
                self._preparing = task if message.run else self._preparing
            case m.Start():
                self._start(message)
            case m.GetSnapshots():
                self._answer(message, self._snapshots(message.token))
            case m.GetUsage():
                self._answer(message, usage(self._attempt.pids() if self._attempt else {}, message))
            case m.Finish():
                self._answer(message, _finish(self._release()))
            case m.FileChunk():
                if self._mirror:
                    self._mirror.write(message)
            case m.Commit():
                self._answer(message, self._commit(message))
            case m.Lease():
                pass  # In the hub's own process, it is never out of reach.

    def _send_event(self, attempt: m.AttemptId, event: m.AttemptEvent) -> None:
        self._link.send(m.FromAttempt(attempt, event))

    def _answer(
        self, question: m.Question, work: Coroutine[Any, Any, m.Answer]
    ) -> "asyncio.Task[None]":
        async def respond() -> None:
            try:
                answer = await work
            except TorchcrewError as error:
                answer = m.Refusal(error)
            except OSError as error:
                answer = m.Refusal(UsageError(str(error)))
            answer.token = question.token
            self._link.send(answer)

        task = background(respond())
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it begins.
        return task

    async def _configure(self, config: m.Configure) -> m.Answer:
        self._config = config
        self._setup.update(config.setup)
        self._folder = make_folder(config.name)
        project = config.project
        if project and not os.path.exists(os.path.join(project.root, project.marker)):
            self._mirror = Mirror(project, config.name)
        return m.Configured(mirrored=self._mirror is not None)

    async def _commit(self, commit: m.Commit) -> m.Answer:
        if self._mirror:
            self._mirror.commit(commit.removed)
        return m.Done()

    async def _prepare_in_turn(self, request: m.Prepare) -> m.Answer:
        async with self._one_at_a_time:
            return await self._prepare(request)

    async def _prepare(self, request: m.Prepare) -> m.Answer:
        send = partial(self._send_event, request.id)
        spec, env = self._localize(request.spec)
        _check_paths(spec, env, programs=request.run)
        check_gloo_interfaces(env)
        answer = m.Prepared(cpus=usable_cpus())
        answer.address = _address_of(spec.interface) if spec.interface else ""
        if request.first:
            if request.alone:
                refuse_open_store(env)
            self._listener = _bind_store(spec, request.alone)
            answer.port = self._listener.getsockname()[1]
        plan = PreloadPlan(spec, env)
        template = await self._template_for(plan, env, send)
        if output := template.take_output():
            send(m.Notice(NoticeCode.IMPORT_OUTPUT, {"output": output}))
        per_host, total_is_enough = spec.layout.per_host, request.alone and spec.layout.total
        decides_ranks = per_host in ("auto", "gpu", "xpu") or not (per_host or total_is_enough)
        # What our torch sees says nothing of another program.
        if decides_ranks or (request.has_gpus and spec.command.kind != "program"):
            devices = await self._count_devices(template, plan, env, send)
            answer.accelerator, answer.accelerators = devices.kind, devices.count
        if request.run:
            self._attempt = LocalAttempt(self._config, plan, env, template, send)
        return answer

    def _localize(self, spec: RunSpec) -> tuple[RunSpec, dict[str, str]]:
        """The run and its environment as this host should see them."""
        env = unpack(spec.env)
        if self._remote:
            env = rank_env.on_host(env, os.environ)
        env = rank_env.after_setup(env, self._setup)
        if self._mirror:
            spec, env = self._mirror.relocate(spec, env)
        env["PWD"] = spec.cwd if self._remote else env.get("PWD", spec.cwd)
        return spec, env

    async def _await_earlier_ranks(self, send: Send) -> None:
        """A killed rank holds its device's memory until it has exited, which can take a while."""
        if self._template and self._template.lingering:
            host, limit = self._config.host, _SLOW_EXIT_SECONDS
            send(m.Notice(NoticeCode.SLOW_EXIT, {"host": host, "limit": limit}))
            deadline = time.monotonic() + limit
            while self._template.lingering and time.monotonic() < deadline:
                await self._template.kill_all()

    async def _template_for(
        self, plan: PreloadPlan, env: dict[str, str], send: Send
    ) -> TemplateProcess:
        spec, host = plan.spec, self._config.host
        ours = template_env(env, spec.cwd, spec.early_variables)
        fork, template = not why_no_fork(spec), self._template
        if template and not template.death:
            await wait_for_template(template, plan, host, send)  # An earlier run's work.
            await self._await_earlier_ranks(send)
        while True:
            if not template or template.death or (fork and not template.suits(ours)):
                if template:
                    template.end()
                packages = plan.packages if fork else ()
                template = self._template = TemplateProcess(packages, ours, self._folder)
                await wait_for_template(template, plan, host, send)
            if not fork:
                return template
            template.begin(plan.request())
            await wait_for_template(template, plan, host, send)
            if not template.summary.is_stale:
                break
            template.end()
        plan.on_template(template.summary)
        for module in spec.preload:
            if reason := plan.why_left(module):
                send(m.Notice(NoticeCode.NOT_PRELOADED, {"module": module, "reason": reason}))
        return template

    async def _count_devices(
        self, template: TemplateProcess, plan: PreloadPlan, env: dict[str, str], send: Send
    ) -> m.Devices:
        if env.get("TORCHCREW_DEVICE", "").lower() == "cpu":
            return m.Devices()
        if not may_have_accelerators():
            return m.Devices()  # Spares --no-fork an import of torch.
        template.begin(m.CountDevices(pack(env | plan.spec.device_masks)))
        await wait_for_template(template, plan, self._config.host, send)
        if error := template.devices.error:
            raise TorchcrewError(
                f"the count of the accelerators on {self._config.host} {error}. "
                "Check the driver, or set TORCHCREW_DEVICE=cpu"
            )
        return template.devices

    def _start(self, start: m.Start) -> None:
        assert self._attempt
        self._attempt.start(start, self._listener, repeated=self._has_run)
        self._has_run = True

    async def _snapshots(self, token: int) -> m.Answer:
        return m.Snapshots(await self._attempt.snapshots(token) if self._attempt else [])

    def _release(self) -> LocalAttempt | None:
        """Let go of an attempt at once, since the next one's messages may be close behind."""
        if self._preparing:
            self._preparing.cancel()
        if self._listener:  # Not before: macOS can shut a socket that is only in transit.
            self._listener.close()
        attempt = self._attempt
        self._preparing = self._listener = self._attempt = None
        return attempt


async def _finish(attempt: LocalAttempt | None) -> m.Answer:
    if attempt:
        await attempt.finish()
    return m.Done()


def _bind_store(spec: RunSpec, alone: bool) -> socket.socket:
    """Bound before any rank starts and never let go, so that nobody can take the port."""
    try:
        return listen(spec.master_port, loopback=alone)
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {spec.master_port}: {os.strerror(error.errno or 0)}. "
            "Leave --master-port out, and a free one is chosen"
        ) from None


def _address_of(interface: str) -> str:
    import psutil

    entries = psutil.net_if_addrs().get(interface, [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in entries:
            if entry.family == family:
                return entry.address
    raise UsageError(
        f"--iface {interface}: no such interface has an address; there are "
        f"{', '.join(interface_names())}"
    )


def _check_paths(spec: RunSpec, env: dict[str, str], *, programs: bool) -> None:
    remedy = "Use a folder that all hosts share, or torchcrew serve, which copies the code"
    if not os.path.isdir(spec.cwd):
        raise UsageError(f"the working directory {spec.cwd} does not exist. {remedy}")
    kind, target = spec.command.kind, spec.command.target
    if not (programs and target) or kind in ("module", "code"):
        return
    if kind == "program" and "/" not in target:
        if not shutil.which(target, path=env.get("PATH")):
            raise UsageError(f"the program {target} is not on PATH")
    elif not os.path.exists(os.path.join(spec.cwd, target)):
        raise UsageError(f"{target} does not exist there. {remedy} that git does not ignore")
