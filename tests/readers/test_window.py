from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from moeprof import MoeprofError, Recorder, load
from moeprof.formats.trace import BlockEvent, CauseEvent, Header, Sighting, StepRecord
from moeprof.formats.trace_blocks import TABLES, Block
from moeprof.readers.recorded import recordings
from moeprof.record.writer import TraceWriter
from tests.analysis import helpers
from tests.conftest import ROOT

NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc)


@pytest.fixture(scope="module")
def hour(tmp_path_factory):
    """In several parts: a step a second, and a request and a cause in each block of ten.

    The device's clock is 2 s behind the host's.
    """
    path, noon_s = tmp_path_factory.mktemp("hour") / "trace.json", NOON.timestamp()
    header = Header(
        format=2, version="", id="a", run="a", started_unix_s=noon_s - 2, tables=[*TABLES.items()]
    )
    writer = TraceWriter(path, header, 400_000, overwrite=False)
    for first in range(0, 3600, 10):
        block = Block()
        for seq in range(first, first + 10):
            phases = {"experts": 999.0, "other": 1.0} if seq % 5 == 0 else None
            block.add(StepRecord(seq=seq, step_ms=1000, k=1, batch=1, phases_ms=phases), 1000 * seq)
        block.rows["costs"].append((9, 1e9 * (first + 11), 0, 0, 0, 0, 0))
        block.rows["requests"].append((1e6 * (noon_s + first), 0, 1e6, 5.5e6, first, 5, 0))
        events = [
            BlockEvent(name="", ts=1e6 * first, dur=1e7, args=block.pack()),
            CauseEvent(name="gc", ts=1e6 * (first + 2.5), dur=1, args=Sighting(first)),
        ]
        writer.write(events, idle=False)
    writer.close()
    assert len(writer.files) > 2
    return path


@pytest.mark.parametrize(
    ("since", "until", "first", "last"),
    [
        ("5m", None, 3300, 3599),
        ("1m 3s", "17s", 3537, 3582),
        (timedelta(seconds=2.5), None, 3597, 3599),
        (None, "2026-03-01T12:00:13Z", 0, 12),
        ("2026-03-01T13:10:03+01:00", NOON + timedelta(minutes=40), 603, 2399),
        ("2d", None, 0, 3599),
    ],
)
def test_a_window_holds_just_its_own_steps_requests_and_causes(hour, since, until, first, last):
    profile = load(hour, since=since, until=until)
    (track,), seconds = profile.tracks, range(first, last + 1)
    assert (track.steps.seq.tolist(), profile.warnings) == ([*seconds], ())
    assert np.array_equal(track.steps.split, track.steps.seq % 5 == 0)
    assert track.traffic.requests.prompt_tokens.tolist() == [s - 5 for s in seconds if s % 10 == 5]
    assert [seen.seq for seen in track.traffic.evidence] == [s for s in seconds if s % 10 == 0]


def test_little_outside_the_window_is_unpacked(hour, monkeypatch):
    calls, unpack = [], recordings.unpack_grids
    monkeypatch.setattr(
        recordings, "unpack_grids", lambda *given: calls.append(1) or unpack(*given)
    )
    load(hour, since="31m", until="30m")
    assert 6 <= len(calls) <= 8


def test_a_window_of_an_engine_that_holds_no_sample_asks_for_a_longer_one():
    window = {"since": "2027-01-02T17:22:48Z", "until": "2027-01-02T17:22:54Z"}
    text = helpers.words(load(helpers.SLOW_HOST_TRACE, **window).report())
    assert "none of these steps was split" in text
    assert "too few steps have phases" in text
    assert "attach the model" not in text
    assert "Run k = 0" not in text


def test_format_1_is_cut_too():
    whole = load(path := ROOT / "tests/formats/trace-1.json").tracks[-1].steps
    (track,) = load(path, since=timedelta(milliseconds=whole.step_ms[-1] / 2)).tracks
    assert track.steps.seq.tolist() == [whole.seq[-1]]


@pytest.mark.parametrize(
    ("window", "words"),
    [
        ({"since": "5"}, "such as 90s"),
        ({"until": "14:05"}, "a date and time"),
        ({"since": 5}, "a date and time"),
        ({"since": "1m", "until": "2m"}, "Swap them"),
        ({"since": "2027-01-01"}, "no steps in the time.*last step ended at 2026-03-0"),
    ],
)
def test_a_window_that_makes_no_sense_is_explained(hour, window, words):
    with pytest.raises(MoeprofError, match=words):
        load(hour, **window)


def test_an_input_without_a_clock_is_never_read_whole_instead(tmp_path):
    (tmp_path / "steps.csv").write_text("k,step_ms\n0,5\n2,7\n")
    with pytest.raises(MoeprofError, match="has no clock"):
        load(tmp_path / "steps.csv", since="5m")
    now_ns = 0
    with Recorder(tmp_path / "trace.json", clock=lambda: now_ns) as rec:
        for _ in range(10):
            with rec.step(k=1, batch=1):
                now_ns += 10**9
    report = load(tmp_path, since="2.5s").report()
    assert report.steps["decode"] == 3
    assert "steps.csv: has no clock" in " ".join(report.warnings)
