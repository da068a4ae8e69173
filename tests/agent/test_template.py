"""What the user learns of a template that crashes."""

import pytest

# As with torch loaded, the template's channel closes long before its process has exited.
CRASH = """
import atexit, sys, time
if "torchcrew.template.main" in " ".join(sys.orig_argv):
    from torchcrew.template import main, preload

    def crash(*args):
        atexit.register(time.sleep, 60)
        atexit.register(sys._getframe(1).f_locals["self"].channel.close)
        raise AttributeError("on purpose")

    {place} = crash
"""


@pytest.mark.parametrize("place", ["preload.load", "main.Template.fork"])
def test_its_traceback_is_shown_and_no_signal_is_blamed(work, place):
    work.write("site/sitecustomize.py", CRASH.format(place=place))
    done = work.run("launch", "-n2", "true", env={"PYTHONPATH": work.folder / "site"}, status=1)
    assert "template process failed (AttributeError: on purpose)" in done.stderr
    assert "Traceback" in done.stderr and "in crash\n" in done.stderr
    assert "SIGKILL" not in done.stderr
    work.assert_nothing_is_left()
