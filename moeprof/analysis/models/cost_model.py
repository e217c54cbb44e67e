"""The cost model: a step's time at any k, batch size and context, phase by phase."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from moeprof.analysis.cells.bands import band_top, same_band, same_context
from moeprof.analysis.cells.measuring import Cells
from moeprof.analysis.cells.power import worst_throttling
from moeprof.analysis.cells.series import Series
from moeprof.analysis.models.drivers import Drivers, Graphs, Shapes, drafter_kind
from moeprof.analysis.models.evidence import Evidence, gather
from moeprof.analysis.models.host_wait import HostWait
from moeprof.analysis.models.other_gpu import GpuChange
from moeprof.analysis.models.parts import CONTEXT_TERMS, Part, find_parts
from moeprof.analysis.models.regression import Posterior, Prior, Rows, regress
from moeprof.analysis.routing.distinct_experts import TYPICAL_OVERLAP, find_routing
from moeprof.analysis.stats import (
    DRAWS,
    ENOUGH,
    NOTABLE,
    RUN_NOISE,
    Z_95,
    around_draws,
    normal_draws,
    t_quantile,
)
from moeprof.core.phases import PHASE_INDEX, PHASES
from moeprof.core.results import Estimate, Finding
from moeprof.core.setup import Setup
from moeprof.core.steps import Bools, Floats

#: Without phases it takes this many cells.
_FEWEST_CELLS = 4
#: A whole step has many more terms than a phase, and most of them may not apply.
_FAITH_IN_A_TABLE = 1e-4
#: Standard errors as shares: of a cell's time however many its steps, and of one sample's phase.
#: The fit scales them to what it finds.
_CELL_NOISE, _PHASE_NOISE = 0.005, 0.01

#: What no recording can show. Each doubling beyond the measured steps adds this standard error, as
#: a share of the phase. That of context is a share of what context costs.
_DOUBT_OF_K = {"draft": 0.02, "attention": 0.02, "experts": 0.02, "sample": 0.25, "idle": 0.2}
_DOUBT_OF_TOKENS, _DOUBT_OF_EXPERTS = 0.02, 0.04
_DOUBT_OF_CONTEXT = 0.06
#: The same for k where the experts weren't counted, or weren't split out.
_DOUBT_OF_OVERLAP = 0.08
#: Below the measured k, a wait for the host shrinks with this power of k + 1, give or take as much.
#: A host's pace varies, so the wait has a standard error even there.
_HOST_POWER, _DOUBT_OF_WAIT = 2.0, 0.25
#: A figure whose interval reaches further than this share of it is refused.
WIDEST = 0.25
#: The settings that are worked out together, which bounds the memory of their draws.
_AT_ONCE = 500

#: k, batch and context.
Setting = tuple[float, float, float]


@dataclass(frozen=True, eq=False, kw_only=True)
class CostModel:
    """Arguments broadcast. k = 0 has speculation off, unless `speculating` says otherwise."""

    setup: Setup
    evidence: Evidence
    drivers: Drivers
    parts: Sequence[Part]
    posterior: Posterior
    #: The standard error of a cell among the measured ones, as a share of it.
    own_error: float
    #: The tokens from which steps were measured to be far slower.
    cliff_tokens: float
    #: The share of its clock that throttling took. Other work would draw another power.
    lost_clock: float = 0.0
    host_wait: HostWait | None = None
    gpu_change: GpuChange | None = None
    _estimates: dict[Setting, Estimate] = field(default_factory=dict, init=False)

    @property
    def by_phase(self) -> bool:
        return len(self.evidence.phases_ms) > 0

    @cached_property
    def series(self) -> list[Series]:
        return list(dict(self.evidence.members))

    @cached_property
    def measured(self) -> Shapes:
        """The cells that were fitted, each at the context that its series is known by."""
        cells = (member.cell for _, member in self.evidence.members)
        return Shapes.of(*np.array([(c.k, c.batch, c.context) for c in cells], dtype=np.float64).T)

    @cached_property
    def ks(self) -> list[int]:
        return sorted({member.cell.k or 0 for _, member in self.evidence.members})

    @property
    def spans_context(self) -> bool:
        context = self.evidence.cells.context
        return bool(context.max() > band_top(context.min()))

    @property
    def terms_ms(self) -> dict[str, float]:
        """Over all phases."""
        found: dict[str, float] = {}
        for part, columns in _spans(self.parts):
            for term, cost in zip(part.terms, self.posterior.best[columns].tolist(), strict=False):
                found[term] = found.get(term, 0.0) + cost
        return {term: cost for term, cost in found.items() if cost > 0}

    def step_ms(
        self, k: ArrayLike, batch: ArrayLike, context: ArrayLike, speculating: ArrayLike = False
    ) -> Floats:
        return np.asarray(sum(self.phases_ms(k, batch, context, speculating).values()))

    def phases_ms(
        self, k: ArrayLike, batch: ArrayLike, context: ArrayLike, speculating: ArrayLike = False
    ) -> dict[str, Floats]:
        shape = np.broadcast(k, batch, context, speculating).shape
        times = self._times(Shapes.of(k, batch, context, speculating), drawn=False)
        return {phase: time_ms.reshape(shape) for phase, time_ms in times.items()}

    def draws_ms(
        self, k: ArrayLike, batch: ArrayLike, context: ArrayLike, speculating: ArrayLike = False
    ) -> Floats:
        """The first axis has the draws. Each is one plausible server, the same in every call."""
        times = self._times(target := Shapes.of(k, batch, context, speculating), drawn=True)
        own = 1 + self.own_error * normal_draws("server")
        if self.lost_clock:
            doubt = self.lost_clock / Z_95 * self._draws_other_power(target)
            own = own * np.exp(doubt * normal_draws("clock"))
        total_ms: Floats = own * sum(times.values())
        return total_ms.reshape(DRAWS, *np.broadcast(k, batch, context, speculating).shape)

    def estimate(self, k: float, batch: float, context: float) -> Estimate:
        self.prepare([(k, batch, context)])
        return self._estimates[k, batch, context]

    def prepare(self, settings: Sequence[Setting]) -> None:
        """Works out many estimates together, which is far faster than one by one."""
        new = [each for each in settings if each not in self._estimates]
        for first in range(0, len(new), _AT_ONCE):
            columns = np.transpose(part := new[first : first + _AT_ONCE])
            found = map(around_draws, self.step_ms(*columns), self.draws_ms(*columns).T)
            self._estimates.update(zip(part, found, strict=True))
        if self.gpu_change:
            self._on_its_own_gpu.prepare(settings)

    @cached_property
    def _on_its_own_gpu(self) -> CostModel:
        return replace(self, gpu_change=None) if self.gpu_change else self

    def refusal(self, k: float, batch: int | None, context: int | None) -> Finding | None:
        """Why there is no figure for this setting, if there is none."""
        facts = self._obstacle(k := round(k), batch, context)
        return Finding.of("refused", k=k, batch=batch, context=context, **facts) if facts else None

    def _doublings(self, target: Shapes) -> dict[str, Floats]:
        """How far each step lies above the measured ones, or below them, in each respect."""
        cells, graphs = self.evidence.cells, self.drivers.graphs
        context = _outside(target.context + 1, cells.context + 1)
        context[same_context(target.context[:, None], cells.context).any(axis=1)] = 0
        return {
            "k": _outside(target.k + 1, cells.k + 1),
            "batch": _outside(graphs.tokens(target), graphs.tokens(cells)),
            "context": context,
        }

    def _draws_other_power(self, target: Shapes) -> Bools:
        """The steps that lie outside the measured ones in any respect, or run on another GPU."""
        outside = np.any([*self._doublings(target).values()], axis=0)
        return np.asarray(outside | bool(self.gpu_change))

    def _times(self, target: Shapes, *, drawn: bool) -> dict[str, Floats]:
        """Each phase's time, with a row for each draw, or one row for the best fit."""
        times = dict(self._work(target, drawn=drawn))
        if self.host_wait:
            # More drafts give the GPU work to do meanwhile, and fewer give the host less to do.
            ks = self.evidence.cells.k
            least = np.maximum(target.k, ks.min())
            work_ms, more_ms = (self._work_at(k, target) for k in (least.clip(max=ks.max()), least))
            power = (
                _HOST_POWER * np.maximum(1 + normal_draws("host") / 2, 0) if drawn else _HOST_POWER
            )
            factor = np.exp(_DOUBT_OF_WAIT * normal_draws("wait")) if drawn else 1.0
            wait_ms = self.host_wait.after(work_ms, more_ms - work_ms, factor)
            times["idle"] = times.get("idle", 0) + wait_ms * ((target.k + 1) / (least + 1)) ** power
        return times

    def _work_at(self, k: Floats, target: Shapes) -> Floats:
        there = Shapes.of(k, target.batch, target.context, target.speculating)
        return np.asarray(np.sum([ms for _, ms in self._work(there, drawn=False)], axis=0))

    def _work(self, target: Shapes, *, drawn: bool) -> Iterator[tuple[str, Floats]]:
        drivers, routing = self.drivers.at(target), self.drivers.routing
        costs = self.posterior.draws if drawn else self.posterior.best[None]
        far = self._doublings(target) if drawn else {}
        for part, columns in _spans(self.parts):
            design, own, name = part.design(drivers), costs[:, columns], part.phase
            time_ms = own @ design.T
            cached_ms = own * part.has(*CONTEXT_TERMS) @ design.T
            if drawn:
                doubt_of_k = _DOUBT_OF_K.get(name, RUN_NOISE)
                if "distinct_experts" in part.terms:
                    each_ms = own[:, part.has("distinct_experts")]
                    if routing and routing.measured:
                        counts = routing.distinct_draws(
                            target.k, target.batch, drivers["tokens"] - target.tokens
                        )
                        time_ms += each_ms * (counts - drivers["distinct_experts"])
                    elif self.by_phase:
                        doubt_of_k = _DOUBT_OF_OVERLAP
                noise = normal_draws(name, 3).T[:, :, None]
                doubt_of_tokens = (
                    _DOUBT_OF_EXPERTS if "distinct_experts" in part.terms else _DOUBT_OF_TOKENS
                )
                time_ms += cached_ms * _DOUBT_OF_CONTEXT * noise[0] * far["context"]
                time_ms *= 1 + doubt_of_k * noise[1] * far["k"]
                time_ms *= np.exp(doubt_of_tokens * noise[2] * far["batch"])
            time_ms = np.maximum(time_ms, 0)
            if self.gpu_change:
                time_ms = self.gpu_change.moved(name, time_ms, cached_ms, drivers, drawn=drawn)
            yield name, time_ms

    def _obstacle(self, k: int, batch: int | None, context: int | None) -> dict[str, object] | None:
        cells, target = self.evidence.cells, Shapes.of(k, batch or 1, context or 0)
        series, ks = self.series, self.ks
        batches, first = {each.batch for each in series}, series[0]
        phases = {part.phase for part in self.parts}
        # Other k can be worked out only where the drafter's time is known apart from the model's.
        apart = self.by_phase and ("draft" in phases or self.drivers.drafter == "lookup")
        most = self.drivers.graphs.most_tokens
        if batch is not None and first.batch is None:
            return {"cause": "no_batch"}
        if context is not None and first.context is None:
            return {"cause": "no_context"}
        if target.tokens[0] >= self.cliff_tokens:
            return {"cause": "cliff_tokens", "tokens": round(self.cliff_tokens)}
        if target.tokens[0] > most(k) and (cells.tokens <= most(cells.k)).all():
            return {"cause": "no_graph", "tokens": round(target.tokens[0]), "most": int(most(k))}
        if k > 0 and not cells.speculating.any():
            return {"cause": "no_drafter"}
        if self.lost_clock > WIDEST and self._draws_other_power(target)[0]:
            return {"cause": "throttled", "lost_share": self.lost_clock}
        # In traffic, a change in the machine's pace can pass for a cost of context.
        unsplit = len(ks) == 1 and self.setup.clock in ("cuda", "host") and not self.by_phase
        if unsplit and (k not in ks or self._doublings(target)["context"][0] > 0):
            return {"cause": "few_samples"}
        if len(ks) == 1 and k not in ks and not apart:
            return {"cause": "one_k", "measured": ks[0]}
        if k == 0 and ks[0] > 0 and not apart:
            return {"cause": "no_baseline"}
        if not self.by_phase:
            if self.drivers.routing is None and len(batches) == 1 and batch not in batches:
                return {"cause": "one_batch", "measured": first.batch}
            if not (self.spans_context or same_band(context or 0, cells.context).any()):
                return {"cause": "one_context", "measured": first.context}
            return None
        asked = {"k": k, "batch": batch or 1, "context": context or 0}
        if self._margin(**asked) <= WIDEST:
            return None
        # The run to ask for is the one that would narrow it most.
        margins = {
            name: self._margin(**asked | {name: np.clip(size, seen.min(), seen.max())})
            for name, size in asked.items()
            if not (seen := getattr(cells, name)).min() <= size <= seen.max()
        }
        return {"cause": f"far_{min(margins, key=margins.__getitem__)}"} if margins else None

    def _margin(self, k: float, batch: float, context: float) -> float:
        """The wider side of the interval, as a share, on the GPU that ran."""
        found = self._on_its_own_gpu.estimate(k, batch, context)
        return max((found.high or 0) / found.value - 1, 1 - (found.low or 0) / found.value)


def _outside(sizes: Floats, measured: Floats) -> Floats:
    return np.log2(sizes / np.clip(sizes, measured.min(), measured.max()))


def _spans(parts: Sequence[Part]) -> Iterator[tuple[Part, slice]]:
    """Each part with its columns."""
    start = 0
    for part in parts:
        yield part, slice(start, start := start + len(part.mean_ms))


def fit_cost(cells: Cells, setup: Setup) -> CostModel | None:
    """None where there are too few cells, and too few steps with phases."""
    graphs = Graphs.of(setup, int(cells.table.setting.max(initial=0)))
    evidence = gather(cells, graphs)
    if evidence is None:
        return None
    if len(evidence.phases_ms) < ENOUGH:
        if len(evidence.cell_ms) < _FEWEST_CELLS:
            return None
        evidence = replace(evidence, phases_ms=evidence.phases_ms[:0], work_ms=evidence.cell_ms)
    by_phase = len(evidence.phases_ms) > 0
    drafter = drafter_kind(setup)
    if drafter == "chain" and (evidence.passes[evidence.samples.k > 1] == 1).sum() >= ENOUGH:
        drafter = "chain" if np.nanmax(evidence.passes) > 1 else "block"
    drivers = Drivers(
        drafter,
        graphs,
        find_routing(setup, evidence.counts, TYPICAL_OVERLAP * by_phase),
    )
    parts, posterior = _fit(evidence, drivers, setup)
    smooth = evidence.cells.tokens.max()
    cliffs = (m.cell for series in cells.series for m in series.members if m.cell.cliff)
    sizes = (((cell.k or 0) + 1) * (cell.batch or 1) for cell in cliffs)
    model = CostModel(
        setup=setup,
        evidence=evidence,
        drivers=drivers,
        parts=parts,
        posterior=posterior,
        own_error=_own_error(evidence, posterior),
        lost_clock=worst_throttling(cells.power, cells.table).lost_share,
        cliff_tokens=min((tokens for tokens in sizes if tokens > smooth), default=np.inf),
    )
    if (evidence.work_ms == evidence.cell_ms).all():
        return model
    shapes, weights = evidence.cells, np.sqrt(evidence.cell_steps + 1e-6)
    work_ms = model.step_ms(shapes.k, shapes.batch, shapes.context, shapes.speculating)
    return replace(model, host_wait=HostWait.of(work_ms, evidence.cell_ms, weights))


def _own_error(evidence: Evidence, posterior: Posterior) -> float:
    """From the cells left out, less the noise of those that have few steps."""
    judged = np.isfinite(posterior.left_out)
    if judged.sum() < 2:
        return RUN_NOISE
    weights = 1 / (1 + (evidence.cell_noise[judged] / _CELL_NOISE) ** 2)
    squares = posterior.left_out[judged] ** 2 * weights
    if len(evidence.phases_ms):  # the samples show a disturbed cell for what it is
        squares = np.minimum(squares, (3 * RUN_NOISE) ** 2)
    error = np.average(squares, weights=weights**2) ** 0.5
    return float(error * t_quantile(judged.sum() - 1) / Z_95)


def _fit(evidence: Evidence, drivers: Drivers, setup: Setup) -> tuple[list[Part], Posterior]:
    """The samples give each part, and the cells, which hold far more steps, give the parts' sum."""
    cell_ms, of_cells = evidence.work_ms, drivers.at(evidence.cells, evidence.cell_distinct)
    blocks: list[Rows] = []
    if len(evidence.phases_ms):
        of_samples = drivers.at(evidence.samples, evidence.sample_distinct)
        parts = list(find_parts(evidence.phases_ms, of_samples, of_cells["tokens"], setup))
        for part, columns in _spans(parts):
            blocks += _phase_rows(evidence, part, columns, of_samples)
    else:
        whole_ms = np.where(np.array(PHASES) == "other", cell_ms[:, None], np.nan)
        parts = list(find_parts(whole_ms, of_cells, of_cells["tokens"], setup))
    errors = cell_ms * np.hypot(_CELL_NOISE, evidence.cell_noise)
    design = np.hstack([part.design(of_cells) for part in parts])
    cost = np.concatenate([part.has(*part.terms, *map(str, part.shared_knots)) for part in parts])
    known = np.concatenate([part.has("fixed", "distinct_experts") for part in parts]) | bool(blocks)
    prior = Prior(
        np.concatenate([part.mean_ms for part in parts]),
        np.concatenate([part.spread_ms for part in parts]),
        np.unique([name for part in parts for name in part.groups], return_inverse=True)[1],
        cost,
        faith=np.where(cost & ~known, _FAITH_IN_A_TABLE, 1.0),
    )
    return parts, regress([*blocks, Rows(slice(None), design, cell_ms, errors)], prior)


def _phase_rows(
    evidence: Evidence, part: Part, columns: slice, drivers: Mapping[str, Floats]
) -> Iterator[Rows]:
    time_ms = np.nan_to_num(evidence.phases_ms[:, PHASE_INDEX[part.phase]])
    errors = _PHASE_NOISE * (time_ms + np.nansum(evidence.phases_ms, axis=1) / 20)
    design = part.design(drivers)
    yield Rows(columns, design, time_ms, errors)
    timed = (evidence.later_passes_ms > 0) & (drivers["k"] > 1)
    if part.phase == "draft" and timed.any():
        later = design[timed] * part.has("k", "draft_batch", "draft_context")
        later *= (1 - 1 / drivers["k"][timed])[:, None]
        yield Rows(columns, later, evidence.later_passes_ms[timed], errors[timed])
    timed = np.isfinite(evidence.expert_error_ms) & (evidence.expert_ms > 0)
    if part.phase == "experts" and timed.any():
        changes = {"distinct_experts": 1, "shared_experts": -1}
        one_more = part.design({name: at + changes.get(name, 0) for name, at in drivers.items()})
        errors = np.hypot(evidence.expert_error_ms, NOTABLE * evidence.expert_ms)
        yield Rows(columns, (one_more - design)[timed], evidence.expert_ms[timed], errors[timed])
