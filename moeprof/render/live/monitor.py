"""The loop behind every live view: read what is new, count it, and rest."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from math import inf
from statistics import median_low
from typing import Literal

from moeprof.analysis.latency.running_count import Interval, MeanStep, RunningCount
from moeprof.analysis.ranks import RanksResult, analyse_ranks
from moeprof.core.profile import Profile, Track
from moeprof.readers.recorded.follower import Follower, Tail

#: Longer than a recorder's period, and half of the most that it takes to write a step.
LOOK_EVERY_S = 1.0
#: Where ranks are many, looks are spaced so that they take about this share of a core.
_CORE_SHARE = 0.035
#: Phases and ranks come from samples, which are rare, so they are worked out less often.
_THOROUGH_EVERY_S = 10
#: A server that has requests, and has written nothing for this long, is "silent".
_SILENT_S = 2.0

State = Literal["no trace", "no steps", "serving", "idle", "silent", "closed"]
#: In these, that no step comes says nothing of the server's traffic.
UNRECORDED: tuple[State, ...] = ("no trace", "no steps", "closed")


class Monitor:
    def __init__(self, follower: Follower, backlog_s: float = inf) -> None:
        """The first look counts the last `backlog_s` of what is already there."""
        self.follower = follower
        #: The last steps of each rank, with the recording that they come from.
        self.tracks: dict[Track, Tail] = {}
        #: As of the last thorough look: every rank's last steps in full, and what they show.
        self.histories = self.tracks
        self.ranks = RanksResult()
        self.mean_step: MeanStep | None = None
        self.count = RunningCount(backlog_s)
        self._looked_s = time.monotonic()
        self._thorough_s, self._thorough_every_s = 0.0, LOOK_EVERY_S

    def look(self) -> Interval:
        """What has happened since the last look."""
        self.follower.look()
        before_s, self._looked_s = self._looked_s, time.monotonic()
        tails = self.follower.current
        if all(tail.spent for tail in tails):
            return self.count.rest(self._looked_s - before_s)
        thorough = self._looked_s > self._thorough_s or all(tail.quiet for tail in tails)
        self.tracks = self.follower.tracks(every_history=thorough)
        quiet = {track for track, tail in self.tracks.items() if tail.quiet}
        closed = {track for track, tail in self.tracks.items() if tail.closed}
        found = self.count.count([*self.tracks], quiet, closed)
        if thorough and self.tracks:
            self._thorough_every_s = min(2 * self._thorough_every_s, _THOROUGH_EVERY_S)
            self.histories, self._thorough_s = self.tracks, self._looked_s + self._thorough_every_s
            self.ranks = analyse_ranks(Profile(tuple(self.tracks)))
            self.mean_step = self.count.mean_decode_step()
        return found

    def looks(self, wait: Callable[[float], object] = time.sleep) -> Iterator[Interval]:
        """Without end. The caller's own work counts towards the share of a core."""
        costs_s = deque([0.0], maxlen=5)
        while True:
            began_s, cpu_s = time.monotonic(), time.process_time()
            yield self.look()
            costs_s.append(time.process_time() - cpu_s)
            period_s = max(LOOK_EVERY_S, median_low(costs_s) / _CORE_SHARE)
            wait(max(began_s + period_s - time.monotonic(), LOOK_EVERY_S / 2))

    @property
    def silent_s(self) -> float:
        """The longest that a replica has written nothing, without having said that it waits."""
        replicas: dict[int, float] = {}
        for tail in self.tracks.values():
            busy = tail.quiet_looks and not (tail.idle or tail.closed)
            own_s, replica = (time.time() - tail.written_s) * bool(busy), tail.header.replica
            replicas[replica] = min(own_s, replicas.get(replica, inf))
        return max([0.0, *replicas.values()])

    @property
    def state(self) -> State:
        if not (tails := self.follower.current):
            return "no trace"
        if all(tail.closed for tail in tails):
            return "closed"
        if not self.tracks:
            return "no steps"
        if self.silent_s > _SILENT_S:
            return "silent"
        tails = [*self.tracks.values()]
        resting = all(tail.quiet_looks for tail in tails) and any(tail.idle for tail in tails)
        return "idle" if resting else "serving"
