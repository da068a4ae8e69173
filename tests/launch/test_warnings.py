"""A warning that every rank raises shows once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchcrew.protocol.warning_marks import BEGIN, END, WarningSplitter

SCRIPT = """
import os, warnings
rank = os.environ["RANK"]
print("before", rank)
warnings.warn("an old option\\nwith a second line", FutureWarning)
print("after", rank)
warnings.warn(f"a damaged sample on {rank}")
warnings.simplefilter("always")
for _ in range(2):
    warnings.warn("each time")
with warnings.catch_warnings(record=True) as caught:
    warnings.warn("caught")
assert len(caught) == 1
os.dup2(os.open(f"own{rank}", os.O_WRONLY | os.O_CREAT), 2)
warnings.warn("elsewhere")
"""


def test_the_console_shows_what_one_process_would_and_each_log_has_all(warm):
    warm.write("job.py", SCRIPT)
    alone = warm.execute(["python", "job.py"], env={"RANK": 1})
    own = (warm.folder / "own1").read_bytes()
    console = warm.run("run", "-n", 3, "--log-dir", "logs", "job.py").stderr
    assert console.count("FutureWarning: an old option") == console.count("\nwith a second") == 1
    assert console.count("UserWarning: each time") == 2
    assert console.count("UserWarning: a damaged sample") == 3
    (log,) = warm.folder.glob("logs/*/attempt_0/1/stderr.log")
    assert log.read_text() == alone.stderr
    assert (warm.folder / "own1").read_bytes() == own


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_warning_keeps_its_place_on_one_stream(warm, ranks):
    warm.write("job.py", SCRIPT)
    text = warm.execute(["sh", "-c", f"torchcrew run -n {ranks} job.py 2>&1"]).stdout
    assert text.count("FutureWarning: an old option") == 1
    assert text.index("before") < text.index("an old option") < text.index("after")


def test_a_scripts_own_stream_gets_only_the_calls_that_python_makes(warm):
    body = """
import sys, warnings
class Logger:
    def write(self, text): sys.__stderr__.write(text)
    def flush(self): print("flushed")
sys.stderr = Logger()
warnings.warn("an old option")
sys.stderr = sys.__stderr__
"""
    done = warm.run("run", "-n", 2, warm.write("job.py", body).name)
    assert (done.stdout, done.stderr.count("UserWarning: an old option")) == ("", 1)


@given(
    st.lists(st.tuples(st.sampled_from([b"a\n", b"\xc1", b"\xc1tor", b")"]), st.booleans())),
    st.integers(1, 50),
)
def test_no_byte_is_lost_wherever_the_stream_is_cut(parts, size):
    stream = b"".join(BEGIN + text + END if marked else text for text, marked in parts)
    splitter = WarningSplitter()
    cuts = range(0, len(stream), size)
    found = [part for at in cuts for part in splitter.feed(stream[at : at + size])]
    assert [text for text, marked in found if marked] == [text for text, marked in parts if marked]
    whole = b"".join(text for text, _ in found) + splitter.release()
    assert whole == b"".join(text for text, _ in parts)
