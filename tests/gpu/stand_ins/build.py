"""Put the stand-ins into this Python environment, which must hold torch's CUDA 13 build.

From then on its Python sees STAND_IN_GPUS GPUs, by default four. The environment loses its real
CUDA runtime and NCCL, because torch loads those by their paths.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
FOLDER = SITE / "stand_ins"
DRIVER = FOLDER / "libcuda.so.1"
NVML = FOLDER / "libnvidia-ml.so.1"
RUNTIME = SITE / "nvidia/cu13/lib/libcudart.so.13"
NCCL = SITE / "nvidia/nccl/lib/libnccl.so.2"
# The calls that may succeed and do nothing, since kernels do nothing.
NEEDLESS = re.compile(
    r"__cuda\w+|cudaLaunch\w*Kernel\w*|cudaFunc\w+|cuda(Get|PeekAt)LastError"
    r"|cudaStreamDestroy|cudaThreadExchangeStreamCaptureMode|cudaHost(Un)?[rR]egister"
)
CUDA_NOT_SUPPORTED, NCCL_INVALID_USAGE = 801, 5


def imported_by_torch():
    libraries = (SITE / "torch/lib").glob("*.so")
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    return sorted(set(re.findall(r" U (\w+)", listing)))


def defaults(names, error):
    """C source for the functions that a stand-in leaves out. Any that matters says so and fails."""
    lines = ["#include <stdio.h>"]
    for name in names:
        refusal = f'fputs("The stand-ins lack {name}.\\n", stderr); return {error};'
        body = "return 0;" if NEEDLESS.fullmatch(name) else refusal
        lines.append(f"__attribute__((weak)) long {name}() {{ {body} }}")
    return "\n".join(lines)


def compile_library(library, source, *needed, other_functions=""):
    library.unlink(missing_ok=True)  # It may be a hard link into an installer's cache.
    flags = ["-O2", "-shared", "-fPIC", "-pthread", f'-DFOLDER="{FOLDER.resolve()}"']
    flags += [f"-I{each.parents[1]}/include" for each in (RUNTIME, NCCL)]
    # torch asks for the runtime's symbols in a version that is named after the library.
    flags += [f"-Wl,-soname,{library.name},--default-symver"]
    flags += [f"-Wl,-rpath,{each.parent}" for each in needed]
    command = ["g++", *flags, "-o", library, HERE / source, *needed, "-x", "c", "-"]
    subprocess.run(command, input=other_functions, text=True, check=True)


def main():
    if sys.prefix == sys.base_prefix:
        sys.exit("This replaces NVIDIA's libraries: run it in an environment of its own")
    FOLDER.mkdir(exist_ok=True)
    names = imported_by_torch()
    cuda = defaults(filter(re.compile("_*cuda").match, names), CUDA_NOT_SUPPORTED)
    nccl = defaults(filter(re.compile("nccl").match, names), NCCL_INVALID_USAGE)
    compile_library(DRIVER, "driver.cpp")
    compile_library(NVML, "nvml.cpp")
    compile_library(RUNTIME, "runtime.cpp", DRIVER, other_functions=cuda)
    compile_library(NCCL, "nccl.cpp", DRIVER, RUNTIME, other_functions=nccl)

    # As copies among the installed packages, they count as library code in a report's stacks.
    for name in ("__init__.py", "startup.py", "kernels.py", "batch_norm.py"):
        shutil.copy(HERE / name, FOLDER)
    for path in HERE.with_name("site_packages").glob("*.*"):
        shutil.copy(path, SITE)
    (SITE / "stand_ins.pth").write_text("import stand_ins.startup\n")
    shutil.copy(HERE / "nvidia-smi", sysconfig.get_path("scripts"))


if __name__ == "__main__":
    main()
