"""What a script's text says that it may change before its imports."""

import ast

import pytest

from torchcrew.client.script.changes import script_changes
from torchcrew.protocol.spec import Command

SET = 'os.environ["TORCH_LOGS"] = "graph"'
ABOVE, BELOW = {"TORCH_LOGS": ()}, {"TORCH_LOGS": ("torch",)}
GEVENT = ("gevent", "gevent.monkey")


@pytest.fixture
def read(work):
    def read(source, env=None, **files):
        for name, text in files.items():
            work.write(name.replace("__", "/").replace("_py", ".py").replace("dot_", "."), text)
        command = Command("script", "train.py")
        return script_changes(ast.parse(source), command, str(work.folder), env or {})

    return read


@pytest.mark.parametrize(
    "source",
    [
        f"{SET}\nimport torch",
        f"if __name__ == '__main__':\n {SET}\n import torch",
        f"def load():\n import torch\n{SET}\nload()",
        f"def main():\n {SET}\n import torch\nmain()",
        "from os import environ as e\ne.update(TORCH_LOGS='graph')\nimport torch",
        "os.environ.update({'TORCH_LOGS': 'graph'})\nimport torch",
        "os.environ.setdefault('TORCH_LOGS', 'graph')\nimport torch",
        f"class Log:\n def __init__(self):\n  {SET}\nLog()\nimport torch",
        "import settings\nimport torch",
        "from kit import prepare\nprepare()\nimport torch",
    ],
)
def test_a_constant_that_is_always_set_above_the_imports_is_given_to_the_template(read, source):
    found = read(source, settings_py=SET, kit_py=f"def prepare():\n {SET}")
    assert (found.early_variables, found.changing) == ({"TORCH_LOGS": "graph"}, {})


@pytest.mark.parametrize(
    ("source", "changing"),
    [
        (f"if False:\n {SET}\nimport torch", {}),
        (f"def debug():\n {SET}\nimport torch", {}),
        ("import guarded, torch", {}),
        ("os.environ.setdefault('OMP_NUM_THREADS', '4')\nimport torch", {}),
        ("os.environ['MASTER_PORT'] = port\nimport torch", {}),
        (f"if DEBUG:\n {SET}\nimport torch", ABOVE),
        (f"def prepare():\n if quiet: return\n {SET}\nprepare()\nimport torch", ABOVE),
        ("os.environ['TORCH_LOGS'] = level\nimport torch", ABOVE),
        ("del os.environ['TORCH_LOGS']\nimport torch", ABOVE),
        ("for name in ('A', 'B'):\n os.environ[name] = '1'", {"A": (), "B": ()}),
        (f"import torch\n{SET}", BELOW),
        (f"import torch\n@command\ndef main():\n {SET}", BELOW),
        (f"if GPU:\n import torch\n{SET}", ABOVE),
        ("for name in names:\n os.environ[name] = '1'\nimport torch", {"*": ()}),
        ("import torch\nos.environ.update(config)", {"*": ("torch",)}),
        ("sys.stderr = Tee()\nimport torch", {"*": ()}),
        ("sys.settrace(trace)\nimport torch", {"*": ()}),
        ("from contextlib import redirect_stdout as r\nwith r(log):\n import torch", {"*": ()}),
        ("import torch\nsys.stdout = Tee()", {}),
        ("import torch as t\nt.load = load\nimport peft", {"*": ("torch",)}),
        ("import torch\nsetattr(torch, name, load)\nimport peft", {"*": ("torch",)}),
        ("import torch\ntorch.set_default_dtype(kind)\nimport peft", {"*": ("torch",)}),
        ("import torch, json\njson.dumps = dumps\nimport peft", {"*": ("torch",)}),
        ("from gevent import monkey\nmonkey.patch_all()\nimport torch", {"*": GEVENT}),
        ("import torch\ntorch.load = load", {}),
        ("import torch\nmodel.patch_embed(x)\nimport peft", {}),
        ("import torch\ntorch.backends.cudnn.benchmark = True\nimport peft", {}),
        ("import torch\ncode.size = args.size = 1\nimport peft", {}),
    ],
)
def test_what_may_change_is_known_with_the_imports_before_it(read, source, changing):
    found = read(source, guarded_py=f"if __name__ == '__main__':\n {SET}")
    assert (found.early_variables, found.changing) == ({}, changing)


@pytest.mark.parametrize(
    ("call", "names"),
    [
        ("load_dotenv()", {"HF_HOME", "TOKEN"}),
        ("load_dotenv(find_dotenv(), override=True)", {"HF_HOME", "TOKEN", "EXPORTED"}),
        ("load_dotenv(Path(__file__).parent / 'conf' / 'other')", {"OTHER"}),
        ("load_dotenv(args.file)", {"*", "HF_HOME", "TOKEN"}),
    ],
)
def test_the_names_in_an_env_file_may_change(read, call, names):
    source = f"from pathlib import Path\nfrom dotenv import load_dotenv\n{call}\nimport torch"
    text = "# a=1\nHF_HOME=/data\nexport TOKEN = 'x'\nEXPORTED=2"
    found = read(source, {"EXPORTED": "1"}, dot_env=text, conf__other="OTHER=1")
    assert set(found.changing) == names


def test_a_module_on_an_added_path_is_read_too(read, work):
    source = "root = Path(__file__).parent / 'lib'\nsys.path.insert(0, str(root))\nimport settings"
    found = read(source, lib__settings_py=SET)
    assert str(work.folder / "lib") in found.import_folders
    assert found.early_variables == {"TORCH_LOGS": "graph"}


def test_a_tool_that_runs_a_script_may_change_anything(tmp_path):
    command = Command("module", "cProfile", ("train.py",))
    assert script_changes(None, command, str(tmp_path), {}).changing == {"*": ()}
