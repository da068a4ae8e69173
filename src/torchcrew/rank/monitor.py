"""A rank's channel to its agent, and the thread that answers on it while the script runs."""

import _thread
import faulthandler
import os
import queue
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

from torchcrew.diagnosis.observations import Snapshot
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import Channel
from torchcrew.protocol.errors import Closed
from torchcrew.protocol.warning_marks import mark_warnings
from torchcrew.rank import frames, stacks
from torchcrew.rank.imported import ImportedModules
from torchcrew.rank.sampler import Sampler
from torchcrew.rank.waits import WaitWatch, awaits_workers, group_members, unless_world
from torchcrew.runtime import activity
from torchcrew.system.processes import DUMP_SIGNAL, name_watcher_thread
from torchcrew.text import printable
from torchcrew.torch_private import recorder

_SPARE_THREADS = 256  # On one host, for the recorders' servers of ranks on the CPU.


class Monitor:
    """The rank's end of its channel. Its thread reports waits and takes snapshots."""

    def __init__(self, spawn: m.Spawn, channel: int, dumps: int) -> None:
        for descriptor in (channel, dumps):
            os.set_inheritable(descriptor, False)
        self.spawn = spawn
        self.inbox: queue.SimpleQueue[m.Message] = queue.SimpleQueue()  # For the script's threads.
        self.paused = False
        self._channel: Channel[m.AgentToRank] = Channel(
            socket.socket(fileno=channel), m.AgentToRank
        )
        self._dumps = dumps
        self._imported = ImportedModules()
        self._env = dict(os.environ)
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._working = threading.Lock()
        self._watch = WaitWatch(spawn.report_after)
        self._polling = False
        self._serving = False  # The agent can read its flight recorder.

    def start(self) -> None:
        faulthandler.enable(self._dumps)
        signal.signal(DUMP_SIGNAL, signal.SIG_IGN)  # Python restores this as it shuts down.
        faulthandler.register(DUMP_SIGNAL, self._dumps)
        if os.environ.get("WORLD_SIZE") != "1":
            mark_warnings()
        self._print_thread_error = threading.excepthook
        threading.excepthook = self._on_thread_error
        self._sampler = Sampler(self.spawn, self._working, self.send)
        # Not a threading.Thread, which a script that joins all threads would wait for.
        _thread.start_new_thread(self._listen, ())
        self.send(m.MonitorReady())
        self._sampler.start()

    def on_group(self, name: str, ranks: Sequence[int], backend: str) -> None:
        """From the first process group on, let the agent see this rank's waits without the GIL.

        Some calls wait for the device while they hold it, such as torch.save of a CUDA tensor.
        """
        if not (self.is_ours() and self._report_after()):
            return
        # The server has a thread for each CPU, which many ranks on the CPU cannot afford.
        threads = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (os.cpu_count() or 1)
        if not self._serving and ("nccl" in backend or threads <= _SPARE_THREADS):
            own_name = name_watcher_thread()
            self._serving = recorder.serve(self.spawn.recorder)
            name_watcher_thread(own_name)
        self._send_heartbeat({name: unless_world(ranks)})

    def _report_after(self) -> float:
        """The hub enforces a timeout that was lifted, so it must hear of a wait that long."""
        return min(filter(None, (self.spawn.report_after, activity.lifted_timeout)), default=0.0)

    def _send_heartbeat(self, new_groups: dict[str, tuple[int, ...]]) -> None:
        if self._serving:
            groups = group_members() | new_groups
            self.send(m.Heartbeat(groups, self._report_after(), activity.lifted_timeout))

    def is_ours(self) -> bool:
        """False in the script's own forks, such as DataLoader workers."""
        return os.getpid() == self._pid

    def send(self, message: m.Message) -> None:
        if self.is_ours():
            with suppress(Closed):
                self._channel.send(message)

    def stop(self) -> None:
        """Stop the thread for good, outside torch and between frames."""
        if self.is_ours():
            self._working.acquire(timeout=5)
            self._report_imports()
            if not self.spawn.fork:  # A later launch may fork, if what prevents it is gone.
                changed = {name for name, _ in self._env.items() ^ dict(os.environ).items()}
                self.send(m.Changed(sorted(map(printable, changed))))

    def _listen(self) -> None:
        name_watcher_thread()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            while True:
                message = self._channel.receive(self._watch.interval)
                with self._working:
                    self._handle(message)
        except Closed:
            os.killpg(0, signal.SIGKILL)  # The agent has gone, and the template may have too.

    def _handle(self, message: m.AgentToRank | None) -> None:
        match message:
            case m.GetSnapshots():
                self.send(m.Snapshots([self._snapshot()], token=message.token))
            case m.Payload() | m.ResultTaken() | m.DebugLine():
                self.inbox.put(message)
            case m.SampleFaster():
                self._sampler.sample_faster()
            case m.StopWaiting():
                activity.cut_short = True
            case m.SaveLastCall():
                self.send(m.Autosaving(self.spawn.rank, activity.saver_seconds()))
                for saver in list(activity.savers):
                    saver.begin(message.gone)
            case None:
                pass
        self._watch.report_after = self._report_after()
        self._send_heartbeat({})
        self._report_imports()
        stack = frames.stack(self._main)
        if self._polling != awaits_workers(stack):
            self._polling = not self._polling
            self.send(m.Polling(self._polling))
        waited = self._watch.tick(stack)
        if waited:
            self.send(m.Waiting(self.spawn.rank, waited, activity.lifted_timeout))
        elif waited is not None:
            self.send(m.Moving(self.spawn.rank))

    def _report_imports(self) -> None:
        if modules := self._imported.take():
            self.send(m.Imported(modules))

    def _snapshot(self) -> Snapshot:
        error = frames.handled_exception(self._main)
        stack = frames.stack(self._main)
        return Snapshot(
            rank=self.spawn.rank,
            state="paused" if self.paused else "running",
            stack=stacks.of_frames(stack, self.spawn.cwd),
            calls=self._watch.current_calls(stack),
            excused=activity.expected_waits > 0,
            handling=stacks.one_line(error) if error else "",
        )

    def _on_thread_error(self, args: threading.ExceptHookArgs) -> None:
        if args.exc_value is not None and args.exc_type is not SystemExit:
            name = args.thread.name if args.thread else "a thread"
            self.send(m.ThreadFailed(f"its thread {name} raised {stacks.one_line(args.exc_value)}"))
        self._print_thread_error(args)
