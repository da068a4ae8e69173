"""A launch starts its hub and a template before it has read its options."""

import pytest

pytestmark = pytest.mark.linux

NOTE_STARTS = """
import os, sys
for role in ("hub", "template"):
    if f"torchcrew.{role}.main" in " ".join(sys.orig_argv):
        with open(os.path.join(os.path.dirname(__file__), "starts"), "a") as file:
            file.write(f"{role} ")
"""


def test_a_plain_launch_uses_the_hub_and_the_template_that_were_started_first(work):
    work.write("site/sitecustomize.py", NOTE_STARTS)
    work.write("train.py", "import sys; print(input(), 'torchcrew.template.main' in sys.modules)")
    env = {"PYTHONPATH": work.folder / "site"}
    assert work.run("launch", "-n", 1, "train.py", env=env, input="hi\n").stdout == "hi True\n"
    assert (work.folder / "site/starts").read_text() == "hub template "
    work.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("words", "status"),
    [("missing.py", 2), ("--iface none0 train.py", 2), ("--no-python echo train.py", 0)],
)
def test_a_launch_that_needs_neither_leaves_nothing(work, words, status):
    work.write("train.py", "")
    work.run("launch", "-n", 1, *words.split(), status=status)
    work.assert_nothing_is_left()
