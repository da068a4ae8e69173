"""An mpiexec with the options and the task variables of PALS on Aurora, which give no size."""

import argparse
import os
import shutil
import uuid
from pathlib import Path

_TASK = """
export PALS_RANKID=$PMI_RANK PMIX_RANK=$PMI_RANK PALS_NODEID=$((PMI_RANK / {ppn})) PALS_DEPTH=1
export PALS_LOCAL_RANKID=$MPI_LOCALRANKID PALS_LOCAL_SIZE=$MPI_LOCALNRANKS PALS_APID={apid}
env -u PMI_RANK -u PMI_SIZE -u PMI_FD -u MPI_LOCALRANKID -u MPI_LOCALNRANKS "$@" && exit
status=$?
echo "$HOSTNAME: rank $PALS_RANKID exited with code $status" >&2
{abort} && echo "cmd=abort exitcode=$status" >&$PMI_FD
exit $status
"""


def _parse(argv):
    parser = argparse.ArgumentParser("mpiexec", allow_abbrev=False)
    parser.add_argument("--version", action="version", version="mpiexec version 1.8.0 revision 0")
    parser.add_argument("-n", "--np", type=int, default=1)
    parser.add_argument("--ppn", type=int)
    parser.add_argument("--hostfile", default=os.environ.get("PBS_NODEFILE"))
    parser.add_argument("--wdir", default=os.getcwd())
    parser.add_argument("--env", action="append", default=[])
    for option in ("--hosts", "--cpu-bind", "--depth"):
        parser.add_argument(option)
    for switch in ("--envall", "--line-buffer", "--no-transfer", "--no-abort-on-failure"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)
    if ":" in (options.hosts or ""):
        parser.error("--hosts takes no slot counts")
    if not options.hosts and not options.hostfile:
        parser.error("no host list provided")
    return options


def main(home, *argv):
    options = _parse(argv)
    listed = (options.hosts or Path(options.hostfile).read_text()).replace(",", " ").split()
    hosts = list(dict.fromkeys(listed))
    ppn = options.ppn or -(-options.np // len(hosts))
    os.environ.update(setting.split("=", 1) for setting in options.env)
    abort = "false" if options.no_abort_on_failure else "true"
    task = _TASK.format(ppn=ppn, apid=uuid.uuid4(), abort=abort)
    hydra = ["mpiexec.mpich", "-launcher", "ssh", "-rmk", "user", "-n", str(options.np)]
    hydra += ["-hosts", ",".join(f"{host}:{ppn}" for host in hosts), "-wdir", options.wdir]
    if options.no_abort_on_failure:
        hydra.append("-disable-auto-cleanup")
    program = shutil.which(hydra[0], path=os.defpath)
    os.execv(program, [*hydra, "/bin/bash", "-c", task, "bash", *options.command])
