"""The graphs that torch.compile captures, and the code that it leaves out. This imports torch."""

import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

_Result = TypeVar("_Result")
Run = Callable[..., Any]
_LIBRARIES = "torch", "torchcrew", "contextlib", "functools"  # They only lead to the model's code.
_MODE_STACKS = 3  # That the same code may be compiled under: with two of our modes, one or none.


def watch_compiler(on_graph: Callable[[fx.GraphModule, Run], Run], on_gap: Run) -> None:
    """From now on `on_graph(plain, compiled)` gives what runs in place of each compiled graph.

    `on_gap()` is called when the compiler leaves a part of the script's code to Python, before
    that code runs. It needs Feature.COMPILED_GRAPHS.
    """
    frames: Any = importlib.import_module("torch._dynamo.convert_frame")
    graphs: Any = importlib.import_module("torch._dynamo.output_graph")
    compile_frame, compile_graph = frames._compile, graphs.OutputGraph.call_user_compiler
    config: Any = importlib.import_module("torch._dynamo.config")
    limit = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"

    @functools.wraps(compile_graph)
    def graph_compiled(output: Any, graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if output.export or getattr(output, "package", None):  # It is to be stored.
            return compile_graph(output, graph, *args, **kwargs)
        plain = _copy_of(graph)  # First, since a backend may change it.
        return on_graph(plain, compile_graph(output, graph, *args, **kwargs))

    @functools.wraps(compile_frame)
    def frame_compiled(code: Any, names: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        breaks, result = len(graphs.graph_break_reasons), None
        try:
            with config.patch(limit, _MODE_STACKS * getattr(config, limit)):
                return (result := compile_frame(code, names, *args, **kwargs))
        finally:
            is_whole = getattr(result, "guarded_code", result) is not None
            is_library = str(names.get("__name__")).partition(".")[0] in _LIBRARIES
            if not (is_library or (is_whole and breaks == len(graphs.graph_break_reasons))):
                on_gap()

    frames._compile, graphs.OutputGraph.call_user_compiler = frame_compiled, graph_compiled
    if graphs.counters["stats"].get("unique_graphs"):  # Those would run unwatched.
        torch.compiler.reset()


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        node.meta.pop("grapharg", None)  # It holds the first call's tensor.
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            node.target = _checkpointed  # A function mode would not see into torch's operator.
    return fx.GraphModule(module, graph)


def _checkpointed(function: Run, *args: Any, **_: Any) -> Any:
    if any(map(is_fake, args)):
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False)


def is_fake(value: Any) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor)


class _InputFunction(torch.autograd.Function):
    """Stands for the graph that has made an input."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()


def with_fakes(function: Callable[[list[Any]], _Result], args: Sequence[Any], kind: str) -> _Result:
    """Call `function` with tensors like `args` that have no values, under this `kind` of autocast.

    Another thread has none of this one's modes and hooks, and leaves none behind.
    """
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    dtype, is_lowered = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def call() -> _Result:
        # Python's numbers come as tensors, and the graph takes them out again.
        numbers = {id(t): t.item() for t in args if _is_number(t)}
        mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        with mode, torch.autocast(kind, dtype, is_lowered):
            return function([_fake_of(each, numbers) for each in args])

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _is_number(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and not (value.dim() or value.requires_grad)


def _fake_of(value: Any, numbers: dict[int, Any]) -> Any:
    if not isinstance(value, Tensor):
        return value
    if id(value) in numbers:
        return torch.tensor(numbers[id(value)], dtype=value.dtype)
    fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    if isinstance(value, nn.Parameter):
        return nn.Parameter(fake, value.requires_grad)
    fake.requires_grad_(value.requires_grad)
    return fake if value.is_leaf else _InputFunction.apply(fake)
