"""Where a recording's time went, and what its requests got."""

import gzip
import json
import random

import numpy as np
import pytest

import moeprof
from moeprof.analysis.latency import stretches
from moeprof.core.phases import KINDS
from moeprof.core.setup import Setup
from tests.analysis.helpers import phases, profile, words
from tests.analysis.latency.helpers import around, recording, report_of, shares, step


def test_a_pause_between_steps_slows_the_requests_in_flight(tmp_path):
    now_ns = [0]
    with moeprof.Recorder(tmp_path / "trace.json", clock=lambda: now_ns[0]) as rec:
        for index in range(200):
            with rec.step(k=3, batch=8) as marked:
                now_ns[0] += 5_000_000
                marked.accepted([1] * 8)
            now_ns[0] += 400_000_000 * (index % 100 == 50)
    report = moeprof.load(rec.path).report()
    assert (report.time_s["decode"], report.time_s["gaps"]) == pytest.approx((1, 0.8))
    assert [stall.duration_ms for stall in report.stalls] == pytest.approx([405, 405])
    assert report.cells[0].stalls == 2
    assert report.cells[0].step_ms == pytest.approx(5)
    assert "Requests got 222 tok/s each" in words(report)


@pytest.mark.parametrize(("accepted", "gained"), [([0, 0, 0], 2), ([3, 2, 0], 7), (None, 4)])
def test_a_mixed_step_gives_the_tokens_that_it_counted(tmp_path, accepted, gained):
    now_ns = [0]
    with moeprof.Recorder(tmp_path / "trace.json", clock=lambda: now_ns[0]) as rec:
        for _ in range(50):
            with rec.step(k=3, batch=2) as marked:
                now_ns[0] += 10_000_000
                marked.accepted([1, 1])
            with rec.step(kind="mixed", k=2, batch=3) as marked:
                marked.update(prefill_tokens=100, decoding=2)
                now_ns[0] += 10_000_000
                if accepted:
                    marked.accepted(accepted)
    (track,) = moeprof.load(rec.path).tracks
    (stretch,) = stretches.stretches(track)
    assert stretch.decode_tokens().tolist() == [4, gained] * 50
    assert moeprof.load(rec.path).report().cells[0].accept_len == 2


def test_requests_reach_the_report_from_a_loop_of_ones_own(tmp_path):
    now_ns = [0]
    with moeprof.Recorder(tmp_path / "trace.json", clock=lambda: now_ns[0]) as rec:
        for _ in range(2):
            request = rec.request(prompt_tokens=100)
            now_ns[0] += 7_000_000
            request.scheduled()
            with rec.step(kind="prefill", batch=1):
                now_ns[0] += 30_000_000
            request.token()
            for _ in range(10):
                with rec.step(k=0, batch=1):
                    now_ns[0] += 4_000_000
            request.end(output_tokens=11)
            rec.waiting()
            now_ns[0] += 993_000_000
    found = moeprof.load(rec.path).report().to_dict()
    times = {name: (times["p50"], times["max"]) for name, times in found["latency"].items()}
    expected = {"itl_ms": 4, "ttft_ms": 37, "tpot_ms": 4, "queue_ms": 7}
    assert times == {name: pytest.approx((ms, ms), abs=0.01) for name, ms in expected.items()}
    assert found["time_s"] == pytest.approx(
        {"decode": 0.08, "prefill": 0.06, "mixed": 0, "unknown": 0, "gaps": 0, "waiting": 1}
    )
    assert found["stalls"] == []


@pytest.mark.parametrize(
    ("waits", "following", "where"),
    [
        (1, "decode", "waiting"),
        (0, "decode", "gaps"),
        (0, "mixed", "gaps"),
        (0, "prefill", "waiting"),
    ],
)
def test_a_pause_is_a_wait_if_the_engine_or_the_next_step_says_so(waits, following, where):
    report = report_of(around(step(gap_ms=300, waits=waits), step(kind=following)))
    assert report.time_s[where] == pytest.approx(0.3)
    assert sum(report.time_s.values()) == pytest.approx(0.81)
    assert len(report.stalls) == (where == "gaps")


def test_an_engine_that_tells_of_waits_had_requests_in_any_other_pause():
    steps = around(step(gap_ms=300), step(kind="prefill"), step(gap_ms=100, waits=1))
    time_s = report_of(steps).time_s
    assert (time_s["gaps"], time_s["waiting"]) == pytest.approx((0.3, 0.1))


def test_the_time_of_steps_that_were_left_out_is_unknown_and_no_stall():
    report = report_of(around(step(gap_ms=300)), seq=[*range(51), *range(111, 161)])
    assert report.time_s["unknown"] == pytest.approx(0.3)
    assert (report.stalls, report.latency.itl_ms.max) == ((), pytest.approx(5))


def test_mixed_steps_make_the_tail_and_count_for_the_requests_that_decode():
    mixed = step(45, "mixed", batch=5, decoding=4, prefill_tokens=600)
    report = report_of(([step()] * 9 + [mixed]) * 10)
    itl = report.latency.itl_ms
    assert (itl.mean, itl.p50, itl.p99) == pytest.approx((9, 5, 45))
    assert shares(report.tail) == pytest.approx({"prefill": 100 * 40 / 45, "decode": 100 * 5 / 45})
    assert shares(report.traffic.itl_by_cause) == pytest.approx(
        {"decode": 500 / 9, "prefill": 400 / 9}
    )
    assert report.traffic.prefill_delay_ms == pytest.approx(40)
    bands = [(b.kind, b.step_ms, b.percent, b.prefill_tokens) for b in report.traffic.bands]
    assert bands == [("decode", 5, 50, None), ("mixed", 45, 50, 600)]
    assert "The most to gain is in prefill: up to 44% of the mean ITL." in words(report)


def test_itl_is_weighted_by_the_requests_in_a_step():
    itl = report_of([step(4, batch=1)] * 60 + [step(10, batch=9)] * 10).latency.itl_ms
    assert (itl.mean, itl.p50) == pytest.approx((7.6, 10))


@pytest.mark.parametrize(
    ("after", "requests", "held"),
    [
        (5, (), 4),
        (1, (), 0),
        # A prompt that is answered with one token never joins the batch.
        (4, [(240, 10, 60, 60, 100, 1, 0)], 4),
        (4, [(0, 0, 1, 251, 100, 50, 0)], 3),
    ],
)
def test_a_prefill_step_holds_up_the_requests_that_go_on_after_it(after, requests, held):
    steps = [step()] * 50 + [step(50, "prefill", batch=1)] + [step(batch=after)] * 50
    itl = report_of(steps, requests=requests).latency.itl_ms
    assert itl.mean == pytest.approx(5 + 50 * held / (50 * (4 + after)))
    assert itl.max == pytest.approx(55 if held else 5)


@pytest.mark.parametrize(
    ("engine", "workers", "idle_ms", "longest_ms"),
    [("vllm", 1, 0, 50), ("vllm", 1, 1, 45), ("vllm", 4, 0, 45), ("sglang", 4, 0, 50)],
)
def test_an_engine_that_runs_ahead_sends_tokens_after_a_host_bound_step(
    engine, workers, idle_ms, longest_ms
):
    steps = ([step()] * 9 + [step(45, "mixed", batch=5, decoding=4)]) * 10 + [step()]
    step_ms = np.array([each["step_ms"] for each in steps])
    split = {"phases_ms": phases(other=step_ms - idle_ms, idle=idle_ms), "host_bound": step_ms > 5}
    report = report_of(steps, setup=Setup(engine=engine, tensor_parallel=workers), **split)
    assert report.latency.itl_ms.max == pytest.approx(longest_ms)
    assert report.latency.itl_ms.mean == pytest.approx(step_ms.mean())
    assert "Those steps wait for the host" in words(report)


def test_a_long_recording_gives_the_same_figures_a_stretch_at_a_time(monkeypatch):
    steps = around(step(45, "mixed", decoding=3), step(gap_ms=200), step(gap_ms=90, waits=1)) * 4
    whole = report_of(steps)
    monkeypatch.setattr(stretches, "STRETCH_STEPS", 52)
    parts = report_of(steps)
    assert parts.time_s == pytest.approx(whole.time_s)
    assert vars(parts.latency.itl_ms) == pytest.approx(vars(whole.latency.itl_ms))
    assert parts.traffic.tok_s == pytest.approx(whole.traffic.tok_s)
    assert parts.stalls == whole.stalls
    assert len(parts.stalls) == 4


def test_ranks_share_their_time_and_replicas_add_theirs():
    tracks = [recording(around(), rank=rank, replica=rank // 2) for rank in range(4)]
    assert profile(*tracks).report().time_s["decode"] == pytest.approx(1)


def test_a_sweep_keeps_its_line_as_the_headline():
    k = np.repeat([0, 2, 4, 6], 20)
    text = words(report_of([step(5 + each) for each in k], k=k, accept_len=1 + k / 2))
    assert "A step at batch 4, context 1,000 takes 5.00 ms + 1.00 ms·k" in text
    assert "Requests got" not in text


def test_a_real_server_agrees_with_its_clients(shared_data):
    folder = shared_data / "production"
    clients = json.loads(gzip.decompress((folder / "client.json.gz").read_bytes()))
    itl_ms = np.concatenate([np.diff(each["chunks_ms"]) for each in clients])
    report = moeprof.load(folder / "trace.json.gz").report()
    expected = [itl_ms.mean(), *np.percentile(itl_ms, [50, 90, 99, 100])]
    assert [*vars(report.latency.itl_ms).values()] == pytest.approx(expected, rel=0.05)
    assert report.tail[0].cause == "prefill"
    assert [(round(s.duration_ms), s.cause) for s in report.stalls[:2]] == [
        (872, "unknown"),
        (546, "unknown"),
    ]
    assert sum(report.time_s.values()) == pytest.approx(38.39, abs=0.01)
    assert next(band for band in report.traffic.bands if band.kind == "mixed").host_bound
    assert len(str(report).splitlines()) < 55

    served = moeprof.load(folder / "metrics.txt").report().latency
    assert (served.itl_ms.mean, served.itl_ms.p99) == pytest.approx((12.5, 79.9), rel=0.03)
    assert served.itl_ms.p50 is None  # it is somewhere in the first bucket
    assert served.tpot_ms.mean == pytest.approx(4.59, abs=0.01)
    tokens = sum(each["output_tokens"] - 1 for each in clients)
    assert report.traffic.tok_s == pytest.approx(1000 * tokens / itl_ms.sum(), rel=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(25))
def test_any_steps_account_for_all_their_time(seed):
    draw = random.Random(seed)
    kinds = draw.sample(KINDS, draw.randint(1, 4))
    steps = [
        step(
            step_ms=draw.choice([0, 5, 5, 5, 300]),
            kind=draw.choice(kinds),
            batch=draw.choice([np.nan, 1, 8]),
            gap_ms=draw.choice([0, 0, 0, 200]),
            waits=draw.random() < 0.1,
        )
        for _ in range(draw.choice([1, 2, 3, 40]))
    ]
    unknowns = dict.fromkeys(draw.sample(["k", "context", "accept_len"], seed % 4), np.nan)
    report = report_of(steps, **unknowns)
    span_ms = sum(each["step_ms"] + each["gap_ms"] for each in steps) - steps[-1]["gap_ms"]
    assert sum(report.time_s.values()) == pytest.approx(span_ms / 1000)
    for parts in filter(None, (report.tail, report.traffic.itl_by_cause)):
        assert sum(shares(parts).values()) == pytest.approx(100, abs=0.5)
    assert "nan" not in words(report)


@pytest.mark.parametrize(("unsplit", "named"), [(2, True), (60, False)])
def test_the_headline_names_a_phase_only_if_most_of_the_traffic_shows_it(unsplit, named):
    steps = [step(batch=1)] * 40 + [step(batch=32)] * unsplit
    split = phases(experts=[4] * 40 + [np.nan] * unsplit, other=[1] * 40 + [np.nan] * unsplit)
    assert ("of which experts is 80%" in words(report_of(steps, phases_ms=split))) == named
