"""From a finished step's marks to its record, once the device has passed them."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

from moeprof.core.phases import WAIT_STEPS
from moeprof.formats.trace import StepRecord
from moeprof.record.budget import LEAST_HOST_WEIGHT
from moeprof.record.clocks import Clock, Mark
from moeprof.record.drawing import Artist
from moeprof.record.resolve import add_coverage, add_phases, resolve
from moeprof.record.sample import MAX_SPANS, Sample
from moeprof.record.step import Step
from moeprof.record.step_labels import label
from moeprof.record.tracker import Tracker

#: How long a step is held for the next one's start, and for its output or accepted count.
HOLD_S = 1.0
#: Sampling that costs less than this share of a step leaves its time good for a fit.
NEGLIGIBLE_COST = 0.002
FAR_BEHIND_STEPS = 2048


@dataclass
class Costs:
    """What the steps read so far took, and what moeprof took from them."""

    steps_ms: float = 0.0
    #: The part of that in which the device waited for the host.
    paced_ms: float = 0.0
    #: The device's time for the steps' marks, and the host's where the device was waiting for it.
    marks_ms: float = 0.0
    samples_ms: float = 0.0
    #: The host's time for timing steps while the device was busy, which delays nothing.
    overlapped_ms: float = 0.0
    #: What this thread has spent on samples.
    reading_ms: float = 0.0
    #: The most that a sample added to its own step, and that step.
    longest_ms: float = 0.0
    longest: Step | None = None


class StepReader:
    def __init__(
        self, tracker: Tracker, artist: Artist, opened_s: float, give_way: Callable[[], None]
    ) -> None:
        self.costs = Costs()
        self._tracker = tracker
        self._artist = artist
        self._give_way = give_way
        self._opened_s = opened_s
        #: The last start that was read, its time since the Recorder opened, and the next one's.
        self._anchor: Mark = None
        self._anchor_ms = 0.0
        self._next: tuple[Mark, float] | None = None
        self._decode_ms = 0.0
        #: Whether this rank gets its steps' tokens, as only some do. None before the first step.
        self._gets_outputs: bool | None = None

    def due(self, clock: Clock, step: Step, now_s: float) -> bool:
        """Whether all that will be known of the step is known, and can be read without waiting."""
        if now_s - step.ended_s < HOLD_S and self._held(step):
            return False
        if step.stop is None and not step.discarded:
            if step.next_start is None or not clock.ready(step.next_start):
                return False
            return (self._next is not None and self._next[0] is step.start) or clock.ready(
                step.start
            )
        # First, so that the marks below cover all of these, even if more are on their way.
        step.counted, step.counted_buffers = step.accepted_parts, step.buffers
        marks = [step.next_start, step.stop, step.start, *step.copied]
        if step.sample is not None:
            marks += step.sample.marks
        return all(map(clock.ready, [mark for mark in marks if mark is not None]))

    def _held(self, step: Step) -> bool:
        """Whether the next step's start, its output or more accepted counts may still come."""
        waiting = len(self._tracker.finished)
        if step.next_start is None and not step.last and waiting == 1:
            return True
        if step.from_engine:
            return not step.output_s and self._gets_outputs is not False
        if step.accepted_parts:
            return not self._tracker.idle and waiting < FAR_BEHIND_STEPS
        known_k = step.configured_k if step.k is None else step.k
        return step.drafted is not None or (isinstance(known_k, Real) and known_k != 0)

    def read(self, clock: Clock, step: Step) -> tuple[StepRecord, float] | None:
        """The step's record and its start, unless it was discarded. Its marks are given back."""
        found = None if step.discarded else self._record(clock, step)
        if step.sample is not None:
            step.sample.release()
        for mark in (step.start if step.discarded else None, step.stop, *step.copied):
            if mark is not None:
                clock.release(mark)
        if not step.discarded:  # or no mark says that its copies have arrived
            for buffer in step.counted_buffers:
                clock.release_copy(buffer)
        elif self._next is not None and self._next[0] is step.start:
            self._next = None
        return found

    def _record(self, clock: Clock, step: Step) -> tuple[StepRecord, float]:
        start_ms = self._place(clock, step.start)
        next_start, period_ms = step.next_start, None
        if next_start is not None and (step.stop is None or clock.ready(next_start)):
            period_ms = clock.elapsed_ms(step.start, next_start)
            self._next = next_start, start_ms + period_ms
        if step.stop is None or (step.last and step.followed_s):
            end_ms = clock.elapsed_ms(step.start, step.stop) if period_ms is None else period_ms
            work_ms = length_ms = self._without_pause_ms(step, max(end_ms, 0.0))
        else:
            work_ms = length_ms = max(clock.elapsed_ms(step.start, step.stop), 0.0)
            if period_ms is not None and 0 <= period_ms - work_ms <= WAIT_STEPS * work_ms:
                length_ms = period_ms

        record = label(step, round(length_ms, 6), self._tracker.notes)
        shape, costs = step.shape, self.costs
        shape.note_time(length_ms)
        costs.steps_ms += length_ms
        if clock.name == "cuda":
            costs.marks_ms += clock.mark_cost_ms * (1 if step.stop is None else 2)
        record.sampled = step.ranges is not None
        self._artist.draw_step(record, start_ms, length_ms, sampled=step.sample is not None)
        if step.sample is not None:
            with step.sample.fuse:
                self._add_sample(record, step, step.sample, start_ms, work_ms, length_ms)
        if step.from_engine:
            self._gets_outputs = self._gets_outputs or step.output_s > 0
        if step.output_s and clock.is_real:
            output_ms = 1000 * (step.output_s - self._opened_s)
            record.output_delay_ms = round(output_ms - start_ms - record.step_ms, 2)
        if step.paced:
            costs.paced_ms += length_ms
            costs.marks_ms += 1000 * step.own_s
        else:
            costs.overlapped_ms += 1000 * step.own_s
        return record, start_ms

    def _without_pause_ms(self, step: Step, until_next_mark_ms: float) -> float:
        """The time of a step with no mark at its end. A long pause after it is no part of it."""
        pause_ms = 1000 * (step.followed_s - max(step.ended_s, step.answered_s))
        if pause_ms > WAIT_STEPS * (self._decode_ms or pause_ms):
            step.untimed = True
            return min(max(until_next_mark_ms - pause_ms, self._decode_ms), until_next_mark_ms)
        self._decode_ms = min(until_next_mark_ms, 2 * self._decode_ms or until_next_mark_ms)
        return until_next_mark_ms

    def _add_sample(
        self,
        record: StepRecord,
        step: Step,
        sample: Sample,
        start_ms: float,
        work_ms: float,
        length_ms: float,
    ) -> None:
        began_s, clock, delays = time.thread_time(), sample.clock, self._tracker.delayable
        added_ms = len(sample.marks) * clock.mark_cost_ms
        if sample.incomplete:
            # A twin's first launch also uploads it, so the step's time says nothing of its cell.
            record.sampled, record.untimed = True, record.untimed or bool(sample.replays)
            for replay, (before, _, copied) in sample.replays:
                added_ms += replay.added_ms(0, clock.elapsed_ms(before, copied))
        else:
            resolved = resolve(step, sample, work_ms, length_ms, self._give_way)
            added_ms += resolved.split.own_ms
            record.step_ms = round(max(length_ms - resolved.split.own_ms, 0.0), 6)
            record.host_bound = sample.host_bound(resolved.paced, length_ms)
            if resolved.has_phases:
                record.opaque = sample.opaque
                self._give_way()
                add_phases(record, resolved)
                add_coverage(record, resolved, sample, self._tracker.hooks.shape)
                self._give_way()
                self._artist.draw_sample(
                    resolved.intervals, resolved.split, start_ms, self._give_way
                )
        if sample.overflowed:
            self._tracker.notes.warn(f"steps with over {MAX_SPANS:,} spans are not split")

        reading_ms = 1000 * (time.thread_time() - began_s) * clock.is_real
        serving_ms, budget = sample.meter.spent_ms * clock.is_real, self._tracker.budget
        record.sampled |= not sample.cheap and added_ms + serving_ms > NEGLIGIBLE_COST * length_ms
        added_ms += serving_ms * (1 if step.paced else LEAST_HOST_WEIGHT)
        delays |= self._tracker.delayable
        cost_ms = added_ms + reading_ms * (1 if delays else LEAST_HOST_WEIGHT)
        self.costs.samples_ms += cost_ms
        self.costs.reading_ms += reading_ms
        if added_ms > self.costs.longest_ms:
            self.costs.longest_ms, self.costs.longest = added_ms, step
        if clock.is_real:
            budget.spent_in_background_ms += cost_ms - sample.charged_ms
        if not sample.incomplete:
            self._tracker.sampler.learn(step.shape, record.step_ms, cost_ms)

    def _place(self, clock: Clock, start: Mark) -> float:
        """When a step began. Events only give differences, so each start is the next's anchor."""
        if self._anchor is None:
            start_ms = (self._tracker.first_step_s - self._opened_s) * 1000
        else:
            if self._next is not None and self._next[0] is start:
                start_ms = self._next[1]
            else:
                start_ms = self._anchor_ms + clock.elapsed_ms(self._anchor, start)
            clock.release(self._anchor)
        self._anchor, self._anchor_ms, self._next = start, start_ms, None
        return start_ms
