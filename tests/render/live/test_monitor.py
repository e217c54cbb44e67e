import gzip
import json
import os
import random

import pytest

import moeprof
from moeprof.analysis.latency.running_count import Interval
from moeprof.readers.recorded import follower
from tests.conftest import ROOT
from tests.render.live.helpers import Rank, monitor_of, usual

PROMPT = {"step_ms": 60, "kind": "mixed", "batch": 5, "decoding": 4, "prefill_tokens": 300}


def drained(monitor, *earlier):
    return Interval.total([*earlier, monitor.look(), monitor.look()])


def test_figures_and_stalls_that_are_counted_piece_by_piece_are_the_reports(tmp_path):
    ranks, monitor = [Rank(tmp_path, n, world_size=2) for n in range(2)], monitor_of(tmp_path)
    looks = []
    for turn in range(8):
        for number, rank in enumerate(ranks):
            seen = ("gc", "generation 2", 290) if number else None
            odd = {3: {"step_ms": 300, "seen": seen}, 5: {"step_ms": 10, "gap_ms": 200}}
            odd[6] = {"step_ms": 10, "gap_ms": 3000, "waits": True}
            rank.write(*usual(20), PROMPT, *usual(), odd.get(turn, 10))
        if turn == 4:
            ranks[0].writer.write([ranks[0].cause(None, "preemption", "", 700)], idle=False)
        looks.append(monitor.look())
    for rank in ranks:
        rank.writer.close()
    total, report = drained(monitor, *looks), moeprof.load(tmp_path).report()

    found = sorted((s.duration_ms, s.cause, s.rank, s.detail) for s in total.stalls)
    assert found == [
        (210, "unknown", 0, ""),
        (300, "gc", 1, "generation 2"),
        (700, "preemption", 0, ""),
    ]
    assert set(total.stalls) == set(report.stalls)
    figures = total.figures()
    assert vars(figures.itl_ms) == pytest.approx(vars(report.latency.itl_ms))
    causes = {share.cause: share.percent for share in report.traffic.itl_by_cause}
    assert figures.itl_by_cause == pytest.approx(causes)
    assert (figures.tok_s, figures.accept_len) == pytest.approx((report.traffic.tok_s, 2))
    assert total.span_s == pytest.approx(sum(report.time_s.values()), abs=0.5)
    assert total.time_s == pytest.approx(
        {k: s for k, s in report.time_s.items() if s and k != "waiting"}
    )


def test_a_stall_waits_for_evidence_that_another_rank_writes_later(tmp_path):
    ranks, monitor = [Rank(tmp_path, n, world_size=2) for n in range(2)], monitor_of(tmp_path)
    ranks[0].write(*usual(), 300, *usual(30))
    ranks[1].write(*usual())
    assert monitor.look().stalls == []
    ranks[0].write(*usual())
    ranks[1].write({"step_ms": 300, "seen": ("compile", "kernel", 280)}, *usual(80))
    assert [(s.cause, s.rank) for s in monitor.look().stalls] == [("compile", 1)]


def test_a_stall_waits_for_evidence_from_a_busy_recorder_that_misses_a_look(tmp_path):
    rank, monitor = Rank(tmp_path), monitor_of(tmp_path)
    rank.write(*usual(), 800, 10, 10)
    assert [*monitor.look().stalls, *monitor.look().stalls] == []
    rank.writer.write([rank.cause(50, "descheduled", "", 790)], idle=False)
    rank.write(*usual(80))
    assert [stall.cause for stall in monitor.look().stalls] == ["descheduled"]


def test_a_first_step_shows_as_a_stall_once_there_are_steps_like_it(tmp_path):
    rank, monitor, found = Rank(tmp_path), monitor_of(tmp_path), []
    for first in (PROMPT | {"step_ms": 900}, PROMPT, PROMPT, PROMPT):
        rank.write(first, *usual(80))
        found.append([stall.duration_ms for stall in monitor.look().stalls])
    assert found == [[], [900], [], []]


def test_phases_come_from_older_samples_if_there_is_no_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "HISTORY_BLOCKS", 3)
    rank, monitor, looks = Rank(tmp_path), monitor_of(tmp_path), []
    rank.write(*usual(), 900, {"step_ms": 10, "phases_ms": {"experts": 8, "other": 2}})
    for _ in range(6):
        rank.write(*usual(80))
        looks.append(monitor.look())
    total = drained(monitor, *looks)
    assert (total.steps, len(total.stalls)) == (52 + 6 * 80 - 1, 1)
    (late := monitor_of(tmp_path)).look()
    for each in (monitor, late):
        assert each.mean_step == (10, {"experts": 8, "other": 2}, 1, {0})
        assert [len(track.steps) for track in each.tracks] == [1 + 3 * 80]


def test_replicas_add_up_and_only_the_last_of_what_was_there_counts(tmp_path):
    for rank in [Rank(tmp_path, n, replica=n, world_size=2) for n in range(2)]:
        rank.write(*[12] * 100, 500, *usual(300))
        rank.writer.close()
    first = monitor_of(tmp_path, backlog_s=2).look()
    assert first.figures().total_tok_s == pytest.approx(2 * 4 * 2 * 100, rel=0.01)
    assert (first.figures().itl_ms.max, len(first.stalls)) == (10, 2)


@pytest.mark.parametrize("named", ["", "trace.json", "*.json"])
def test_every_step_counts_once_across_rotations_removals_and_restarts(tmp_path, named):
    folder = tmp_path / "not yet"
    draw = random.Random(0)
    monitor, looks = monitor_of(folder / named), []
    monitor.look()
    assert monitor.state == "no trace"
    for _ in range(2):
        rank = Rank(folder, 0, budget_bytes=32_000, world_size=1)
        looks.append(monitor.look())
        assert monitor.state == "no steps" or len(looks) > 1
        for turn in range(12):
            rank.write(*draw.choices(range(5, 11), k=100))
            looks += [monitor.look()] if turn % 2 else []
            if turn == 7:
                rank.writer.path.unlink()
        rank.writer.close()
    assert len([*folder.glob("*.part*")]) > 2
    assert drained(monitor, *looks).steps == 2400
    assert monitor.state == "closed"


def test_a_trace_that_is_linked_into_the_folder_is_followed_through_rotations(tmp_path):
    draw, rank = random.Random(0), Rank(tmp_path / "own", budget_bytes=32_000)
    (folder := tmp_path / "output").mkdir()
    (folder / "linked.json").symlink_to(rank.writer.path)
    monitor, looks = monitor_of(folder), []
    for turn in range(12):
        looks += [] if turn % 5 else [monitor.look()]
        rank.write(*draw.choices(range(5, 11), k=100))
    rank.writer.close()
    assert len([*tmp_path.glob("own/*.part*")]) > 1
    assert drained(monitor, *looks).steps == 1200


def test_an_earlier_start_and_another_name_are_left_out(tmp_path):
    Rank(tmp_path).write(*usual(7))
    (tmp_path / "trace-notes.json").write_text("{}")
    os.utime(tmp_path / "trace.json", (0, 0))
    for name, count in (("trace.json", 20), ("trace-9.json", 300)):
        rank = Rank(tmp_path, name=name)
        rank.write(*usual(count))
        rank.writer.close()
    assert drained(monitor_of(tmp_path / "trace.json")).steps == 20


def test_only_what_is_new_is_read_and_little_of_a_long_file(tmp_path, monkeypatch):
    rank, unpacked = Rank(tmp_path, model="described early"), []
    unpack = follower.Recording.unpack
    monkeypatch.setattr(follower.Recording, "unpack", lambda *a: unpacked.append(1) or unpack(*a))
    monkeypatch.setattr(follower, "TAIL_BYTES", 2000)
    for _ in range(40):
        rank.write(*usual(5))
    (monitor := monitor_of(tmp_path)).look()
    assert 0 < len(unpacked) < 10
    assert [track.setup.model for track in monitor.tracks] == ["described early"]
    unpacked.clear()
    rank.write(*usual(5))
    drained(monitor)
    assert (len(unpacked), monitor.follower.current[0].damaged) == (1, 0)


def test_a_server_that_waits_is_told_from_one_that_hangs(tmp_path):
    rank, monitor = Rank(tmp_path), monitor_of(tmp_path)
    monitor.look()
    for idle, state in ((True, "idle"), (False, "silent")):
        rank.write(*usual(), idle=idle)
        os.utime(rank.writer.path, (1e9, 1e9 + idle))
        monitor.look()
        assert monitor.state == "serving"
        monitor.look()
        assert monitor.state == state
        (late := monitor_of(tmp_path)).look()
        assert late.state == state


@pytest.mark.parametrize("form", ["growing", "gzipped", "indented"])
def test_format_1_is_followed(tmp_path, form):
    content = (ROOT / "tests" / "formats" / "trace-1.json").read_bytes()
    monitor, looks = monitor_of(path := tmp_path / "trace.json"), []
    if form == "growing":
        for size in range(content.index(b"\n") + 1, len(content), len(content) // 5):
            path.write_bytes(content[:size])
            looks.append(monitor.look())
    indented = json.dumps(json.loads(content), indent=1).encode()
    path.write_bytes({"gzipped": gzip.compress(content), "indented": indented}.get(form, content))
    total, report = drained(monitor, *looks), moeprof.load(path).report()
    assert total.time_s["decode"] == pytest.approx(report.time_s["decode"])
    assert total.figures().itl_ms.max == pytest.approx(report.latency.itl_ms.max)
    assert monitor.follower.current[0].damaged == 0


def test_damage_is_counted_and_a_file_that_is_no_trace_is_refused(tmp_path):
    rank = Rank(tmp_path)
    rank.write(*usual())
    rank.write(*usual())
    rank.writer.close()
    rank.writer.path.write_bytes(
        rank.writer.path.read_bytes().replace(b'"data":"', b'"data":"AAAA', 1)
    )
    (tmp_path / "other.txt").write_text("k,step_ms")
    (tmp_path / "later.json").write_text('{"moeprof":{"format":99},"traceEvents":[\n')
    monitor = monitor_of(tmp_path)
    assert (drained(monitor).steps, monitor.follower.current[0].damaged) == (50, 1)
    assert "Upgrade" in str(monitor.follower.refusal)
    for name, cause in (
        ("other.txt", "not a trace"),
        ("later.json", "Upgrade"),
        ("/dev/null", "can't be followed"),
    ):
        with pytest.raises(moeprof.MoeprofError, match=cause):
            monitor_of(tmp_path / name).look()
