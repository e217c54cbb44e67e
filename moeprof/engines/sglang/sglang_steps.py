"""SGLang's steps: each batch that the scheduler hands to its outermost worker.

This code runs on every step. Whatever it does for each request, it leaves to `map` and `sum`.
"""

import os
from operator import attrgetter
from time import perf_counter
from typing import Any

from moeprof.engines.sglang.sglang_facts import describe_ready
from moeprof.record.fuses import Fuse
from moeprof.record.hooks.draft_passes import Passes
from moeprof.record.hooks.methods import Hooks, Original
from moeprof.record.step import Step

#: Where a batch's result keeps the step that made it, until the scheduler has read it.
_STEP = "_moeprof_step"
_FORWARD = "forward_batch_generation"
_KINDS = {"DECODE": "decode", "EXTEND": "prefill", "SPLIT_PREFILL": "prefill", "MIXED": "mixed"}
_PROMPT, _OUTPUT = attrgetter("origin_input_ids"), attrgetter("output_ids")
#: When this share of a batch has left, its mean length is read again.
_DRIFT = 1 / 32
_UNKNOWN_DRAFTER = (
    "With this drafter, `draft` is all that a step does before the target's forward pass, and "
    "`sample` is all that it does afterwards."
)
_RAGGED = (
    "With SGLANG_RAGGED_VERIFY_MODE=compact, the device picks how many drafts are verified, so k "
    "is unknown. Use `static` to find the cost of a draft token."
)


class BatchReader:
    """Fills in a step's labels from a ScheduleBatch that no worker has touched yet."""

    def __init__(self) -> None:
        self._context = 0
        #: The batch size when that was read, and the steps for which it still holds.
        self._size = self._good_steps = 0

    def read(self, batch: Any, step: Step) -> None:
        requests = batch.reqs
        kind = _KINDS.get(batch.forward_mode.name, "unknown")
        if not requests:  # an idle replica keeps in step with the others
            step.kind = "unknown"
            return
        step.batch = size = len(requests)
        # Reading every request takes too long for each step, and their mean length moves slowly.
        self._good_steps -= 1
        if kind != "decode" or self._good_steps < 0 or abs(size - self._size) > size * _DRIFT:
            tokens = sum(map(len, map(_PROMPT, requests))) + sum(map(len, map(_OUTPUT, requests)))
            self._context, self._size = round(tokens / size), size
            self._good_steps = (3 + size // 16) * (kind == "decode")
        step.context = self._context
        if kind in ("prefill", "mixed"):
            step.decoding = len(batch.decoding_reqs or ())
            step.prefill_tokens = max((batch.extend_num_tokens or 0) - step.decoding, 0)
        elif kind == "decode" and batch.is_extend_in_batch:  # it goes at another replica's pace
            kind, step.decoding, step.prefill_tokens = "mixed", size, 0
        step.kind = kind


def _trims_drafts(algorithm: Any) -> bool:
    """Whether a verifying pass can be narrower than `speculative_num_draft_tokens`."""
    if os.environ.get("SGLANG_RAGGED_VERIFY_MODE") != "compact":
        return False
    return not hasattr(algorithm, "supports_ragged_verify") or algorithm.supports_ragged_verify()


class StepHooks:
    """Cuts a scheduler's work into steps, and a speculative step into draft, verify and sample."""

    def __init__(self, hooks: Hooks, scheduler: Any) -> None:
        self._rec, self._tracker = hooks.rec, hooks.rec.tracker
        self._batches = BatchReader()
        self._fuse = Fuse("recording of SGLang's steps", hooks.rec.warn)
        self._speculating = not scheduler.spec_algorithm.is_none()
        self._trims_drafts = self._speculating and _trims_drafts(scheduler.spec_algorithm)
        if self._trims_drafts:
            self._rec.warn(_RAGGED)
        self._worker = scheduler.draft_worker or scheduler.tp_worker
        self._serving = self._waiting = self._drafts_first = False
        self._span: Any = None
        self._step: Step | None = None
        if self._worker is not scheduler.tp_worker and hooks.find(scheduler.tp_worker, _FORWARD):
            hooks.while_listening(scheduler.tp_worker, _FORWARD, self._target_forward, None)
        self._is_target = self._worker is scheduler.tp_worker
        # The worker's call runs on the forward stream, which run_batch's own code doesn't.
        hooks.replace(self._worker, _FORWARD, self._forward)
        hooks.replace(scheduler, "run_batch", self._run_batch)
        hooks.replace(scheduler, "process_batch_result", self._process_result)
        hooks.replace(scheduler, "on_idle", self._on_idle)
        self._scheduler = scheduler
        hooks.around(scheduler, "run_event_loop", self._run_event_loop)
        if scheduler.draft_worker is not None:
            self._time_drafter(hooks)
        elif not self._speculating:
            self._rec.unmeasured("draft", "speculation is off")

    def _time_drafter(self, hooks: Hooks) -> None:
        worker, drafter = self._worker, getattr(self._worker, "draft_worker", None)
        if hasattr(drafter, "_draft_extend_for_decode"):  # EAGLE, MTP and stand-alone models
            if type(drafter).__name__.startswith(("Eagle", "Standalone")):
                # The pass that extends the drafter's cache gives the next step's first draft.
                first = Passes(self._tracker)
                later = Passes(self._tracker, lambda step: worker.speculative_num_steps - 1)
                hooks.visit(drafter, "_draft_extend_for_decode", first, lost=["draft"])
                hooks.visit(drafter, "draft", later, lost=["draft"])
            hooks.span(drafter, "draft", "draft")
            hooks.span(drafter, "_draft_extend_for_decode", "draft")
            hooks.span(drafter, "_draft_extend_for_prefill", "draft")
        elif hasattr(worker, "_update_ngram_corpus"):
            hooks.span(worker, "_prepare_for_speculative_decoding", "draft")
            hooks.span(worker, "_update_ngram_corpus", "draft")
        else:
            self._drafts_first = True
            self._rec.warn(_UNKNOWN_DRAFTER)

    def _run_event_loop(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        describe_ready(self._rec, self._scheduler)
        return original(*args, **kwargs)

    def _run_batch(self, original: Original) -> Original:
        def run_batch(*args: Any, **kwargs: Any) -> Any:
            self._serving, self._waiting = True, False
            try:
                return original(*args, **kwargs)
            finally:
                self._serving = False

        return run_batch

    def _on_idle(self, original: Original) -> Original:
        def on_idle(*args: Any, **kwargs: Any) -> Any:
            if not self._waiting:  # an idle scheduler calls this in a tight loop
                self._waiting = True
                self._tracker.wait(for_requests=True)
            return original(*args, **kwargs)

        return on_idle

    def _forward(self, original: Original) -> Original:
        fuse = self._fuse
        spanned = self._target_forward(original) if self._is_target else original

        def forward(*args: Any, **kwargs: Any) -> Any:
            step = result = None
            if self._serving and self._step is None and fuse.intact:
                try:
                    step = self._begin(args[0] if args else kwargs["batch"])
                except Exception as error:
                    fuse.blow(error)
            if step is None:
                return original(*args, **kwargs)
            try:
                result = (spanned if step.sample or step.ranges else original)(*args, **kwargs)
                return result
            finally:
                self._end(step, result)

        return forward

    def _begin(self, batch: Any) -> Step | None:
        if batch is None:
            return None
        step = Step(
            self._tracker, 0, None, None, "decode", 0, self._speculating, perf_counter(), True
        )
        self._batches.read(batch, step)
        verifies = self._speculating and step.kind == "decode"
        if self._speculating:
            step.configured_k = self._worker.speculative_num_draft_tokens - 1
            if verifies:
                step.k = None if self._trims_drafts else step.configured_k
        self._step = step
        self._tracker.begin(step)
        if step.sample and step.kind != "decode":
            step.sample.tokens = batch.extend_num_tokens if step.prefill_tokens else None
        if verifies and self._drafts_first:
            self._enter("draft")
        return step

    def _target_forward(self, original: Original) -> Original:
        def forward(*args: Any, **kwargs: Any) -> Any:
            verifying = self._step is not None and kwargs.get("is_verify", False)
            if verifying:
                self._enter(None)
            with self._rec.span("forward"):
                result = original(*args, **kwargs)
            if verifying:
                self._enter("sample")
            return result

        return forward

    def _enter(self, name: str | None) -> None:
        """End the open span, and begin `name`."""
        span, self._span = self._span, None
        if span is not None:
            span.end()
        if name is not None:
            self._span = self._rec.span(name)
            self._span.begin()

    def _end(self, step: Step, result: Any) -> None:
        self._step = None
        if self._span is not None:
            self._enter(None)
        try:
            if result is None:
                step.discard()
                return
            setattr(result, _STEP, step)
            if self._speculating:
                # Read again, since adaptive speculation picks the width within the call.
                width = getattr(result, "speculative_num_draft_tokens", None)
                k = (width or self._worker.speculative_num_draft_tokens) - 1
                step.relabelled, step.configured_k = k != step.configured_k, k
                if step.kind == "decode":
                    step.k = None if self._trims_drafts else k
            if step.sample and step.kind == "decode" and step.k is not None and step.batch:
                step.sample.tokens = step.batch * (step.k + 1)
                if getattr(self._worker, "topk", None) in (None, 1):  # or the drafts are a tree
                    step.sample.lengths = [step.k + 1] * step.batch
        except Exception as error:
            self._fuse.blow(error)
        finally:
            self._tracker.end(step)

    def _process_result(self, original: Original) -> Original:
        def process_batch_result(*args: Any, **kwargs: Any) -> Any:
            returned = original(*args, **kwargs)
            began_s = self._tracker.answered_s = perf_counter()
            try:
                result = args[1] if len(args) > 1 else kwargs["result"]
                if (step := getattr(result, _STEP, None)) is not None:
                    verified = self._speculating and step.kind == "decode"
                    if verified and result.num_correct_drafts_per_req_cpu is not None:
                        step.accepted_each = bytes(result.num_correct_drafts_per_req_cpu)
                    step.output_s = began_s
                    step.own_s += perf_counter() - began_s
            except Exception as error:
                self._fuse.blow(error)
            return returned

        return process_batch_result
