"""How right the advice is, and how long it takes.

python -m benchmarks.advice real RESULTS   # a folder that benchmarks.engine wrote
python -m benchmarks.advice simulated      # SIMULATED servers, each run again at other k
python -m benchmarks.advice hour           # a SIMULATED hour, beside reading it alone
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage

import numpy as np

import moeprof
from benchmarks.stepwise_server import World, mean_tpot_ms, policy_of, serve, without_requests

#: Each with the k that it is recorded at.
WORLDS = {
    "light": (World(requests_per_s=1.5), 3),
    "busy": (World(requests=500, requests_per_s=8, max_requests=32), 3),
    "a rush": (World(requests=300, requests_per_s=0.3, rush=20, expert_ms=0.4, chance=0.7), 3),
    "one draft": (World(requests=300, chance=0.85, fade=0.8), 1),
    "poor drafter": (World(requests=300, chance=0.35, pass_ms=1.2), 4),
    "costly tokens": (World(requests=500, requests_per_s=6, token_ms=0.12, launch_ms=0), 5),
    "SGLang": (World("sglang", 400, 6, gap_ms=0.5), 3),
    "long prompts": (World(requests=300, prompt_tokens=6000, cached=0.6, prompt_ms=0.03), 3),
    "a small cache": (World(requests=400, requests_per_s=7, cache_tokens=12_000), 3),
    "a stall": (World(requests=300, stall_ms=3000), 3),
    "n-grams": (World(requests=300, offers=0.5, pass_ms=0.001), 3),
    "16 clients": (World(requests=300, clients=16), 3),
    "equal replies": (World(clients=3, output_tokens=50, output_spread=0, prompt_ms=0.1), 3),
    "unlike requests": (World(requests=300, chance=0.6, likeness=1), 3),
}


def judge(name, advice, truth_ms):
    """Prints a row, and returns the errors at the k that didn't run, and if each was covered."""
    options = {option.k: option for option in advice.options if option.k in truth_ms}
    # The table is scaled to the recording, so the k that ran is judged by the replay itself.
    found_ms = {
        k: advice.replay.replayed_ms if o.measured else o.tpot_ms.value for k, o in options.items()
    }
    errors = {k: time_ms / truth_ms[k] - 1 for k, time_ms in found_ms.items()}
    held = {k: o.tpot_ms.low <= truth_ms[k] <= o.tpot_ms.high for k, o in options.items()}
    row = " ".join(f"{k}:{error:+.1%}{'' if held[k] else '!'}" for k, error in errors.items())
    print(f"{name:32}{row}", end="")
    return [(abs(errors[k]), held[k]) for k, option in options.items() if not option.measured]


def simulated(seeds):
    print("Errors in mean TPOT by k; ! is outside its interval. Then the loss against the best k.")
    found, losses = [], []
    for seed, (name, (world, k)) in ((s, each) for s in range(seeds) for each in WORLDS.items()):
        world = replace(world, seed=seed)
        recording, twice = serve(world, k), replace(world, requests=2 * world.requests)
        twice = replace(twice, requests_per_s=2 * world.requests_per_s, clients=2 * world.clients)
        cases = [
            ("", recording, 1, world),
            (", steps alone", without_requests(recording), 1, world),
        ]
        truths = {}
        for label, profile, load, real in [*cases, (", load 2", recording, 2, twice)]:
            advice = profile.advise(load=load)
            ks = [option.k for option in advice.options]
            truth_ms = truths.setdefault(real, {})
            truth_ms |= {k: mean_tpot_ms(serve(real, k)) for k in ks if k not in truth_ms}
            errors = judge(name + label, advice, truth_ms)
            got_ms = truth_ms[advice.fixed_k]
            got_ms = mean_tpot_ms(serve(real, policy_of(advice))) if advice.schedule else got_ms
            loss = got_ms / min(truth_ms.values()) - 1
            print(
                f"  k = {[e.k for e in advice.schedule] or advice.fixed_k} {loss:+.1%}", flush=True
            )
            found += errors * (load == 1)
            losses += [loss] * (load == 1)
    errors, held = np.array(found).T
    print(
        f"At load 1: {errors.mean():.1%} off on average and {errors.max():.1%} at worst.", end=" "
    )
    print(f"{held.mean():.0%} are in their intervals. The advice loses {max(losses):.1%} at worst.")


def real(folder):
    """From the first 40 s of the recorded server, against other servers under the same traffic."""
    results = json.loads((folder / "results.json").read_text())
    advice = moeprof.load(folder / "production" / "mixed").advise()
    print(advice)
    ran = advice.baseline[0].k
    seen = {ran: results["mixed"]["result"], **results.get("other_traffic", {})}
    truth_ms = {int(k): _clients_tpot_ms(requests) for k, requests in seen.items()}
    print("The clients' mean TPOT:", *(f"{k}: {ms:.2f}" for k, ms in sorted(truth_ms.items())))
    judge("Errors; ! is outside the interval ", advice, truth_ms)
    nearest = min(truth_ms, key=lambda k: abs(k - advice.fixed_k))
    loss = truth_ms[nearest] / min(truth_ms.values()) - 1
    print(f"\nk = {advice.fixed_k} is advised. The nearest that ran, {nearest}, loses {loss:.1%}.")
    for tokens, requests in results.get("larger_graphs", {}).items():
        gain = truth_ms[ran] / _clients_tpot_ms(requests) - 1
        print(f"Graphs of {tokens} tokens gained {gain:+.1%}. Advised: {advice.larger_graphs}")


def _clients_tpot_ms(requests):
    return np.mean([np.ptp(each["chunks_ms"]) / (each["output_tokens"] - 1) for each in requests])


def hour():
    with tempfile.TemporaryDirectory() as folder:
        day = Path(__file__).with_name("day.py")
        command = [sys.executable, day, "--write", "--steps", str(200 * 3600), "--folder", folder]
        subprocess.run(command, check=True)
        for name, words in {
            "advise": ["-m", "moeprof", "advise", folder],
            "advise --load 2": ["-m", "moeprof", "advise", folder, "--load", "2"],
            "control: reading it": ["-c", f"import moeprof; moeprof.load({folder!r})"],
        }.items():
            began_s, cpu_s = time.perf_counter(), sum(getrusage(RUSAGE_CHILDREN)[:2])
            subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
            cpu_s = sum(getrusage(RUSAGE_CHILDREN)[:2]) - cpu_s
            print(f"{name:24}{time.perf_counter() - began_s:6.1f} s, {cpu_s:.1f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("real", "simulated", "hour"))
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    {"real": lambda: real(args.folder), "simulated": lambda: simulated(args.seeds), "hour": hour}[
        args.what
    ]()
