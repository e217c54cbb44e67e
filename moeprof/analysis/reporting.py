"""The report. Each setup passes once through these stages, in this order.

1. `split_setups` says which runs may be pooled.
2. `measure_cells` takes a setup's steps to its cells.
3. `fit_models` takes the cells to lines, a cost model and acceptance.
4. `_conclude` takes both to fits, the best k at each load, and findings.
5. `recommend` picks the k to run over all the loads, if there is one setup.

Then the ranks are compared, and the totals are taken over all setups.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from moeprof.analysis.advice.recommend import Question, recommend
from moeprof.analysis.advice_data import Advised
from moeprof.analysis.bandwidth import peak_gb_s
from moeprof.analysis.cells.measuring import Cells, measure_cells
from moeprof.analysis.cells.power import throttled_overall
from moeprof.analysis.cells.rates import find_trials
from moeprof.analysis.cells.series import Series
from moeprof.analysis.charts.timeline import build_timeline
from moeprof.analysis.findings import coverage, speculation
from moeprof.analysis.findings.health import check_health
from moeprof.analysis.latency import totals
from moeprof.analysis.latency.service import MOST_STALLS, measure_service, with_pauses_as_stalls
from moeprof.analysis.models.best_k import Race, advise, unjudged_ks
from moeprof.analysis.models.fitting import Models, Options, fit_models
from moeprof.analysis.models.line import describe_line
from moeprof.analysis.ranks import analyse_ranks
from moeprof.analysis.report_data import Advice, Cell, CostSummary, Fit, Report, SetupSummary
from moeprof.analysis.routing.expert_report import survey
from moeprof.analysis.setups import Pool, only_pool, split_setups
from moeprof.core.profile import Profile
from moeprof.core.results import Finding
from moeprof.core.short_names import without_paths

#: Trouble comes before explanation. Kinds that aren't listed are trouble too.
_LATE_KINDS = (
    "best_drafter",
    "speculation_loses",
    "draft_token_cost",
    "experts_bandwidth",
    "drafter_headroom",
)


@dataclass
class _Conclusions:
    caveats: list[Finding]
    findings: list[Finding] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)
    advice: dict[Series, Advice] = field(default_factory=dict)
    costs: list[CostSummary] = field(default_factory=list)
    #: By the setups' family.
    races: dict[int, dict[Series, Race]] = field(default_factory=lambda: defaultdict(dict))


def build_report(profile: Profile, options: Options, kernels: int = 0) -> Report:
    """`kernels` is how many of each phase's largest kernels to list."""
    (profile,) = without_paths(profile)
    service = measure_service(profile.tracks)
    marked = [with_pauses_as_stalls(track, service) for track in profile.tracks]
    pools, caveats = split_setups(marked, pool=options.pool)
    setups, found, recommendation = [], _Conclusions(caveats), None
    surveys = [survey(pool) for pool in pools]
    found.findings += [replace(f, setup=at) for at, (_, own) in enumerate(surveys) for f in own]
    for index, pool in enumerate(pools):
        setups.append(cells := measure_cells(pool, index))
        _conclude(cells, models := fit_models(cells, options, index), index, found)
        if len(pools) == 1:
            recommendation, why = recommend(pool, cells, models, found.advice, Question())
            # Without a fit, the report names the run to make already.
            refused = service.traffic and not (recommendation or found.advice)
            caveats += why if refused and found.fits else ()
            if recommendation and recommendation.replay:
                caveats += coverage.offered_less(cells)
    for races in found.races.values():
        found.findings += speculation.best_drafter(races)
    if simulated := any(pool.setup.simulated for pool in pools):
        caveats.append(Finding("simulated"))
    if not found.fits:
        caveats.append(coverage.why_no_fit(setups))
    caveats[:0] = coverage.partly_measured(profile.tracks)
    caveats += [*coverage.sampled_times(setups), *coverage.unsplit_phases(setups)]
    ranks = analyse_ranks(profile)
    tracks = list(dict.fromkeys(track for pool in pools for track in pool.tracks))
    phases_ms = totals.phase_totals(tracks)
    members = (m for cells in setups for series in cells.series for m in series.members)
    return Report(
        steps=totals.count_steps(tracks),
        time_s=service.time_s,
        latency=service.latency,
        tail=service.tail,
        stalls=service.stalls[:MOST_STALLS],
        traffic=service.traffic,
        gpu_busy_ms=totals.busy_ms(tracks),
        phases_ms=phases_ms,
        cells=tuple(sorted((member.cell for member in members), key=_cell_order)),
        fits=tuple(sorted(found.fits, key=lambda fit: -fit.samples)),
        advice=tuple(found.advice[s] for s in sorted(found.advice, key=lambda s: -s.samples)),
        recommendation=recommendation,
        findings=tuple(sorted((*ranks.findings, *found.findings), key=_finding_order)),
        warnings=profile.warnings,
        caveats=(*caveats, *ranks.warnings),
        simulated=simulated,
        setups=tuple(map(_summarise, pools)),
        cost_models=tuple(found.costs),
        attribution_percent=totals.attribution_percent(tracks),
        attribution_by_phase=totals.attribution_by_phase(tracks, phases_ms),
        unmeasured=totals.unmeasured_phases(tracks),
        overhead=totals.overhead(tracks),
        ranks=tuple(ranks.rows),
        kernels=totals.top_kernels(tracks, kernels) if kernels else (),
        layers=totals.layer_times(pools[0].tracks) if pools else (),
        expert_load=surveys[0][0] if surveys else (),
        timeline=build_timeline(profile.tracks, service.stalls, setups),
        itl_bins=service.itl_bins,
    )


def build_advice(profile: Profile, options: Options, question: Question) -> Advised | Finding:
    """By the stages of a report, so that the two agree. A finding says why there is none."""
    (profile,) = without_paths(profile)
    service = measure_service(profile.tracks)
    marked = Profile(tuple(with_pauses_as_stalls(track, service) for track in profile.tracks))
    pools, _ = split_setups(marked.tracks, pool=options.pool)
    found, stages = _Conclusions([]), []
    for index, pool in enumerate(pools if len({each.family for each in pools}) == 1 else ()):
        stages.append((cells := measure_cells(pool, index), fit_models(cells, options, index)))
        _conclude(*stages[-1], index, found)
    # Of setups that differ only in how they draft, the fastest is the one to advise on.
    if fastest := next(speculation.best_drafter(found.races[0]), None):
        pool = pools[index := fastest.setup or 0]
        caveats = [Finding.of("fastest_setup", label=pool.label)]
    else:
        index, (pool, caveats) = 0, only_pool(marked, "the input", pool=options.pool)
    cells, models = stages[index]
    races = {series: each for series, each in found.advice.items() if series.setup == index}
    recommendation, own = recommend(pool, cells, models, races, question)
    if recommendation is None:
        return own[0]
    caveats += [*own, *(f for f in found.caveats if (f.kind, f.setup) == ("unjudged", index))]
    caveats += () if recommendation.replay else models.cliffs[:1]
    caveats += throttled_overall(cells.power, cells.table)
    return Advised(
        **vars(recommendation),
        setup=pool.setup,
        simulated=pool.setup.simulated,
        warnings=profile.warnings,
        caveats=(*caveats, *[Finding("simulated")] * pool.setup.simulated),
    )


def _conclude(cells: Cells, models: Models, index: int, into: _Conclusions) -> None:
    found = [*models.cliffs, *cells.set_aside, *check_health(cells, list(models.lines))]
    if models.adaptive.any():
        found.append(Finding("adaptive_k"))
    if models.lines or models.cost.chosen == "experts":
        into.costs.append(models.cost)
    if models.predicted_line:
        into.fits.append(models.predicted_line)
    trials = find_trials(cells.table, ~models.adaptive, cells.doubts)
    for series in cells.series:
        # The same explanation at every batch size would bury the rest.
        leads = series is next(iter(models.lines), cells.series[0])
        if line := models.lines.get(series):
            fit = describe_line(series, line, cells.shown, cells.adjustments.get(series.index, ()))
            into.fits.append(fit)
            found += speculation.draft_token_cost(series, line, fit, models.cost) if leads else ()
            line = None if fit.doubt else line
        found += speculation.experts_bandwidth(series, cells.pool.setup.gpu) if leads else ()
        suspects = {member.cell.k for member in series.members if member.cell.suspect}
        if not (sound := [t for t in trials.get(series.index, ()) if t.k not in suspects]):
            continue
        race = into.races[cells.pool.family][series] = Race(sound)
        found += speculation.drafter_headroom(series, race) if leads else ()
        acceptance = models.acceptance.of(series) if models.acceptance else None
        if advice := advise(series, race, line, acceptance):
            into.advice[series] = advice
            found += speculation.own_stalls(series, race)
            found += speculation.speculation_loses(series, race, advice)
            if leads and not models.adaptive.any() and (lacks := unjudged_ks(series, race)):
                into.caveats.append(Finding.of("unjudged", **series.where, lacks=lacks))
    into.caveats += [finding for finding in found if finding.kind == "thinned"]
    into.findings += [replace(f, setup=index) for f in found if f.kind != "thinned"]


def _summarise(pool: Pool) -> SetupSummary:
    return SetupSummary(
        label=pool.label,
        details=pool.setup,
        sources=tuple(dict.fromkeys(track.source for track in pool.tracks)),
        formats=tuple(dict.fromkeys(track.format for track in pool.tracks)),
        runs=len({track.run for track in pool.tracks}),
        averaged=any(track.averaged for track in pool.tracks),
        peak_gb_s=peak_gb_s(pool.setup.gpu),
    )


def _cell_order(cell: Cell) -> tuple[int, ...]:
    return (cell.setup, *(-1 if v is None else v for v in (cell.batch, cell.context, cell.k)))


def _finding_order(finding: Finding) -> int:
    return _LATE_KINDS.index(finding.kind) if finding.kind in _LATE_KINDS else -1
