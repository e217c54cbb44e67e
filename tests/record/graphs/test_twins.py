"""Twins on a simulated device. test_twins_on_a_gpu.py has the real one."""

import gc
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

import moeprof
from moeprof.record.clocks import HostClock
from moeprof.record.collector import Collector
from moeprof.record.fuses import Fuse
from moeprof.record.graphs import ptx as kernels
from moeprof.record.graphs import splice, store, watcher
from moeprof.record.graphs.demangle import demangle
from moeprof.record.graphs.handles import harmless_handles
from moeprof.record.graphs.randomness import Randomness
from tests.record.graphs.fake_device import FakeDevice, Generator, Ids
from tests.record.helpers import (
    collect,
    phase_ms,
    split_rows,
    step_records,
    track_of,
    warnings_of,
    with_a_device,
)

STAMP_MS = 0.001


@pytest.fixture
def device(monkeypatch):
    device = FakeDevice()
    clock = HostClock(lambda: device.now_ns)
    clock.name, clock.device = "cuda", 0
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", device.graph_class())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "default_generators", (device.generator,))
    monkeypatch.setattr(watcher, "open_driver", lambda index: device)
    monkeypatch.setattr(moeprof.Recorder, "_choose_clock", lambda self: clock)
    return device


@pytest.fixture
def rec(tmp_path, device):
    with moeprof.Recorder(tmp_path / "trace.json") as recorder:
        yield recorder


def capture(work):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    work()
    graph.capture_end()
    return graph


def capture_spans(rec, device, **durations_ms):
    def work():
        for phase, duration_ms in durations_ms.items():
            with rec.span(phase):
                device.kernel(phase, duration_ms)

    return capture(work)


def run_steps(rec, *graphs, count=40):
    for _ in range(count):
        with rec.step(k=0, batch=1):
            for graph in graphs:
                graph.replay()


def phases_of(rec, *phases):
    rec.close()
    return {phase: round(phase_ms(track_of(rec).steps, phase), 5) for phase in phases}


def test_phases_are_free_of_the_stamps_cost_and_step_times_of_the_twin(rec, device):
    graph = capture_spans(rec, device, attention=0.3, router=0.02, experts=0.5)
    run_steps(rec, graph, graph)
    assert phases_of(rec, "attention", "router", "experts", "other") == {
        "attention": 0.6,
        "router": 0.04,
        "experts": 1.0,
        "other": 0,
    }
    steps = track_of(rec).steps
    assert steps.step_ms[~steps.untimed] == pytest.approx([1.64] * 39)
    assert steps.sampled[split_rows(steps)].all()
    assert 24 <= device.twin_launches < 50
    assert device.ran == ["attention", "router", "experts"] * 80


def test_overlap_on_forked_streams_is_charged_to_the_first(rec, device):
    def work():
        with rec.span("attention"):
            device.kernel("a", 1)
        fork = device.tips
        with rec.span("experts"):
            device.kernel("long", 5)
        side, device.tips = device.tips, fork
        device.kernel("late", 1)
        with rec.span("collective"):
            device.kernel("longer", 7)
        device.tips |= side
        with rec.span("sample"):
            device.kernel("s", 2)

    run_steps(rec, capture(work))
    expected = {"attention": 1, "experts": 5, "collective": 3, "sample": 2}
    assert phases_of(rec, *expected) == pytest.approx(expected, abs=3 * STAMP_MS)


def test_a_span_may_run_across_two_graphs(rec, device):
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    first.capture_begin()
    with rec.span("attention"):
        device.kernel("qkv", 1)
        first.capture_end()
        second.capture_begin()
        device.kernel("out", 2)
    device.kernel("norm", 4)
    second.capture_end()
    run_steps(rec, first, second)
    assert phases_of(rec, "attention", "other") == {"attention": 3, "other": 4}


@pytest.mark.parametrize("broken_in_the_span", [True, False])
def test_eager_code_at_a_break_belongs_to_the_span_that_was_broken(rec, device, broken_in_the_span):
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    first.capture_begin()
    span = rec.span("attention", layer=0).begin()
    device.kernel("qkv", 1)
    if not broken_in_the_span:
        span.end()
    first.capture_end()
    second.capture_begin()
    if not broken_in_the_span:
        span = rec.span("attention", layer=0).begin()
    device.kernel("out", 2)
    span.end()
    second.capture_end()
    for _ in range(40):
        with rec.step(k=0, batch=1), rec.span("forward"):
            first.replay()
            device.now_ns += 4_000_000
            with rec.span("collective"):
                device.now_ns += 8_000_000
            second.replay()
            device.now_ns += 16_000_000
    attention_ms, other_ms = (7, 16) if broken_in_the_span else (3, 20)
    expected = {"attention": attention_ms, "collective": 8, "other": other_ms}
    assert phases_of(rec, *expected) == expected


def test_the_drafters_graph_needs_no_twin(rec, device):
    graph = capture_spans(rec, device, attention=1, experts=2)
    for _ in range(10):
        with rec.step(k=1), rec.span("draft"):
            graph.replay()
    assert phases_of(rec, "draft") == {"draft": 3}
    assert device.twin_launches == 0


@pytest.mark.parametrize("hooked", [(), ("experts",)])
def test_kernel_names_give_the_phases_that_no_hook_did(rec, device, hooked):
    layer = [
        ("other", "vllm::rms_norm_kernel", 0.1),
        ("attention", "flash::flash_fwd_kernel", 1),
        ("other", "vllm::rms_norm_kernel", 0.1),
        ("router", "vllm::moe::topkGatingSoftmax", 2),
        ("experts", "fused_moe_kernel", 4),
    ]

    def work():
        with rec.span("forward"):
            for phase, name, duration_ms in layer * 3:
                with rec.span(phase if phase in hooked else "unnamed", layer=0):
                    device.kernel(name, duration_ms)

    run_steps(rec, capture(work))
    expected = {"attention": 3, "router": 6, "experts": 12}
    assert phases_of(rec, *expected) == expected
    assert track_of(rec).named_phases - {"other"} == expected.keys() - set(hooked)


def twin_mb(count, bytes_per_node=store.DEVICE_BYTES_PER_NODE):
    """What this many twins take, of graphs with one kernel in one span."""
    return (count + 0.5) * 10 * bytes_per_node / 2**20


def test_a_graph_with_no_twin_gets_one_once_used_and_gives_no_phases_till_then(tmp_path, device):
    with moeprof.Recorder(tmp_path / "t.json", twin_memory_mb=twin_mb(4)) as rec:
        graphs = [capture_spans(rec, device, experts=1) for _ in range(10)]
        with rec._collector.device_lock:
            run_steps(rec, graphs[0], count=20)
        collect(rec)
        run_steps(rec, graphs[0])
        assert len(device.executables) == 4
    split = split_rows(track_of(rec).steps)
    assert (split[:20].sum(), split[20:].sum() >= 10) == (0, True)


@pytest.mark.parametrize(
    ("kind", "ahead", "at_once"),
    [
        ("decode", [True], True),
        ("decode", [False] * 3, False),
        ("decode", [False, True], True),
        ("decode", [False] * 70, True),
        ("mixed", [False], True),
    ],
)
def test_a_decode_steps_twin_waits_for_a_host_that_fell_behind_but_only_for_a_round(
    tmp_path, monkeypatch, device, kind, ahead, at_once
):
    with moeprof.Recorder(tmp_path / "t.json", twin_memory_mb=twin_mb(1), sample_every=1) as rec:
        clock = with_a_device(rec._choose_clock())
        graph, _last = (capture_spans(rec, device, experts=ms) for ms in (1, 2))
        clock.ahead = True
        run_steps(rec, count=1)
        wake = mock.Mock(wraps=rec.tracker.wake.set)
        monkeypatch.setattr(rec.tracker.wake, "set", wake)
        with rec._collector.held_off():
            for clock.ahead in ahead:
                with rec.step(k=0, batch=1, kind=kind):
                    if not (clock.ahead and len(ahead) > 1):  # any later step will do
                        graph.replay()
        assert wake.called == at_once
        collect(rec)
        assert rec._graphs._graphs[id(graph)].executable is not None


def test_a_twins_first_launch_stays_out_of_the_figures(tmp_path, device):
    def launch(executable, launch=device.launch):
        device.now_ns += 3_000_000 * (device.twin_launches == 0)  # the upload
        launch(executable)

    device.launch = launch
    with moeprof.Recorder(tmp_path / "t.json", sample_every=1) as rec:
        graph = capture_spans(rec, device, experts=1)
        graph.replay()
        run_steps(rec, graph, count=3)
    first, *later = step_records(rec.path)
    assert (first.phases_ms, first.untimed) == (None, True)
    assert [step.step_ms for step in later] == pytest.approx([1, 1])


def test_a_new_graph_in_an_old_shape_is_sampled(tmp_path, device):
    with moeprof.Recorder(tmp_path / "trace.json", overhead_percent=1e-6) as rec:
        old, new = capture_spans(rec, device, experts=1), capture_spans(rec, device, router=1)
        run_steps(rec, old, count=100)
        run_steps(rec, new, count=30)
    assert split_rows(track_of(rec).steps)[100:].sum() >= 3


def test_a_twin_gives_way_once_it_has_given_phases(tmp_path, device):
    with moeprof.Recorder(tmp_path / "t.json", twin_memory_mb=twin_mb(1), sample_every=1) as rec:
        graphs = capture_spans(rec, device, experts=1), capture_spans(rec, device, router=2)
        for graph in graphs * 6:
            run_steps(rec, graph, count=1)
            collect(rec)
            assert len(device.executables) == 1
    assert {p for step in step_records(rec.path) for p in step.phases_ms or ()} > {
        "experts",
        "router",
    }
    assert warnings_of(rec) == ""


@pytest.mark.parametrize(("can_update", "updates"), [(True, 1), (False, 0)])
def test_a_twin_takes_over_the_executable_of_one_like_it(tmp_path, device, can_update, updates):
    if not can_update:
        device.update = lambda executable, graph: False
    with moeprof.Recorder(tmp_path / "t.json", twin_memory_mb=twin_mb(1), sample_every=1) as rec:
        graph, _last = (capture_spans(rec, device, experts=ms) for ms in (1, 2))
        device.updates = 0
        for _ in range(4):
            run_steps(rec, graph, count=1)
            collect(rec)
        assert (device.updates, len(device.executables)) == (updates, 1)
    assert step_records(rec.path)[-1].phases_ms["experts"] == pytest.approx(1)


@pytest.mark.parametrize(("overlap_ms", "updates"), [(0, 1), (0.01, 0)])
def test_no_twin_takes_over_an_executable_with_other_kinds_of_edges(
    tmp_path, device, overlap_ms, updates
):
    def work(overlap_ms):
        with rec.span("experts"):
            device.kernel("first", 1)
            device.kernel("second", 1, overlap_ms)

    with moeprof.Recorder(tmp_path / "t.json", twin_memory_mb=twin_mb(1.5), sample_every=1) as rec:
        graph, _last = capture(lambda: work(0)), capture(lambda: work(overlap_ms))
        device.updates = 0
        for _ in range(4):
            run_steps(rec, graph, count=1)
            collect(rec)
        assert (device.updates, len(device.executables)) == (updates, 1)


def test_a_twin_that_was_asked_for_and_never_used_soon_gives_way(tmp_path, device):
    with moeprof.Recorder(tmp_path / "t.json", twin_memory_mb=twin_mb(1), sample_every=1) as rec:
        rare, usual, _last = (capture_spans(rec, device, experts=ms) for ms in (1, 2, 3))
        for graph in [rare, *[usual] * (store.GRACE_STEPS + 3)]:
            run_steps(rec, graph, count=1)
            collect(rec)
    assert step_records(rec.path)[-1].phases_ms["experts"] == pytest.approx(2)


def test_a_step_whose_twins_cannot_all_fit_says_so(tmp_path, device):
    with moeprof.Recorder(tmp_path / "t.json", twin_memory_mb=twin_mb(1), sample_every=1) as rec:
        graphs = [capture_spans(rec, device, experts=1) for _ in range(2)]
        for _ in range(4):
            run_steps(rec, *graphs, count=1)
            collect(rec)
    assert "twin_memory_mb" in warnings_of(rec)


def test_past_the_hosts_memory_the_last_graphs_are_kept_and_the_first_thinned(tmp_path, device):
    memory_mb = (
        twin_mb(20, store.CLONE_BYTES_PER_NODE) + 10 * store.LAUNCHABLE_BYTES_PER_NODE / 2**20
    )
    with moeprof.Recorder(tmp_path / "t.json", graph_memory_mb=memory_mb) as rec:
        graphs = [capture_spans(rec, device, experts=1) for _ in range(60)]
        kept = [n for n, graph in enumerate(graphs) if not rec._graphs._graphs[id(graph)].refusal]
        assert (len(device.graphs), len(device.executables)) == (20, 1)
        run_steps(rec, graphs[min({*range(60)} - {*kept})])
    assert (kept[0], kept[-6:], np.diff(kept).max() <= 16) == (0, [*range(54, 60)], True)
    assert "graph_memory_mb" in warnings_of(rec)


def test_a_nearly_full_device_gets_no_twin_until_it_has_room(rec, device):
    device.free_memory_bytes = 100 << 20
    graph = capture_spans(rec, device, experts=1)
    run_steps(rec, graph, count=6)
    collect(rec)
    assert (len(device.ran), device.executables) == (6, {})
    device.free_memory_bytes = 1 << 30
    for _ in range(3):
        run_steps(rec, graph, count=5)
        collect(rec)
    assert device.twin_launches
    assert "nearly full" in warnings_of(rec)


@pytest.mark.parametrize("communicates", [False, True])
def test_of_a_pass_in_pieces_a_few_layers_get_twins_and_stand_for_the_rest(
    rec, device, communicates
):
    def piece(layer):
        with rec.span("experts", layer=layer):
            device.kernel("gemm", 3)
        with rec.span("collective" if communicates else "other"):
            device.kernel("after", 1)

    rec.tracker.hooks.take_turns(range(40), 0)
    pieces = [capture(lambda layer=layer: piece(layer)) for layer in range(40)]
    assert len(device.graphs) == 5
    for _ in range(20):
        with rec.step(k=0, batch=1), rec.span("forward"):
            for layer, graph in enumerate(pieces):
                with rec.span("attention", layer=layer):
                    device.now_ns += 2_000_000
                graph.replay()
        collect(rec)
    expected = {"attention": 80, "experts": 120, "collective" if communicates else "other": 40}
    assert phases_of(rec, *expected) == expected
    assert track_of(rec).collectives is None  # a part of them would pass for all


def test_freeing_a_graph_or_closing_frees_its_twin_and_the_patches(tmp_path, device):
    methods = dict(vars(torch.cuda.CUDAGraph))
    with moeprof.Recorder(tmp_path / "trace.json") as rec:
        graphs = [capture_spans(rec, device, experts=1) for _ in range(3)]
        graphs.pop()
        gc.collect()
        graphs[0].reset()
        collect(rec)
        assert (len(device.graphs), len(device.executables)) == (1, 1)
    assert (device.graphs, device.executables) == ({}, {})
    assert dict(vars(torch.cuda.CUDAGraph)) == methods


@pytest.mark.parametrize(
    "call", ["frontier", "clone_capture", "remove_edge", "instantiate", "launch", "copy_to_host"]
)
def test_whichever_driver_call_fails_the_graph_runs_once_a_step(rec, device, monkeypatch, call):
    def fail(*arguments):
        raise RuntimeError("driver says no")

    monkeypatch.setattr(device, call, fail)
    run_steps(rec, capture_spans(rec, device, router=1, experts=2))
    rec.close()
    steps = track_of(rec).steps
    assert device.ran == ["router", "experts"] * 40
    assert np.median(steps.step_ms) == 3
    assert not split_rows(steps).any()
    assert "driver says no" in warnings_of(rec)


def test_a_graph_without_a_twin_leaves_its_phases_unknown_not_zero(tmp_path, device):
    early = capture(lambda: device.kernel("early", 5))
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=1) as rec:
        late = capture_spans(rec, device, experts=1)
        for k, graph in ((0, late), (0, late), (4, early)):
            with rec.step(k=k), rec.span("forward"):
                graph.replay()
    steps = track_of(rec).steps
    assert np.isnan(phase_ms(steps.take(steps.k == 4), "experts"))
    assert phase_ms(steps.take(steps.k == 4), "other") == 5
    assert "captured before" in warnings_of(rec)


def test_a_phase_that_is_partly_in_a_graph_without_a_twin_is_unknown(tmp_path, device):
    early = capture(lambda: device.kernel("experts too", 5))
    with moeprof.Recorder(tmp_path / "trace.json") as rec:
        run_steps(rec, early, capture_spans(rec, device, experts=1, sample=2))
    found = phases_of(rec, "experts", "other", "sample")
    np.testing.assert_equal(found, {"experts": np.nan, "other": 6, "sample": 2})


def test_a_generator_that_fails_costs_the_twin_and_no_replay(rec, device):
    graph = capture_spans(rec, device, experts=1)
    device.generator.get_offset = lambda: 1 / 0
    run_steps(rec, graph)
    assert (len(device.ran), device.twin_launches) == (40, 0)


def test_layers_are_not_numbered_by_names_across_several_graphs(rec, device):
    names = ("flash::flash_fwd_kernel", "vllm::moe::topkGatingSoftmax", "fused_moe_kernel")
    graph = capture(lambda: [device.kernel(name, 1) for name in names * 2])
    run_steps(rec, graph, graph)
    assert phases_of(rec, "experts") == {"experts": 4}
    assert track_of(rec).layers_ms == {}


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_graph_that_draws_gives_the_same_sequence(rec, device, own_generator):
    def work():
        with rec.span("sample"):
            device.kernel("softmax", 1)
            device.draw(Generator() if own_generator else device.generator)

    run_steps(rec, capture(work))
    rec.close()
    assert device.drawn == [(-5, 4 * number) for number in range(40)]
    assert (device.twin_launches == 0) == own_generator
    assert ("generator of its own" in warnings_of(rec)) == own_generator


@pytest.mark.parametrize("all_at_the_end", [False, True])
def test_each_layers_experts_are_counted_at_no_cost_to_the_phases(rec, device, all_at_the_end):
    choices = [torch.tensor(ids).as_subclass(Ids) for ids in ([1, 1, 1, 2], [3, 4, 5], [6, 6])]

    def work():
        for layer, ids in enumerate(choices):
            with rec.span("router"):
                device.kernel("gate", 0.01)
            if not all_at_the_end:
                rec.routed(ids, layer)
            with rec.span("experts"):
                device.kernel("gemm", 0.1)
        for layer, ids in enumerate(choices * all_at_the_end):
            rec.routed(ids, layer)

    counted = set()
    rec.on_step(lambda step: step.experts and counted.add(tuple(map(astuple, step.experts))))
    run_steps(rec, capture(work))
    found = phases_of(rec, "router", "experts", "other")
    assert found == {"router": 0.03, "experts": 0.3, "other": 0}
    steps = track_of(rec).steps
    assert steps.step_ms[~steps.untimed] == pytest.approx([0.33] * 39)
    assert counted == {((0, 2, 3, 4), (1, 3, 1, 3), (2, 1, 2, 2))}


@pytest.mark.parametrize("full", [None, "device_ids", "host_ids"])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int64])
def test_a_twin_copies_ids_where_there_is_room_and_has_phases_without(rec, device, dtype, full):
    ids = torch.tensor([[9, 0, 9, 1], [9, 1, 9, 2], [9, -1, 9, -1]], dtype=dtype)[:, 1::2]
    arenas = {name: getattr(device, name) for name in ("device_ids", "host_ids")}
    if full:
        arenas.pop(full).take(1 << 20)

    def work():
        for layer in range(2):
            rec.routed(ids[layer:].as_subclass(Ids), layer)
            with rec.span("experts", layer=layer):
                device.kernel("gemm", 1 + layer)

    run_steps(rec, graph := capture(work))
    assert phases_of(rec, "experts") == {"experts": 3}
    loads = track_of(rec).expert_loads
    if full:
        assert loads is None
    else:
        assert loads.tokens.tolist() == [[1, 2, 1], [0, 1, 1]] * (len(loads) // 2)
        assert loads.experts_ms == pytest.approx(1 + loads.layer)
    del graph
    assert all(arena.take(1 << 20) for arena in arenas.values())  # all was given back


@pytest.mark.parametrize(("fills", "increment"), [(True, 8), (False, 8), (True, 0)])
def test_a_twin_draws_as_replay_would_or_is_refused(fills, increment):
    """With no increment, the fills are for a generator other than the default one."""
    generator, seed, offset = Generator(), torch.zeros(1).long(), torch.zeros(1).long()

    def replay():
        if fills:
            seed.fill_(-5)
            offset.fill_(generator.offset)
        generator.offset += increment

    randomness = Randomness(generator)
    randomness.observe(replay, Fuse("the test"))
    assert randomness.repeatable == bool(fills and increment)
    if randomness.repeatable:
        seed.zero_()
        randomness.prepare()
        randomness.advance()
        assert (seed.item(), offset.item(), generator.offset) == (-5, 8, 16)


def reachable(edges, nodes):
    reach = {(a, b) for a, b in edges}
    for middle in {node for edge in edges for node in edge}:
        into = [a for a, b in reach if b == middle]
        reach |= {(a, b) for m, b in reach if m == middle for a in into}
    return {(a, b) for a, b in reach if a in nodes and b in nodes}


@given(data=st.data())
def test_stamps_never_change_which_node_waits_for_which(data):
    nodes = range(7)
    pairs = [(a, b) for a in nodes for b in nodes if a < b]
    edges = data.draw(st.sets(st.sampled_from(pairs)))
    frontiers = data.draw(st.sets(st.frozensets(st.sampled_from(nodes), max_size=3)))
    plan = splice.plan(splice.Topology(nodes, edges), frontiers)
    assert plan.removed <= edges
    spliced = edges - plan.removed
    for frontier, followers in plan.followers.items():
        spliced |= {(node, frontier) for node in frontier}
        spliced |= {(frontier, node) for node in followers}
    assert reachable(spliced, nodes) == reachable(edges, nodes)


def test_a_graph_launched_by_its_raw_handle_leaves_phases_unknown_and_not_zero(rec, device):
    graph = capture_spans(rec, device, attention=1, experts=2)
    handle = graph.raw_cuda_graph_exec()
    graph.replay()  # a warm-up
    for _ in range(40):
        with rec.step(k=0, batch=1), rec.span("forward"):
            device.run(*handle)
            with rec.span("attention"):  # the part that runs between graphs
                device.now_ns += 1_000_000
    rec.close()
    (cell,) = moeprof.load(rec.path).report().to_dict()["cells"]
    assert (cell["phases_ms"]["attention"], cell["phases_ms"]["experts"]) == (None, None)
    assert "raw handle" in track_of(rec).unmeasured["experts"]


def test_a_raw_handle_costs_no_other_graph_its_phases(rec, device):
    taken, kept = (capture_spans(rec, device, experts=ms) for ms in (1, 2))
    taken.raw_cuda_graph_exec()
    with harmless_handles():
        kept.raw_cuda_graph_exec()
    run_steps(rec, kept)
    rec.close()
    assert warnings_of(rec) == ""
    assert phase_ms(track_of(rec).steps, "experts") == pytest.approx(2, abs=STAMP_MS)


def test_the_device_is_asked_nothing_while_another_thread_captures(rec, device):
    asked = []
    with rec.step(k=0, batch=1), rec.span("forward"):
        with rec.span("experts", layer=0):
            assert rec.listening
            clock, graph = rec.tracker.clock, torch.cuda.CUDAGraph()
            other = ThreadPoolExecutor(1)
            other.submit(graph.capture_begin).result()
            clock.ready = lambda mark: asked.append(mark) or True
        del clock.ready
        other.submit(graph.capture_end).result()
    other.shutdown()
    assert asked == []


def test_a_step_that_another_threads_capture_fell_in_gives_no_phases(tmp_path, device):
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=1) as rec:
        graph, new = capture_spans(rec, device, experts=8), torch.cuda.CUDAGraph()
        graph.replay()
        with rec.step(k=0, batch=1), rec.span("forward"), ThreadPoolExecutor(1) as other:
            other.submit(new.capture_begin).result()
            graph.replay()
            other.submit(new.capture_end).result()
        run_steps(rec, graph, count=2)  # the twin's first launch gives no phases either
    assert split_rows(track_of(rec).steps).tolist() == [False, False, True]


@pytest.mark.timeout(30)
@pytest.mark.parametrize("inside", ["launch", "add_edge"])
def test_a_signal_handler_may_close_the_recorder_at_any_point(rec, device, monkeypatch, inside):
    graph = capture_spans(rec, device, experts=1)
    run_steps(rec, graph, count=5)
    call = getattr(device, inside)
    monkeypatch.setattr(device, inside, lambda *given: (rec.close(), call(*given))[1])
    if inside == "add_edge":
        capture_spans(rec, device, experts=2)
    run_steps(rec, graph, count=20)
    rec._collector._thread.join()
    assert device.ran == ["experts"] * 25
    assert 5 <= len(track_of(rec).steps) < 25


@pytest.fixture
def python(device):
    """Gives the host a time of its own, which `python(duration_ms)` spends."""
    host, clock = SimpleNamespace(now_ns=0), moeprof.Recorder._choose_clock(None)
    clock.host_ms = lambda: host.now_ns / 1e6
    clock.ready = lambda mark: mark <= host.now_ns

    def spend(duration_ms):
        host.now_ns += round(duration_ms * 1e6)
        device.now_ns = max(device.now_ns, host.now_ns)

    return spend


def test_a_host_that_is_late_with_one_graph_is_told_by_the_late_launch(tmp_path, device, python):
    def slowly(launch):
        def call(*arguments):
            python(0.1)
            launch(*arguments)
            python(0.6)

        return call

    with moeprof.Recorder(tmp_path / "trace.json", sample_every=5) as rec:
        graph = capture_spans(rec, device, experts=4)
        device.run = slowly(device.run)
        for _ in range(100):
            with rec.step(k=3, batch=1), rec.span("forward"):
                python(5.3 if rec.listening else 4.8)
                graph.replay()
        python(10_000)
    report = moeprof.load(rec.path).report()
    assert [finding.kind for finding in report.findings if "host" in finding.kind] == ["host_paced"]
    assert report.cells[0].phases_ms["experts"] == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize(("graph_ms", "host_bound"), [(0.4, True), (5, False)])
def test_a_slow_host_is_told_and_what_sampling_costs_it_spares_the_kernels(
    tmp_path, device, python, graph_ms, host_bound
):
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=5) as rec:
        drafter, target = (capture_spans(rec, device, experts=graph_ms) for _ in range(2))
        for _ in range(100):
            with rec.step(k=3, batch=1):
                for name, graph in [("draft", drafter)] * 3 + [("forward", target)]:
                    with rec.span(name):
                        python(1.5 if rec.listening else 1)
                        graph.replay()
                    python(0.01)
        python(10_000)
    report = moeprof.load(rec.path).report()
    assert ("host_bound" in [finding.kind for finding in report.findings]) == host_bound
    assert report.cells[0].phases_ms["experts"] == pytest.approx(graph_ms, rel=0.02)


def test_kernel_symbols_read_as_a_profiler_prints_them():
    assert (
        demangle(b"_ZN4vllm15rms_norm_kernelIfEEvPT_")
        == "void vllm::rms_norm_kernel<float>(float*)"
    )
    assert demangle(b"fused_moe_kernel") == "fused_moe_kernel"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_the_stamp_kernels_assemble(tmp_path, architecture):
    from_pip = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    ptxas = next(from_pip, None) or shutil.which("ptxas") or pytest.skip("needs ptxas")
    (tmp_path / "stamps.ptx").write_text(kernels.ptx(early_launch=architecture != "sm_80"))
    command = [ptxas, "-arch", architecture, "-v", "stamps.ptx", "-o", "stamps.cubin"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stderr.count("Compiling entry function") == 3


def test_reading_samples_never_keeps_the_gil_for_long(tmp_path, device, monkeypatch):
    """Counted in lines run, which do not depend on the machine. No stage is half of a sample."""
    lines, stretches = [0], []

    def count(frame, event, argument):
        lines[0] += 1
        return count

    def give_way(collector):
        stretches.append(lines[0])
        lines[0] = 0

    def layers():
        for layer in range(48):
            for phase in ("attention", "router", "experts", "other"):
                with rec.span(phase, layer=layer):
                    device.kernel(phase, 0.02)

    monkeypatch.setattr(Collector, "_give_way", give_way)
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=1) as rec:
        graph = capture(layers)
        rec._collector.chores.append(lambda: sys.settrace(count))
        run_steps(rec, graph, count=5)
    assert sum(stretches) > 6 * max(stretches)
