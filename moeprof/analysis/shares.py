"""From the phases of the steps that were split to each phase's share of a typical step."""

import numpy as np

from moeprof.analysis.stats import ratio
from moeprof.core.phases import PHASES
from moeprof.core.steps import Floats, Ints

#: The least and the most of the host-paced time that may be put down to sampling.
_PACED_EXCESS = (-0.5, 0.75)


def phase_shares(ids: Ints, phases_ms: Floats, count: int) -> Floats:
    """Shape (count, phases): shares of each id's time. NaN where a phase was never told apart."""
    sums = np.full((count, len(PHASES)), np.nan)
    for index, column in enumerate(phases_ms.T):
        told = np.isfinite(column)
        seen = np.bincount(ids[told], minlength=count) > 0
        sums[seen, index] = np.bincount(ids[told], column[told], minlength=count)[seen]
    return ratio(sums, np.nansum(sums, axis=1, keepdims=True))


def as_unsampled(ids: Ints, phases_ms: Floats, paced_ms: Floats, step_ms: Floats) -> Floats:
    """`phases_ms`, moved towards each id's `step_ms` in the stretches that the host paced.

    Sampling is work for the host, so it lengthens only those. Scaling all phases down instead
    would make the kernels look faster than they are.
    """
    paced_ms = np.fmin(np.nan_to_num(paced_ms), np.nan_to_num(phases_ms)).round(9)
    count = len(step_ms)
    excess_ms = np.bincount(ids, np.nansum(phases_ms, axis=1) - step_ms[ids], minlength=count)
    share = ratio(excess_ms, np.bincount(ids, paced_ms.sum(axis=1), minlength=count))
    moved_ms: Floats = np.clip(np.nan_to_num(share), *_PACED_EXCESS)[ids, None] * paced_ms
    return phases_ms - moved_ms
