"""ITL where an engine sends a step's tokens only once it has launched the next step."""

import numpy as np
import pytest

import moeprof
from moeprof.analysis.latency import stretches
from moeprof.core.setup import Setup
from tests.analysis.helpers import NOTEBOOK_TRACE, phases, profile
from tests.analysis.latency.helpers import around, recording, report_of, shares, step


def engine(launch_ms, sleeps_ms=None):
    """A host and a GPU, with 4 requests decoding throughout. Also gives the clients' ITLs.

    Every 20th step reads a prompt, which takes the GPU 85 ms and the host `launch_ms`.
    """
    kinds = (["decode"] * 19 + ["mixed"]) * 20 + ["decode"] * 3
    host_ms, starts_ms, ends_ms, sent_ms = 0.0, [], [0.0], []
    for number, kind in enumerate(kinds):
        starts_ms.append(max(host_ms, ends_ms[-1]))
        host_ms += launch_ms if kind == "mixed" else 1
        ends_ms.append(max(starts_ms[-1] + (85 if kind == "mixed" else 5), host_ms))
        if number:
            host_ms = max(host_ms + (sleeps_ms or {}).get(number, 0), ends_ms[-2])
            sent_ms.append(host_ms)
    sent_ms, ends_ms = np.array([*sent_ms, ends_ms[-1]]), np.array(ends_ms[1:])
    gaps_ms = np.append(starts_ms[1:] - ends_ms[:-1], 0)
    steps = [
        step(end_ms - start_ms, kind, 4 + (kind == "mixed"), gap_ms, decoding=4)
        for kind, start_ms, end_ms, gap_ms in zip(kinds, starts_ms, ends_ms, gaps_ms, strict=True)
    ]
    return steps, sent_ms - ends_ms, np.diff(sent_ms, prepend=0)


@pytest.mark.parametrize("launch_ms", [2, 20, 45, 70, 85, 120])
@pytest.mark.parametrize(("offset_ms", "drift_ms"), [(0, 0), (-3000, 0.0005)])
def test_itl_is_the_clients_wherever_in_the_next_step_tokens_go_out(launch_ms, offset_ms, drift_ms):
    steps, delay_ms, theirs_ms = engine(launch_ms)
    report = report_of(steps, output_delay_ms=delay_ms + offset_ms + drift_ms * np.arange(403))
    itl = report.latency.itl_ms
    expected = theirs_ms.mean(), *np.percentile(theirs_ms, [50, 99, 100])
    assert (itl.mean, itl.p50, itl.p99, itl.max) == pytest.approx(expected, rel=0.002)
    added_ms = max(launch_ms - 5, 85) - 5
    assert report.traffic.prefill_delay_ms == pytest.approx(added_ms, rel=0.001)
    prefill_percent = 100 * 20 * added_ms / theirs_ms.sum()
    assert shares(report.traffic.itl_by_cause)["prefill"] == pytest.approx(prefill_percent, abs=0.1)
    assert report.tail[0].cause == "prefill"


def test_a_stall_before_an_output_is_read_is_in_one_itl_with_its_cause():
    steps, delay_ms, theirs_ms = engine(2, sleeps_ms={110: 500})
    steps[110]["seen"] = [("gc", "", 500)]
    report = report_of(steps, output_delay_ms=delay_ms)
    assert report.latency.itl_ms.max == pytest.approx(theirs_ms.max())
    assert report.latency.itl_ms.mean == pytest.approx(theirs_ms.mean())
    (stall,) = report.stalls
    percent = 100 * stall.excess_ms / theirs_ms.sum()
    assert shares(report.traffic.itl_by_cause)["gc"] == pytest.approx(percent)


def test_a_delay_before_a_wait_is_not_blamed_on_the_next_requests_prompt():
    steps = [step()] * 50 + [step(gap_ms=900, waits=1), step(400, "prefill")] + [step()] * 50
    report = report_of(steps, output_delay_ms=300.0 * (np.arange(102) == 50))
    assert report.latency.itl_ms.max == pytest.approx(305)
    assert shares(report.tail).keys() == {"unknown", "decode"}


@pytest.mark.parametrize("unseen", [np.nan, -1e9, 1e300])
@pytest.mark.parametrize("at", [50, 51])
def test_a_delay_that_is_unknown_or_damaged_lasts_through_the_next_step(at, unseen):
    steps = around(step(), step(800, "mixed", decoding=4), step(2500, "mixed", decoding=4))
    delay_ms = np.array([0.0] * 50 + [800, 2500] + [0] * 51) + 700
    delay_ms[at] = unseen
    itl = report_of(steps, output_delay_ms=delay_ms).latency.itl_ms
    assert itl.mean == pytest.approx(np.mean([each["step_ms"] for each in steps]))
    assert itl.max == pytest.approx(2500)


def test_a_stall_after_a_steps_tokens_is_in_the_next_itl_with_its_cause():
    steps = around(step(45, seen=[("gc", "", 40)]))
    report = report_of(steps, output_delay_ms=700 - 40.0 * (np.arange(101) == 50))
    assert report.latency.itl_ms.max == pytest.approx(45)
    assert shares(report.traffic.itl_by_cause)["gc"] == pytest.approx(100 * 40 / 545)
    assert report.tail[0].cause == "gc"


def test_a_drafter_that_reads_the_prompt_after_the_tokens_are_out_is_prefill():
    steps = around(step(105, "mixed", decoding=4))
    report = report_of(steps, output_delay_ms=-1 - 16.0 * (np.arange(101) == 50))
    assert report.latency.itl_ms.max == pytest.approx(89)
    assert report.traffic.prefill_delay_ms == pytest.approx(100)


def test_clocks_that_drift_apart_during_a_wait_change_nothing():
    steps = [*around(step(85, "mixed", decoding=4)), step(gap_ms=4e6, waits=1), step(50, "prefill")]
    delay_ms = 30.0 * (np.arange(103) == 49)
    still, drifting = (
        report_of(steps * 2, output_delay_ms=np.append(delay_ms, delay_ms) + offset_ms)
        for offset_ms in (0, -80.0 * np.searchsorted([102, 205], np.arange(206), "right"))
    )
    assert (drifting.latency, drifting.tail) == (still.latency, still.tail)


def test_what_was_seen_overrules_the_estimate():
    steps = ([step()] * 9 + [step(45, "mixed", batch=5, decoding=4)]) * 10 + [step()]
    step_ms = np.array([each["step_ms"] for each in steps])
    split = {"phases_ms": phases(other=step_ms, idle=0), "host_bound": step_ms > 5}
    report = report_of(steps, setup=Setup(engine="vllm"), output_delay_ms=0, **split)
    assert report.latency.itl_ms.max == pytest.approx(45)


def test_the_ends_of_stretches_change_no_itl(monkeypatch):
    steps, delay_ms, _ = engine(45)
    whole = report_of(steps, output_delay_ms=delay_ms).latency.itl_ms
    for length in (18, 19, 20):
        monkeypatch.setattr(stretches, "STRETCH_STEPS", length)
        parts = report_of(steps, output_delay_ms=delay_ms).latency.itl_ms
        assert vars(parts) == pytest.approx(vars(whole))


def test_at_a_common_mix_half_of_a_long_prompt_is_not_like_a_whole_short_one():
    def side(*turns):
        steps = []
        for prompts in turns * 20:
            steps += [step()] * 20
            steps += [step(60 + n / 100, "mixed", 5, decoding=4, prefill_tokens=n) for n in prompts]
        held_ms = [each["step_ms"] / 2 * (each["kind"] == "mixed") for each in steps[1:]]
        return profile(recording(steps, output_delay_ms=[*held_ms, 0]))

    result = side([700], [700], [700], [350, 350]).compare(side([700], [350, 350], [350, 350]))
    throughput, p99 = result.measures[:2]
    assert (throughput.b, p99.b) == pytest.approx((throughput.a, p99.a), rel=0.005)


def test_a_lasting_change_of_the_delay_is_in_one_itl_wherever_it_falls():
    for at in (100, 256, 300):
        delay_ms = 700 + 4.0 * (np.arange(1001) >= at)
        steps = [step(kind="prefill")] + [step()] * 1000
        itl = report_of(steps, output_delay_ms=delay_ms).latency.itl_ms
        assert (itl.mean, itl.max) == pytest.approx((5.004, 9))


def test_a_real_recording_gives_what_its_clients_timed():
    latency = moeprof.load(NOTEBOOK_TRACE).report().latency
    found_ms = [ms for each in (latency.itl_ms, latency.tpot_ms) for ms in (each.p50, each.p99)]
    assert found_ms == pytest.approx([8.98, 121.30, 6.86, 13.43], rel=0.01)
    assert (latency.ttft_ms.p50, latency.ttft_ms.p99) == pytest.approx((212.9, 1161.7), rel=0.05)
