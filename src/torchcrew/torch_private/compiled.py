"""Which modules torch.compile has taken over."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

_has_gaps = False


def has_compiled_part(model: Any) -> bool:
    """False where torch marks such modules in another way."""
    return any(map(_is_compiled, model.modules()))


def _is_compiled(module: Any) -> bool:
    return "_orig_mod" in dict(module.named_children()) or bool(
        vars(module).get("_compiled_call_impl")
    )


def note_gap() -> None:
    """The compiler has left a part of a model's forward pass to Python."""
    global _has_gaps
    _has_gaps = True


def runs_as_one_graph(model: Any) -> bool:
    """Whether a function mode would see nothing of this call, and only have it compiled twice."""
    inner = dict(model.named_children()).get("module", model)
    return not _has_gaps and (
        _is_compiled(model) or _is_compiled(inner) or _is_called_by_compiled()
    )


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still trace it as part of its caller, which `untraced` would prevent."""
    if skip := getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None):
        skip(function.__code__)


def _is_called_by_compiled() -> bool:
    """Whether a compiled function is running, also where it has handed over to plain Python."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    wrappers = (f for f in frames if f.f_globals.get("__name__") == "torch._dynamo.eval_frame")
    return any("callback" in frame.f_code.co_freevars for frame in wrappers)
