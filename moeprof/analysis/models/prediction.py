"""Step time and tok/s at settings that were not measured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from moeprof.analysis.cells.measuring import measure_cells
from moeprof.analysis.cells.power import throttled_overall
from moeprof.analysis.cells.series import Series
from moeprof.analysis.models.fitting import Models, Options, fit_models
from moeprof.analysis.models.other_gpu import GpuChange
from moeprof.analysis.models.step_time import find_home, step_time
from moeprof.analysis.report_data import CostSummary
from moeprof.analysis.setups import only_pool
from moeprof.core.errors import MoeprofError
from moeprof.core.profile import Profile
from moeprof.core.results import Estimate, Finding
from moeprof.core.short_names import without_paths

#: A wait for the host is mentioned from this share of a step.
_LONG_WAIT = 0.02


@dataclass(frozen=True, kw_only=True)
class Prediction:
    k: int
    batch: int | None
    context: int | None
    step_ms: Estimate
    #: True unless the setting lies between measured cells.
    extrapolated: bool
    accept_len: Estimate | None
    tok_s: Estimate | None
    total_tok_s: Estimate | None
    #: "experts", "line", "terms" (the cost model without the experts' shape), or "measured"
    #: (at a cliff).
    model: str


@dataclass(frozen=True, kw_only=True)
class OtherGpu:
    name: str
    recorded_on: str | None
    #: Its peak memory bandwidth, over that of the GPU that ran.
    bandwidth_ratio: float
    #: Whether the two differ in their memory alone.
    same_chip: bool
    #: False where the input lacks the weights' sizes, so that typical shares stand in for them.
    weights_known: bool


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Predictions:
    predictions: tuple[Prediction, ...]
    cost_model: CostSummary
    #: What the acceptance model rests on: "positions", "accept_len", or None without one.
    acceptance: str | None
    #: How the drafter's time follows k: "chain", "block", "lookup" or "tree". None without phases.
    drafter: str | None
    #: The GPU that was asked for, or None.
    gpu: OtherGpu | None
    simulated: bool
    warnings: tuple[str, ...]
    caveats: tuple[Finding, ...]


def predict(
    profile: Profile,
    ks: Sequence[int],
    batches: Sequence[int],
    contexts: Sequence[int],
    options: Options,
    gpu: str | None = None,
) -> Predictions:
    """Every combination. Without a batch or context, that of the series with the most samples."""
    (profile,) = without_paths(profile)
    pool, caveats = only_pool(profile, "the input", pool=options.pool)
    models = fit_models(cells := measure_cells(pool), options)
    caveats += throttled_overall(cells.power, cells.table)
    if not models.lines and not models.cost_model:
        raise MoeprofError(
            "Predicting needs five steps with their phases, or step times at two k or more at one "
            "batch size and context. `moeprof report` shows what the input has, and names the run "
            "to make."
        )
    model, other = models.cost_model, None
    if gpu is not None:
        if model is None or not {"attention", "experts"} & {part.phase for part in model.parts}:
            raise MoeprofError(
                "--gpu needs the phases of the model's forward pass, and the input has none. "
                "Record the server with `moeprof run`."
            )
        change = GpuChange.of(model.setup, gpu)
        if change.from_gb_s != change.to_gb_s or not change.same_chip:
            models = replace(models, cost_model=replace(model, gpu_change=change))
        other = OtherGpu(
            name=gpu,
            recorded_on=model.setup.gpu,
            bandwidth_ratio=change.to_gb_s / change.from_gb_s,
            same_chip=change.same_chip,
            weights_known=model.setup.attention_bytes is not None,
        )
    loads = [_load(models, *each) for each in product(batches or (None,), contexts or (None,))]
    if model := models.cost_model:
        model.prepare([(k, batch or 1, context or 0) for _, batch, context in loads for k in ks])
    found = tuple(_predict(models, k, *load, caveats) for load in loads for k in ks)
    if model and model.host_wait:
        sizes = np.transpose([(batch or 1, context or 0) for _, batch, context in loads])
        ran_ms = replace(model, host_wait=None).step_ms(model.ks[0], *sizes)
        waits = (model.host_wait.after(ran_ms) > _LONG_WAIT * ran_ms).any()
        caveats += [Finding("host_sets_pace")] * bool(waits)
    if models.acceptance is None:
        caveats.append(Finding("adaptive_acceptance" if models.adaptive.any() else "no_acceptance"))
    elif not models.acceptance.pooled.full_drafts:
        caveats.append(Finding("short_drafts"))
    if pool.setup.simulated:
        caveats.append(Finding("simulated"))
    return Predictions(
        predictions=found,
        cost_model=models.cost,
        acceptance=models.acceptance.pooled.source if models.acceptance else None,
        drafter=model.drivers.drafter if model and model.by_phase else None,
        gpu=other,
        simulated=pool.setup.simulated,
        warnings=profile.warnings,
        caveats=tuple(caveats),
    )


def _load(
    models: Models, batch: int | None, context: int | None
) -> tuple[Series | None, int | None, int | None]:
    """The series that holds it, if any, and the batch and context with their defaults."""
    candidates = [*models.lines, *(models.cost_model.series if models.cost_model else ())]
    home = find_home(candidates, batch, context)
    nearest = home or find_home(candidates, batch, None) or find_home(candidates, None, context)
    nearest = nearest or candidates[0]
    batch = nearest.batch if batch is None else batch
    context = nearest.context if context is None else context
    return home, batch, context


def _predict(
    models: Models,
    k: int,
    home: Series | None,
    batch: int | None,
    context: int | None,
    caveats: list[Finding],
) -> Prediction:
    step = step_time(models, home, k, batch, context)
    step_ms = step.ms
    if step_ms.value <= 0:
        raise MoeprofError(f"The line falls below zero at k = {k}. Measure nearer to it.")
    caveats += step.caveats
    if step_ms.low is not None:
        step_ms = Estimate(step_ms.value, max(step_ms.low, 0.0), step_ms.high)
    accept_len = models.acceptance.of(home).at(k) if models.acceptance else None
    model = models.cost_model
    if model and model.drivers.drafter == "tree" and k not in model.ks and not models.lines:
        accept_len = None  # the positions of one tree say nothing of another's
    accept_len = Estimate(1.0, 1.0, 1.0) if k == 0 else accept_len
    return Prediction(
        k=k,
        batch=batch,
        context=context,
        step_ms=step_ms,
        extrapolated=step.extrapolated,
        accept_len=accept_len,
        tok_s=_rate(accept_len, step_ms, 1) if accept_len else None,
        total_tok_s=_rate(accept_len, step_ms, batch) if accept_len and batch else None,
        model=step.model,
    )


def _rate(accept_len: Estimate, step_ms: Estimate, requests: int) -> Estimate:
    value = 1000 * requests * accept_len.value / step_ms.value
    if not (step_ms.low and step_ms.high and accept_len.low and accept_len.high):
        return Estimate(value)
    down = math.hypot(
        math.log(accept_len.value / accept_len.low), math.log(step_ms.high / step_ms.value)
    )
    up = math.hypot(
        math.log(accept_len.high / accept_len.value), math.log(step_ms.value / step_ms.low)
    )
    return Estimate(value, value * math.exp(-down), value * math.exp(up))
