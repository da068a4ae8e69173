"""Module paths that the source holds as strings, where no linter would see one go stale."""

import ast
import pkgutil
import re
from pathlib import Path

import torchcrew
from torchcrew.diagnosis import sources

SOURCE = Path(torchcrew.__file__).parent
FOLDERS = "|".join(path.stem for path in SOURCE.iterdir() if not path.name.startswith("_"))
PATH = re.compile(rf"(torchcrew\.)?({FOLDERS})(\.[A-Za-z_]\w*)+")
FILE_NAME = re.compile(r".*\.(py|json|jsonl|log|html|css|png|svg|csv|txt|pt|typed)")
MATPLOTLIB_SETTINGS = {"text.parse_math"}


def paths():
    for file in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Call(
                    ast.Name("our_python") | ast.Attribute(_, "our_python"),
                    [ast.Constant(module), *_],
                ):
                    yield f"torchcrew.{module}.main"
                case ast.Constant(str(text)) if PATH.fullmatch(text):
                    if not FILE_NAME.fullmatch(text) and text not in MATPLOTLIB_SETTINGS:
                        yield f"torchcrew.{text.removeprefix('torchcrew.')}"


def resolves(path):
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_module_path_in_a_string_imports():
    found = set(paths())
    assert {"torchcrew.rank.entry.main", "torchcrew.runtime.lifecycle"} <= found
    assert {path for path in found if not resolves(path)} == set()


def test_the_files_whose_frames_are_hidden_exist():
    assert all(Path(path).exists() for path in sources._LAUNCHER)
