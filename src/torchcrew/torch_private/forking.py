"""What the template must know of torch's insides to fork quickly. None of it is essential."""

import os
import sys
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

COMPILER = "torch._dynamo"  # The first optimizer imports it, which takes as long as torch itself.
LAZY_MODULES = ("torch.profiler._cupti_monitor",)  # The first optimizer step imports these.
# Older releases write it to a temporary folder on sys.path, with the same text in every process.
GENERATED_MODULE = "_remote_module_non_scriptable"


def keep_operators_at_exit() -> None:
    """Stop torch from unregistering its own operators at exit, which is a third of a warm run."""
    with suppress(AttributeError):
        pending: Any = weakref.finalize
        for finalizer, entry in pending._registry.items():
            if getattr(entry.func, "__module__", None) == "torch.library":
                finalizer.atexit = False


def remove_generated_folder() -> str | None:
    """Remove the folder of GENERATED_MODULE, which forks cannot share, and return its path.

    A rank that generates another module makes a folder of its own.
    """
    module: Any = sys.modules.get("torch.distributed.nn.jit.instantiator")
    if (shared := getattr(module, "_TEMP_DIR", None)) is None or shared.name not in sys.path:
        return None
    shared.cleanup()
    generate = module._do_instantiate_remote_module_template

    def generate_in_own_folder(*args: object) -> object:
        if module._TEMP_DIR is shared:
            module._TEMP_DIR = tempfile.TemporaryDirectory()
            module.INSTANTIATED_TEMPLATE_DIR_PATH = module._TEMP_DIR.name
            sys.path.append(module._TEMP_DIR.name)
        return generate(*args)

    module._do_instantiate_remote_module_template = generate_in_own_folder
    return str(shared.name)


def forget_template_folder(modules: Mapping[str, Any]) -> None:
    """Move the compiler's debug folder, which it chose at its import, to the working directory."""
    with suppress(AttributeError, KeyError):
        if "TORCH_COMPILE_DEBUG_DIR" not in os.environ:
            config = modules[f"{COMPILER}.config"]
            config.debug_dir_root = os.path.join(os.getcwd(), "torch_compile_debug")
