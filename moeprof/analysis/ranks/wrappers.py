"""Time in a communication span that lies outside the calls timed within it.

It is usually work, such as packing tokens. But the span may also hold a transport that moeprof
can't see, and then ranks wait there.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from moeprof.analysis.ranks.evidence import LATE_SHARE
from moeprof.analysis.ranks.matching import Comparison

UNSPLIT_WARNING = (
    "Ranks spend unequal time in communication spans outside the calls timed within them. That "
    "time isn't split and may include waiting. Give such a span size_bytes to make it the call."
)


def hides_waiting(comparison: Comparison) -> bool:
    """Whether some ranks spend longer there, and not at the price of their peers' waiting."""
    if not comparison.step_ms.size:
        return False
    remainder_ms, waiting_ms, step_ms = (
        np.average(column, axis=1, weights=comparison.weights)
        for column in (
            comparison.remainder_ms,
            comparison.waiting_ms.sum(axis=2),
            comparison.step_ms,
        )
    )
    uneven_ms = min(np.ptp(remainder_ms), np.ptp(remainder_ms + waiting_ms))
    return bool(uneven_ms > max(LATE_SHARE * step_ms.mean(), np.ptp(remainder_ms) / 2))


def with_remainder_unsplit(comparison: Comparison) -> Comparison:
    remainder_ms = comparison.remainder_ms
    return replace(
        comparison,
        communication_ms=comparison.communication_ms + remainder_ms,
        unsplit_ms=comparison.unsplit_ms + remainder_ms,
    )
