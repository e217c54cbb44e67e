"""The table of steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeprof.core.phases import DECODE, PHASES

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Steps:
    """Columns of equal length, with a row per step. NaN means not measured.

    Build one with `Steps.of`, which fills in the columns that a source lacks. Treat the columns
    as read-only: a filled-in one is a view of a single value, and takes no memory.
    """

    #: The step's place in its rank's sequence. Ranks that share a step give it the same number.
    seq: Ints
    #: An index into `KINDS`.
    kind: Ints
    #: On the rank's own clock, so never comparable between ranks.
    start_ms: Floats
    step_ms: Floats
    #: Draft tokens per request that the step verified, and the number that was asked for.
    k: Floats
    configured_k: Floats
    #: 1 where speculation was on (drafts or not), 0 where it was off.
    speculating: Floats
    batch: Floats
    context: Floats
    accept_len: Floats
    #: Per request, as the source states it. Only sources that measure a rate fill this in.
    tok_s: Floats
    #: Shape (steps, phases), in the order of `PHASES`. A row is all NaN if the step wasn't split.
    #: Otherwise its numbers sum to step_ms, and a NaN marks a phase that couldn't be told apart.
    phases_ms: Floats
    #: The same shape: the part of each phase in which the host set the pace.
    paced_ms: Floats
    #: Means over the MoE layers: experts that got a token, tokens on the busiest one, and
    #: (token, expert) pairs that this rank served.
    distinct_experts: Floats
    busiest_expert_tokens: Floats
    expert_tokens: Floats
    #: Measuring the phases slowed the step, so prefer other steps for its time.
    sampled: Bools
    #: The step's time says nothing about its cell: it is cut off, or the configured k just changed.
    untimed: Bools
    #: The device spent the step waiting for the host to launch work.
    host_bound: Bools

    @classmethod
    def of(cls, count: int, **columns: ArrayLike) -> Steps:
        """`count` steps. A scalar stands for a whole column. Steps are decode steps by default."""
        columns = {"seq": np.arange(count), "kind": DECODE, **columns}
        built: dict[str, Any] = {}
        for column in fields(cls):
            dtype, default = _DTYPE_AND_DEFAULT[str(column.type)]
            shape = (count, len(PHASES)) if column.name in _BY_PHASE else (count,)
            values = np.asarray(columns.pop(column.name, default), dtype=dtype)
            built[column.name] = np.broadcast_to(values, shape)
        if columns:
            raise TypeError(f"Steps has no column named {', '.join(columns)}")
        return cls(**built)

    @classmethod
    def concatenate(cls, parts: Sequence[Steps]) -> Steps:
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return cls.of(0)
        names = (column.name for column in fields(cls))
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})

    def take(self, rows: Bools | Ints | slice) -> Steps:
        return Steps(**{column.name: getattr(self, column.name)[rows] for column in fields(self)})

    def __len__(self) -> int:
        return len(self.seq)


_BY_PHASE = ("phases_ms", "paced_ms")
_DTYPE_AND_DEFAULT: dict[str, tuple[type[np.generic], float]] = {
    "Floats": (np.float64, np.nan),
    "Ints": (np.int64, 0),
    "Bools": (np.bool_, False),
}
