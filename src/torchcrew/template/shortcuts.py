"""Spare the template's imports the work that gives the same result in every process.

Python keeps a module's bytecode, but compiles each dataclass's methods and each regular expression
anew, and transformers reads all of its models' sources twice to list their names. Those results
are kept in a file, each under a digest of what it depends on. And `inspect` resolves the links in
every module's path, where once for each folder will do. No hook outlasts an import.
"""

import _sre  # type: ignore[import-not-found]
import dataclasses
import hashlib
import marshal
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

from torchcrew.system.files import scan, write_whole
from torchcrew.system.folders import state_folder
from torchcrew.template.hooks import as_importlib, diverted, replaced, watched

_VERSION = 1
_MOST_BYTES = 1 << 24
_FEW = 20  # So many new results are not worth a write. Some differ in every process.
_RE_COMPILER: Any = sys.modules.get("re._compiler") or sys.modules["sre_compile"]
_LISTER_MODULE, _LISTER = "transformers.utils.import_utils", "create_import_structure_from_path"


class Results:
    """The file of one build of Python. If it is missing or damaged, that costs only time."""

    def __init__(self) -> None:
        self._path, self._stored, self._used = "", dict[bytes, bytes](), dict[bytes, bytes]()
        name = _digest((_VERSION, sys.version, sys.flags.optimize, sys._xoptions)).hex()
        with suppress(OSError):
            self._path = os.path.join(state_folder("compiled"), name)
            with open(self._path, "rb") as file:
                checksum, data = file.read(4), file.read()
                is_own = os.fstat(file.fileno()).st_uid == os.geteuid()  # It holds code.
            if is_own and checksum == _checksum(data) and data:
                self._stored = marshal.loads(data)

    def get(self, key: object, compute: Callable[[], object]) -> Any:
        """Each call gives a new copy."""
        digest = _digest(key)
        if data := self._stored.get(digest) or self._used.get(digest):
            self._used[digest] = data
            return marshal.loads(data)
        result: Any = compute()
        with suppress(ValueError):  # It is of a type that cannot be kept.
            self._used[digest] = marshal.dumps(result)
        return result

    def save(self) -> None:
        if self._path and len(self._used.keys() - self._stored.keys()) > _FEW:
            is_full = sum(map(len, self._stored.values())) > _MOST_BYTES
            data = marshal.dumps(self._used if is_full else self._stored | self._used)
            with suppress(OSError):
                write_whole(self._path, _checksum(data) + data, mode=0o600)


def _digest(key: Any) -> bytes:
    # Later versions of the format show which objects are shared.
    return hashlib.blake2b(marshal.dumps(key, 2), digest_size=16).digest()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")


@contextmanager
def taking_shortcuts(results: Results) -> Iterator[Callable[[str], None]]:
    """The block calls what this yields with the name of each module that it has executed."""

    def on_module(name: str) -> None:
        if name == _LISTER_MODULE and hasattr(module := sys.modules.get(name), _LISTER):
            version = os.stat(vars(module)["__file__"]).st_mtime_ns
            stack.enter_context(diverted(module, _LISTER, partial(_list, results, version)))

    with ExitStack() as stack:
        stack.enter_context(replaced(dataclasses, "exec", partial(_execute, results)))
        stack.enter_context(diverted(_RE_COMPILER, "compile", partial(_compile_pattern, results)))
        resolve_folder = cache(os.path.realpath)
        stack.enter_context(diverted(os.path, "realpath", partial(_resolve, resolve_folder)))
        on_module(_LISTER_MODULE)
        yield on_module


def _execute(results: Results, text: str, *namespaces: Any) -> None:
    code = results.get(text, partial(compile, text, "<string>", "exec", dont_inherit=True))
    exec(code, *namespaces)


@as_importlib
def _compile_pattern(results: Results, compile_: Any, pattern: object, flags: int = 0) -> object:
    def translate() -> object:
        """What _sre is given for it. None if it warns or fails, as it must each time."""
        calls: list[tuple[Any, ...]] = []
        with warnings.catch_warnings(), watched(_sre, "compile", lambda *args: calls.append(args)):
            warnings.simplefilter("error")
            with suppress(Exception):
                compile_(pattern, flags)
                _, all_flags, code, *groups = calls[0]
                return int(all_flags), list(map(int, code)), *groups
        return None

    is_plain = type(pattern) in (str, bytes) and not flags & _RE_COMPILER.SRE_FLAG_DEBUG
    if is_plain and (arguments := results.get((pattern, int(flags)), translate)):
        return _sre.compile(pattern, *arguments)
    return compile_(pattern, flags)


def _resolve(resolve_folder: Callable[[str], str], resolve: Any, *args: Any, **options: Any) -> Any:
    path = args[0] if len(args) == 1 and not options else None
    if type(path) is str and path[:1] == "/" and path.endswith(".py") and not os.path.islink(path):
        folder, name = os.path.split(path)
        return os.path.join(resolve_folder(folder), name)
    return resolve(*args, **options)


def _list(results: Results, version: int, lister: Any, module_path: str) -> object:
    folder = os.path.dirname(module_path) if os.path.isfile(module_path) else os.fspath(module_path)
    return results.get([folder, version, _stamps(folder)], partial(lister, module_path))


def _stamps(folder: str) -> list[object]:
    return [
        (entry.name, _stamps(entry.path))
        if entry.is_dir()
        else (entry.name, entry.stat().st_size, entry.stat().st_mtime_ns)
        for entry in scan(folder)
        if entry.name.endswith(".py") or (entry.is_dir() and entry.name != "__pycache__")
    ]
