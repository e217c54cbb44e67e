"""The table of steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeprof.core.phases import DECODE, PHASE_INDEX, PHASES

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]


class Timing(IntEnum):
    """What a step's time is worth, best first. Where several apply, the last one holds."""

    CLEAN = 0
    #: Measuring its phases slowed it.
    SAMPLED = 1
    #: It took far longer than the steps like it. The analysis gives this and the next two.
    STALLED = 2
    #: It came before its run had settled.
    WARM_UP = 3
    #: Its whole run was far from the other runs of the same cell.
    DISTURBED = 4
    #: It has no time, was cut off, or followed a change of the configured k.
    UNTIMED = 5


@dataclass(frozen=True, eq=False)
class Samples:
    """What is known of only some steps, a row each. The last row is blank, for all the others."""

    #: Shape (rows, phases), in the order of `PHASES`, summing to the step. 0 means that a phase did
    #: not run. NaN means that it was not split out of its parent: see `phases.holders`.
    phases_ms: Floats
    #: The same shape: the part of each phase in which the host set the pace.
    paced_ms: Floats
    #: Means over the MoE layers: experts that got a token, tokens on the busiest one, and
    #: (token, expert) pairs that this rank served.
    distinct_experts: Floats
    busiest_expert_tokens: Floats
    expert_tokens: Floats
    #: The device spent the step waiting for the host to launch work.
    host_bound: Bools

    @property
    def split(self) -> Bools:
        """The rows that have phases."""
        return np.isfinite(self.phases_ms[:, PHASE_INDEX["other"]])


@dataclass(frozen=True, eq=False)
class Steps:
    """Columns of equal length, with a row per step. NaN means not measured.

    Build one with `Steps.of`, which fills in the columns that a source lacks. Treat the columns
    as read-only: one that holds a single value is a view of it, and takes no memory.
    """

    #: The step's place in its rank's sequence. Ranks that share a step give it the same number.
    seq: Ints
    #: An index into `KINDS`.
    kind: Ints
    #: On the rank's own clock, so never comparable between ranks.
    start_ms: Floats
    step_ms: Floats
    #: From its end until the engine had its tokens, plus an offset that drifts slowly.
    output_delay_ms: Floats
    #: A `Timing`.
    status: Ints
    #: How many of the engine's steps the row stands for, where the source says so.
    weight: Floats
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
    #: The step's row in `samples`, or -1, which is the blank one.
    sample: Ints
    samples: Samples

    @classmethod
    def of(cls, count: int, **columns: ArrayLike) -> Steps:
        """`count` steps, by default clean decode steps. A scalar stands for a whole column.

        `columns` are those of `Steps` and of `Samples`. The flags `sampled` and `untimed` set the
        status. With `sample_rows`, the columns of `Samples` hold a value for those steps alone.
        """
        rows = columns.pop("sample_rows", None)
        status = np.asarray(columns.pop("status", Timing.CLEAN), dtype=np.int8)
        for name, flagged in (("sampled", Timing.SAMPLED), ("untimed", Timing.UNTIMED)):
            status = np.maximum(
                status, np.asarray(columns.pop(name, False), bool) * np.int8(flagged)
            )
        columns = {"kind": DECODE, "status": status, **columns}
        if "seq" not in columns:
            columns["seq"] = np.arange(count)
        own = {name: _column(name, columns, count) for name in _STEP_COLUMNS}
        sample, samples = _samples(own, columns, None if rows is None else np.asarray(rows, int))
        if columns:
            raise TypeError(f"Steps has no column named {', '.join(columns)}")
        return cls(**own, sample=sample, samples=samples)

    @classmethod
    def concatenate(cls, parts: Sequence[Steps]) -> Steps:
        if len(parts) < 2:
            return parts[0] if parts else cls.of(0)
        own = {name: join([getattr(part, name) for part in parts]) for name in _STEP_COLUMNS}
        used = [(part.samples, part.sample[part.sample >= 0]) for part in parts]
        used.append((parts[0].samples, np.array([-1])))
        samples = {
            name: join([_take(getattr(table, name), rows) for table, rows in used])
            for name in _SAMPLE_COLUMNS
        }
        has = np.concatenate([part.sample >= 0 for part in parts])
        return cls(
            **own, sample=_numbered(np.flatnonzero(has), len(has)), samples=Samples(**samples)
        )

    def take(self, rows: Bools | Ints | slice) -> Steps:
        own = {name: _take(getattr(self, name), rows) for name in (*_STEP_COLUMNS, "sample")}
        return Steps(**own, samples=self.samples)

    def columns(self) -> dict[str, Any]:
        """Every column that `of` takes, with a row for each step."""
        own = {name: getattr(self, name) for name in _STEP_COLUMNS if name != "status"}
        return own | {
            name: getattr(self, name) for name in ("sampled", "untimed", *_SAMPLE_COLUMNS)
        }

    def phases_at(self, rows: Bools | Ints | slice | int) -> Floats:
        """Shape (rows, phases). Where steps are many, use this and not `phases_ms`."""
        return np.asarray(self.samples.phases_ms[self.sample[rows]])

    def __len__(self) -> int:
        return len(self.seq)

    @property
    def setting(self) -> Floats:
        """The configured k, or else the verified one."""
        return np.where(np.isnan(self.configured_k), self.k, self.configured_k)

    @property
    def sampled(self) -> Bools:
        return np.asarray(self.status == Timing.SAMPLED)

    @property
    def untimed(self) -> Bools:
        return np.asarray(self.status == Timing.UNTIMED)

    @property
    def split(self) -> Bools:
        return self.samples.split[self.sample]

    def __getattr__(self, name: str) -> Any:
        """A column of `Samples`, built anew with a row for each step."""
        if name not in _SAMPLE_COLUMNS:
            raise AttributeError(name)
        return _take(getattr(self.samples, name), self.sample)


_STEP_COLUMNS = tuple(field.name for field in fields(Steps) if not field.name.startswith("sample"))
_SAMPLE_COLUMNS = tuple(field.name for field in fields(Samples))
_BY_PHASE = ("phases_ms", "paced_ms")
#: The columns that aren't floats, or whose blank isn't NaN.
_BLANKS: dict[str, np.generic] = {
    "seq": np.int64(0),
    "kind": np.int8(0),
    "status": np.int8(0),
    "paced_ms": np.float64(0),
    "host_bound": np.False_,
}
_NAN = np.float64(np.nan)


def join(columns: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate`, but columns that all hold one value still take no memory."""
    filled = [column for column in columns if len(column)]
    if filled and all(len(column) == 1 or not column.strides[0] for column in filled):
        firsts = np.array([column[0] for column in filled])
        if np.array_equal(firsts[1:], firsts[:-1], equal_nan=True):
            return np.broadcast_to(firsts[0], (sum(map(len, filled)), *firsts.shape[1:]))
    return np.concatenate(columns)


def _take(column: NDArray[Any], rows: Bools | Ints | slice) -> NDArray[Any]:
    if isinstance(rows, slice) or column.strides[0] or not len(column):
        return column[rows]
    count = int(rows.sum()) if rows.dtype == bool else len(rows)
    return np.broadcast_to(column[0], (count, *column.shape[1:]))


def _column(name: str, given: dict[str, ArrayLike], count: int) -> NDArray[Any]:
    """Takes the column out of `given`."""
    blank = _BLANKS.get(name, _NAN)
    values = np.asarray(given.pop(name, blank))
    if values.dtype != np.float32 or blank.dtype != np.float64:  # as a long recording's are
        values = values.astype(blank.dtype, copy=False)
    return np.broadcast_to(values, (count, len(PHASES)) if name in _BY_PHASE else (count,))


def _numbered(rows: Ints, count: int) -> Ints:
    """Each step's place among `rows`, or -1."""
    if not len(rows):
        return np.broadcast_to(np.int64(-1), count)
    places: Any = np.full(count, -1, dtype=np.int32)
    places[rows] = np.arange(len(rows))
    return places  # type: ignore[no-any-return]


def _samples(
    own: dict[str, Any], given: dict[str, ArrayLike], rows: Ints | None
) -> tuple[Ints, Samples]:
    count = len(own["seq"])
    found = {
        name: _column(name, given, count if rows is None else len(rows)) for name in _SAMPLE_COLUMNS
    }
    if rows is None:
        known = found["host_bound"] | np.isfinite(found["phases_ms"]).any(axis=1)
        for name in ("distinct_experts", "busiest_expert_tokens", "expert_tokens"):
            known |= np.isfinite(found[name])
        rows = np.flatnonzero(known)
        found = {name: _take(column, rows) for name, column in found.items()}
    table = {name: join([column, _column(name, {}, 1)]) for name, column in found.items()}
    phases_ms = table["phases_ms"][:-1]
    if (split := np.isfinite(phases_ms).any(axis=1)).any():
        # The rest of a split step is always known, and so is a drafter that was off.
        off = (own["k"][rows] == 0) & (own["speculating"][rows] != 1)
        for phase, known in (("other", split), ("draft", split & off)):
            column = phases_ms[:, PHASE_INDEX[phase]]
            column[known & np.isnan(column)] = 0
        if table["paced_ms"].strides[0]:
            np.nan_to_num(table["paced_ms"], copy=False)
    return _numbered(rows, count), Samples(**table)
