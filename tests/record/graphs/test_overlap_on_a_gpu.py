"""What stamps do to kernels that overlap. Run with -s to see the figures."""

import pytest
import torch

import moeprof
from moeprof.record.graphs.splice import PLAIN, Splice
from tests.record.gpu_helpers import capture, measured_ms, run_steps, spin
from tests.record.helpers import phase_ms, track_of, warnings_of

pytestmark = pytest.mark.gpu

KERNELS, STEPS, START_UP_NS, WORK_NS = 100, 30, 4000, 10_000


@pytest.mark.parametrize("triggers", [True, False])
def test_a_stamp_on_a_programmatic_edge_keeps_the_overlap(tmp_path, monkeypatch, triggers):
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    from tests.record.graphs.overlapping_kernel import count_up

    values = torch.zeros(32, device="cuda")

    def launch(early=True):
        count_up[(len(values),)](values, START_UP_NS, WORK_NS, triggers, launch_pdl=early)

    def recorded_us(name):
        def work():
            for phase in ("router", "experts") * (KERNELS // 2):
                with rec.span(phase):
                    launch()

        values.zero_()
        with moeprof.Recorder(tmp_path / name, clock="cuda", sample_every=1) as rec:
            run_steps(rec, capture(work).replay, STEPS)
        assert (values.unique().tolist(), warnings_of(rec)) == ([(STEPS + 1) * KERNELS], "")
        return 1000 * sum(phase_ms(track_of(rec).steps, p) for p in ("router", "experts")) / KERNELS

    true_us = 1000 * measured_ms(launch, KERNELS)
    serial_us = 1000 * measured_ms(lambda: launch(early=False), KERNELS)
    kept_us = recorded_us("kept.json")
    monkeypatch.setattr(
        Splice, "kinds_round", lambda self, at, _: ({}, dict.fromkeys(self.followers[at], PLAIN))
    )
    cut_us = recorded_us("cut.json")
    print(
        f"\nµs a kernel, {triggers=}: {true_us:.2f} in the server's graph, {serial_us:.2f} with "
        f"plain edges, {kept_us:.2f} by the twin, {cut_us:.2f} by a twin with plain edges"
    )
    assert kept_us == pytest.approx(true_us, abs=1)
    assert serial_us - true_us == pytest.approx(triggers * START_UP_NS / 1000, abs=1)


@pytest.mark.parametrize("shared_ms", [0.05, 0.5])
def test_a_shared_expert_on_a_side_stream_costs_only_the_wait_for_it(tmp_path, shared_ms):
    side = torch.cuda.Stream()

    def work():
        for layer in range(4):
            with rec.span("experts", layer=layer):
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side), rec.span("other"):
                    spin(shared_ms)
                spin(0.2)
                torch.cuda.current_stream().wait_stream(side)
            with rec.span("attention", layer=layer):
                spin(0.2)

    spin_ms = measured_ms(lambda: spin(0.2))
    with moeprof.Recorder(tmp_path / "trace.json", clock="cuda", sample_every=1) as rec:
        run_steps(rec, capture(work).replay, STEPS)
    found = [phase_ms(track_of(rec).steps, phase) / 4 for phase in ("experts", "other")]
    print(f"\nexperts and other in a layer: {found}, where 0.2 ms of spinning takes {spin_ms}")
    assert found == pytest.approx([spin_ms, max(shared_ms / 0.2 - 1, 0) * spin_ms], abs=0.015)
