"""Recordings in which hooks see into some steps and not others, as with compiled code."""

import pytest

import moeprof
from moeprof.record.clocks import HostClock
from tests.record.helpers import FakeClock

TOLD = {"attention": 2, "router": 1, "experts": 8}


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(moeprof.Recorder, "_choose_clock", lambda self: HostClock(clock))
    return clock


@pytest.fixture
def rec(tmp_path, clock):
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=1) as recorder:
        yield recorder


@pytest.fixture
def run(rec, clock):
    def run(count, hooked=TOLD, times_ms=TOLD, **labels):
        """Steps of one layer, in which only the `hooked` phases have spans."""
        for _ in range(count):
            with rec.step(**{"k": 0, "batch": 1, **labels}), rec.span("other", layer=0):
                for phase, time_ms in times_ms.items():
                    if phase in hooked:
                        with rec.span(phase, layer=0):
                            clock.spend(time_ms)
                    else:
                        clock.spend(time_ms)

    return run


def report_of(rec):
    rec.close()
    return moeprof.load(rec.path).report()


def picked(phases_ms, phases=(*TOLD, "other")):
    return {phase: phases_ms.get(phase, 0) for phase in phases}


@pytest.mark.parametrize("hooked", [(), ("attention",)])
def test_phases_that_a_k_runs_past_are_null_with_a_reason(rec, run, hooked):
    run(10)
    run(10, hooked, k=8)
    report = report_of(rec)
    seen = {phase: TOLD[phase] for phase in hooked}
    expected = {**dict.fromkeys(TOLD), **seen, "other": 11 - sum(seen.values())}
    assert picked(report.cells[1].phases_ms) == pytest.approx(expected)
    assert report.fits[0].per_draft_token_by_phase is None
    assert "at k = 8, batch 1, as when compiled code runs" in report.unmeasured["experts"]
    assert ("attention" in report.unmeasured) == (not hooked)


def test_such_steps_dilute_neither_their_cell_nor_the_totals_nor_the_layers(rec, run):
    run(10)
    run(90, hooked=())
    report = report_of(rec)
    assert picked(report.cells[0].phases_ms) == pytest.approx({**TOLD, "other": 0})
    assert report.phases_ms["experts"] == pytest.approx(800)
    assert report.layers[0].phases_ms == {phase: (time_ms,) for phase, time_ms in TOLD.items()}


def test_prefill_that_no_hook_sees_into_is_named(rec, run):
    run(10)
    run(2, hooked=(), kind="prefill")
    assert "in some prefill steps" in report_of(rec).unmeasured["experts"]


def test_a_router_that_is_fused_at_one_k_is_null_there(rec, run):
    run(10)
    run(10, times_ms={"attention": 2, "experts": 9}, k=2)
    report = report_of(rec)
    assert report.cells[1].phases_ms["router"] is None
    assert report.unmeasured["router"].endswith("in experts or other")


def test_other_phases_are_null_only_where_they_could_be_hidden(rec, run):
    every = {"draft": 1, **TOLD, "collective": 1, "sample": 1}
    run(10, every, every, k=2)
    run(10, every, TOLD, k=1)
    run(10, (), every, k=4)
    run(10, (), TOLD, k=0)
    cells = report_of(rec).cells
    found = {c.k: [*picked(c.phases_ms, ["draft", "collective", "sample"]).values()] for c in cells}
    assert found == {0: [0, None, None], 1: [0, 0, 0], 2: [1, 1, 1], 4: [None, None, None]}


def test_a_phase_that_only_some_compiled_steps_run_is_averaged_over_all(rec, run):
    run(10)
    run(5, ["draft"], {"draft": 1, "rest": 10}, k=4)
    run(5, ["draft"], {"rest": 11}, k=4)
    assert report_of(rec).cells[1].phases_ms["draft"] == pytest.approx(0.5)
