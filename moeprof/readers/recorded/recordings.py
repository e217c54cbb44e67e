"""moeprof's own traces: the parts of a recording as one, and the ranks of a run as one run."""

from __future__ import annotations

import glob
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from math import isfinite
from pathlib import Path

import numpy as np

from moeprof.core.errors import InputError
from moeprof.core.phases import COMMUNICATION_PHASES, DECODE, PHASES
from moeprof.core.profile import Profile, Telemetry, Track, merge
from moeprof.core.steps import Bools
from moeprof.formats.trace import (
    BlockEvent,
    CauseEvent,
    EndEvent,
    Header,
    Notes,
    NotesEvent,
    ReadingEvent,
    part_name,
)
from moeprof.formats.trace_blocks import Grids, unpack_grids
from moeprof.readers.options import ReadOptions
from moeprof.readers.recorded import block_window
from moeprof.readers.recorded.block_tables import chunks
from moeprof.readers.recorded.load_tables import LoadCollector
from moeprof.readers.recorded.runs import Start, name_runs
from moeprof.readers.recorded.step_columns import StepCollector
from moeprof.readers.recorded.trace_file import EventStream, is_recorded, read_header
from moeprof.readers.recorded.traffic_tables import TrafficCollector
from moeprof.readers.source import NothingToRead, Source
from moeprof.readers.window import Window, window_of

recognises = is_recorded


def read(sources: Sequence[Source], options: ReadOptions) -> Profile:
    recordings: defaultdict[str, dict[int, tuple[Header, Source]]] = defaultdict(dict)
    for source in sources:
        header = read_header(source)
        recordings[header.id][header.part] = header, source
    ordered = []
    for found in recordings.values():
        header, newest = found[max(found)]
        for earlier in _earlier_parts(newest, header):
            found.setdefault(earlier[0].part, earlier)
        ordered.append([found[part] for part in sorted(found)])
    end_s = cache(lambda: max(map(block_window.end_unix_s, ordered)))
    window = window_of(options.since, options.until, end_s) if options.windowed else None
    whole = []
    for parts in ordered:
        header, newest = parts[-1]
        recording = Recording(header, newest.path, options, window, len(ordered))
        wanted = [*block_window.parts_within(parts, window)] if window else parts
        for part in wanted:
            recording.add(*part)
        if (missing := header.part + 1 - len(parts)) and parts[0] in wanted:
            recording.warn(
                f"its {missing} oldest parts are gone: deleted for its disk budget, or moved."
            )
        whole.append(recording)
    runs = name_runs([recording.start for recording in whole])
    profile = merge(recording.profile(run) for recording, run in zip(whole, runs, strict=True))
    if window and not profile.tracks and isfinite(end_s()):
        began_s = min(parts[0][0].started_unix_s for parts in ordered)
        raise InputError(
            sources[0].path,
            f"has no steps in the time that --since and --until choose. It was opened at "
            f"{_local(began_s)}, and its last step ended at {_local(end_s())}.",
        )
    if not profile.tracks and any(source.named for source in sources):
        causes = " ".join(profile.warnings[:-1])
        raise NothingToRead(
            sources[0].path,
            "holds no steps. Run the model inside moeprof.profile(), or each step inside "
            f"Recorder.step(). {causes}".strip(),
        )
    return profile


def _local(unix_s: float) -> str:
    within_reason_s = min(max(unix_s, 0), 1e11)
    return datetime.fromtimestamp(within_reason_s).astimezone().isoformat(timespec="seconds")


def _earlier_parts(newest: Source, header: Header) -> list[tuple[Header, Source]]:
    """A recording that has rotated keeps its earlier parts beside the newest."""
    if header.part == 0 or not header.id.isalnum():
        return []
    paths = newest.path.resolve().parent.glob(part_name("*", glob.escape(header.id), "*"))
    found = [(read_header(source), source) for source in map(Source, paths) if is_recorded(source)]
    return [part for part in found if part[0].id == header.id and part[0].part < header.part]


class Recording:
    """All that one Recorder wrote."""

    def __init__(
        self,
        header: Header,
        path: Path,
        options: ReadOptions,
        window: Window | None,
        among: int = 1,
    ) -> None:
        """It shares the memory for counts of experts `among` this many recordings."""
        self._loads = LoadCollector(among)
        self.header = header
        self.path = path
        self._options = options
        self._window = window
        self._warnings: list[str] = []
        self.notes = Notes()
        self._repeats: dict[int, StepCollector] = {}
        self._traffic = TrafficCollector(header.started_unix_s)
        #: The numbers that `unpack` gives to the names of the collectives' groups.
        self.groups = {"": 0}
        self._length_s = 0.0
        self._readings: list[ReadingEvent] = []
        self._whole = False

    def warn(self, text: str) -> None:
        self._warnings.append(f"{self.path}: {text}")

    @property
    def start(self) -> Start:
        header, folder = self.header, self.path.absolute().parent
        return Start(
            name=header.run if header.rank is None else str(folder / header.run),
            world_size=self.notes.setup.world_size,
            place=(header.replica, header.rank),
            began_s=header.started_unix_s,
            ended_s=header.started_unix_s + self._length_s,
        )

    def add(self, header: Header, source: Source) -> None:
        events = EventStream(source, with_phases=self._options.segments)
        self._whole = False
        try:
            self.add_blocks(header, self._blocks(header, events))
        except ValueError as error:
            raise InputError(source.path, f"is damaged: {error}. Copy the file again.") from error
        if events.damaged:
            self._warnings.append(f"{source.path}: {events.damaged} damaged events were left out.")

    def add_blocks(self, header: Header, blocks: Iterable[Grids]) -> None:
        """Raises ValueError if their tables make no sense."""
        for chunk in chunks(blocks, header):
            if self._window:
                chunk = block_window.cut(header, chunk, self._window)
            if header.format == 1 and len(starts_ns := chunk["steps"]["start_ns"]):
                self._length_s = starts_ns[-1] / 1e9  # its last event has no time
            self._traffic.add(chunk)
            for repeat, part in chunk.by_repeat():
                if repeat not in self._repeats:
                    self._repeats[repeat] = StepCollector(self._options)
                self._repeats[repeat].add(part)

    def _blocks(self, header: Header, events: EventStream) -> Iterator[Grids]:
        """Takes note of the other events on the way."""
        for event in events:
            if isinstance(event, BlockEvent):
                wanted = not self._window or block_window.may_overlap(header, event, self._window)
                self._loads.add(event.args.loads, wanted=wanted)
                try:
                    if wanted:
                        yield self.unpack(header, event)
                except (ValueError, IndexError):
                    events.damaged += 1
            else:
                self.note(header, event)

    def note(self, header: Header, event: object) -> None:
        """Any event but a block."""
        if isinstance(event, CauseEvent):
            since_s, until_s = self._window or Window()
            began_s = header.started_unix_s + event.ts / 1e6
            if began_s < until_s and began_s + event.dur / 1e6 >= since_s:
                self._traffic.add_cause(event)
        elif isinstance(event, ReadingEvent):
            self._readings.append(event)
        elif isinstance(event, NotesEvent):
            self.notes = event.args
        elif isinstance(event, EndEvent):
            self._whole = event.args.get("closed", False) or event.args.get("idle", False)
            self._length_s = max(self._length_s, event.ts / 1e6)

    def unpack(self, header: Header, event: BlockEvent) -> Grids:
        grids = unpack_grids(event.args, header.tables)
        if "collectives" in grids:
            group = grids["collectives"][dict(header.tables)["collectives"].index("group")]
            ours = [self.groups.setdefault(name, len(self.groups)) for name in event.args.groups]
            group[:] = np.array(ours, float)[np.nan_to_num(group).astype(np.int64)]
        return grids

    def profile(self, run: str) -> Profile:
        if self._window and not self._repeats:
            return Profile()
        seen = np.logical_or.reduce([repeat.seen_phases() for repeat in self._repeats.values()])
        tracks = tuple(self._track(run, number, seen) for number in sorted(self._repeats))
        if not self._whole:
            self.warn(
                "still being written, or its process was killed. The last steps may be missing."
            )
        if damaged := self._loads.damaged:
            self.warn(f"{damaged:,} damaged counts of experts were left out.")
        if dropped := self.notes.dropped_steps:
            self.warn(f"{dropped:,} steps were dropped, since the writer fell behind.")
        if any(repeat.assumed_one_request for repeat in self._repeats.values()):
            self.warn("no batch size was given, so accept_len takes each step for one request.")
        self._warnings += self.notes.warnings
        if not tracks:
            self.warn("holds no steps.")
        return Profile(tracks, tuple(self._warnings))

    def _track(self, run: str, number: int, seen: Bools) -> Track:
        header, repeat = self.header, self._repeats[number]
        alone = (self.notes.setup.world_size or 1) == 1
        steps = repeat.steps(seen, COMMUNICATION_PHASES if alone else ())
        that_count = seen[DECODE] if seen[DECODE].any() else seen.any(axis=0)
        seen_phases = set(itertools.compress(PHASES, np.asarray(that_count)))
        later = [each.began_ms for n, each in self._repeats.items() if n > number]
        began_ms = repeat.began_ms if number > min(self._repeats) else -np.inf
        return Track(
            source=str(self.path),
            format="moeprof trace",
            run=f"{run}#{number}" if number else run,
            rank=header.rank,
            replica=header.replica,
            setup=self.notes.setup,
            steps=steps,
            attribution_ms=dict(repeat.attribution_ms),
            named_phases=frozenset(repeat.named_phases),
            unmeasured={
                p: self._why_unmeasured(p, seen_phases) for p in PHASES if p not in seen_phases
            },
            coverage=dict(repeat.coverage),
            hooks=self.notes.hooks,
            accepted_by_position=repeat.accepted_by_position(),
            layers_ms=repeat.layers_ms(),
            collectives=repeat.collectives([*self.groups]),
            expert_loads=self._loads.loads(number, steps.seq),
            draft_passes=repeat.draft_passes(),
            segments=repeat.segments(),
            cost=repeat.cost(),
            traffic=self._traffic.traffic(began_ms, min(later, default=np.inf)),
            telemetry=self._telemetry(
                steps.start_ms.min(), steps.start_ms.max() + steps.step_ms[-1]
            ),
        )

    def _why_unmeasured(self, phase: str, seen_phases: set[str]) -> str:
        if phase in self.notes.unmeasured:
            return self.notes.unmeasured[phase]
        if not seen_phases and self.notes.setup.engine:
            return "none of these steps was split: report on a longer stretch of time"
        if not seen_phases:
            return "no step was split: attach the model, or open spans"
        if phase in COMMUNICATION_PHASES and (self.notes.setup.world_size or 1) == 1:
            return "the run has one rank"
        return "no such span was recorded"

    def _telemetry(self, start_ms: float, end_ms: float) -> Telemetry | None:
        events = [event for event in self._readings if start_ms <= event.ts / 1000 <= end_ms]
        if not events:
            return None
        names = ("sm_clock_mhz", "memory_clock_mhz", "power_w", "memory_used_bytes", "energy_j")
        return Telemetry(
            time_ms=np.array([event.ts / 1000 for event in events]),
            throttle=tuple(event.args.throttle for event in events),
            fastest_mhz=max(event.args.sm_clock_mhz or 0.0 for event in self._readings),
            **{
                name: np.array([getattr(event.args, name) for event in events], dtype=np.float64)
                for name in names
            },
        )
