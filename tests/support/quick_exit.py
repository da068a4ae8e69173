"""Runs a script under torchrun without the interpreter's teardown, where Gloo sometimes aborts."""

import os
import runpy
import sys

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
sys.stdout.flush()
os._exit(0)
