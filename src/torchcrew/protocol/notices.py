"""The remarks that hubs, agents and ranks make to the user, and the sentence for each."""

from enum import Enum, auto


class NoticeCode(Enum):
    """What a Notice is about. The names in its sentence below are the Notice's fields."""

    HOSTS_AWAITED = auto()
    IMPORT_OUTPUT = auto()
    TEMPLATE_OUTPUT = auto()
    FORK_OBSTACLE = auto()
    STARTED_OVER = auto()
    LATE_VARIABLE = auto()
    DEVICE_WORK_DROPPED = auto()
    SLOW_EXIT = auto()
    RESTART = auto()
    MOVING_AGAIN = auto()
    PAUSED = auto()
    QUIT_FROM_DEBUGGER = auto()
    EARLY_SIGNAL = auto()
    JOB_SIGNALLED = auto()
    JOB_STOPPING = auto()
    OUTPUT_DROPPED = auto()


SENTENCES = {
    NoticeCode.HOSTS_AWAITED: "still waiting for {hosts} to start",
    NoticeCode.IMPORT_OUTPUT: "importing torch printed:\n{output}",
    NoticeCode.TEMPLATE_OUTPUT: "the template process printed:\n{output}",
    NoticeCode.FORK_OBSTACLE: (
        "{cause}, so each rank imports torch by itself. {remedy} for a faster start"
    ),
    NoticeCode.STARTED_OVER: "{cause}, so ranks start over without fork. Export it to avoid that",
    NoticeCode.LATE_VARIABLE: "{cause}: too late in a forked rank. Export it, or use --no-fork",
    NoticeCode.DEVICE_WORK_DROPPED: (
        "rank {rank} has ended, and its device has not finished its queued work in {limit:g} s. "
        "The work is dropped; a larger --shutdown-timeout waits longer"
    ),
    NoticeCode.SLOW_EXIT: (
        "processes that were killed on {host} have yet to exit, and may hold its devices; "
        "waiting up to {limit:g} s for them"
    ),
    NoticeCode.RESTART: "restart {number} of {limit}",
    NoticeCode.MOVING_AGAIN: "the run is moving again, after {seconds:.0f} s",
    NoticeCode.PAUSED: "{ranks} {reason} at {place}. To attach, run: torchcrew debug",
    NoticeCode.QUIT_FROM_DEBUGGER: "the run was ended from the debugger",
    NoticeCode.EARLY_SIGNAL: "{signal} came before any rank had started",
    NoticeCode.JOB_SIGNALLED: (
        "the job received {signal}, as at a cancel, a preemption or a time limit"
    ),
    NoticeCode.JOB_STOPPING: "the job is being stopped",
    NoticeCode.OUTPUT_DROPPED: "earlier output is not kept; --log-dir keeps all of it",
}
