import json
import threading
from pathlib import Path

import msgspec
import numpy as np

from moeprof.core.phases import PHASE_INDEX
from moeprof.formats.trace import BlockEvent, Collective, ExpertCount, StepRecord
from moeprof.formats.trace_blocks import KIND_CODES, METHODS, PHASE_CODES, TIMED_PHASES, unpack
from moeprof.readers.load import load_profile
from moeprof.readers.recorded.trace_file import EventStream, read_header
from moeprof.readers.source import Source
from moeprof.record.resolve import add_layers


class FakeClock:
    """Time that passes only when a test says so."""

    def __init__(self):
        self.now_ns = 0

    def __call__(self):
        return self.now_ns

    def spend(self, duration_ms):
        self.now_ns += round(duration_ms * 1e6)


def with_a_device(clock):
    """The serving thread finds the device still at earlier work while `clock.ahead` is true."""
    clock.marked_stream, clock.ahead, serving = 0, False, threading.current_thread()
    clock.ready = lambda mark: not (clock.ahead and threading.current_thread() is serving)
    return clock


def collect(rec):
    """Waits until the background thread has made one whole round."""
    rec._collector.catch_up()


def track_of(rec):
    (track,) = load_profile(rec.path).tracks
    return track


def warnings_of(rec):
    return " ".join(load_profile(rec.path).warnings)


def split_rows(steps):
    return ~np.isnan(steps.phases_ms).all(axis=1)


def phase_ms(steps, phase):
    """The median over the steps that were split."""
    return float(np.median(steps.phases_ms[split_rows(steps), PHASE_INDEX[phase]]))


def events(path, category):
    trace = json.loads(_file(path).read_text())
    return [event for event in trace["traceEvents"] if event.get("cat") == category]


def table_rows(path, table):
    """The rows of one of a trace's tables, with None for what is unknown."""
    return [row for tables, _ in _blocks(path) for row in tables[table]]


def step_records(path):
    """The steps of a trace, or of the one trace in a folder, as a listener would get them."""
    records = []
    for tables, groups in _blocks(path):
        steps = [_step(row) for row in tables["steps"]]
        samples = [_add_sample(steps[row["step"]], row) for row in tables["samples"]]
        for row in tables["stretches"]:
            stretch = PHASE_CODES[row["phase"]], row["layer"], row["duration_ns"] / 1e6
            _append(samples[row["sample"]], "stretches", stretch)
        for row in tables["experts"]:
            _append(samples[row.pop("sample")], "experts", ExpertCount(**row))
        for row in tables["collectives"]:
            times_ms = row["offset_ns"] / 1e6, row["duration_ns"] / 1e6
            labels = row["size_bytes"], groups[row["group"]]
            call = Collective(PHASE_CODES[row["phase"]], *times_ms, *labels)
            _append(samples[row["sample"]], "collectives", call)
        for sample in samples:
            add_layers(sample)
        records += steps
    return records


def _file(path):
    (file,) = Path(path).glob("*.json") if Path(path).is_dir() else [Path(path)]
    return file


def _blocks(path):
    source = Source(_file(path))
    header = read_header(source)
    for event in EventStream(source, with_phases=False):
        if isinstance(event, BlockEvent):
            tables = unpack(event.args, header.tables)
            yield (
                {name: _rows(tables.get(name, {})) for name, _ in header.tables},
                event.args.groups,
            )


def _rows(table):
    columns = [
        [None if v != v else int(v) if v == int(v) else v for v in c] for c in table.values()
    ]
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]


def _step(row):
    flags = {name: bool(row[name]) for name in ("sampled", "untimed", "waits")}
    speculating = None if row["speculating"] is None else bool(row["speculating"])
    labels = {"kind": KIND_CODES[row["kind"]], "step_ms": row["step_ns"] / 1e6}
    if row["output_delay_us"] is not None:
        labels["output_delay_ms"] = row["output_delay_us"] / 1e3
    return msgspec.convert(row | flags | labels | {"speculating": speculating}, StepRecord)


def _add_sample(step, row):
    def times_ms(names, prefix=""):
        times_ns = {name: row[f"{prefix}{name}_ns"] for name in names}
        return {name: ns / 1e6 for name, ns in times_ns.items() if ns is not None} or None

    step.opaque, step.host_bound = bool(row["opaque"]), bool(row["host_bound"])
    step.phases_ms, step.paced_ms = times_ms(TIMED_PHASES), times_ms(TIMED_PHASES, "paced ")
    step.attribution_ms = times_ms(METHODS)
    return step


def _append(step, name, value):
    setattr(step, name, [*(getattr(step, name) or ()), value])
