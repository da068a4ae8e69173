"""Import a run's modules in the template, and leave to the ranks those that cannot be shared."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import ANYTHING, Command, with_instead
from torchcrew.system.import_record import why_left
from torchcrew.template.late_variables import foreseen_obstacle
from torchcrew.template.preload import EXTRAS, Loaded
from torchcrew.template.spare import Spare
from torchcrew.template.trial import FATAL, Findings, Trial
from torchcrew.torch_private.forking import COMPILER

_SPARE_SECONDS = 0.5  # How much work a step back may cost, beside the import that caused it.


def preload(
    request: m.Preload, loaded: Loaded, folder: str, on_takeover: Callable[[], None]
) -> m.TemplateReady:
    """`on_takeover` is called in each spare that becomes the template, and the last one returns."""
    obstacle = _obstacle(request, loaded)
    is_curable = bool(loaded.files or request.changing) and obstacle != loaded.obstacle
    unwanted = loaded.has_guessed and not request.may_guess
    if loaded.has_served and ((obstacle and is_curable) or unwanted or loaded.is_edited()):
        return replace(loaded.summary(), is_stale=True)
    batch = Batch(request, loaded, folder, on_takeover)
    if not (obstacle or loaded.unforkable) and batch.pending():
        loaded.journal.unhide()
        batch.run()
        loaded.settle()
    found = batch.findings
    request.changing = with_instead(request.changing, found.instead)
    loaded.has_served, loaded.obstacle = True, _obstacle(request, loaded)
    summary = loaded.summary()
    return replace(
        summary,
        error=found.error,
        left=found.left,
        instead=found.instead,
        unforkable=summary.unforkable or _shadowed(request, loaded),
    )


def _obstacle(request: m.Preload, loaded: Loaded) -> str:
    """What would keep the run's ranks from being forks, whatever more is imported."""
    rank = m.Spawn(rank=0, command=Command("code"), cwd="", env={}, fork=True)
    rank = replace(rank, changing=request.changing, set_below=request.set_below)
    assert loaded.journal.hidden
    found = foreseen_obstacle(rank, loaded.journal.hidden, request.folders)
    return found or _shadowed(request, loaded)


def _shadowed(request: m.Preload, loaded: Loaded) -> str:
    name = next(filter(loaded.has, request.shadowed), None)
    return f"the script has its own module {name}" if name else ""


class Batch:
    """The imports of one Preload, each behind a spare."""

    def __init__(
        self, request: m.Preload, loaded: Loaded, folder: str, on_takeover: Callable[[], None]
    ) -> None:
        self._request, self._loaded, self._folder = request, loaded, folder
        self._on_takeover = on_takeover
        usual = () if ANYTHING in request.changing else (COMPILER, *EXTRAS)
        self._targets = dict.fromkeys(usual, COMPILER) | request.targets
        self._changing = request.guarded | request.changing
        self._changing.pop(ANYTHING, None)
        self._left = dict(request.left)
        self._seeks_culprit = False
        self.findings = Findings()

    def run(self) -> None:
        while not self.findings.error and (pending := self.pending()):
            spare = Spare(self._folder)
            if spare.has_taken_over:
                found = self._decode(spare.message)
                self._on_takeover()
                self._step_back(found)
                continue
            trial = Trial(self._loaded, self._left, self._request.required)
            deadline = math.inf
            with _output_to_file(self._folder):
                for name in pending:
                    if self._loaded.has(name):
                        continue
                    origin = self._targets[name]
                    # A new spare costs a copy of each page that the next imports write to.
                    if time.monotonic() > deadline and not (origin and self._request.is_tried):
                        break
                    deadline = min(deadline, time.monotonic() + _SPARE_SECONDS)
                    trial.run(name, [k for k, v in self._changing.items() if origin not in v])
                    if self._seeks_culprit:
                        trial.check_slowly(blame=True)
            trial.check_slowly(blame=False)
            if trial.is_spoiled:
                spare.hand_over(msgspec.msgpack.encode(trial.conclude()))
            spare.dismiss()
            self._step_back(trial.conclude())

    def pending(self) -> list[str]:
        todo = (name for name in self._targets if not self._loaded.has(name))
        return [name for name in todo if not why_left(name, self._left)]

    def _decode(self, message: bytes) -> Findings:
        if message:
            return msgspec.msgpack.decode(message, type=Findings)
        _, target, module = self._loaded.progress.read()
        if target not in self.pending():  # No import is to blame.
            raise RuntimeError("the template was killed between two imports")
        reason = f"{module} {FATAL}"
        error = f"cannot preload {target}: {reason}" if target in self._request.required else ""
        return Findings(dict.fromkeys((target, module), reason), error=error)

    def _step_back(self, found: Findings) -> None:
        """Put what each target that is left has imported in its place."""
        self._left |= found.left
        self._changing |= dict.fromkeys(found.variables, ())
        self.findings.left |= found.left
        self.findings.error = found.error
        self._seeks_culprit |= found.lacks_culprit
        targets: dict[str, str] = {}
        for name, origin in self._targets.items():
            instead = found.instead.get(name, [])
            for each in (name, *instead):
                targets.setdefault(each, origin)
            if origin and instead:
                self.findings.instead.setdefault(origin, []).extend(instead)
        self._targets = targets


@contextmanager
def _output_to_file(folder: str) -> Iterator[None]:
    """So that what an import prints can be measured, and is not shown twice."""
    saved = os.dup(1)  # Both streams are one pipe.
    with tempfile.TemporaryFile(dir=folder) as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        yield
    finally:
        for stream in (1, 2):
            os.dup2(saved, stream)
        os.close(saved)
