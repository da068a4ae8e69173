"""Inside a submitted job: run its snapshot, or else say whether the project has changed."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from torchcrew.client.jobs import project
from torchcrew.client.jobs.submitted import SUFFIX, VARIABLE, Submitted
from torchcrew.client.options.launch import LaunchOptions
from torchcrew.errors import UsageError
from torchcrew.schedulers.allocation import current_allocation
from torchcrew.system.processes import FORWARDED
from torchcrew.system.working_copy import COPY, ORIGINAL, WorkingCopy, write_through
from torchcrew.text import say, some

_ARRAY_INDEX = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX")
# How often the job's new files are looked for, unless that would take more than this share of time.
_SHOW_SECONDS, _SHOW_SHARE = 2.0, 0.01


@contextmanager
def as_submitted(options: LaunchOptions) -> Iterator[LaunchOptions]:
    """The launch's options. In the block, the directory and environment are the snapshot's."""
    cwd, env = os.getcwd(), dict(os.environ)
    folder = Path(os.environ.pop(VARIABLE)).resolve()  # Not for a launch that the script makes.
    try:
        if folder.name.endswith(SUFFIX):
            with _working_copy(job := Submitted(folder), Path(cwd)) as copy:
                yield _relocate(options, job, copy)
        else:
            _say_changes(folder)
            yield options
    finally:
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)


def run_as_child(command: list[str], env: Mapping[str, str]) -> int:
    """In place of exec, after which nobody would hand the outputs back."""
    try:
        child = subprocess.Popen(command, env=env)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The scheduler sends it to the child too.
    for number in FORWARDED:
        signal.signal(number, lambda number, _: child.send_signal(number))
    return status if (status := child.wait()) >= 0 else 128 - status


def _say_changes(folder: Path) -> None:
    with suppress(UsageError):  # The job does not need its record.
        if changed := Submitted(folder).changed_files():
            say(
                f"the project has changed since this job was submitted ({some(changed)}), and "
                "the job runs it as it is now. To run what was submitted, use submit --snapshot"
            )


@contextmanager
def _working_copy(job: Submitted, cwd: Path) -> Iterator[WorkingCopy]:
    if not cwd.is_relative_to(job.root):
        raise UsageError(f"a setup line went to {cwd}, outside the snapshot of {job.root}; drop it")
    task = "".join(f"-{os.environ[name]}" for name in _ARRAY_INDEX if name in os.environ)
    copy, around = job.working_copy(f"work{task}"), current_allocation(os.environ)
    try:
        place = copy.build(f"{around.scheduler} {around.job_id}" if around else "", cwd)
        place.mkdir(parents=True, exist_ok=True)
        os.chdir(place)
    except OSError as error:
        raise UsageError(f"cannot copy the snapshot to {copy.folder}: {error}") from None
    os.environ.update({"PWD": str(place), COPY: str(copy.folder), ORIGINAL: str(copy.base)})
    say(f"running the snapshot in {copy.root}. What it writes there goes to the project")
    ended = threading.Event()
    showing = threading.Thread(target=_keep_showing, args=(copy, ended), daemon=True)
    showing.start()
    try:
        yield copy
    finally:
        ended.set()
        showing.join()
        copy.hand_back()


def _keep_showing(copy: WorkingCopy, ended: threading.Event) -> None:
    pause, is_last = _SHOW_SECONDS, False
    while not is_last:
        is_last, began = ended.wait(pause), time.monotonic()
        with suppress(OSError):  # The hand-back names what cannot reach the project.
            copy.show()
        pause = max(_SHOW_SECONDS, (time.monotonic() - began) / _SHOW_SHARE)


def _relocate(options: LaunchOptions, job: Submitted, copy: WorkingCopy) -> LaunchOptions:
    """Turn absolute paths of the project's code to the copy, in the command and for imports."""
    code = [name for name in job.files if name.endswith(project.CODE)]
    known = {".", *job.files, *(parent for name in code for parent in project.parents(name))}

    def moved(text: str) -> str:
        name = os.path.relpath(os.path.realpath(text), job.root) if os.path.isabs(text) else ""
        return str(copy.root / name) if name in known else text

    def moved_word(word: str) -> str:
        name, equals, value = word.partition("=")
        return moved(word) if word.startswith("/") else name + equals + moved(value)

    installed = [moved(path) for path in _editable_paths(code) if moved(path) != path]
    for name, more in (("PATH", []), ("PYTHONPATH", installed)):
        given = os.environ[name].split(os.pathsep) if os.environ.get(name) else []
        if paths := dict.fromkeys([*map(moved, given), *more]):
            os.environ[name] = os.pathsep.join(paths)
    if options.log_dir:
        write_through(Path(options.log_dir).expanduser())
    return replace(options, command=tuple(map(moved_word, options.command)))


def _editable_paths(code: list[str]) -> Iterator[str]:
    """The folders from which this Python imports, by sys.path or by an editable install's hook."""
    yield from sys.path[0 if getattr(sys.flags, "safe_path", False) else 1 :]
    parts = {part.removesuffix(".py") for name in code for part in name.split("/")[:3]}
    for finder in sys.meta_path:
        for name in sorted(filter(str.isidentifier, parts)) if finder is not PathFinder else ():
            if (spec := finder.find_spec(name, None)) is None:
                continue
            for place in spec.submodule_search_locations or [spec.origin or ""]:
                yield os.path.dirname(place)
