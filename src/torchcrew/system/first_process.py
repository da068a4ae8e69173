"""The duties of process 1, for when the command is the first process of a container."""

import os
import signal
from contextlib import suppress

_SI_KERNEL = 0x80
_NOT_PASSED_ON = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def serve_as_init() -> None:
    """Return in a child, while this process passes signals on to it and reaps every orphan.

    The kernel drops a signal that process 1 does not handle, and makes it every orphan's parent.
    """
    signals = signal.valid_signals() - _NOT_PASSED_ON
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # That would discard exit statuses.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    child = os.fork()
    if child == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    while True:
        info = signal.sigwaitinfo(signals)
        # A terminal has sent Ctrl-C to the child too, and a second would leave no time to save.
        heard = info.si_code == _SI_KERNEL and info.si_signo != signal.SIGHUP
        if info.si_signo != signal.SIGCHLD and not heard:
            os.kill(child, info.si_signo)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    status = os.waitstatus_to_exitcode(ended[1])
                    os._exit(status if status >= 0 else 128 - status)
