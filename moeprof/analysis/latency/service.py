"""What the requests of a recording got, and where all of its time went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from moeprof.analysis.cells.step_table import whole_numbers
from moeprof.analysis.latency.batch_bands import BandTally
from moeprof.analysis.latency.itl_tally import ItlTally
from moeprof.analysis.latency.stall_causes import StallFinder
from moeprof.analysis.latency.stretches import Stretch, replicas, stretches
from moeprof.analysis.ranks.replicas import runs_of
from moeprof.analysis.report_data import ItlBin, Latency, Share, Stall, StallTotal, TrafficSummary
from moeprof.analysis.stats import Groups, known
from moeprof.core.phases import DECODE
from moeprof.core.profile import Profile, Track
from moeprof.core.steps import Bools, Floats, Timing
from moeprof.core.traffic import Percentiles

#: A report lists this many of the longest stalls. Its totals count them all.
MOST_STALLS = 1000


@dataclass(frozen=True)
class Service:
    """All but `paused` are the report's keys of the same names."""

    latency: Latency
    time_s: dict[str, float] | None = None
    tail: tuple[Share, ...] = ()
    #: All of them, of which a report lists `MOST_STALLS`.
    stalls: tuple[Stall, ...] = ()
    traffic: TrafficSummary | None = None
    #: The rows of the steps whose stall came in the gap after them, which their time leaves out.
    paused: Mapping[Track, list[int]] = field(default_factory=dict)
    itl_bins: tuple[ItlBin, ...] = ()


@dataclass
class _Sums:
    time_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    itl: ItlTally = field(default_factory=ItlTally)
    bands: BandTally = field(default_factory=BandTally)
    stalls: list[Stall] = field(default_factory=list)
    paused: defaultdict[Track, list[int]] = field(default_factory=lambda: defaultdict(list))
    ks: set[int] = field(default_factory=set)
    tokens: float = 0.0
    #: What prefill added to ITL, and how often it held up a request.
    held_ms: float = 0.0
    held: float = 0.0


class Judged(NamedTuple):
    stretch: Stretch
    #: By row of the stretch.
    stalls: dict[int, Stall]
    #: Replicas that keep in step have this in common. They stall together, which counts once.
    sharer: Track
    #: All of the replica's come with its first stretch.
    preemptions: list[Stall]


class Itls(NamedTuple):
    """The ITLs of a stretch."""

    #: How many requests had each.
    requests: Floats
    length_ms: Floats
    #: By cause. The rest is `decode`.
    parts_ms: dict[str, Floats]
    #: How often a prefill held up a request. Its time may be shared between two ITLs.
    held: float = 0.0


def measure_service(tracks: Sequence[Track]) -> Service:
    """Of recordings, summed over runs and replicas. Otherwise, what a lone result states."""
    if not (groups := replicas(tracks)):
        stated = [track.latency for track in tracks if track.latency]
        return Service(Latency(**stated[0]) if len(stated) == 1 else Latency())
    sums, leads = _Sums(), [ranks[0] for ranks in groups]
    listed: dict[object, Stall] = {}
    for stretch, found, sharer, preemptions in judge_stretches(groups):
        _add(sums, stretch, found)
        for row, stall in found.items():
            listed.setdefault((sharer, int(stretch.steps.seq[row])), stall)
        lengths_ms = np.array([stall.duration_ms for stall in preemptions])
        sums.itl.add(lengths_ms, np.ones(len(lengths_ms)), {"preemption": lengths_ms})
        sums.stalls += preemptions
    sums.stalls += listed.values()
    sums.stalls.sort(key=lambda stall: -stall.duration_ms)
    latency = Latency(itl_ms=sums.itl.percentiles(), **request_latency(leads))
    stalls, traffic = tuple(sums.stalls), _summary(sums, leads)
    tail, bins = sums.itl.shares(0.01), sums.itl.bins()
    return Service(latency, dict(sums.time_s), tail, stalls, traffic, sums.paused, bins)


def judge_stretches(groups: Sequence[Sequence[Track]]) -> Iterator[Judged]:
    """The stretches of each of the `replicas`, with their stalls."""
    leads = [ranks[0] for ranks in groups]
    runs = runs_of(Profile(tuple(track for ranks in groups for track in ranks)))
    in_step = {track: each for run in runs for each in run.replicas for track in each.tracks}
    for lead, *others in groups:
        shared = in_step.get(lead)
        partners = [t for t in shared.tracks if t.replica != lead.replica] if shared else []
        finder = StallFinder([lead, *others, *partners])
        for stretch in stretches(lead, [track for track in partners if track in leads]):
            stalls, preemptions = dict(finder.find(stretch)), finder.preemptions
            sharer = shared.tracks[0] if shared else lead
            yield Judged(stretch, stalls, sharer, [] if stretch.start else preemptions)


def with_pauses_as_stalls(track: Track, service: Service) -> Track:
    if not (rows := service.paused.get(track)):
        return track
    status = track.steps.status.copy()
    # The phases of a sampled step still hold, and a cell may have no others.
    status[rows] = np.where(status[rows] == Timing.SAMPLED, Timing.SAMPLED, Timing.STALLED)
    return replace(track, steps=replace(track.steps, status=status))


def request_latency(tracks: Sequence[Track]) -> dict[str, Percentiles | None]:
    """TTFT, TPOT and queue time, over the requests that ended."""
    tables = [track.traffic.requests for track in tracks if track.traffic]
    queue_ms, first_ms, end_ms, tokens = (
        np.concatenate([getattr(table, name) for table in tables])
        for name in ("queue_ms", "first_token_ms", "end_ms", "output_tokens")
    )
    tpot_ms = (end_ms - first_ms)[tokens > 1] / (tokens[tokens > 1] - 1)
    times = {"ttft_ms": first_ms, "tpot_ms": tpot_ms, "queue_ms": queue_ms}
    return {name: Percentiles.of(values) for name, values in times.items()}


def _add(sums: _Sums, stretch: Stretch, stalls: dict[int, Stall]) -> None:
    for name, total_ms in stretch.time_ms().items():
        sums.time_s[name] += total_ms / 1000
    settings = np.unique(stretch.steps.setting[stretch.steps.kind == DECODE])
    sums.ks.update(map(int, settings[np.isfinite(settings)]))
    sums.tokens += float(stretch.decode_tokens()[bool(stretch.start) :].sum())
    for row, stall in stalls.items():
        if 2 * stretch.gap_ms[row] > stall.excess_ms:
            sums.paused[stretch.track].append(stretch.start + row)
    requests, itl_ms, parts_ms, held = itls_of(stretch, stalls)
    sums.itl.add(itl_ms, requests, parts_ms)
    sums.held_ms += float(parts_ms["prefill"] @ requests)
    sums.held += held
    sums.bands.add(stretch, list(stalls))


def itls_of(stretch: Stretch, stalls: Mapping[int, Stall], ending: Bools | None = None) -> Itls:
    # By cause: its time in each step, and in the gap after it.
    parts: defaultdict[str, Floats] = defaultdict(lambda: np.zeros((2, len(stretch.steps))))
    plain_ms = np.array([stretch.step_ms, stretch.gap_ms])
    for row, stall in stalls.items():
        in_gap_ms = min(stall.excess_ms, stretch.gap_ms[row])
        parts[stall.cause][:, row] = stall.excess_ms - in_gap_ms, in_gap_ms
        plain_ms[:, row] -= parts[stall.cause][:, row]
    prompt = stretch.prompt | stretch.beside_prompt
    parts["prefill"][0] = (plain_ms[0] - _decoding_ms(stretch, prompt)).clip(0) * prompt
    parts["unknown"][0] += plain_ms[0] * ~prompt * (stretch.steps.kind != DECODE)
    # Tokens that are sent late can take an ITL into a wait for requests.
    parts["unknown"][1] += plain_ms[1] + stretch.after_ms - stretch.gap_ms

    itls = stretch.intervals(ending)
    parts_ms = {cause: itls.total(ms[0], ms[1]) for cause, ms in parts.items()}
    held = float(itls.requests @ itls.includes(parts["prefill"][0] > 0))
    return Itls(itls.requests, itls.length_ms, parts_ms, held)


def _decoding_ms(stretch: Stretch, prompt: Bools) -> Floats:
    """In steps with a `prompt`, what a decode step would have taken for those that decoded."""
    decode, mixed = (stretch.steps.kind == DECODE) & ~prompt, prompt & (stretch.decoding > 0)
    found_ms = np.zeros(len(prompt))
    if mixed.any() and decode.any():
        sizes = whole_numbers(stretch.batch[decode])
        batches = Groups(sizes)
        typical_ms = batches.median(stretch.step_ms[decode])
        found_ms[mixed] = np.interp(stretch.decoding[mixed], batches.key(sizes), typical_ms)
    return found_ms


def _summary(sums: _Sums, leads: Sequence[Track]) -> TrafficSummary:
    by_cause: defaultdict[str, list[Stall]] = defaultdict(list)
    for stall in sums.stalls:
        by_cause[stall.cause].append(stall)
    totals = (
        StallTotal(cause, len(own), sum(stall.excess_ms for stall in own))
        for cause, own in by_cause.items()
    )
    spans_s = [
        track.traffic.unix_s(track.steps.start_ms[[0, -1]] + [0, track.steps.step_ms[-1]])
        for track in leads
        if track.traffic
    ]
    return TrafficSummary(
        began_unix_s=float(np.min(spans_s)),
        ended_unix_s=float(np.max(spans_s)),
        ks=tuple(sorted(sums.ks)),
        requests=sum(len(track.traffic.requests.end_ms) for track in leads if track.traffic),
        tok_s=known(1000 * sums.tokens / sums.itl.total_ms) if sums.itl.total_ms else None,
        itl_by_cause=sums.itl.shares(),
        prefill_delay_ms=sums.held_ms / sums.held if sums.held else None,
        stall_totals=tuple(sorted(totals, key=lambda total: -total.excess_ms)),
        bands=sums.bands.bands(),
    )
