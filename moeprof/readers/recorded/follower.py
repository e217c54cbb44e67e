"""The last steps of recordings that are still being written, across rotations and restarts.

No file stays open between two looks, which on Windows would keep the server from rotating it.
"""

from __future__ import annotations

import glob
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moeprof.core.errors import InputError
from moeprof.core.profile import Track
from moeprof.formats import trace
from moeprof.formats.trace import BlockEvent, CauseEvent, EndEvent, Header, NotesEvent, ReadingEvent
from moeprof.formats.trace_blocks import Grids
from moeprof.readers.options import ReadOptions
from moeprof.readers.paths import find_sources
from moeprof.readers.recorded.recordings import Recording
from moeprof.readers.recorded.runs import Start, name_runs
from moeprof.readers.recorded.trace_file import (
    EventStream,
    Wanted,
    has_lines,
    is_recorded,
    read_header,
)
from moeprof.readers.source import Source

#: A busy server writes this many blocks in about 30 seconds.
HISTORY_BLOCKS = 75
#: A minute may have no sample at all, so the samples of this many older blocks are kept too.
_SAMPLED_BLOCKS = 32
#: Enough to reach back past the steps that one look leaves uncounted for the next.
_OVERLAP_BLOCKS = 6
#: The most that one look reads of a file.
TAIL_BYTES = 4 << 20
#: At the first look, a file that is older than this has stopped growing.
_QUIET_S = 2
#: The notes that describe the setup come within this much of a file's start.
_NOTES_BYTES = 1 << 20
#: The writer overwrites only its last event, which is shorter than this.
_OVERWRITTEN_BYTES = 256
_OF_SAMPLES = {"steps", "samples", "collectives"}
_TABLES = {*_OF_SAMPLES, "acceptance", "requests", "costs"}
_OPTIONS = ReadOptions()


class Tail:
    """The end of one rank's recording."""

    def __init__(self, header: Header, path: Path) -> None:
        self.header, self.path = header, path
        #: When its file was last written, as Unix time.
        self.written_s = 0.0
        #: The looks since it last grew.
        self.quiet_looks = 0
        #: The engine has said that it waits for requests.
        self.idle = self.closed = False
        self.damaged = 0
        #: Holds the notes, and the names of the collectives' groups.
        self._whole = Recording(header, path, _OPTIONS, None)
        self._offset = 0
        self._blocks: deque[Grids] = deque()
        self._samples: deque[Grids] = deque(maxlen=_SAMPLED_BLOCKS)
        self._causes: deque[CauseEvent] = deque(maxlen=1024)
        self._readings: deque[ReadingEvent] = deque(maxlen=HISTORY_BLOCKS)
        self._new_blocks = 0
        #: By the number of blocks that they were made from.
        self._tracks: dict[int, tuple[Track, ...]] = {}

    def read(self, header: Header, source: Source) -> bool:
        """Take what is new in one of its files. False if that must be tried again."""
        if header.part < self.header.part:
            return True
        offset = self._offset if header.part == self.header.part else 0
        stream = EventStream(source, with_phases=False)
        opening = source.head[: source.head.find(b"\n") + 1]
        with source.path.open("rb", buffering=0) as file:
            status, start = os.fstat(file.fileno()), file.read(len(opening))
            if start == opening and has_lines(source):
                if (found := _new_lines(file, offset or len(opening), status.st_size)) is None:
                    return False
                lines, self._offset = found
                events = stream.of(lines)
            elif offset or source.head != Source(source.path).head:  # a copy, or just rotated
                return bool(offset)
            else:  # it is gzipped or reformatted, and can only be read whole
                self.forget()
                events = iter(stream)
        self.header, self.path = header, source.path
        self._add(events)
        self.damaged += stream.damaged
        was_quiet = not self.written_s and time.time() - status.st_mtime > _QUIET_S
        self.written_s, self.quiet_looks = status.st_mtime, was_quiet * self._looks_to_write
        return True

    @property
    def _looks_to_write(self) -> int:
        """Beside a busy server, a recorder may take two seconds, which is two looks."""
        return 1 if self.idle or self.closed else 2

    @property
    def quiet(self) -> bool:
        """It has had time to write all that it knows of the steps in its file."""
        return self.quiet_looks >= self._looks_to_write

    @property
    def spent(self) -> bool:
        """It was quiet at the look before this one too."""
        return self.quiet_looks > self._looks_to_write

    def age(self) -> None:
        """A new look begins."""
        self.quiet_looks, self._new_blocks = self.quiet_looks + 1, 0
        self._trim()

    def forget(self) -> None:
        for kept in (self._blocks, self._samples, self._causes, self._readings, self._tracks):
            kept.clear()

    @property
    def has_requests(self) -> bool:
        return any("requests" in block for block in self._blocks)

    def tracks(self, run: str, *, history: bool) -> tuple[Track, ...]:
        """As `moeprof report` would read the last blocks: all that are kept, or just the latest."""
        blocks = [*self._samples, *self._blocks]
        blocks = blocks if history else blocks[-self._new_blocks - _OVERLAP_BLOCKS :]
        if blocks and len(blocks) not in self._tracks:
            recent = Recording(self.header, self.path, _OPTIONS, None)
            recent.notes, recent.groups = self._whole.notes, self._whole.groups
            for event in (*self._causes, *self._readings):
                recent.note(self.header, event)
            try:
                recent.add_blocks(self.header, blocks)
                stepped = any("steps" in block for block in blocks)
                self._tracks[len(blocks)] = recent.profile(run).tracks if stepped else ()
            except ValueError:
                self.damaged += 1
                self.forget()
        return self._tracks.get(len(blocks), ())

    def _add(self, events: Iterable[Wanted]) -> None:
        self._tracks.clear()
        for event in events:
            if isinstance(event, BlockEvent):
                self._add_block(event)
            elif isinstance(event, NotesEvent):
                self._whole.notes = event.args
            elif isinstance(event, EndEvent):
                self.idle, self.closed = (event.args.get(k, False) for k in ("idle", "closed"))
            elif isinstance(event, CauseEvent):
                self._causes.append(event)
            else:
                self._readings.append(event)

    def _add_block(self, block: BlockEvent) -> None:
        try:
            grids = self._whole.unpack(self.header, block)
        except (ValueError, IndexError):
            self.damaged += 1
            return
        self._blocks.append({name: grids[name].copy() for name in grids.keys() & _TABLES})
        self._new_blocks += 1
        if not self.written_s:  # of what was there already, only the end is wanted
            self._trim()

    def _trim(self) -> None:
        while len(self._blocks) > HISTORY_BLOCKS:
            block = self._blocks.popleft()
            with suppress(KeyError, IndexError):  # it has no sample, or is damaged
                rows = block["samples"][dict(self.header.tables)["samples"].index("step")]
                block["steps"] = block["steps"][:, np.nan_to_num(rows).astype(np.int64)]
                rows[:] = range(len(rows))
                self._samples.append({name: block[name] for name in block.keys() & _OF_SAMPLES})


def _new_lines(file: FileIO, offset: int, size_bytes: int) -> tuple[list[bytes], int] | None:
    """The lines from `offset` on, and where to go on. None if they changed as they were read."""

    def read(at: int, count: int) -> bytes:
        file.seek(at)
        return file.read(count) or b""

    notes = []
    if size_bytes - offset > TAIL_BYTES:  # only the last of so much is wanted
        skipped = read(offset, _NOTES_BYTES).split(b"\n")[:-1]
        notes = [line for line in skipped if line.startswith(b'{"cat":"notes"')]
        offset = size_bytes - TAIL_BYTES
        offset += read(offset, TAIL_BYTES).find(b"\n") + 1
    data = read(offset, max(size_bytes - offset, 0) + _OVERWRITTEN_BYTES)
    if not data.startswith(read(offset, _OVERWRITTEN_BYTES)):
        return None
    # The last event has no comma, and the next write goes over it.
    whole = data.rfind(b",\n")
    return notes + data.split(b"\n")[:-1], offset + (whole + 2 if whole >= 0 else 0)


class _File(NamedTuple):
    header: Header
    source: Source
    status: os.stat_result


class Follower:
    """Follows the traces of a folder or a glob, or a file with its ranks and restarts."""

    def __init__(self, path: str | os.PathLike[str], since_unix_s: float = inf) -> None:
        """An earlier start of the server is left unread, unless it has written since that time."""
        self.path = Path(path).expanduser()
        if os.fspath(path) == "-" or self.path.is_fifo() or self.path.is_char_device():
            raise InputError(path, "can't be followed. Name a trace, or the folder that holds it.")
        #: The recordings of the server's latest start. Just after a restart, the old ones too.
        self.current: list[Tail] = []
        #: Why a file that may be a trace can't be read.
        self.refusal: InputError | None = None
        #: These three are by the recording's id.
        self._starts: dict[str, Start] = {}
        self._runs: dict[str, str] = {}
        self._tails: dict[str, Tail] = {}
        self._versions: dict[Path, tuple[int, ...]] = {}
        self._since_s, self._looked = since_unix_s, False
        #: The file name that the server was given, and the one rank that was asked for.
        self._name = self.path.name
        self._rank: int | None = None

    def look(self) -> None:
        """Read what is new."""
        for tail in self.current:
            tail.age()
        changed = sorted(self._changed_files(), key=lambda file: file.header.part)
        last_parts = {file.header.id: file.header.part for file in changed}
        for header, source, status in changed:
            start = Recording(header, source.path, _OPTIONS, None).start
            self._starts[header.id] = start._replace(ended_s=max(status.st_mtime, start.began_s))
        if changed:
            self._runs = dict(zip(self._starts, name_runs([*self._starts.values()]), strict=True))
        newest = max(self._starts, key=lambda each: self._starts[each].began_s, default="")
        latest = [
            self._starts[each] for each in self._runs if self._runs[each] == self._runs[newest]
        ]
        began_s = min((start.began_s for start in latest), default=0)
        for header, source, status in changed:
            over = self._starts[header.id].ended_s < min(began_s, self._since_s)
            if self._looked or not (over or header.part < last_parts[header.id] - 1):
                tail = self._tails.setdefault(header.id, Tail(header, source.path))
                with suppress(OSError):
                    if not tail.read(header, source):
                        continue
            self._versions[source.path] = _version(status)
        self._looked, self.current = True, []
        for recording, tail in self._tails.items():
            if self._starts[recording].ended_s >= began_s or not tail.spent:
                self.current.append(tail)
            else:
                tail.forget()

    def tracks(self, *, every_history: bool) -> dict[Track, Tail]:
        """The last steps of the current recordings.

        One rank can speak for its replica's past, which is far quicker than `every_history`.
        """
        found: dict[Track, Tail] = {}
        leads: dict[tuple[str, int], Tail] = {}
        for tail in sorted(self.current, key=lambda t: (not t.has_requests, t.header.rank or 0)):
            run = self._runs[tail.header.id]
            lead = leads.setdefault((run, tail.header.replica), tail)
            # A rank whose recording has stopped can't speak for the others.
            history = every_history or tail is lead or lead.quiet_looks > tail.quiet_looks
            found |= dict.fromkeys(tail.tracks(run, history=history), tail)
        return found

    def _changed_files(self) -> Iterator[_File]:
        pattern = glob.escape(str(self.path)) != str(self.path) and not self.path.exists()
        in_folder = pattern or self.path.is_dir()
        self.refusal = None
        for path in self._paths(in_folder):
            named = path == self.path
            try:
                status, source = path.stat(), Source(path)
                if self._versions.get(path) == _version(status) or not status.st_size:
                    continue
                header = read_header(source) if is_recorded(source) else None
            except OSError:
                continue
            except InputError as error:
                if named and path.exists():  # or it was rotated just now
                    raise
                self.refusal = error if path.exists() else self.refusal
                continue
            if header is None and named:
                raise InputError(path, "is not a trace of moeprof's. Read it with moeprof report.")
            if header and named:
                self._name, self._rank = _asked_name(header, path), header.rank
            if header and (in_folder or named or self._is_kin(header, path)):
                yield _File(header, source, status)
            else:
                self._versions[path] = _version(status)

    def _paths(self, in_folder: bool) -> list[Path]:
        """A named file comes first, since its header says which others belong with it."""
        if in_folder:
            try:
                found = [source.path for source in find_sources([self.path], ExitStack())]
                return [*found, *(part for path in found for part in _linked_parts(path))]
            except InputError as error:
                if "empty" not in error.cause and self.path.exists():
                    raise
                return []
        try:
            start = re.split(r"[.-]", self.path.name)[0]
            beside = (path for path in self.path.parent.iterdir() if path.name.startswith(start))
            return sorted(filter(Path.is_file, beside), key=lambda path: path != self.path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise InputError(self.path.parent, f"can't be read: {error.strerror}.") from error

    def _is_kin(self, header: Header, path: Path) -> bool:
        return _asked_name(header, path) == self._name and self._rank in (None, header.rank)


def _linked_parts(path: Path) -> Iterable[Path]:
    """A script's own trace is linked into the output folder, but rotates where it lies."""
    if not path.is_symlink():
        return ()
    target = path.resolve()
    return target.parent.glob(trace.part_name(glob.escape(target.stem), "*", "*"))


def _asked_name(header: Header, path: Path) -> str:
    """Format 1 doesn't give it, so the numbers of start, rank and part come off the file's."""
    return header.name or re.sub(r"(-\d+)?(\.rank\d+)?(\.\w+\.part\d+)?(?=\.\w+$)", "", path.name)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
