"""Findings on the machine: stalls, a device that waits for the host, or one that is slowed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from moeprof.analysis.cells import Series
from moeprof.analysis.shares import as_unsampled
from moeprof.analysis.table import StepTable, share_steps
from moeprof.analysis.telemetry import slowed_readings
from moeprof.analysis.words import at, listing, ms
from moeprof.core.phases import KINDS, PHASE_INDEX, PHASES, UNKNOWN
from moeprof.core.profile import Track
from moeprof.core.results import Finding

#: A run is host-bound with this share of its steps flagged, or of their time idle.
HOST_BOUND_STEPS = 0.25
HOST_BOUND_IDLE = 0.4
#: Short of that, the host's pace is a finding from this share of a step.
HOST_PACED_TIME = 0.15
#: Throttling spoils a fit from this share of one cell's timed steps.
THROTTLED_STEPS = 0.1
#: Stalls are a finding from this share of the decode time.
STALLED_TIME = 0.1


def stalls(table: StepTable) -> Iterator[Finding]:
    rows = table.counted & ~table.untimed
    stalled_ms, total_ms = table.step_ms[rows & table.stalled], table.step_ms[rows].sum()
    if stalled_ms.sum() > STALLED_TIME * total_ms:
        message = (
            f"{len(stalled_ms):,} of {rows.sum():,} steps stall, for up to {ms(stalled_ms.max())} "
            f"ms, and take {stalled_ms.sum() / total_ms:.0%} of the decode time. Step times and "
            "tok/s leave them out."
        )
        yield Finding("stalls", message)


def host_bound(tracks: Sequence[Track]) -> Iterator[Finding]:
    """On the host's clock there is no device to wait, so such tracks are passed over."""
    # By kind, since only sampled steps are judged, and each kind is sampled at its own rate.
    steps, judged, bound = np.zeros((3, len(KINDS)))
    idle_ms = split_ms = 0.0
    for track, (own, _) in share_steps(t for t in tracks if t.setup.clock != "host").items():
        idle = track.steps.phases_ms[:, PHASE_INDEX["idle"]]
        split = np.isfinite(idle)
        flags = track.steps.host_bound
        looked_at = split | flags | track.steps.sampled
        for counts, rows in ((steps, own), (judged, own & looked_at), (bound, own & flags)):
            counts += np.bincount(track.steps.kind[rows], minlength=len(KINDS))
        idle_ms += float(idle[split].sum())
        split_ms += float(np.nansum(track.steps.phases_ms[split]))
    mostly_idle = idle_ms > HOST_BOUND_IDLE * split_ms
    flagged = float(steps @ (bound / np.maximum(judged, 1))) / max(steps.sum(), 1)
    if not mostly_idle and flagged <= HOST_BOUND_STEPS:
        return
    evidence = [f"is idle for {idle_ms / split_ms:.0%} of a step"] if mostly_idle else []
    if flagged:
        evidence.append(f"waits for the host to launch work in {flagged:.0%} of the steps")
    message = (
        f"Host-bound: the device {listing(evidence)}. Step times, and the phases of eager code, "
        "measure the host more than the kernels. Full CUDA graphs or a faster CPU cure this."
    )
    yield Finding("host_bound", message)


def host_paced(table: StepTable) -> Iterator[Finding]:
    """Waiting for the host that hides in a phase of the busiest cell, rather than in `idle`."""
    if not table.paced.any():
        return
    cell = int(table.cells.size(table.counted).argmax())
    step_ms = table.cells.median(table.step_ms, table.timing_rows(table.cells))[[cell]]
    rows = ((table.cells.ids == cell) & ~(table.stalled | table.untimed))[table.split]
    if not rows.any():
        return
    phases_ms, paced_ms = np.nan_to_num(table.phases_ms[rows]), table.paced_of_split()[rows]
    typical_ms = as_unsampled(np.zeros(len(phases_ms), np.int64), phases_ms, paced_ms, step_ms)
    shares = (paced_ms + typical_ms - phases_ms).sum(axis=0) / typical_ms.sum()
    shares[PHASE_INDEX["idle"]] = 0
    if shares.sum() > HOST_PACED_TIME:
        phase, k = PHASES[shares.argmax()], int(table.cells.key(table.k)[cell])
        message = (
            f"The device has caught up with the host for {ms(shares.sum() * step_ms[0])} ms of a "
            f"step ({shares.sum():.0%}){'' if k == UNKNOWN else f' at k = {k}'}, mostly in {phase}."
            " Either it waits for Python there, or that code ends by synchronising."
        )
        yield Finding("host_paced", message, k=None if k == UNKNOWN else k, phase=phase)


def throttled(series: Series, tracks: Sequence[Track]) -> Iterator[Finding]:
    """For a series with a fit."""
    shares = {k: member.throttled_share for k, _, member in series.timed()}
    worst = max(shares, key=shares.__getitem__)
    if shares[worst] < THROTTLED_STEPS:
        return
    least = min(shares, key=shares.__getitem__)
    message = (
        f"The GPU was throttled ({_throttling(tracks)}) in {shares[worst]:.0%} of the steps at "
        f"k = {worst}"
    )
    if least != worst:
        message += f" and {shares[least]:.0%} at k = {least}"
    message += (
        f", so the fit{at(series.place)} holds the clock's changes as well as k's. "
        "Lock the clocks or let the GPU cool, and run again."
    )
    yield Finding("throttled", message, k=worst, batch=series.batch)


def _throttling(tracks: Sequence[Track]) -> str:
    """Such as "power cap; 1,410 MHz against 1,980"."""
    reasons: Counter[str] = Counter()
    slow_mhz: list[float] = []
    free_mhz: list[float] = []
    for telemetry in {track.telemetry for track in tracks if track.telemetry}:
        slowed, read = slowed_readings(telemetry), np.isfinite(telemetry.sm_clock_mhz)
        reasons.update(telemetry.throttle[index] for index in np.flatnonzero(slowed))
        slow_mhz += telemetry.sm_clock_mhz[slowed & read].tolist()
        free_mhz += telemetry.sm_clock_mhz[~slowed & read].tolist()
    text = listing(sorted(reasons))
    if slow_mhz and free_mhz:
        text += f"; {np.median(slow_mhz):,.0f} MHz against {np.median(free_mhz):,.0f}"
    return text
