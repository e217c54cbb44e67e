"""A simulated server whose GPU is held below its clock for the whole recording."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.stepwise_server import World, serve
from moeprof import MoeprofError
from moeprof.api import Profile
from tests.analysis.cells.test_power import telemetry
from tests.analysis.helpers import findings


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


def words(report):
    return " ".join(str(report).split())


def test_the_report_leads_with_a_low_clock_and_predicts_no_other_k(run):
    profile = capped(run, 500)
    report = profile.report()
    assert "The most to gain is in throttling: up to 75% of a decode step." in words(report)
    assert "(power cap; 500 MHz against 2,000) in 100% of the decode time" in words(report)
    assert not report.fits
    for ask in (profile.advise, lambda: profile.predict(6)):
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
