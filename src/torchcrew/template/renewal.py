"""Give each rank its own of what imports take from their process: entropy, ids, times, folders.

A random generator that was seeded with any of these is seeded again. A plain value that a module
computes from them at its top level is computed again.
"""

import ast
import builtins
import gc
import os
import random
import re
import shutil
import sys
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import compress
from pathlib import PurePath
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torchcrew.rank.shutdown import has_finalizer
from torchcrew.template.effects import AtExit, Effect
from torchcrew.template.hooks import unwatch, watched
from torchcrew.template.notes import Notes, is_torch, namespace, package_of

_PLAIN = (str, bytes, int, float, uuid.UUID, PurePath, date)
# The clocks are not watched, since packages keep them and call them often.
_READS_A_CLOCK = re.compile(
    rb"\n\w+(?::[^=\n]+)? = [^#\n]*\b"
    rb"(?:(?:time|monotonic|perf_counter)(?:_ns)?|strftime|now|utcnow|today)\("
)
_NO_ASSIGNMENT = re.compile(rb"\s*(?:import|from|class|def) [^;]*$")
_CLOCKS = frozenset("time time_ns monotonic perf_counter strftime datetime date dt".split())
_SOURCES = _CLOCKS | {"os", "getpid", "urandom", "secrets", "uuid", "uuid4"}
_DEFAULT_TORCH_SEED, _LARGEST_CHOSEN_SEED = 67280421310721, 2**44
_HOUR = 3600
_STANDARD = sys.stdlib_module_names
_DRAWS = [
    name
    for name in random.__all__
    if name.islower() and name not in ("seed", "getstate", "setstate")
]


@dataclass
class Recomputed(Effect):
    """A global of a module, and the expression that gives its value."""

    members: dict[str, Any]
    name: str
    expression: CodeType
    lines: range

    def repeat(self, imported: str, importer: FrameType) -> None:
        self.members[self.name] = eval(self.expression, self.members)


@dataclass
class Copied(Effect):
    """A module's import of another's recomputed global."""

    members: dict[str, Any]
    name: str
    source: Recomputed

    def repeat(self, imported: str, importer: FrameType) -> None:
        self.members[self.name] = self.source.members[self.source.name]


@dataclass
class MainImported(Effect):
    """A module's import of __main__, by which dill tells the script's classes and globals."""

    members: dict[str, Any]
    name: str

    def repeat(self, imported: str, importer: FrameType) -> None:
        self.members[self.name] = sys.modules["__main__"]


@dataclass
class Drawn(Effect):
    """A draw from Python's global generator, which moves it on after a script has seeded it."""

    draw: Callable[[], object]

    def repeat(self, imported: str, importer: FrameType) -> None:
        self.draw()


class Renewal:
    """Watches what imports take, and works out how a rank gets its own."""

    def __init__(self, notes: Notes, on_obstacle: Callable[[str, str], None]) -> None:
        self._notes, self._on_obstacle = notes, on_obstacle
        # By module: what each line took, if that cannot be shared in any form.
        self._lines: dict[str, dict[int, str]] = {}
        self._pid_lines: dict[str, set[int]] = {}
        self._draws: dict[str, list[tuple[int, Drawn]]] = {}  # By module, with their lines.
        self._taken: set[object] = set()
        self._recomputed: dict[int, Recomputed] = {}  # By the identity of the template's value.
        self._generators: dict[int, Callable[[], object]] = {}
        self._bit_generators: list[object] = []
        self._ordinary: set[type] = set()  # The classes that `_sort_new_objects` passes over.

    @contextmanager
    def watching(self, module: Callable[[], str]) -> Iterator[None]:
        def on_temporary() -> None:
            if not is_torch(module()):
                self._on_obstacle(module(), "makes a temporary file")

        def on_folder(path: str) -> None:
            if not is_torch(module()):  # It will not be shared, so nothing else removes this.
                stack.callback(shutil.rmtree, path, ignore_errors=True)

        hooks = (
            watched(os, "getpid", after=self._on_pid),
            watched(os, "getcwd", after=self._on_cwd),
            watched(os, "urandom", after=self._on_taken),
            *(watched(uuid, name, after=self._on_taken) for name in ("uuid1", "uuid4")),
            watched(random, "_urandom", after=self._on_taken),
            *(
                watched(random, name, partial(self._on_draw, getattr(random, name)), self._on_drawn)
                for name in _DRAWS
            ),
            watched(random.Random, "seed", self._on_seed),
            watched(tempfile, "_get_candidate_names", on_temporary),
            watched(tempfile, "mkdtemp", after=on_folder),
        )
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            yield

    def _on_taken(self, value: object, what: str = "") -> None:
        self._taken.add(value)
        if isinstance(value, bytes):
            self._taken.update((int.from_bytes(value, "big"), int.from_bytes(value, "little")))
        module, line = _statement()
        lines = self._lines.setdefault(module, {})
        lines[line] = "a random id" if isinstance(value, uuid.UUID) else what or lines.get(line, "")

    def _on_pid(self, pid: int) -> None:
        self._on_taken(pid)
        if package_of(sys._getframe(2).f_globals.get("__name__", "")) not in _STANDARD:
            module, line = _statement()
            self._pid_lines.setdefault(module, set()).add(line)

    def _on_cwd(self, folder: str) -> None:
        callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
        self._on_taken(folder, "" if "inspect" in callers else "the working directory")

    def _on_draw(self, draw: Callable[..., object], /, *args: object, **options: object) -> None:
        module, line = _statement()
        self._lines.setdefault(module, {}).setdefault(line, "")
        self._draws.setdefault(module, []).append((line, Drawn(partial(draw, *args, **options))))

    def _on_drawn(self, value: object) -> None:
        if type(value) is float or (type(value) is int and value > 2**16):  # No chosen seed is.
            self._taken.add(value)

    def _on_seed(self, generator: random.Random, a: object = None, version: int = 2) -> None:
        if a is None or self._is_taken(a):
            self._renew(generator)
        else:
            self._generators.pop(id(generator), None)

    def _is_taken(self, seed: object) -> bool:
        if isinstance(seed, int | float) and abs(seed) < 2**64:
            now = time.time()
            if any(abs(seed / unit - now) < _HOUR for unit in (1, 1e3, 1e6, 1e9)):
                return True
        return isinstance(seed, int | float | bytes) and seed in self._taken

    def _renew(self, generator: Any) -> None:
        # NumPy's bit generators have no seed(), and the others share them.
        generator = getattr(generator, "bit_generator", generator)
        generator = getattr(generator, "_bit_generator", generator)
        self._generators[id(generator)] = getattr(generator, "seed", generator.__init__)

    def of_module(self, name: str, module: object, done: Iterable[Effect]) -> list[Effect]:
        """What else a rank must do as it imports a module that has just been executed."""
        self._sort_new_objects()
        members, lines = namespace(module), self._lines.pop(name, {})
        draws = self._draws.pop(name, [])
        pid_lines = self._pid_lines.pop(name, ())
        if pid_lines and AtExit in map(type, done):  # Such a handler often does nothing in a fork.
            lines.update(dict.fromkeys(pid_lines, "its process id"))
        unwatch(members)
        main = sys.modules["__main__"]
        found: list[Effect] = [MainImported(members, k) for k, v in members.items() if v is main]
        if not self._recomputed.keys().isdisjoint(map(id, members.values())):
            sources = {key: self._recomputed.get(id(value)) for key, value in members.items()}
            found += [Copied(members, key, source) for key, source in sources.items() if source]
        if is_torch(name):  # Its values are keys and defaults that must stay as they are.
            return [*found, *(draw for _, draw in draws)]
        if "torch" in members or "Generator" in members:
            self._find_torch_generators(members)
        file = members.get("__file__")
        if (lines or not _CLOCKS.isdisjoint(members)) and str(file).endswith(".py"):
            with suppress(OSError), open(str(file), "rb") as text:
                source = b"\n" + text.read()
                for clock in _READS_A_CLOCK.finditer(source):
                    lines.setdefault(source.count(b"\n", 0, clock.start() + 1), "")
                rows = dict(enumerate(source.splitlines() if lines else ()))
                # Parsing is slow, and only an assignment has a value to compute again.
                if any(lines[at] or not _NO_ASSIGNMENT.match(rows.get(at, b"")) for at in lines):
                    found += self._recompute(name, members, ast.parse(source[1:]), lines)
        again = {line for each in found if isinstance(each, Recomputed) for line in each.lines}
        steps = [(each.lines[0] if isinstance(each, Recomputed) else 0, each) for each in found]
        steps += [(line, draw) for line, draw in draws if line not in again]
        return [effect for _, effect in sorted(steps, key=lambda step: step[0])]

    def _recompute(
        self, module: str, members: dict[str, Any], tree: ast.Module, lines: dict[int, str]
    ) -> Iterator[Recomputed]:
        renewed: dict[str, str] = {}  # With what each holds, as in `lines`.
        for node in _statements(tree.body):
            span = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            took = [what for line, what in lines.items() if line in span]
            if renewed:
                took += [renewed[name] for name in _names_read(node) if name in renewed]
            match node:
                case ast.Assign([ast.Name(name)], ast.expr() as expression) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as expression
                ):
                    value = members.get(name)
                case _:
                    value = None
            if not took:
                continue
            kept = max(took)
            if isinstance(value, _generator_types()):
                if _names_read(node) & {*renewed, *_SOURCES}:  # NumPy takes entropy for any seed.
                    self._renew(value)
            elif issubclass(type(value), _PLAIN) and type(value) is not bool:
                code = compile(ast.Expression(expression), members["__file__"], "eval")
                if all(each in members for each in _names_read(node) - set(vars(builtins))):
                    renewed[name] = kept
                    effect = Recomputed(members, name, code, span)
                    if len(str(value)) > 3:  # Shorter ones are shared by the whole interpreter.
                        self._recomputed[id(value)] = effect
                    yield effect
                elif kept:
                    self._on_obstacle(module, f"keeps {kept}")
            elif kept or self._holds_own_name(value):
                self._on_obstacle(module, f"keeps {kept or 'a name that is made for its process'}")

    def _holds_own_name(self, value: object) -> bool:
        """Whether an object has a text that was made of the pid or of random bytes."""
        marks = [each.hex() for each in self._taken if isinstance(each, bytes) and len(each) > 3]
        parts = (value if type(value) is dict else namespace(value)).values()
        text = " ".join(str(part) for part in parts if issubclass(type(part), str | PurePath))
        return str(os.getpid()) in re.findall(r"\d+", text) or any(each in text for each in marks)

    def _find_torch_generators(self, members: dict[str, Any]) -> None:
        """The collector does not track them, so they are sought in globals and their attributes."""
        kind = namespace(sys.modules.get("torch")).get("Generator")
        values = [v for v in members.values() if not issubclass(type(v), ModuleType | FunctionType)]
        inner = gc.get_referents(*values)
        for value in (*values, *inner, *gc.get_referents(*(v for v in inner if type(v) is dict))):
            if type(value) is kind:
                seed = value.initial_seed()
                is_random = seed >= _LARGEST_CHOSEN_SEED and seed != _DEFAULT_TORCH_SEED
                if is_random or self._is_taken(seed):
                    self._renew(value)

    def _sort_new_objects(self) -> None:
        """Find NumPy's generators and the objects with finalizers, while they are in the cache."""
        objects = gc.get_objects()
        gc.freeze()
        bits = namespace(sys.modules.get("numpy.random.bit_generator")).get("BitGenerator", ())
        new = set(map(type, objects)) - self._ordinary
        kinds = {kind for kind in new if issubclass(kind, bits) or has_finalizer(kind)}
        self._ordinary |= new - kinds
        for each in compress(objects, map(kinds.__contains__, map(type, objects))) if kinds else ():
            if isinstance(each, bits):
                self._bit_generators.append(each)
            else:
                with suppress(TypeError):
                    self._notes.finalizable.append((type(each).__module__, weakref.ref(each)))

    def survey(self) -> None:
        """Settle which generators a rank seeds again, once the imports have seeded them."""
        self._sort_new_objects()
        for each in self._bit_generators:
            if self._is_taken(_numpy_seed(each)):
                self._renew(each)
        self._bit_generators.clear()
        self._notes.reseeders = list(self._generators.values())


def top_level_frame() -> FrameType:
    """That of the module which is executing, or importlib's for an extension."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name not in ("<module>", "_call_with_frames_removed"):
        frame = frame.f_back
    return frame


def _statement() -> tuple[str, int]:
    """The module whose top level is running, and its line. An extension has neither."""
    frame = top_level_frame()
    return str(frame.f_globals.get("__name__")), frame.f_lineno


def _numpy_seed(bits: Any) -> object:
    if sequence := bits._seed_seq:
        return getattr(sequence, "entropy", None)
    key = bits.state.get("state", {}).get("key")  # RandomState keeps its seed until its first draw.
    return None if key is None else int(key[0])


def _generator_types() -> tuple[type, ...]:
    numpy, torch = (namespace(sys.modules.get(name)) for name in ("numpy.random", "torch"))
    kinds = (random.Random, *map(numpy.get, ("Generator", "RandomState")), torch.get("Generator"))
    return tuple(kind for kind in kinds if kind)


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Those of the top level that surely ran, or ran with others as one."""
    for node in body:
        if isinstance(node, ast.Try):
            yield from _statements(node.body)
        else:
            yield node


def _names_read(node: ast.AST) -> set[str]:
    """The globals that a statement reads as it runs, which a function's body does not."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    children = [node.args] if is_function else ast.iter_child_nodes(node)  # type: ignore[attr-defined]
    return set().union(*map(_names_read, children))
