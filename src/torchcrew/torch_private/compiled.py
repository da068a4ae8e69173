"""Which modules torch.compile has taken over."""

import traceback
from typing import Any


def has_compiled_part(model: Any) -> bool:
    """False where torch marks such modules in another way."""
    return any(
        "_orig_mod" in dict(module.named_children()) or vars(module).get("_compiled_call_impl")
        for module in model.modules()
    )


def is_called_by_compiled() -> bool:
    """Whether a compiled function is running, also where it has handed over to plain Python."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    wrappers = (f for f in frames if f.f_globals.get("__name__") == "torch._dynamo.eval_frame")
    return any("callback" in frame.f_code.co_freevars for frame in wrappers)
