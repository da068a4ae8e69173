"""Join standard input and output to a hub's socket, for a client that comes by ssh or srun."""

import os
import socket
import sys
import threading
from contextlib import suppress

from torchcrew.system.folders import socket_path

READY = b"\xc1relay\n"  # Whatever comes before it is a login script's.
NO_HUB = os.EX_UNAVAILABLE  # An exit status, which ssh and srun pass on and do not use themselves.


def copy(source: int, target: int) -> None:
    with suppress(OSError):
        while data := os.read(source, 1 << 16):
            while data:
                data = data[os.write(target, data) :]


def relay_stdio(peer: socket.socket) -> None:
    """Copy in both directions, and exit this process when either ends."""

    def copy_then_exit(source: int, target: int) -> None:
        copy(source, target)
        os._exit(0)

    threading.Thread(target=copy_then_exit, args=(0, peer.fileno()), daemon=True).start()
    copy_then_exit(peer.fileno(), 1)


def main() -> None:
    """Arguments: the job's name, and the folder of its sockets."""
    hub = socket.socket(socket.AF_UNIX)
    try:
        hub.connect(socket_path(*sys.argv[1:]))
    except OSError as error:
        print(f"no hub listens on {socket.gethostname()}: {error.strerror}", file=sys.stderr)
        sys.exit(NO_HUB)
    os.write(1, READY)

    relay_stdio(hub)
