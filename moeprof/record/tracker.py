"""The serving thread's half of a Recorder: it opens and closes steps, and never waits."""

from __future__ import annotations

import itertools
import threading
from bisect import bisect
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from numbers import Real
from time import perf_counter
from typing import Any

from moeprof.record.clocks import Clock
from moeprof.record.notes import NoteTaker
from moeprof.record.ranges import NSIGHT_WARNING, Ranges, profiler_running, under_nsight
from moeprof.record.sample import Sample
from moeprof.record.sampler import Sampler
from moeprof.record.spans import Sheet, Span
from moeprof.record.step import Step, mean_k

#: Finished steps that may wait for the collector. More are dropped, and counted.
RING_STEPS = 65_536
#: With this many waiting, the collector is woken early and no step is sampled.
BACKLOG_STEPS = 8192
#: A configured k must have held this long for its change to be an event, not an interleaved sweep.
_SETTLED_STEPS = 3
# Bands of context, a little narrower than a report's, so that each of its cells has samples.
_BAND_EDGES = tuple(round(512 * 1.4**power) for power in range(32))


class Tracker:
    def __init__(self, sampler: Sampler, notes: NoteTaker, choose_clock: Callable[[], Clock]):
        self.sampler = sampler
        self.notes = notes
        self.recording = True
        #: The engine has said that it waits for requests, and no step has begun since.
        self.idle = False
        self.pauses = 0
        self.repeat = 0
        self.clock: Clock | None = None
        #: When the first step began, on the host's clock.
        self.first_step_s = 0.0
        self.finished: deque[Step] = deque()
        self.wake = threading.Event()
        self.current: ContextVar[Step | None] = ContextVar("moeprof_step", default=None)
        #: Every sheet that takes spans now. Empty nearly always, which is the fast way out.
        self.sheets: set[Sheet] = set()
        #: The CUDA graph that each thread is capturing.
        self.captures: dict[int, Sheet] = {}
        #: Called with each sample as its step ends.
        self.sample_checks: list[Callable[[Sample], None]] = []
        self.counts_fuse = notes.fuse("reading of drafted and accepted counts")
        self._choose_clock = choose_clock
        self._starting = threading.Lock()
        self._step_fuse = notes.fuse("recording")
        self._span_fuse = notes.fuse("timing of spans")
        self._range_fuse = notes.fuse("naming of ranges for other profilers")
        self._counting_fuse = notes.fuse("counting of experts")
        self._sequence = itertools.count()
        self._latest_seq = 0
        self._previous: Step | None = None
        self._configured_k: float | None = None
        self._configured_k_steps = 0

    def fail(self, error: Exception) -> None:
        self.recording = False
        self._step_fuse.blow(error)

    def progress(self) -> int:
        """A number that changes as long as steps are being made."""
        return self._latest_seq

    def capturing(self) -> bool:
        return threading.get_ident() in self.captures

    def sheet(self) -> Sheet | None:
        """Where a span that began now would go."""
        sheet = self.captures.get(threading.get_ident())
        if sheet is None:
            step = self.current.get()
            if step is None or not step.is_open or step.discarded or self.captures:
                return None
            sheet = step.sample or step.ranges
        return sheet if sheet is not None and sheet.fuse.intact else None

    def begin(self, step: Step) -> None:
        if self.pauses or self.captures:
            if not self.pauses and not self.capturing():
                self.notes.warn("steps are left out while another thread captures a CUDA graph")
            return
        clock = self.clock or self._start_clock()
        outer = self.current.get()
        if outer is not None and outer.is_open:
            self.notes.warn("a step began inside another, so the outer one was left out")
            outer.discarded = True
            self.end(outer)

        step.seq = self._latest_seq = next(self._sequence)
        step.repeat = self.repeat
        self.idle = False
        step.shape = shape = self.sampler.shape(_shape_key(step))
        chosen = self.sampler.choose(shape)
        backlog = len(self.finished)
        if backlog >= BACKLOG_STEPS:
            self.wake.set()
            if backlog >= RING_STEPS:
                self.notes.dropped_steps += 1
                self.wait()
                return
        if profiler_running():
            self._name_ranges(step)
        elif chosen and backlog < BACKLOG_STEPS and self._span_fuse.intact:
            step.sample = Sample(clock, self._span_fuse, self._counting_fuse, self.captures)
            self.sheets.add(step.sample)
        if chosen and step.sample is None:
            self.sampler.refund(shape)

        previous, self._previous = self._previous, None
        step.previous = previous
        step.start = clock.mark()
        step.thread = threading.get_ident()
        step.is_open = True
        self.current.set(step)
        if previous is not None:
            previous.next_start = step.start

    def end(self, step: Step) -> None:
        step.is_open = False
        if self.captures:  # a mark made now would become part of the graph
            step.discarded = True
        if self.clock is not None and not step.discarded:
            clock: Any = self.clock
            if step.copy_stream is not None and step.copy_stream != clock.stream():
                step.copied += (clock.mark(step.copy_stream),)
            step.stop = clock.mark()
        if step.sample is not None:
            self._end_sample(step, step.sample)
        if step.ranges is not None:
            self.sheets.discard(step.ranges)
            step.ranges.finish()
        if step.relabelled:
            actual = self.sampler.shape(_shape_key(step))
            self.sampler.reassign(step.shape, actual, sampled=step.sample is not None)
        if step.configured_k is not None and not step.discarded:
            self._watch_configured_k(step)
        step.previous = None
        if self.recording:
            step.ended_s = perf_counter()
            self.finished.append(step)
            self._previous = step

    def wait(self) -> None:
        """No step follows the last one directly."""
        previous, self._previous = self._previous, None
        if previous is not None:
            previous.last = True

    def _start_clock(self) -> Clock:
        with self._starting:
            if self.clock is None:
                clock = self._choose_clock()
                self.first_step_s = perf_counter()
                self.clock = clock
            return self.clock

    def _name_ranges(self, step: Step) -> None:
        if under_nsight():
            self.notes.warn(NSIGHT_WARNING)
        step.ranges = Ranges(self._range_fuse)
        self.sheets.add(step.ranges)
        labels = (f"{name}={getattr(step, name)}" for name in ("k", "batch", "context"))
        known = [label for label in labels if not label.endswith("=None")]
        Span(step.ranges, " ".join([str(step.kind), *known])).begin()

    def _end_sample(self, step: Step, sample: Sample) -> None:
        self.sheets.discard(sample)
        for check in self.sample_checks:
            check(sample)
        if sample.finish(count_experts=not step.discarded):
            step.settled = sample.mark()
        if sample.incomplete or step.discarded:
            self.sampler.refund(step.shape)
        self.sampler.note_cheapness(step.shape, sample.cheap)

    def _watch_configured_k(self, step: Step) -> None:
        """A step drafts for the next one in some engines, so both sides of a change are mixed."""
        configured_k, previous = _number(step.configured_k), step.previous
        if configured_k == self._configured_k:
            self._configured_k_steps += 1
            return
        if previous is not None and self._configured_k_steps >= _SETTLED_STEPS:
            step.untimed = previous.untimed = True
        self._configured_k, self._configured_k_steps = configured_k, 1


def _shape_key(step: Step) -> tuple[object, ...]:
    if step.kind != "decode":
        return (str(step.kind),)
    k: float | None = step.k
    batch: float | None = step.batch
    context, drafted = step.context, step.drafted
    if type(drafted) is list and {*map(type, drafted)} == {int}:
        k = mean_k(drafted)
    elif type(k) is not int:
        k = _number(step.configured_k if k is None else k)
    if type(batch) is not int:
        batch = _number(batch)
    if type(context) is not int:
        context = _number(context) or 0
    # A report's k = 0 is speculation off, so empty drafts must not use up its samples.
    empty_draft = k == 0 and (step.speculating is True or bool(_number(step.configured_k)))
    return k, batch, bisect(_BAND_EDGES, context), empty_draft


def _number(value: Any) -> float | None:
    """`value` as a key. A tensor isn't one: reading it could wait for the device."""
    if value is None or type(value) is int:
        return value
    return float(value) if isinstance(value, Real) else None
