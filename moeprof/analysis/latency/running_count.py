"""Counting a recording while it grows: each step once, and judged as a report would judge it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from moeprof.analysis.latency.itl_tally import ItlTally
from moeprof.analysis.latency.service import Itls, Judged, itls_of, judge_stretches
from moeprof.analysis.latency.stretches import Stretch, replicas
from moeprof.analysis.latency.totals import phases_of_steps
from moeprof.analysis.report_data import Stall
from moeprof.analysis.stats import known
from moeprof.core.phases import DECODE, KINDS, PHASES
from moeprof.core.profile import Track
from moeprof.core.steps import Bools, Floats, Steps
from moeprof.core.traffic import Percentiles

#: Every rank writes within this time. The watchdog may take an eighth of a stall longer to tell.
_WRITTEN_MS, _LONGEST_TELLING_MS = 500, 1000
#: For how long a step that was counted may still turn out to be a stall.
_LATE_S = 60


@dataclass
class Interval:
    """What happened over some time. Intervals add up."""

    span_s: float = 0.0
    #: By kind of step, and "gaps".
    time_s: Counter[str] = field(default_factory=Counter)
    #: NaN where drafts were verified and their acceptance is unknown.
    tokens: float = 0.0
    #: The steps of any kind that give their batch size, and the sum of those sizes.
    steps: int = 0
    requests: float = 0.0
    #: Requests in the decode steps whose acceptance is known, and the tokens that they gained.
    verified: float = 0.0
    gained: float = 0.0
    itls: list[Itls] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)

    @classmethod
    def total(cls, parts: Iterable[Interval]) -> Interval:
        whole = cls()
        for part in parts:
            for name, value in vars(part).items():
                setattr(whole, name, getattr(whole, name) + value)
        return whole

    def figures(self) -> Figures:
        tally = ItlTally()
        if self.itls:
            causes = {cause for each in self.itls for cause in each.parts_ms}
            tally.add(
                np.concatenate([each.length_ms for each in self.itls]),
                np.concatenate([each.requests for each in self.itls]),
                {
                    cause: np.concatenate([_part_ms(each, cause) for each in self.itls])
                    for cause in causes
                },
            )
        return Figures(
            span_s=self.span_s,
            total_tok_s=known(self.tokens / self.span_s) if self.span_s else None,
            tok_s=known(1000 * self.tokens / tally.total_ms) if tally.total_ms else None,
            itl_ms=tally.percentiles() or Percentiles(),
            itl_by_cause={share.cause: share.percent for share in tally.shares()},
            batch=self.requests / self.steps if self.steps else None,
            accept_len=self.gained / self.verified if self.verified else None,
        )


@dataclass(frozen=True, kw_only=True)
class Figures:
    span_s: float
    #: Of the whole server, and of one request. Neither counts a request's first token.
    total_tok_s: float | None
    tok_s: float | None
    itl_ms: Percentiles
    #: In percent, largest first.
    itl_by_cause: dict[str, float]
    batch: float | None
    accept_len: float | None


class MeanStep(NamedTuple):
    step_ms: float
    phases_ms: dict[str, float]
    samples: int
    #: Whose steps these are: one rank of each replica.
    ranks: frozenset[int]


def _part_ms(itls: Itls, cause: str) -> Floats:
    return itls.parts_ms[cause] if cause in itls.parts_ms else np.zeros(len(itls.length_ms))


class RunningCount:
    """Takes a server's last steps again and again. The new ones are judged against them all."""

    def __init__(self, backlog_s: float) -> None:
        """Of the steps that come first, the last `backlog_s` count, and all of their stalls."""
        self._judged: list[Judged] = []
        self._backlog_s: float = backlog_s
        #: By run and replica: the last step that was counted, and the end of the last preemption.
        self._counted: dict[tuple[str, int], int] = {}
        self._resumed_s: dict[tuple[str, int], float] = {}
        #: The stalls that have been given, by run, replica and step, with when they ended.
        self._listed: dict[tuple[str, int, int], float] = {}
        #: The Unix time up to which all is counted.
        self.until_s = -inf

    def mean_decode_step(self) -> MeanStep | None:
        """Over all the steps that `count` was last given, without stalls."""
        parts = []
        for stretch, stalls, *_ in self._judged:
            usual = stretch.own & (stretch.steps.kind == DECODE)
            usual[list(stalls)] = False
            parts.append(stretch.steps.take(usual))
        if not len(steps := Steps.concatenate(parts)):
            return None
        step_ms, totals_ms = float(steps.step_ms.mean()), phases_of_steps(steps)
        phases = zip(PHASES, totals_ms.tolist(), strict=True)
        phases_ms = {p: float(step_ms * ms / totals_ms.sum()) for p, ms in phases if ms > 0}
        ranks = frozenset(each.stretch.track.rank or 0 for each in self._judged)
        return MeanStep(step_ms, phases_ms, int(steps.split.sum()), ranks)

    def rest(self, rested_s: float) -> Interval:
        """No step has come for that long."""
        self.until_s += rested_s
        return Interval(span_s=rested_s)

    def count(
        self, tracks: Sequence[Track], quiet: Collection[Track], closed: Collection[Track]
    ) -> Interval:
        """What has not been counted yet. Nothing has been written lately to the `quiet` tracks."""
        self._judged, found = list(judge_stretches(replicas(tracks))), Interval()
        ends_s = [_ends_s(each.stretch) for each in self._judged]
        from_s, since_s, until_s = -inf, inf, self.until_s
        if ends_s and self.until_s == -inf:
            from_s = max(each[-1] for each in ends_s) - self._backlog_s
        for (stretch, stalls, sharer, preemptions), end_s in zip(self._judged, ends_s, strict=True):
            steps, track = stretch.steps, stretch.track
            new = steps.seq > self._counted.get(key := (track.run, track.replica), -1)
            new &= _settled(stretch, quiet=track in quiet, closed=track in closed)
            if new.any():
                self._counted[key] = int(steps.seq[new][-1])
                until_s = max(until_s, float(end_s[new][-1]))
            # An older step may show as a stall only now that steps like it have come.
            for row, stall in stalls.items():
                step = sharer.run, sharer.replica, int(steps.seq[row])
                late = step[2] <= self._counted.get(key, -1) and end_s[row] > end_s[-1] - _LATE_S
                if (new[row] or late) and step not in self._listed:
                    self._listed[step] = _end_s(stall)
                    found.stalls.append(stall)
            if (rows := new & (end_s > from_s)).any():
                since_s = min(since_s, end_s[rows][0] - stretch.period_ms[rows][0] / 1000)
                _add(found, stretch, itls_of(stretch, stalls, rows), rows)
            resumed = [each for each in preemptions if _end_s(each) > self._resumed_s.get(key, 0)]
            if resumed:
                self._resumed_s[key] = max(map(_end_s, resumed))
                found.stalls += resumed
                lengths_ms = np.array([s.duration_ms for s in resumed if _end_s(s) > from_s])
                ones, parts_ms = np.ones(len(lengths_ms)), {"preemption": lengths_ms}
                found.itls.append(Itls(ones, lengths_ms, parts_ms))
        found.stalls.sort(key=lambda stall: stall.unix_s)
        oldest_s = min((each[-1] for each in ends_s), default=-inf) - 2 * _LATE_S
        self._listed = {step: at_s for step, at_s in self._listed.items() if at_s > oldest_s}
        if since_s < inf:
            found.span_s = until_s - (self.until_s if self.until_s > -inf else float(since_s))
        self.until_s = until_s
        return found


def _ends_s(stretch: Stretch) -> Floats:
    return stretch.traffic.unix_s(stretch.steps.start_ms + stretch.period_ms)


def _end_s(stall: Stall) -> float:
    return stall.unix_s + stall.duration_ms / 1000


def _settled(stretch: Stretch, *, quiet: bool, closed: bool) -> Bools:
    """The first steps, whose gap is known, and whose evidence every rank has had time to write."""
    steps, settled = stretch.steps, stretch.own.copy()
    last = stretch.track.steps.take(slice(-1, None))
    if not closed and not (quiet and stretch.label("waits")[-1] > 0):
        settled &= steps.seq < last.seq[0]
    if not (quiet or closed):
        told_ms = np.minimum(stretch.period_ms / 8, _LONGEST_TELLING_MS) + _WRITTEN_MS
        settled &= steps.start_ms + stretch.period_ms + told_ms < last.start_ms[0] + last.step_ms[0]
    return np.logical_and.accumulate(settled)


def _add(into: Interval, stretch: Stretch, itls: Itls, rows: Bools) -> None:
    steps = stretch.steps
    by_kind_ms = np.bincount(steps.kind[rows], stretch.step_ms[rows], len(KINDS))
    times_ms = [*by_kind_ms.tolist(), float(stretch.gap_ms[rows].sum())]
    into.time_s.update(
        {name: ms / 1000 for name, ms in zip((*KINDS, "gaps"), times_ms, strict=True)}
    )
    into.tokens += float(stretch.decode_tokens()[rows].sum())
    into.steps += int(np.isfinite(steps.batch[rows]).sum())
    into.requests += float(np.nansum(steps.batch[rows]))
    verified = rows & (steps.kind == DECODE) & np.isfinite(steps.accept_len)
    into.verified += float(stretch.batch[verified].sum())
    into.gained += float(stretch.batch[verified] @ steps.accept_len[verified])
    into.itls.append(itls)
