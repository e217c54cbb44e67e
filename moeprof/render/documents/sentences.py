"""Writes the sentences of a result, from the findings and caveats that the analysis gave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from string import Formatter
from typing import Any, TypeVar

from moeprof.analysis.advice_data import Advised, Recommendation
from moeprof.analysis.comparison import Comparison
from moeprof.analysis.models.prediction import Predictions
from moeprof.analysis.report_data import Advice, CostSummary, NextRun, Report
from moeprof.core.errors import MoeprofError
from moeprof.core.phases import PHASES, holders
from moeprof.core.results import Finding
from moeprof.core.setup import Setup
from moeprof.core.wording import at, counted, differing, listing, ms, place, where
from moeprof.render.documents import finding_sentences, rank_sentences
from moeprof.render.documents import sentence_templates as templates
from moeprof.render.documents.engine_settings import ENGINE_NAMES, setting_for
from moeprof.render.documents.predict_document import refusal_sentence

_Recommendation = TypeVar("_Recommendation", bound=Recommendation)
_FORMATS: dict[str, Callable[[Any], str]] = {
    "ms": ms,
    "list": listing,
    "differing": differing,
    "steps": lambda count: counted(count, "step"),
    "cells": lambda count: counted(count, "cell"),
    "engine": ENGINE_NAMES.__getitem__,
    "refusal": refusal_sentence,
}
#: Their sentences don't say where they hold, so that goes in front where a setup has several loads.
_OF_THE_LEADING_LOAD = ("draft_token_cost", "experts_bandwidth", "drafter_headroom")


class _Formatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        return (
            _FORMATS[format_spec](value) if format_spec in _FORMATS else format(value, format_spec)
        )


def _no_fit(finding: Finding) -> str:
    first, second = (0, finding.k + 2) if finding.k else (2, 4)
    template = templates.WHY_NO_FIT[finding.numbers["cause"]]
    return template.format(k=finding.k, first=first, second=second)


def _no_advice(finding: Finding) -> str:
    why = _Formatter().vformat(
        templates.WHY_NO_ADVICE[finding.numbers["cause"]], (), finding.numbers
    )
    return f"There is no advice on k. {why}"


def _next_run(finding: Finding) -> str:
    run = finding.numbers["run"]
    return f"Next, try k = {run.k}{at(place(finding.batch, finding.context))}: {_reason(run)}."


def _unjudged(finding: Finding) -> str:
    lacks = finding.numbers["lacks"]
    groups = (
        f"k = {listing(k for k in lacks if lacks[k] == lack)}, with {templates.LACKS[lack]}"
        for lack in dict.fromkeys(lacks.values())
    )
    return f"The advice{at(place(finding.batch, finding.context))} leaves out {'; '.join(groups)}."


_WRITERS: dict[str, Callable[[Finding], str]] = {
    **finding_sentences.SENTENCES,
    **rank_sentences.SENTENCES,
    "no_fit": _no_fit,
    "no_advice": _no_advice,
    "next_run": _next_run,
    "unjudged": _unjudged,
}


def sentence(finding: Finding) -> str:
    if finding.message:
        return finding.message
    if finding.kind in _WRITERS:
        text = _WRITERS[finding.kind](finding)
    else:
        at = where(finding.k, place(finding.batch, finding.context))
        blanks = {**vars(finding), "where": at, **finding.numbers}
        text = _Formatter().vformat(templates.TEMPLATES[finding.kind], (), blanks)
    return f"{finding.numbers['side']}: {text}" if "side" in finding.numbers else text


def worded_report(report: Report) -> Report:
    loads = Counter(setup for setup, *_ in {(c.setup, c.batch, c.context) for c in report.cells})
    labels = [each.label or "unnamed setup" for each in report.setups]

    def message(finding: Finding) -> str:
        if finding.kind == "best_drafter":
            return _best_drafter(finding, labels)
        text, load = sentence(finding), place(finding.batch, finding.context)
        if finding.kind in _OF_THE_LEADING_LOAD and load and loads[finding.setup or 0] > 1:
            text = f"At {load}: {text}"
        named = len(labels) > 1 and finding.setup is not None
        return f"{labels[finding.setup or 0]}: {text}" if named else text

    unsplit = [each for each in report.caveats if each.kind == "unsplit"]
    return replace(
        report,
        fits=tuple(replace(fit, notes=tuple(map(sentence, fit.caveats))) for fit in report.fits),
        advice=tuple(map(_worded_advice, report.advice)),
        recommendation=report.recommendation
        and _with_config(report.recommendation, report.setups[0].details),
        findings=tuple(replace(each, message=message(each)) for each in report.findings),
        warnings=_warnings(report.warnings, (c for c in report.caveats if c.kind != "unsplit")),
        cost_models=tuple(map(_worded_cost, report.cost_models)),
        unmeasured={**dict(_unsplit_reasons(unsplit)), **report.unmeasured},
    )


def worded_predictions(result: Predictions) -> Predictions:
    warnings = _warnings(result.warnings, result.caveats)
    return replace(result, warnings=warnings, cost_model=_worded_cost(result.cost_model))


def worded_advised(result: Advised | Finding) -> Advised:
    if isinstance(result, Finding):
        raise MoeprofError(sentence(result))
    return replace(
        _with_config(result, result.setup), warnings=_warnings(result.warnings, result.caveats)
    )


def _with_config(advice: _Recommendation, setup: Setup) -> _Recommendation:
    setting = setting_for(advice, setup)
    return replace(advice, config=setting.text, config_files=setting.files)


def worded_comparison(result: Comparison) -> Comparison:
    return replace(result, warnings=_warnings(result.warnings, result.caveats))


def _warnings(written: Iterable[str], caveats: Iterable[Finding]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*written, *map(sentence, caveats))))


def _worded_advice(advice: Advice) -> Advice:
    if not (run := advice.next_run):
        return advice
    return replace(advice, next_run=replace(run, reason=_reason(run)))


def _reason(run: NextRun) -> str:
    return templates.NEXT_RUN[run.cause].format(gain_percent=run.gain_percent)


def _worded_cost(cost: CostSummary) -> CostSummary:
    return replace(cost, lacks=templates.COST_MODEL_LACKS.get(cost.lacking or ""))


def _best_drafter(finding: Finding, labels: Sequence[str]) -> str:
    n, load = finding.numbers, at(place(finding.batch, finding.context))
    return (
        f"The fastest way to draft{load} is {labels[finding.setup or 0]} with k = {finding.k}, at "
        f"{ms(n['tok_s'])} tok/s a request. {'It ties with' if n['tie'] else 'Next is'} "
        f"{labels[n['second_setup']]} with k = {n['second_k']}, at {ms(n['second_tok_s'])}."
    )


def _unsplit_reasons(unsplit: Sequence[Finding]) -> Iterator[tuple[str, str]]:
    """For each phase: where it wasn't split out, and which phases hold its time there."""
    for finding in unsplit:
        phase, n = finding.phase or "", finding.numbers
        places = [f"at {where(k, place(batch, context))}" for k, batch, context in n["cells"][:1]]
        if len(n["cells"]) > 1:
            places.append(f"in {counted(len(n['cells']) - 1, 'more cell')}")
        if n["kinds"]:
            places.append(f"in some {listing(n['kinds'])} steps")
        held = holders(phase) - {other.phase for other in unsplit if other.numbers == n}
        reason = f"not split out {listing(places)}"
        if n["recorded"] and len(held) == 1:
            reason += ", as when compiled code runs outside a CUDA graph or a graph has no twin"
        yield phase, f"{reason}; that time is in {' or '.join(p for p in PHASES if p in held)}"
