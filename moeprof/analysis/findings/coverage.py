"""What the input lacks: a fit, a phase in some cells, or steps that were not sampled."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from moeprof.analysis.cells.measuring import Cells
from moeprof.analysis.cells.power import worst_throttling
from moeprof.analysis.models.cost_model import WIDEST
from moeprof.analysis.stats import ENOUGH, NOTABLE
from moeprof.core.phases import COVERED_PHASES, DECODE, KINDS, MODEL_PHASES, PHASES
from moeprof.core.profile import Track
from moeprof.core.results import Finding


def why_no_fit(setups: Sequence[Cells]) -> Finding:
    all_series = [series for cells in setups for series in cells.series]
    found = [member.cell for series in all_series for member in series.members]
    ks = sorted({k for series in all_series for k, *_ in series.timed()})
    untimed = all(cell.step_ms is None for cell in found)
    tracks = [track for cells in setups for track in cells.pool.tracks]
    # An engine's adapter goes on sampling, so more of its steps would give the phases.
    in_engine = all(track.traffic and track.setup.engine for track in tracks)
    samples = sum(int((t.steps.split & (t.steps.kind == DECODE)).sum()) for t in tracks)
    causes = {
        "no_decode": not found,
        "rates_only": any(c.tok_s and not (c.step_ms or c.accept_len) for c in found),
        "no_averages": untimed and any(track.averaged for track in tracks),
        "no_times": untimed,
        "no_k": not ks,
        "cliffs": any(cell.cliff for cell in found),
        "suspects": any(cell.suspect for cell in found),
        "unlike_loads": len(ks) > 1,
        "throttled": any(worst_throttling(c.power, c.table).lost_share > WIDEST for c in setups),
        "few_samples": in_engine and any(ks) and samples < ENOUGH,
        "one_k": True,
    }
    return Finding.of("no_fit", k=min(ks, default=None), cause=next(c for c in causes if causes[c]))


def offered_less(cells: Cells) -> Iterator[Finding]:
    """A drafter that offers far less than its k makes the tables' k differ from the advice's."""
    table = cells.table
    rows = (table.setting > 0) & (table.k >= 0)
    if (offered := table.k[rows].sum()) < (1 - NOTABLE) * (asked := table.setting[rows].sum()):
        yield Finding.of("offered_less", share=float(offered / asked))


def sampled_times(setups: Sequence[Cells]) -> Iterator[Finding]:
    """Where every step is sampled by design, as on the host's clock, there is nothing to prefer."""
    members = [m for cells in setups for series in cells.series for m in series.members]
    slowed = sum(member.timed_on_sampled for member in members)
    if slowed and any(cells.pool.setup.clock != "host" for cells in setups):
        yield Finding.of("sampled_times", slowed=slowed, cells=len(members))


def unsplit_phases(setups: Sequence[Cells]) -> Iterator[Finding]:
    """Phases that were measured in some cells or kinds of step, and not split out in others."""
    found = [
        (member.cell, cells.shown)
        for cells in setups
        for series in cells.series
        for member in series.members
        if member.cell.phases_ms
    ]
    kinds = {each for cells in setups for each in _unsplit_kinds(cells)}
    recorded = any(t.format == "moeprof trace" for cells in setups for t in cells.pool.tracks)
    for phase in PHASES:
        lacking = [
            c for c, shown in found if shown.get(phase) and (c.phases_ms or {})[phase] is None
        ]
        own_kinds = [kind for kind in KINDS if (phase, kind) in kinds]
        if lacking or own_kinds:
            places = [(cell.k, cell.batch, cell.context) for cell in lacking]
            yield Finding.of(
                "unsplit", phase=phase, cells=places, kinds=own_kinds, recorded=recorded
            )


def _unsplit_kinds(cells: Cells) -> Iterator[tuple[str, str]]:
    """The same for steps that make no cells, and so bear only on the totals."""
    for steps in (track.steps for track in cells.pool.tracks):
        rows = steps.split & (steps.kind != DECODE)
        for phase, column in zip(PHASES, steps.phases_at(rows).T, strict=True):
            if phase in MODEL_PHASES and (cells.shown.get(phase) or (column > 0).any()):
                lacking = np.unique(steps.kind[rows][np.isnan(column)])
                yield from ((phase, KINDS[kind]) for kind in lacking)


def partly_measured(tracks: Sequence[Track]) -> Iterator[Finding]:
    """Phases of which some samples found less than the model's shape calls for."""
    tally: Counter[tuple[str, str, int, int]] = Counter()
    for track in tracks:
        tally.update(
            {key: n for key, n in track.coverage.items() if key[1] not in track.unmeasured}
        )
    for phase in COVERED_PHASES:
        own = {key: samples for key, samples in tally.items() if key[1] == phase}
        # A model's phase with no span at all has no time, and `unsplit_phases` tells of it.
        fewest = int(phase in MODEL_PHASES)
        short = {key: samples for key, samples in own.items() if fewest <= key[2] < key[3]}
        if short:
            _, _, found, needed = max(short, key=short.__getitem__)
            kinds = [kind for kind in KINDS if any(key[0] == kind for key in short)]
            yield Finding.of(
                "partly_measured",
                phase=phase,
                found=found,
                needed=needed,
                unit="calls" if phase == "collective" else "layers",
                kinds=kinds,
                short=sum(short.values()),
                samples=sum(samples for key, samples in own.items() if key[0] in kinds),
            )
