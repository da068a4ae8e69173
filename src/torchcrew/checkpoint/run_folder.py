"""One run's use of a directory: its right to save there, and the checkpoints that are its own."""

import secrets
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from torchcrew.checkpoint import directory as folders
from torchcrew.checkpoint.failures import run_on_all_ranks, say_on_main
from torchcrew.checkpoint.lock import lock_of
from torchcrew.checkpoint.manifest import FORMAT, VERSION, Manifest
from torchcrew.checkpoint.pruning import surplus
from torchcrew.runtime.collectives import broadcast
from torchcrew.runtime.identity import get_world_size, is_main

# Without a lock, a younger unfinished folder may be another run's save.
_ABANDONED_SECONDS = 3600


@dataclass
class _Lineage:
    """Where the run's state comes from."""

    writer: str = field(default_factory=lambda: secrets.token_hex(8))
    history: dict[str, int] = field(default_factory=dict)  # As in a manifest.
    step: int = 0  # The last one that was saved or restored.
    damaged: set[str] = field(default_factory=set)


# So that a script may build a new Checkpointer for each save, or restore with another one.
_lineages: "weakref.WeakKeyDictionary[object, dict[Path, _Lineage]]" = weakref.WeakKeyDictionary()


class RunFolder:
    """A directory, as one Checkpointer uses it."""

    def __init__(self, directory: Path, keep: int | None, models: Iterable[nn.Module]) -> None:
        self.directory, self._keep = directory, keep
        self._lock = lock_of(directory)
        self._of_models = [_lineages.setdefault(model, {}) for model in models]
        self._lineage: _Lineage | None = None
        self.changes_late = False  # As in a manifest.

    @property
    def damaged(self) -> set[str]:
        """The folders that a restore has found damaged."""
        return self._lineage.damaged if self._lineage else set()

    def newest_sound(self, entries: Iterable[folders.FolderEntry]) -> Manifest | None:
        """Of a scan of the directory: the one that a restore would load."""
        usable = (each.manifest for each in entries if each.name not in self.damaged)
        return next((each for each in usable if each and not each.flaw), None)

    def note_restore(
        self, restored: Manifest, passed_over: Iterable[Manifest], damaged: Iterable[str]
    ) -> None:
        """The run now continues the history of `restored`. Later steps of others are not in it."""
        lineage = self._continue(None)
        history = {lineage.writer: lineage.history.get(lineage.writer, 0)}
        # Without the flag, as in version 1, pruning would take one with NaN for a good one.
        later = (each for each in passed_over if each.flaw and each.descends_from(restored))
        for manifest in restored, *later:
            for writer, last in manifest.history.items():
                history[writer] = max(last, history.get(writer, 0))
        lineage.history, lineage.step = history, restored.step
        lineage.damaged.update(damaged)
        self.changes_late |= restored.changes_late

    def begin_save(self, step: int, context: str, *, name: str | None, nan: bool) -> Manifest:
        """Collective. Take the lock, remove leftovers, and return a manifest without files."""
        lineage = self._continue(step)

        def begin() -> Manifest:
            folders.scan(self.directory)  # No lock file where a save is refused.
            is_locked = self._lock.acquire()
            folders.remove_unfinished(self.directory, 0 if is_locked else _ABANDONED_SECONDS)
            return self._new_manifest(step, lineage)

        manifest = broadcast(run_on_all_ranks(context, lambda: begin() if is_main() else None))
        assert manifest is not None
        manifest.name, manifest.nan = name, nan
        lineage.writer, lineage.history, lineage.step = manifest.writer, manifest.history, step
        self._lock.has_saved = True
        return manifest

    def begin_save_at_failure(self, step: int) -> Manifest:
        """As `begin_save`, with no collective. Only the rank that publishes it may call this."""
        self._lock.check_attempt()
        if not self._lock.has_saved:
            self._lock.acquire()
        manifest = self._new_manifest(step, self._continue(step))
        manifest.at_failure = True
        return manifest

    def prune(self, saved: Manifest) -> None:
        """Remove what `saved`, which is now published, has made needless."""
        own = [
            (entry.name, entry.manifest)
            for entry in folders.scan(self.directory)
            if entry.manifest and saved.descends_from(entry.manifest)
            if entry.name not in self.damaged
        ]
        for position in surplus([manifest for _, manifest in own], self._keep):
            folder, old = own[position]
            is_no_worse = old.flaw or not saved.flaw
            if is_no_worse and (old.at_failure or not saved.at_failure):
                folders.remove(self.directory / folder, old)

    def _continue(self, step: int | None) -> _Lineage:
        """This run's lineage: that of its models, unless it begins again at an earlier step."""
        if self._lineage is None:
            first, *others = [each.get(self.directory) for each in self._of_models] or [None]
            is_shared = all(other is first for other in others)
            goes_on = first and is_shared and (step is None or step >= first.step)
            self._lineage = first if first and goes_on else _Lineage()
        for each in self._of_models:
            each[self.directory] = self._lineage
        return self._lineage

    def _new_manifest(self, step: int, lineage: _Lineage) -> Manifest:
        entries = folders.scan(self.directory)
        found = [entry.manifest for entry in entries if entry.manifest]
        if (newest := self.newest_sound(entries)) and (
            warning := _going_back(step, newest, lineage)
        ):
            say_on_main(f"saving step {step} in {self.directory}, {warning}")
        sequence = 1 + max((manifest.sequence for manifest in found), default=0)
        writers = {manifest.writer for manifest in found}
        history = {writer: last for writer, last in lineage.history.items() if writer in writers}
        history[lineage.writer] = sequence
        size = get_world_size()
        manifest = Manifest(FORMAT, VERSION, step, sequence, size, {}, history=history)
        manifest.writer, manifest.changes_late = lineage.writer, self.changes_late
        return manifest


def _going_back(step: int, newest: Manifest, lineage: _Lineage) -> str:
    is_own = newest.is_in(lineage.history)
    if is_own and newest.step <= step:
        return ""
    return (
        f"which already holds step {newest.step}. The new one counts as the newest"
        + ("" if is_own else ", and what this run did not restore or write is never removed")
        + ("" if lineage.history else ". To continue the earlier run, call restore() first")
    )
