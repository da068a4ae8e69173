"""What a template is asked to import for a run: from the script's text, and its earlier runs."""

import os
import sys
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from torchcrew.protocol import messages as m
from torchcrew.protocol.spec import ANYTHING, Imports, RunSpec, with_instead
from torchcrew.system import import_record
from torchcrew.system.files import modules_in
from torchcrew.system.import_record import why_left
from torchcrew.text import some
from torchcrew.torch_private.forking import COMPILER

_STANDARD = sys.stdlib_module_names
_ALWAYS = ("torch", COMPILER)
# They differ between the ranks of a host, or between the runs of one template.
_RANK_VARIABLES = """
    RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK
    ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHCREW_RUN_ID TORCHELASTIC_RUN_ID
    TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_USE_AGENT_STORE
    TORCHELASTIC_ERROR_FILE
""".split()


class PreloadPlan:
    """The plan for one attempt on this host, which also takes in what the attempt shows.

    `spec` is the run's, with what is known of it from the record.
    """

    def __init__(self, spec: RunSpec, env: Mapping[str, str]) -> None:
        command = spec.command
        script = f"{command.kind} {os.path.normpath(os.path.join(spec.cwd, command.target))}"
        self._path = import_record.record_path(script, env)
        installed = import_record.installed_names(env.get("PYTHONPATH", ""))
        changing = (f"{name} {before}" for name, before in sorted(spec.changing.items()))
        context = import_record.digest([*installed, *changing, *spec.preload, *spec.import_folders])
        self._stored = self._record = import_record.read_record(self._path, context)
        self._spec = replace(spec, changing=spec.changing | dict.fromkeys(self._record.late, ()))
        self._imports = spec.imports or Imports()
        self._reported: dict[str, None] = {}  # As this attempt's ranks report them.
        self._changed: set[str] | None = None

    @property
    def spec(self) -> RunSpec:
        spec, instead = self._spec, self._record.instead
        changing, below = (with_instead(each, instead) for each in (spec.changing, spec.set_below))
        return replace(spec, changing=changing, set_below=below)

    @property
    def packages(self) -> tuple[str, ...]:
        """What a new template begins with. The compiler waits if a variable may rule it out."""
        return ("torch",) if self._spec.changing else _ALWAYS

    def is_certain(self, target: str) -> bool:
        """Whether the run cannot do without this import."""
        return target in (*_ALWAYS, *self._spec.preload) or self._imports.targets.get(target, False)

    def request(self) -> m.Preload:
        spec, record = self.spec, self._record
        named = [*spec.preload, *self._imports.targets]
        learnt = record.modules if spec.imports else []
        if ANYTHING in spec.changing:
            named, learnt = [name for name in named if name in spec.changing[ANYTHING]], []
        targets: dict[str, str] = {}
        for name in named:
            for each in (name, *record.instead.get(name, ())):
                targets.setdefault(each, name)
        targets |= {name: "" for name in learnt if name not in targets}
        guarded = dict.fromkeys(record.changed, (*_ALWAYS, *named))
        guarded |= dict.fromkeys(_RANK_VARIABLES, _ALWAYS)
        if spec.virtual_local_rank:
            guarded["CUDA_VISIBLE_DEVICES"] = _ALWAYS
        folders = _folders(spec)
        own = [*modules_in(folders), *record.shadowed]
        own = [name for name in own if name not in map(_package, spec.preload)]
        return m.Preload(
            targets=targets,
            required=spec.preload,
            may_guess=spec.imports is not None,
            is_tried=bool(record.modules),
            left=record.left | {name: f"the script has its own {name}" for name in own},
            guarded=guarded,
            changing=spec.changing,
            set_below=spec.set_below,
            folders=folders,
            shadowed=record.shadowed,
        )

    def why_left(self, module: str) -> str:
        return why_left(module, self._record.left)

    def describe(self) -> list[str]:
        """The lines of --dry-run."""
        request = self.request()
        left = request.left
        shared = [name for name in request.targets if not why_left(name, left)]
        packages = dict.fromkeys(("torch", *map(_package, shared)))
        known = (name for name in packages if name[:1] != "_" and name not in _STANDARD)
        lines = [f"preload: {', '.join(known)}"]
        if self.spec.imports is None:
            lines[0] += " (--no-preload)"
        elif not self._record.modules:
            lines[0] += " (from the script's text; a run shows which of them can be shared)"
        reasons = dict.fromkeys(map(_package, self._imports.own), "it is your own code")
        if ANYTHING in self.spec.changing:
            later = (
                name
                for name in (*self.spec.preload, *self._imports.targets)
                if name not in request.targets
            )
            reasons |= dict.fromkeys(later, "the script may change any setting before that import")
        by_package: dict[str, list[str]] = {}
        for name in (COMPILER, *request.targets):
            if why_left(name, left):
                by_package.setdefault(_package(name), []).append(name)
        for package, names in by_package.items():
            whole = why_left(package, left)
            label = package if whole else some(names, 2)
            reasons[label] = whole or why_left(names[0], left)
        return lines + [f"  not {name}: {reason}" for name, reason in reasons.items()]

    def on_template(self, ready: m.TemplateReady) -> None:
        record = self._record
        instead = dict(record.instead)
        for target, modules in ready.instead.items():
            instead[target] = list(dict.fromkeys((*instead.get(target, ()), *modules)))
        self._record = replace(record, left=record.left | ready.left, instead=instead)
        self._save()

    def on_rank(self, report: m.ImportNews) -> None:
        record = self._record
        if isinstance(report, m.Imported):
            self._reported |= dict.fromkeys(report.modules)
        elif report.late:
            late = _union(record.late, report.variables)
            shadowed, left = _union(record.shadowed, report.modules), record.left | report.left
            self._record = replace(record, late=late, shadowed=shadowed, left=left)
            self._save()
        else:
            self._changed = {*(self._changed or ()), *report.variables}

    def finish(self, *, completed: bool) -> None:
        """Only a run that has `completed` shows what the script no longer does."""
        record, changed = self._record, self._changed
        modules = list(
            self._reported if completed else dict.fromkeys(record.modules) | self._reported
        )
        if set(modules) != set(record.modules):  # Their order depends on which rank was first.
            record = replace(record, modules=modules)
        if changed is not None:
            record = replace(record, changed=_union(() if completed else record.changed, changed))
            if completed:
                record = replace(record, late=[name for name in record.late if name in changed])
        self._record = record
        self._save()

    def _save(self) -> None:
        if self._record != self._stored:
            import_record.write_record(self._path, self._record)
            self._stored = self._record


def _union(first: Iterable[str], second: Iterable[str]) -> list[str]:
    return sorted({*first, *second})


def _package(name: str) -> str:
    return name.partition(".")[0]


def _folders(spec: RunSpec) -> tuple[str, ...]:
    """Those that may come before site-packages on a rank's sys.path."""
    return spec.command.folder(spec.cwd), *(
        os.path.join(spec.cwd, each) for each in spec.import_folders
    )
