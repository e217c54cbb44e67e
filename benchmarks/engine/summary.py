"""The figures, from the results and the traces that the servers have left."""

import json

import numpy as np
from scipy import stats

import moeprof
from benchmarks.engine import against_clients, against_cupti, cost, other_k
from tests.record.helpers import events, step_records, table_rows

CHARGED = ("marks_ns", "samples_ns", "twins_ns")
#: The parts in which the benchmark plants nothing, and samples as the defaults do.
ORDINARY = ("mixed", "straight_after", "mixed_again", "steady", "later")


def summarise(folder):
    results = json.loads((folder / "results.json").read_text())
    for name in filter(results.get, ("same_k", "other_k")):
        other_k.write(folder / f"{name}.csv", results[name])
    if results.get("cost"):
        assert all(recorded == loaded for recorded, loaded in results["has_moeprof"])
        cost.summarise(results["cost"] + results.get("profilers", []))
        _memory(results["memory_mb"])
    trace = folder / "production" / "trace"
    steps = _Steps(trace, results)
    print(
        "straight after mixed traffic:",
        *(f"{np.mean(ms):.3f}" for ms in results["straight_after"]["result"]),
    )
    _own_account(trace, results)
    for name in filter(results.__contains__, ("mixed", "later")):
        _coverage(steps, name, results[name])
    _lengthening(steps, results)
    if "hooks_us" in results:
        nodes = results["cloned_nodes"]
        print(f"{len(nodes)} clones with {sum(nodes):,} nodes; the largest: {sorted(nodes)[-20:]}")
        print(f"the serving thread's time in the step hooks: {results['hooks_us']:.0f} µs a step")
    size_bytes = sum(path.stat().st_size for path in trace.glob("*.json"))
    print(f"trace: {size_bytes / len(steps.records):.1f} bytes a step, drawings included")
    against_clients.summarise(trace, results)
    if "cupti" in results:
        against_cupti.summarise(folder, results["cupti"])
    if "routed_ids" in results:
        print("counts of experts against the ids that vLLM routed:", results["routed_ids"])
    report = moeprof.load(trace).report()
    print(
        "warnings:", report.warnings, *(f.message for f in report.findings if f.kind == "throttled")
    )


class _Steps:
    """The recorded steps, with the Unix time at which each began."""

    def __init__(self, trace, results):
        self.records = step_records(trace)
        starts_s = np.array([row["start_ns"] for row in table_rows(trace, "steps")]) / 1e9
        self.began_unix_s = _opened_unix_s(trace) + starts_s
        self.period_ms = 1000 * np.diff(starts_s, append=np.nan)

    def rows(self, part):
        inside = self.began_unix_s >= part["began_unix_s"]
        return np.flatnonzero(inside & (self.began_unix_s <= part["ended_unix_s"]))


def _opened_unix_s(trace):
    (file,) = trace.glob("*.json")
    return json.loads(file.read_text())["moeprof"]["started_unix_s"]


def _memory(servers):
    for name in ("worker", "worker_own", "all_own"):
        recorded, alone = ([s[name] for s in servers if s["recorded"] == r] for r in (True, False))
        print(f"memory, {name}: {np.mean(recorded) - np.mean(alone):+.0f} MB", end=" ")
        print(f"({np.round(recorded)} against {np.round(alone)})")


def _own_account(trace, results):
    """What the trace says that recording cost, by the time that its steps had taken so far."""
    rows, lengths = (
        table_rows(trace, "costs"),
        [e["args"]["rows"][0] for e in events(trace, "block")],
    )
    steps_ns = np.cumsum([row["step_ns"] for row in table_rows(trace, "steps")])
    served_ns = steps_ns[np.cumsum([length for length in lengths if length]) - 1]
    at_unix_s = _opened_unix_s(trace) + np.array([row["host_ns"] for row in rows]) / 1e9
    within = {
        name: (results[name]["began_unix_s"] <= at_unix_s)
        & (at_unix_s <= results[name]["ended_unix_s"])
        for name in filter(results.__contains__, ORDINARY)
    }
    ordinary = np.any([chosen for name, chosen in within.items() if name != "later"], axis=0)
    within["the first minute"] = ordinary & (served_ns <= 60e9)
    within["after the first minute"] = ordinary & (served_ns > 60e9)
    for name, chosen in within.items():
        if (total_ns := np.diff(served_ns, prepend=0)[chosen].sum()) > 0:
            ours = [row for row, counts in zip(rows, chosen, strict=True) if counts]
            parts_ms = {c: sum(row[c] for row in ours) / 1e6 for c in (*CHARGED, "overlapped_ns")}
            percent = 100e6 * sum(parts_ms[column] for column in CHARGED) / total_ns
            parts = ", ".join(f"{c.removesuffix('_ns')} {ms:.0f} ms" for c, ms in parts_ms.items())
            print(f"own account, {name} ({total_ns / 1e9:.0f} s): {percent:.3f}% ({parts})")
            print(
                f"  the most added to one step: {max(r['longest_ns'] for r in ours) / 1e6:.2f} ms"
            )


def _coverage(steps, name, part):
    decode = [step for row in steps.rows(part) if (step := steps.records[row]).kind == "decode"]
    split = [step.batch for step in decode if "experts" in (step.phases_ms or ())]
    tokens = [(step.batch in split, step.batch + (step.accepted or 0)) for step in decode]
    percent = 100 * sum(count for has, count in tokens if has) / sum(count for _, count in tokens)
    print(f"{name} load: {len(split)} samples, of batch sizes with {percent:.1f}% of the tokens")


def _lengthening(steps, results):
    """Decode steps against their neighbours, and mixed steps against those like them."""
    records, over_ms = steps.records, []
    for name in ORDINARY:
        for row in steps.rows(results[name]) if name in results else ():
            near = records[max(row - 4, 0) : row + 5]
            alike = {(step.kind, step.batch, step.waits) for step in near} == {
                ("decode", records[row].batch, False)
            }
            if alike and (records[row].sampled or records[row].untimed):
                usual_ms = np.median(steps.period_ms[row - 4 : row + 4])
                over_ms.append(steps.period_ms[row : row + 2].sum() - 2 * usual_ms)
    if over_ms:
        print(f"{len(over_ms)} sampled decode steps, with the step after each:", end=" ")
        print(f"{np.mean(over_ms):+.2f} ms on average, {np.max(over_ms):+.2f} at most")
    for tokens in (100, 600) if "sampled" in results else ():
        rows = [
            row for row in steps.rows(results["sampled"]) if records[row].prefill_tokens == tokens
        ]
        # The host's pace swings by half, so each is set against the one before or after it.
        times_ms = steps.period_ms[rows]
        turns = np.diff([int(records[row].sampled or records[row].untimed) for row in rows])
        over_ms = (turns * np.diff(times_ms))[turns != 0]
        over_ms = over_ms[np.isfinite(over_ms)]  # the recording's last step has no period
        if len(over_ms) > 3:
            median = stats.quantile_test(over_ms).confidence_interval()
            print(
                f"mixed steps with {tokens} prompt tokens take {np.nanmedian(times_ms):.1f} ms.",
                end=" ",
            )
            print(f"A sample adds {np.median(over_ms):.1f} ({median.low:.1f} to {median.high:.1f})")
