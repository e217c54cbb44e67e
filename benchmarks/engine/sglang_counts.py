"""A recording's steps and accepted tokens, against what SGLang's scheduler counted itself."""

import time

from benchmarks.engine.against_clients import compare_latencies
from tests.record.helpers import step_records

IDLE_WITHIN_S = 30


def own_counts(server):
    """Overlap scheduling can still be running a step when the last answer arrives."""
    deadline_s = time.monotonic() + IDLE_WITHIN_S
    while (counts := server.call("own_counts")) is None:
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"{server.folder.name} is still busy")
        time.sleep(0.05)
    return counts


def measure(server, requests):
    before, began_s = own_counts(server), time.time()
    seen = server.play(requests)
    times = {"began_unix_s": began_s, "ended_unix_s": time.time()}
    counts = {"before": before, "after": own_counts(server)}
    return {"server": server.folder.name, **times, **counts, "seen": seen}


def summarise_traffic(folder, result):
    before, after, seen = result["before"], result["after"], result["seen"]
    steps = step_records(folder / result["server"] / "trace")[before["steps"] : after["steps"]]
    tokens = sum(request["output_tokens"] for request in seen)
    seconds = result["ended_unix_s"] - result["began_unix_s"]
    print(f"mixed traffic: {len(seen)} requests and {tokens:,} tokens in {seconds:.0f} s")
    _compare(steps, {name: after[name] - before[name] for name in after})
    decode = [step for step in steps if step.kind == "decode"]
    split = sum("experts" in (step.phases_ms or ()) for step in decode)
    largest = max(step.batch for step in decode)
    print(f"  {split} of {len(decode)} decode steps are split; the largest batch is {largest}")
    compare_latencies(folder / result["server"] / "trace", result, seen)


def summarise_totals(folder, totals):
    for name, theirs in totals.items():
        print(f"all that {name} served:")
        _compare(step_records(folder / name / "trace"), theirs)


def _compare(steps, theirs):
    decode = [step for step in steps if step.kind == "decode"]
    ours = {
        "steps": len(steps),
        "verified": sum(step.batch for step in decode),
        "accepted": sum(step.accepted or 0 for step in decode),
    }
    for name, count in ours.items():
        verdict = "equal" if count == theirs[name] else "DIFFERENT"
        print(f"  {name}: {count:,} against SGLang's {theirs[name]:,} ({verdict})")
