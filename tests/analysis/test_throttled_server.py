"""A simulated server whose GPU is held below its clock for the whole recording."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.stepwise_server import World, serve
from moeprof import MoeprofError, Recorder, load
from moeprof.api import Profile
from moeprof.formats.trace import Reading, ReadingEvent
from tests.analysis.cells.test_power import telemetry
from tests.analysis.helpers import findings, words


@pytest.fixture(scope="module")
def run():
    (track,) = serve(World(requests=100, requests_per_s=6), 3).tracks
    return track


def capped(run, capped_mhz, free_readings=1):
    """The clock is 2,000 MHz in the first readings."""
    time_ms = np.arange(-1000.0 * free_readings - 1000, run.steps.start_ms[-1] + 1000, 1000)
    free = np.arange(len(time_ms)) < free_readings
    reasons = tuple(np.where(free, "", "power cap").tolist())
    readings = telemetry(time_ms, reasons, sm_clock_mhz=np.where(free, 2000, capped_mhz))
    return Profile((replace(run, telemetry=readings),))


def test_the_report_leads_with_a_low_clock_and_predicts_no_other_k(run):
    profile = capped(run, 500)
    report = profile.report()
    assert "The most to gain is in throttling, which slows every step: up to 75%" in words(report)
    assert "(power cap; 500 MHz against 2,000) in 100% of the decode time" in words(report)
    assert not report.fits
    assert "throttled too much to predict another k" in words(report)
    assert "That took 75% of its clock." in words(profile.predict(3))
    assert "B: The GPU was throttled" in words(Profile((run,)).compare(profile))
    for ask in (profile.advise, lambda: profile.predict(6), lambda: profile.predict(3, 500)):
        with pytest.raises(MoeprofError, match="Throttling took 75% of the GPU's clock"):
            ask()


def test_a_stretch_with_no_free_reading_still_names_the_cap(run):
    (finding,) = findings(capped(run, 500, free_readings=0).report(), "throttled")
    assert finding.message.endswith("(power cap; 500 MHz) in 100% of the decode time.")


def test_a_cap_that_takes_little_only_widens_the_intervals_at_other_k(run):
    def margins(profile):
        steps_ms = [each.step_ms for each in profile.predict([3, 4]).predictions]
        return [each.high / each.value - 1 for each in steps_ms]

    profile = capped(run, 1840)
    (own, other), (usual_own, usual_other) = margins(profile), margins(Profile((run,)))
    assert own == usual_own
    assert other == pytest.approx(np.hypot(usual_other, 0.08), abs=0.02)
    assert "most to gain is in throttling" not in words(profile.report())


def test_a_cap_that_leaves_the_clock_is_no_finding(run):
    assert findings(capped(run, 2000).report(), "throttled") == []


def test_runs_count_by_their_time_and_of_several_ranks_the_worst_is_named(run):
    (slow,) = capped(run, 500).tracks
    (pooled,) = findings(Profile((run, replace(slow, run="again"))).report(), "throttled")
    assert pooled.message.endswith("in 50% of the decode time. That took 38% of its clock.")
    ranks = Profile((replace(run, rank=0), replace(slow, rank=1)))
    (finding,) = findings(ranks.report(), "throttled")
    assert (finding.rank, finding.numbers["lost_share"]) == (1, pytest.approx(0.75))


def test_a_window_is_judged_against_the_clock_outside_it(tmp_path):
    now_ns = 0
    with Recorder(tmp_path / "trace.json", clock=lambda: now_ns) as rec:
        for second in range(60):
            state = {"sm_clock_mhz": 400, "throttle": "power cap"} if second else {}
            reading = Reading(**{"sm_clock_mhz": 2000} | state)
            rec._collector.inbox.append(ReadingEvent(ts=1e6 * second + 500_000, args=reading))
            for _ in range(10):
                with rec.step(k=3, batch=1):
                    now_ns += 10**8
    (finding,) = findings(load(tmp_path, since="20s").report(), "throttled")
    assert finding.numbers["lost_share"] == pytest.approx(0.8)
