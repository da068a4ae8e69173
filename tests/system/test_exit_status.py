import subprocess
import sys

import pytest

START = """
import atexit, sys
from torchcrew.system import exit_status
atexit.register(lambda: print(exit_status.requested()))
stop = RuntimeError()
def main(result):
    exit_status.replace(143)
    exit_status.replace(138, after=stop)
    return result
"""


@pytest.mark.parametrize(
    ("ending", "requested", "status"),
    [
        ("main(0)", 0, 143),
        ("sys.exit(main(None))", 0, 143),
        ("sys.exit(main(3))", 3, 3),
        ("leave = sys.exit; sys.exit = lambda code: leave(code); sys.exit(main(3))", 3, 3),
        ("main(0); sys.exit(SystemExit(3))", 3, 3),
        ("main(0); sys.exit(SystemExit(0))", 0, 143),
        ("main(0); import pickle; pickle.loads(pickle.dumps(sys.exit))(3)", 3, 3),
        ("sys.settrace(lambda *_: None); main(0)", 0, 143),
        ("raise SystemExit(main('no data'))", 1, 1),
        ("try: sys.exit(main(3))\nexcept SystemExit as error: assert error.code == 3", 0, 143),
        ("raise main(stop)", 0, 138),
        ("raise main(KeyError())", 0, 1),
    ],
)
def test_an_exit_function_knows_the_status_and_may_replace_it(ending, requested, status):
    argv = [sys.executable, "-c", START + ending]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert (int(done.stdout), done.returncode) == (requested, status), done.stderr
