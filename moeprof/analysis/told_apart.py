"""Which steps tell the most phases apart.

A phase that a step can't tell apart is NaN, and its time lies in another phase, mostly `other`.
Such a step can't be averaged with, or subtracted from, one that does tell it apart.
"""

from collections.abc import Mapping

import numpy as np

from moeprof.core.phases import MODEL_PHASES, PHASE_INDEX, PHASES
from moeprof.core.steps import Bools, Floats, Ints

#: A set of phases is a number with a bit for each. `other` has none, since it is never hidden.
_BITS = np.array([(phase != "other") << index for index, phase in enumerate(PHASES)], np.uint16)
_MODEL_BITS = sum(1 << PHASE_INDEX[phase] for phase in MODEL_PHASES)
_SETS = range(1 << len(PHASES))
#: Each set's place in an order without ties, in which the model's phases count first.
_PLACE = np.argsort(
    sorted(_SETS, key=lambda bits: ((bits & _MODEL_BITS).bit_count(), bits.bit_count()))
)


def fullest(phases_ms: Floats, ids: Ints | None = None) -> Bools:
    """The rows that tell the most phases apart among those of their id. They tell the same ones.

    A phase that took no time in any of an id's rows hides nothing, and so doesn't count.
    """
    told = np.isfinite(phases_ms) @ _BITS
    if not len(told) or told.min() == told.max():
        return np.ones(len(told), dtype=bool)
    ids = np.zeros(len(told), dtype=np.int64) if ids is None else ids
    ran = np.zeros(ids.max() + 1, dtype=np.uint16)
    np.bitwise_or.at(ran, ids, (phases_ms > 0) @ _BITS)
    place, best = _PLACE[told & ran[ids]], np.zeros(len(ran), dtype=_PLACE.dtype)
    np.maximum.at(best, ids, place)
    chosen: Bools = place == best[ids]
    return chosen


def hides_any(phases_ms: Floats, beside: Floats) -> Bools:
    """The rows that lack a phase which takes time in the same row of `beside`."""
    hides: Bools = (np.isnan(phases_ms) & (beside > 0)) @ _BITS > 0
    return hides


def incomparable(a: Mapping[str, float | None], b: Mapping[str, float | None]) -> set[str]:
    """The phases that only one of two cells tells apart, and those that may hold their time."""
    if not (a and b):
        return set()
    found = {
        phase
        for one, another in ((a, b), (b, a))
        for phase, time_ms in {**dict.fromkeys(MODEL_PHASES), **one}.items()
        if time_ms is None and another.get(phase)
    }
    if "router" in found:  # it may be fused into their kernel
        found.add("experts")
    return found | {"other"} if found else found
