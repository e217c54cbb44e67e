"""Which steps stall, and the causes that they are given."""

from dataclasses import replace

import numpy as np
import pytest

from moeprof.core.profile import Collectives, Telemetry
from tests.analysis.helpers import profile, words
from tests.analysis.latency.helpers import ZERO_UNIX_S, around, recording, report_of, step

NAP = ("unknown", "nap (loop.py:7)", 190)
SYNC = ("unknown", "synchronize (streams.py:9)", 190)
GC = ("gc", "generation 2", 190)


def causes(report):
    return [(stall.cause, stall.detail) for stall in report.stalls]


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ([], ("unknown", "")),
        ([NAP], NAP[:2]),
        ([NAP, GC], GC[:2]),
        ([("descheduled", "stopped", 200), GC], GC[:2]),
        ([("compile", "a_kernel", 70), ("compile", "another", 60), NAP], ("compile", "a_kernel")),
        ([("gc", "generation 1", 20), NAP], NAP[:2]),
        ([("unknown", "here", 60), ("unknown", "there", 50)], ("unknown", "")),
    ],
)
def test_a_cause_needs_evidence_for_most_of_the_excess(seen, expected):
    report = report_of(around(step(205, seen=seen)))
    (stall,) = report.stalls
    assert (stall.cause, stall.detail) == expected
    assert (stall.unix_s - ZERO_UNIX_S, stall.duration_ms) == pytest.approx((0.25, 205))
    assert (report.tail[0].cause, report.tail[0].percent) == (
        stall.cause,
        pytest.approx(97.5, abs=0.1),
    )


def test_evidence_or_jitter_alone_is_no_stall():
    assert report_of(around(step(seen=[GC]), step(12))).stalls == ()


def test_only_a_stalled_step_is_blamed_on_its_graphs():
    report = report_of(around(step(60, graphs=2), step(graphs=2), step(50, graphs=3), graphs=3))
    assert causes(report) == [("no_graph", "2 graphs where 3 are usual"), ("unknown", "")]


def test_a_long_prompt_is_no_stall_but_a_slow_short_one_is():
    def mixed(step_ms, tokens, graphs=0):
        return step(step_ms, "mixed", decoding=3, prefill_tokens=tokens, graphs=graphs)

    usual = [mixed(40 + index, 500) for index in range(12)] + [mixed(12, 400, graphs=49)] * 8
    report = report_of(around(*usual, mixed(600, 8000), mixed(70, 500), mixed(300, 100)))
    assert [stall.duration_ms for stall in report.stalls] == [300]


def test_each_preemption_is_a_stall_of_one_request():
    report = report_of(around(), preemptions_ms=[160, 150])
    assert [(s.cause, s.duration_ms) for s in report.stalls] == [
        ("preemption", 160),
        ("preemption", 150),
    ]
    assert report.latency.itl_ms.mean == pytest.approx((400 * 5 + 310) / 402)


@pytest.mark.parametrize(("clock_mhz", "cause"), [(400, "throttle"), (1900, "unknown")])
def test_throttling_must_be_deep_enough_to_explain_a_stall(clock_mhz, cause):
    clocks = np.array([2000.0, clock_mhz, 2000])
    readings = Telemetry(np.array([0, 260.0, 500]), *[clocks] * 5, ("", "thermal", ""))
    track = replace(recording(around(step(25))), telemetry=readings)
    assert [stall.cause for stall in profile(track).report().stalls] == [cause]


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ([[SYNC], [SYNC], [GC]], ("gc", GC[1], 2)),
        ([[SYNC], [NAP], [SYNC]], ("slow_rank", NAP[1], 1)),
        ([[], [NAP]], ("slow_rank", NAP[1], 1)),
        ([[SYNC], [NAP]], ("unknown", SYNC[1], 0)),
        ([[NAP], [NAP], [NAP]], ("unknown", NAP[1], 0)),
    ],
)
def test_a_stall_that_ranks_share_is_listed_once_with_the_rank_that_explains_it(seen, expected):
    ranks = [recording(around(step(205, seen=own)), rank=rank) for rank, own in enumerate(seen)]
    (stall,) = profile(*ranks).report().stalls
    assert (stall.cause, stall.detail, stall.rank) == expected


def test_a_rank_that_pauses_after_a_step_explains_the_others_next_step():
    waiting = recording(around(step(), step(205, seen=[SYNC])), rank=0)
    pausing = recording(around(step(gap_ms=200, seen=[GC]), step()), rank=1)
    (stall,) = profile(waiting, pausing).report().stalls
    assert (stall.cause, stall.rank) == ("gc", 1)


def test_the_text_gives_the_longest_stalls_with_their_time_and_counts_the_rest():
    text = words(report_of(around(step(205, seen=[GC])) * 7))
    assert "2027-01-15T08:00:00.250Z 205 gc generation 2" in text
    assert "These are the longest of 7. With the time lost: 7 gc (1,400 ms)." in text
    assert "Call gc.freeze()" in text


def test_replicas_in_step_wait_for_each_others_prompts_and_stall_together():
    reading = step(80, "mixed", decoding=3, prefill_tokens=900)
    tracks = [
        recording(around(step(80), step(205, seen=[SYNC])), rank=0, replica=0),
        recording(around(reading, step(205, seen=[GC])), rank=1, replica=1),
    ]
    first, one = np.zeros(1, int), np.ones(1)
    calls = Collectives(first, first, one, one, first, groups=("experts",))
    report = profile(*(replace(track, collectives=calls) for track in tracks)).report()
    assert [(stall.cause, stall.rank) for stall in report.stalls] == [("gc", 1)]
    assert [share.cause for share in report.traffic.itl_by_cause] == ["decode", "gc", "prefill"]
    assert report.traffic.prefill_delay_ms == pytest.approx(75)


def test_the_filler_steps_of_an_idle_replica_never_stall():
    fillers = [step(1, "unknown")] * 20 + [step(90, "unknown", gap_ms=900)]
    assert report_of(around(*fillers)).stalls == ()


@pytest.mark.parametrize("cause", ["compile", "gc", "descheduled", "profiler"])
@pytest.mark.parametrize(("held_ms", "stalls"), [(900, True), (100, False)])
def test_a_step_with_no_likes_stalls_if_it_was_seen_held_up_for_most_of_its_time(
    cause, held_ms, stalls
):
    lone = step(1000, "mixed", prefill_tokens=500, seen=[(cause, "detail", held_ms)])
    assert causes(report_of(around(lone))) == [(cause, "detail")] * stalls


@pytest.mark.parametrize(("step_ms", "excess_ms"), [(14, []), (24, [19])])
def test_a_hold_up_that_the_device_worked_through_is_not_counted_as_lost(step_ms, excess_ms):
    """The steps around it take 5 ms for fewer requests, so it can't usually take 1 ms."""
    lone = step(step_ms, batch=17, seen=[("gc", "generation 2", step_ms - 1)])
    assert [stall.excess_ms for stall in report_of(around(lone)).stalls] == pytest.approx(excess_ms)
