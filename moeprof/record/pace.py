"""Whether the host set the pace of a step that launches CUDA graphs.

Between its graphs an engine runs eager code. If the device reaches a mark as soon as the host has
queued it, then the stretch before that mark took the host's time, whatever its kernels took.
"""

from collections.abc import Sequence
from typing import NamedTuple

#: The device has kept up with the host if it is no further behind than this, plus this share of
#: the stretch that it has just run.
_KEPT_UP_MS, _KEPT_UP_SHARE = 0.1, 0.1


class Queued(NamedTuple):
    """When the host queued a mark, and whether the device had passed the one before it."""

    host_ms: float
    previous_passed: bool


def host_paced_ms(queued: Sequence[Queued], reached_ms: Sequence[float]) -> float:
    """The time in stretches that the host paced. `reached_ms` counts from the step's start."""
    # The two clocks differ by an unknown offset. Each mark that was seen passed puts a bound on it.
    offsets_ms = [
        mark.host_ms - earlier_ms
        for mark, earlier_ms in zip(queued[1:], reached_ms, strict=False)
        if mark.previous_passed
    ]
    if not offsets_ms:
        return 0.0
    offset_ms = min(offsets_ms)
    paced_ms, last_ms = [0.0], 0.0
    for mark, device_ms in zip(queued, reached_ms, strict=True):
        stretch_ms, last_ms = max(device_ms - last_ms, 0.0), max(device_ms, last_ms)
        behind_ms = device_ms + offset_ms - mark.host_ms
        if behind_ms < _KEPT_UP_MS + _KEPT_UP_SHARE * stretch_ms:
            paced_ms.append(stretch_ms)
    # Eager work that ends by synchronising looks the same, so the longest stretch doesn't count.
    return sum(paced_ms) - max(paced_ms)
