"""Recorder: what a server calls."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from moeprof.core.errors import MoeprofError
from moeprof.core.text import printable
from moeprof.core.version import __version__
from moeprof.formats.trace import FORMAT_VERSION, Header, Reading, ReadingEvent, StepRecord
from moeprof.formats.trace_blocks import TABLES
from moeprof.record import opening
from moeprof.record.clocks import Clock, HostClock
from moeprof.record.collector import Collector
from moeprof.record.drawing import Artist
from moeprof.record.fuses import Fuse
from moeprof.record.nvml import Poller
from moeprof.record.probe import Probe, loaded_torch
from moeprof.record.process_rank import distributed, find_rank
from moeprof.record.request_times import Request
from moeprof.record.step import Step
from moeprof.record.tracker import Tracker
from moeprof.record.writer import TraceWriter

if TYPE_CHECKING:
    from moeprof.record.graphs.watcher import GraphWatcher

_open_recorders: set[Recorder] = set()


class Recorder(Probe):
    """Times a server's steps, and writes them to `path` as they finish.

    It is open from the moment it is made until `close`, the end of its `with`, or exit. Only a
    bad argument here raises. Any later fault is logged once, and turns off the part that failed.

    Args:
        path: The trace. With several ranks, each writes `NAME.rankN.json` beside it.
        clock: "cuda" for the device's time, "host", or a function that gives nanoseconds. "auto"
            follows the attached model, or else takes CUDA if torch is using it at the first step.
        overhead_percent: The share of the server's time that recording may take. 0 times steps
            only, never phases.
        sample_every: Time the phases of one step in this many, whatever that costs.
        rank, world_size: By default from torch.distributed, or else RANK and WORLD_SIZE.
        replica: Which data-parallel replica this rank belongs to.
        run: A name that the ranks of one run share. By default the file's.
        overwrite: Replace an existing file, instead of taking a numbered name.
        disk_budget_mb: The most that this rank keeps on disk. The oldest steps go first.
        twin_memory_mb: The most device memory for the twins of CUDA graphs.
        graph_memory_mb: The most host memory for them, and for the clones that they are made from.
        telemetry: Read clocks, power and throttling through NVML.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "trace.json",
        *,
        clock: Literal["auto", "cuda", "host"] | Callable[[], int] = "auto",
        overhead_percent: float = 0.1,
        sample_every: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        replica: int = 0,
        run: str | None = None,
        overwrite: bool = False,
        disk_budget_mb: float = 1024,
        twin_memory_mb: float = 256,
        graph_memory_mb: float = 92,
        telemetry: bool = True,
    ) -> None:
        _require(
            callable(clock) or clock in ("auto", "cuda", "host"), "clock", "auto, cuda or host"
        )
        _require(overhead_percent >= 0, "overhead_percent", "0 or more")
        _require(sample_every is None or sample_every >= 1, "sample_every", "1 or more")
        _require(disk_budget_mb > 0, "disk_budget_mb", "more than 0")
        for callback in opening.before:
            callback()
        super().__init__(Tracker(overhead_percent, sample_every, self._start_timing))
        self._asked = Path(path)
        self._clock_choice = clock
        self._telemetry = telemetry
        self._twin_limits_bytes = _bytes(twin_memory_mb), _bytes(graph_memory_mb)
        self._model_device: Any = None
        self._graphs: GraphWatcher | None = None
        self._closed = False
        self._opened_s, self._opened_unix_s = time.perf_counter(), round(time.time(), 6)
        #: A reading of the caller's clock, and the Unix time that it stands for.
        self._epoch: tuple[int, float] | None = None
        self._watch_fuse = self.tracker.notes.fuse("watching of graphs and collectives")
        self._writer: TraceWriter | None = None
        with Fuse(f"writing to {path}"):
            rank, world_size = find_rank(rank, world_size)
            self.describe(world_size=world_size)
            self._writer = self._open_file(rank, replica, run, overwrite, _bytes(disk_budget_mb))
        self._collector = Collector(
            self.tracker,
            self._writer,
            Artist(_bytes(disk_budget_mb)),
            (self._opened_s, self._opened_unix_s),
        )
        _open_recorders.add(self)
        if children := sys.modules.get("multiprocessing.util"):
            # A child of multiprocessing ends without atexit, but runs these.
            self.on_close(children.Finalize(None, self.close, exitpriority=0).cancel)
        self._watch_torch()
        for opened in opening.after:
            opened(self, None if rank is None else world_size)

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def attach(self, model: Any, draft: Any = None, modules: Any = None) -> None:
        """Time the model's layers and count its experts. Call it before graphs are captured.

        `modules` names them for a model whose structure isn't recognised.
        """
        if self._closed:
            return
        with self.tracker.notes.fuse("timing of the model's layers"):
            from moeprof.record.hooks.attach import attach_model

            self._model_device = next((weight.device for weight in model.parameters()), None)
            attach_model(self, model, draft=draft, modules=modules)
        self._watch_torch()

    def step(
        self,
        k: int | None = None,
        batch: int | None = None,
        context: float | None = None,
        kind: str = "decode",
        configured_k: int | None = None,
        speculating: bool | None = None,
    ) -> Step:
        """One iteration of the engine.

        Args:
            k: Draft tokens per request that the step verifies.
            batch: Requests in the step.
            context: Their mean length, in tokens.
            kind: "decode", "prefill", "mixed" or "unknown".
            configured_k: The k that was asked for, where the drafter may offer fewer.
            speculating: For k = 0, whether a drafter was on. By default, if `configured_k` > 0.
        """
        return Step(self.tracker, k, batch, context, kind, configured_k, speculating)

    def request(self, prompt_tokens: int | None = None) -> Request:
        """A request has arrived. Tell the result of its `scheduled`, first `token` and `end`."""
        return Request(self.tracker.requests.append, self._now_unix_s, prompt_tokens)

    @property
    def path(self) -> Path:
        """Where the trace is, which differs from the argument if that was taken, or by rank."""
        if self._writer is None:
            return self._asked
        return self._asked.with_name(self._writer.path.name)

    @property
    def files(self) -> list[Path]:
        """The trace's files, oldest first. There are several once it has rotated."""
        return self._writer.files if self._writer else []

    def waiting(self) -> None:
        """The engine now waits for requests, so the last step ends with its own work."""
        self.tracker.wait(for_requests=True)

    def new_run(self) -> None:
        """Start a repeat. A fit takes one median per run and k, so repeats give it intervals."""
        self.tracker.wait()
        self.tracker.repeat += 1
        self.tracker.sampler.start_afresh()  # a report may set aside the run that had the samples

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record no steps, as in a warm-up. Graphs captured meanwhile still get their twins."""
        self.tracker.wait()
        self.tracker.skip()
        self.tracker.pauses += 1
        try:
            yield
        finally:
            self.tracker.pauses -= 1

    def on_step(self, listener: Callable[[StepRecord], object]) -> None:
        """Call `listener` with each finished step, on the background thread."""
        self._collector.listeners.append(
            (listener, self.tracker.notes.fuse("a listener for steps"))
        )

    def close(self) -> None:
        """Restore every hook and patch, wait for the last steps, and finish the file."""
        if self._closed:
            return
        self._closed = True
        _open_recorders.discard(self)
        self.tracker.wait()  # or the last step would end only after the work below
        while self._closers:
            with self.tracker.notes.fuse("a part of closing"):
                self._closers.pop()()
        self.tracker.wait()
        self.tracker.recording = False
        self.tracker.hooks.close()
        self._collector.close()
        if self._graphs is not None:
            with Fuse("freeing of graph twins"):
                self._graphs.close()

    def _open_file(
        self, rank: int | None, replica: int, run: str | None, overwrite: bool, budget_bytes: int
    ) -> TraceWriter:
        asked = self._asked = self._asked / "trace.json" if self._asked.is_dir() else self._asked
        recording_id = secrets.token_hex(4)
        header = Header(
            format=FORMAT_VERSION,
            version=__version__,
            id=recording_id,
            run=printable(run or (recording_id if rank is None else asked.stem)),
            rank=rank,
            replica=replica,
            started_unix_s=self._opened_unix_s,
            tables=[*TABLES.items()],
        )
        return TraceWriter(asked, header, budget_bytes, overwrite)

    def _now_unix_s(self) -> float:
        """By the caller's own clock, if there is one."""
        if callable(clock := self._clock_choice) and self.tracker.recording:
            try:
                now_ns = clock()
                self._epoch = then_ns, then_unix_s = self._epoch or (now_ns, time.time())
                return then_unix_s + (now_ns - then_ns) / 1e9
            except Exception as error:
                self.tracker.fail(error)
        return time.time()

    def _watch_torch(self) -> None:
        """Patch what the server has loaded so far."""
        torch = loaded_torch()
        if self._closed or not self._watch_fuse.intact or torch is None:
            return
        with self._watch_fuse:
            if self._graphs is None and torch.backends.cuda.is_built():
                from moeprof.record.graphs.watcher import GraphWatcher

                wanted = self.tracker.sampler.enabled and self._clock_choice in ("auto", "cuda")
                limits_bytes = self._twin_limits_bytes if wanted else (0, 0)
                self._graphs = GraphWatcher(self.tracker, self._collector, *limits_bytes)
            with contextlib.suppress(ImportError):  # or the first sample would hold the GIL for it
                import_module("moeprof.record.expert_counts")
            if distributed():
                from moeprof.record.hooks.distributed import watch_collectives

                watch_collectives(self)

    def _start_timing(self) -> Clock:
        """Called at the first step, when the server has picked its device."""
        clock, tracker = self._choose_clock(), self.tracker
        if clock.is_real and sys.platform == "linux":
            from moeprof.record.watchdog import Watchdog

            with (fuse := tracker.notes.fuse("looking for the causes of stalls")):
                tracker.watchdog = Watchdog(lambda: tracker.latest, self._collector.add_cause, fuse)
                self.on_close(tracker.watchdog.close)
        return clock

    def _choose_clock(self) -> Clock:
        self._watch_torch()
        device = self._cuda_device()
        if device is None:
            self.describe(clock="host")
            choice = self._clock_choice
            return HostClock(choice if callable(choice) else time.perf_counter_ns)

        import torch

        from moeprof.record.cuda_clock import CudaClock

        properties = torch.cuda.get_device_properties(device)
        self.describe(clock="cuda", gpu=properties.name)
        if self.tracker.hooks.takes_turns and self.tracker.sampler.enabled:
            with self.tracker.notes.fuse("counting of experts in eager code"):
                self.tracker.counting.reserve()
        if self._telemetry:
            fuse = self.tracker.notes.fuse("reading of NVML")
            poller = Poller(
                str(properties.uuid), lambda: self.tracker.latest, self._add_reading, fuse
            )
            self.on_close(poller.close)
        return CudaClock(device)

    def _cuda_device(self) -> int | None:
        if self._clock_choice not in ("auto", "cuda"):
            return None
        torch, device = loaded_torch(), self._model_device
        if device is not None and device.type == "cuda":
            return int(device.index)
        if self._clock_choice == "cuda":
            if torch is not None and torch.cuda.is_available():
                return int(torch.cuda.current_device())
            self.warn('clock="cuda" needs torch and a GPU, so the host\'s clock is used instead')
        elif device is None and torch is not None and torch.cuda.is_initialized():
            return int(torch.cuda.current_device())
        return None

    def _add_reading(self, reading: Reading) -> None:
        time_us = round((time.perf_counter() - self._opened_s) * 1e6)
        self._collector.inbox.append(ReadingEvent(ts=time_us, args=reading))

    def _disown(self) -> None:
        """In a forked child there is no collector, and the file is the parent's."""
        self._closed = True
        self.tracker.recording = False
        self.tracker.why_not_recording = (
            f"process {os.getpid()} was forked after the Recorder opened, so its steps are not "
            "recorded. Open a Recorder in the worker, after the fork."
        )
        if self.tracker.watchdog is not None:
            self.tracker.watchdog.forget()
        if self._writer is not None:
            self._writer.abandon()
        self._collector.device_lock = threading.Lock()  # the parent's may be held for good


def _require(holds: bool, argument: str, allowed: str) -> None:
    if not holds:
        raise MoeprofError(f"Recorder's {argument} must be {allowed}")


def _bytes(size_mb: float) -> int:
    return int(min(size_mb * (1 << 20), sys.maxsize))


@atexit.register
def _close_all() -> None:
    for recorder in list(_open_recorders):
        recorder.close()


def _disown_all() -> None:
    for recorder in _open_recorders:
        recorder._disown()
    _open_recorders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
