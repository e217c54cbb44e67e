"""The stalls of a recording, each with the cause that its evidence shows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from moeprof.analysis.cells.bands import bands_of
from moeprof.analysis.cells.step_table import whole_numbers
from moeprof.analysis.cells.timing import find_stalls
from moeprof.analysis.latency.stretches import Stretch
from moeprof.analysis.report_data import Stall
from moeprof.analysis.stats import ENOUGH, Groups
from moeprof.core.phases import DECODE, PREFILL, UNKNOWN
from moeprof.core.profile import Track
from moeprof.core.steps import Bools, Floats, Ints
from moeprof.core.traffic import Evidence

#: A host's ordinary jitter adds less than this to a step.
LEAST_EXCESS_MS = 10
#: A collection or a compile also keeps a thread from its core, so they come first.
_PRECEDENCE = (("gc", "compile"), ("profiler",), ("descheduled",))
#: How far from a stall a reading of the device may be, and still speak of it.
_READING_MS = 1000


class StallFinder:
    def __init__(self, ranks: Sequence[Track]) -> None:
        """The `ranks` share their steps. The stalls and preemptions are those of the first."""
        self._ranks = ranks
        #: By step, then by index into `ranks`.
        self._evidence: dict[int, dict[int, list[Evidence]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self.preemptions: list[Stall] = []
        for index, track in enumerate(ranks):
            for seen in track.traffic.evidence if track.traffic else ():
                if seen.seq is not None:
                    self._evidence[seen.seq][index].append(seen)
                elif seen.cause == "preemption" and not index:
                    length_ms = seen.duration_ms
                    stall = Stall(seen.unix_s, length_ms, seen.cause, "", track.rank, length_ms)
                    self.preemptions.append(stall)

    def find(self, stretch: Stretch) -> Iterator[tuple[int, Stall]]:
        """Each stall, after its row in the stretch."""
        steps, period_ms = stretch.steps, stretch.period_ms
        stalled, usual_ms = _against_likes(stretch, self._interrupted_ms(steps.seq))
        stalled &= stretch.own & (steps.kind != UNKNOWN) & (period_ms - usual_ms > LEAST_EXCESS_MS)
        if not stalled.any():
            return
        graphs, decode = np.nan_to_num(stretch.label("graphs")), steps.kind == DECODE
        ks = Groups(whole_numbers(steps.k))
        usual_graphs = ks.quartiles(graphs, decode & ~stalled, low=True)[1, ks.ids]
        no_graph = decode & (graphs != usual_graphs) & (usual_graphs > 0)
        no_graph &= 2 * (stretch.step_ms - usual_ms) > period_ms - usual_ms
        rows = np.flatnonzero(stalled)
        times_s = stretch.traffic.unix_s(steps.start_ms[rows])
        for row, unix_s in zip(rows.tolist(), times_s.tolist(), strict=True):
            length_ms, excess_ms = float(period_ms[row]), float(period_ms[row] - usual_ms[row])
            seen = self._seen(int(steps.seq[row]), after_a_stall=row > 0 and stalled[row - 1])
            found = _specific(seen, excess_ms)
            if not found and stretch.beside_prompt[row]:
                continue
            if not found and no_graph[row]:
                detail = f"{graphs[row]:.0f} graphs where {usual_graphs[row]:.0f} are usual"
                found = "no_graph", detail, 0
            found = found or self._throttle(steps.start_ms[row], length_ms, excess_ms)
            cause, detail, index = found or _by_place(seen, excess_ms)
            yield row, Stall(unix_s, length_ms, cause, detail, self._ranks[index].rank, excess_ms)

    def _interrupted_ms(self, seq: Ints) -> Floats:
        """How long each step was seen to be held up by a known cause, on any one rank."""
        found_ms = np.zeros(len(seq))
        rows = np.searchsorted(seq, [*self._evidence]).clip(max=len(seq) - 1).tolist()
        for row, (number, ranks) in zip(rows, self._evidence.items(), strict=True):
            for own, causes in product(ranks.values() if seq[row] == number else (), _PRECEDENCE):
                own_ms = sum(seen.duration_ms for seen in own if seen.cause in causes)
                found_ms[row] = max(found_ms[row], own_ms)
        return found_ms

    def _seen(self, seq: int, *, after_a_stall: bool) -> list[list[Evidence]]:
        """By rank. One that is held up after a step makes the others wait in the next."""
        now, before = self._evidence.get(seq, {}), self._evidence.get(seq - 1, {})
        return [
            [*now.get(index, ()), *(before.get(index, ()) if index and not after_a_stall else ())]
            for index in range(len(self._ranks))
        ]

    def _throttle(
        self, start_ms: float, length_ms: float, excess_ms: float
    ) -> tuple[str, str, int] | None:
        """A device that says it is throttled, with a clock slow enough to explain the excess."""
        for index, track in enumerate(self._ranks):
            if (readings := track.telemetry) is not None:
                middle_ms, clock_mhz = start_ms + length_ms / 2, readings.sm_clock_mhz
                first = max(int(np.searchsorted(readings.time_ms, middle_ms)) - 1, 0)
                distance_ms = np.abs(readings.time_ms[first : first + 2] - middle_ms)
                at = first + int(distance_ms.argmin())
                if readings.throttle[at] and distance_ms.min() < _READING_MS and clock_mhz[at] > 0:
                    lost_ms = length_ms * (1 - clock_mhz[at] / np.nanmedian(clock_mhz))
                    if 2 * lost_ms > excess_ms:
                        return (
                            "throttle",
                            f"{readings.throttle[at]}, {clock_mhz[at]:.0f} MHz",
                            index,
                        )
        return None


def _specific(seen: list[list[Evidence]], excess_ms: float) -> tuple[str, str, int] | None:
    """The cause, its detail and the rank's index, where evidence covers most of the excess."""
    for causes in _PRECEDENCE:
        cases = [
            (sum(each.duration_ms for each in own), -index, max(own, key=lambda e: e.duration_ms))
            for index, evidence in enumerate(seen)
            for cause in causes
            if (own := [each for each in evidence if each.cause == cause])
        ]
        if cases and 2 * (best := max(cases))[0] > excess_ms:
            return best[2].cause, best[2].detail, -best[1]
    return None


def _by_place(seen: list[list[Evidence]], excess_ms: float) -> tuple[str, str, int]:
    """Ranks that wait for one another do so in one place. The slow one is somewhere else."""
    places = [
        next((e.detail for e in own if e.cause == "unknown" and 2 * e.duration_ms > excess_ms), "")
        for own in seen
    ]
    counts = Counter(places)
    alone = [index for index, place in enumerate(places) if place and counts[place] == 1]
    if len(alone) == 1 and len(counts) == 2:
        return "slow_rank", places[alone[0]], alone[0]
    return "unknown", places[0], 0


def _against_likes(stretch: Stretch, interrupted_ms: Floats) -> tuple[Bools, Floats]:
    """The steps that stall, with the gap after them, and each step's usual time."""
    steps, prompt, period_ms = stretch.steps, stretch.prompt, stretch.period_ms
    tokens = stretch.decoding + stretch.batch * np.nan_to_num(steps.k)
    tokens = (tokens + prompt * stretch.prompt_tokens()).clip(1)
    kind = np.where(prompt, PREFILL, steps.kind)
    size = np.where(prompt, np.ceil(2 * np.log2(tokens)), tokens)
    # Engines keep graphs for short prompts only, so a prompt without them is slow by design.
    way = np.where(prompt, stretch.label("graphs"), steps.k)
    keys = whole_numbers(size), whole_numbers(way), bands_of(steps.context), steps.sampled
    likes = Groups(kind, *keys, stretch.beside_prompt)
    stalled, usual_ms = find_stalls(likes, period_ms), likes.median(period_ms)[likes.ids]
    stalled &= ~prompt | (period_ms > 2 * usual_ms)  # no two prompts are quite alike

    # A step with too few likes is held to the most that the others of its kind could account for.
    sizes = np.bincount(likes.ids)
    if (rare := (sizes < ENOUGH)[likes.ids]).any():
        context = np.nan_to_num(steps.context).clip(1)
        ways = Groups(kind, keys[1]).ids
        for each in np.unique(ways[rare]):
            peers = ways == each
            rows = rare & peers
            peers = peers if peers.sum() > 1 else kind == kind[rows][0]
            growth = np.maximum(tokens[rows] / np.median(tokens[peers]), 1)
            usual = np.quantile(period_ms[peers], 0.5, method="lower")
            usual_ms[rows] = np.minimum(usual * growth, period_ms[rows])
            longer = np.maximum(context[rows] / np.median(context[peers]), 1)
            stalled[rows] = period_ms[rows] > 2 * usual_ms[rows] * longer
        # It needs no likes if it was seen to be interrupted for most of its time.
        for row in np.flatnonzero(rare & ~stalled & (2 * interrupted_ms > period_ms)):
            # The device may have worked on meanwhile, for as long as the next smaller steps take.
            smaller = ~rare & (ways == ways[row]) & (tokens <= tokens[row])
            nearest_ms = usual_ms[smaller & (tokens == tokens[smaller].max(initial=0))]
            least_ms = min(nearest_ms.min(), period_ms[row]) if len(nearest_ms) else 0
            stalled[row], usual_ms[row] = True, max(period_ms[row] - interrupted_ms[row], least_ms)
    return stalled, usual_ms
