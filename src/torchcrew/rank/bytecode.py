"""Keep a quick edit from running yesterday's code.

A .pyc is trusted if its source has the same size and the same time in whole seconds. Re-runs are
fast enough to fall inside one second.
"""

import os
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from types import CodeType

from torchcrew.diagnosis.sources import is_installed

_CLOCK_TICK_NS = 20_000_000


def distrust_recent_caches() -> None:
    get_code = SourceFileLoader.get_code

    def get_fresh_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if not is_installed(self.path):
            with suppress(OSError, NotImplementedError):
                cache = cache_from_source(self.path)
                if os.stat(cache).st_mtime_ns <= os.stat(self.path).st_ctime_ns + _CLOCK_TICK_NS:
                    os.unlink(cache)
        return get_code(self, fullname)

    SourceFileLoader.get_code = get_fresh_code  # type: ignore[method-assign,assignment]
