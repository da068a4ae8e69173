"""Wait for a template, and name the import or the device count in which it hangs."""

import asyncio
from contextlib import suppress

from torchcrew.agent.preload_plan import PreloadPlan
from torchcrew.agent.streams import Send
from torchcrew.agent.template import TemplateProcess
from torchcrew.diagnosis.report import STALL_STATUS
from torchcrew.errors import RunFailed
from torchcrew.protocol import messages as m
from torchcrew.protocol.notices import NoticeCode

_TICK = 0.5
_BUSY_WEIGHT = 0.1  # Work on the CPU mostly ends, so it is given ten times as long.
_GUESS_SECONDS = 20.0


async def wait_for_template(
    template: TemplateProcess, plan: PreloadPlan, host: str, send: Send
) -> None:
    """Return once it has done what it was last asked, or raise its error.

    An import that the run may not need is given up, and left to the ranks.
    """
    spec = plan.spec
    last, waited, has_told = None, 0.0, False
    # Ticks are counted in place of time, so that a suspended launch has not waited. Nothing is
    # cancelled: an interrupted run leaves the template importing for the next.
    while not (await asyncio.wait([template.work], timeout=_TICK))[0]:
        if template.death:
            continue
        if (step := template.progress.read()) != last:
            last, waited, has_told = step, 0.0, False
            continue
        waited += _TICK * (_BUSY_WEIGHT if _is_busy(template.pid) else 1)
        _, target, module = step
        what = _activity(template, target, module)
        notice = m.Notice(
            NoticeCode.TEMPLATE_STALLED, {"what": what, "host": host, "seconds": waited}
        )
        if template.is_preloading and module and not plan.is_certain(target):
            if waited >= (spec.report_after or _GUESS_SECONDS) and not has_told:
                send(m.Notice(NoticeCode.PRELOAD_GIVEN_UP, notice.fields))
                template.give_up_import()
                has_told = True
        elif spec.stall_timeout and waited >= spec.stall_timeout:
            template.end()
            text = f"torchcrew: {notice.text}, so --stall-timeout ends the run"
            raise RunFailed(text, host=host, exit_code=STALL_STATUS)
        elif spec.stall_after and waited >= spec.stall_after and not has_told:
            send(notice)
            has_told = True
    template.raise_if_failed()


def _activity(template: TemplateProcess, target: str, module: str) -> str:
    if template.is_counting:
        return "the count of the accelerators"
    if not module:
        return "the start of Python"
    return f"the import of {module}" + (f", for {target}," if target != module else "")


def _is_busy(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        family = (process, *process.children(recursive=True))
        return any(each.status() == psutil.STATUS_RUNNING for each in family)
    return False
