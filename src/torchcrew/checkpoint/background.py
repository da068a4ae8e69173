"""Saves that go on while training does, and whose failure cannot pass unseen."""

import atexit
import os
import sys
import threading
from collections.abc import Collection
from pathlib import Path

from torchcrew.checkpoint.failures import describe, together
from torchcrew.checkpoint.saving import Save, failed_to_save
from torchcrew.text import say

# By directory, so that a second Checkpointer on the same one waits too.
_running: dict[Path, "_Background"] = {}


class _Background(threading.Thread):
    """Not a daemon, so the script's end waits for it."""

    def __init__(self, save: Save, keep: int | None, damaged: Collection[str]) -> None:
        super().__init__(name="torchcrew-checkpoint", daemon=False)
        self.save, self.keep, self.damaged = save, keep, damaged
        self.doing = f"{failed_to_save(save.folder.parent, save.manifest.step)} in the background"
        self.owner = os.getpid()
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self.save.write()
            self.save.finish(self.keep, self.damaged)
        except Exception as error:  # noqa: BLE001 - Raised again by the next call.
            self.error = error
            say(f"{self.doing}: {describe(error)}")

    def outcome(self) -> None:
        self.join()
        if self.error:
            raise self.error


def start(save: Save, keep: int | None, damaged: Collection[str]) -> None:
    thread = _running[save.folder.parent] = _Background(save, keep, damaged)
    thread.start()


def settle(directory: Path) -> None:
    """Wait for the save into `directory`, if there is one. If it failed, raise on every rank."""
    if (thread := _running.get(directory)) and thread.owner == os.getpid():
        thread.join()
        del _running[directory]
        try:
            together(thread.doing, thread.outcome)
        finally:
            thread.save.discard()


@atexit.register
def _fail_if_a_save_did() -> None:
    # With no call left to raise from, the exit status is the only way to tell a scheduler.
    if any(thread.error and thread.owner == os.getpid() for thread in _running.values()):
        sys.stdout.flush()
        os._exit(1)
