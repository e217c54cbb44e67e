"""On a simulated server, which is then run at the other k to see what it really gives."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from msgspec import structs
from typer.testing import CliRunner

import moeprof
from benchmarks.stepwise_server import World, mean_tpot_ms, policy_of, serve, without_requests
from moeprof.analysis.advice import demand
from moeprof.analysis.advice.schedules import ranges_of, schedule_for
from moeprof.analysis.advice.what_if import _line
from moeprof.api import Profile
from moeprof.cli.app import app
from moeprof.core.errors import MoeprofError
from tests.analysis.helpers import NOTEBOOK_TRACE, SLOW_HOST_TRACE, words

BUSY = World(requests=100, requests_per_s=22, output_tokens=80, max_requests=32)
recorded = cache(serve)


def tpots_ms(advice):
    return {option.k: option.tpot_ms.value for option in advice.options}


def with_track(profile, **changes):
    return Profile((replace(profile.tracks[0], **changes),))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_replay_gives_the_tpot_of_a_server_run_at_another_k(engine):
    world = replace(BUSY, engine=engine, launch_ms=15, stall_ms=300)
    whole = recorded(world, 3)
    for advice in (whole.advise(), without_requests(whole).advise()):
        found = tpots_ms(advice)
        assert advice.replay.replayed_ms == pytest.approx(mean_tpot_ms(whole), rel=0.05)
        for k in (1, 6):
            assert found[k] == pytest.approx(mean_tpot_ms(recorded(world, k)), rel=0.1)


def test_a_cache_that_filled_up_limits_the_replay_too():
    world = replace(BUSY, requests=60, cache_tokens=6000)
    found = tpots_ms(recorded(world, 3).advise())
    assert found[1] == pytest.approx(mean_tpot_ms(serve(world, 1)), rel=0.08)
    assert found[1] < 0.7 * mean_tpot_ms(recorded(BUSY, 1))


def test_requests_that_have_yet_to_end_still_load_the_server():
    (track,) = recorded(BUSY, 3).tracks
    steps, table = track.steps.take(slice(len(track.steps) // 2)), track.traffic.requests
    ended = 1000 * table.arrived_unix_s + table.end_ms < steps.start_ms[-1]
    table = type(table)(*(column[ended] for column in vars(table).values()))
    cut = replace(track, steps=steps, traffic=replace(track.traffic, requests=table))
    (window,) = demand.demands([cut], 1)
    assert len(window.jobs.tokens) == pytest.approx(ended.sum() + steps.batch[-1], abs=2)
    assert steps.batch[-1] > 5


def test_windows_of_a_long_recording_stand_for_all_of_it(monkeypatch):
    whole = recorded(BUSY, 3).advise()
    monkeypatch.setattr(demand, "_LEAST_REQUESTS", 60)
    part = recorded(BUSY, 3).advise()
    assert 50 < part.replay.requests < 85
    assert part.replay.recorded_ms == whole.replay.recorded_ms
    assert tpots_ms(part)[5] == pytest.approx(tpots_ms(whole)[5], rel=0.1)


def test_prefill_steps_of_their_own_do_not_make_a_recording_seem_long(monkeypatch):
    monkeypatch.setattr(demand, "_LEAST_REQUESTS", 120)
    world = replace(BUSY, engine="sglang", launch_ms=15, stall_ms=300)
    (window,) = demand.demands(without_requests(recorded(world, 3)).tracks, 1)
    assert len(window.jobs.tokens) == pytest.approx(100, abs=3)


def test_twice_the_load_is_twice_the_requests():
    twice = replace(BUSY, requests=200, requests_per_s=44)
    found = tpots_ms(recorded(BUSY, 3).advise(load=2))[3]
    assert found == pytest.approx(mean_tpot_ms(recorded(twice, 3)), rel=0.15)
    assert found > 1.2 * mean_tpot_ms(recorded(BUSY, 3))


def test_clients_that_wait_for_their_reply_keep_the_batch_at_every_k():
    advice = recorded(replace(BUSY, requests=60, clients=6), 3).advise()
    assert advice.replay.clients == 6
    assert {option.batch for option in advice.options} == {6}


@pytest.mark.parametrize("seed", [0, 1])
def test_replies_of_one_length_drift_apart_only_where_they_have_drafts(seed):
    world = replace(BUSY, clients=3, requests=60, output_tokens=50, output_spread=0, seed=seed)
    world = replace(world, prompt_ms=0.1, chance=0.3, likeness=2)
    advice = serve(world, 3).advise()
    assert abs(advice.replay.error_percent) < 3
    for k in (0, 1, 5):
        assert tpots_ms(advice)[k] == pytest.approx(mean_tpot_ms(serve(world, k)), rel=0.06)


def test_a_schedule_is_advised_where_it_gains_and_is_then_kept():
    """Alone, a draft token is nearly free. In the rush each one costs."""
    world = replace(BUSY, requests=60, requests_per_s=0.1, rush=2000, max_requests=16, launch_ms=0)
    world = replace(world, chance=0.8, fade=1, pass_ms=0.05, expert_ms=0.01, token_ms=0.3)
    world = replace(world, prompt_ms=0.001)
    advice = serve(world, 3).advise()
    assert advice.schedule[0].k > advice.schedule[-1].k
    after = serve(world, policy_of(advice))
    assert mean_tpot_ms(after) < mean_tpot_ms(serve(world, advice.fixed_k))
    assert "Keep what you have, k = " in words(after.report())


@pytest.mark.parametrize(
    ("best", "penalty", "ks"),
    [([3, 3, 1, 1], 1, [3, 1]), ([3, 3, 1, 1], 0.02, None), ([1, 1, 3, 3], 1, None),
     ([4, 3, 2, 1], 1, [4, 3, 2]), ([4, 1, 2, 2], 1, [4, 2])],
)  # fmt: skip
def test_a_schedule_has_few_ranges_with_falling_k_that_clearly_gain(best, penalty, ks):
    """`best` is the fastest k at batch 1, 2, 3 to 4 and 5 to 8."""
    best = np.repeat(best, [2, 1, 2, 4])
    token_ms = {k: 1 + penalty * (best != k) for k in range(5)}
    joined = np.array([0, 8, 7, 3, 3, 1, 1, 1, 1.0])
    found = schedule_for(token_ms, lambda k, batch: True, joined, 0.03)
    assert ks == (None if found is None else [each.k for each in ranges_of(found)])


@pytest.mark.parametrize(("trace", "served_ms"), [(NOTEBOOK_TRACE, 5.46), (SLOW_HOST_TRACE, 6.28)])
def test_where_k_gains_by_vllms_larger_graphs_the_graphs_are_advised(trace, served_ms):
    """A real server at k = 6 had that mean TPOT under this traffic."""
    advice = moeprof.load(trace).advise()
    assert advice.schedule == ()
    assert advice.larger_graphs.tokens == 512
    assert advice.larger_graphs.gain_percent.value > advice.gain_percent.value
    assert advice.larger_graphs.k_adds_percent < 3
    assert "--max-cudagraph-capture-size 512" in words(advice).partition("change only k")[0]
    assert advice.options[6].tpot_ms.low < served_ms < advice.options[6].tpot_ms.high


def test_the_gain_of_a_real_server_at_k_6_lies_in_its_interval():
    gain_percent = moeprof.load(SLOW_HOST_TRACE).advise().options[6].gain_percent
    assert gain_percent.low < 31 < gain_percent.high


def test_another_engine_is_not_promised_the_gain_of_vllms_graphs():
    advice = moeprof.load(NOTEBOOK_TRACE).advise("sglang")
    assert advice.larger_graphs is None
    assert advice.options[7].gain_percent.value < 0


def test_a_gain_is_no_surer_than_the_tpot_that_it_comes_from():
    advice = recorded(BUSY, 3).advise()
    for option in (each for each in advice.options if not each.measured):
        most = 100 * (advice.baseline_tpot_ms / option.tpot_ms.low - 1)
        assert option.gain_percent.high == pytest.approx(most)


def test_a_recording_with_too_few_samples_is_told_to_go_on():
    (track,) = recorded(BUSY, 3).tracks
    with pytest.raises(MoeprofError, match=r"Too few decode steps were sampled.*for longer"):
        with_track(recorded(BUSY, 3), steps=track.steps.take(~track.steps.split)).advise()


@pytest.mark.parametrize(("drafter", "method"), [("prompt lookup", "ngram"), ("Qwen3", None)])
def test_vllm_is_given_only_a_method_that_it_knows(drafter, method):
    profile = recorded(BUSY, 3)
    setup = structs.replace(profile.tracks[0].setup, engine="transformers", drafter=drafter)
    assert json.loads(with_track(profile, setup=setup).advise().config).get("method") == method


def test_no_k_is_advised_for_a_batch_that_it_would_take_out_of_its_graph():
    world = replace(BUSY, chance=0.9, fade=1, requests_per_s=40, launch_ms=5)
    profile = recorded(world, 3)
    largest = int(profile.tracks[0].steps.batch.max())
    assert profile.advise().fixed_k == 7
    sizes = tuple(range(4, 4 * largest + 1, 4))
    setup = structs.replace(profile.tracks[0].setup, graph_tokens=sizes)
    advice = with_track(profile, setup=setup).advise()
    assert advice.fixed_k < 5 < advice.schedule[0].k
    assert all(e.batch_to * (e.k + 1) <= sizes[-1] for e in advice.schedule[:-1])
    assert "the largest CUDA graph holds" in words(advice)


def test_a_poor_drafter_is_turned_off():
    advice = recorded(replace(BUSY, chance=0.2, pass_ms=2, requests=50), 2).advise()
    assert (advice.fixed_k, advice.config) == (0, "null")
    assert advice.gain_percent.low > 0


def test_the_report_leads_with_the_same_advice():
    advice, report = recorded(BUSY, 2).advise(), recorded(BUSY, 2).report()
    assert report.to_dict()["recommendation"].items() <= advice.to_dict().items()
    assert advice.config in words(report).partition("Latency of")[0]
    assert advice.baseline_tpot_ms == pytest.approx(report.latency.tpot_ms.mean)
    widths = [np.log(o.tpot_ms.high / o.tpot_ms.low) for o in advice.options[2:]]
    assert widths == sorted(widths)


def test_the_report_too_says_that_a_gain_may_be_none():
    assert "The gain is not certain" in words(moeprof.load(NOTEBOOK_TRACE).report())


def test_a_report_says_when_its_tables_and_its_advice_count_k_differently():
    profile = recorded(BUSY, 3)
    steps = profile.tracks[0].steps
    asked_for_more = with_track(profile, steps=replace(steps, configured_k=2 * steps.setting))
    assert "offered 50% of the tokens" in words(asked_for_more.report())
    assert "offered" not in words(profile.report())


def test_a_drafter_that_gives_all_its_tokens_at_once_is_not_asked_for_more():
    profile = recorded(BUSY, 3)
    setup = structs.replace(profile.tracks[0].setup, drafter="dflash")
    assert max(tpots_ms(with_track(profile, setup=setup).advise())) == 3


def test_without_speculation_the_run_to_make_is_named():
    off = serve(replace(BUSY, requests=10), 0)
    with pytest.raises(MoeprofError, match="Record a minute with one at k = 3"):
        off.advise()
    assert off.report().recommendation is None


def test_requests_that_the_steps_cannot_explain_get_no_advice():
    traffic = recorded(BUSY, 3).tracks[0].traffic
    table = replace(traffic.requests, output_tokens=traffic.requests.output_tokens / 2)
    with pytest.raises(MoeprofError, match="no model of this server"):
        with_track(recorded(BUSY, 3), traffic=replace(traffic, requests=table)).advise()


def test_a_real_recording_of_format_1_gives_what_its_clients_saw(shared_data):
    trace = str(shared_data / "production/trace.json.gz")
    found = json.loads(CliRunner().invoke(app, ["advise", trace, "--format", "json"]).stdout)
    tpot_ms = {option["k"]: option["tpot_ms"]["value"] for option in found["options"]}
    assert found["replay"]["replayed_ms"] == pytest.approx(4.59, rel=0.05)
    assert tpot_ms[1] == pytest.approx(6.34, rel=0.15)
    assert found["fixed_k"] >= 5
    assert json.loads(found["config"])["method"] == "eagle3"


def test_prompts_without_a_fixed_cost_never_get_a_negative_one():
    tokens = np.arange(1.0, 8)
    assert min(_line(tokens, scale * tokens**2)[0] for scale in np.linspace(0.1, 1, 200)) == 0
