"""The time of one step at any setting, from whichever model can speak for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from moeprof.analysis.cells.bands import most_context_cost, same_band, same_context
from moeprof.analysis.cells.series import Series
from moeprof.analysis.models.cost_model import WIDEST
from moeprof.analysis.models.drivers import Shapes
from moeprof.analysis.models.fitting import Models
from moeprof.analysis.models.line import Line
from moeprof.analysis.stats import Z_95
from moeprof.core.errors import MoeprofError
from moeprof.core.results import Estimate, Finding
from moeprof.core.wording import place, where

#: The standard error that each doubling beyond its k adds to a line, which leaves out the bend.
_LINE_ERROR_PER_DOUBLING = 0.05

_REFUSALS = {
    "no_batch": "The input doesn't say its batch size. State it with --input-batch.",
    "no_context": "The input doesn't say its context. State it with --input-context.",
    "few_cells": "A model over batch and context takes at least four timed cells, or five steps "
    "with their phases. Measure more.",
    "one_k": "Only k = {measured} was measured, and the drafter's time isn't known apart from the "
    "model's. Measure a second k, or record the server with `moeprof run`.",
    "few_samples": "Too few decode steps were sampled to show a step's phases. Record for "
    "longer, or take more of the recording.",
    "no_drafter": "Only k = 0 was measured. Measure a second k, to show what the drafter costs.",
    "throttled": "Throttling took {lost_share:.0%} of the GPU's clock, and other work or another "
    "GPU would lose another share. Check its power limit and cooling, and record again.",
    "no_baseline": "Turning speculation on has a cost that only a run at k = 0 can show.",
    "one_batch": "Only batch {measured} was measured. Measure a second size, or give the model's "
    "--num-experts and --top-k.",
    "one_context": "Only a context of about {measured:,} was measured. Measure a second.",
    "falling": "The measured steps don't lengthen with k. Measure it.",
    "cliff": "It lies beyond the cliff at {cliff}. Measure it.",
    "at_cliff": "It is far slower than its neighbours, for a cause that may not carry over to "
    "another GPU. Measure it there.",
    "cliff_tokens": "It lies beyond the cliff at {tokens:,} tokens a step. Measure it.",
    "no_graph": "A step would have {tokens:,} tokens, and the largest CUDA graph holds {most:,}. "
    "No recorded step shows the cost of running without one. Record at that k and load.",
    "far_k": "The recorded steps leave it open by over {widest:.0%}. Record at a k nearer to it.",
    "far_batch": "The recorded steps leave it open by over {widest:.0%}. Record under a load "
    "nearer to it.",
    "far_context": "The recorded steps leave it open by over {widest:.0%}. Record with prompts "
    "nearer to that length.",
}


@dataclass(frozen=True)
class StepTime:
    model: str
    ms: Estimate
    extrapolated: bool
    #: The costs that weren't measured, and that the interval allows for.
    caveats: Sequence[Finding] = ()


def step_time(
    models: Models, home: Series | None, k: int, batch: int | None, context: int | None
) -> StepTime:
    def refused(cause: str, **facts: object) -> MoeprofError:
        finding = Finding.of("refused", k=k, batch=batch, context=context, cause=cause, **facts)
        return MoeprofError(refusal_sentence(finding))

    model, line = models.cost_model, models.lines.get(home) if home else None
    for measured_k, step_ms, member in home.timed() if home else ():
        if measured_k == k and (member.cell.cliff or member.cell.suspect):
            if model and model.gpu_change:
                raise refused("at_cliff")
            caveat = Finding("at_cliff", k=k, batch=batch)
            return StepTime("measured", Estimate(step_ms), False, [caveat])
    if cliff := _cliff_before(models, k, batch):
        raise refused("cliff", cliff=cliff)
    target = Shapes.of(k, batch or 1, context or 0)
    if home and line and _line_speaks(models, home, k, context):
        measured, spans_context = Shapes.of(line.ks, batch or 1, home.context or 0), False
        doublings = _doublings(measured, target)
        if doublings and line.slope().value < 0:
            raise refused("falling")
        if k == 0 and line.ks[0] > 0:
            raise refused("no_baseline")
        found = StepTime("line", _from_line(line, k, doublings), doublings > 0)
    elif model is None:
        series = next(iter(models.lines))
        if batch is not None and series.batch is None:
            raise refused("no_batch")
        raise refused("no_context" if context and series.context is None else "few_cells")
    elif refusal := model.refusal(k, batch, context):
        raise MoeprofError(refusal_sentence(refusal))
    else:
        measured, spans_context = model.measured, model.spans_context or model.by_phase
        found = StepTime(
            "experts" if model.drivers.routing else "terms",
            model.estimate(k, batch or 1, context or 0),
            _doublings(measured, target) > 0 or model.gpu_change is not None,
        )
        factor = target.batch[0] / measured.batch[0]
        if not model.by_phase and len(set(measured.batch)) == 1 and factor != 1:
            # Twice the requests take at most twice the time.
            known_ms = float(model.step_ms(k, measured.batch[0], context or 0))
            found = _allowing(found, factor * known_ms - found.ms.value, Finding("one_batch"))
    if not (spans_context or same_context(measured.context, target.context).any()):
        share = float(most_context_cost(target.context[0], measured.context[0], target.batch[0]))
        caveat = Finding("one_context", context=round(measured.context[0]))
        found = _allowing(found, share * found.ms.value, caveat)
    return found


def refusal_sentence(refusal: Finding) -> str:
    problem = _REFUSALS[refusal.numbers["cause"]].format(**refusal.numbers, widest=WIDEST)
    return f"Can't predict {where(refusal.k, place(refusal.batch, refusal.context))}. {problem}"


def _cliff_before(models: Models, k: int, batch: int | None) -> str | None:
    """A cliff on the way to this setting. One that a larger k or batch got past doesn't count."""
    reached = {(series.batch, series.context): line.ks[-1] for series, line in models.lines.items()}
    smooth = models.cost_model.measured if models.cost_model else Shapes.of([], [], [])
    for cliff in (finding for finding in models.cliffs if finding.kind == "cliff"):
        last_k, size = reached.get((cliff.batch, cliff.context), -1), cliff.batch or 1
        passed = ((smooth.k >= (cliff.k or 0)) & (smooth.batch > size)).any()
        if last_k < (cliff.k or 0) <= k and size <= (batch or 1) and not passed:
            return where(cliff.k, place(cliff.batch, None))
    return None


def _allowing(found: StepTime, most_ms: float, caveat: Finding) -> StepTime:
    """With an interval that reaches `most_ms` further, up or down."""
    step_ms = found.ms
    if step_ms.low is not None and step_ms.high is not None:
        step_ms = Estimate(
            step_ms.value, step_ms.low + min(most_ms, 0), step_ms.high + max(most_ms, 0)
        )
    return replace(found, ms=step_ms, caveats=[*found.caveats, caveat])


def _line_speaks(models: Models, home: Series, k: int, context: int | None) -> bool:
    """A line knows one context, so elsewhere in its band it yields to a model that knows more."""
    model = models.cost_model
    if model and (model.gpu_change or (model.by_phase and k < models.lines[home].ks[0])):
        return False
    if model is None or home not in model.series:
        return True
    if model.spans_context and not same_context(context or 0, home.context or 0):
        return False
    return models.cost.chosen == "line"


def find_home(
    candidates: Sequence[Series], batch: int | None, context: int | None
) -> Series | None:
    """The first series that holds the setting. None as a setting matches anything."""

    def holds(series: Series) -> bool:
        if batch is not None and batch != series.batch:
            return False
        if context is None or series.context is None:
            return context is None
        return bool(same_band(context, series.context))

    return next(filter(holds, candidates), None)


def _doublings(measured: Shapes, target: Shapes) -> float:
    """How far one shape lies outside others: 0 between a smaller cell and a larger one."""
    sizes = (np.log2([each.k + 1, each.batch, each.context + 1]) for each in (target, measured))
    gaps = np.subtract(*sizes)
    gaps[-1, same_context(measured.context, target.context)] = 0
    # Speculation has a cost of its own, so k = 0 is no neighbour of the k above it.
    alike = (measured.k > 0) == (target.k[0] > 0)
    gaps = gaps[:, alike] if alike.any() else gaps
    above, below = (np.maximum(each, 0).sum(axis=0).min() for each in (gaps, -gaps))
    return float(above + below + (not alike.any()))


def _from_line(line: Line, k: int, doublings: float) -> Estimate:
    fitted = line.at(k)
    if fitted.high is None:
        return fitted
    errors = list(line.left_out_errors().values()) if k > 0 else []
    own = sum(error**2 for error in errors) / len(errors) if errors else 0.0
    doubt = Z_95 * fitted.value * math.sqrt(own + (_LINE_ERROR_PER_DOUBLING * doublings) ** 2)
    margin = math.hypot(fitted.high - fitted.value, doubt)
    return Estimate(fitted.value, fitted.value - margin, fitted.value + margin)
