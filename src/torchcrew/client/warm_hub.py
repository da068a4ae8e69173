"""The hub that @parallelize keeps between calls, so that its template stays warm."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchcrew.client.hub import OwnHub
from torchcrew.client.hub_start import new_name
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.spec import HubConfig


class WarmHub:
    """It starts at the first call, and ends when this process does."""

    def __init__(self) -> None:
        self._hub: OwnHub | None = None
        self._lock = threading.Lock()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._forget)

    @contextmanager
    def channel(self) -> Iterator[HubChannel]:
        with self._lock:
            if self._hub and self._hub.process.poll() is not None:
                self._close()
            self._hub = self._hub or OwnHub(HubConfig(name=new_name()))
            try:
                yield self._hub.channel
            except BaseException:
                if self._hub.is_busy():
                    self._close()
                raise

    def _close(self) -> None:
        hub, self._hub = self._hub, None
        if hub:
            hub.close()

    def _forget(self) -> None:
        if self._hub:
            self._hub.channel.close()
        self._hub, self._lock = None, threading.Lock()
