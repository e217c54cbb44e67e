"""What two recordings would have given their requests, had both had the same traffic.

Times are sorted into classes of like work. Each class that both sides have gets one weight, for
both. The uncertainty comes from drawing stretches of each recording anew, with replacement.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moeprof.analysis.cells.step_table import whole_numbers
from moeprof.analysis.cells.thinning import thinned
from moeprof.analysis.cells.timing import find_stalls
from moeprof.analysis.latency.stretches import Stretch, replicas, stretches
from moeprof.analysis.stats import ENOUGH, NOTABLE, Groups, Variance, ratio
from moeprof.core.phases import DECODE, HOST_BOUND_SHARE
from moeprof.core.profile import Track
from moeprof.core.steps import Floats, Ints, Timing

#: Blocks are drawn so many in a row, since a host that is slow in one is often slow in the next.
_BLOCKS, _IN_A_ROW, _DRAWS = 32, 4, 100
#: How far the largest value of a class may lie above its smallest: by a factor, or by so many.
#: A step that reads a prompt goes mostly by the prompt's tokens, and any other by its batch.
#: An ITL can cover part of such a step, or several, and each has a fixed cost.
_WIDTHS = {
    False: {"batch": (1.1, 0), "context": (1.15, 256)},
    True: {"batch": (1.4, 0), "tokens": (1.15, 32), "prompt_percent": (1.15, 10)},
}
#: The share of ITL above the p99, and the share within which any draw's p99 is looked for.
_TAIL, _SEARCHED = 0.01, 0.2
#: Prefill that waits for the host follows the host's pace. That varies this many times as much as
#: a GPU's: such steps took 44, 48 and 54 ms on three starts of one vLLM server.
HOST_NOISE_FACTOR = 10

Columns = dict[str, Any]


@dataclass(frozen=True)
class Figure:
    """One quantity on both sides."""

    a: float
    b: float
    #: Of log(b / a). None where there are too few steps to tell.
    variance: Variance | None
    #: Each side's value under its own traffic.
    served: tuple[float, float] | None = None
    #: The least share of a side's work that the other side has too.
    overlap: float = 1.0


@dataclass(frozen=True)
class Mix:
    figures: dict[str, Figure]
    same_k: bool
    #: Whether the noise between runs was assumed, since a side has no repeats.
    assumed: bool
    #: Whether more was assumed for prefill.
    host_paced: bool
    #: What a small change in the pace of decoding is multiplied by, as the batches follow it.
    load_factor: float


def common_mix(a: Sequence[Track], b: Sequence[Track], noise: float) -> Mix | None:
    """None unless both are recordings with work in common. `noise` is a share, between runs."""
    leads = [[ranks[0] for ranks in replicas(tracks)] for tracks in (a, b)]
    if not all(leads):
        return None
    sides = [_Side(tracks) for tracks in leads]
    same_k = bool(sides[0].settings & sides[1].settings)
    tables = {name: _Table([s.rows[name] for s in sides], name, same_k) for name in sides[0].rows}
    whole = [np.ones(len(side.processes)) for side in sides]

    def figures(counts: Sequence[Floats], *, matched: bool = True) -> dict[str, Floats]:
        found = {name: table.means(counts, matched) for name, table in tables.items()}
        return {
            "throughput": 1000 * found["acceptance"] / found["itl_mean"],
            "itl_p99": tables["itl_mean"].p99(counts, matched),
            **found,
        }

    def changes(index: int, draws: Floats) -> Floats:
        """Shape (draws, figures), with the blocks of one side counted as each draw has it."""
        each = ([draw if at == index else whole[at] for at in (0, 1)] for draw in draws)
        return np.diff(np.log([[*figures(counts).values()] for counts in each]))[..., 0]

    found, served, rng = figures(whole), figures(whole, matched=False), np.random.default_rng(0)
    variances, noises = dict.fromkeys(found, Variance()), dict.fromkeys(found, noise)
    if host_bound := any(side.prefill_host_bound for side in sides):
        share = tables["itl_mean"].prompt_share
        for name, part in (
            ("prefill", 1),
            ("itl_p99", 1),
            ("throughput", share),
            ("itl_mean", share),
        ):
            noises[name] *= max(HOST_NOISE_FACTOR * part, 1)
    for index, side in enumerate(sides):
        blocks, runs = len(side.processes), np.unique(side.processes)
        rows = blocks // _IN_A_ROW - 1
        starts = rng.multinomial(rows, np.full(blocks, 1 / blocks), _DRAWS).astype(float)
        draws = np.sum([np.roll(starts, shift, axis=1) for shift in range(_IN_A_ROW)], axis=0)
        within = _variances(changes(index, draws))
        between, dof = np.square([*noises.values()]), np.inf
        if side.repeated:
            dof, without = len(runs) - 1, (side.processes != runs[:, None]).astype(float)
            between = (dof * _variances(changes(index, without)) - within).clip(0)
        for name, own, extra in zip(found, within.tolist(), between.tolist(), strict=True):
            evidence = tables.get(name, tables["itl_mean"]).blocks[index]
            if name == "itl_p99":  # it rests on the stretches that have a part of the tail
                evidence = tables["itl_mean"].blocks_from(found[name][index], index)
            own_dof = min(max(evidence - 1, 1), 1.5 * rows)  # as for overlapping batch means
            variances[name] += Variance(own, own_dof) + Variance(extra, dof)
    kept = {}
    for name, (of_a, of_b) in found.items():
        table = tables.get(name, tables["itl_mean"])
        steps = table.steps * _TAIL if name == "itl_p99" else table.steps
        if of_a > 0 and of_b > 0 and steps >= 1:
            variance = variances[name] if min(steps, *table.blocks) >= ENOUGH else None
            own = float(served[name][0]), float(served[name][1])
            kept[name] = Figure(float(of_a), float(of_b), variance, own, table.overlap)
    if "throughput" in kept:
        del kept["itl_mean"]
    assumed = not all(side.repeated for side in sides)
    open_loop = all(_arrive_unprompted(track) for tracks in leads for track in tracks)
    factor = min(_load_factor(side.rows["step"]) for side in sides) if open_loop else 1.0
    return Mix(kept, same_k, assumed, assumed and host_bound, factor) if kept else None


def _arrive_unprompted(track: Track) -> bool:
    """Clients that wait for replies send just after one ends, and keep the number in flight even.

    Independent arrivals spread that number at least as widely as a Poisson distribution.
    """
    assert track.traffic is not None
    requests = track.traffic.requests
    arrived_s = np.sort(requests.arrived_unix_s)
    ended_s = np.sort(requests.arrived_unix_s + requests.end_ms / 1000)
    ended = np.searchsorted(ended_s, arrived_s, "right")
    if (after := ended > 0).sum() < _BLOCKS:
        return False
    in_flight = (np.arange(len(ended)) - ended)[after]
    since_s = np.median((arrived_s - ended_s[ended - 1])[after])
    return bool(since_s > np.diff(arrived_s).mean() / 4 and in_flight.var() > in_flight.mean() / 2)


def _load_factor(steps: Columns) -> float:
    """By Little's law, the other requests in a batch grow in proportion to the time per token.

    If they cost a share e of a step, a slowdown feeds on itself up to 1 / (1 - e) times its size.
    """
    if len(np.unique(steps["batch"])) < 2:
        return 1.0
    batches = Groups(whole_numbers(steps["batch"]))
    step_ms, weight = batches.median(steps["value"]), batches.sum(steps["weight"])
    alone_ms = np.polyfit(batches.key(steps["batch"]) - 1, step_ms, 1, w=np.sqrt(weight))[1]
    return max(float(np.average(step_ms, weights=weight) / max(alone_ms, step_ms.min())), 1)


def _variances(draws: Floats) -> Floats:
    return np.asarray(np.ma.masked_invalid(draws).var(axis=0).filled(0))


class _Side:
    def __init__(self, leads: Sequence[Track]) -> None:
        pieces: defaultdict[str, list[Columns]] = defaultdict(list)
        settings: defaultdict[str, set[int]] = defaultdict(set)
        blocks, samples, bound = -(-_BLOCKS // len(leads)), 0, 0
        for index, track in enumerate(thinned(leads)):
            for stretch in stretches(track):
                steps = stretch.steps
                block = (stretch.start + np.arange(len(steps))) * blocks // len(track.steps)
                for name, columns in _rows(stretch, index * blocks + block):
                    pieces[name].append(columns)
                samples += int((stretch.prompt & (steps.split | steps.host_bound)).sum())
                bound += int((stretch.prompt & steps.host_bound).sum())
                settings[track.source].update(np.unique(pieces["step"][-1]["k"]).tolist())
        self.prefill_host_bound = bound > HOST_BOUND_SHARE * samples
        self.rows = {name: _joined(parts) for name, parts in pieces.items()}
        self.settings = set[int]().union(*settings.values())
        # The replicas of a run started together, and the runs in one file share a process.
        first: dict[str, str] = {}
        files = [first.setdefault(track.run, track.source) for track in leads]
        #: For each block.
        self.processes = np.unique(files, return_inverse=True)[1].repeat(blocks)
        self.repeated = len(set(files)) > len({frozenset(settings[file]) for file in files})


def _joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _rows(stretch: Stretch, block: Ints) -> Iterator[tuple[str, Columns]]:
    """For each quantity: its values, their weights, and the work that each stands for."""
    steps, prompt, decode = stretch.steps, stretch.prompt, stretch.steps.kind == DECODE
    work = {
        "block": block,
        "prompt": prompt,
        "k": whole_numbers(steps.setting),
        "batch": stretch.decoding,
        "context": steps.context,
        "tokens": np.nan_to_num(stretch.label("prefill_tokens")) * prompt,
        "prompt_percent": 100.0 * prompt,
        "sampled": steps.sampled,
    }

    def of(rows: Any, value: Floats, weight: Floats) -> Columns:
        return {
            name: each[rows] for name, each in {**work, "value": value, "weight": weight}.items()
        }

    itls = stretch.intervals()
    none, timed = np.zeros(len(steps)), (steps.status <= Timing.SAMPLED) & (steps.step_ms > 0)
    itl: Columns = {"value": itls.length_ms, "weight": itls.requests}
    itl |= {name: itls.total(work[name], none) for name in ("tokens", "prompt_percent")}
    for name in ("prompt", "sampled"):
        itl[name] = itls.total(stretch.step_ms * work[name], none) > NOTABLE * itls.length_ms
    yield "itl_mean", of(itls.last, none, none) | itl
    yield "prefill", of(prompt & timed, steps.step_ms, none + 1)
    yield "acceptance", of(decode & np.isfinite(steps.accept_len), steps.accept_len, stretch.batch)
    yield "step", of(decode & timed, steps.step_ms, stretch.batch)


def _classes(rows: Columns, same_k: bool) -> Groups:
    keys = [rows["prompt"], rows["sampled"], rows["k"] * (same_k & ~rows["prompt"])]
    for prompt, widths in _WIDTHS.items():
        own = rows["prompt"] == prompt
        for name, (factor, more) in widths.items():
            values = whole_numbers(rows[name])
            distinct, edges = np.unique(values[own]), []
            while len(distinct):
                edges.append(low := distinct[0])
                distinct = distinct[distinct > max(low * factor, low + more * (low >= 0))]
            keys.append(np.searchsorted(edges, values, "right") * own)
    return Groups(*keys)


class _Table:
    """One quantity's sums, by side, block and class. `counts` says how often each block counts."""

    def __init__(self, sides: Sequence[Columns], name: str, same_k: bool) -> None:
        rows = _joined(sides)
        side = np.repeat([0, 1], [len(each["value"]) for each in sides])
        classes, value, weight = _classes(rows, same_k), rows["value"], rows["weight"]
        if name in ("step", "prefill") and len(value):  # a typical step, as in the report
            weight = weight * ~find_stalls(Groups(classes.ids, side), value)
        shape = 2, rows["block"].max(initial=0) + 1, classes.count
        place = np.ravel_multi_index((side, rows["block"], classes.ids), shape)
        self._weights, self._sums = (
            np.bincount(place, each, np.prod(shape)).reshape(shape).astype(float)
            for each in (weight, weight * value)
        )
        self._prompt = classes.key(rows["prompt"])
        shared = (self._weights.sum(axis=1) > 0).all(axis=0)
        #: The evidence in the common classes: each side's blocks, and the smaller side's steps.
        self.blocks = (self._weights[..., shared].sum(axis=2) > 0).sum(axis=1).tolist()
        self.steps = int(np.bincount(side[shared[classes.ids]], minlength=2).min())
        self.prompt_share = float(self._sums[..., self._prompt > 0].sum() / (self._sums.sum() or 1))
        self.overlap = 1.0
        for sums in self._sums.sum(axis=1):
            by_kind, common = (np.bincount(self._prompt, s, 2) for s in (sums, sums * shared))
            notable = by_kind > NOTABLE * by_kind.sum()
            self.overlap = float(np.min(common[notable] / by_kind[notable], initial=self.overlap))
        self._slowest = []
        for own in (np.flatnonzero(side == each) for each in (0, 1) if name == "itl_mean"):
            own = own[np.argsort(-value[own])]
            self._slowest.append((value[own], weight[own], rows["block"][own], classes.ids[own]))

    def _totals(self, table: Floats, counts: Sequence[Floats]) -> Floats:
        """Shape (sides, classes)."""
        pairs = zip(counts, table, strict=True)
        return np.array([each[: len(own)] @ own[: len(each)] for each, own in pairs])

    def _factors(self, counts: Sequence[Floats], matched: bool) -> Floats:
        """Shape (sides, classes): what takes a row's weight to its share of the mix."""
        weights = self._totals(self._weights, counts)
        mix = weights
        if matched:
            # A class counts as much as its evidence does. Prefill then gets its true share back.
            both = weights.sum(axis=0)
            mix = np.nan_to_num(ratio(weights.prod(axis=0), both))
            scale = ratio(*(np.bincount(self._prompt, each, 2) for each in (both, mix)))
            mix = mix * np.nan_to_num(scale)[self._prompt]
        return np.nan_to_num(ratio(ratio(mix, mix.sum(axis=-1, keepdims=True)), weights))

    def means(self, counts: Sequence[Floats], matched: bool) -> Floats:
        means = (self._factors(counts, matched) * self._totals(self._sums, counts)).sum(axis=1)
        return np.where(means > 0, means, np.nan)

    def blocks_from(self, least: float, side: int) -> int:
        value, _, block, _ = self._slowest[side]
        return len(np.unique(block[value >= least]))

    def p99(self, counts: Sequence[Floats], matched: bool) -> Floats:
        found, factors = np.full(2, np.nan), self._factors(counts, matched)
        for side, (value, weight, block, of_class) in enumerate(self._slowest):
            for top in (slice(int(_SEARCHED * len(value))), slice(None)):
                shares = weight[top] * counts[side][block[top]] * factors[side][of_class[top]]
                if (at := np.searchsorted(np.cumsum(shares), _TAIL)) < len(shares):
                    found[side] = value[at]
                    break
        return np.where(found > 0, found, np.nan)
