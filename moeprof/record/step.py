"""A step, as the serving thread sees it."""

from __future__ import annotations

from collections.abc import Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any

from moeprof.record.clocks import Mark

if TYPE_CHECKING:
    from moeprof.record.ranges import Ranges
    from moeprof.record.sample import Sample
    from moeprof.record.sampler import Shape
    from moeprof.record.tracker import Tracker


class Step:
    """One iteration of the engine. Use it in a `with`, or call `begin` and `end`."""

    # Most steps leave most of these alone, so the defaults live on the class.
    drafted: Sequence[int] | None = None
    is_open = False
    discarded = False
    untimed = False
    thread = 0
    seq = 0
    repeat = 0
    shape: Shape
    sample: Sample | None = None
    ranges: Ranges | None = None
    start: Mark = None
    stop: Mark = None
    #: After the work that moeprof queued behind the step.
    settled: Mark = None
    #: The start of the step that follows, unless `last` says that a wait does.
    next_start: Mark = None
    last = False
    #: On the host's clock.
    ended_s = 0.0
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
    #: `update` was called, so the step may not be of the shape that it was sampled as.
    relabelled = False
    #: The step that it directly follows, until its own end.
    previous: Step | None = None

    def __init__(
        self,
        tracker: Tracker,
        k: int | None,
        batch: int | None,
        context: float | None,
        kind: str,
        configured_k: int | None,
        speculating: bool | None,
    ) -> None:
        self._tracker = tracker
        self.k = k
        self.batch = batch
        self.context = context
        self.kind = kind
        self.configured_k = configured_k
        self.speculating = speculating

    def begin(self) -> Step:
        tracker = self._tracker
        if tracker.recording and self.start is None:
            try:
                tracker.begin(self)
            except Exception as error:
                tracker.fail(error)
        return self

    def end(self) -> None:
        if self.is_open:
            try:
                self._tracker.end(self)
            except Exception as error:
                self._tracker.fail(error)

    __enter__ = begin

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.discarded = True
        self.end()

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
    ) -> None:
        """Say what wasn't known at the start. `drafted` is per request, and its mean is k."""
        given = {
            "k": k,
            "batch": batch,
            "context": context,
            "kind": kind,
            "configured_k": configured_k,
            "speculating": speculating,
            "drafted": None if drafted is None else self._snapshot(drafted),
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


def mean_k(drafted: Sequence[int]) -> int:
    """The k of an uneven batch: the mean, with halves rounded up."""
    return (2 * sum(drafted) + len(drafted)) // (2 * len(drafted))
