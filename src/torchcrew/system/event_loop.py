"""Make sure that no exception on an asyncio loop goes unseen."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

_tasks: "set[asyncio.Task[None]]" = set()  # The loop itself holds them only weakly.


def on_unexpected(handler: Callable[[BaseException], None]) -> None:
    """Call `handler` when a callback or a `background` task raises. asyncio would only log it."""

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # With "socket", a server is short of descriptors, and tries again by itself.
        if "exception" in context and "socket" not in context:
            handler(context["exception"])
        else:
            loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle)


def report_unexpected(error: BaseException) -> None:
    context = {"message": "Unexpected exception", "exception": error}
    asyncio.get_running_loop().call_exception_handler(context)


def background(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """Start a task that nothing needs to await."""

    def on_done(task: "asyncio.Task[None]") -> None:
        _tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            report_unexpected(error)

    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(on_done)
    return task
