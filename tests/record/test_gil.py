from types import SimpleNamespace

import pytest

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


def test_a_round_is_spread_evenly_if_it_is_like_the_last(work):
    work(200)
    pauses_s = work(200)
    assert len(pauses_s) == 100
    assert pauses_s[:90] == pytest.approx([0.002] * 90, rel=0.02)


def test_a_round_that_is_larger_than_the_last_is_not_drawn_out(work):
    work(2)
    assert 0.19 < sum(work(2000)) < 0.21


def test_waking_the_thread_ends_its_pauses(work):
    assert 0 < sum(work(200, woken=True)) < 0.001
