"""The signals that mean something between our processes."""

import signal

# Makes faulthandler dump a rank's stacks, which needs no GIL. Scripts have other uses for USR1/2.
DUMP_SIGNAL: int = getattr(signal, "SIGINFO", 0) or getattr(signal, "SIGRTMIN", 0) + 9
STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
