"""Many small blocks of a trace, joined into tables that are large enough for numpy to pay."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from moeprof.core.steps import Bools, Floats, Ints
from moeprof.formats.trace import Header
from moeprof.formats.trace_blocks import KIND_CODES, TABLES, Grids, Tables

CHUNK_NUMBERS = 1 << 20
#: The columns that hold a row of another table.
_REFERENCES = {"step": "steps", "sample": "samples"}

Table = dict[str, Floats]


@dataclass
class Chunk:
    """Every table, empty or not. The columns `step` and `sample` refer to rows of this chunk."""

    tables: Tables
    #: By table: how many rows each block gave, for as long as the chunk is whole.
    lengths: dict[str, Ints] = field(default_factory=dict)

    def __getitem__(self, table: str) -> Table:
        return self.tables[table]

    def by_repeat(self) -> Iterator[tuple[int, Chunk]]:
        repeats = np.unique(self["steps"]["repeat"])
        for repeat in repeats:
            own = {table: self[table]["repeat"] == repeat for table in ("steps", "acceptance")}
            yield int(repeat), self if len(repeats) == 1 else self.where(**own)

    def block_of(self, table: str) -> Ints:
        return np.repeat(np.arange(len(self.lengths[table])), self.lengths[table])

    def where(self, **chosen: Bools) -> Chunk:
        """Only these rows of some tables, and the rows that refer to them."""
        kept: dict[str, Bools] = {}
        tables: Tables = {}
        for name, table in self.tables.items():
            table = dict(table)
            rows = chosen.get(name, np.ones(len(next(iter(table.values()))), bool))
            for column in table.keys() & _REFERENCES:
                theirs, row = kept[_REFERENCES[column]], table[column].astype(np.int64)
                rows, table[column] = theirs[row], np.cumsum(theirs)[row].astype(float) - 1
            kept[name] = rows
            tables[name] = {column: values[rows] for column, values in table.items()}
        return Chunk(tables)


def chunks(blocks: Iterable[Grids], header: Header) -> Iterator[Chunk]:
    """Raises ValueError if the tables make no sense."""
    pending: list[Grids] = []
    numbers = 0
    for block in blocks:
        pending.append(block)
        numbers += sum([grid.size for grid in block.values()])
        if numbers >= CHUNK_NUMBERS:
            yield _joined(pending, dict(header.tables))
            pending, numbers = [], 0
    if pending:
        yield _joined(pending, dict(header.tables))


def _joined(blocks: list[Grids], layout: dict[str, list[str]]) -> Chunk:
    lengths = {t: np.array([b[t].shape[1] if t in b else 0 for b in blocks]) for t in TABLES}
    tables: Tables = {}
    for name, columns in TABLES.items():
        parts = [block[name] for block in blocks if name in block]
        stated = layout.get(name, columns)
        grid = np.concatenate([np.empty((len(stated), 0)), *parts], axis=1)
        table = {column: grid[stated.index(column)] for column in columns}
        if np.isinf(grid).any():
            raise ValueError(f"{name} holds an infinite number")
        for column in table.keys() & _REFERENCES:
            theirs = lengths[_REFERENCES[column]]
            if not _within(table[column], np.repeat(theirs, lengths[name])):
                raise ValueError(f"{name} refers to a {column} that isn't there")
            table[column] += np.repeat(np.cumsum(theirs) - theirs, lengths[name])
        tables[name] = table
    steps = tables["steps"]
    limits = {"kind": len(KIND_CODES), "seq": 2.0**54, "repeat": 2.0**54, "step_ns": np.inf}
    if not all(_within(steps[column], limit) for column, limit in limits.items()):
        raise ValueError("a step is out of range")
    return Chunk(tables, lengths)


def _within(values: Floats, limit: float | Floats) -> bool:
    return bool(((values >= 0) & (values < limit)).all())
