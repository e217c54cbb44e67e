"""Findings on the machine: stalls, a device that waits for the host, or one that is slowed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from moeprof.analysis.cells.measuring import Cells
from moeprof.analysis.cells.power import Power, throttled_overall
from moeprof.analysis.cells.series import Series
from moeprof.analysis.cells.shares import HOST_PACED_TIME, SplitSteps, sampling_excess
from moeprof.analysis.cells.step_table import StepTable, given, share_steps
from moeprof.analysis.stats import ENOUGH, NOTABLE, Groups
from moeprof.core.phases import KINDS, PHASE_INDEX, PHASES
from moeprof.core.profile import Track
from moeprof.core.results import Finding
from moeprof.core.steps import Timing

#: A run is host-bound with this share of its steps flagged, or of their time idle.
HOST_BOUND_STEPS = 0.25
HOST_BOUND_IDLE = 0.4


def check_health(cells: Cells, fitted: Sequence[Series]) -> Iterator[Finding]:
    yield from [*host_bound(cells.pool.tracks)] or _host_paced(cells.measured)
    yield from _stalls(cells.measured)
    for series in fitted:
        yield from _throttled(series, cells.power)
    if not fitted:
        yield from throttled_overall(cells.power, cells.table)


def _stalls(table: StepTable) -> Iterator[Finding]:
    steps, rows = table.steps, table.counted & ~table.steps.untimed
    stalled_ms = steps.step_ms[rows & (steps.status == Timing.STALLED)]
    if stalled_ms.sum() > NOTABLE * (total_ms := steps.step_ms[rows].sum()):
        yield Finding.of(
            "stalls",
            stalls=len(stalled_ms),
            steps=int(rows.sum()),
            longest_ms=float(stalled_ms.max()),
            share=float(stalled_ms.sum() / total_ms),
        )


def host_bound(tracks: Sequence[Track]) -> Iterator[Finding]:
    """On the host's clock there is no device to wait, so such tracks are passed over."""
    # By kind, since only sampled steps are judged, and each kind is sampled at its own rate.
    counts, judged, bound = np.zeros((3, len(KINDS)))
    idle_ms = split_ms = 0.0
    for track, (own, _) in share_steps(t for t in tracks if t.setup.clock != "host").items():
        steps, flags = track.steps, track.steps.host_bound
        looked_at = steps.split | flags | steps.sampled
        for sums, rows in ((counts, own), (judged, own & looked_at), (bound, own & flags)):
            sums += np.bincount(steps.kind[rows], minlength=len(KINDS))
        phases_ms = steps.phases_at(steps.split)
        phases_ms = phases_ms[np.isfinite(phases_ms[:, PHASE_INDEX["idle"]])]
        idle_ms += float(phases_ms[:, PHASE_INDEX["idle"]].sum())
        split_ms += float(np.nansum(phases_ms))
    idle = idle_ms / split_ms if idle_ms > HOST_BOUND_IDLE * split_ms else None
    flagged = float(counts @ (bound / np.maximum(judged, 1)) / max(counts.sum(), 1))
    if idle or flagged > HOST_BOUND_STEPS:
        yield Finding.of("host_bound", idle_share=idle, waiting_share=flagged)


def _host_paced(table: StepTable) -> Iterator[Finding]:
    """Waiting for the host that hides in a phase other than `idle`, where most time goes to it."""
    steps = table.steps
    if not steps.samples.paced_ms.any():
        return
    groups = Groups(table.cells.ids, table.track)
    step_ms = groups.median(steps.step_ms, table.timing_rows(groups))
    split = SplitSteps(steps, table.steady, groups)
    phases_ms, paced_ms = split.means_ms(groups)
    # All that sampling added is taken to be the host's, so what is left is no artefact of it.
    waits_ms = paced_ms * (1 - sampling_excess(phases_ms, paced_ms, step_ms).clip(0, 1))[:, None]
    waits_ms[:, PHASE_INDEX["idle"]] = 0
    wait_ms = waits_ms.sum(axis=1)
    notable = (wait_ms > HOST_PACED_TIME * step_ms) & (split.count(groups) >= ENOUGH)
    if notable.any():
        worst = np.where(notable, wait_ms * groups.size(~steps.untimed), 0).argmax()
        several = len({track.rank for track in table.tracks}) > 1
        yield Finding.of(
            "host_paced",
            k=given(groups.key(table.k)[worst]),
            batch=given(groups.key(table.batch)[worst]),
            rank=table.tracks[groups.key(table.track)[worst]].rank if several else None,
            phase=PHASES[waits_ms[worst].argmax()],
            paced_ms=float(wait_ms[worst]),
            share=float(wait_ms[worst] / step_ms[worst]),
        )


def _throttled(series: Series, power: Power) -> Iterator[Finding]:
    shares = {k: member.throttled_share for k, _, member in series.timed()}
    worst, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
    if shares[worst] >= NOTABLE:
        at_ends = {k: shares[k] for k in (worst, least)}
        yield Finding.of("throttled", **series.where, k=worst, shares=at_ends, **power.evidence())
