"""The serving thread's time for one unsampled step in the vLLM and SGLang adapters.

    python -m benchmarks.step_hooks

The adapters are attached to stand-ins whose methods do nothing, so that only moeprof's time is
left, and the same loop without moeprof is subtracted. The CUDA events, the collector and the
watchdog are real; without a GPU the host's clock takes the events' place. Amid an engine's own
code the processor's caches are colder: `python -m benchmarks.engine` gives that figure.
"""

import statistics
import tempfile
import time
import timeit
from types import SimpleNamespace as Space

import torch

import moeprof
from moeprof.engines.sglang import sglang_steps
from moeprof.engines.vllm import vllm_requests, vllm_steps
from moeprof.record.hooks.methods import Hooks

K, STEPS, ROUNDS = 3, 200, 40
#: A vLLM step with EAGLE at this k launches as many graphs.
GRAPHS = 4


def vllm_step(rec, batch, launch):
    class Pending:
        def get_output(self):
            return output

    names = [f"request-{number}" for number in range(batch)]
    cached = Space(req_ids=names, num_computed_tokens=[1000] * batch, num_output_tokens=[9] * batch)
    schedule = Space(
        num_scheduled_tokens=dict.fromkeys(names, K + 1),
        total_num_scheduled_tokens=batch * (K + 1),
        scheduled_spec_decode_tokens={name: [-1] * K for name in names},
        scheduled_cached_reqs=cached,
        scheduled_new_reqs=[],
        preempted_req_ids=set(),
        num_spec_tokens_to_schedule=K,
    )
    output = Space(sampled_token_ids=[[7] * (1 + number % K) for number in range(batch)])
    scheduler = Space(schedule=lambda: schedule, requests={}, _free_request=print)
    worker = Space(
        model_runner=Space(speculator=None),
        vllm_config=Space(speculative_config=Space(num_speculative_tokens=K)),
        compile_or_warm_up_model=lambda: None,
        execute_dummy_batch=print,
        execute_model=lambda schedule: launch(),
        sample_tokens=lambda grammar: Pending(),
    )
    if rec is not None:
        vllm_steps.StepHooks(Hooks(rec, "vLLM"), worker, new_run_per_k=False, first=True)
        vllm_requests.follow(scheduler)
    worker.compile_or_warm_up_model()

    def step():
        worker.execute_model(scheduler.schedule())
        worker.sample_tokens(None).get_output()

    return step


def sglang_step(rec, size, launch):
    def forward(batch):
        target.forward_batch_generation(batch, is_verify=True)
        return Space(num_correct_drafts_per_req_cpu=accepted, speculative_num_draft_tokens=K + 1)

    accepted = [number % K for number in range(size)]
    requests = [Space(origin_input_ids=[0] * 900, output_ids=[0] * 99) for _ in range(size)]
    batch = Space(reqs=requests, forward_mode=Space(name="DECODE"), is_extend_in_batch=False)
    target = Space(forward_batch_generation=lambda batch, is_verify: launch())
    drafter = Space(draft=print, _draft_extend_for_decode=print, _draft_extend_for_prefill=print)
    worker = Space(
        forward_batch_generation=forward, speculative_num_draft_tokens=K + 1, draft_worker=drafter
    )
    scheduler = Space(
        tp_worker=target,
        draft_worker=worker,
        spec_algorithm=Space(is_none=lambda: False),
        run_batch=lambda batch: worker.forward_batch_generation(batch),
        process_batch_result=lambda batch, result: None,
        on_idle=print,
        run_event_loop=print,
    )
    if rec is not None:
        sglang_steps.StepHooks(Hooks(rec, "SGLang"), scheduler)
    return lambda: scheduler.process_batch_result(batch, scheduler.run_batch(batch))


def launcher(on_gpu):
    """Replays of a graph that does next to nothing, so that the patch on `replay` counts too."""
    if not on_gpu:
        return lambda: None
    value, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value.add_(1)
    replay = graph.replay

    def launch():
        for _ in range(GRAPHS):
            replay()

    return launch


def step_us(step, rec):
    began_s = time.thread_time()
    for _ in range(STEPS):
        step()
    spent_us = 1e6 * (time.thread_time() - began_s) / STEPS
    # These steps come far faster than a server's, whose events are given back in time for reuse.
    time.sleep(0.01)
    rec._collector.catch_up()
    return spent_us


def bare_event_us():
    """What no recorder can do without: one event among the launches of each step."""
    launch, event, stream = launcher(True), torch.cuda.Event(True), torch.cuda.current_stream()

    def spent_us(step):
        torch.cuda.synchronize()
        return 1e6 * timeit.timeit(step, timer=time.thread_time, number=STEPS) / STEPS

    return statistics.median(
        spent_us(lambda: (event.record(stream), launch())) - spent_us(lambda: (launch(),))
        for _ in range(ROUNDS)
    )


def main():
    on_gpu = torch.cuda.is_available()
    print(f"one CUDA event alone: {bare_event_us():.1f} µs" if on_gpu else "with the host's clock")
    for name, make in (("vLLM", vllm_step), ("SGLang", sglang_step)):
        for batch in (1, 256):
            alone = make(None, batch, launcher(on_gpu))
            with (
                tempfile.TemporaryDirectory() as folder,
                moeprof.Recorder(
                    folder, clock="cuda" if on_gpu else "host", overhead_percent=0
                ) as rec,
            ):
                recorded = make(rec, batch, launcher(on_gpu))
                added_us = [step_us(recorded, rec) - step_us(alone, rec) for _ in range(ROUNDS)]
                rec.close()
                assert len(moeprof.load(rec.path).tracks[0].steps) == STEPS * ROUNDS
            low, middle, high = statistics.quantiles(added_us, n=4)
            print(f"{name}, batch {batch}: {middle:.1f} µs (middle half {low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
