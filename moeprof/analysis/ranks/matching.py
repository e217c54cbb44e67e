"""The same step, and the same call, on every rank. Only sequence counts, never a clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from moeprof.analysis.ranks.layout import Replica
from moeprof.core.phases import COMMUNICATION_PHASES, DECODE, PHASE_INDEX, PHASES
from moeprof.core.profile import Collectives, Track
from moeprof.core.steps import Bools, Floats, Ints

_COMMUNICATION = [PHASE_INDEX[phase] for phase in COMMUNICATION_PHASES]


@dataclass(frozen=True, eq=False)
class Match:
    """The steps whose calls agree on all of a replica's ranks."""

    seq: Ints
    #: For each group, its members (by place in the replica) and their rows in `collectives`.
    #: The members' rows pair up one to one.
    groups: tuple[dict[int, Ints], ...]
    #: Steps that all ranks sampled, but in which their calls differ.
    mismatched: int


@dataclass(frozen=True, eq=False)
class Comparison:
    """Matched steps, side by side. Arrays have the shape (ranks, steps), or that and phases."""

    step_ms: Floats
    phases_ms: Floats
    communication_ms: Floats
    unsplit_ms: Floats
    waiting_ms: Floats
    sent_bytes: Floats
    #: Time in the communication phases that is in none of their calls.
    remainder_ms: Floats
    #: In the shape (steps,): how many steps each stands for.
    weights: Floats

    @classmethod
    def concatenate(cls, parts: Sequence[Comparison]) -> Comparison:
        *columns, weights = zip(*(vars(part).values() for part in parts), strict=True)
        joined = [np.concatenate(column, axis=1) for column in columns]
        return cls(*[*joined, np.concatenate(weights)])

    def take(self, steps: Bools) -> Comparison:
        *columns, weights = vars(self).values()
        return Comparison(*[*(column[:, steps] for column in columns), weights[steps]])


def rows_of(track: Track, seq: Ints) -> Ints:
    """Where the steps `seq`, which the track has, are in its table."""
    order = np.argsort(track.steps.seq, kind="stable")
    return order[np.searchsorted(track.steps.seq, seq, sorter=order)]


def common_seq(seqs: Sequence[Ints]) -> Ints:
    return reduce(np.intersect1d, seqs[1:], np.unique(seqs[0]))


def usable(track: Track) -> Bools:
    """Whole decode steps; failing those, the best that the track has."""
    steps = track.steps
    wanted: Bools = np.isfinite(steps.step_ms)
    for preferred in (steps.kind == DECODE, ~steps.untimed):
        if (wanted & preferred).any():
            wanted = wanted & preferred
    return wanted


def match(replica: Replica) -> Match:
    calls = [track.collectives for track in replica.tracks if track.collectives is not None]
    if len(calls) < len(replica.tracks):
        return Match(np.empty(0, np.int64), (), 0)
    timed = [track.steps.seq[usable(track)] for track in replica.tracks]
    seq = common_seq(timed + [np.unique(own.seq) for own in calls])
    groups = _matchable_groups(replica, calls, seq)
    agree = _same_settings(replica.tracks, seq)
    for own in calls:
        agree &= ~np.isin(seq, own.seq[~np.isfinite(own.duration_ms)])
    for members in groups:
        counts = [_per_step(seq, calls[member].seq[rows]) for member, rows in members.items()]
        agree &= np.all(np.equal(counts, counts[0]), axis=0)
    kept = seq[agree]
    for members in groups:
        for member, rows in members.items():
            members[member] = rows[np.isin(calls[member].seq[rows], kept)]
    return Match(kept, tuple(groups), len(seq) - len(kept))


def _matchable_groups(
    replica: Replica, calls: Sequence[Collectives], seq: Ints
) -> list[dict[int, Ints]]:
    if not replica.complete:
        return []
    groups: dict[str, dict[int, Ints]] = defaultdict(dict)
    for member, own in enumerate(calls):
        rows = np.flatnonzero(np.isin(own.seq, seq))
        rows = rows[np.argsort(own.seq[rows], kind="stable")]
        for index in np.unique(own.group[rows]):
            groups[own.groups[index]][member] = rows[own.group[rows] == index]
    return [
        members
        for name, members in groups.items()
        if len(members) > 1 and name not in replica.unmatched_groups
    ]


def _same_settings(tracks: Sequence[Track], seq: Ints) -> Bools:
    """Steps of one number but different settings are different steps: the counts have slipped."""
    configured = np.array([track.steps.configured_k[rows_of(track, seq)] for track in tracks])
    differ: Bools = np.fmax.reduce(configured) > np.fmin.reduce(configured)
    return ~differ


def _per_step(seq: Ints, call_seq: Ints, values: Floats | None = None) -> Floats:
    return np.bincount(np.searchsorted(seq, call_seq), values, len(seq)).astype(np.float64)


def waiting_by_call(tracks: Sequence[Track], matched: Match) -> list[Floats]:
    """For each rank and call, or NaN if the call isn't matched.

    The last rank to arrive waits for nobody, so the shortest of a call's times is its transfer.
    """
    durations = [t.collectives.duration_ms if t.collectives else np.empty(0) for t in tracks]
    waiting = [np.full(len(own), np.nan) for own in durations]
    for members in matched.groups:
        transfer = reduce(np.minimum, (durations[m][rows] for m, rows in members.items()))
        for member, rows in members.items():
            waiting[member][rows] = durations[member][rows] - transfer
    return waiting


def compare(replica: Replica, matched: Match) -> Comparison:
    seq, tracks = matched.seq, replica.tracks
    communication, unsplit, sent, drafting = np.zeros((4, len(tracks), len(seq)))
    waiting = np.zeros((len(tracks), len(seq), len(PHASES)))
    for member, waited in enumerate(waiting_by_call(tracks, matched)):
        if (calls := tracks[member].collectives) is None:
            continue
        inside, split = np.isin(calls.seq, seq), np.isfinite(waited)
        whole = inside & ~split
        communication[member] = _per_step(seq, calls.seq[inside], calls.duration_ms[inside])
        unsplit[member] = _per_step(seq, calls.seq[whole], calls.duration_ms[whole])
        sent[member] = _per_step(seq, calls.seq[inside], calls.size_bytes[inside])
        draft = inside & ~np.isin(calls.phase, _COMMUNICATION)
        drafting[member] = _per_step(seq, calls.seq[draft], calls.duration_ms[draft])
        places = (np.searchsorted(seq, calls.seq[split]), calls.phase[split])
        np.add.at(waiting[member], places, waited[split])
    steps = [(track.steps, rows_of(track, seq)) for track in tracks]
    phases_ms = np.array([table.phases_ms[rows] for table, rows in steps])
    spans_ms = np.nansum(phases_ms[:, :, _COMMUNICATION], axis=2)
    return Comparison(
        step_ms=np.array([table.step_ms[rows] for table, rows in steps]),
        phases_ms=phases_ms,
        communication_ms=communication,
        unsplit_ms=unsplit,
        waiting_ms=waiting,
        sent_bytes=sent,
        remainder_ms=np.maximum(spans_ms - (communication - drafting), 0),
        weights=np.ones(len(seq)),
    )
