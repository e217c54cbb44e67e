"""The events in one of moeprof's own trace files, whole or damaged."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from moeprof.core.errors import InputError
from moeprof.formats.trace import (
    FORMAT_VERSION,
    BlockEvent,
    CauseEvent,
    EndEvent,
    Header,
    NotesEvent,
    ReadingEvent,
)
from moeprof.formats.trace_blocks import TABLES
from moeprof.formats.trace_format_1 import PhaseEvent, StepEvent, as_blocks
from moeprof.readers.source import Source

MAX_LINE_BYTES = 32 << 20
#: A trace that another tool has laid out anew can't be read line by line.
MAX_REFORMATTED_BYTES = 512 << 20
_TAIL_BYTES = 1 << 20

Wanted = BlockEvent | CauseEvent | ReadingEvent | NotesEvent | EndEvent

_HEADER = re.compile(rb'"moeprof"\s*:\s*(\{(?:[^{}"]|"(?:[^"\\]|\\.)*")*\})')
_OPENING = re.compile(rb'(?:\xef\xbb\xbf)?\{"moeprof":.*"traceEvents":\[\r?\n(?:\{"cat":|\Z)')
_SKIPPED = (b'{"cat":"drawn"', b'{"cat":"span"', b'{"cat":"label"', b"]}")
_PHASE = b'{"cat":"phase"'
_FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_decode_event = msgspec.json.Decoder(Wanted | StepEvent | PhaseEvent).decode


class _Document(msgspec.Struct):
    events: list[dict[str, Any]] = msgspec.field(name="traceEvents")


def is_recorded(source: Source) -> bool:
    return source.head.startswith(b'{"moeprof":') or (
        _HEADER.search(source.head) is not None and b'"traceEvents"' in source.head
    )


def read_header(source: Source) -> Header:
    found = _HEADER.search(source.head)
    try:
        fields = msgspec.json.decode(found[1] if found else b"", type=dict[str, Any])
        version = fields.get("format")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                source.path,
                f"is in trace format {version}, and this moeprof reads up to {FORMAT_VERSION}. "
                "Upgrade moeprof.",
            )
        header = msgspec.convert(fields, Header)
        header.tables = header.tables if header.format > 1 else [*TABLES.items()]
        for table, columns in TABLES.items():
            stated = dict(header.tables).get(table, () if table == "steps" else columns)
            if not set(columns) <= set(stated):
                raise msgspec.DecodeError(f"columns of {table} are missing")
        return header
    except _FAULTS as error:
        cause = "the trace's header is cut off or damaged. Copy the file again, or record anew."
        raise InputError(source.path, cause, "line 1") from error


def has_lines(source: Source) -> bool:
    """Whether it is laid out as it was written, with one event on each line."""
    return _OPENING.match(source.head) is not None


def last_events(source: Source) -> Iterator[object]:
    """Those that can be read from the last lines of the file as it lies on the disk."""
    with suppress(OSError), source.path.open("rb") as file:
        file.seek(max(source.size_bytes - _TAIL_BYTES, 0))
        for line in file.read(2 * _TAIL_BYTES).split(b"\n"):
            with suppress(*_FAULTS):
                yield _decode_event(line.rstrip(b", \r"))


class EventStream:
    """Iterates over a file's events. Afterwards, `damaged` counts those that were unreadable."""

    def __init__(self, source: Source, with_phases: bool) -> None:
        self.damaged = 0
        self._source = source
        self._skipped = _SKIPPED if with_phases else (*_SKIPPED, _PHASE)

    def __iter__(self) -> Iterator[Wanted]:
        return self.of(self._lines() if has_lines(self._source) else self._reformatted_lines())

    def of(self, lines: Iterable[bytes]) -> Iterator[Wanted]:
        """The events in some of the file's lines."""
        return as_blocks(self._events(lines))

    def _events(self, lines: Iterable[bytes]) -> Iterator[Wanted | StepEvent | PhaseEvent]:
        for line in lines:
            if not line.startswith(self._skipped) and (text := line.rstrip(b", \r")):
                try:
                    yield _decode_event(text)
                except _FAULTS:
                    self.damaged += 1

    def _lines(self) -> Iterator[bytes]:
        rest, first = b"", 1
        for chunk in self._source.chunks():
            *lines, rest = (rest + chunk).split(b"\n")
            yield from lines[first:]
            first = 0 if lines else first
            if len(rest) > MAX_LINE_BYTES:
                limit = f"{MAX_LINE_BYTES >> 20} MiB"
                raise InputError(self._source.path, f"has an event over the limit of {limit}.")
        yield rest

    def _reformatted_lines(self) -> Iterator[bytes]:
        content = self._source.content(MAX_REFORMATTED_BYTES, "a reformatted moeprof trace")
        try:
            events = msgspec.json.decode(
                content.removeprefix(b"\xef\xbb\xbf"), type=_Document
            ).events
        except _FAULTS:
            yield from content.split(b"\n")[1:]  # damaged near its start, so try the lines
            return
        for event in events:
            yield msgspec.json.encode({"cat": event.get("cat"), **event})
