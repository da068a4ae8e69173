"""The names, signatures and flags that the manual shows, and no others.

`python -m tests.test_interface` prints them.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from unittest import mock

import torchcrew as tc
from torchcrew.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[1]
MANUAL = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
WORDS = set(re.findall(r"\w+", MANUAL))
FLAGS = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", MANUAL))
COMPAT = ("torchfoo", "torchfoo.dist", "torchfoo.module", "sf_tensor", "ezpz", "monarch")
# No user imports these classes, but calls return them, so their members are promised too.
RETURNED = {
    "shard()": "data.loader.ShardedLoader",
    "Job.status()": "client.jobs.job.JobStatus",
    "check_gradient_consistency()": "models.ddp.gradient_check.GradientConsistency",
    "modules.module_info()": "models.modules.ModuleInfo",
    "modules.diagnose()[0]": "models.modules.Finding",
    "modules.check_training_readiness()": "models.modules.Readiness",
}


def flags_of(command):
    """Read off the parser at the moment that it would print its help."""
    found = []

    def note(parser, file=None):
        found.extend(flag for action in parser._actions for flag in action.option_strings)

    with mock.patch.object(argparse.ArgumentParser, "print_help", note):
        try:
            main([command, "--help"])
        except SystemExit:
            return found
    raise AssertionError(f"{command} --help did not exit")


def is_shown(name):
    return name[0] != "_" and name in WORDS


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature(bare))


def describe(name, value):
    if inspect.ismodule(value):
        for inner in value.__all__:
            if not inspect.ismodule(member := getattr(value, inner)) or value is tc:
                yield from describe(f"{name}.{inner}", member)
    elif not inspect.isclass(value) or dataclasses.is_dataclass(value):
        yield f"{name}{signature(value)}"
    else:
        built_by_users = value is not tc.Job and not issubclass(value, Exception)
        yield f"{name}{signature(value)}" if built_by_users else name
        for inner, member in inspect.getmembers(value, inspect.isroutine):
            ours = (getattr(member, "__module__", "") or "").startswith("torchcrew")
            if ours and is_shown(inner):
                yield f"{name}.{inner}{signature(member)}"


def members(kind):
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    methods = [
        name + signature(each) for name, each in inspect.getmembers(kind, inspect.isfunction)
    ]
    return [name for name in fields + methods if is_shown(name.partition("(")[0])]


def interface():
    yield from describe("torchcrew", tc)
    for name in COMPAT:
        name = f"torchcrew.compat.{name}"
        yield from describe(name, importlib.import_module(name))
    for command in COMMANDS:
        flags = [flag for flag in sorted(flags_of(command)) if flag.replace("_", "-") in FLAGS]
        yield f"torchcrew {command} {' '.join(flags)}"
    yield f"RunFailed has {', '.join(filter(is_shown, vars(tc.RunFailed(''))))}"
    for call, path in RETURNED.items():
        yield f"{call} has {', '.join(members(pkgutil.resolve_name(f'torchcrew.{path}')))}"


def test_the_interface_is_the_pinned_one():
    assert list(interface()) == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_every_module_that_the_manual_shows_is_pinned():
    sources = MANUAL + "".join(path.read_text() for path in ROOT.glob("examples/**/*.py"))
    shown = set(re.findall(r"(?:from|import) (torchcrew\.[\w.]+)", sources))
    assert shown <= {"torchcrew.compat", *(f"torchcrew.compat.{name}" for name in COMPAT)}
    assert "torchcrew.compat" in shown


def test_type_checkers_and_the_lazy_import_know_the_same_names():
    declared = Path(tc.__file__).read_text().partition("_HOMES")[0]
    assert [name for name in tc.__all__ if name not in declared] == []
    assert sorted(" ".join([*tc._HOMES.values(), "modules"]).split()) == sorted(tc.__all__)
    assert [name for name in tc.__all__ if not inspect.getdoc(getattr(tc, name))] == []


if __name__ == "__main__":
    print("\n".join(interface()))
