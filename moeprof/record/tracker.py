"""The serving thread's half of a Recorder: it opens and closes steps, and never waits.

`begin` and `end` run on every step of the server, so what is rare in them is out of line.
"""

from __future__ import annotations

import itertools
import threading
from bisect import bisect
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from numbers import Real
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Any

from moeprof.record.budget import Budget
from moeprof.record.chosen_ids import Counting
from moeprof.record.clocks import Clock
from moeprof.record.fuses import log
from moeprof.record.notes import NoteTaker
from moeprof.record.ranges import NSIGHT_WARNING, Ranges, profiler_running, under_nsight
from moeprof.record.request_times import News
from moeprof.record.sample import Sample
from moeprof.record.sampler import Key, Sampler
from moeprof.record.spans import Sheet, Span
from moeprof.record.step import Step, mean_k
from moeprof.record.switchboard import Switchboard, Window

if TYPE_CHECKING:
    from moeprof.record.watchdog import Watchdog

#: Finished steps that may wait for the collector. More are dropped, and counted.
RING_STEPS = 65_536
#: With this many waiting, the collector is woken early and no step is sampled.
BACKLOG_STEPS = 8192
#: About what reading a sample back takes for each span. The budget is corrected afterwards.
_READING_MS_PER_SPAN = 0.015
#: Asking whether the device has caught up takes time, so the answer is kept for this many steps.
#: The host takes a few steps to get ahead again after a prompt or a sample, and each of those asks.
_PACE_STEPS, _RECOVERY_STEPS = 8, 3
#: A host that was ahead of its device within this many steps is expected to get ahead again.
_LATELY_STEPS = 64
#: A configured k must have held this long for its change to be an event, not an interleaved sweep.
_SETTLED_STEPS = 3
# Bands of context, a little narrower than a report's, so that each of its cells has samples.
_BAND_EDGES = tuple(round(512 * 1.4**power) for power in range(32))


class Tracker:
    def __init__(
        self,
        overhead_percent: float,
        sample_every: int | None,
        choose_clock: Callable[[], Clock],
    ) -> None:
        self.budget = Budget(overhead_percent)
        self.sampler = Sampler(self.budget, sample_every)
        self.notes = notes = NoteTaker()
        self.hooks = Switchboard()
        self.counting = Counting()
        self.watchdog: Watchdog | None = None
        self.recording = True
        #: Logged at the next step, if there is one.
        self.why_not_recording: str | None = None
        #: The engine has said that it waits for requests, and no step has begun since.
        self.idle = False
        self.pauses = 0
        self.repeat = 0
        self.clock: Clock | None = None
        #: When the first step began, and when the host last got a step's output from the device.
        self.first_step_s = self.answered_s = 0.0
        self.launches = 0
        #: As `Step.paced`, for the last step for which that was asked.
        self.paced = True
        #: An engine is capturing its drafter's graphs, which need no twins.
        self.capturing_drafter = False
        self.latest: Step | None = None
        self.finished: deque[Step] = deque()
        self.requests: deque[News] = deque(maxlen=RING_STEPS)
        self.wake = threading.Event()
        #: A twin waits to be built, so the next step that finds the host ahead sets `wake`.
        self.wake_when_ahead = False
        self.current: ContextVar[Step | None] = ContextVar("moeprof_step", default=None)
        #: Every sheet that takes spans now. Empty nearly always, which is the fast way out.
        self.sheets: set[Sheet] = set()
        #: The CUDA graph that each thread is capturing.
        self.captures: dict[int, Sheet] = {}
        #: Called with each sample as its step ends.
        self.sample_checks: list[Callable[[Step, Sample], None]] = []
        self.counts_fuse = notes.fuse("reading of drafted and accepted counts")
        self._choose_clock = choose_clock
        self._starting = threading.Lock()
        self._step_fuse = notes.fuse("recording")
        self._span_fuse = notes.fuse("timing of spans")
        self._range_fuse = notes.fuse("naming of ranges for other profilers")
        self._counting_fuse = notes.fuse("counting of experts")
        self._sequence = itertools.count()
        self._previous: Step | None = None
        self._on_device = False
        self._ask_until_seq = self._hope_until_seq = 0
        self._configured_k: float | None = None
        self._configured_k_since = 0

    def fail(self, error: Exception) -> None:
        self.recording = False
        self._step_fuse.blow(error)

    def capturing(self) -> bool:
        return get_ident() in self.captures

    @property
    def delayable(self) -> bool:
        """Whether time that moeprof took from the host now would delay the server."""
        return self.paced and not self.idle

    @property
    def recovering(self) -> bool:
        """Whether that is likely to pass, so that work which can wait had better do so."""
        return self.delayable and self.latest is not None and self.latest.seq < self._hope_until_seq

    def open_step(self) -> Step | None:
        """This context's. An engine makes one step at a time, and only sets `current` for spans."""
        step = self.latest
        if not (step and step.from_engine and step.thread == get_ident()):
            step = self.current.get()
        return step if step is not None and step.is_open else None

    def sheet(self) -> Sheet | None:
        """Where a span that began now would go."""
        sheet = self.captures.get(get_ident())
        if sheet is None:
            step = self.current.get()
            if step is None or not step.is_open or step.discarded or self.captures:
                return None
            sheet = step.sample or step.ranges
        return sheet if sheet is not None and sheet.fuse.intact else None

    def open_sheet(self, sheet: Sheet, window: Window | None = None) -> None:
        self.sheets.add(sheet)
        self.hooks.connect(window)

    def close_sheet(self, sheet: Sheet) -> None:
        self.sheets.discard(sheet)
        if self.clock is not None:
            self.hooks.disconnect(unless=self.sheets.__len__)

    def begin(self, step: Step) -> None:
        """The caller has set `step.began_s`."""
        if not self.recording or self.pauses or self.captures:
            self._refuse()
            return
        try:
            clock = self.clock or self._start_clock()
            if not step.from_engine:
                self._end_outer_step()
            step.seq, step.repeat = next(self._sequence), self.repeat
            self.idle = False
            sampler = self.sampler
            if step.from_engine and step.k and step.kind == "decode":  # what `_shape_key` gives
                key: Key = step.k, step.batch, False, bisect(_BAND_EDGES, step.context or 0)
            else:
                key = _shape_key(step)
            step.shape = shape = sampler.shapes.get(key) or sampler.shape(key)
            chosen = sampler.choose(shape)
            if chosen or len(self.finished) >= BACKLOG_STEPS or profiler_running():
                if not self._prepare(step, clock, chosen):
                    return
                self.current.set(step)
            elif not step.from_engine:
                self.current.set(step)

            previous = step.previous = self._previous
            self._previous = None
            step.graphs = self.launches
            step.thread = get_ident()
            step.start = clock.mark()
            step.is_open = True
            if previous is not None:
                previous.next_start = step.start
                previous.followed_s, previous.answered_s = step.began_s, self.answered_s
            watchdog, began_s = self.watchdog, step.began_s
            if (
                watchdog
                and not 0 <= watchdog.due_s - began_s - shape.patience_s <= watchdog.slack_s
            ):
                watchdog.expect(self.latest, began_s, shape.patience_s)
            self.latest = step
            step.own_s = perf_counter() - began_s
        except Exception as error:
            self.fail(error)

    def end(self, step: Step) -> None:
        if not step.is_open:
            return
        try:
            began_s = perf_counter()
            step.is_open = False
            step.graphs = self.launches - step.graphs
            if unusual := step.kind != "decode" or step.sample:
                self._ask_until_seq = step.seq + _RECOVERY_STEPS
            if self._on_device and (not step.seq % _PACE_STEPS or step.seq <= self._ask_until_seq):
                self.paced = bool(self.captures) or self.clock.ready(step.start)  # type: ignore[union-attr]
                if not self.paced:
                    self._hope_until_seq = step.seq + _LATELY_STEPS
                    if self.wake_when_ahead:
                        self.wake_when_ahead = False
                        self.wake.set()
            step.paced = self.paced
            # Each mark takes the device's time, so an engine's usual step makes do with one.
            plain = step.from_engine and self._on_device and not unusual
            if not plain or step.ranges or step.relabelled or self.captures:
                self._finish(step)
            if step.configured_k is not self._configured_k and not step.discarded:
                self._watch_configured_k(step)
            step.previous = None
            step.ended_s = perf_counter()
            step.own_s += step.ended_s - began_s
            if self.recording:
                self.finished.append(step)
                self._previous = step
        except Exception as error:
            self.fail(error)

    def wait(self, *, for_requests: bool = False) -> None:
        """No step follows the last one directly."""
        previous, self._previous = self._previous, None
        if previous is not None:
            if previous.stop is None and not previous.discarded:
                self._stop_late(previous)
            previous.waits = for_requests
            previous.last = True
        self.idle |= for_requests

    def skip(self) -> None:
        """Leave out a step's number, so that a reader knows that the next gap was not watched."""
        if self.latest is not None:
            next(self._sequence)

    def _end_outer_step(self) -> None:
        outer = self.current.get()
        if outer is not None and outer.is_open:
            self.notes.warn("a step began inside another, so the outer one was left out")
            outer.discarded = True
            self.end(outer)

    def _refuse(self) -> None:
        if why := self.why_not_recording:
            self.why_not_recording = None
            log.warning("moeprof: %s", why)
        elif self.recording and not self.pauses and not self.capturing():
            self.notes.warn("steps are left out while another thread captures a CUDA graph")

    def _start_clock(self) -> Clock:
        with self._starting:
            if self.clock is None:
                clock = self._choose_clock()
                self._on_device = hasattr(clock, "marked_stream")
                self.first_step_s = perf_counter()
                self.clock = clock
                self.hooks.disconnect(unless=self.sheets.__len__)
            return self.clock

    def _prepare(self, step: Step, clock: Clock, chosen: bool) -> bool:
        """Give the step its sheet. False if it must be dropped, since the collector is behind."""
        backlog = len(self.finished)
        if backlog >= BACKLOG_STEPS:
            self.wake.set()
        if backlog >= RING_STEPS:
            self.notes.dropped_steps += 1
            self.wait()
        elif profiler_running():
            self._name_ranges(step)
        elif chosen and backlog < BACKLOG_STEPS and self._span_fuse.intact:
            window = None if self.sampler.every else self.hooks.window(self.sampler.draw)
            step.sample = Sample(
                clock, self._span_fuse, self._counting_fuse, self.captures, window, self.counting
            )
            with step.sample.meter:
                self.open_sheet(step.sample, window)
        if chosen and step.sample is None:
            self.sampler.refund(step.shape)
        return backlog < RING_STEPS

    def _finish(self, step: Step) -> None:
        clock: Any = self.clock
        if self.captures:  # a mark made now would become part of the graph
            step.discarded = True
        if not step.discarded:
            if step.copy_stream is not None and step.copy_stream != clock.stream():
                step.copied += (clock.mark(step.copy_stream),)
            step.stop = clock.mark()
        if step.sample is not None:
            self._end_sample(step, step.sample)
        if step.ranges is not None:
            self.close_sheet(step.ranges)
            step.ranges.finish()
        if step.relabelled:
            actual = self.sampler.shape(_shape_key(step))
            self.sampler.reassign(step.shape, actual, sampled=step.sample is not None)

    def _stop_late(self, step: Step) -> None:
        clock: Any = self.clock
        step.followed_s, step.answered_s = perf_counter(), self.answered_s
        step.discarded = True
        if not self.captures:
            with self._step_fuse:
                step.stop = clock.mark(clock.marked_stream)
                step.discarded = False

    def _name_ranges(self, step: Step) -> None:
        if under_nsight():
            self.notes.warn(NSIGHT_WARNING)
        step.ranges = Ranges(self._range_fuse)
        self.open_sheet(step.ranges)
        labels = (f"{name}={getattr(step, name)}" for name in ("k", "batch", "context"))
        known = [label for label in labels if not label.endswith("=None")]
        Span(step.ranges, " ".join([str(step.kind), *known])).begin()

    def _end_sample(self, step: Step, sample: Sample) -> None:
        with sample.meter:
            self.close_sheet(sample)
            for check in self.sample_checks:
                check(step, sample)
            sample.finish()
        if sample.incomplete or step.discarded:
            # A prefill needs twins for its own length, so it keeps no claim to go first.
            self.sampler.refund(step.shape, first=step.kind == "decode")
        step.shape.free = sample.cheap and self.sampler.every is None
        if sample.clock.is_real:
            spans = len(sample.spans) + sum(replay.spans for replay, _ in sample.replays)
            host_ms = sample.meter.spent_ms + spans * _READING_MS_PER_SPAN
            sample.charged_ms = host_ms * self.budget.host_weight
            self.budget.spent_in_steps_ms += sample.charged_ms

    def _watch_configured_k(self, step: Step) -> None:
        """A step drafts for the next one in some engines, so both sides of a change are mixed."""
        configured_k = _number(step.configured_k)
        if step.configured_k is None or configured_k == self._configured_k:
            return
        settled = step.seq - self._configured_k_since >= _SETTLED_STEPS
        if step.previous is not None and self._configured_k is not None and settled:
            step.untimed = step.previous.untimed = True
        self._configured_k, self._configured_k_since = configured_k, step.seq


def _shape_key(step: Step) -> Key:
    if step.kind != "decode":
        return str(step.kind), None
    k: float | None = step.k
    batch: float | None = step.batch
    context, drafted = step.context, step.drafted
    if type(drafted) is list and {*map(type, drafted)} == {int}:
        k = mean_k(sum(drafted), len(drafted))
    elif type(k) is not int:
        k = _number(step.configured_k if k is None else k)
    if type(batch) is not int:
        batch = _number(batch)
    if type(context) is not int:
        context = _number(context) or 0
    # A report's k = 0 is speculation off, so empty drafts must not use up its samples.
    empty_draft = k == 0 and (step.speculating is True or bool(_number(step.configured_k)))
    return k, batch, empty_draft, bisect(_BAND_EDGES, context)


def _number(value: Any) -> float | None:
    """`value` as a key. A tensor isn't one: reading it could wait for the device."""
    if value is None or type(value) is int:
        return value
    return float(value) if isinstance(value, Real) else None
