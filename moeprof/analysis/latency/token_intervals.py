"""The times between a request's tokens, and the parts of steps that they cover.

An engine that keeps its GPU busy launches a step before it sends the last one's tokens, so an ITL
can reach into the next step. It can also end within its own, as when the drafter runs last.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from moeprof.core.steps import Bools, Floats, Ints


class Timeline(NamedTuple):
    """A row for each step."""

    step_ms: Floats
    #: Until the next row begins.
    after_ms: Floats
    #: From its end to its tokens.
    output_delay_ms: Floats
    #: What was taken off that delay as the offset between two clocks, or NaN. It is an estimate,
    #: so both ends of an ITL use the same one.
    offset_ms: Floats
    #: The next row is the next step, with no wait for requests before it.
    followed: Bools


class TokenIntervals:
    """Each runs from the tokens of step `first` to those of `last`, and `requests` had it.

    Where no step follows `first` directly, or it is -1, the ITL begins with the next row.
    """

    def __init__(self, times: Timeline, first: Ints, last: Ints, requests: Floats) -> None:
        self._first, self.last, self.requests = first, last, requests
        edges_ms = _so_far(times.step_ms, times.after_ms)
        starts_ms, ends_ms = edges_ms[0::2], edges_ms[1::2]
        outputs_ms = np.maximum.accumulate(ends_ms + times.output_delay_ms)
        joined = (first >= 0) & times.followed[first]
        shift_ms = np.nan_to_num(times.offset_ms[first] - times.offset_ms[last])
        since_ms = np.where(joined, outputs_ms[first] + shift_ms, starts_ms[first + 1])
        until_ms = np.maximum(outputs_ms[last], since_ms)
        self.length_ms: Floats = until_ms - since_ms
        places = np.interp([since_ms, until_ms], edges_ms, np.arange(len(edges_ms)))
        #: For both ends of each: the step or gap that it lies in, and how far through.
        self._pieces = np.minimum(places.astype(np.int64), len(edges_ms) - 2)
        self._shares = places - self._pieces

    def total(self, in_step: Floats, in_gap: Floats) -> Floats:
        """Of a quantity in each step and the time after it. Part of one gives part of its own."""
        so_far = _so_far(in_step, in_gap)
        since, until = so_far[self._pieces] + self._shares * np.diff(so_far)[self._pieces]
        return np.asarray(until - since)

    def includes(self, steps: Bools) -> Bools:
        """Whether one of `steps` ran after `first`, up to `last`, whenever the tokens went out."""
        so_far = np.append(0, np.cumsum(steps))
        return np.asarray(so_far[self.last + 1] > so_far[self._first + 1])


def _so_far(in_step: Floats, in_gap: Floats) -> Floats:
    """At the start of each step, at its end, and at last after the final gap."""
    return np.append(0.0, np.cumsum(np.column_stack([in_step, in_gap]), dtype=float))
