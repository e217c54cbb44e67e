"""A twin: splicing stamps into a clone, and reading what they wrote."""

from __future__ import annotations

import ctypes
import itertools
import statistics
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moeprof.formats.trace import OWN
from moeprof.record.chosen_ids import Choices
from moeprof.record.graphs.capture import Blueprint, Routed
from moeprof.record.graphs.named_spans import spans_from_names
from moeprof.record.graphs.ptx import COPY_WORDS, ID_BYTES, STAMP_WORDS, WORD_BYTES
from moeprof.record.graphs.side_streams import without_overlap
from moeprof.record.graphs.splice import START, Frontier, Topology, plan
from moeprof.record.intervals import Interval
from moeprof.record.spans import Span

if TYPE_CHECKING:
    from moeprof.record.graphs.driver import Driver

# A twin opens with a yardstick: two short kernels, then the same two with a stamp between them.
# The difference is what a stamp costs. These are the words of its stamps; START's comes next.
_FIRST, _MIDDLE, _EXTRA, _START = range(4)
_YARDSTICK_NODES = 7
_COST_HISTORY = 31


class NothingToTime(Exception):
    """Neither hooks nor kernel names show a phase in the graph."""


class Twin:
    """The blueprint's clone, with a stamp at every edge of a span."""

    def __init__(self, driver: Driver, blueprint: Blueprint) -> None:
        self.driver = driver
        kinds = driver.edges(blueprint.clone)
        topology = Topology(driver.nodes(blueprint.clone), kinds)
        spans = without_overlap(topology, blueprint.spans)
        spans = spans + spans_from_names(topology, spans, driver.name)
        if all(span.template.phase is None for span in spans) and not blueprint.counts:
            raise NothingToTime
        end = topology.end
        edges = [(span.start, end if span.stop is None else span.stop) for span in spans]
        frontiers = [
            START,
            *(frontier for edge in edges for frontier in edge),
            *blueprint.counts,
            end,
        ]

        routed = [each for there in blueprint.counts.values() for each in there]
        self.ids_bytes = ID_BYTES * sum(each.ids.total for each in routed)
        #: Where the copies of the routers' ids go, one after another. With no room there are none.
        self.ids_address = driver.device_ids.take(self.ids_bytes) if routed else None
        counts = {} if self.ids_address is None else blueprint.counts
        #: The runs of layers whose ids have one shape, in that order.
        self.runs = [
            (shape, [each.layer for each in run])
            for shape, run in itertools.groupby(routed, _shape)
        ]

        word_of: dict[Frontier, int] = {}
        #: For each stamp, the word that says when the graph's own work went on.
        self.end_words: dict[int, int] = {}
        self.words = _START
        for frontier in dict.fromkeys(frontiers):
            word = word_of[frontier] = self.words
            self.words += COPY_WORDS * len(counts.get(frontier, ())) or STAMP_WORDS
            self.end_words[word] = self.words - 1
        self.size_bytes = self.words * WORD_BYTES
        address = driver.device_memory.take(self.size_bytes)
        if address is None:
            self._release_ids()
            raise MemoryError("there is no room left for stamps")
        self.address = address

        #: An Interval's fields, with words for its times and an index for its parent.
        self.spans = [
            (
                *(of.name, of.phase, word_of[start], word_of[stop]),
                *(of.layer, span.parent, of.method, of.size_bytes, of.group),
            )
            for span, (start, stop) in zip(spans, edges, strict=True)
            for of in [span.template]
        ]
        labelled = [span for span in blueprint.spans if span.template.phase is not None]
        #: The spans that are open where the graph begins, and the innermost where it ends.
        self.opening = [span.template for span in labelled if span.start == START]
        self.closing = next((span.template for span in labelled[::-1] if span.stop is None), None)
        self._costs_ns: deque[int] = deque(maxlen=_COST_HISTORY)

        self.added_nodes = len(word_of) + _YARDSTICK_NODES
        graph = blueprint.clone
        splice = plan(topology, word_of)
        for edge in splice.removed:
            driver.remove_edge(graph, edge, kinds[edge])
        sizes_bytes = (ID_BYTES * each.ids.total for each in routed)
        targets = itertools.accumulate(sizes_bytes, initial=self.ids_address or 0)
        copies = {at: [(each.ids, next(targets)) for each in there] for at, there in counts.items()}
        for frontier, word in word_of.items():
            after = frontier or self._add_yardstick(graph)
            into, out_of = splice.kinds_round(frontier, kinds)
            for number, (ids, target) in enumerate(copies.get(frontier, [(None, 0)])):
                at = address + (word + number * COPY_WORDS) * WORD_BYTES
                stamp = driver.add_stamp(graph, after, at, ids, target, kinds=into)
                after = frozenset([stamp])
            for node, kind in out_of.items():
                driver.add_edge(graph, (stamp, node), kind)
        place = {node: index for index, node in enumerate(driver.nodes(graph))}
        made = driver.edges(graph).items()
        #: Equal for twins whose edges have the same ends and kinds.
        self.form = hash(frozenset((place[a], place[b], kind) for (a, b), kind in made))

    def _add_yardstick(self, graph: int) -> Frontier:
        frontier = START
        for word, pauses in ((_FIRST, 2), (_MIDDLE, 1), (_EXTRA, 1)):
            last = self.driver.add_stamp(graph, frontier, self.address + word * WORD_BYTES)
            for _ in range(pauses):
                last = self.driver.add_pause(graph, last)
            frontier = frozenset([last])
        return frontier

    def stamp_cost_ns(self, words: list[int]) -> float:
        """What one stamp adds, as the median over the latest replays."""
        self._costs_ns.append((words[_START] - words[_MIDDLE]) - (words[_MIDDLE] - words[_FIRST]))
        return max(statistics.median(self._costs_ns), 0)

    def release(self) -> None:
        self.driver.device_memory.give_back(self.address, self.size_bytes)
        self._release_ids()

    def _release_ids(self) -> None:
        if self.ids_address is not None:
            self.driver.device_ids.give_back(self.ids_address, self.ids_bytes)


def _shape(routed: Routed) -> tuple[int, int, int, int | None]:
    return routed.ids.total, routed.ids.columns, routed.first, routed.held


@dataclass
class TwinReplay:
    """One launch of a twin, and the pinned memory that its stamps were copied to."""

    twin: Twin
    host_address: int
    parent: Span | None
    #: Where its ids were copied to. While earlier samples take all the room, it has none.
    ids_address: int | None = None

    def fetch(self) -> None:
        """Queue the copies to the host. Call it on the stream of the launch."""
        twin, driver = self.twin, self.twin.driver
        driver.copy_to_host(self.host_address, twin.address, twin.size_bytes)
        if twin.ids_address is not None:
            self.ids_address = driver.host_ids.take(twin.ids_bytes)
            if self.ids_address is not None:
                driver.copy_to_host(self.ids_address, twin.ids_address, twin.ids_bytes)

    def choices(self) -> list[Choices]:
        if self.ids_address is None:
            return []
        import numpy as np

        memory = (ctypes.c_char * self.twin.ids_bytes).from_address(self.ids_address)
        ids, found = np.frombuffer(memoryview(memory), np.uint16), []
        for (total, columns, first, count), layers in self.twin.runs:
            theirs, ids = ids[: len(layers) * total], ids[len(layers) * total :]
            found.append(Choices(theirs.reshape(len(layers), -1, columns), layers, first, count))
        return found

    @property
    def spans(self) -> int:
        return len(self.twin.spans)

    def added_ms(self, start_ms: float, end_ms: float) -> float:
        """The stamps, and all the time outside them, in which a first launch is uploaded."""
        words = self._words()
        last_ns = max(map(words.__getitem__, self.twin.end_words.values()))
        stamps_ns = self.twin.added_nodes * self.twin.stamp_cost_ns(words)
        return max(end_ms - start_ms - (last_ns - words[_START] - stamps_ns) / 1e6, 0)

    def _words(self) -> list[int]:
        return (ctypes.c_uint64 * self.twin.words).from_address(self.host_address)[:]

    def read(self, start_ms: float, end_ms: float, parent: Interval | None) -> list[Interval]:
        """The spans as they would have run with no stamps, and then the stamps' time as our own."""
        twin = self.twin
        words = self._words()
        cost_ns = twin.stamp_cost_ns(words)
        last_ns = max(map(words.__getitem__, twin.end_words.values()))
        ran_ms = (last_ns - words[_FIRST] + cost_ns) / 1e6
        # The device waits for the launch, so the graph is placed by its end.
        began_ms = max(end_ms - ran_ms, start_ms)
        at_ms = self._without_stamps_ms(words, cost_ns, began_ms)
        intervals: list[Interval] = []
        # This runs under the server's GIL for hundreds of spans, so it calls as little as it can.
        for name, phase, start, stop, layer, index, method, size_bytes, group in twin.spans:
            outer = parent if index is None else intervals[index]
            from_ms, until_ms = at_ms[start], at_ms[stop]
            if until_ms < from_ms:
                until_ms = from_ms
            intervals.append(
                Interval(name, phase, from_ms, until_ms, layer, outer, method, size_bytes, group)
            )
        intervals += [
            Interval("idle", "idle", start_ms, began_ms, parent=parent),
            Interval(OWN, OWN, max(at_ms), end_ms, parent=parent),
        ]
        return intervals

    def span_through_to(self, following: TwinReplay) -> Interval | None:
        """The labels of the span in which the capture broke off, and went on in `following`."""
        ours = self.twin.closing
        if ours is None or following.parent is not self.parent:
            return None
        labels = [(theirs.name, theirs.layer) for theirs in following.twin.opening]
        return ours if (ours.name, ours.layer) in labels else None

    def _without_stamps_ms(self, words: list[int], cost_ns: float, now_ms: float) -> list[float]:
        """By word: each stamp's time after `now_ms`, less the cost of the stamps before it."""
        times_ms = [now_ms] * len(words)
        resumed_ns, end_words = words[_START], self.twin.end_words
        for word in sorted(end_words, key=words.__getitem__):
            if (work_ns := words[word] - resumed_ns) > cost_ns:
                now_ms += (work_ns - cost_ns) / 1e6
            times_ms[word] = now_ms
            resumed_ns = words[end_words[word]]
        return times_ms

    def release(self) -> None:
        self.twin.driver.host_memory.give_back(self.host_address, self.twin.size_bytes)
        if self.ids_address is not None:
            self.twin.driver.host_ids.give_back(self.ids_address, self.twin.ids_bytes)
