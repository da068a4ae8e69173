"""What --agent-prefix and --starter-option add to the command that starts a host's agent."""

from msgspec import Struct

# Set beneath a prefix. The agent's own environment then holds what the image needs.
WRAPPED = "TORCHCREW_WRAPPED"
# An image need not have the launcher's Python, and then its own runs the agent.
_ANY_PYTHON = f'export {WRAPPED}=1; test -x "$0" && exec "$0" "$@"; exec python3 "$@"'
# A served job's host may lack the folder, and any other is named when the run finds it missing.
_IN_FOLDER = 'cd "$0" 2>/dev/null; exec "$@"'


class Wrapping(Struct, frozen=True):
    """Words to put before an agent's command, and options for its srun, mpiexec or ssh."""

    prefix: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    folder: str = ""  # Where the prefix was typed. Its paths, and what it mounts, depend on that.

    def around(self, command: list[str]) -> list[str]:
        """A command of our Python, as it runs on a host. Either part may enter a container."""
        if not (self.prefix or self.options):
            return command
        enter = ["/bin/sh", "-c", _IN_FOLDER, self.folder] if self.folder else []
        return [*enter, *self.prefix, "/bin/sh", "-c", _ANY_PYTHON, *command]
