import threading
from types import SimpleNamespace

import pytest

import moeprof
from moeprof.record import gil


class Time:
    """A clock, and an event on which a wait lasts its whole timeout unless the event is set."""

    def __init__(self):
        self.now_s, self.is_set, self.pauses_s = 0.0, False, []

    def sleep(self, duration_s):
        self.pauses_s.append(duration_s)
        self.now_s += duration_s

    def wait(self, timeout_s):
        if not self.is_set:
            self.sleep(timeout_s)
        return self.is_set


@pytest.fixture
def work(monkeypatch):
    time = Time()
    clock = SimpleNamespace(perf_counter=lambda: time.now_s, sleep=time.sleep)
    monkeypatch.setattr(gil, "time", clock)
    slivers = gil.Slivers(0.2, time)

    def one_round(pieces, woken=False):
        """The pauses among pieces of work, two of which make a stretch."""
        time.pauses_s, time.is_set = [], woken
        slivers.begin_round()
        for _ in range(pieces):
            time.now_s += 0.6 * gil.STRETCH_S
            slivers.give_way()
        return time.pauses_s

    return one_round


def test_a_pause_follows_each_stretch(work):
    assert work(20) == [gil.PAUSE_S] * 10


def test_a_large_round_is_not_drawn_out_and_the_next_pauses_again(work):
    assert 0.18 < sum(work(2000)) < 0.21
    assert work(2) == [gil.PAUSE_S]


def test_waking_the_thread_ends_its_pauses(work):
    assert 0 < sum(work(200, woken=True)) < 0.001


def test_the_collector_pauses_and_a_capture_need_not_sit_through_that(tmp_path, monkeypatch):
    monkeypatch.setattr(gil, "STRETCH_S", -1)
    monkeypatch.setattr(gil, "PAUSE_S", 20)
    paused, woken = threading.Event(), []
    with moeprof.Recorder(tmp_path / "trace.json") as rec:
        collector, wake = rec._collector, rec._tracker.wake

        def pause(timeout_s):
            if not collector.device_lock.locked():
                return True
            paused.set()
            woken.append(wake.wait(timeout_s))
            return True

        collector._slivers._wake = SimpleNamespace(wait=pause)
        for _ in range(3):
            with rec.step(k=0, batch=1):
                pass
        assert paused.wait(20)
        with collector.held_off():
            assert woken[0]
