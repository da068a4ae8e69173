"""The remarks that hubs, agents and ranks make to the user, and the sentence for each."""

from enum import Enum


class NoticeCode(Enum):
    """What a Notice is about. The names in its sentence are the Notice's fields."""

    sentence: str

    def __new__(cls, sentence: str) -> "NoticeCode":
        code = object.__new__(cls)
        # A number travels, so that a sentence can be reworded with no change of protocol.
        code._value_, code.sentence = len(cls.__members__), sentence
        return code

    HOSTS_AWAITED = "still waiting for {hosts} to start"
    ENDPOINT_AWAITED = "still waiting for a launcher at {endpoint}: {problem}"
    HOSTS_LACKING = "{shortage}. Waiting up to {limit:.0f} s"
    TURNED_AWAY = "turned away: {reason}"
    STARTING_WITHOUT = "{error}\nThe run starts with the other hosts"
    HOSTS_SILENT = (
        "no word from {hosts} for {seconds} s. The run waits until that is {limit:g} s "
        "(--host-timeout)"
    )
    HOSTS_BACK = "the connection to {hosts} is back"
    CUT_OFF = "this host was cut off from the hub, so its ranks are ended. It joins again if it can"
    HOST_LOST = "{host} is out of the run, since {reason}"
    LAUNCHER_SIGNALLED = "the launcher on {host} received {signal}, which stops the run"
    HOST_UNFIT = "{host} is set aside, and used only if no other host is left: {reason}"
    SPARES = "waiting as a spare: {hosts}"
    GROWING = "{hosts} can join, so the ranks are stopped and started again"
    HOSTS_CHANGED = "the run goes on {change}: {size}"
    NO_PROGRESS = "the run has failed {count} times in the same way with no progress, so it ends"
    IMPORT_OUTPUT = "importing torch printed:\n{output}"
    TEMPLATE_OUTPUT = "the template process printed:\n{output}"
    TEMPLATE_STALLED = "{what} on {host} has not moved for {seconds:.0f} s"
    PRELOAD_GIVEN_UP = (
        "{what} on {host} has not moved for {seconds:.0f} s, so it is left to the ranks"
    )
    NOT_PRELOADED = "{module} is left to the ranks: {reason}"
    FORK_OBSTACLE = "{cause}, so each rank imports torch by itself"
    IMPORTED_AGAIN = "{cause}, so the preloaded {module} is imported again"
    LOG_CUT = "{file} ends here: {reason}"
    DEVICE_WORK_DROPPED = (
        "rank {rank} has ended, and its device has not finished its queued work in {limit:g} s. "
        "The work is dropped; a larger --shutdown-timeout waits longer"
    )
    SLOW_EXIT = (
        "processes that were killed on {host} have yet to exit, and may hold its devices; "
        "waiting up to {limit:g} s for them"
    )
    SAFE_STEP = "{line}"
    LATER_ERROR = "{error}"
    STRAGGLER = "{report}"
    RESTART = "restart {number} of {limit}"
    MOVING_AGAIN = "the run is moving again, after {seconds:.0f} s"
    LIFTED_TIMEOUT = (
        "the process group's timeout of {seconds:g} s has passed. With breakpoint() in the script "
        "or --post-mortem, that ends the run, where torch would raise an error"
    )
    PAUSED = "{ranks} {reason} at {place}. To attach, run: torchcrew debug"
    QUIT_FROM_DEBUGGER = "the run was ended from the debugger"
    EARLY_SIGNAL = "{signal} came before any rank had started"
    JOB_SIGNALLED = "the job received {signal}, as at a cancel, a preemption or a time limit"
    IDLE = "{idle}"
    JOB_STOPPING = "the job is being stopped"
    RUN_STOPPING = "torchcrew stop is ending the run"
    OUTPUT_DROPPED = "earlier output is not kept; --log-dir keeps all of it"
    NO_HANDLER = (
        "{signal} came, as before a time limit. The script has no handler for it yet, so it runs "
        "on. One that calls Checkpointer.autosave saves and stops there"
    )
