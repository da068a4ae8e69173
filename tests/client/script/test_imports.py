"""What a script's text says about its imports."""

import json
import os
import stat

import pytest

from torchcrew.client.options.plan import base_spec
from torchcrew.protocol.spec import Command
from torchcrew.system.import_record import ImportRecord, read_record, record_path, write_record


def imports_of(work, kind, target):
    env = {"PYTHONPATH": f"{work.folder / 'site-packages'}:{work.folder / 'editable'}"}
    return base_spec(Command(kind, target), str(work.folder), env).imports


def test_imports_are_followed_through_own_modules_and_the_functions_that_are_called(work):
    work.write("site-packages/logs/__init__.py", "")
    (work.folder / "logs").mkdir()  # A folder of results hides no package.
    work.write("editable/mine/__init__.py", "from . import net")
    work.write("editable/mine/net.py", "from .layers import Block\nimport first")
    work.write(
        "editable/mine/layers.py",
        """
        class Block:
            def __init__(self):
                import third
        if __name__ == "__main__":
            import never
        """,
    )
    work.write("broken.py", "def (")
    work.write(
        "train.py",
        """
        import os, torchcrew, mine, broken
        import lazy as short
        from logs.sub import thing
        if os.environ.get("PLOT"):
            import never
        try:
            import optional
        except ImportError:
            import never
        def unused():
            import never
        def main():
            import second
            short.Trainer(mine.net.Block())
        if __name__ == "__main__":
            main()
        """,
    )
    found = imports_of(work, "script", "train.py")
    at_top = ["first", "lazy", "logs.sub", "logs.sub.thing", "optional"]
    inside = ["second", "lazy.Trainer", "third"]
    assert list(found.targets.items()) == [(name, name in at_top) for name in at_top + inside]
    assert found.own == ("mine", "mine.net", "mine.layers", "broken")


def test_an_installed_module_that_is_the_script_is_not_among_its_imports(work, monkeypatch):
    monkeypatch.syspath_prepend(work.folder / "site-packages")
    work.write("site-packages/tool.py", "import heavy")
    work.write("site-packages/kit/__init__.py", "")
    work.write("site-packages/kit/train.py", "from . import net")
    work.write("site-packages/kit/__main__.py", "from .net import Net")
    assert list(imports_of(work, "module", "tool").targets) == ["heavy"]
    assert list(imports_of(work, "module", "kit.train").targets) == ["kit", "kit.net"]
    assert list(imports_of(work, "module", "kit").targets) == ["kit", "kit.net", "kit.net.Net"]


VERSION_1 = {
    "version": 1,
    "modules": ["heavy", "ranked"],
    "changed": ["SEED"],
    "late": ["HF_HOME"],
    "shadowed": [],
    "context": "a",
    "left": {"ranked": "ranked reads RANK"},
    "instead": {"ranked": ["heavy"]},
}


@pytest.fixture
def record_file(tmp_path):
    write_record(record_path("train.py", {"XDG_STATE_HOME": str(tmp_path)}), ImportRecord())
    (path,) = tmp_path.glob("torchcrew/imports/*")
    return path


def test_a_record_is_private_and_its_findings_last_while_the_packages_do(record_file):
    assert stat.S_IMODE(os.stat(record_file).st_mode) == 0o600
    record_file.write_text(json.dumps(VERSION_1))
    assert read_record(str(record_file), "a") == ImportRecord(**VERSION_1)
    later = read_record(str(record_file), "b")
    assert (later.modules, later.late, later.left) == (["heavy", "ranked"], ["HF_HOME"], {})


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff{", b"[]", b'{"modules": 3}', json.dumps(VERSION_1 | {"version": 2}).encode()],
)
def test_a_record_that_is_damaged_or_newer_is_as_none(record_file, data):
    record_file.write_bytes(data)
    assert read_record(str(record_file), "a") == ImportRecord(context="a")
