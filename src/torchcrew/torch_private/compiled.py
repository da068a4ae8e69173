"""Which modules torch.compile has taken over."""

import sys
import traceback
from collections.abc import Callable
from typing import Any


def has_compiled_part(model: Any) -> bool:
    """False where torch marks such modules in another way."""
    return any(
        "_orig_mod" in dict(module.named_children()) or vars(module).get("_compiled_call_impl")
        for module in model.modules()
    )


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still trace it as part of its caller, which `untraced` would prevent."""
    if skip := getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None):
        skip(function.__code__)


def is_called_by_compiled() -> bool:
    """Whether a compiled function is running, also where it has handed over to plain Python."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    wrappers = (f for f in frames if f.f_globals.get("__name__") == "torch._dynamo.eval_frame")
    return any("callback" in frame.f_code.co_freevars for frame in wrappers)
