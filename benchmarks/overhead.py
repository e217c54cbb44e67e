"""What each way of timing phases adds to a decode step, interleaved in one run on a GPU.

    python benchmarks/overhead.py qwen3-30b        # 48 layers, 61 GB
    python benchmarks/overhead.py qwen3-8-layers   # a step of about 3 ms

A figure is the mean, over rounds, of a block's time against that round's block with no profiler,
with a 95% t interval. moeprof's threads, file and NVML are all running.
"""

import argparse
import contextlib
import copy
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import rig
import torch
from scipy import stats

K, BATCH, CONTEXT = 3, 1, 512
BASELINE = "no profiler"


def block_ms(run, steps, synchronise):
    """Time per step. The lead-in lets work that trails a step, such as writing, fall inside."""

    def loop(count):
        for _ in range(count):
            run()
            if synchronise:
                torch.cuda.synchronize()

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    loop(steps // 5 + 1)
    start.record()
    loop(steps)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / steps


def compare(title, variants, rounds, steps, synchronise=False, around=None):
    """`around` maps a variant's name to a context that its blocks run in."""
    times_ms = {name: [] for name in variants}
    for number in range(rounds):
        for name in list(variants)[:: -1 if number % 2 else 1]:
            with (around or {}).get(name, contextlib.nullcontext)():
                times_ms[name].append(block_ms(variants[name], steps, synchronise))
    baseline_ms = times_ms.pop(BASELINE)
    print(f"\n{title}: {statistics.mean(baseline_ms):.3f} ms, {rounds} rounds of {steps} steps")
    for name, values_ms in times_ms.items():
        percents = [100 * (ms / base - 1) for ms, base in zip(values_ms, baseline_ms, strict=True)]
        mean, margin = (
            statistics.mean(percents),
            stats.sem(percents) * stats.t.ppf(0.975, rounds - 1),
        )
        print(
            f"  {name:34} {mean:+7.3f}%  [{mean - margin:+.3f}, {mean + margin:+.3f}]", flush=True
        )
    return statistics.mean(baseline_ms)


def recorded(rec, work):
    def run():
        with rec.step(k=K, batch=BATCH, context=CONTEXT) as step:
            with rec.span("forward"):
                work()
            step.accepted(2)

    return run


def capture_with_events(model, step, pool):
    events = []

    def record(*unused):
        if torch.cuda.is_current_stream_capturing():
            events.append(torch.cuda.Event(enable_timing=True, external=True))
            events[-1].record()

    with contextlib.ExitStack() as hooks:
        for _, module in rig.phase_modules(model):
            hooks.enter_context(module.register_forward_pre_hook(record))
            hooks.enter_context(module.register_forward_hook(record))
        return rig.capture(step, pool), events


def host_us(variants, seconds):
    """The median time that the host takes over one call of each, with the queue never full."""
    times_ns = {name: [] for name in variants}
    until_s = time.perf_counter() + seconds
    while time.perf_counter() < until_s:
        for name, run in variants.items():
            torch.cuda.synchronize()
            time.sleep(0.02)
            for _ in range(200):
                began_ns = time.perf_counter_ns()
                run()
                times_ns[name].append(time.perf_counter_ns() - began_ns)
    return {name: statistics.median(values) / 1000 for name, values in times_ns.items()}


def report_host_time(moeprof, folder, plain_replay):
    """At first a Recorder makes events and pinned memory. After about a second it reuses them."""
    stream = torch.cuda.current_stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with moeprof.Recorder(folder / "host.json") as rec:
        accepted = torch.zeros(1, dtype=torch.int64, device="cuda")
        graph = rig.capture(accepted.zero_)

        def with_events():
            start.record(stream)
            plain_replay(graph)
            end.record(stream)

        def with_tensor():
            with rec.step(k=K, batch=BATCH, context=CONTEXT) as step:
                graph.replay()
                step.accepted(accepted)

        variants = {
            BASELINE: lambda: plain_replay(graph),
            "two CUDA events alone": with_events,
            "moeprof": recorded(rec, graph.replay),
            "moeprof, a device tensor accepted": with_tensor,
        }
        starting_us = host_us(variants, 0.5)
        host_us(variants, 2)
        steady_us = host_us(variants, 4)
    print("\nhost time added to an unsampled step, once running (and in the first half second)")
    for name in list(variants)[1:]:
        steady, starting = (us[name] - us[BASELINE] for us in (steady_us, starting_us))
        print(f"  {name:34} {steady:5.1f} µs  ({starting:.1f})", flush=True)


def sharing_weights(step):
    """The same step on modules of its own, which a Recorder can attach to alone."""
    tensors = [*step.model.parameters(), *step.model.buffers()]
    return copy.deepcopy(step, {id(tensor): tensor for tensor in tensors})


def report_eager(moeprof, folder, step, rounds):
    """The host's speed drifts, so single steps take turns. Background threads slow both sides."""
    for name, options in (("moeprof", {}), ("moeprof, every step", {"sample_every": 1})):
        ours = sharing_weights(step)
        with moeprof.Recorder(folder / "eager.json", overwrite=True, **options) as rec:
            rec.attach(ours.model)
            variants = {BASELINE: step, name: recorded(rec, ours)}
            if not options:
                block_ms(variants[name], 30, False)  # past the first samples of a new shape
                variants = {"no profiler, again": sharing_weights(step), **variants}
            compare("eager", variants, rounds * (1 if options else 5), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=rig.SHAPES)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--block-s", type=float, default=1.5, help="the length of one block")
    arguments = parser.parse_args()
    rounds = arguments.rounds
    rig.settle()
    model = rig.build_model(rig.SHAPES[arguments.shape])
    step = rig.DecodeStep(model, K, BATCH, CONTEXT)
    # One pool for all, since where its memory lies moves a graph's time by up to 1%.
    pool = torch.cuda.graph_pool_handle()
    untouched = rig.capture(step, pool)
    with_events, _events = capture_with_events(model, step, pool)
    before_ms = block_ms(untouched.replay, 40, False)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.shape}")
    print(f"before moeprof is imported: {before_ms:.3f} ms")
    steps = round(1000 * arguments.block_s / before_ms)
    plain_replay = torch.cuda.CUDAGraph.replay

    import moeprof

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            moeprof.Recorder(folder / "default.json") as rec,
            moeprof.Recorder(folder / "every.json", sample_every=1) as every,
        ):
            rec.attach(model)
            every.attach(model)
            graph = rig.capture(step, pool)
            default = {
                BASELINE: lambda: plain_replay(graph),
                "moeprof": recorded(rec, graph.replay),
            }
            block_ms(default["moeprof"], 60, True)  # past the first samples of a new shape
            others = {
                BASELINE: default[BASELINE],
                "moeprof, every step": recorded(every, graph.replay),
                "CUDA events in the graph": lambda: plain_replay(with_events),
                "graph captured before moeprof": lambda: plain_replay(untouched),
            }
            compare("host ahead", default, rounds, steps)
            ahead_ms = compare("host ahead", others, rounds, steps // 8)
            compare("synchronising on every step", default, rounds, steps, synchronise=True)
            few = {name: others[name] for name in (BASELINE, "moeprof, every step")}
            waiting_ms = compare(
                "synchronising on every step", few, rounds, steps // 8, synchronise=True
            )
        rows = moeprof.load(rec.path).tracks[0].steps
        print(f"\nmoeprof sampled {rows.sampled.sum()} of {len(rows)} steps")
        halves_ms = np.array_split(moeprof.load(every.path).tracks[0].steps.step_ms, 2)
        ahead, waiting = 100 * (np.array([*map(np.median, halves_ms)]) / (ahead_ms, waiting_ms) - 1)
        print("with the stamps' cost taken out, a sampled step's time is off by")
        print(f"  {ahead:+.2f}% with the host ahead, and {waiting:+.2f}% synchronising")
        report_host_time(moeprof, folder, plain_replay)
        report_eager(moeprof, folder, step, rounds)

    # Last, since CUPTI stays loaded and slows later launches.
    variants = {BASELINE: graph.replay, "torch.profiler": graph.replay}
    compare("host ahead", variants, 3, 5, around={"torch.profiler": torch.profiler.profile})


if __name__ == "__main__":
    main()
