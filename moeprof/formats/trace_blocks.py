"""The blocks of a trace: tables of numbers, packed so that a step takes about twenty bytes.

A block's data is every column of every table in turn, as little-endian doubles with NaN for
"unknown". The doubles' first bytes come first, then their second bytes, and so on, and zlib packs
the result. Times are whole nanoseconds, which keeps most of those bytes zero.
"""

from __future__ import annotations

import sys
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import zip_longest
from math import nan
from operator import itemgetter, sub
from typing import TYPE_CHECKING, Any

from moeprof.formats.trace import (
    KERNEL_NAMES,
    LIKE_OTHER_LAYERS,
    OWN,
    SPANS,
    UNATTRIBUTED,
    Loads,
    PackedBlock,
    StepRecord,
)

if TYPE_CHECKING:
    from moeprof.core.steps import Floats

#: What the numbers in the columns `kind` and `phase` stand for. Files depend on the order.
KIND_CODES = ("decode", "prefill", "mixed", "unknown")
PHASE_CODES = (
    *("draft", "attention", "router", "dispatch", "experts", "combine", "collective", "other"),
    *("sample", "idle", OWN, LIKE_OTHER_LAYERS),
)
TIMED_PHASES = PHASE_CODES[:-2]
METHODS = (SPANS, KERNEL_NAMES, UNATTRIBUTED, LIKE_OTHER_LAYERS)

#: `step` and `sample` are rows of those tables in the same block.
TABLES = {
    "steps": [
        *("seq", "start_ns", "step_ns", "kind", "repeat", "k", "configured_k", "speculating"),
        *("batch", "context", "accepted", "sampled", "untimed", "waits"),
        *("prefill_tokens", "decoding", "graphs", "output_delay_us"),
    ],
    "samples": [
        *("step", "opaque", "host_bound", "named_phases"),
        *(f"{phase}_ns" for phase in TIMED_PHASES),
        *(f"paced {phase}_ns" for phase in TIMED_PHASES),
        *(f"{method}_ns" for method in METHODS),
    ],
    "stretches": ["sample", "phase", "layer", "duration_ns"],
    "experts": ["sample", "layer", "distinct", "busiest_tokens", "tokens"],
    "collectives": ["sample", "phase", "offset_ns", "duration_ns", "size_bytes", "group"],
    "coverage": ["sample", "phase", "found", "needed"],
    "acceptance": ["repeat", "k", "at_least", "requests"],
    "requests": [
        *("arrived_unix_us", "queue_us", "first_token_us", "end_us"),
        *("prompt_tokens", "output_tokens", "preemptions"),
    ],
    "costs": [
        "step",
        "host_ns",
        "marks_ns",
        "samples_ns",
        "twins_ns",
        "overlapped_ns",
        "longest_ns",
    ],
    "passes": ["sample", "duration_ns"],
}
#: These columns hold each value's difference from the one above it.
_DIFFERENCED = ("seq", "start_ns")
MAX_BLOCK_BYTES = 64 << 20

_KIND_CODE = {kind: code for code, kind in enumerate(KIND_CODES)}
_PHASE_CODE = {phase: code for code, phase in enumerate(PHASE_CODES)}

Tables = dict[str, dict[str, "Floats"]]
#: Tables in shape (columns, rows), which are far quicker to join.
Grids = dict[str, "Floats"]


class Block:
    """Rows on their way into a block."""

    def __init__(self) -> None:
        self.rows: dict[str, list[tuple[Any, ...]]] = {name: [] for name in TABLES}
        self._groups: dict[str, int] = {}
        self._loads: list[Loads] = []
        #: By repeat and configured k: the requests in decode steps, and what each step accepted.
        self._requests: Counter[tuple[int, int]] = Counter()
        self._accepted: defaultdict[tuple[int, int], list[list[int] | None]] = defaultdict(list)

    def add(self, step: StepRecord, start_ms: float) -> None:
        if step.phases_ms is not None or step.host_bound:
            self._add_sample(step)
        self.rows["steps"].append(
            (
                step.seq,
                round(start_ms * 1e6),
                round(step.step_ms * 1e6),
                _KIND_CODE[step.kind],
                step.repeat,
                step.k,
                step.configured_k,
                step.speculating,
                step.batch,
                step.context,
                step.accepted,
                step.sampled,
                step.untimed,
                step.waits,
                step.prefill_tokens,
                step.decoding,
                step.graphs,
                None if step.output_delay_ms is None else round(step.output_delay_ms * 1e3),
            )
        )
        k = step.k if step.configured_k is None else step.configured_k
        if k and step.kind == "decode" and (step.accepted is not None or step.k == 0):
            self._requests[step.repeat, k] += step.batch or 1
            if step.accepted:
                self._accepted[step.repeat, k].append(step.accepted_by_position)

    def _add_sample(self, step: StepRecord) -> None:
        rows, sample = self.rows, len(self.rows["samples"])
        named = set(step.named_phases or ())
        rows["samples"].append(
            (
                len(rows["steps"]),
                step.opaque,
                step.host_bound,
                sum(1 << code for code, phase in enumerate(TIMED_PHASES) if phase in named),
                *_each_ns(step.phases_ms, TIMED_PHASES),
                *_each_ns(step.paced_ms, TIMED_PHASES),
                *_each_ns(step.attribution_ms, METHODS),
            )
        )
        # Floats pack faster than whole numbers, and `round` takes longer than all the rest.
        code, of = _PHASE_CODE.get, float(sample)
        rows["stretches"] += [
            (of, code(phase, nan), nan if layer is None else layer, (ms * 1e6 + 0.5) // 1)
            for phase, layer, ms in step.stretches or ()
        ]
        rows["experts"] += [
            (of, each.layer, each.distinct, each.busiest_tokens, each.tokens)
            for each in step.experts or ()
        ]
        rows["passes"] += [(sample, round(ms * 1e6)) for ms in step.passes_ms or ()]
        self._loads += [step.loads] if step.loads else []
        rows["coverage"] += [
            (sample, _PHASE_CODE.get(phase), *counts)
            for phase, counts in (step.coverage or {}).items()
        ]
        rows["collectives"] += [
            (
                sample,
                _PHASE_CODE[call.phase],
                round(call.start_ms * 1e6),
                round(call.duration_ms * 1e6),
                call.size_bytes,
                self._groups.setdefault(call.group, len(self._groups)),
            )
            for call in step.collectives or ()
            if call.phase in TIMED_PHASES
        ]

    def pack(self, give_way: Callable[[], None] = lambda: None) -> PackedBlock:
        """`give_way` is called after each column, so that a server's thread can have the GIL."""
        self.rows["acceptance"] = self._acceptance()
        doubles = array("d")
        for table, rows in self.rows.items():
            if len(rows) == 1:  # as a block's samples and costs are, with dozens of columns
                doubles.fromlist([nan if value is None else value for value in rows[0]])
                continue
            for at, name in enumerate(TABLES[table] if rows else ()):
                column = [*map(itemgetter(at), rows)]
                if name in _DIFFERENCED:
                    column = [*map(sub, column, (0, *column))]
                try:
                    doubles.fromlist(column)
                except TypeError:
                    doubles.fromlist([nan if value is None else value for value in column])
                give_way()
        if sys.byteorder == "big":
            doubles.byteswap()
        raw = doubles.tobytes()
        data = zlib.compress(b"".join([raw[byte::8] for byte in range(8)]), 1)
        return PackedBlock([*map(len, self.rows.values())], data, [*self._groups], self._loads)

    def _acceptance(self) -> list[tuple[Any, ...]]:
        """The requests that accepted at least 0, 1, 2… drafts. None: some gave only a total."""
        rows: list[tuple[Any, ...]] = []
        for key, requests in self._requests.items():
            known = [counts for counts in self._accepted[key] if counts is not None]
            totals = [requests, *map(sum, zip_longest(*known, fillvalue=0))]
            rows += [(*key, at_least, total) for at_least, total in enumerate(totals)]
            if len(known) < len(self._accepted[key]):
                rows.append((*key, None, None))
        return rows


def unpack(block: PackedBlock, tables: list[tuple[str, list[str]]]) -> Tables:
    """The tables that have rows. `tables` is the header's. Raises ValueError if it is damaged."""
    grids = unpack_grids(block, tables)
    return {t: dict(zip(names, grids[t], strict=True)) for t, names in tables if t in grids}


def unpack_grids(block: PackedBlock, tables: list[tuple[str, list[str]]]) -> Grids:
    import numpy as np  # which the server that records needn't load

    shapes = [(len(names), rows) for (_, names), rows in zip(tables, block.rows, strict=True)]
    size_bytes = 8 * sum(columns * rows for columns, rows in shapes)
    if size_bytes > MAX_BLOCK_BYTES:
        raise ValueError("the block is too large")
    try:
        stream = zlib.decompressobj()
        raw = stream.decompress(block.data, size_bytes + 1)
    except zlib.error as error:
        raise ValueError("the block is damaged") from error
    if len(raw) != size_bytes or not stream.eof:
        raise ValueError("the block's size is wrong")
    values = np.frombuffer(raw, np.uint8).reshape(8, -1).T.copy().view("<f8").ravel()
    found, at = {}, 0
    for (table, names), (columns, rows) in zip(tables, shapes, strict=True):
        if rows:
            grid = values[at : (at := at + columns * rows)].reshape(columns, rows)
            found[table] = grid
            for name in _DIFFERENCED:
                if name in names:
                    np.add.accumulate(column := grid[names.index(name)], out=column)
    return found


def _each_ns(times_ms: dict[str, float] | None, names: tuple[str, ...]) -> list[int | None]:
    known = times_ms or {}
    return [round(known[name] * 1e6) if name in known else None for name in names]
