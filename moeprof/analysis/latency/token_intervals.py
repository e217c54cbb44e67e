"""The times between a request's tokens, and the parts of steps that they cover.

An engine that keeps its GPU busy launches a step before it sends the last one's tokens. So an ITL
can reach into the next step, and the ITL after it then begins as much later.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from moeprof.core.steps import Bools, Floats, Ints


class Timeline(NamedTuple):
    """A row for each step."""

    step_ms: Floats
    gap_ms: Floats
    #: From its end to its tokens, or NaN. Only differences are used, so any offset cancels.
    output_delay_ms: Floats
    #: The next row is the next step, with no wait for requests before it.
    followed: Bools


class TokenIntervals:
    """Each runs from the tokens of step `first` to those of `last`. Step -1 ends as 0 begins."""

    def __init__(self, times: Timeline, first: Ints, last: Ints, requests: Floats) -> None:
        #: `requests` is how many had each.
        self._first, self.last, self.requests = first, last, requests
        edges_ms = _so_far(times.step_ms, times.gap_ms)
        since_ms, until_ms = edges_ms[(2 * first + 1).clip(0)], edges_ms[2 * last + 1]
        first_delay_ms = np.append(np.where(times.followed, times.output_delay_ms, np.nan), np.nan)
        later_ms = np.nan_to_num(times.output_delay_ms[last] - first_delay_ms[first])
        self.length_ms: Floats = (until_ms - since_ms + later_ms).clip(0)
        # A delay can't reach past a wait, or past the last step.
        limits_ms = np.append(edges_ms[2::2][~times.followed], edges_ms[-1])
        ahead_ms = limits_ms[np.searchsorted(limits_ms, until_ms)] - until_ms
        #: The part of each that lies in no step and no gap.
        self.outside_ms: Floats = (later_ms - ahead_ms).clip(0)
        since_ms = np.minimum(since_ms - later_ms.clip(max=0), until_ms)
        until_ms += later_ms.clip(0, ahead_ms)
        places = np.interp([since_ms, until_ms], edges_ms, np.arange(len(edges_ms)))
        #: For both ends of each: the step or gap that it lies in, and how far through.
        self._pieces = np.minimum(places.astype(np.int64), len(edges_ms) - 2)
        self._shares = places - self._pieces

    def total(self, in_step: Floats, in_gap: Floats) -> Floats:
        """Of a quantity in each step and the gap after it. Part of a step gives part of its own."""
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
