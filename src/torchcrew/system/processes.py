"""Starting, signalling and ending our own processes, with their threads and descendants."""

import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from torchcrew.errors import UsageError

if TYPE_CHECKING:
    import psutil

# Makes faulthandler dump a rank's stacks, which needs no GIL. Scripts have other uses for USR1/2.
DUMP_SIGNAL: int = getattr(signal, "SIGINFO", 0) or getattr(signal, "SIGRTMIN", 0) + 9
STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
WATCHER_THREAD = "torchcrew-watch"

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_GRACE = 0.5  # multiprocessing's resource tracker needs a moment to remove its semaphores.
_UNKILLABLE = 4.0
_STOPPED = ("stopped", "tracing-stop")
_TASKS = "/proc/self/task"
_GLOO_SECONDS = 10.0


def our_python(module: str, *args: str, flags: Sequence[str] = (), first: str = "") -> list[str]:
    """The command that calls `main()` of torchcrew.MODULE in this interpreter, after `first`'s.

    Unlike -m, it keeps the working directory off sys.path, where a user's random.py or queue.py
    would shadow the standard library's.
    """
    calls = (f"from torchcrew.{each} import main;main()" for each in (first, module) if each)
    code = ";".join(["import sys;sys.path[:]=filter(None,sys.path)", *calls])
    return [sys.executable, *flags, "-c", code, *args]


def become(argv: list[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process with a program, which starts as it would from a shell."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        raise UsageError(f"cannot run {argv[0]}: {error.strerror}") from None


def stays_in_session() -> bool:
    """Whether our processes get a process group of their own, in place of a session.

    PBS suspends, signals and measures a job by its session. At a terminal, a mere group could not
    read its input.
    """
    if not os.environ.get("PBS_JOBID"):
        return False
    with suppress(OSError), open("/dev/tty", "rb", buffering=0):
        return False
    return True


def detached() -> dict[str, Any]:
    """Popen's options for a child that the signals to our own process group do not reach."""
    return {"preexec_fn": os.setpgrp} if stays_in_session() else {"start_new_session": True}


def _prctl(option: int, value: int | bytes) -> bool:
    if sys.platform != "linux":
        return False
    import ctypes

    return bool(ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0)


def die_with_parent(enabled: bool = True) -> None:
    """Have Linux kill this process when its parent exits."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if enabled else 0)


def name_process(name: str) -> None:
    """The name that top shows. Forks would otherwise all look like their template."""
    _prctl(_PR_SET_NAME, name.encode()[:15])


def name_watcher_thread(name: bytes = WATCHER_THREAD.encode()) -> bytes:
    """Mark the calling thread, and those that it starts, as watchers whose work is not the rank's.

    Returns its earlier name, which a second call can give back to it.
    """
    with suppress(OSError), open("/proc/thread-self/comm", "r+b", buffering=0) as file:
        earlier = file.read().removesuffix(b"\n")
        file.write(name)
        return earlier
    return b""


class Descendants:
    """This process's descendants, kept track of so that none outlives its run.

    On Linux, orphans become its children. Elsewhere `remember` must see them in time.
    """

    def __init__(self) -> None:
        self.adopts = _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._seen: set[psutil.Process] = set()

    def remember(self) -> "set[psutil.Process]":
        """All that live now, including those that were seen before they were orphaned."""
        import psutil

        found = set()
        for root in (psutil.Process(), *(() if self.adopts else self._seen)):
            with suppress(psutil.Error):
                found.update([root] if root.pid != os.getpid() else [])
                found.update(root.children(recursive=True))
        self._seen = {process for process in found if _lives(process)}
        return self._seen

    def end(self, on_exit: Callable[[int, int], None] = lambda pid, status: None) -> None:
        """Send them all SIGTERM, then SIGKILL, and wait until they have exited."""
        started = time.monotonic()
        warned: set[int] = set()
        while reap(on_exit) or not self.adopts:
            elapsed = time.monotonic() - started
            living = self.remember()
            if elapsed > _UNKILLABLE or not (living or reap(on_exit)):
                return
            for process in living:
                with suppress(OSError):
                    if elapsed > _GRACE:
                        os.kill(process.pid, signal.SIGKILL)
                    elif process.pid not in warned:
                        warned.add(process.pid)
                        os.kill(process.pid, signal.SIGTERM)
            time.sleep(0.01)


def _lives(process: "psutil.Process") -> bool:
    import psutil

    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _status(pid: int) -> str:
    """psutil's word for it. Empty for a process that is gone, and for 0."""
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).status() if pid else ""
    return ""


def is_stopped(pid: int) -> bool:
    return _status(pid) in _STOPPED


def is_running(pid: int) -> bool:
    """False also for a process that is stopped."""
    return _status(pid) not in ("", "zombie", *_STOPPED)


def remove_openmp_file(pid: int) -> None:
    """LLVM's and Intel's OpenMP make one in each fork, and remove it only at a normal exit."""
    with suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


def reap(on_exit: Callable[[int, int], None]) -> bool:
    """Collect the children that have ended. Returns whether any remain."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if not pid:
            return True
        remove_openmp_file(pid)
        on_exit(pid, os.waitstatus_to_exitcode(status))


def await_gloo_threads() -> None:
    """Give up the GIL until none of Gloo's threads is ready to run. Only Linux can tell.

    After a collective has returned, its thread still needs the GIL to free the tensors. If it
    asks once the interpreter has begun to shut down, the process aborts. If a quick exit is
    going through all objects by then, older versions of torch print a warning for each tensor.
    """
    if not os.path.isdir(_TASKS):
        time.sleep(0.05)
        return
    deadline, quiet = time.monotonic() + _GLOO_SECONDS, 0
    # Twice, since a thread that waits for the GIL seems idle while we hold it to look.
    while quiet < 2 and time.monotonic() < deadline:
        time.sleep(0.0005)
        quiet = 0 if any(_runs(task) for task in os.listdir(_TASKS)) else quiet + 1


def _runs(task: str) -> bool:
    with suppress(OSError), open(f"{_TASKS}/{task}/stat", "rb") as stat:
        return b"(pt_gloo_runloop) R " in stat.read()
    return False
