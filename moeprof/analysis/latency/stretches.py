"""A recording as its requests went through it: steps, the gaps after them, and who was decoding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from moeprof.analysis.latency.token_intervals import Timeline, TokenIntervals
from moeprof.analysis.stats import Groups
from moeprof.core.phases import (
    DECODE,
    HOST_BOUND_SHARE,
    KINDS,
    MIXED,
    PHASE_INDEX,
    PREFILL,
    UNKNOWN,
)
from moeprof.core.profile import Track
from moeprof.core.steps import Bools, Floats, Ints
from moeprof.core.traffic import Traffic

#: A long recording is taken this many steps at a time, which bounds the memory.
STRETCH_STEPS = 1 << 19
_NEVER_IDLE = 0.01
#: The host's clock and the device's barely drift apart in this many steps.
_NEAR_STEPS = 256
#: A recorder waits about a second for a step's tokens, so a far longer delay is damage.
_LONGEST_DELAY_MS = 5000


def replicas(tracks: Iterable[Track]) -> list[list[Track]]:
    """The recorded ranks of each run and replica. The first speaks for their shared steps."""
    found = defaultdict(list)
    for track in tracks:
        if track.traffic is not None and len(track.steps):
            found[track.run, track.replica, track.rank is None and track.source].append(track)

    def order(track: Track) -> tuple[int, ...]:
        assert track.traffic is not None
        return -len(track.traffic.requests.end_ms), -len(track.steps), track.rank or 0

    return [sorted(ranks, key=order) for ranks in found.values()]


def stretches(track: Track, partners: Sequence[Track] = ()) -> Iterator[Stretch]:
    """`partners` are ranks of other replicas that keep in step with this one."""
    prompts = [t.steps.seq[np.isin(t.steps.kind, (PREFILL, MIXED))] for t in partners]
    theirs = np.unique(np.concatenate([np.empty(0, np.int64), *prompts]))
    count = -(-len(track.steps) // STRETCH_STEPS)
    for index in range(count):
        start, stop = (len(track.steps) * at // count for at in (index, index + 1))
        yield Stretch(track, start, stop, theirs)


class Stretch:
    """The steps from `start` to `stop`, and the next one, whose time is the next stretch's."""

    def __init__(self, track: Track, start: int, stop: int, partners_prompts: Ints) -> None:
        assert track.traffic is not None
        self.track, self.start = track, start
        self.traffic: Traffic = track.traffic
        self.steps = steps = track.steps.take(slice(start, stop + 1))
        self.own = np.arange(len(steps)) < stop - start
        self.prompt = (steps.kind == PREFILL) | (steps.kind == MIXED)
        #: Another replica read a prompt in this step, which this one had to wait for.
        self.beside_prompt = np.isin(steps.seq, partners_prompts)
        self.batch = np.nan_to_num(steps.batch, nan=1)
        emits = (steps.kind == DECODE) | (steps.kind == MIXED)

        # Without the count, a mixed step holds the batch before it and at least one new request.
        earlier = np.minimum(self.batch - 1, np.append(self.batch[0], self.batch[:-1])).clip(1)
        said = self.label("decoding")
        mixed = np.where(np.isnan(said), earlier, said)
        #: The requests that got tokens from each step, other than their first.
        self.decoding = np.where(steps.kind == MIXED, mixed, self.batch) * emits

        between_ms = np.append(np.diff(steps.start_ms), steps.step_ms[-1])
        self.step_ms = np.minimum(steps.step_ms, between_ms).clip(0)
        self.after_ms = (between_ms - self.step_ms).clip(0)
        self._unseen = np.append((np.diff(steps.seq) != 1) | (steps.kind[:-1] == UNKNOWN), False)
        self._waits = (self.label("waits") > 0) & ~self._unseen
        if not (self.traffic.labels.waits > 0).any() and not len(self.traffic.requests.end_ms):
            # Nothing tells of waits, but a step that decodes had its requests before it began.
            long = self.after_ms > self.step_ms
            self._waits = np.append(~emits[1:], False) & long & ~self._unseen
        #: The time after each step in which requests were in flight.
        self.gap_ms = np.where(self._waits | self._unseen, 0, self.after_ms)
        self.period_ms = self.step_ms + self.gap_ms

    def label(self, name: str) -> Floats:
        return self.traffic.labels.at(name, self.steps.seq).astype(np.float64)

    def prompt_tokens(self) -> Floats:
        """Where a step doesn't give them, they show as the growth of the cache."""
        cached = np.nan_to_num(self.steps.context) * self.batch
        growth = np.abs(np.diff(cached, append=cached[-1]))
        # SGLang's prefill step holds only the new requests, whatever the next step holds.
        alone = cached if self.track.setup.engine == "sglang" else np.maximum(growth, cached)
        growth = np.where(self.steps.kind == PREFILL, alone, growth)
        said = self.label("prefill_tokens")
        return np.where(np.isnan(said), growth, said)

    def time_ms(self) -> dict[str, float]:
        """By kind of step, then "gaps" and "waiting". Steps that were left out are "unknown"."""
        by_kind = np.bincount(self.steps.kind, self.step_ms * self.own, len(KINDS)).astype(float)
        found = dict(zip(KINDS, by_kind.tolist(), strict=True))
        found["unknown"] += float(self.after_ms[self._unseen].sum())
        waiting_ms = float(self.after_ms[self._waits].sum())
        return found | {"gaps": float(self.gap_ms.sum()), "waiting": waiting_ms}

    def intervals(self, ending: Bools | None = None) -> TokenIntervals:
        """The ITLs that end with any step, or with the steps `ending`.

        Requests that were decoding sit out the prefill steps before their next one. The others
        come from the step before.
        """
        rows = np.flatnonzero(self.decoding > 0)
        before, after = rows[:-1], rows[1:]
        followed = ~(self._waits | self._unseen)
        breaks = np.append(0, np.cumsum(~followed))
        held = (after - before > 1) & (breaks[after] == breaks[before])
        before, after = before[held], after[held]
        stayed = np.minimum(self.decoding[before] - self._left(before, after), self.decoding[after])
        stayed, others = stayed.clip(0), self.decoding.copy()
        others[after] -= stayed
        others[0] *= not self.start
        requests = np.concatenate([others[rows], stayed])
        first, last = np.append(rows - 1, before), np.append(rows, after)
        kept = (requests > 0) & (ending is None or ending[last])
        times = Timeline(self.step_ms, self.after_ms, *self._output_delays_ms(followed), followed)
        return TokenIntervals(times, first[kept], last[kept], requests[kept])

    def _output_delays_ms(self, followed: Bools) -> tuple[Floats, Floats]:
        """The delays and offsets of a `Timeline`. If none were recorded, they are estimated."""
        steps = self.steps
        next_step_ms = followed * np.append(self.gap_ms[:-1] + self.step_ms[1:], 0)
        if not (known := np.isfinite(steps.output_delay_ms)).any():
            held = np.append(steps.kind[1:] == MIXED, False) & self._mixed_steps_hold_tokens()
            return np.where(held, next_step_ms, 0), np.zeros(len(steps))
        # A recorded delay spans two clocks. Nearby steps that only decode say what counts as none.
        delay_ms = steps.output_delay_ms + (steps.step_ms - self.step_ms)
        near = Groups(np.cumsum(np.append(True, ~followed[:-1]) | (steps.seq % _NEAR_STEPS == 0)))
        plain = known & ~(self.prompt | np.append(self.prompt[1:], False))
        offset_ms = near.median(delay_ms, plain | ~near.has(plain))[near.ids]
        delay_ms -= offset_ms
        # The recorder gives up on tokens that a long step holds back.
        seen = np.abs(delay_ms) < self.step_ms + _LONGEST_DELAY_MS
        return np.where(seen, delay_ms, next_step_ms), offset_ms

    def _mixed_steps_hold_tokens(self) -> bool:
        """Whether a step's tokens go out only as the mixed step after it ends.

        An engine whose GPU never idles launches a step before it sends the last one's tokens. If
        the host is what a mixed step waits for, launching it takes as long as the step. Where
        vLLM has several workers, each sends its tokens from another thread, without waiting.
        """
        steps, split, setup = self.steps, self.steps.split, self.track.setup
        workers = (setup.tensor_parallel or 1) * (setup.pipeline_parallel or 1)
        one_thread = setup.engine == "sglang" or (setup.engine == "vllm" and workers == 1)
        mixed, decode = (steps.take(split & (steps.kind == kind)) for kind in (MIXED, DECODE))
        if not (len(mixed) and len(decode) and one_thread):
            return False
        idle_share = np.median(decode.phases_ms[:, PHASE_INDEX["idle"]] / decode.step_ms)
        return bool(idle_share < _NEVER_IDLE and mixed.host_bound.mean() > HOST_BOUND_SHARE)

    def _left(self, before: Ints, after: Ints) -> Floats:
        """How many requests ended with the steps `before`."""
        requests = self.traffic.requests
        if len(requests.end_ms):
            ends_s = requests.arrived_unix_s + requests.end_ms / 1000
            ends_s = np.sort(ends_s[~(requests.output_tokens <= 1)])
            middle_ms = self.steps.start_ms + self.step_ms / 2
            since, until = (self.traffic.unix_s(middle_ms[rows]) for rows in (before, after))
            return (np.searchsorted(ends_s, until) - np.searchsorted(ends_s, since)).astype(float)
        joined = np.cumsum(self.batch * (self.steps.kind == PREFILL))
        present = self.decoding[before] + joined[after] - joined[before]
        return np.asarray((present - self.decoding[after]).clip(0))

    def decode_tokens(self) -> Floats:
        """The tokens that each step gave. One that has no count accepts as the decode steps do.

        NaN where drafts were verified and their acceptance is unknown.
        """
        steps = self.steps
        accept_len = np.where(steps.k == 0, np.fmax(steps.accept_len, 1), steps.accept_len)
        if not (counted := np.isfinite(steps.accept_len) & (steps.kind == DECODE)).any():
            return np.where(self.decoding > 0, np.nan, 0.0)
        usual = np.average(accept_len[counted], weights=self.decoding[counted])
        return np.asarray(self.decoding * np.nan_to_num(accept_len, nan=usual))
