"""Whether replicas count the same steps, as those that share experts do if idle steps count."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moeprof.core.profile import Track
from moeprof.core.steps import Floats, Ints

#: How much faster one clock may run than another.
MAX_CLOCK_DRIFT = 5e-5
#: Differences below this are rounding.
_RESOLUTION_MS = 1e-3

#: Step numbers, and a moment of each step on one rank's clock.
_Moments = tuple[Ints, Floats]


def keep_in_step(tracks: Sequence[Track]) -> bool:
    """Then each takes as long as the others to reach any step that they share.

    Their last steps may differ, since a running server's files are written at different times.
    """
    first = tracks[0]
    if not all(len(track.steps) for track in tracks):
        return False
    step_ms = float(np.median(first.steps.step_ms))
    starts, call_ends = _starts(first), _last_call_ends(first)
    for track in tracks[1:]:
        # A slow host starts its steps late, but still leaves their calls with the others.
        if not (
            _keep_pace(_starts(track), starts, step_ms)
            or _keep_pace(_last_call_ends(track), call_ends, step_ms)
        ):
            return False
        same_end = abs(track.steps.seq.max() - first.steps.seq.max()) <= 1
        if not same_end and _counts_are_offset(_starts(track), starts):
            return False
    return True


def _starts(track: Track) -> _Moments:
    return track.steps.seq, track.steps.start_ms


def _last_call_ends(track: Track) -> _Moments:
    calls = track.collectives
    if calls is None or calls.start_ms is None:
        return np.empty(0, np.int64), np.empty(0)
    seq, rows = np.unique(calls.seq[::-1], return_index=True)
    return seq, (calls.start_ms + calls.duration_ms)[::-1][rows]


def _side_by_side(own: _Moments, other: _Moments, shift: int = 0) -> tuple[Floats, Floats]:
    _, rows, other_rows = np.intersect1d(own[0] + shift, other[0], return_indices=True)
    return own[1][rows], other[1][other_rows]


def _keep_pace(own: _Moments, other: _Moments, step_ms: float) -> bool:
    own_ms, other_ms = _side_by_side(own, other)
    if len(own_ms) < min(3, max(len(own[0]), len(other[0]), 1)):
        return False
    lead_ms = own_ms - other_ms
    astray_ms = np.abs(lead_ms - np.median(lead_ms))
    allowed_ms = step_ms / 2 + MAX_CLOCK_DRIFT * (other_ms[-1] - other_ms[0])
    # Jitter passes, but a count that has slipped stays wrong to the end.
    return bool(np.quantile(astray_ms, 0.9) <= allowed_ms and astray_ms[-3:].min() <= allowed_ms)


def _counts_are_offset(own: _Moments, other: _Moments) -> bool:
    """Steady steps keep pace under any numbering. Their jitter shows which numbers belong together.

    A shift of one step isn't judged: a slow host looks the same.
    """
    lengths_ms = np.nan_to_num(np.diff(_side_by_side(own, other)))
    steps = lengths_ms.shape[1]
    if steps < 8:
        return False
    above = np.sign(lengths_ms - np.median(lengths_ms, axis=1, keepdims=True))
    own_spectrum, other_spectrum = np.fft.rfft(above, 2 * steps)
    likeness = np.fft.irfft(own_spectrum.conj() * other_spectrum)
    shifts = np.arange(-(steps * 3 // 4), steps * 3 // 4 + 1)
    best = int(shifts[likeness[shifts].argmax()])
    as_counted_ms = min(_jitter_ms(own, other, shift) for shift in (-1, 0, 1))
    return 2 * _jitter_ms(own, other, best) + _RESOLUTION_MS < as_counted_ms


def _jitter_ms(own: _Moments, other: _Moments, shift: int) -> float:
    """How much the lead changes from step to step."""
    own_ms, other_ms = _side_by_side(own, other, shift)
    changes_ms = np.abs(np.diff(own_ms - other_ms))
    return float(np.mean(changes_ms)) if len(changes_ms) >= 8 else np.inf
