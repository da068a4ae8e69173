"""A fork gives native libraries the exit that a new interpreter would."""

import pytest

from tests.support import native

pytestmark = pytest.mark.linux
# As far as the exit can tell, the rank has used a GPU. tests/gpu has the same with a driver.
USES_A_GPU = """
torch.cuda.is_initialized = lambda: True
torch.cuda.device_count = lambda: 1
torch._C._cuda_hasPrimaryContext = lambda index: True
torch.accelerator.synchronize = lambda device: None
"""


@pytest.mark.parametrize("device", ["", USES_A_GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("ending", "status"), [("", 0), ("1 / 0", 1)])
def test_exit_handlers_and_destructors_run_in_order(warm, device, ending, status):
    native.build(warm.folder)
    warm.write("job.py", f"import torch\n{native.USE}\n{device}\n{ending}")
    warm.run("run", "-n", 1, "job.py", status=status)
    assert (warm.folder / "written0").read_text() == native.WHOLE


@pytest.mark.long
def test_an_exit_handler_that_hangs_does_not_keep_a_rank_whose_device_may_be_stuck(warm):
    hang = "import ctypes; libc = ctypes.CDLL(None); libc['__cxa_atexit'](libc.pause, None, None)"
    warm.write("job.py", f"import torch\n{hang}\n{USES_A_GPU}\n1 / 0")
    assert "raised ZeroDivisionError" in warm.run("run", "-n", 1, "job.py", status=1).stderr


@pytest.mark.parametrize(
    "ending", ["ctypes.CDLL(None).exit(0)", "import sys; sys.exit = lambda status: 1 / 0"]
)
def test_they_run_however_the_exit_is_reached(warm, ending):
    native.build(warm.folder)
    warm.write("job.py", f"import torch\n{native.USE}\n{ending}")
    assert "Traceback" not in warm.run("run", "-n", 1, "job.py").stderr
    assert (warm.folder / "written0").read_text() == native.WHOLE


def test_buffered_cpp_streams_are_flushed(warm):
    code = """if True:
        import ctypes, torch
        cxx = ctypes.CDLL("libstdc++.so.6")
        cxx["_ZNSt8ios_base15sync_with_stdioEb"](False)
        cxx["_ZNSo5writeEPKcl"](cxx["_ZSt4cout"], b"from C++", ctypes.c_long(8))
        cxx["_ZNSo5writeEPKcl"](cxx["_ZSt4clog"], b"a log", ctypes.c_long(5))
    """
    done = warm.run("run", "-n", 1, "python", "-c", code)
    assert done.stdout.strip() == "from C++"
    assert "a log" in done.stderr
