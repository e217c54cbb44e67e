"""The CUDA clock on simulated events. test_cuda_clock.py has the real ones."""

from types import SimpleNamespace

import pytest
import torch

import moeprof
from moeprof.record import cuda_clock
from moeprof.record.step import Step
from tests.record.helpers import collect, track_of


@pytest.fixture
def device(monkeypatch):
    """It passes an event at once, at the time `now_ms`."""
    device = SimpleNamespace(made=[], now_ms=0.0)

    class Event:
        def __init__(self, enable_timing):
            device.made.append(self)

        def record(self, stream):
            self.time_ms = device.now_ms

        def query(self):
            return True

        def elapsed_time(self, end):
            return end.time_ms - self.time_ms

    monkeypatch.setattr(cuda_clock, "_Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(cuda_clock, "raw_stream", lambda device: 0)
    monkeypatch.setattr(moeprof.Recorder, "_choose_clock", lambda self: cuda_clock.CudaClock(0))
    return device


def test_events_are_reused_once_their_steps_are_read(tmp_path, device):
    with moeprof.Recorder(tmp_path / "trace.json", overhead_percent=0) as rec:
        for _ in range(10):
            for _ in range(50):
                with rec.step(k=3, batch=1) as step:
                    step.accepted(2)
                    device.now_ms += 5
            rec.waiting()
            collect(rec)
    assert len(track_of(rec).steps) == 500
    # Two for each step of a burst, and the start that anchors the next burst's times.
    assert len(device.made) <= 2 * 50 + 1


def test_closing_adds_nothing_to_an_engines_last_step(tmp_path, device):
    with moeprof.Recorder(tmp_path / "trace.json", overhead_percent=0) as rec:
        rec.on_close(lambda: setattr(device, "now_ms", device.now_ms + 2))
        for _ in range(3):
            with Step(rec.tracker, 0, 1, None, "decode", None, None, from_engine=True):
                device.now_ms += 500
    assert track_of(rec).steps.step_ms.tolist() == [500] * 3
