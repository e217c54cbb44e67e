"""How often `compare --fail-above 5` fires, on pairs of SIMULATED servers under mixed traffic.

python -m benchmarks.gate [--trials 100] [--seconds 120] [--runs 1] [--holding 0.3]

Each side has its own random arrivals, lengths and acceptance, and its own pace. The last five
columns are how much slower B was, as the mean over the pairs: in throughput and in p99 ITL at a
common mix, in both as served, and in throughput as `compare` expects it under the same arrivals.
"""

import argparse
from dataclasses import replace

import numpy as np

from benchmarks.mixed_traffic import Server, simulated_track
from moeprof.api import Comparison, Profile

LIMIT_PERCENT = 5
A = Server()
EQUAL = {
    "equal": A,
    "equal, 40% more requests": replace(A, requests_per_s=7),
    "equal, prompts 50% longer": replace(A, prompt_tokens=1200),
}
WORSE = {
    "every step slower": replace(A, decode=1.1, prefill=1.1),
    "decoding slower": replace(A, decode=1.115),
    "prefill slower": replace(A, prefill=1.125),
    "less acceptance": replace(A, acceptance=0.905),
    "one step in 16 hiccups": replace(A, hiccups=0.063),
    "k = 2, decoding slower": replace(A, k=2, decode=1.07),
    "rare stalls, in the p99": replace(A, hiccups=0.0085, hiccup_ms=45),
    "10% worse only as served": replace(A, decode=1.056, prefill=1.056),
}


def pairs(b: Server, trials: int, seconds: float = 120, runs: int = 1) -> list[Comparison]:
    def side(server: Server, *seed: int) -> Profile:
        server = replace(server, holding=b.holding)
        return Profile(tuple(simulated_track(server, seconds, (*seed, n)) for n in range(runs)))

    return [side(A, trial, 0).compare(side(b, trial, 1)) for trial in range(trials)]


def fired(results: list[Comparison]) -> float:
    return sum(bool(result.regressions(LIMIT_PERCENT)) for result in results) / len(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--holding", type=float, default=A.holding, help="see `Server.holding`")
    parser.add_argument("cases", nargs="*", help="By default, all of them.")
    args = parser.parse_args()
    print(f"Simulated: {args.trials} pairs, {args.runs} × {args.seconds:g} s a side")
    print(f"{'B':28}  fired  unsure   tok/s    p99  served    p99  loaded")
    for name in args.cases or EQUAL | WORSE:
        b = replace((EQUAL | WORSE)[name], holding=args.holding)
        results = pairs(b, args.trials, args.seconds, args.runs)
        unsure = np.mean([bool(r.doubts(LIMIT_PERCENT) and not fired([r])) for r in results])
        rate, p99, served_rate, served_p99 = (
            np.mean(
                [
                    [x.a / x.b, y.b / y.a, x.a_served / x.b_served, y.b_served / y.a_served]
                    for x, y in (result.measures[:2] for result in results)
                    if x.a and y.a
                ],
                axis=0,
            )
            - 1
        )
        loaded = np.mean([each for r in results if (each := r.measures[0].loaded_percent)]) / 100
        print(
            f"{name:28}{fired(results):7.0%}{unsure:8.0%}{rate:+8.1%}{p99:+7.1%}"
            f"{served_rate:+8.1%}{served_p99:+7.1%}{loaded:+8.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
