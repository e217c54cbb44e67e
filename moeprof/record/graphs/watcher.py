"""The patches on torch.cuda.CUDAGraph: they follow captures, and swap in twins on sampled steps."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from moeprof.core.phases import COMMUNICATION_PHASES, MODEL_PHASES
from moeprof.record.budget import Meter
from moeprof.record.collector import Collector
from moeprof.record.graphs.capture import Capture
from moeprof.record.graphs.handles import RAW_HANDLE, harmless
from moeprof.record.graphs.randomness import Randomness
from moeprof.record.graphs.store import NO_HOST_MEMORY, NO_PHASES, TwinStore, Watched
from moeprof.record.graphs.twin import TwinReplay
from moeprof.record.hooks.patches import Patches
from moeprof.record.sample import Sample
from moeprof.record.spans import Span, open_spans
from moeprof.record.step import Step
from moeprof.record.tracker import Tracker

if TYPE_CHECKING:
    from moeprof.record.graphs.driver import Driver

#: Samples that a graph asks for when it first runs, in whatever shape of step.
FIRST_SAMPLES = 3
#: A graph with the spans of at most this many layers is one piece of a forward pass.
_PIECE_LAYERS = 2
#: In a sampled step, this many launches of graphs with no twin get a mark on either side.
MARKED_LAUNCHES = 32

_Call = Callable[..., Any]
_UNSEEN = "it was captured before the Recorder was open and the model attached"


def open_driver(device: int) -> Driver:
    from moeprof.record.graphs.driver import Driver

    return Driver(device)


class _Skipped(NamedTuple):
    """A piece of a forward pass that lies outside the layers that samples time."""

    layer: int
    communicates: bool


#: What is kept of one of the server's graphs. A string is the reason why it has no twin.
_Entry = Watched | _Skipped | str


class GraphWatcher:
    """With no memory there are no twins, but captures are still kept out of the steps."""

    def __init__(
        self, tracker: Tracker, collector: Collector, device_bytes: int, host_bytes: int
    ) -> None:
        self._tracker = tracker
        self._collector = collector
        self._fuse = tracker.notes.fuse("timing inside CUDA graphs")
        self._no_driver = None if min(device_bytes, host_bytes) > 0 else "twins are switched off"
        self._drivers: dict[int, Driver] = {}
        self._store = TwinStore(device_bytes, host_bytes)
        #: By the id of the server's graph.
        self._graphs: dict[int, _Entry] = {}
        #: The ids of the watched graphs that no step has run yet.
        self._fresh: set[int] = set()
        #: A sample waits for a twin. One that is built at capture isn't taken from the budget.
        self._asked = False
        self._finalizers: dict[int, weakref.finalize[Any, Any]] = {}
        #: Graphs whose raw handle was taken.
        self._handed_out: set[int] = set()
        #: The threads that are launching a twin.
        self._launching: set[int] = set()
        collector.chores.append(self._tend)
        tracker.sample_checks += self._check_unseen_launches, self._start_building

        self._patches = Patches()
        hooks: dict[str, _Call] = {
            "capture_begin": self._capture_begin,
            "capture_end": self._capture_end,
            "reset": self._reset,
            "raw_cuda_graph": self._hand_out,
            "raw_cuda_graph_exec": self._hand_out,
        }
        for name, hook in hooks.items():
            if hasattr(torch.cuda.CUDAGraph, name):
                self._patches.around(torch.cuda.CUDAGraph, name, hook)
        self._patches.set(
            torch.cuda.CUDAGraph, "replay", self._replayer(torch.cuda.CUDAGraph.replay)
        )

    def close(self) -> None:
        """Call it once the collector has stopped."""
        self._patches.restore()
        self._fresh.clear()
        for finalizer in list(self._finalizers.values()):
            finalizer.detach()
        # A signal handler can close from inside a launch, where the twin is locked and in use.
        interrupted = threading.get_ident() in self._launching or self._collector.held_here
        if not (interrupted or self._tracker.captures):  # freeing memory would break a capture
            with self._collector.held_off():
                self._store.close()
            for driver in self._drivers.values():
                driver.close()

    def _tend(self) -> None:
        asked, self._asked = self._asked, False
        with (meter := Meter()), self._fuse:
            self._store.tend()
        self._charge(meter, to_budget=asked)

    def _charge(self, meter: Meter, *, to_budget: bool) -> None:
        """What comes before the first step is start-up, and takes nothing from the server."""
        if (clock := self._tracker.clock) is not None and clock.is_real:
            budget = self._tracker.budget
            cost_ms = meter.spent_ms * (budget.host_weight if to_budget else 1)
            self._collector.twins_ms += cost_ms
            budget.spent_in_background_ms += cost_ms * to_budget

    # Capture

    def _capture_begin(self, original: _Call, graph: Any, *args: Any, **kwargs: Any) -> Any:
        tracker, thread = self._tracker, threading.get_ident()
        self._forget(id(graph))
        if (step := tracker.open_step()) is not None:
            step.discard()
        tracker.wait()
        with self._collector.held_off():
            capture = Capture(self._driver())
            outer = tracker.captures.setdefault(thread, capture)
        if outer is not capture:  # torch refuses a capture inside a capture
            return original(graph, *args, **kwargs)
        for sheet in tracker.sheets.copy():
            if isinstance(sheet, Sample):  # nothing is noted on it while a capture lasts
                sheet.incomplete = True
        tracker.open_sheet(capture)
        try:
            result = original(graph, *args, **kwargs)
        except BaseException:
            tracker.close_sheet(tracker.captures.pop(thread))
            raise
        with capture.fuse:
            capture.adopt_open_spans()
        return result

    def _driver(self) -> Driver | None:
        if self._no_driver is None and self._fuse.intact:
            try:
                device = torch.cuda.current_device()
                if device not in self._drivers and not self._tracker.captures:
                    self._drivers[device] = open_driver(device)
                return self._drivers.get(device)
            except ImportError:
                self._no_driver = "cuda-bindings is not installed (pip install 'moeprof[cuda]')"
            except MemoryError as error:
                self._no_driver = str(error)
            except Exception as error:
                self._no_driver = f"the stamp kernels could not be loaded ({error})"
        return None

    def _capture_end(self, original: _Call, graph: Any, *args: Any, **kwargs: Any) -> Any:
        tracker, thread = self._tracker, threading.get_ident()
        capture = tracker.captures.get(thread)
        if not isinstance(capture, Capture):
            return original(graph, *args, **kwargs)
        entry = self._clone(capture)
        try:
            result = original(graph, *args, **kwargs)
            with self._fuse:
                self._remember(graph, entry)
            return result
        finally:
            tracker.close_sheet(tracker.captures.pop(thread))
            if isinstance(entry, Watched):
                with self._fuse:
                    self._store_clone(graph, entry)

    def _clone(self, capture: Capture) -> _Entry:
        driver = capture.driver
        if self._tracker.capturing_drafter:
            return "it is the drafter's"
        if driver is None or not capture.fuse.intact:
            return self._no_driver or capture.fuse.message or "another capture was under way"
        spans, hooks, layer = capture.templates, self._tracker.hooks, None
        layers = {span.layer for span in spans if span.layer is not None and span.phase != "draft"}
        if (
            hooks.takes_turns
            and not self._tracker.sampler.every
            and 0 < len(layers) <= _PIECE_LAYERS
        ):
            layer = min(layers)
            if layer not in hooks.fix_window().timed:
                return _Skipped(layer, any(span.phase in COMMUNICATION_PHASES for span in spans))
        try:
            generator = torch.cuda.default_generators[driver.device]
            return Watched(driver, capture.finish(driver), Randomness(generator), layer)
        except Exception as error:
            return f"it can't be cloned ({error})"

    def _remember(self, graph: Any, entry: _Entry) -> None:
        self._graphs[id(graph)] = entry
        if isinstance(entry, Watched):
            self._fresh.add(id(graph))
        self._finalizers[id(graph)] = weakref.finalize(graph, self._forget, id(graph))

    def _store_clone(self, graph: Any, entry: Watched) -> None:
        """Its twin is made ready now if there is room, so that even a short script has phases."""
        with (meter := Meter()), self._collector.held_off():
            self._store.add(entry)
            if self._graphs.get(id(graph)) is not entry:
                self._store.retire(entry, "its capture failed")
            if self._tracker.captures:
                return
            self._store.prepare(entry)
        self._charge(meter, to_budget=False)
        if not entry.refusal and entry.layer is None:
            # On the collector's thread, since only that one would reuse the memory of this twin.
            self._store.want(entry)
            self._collector.catch_up()

    def _forget(self, graph_id: int) -> None:
        """The graph's memory is about to be reused, so its twin must never run again."""
        self._handed_out.discard(graph_id)
        self._fresh.discard(graph_id)
        if (finalizer := self._finalizers.pop(graph_id, None)) is not None:
            finalizer.detach()
        if isinstance(entry := self._graphs.pop(graph_id, None), Watched):
            self._store.retire(entry, "it was freed")

    def _reset(self, original: _Call, graph: Any) -> Any:
        self._forget(id(graph))
        return original(graph)

    def _hand_out(self, original: _Call, graph: Any) -> Any:
        entry = self._graphs.get(id(graph))
        if entry is not None and not harmless.get():
            self._handed_out.add(id(graph))
            if isinstance(entry, Watched):
                self._store.retire(entry, RAW_HANDLE)
        return original(graph)

    def _check_unseen_launches(self, step: Step, sample: Sample) -> None:
        """A step in which neither a twin nor eager code ran the experts may hold such a launch."""
        if self._handed_out and not (
            sample.replays or sample.incomplete or "experts" in sample.names
        ):
            self._mark_opaque(sample, RAW_HANDLE)

    def _start_building(self, step: Step, sample: Sample) -> None:
        """Building a twin holds up launches, so it begins when the device has most work queued.

        The twins of a prompt are small and don't wait. The collector's next round builds any left.
        """
        if self._asked and step.kind == "decode" and self._tracker.recovering:
            self._tracker.wake_when_ahead = True
        elif self._asked:
            self._tracker.wake.set()

    # Replay

    def _replayer(self, original: _Call) -> _Call:
        """Servers keep `graph.replay` for later, so this patch stays. It does very little."""
        tracker, sheets, fresh = self._tracker, self._tracker.sheets, self._fresh

        @functools.wraps(original)
        def replay(graph: Any) -> Any:
            tracker.launches += 1
            if sheets or id(graph) in fresh:
                return self._replay(original, graph)
            return original(graph)

        return replay

    def _replay(self, original: _Call, graph: Any) -> Any:
        entry = self._graphs.get(id(graph), _UNSEEN)
        step = self._tracker.open_step()
        if step is None or self._tracker.captures:
            return self._run(original, graph, entry)
        if id(graph) in self._fresh:
            self._fresh.discard(id(graph))
            if isinstance(entry, Watched) and entry.layer is None:
                step.shape.owed = max(step.shape.owed, FIRST_SAMPLES)
        sample = step.sample
        if sample is None:
            return original(graph)
        if sample.skipping and type(entry) is _Skipped:  # most pieces, so they take the short way
            sample.missed_calls |= entry.communicates
            return original(graph)
        if self._ran_twin(entry, sample, step.seq):
            return None
        if sample.launches < MARKED_LAUNCHES and not sample.skipping:
            return self._run_between_marks(original, graph, entry, sample)
        return self._run(original, graph, entry)

    def _run(self, original: _Call, graph: Any, entry: _Entry) -> Any:
        if type(entry) is Watched and not entry.randomness.known and not self._tracker.captures:
            return entry.randomness.observe(lambda: original(graph), self._fuse)
        return original(graph)

    def _run_between_marks(self, original: _Call, graph: Any, entry: _Entry, sample: Sample) -> Any:
        """The marks tell the graph's time from that of the eager code around it."""
        sample.launches += 1
        with sample.meter, sample.fuse:
            sample.mark()
        result = self._run(original, graph, entry)
        with sample.meter, sample.fuse:
            sample.mark()
        return result

    def _ran_twin(self, entry: _Entry, sample: Sample, seq: int) -> bool:
        """False leaves the replay to the server's own graph."""
        launches, thread = len(sample.replays), threading.get_ident()
        if self._fuse.intact:
            try:
                self._launching.add(thread)
                with sample.meter, self._fuse:
                    self._sample(entry, sample, seq)
            finally:
                self._launching.discard(thread)
        if not self._fuse.intact:
            sample.opaque = sample.hides_phases = True
            sample.incomplete |= len(sample.replays) > launches
        return len(sample.replays) > launches

    def _sample(self, entry: _Entry, sample: Sample, seq: int) -> None:
        parent = next(open_spans(), None)
        phase = next((span.phase for span in open_spans() if span.phase), "other")
        has_spans = not isinstance(entry, str) and getattr(entry, "has_spans", True)
        if phase == "draft" or (phase != "other" and not has_spans):
            return  # the span around it says all that there is to say
        if isinstance(entry, str):
            self._mark_opaque(sample, entry)
            return
        if entry.layer is not None:
            sample.reach(entry.layer, parent)
        if isinstance(entry, _Skipped):
            sample.missed_calls |= entry.communicates
            return
        if sample.skipping:
            return
        entry.used_seq = seq
        if not entry.randomness.repeatable:
            self._store.retire(entry, "it draws from a generator of its own")
        if getattr(sample.clock, "device", None) != entry.driver.device:
            self._store.retire(entry, "steps are not timed on its device")
        if entry.refusal:
            self._mark_opaque(sample, entry.refusal)
        elif not (entry.randomness.known and self._launch(entry, sample, parent)):
            self._store.want(entry)
            if entry.shortage:
                self._mark_opaque(sample, entry.shortage)
            else:
                sample.incomplete = True
            self._asked |= entry.executable is None

    def _launch(self, entry: Watched, sample: Sample, parent: Span | None) -> bool:
        with entry.lock:
            driver, twin, executable = entry.driver, entry.twin, entry.executable
            if twin is None or executable is None:
                return False
            address = driver.host_memory.take(twin.size_bytes)
            if address is None:
                return False
            entry.randomness.prepare()
            marks = [sample.mark()]
            driver.launch(executable)
            # From here on the graph has run, and no fault may lead to a second run.
            sample.replays.append((replay := TwinReplay(twin, address, parent), marks))
            entry.randomness.advance()
            sample.incomplete |= not entry.launches
            entry.launches += 1
            marks.append(sample.mark())
            replay.fetch()
            marks.append(sample.mark())
        return True

    def _mark_opaque(self, sample: Sample, reason: str) -> None:
        if reason == NO_PHASES and self._tracker.hooks.fixed_window is not None:
            return  # a piece of a pass, such as a dense layer, may well hold no phase
        sample.opaque = True
        sample.hides_phases |= reason != NO_PHASES
        notes, step = self._tracker.notes, self._tracker.open_step()
        if reason == NO_HOST_MEMORY and step is not None and step.kind != "decode":
            return  # other prefills run as eager code, and give their phases
        notes.warn(f"a CUDA graph is timed only as a whole, since {reason}")
        for phase in MODEL_PHASES:
            notes.unmeasured.setdefault(phase, f"it runs in a CUDA graph with no twin: {reason}")
