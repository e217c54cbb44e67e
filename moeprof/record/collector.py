"""The background half of a Recorder: it reads finished steps and writes them."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from moeprof.formats.trace import (
    BlockEvent,
    CauseEvent,
    Event,
    Notes,
    NotesEvent,
    Sighting,
    StepRecord,
)
from moeprof.formats.trace_blocks import Block
from moeprof.record.clocks import Clock
from moeprof.record.deadline import WRITTEN_WITHIN_S
from moeprof.record.drawing import CAUSE_ROW, Artist
from moeprof.record.fuses import Fuse
from moeprof.record.request_times import ENDED, request_row
from moeprof.record.resolve import add_layers
from moeprof.record.step_reader import FAR_BEHIND_STEPS, Costs, StepReader
from moeprof.record.tracker import Tracker
from moeprof.record.writer import TraceWriter

PERIOD_S = 0.6
#: How long closing waits for the device to finish the last steps.
CLOSE_TIMEOUT_S = 30.0
#: An engine's host may be only a fraction of a step ahead of its device. So after this long with
#: the GIL, the thread pauses at its next chance. Handing the GIL over more often costs too much.
STRETCH_S, PAUSE_S = 0.0007, 0.012
#: There are no more pauses once a step has waited this long, which leaves time to write it.
_LONGEST_WAIT_S = WRITTEN_WITHIN_S - 0.3
#: A pause waits for the host to get ahead only while this is left, on top of the round's own needs.
_SPARE_S = 0.4
#: This much later the GIL isn't even offered, since a busy server keeps it for 5 ms each time.
_LAST_OFFER_S = 0.08
_BLOCK_STEPS = 512
#: A sample that adds this much to its step is noted as a cause of stalls.
_NOTABLE_MS = 10
_SHORTEST_REST_S = 0.01


class Collector:
    def __init__(
        self,
        tracker: Tracker,
        writer: TraceWriter | None,
        artist: Artist,
        opened: tuple[float, float],
    ) -> None:
        """`opened` is when the Recorder opened, by `perf_counter` and as Unix time."""
        #: Held for every CUDA call from this thread. Most of them would break a graph capture
        #: on any other thread, so a capture takes it to begin, and none is made until it ends.
        self.device_lock = threading.Lock()
        #: Called in each round under that lock.
        self.chores: list[Callable[[], None]] = []
        self.listeners: list[tuple[Callable[[StepRecord], object], Fuse]] = []
        #: Events from other threads.
        self.inbox: deque[Event] = deque(maxlen=1024)
        #: What building twins has taken since the first step, and how much of that is written.
        self.twins_ms = self._written_twins_ms = 0.0
        self._tracker = tracker
        self._writer = writer
        self._artist = artist
        self._opened_s, self._opened_unix_s = opened
        self._reader = StepReader(tracker, artist, self._opened_s, self._give_way)
        self._write_fuse = Fuse(f"writing to {writer.path}" if writer else "writing")
        self._written_notes: Notes | None = None
        self._closing = self._entered = False
        #: The other thread that holds `device_lock`.
        self._holder: int | None = None
        #: Another thread waits for this one, so it makes no pauses.
        self._hurry = threading.Event()
        self._waiters: deque[threading.Event] = deque()
        self._stretch_began_s = self._hurry_at_s = 0.0
        #: This round's stretches so far, and the time to leave for one that is twice the last.
        self._stretches, self._reserve_s = 0, _SPARE_S
        #: The longest that building a twin has held up a step, since the last block.
        self._longest_chore_ms = 0.0
        #: The stretches that are not yet accounted for, and their part that delayed the server.
        self._stretches_s = self._delaying_s = 0.0
        #: This thread's processor time that has been accounted for.
        self._counted_s = 0.0
        self._thread = threading.Thread(target=self._run, name="moeprof-collector", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._hurry.set()
        self._tracker.wake.set()
        if threading.current_thread() is not self._thread and not self.held_here:
            self._thread.join(2 * CLOSE_TIMEOUT_S)

    def catch_up(self) -> None:
        """Wait for one whole round."""
        self._waiters.append(done := threading.Event())
        self._hurry.set()
        self._tracker.wake.set()
        deadline_s = time.monotonic() + CLOSE_TIMEOUT_S
        while not done.wait(0.1) and self._thread.is_alive() and time.monotonic() < deadline_s:
            pass

    @property
    def held_here(self) -> bool:
        """Whether this thread is inside `held_off`, as a signal handler can be."""
        return self._holder == threading.get_ident()

    @contextmanager
    def held_off(self) -> Iterator[None]:
        """Take `device_lock` from another thread, without sitting through this one's pauses."""
        while not self.device_lock.acquire(timeout=0.001):
            self._hurry.set()
        try:
            self._holder = threading.get_ident()
            yield
        finally:
            self._holder = None
            self.device_lock.release()

    def add_cause(
        self, cause: str, detail: str, seq: int | None, began_s: float, duration_s: float
    ) -> None:
        """`began_s` is by `perf_counter`."""
        start_us, length_us = round(1e6 * (began_s - self._opened_s)), round(1e6 * duration_s)
        seen = Sighting(seq, detail)
        self.inbox.append(
            CauseEvent(name=cause, ts=start_us, dur=length_us, tid=CAUSE_ROW, args=seen)
        )

    def _run(self) -> None:
        tracker = self._tracker
        try:
            round_began_s = time.perf_counter()
            while not self._closing:
                rest_s = round_began_s + PERIOD_S - time.perf_counter()
                tracker.wake.wait(0 if self._waiters else max(rest_s, _SHORTEST_REST_S))
                tracker.wake.clear()
                self._hurry.clear()
                waiters = [self._waiters.popleft() for _ in range(len(self._waiters))]
                early = time.perf_counter() - round_began_s < PERIOD_S
                if waiters:
                    self._hurry.set()
                if (
                    early
                    and not (waiters or self._closing)
                    and len(tracker.finished) < FAR_BEHIND_STEPS
                ):
                    with self.device_lock:  # a sample has asked for a twin
                        if not tracker.captures:
                            self._do_chores()
                    continue
                round_began_s = time.perf_counter()
                oldest_s = tracker.finished[0].ended_s if tracker.finished else round_began_s
                self._hurry_at_s = oldest_s + _LONGEST_WAIT_S
                self._stretches, self._reserve_s = 0, _SPARE_S + 2 * self._stretches * PAUSE_S
                self._pause()
                while self._round():
                    pass
                for waiter in waiters:
                    waiter.set()
            deadline_s = time.monotonic() + CLOSE_TIMEOUT_S
            while self._round() or (tracker.finished and time.monotonic() < deadline_s):
                time.sleep(0.002)
            tracker.notes.dropped_steps += len(tracker.finished)
        except Exception as error:
            tracker.fail(error)
        tracker.finished.clear()
        self._write([])
        if self._writer is not None:
            with self._write_fuse:
                self._writer.close()

    def _round(self) -> bool:
        """Returns whether more steps may be ready."""
        tracker, block = self._tracker, Block()
        records: list[StepRecord] = []
        taken = 0
        with self.device_lock:
            if not tracker.captures:
                self._do_chores()
                if tracker.clock is not None:
                    taken = self._read_steps(tracker.clock, block, records)
        self._add_requests(block)
        self._write([*self._packed(block), *self._artist.take()])
        for listener, fuse in self.listeners:
            with fuse:
                for record in records if fuse.intact else ():
                    add_layers(record)
                    listener(record)
        return taken == _BLOCK_STEPS

    def _do_chores(self) -> None:
        """They charge what they take themselves."""
        step, at_s, began_s = self._tracker.latest, time.perf_counter(), time.thread_time()
        for chore in self.chores:
            chore()
        self._counted_s += (spent_s := time.thread_time() - began_s)
        if step is not None and not step.last and self._tracker.paced:  # the driver was busy
            self._longest_chore_ms = max(self._longest_chore_ms, 1000 * spent_s)
            if 1000 * spent_s > _NOTABLE_MS:
                self.add_cause("profiler", "moeprof's building of a twin", step.seq, at_s, spent_s)

    def _read_steps(self, clock: Clock, block: Block, records: list[StepRecord]) -> int:
        finished, reader = self._tracker.finished, self._reader
        if not self._entered:
            self._entered = True
            clock.enter_thread()
            self._counted_s = time.thread_time()
        now_s = math.inf if self._closing else time.perf_counter()
        taken, began_s = 0, 0.0
        while finished and taken < _BLOCK_STEPS and reader.due(clock, finished[0], now_s):
            step = finished.popleft()
            taken += 1
            if (found := reader.read(clock, step)) is not None:
                block.add(*found)
                records.append(found[0])
                began_s = step.began_s
            if self._tracker.wake.is_set():  # a sample has asked for a twin
                self._tracker.wake.clear()
                self._do_chores()
            self._give_way()
        if records:
            self._add_costs(clock, block, began_s)
        return taken

    def _give_way(self) -> None:
        """Pause if a stretch is over."""
        if (stretch_s := time.perf_counter() - self._stretch_began_s) < STRETCH_S:
            return
        self._stretches += 1
        self._stretches_s += stretch_s
        if self._tracker.delayable:
            self._delaying_s += stretch_s
        self._pause()

    def _pause(self) -> None:
        """It lasts through any step that reads a prompt, since the host sets the pace of those.

        While there is time to spare, it also lasts until the host is ahead of its device again.
        There is no pause while another thread waits for this one, or once a step is overdue.
        """
        tracker, pause_s = self._tracker, PAUSE_S
        while not (self._closing or tracker.idle or len(tracker.finished) > FAR_BEHIND_STEPS):
            left_s = self._hurry_at_s - time.perf_counter()
            if left_s < 0 or self._hurry.wait(min(pause_s, left_s)):
                if time.perf_counter() < self._hurry_at_s + _LAST_OFFER_S:
                    time.sleep(1e-6)
                break
            step = tracker.latest
            in_a_prompt = step is not None and step.kind != "decode" and step.is_open
            if not (in_a_prompt or (tracker.recovering and left_s > self._reserve_s)):
                break
            pause_s = 4 * PAUSE_S  # each look takes the GIL from that step
        self._stretch_began_s = time.perf_counter()

    def _unhurried(self, events: list[Event]) -> Iterator[Event]:
        for event in events:
            yield event
            self._give_way()

    def _add_costs(self, clock: Clock, block: Block, last_began_s: float) -> None:
        costs, self._reader.costs = self._reader.costs, Costs()
        if not clock.is_real:
            return
        counted_s, self._counted_s = self._counted_s, time.thread_time()
        background_ms = max(1000 * (self._counted_s - counted_s) - costs.reading_ms, 0)
        paced_share = costs.paced_ms / costs.steps_ms if costs.steps_ms else 1.0
        if self._stretches_s:
            paced_share = self._delaying_s / self._stretches_s
            self._stretches_s = self._delaying_s = 0.0
        costs.marks_ms += background_ms * paced_share
        costs.overlapped_ms += background_ms * (1 - paced_share)
        self._tracker.budget.earn(costs.steps_ms, costs.marks_ms, costs.paced_ms)
        written_ms, self._written_twins_ms = self._written_twins_ms, self.twins_ms
        host_ms, twins_ms = (
            1000 * (last_began_s - self._opened_s),
            self._written_twins_ms - written_ms,
        )
        times_ms = (
            host_ms,
            costs.marks_ms,
            costs.samples_ms,
            twins_ms,
            costs.overlapped_ms,
            max(costs.longest_ms, self._longest_chore_ms),
        )
        self._longest_chore_ms = 0.0
        if (step := costs.longest) is not None and costs.longest_ms > _NOTABLE_MS:
            self.add_cause(
                "profiler", "moeprof's sample", step.seq, step.began_s, costs.longest_ms / 1000
            )
        last_row = len(block.rows["steps"]) - 1
        block.rows["costs"].append((last_row, *(1000 * round(ms * 1000) for ms in times_ms)))

    def _add_requests(self, block: Block) -> None:
        requests = self._tracker.requests
        for news in (requests.popleft() for _ in range(len(requests))):
            if news[0] == ENDED:
                block.rows["requests"].append(request_row(news))
            else:
                _, since_unix_s, until_unix_s = news
                began_s = since_unix_s - self._opened_unix_s + self._opened_s
                self.add_cause("preemption", "", None, began_s, max(until_unix_s - since_unix_s, 0))

    def _packed(self, block: Block) -> list[Event]:
        steps = block.rows["steps"]
        if not (steps or block.rows["requests"]):
            return []
        start_us = steps[0][1] / 1000 if steps else 0.0
        # A little short, so that Perfetto never sees one block run into the next.
        length_us = (steps[-1][1] + steps[-1][2]) / 1000 - start_us - 0.002 if steps else 0.0
        packed = block.pack(self._give_way)
        start_us, length_us = round(start_us, 3), round(max(length_us, 0), 3)
        return [BlockEvent(name=f"{len(steps)} steps", ts=start_us, dur=length_us, args=packed)]

    def _write(self, events: list[Event]) -> None:
        if self._writer is None:
            return
        with self._write_fuse:
            notes = self._tracker.notes.snapshot()
            changed = [NotesEvent(args=notes)] if notes != self._written_notes else []
            self._written_notes = notes
            others = [self.inbox.popleft() for _ in range(len(self.inbox))]
            idle = self._tracker.idle and not self._tracker.finished
            self._writer.write(self._unhurried([*changed, *events, *others]), idle)
        if not self._write_fuse.intact:
            self._writer.abandon()
            self._writer = None
