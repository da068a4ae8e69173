"""pbs_tmrsh commands, for use inside a PBS job."""

from torchcrew.schedulers.start import Start, bootstrap_variables


def agent_starts(hosts: list[str], command: list[str], env: dict[str, str]) -> list[Start]:
    # pbs_tmrsh runs no shell, and passes on nothing that the job's script exported.
    variables = [f"{name}={value}" for name, value in bootstrap_variables(env).items()]
    return [
        Start(["pbs_tmrsh", host, "/usr/bin/env", *variables, *command, str(index)], env, [host])
        for index, host in enumerate(hosts)
    ]
