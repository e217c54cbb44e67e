"""Simulated recordings, written out step by step."""

from dataclasses import fields

import numpy as np

from moeprof.core.phases import KIND_INDEX
from moeprof.core.traffic import Evidence, Labels, Requests, Traffic
from tests.analysis.helpers import profile, track

ZERO_UNIX_S = 1_800_000_000
_LABELS = ("waits", "prefill_tokens", "decoding", "graphs")


def step(step_ms=5.0, kind="decode", batch=4, gap_ms=0.0, seen=(), **labels):
    """`seen` is the step's evidence, as (cause, detail, ms)."""
    return {
        "step_ms": step_ms,
        "kind": kind,
        "batch": batch,
        "gap_ms": gap_ms,
        "seen": seen,
    } | labels


def recording(steps, requests=(), preemptions_ms=(), **others):
    """Each request is its arrival in ms, and then the other columns of `Requests`."""

    def column(name):
        return np.array([each.get(name, np.nan) for each in steps], float)

    period_ms = column("step_ms") + column("gap_ms")
    table = np.array(requests, float).reshape(-1, len(fields(Requests))).T
    table[0] = ZERO_UNIX_S + table[0] / 1000
    evidence = [
        Evidence(cause, detail, seq, ZERO_UNIX_S, duration_ms)
        for seq, each in enumerate(steps)
        for cause, detail, duration_ms in each["seen"]
    ]
    evidence += [Evidence("preemption", "", None, ZERO_UNIX_S, ms) for ms in preemptions_ms]
    labels = Labels(np.arange(len(steps)), *map(column, _LABELS))
    clock = np.zeros(1), np.array([ZERO_UNIX_S], float)
    return track(
        start_ms=np.cumsum(period_ms) - period_ms,
        step_ms=column("step_ms"),
        kind=[KIND_INDEX[each["kind"]] for each in steps],
        batch=column("batch"),
        traffic=Traffic(labels, Requests(*table), tuple(evidence), *clock),
        **{"k": 3, "context": 1000, "accept_len": 2} | others,
    )


def report_of(steps, **others):
    return profile(recording(steps, **others)).report()


def shares(found):
    return {share.cause: share.percent for share in found}


def around(*steps, **labels):
    return [step(**labels)] * 50 + [*steps] + [step(**labels)] * 50
