"""A step, as the serving thread sees it."""

from __future__ import annotations

from collections.abc import Sequence
from threading import get_ident
from time import perf_counter
from typing import Any

import msgspec

from moeprof.record.clocks import Mark
from moeprof.record.ranges import Ranges
from moeprof.record.sample import Sample
from moeprof.record.sampler import Shape


class Step(msgspec.Struct, eq=False):
    """One iteration of the engine. Use it in a `with`, or call `begin` and `end`."""

    #: The Tracker, which is built on this class.
    _tracker: Any
    k: int | None
    batch: int | None
    context: float | None
    kind: str
    configured_k: int | None
    speculating: bool | None
    #: When the server's thread entered moeprof's code for it, on the clock of `perf_counter`.
    began_s: float = 0.0
    #: An engine's adapter made it. Its labels need no check, and a wait after it is announced.
    from_engine: bool = False
    prefill_tokens: int | None = None
    decoding: int | None = None
    drafted: Sequence[int] | None = None
    graphs: int = 0

    is_open: bool = False
    discarded: bool = False
    untimed: bool = False
    #: `update` was called, so the step may not be of the shape that it was sampled as.
    relabelled: bool = False
    thread: int = 0
    seq: int = 0
    repeat: int = 0
    shape: Shape = Shape((), 0.0)
    sample: Sample | None = None
    ranges: Ranges | None = None

    start: Mark = None
    #: None where the next mark serves instead, as it does for an engine's plain decode steps.
    stop: Mark = None
    #: The start of the step that follows, unless `last` says that a wait does.
    next_start: Mark = None
    last: bool = False
    #: The engine has said that the wait is for requests.
    waits: bool = False
    #: The step that it directly follows, until its own end.
    previous: Step | None = None
    ended_s: float = 0.0
    #: When the host went on to make the next mark, and when it had last got an output before that.
    followed_s: float = 0.0
    answered_s: float = 0.0
    #: When the host had this step's own tokens, if an engine's adapter saw that.
    output_s: float = 0.0
    #: What timing it took of the server's thread.
    own_s: float = 0.0
    #: The device had begun it before the host had queued all of it, so the host's time counted.
    paced: bool = True

    #: The drafts that each request accepted: from an adapter, or once the step is labelled.
    accepted_each: Sequence[int] | None = None
    #: What each call of `accepted` gave, and the marks after which copies of tensors can be read.
    accepted_parts: tuple[Any, ...] = ()
    copied: tuple[Mark, ...] = ()
    #: The host's copies of device tensors.
    buffers: tuple[Any, ...] = ()
    #: Those of the parts and of the copies that are known to have arrived.
    counted: tuple[Any, ...] = ()
    counted_buffers: tuple[Any, ...] = ()
    #: A stream with copies that have no mark yet. The step's last mark usually serves for them.
    copy_stream: int | None = None

    def begin(self) -> Step:
        if self.start is None:
            self.began_s = perf_counter()
            self._tracker.begin(self)
        return self

    def end(self) -> None:
        self._tracker.end(self)

    __enter__ = begin

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.discarded = True
        self._tracker.end(self)

    def update(
        self,
        *,
        k: int | None = None,
        batch: int | None = None,
        context: float | None = None,
        kind: str | None = None,
        configured_k: int | None = None,
        speculating: bool | None = None,
        drafted: Sequence[int] | None = None,
        prefill_tokens: int | None = None,
        decoding: int | None = None,
    ) -> None:
        """Say what wasn't known at the start. `drafted` is per request, and its mean is k.

        A mixed step reads `prefill_tokens` of prompts, while `decoding` of its requests decode.
        """
        given = {
            "k": k,
            "batch": batch,
            "context": context,
            "kind": kind,
            "configured_k": configured_k,
            "speculating": speculating,
            "drafted": None if drafted is None else self._snapshot(drafted),
            "prefill_tokens": prefill_tokens,
            "decoding": decoding,
        }
        for name, value in given.items():
            if value is not None:
                setattr(self, name, value)
        self.relabelled = self.start is not None

    def accepted(self, count: Any) -> None:
        """Draft tokens accepted: the batch's total, or a count per request. Calls add up.

        A device tensor is copied without waiting, and read later. The call may come from any
        thread, up to a second after the step's end.
        """
        if self.start is not None:
            self.accepted_parts += (count if type(count) is int else self._snapshot(count),)

    def discard(self) -> None:
        """Leave this step out: it was a warm-up, or no step at all."""
        self.discarded = True

    def _snapshot(self, counts: Any) -> Any:
        """A copy, since the server may write over `counts` in the next step. None if that fails."""
        fuse = self._tracker.counts_fuse
        if fuse.intact and not (self._tracker.captures and self._tracker.capturing()):
            try:
                return self._copy(counts)
            except Exception as error:
                fuse.blow(error)
        return None

    def _copy(self, counts: Any) -> Any:
        if isinstance(counts, (list, tuple)):
            return [count if type(count) is int else self._copy(count) for count in counts]
        if getattr(counts, "is_cpu", True):
            return counts.tolist() if hasattr(counts, "tolist") else counts
        clock: Any = self._tracker.clock
        if clock is None:  # no step has begun
            return None
        if not counts.is_cuda or clock.name != "cuda":
            raise ValueError("a device tensor can only be read on the CUDA clock")
        copy, stream = clock.copy(counts), clock.stream()
        within = self.is_open and self.thread == get_ident()
        if within and self.copy_stream in (None, stream):
            self.copy_stream = stream
        else:
            self.copied += (clock.mark(),)
        self.buffers += (copy,)
        return copy


def mean_k(drafts: int, batch: int) -> int:
    """The k of an uneven batch: the mean, with halves rounded up."""
    return (2 * drafts + batch) // (2 * batch)
