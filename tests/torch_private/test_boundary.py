"""Nothing private of torch is named outside torch_private."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchcrew

SOURCE = Path(torchcrew.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
PRIVATE_PATH = re.compile(r"torch(\.\w+)*[.:]_[A-Za-z][\w.]*")
# Private to Python's own library, to NumPy and to MLflow.
NOT_TORCHS = {
    "_actions",
    "_asdict",
    "_bit_generator",
    "_call_with_frames_removed",
    "_fields",
    "_filters_mutated",
    "_find_and_load_unlocked",
    "_find_spec",
    "_get_experiment_id",
    "_load_unlocked",
    "_make",
    "_option_string_actions",
    "_seed_seq",
    "_showwarnmsg_impl",
    "_value_",
}


def defined_in(tree):
    """Functions, classes, variables, and attributes that a class sets on itself."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def attributes_in(tree):
    """Each attribute that is read, written or overridden, with the root of its dotted name."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if PRIVATE.fullmatch(name):
                yield re.split(r"\W", ast.unparse(node))[0], name
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                yield "", name
            case ast.ClassDef(bases=[_, *_], body=body):
                yield from (("self", f.name) for f in body if isinstance(f, ast.FunctionDef))


def paths_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Constant(str(text)):
                yield text


@functools.cache
def inherited_names():
    """The private names of the classes of torch that torchcrew derives from or holds."""
    ddp = nn.parallel.DistributedDataParallel
    samples = nn.BatchNorm1d(1), DataLoader([0]), torch.empty(0), ddp
    return {*ddp.__init__.__code__.co_names, *(name for each in samples for name in dir(each))}


def private_names(tree, ours):
    """What the code takes from torch, or from nobody that we know."""
    modules = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import)
        for alias in node.names
        if not alias.name.startswith("torch")
    }
    uses_torch = any(path.partition(".")[0] == "torch" for path in paths_in(tree))
    inherited = inherited_names() if uses_torch else set()
    found = {path for path in paths_in(tree) if PRIVATE_PATH.fullmatch(path)}
    for root, name in attributes_in(tree):
        is_suspect = PRIVATE.fullmatch(name) and name not in NOT_TORCHS and root not in modules
        if is_suspect and (name in inherited or name not in ours):
            found.add(name)
    return found


def test_only_the_boundary_names_anything_private_of_torch():
    trees = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    outside = {path: tree for path, tree in trees.items() if path.parts[0] != "torch_private"}
    found = {str(path): private_names(tree, ours) for path, tree in outside.items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch.nn.modules.batchnorm import _BatchNorm", "._BatchNorm"),
        ("sys.modules['torch._C']", "torch._C"),
        ("group._get_backend(cpu)", "_get_backend"),
        ("getattr(c10d, '_world', None)", "_world"),
        ("import torch\nclass Ours(DDP):\n def _pre_forward(self): pass", "_pre_forward"),
    ],
)
def test_the_scan_finds_each_way_of_naming(code, name):
    (found,) = private_names(ast.parse(code), ours={"_pre_forward"})
    assert found.endswith(name)
