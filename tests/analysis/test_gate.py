"""What `compare` says of the traffic as a whole. The servers are simulated, but for the last."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import moeprof
from benchmarks import gate
from benchmarks.mixed_traffic import Server, simulated_track
from moeprof.analysis.cells import thinning
from moeprof.cli.app import main
from moeprof.core.traffic import Requests
from moeprof.readers.recorded import growing_column
from tests.analysis.helpers import NOTEBOOK_TRACE, SLOW_HOST_TRACE, profile, words
from tests.bench import helpers as bench


def record(path, *, batches=(8, 32), k=3, accepted=2, decode_ms=5, prefill_ms=40, slow_every=0):
    """600 steps, of which every twentieth is mixed. A step takes 0.1 ms more for each request."""
    now_ns = 0
    with moeprof.Recorder(path, clock=lambda: now_ns) as rec:
        for n in range(600):
            batch, mixed = batches[n * len(batches) // 600], n % 20 == 0
            with rec.step(
                k=k, batch=batch, context=900, kind="mixed" if mixed else "decode"
            ) as step:
                ms = (prefill_ms if mixed else decode_ms) + 0.1 * batch
                now_ns += round(1e6 * (100 if slow_every and n % slow_every == 3 else ms))
                step.accepted([accepted] * batch)
    return moeprof.load(path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return record(tmp_path_factory.mktemp("base") / "trace.json")


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({}, set()),
        ({"slow_every": 8}, {"throughput", "itl_p99"}),
        ({"prefill_ms": 60}, {"throughput", "itl_p99", "prefill"}),
        ({"accepted": 1}, {"throughput", "acceptance"}),
        ({"batches": (8, 31), "decode_ms": 7}, {"throughput", "step"}),
        ({"k": 5, "decode_ms": 7}, {"throughput"}),
        ({"k": 5, "decode_ms": 7, "accepted": 4}, set()),
        ({"batches": (8, 32, 32, 32, 32, 32)}, set()),
    ],
)
def test_the_gate_names_what_got_worse_for_the_requests(base, tmp_path, change, failed):
    result = base.compare(record(tmp_path / "b.json", **change))
    assert {m.name for m in result.measures if m in result.regressions(5)} == failed
    assert bool(result.regressions(5)) == bool(failed)


def test_unlike_traffic_differs_as_served_and_not_at_a_common_mix(base, tmp_path):
    result = base.compare(record(tmp_path / "b.json", batches=(8, 8, 8, 8, 8, 32)))
    step = result.measures[-1]
    assert (step.name, step.b, step.verdict) == ("step", pytest.approx(step.a), "same")
    assert step.a_served == pytest.approx((8 * 5.8 + 32 * 8.2) / 40)
    assert step.b_served == pytest.approx((40 * 5.8 + 32 * 8.2) / 72)


def test_inconclusive_is_not_same_and_fails_only_a_strict_gate(base, tmp_path, monkeypatch, capsys):
    result = base.compare(record(tmp_path / "b.json", batches=(8, 99, 99)))
    assert (result.verdict, result.regressions(5)) == ("inconclusive", ())
    for each in result.to_dict()["measures"]:
        withheld = [each[key] for key in ("a", "b", "slowdown", "slowdown_percent")]
        assert (withheld == [None] * 4) == (each["overlap_percent"] < 50)
        assert each["a_served"] > 0
    assert "has its like on the other side" in words(result)
    assert "throughput, tok/s a request unlike traffic inconclusive" in words(result)
    paths = [base.tracks[0].source, str(tmp_path / "b.json")]
    for flags, status in (([], 0), (["--strict"], 1)):
        monkeypatch.setattr(sys, "argv", ["moeprof", "compare", *paths, "--fail-above=5", *flags])
        with pytest.raises(SystemExit) as ending:
            main()
        assert (ending.value.code or 0, "work alike" in capsys.readouterr().err) == (status, True)


def test_a_cell_that_fails_the_gate_leads_the_answer(base, tmp_path):
    result = base.compare(record(tmp_path / "b.json", batches=(8, 99, 99), decode_ms=5.7))
    result = replace(
        result, measures=tuple(replace(m, verdict="inconclusive") for m in result.measures)
    )
    assert result.verdict == "slower"
    assert words(result).index("B is slower in 1 of") < words(result).index("Inconclusive")


@pytest.mark.parametrize("path", [NOTEBOOK_TRACE, SLOW_HOST_TRACE], ids=lambda path: path.name)
@pytest.mark.parametrize("split", ["12s", "20s", "28s"])
def test_a_real_server_on_an_unsteady_host_passes_against_itself(path, split):
    result = moeprof.load(path, until=split).compare(moeprof.load(path, since=split))
    assert (result.verdict, result.regressions(5)) == ("inconclusive", ())


def test_sides_with_no_cell_in_common_still_render(base, tmp_path):
    result = base.compare(record(tmp_path / "b.json", batches=(31,), decode_ms=9))
    assert (result.cells, result.to_dict()["verdict"]) == ((), "slower")
    assert "B is worse in throughput" in result.to_html()


def test_benchmarks_of_one_load_are_compared_though_their_batches_differ(tmp_path):
    def measured(name, step_ms, **load):
        sent = [
            bench.request(n, round=0, step_ms=step_ms, sent_ms=500 * n, counters=None)
            for n in range(20)
        ]
        return moeprof.load(bench.written(tmp_path / name, bench.result(sent, **load)))

    a, b = measured("a", 10, request_rate=2.0), measured("b", 20, request_rate=2.0)
    assert a.report().latency.itl_ms.p99 == 10
    worse = {m.name: m.slowdown_percent for m in a.compare(b).regressions(5)}
    assert worse == pytest.approx({"tpot_mean": 100, "itl_p99": 100})
    with pytest.raises(moeprof.MoeprofError, match="in common"):
        a.compare(measured("c", 20, request_rate=3.0))


def test_simulated_pairs_fire_when_worse_and_not_when_equal():
    assert [gate.fired(gate.pairs(b, 2, seconds=60)) for b in gate.EQUAL.values()] == [0] * 3
    for name in ("decoding slower", "prefill slower", "less acceptance"):
        assert gate.fired(gate.pairs(gate.WORSE[name], 2, seconds=60)) == 1


def test_a_slowdown_counts_as_its_larger_batches_make_it_only_if_clients_do_not_wait():
    a, b = (
        simulated_track(Server(decode=factor, prefill=factor, run_noise=0), 60, 0)
        for factor in (1, 1.045)
    )
    result = profile(a).compare(profile(b))
    step = result.measures[-1]
    assert step.slowdown_percent == pytest.approx(4.5, abs=0.4)
    assert step.loaded_percent == pytest.approx(100 * (step.b_served / step.a_served - 1), rel=0.15)
    assert step in result.regressions(5)
    assert "under the same arrivals B is about" in words(result)

    def from_waiting_clients(track):
        requests = track.traffic.requests
        lengths_s = requests.end_ms[:240].reshape(4, 60) / 1000 + 0.001
        arrived_s = (lengths_s.cumsum(axis=1) - lengths_s).ravel()
        requests = replace(requests, arrived_unix_s=arrived_s, end_ms=requests.end_ms[:240])
        columns = {name: column[:240] for name, column in vars(requests).items()}
        return profile(replace(track, traffic=replace(track.traffic, requests=Requests(**columns))))

    result = from_waiting_clients(a).compare(from_waiting_clients(b))
    assert result.measures[-1].loaded_percent == result.measures[-1].slowdown_percent < 5


def test_a_long_recording_gives_the_same_steps_from_an_even_part(monkeypatch):
    track = simulated_track(Server(), 200, 0)
    ranks = profile(replace(track, rank=0), replace(track, rank=1))
    whole = profile(track).report()
    monkeypatch.setattr(thinning, "MOST_STEPS", 8000)
    monkeypatch.setattr(thinning, "LEAST_STEPS", 4000)
    one, other = thinning.thinned(ranks.tracks)
    assert np.array_equal(one.steps.seq, other.steps.seq)
    part = profile(track).report()
    assert 6000 < sum(cell.samples for cell in part.cells) < 10_000 < whole.steps["decode"]
    assert (part.steps, part.latency, part.time_s) == (whole.steps, whole.latency, whole.time_s)
    busiest = max(whole.cells, key=lambda cell: cell.samples)
    alike = [c for c in part.cells if c.batch == busiest.batch]
    assert max(alike, key=lambda c: c.samples).step_ms == pytest.approx(busiest.step_ms, rel=0.02)
    assert "of its steps, spread evenly" in " ".join(part.warnings)


def test_a_long_column_is_narrowed_and_a_constant_one_takes_no_memory(monkeypatch):
    monkeypatch.setattr(growing_column, "NARROW_ROWS", 3)
    varied, times, same = (growing_column.GrowingColumn(exact=e) for e in (False, True, False))
    for piece in ([0.1, 0.1], [], [0.1, 0.2], [np.nan], [7.0]):
        varied.extend(np.array(piece))
        times.extend(np.array(piece))
        same.extend(np.full(len(piece), np.nan))
    expected = np.array([0.1, 0.1, 0.1, 0.2, np.nan, 7])
    np.testing.assert_array_equal(times.values(), expected, strict=True)
    np.testing.assert_array_equal(varied.values(), expected.astype(np.float32), strict=True)
    assert (len(same.values()), same.values().strides) == (6, (0,))


@pytest.mark.parametrize("back", ["19s", "19.2s", "20.418s"], ids=["a slow host", "time", "steps"])
def test_two_halves_of_a_real_recording_do_not_fail_each_other(shared_data, back):
    path = shared_data / "production" / "trace.json.gz"
    first, second = moeprof.load(path, until=back), moeprof.load(path, since=back)
    assert first.compare(second).regressions(5) == second.compare(first).regressions(5) == ()
