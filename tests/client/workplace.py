"""What the tests of the client put into a workplace, and find there."""

import sys
import textwrap


def hub(work):
    (process,) = [each for each in work.processes() if each.name() == "torchcrew-hub"]
    return process


def program(work, name, script):
    work.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    return work.folder / "bin" / name


HEADER = "import torchcrew as tc\non_job = tc.parallelize(job=tc.job_load())\n"


def python(place, source, status=0, name="script.py", words=None):
    place.write(name, HEADER + textwrap.dedent(source))
    done = place.execute([sys.executable, *(words or [name])])
    assert done.returncode == status, done.stderr
    return done
