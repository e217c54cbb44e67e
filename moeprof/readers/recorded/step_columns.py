"""From the tables of one repeat of one rank to a track's columns."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from math import nan
from typing import Any

import numpy as np

from moeprof.core.phases import (
    DECODE,
    FORWARD_PHASES,
    KIND_INDEX,
    KINDS,
    MIXED,
    MODEL_PHASES,
    PHASE_INDEX,
    PHASES,
)
from moeprof.core.profile import Collectives, DraftPasses, RecordingCost, Segments
from moeprof.core.steps import Bools, Floats, Ints, Steps, Timing
from moeprof.formats.trace_blocks import KIND_CODES, METHODS, PHASE_CODES, TIMED_PHASES
from moeprof.readers.options import ReadOptions
from moeprof.readers.recorded.block_tables import Chunk, Table
from moeprof.readers.recorded.growing_column import GrowingColumn

#: The per-layer figures are medians over at most this many of the latest samples of each k.
LAYER_SAMPLES = 64

MAX_LAYERS = MAX_POSITIONS = 4096
MAX_PASSES, _MAX_PASS_CELLS = 256, 8 << 20

_KINDS = np.array([KIND_INDEX[kind] for kind in KIND_CODES], dtype=np.int8)
_LABELS = ("k", "configured_k", "batch", "context")
_EXPERT_COLUMNS = {
    "distinct_experts": "distinct",
    "busiest_expert_tokens": "busiest_tokens",
    "expert_tokens": "tokens",
}
_HIDDEN_IN_A_GRAPH = [PHASE_INDEX[phase] for phase in FORWARD_PHASES if phase != "other"]
#: Every forward pass has these, so a step that lacks one has it hidden in another phase.
_IN_EVERY_PASS = [PHASE_INDEX[phase] for phase in MODEL_PHASES]
#: A step that lacks one of these ran past the hooks. The router may merely be fused.
_ALWAYS_HOOKED = [PHASE_INDEX["attention"], PHASE_INDEX["experts"]]


class StepCollector:
    """Takes a recording a chunk at a time, and keeps only what a track needs of it."""

    def __init__(self, options: ReadOptions) -> None:
        self.attribution_ms: defaultdict[str, float] = defaultdict(float)
        self.named_phases: set[str] = set()
        self.coverage: Counter[tuple[str, str, int, int]] = Counter()
        #: Set by `steps` if it had to take the batch for one request.
        self.assumed_one_request = False
        self.began_ms = np.inf
        self._options = options
        self._count = 0
        self._unsized = self._over_k = False
        self._tables: defaultdict[str, dict[str, GrowingColumn]] = defaultdict(dict)
        #: By k, and by the model's phases that samples split out: rows of layer, phase and time.
        self._layers: defaultdict[tuple[int, tuple[bool, ...]], deque[Floats]] = defaultdict(
            lambda: deque(maxlen=LAYER_SAMPLES)
        )
        #: By configured k: the requests that accepted at least 0, 1, 2… drafts.
        self._accepting: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._positions_unknown: set[int] = set()
        self._costs_ms: defaultdict[str, float] = defaultdict(float)

    def add(self, chunk: Chunk) -> None:
        steps = self._add_steps(chunk["steps"])
        self.began_ms = min(self.began_ms, steps["start_ms"][0])
        rows = chunk["samples"]["step"].astype(np.int64)
        of_sample = {name: steps[name][rows] for name in ("seq", "kind", "k", "start_ms")}
        self._add_samples(chunk, rows, of_sample["kind"])
        self._add_stretches(chunk["stretches"], of_sample)
        self._add_collectives(chunk["collectives"], of_sample)
        self._add_coverage(chunk["coverage"], of_sample["kind"])
        self._add_acceptance(chunk["acceptance"])
        if len(sample := chunk["passes"]["sample"].astype(np.int64)):
            duration_ms = chunk["passes"]["duration_ns"] / 1e6
            self._keep("passes", seq=of_sample["seq"][sample], duration_ms=duration_ms)
        for name, values in chunk["costs"].items() if len(chunk["costs"]["step"]) else ():
            self._costs_ms[name] += np.nansum(values) / 1e6
        self._count += len(steps["seq"])

    def _keep(self, table: str, **columns: Any) -> None:
        for name, values in columns.items():
            column = GrowingColumn(exact=name == "start_ms")
            self._tables[table].setdefault(name, column).extend(values)

    def _joined(self, table: str) -> dict[str, Any]:
        return {name: column.values() for name, column in self._tables[table].items()}

    def _add_steps(self, table: Table) -> dict[str, Any]:
        kind = _KINDS[table["kind"].astype(np.int64)]
        steps: dict[str, Any] = {name: table[name] for name in _LABELS}
        steps["batch"] = np.where(table["batch"] > 0, table["batch"], nan)
        for name in ("k", "batch", "context"):
            if (stated := getattr(self._options, name)) is not None:
                steps[name] = np.where(
                    np.isnan(steps[name]) & (kind == DECODE), stated, steps[name]
                )
        k, said = steps["k"], table["speculating"]
        drafts = np.where(np.isnan(k), nan, (k > 0) | (table["configured_k"] > 0))
        steps |= {
            "seq": table["seq"].astype(np.int64),
            "kind": kind,
            "start_ms": table["start_ns"] / 1e6,
            "step_ms": table["step_ns"] / 1e6,
            "output_delay_ms": table["output_delay_us"] / 1e3,
            "speculating": np.where(np.isnan(said), drafts, said),
            "status": np.maximum(
                (table["sampled"] > 0) * np.int8(Timing.SAMPLED),
                (table["untimed"] > 0) * np.int8(Timing.UNTIMED),
            ),
        }
        steps["accept_len"] = self._accept_len(table["accepted"], table["decoding"], steps)
        self._keep("steps", **steps)
        return steps

    def _add_samples(self, chunk: Chunk, rows: Ints, kind: Ints) -> None:
        samples, experts = chunk["samples"], chunk["experts"]
        of = experts["sample"].astype(np.int64)
        layers = np.bincount(of, minlength=len(rows)).astype(np.float64)
        layers[layers == 0] = nan
        means = {
            name: np.bincount(of, experts[column], len(rows)) / layers
            for name, column in _EXPERT_COLUMNS.items()
        }
        self._keep(
            "samples",
            sample_rows=rows + self._count,
            kind=kind,
            opaque=samples["opaque"] > 0,
            host_bound=samples["host_bound"] > 0,
            phases_ms=np.stack([samples[f"{phase}_ns"] for phase in PHASES], axis=1) / 1e6,
            paced_ms=np.stack([samples[f"paced {phase}_ns"] for phase in PHASES], axis=1) / 1e6,
            **means,
        )
        for method in METHODS:
            if np.isfinite(times_ns := samples[f"{method}_ns"]).any():
                self.attribution_ms[method] += float(np.nansum(times_ns)) / 1e6
        for bits in np.unique(np.nan_to_num(samples["named_phases"])):
            self.named_phases.update(p for at, p in enumerate(TIMED_PHASES) if int(bits) >> at & 1)

    def _add_stretches(self, table: Table, of_sample: dict[str, Any]) -> None:
        sample, phase = table["sample"].astype(np.int64), _phases(table["phase"])
        duration_ms, layer = np.nan_to_num(table["duration_ns"]) / 1e6, table["layer"]
        in_layer = (layer >= 0) & (layer < MAX_LAYERS) & (phase >= 0)
        if self._options.segments:
            before_ms = np.cumsum(duration_ms) - duration_ms
            offset_ms = before_ms - before_ms[np.searchsorted(sample, sample)]
            columns = {
                "start_ms": of_sample["start_ms"][sample] + offset_ms,
                "duration_ms": duration_ms,
                "phase": phase,
                "layer": np.where(in_layer, layer, -1).astype(np.int64),
            }
            self._keep("segments", **{name: each[phase >= 0] for name, each in columns.items()})
        k = np.where(of_sample["kind"] == DECODE, of_sample["k"], nan)
        counts = in_layer & (phase != PHASE_INDEX["draft"]) & np.isfinite(k[sample])
        which, firsts = np.unique(sample[counts], return_index=True)
        times = np.stack([layer, phase, duration_ms], axis=1)[counts]
        has = np.zeros((len(k), len(PHASES)), bool)
        has[sample[counts], phase[counts]] = True
        split_out = has[:, _IN_EVERY_PASS].tolist()
        for index, rows in zip(which, np.split(times, firsts[1:]), strict=False):
            self._layers[int(k[index]), tuple(split_out[index])].append(rows.copy())

    def _add_collectives(self, table: Table, of_sample: dict[str, Any]) -> None:
        sample, phase = table["sample"].astype(np.int64), _phases(table["phase"])
        columns = {
            "seq": of_sample["seq"][sample],
            "phase": phase,
            "duration_ms": table["duration_ns"] / 1e6,
            "size_bytes": table["size_bytes"],
            "group": table["group"].astype(np.int64),
            "start_ms": of_sample["start_ms"][sample] + table["offset_ns"] / 1e6,
        }
        if (known := phase >= 0).any():
            self._keep("collectives", **{name: each[known] for name, each in columns.items()})

    def _add_coverage(self, table: Table, kinds: Ints) -> None:
        counts = (np.nan_to_num(table[name]).clip(0, 1 << 30) for name in ("found", "needed"))
        columns = kinds[table["sample"].astype(np.int64)], _phases(table["phase"]), *counts
        rows = Counter(zip(*(column.astype(np.int64).tolist() for column in columns), strict=True))
        for (kind, phase, found, needed), samples in rows.items():
            if phase >= 0:
                self.coverage[KINDS[kind], PHASES[phase], found, needed] += samples

    def _add_acceptance(self, table: Table) -> None:
        for k in np.unique(table["k"][(table["k"] > 0) & (table["k"] <= MAX_POSITIONS)]):
            at_least, requests = (table[name][table["k"] == k] for name in ("at_least", "requests"))
            if ((at_least >= 0) & (at_least <= MAX_POSITIONS) & (requests >= 0)).all():
                totals = np.bincount(at_least.astype(np.int64), requests)
                self._accepting[int(k)].update(dict(enumerate(totals.tolist())))
            else:
                self._positions_unknown.add(int(k))

    def seen_phases(self) -> Bools:
        """In shape (kinds, phases): whether some step of that kind had that phase."""
        samples = self._joined("samples")
        measured = ~np.isnan(samples["phases_ms"])
        return np.array(
            [measured[samples["kind"] == kind].any(axis=0) for kind in range(len(KINDS))]
        )

    def steps(self, seen: Bools, absent: Sequence[str] = ()) -> Steps:
        """A phase that a step lacks took 0 ms if it would have been `seen`, or must be `absent`."""
        columns, samples = self._joined("steps"), self._joined("samples")
        self.assumed_one_request = self._unsized and not self._over_k
        if self._unsized and self._over_k:
            columns["accept_len"] = np.where(
                np.isnan(columns["batch"]) & (columns["k"] != 0), nan, columns["accept_len"]
            )
        undrafted = columns["k"][samples["sample_rows"]] == 0
        samples["phases_ms"] = _phases_ms(samples, seen, undrafted, absent)
        samples["paced_ms"] = np.nan_to_num(samples["paced_ms"])
        del samples["kind"], samples["opaque"]
        return Steps.of(self._count, **columns, **samples)

    def _accept_len(self, accepted: Floats, decoding: Floats, steps: dict[str, Floats]) -> Floats:
        """A step with no batch size is taken for one request, until one accepts more than k."""
        batch, k = steps["batch"], steps["k"]
        unsized = np.isnan(batch) & (accepted > 0)
        self._unsized |= bool(unsized.any())
        self._over_k |= not (accepted[unsized] <= k[unsized]).all()
        accepted = np.where((k == 0) & np.isnan(accepted), 0, accepted)
        mixed = np.where((steps["kind"] == MIXED) & (decoding > 0), decoding, nan)
        return 1 + accepted / np.where(steps["kind"] == DECODE, np.nan_to_num(batch, nan=1), mixed)

    def accepted_by_position(self) -> dict[int, tuple[float, ...]]:
        return {
            k: tuple(counts[at + 1] / counts[0] for at in range(max(k, len(counts) - 1)))
            for k, counts in self._accepting.items()
            if k not in self._positions_unknown and counts[0]
        }

    def layers_ms(self) -> dict[int, Floats]:
        """For each k, from the samples that split out the most phases."""
        by_fullness = sorted(self._layers.items(), key=lambda item: sum(item[0][1]))
        fullest = {k: samples for (k, _), samples in by_fullness}
        return {k: _typical_layers_ms(samples) for k, samples in fullest.items()}

    def collectives(self, groups: Sequence[str]) -> Collectives | None:
        columns = self._joined("collectives")
        return Collectives(**columns, groups=tuple(groups)) if columns else None

    def draft_passes(self) -> DraftPasses | None:
        if not (columns := self._joined("passes")):
            return None
        seq, first, row = np.unique(columns["seq"], return_index=True, return_inverse=True)
        position = np.arange(len(row)) - first[row]
        # All rows are as wide as the widest, so one odd sample could fill the memory.
        kept = position < min(MAX_PASSES, max(_MAX_PASS_CELLS // len(seq), 16))
        passes_ms = np.full((len(seq), position[kept].max() + 1), nan)
        passes_ms[row[kept], position[kept]] = columns["duration_ms"][kept]
        return DraftPasses(seq, passes_ms)

    def segments(self) -> Segments | None:
        columns = self._joined("segments")
        return Segments(**columns) if len(columns.get("phase", ())) else None

    def cost(self) -> RecordingCost | None:
        parts = {name: self._costs_ms.get(f"{name}_ns") for name in RecordingCost.PARTS}
        known = {f"{name}_ms": float(ms) for name, ms in parts.items() if ms is not None}
        return RecordingCost(**known) if known else None


def _phases(codes: Floats) -> Ints:
    """Indexes into `PHASES`, and -1 for anything else."""
    indexes = np.array([*(PHASE_INDEX.get(name, -1) for name in PHASE_CODES), -1])
    return indexes[np.where((codes >= 0) & (codes < len(PHASE_CODES)), codes, -1).astype(np.int64)]


def _phases_ms(
    samples: dict[str, Any], seen: Bools, undrafted: Bools, absent: Sequence[str]
) -> Floats:
    """The samples' phases, with 0 for those that did not run and NaN for those not split out."""
    kinds, opaque, values = samples["kind"], samples["opaque"], samples["phases_ms"]
    lacking = np.isnan(values)
    zero = lacking & seen[kinds]
    # A blind step ran in a graph with no twin, or as compiled code, which no hook sees into.
    # Only other blind steps show which phases it would have had.
    blind = opaque | zero[:, _ALWAYS_HOOKED].any(axis=1)
    for kind in np.unique(kinds[blind]):
        alike = blind & (kinds == kind)
        zero[alike] &= ~lacking[alike].all(axis=0)
    draft = PHASE_INDEX["draft"]
    zero[:, draft] |= lacking[:, draft] & seen[kinds, draft] & undrafted
    zero[:, _IN_EVERY_PASS] = False
    zero[np.ix_(opaque, _HIDDEN_IN_A_GRAPH)] = False
    zero[:, np.isin(PHASES, absent) & ~seen.any(axis=0)] = True
    return np.where(zero & ~lacking.all(axis=1, keepdims=True), 0.0, values)


def _typical_layers_ms(samples: deque[Floats]) -> Floats:
    layers = 1 + int(max(rows[:, 0].max() for rows in samples))
    stack = np.full((len(samples), layers, len(PHASES)), nan)
    for times_ms, rows in zip(stack, samples, strict=True):
        places = tuple(rows[:, :2].astype(np.int64).T)
        times_ms[places] = 0
        np.add.at(times_ms, places, rows[:, 2])
    measured = ~np.isnan(stack).all(axis=0)
    typical = np.full(measured.shape, nan)
    if measured.any():
        typical[measured] = np.nanmedian(stack[:, measured], axis=0)
    return typical
