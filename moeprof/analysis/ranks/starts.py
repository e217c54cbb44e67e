"""How late each rank begins each step.

Peers wait in one step for what a rank did at the end of the step before, or between the two.
Every step has a start time, so this is known whether or not that earlier step was sampled.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moeprof.analysis.ranks.alignment import call_ends, on_one_axis
from moeprof.analysis.ranks.matching import Match, rows_of
from moeprof.analysis.ranks.weights import SharedSteps
from moeprof.core.profile import Track
from moeprof.core.steps import Bools, Floats


@dataclass(frozen=True, eq=False)
class Starts:
    """All counted steps, sampled or not. Lags have the shape (ranks, steps); 0 where unknown."""

    #: How long after the first rank this one begins the step, and the step after it.
    lag_ms: Floats
    next_lag_ms: Floats
    #: How much longer than any peer it pauses after the step, in a gap too long to be `idle`.
    pause_ms: Floats
    #: For each step: how far apart ranks leave a call, which is how well a lag is known.
    error_ms: Floats
    step_ms: Floats
    #: Whether the step is in the comparison.
    compared: Bools

    @classmethod
    def concatenate(cls, parts: Sequence[Starts]) -> Starts:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(column, axis=-1) for column in columns))


def starts_of(tracks: Sequence[Track], matched: Match, shared: SharedSteps) -> Starts:
    compared = np.isin(shared.seq, matched.seq)
    # As in `SharedSteps.weights`, stalls are compared if nothing else was sampled.
    kept = shared.counted if (compared & shared.counted).any() else compared
    seq = shared.seq[kept]
    lags_ms, error_ms = np.zeros((3, len(tracks), len(seq))), 0.0
    timed = all(np.isfinite(track.steps.start_ms).any() for track in tracks)
    if len(seq) and timed and _all_meet(len(tracks), matched):
        ranks = on_one_axis(tracks, matched)
        members = max(matched.groups, key=len)
        ends_ms = [ranks[m].shift(call_ends(tracks[m])[rows]) for m, rows in members.items()]
        error_ms = float(np.median(np.ptp(ends_ms, axis=0)))
        start_ms, step_ms, pause_ms = np.zeros_like(lags_ms)
        for member, (rank, track) in enumerate(zip(ranks, tracks, strict=True)):
            rows = rows_of(track, seq)
            start_ms[member] = rank.shift(track.steps.start_ms[rows])
            step_ms[member], pause_ms[member] = track.steps.step_ms[rows], _pauses_ms(track)[rows]
        pause_ms = np.nan_to_num(_over_least(pause_ms))
        if np.isfinite(error_ms):
            next_ms = start_ms + step_ms + pause_ms
            lags_ms = np.nan_to_num([_over_least(start_ms), _over_least(next_ms), pause_ms])
    errors_ms = np.full(len(seq), np.nan_to_num(error_ms))
    lag_ms, next_lag_ms, pause_ms = lags_ms
    return Starts(lag_ms, next_lag_ms, pause_ms, errors_ms, shared.step_ms[kept], compared[kept])


def _all_meet(ranks: int, matched: Match) -> bool:
    """Whether calls tie every rank to every other, directly or not."""
    groups = [set(members) for members in matched.groups if all(map(len, members.values()))]
    reached = {0}
    while more := set().union(*(group for group in groups if group & reached)) - reached:
        reached |= more
    return ranks > 1 and len(reached) == ranks and len(groups) == len(matched.groups)


def _pauses_ms(track: Track) -> Floats:
    """From each step's end to the next one's start. NaN where the next one isn't recorded."""
    steps = track.steps
    pauses_ms = np.diff(steps.start_ms, append=np.nan) - steps.step_ms
    return np.where(np.diff(steps.seq, append=-1) == 1, pauses_ms, np.nan)


def _over_least(values: Floats) -> Floats:
    excess: Floats = values - values.min(axis=0)
    return excess
