"""Run compositions on ranks, many in each launch, and compare each with one plain process."""

import contextlib
import faulthandler
import os
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

import torchcrew as tc
from tests.differential.compositions import compose
from tests.differential.libraries import Crew, Plain
from tests.differential.script import Script
from tests.support.ranks import on_ranks

_TOLERANCE = 1e-9
_HANG_SECONDS = 60
_EXPECTED = re.compile(
    r"torchcrew: the loader resumes in pass .*\n"
    r"|torchcrew: step \d+ was saved at world size \d and is restored at \d\n"
    r"|.*reducer.cpp.* find_unused_parameters=True was specified .*\n"  # torch's own advice.
    r"|.*Warning: (TypedStorage is deprecated|DTensor random operators may).*\n(  .*\n)?"  # 2.6's.
)


def faults_of(compositions):
    """What is wrong, for each composition that fails."""
    faults = {}
    with tempfile.TemporaryDirectory(prefix="torchcrew-differential-") as root:
        folders = {c: Path(root, str(number)) for number, c in enumerate(compositions)}
        for folder in folders.values():
            folder.mkdir()
        for leg in range(max(len(c.legs) for c in compositions)):
            for ranks in range(1, 5):
                going = {
                    c: at for c, at in folders.items() if c not in faults and leg < len(c.legs)
                }
                tasks = [(c, at) for c, at in going.items() if c.legs[leg].ranks == ranks]
                faults |= _launch(tasks, leg, ranks)
        for c, folder in folders.items():
            if c not in faults and (difference := _difference(c, folder)):
                faults[c] = difference
    return {c: faults[c] for c in compositions if c in faults}


def _launch(tasks, leg, ranks):
    """Run a leg of each task. One that raises or hangs ends the ranks, and new ones go on."""
    faults = {}
    while tasks:
        failure = None
        try:
            on_ranks(ranks, _run_legs, tasks, leg)
        except tc.RunFailed as error:
            failure = error
        while tasks:
            (c, folder), *tasks = tasks
            logs = {log.stem: log.read_text() for log in sorted(folder.glob(f"leg-{leg}-*.log"))}
            news = {text: name for name, text in reversed(logs.items()) if _EXPECTED.sub("", text)}
            words = "".join(f"{name}:\n{text}" for text, name in reversed(news.items()))
            if not (folder / f"leg-{leg}-done").exists():
                faults[c] = words or str(failure)
                break
            if words:
                faults[c] = words
    return faults


def _run_legs(tasks, leg):
    torch.set_default_dtype(torch.float64)
    for c, folder in tasks:
        name = folder / f"leg-{leg}-rank-{tc.get_rank()}"
        with _watched(name.with_suffix(".log")):
            library = Crew(c, c.legs[leg], folder / "checkpoints")
            torch.save(Script(c, library, is_resumed=leg > 0).run(), name.with_suffix(".pt"))
            tc.barrier()
        (folder / f"leg-{leg}-done").touch()


@contextlib.contextmanager
def _watched(path):
    """Send stderr, with every warning and any exception, to a file. A hang ends the process."""
    stderr = os.dup(2)
    with path.open("w") as log, warnings.catch_warnings():
        warnings.simplefilter("default")
        os.dup2(log.fileno(), 2)
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True, file=log)
        try:
            yield
        except Exception:
            traceback.print_exc()
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
            sys.stderr.flush()
            os.dup2(stderr, 2)
            os.close(stderr)


def _difference(c, folder):
    """The first thing that a rank has seen otherwise than one process, or None."""
    wanted = in_one_process(c)
    seen = {}
    for path in sorted(folder.glob("*.pt")):
        for name, value in torch.load(path).items():
            seen.setdefault(name, {})[path.stem] = value
    for name, want in wanted.items():
        if name not in seen:
            return f"The ranks never came to: {name}"
        if name.startswith("samples"):  # A rank without a sample of its own repeats one.
            got = {rank: ids.tolist() for rank, ids in seen[name].items()}
            if not set().union(*got.values()) >= set(want.tolist()):
                return f"{name}: {got}, where one process has {want.tolist()}"
            continue
        for rank, got in seen[name].items():
            if got.shape != want.shape:
                return f"{name}: {got.shape} on {rank}, where one process has {want.shape}"
            if not torch.allclose(got, want, rtol=_TOLERANCE, atol=_TOLERANCE):
                return f"{name}: {(got - want).abs().max():.2g} from one process, on {rank}"
    if surplus := seen.keys() - wanted.keys():
        return f"Only the ranks came to: {sorted(surplus)}"
    return None


def in_one_process(c):
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.random.fork_rng([]):
            return Script(c, Plain(c)).run()
    finally:
        torch.set_default_dtype(usual)


def diverges(c):
    """Whether one plain process ends with numbers that are not finite, and so is no reference."""
    return not all(value.isfinite().all() for value in in_one_process(c).values())


def report(c, fault):
    text = f"Seed {c.seed} fails: {c}\n{fault.rstrip()}\n"
    if c == compose(c.seed):
        text += f"Repeat it with: python -m tests.differential {c.seed}\n"
    return text
