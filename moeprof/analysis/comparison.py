"""What changed between two profiles, for the requests, by cell and by phase."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moeprof.analysis.cells.bands import band_edges, most_context_cost, same_context
from moeprof.analysis.cells.measuring import Cells, measure_cells
from moeprof.analysis.cells.power import throttled_overall
from moeprof.analysis.cells.rates import group_rates
from moeprof.analysis.cells.series import Measured
from moeprof.analysis.cells.shares import SplitSteps, incomparable
from moeprof.analysis.cells.thinning import thinned
from moeprof.analysis.latency.common_mix import HOST_NOISE_FACTOR, Figure, common_mix
from moeprof.analysis.overall_changes import (
    LEAST_OVERLAP,
    STATED_NOISE_FACTOR,
    Measure,
    measure,
    stated_figures,
    verdict_on,
)
from moeprof.analysis.report_data import Phases
from moeprof.analysis.setups import RECORDER_CLOCKS, Pool, differences, only_pool
from moeprof.analysis.stats import NOTABLE, RUN_NOISE, Variance, variance_of_mean
from moeprof.core.errors import MoeprofError
from moeprof.core.phases import DECODE, PHASE_INDEX
from moeprof.core.profile import Profile
from moeprof.core.results import Estimate, Finding
from moeprof.core.short_names import without_paths
from moeprof.core.steps import Floats
from moeprof.core.wording import place, some_of, where

DEFAULT_NOISE_PERCENT = 100 * RUN_NOISE
DEFAULT_TOLERANCE_PERCENT = 5.0
#: The chance that any cell's interval misses. It is half of the 5% promised, which leaves room
#: for timings that are not normal.
_MISS = 0.025
_VERDICTS = ("slower", "inconclusive", "faster", "same")


@dataclass(frozen=True, kw_only=True)
class Change:
    """One cell that both sides have. Differences are B − A."""

    k: int | None
    #: B's k. It is another only where the sides have no k in common.
    b_k: int | None
    batch: int | None
    context: int | None
    #: Each side's mean over its runs' medians.
    a_ms: float | None
    b_ms: float | None
    delta_ms: Estimate | None
    delta_percent: Estimate | None
    phases_ms: Phases | None
    phase_intervals_ms: Mapping[str, Estimate] | None
    a_tok_s: float | None
    b_tok_s: float | None
    delta_tok_s: Estimate | None
    #: These two add up to the change in tok/s.
    tok_s_from_step_time: float | None
    tok_s_from_acceptance: float | None
    #: As `verdict_on` gives it: by step time, or by tok/s where there is none or k differs.
    verdict: str
    #: How much longer a step takes, or else a token.
    slowdown: Estimate
    slowdown_percent: float

    @property
    def loaded_percent(self) -> float:
        """What the gate goes by. A cell's batch is fixed, so no load adds to its slowdown."""
        return self.slowdown_percent


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Comparison:
    #: The first of "slower", "inconclusive", "faster" and "same" that holds for anything judged.
    verdict: str
    tolerance_percent: float
    measures: tuple[Measure, ...]
    cells: tuple[Change, ...]
    #: What each side ran on, or its file.
    a: str
    b: str
    #: The standard deviation between runs that was assumed, where a side had no repeats.
    assumed_noise_percent: float | None
    simulated: bool
    warnings: tuple[str, ...]
    caveats: tuple[Finding, ...]

    def regressions(self, above_percent: float) -> tuple[Change | Measure, ...]:
        """What is slower beyond the noise, and by more than `above_percent`."""
        every: tuple[Change | Measure, ...] = (*self.cells, *self.measures)
        return tuple(
            c for c in every if c.verdict == "slower" and (c.loaded_percent or 0) > above_percent
        )

    def doubts(self, above_percent: float) -> tuple[Change | Measure, ...]:
        """What is judged, and might be slower by more than `above_percent`."""
        return tuple(
            each
            for each in _judged(self.cells, self.measures)
            if each.slowdown is None
            or each.slowdown.high is None
            or each.slowdown.high > above_percent
            or (isinstance(each, Measure) and each.overlap_percent < 100 * LEAST_OVERLAP)
        )


def _judged(cells: Sequence[Change], measures: Sequence[Measure]) -> list[Change | Measure]:
    """Where the traffic as a whole is measured, a cell that is too thin to tell doesn't count."""
    overall = any(each.a_served for each in measures)
    return [
        *(each for each in measures if each.verdict),
        *(each for each in cells if each.verdict == "slower" or not overall),
    ]


@dataclass(frozen=True)
class _Figure:
    """One side's value of something, from one figure per run."""

    value: float
    variance: Variance
    runs: int


@dataclass(frozen=True, eq=False)
class _Side:
    """One side's runs of one cell."""

    member: Measured
    #: The relative variance between runs to assume, or None where repeats show it.
    assumed: float | None
    phase_variances: Floats
    #: For each run: tok/s, its variance from the scatter of the steps, and accept_len if known.
    rates: Floats

    def step(self) -> _Figure | None:
        points = self.member.points
        return self._figure([p.step_ms for p in points], [p.variance for p in points])

    def phase(self, phase: str) -> _Figure | None:
        points = self.member.points
        times = np.nan_to_num([p.phases_ms[PHASE_INDEX[phase]] for p in points]).tolist()
        return self._figure(times, [float(self.phase_variances[PHASE_INDEX[phase]])])

    def rate(self) -> _Figure | None:
        """From the mean step and the mean accept_len, so that it changes only when they do."""
        tok_s, variances, accept_len = self.rates.T
        rate, step = self._figure(tok_s.tolist(), variances.tolist()), self.step()
        accepted = accept_len[np.isfinite(accept_len)].tolist()
        if rate and step and accepted:
            return replace(rate, value=1000 * statistics.fmean(accepted) / step.value)
        return rate

    def _figure(self, values: Sequence[float], scatter: Sequence[float]) -> _Figure | None:
        if not values:
            return None
        runs, mean = len(values), statistics.fmean(values)
        variance = variance_of_mean(values) or Variance(scatter[0])
        return _Figure(mean, variance + Variance((self.assumed or 0) * mean**2), runs)


#: By batch, band and k.
_Sides = dict[tuple[int, int, int], _Side]


def compare(
    a: Profile,
    b: Profile,
    *,
    noise_percent: float = DEFAULT_NOISE_PERCENT,
    tolerance_percent: float = DEFAULT_TOLERANCE_PERCENT,
    pool: bool = False,
) -> Comparison:
    if not 0 <= noise_percent <= 100:
        raise MoeprofError(f"The noise must be a percentage from 0 to 100, not {noise_percent}.")
    if not tolerance_percent >= 0:
        raise MoeprofError(
            f"The tolerance must be a percentage of 0 or more, not {tolerance_percent}."
        )
    a, b = without_paths(a, b)
    pool_a, caveats_a = only_pool(a, "A", pool=pool)
    pool_b, caveats_b = only_pool(b, "B", pool=pool)
    tracks = [*thinned(pool_a.tracks), *thinned(pool_b.tracks)]
    edges = band_edges(np.concatenate([t.steps.context[t.steps.kind == DECODE] for t in tracks]))
    measured_a, measured_b = (measure_cells(each, edges=edges) for each in (pool_a, pool_b))
    cells_a, cells_b = (_sides(each, noise_percent) for each in (measured_a, measured_b))
    mix = common_mix(pool_a.tracks, pool_b.tracks, noise_percent / 100)
    ks = [{k for *_, k in cells} for cells in (cells_a, cells_b)]
    if _one_k(cells_a, cells_b) and -1 not in ks[0] | ks[1]:
        cells_a, cells_b = ({(*key[:2], -1): c[key] for key in c} for c in (cells_a, cells_b))
    shared = sorted(cells_a.keys() & cells_b.keys())
    pairs = [(cells_a[key], cells_b[key]) for key in shared]
    changes = [_change(*pair, _MISS / len(pairs), tolerance_percent) for pair in pairs]
    if mix and len({k for *_, k in shared}) == 1:
        changes = [*map(_as_in_traffic(cells_a, cells_b), changes, pairs)]
    stated = (
        {}
        if mix or not _one_k(cells_a, cells_b)
        else _stated(pool_a, pool_b, noise_percent, any(changes))
    )
    figures = mix.figures if mix else _throughput(pairs) | stated
    same_k, load_factor = (mix.same_k, mix.load_factor) if mix else (True, 1.0)
    measures = tuple(
        measure(name, figure, tolerance_percent, same_k=same_k, load_factor=load_factor)
        for name, figure in figures.items()
    )
    cells = tuple(filter(None, changes))
    verdicts = {each.verdict for each in _judged(cells, measures)}
    if not (cells or measures):
        raise MoeprofError(
            f"A and B have no timed cell in common. A has {_cell_names(cells_a)}; B has "
            f"{_cell_names(cells_b)}. --k, --batch and --context state what a file doesn't."
        )
    for own, measured in ((caveats_a, measured_a), (caveats_b, measured_b)):
        own += [*measured.set_aside, *throttled_overall(measured.power, measured.table)]
    caveats = [
        *_of_side("A", caveats_a, cells_a, cells_b),
        *_of_side("B", caveats_b, cells_b, cells_a),
        *_unlike([(cells_a[key].member, cells_b[key].member) for key in shared]),
    ]
    if apart := differences([pool_a.setup, pool_b.setup], stated_only=True):
        caveats.append(Finding.of("sides_differ", differences=apart))
    unrepeated = sum(
        cells_a[k].assumed is not None or cells_b[k].assumed is not None for k in shared
    )
    if unrepeated:
        counts = {"unrepeated": unrepeated, "cells": len(shared)}
        caveats.append(Finding.of("noise_assumed", **counts, percent=noise_percent))
    if mix and mix.host_paced:
        caveats.append(Finding.of("host_noise", percent=HOST_NOISE_FACTOR * noise_percent))
    if stated and min(len(pool_a.tracks), len(pool_b.tracks)) == 1:
        caveats.append(Finding.of("stated_noise", percent=STATED_NOISE_FACTOR * noise_percent))
    if (overlap := min((f.overlap for f in figures.values()), default=1)) < LEAST_OVERLAP:
        caveats.append(Finding.of("little_overlap", percent=100 * overlap))
    simulated = pool_a.setup.simulated or pool_b.setup.simulated
    if simulated:
        caveats.append(Finding("simulated"))
    return Comparison(
        verdict=next(filter(verdicts.__contains__, _VERDICTS), "inconclusive"),
        tolerance_percent=tolerance_percent,
        measures=measures,
        cells=cells,
        a=_name(pool_a),
        b=_name(pool_b),
        assumed_noise_percent=noise_percent if unrepeated or (mix and mix.assumed) else None,
        simulated=simulated,
        warnings=(*(f"A: {w}" for w in a.warnings), *(f"B: {w}" for w in b.warnings)),
        caveats=tuple(caveats),
    )


def _one_k(*sides: _Sides) -> bool:
    return all(len({each.member.cell.k for each in side.values()}) == 1 for side in sides)


def _as_in_traffic(*sides: _Sides) -> Callable[[Change | None, Sequence[_Side]], Change | None]:
    """In two kinds of cell of mixed traffic, only repeats can show a change.

    A small one holds a few requests, whose text alone can move its time. And a host whose pace
    wanders moves the median of any cell, but leaves many of its steps as fast as ever.
    """
    least = [NOTABLE * sum(each.member.cell.samples for each in side.values()) for side in sides]

    def judge(change: Change | None, pair: Sequence[_Side]) -> Change | None:
        if change is None:
            return None
        fast, slow = sorted((s.member for s in pair), key=lambda each: each.cell.step_ms or 0)
        overlap = slow.lower_quartile_ms < (fast.cell.step_ms or 0)
        wanders = overlap and change.k == change.b_k and change.verdict != "same"
        unsure = any(
            s.assumed is not None and (wanders or s.member.cell.samples < n)
            for s, n in zip(pair, least, strict=True)
        )
        return replace(change, verdict="inconclusive") if unsure else change

    return judge


def _stated(a: Pool, b: Pool, noise_percent: float, cells_shared: bool) -> dict[str, Figure]:
    """What clients state, if they sent the same load."""
    same_load = a.setup.conditions == b.setup.conditions and (cells_shared or a.setup.conditions)
    return dict(stated_figures(a.tracks, b.tracks, noise_percent / 100)) if same_load else {}


def _throughput(pairs: Sequence[tuple[_Side, _Side]]) -> dict[str, Figure]:
    """The geometric mean over the cells that are judged on their step, which misses acceptance."""
    rates = [(x, y) for a, b in pairs if a.step() and (x := a.rate()) and (y := b.rate())]
    if not rates:
        return {}
    a, b = (
        statistics.geometric_mean(each.value for each in side) for side in zip(*rates, strict=True)
    )
    each = [x.variance.times(x.value**-2) + y.variance.times(y.value**-2) for x, y in rates]
    # The cells of a run share its offset, so their errors add in full.
    error = statistics.fmean(math.sqrt(variance.value) for variance in each)
    context = max(
        abs(_context_ms(x.member, y.member)) / (x.member.cell.step_ms or 1) for x, y in pairs
    )
    return {
        "throughput": Figure(a, b, Variance((error + context / 2) ** 2, min(v.dof for v in each)))
    }


def _of_side(
    side: str, caveats: Sequence[Finding], own: _Sides, other: _Sides
) -> Iterator[Finding]:
    yield from (replace(each, numbers={**each.numbers, "side": side}) for each in caveats)
    if alone := {key: each for key, each in own.items() if key not in other}:
        yield Finding.of("unmatched", only=side, cells=_cell_names(alone))


def _unlike(pairs: Sequence[tuple[Measured, Measured]]) -> Iterator[Finding]:
    """The first cell whose sides differ in context, and the first where they differ in depth."""
    for a, b in pairs:
        if _context_ms(a, b):
            contexts = {"a": a.mean_context, "b": b.mean_context}
            yield Finding.of("contexts_unlike", k=a.cell.k, batch=a.cell.batch, **contexts)
            break
    for a, b in pairs:
        if (
            a.cell.phases_ms
            and b.cell.phases_ms
            and (unclear := incomparable(a.phases_ms, b.phases_ms))
        ):
            phases = [phase for phase in PHASE_INDEX if phase in unclear]
            yield Finding.of("split_unlike", k=a.cell.k, batch=a.cell.batch, phases=phases)
            break


def _context_ms(a: Measured, b: Measured) -> float:
    """The most that B's other context can add to A's step. Attention bounds it, where known."""
    if a.cell.step_ms is None or same_context(a.mean_context, b.mean_context):
        return 0.0
    if attention_ms := (a.cell.phases_ms or {}).get("attention"):
        return attention_ms * float(np.nan_to_num(b.mean_context / max(a.mean_context, 1) - 1))
    share = most_context_cost(b.mean_context, a.mean_context, a.cell.batch or 1)
    return a.cell.step_ms * float(share)


def _sides(cells: Cells, noise_percent: float) -> _Sides:
    tracks = {track.run: track for track in cells.pool.tracks}
    # Repeats that one process recorded share that process's offset, so they are not restarts.
    processes = [t.source if t.setup.clock in RECORDER_CLOCKS else t.run for t in tracks.values()]
    table, sides = cells.table, {}
    split = SplitSteps(table.steps, table.steady & ~table.empty_draft, table.cells)
    variances = split.variances(table.cells)
    _, accept_len, tok_s, scatter = group_rates(table, table.points, ~table.empty_draft)
    rates, run = (
        np.column_stack([tok_s, scatter * tok_s**2, accept_len]),
        table.points.key(table.run),
    )
    edges = np.searchsorted(table.points.key(table.cells.ids), range(table.cells.count + 1))
    for series, member in ((each, m) for each in cells.series for m in each.members):
        own = [i for i in range(*edges[member.index : member.index + 2]) if tok_s[i] > 0]
        runs = {processes[each] for each in [point.run for point in member.points] or run[own]}
        if runs and not (member.points and series.is_thin(member)):
            key = series.batch or 0, series.band, -1 if member.cell.k is None else member.cell.k
            assumed = None if len(runs) > 1 else (noise_percent / 100) ** 2
            sides[key] = _Side(member, assumed, variances[member.index], rates[own])
    return sides


def _difference(a: _Figure | None, b: _Figure | None, miss: float) -> Estimate | None:
    if a is None or b is None:
        return None
    variance = a.variance + b.variance
    if a.runs == b.runs > 1:  # Student's test holds for equal counts, even with unequal noise
        variance = Variance(variance.value, max(variance.dof, 2 * a.runs - 2))
    return variance.around(b.value - a.value, miss)


def _change(a: _Side, b: _Side, miss: float, tolerance_percent: float) -> Change | None:
    step_a, step_b, rate_a, rate_b = a.step(), b.step(), a.rate(), b.rate()
    delta, delta_rate = _difference(step_a, step_b, miss), _difference(rate_a, rate_b, miss)
    from_time = percent = slowdown = None
    cell, b_k = a.member.cell, b.member.cell.k
    if delta and step_a and step_b:
        context_ms = _context_ms(a.member, b.member)
        delta = _allowing(delta, context_ms)
        if delta_rate and rate_a:
            delta_rate = _allowing(delta_rate, -rate_a.value * context_ms / step_a.value)
        percent = _scaled(delta, 100 / step_a.value)
        slowdown = percent if cell.k == b_k else None
        if rate_a and rate_b:
            from_time = _log_mean(rate_a.value, rate_b.value) * math.log(
                step_a.value / step_b.value
            )
    if not slowdown and delta_rate and rate_b:
        slowdown = _scaled(delta_rate, -100 / rate_b.value)
    if not slowdown:
        return None
    phases, intervals = _phase_changes(a, b, miss)
    return Change(
        k=cell.k,
        b_k=b_k,
        batch=cell.batch,
        context=cell.context,
        a_ms=step_a.value if step_a else None,
        b_ms=step_b.value if step_b else None,
        delta_ms=delta,
        delta_percent=percent,
        phases_ms=phases,
        phase_intervals_ms=intervals,
        a_tok_s=rate_a.value if rate_a else None,
        b_tok_s=rate_b.value if rate_b else None,
        delta_tok_s=delta_rate,
        tok_s_from_step_time=from_time,
        tok_s_from_acceptance=(
            delta_rate.value - from_time if delta_rate and from_time is not None else None
        ),
        verdict=verdict_on(slowdown, tolerance_percent),
        slowdown=slowdown,
        slowdown_percent=slowdown.value,
    )


def _phase_changes(
    a: _Side, b: _Side, miss: float
) -> tuple[Phases | None, dict[str, Estimate] | None]:
    """A phase that one side couldn't measure has no difference. One that it never ran took 0."""
    phases_a, phases_b = a.member.cell.phases_ms, b.member.cell.phases_ms
    if not (phases_a and phases_b):
        return None, None
    unclear = incomparable(a.member.phases_ms, b.member.phases_ms)
    changes = {
        phase: None
        if phase in unclear
        or {phases_a.get(phase, 0), phases_b.get(phase, 0)} in ({None}, {None, 0})
        else _difference(a.phase(phase), b.phase(phase), miss)
        for phase in PHASE_INDEX
        if phase in phases_a or phase in phases_b
    }
    return (
        {phase: change.value if change else None for phase, change in changes.items()},
        {phase: change for phase, change in changes.items() if change},
    )


def _allowing(change: Estimate, explained: float) -> Estimate:
    """Its interval reaches what would be left, if up to `explained` had another cause."""
    low, high = change.low or 0.0, change.high or 0.0
    return Estimate(change.value, low - max(explained, 0), high - min(explained, 0))


def _scaled(estimate: Estimate, factor: float) -> Estimate:
    bounds = sorted(factor * end for end in (estimate.low, estimate.high) if end is not None)
    return Estimate(factor * estimate.value, *bounds)


def _log_mean(a: float, b: float) -> float:
    """The weight that turns a sum of log ratios into a difference."""
    return a if math.isclose(a, b) else (b - a) / math.log(b / a)


def _cell_names(sides: _Sides) -> str:
    cells = (sides[key].member.cell for key in sorted(sides))
    names = [f"({where(cell.k, place(cell.batch, cell.context))})" for cell in cells]
    return some_of(names, 3) or "no timed decode step"


def _name(pool: Pool) -> str:
    files = some_of(list(dict.fromkeys(track.source for track in pool.tracks)), 1)
    return f"{files} ({pool.label})" if pool.label else files
