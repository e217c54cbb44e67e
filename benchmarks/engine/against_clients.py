"""A recorded server's report, against what its clients saw and the stalls that were planted."""

from collections import Counter

import numpy as np

import moeprof
from benchmarks.engine.runs import load_between

#: The cause of each planted stall, and what its detail must name.
EXPECTED = {
    "sleep_between_steps": ("unknown", "sleep_between_steps"),
    "sleep_in_a_step": ("unknown", "sleep_in_a_step"),
    "collect_garbage": ("gc", ""),
    "compile_a_kernel": ("compile", "planted_"),
    "no_graph": ("no_graph", ""),
    "freeze": ("descheduled", ""),
    "preempt": ("preemption", ""),
}
UNDISTURBED = ("straight_after", "mixed_again", "steady", "later")
#: A stall's step may begin this long before the stall is planted, or after.
NEAR_S = 0.15


def compare_latencies(folder, part, requests):
    """`part` says when the clients ran, and `requests` what each of them saw."""
    latency = load_between(folder, part["began_unix_s"], part["ended_unix_s"]).report().latency
    chunks = [(each["chunks_ms"], each["output_tokens"]) for each in requests]
    clients = {
        "itl_ms": np.concatenate([np.diff(ms) for ms, _ in chunks]),
        "ttft_ms": [ms[0] for ms, _ in chunks],
        "tpot_ms": [(ms[-1] - ms[0]) / (tokens - 1) for ms, tokens in chunks if tokens > 1],
    }
    for name, values in clients.items():
        for percent in (50, 99):
            ours = getattr(getattr(latency, name), f"p{percent}")
            theirs = np.percentile(values, percent)
            off = f"{ours - theirs:+.2f} ms, {ours / theirs - 1:+.1%}"
            print(f"  {name} p{percent}: report {ours:.2f}, clients {theirs:.2f} ({off})")


def summarise(folder, results):
    """`folder` holds the production server's trace, and `results` its parts by name."""
    for part in filter(results.__contains__, ("mixed", "mixed_again")):
        print(f"latencies in the part {part}:")
        compare_latencies(folder, results[part], results[part]["result"])

    stalls = moeprof.load(folder).report().stalls
    for part in filter(results.__contains__, UNDISTURBED):
        began_s, ended_s = results[part]["began_unix_s"], results[part]["ended_unix_s"]
        found = [stall for stall in stalls if began_s <= stall.unix_s <= ended_s]
        print(f"stalls in the undisturbed part {part}: {len(found)}")
        for stall in found:
            print(f"  {stall}")
    if "stalls" in results:
        _judge_planted(results["stalls"]["result"], stalls)


def _judge_planted(planted, stalls):
    verdicts = Counter()
    for at_s, name in planted:
        near = [stall for stall in stalls if abs(stall.unix_s - at_s) < NEAR_S]
        cause, detail = EXPECTED[name]
        if any(stall.cause == cause and detail in stall.detail for stall in near):
            verdict = "with the right cause"
        elif any(stall.cause not in (cause, "unknown") for stall in near):
            verdict = "with a wrong cause"
        else:
            verdict = "with no cause" if near else "not found"
        verdicts[verdict] += 1
        if verdict != "with the right cause":
            print(f"  {name} at {at_s:.3f}, {verdict}: {near}")
    names = ("with the right cause", "with a wrong cause", "with no cause", "not found")
    print(f"{len(planted)} planted stalls: " + ", ".join(f"{verdicts[n]} {n}" for n in names))
