"""Judge whether a preloaded module is still what an import would give the script.

It is not if a variable that it read has changed, if sys.path now leads to other modules, if
something that it imported has been replaced, or if it would now find a handler for its logs.

What the script's text shows is judged before its first line, so the rank can start without a fork.
What comes by surprise has the module imported anew. torch and extensions cannot be loaded twice,
so for them the rank stops. Either way the next launch knows.
"""

import logging
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NoReturn

from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode
from torchcrew.protocol.spec import ANYTHING
from torchcrew.rank.imported import ImportedModules
from torchcrew.system.files import modules_in
from torchcrew.system.import_env import may_be_read
from torchcrew.template.effects import Export
from torchcrew.template.hidden import Hidden
from torchcrew.template.hooks import BOOTSTRAP
from torchcrew.template.notes import is_torch, package_of
from torchcrew.template.outdated import outdated
from torchcrew.torch_private.forking import GENERATED_MODULE

_UNSHADOWED = {"__main__", "os", "site", "torchcrew", *sys.builtin_module_names}


def foreseen_obstacle(spawn: m.Spawn, hidden: Hidden, folders: Iterable[str]) -> str:
    """Why this rank cannot be a fork. `folders` may come first on the script's sys.path."""
    notes = hidden.notes
    for name in modules_in(folders):
        is_loaded = name in notes.origins or name in sys.modules
        if (is_loaded or name in notes.seekers) and name not in _UNSHADOWED:
            return f"the script has its own module {name}"
    for file in filter(os.path.isfile, notes.files):
        return f"a preloaded package reads {file}"
    for name, before in spawn.changing.items():
        if name == ANYTHING:
            readers = {each for modules in notes.readers.values() for each in modules}
        else:
            readers = set(notes.seen(name))
        if readers and (later := (readers & hidden.steps.keys()) - hidden.closure(before)):
            what = "its environment" if name == ANYTHING else name
            return f"the script may change {what} before it imports {min(later)}"
    for name, before in spawn.set_below.items():
        if (seen := notes.seen(name)) and (earlier := seen.keys() & hidden.closure(before)):
            return f"the script sets {name} after it imports {min(earlier)}"
    for name, value in notes.exported.items():
        if any(is_torch(reader) and seen != value for reader, seen in notes.seen(name).items()):
            return f"a preloaded package sets {name}"
    return ""


class LateChanges:
    """The judge of each import of a hidden module. `expected` is the environment that suits it."""

    def __init__(
        self,
        hidden: Hidden,
        expected: Mapping[str, str],
        send: Callable[[m.Message], None],
        stop: Callable[[str], NoReturn],
    ) -> None:
        self._hidden, self._notes = hidden, hidden.notes
        self._expected, self._send, self._stop = dict(expected), send, stop
        self._exports = [(e.name, e.new) for e in hidden.notes.effects if isinstance(e, Export)]
        self._folders = set(sys.path)
        self._causes: dict[str, str] = {}  # Why each of these modules cannot be used.
        self._told: set[str] = set()
        self._imported, self._at_start = ImportedModules(), frozenset(sys.modules)
        self._own: set[str] = set()  # The installed modules that this rank has itself imported.

    def admit(self, name: str, coming: Collection[str]) -> bool:
        """Whether the script may have the hidden module `name`, and those that come with it."""
        if name not in self._causes:
            self._check_variables(set(coming))
            self._check_path()
            self._check_patches(coming)
            self._check_logging(coming)
            for each in (sys.modules.keys() & coming) - self._causes.keys():
                self._rule_out([each], f"{each} has been replaced", m.Changed(modules=[each]))
        if (cause := self._causes.get(name)) is None:
            self._imported.pass_over(coming)
            return True
        if self._is_elsewhere(name):
            return False
        if is_torch(name) or name in self._notes.extensions:
            self._stop(
                f"{cause}, too late for the preloaded {name}. "
                "Launch it again, and torchcrew will not preload that"
            )
        if cause not in self._told:
            self._told.add(cause)
            self._send(m.Notice(NoticeCode.IMPORTED_AGAIN, {"cause": cause, "module": name}))
        return False

    def changed(self) -> list[str]:
        """The variables that the script has changed, and that could matter to an import."""
        names = {name for name, _ in self._expected.items() ^ dict(os.environ).items()}
        names -= {name for name, value in self._exports if os.environ.get(name) == value}
        return [name for name in sorted(names) if may_be_read(name)]

    def _check_variables(self, coming: set[str]) -> None:
        for name in self.changed():
            now, seen = os.environ.get(name), self._notes.seen(name)
            if stale := [each for each in seen.keys() & coming if seen[each] != now]:
                self._rule_out(stale, f"the script has set {name}", m.Changed(variables=[name]))

    def _check_path(self) -> None:
        added = [folder for folder in sys.path if folder not in self._folders]
        self._folders.update(added)
        for name in modules_in(added):
            users = [name] if self._is_elsewhere(name) else self._notes.seekers.get(name, ())
            self._rule_out(users, f"sys.path has gained {name}", m.Changed(modules=[name]))

    def _check_patches(self, coming: Collection[str]) -> None:
        for each, patch in self._notes.wrappers:  # It would wrap the function that is there.
            if each in coming and getattr(patch.owner, patch.name, None) is not patch.old:
                cause = f"{patch.name} has been replaced"
                self._rule_out([each], cause, m.Changed(left={each: cause}))
        new = set(self._imported.take()) - self._at_start - self._hidden.shown
        self._own |= {
            each
            for each in new
            if not is_torch(each) and package_of(each) not in sys.stdlib_module_names
        }
        for name, cause in dict(
            outdated(self._hidden, coming, self._own) if self._own else ()
        ).items():
            self._rule_out([name], cause, m.Changed(left={name: cause}))

    def _check_logging(self, coming: Collection[str]) -> None:
        cause = "the script has set up logging"
        for each in self._notes.handler_seekers if logging.root.handlers else ():
            if each in coming:
                self._rule_out([each], cause, m.Changed(left={each: cause}))

    def _is_elsewhere(self, name: str) -> bool:
        """Whether an import would now find another module of that name, or of its package's."""
        root = name.partition(".")[0]
        if root not in self._notes.origins or root == GENERATED_MODULE:
            return False
        spec = BOOTSTRAP._find_spec(root, None)
        return spec is not None and spec.origin != self._notes.origins[root]

    def _rule_out(self, modules: Iterable[str], cause: str, change: m.Changed) -> None:
        """These modules, and all that import them."""
        steps, shown = self._hidden.steps, self._hidden.shown
        found = {each for each in modules if each in steps and each not in shown}
        if found:
            change.late = True
            self._send(change)
        while found := found - self._causes.keys():
            self._causes.update(dict.fromkeys(found, cause))
            found = {name for name in steps.keys() - shown if not found.isdisjoint(steps[name])}
