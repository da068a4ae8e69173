"""Run at the start of every Python process in an environment that has the stand-ins."""

import ctypes
import importlib
import os

from after_torch import after_torch

# A real driver lies on the loader's path. A library that is loaded is found by its name, too.
for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
    ctypes.CDLL(os.path.join(os.path.dirname(__file__), name))

after_torch(lambda: importlib.import_module("stand_ins.kernels").install())
