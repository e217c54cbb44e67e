"""vLLM's steps: the worker's `execute_model`, then its `sample_tokens`.

This code runs on every step. Whatever it does for each request, it leaves to `map` and `sum`.
"""

from itertools import repeat
from operator import and_, eq, sub
from time import perf_counter
from typing import Any

from moeprof.engines.vllm.vllm_facts import describe_warm
from moeprof.engines.vllm.vllm_requests import NEWS
from moeprof.record.fuses import Fuse
from moeprof.record.hooks.methods import Hooks, Original
from moeprof.record.sample import Sample
from moeprof.record.step import Step, mean_k

#: From tokens emitted to drafts accepted. A request emits one more, or nothing in mid-prefill.
_LESS_ONE = bytes([0, *range(255)])


def read_schedule(schedule: Any, step: Step) -> None:
    """Fill in the step's labels from vLLM's SchedulerOutput."""
    drafts, cached = schedule.scheduled_spec_decode_tokens, schedule.scheduled_cached_reqs
    new, tokens = schedule.scheduled_new_reqs, schedule.total_num_scheduled_tokens
    batch = step.batch = len(schedule.num_scheduled_tokens)
    context = sum(cached.num_computed_tokens)
    if len(drafts) == batch and not new:  # only a request that decodes has drafts
        drafted = tokens - batch
    else:
        drafted = sum(map(len, drafts.values()))
        if new or tokens != batch + drafted or not all(cached.num_output_tokens):
            context += _read_prefill(schedule, step, drafted)
    step.k = mean_k(drafted, batch) if drafted % batch else drafted // batch
    step.context = (context + batch // 2) // batch


def _read_prefill(schedule: Any, step: Step, drafted: int) -> int:
    """Returns the tokens that the new requests have in the cache."""
    cached = schedule.scheduled_cached_reqs
    scheduled = map(schedule.num_scheduled_tokens.__getitem__, cached.req_ids)
    drafts = map(len, map(schedule.scheduled_spec_decode_tokens.get, cached.req_ids, repeat(())))
    # A request that resumes after preemption has output already, but has its cache to fill again.
    one_token = map(eq, map(sub, scheduled, drafts), repeat(1))
    step.decoding = sum(map(and_, one_token, map(bool, cached.num_output_tokens)))
    step.prefill_tokens = schedule.total_num_scheduled_tokens - step.decoding - drafted
    step.kind = "mixed" if step.decoding else "prefill"
    return sum([request.num_computed_tokens for request in schedule.scheduled_new_reqs])


class StepHooks:
    """Cuts a worker's calls into steps, from the end of its warm-up on."""

    def __init__(self, hooks: Hooks, worker: Any, *, new_run_per_k: bool, first: bool) -> None:
        """The `first` rank of a replica records its requests."""
        self._hooks = hooks
        self._rec, self._tracker = hooks.rec, hooks.rec.tracker
        self._fuse = Fuse("recording of vLLM's steps", hooks.rec.warn)
        self._worker, self._runner = worker, worker.model_runner
        speculative = worker.vllm_config.speculative_config
        self._start_k = speculative.num_speculative_tokens if speculative else 0
        if not speculative:
            self._rec.unmeasured("draft", "speculation is off")
        v1_runner = not hasattr(self._runner, "speculator")
        self._trims_a_copy = v1_runner and getattr(speculative, "method", None) == "ngram_gpu"
        self._new_run_per_k = new_run_per_k
        self._first = first
        self._last_k: int | None = None
        self._step: Step | None = None
        self._slow_outputs: set[type] = set()
        # The V2 runner warms up with made-up requests, through the methods that real ones use.
        self._warm = not hooks.around(worker, "compile_or_warm_up_model", self._warm_up)
        hooks.replace(worker, "execute_model", self._execute_model)
        hooks.replace(worker, "sample_tokens", self._sample_tokens)
        hooks.around(worker, "execute_dummy_batch", self._execute_dummy_batch)

    def _warm_up(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._warm = False
        result = original(*args, **kwargs)
        describe_warm(self._rec, self._worker)
        self._warm = True
        return result

    def _execute_model(self, original: Original) -> Original:
        fuse, runner = self._fuse, self._runner

        def execute_model(*args: Any, **kwargs: Any) -> Any:
            step = None
            if self._warm and fuse.intact:
                try:
                    step = self._begin(args[0] if args else kwargs["scheduler_output"])
                except Exception as error:
                    fuse.blow(error)
            if step is None:
                return original(*args, **kwargs)
            try:
                if step.sample or step.ranges:
                    with self._rec.span("forward"):
                        output = original(*args, **kwargs)
                    if step.sample:
                        self._note_rows(
                            step.sample, args[0] if args else kwargs["scheduler_output"]
                        )
                else:
                    output = original(*args, **kwargs)
            except BaseException:
                self._drop()
                raise
            if output is not None:  # nothing is left to sample
                self._end(output)
            elif self._trims_a_copy or getattr(runner, "adaptive_verification", None) is not None:
                self._count_trimmed_drafts(step)
            return output

        return execute_model

    def _sample_tokens(self, original: Original) -> Original:
        def sample_tokens(*args: Any, **kwargs: Any) -> Any:
            try:
                output = original(*args, **kwargs)
            except BaseException:
                self._drop()
                raise
            step = self._step
            if step is not None and type(output) in self._slow_outputs:  # `_end`, in short
                self._step = None
                self._tracker.end(step)
                output._moeprof_step = step
            else:
                self._end(output)
            return output

        return sample_tokens

    def _execute_dummy_batch(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """An idle replica keeps in step with the others, and its step numbers must too."""
        if not (self._warm and self._fuse.intact):
            return original(*args, **kwargs)
        self._end(None)
        step = Step(self._tracker, None, None, None, "unknown", None, None)
        with step, self._rec.span("forward"):
            return original(*args, **kwargs)

    def _begin(self, schedule: Any) -> Step | None:
        began_s, tracker = perf_counter(), self._tracker
        if self._step is not None:
            self._end(None)
        if self._first and (news := getattr(schedule, NEWS, None)):
            tracker.requests.extend(news)
        if not schedule.total_num_scheduled_tokens:  # it only says which requests have finished
            tracker.wait(for_requests=True)
            return None
        k = getattr(schedule, "num_spec_tokens_to_schedule", self._start_k)
        if self._new_run_per_k:
            if self._last_k not in (None, k):
                tracker.wait()
                tracker.repeat += 1
            self._last_k = k
        step = Step(tracker, None, None, None, "decode", k, self._start_k > 0, began_s, True)
        read_schedule(schedule, step)
        self._step = step
        tracker.begin(step)
        return step

    def _note_rows(self, sample: Sample, schedule: Any) -> None:
        """The runner puts the requests in an order of its own, which its output has too."""
        with sample.meter, sample.counting_fuse:
            runner = self._runner
            state = getattr(runner, "execute_model_state", None)
            batch = getattr(state, "input_batch", None) or getattr(runner, "input_batch", None)
            scheduled = getattr(state, "scheduler_output", schedule).num_scheduled_tokens
            if getattr(runner, "adaptive_verification", None) is not None:
                sample.tokens = getattr(batch, "num_tokens", None)  # shared out on the device
                return
            sample.tokens = sum(scheduled.values())
            if batch is not None:
                sample.lengths = [*map(scheduled.__getitem__, batch.req_ids)]

    def _count_trimmed_drafts(self, step: Step) -> None:
        """ngram_gpu (V1) and adaptive verification (V2) verify fewer drafts than were scheduled."""
        with self._fuse:
            state, scheduled_k = self._runner.execute_model_state, step.k
            if not self._trims_a_copy:
                # Only the device knows how they are shared out, and k is their mean in any case.
                step.k = mean_k(state.input_batch.num_draft_tokens, state.input_batch.num_reqs)
            elif state is not None:  # only a pipeline's last stage keeps one
                drafts = state.scheduler_output.scheduled_spec_decode_tokens
                step.k = mean_k(sum(map(len, drafts.values())), step.batch or 1)
            step.relabelled = step.k != scheduled_k
        if not self._fuse.intact:
            step.discard()  # its k may not be the one that ran

    def _drop(self) -> None:
        if self._step is not None:
            self._step.discard()
            self._end(None)

    def _end(self, output: Any) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._tracker.end(step)
        try:
            if not hasattr(output, "get_output"):
                self._count_accepted(step, output)
                return
            # Only the rank that answers the scheduler reads it, later and maybe on another thread.
            output._moeprof_step = step
            if type(output) not in self._slow_outputs:
                self._slow_outputs.add(type(output))
                self._hooks.replace(type(output), "get_output", self._get_output)
        except Exception as error:
            self._fuse.blow(error)

    def _get_output(self, original: Original) -> Original:
        def get_output(pending: Any, *args: Any, **kwargs: Any) -> Any:
            output = original(pending, *args, **kwargs)
            try:
                if (step := getattr(pending, "_moeprof_step", None)) is not None:
                    self._count_accepted(step, output)
            except Exception as error:
                self._fuse.blow(error)
            return output

        return get_output

    def _count_accepted(self, step: Step, output: Any) -> None:
        began_s = self._tracker.answered_s = perf_counter()
        if emitted := getattr(output, "sampled_token_ids", None):
            step.accepted_each = bytearray(map(len, emitted)).translate(_LESS_ONE)
            step.output_s = began_s
        step.own_s += perf_counter() - began_s
