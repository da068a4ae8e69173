"""Note what each of the template's imports reads and does, so that a rank can repeat it."""

import atexit
import builtins
import dis
import gc
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from itertools import islice
from types import FrameType
from typing import Any, NoReturn

from torchcrew.system.import_env import may_be_read
from torchcrew.template import effects
from torchcrew.template.deferred import Deferred
from torchcrew.template.hidden import Hidden
from torchcrew.template.hooks import BOOTSTRAP, as_importlib, replaced, watched
from torchcrew.template.notes import Notes, home, is_torch, namespace, package_of
from torchcrew.template.patches import Patch, Patches
from torchcrew.template.renewal import Renewal, top_level_frame

# Native libraries read these as they are loaded, where Python cannot watch.
_THREAD_POOLS = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "VECLIB_")
_NATIVE = {
    "torch": ("ATEN_", "DNNL_", "ONEDNN_", "GLOG_", "KINETO_", "TORCH_", "PYTORCH_"),
    "numpy": ("NPY_",),
}
_PREFIX = re.compile(r"[A-Z][A-Z0-9_]+")
_PLUMBING = (__name__, watched.__module__, "os", "collections.abc", "_collections_abc")
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_is_enabled = logging.Logger.isEnabledFor


class Journal:
    """Watches imports, and then hides the modules until a rank's script asks for them.

    `changing` maps each variable that may differ in a rank to the targets that are imported before
    it does. `on_obstacle` hears of a module that the ranks cannot share, and of the reason.
    """

    def __init__(
        self,
        changing: Mapping[str, Sequence[str]],
        on_obstacle: Callable[[str, str], None],
    ) -> None:
        self.changing = changing
        self.readers: dict[str, list[str]] = {}  # The targets that read each variable.
        self.hidden: Hidden | None = None
        self._on_obstacle = on_obstacle
        self._notes = Notes()
        self._renewal = Renewal(self._notes, on_obstacle)
        self._patches = Patches(self._notes)
        self._exporters: dict[str, str] = {}  # The package that has changed each variable.
        self._lists = effects.Lists()
        self._hooks = ExitStack()
        self._target = ""
        self._stack: list[str] = []
        self._steps: list[dict[str | int, None]] = []
        self._known: set[str] = set()  # The names in sys.modules.
        self._copying = False
        self._deferred: dict[Deferred, str] = {}  # With the variable that each reads.
        self._seen: dict[str, dict[str, str]] = {}  # By variable or PREFIX*, until one changes.

    @property
    def module(self) -> str:
        """The one that is executing."""
        return self._stack[-1] if self._stack else self._target

    @property
    def imports(self) -> dict[str, list[str]]:
        """What each target and each module has imported, whether or not it was loaded before."""
        found: dict[str, list[str]] = {}
        for name, steps in (*self._notes.targets.items(), *self._notes.steps.items()):
            found.setdefault(name, []).extend(step for step in steps if isinstance(step, str))
        return found

    def variables(self) -> list[str]:
        """Those that the imports have read. A name that ends in * is a prefix."""
        return list(self.readers)

    def take_off_path(self, folder: str) -> None:
        """Undo an import's addition to the end of sys.path, for the ranks too."""
        sys.path.remove(folder)
        for effect in self._notes.effects:
            if isinstance(effect, effects.ListChange) and folder in effect.last:
                effect.last.remove(folder)

    def hide(self) -> None:
        """Take the modules out of sys.modules. An import statement brings them back."""
        if not self.hidden:
            self._renewal.survey()
            self._patches.survey()
            self.hidden = Hidden(self._notes)
            gc.freeze()  # The collector would otherwise touch, and so copy, every shared page.

    def unhide(self) -> None:
        if self.hidden:
            self.hidden.put_back()
            self.hidden = None

    @contextmanager
    def recording(self, target: str) -> Iterator[None]:
        """Watch the import of `target`: a module, or a lazy attribute of one."""
        self.unhide()
        self._target, self._known, self._seen = target, set(sys.modules), {}
        self._steps = [self._notes.targets.setdefault(target, {})]
        environ = type(os.environ)
        hooks = (
            replaced(BOOTSTRAP, "_load_unlocked", partial(self._load, BOOTSTRAP._load_unlocked)),
            watched(BOOTSTRAP, "_handle_fromlist", self._on_from),
            # The only trace that an import of a loaded module leaves, even one from Cython.
            replaced(ModuleSpec, "_initializing", property(self._on_cached, _set_initializing)),
            watched(environ, "__getitem__", self._on_read),
            watched(environ, "__iter__", self._on_walk),
            watched(environ, "__setitem__", self._on_write),
            watched(environ, "__delitem__", self._on_write),
            watched(os, "stat", self._on_stat),
            watched(os, "mkdir", self._on_make),
            watched(builtins, "open", self._on_open),
            watched(io, "open", self._on_open),
            replaced(sys.modules["__main__"], "__getattr__", self._on_main),
            watched(logging.Logger, "__init__", self._on_logger),
            watched(logging.Logger, "addHandler", self._on_handler),
            watched(logging.Logger, "hasHandlers", after=self._on_handler_search),
            watched(atexit, "register", self._on_atexit),
            replaced(sys.stdout, "write", self._writer("stdout")),
            replaced(sys.stderr, "write", self._writer("stderr")),
            replaced(warnings, "_showwarnmsg_impl", self._on_warning),
            effects.all_warnings(),
            replaced(logging.Logger, "handle", lambda *args: self._note(effects.Logged(*args))),
            replaced(logging.Logger, "isEnabledFor", _may_be_enabled),
            self._renewal.watching(lambda: self.module),
        )
        with self._hooks as stack:
            for hook in hooks:
                stack.enter_context(hook)
            for module, patch in self._notes.wrappers:
                self._guard(module, patch)
            sys.meta_path.append(self)
            stack.callback(sys.meta_path.remove, self)
            self._lists.changes()
            try:
                yield
            finally:
                self._note_lists()
                self._check_deferred()
                self._steps = []

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the last finder, hear of a module that is missing here. A rank's path may have it."""
        if path is None:
            self._notes.seekers.setdefault(name, set()).add(self.module)

    @as_importlib
    def _load(self, load: Callable[[ModuleSpec], Any], spec: ModuleSpec) -> Any:
        self._begin(spec)
        wrappable = self._patches.wrappable()
        try:
            module = load(spec)
        except BaseException:
            self._end(spec, None)
            raise
        for patch in self._patches.take_back(spec.name, wrappable):
            self._note(patch)
            self._guard(spec.name, patch)
        self._end(spec, module)
        return module

    def _guard(self, module: str, patch: Patch) -> None:
        """An import that calls the function cannot be shared, as a rank's may call the wrapper."""

        def on_call(*_: object, **__: object) -> None:
            self._on_obstacle(self.module, f"calls {patch.name}, which {module} replaces")

        self._hooks.enter_context(watched(patch.owner, patch.name, on_call))

    def _begin(self, spec: ModuleSpec) -> None:
        self._note_lists()
        self._note_new_names()
        self._check_deferred()
        parent, root = spec.name.rpartition(".")[0], spec.name.partition(".")[0]
        self._known.add(spec.name)
        self._stack.append(spec.name)
        self._steps.append({parent: None} if parent else {})
        if isinstance(spec.loader, ExtensionFileLoader):
            self._notes.extensions.add(spec.name)
            if root not in sys.stdlib_module_names:
                for prefix in (*_THREAD_POOLS, *_NATIVE.get(root, ())):
                    self._read(f"{prefix}*")

    def _end(self, spec: ModuleSpec, module: object) -> None:
        """`module` is None if its import has failed. Its importer then answers for what it did."""
        self._note_lists()
        self._note_new_names()
        self._check_deferred()
        notes, name, steps = self._notes, self._stack.pop(), self._steps.pop()
        if module is None:
            self._known.discard(name)
            self._steps[-1].update(steps)
            notes.hand_over(name, self.module)
            return
        self._steps[-1][name] = None
        notes.add(name, module, steps, spec.origin)
        self._patches.add(name, module)
        for wrapper, patch in notes.wrappers:
            if id(getattr(patch.owner, patch.name)) in map(id, namespace(module).values()):
                self._on_obstacle(name, f"imports {patch.name}, which {wrapper} replaces")
        done = (notes.effects[step] for step in steps if isinstance(step, int))
        for effect in self._renewal.of_module(name, module, done):
            steps[notes.index(effect)] = None

    def _note_new_names(self) -> None:
        """Those that a module has put in sys.modules itself, as extensions do with their parts."""
        # An extension enters sys.modules only after its own imports.
        coming = set(self._stack).difference(filter(sys.modules.__contains__, self._stack))
        if len(sys.modules) + len(coming) == len(self._known):
            return
        new = sys.modules.keys() - self._known
        for name in reversed([*islice(filter(new.__contains__, reversed(sys.modules)), len(new))]):
            # The others belong to no package: __mp_main__, and Cython's common types.
            if "." in name or namespace(sys.modules[name]).get("__spec__"):
                self._notes.steps[name] = {self.module: None}
                self._steps[-1][name] = None
        self._known |= new | coming
        if len(sys.modules) + len(coming) != len(self._known):  # Some have been removed.
            self._known = {*sys.modules, *coming}

    def _note(self, effect: effects.Effect) -> None:
        if self._steps:
            self._steps[-1][self._notes.index(effect)] = None

    def _note_lists(self) -> None:
        for change in self._lists.changes():
            self._note(change)

    def _on_cached(self, spec: ModuleSpec) -> bool:
        if spec.name not in self._steps[-1]:
            frame = sys._getframe(1)
            code = frame.f_code
            if "importlib" in code.co_filename or code.co_code[frame.f_lasti] == _IMPORT_NAME:
                self._steps[-1][spec.name] = None
        return bool(vars(spec).get("_initializing"))

    def _on_from(self, package: object, names: Sequence[str], *_: object, **__: object) -> None:
        members = getattr(package, "__dict__", {})
        for name in names:
            if module := home(members.get(name)):
                self._steps[-1][module] = None

    def _on_read(self, environ: object, name: object) -> None:
        if not isinstance(name, str) or self._copying or _is_part_of_a_walk():
            return
        if not (any(each.is_running for each in self._deferred) or self._defers(name)):
            self._read(name)

    def _defers(self, name: str) -> bool:
        """Leave the statement that reads this variable to the ranks, if it differs there."""
        if name not in self.changing or self._target in self.changing[name] or sys.gettrace():
            return False
        frame = top_level_frame()
        if frame.f_globals.get("__name__") == self.module:
            with suppress(ValueError):
                effect = Deferred(frame, lambda: self._on_obstacle(self.module, f"reads {name}"))
                self._deferred[effect] = name
                self._note(effect)
                return True
        return False

    def _check_deferred(self) -> None:
        for effect in [each for each in self._deferred if each.is_touched()]:
            self._on_obstacle(self.module, f"reads {self._deferred.pop(effect)}")

    def _on_walk(self, environ: object) -> None:
        """A walk looks for the package's own prefix, or for one that its function names."""
        if not self._copying:
            frame = _caller()
            words = (*frame.f_code.co_consts, *frame.f_locals.values())
            prefixes = [word for word in words if type(word) is str and _PREFIX.fullmatch(word)]
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            for prefix in (f"{package.upper()}_", *prefixes):
                self._read(f"{prefix}*")

    def _read(self, key: str) -> None:
        module, readers = self.module, self._notes.readers.setdefault(key, {})
        if module in readers:
            return
        readers[module] = self._settings(key)
        if self._target not in self.readers.setdefault(key, []):
            self.readers[key].append(self._target)
        for name, before in self.changing.items():
            if self._target not in before and (Notes.covers(key, name) or key == f"{name}*"):
                self._on_obstacle(module, f"reads {name}")
        for name, exporter in self._exporters.items():  # A script may import either one alone.
            if Notes.covers(key, name) and exporter != package_of(module) and not is_torch(module):
                self._on_obstacle(module, f"reads {name}, which {exporter} sets")

    def _settings(self, key: str) -> dict[str, str]:
        if key not in self._seen:
            self._copying, env = True, os.environ
            names = [name for name in env if Notes.covers(key, name)] if "*" in key else [key]
            self._seen[key] = {name: env[name] for name in names if name in env}
            self._copying = False
        return self._seen[key]

    def _on_write(self, environ: object, name: object, value: str | None = None) -> None:
        if isinstance(name, str):
            old = self._settings(name).get(name)
            self._note(effects.Export(name, old, value))
            if not is_torch(self.module):
                self._notes.exported[name] = value
                if value != old and may_be_read(name):
                    self._on_export(name, value)
        self._seen.clear()

    def _on_export(self, name: str, value: str | None) -> None:
        package = package_of(self.module)
        if value is None and name in self._exporters:  # It was set only for a while.
            del self._exporters[name]
            return
        self._exporters[name] = package
        for reader, seen in self._notes.seen(name).items():
            if seen != value and package_of(reader) not in (package, "torch"):
                self._on_obstacle(self.module, f"sets {name}, which {reader} reads")

    def _on_stat(self, path: object = None, *, dir_fd: object = None, **_: object) -> None:
        if _is_relative(path) and dir_fd is None and not is_torch(self.module):
            self._notes.files.add(os.path.normpath(os.fsdecode(path)))  # type: ignore[arg-type]

    def _on_open(self, file: object = None, mode: object = "r", *_: object, **__: object) -> None:
        (self._on_stat if set(str(mode)) <= set("rbt") else self._on_make)(file)

    def _on_make(
        self, path: object = None, *_: object, dir_fd: object = None, **__: object
    ) -> None:
        if _is_relative(path) and dir_fd is None and not is_torch(self.module):
            self._on_obstacle(self.module, "writes to the working directory")

    def _on_main(self, name: str) -> NoReturn:
        asker = sys._getframe(1).f_globals.get("__name__")
        if name == "__file__" and asker == self.module and not is_torch(asker):
            self._on_obstacle(self.module, "asks for the script's file")
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    def _on_logger(self, logger: logging.Logger, /, *_: object, **__: object) -> None:
        self._notes.loggers.setdefault(self.module, []).append(logger)

    def _on_handler(self, logger: logging.Logger, /, hdlr: logging.Handler) -> None:
        if _caller().f_globals.get("__name__") == self.module:  # Another may add it only once.
            self._notes.handlers.setdefault(self.module, []).append((logger, hdlr))

    def _on_handler_search(self, is_found: bool) -> None:
        if not (is_found or is_torch(self.module)):
            self._notes.handler_seekers.add(self.module)

    def _on_atexit(self, function: Any, /, *args: object, **options: object) -> None:
        # Another module's function may register once for all its callers, as weakref.finalize does.
        if _caller().f_globals.get("__name__") == self.module:
            self._note(effects.AtExit(function, args, options))

    def _writer(self, stream: str) -> Callable[[str], int]:
        write = getattr(sys, stream).write

        def note(text: str) -> int:
            if not (self._steps and isinstance(text, str)):  # A package has kept this function.
                return int(write(text))
            self._note(effects.Output(stream, text))
            return len(text)

        return note

    def _on_warning(self, warning: warnings.WarningMessage) -> None:
        frame, outside = sys._getframe(1), False
        while frame.f_back and frame.f_code.co_filename != warning.filename:
            outside |= frame.f_code.co_name == "<module>"
            frame = frame.f_back
        importer_of = self.module if outside else ""
        self._note(effects.Warned(warning, frame.f_globals, importer_of))


def _is_relative(path: object) -> bool:
    if type(path) is str:
        return path[:1] != "/"
    return isinstance(path, str | os.PathLike) and not os.path.isabs(path)


def _may_be_enabled(logger: logging.Logger, level: int) -> bool:
    """Have every record made that a script could ask for by the root logger's level."""
    own: logging.Logger | None = logger
    while own and not own.level:
        own = own.parent
    is_logging = sys._getframe(1).f_globals is vars(logging)
    return (is_logging and own is logging.root) or _is_enabled(logger, level)


def _set_initializing(spec: ModuleSpec, value: bool) -> None:
    vars(spec)["_initializing"] = value


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return frame


def _is_part_of_a_walk() -> bool:
    """Whether os.environ is being copied. A variable that is read by name is named in the code."""
    frame = sys._getframe(3)
    if frame.f_globals.get("__name__") in _PLUMBING:
        return frame.f_code.co_name == "__iter__"
    opcode = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return "CALL" in opcode or opcode.startswith("DICT_")
