"""From a profile to its ranks' rows, findings and warnings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from moeprof.analysis.ranks.caveats import comparison_caveats, run_caveats, sampling_caveats
from moeprof.analysis.ranks.layout import Replica, Run, rank_of, runs_of
from moeprof.analysis.ranks.matching import Comparison, compare, match
from moeprof.analysis.ranks.result import RankRow, RanksResult
from moeprof.analysis.ranks.rows import replica_rows, with_expert_load
from moeprof.analysis.ranks.starts import Starts, starts_of
from moeprof.analysis.ranks.stragglers import Straggler, find_stragglers
from moeprof.analysis.ranks.weights import SharedSteps, weighed
from moeprof.analysis.ranks.wrappers import UNSPLIT_WARNING, hides_waiting, with_remainder_unsplit
from moeprof.core.profile import Profile
from moeprof.core.results import Finding

#: From here on, a rank's load is mentioned as the likely cause of its slow experts.
HEAVY_LOAD = 1.1


def analyse_ranks(profile: Profile) -> RanksResult:
    """Compare the ranks of each run. Runs that one set of processes wrote are taken together."""
    warnings: list[str] = []
    by_processes: dict[object, list[Run]] = defaultdict(list)
    for run in runs_of(profile):
        warnings += run_caveats(run)
        if len(run.tracks) > 1:
            by_processes[tuple((t.source, t.replica, rank_of(t)) for t in run.tracks)].append(run)
    parts = [
        _analyse(number, repeats, name_run=len(by_processes) > 1)
        for number, repeats in enumerate(by_processes.values())
    ]
    return RanksResult(
        rows=tuple(row for part in parts for row in part.rows),
        findings=tuple(finding for part in parts for finding in part.findings),
        warnings=tuple(dict.fromkeys(warnings + [w for part in parts for w in part.warnings])),
    )


def _analyse(number: int, repeats: Sequence[Run], *, name_run: bool) -> RanksResult:
    rows: list[RankRow] = []
    warnings: list[str] = []
    stragglers: dict[int, Straggler] = {}
    for replicas in zip(*(run.replicas for run in repeats), strict=True):
        own_rows, found, caveats = _analyse_replica(number, replicas)
        stragglers |= {len(rows) + straggler.member: straggler for straggler in found}
        rows += own_rows
        warnings += caveats
    if not any(row.steps for row in rows):
        return RanksResult(warnings=tuple(warnings))
    if not repeats[0].missing:
        rows = with_expert_load(rows)
    findings = []
    for place, straggler in stragglers.items():
        row = rows[place] = replace(rows[place], straggler=True)
        name = f"Rank {row.rank}"
        name += f" of replica {row.replica}" if len(repeats[0].replicas) > 1 else ""
        name += f" in run {number}" if name_run else ""
        message = _describe(name, straggler, row)
        findings.append(Finding("straggler", message, rank=row.rank, phase=straggler.phase))
    return RanksResult(tuple(rows), tuple(findings), tuple(warnings))


def _analyse_replica(
    number: int, repeats: Sequence[Replica]
) -> tuple[list[RankRow], Sequence[Straggler], list[str]]:
    matches = [match(replica) for replica in repeats]
    parts = list(map(compare, repeats, matches))
    mismatched = sum(matched.mismatched for matched in matches)
    warnings = list(comparison_caveats(repeats, Comparison.concatenate(parts), mismatched))
    shared = [SharedSteps.of(replica.tracks) for replica in repeats]
    seqs = [matched.seq for matched in matches]
    comparison = Comparison.concatenate(list(map(weighed, parts, shared, seqs)))
    tracks = [replica.tracks for replica in repeats]
    starts = Starts.concatenate(list(map(starts_of, tracks, matches, shared)))
    verdict = find_stragglers(comparison, starts)
    warnings += sampling_caveats(comparison, starts, verdict)
    if repeats[0].complete and hides_waiting(comparison):
        comparison = with_remainder_unsplit(comparison)
        warnings.append(UNSPLIT_WARNING)
    return replica_rows(number, repeats, shared, comparison), verdict.stragglers, warnings


def _describe(name: str, straggler: Straggler, row: RankRow) -> str:
    steps = f"{straggler.late_steps:,} of {straggler.steps:,} steps"
    if straggler.steps != row.compared_steps:
        steps = f"about {steps} ({straggler.late_samples:,} of {row.compared_steps:,} sampled)"
    message = (
        f"{name} is a straggler: in {steps} the others wait for it, "
        f"by {straggler.late_ms:.2f} ms in a step of {straggler.step_ms:.2f}."
    )
    if straggler.phase is not None:
        message += (
            f" It falls behind most in {straggler.phase}: {straggler.own_ms:.2f} ms "
            f"against their {straggler.peer_ms:.2f}."
        )
    if straggler.phase == "experts" and row.expert_load is not None:
        if row.expert_load >= HEAVY_LOAD:
            message += f" Its experts get {row.expert_load:.2f}× the mean number of tokens."
        else:
            message += (
                f" Its share of tokens doesn't explain that ({row.expert_load:.2f}× the mean)."
            )
    return message
