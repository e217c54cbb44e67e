"""What the ranks at hand can't show, in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from moeprof.analysis.ranks.evidence import LATE_SHARE, MIN_STEPS
from moeprof.analysis.ranks.layout import Replica, Run, name_numbers, rank_of
from moeprof.analysis.ranks.matching import Comparison
from moeprof.analysis.ranks.starts import Starts
from moeprof.analysis.ranks.stragglers import Verdict
from moeprof.core.phases import COMMUNICATION_PHASES, PHASE_INDEX
from moeprof.core.profile import Track

#: Compared steps are untypical if their mean time and that of all steps differ by this factor.
UNTYPICAL_FACTOR = 1.2


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def communicates(track: Track) -> bool:
    if track.collectives is not None and len(track.collectives.seq):
        return True
    totals = track.phases_total_ms or {}
    return any(
        totals.get(phase) or (track.steps.phases_ms[:, PHASE_INDEX[phase]] > 0).any()
        for phase in COMMUNICATION_PHASES
    )


def run_caveats(run: Run) -> Iterator[str]:
    if run.missing:
        verb = "are" if run.missing.split()[0].endswith("s") or ";" in run.missing else "is"
        whole = all(replica.complete for replica in run.replicas)
        withheld = "Expert load per rank is" if whole else "Waiting, stragglers and expert load are"
        yield sentence(
            f"{run.missing} {verb} missing. {withheld} withheld: read every rank's trace together."
        )
    if len(run.tracks) == 1 and communicates(run.tracks[0]):
        yield (
            "With one rank's trace, communication can't be split: "
            "it may include waiting for other ranks."
        )
    for replica in run.replicas:
        yield from _early_stops(replica, _of_replica(replica, run))


def _of_replica(replica: Replica, run: Run) -> str:
    return f" of replica {replica.number}" if len(run.replicas) > 1 else ""


def _early_stops(replica: Replica, of_replica: str) -> Iterator[str]:
    by_last_step = defaultdict(list)
    for track in replica.tracks:
        if len(track.steps):
            by_last_step[int(track.steps.seq.max())].append(rank_of(track))
    end = max(by_last_step, default=0)
    # A rank may well finish the step in which another dies.
    if early := {last: ranks for last, ranks in by_last_step.items() if last < end - 1}:
        ranks = name_numbers("rank", (rank for ranks in early.values() for rank in ranks))
        yield (
            f"The trace of {ranks}{of_replica} ends early, at step {min(early)} of {end}: "
            "killed, or still being written. Ranks are compared up to there."
        )


def comparison_caveats(
    repeats: Sequence[Replica], comparison: Comparison, mismatched: int
) -> Iterator[str]:
    if not repeats[0].complete or not any(communicates(t) for r in repeats for t in r.tracks):
        return
    ranks, steps = comparison.step_ms.shape
    if mismatched > LATE_SHARE * steps:
        yield (
            f"Steps in which the ranks' calls or settings differ aren't compared ({mismatched} of "
            f"{mismatched + steps}). Every rank must count the same steps, from the same first one."
        )
    if not steps and ranks > 1:
        yield (
            "No step has its communication calls timed on every rank, so communication isn't "
            "split and may include waiting. Record for longer, or sample more often."
        )
    elif comparison.unsplit_ms.sum() > LATE_SHARE * comparison.communication_ms.sum():
        yield (
            "Calls whose peers don't share their steps, such as those between data-parallel "
            "replicas, aren't split and may include waiting."
        )
    if 0 < steps < MIN_STEPS and np.any(comparison.waiting_ms):
        yield f"Naming a straggler takes {MIN_STEPS} steps or more, and the ranks share {steps}."


def sampling_caveats(comparison: Comparison, starts: Starts, verdict: Verdict) -> Iterator[str]:
    ranks, steps = comparison.step_ms.shape
    if ranks < 2 or not steps:
        return
    compared_ms = np.average(starts.step_ms[starts.compared], weights=comparison.weights)
    all_ms = starts.step_ms.mean()
    if max(compared_ms, all_ms) > UNTYPICAL_FACTOR * min(compared_ms, all_ms):
        yield (
            f"The steps on which ranks are compared take {compared_ms:.2f} ms on average, but all "
            f"steps take {all_ms:.2f}. The ranks' work and waiting may not be typical, and a "
            "straggler may be missed. Record for longer, or sample more often."
        )
    if verdict.undecided:
        yield (
            f"The ranks wait unevenly in the {steps} sampled steps, which are too few to name a "
            "straggler or rule one out. Record for longer, or sample more often."
        )
