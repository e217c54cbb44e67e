import copy
import itertools
import math
import time
from unittest import mock

import pytest

import moeprof
from moeprof.record import collector, step_reader
from moeprof.record.clocks import HostClock
from tests.record.helpers import FakeClock, collect, track_of, with_a_device


@pytest.fixture
def clock(monkeypatch):
    clock = with_a_device(HostClock(time.perf_counter_ns))
    monkeypatch.setattr(moeprof.Recorder, "_choose_clock", lambda self: clock)
    return clock


def looks_in_a_pause(rec, after_five, left_s=math.inf):
    looks = []

    def wait(timeout_s):
        looks.append(timeout_s)
        if len(looks) == 5:
            after_five()

    paused = copy.copy(rec._collector)  # the real one goes its own way meanwhile
    paused._hurry, paused._hurry_at_s = mock.Mock(wait=wait), time.perf_counter() + left_s
    paused._pause()
    return len(looks)


def run_steps(rec, clock, count, ahead):
    clock.ahead = ahead
    for _ in range(count):
        rec.step(k=0).begin().end()


@pytest.mark.parametrize(("kind", "looks"), [("decode", 1), ("mixed", 5), ("prefill", 5)])
def test_a_pause_lasts_through_a_step_that_reads_a_prompt(tmp_path, kind, looks):
    with (
        moeprof.Recorder(tmp_path / "t.json", clock=FakeClock()) as rec,
        rec.step(kind=kind) as step,
    ):
        assert looks_in_a_pause(rec, step.end) == looks


@pytest.mark.parametrize(
    ("steps_ahead", "steps_behind", "left_s", "looks"),
    [
        (8, 8, math.inf, 5),
        (8, 0, math.inf, 1),
        (0, 8, math.inf, 1),
        (8, 80, math.inf, 1),
        (8, 8, 0.4, 1),
    ],
    ids=["just behind", "ahead", "never ahead", "long behind", "the steps are nearly due"],
)
def test_a_pause_lasts_until_a_host_that_fell_behind_is_ahead_again(
    tmp_path, clock, steps_ahead, steps_behind, left_s, looks
):
    with moeprof.Recorder(tmp_path / "trace.json", overhead_percent=0) as rec:
        run_steps(rec, clock, steps_ahead, ahead=True)
        run_steps(rec, clock, steps_behind, ahead=False)
        assert looks_in_a_pause(rec, lambda: run_steps(rec, clock, 8, ahead=True), left_s) == looks


def test_a_round_with_much_to_do_leaves_the_next_no_time_to_wait_for_the_host(tmp_path, clock):
    with moeprof.Recorder(tmp_path / "trace.json", overhead_percent=0) as rec:
        run_steps(rec, clock, 8, ahead=True)
        run_steps(rec, clock, 8, ahead=False)
        collect(rec)
        rec._collector._stretches = 50
        collect(rec)
        assert looks_in_a_pause(rec, rec.waiting, left_s=1.1) == 1


@pytest.mark.parametrize(("overdue_s", "offers"), [(0.01, 1), (0.1, 0)])
def test_the_gil_is_offered_until_a_kill_would_lose_too_much(tmp_path, overdue_s, offers):
    with moeprof.Recorder(tmp_path / "trace.json", clock=FakeClock()) as rec:
        rec.step(k=0).begin().end()
    rec._collector._closing, rec._collector._hurry_at_s, rec.tracker.idle = False, 0, False
    with mock.patch.object(collector, "time", perf_counter=lambda: overdue_s) as clock:
        rec._collector._pause()
    assert clock.sleep.call_count == offers


@pytest.mark.parametrize("ahead", [True, False])
def test_the_hosts_time_counts_only_where_the_device_has_caught_up(tmp_path, clock, ahead):
    with moeprof.Recorder(tmp_path / "trace.json", overhead_percent=0) as rec:
        run_steps(rec, clock, 200, ahead)
    cost = track_of(rec).cost
    assert (cost.marks_ms == 0, cost.overlapped_ms == 0) == (ahead, not ahead)


@pytest.mark.parametrize(("ahead_when_read", "charged_ms"), [(True, 25), (False, 100)])
def test_reading_a_sample_is_charged_by_the_pace_at_that_time(
    tmp_path, monkeypatch, clock, ahead_when_read, charged_ms
):
    readings_s = itertools.count(0, 0.1)  # so each sample takes 100 ms to read
    monkeypatch.setattr(step_reader, "time", mock.Mock(thread_time=readings_s.__next__))
    with moeprof.Recorder(tmp_path / "t.json", sample_every=1) as rec, rec._collector.held_off():
        run_steps(rec, clock, 1, ahead=not ahead_when_read)
        run_steps(rec, clock, 9, ahead=ahead_when_read)
    assert track_of(rec).cost.samples_ms == pytest.approx(10 * charged_ms, abs=30)
