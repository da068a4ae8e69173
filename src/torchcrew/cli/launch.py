"""torchcrew launch: one run, on a hub that lives no longer than it."""

import os
import shlex
import socket
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

from msgspec.structs import replace

from torchcrew.client import hub_start
from torchcrew.client.hub import OwnHub
from torchcrew.client.hub_start import new_name
from torchcrew.client.options import handover, plan
from torchcrew.client.options.command import parse_command
from torchcrew.client.options.launch import launch_options, launch_parser, parse_launch
from torchcrew.client.options.preview import describe_run
from torchcrew.client.options.rendezvous import plan_rendezvous
from torchcrew.cluster.environment import END_FILE
from torchcrew.cluster.hosts import is_this_host
from torchcrew.protocol.spec import HubConfig, Rendezvous, RunSpec, Streams
from torchcrew.schedulers.allocation import current_allocation, in_batch_job, in_slurm_step
from torchcrew.system.network import LOOPBACK
from torchcrew.system.processes import FORWARDED, STOPPING, become, our_python
from torchcrew.system.run_records import ID_VARIABLE
from torchcrew.system.signals import ignore_quietly
from torchcrew.text import GO_ON, say

DESCRIPTION = (
    "Run COMMAND on every accelerator of this machine, or of the Slurm or PBS job around it. "
    "COMMAND is train.py, python3 train.py, -m module or any program. "
    "Everything after it is passed on untouched."
)
_REQUEUED = "The job returns to the queue, unless it is being ended: then submit it again to go on"
_RESUBMIT = "To go on from its last checkpoint, submit the same job or run the same command again"


def launch(argv: list[str]) -> int:
    end_file = os.environ.pop(END_FILE, "")
    try:
        with ExitStack() as snapshot:
            return _launch(argv, snapshot)
    finally:
        hub_start.give_up_guess()
        with suppress(OSError):
            os.utime(end_file)


def _launch(argv: list[str], snapshot: ExitStack) -> int:
    typed = launch_options(vars(parse_launch(launch_parser("launch", DESCRIPTION), argv)))
    if "TORCHCREW_SUBMITTED" in os.environ:
        from torchcrew.client.jobs.snapshot import as_submitted

        typed = snapshot.enter_context(as_submitted(typed))
    submitted = os.environ.pop(ID_VARIABLE, "")
    cwd, env = plan.working_directory(), dict(os.environ)
    requeued = env.pop("TORCHCREW_REQUEUE", "") == "1"  # Not for a job that the script submits.
    options = typed.with_variables(env)
    program = parse_command(options, cwd, env, say)
    if reason := handover.needs_torchrun(options):
        command = handover.torchrun_command(typed, program, reason)  # It reads PET_ itself.
        say(f"{reason}, so torchrun runs this launch")
        if in_batch_job(env):  # The scheduler's warning would kill torchrun.
            ignore_quietly(FORWARDED)
            if idle := handover.idle_under_torchrun(options, env):
                say(idle)
        _record_handover(submitted, plan.base_spec(program, cwd, env), options.dry_run)
        return _hand_over(command, env, options.dry_run)
    joining = plan_rendezvous(options, env)
    options, unused = joining.options, joining.unused
    spec = plan.run_spec(options, program, cwd, env)
    if rendezvous := joining.rendezvous:
        if not rendezvous.job_id:
            from torchcrew.client.script.traits import traits

            own = traits(spec.command, cwd, env, numbered=rendezvous.node_rank is not None)
            rendezvous = replace(rendezvous, traits=own)
        config = HubConfig(name=new_name(), rendezvous=rendezvous)
    else:
        config = plan.placement(options, env)
    if len(config.hosts) <= 1 and spec.master_addr not in (None, LOOPBACK, "localhost"):
        unused += (f"the address {spec.master_addr}",)  # One host listens on loopback.
    plan.remark_on(options, unused)
    if options.direct:
        command, env = handover.direct_command(options, spec, config)
        _record_handover(submitted, spec, options.dry_run)
        return _hand_over(command, env, options.dry_run)
    if options.dry_run:
        print(_describe(config, spec, env))
        return 0
    plan.open_logs(options, spec)
    # Through the hub's own descriptor, rank 0 gets a real file or terminal.
    inherit = config.starter is None
    if started := hub_start.take_guess() if inherit and not config.rendezvous else None:
        config = replace(config, name=started.name)
    hub_start.give_up_guess()
    hub = OwnHub(plan.with_keys(config), started, inherit_stdin=inherit)
    try:
        from torchcrew.client.run import RunClient

        spec = replace(spec, streams=Streams(stdin="inherit" if inherit else "forward"))
        go_on = _REQUEUED if requeued else _RESUBMIT if in_batch_job(env) else GO_ON
        stopping = options.signals_to_handle or STOPPING
        run = RunClient(
            hub.channel,
            spec,
            as_command=True,
            stopping=stopping,
            go_on=go_on,
            record_id=submitted or config.name,
            is_submitted=bool(submitted),
        )
        with _slurm_signals(config, env, hub):
            status = run.execute()
    finally:
        hub.close()
    snapshot.close()  # Its outputs reach the project before a requeue ends this process.
    if run.ended and run.ended.preempted and requeued:
        _requeue(env, run.ended.status - 128)
    return status


def _slurm_signals(
    config: HubConfig, env: dict[str, str], hub: OwnHub
) -> AbstractContextManager[None]:
    """When a grace time begins, Slurm signals only the job's steps. A run may have none."""
    has_step = config.starter == "srun" or in_slurm_step(env)
    job = current_allocation(env) if env.get("SLURM_JOB_ID") and not has_step else None
    here = [host.name for host in job.hosts if is_this_host(host.name, env)] if job else []
    if not here:
        return nullcontext()
    from torchcrew.client.step_signals import step_signals

    return step_signals(here[0], env, hub.process.send_signal)


def _record_handover(submitted: str, spec: RunSpec, dry_run: bool | None) -> None:
    """The other launcher takes this process's place, so the record can tell whether it lives."""
    from torchcrew.client.recorder import RunRecorder

    if not dry_run:
        RunRecorder(submitted or new_name(), spec, None, is_submitted=bool(submitted)).close()


def _hand_over(command: list[str], env: dict[str, str], dry_run: bool | None) -> int:
    hub_start.give_up_guess()
    if dry_run:
        print(shlex.join(command))
    elif "TORCHCREW_SNAPSHOT_COPY" in env:
        from torchcrew.client.jobs.snapshot import run_as_child

        return run_as_child(command, env)
    else:
        become(command, env)
    return 0


def _describe(config: HubConfig, spec: RunSpec, env: dict[str, str]) -> str:
    from torchcrew.schedulers.starters import agent_starts

    hosts = [f"{host.name}:{host.slots}" if host.slots else host.name for host in config.hosts]
    layout = spec.layout
    if layout.total or layout.per_host:
        ranks = f"{layout.total} in all" if layout.total else f"{layout.per_host} on each host"
    else:
        ways = ["accelerator", "slot"][:: -1 if config.slots_first else 1]
        ranks = f"one for each {', else '.join(ways)}, else host"
    lines = [f"hosts:  {', '.join(hosts) or socket.gethostname()}", f"ranks:  {ranks}"]
    if config.rendezvous:
        lines[0] = _describe_rendezvous(config.rendezvous, spec)
    if config.starter:
        names = [host.name for host in config.hosts]
        agent = our_python("agent.main", "...")
        starts = agent_starts(config.starter, names, agent, env, wrapping=config.wrapping)
        lines += [f"agents: {shlex.join(start.argv)}" for start in starts]
    lines += describe_run(spec)
    return "\n".join(lines)


def _describe_rendezvous(rendezvous: Rendezvous, spec: RunSpec) -> str:
    count = " to ".join(map(str, dict.fromkeys(filter(None, (spec.min_hosts, spec.layout.hosts)))))
    place = "" if rendezvous.node_rank is None else f"; this is node {rendezvous.node_rank}"
    return (
        f"hosts:  {count}, whose launchers meet at {rendezvous.host}, port {rendezvous.port}{place}"
    )


def _requeue(env: dict[str, str], number: int) -> None:
    from torchcrew.schedulers import batch

    job = current_allocation(env)
    # Under Slurm, a SIGTERM to a job that still runs is a preemption. PBS sends it at a qdel.
    if job and (number in FORWARDED or job.scheduler == "slurm"):
        batch.requeue(job.scheduler, job.job_id)
