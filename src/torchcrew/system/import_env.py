"""Which environment variables matter when a package is imported, and so cannot change in a fork."""

import os
from collections.abc import Container, Mapping

# Read by the loader, the interpreter or native libraries, where the template cannot watch.
_STARTUP = ("LD_", "DYLD_", "MALLOC_", "GLIBC_", "PYTHON", "LANG", "LC_", "TZ")
_NATIVE = (
    *_STARTUP,
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "VECLIB_", "NPY_"),
    *("ATEN_", "DNNL_", "ONEDNN_", "GLOG_", "KINETO_", "TORCH_", "PYTORCH_"),
)
# Read later, when they are used, in spite of their prefix.
_LAZY = (
    *("TORCH_NCCL_", "TORCH_FR_", "TORCH_HOME", "TORCH_ELASTIC_", "TORCH_DIST_INIT_BARRIER"),
    *("PYTHONUNBUFFERED", "PYTHONBREAKPOINT", "PYTHONSTARTUP"),
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "PYTORCH_NVML_BASED_CUDA_CHECK"),
)
# They differ between terminals, or ranks, and change nothing that a script computes.
_INCIDENTAL = {
    *("_", "COLORTERM", "COLUMNS", "DISPLAY", "LINES", "OLDPWD", "PWD", "SHELL", "SHLVL"),
    *("TERM", "TERM_PROGRAM", "TMUX"),
    *("LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"),
}
# They cost no new template, but a script that sets one means it.
_MEANT_IF_SET = ("COLORTERM", "COLUMNS", "DISPLAY", "LINES", "TERM", "TORCH_HOME")
_PATH_LISTS = ("PYTHONPATH", "LD_LIBRARY_PATH")
_PATHS = (
    *("PYTHONPYCACHEPREFIX", "TORCH_LOGS_OUT", "TORCH_TRACE"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_COMPILE_DEBUG_DIR"),
)


def absolute_paths(env: Mapping[str, str], cwd: str) -> dict[str, str]:
    """The variables that name files which are opened during the imports, as seen from `cwd`."""

    def absolute(path: str) -> str:
        return path if path.startswith(("/", "$")) else os.path.normpath(os.path.join(cwd, path))

    paths = {name: absolute(env[name]) for name in _PATHS if env.get(name)}
    for name in filter(env.get, _PATH_LISTS):
        # An empty entry there is mostly an accident, and each folder would cost a new template.
        entries = [each for each in env[name].split(":") if each or name == "PYTHONPATH"]
        paths[name] = ":".join(map(absolute, entries))
    if (library := env.get("LD_PRELOAD", "")).startswith(("./", "../")):
        paths["LD_PRELOAD"] = os.path.join(cwd, library)
    return paths


def matters_at_import(name: str, read: Container[str]) -> bool:
    """`read` holds the names that the template's imports were seen to look up, and PREFIX*."""
    if name in _INCIDENTAL or name.startswith(_LAZY):
        return False
    prefixes = (f"{name[:end]}*" for end in range(1, len(name) + 1))
    return name in read or name.startswith(_NATIVE) or any(each in read for each in prefixes)


def may_be_read(name: str) -> bool:
    """Whether a script's change of it counts for a module that has looked it up by name."""
    return name in _MEANT_IF_SET or matters_at_import(name, (name,))


def matters_in_script(name: str, read: Container[str]) -> bool:
    """Whether it makes a difference that a script sets it above its imports."""
    return matters_at_import(name, read) and not name.startswith(_STARTUP)


def import_settings(env: Mapping[str, str], read: Container[str]) -> dict[str, str]:
    settings = {name: value for name, value in env.items() if matters_at_import(name, read)}
    # torch exports its own default, in a caller that makes an optimizer between two runs.
    if "/torchinductor_" in settings.get("TORCHINDUCTOR_CACHE_DIR", ""):
        del settings["TORCHINDUCTOR_CACHE_DIR"]
    return settings
