"""The ranks that the others wait for, and the phase in which they fall behind."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from moeprof.analysis.ranks.evidence import (
    LATE_SHARE,
    MIN_STEPS,
    excess,
    peer_median,
    suspects,
)
from moeprof.analysis.ranks.matching import Comparison
from moeprof.analysis.ranks.starts import Starts
from moeprof.analysis.ranks.weights import weighted_median
from moeprof.core.phases import PHASE_INDEX, PHASES
from moeprof.core.steps import Bools, Floats

#: The chance of naming one of a run's ranks for independent noise.
FALSE_ALARM = 1e-3
#: Lateness that costs this share of a step is worth a warning, if samples are too few to prove it.
_WORTH_SAMPLES = 2 * LATE_SHARE
#: A late start counts when it is this many times the error in placing the ranks on one axis.
_CLEAR_LAG = 3
_IDLE = PHASE_INDEX["idle"]


@dataclass(frozen=True)
class Straggler:
    #: Its place in the replica.
    member: int
    #: The compared steps in which it is late, the steps that they stand for, and all steps.
    late_samples: int
    late_steps: int
    steps: int
    #: In the median late step: how much longer a peer waits than it does, and the step's time.
    late_ms: float
    step_ms: float
    #: The phase with the most extra work, and that work's time here and on a peer.
    phase: str | None = None
    own_ms: float = 0.0
    peer_ms: float = 0.0


@dataclass(frozen=True)
class Verdict:
    #: The worst first.
    stragglers: tuple[Straggler, ...] = ()
    #: Nobody is named, but one rank may be for lack of samples only.
    undecided: bool = False


def find_stragglers(comparison: Comparison, starts: Starts) -> Verdict:
    ranks, steps = comparison.step_ms.shape
    if ranks < 2 or steps < MIN_STEPS:
        return Verdict()
    weights = comparison.weights
    lag_ms, next_lag_ms, pause_ms = (
        column[:, starts.compared]
        for column in (starts.lag_ms, starts.next_lag_ms, starts.pause_ms)
    )
    # A step is charged with the delay before it, and not with the one that it hands on.
    moved_ms = lag_ms - next_lag_ms
    charged_ms = comparison.step_ms + pause_ms + moved_ms
    step_ms = np.median(charged_ms, axis=0)
    waiting = comparison.waiting_ms.sum(axis=2)
    waited_for = peer_median(waiting) - waiting
    work_by_phase = comparison.phases_ms - comparison.waiting_ms
    work_by_phase[:, :, _IDLE] += pause_ms
    # Waiting less only counts as far as the rank's own work took longer.
    lateness = np.minimum(waited_for, excess(charged_ms - waiting))
    whole = list(suspects(lateness, step_ms, weights))
    late = {each.member: each.late for each in whole if each.chance < FALSE_ALARM / 2}
    for member, rows, delay_ms in _delays(work_by_phase, step_ms, weights, starts):
        if np.median(waited_for[member, rows]) > np.median(delay_ms[rows]) / 2:
            late.setdefault(member, rows & (waited_for[member] > 0))
    found = []
    for member, rows in late.items():
        charged = work_by_phase[:, rows].copy()
        charged[:, :, _closing_phase(work_by_phase, next_lag_ms, member)] += moved_ms[:, rows]
        found.append(
            Straggler(
                member,
                int(rows.sum()),
                round(weights[rows].sum()),
                round(weights.sum()),
                weighted_median(waited_for[member, rows], weights[rows]),
                weighted_median(step_ms[rows], weights[rows]),
                *_late_phase(charged, weights[rows], member),
            )
        )
    found.sort(key=lambda straggler: -straggler.late_ms * straggler.late_steps)
    sparse = 2 * steps < weights.sum()
    costly = any(each.cost > _WORTH_SAMPLES for each in whole)
    return Verdict(tuple(found), undecided=bool(sparse and costly and not found))


def _delays(
    work_by_phase: Floats, step_ms: Floats, weights: Floats, starts: Starts
) -> Iterator[tuple[int, Bools, Floats]]:
    """Ranks with a delay in one part of the step: the compared steps that have it, and its size.

    On a noisy host, a delay that is lost in the whole step still stands out there.
    """
    risk = FALSE_ALARM / 2 / (len(PHASES) + 1)
    for work in np.moveaxis(np.nan_to_num(work_by_phase), 2, 0):
        delay_ms = excess(work)
        for each in suspects(delay_ms, step_ms, weights):
            if each.chance < risk:
                yield each.member, each.late, delay_ms[each.member]
    # Every step is evidence of a late start. A lag that never varies could be a clock's offset.
    lag_ms = excess(starts.lag_ms)
    lag_ms -= np.quantile(lag_ms, 0.1, axis=1, keepdims=True).clip(min=0)
    lag_ms[lag_ms < _CLEAR_LAG * starts.error_ms] = 0
    for each in suspects(lag_ms, starts.step_ms, np.ones(len(starts.step_ms))):
        rows = each.late[starts.compared]
        if each.chance < risk and rows.sum() >= MIN_STEPS:
            yield each.member, rows, lag_ms[each.member, starts.compared]


def _closing_phase(work_ms: Floats, next_lag_ms: Floats, member: int) -> int:
    """The phase whose extra work goes with the rank's late start of the next step."""
    extra_ms = excess(np.nan_to_num(work_ms))[member]
    lag_ms = excess(next_lag_ms)[member, :, None]
    explained = (lag_ms**2 - (lag_ms - extra_ms) ** 2).sum(axis=0)
    return int(explained.argmax()) if explained.max() > max(explained[_IDLE], 1e-9) else _IDLE


def _late_phase(work_ms: Floats, weights: Floats, member: int) -> tuple[str | None, float, float]:
    """`work_ms` has the shape (ranks, steps, phases), with NaN for what wasn't measured."""
    split = np.isfinite(work_ms).any(axis=2).all(axis=0)
    if not split.any():
        return None, 0.0, 0.0
    work_ms, weights = np.nan_to_num(work_ms[:, split]), weights[split]
    own, peer = work_ms[member], np.median(np.delete(work_ms, member, axis=0), axis=0)
    phase = int(np.argmax([weighted_median(extra, weights) for extra in (own - peer).T]))
    own_ms, peer_ms = (max(weighted_median(ms[:, phase], weights), 0.0) for ms in (own, peer))
    return PHASES[phase], own_ms, peer_ms
