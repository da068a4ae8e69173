"""A native library that keeps what it is given in memory, and writes it only at the exit."""

import shutil
import subprocess

import pytest

BASE = r"""
#include <stdio.h>
static FILE *out;
void begin(const char *path) { out = fopen(path, "w"); }
void note(const char *word) { if (out) fprintf(out, "%s ", word); }
__attribute__((destructor)) static void end(void) { note("base"); if (out) fclose(out); out = 0; }
"""
WRITER = r"""
#include <stdlib.h>
void note(const char *);
static void handler(void) { note("handler"); }
__attribute__((constructor)) static void start(void) { atexit(handler); }
__attribute__((destructor)) static void end(void) { note("destructor"); }
"""
# The base is loaded last, and must still be finished last.
USE = (
    "import ctypes, os; "
    "ctypes.CDLL('./libwriter.so').begin(b'written' + os.environ['RANK'].encode())"
)
WHOLE = "handler destructor base "


def build(folder):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    linked = ["-L.", "-lbase", f"-Wl,-rpath,{folder}"]
    for name, source, flags in (("base", BASE, []), ("writer", WRITER, linked)):
        argv = ["cc", "-shared", "-fPIC", "-o", f"lib{name}.so", "-xc", "-", *flags]
        subprocess.run(argv, input=source, text=True, cwd=folder, check=True, timeout=60)
