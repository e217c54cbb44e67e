import time

import numpy as np
import pytest
import torch

import moeprof
from tests.record.gpu_helpers import capture, measured_ms, run_steps, spin
from tests.record.helpers import collect, phase_ms, split_rows, track_of, warnings_of

pytestmark = pytest.mark.gpu


@pytest.fixture
def rec(tmp_path):
    with moeprof.Recorder(tmp_path / "trace.json", clock="cuda") as recorder:
        yield recorder


def test_a_delay_that_grows_with_k_comes_back_in_its_phase(tmp_path):
    planted_ms = measured_ms(lambda: spin(0.5))
    with moeprof.Recorder(tmp_path / "trace.json") as rec:
        for k in (0, 2, 4, 8) * 40:
            with rec.step(k=k, batch=1), rec.span("forward"):
                with rec.span("attention"):
                    spin(1.0)
                with rec.span("experts"):
                    spin(1.0 + 0.5 * k)
    report = moeprof.load(rec.path).report().to_dict()
    slopes = report["fits"][0]["per_draft_token_by_phase"]
    print("planted", planted_ms, "found", slopes)
    assert slopes["experts"] == pytest.approx(planted_ms, rel=0.05)
    assert abs(slopes["attention"]) < 0.01
    for cell in report["cells"]:
        total_ms = sum(ms for ms in cell["phases_ms"].values() if ms)
        assert total_ms == pytest.approx(cell["step_ms"], rel=0.01)
    assert not track_of(rec).steps.host_bound.any()


def test_the_host_never_waits_for_the_device(tmp_path):
    accepted = torch.zeros(2, dtype=torch.int64, device="cuda")
    ids = torch.tensor([[0, 1], [1, 5]], device="cuda")
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=1) as rec:

        def layer():
            rec.routed(ids, layer=0)
            with rec.span("experts", layer=0):
                spin(0.05)

        def steps(count):
            for number in range(count):
                with rec.step(k=4, batch=2) as step:
                    layer()
                    graph.replay()
                    step.accepted(accepted.fill_(number % 4))

        graph = capture(layer)
        steps(4)  # CUDA loads each kernel at its first use, and may wait to do so
        torch.cuda.set_sync_debug_mode("error")
        try:
            spin(1500)
            behind = torch.cuda.Event()
            behind.record()
            steps(20)
            time.sleep(0.6)  # the collector looks, too
            assert not behind.query()
            rec.close()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    steps = track_of(rec).steps
    assert warnings_of(rec) == ""
    assert steps.accept_len.tolist() == [1, 2, 3, 4] * 6
    assert set(steps.distinct_experts[split_rows(steps)]) == {3}
    assert set(steps.busiest_expert_tokens[split_rows(steps)]) == {2}


def test_eager_code_that_starves_the_device_is_called_host_bound(rec):
    value = torch.zeros(1, device="cuda")

    def layers():
        for layer in range(12):
            with rec.span("experts", layer=layer):
                value.add_(1)
                time.sleep(0.0002)

    run_steps(rec, layers, 30)
    rec.close()
    steps = track_of(rec).steps
    assert steps.host_bound[split_rows(steps)].all()


def test_a_capture_survives_the_collector_and_is_no_step(rec):
    run_steps(rec, lambda: spin(0.1), 5, k=1)
    with rec.step(k=7, batch=1):
        graph = capture(lambda: (spin(0.1), time.sleep(0.7)))
    run_steps(rec, graph.replay, 5, k=1)
    rec.close()
    assert track_of(rec).steps.k.tolist() == [1] * 10


def test_nvml_readings_reach_the_trace(rec):
    run_steps(rec, lambda: (spin(20), torch.cuda.synchronize()), 130)
    rec.close()
    track = track_of(rec)
    assert track.setup.gpu == torch.cuda.get_device_name()
    assert track.telemetry.sm_clock_mhz.min() > 100
    assert track.telemetry.power_w.min() > 10
    assert np.diff(track.telemetry.energy_j).min() > 0


def test_a_step_on_another_stream_is_timed_there(rec):
    def work():
        with rec.span("experts"):
            spin(2.0)

    expected_ms = measured_ms(lambda: spin(2.0), 3)
    with torch.cuda.stream(torch.cuda.Stream()):
        run_steps(rec, work, 30)
    rec.close()
    assert phase_ms(track_of(rec).steps, "experts") == pytest.approx(expected_ms, rel=0.03)


@pytest.mark.parametrize("synchronise", [False, True])
@pytest.mark.parametrize(("graph_ms", "host_bound"), [(0.1, True), (4.0, False)])
def test_python_between_graphs_is_host_bound_if_it_outlasts_them(
    rec, graph_ms, host_bound, synchronise
):
    def experts():
        with rec.span("experts"):
            spin(graph_ms)

    drafter, target = capture(lambda: spin(graph_ms)), capture(experts)

    def work():
        with rec.span("draft"):
            for _ in range(3):
                time.sleep(0.001)
                drafter.replay()
        with rec.span("forward"):
            time.sleep(0.001)
            target.replay()
        if synchronise:
            torch.cuda.synchronize()

    run_steps(rec, work, 80)
    rec.close()
    kinds = [finding.kind for finding in moeprof.load(rec.path).report().findings]
    assert ("host_bound" in kinds) == host_bound


def test_what_sampling_costs_a_slow_host_does_not_shrink_the_kernels(tmp_path):
    expected_ms = measured_ms(lambda: spin(0.3))
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=4) as rec:

        def experts():
            with rec.span("experts"):
                spin(0.3)

        def work():
            for _ in range(4):
                time.sleep(0.002 if rec.listening else 0.001)
                with rec.span("forward"):
                    graph.replay()

        graph = capture(experts)
        run_steps(rec, work, 200)
    (cell,) = moeprof.load(rec.path).report().cells
    assert cell.phases_ms["experts"] == pytest.approx(4 * expected_ms, rel=0.05)


@pytest.mark.parametrize(("host_ms", "late"), [(6, True), (1, False)])
def test_a_host_that_is_late_with_one_graph_is_named_and_shrinks_no_kernel(tmp_path, host_ms, late):
    """As vLLM does it: the host prepares a step while the last one runs."""
    expected_ms = 400 * measured_ms(lambda: spin(0.01), 400)
    with moeprof.Recorder(tmp_path / "trace.json", sample_every=4) as rec:

        def experts():
            with rec.span("experts"):
                for _ in range(400):
                    spin(0.01)

        def work():
            with rec.span("forward"):
                until_s = time.perf_counter() + (host_ms + 0.8 * rec.listening) / 1000
                while time.perf_counter() < until_s:
                    pass
                graph.replay()

        graph = capture(experts)
        run_steps(rec, work, 200)
    report = moeprof.load(rec.path).report()
    print(report.cells[0].phases_ms, report.findings)
    assert report.cells[0].phases_ms["experts"] == pytest.approx(expected_ms, rel=0.03)
    assert [f.kind for f in report.findings if f.kind.startswith("host")] == ["host_paced"] * late


@pytest.mark.parametrize("when", ["in the step", "on a slow stream", "after the step"])
def test_a_count_is_read_only_once_its_copy_has_arrived(rec, when):
    side = torch.cuda.Stream()
    for number in range(8):
        with torch.inference_mode(number < 4):
            with rec.step(k=8, batch=1) as step:
                count = torch.full((1,), number, device="cuda")
                side.wait_stream(torch.cuda.current_stream())
                if when == "in the step":
                    spin(50)
                    step.accepted(count)
                elif when == "on a slow stream":
                    with torch.cuda.stream(side):
                        spin(50)
                        step.accepted(count.clone())
                        count.record_stream(side)
            if when == "after the step":
                spin(50)
                step.accepted(count)
        if number % 2:
            rec.waiting()
            collect(rec)  # too early
        if number == 3:
            torch.cuda.synchronize()
            collect(rec)  # the later steps reuse these steps' memory
    rec.close()
    assert warnings_of(rec) == ""
    assert track_of(rec).steps.accept_len.tolist() == list(range(1, 9))
