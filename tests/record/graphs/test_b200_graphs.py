"""Twins of graphs as B200s have them, on a simulated device."""

import gzip
import json
import sys
from types import SimpleNamespace as Space

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moeprof
from moeprof.core.phases import PHASE_INDEX
from moeprof.engines.vllm.micro_batches import follow_micro_batches
from moeprof.record.graphs import splice
from moeprof.record.hooks.methods import Hooks
from moeprof.record.step import Step
from tests.engines.test_b200_paths import Turns, run_in_halves
from tests.record.graphs import b200_graphs as b200
from tests.record.graphs.test_twins import capture, device, phases_of, python  # noqa: F401
from tests.record.helpers import collect, track_of

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def rec(tmp_path, request):
    gpu = request.getfixturevalue("device")
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=1) as recorder:
        recorder.gpu = gpu
        yield recorder


def replay(rec, work):
    graph = capture(work)
    graph.replay()
    for _ in range(2):  # a twin's first launch gives no phases
        with rec.step(k=0, batch=1), rec.span("forward"):
            graph.replay()
    collect(rec)


@pytest.mark.parametrize(
    ("moe", "hooks"),
    [
        (b200.vllm_moe, {}),
        (b200.vllm_moe, {"unfused": (1, 29, 57)}),
        (b200.sglang_moe, {"attention_hooked": range(61), "unfused": (60,)}),
        (b200.sglang_moe, {"attention_hooked": (0,)}),
    ],
    ids=["vLLM", "vLLM with EAGLE3", "SGLang", "SGLang, one attention hooked"],
)
def test_hooks_and_names_complete_each_other_in_every_layer(rec, moe, hooks):
    replay(rec, lambda: b200.Kimi(rec, rec.gpu, **hooks).run(moe))
    expected = {phase: count * b200.KERNEL_MS for phase, count in b200.EXPECTED.items()}
    assert phases_of(rec, *expected) == pytest.approx(expected)
    track = track_of(rec)
    assert len(track.collectives.seq) == 123
    assert (track.layers_ms[0][:, PHASE_INDEX["attention"]] > 0).sum() == 61
    assert track.attribution_ms["unattributed"] == 0


@pytest.mark.parametrize(("moe", "beside"), [(b200.vllm_moe, 5), (b200.sglang_moe, 4)])
def test_a_shared_expert_on_a_side_stream_is_other_for_as_long_as_it_is_waited_for(
    rec, moe, beside
):
    replay(rec, lambda: b200.Kimi(rec, rec.gpu, shared_ms=0.1).run(moe))
    waits_ms = 60 * (0.3 - beside * b200.KERNEL_MS)
    rest_ms = (4 + 60 * (moe is b200.vllm_moe)) * b200.KERNEL_MS
    expected = {"router": 1.2, "experts": 1.8, "other": waits_ms + rest_ms}
    # The stamps on the main stream delay it, and so shorten the waits.
    assert phases_of(rec, *expected) == pytest.approx(expected, rel=0.02)


def test_an_exchange_on_a_side_stream_gets_the_time_that_work_does_not_hide(rec):
    def work():
        for exchange_ms in (0.5, 3):
            fork = gpu.tips
            gpu.kernel("void deep_ep::internode_ll::dispatch<8>()", exchange_ms)
            side, gpu.tips = gpu.tips, fork
            gpu.kernel("flash_fwd_kernel", 1)
            gpu.tips |= side
            gpu.kernel("fused_moe_kernel", 4)

    gpu = rec.gpu
    replay(rec, work)
    expected = {"attention": 2, "dispatch": 2, "experts": 8}
    assert phases_of(rec, *expected) == pytest.approx(expected, abs=0.003)


def test_a_barrier_in_a_hooked_exchange_is_a_call_of_its_own(rec):
    def work():
        with rec.span("dispatch", layer=0, group="0-3"):
            rec.gpu.kernel("void deep_ep::intranode::notify_dispatch<4>()", 2)
            rec.gpu.kernel("void deep_ep::intranode::dispatch<4>()", 1)

    replay(rec, work)
    assert phases_of(rec, "dispatch") == {"dispatch": 3}
    calls = track_of(rec).collectives
    assert [calls.groups[group] for group in calls.group] == ["0-3 (barrier)", "0-3"]
    assert calls.duration_ms == pytest.approx([2, 1])


def test_time_in_forward_that_nothing_placed_is_unattributed(rec):
    def work():
        with rec.span("experts", layer=0):
            rec.gpu.kernel("fused_moe_kernel", 3)
        rec.gpu.kernel("a kernel of the user's own", 1)

    replay(rec, work)
    rec.close()
    assert moeprof.load(rec.path).report().attribution_percent == pytest.approx(
        {"spans": 75, "unattributed": 25}
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sglang_qwen3-30b-a3b_b300_decode.trace", {"router": 0.406, "experts": 3.281}),
        ("vllm_moe_b200_tp8_eager_prefill", {"collective": 2.12 + 0.022}),  # and an all-gather
    ],
)
def test_a_real_traces_kernels_keep_their_overlap_and_their_phases(
    rec, shared_data, name, expected
):
    """A kernel that began before the last had ended was launched over a programmatic edge."""
    trace = json.loads(gzip.decompress((shared_data / "traces" / f"{name}.json.gz").read_bytes()))
    work = [e for e in trace["traceEvents"] if e.get("cat") in ("kernel", "gpu_memcpy")]

    def launch():
        busy_until_us = 0
        for event in sorted(work, key=lambda event: event["ts"]):
            overlap_us = min(max(busy_until_us - event["ts"], 0), event["dur"])
            rec.gpu.kernel(event["name"], (event["dur"] - overlap_us) / 1000, overlap_us / 1000)
            busy_until_us = max(busy_until_us, event["ts"] + event["dur"])

    replay(rec, launch)
    assert phases_of(rec, *expected) == pytest.approx(expected, abs=0.006)


@given(data=st.data())
def test_no_kernel_is_launched_earlier_than_its_own_edges_allow(data):
    pairs = [(source, target) for source in (0, 1) for target in (2, 3, 4)]
    any_kind = st.sampled_from([splice.PLAIN, (1, 1), splice.ONCE_STARTED, (2, 0)])
    kinds = {pair: data.draw(any_kind) for pair in pairs}
    frontier = frozenset(data.draw(st.sets(st.sampled_from([0, 1]), min_size=1)))
    plan = splice.plan(splice.Topology(range(5), pairs), [frontier])
    into, out_of = plan.kinds_round(frontier, kinds)
    assert out_of.keys() == {2, 3, 4}
    for target, kind in out_of.items():
        assert kind == splice.PLAIN or into == {node: kinds[node, target] for node in frontier}


def test_a_capture_notes_the_spans_of_micro_batches_on_their_own_threads(rec, monkeypatch):
    def half(hand_over):
        with rec.span("experts", layer=0):
            with rec.span("dispatch"):
                rec.gpu.kernel("send", 1)
                hand_over()
                rec.gpu.kernel("receive", 2)
            rec.gpu.kernel("work", 10)

    monkeypatch.setitem(sys.modules, "vllm.v1.worker.ubatching", Space(UBatchContext=Turns))
    follow_micro_batches(Hooks(rec, "vLLM"))
    replay(rec, lambda: run_in_halves(half))
    assert phases_of(rec, "dispatch", "experts") == {"dispatch": 6, "experts": 20}


def test_the_gpu_is_idle_while_an_engine_is_late_with_its_graph(rec, request):
    spend = request.getfixturevalue("python")

    def work():
        with rec.span("experts", layer=0):
            rec.gpu.kernel("fused_moe_kernel", 4)

    graph = capture(work)
    graph.replay()
    for _ in range(5):
        with Step(rec.tracker, 0, 1, None, "decode", None, None, from_engine=True):
            with rec.span("forward"):
                spend(6)
                graph.replay()
            spend(0.5)
    spend(10_000)
    found = phases_of(rec, "experts", "other", "idle")
    assert found == pytest.approx({"experts": 4, "other": 0, "idle": 2.5}, abs=0.02)
