import os

import pytest


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """`stub(name, script)` makes a program. Only those and a few basic ones are on PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("base64", "bash", "cat", "env", "gzip", "realpath", "rm", "touch"):
        found = next(p for d in ("/bin", "/usr/bin") if os.path.exists(p := f"{d}/{name}"))
        (folder / name).symlink_to(found)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.chdir(tmp_path)
    for name in ("TORCHCREW_MPIEXEC", "TORCHCREW_SSH"):
        monkeypatch.delenv(name, raising=False)

    def stub(name, script=""):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return stub
