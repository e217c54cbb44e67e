"""What moeprof costs inside real vLLM on a GPU, and whether its answers are right.

    python -m benchmarks.engine qwen3 results/   # or kimi or mixtral
    python -m benchmarks.engine qwen3 results/ --summarise-only

Eleven servers of one model start side by side, and take turns on the GPU. Six give the cost, or as
many as `--servers` says: half run under `moeprof run`, and half never load it. One is recorded
under mixed traffic at k = 3. The last four run without moeprof: three at other k, and one with the
larger CUDA graphs that `moeprof advise` suggests. They take up to 77 GiB of the GPU's memory, and
each further one 6 GiB. On an 80 GB GPU, use `--skip larger_graphs`.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.engine import against_cupti, cost, other_k, production
from benchmarks.engine.routed_ids import check_routed_ids
from benchmarks.engine.runs import options, surviving
from benchmarks.engine.servers import Server, mixed_traffic, save_model
from moeprof.record.deadline import WRITTEN_WITHIN_S

#: The parts that can be left out.
PARTS = (
    *("mixed_again", "steady", "stalls", "later", "cost", "same_k", "other_k", "other_traffic"),
    *("larger_graphs", "sampled", "cupti", "profilers", "routed_ids"),
)
OTHER_K, LARGER_GRAPH_TOKENS = (0, 1, 6), 512
#: Of the cache that a token takes in the Qwen3 shape.
CACHE_SHARE = {"kimi": 0.62, "mixtral": 0.68}


class Run:
    def __init__(self, shape, folder, skip):
        self.shape, self.folder, self.skip = shape, folder, skip
        self.scale = 0.3 if shape == "tiny" else 1
        self.results, self.servers, self.began_s = {}, [], time.monotonic()

    def start(self, count):
        model = save_model(self.folder / "models", self.shape)

        def start(name, cache_gib, **options):
            cache_gib *= CACHE_SHARE.get(self.shape, 1)
            self.servers.append(Server(model, self.folder / name, cache_gib=cache_gib, **options))
            return self.servers[-1]

        self.large = start("production", 3.6, recorded=True)
        self.others = [start(f"k{k}", 3.6, k=k) for k in OTHER_K * ("other_k" not in self.skip)]
        self.with_graphs = [
            start("larger_graphs", 3.6, graph_tokens=tokens)
            for tokens in [LARGER_GRAPH_TOKENS] * ("larger_graphs" not in self.skip)
        ]
        self.small = [
            start(f"server{n}", 0.7, recorded=n % 2 == 1, max_tokens=4096)
            for n in range(count * ("cost" not in self.skip))
        ]

    def wait(self):
        with ThreadPoolExecutor(len(self.servers)) as pool:
            list(pool.map(Server.wait, self.servers))
            list(pool.map(other_k.warm, self.others + self.with_graphs))

    def keep(self, name, work):
        if name not in self.skip:
            with surviving():
                self.results[name] = work()
            (self.folder / "results.json").write_text(json.dumps(self.results))
            print(f"{name} is over after {time.monotonic() - self.began_s:.0f} s", flush=True)

    def measure(self, rounds):
        keep, scale = self.keep, self.scale
        large, others, small = self.large, self.others, self.small
        keep("free_gib", lambda: large.call("free_gib"))

        for name, work in production.parts(large, scale):
            keep(name, work)
        keep("same_k", lambda: other_k.measure(large, scale))
        keep("other_k", lambda: [row for s in others for row in other_k.measure(s, scale)])
        keep("cost", lambda: cost.measure(small, rounds))
        keep("has_moeprof", lambda: [(s.recorded, s.call("has_moeprof")) for s in small])
        keep("memory_mb", lambda: [{"recorded": s.recorded, **s.memory_mb()} for s in small])
        keep("cloned_nodes", lambda: large.call("count_clones"))
        keep("hooks_us", lambda: production.measure_hooks(large))
        keep("sampled", lambda: production.measure_sampled_steps(large, scale))
        if small:
            keep("cupti", lambda: against_cupti.measure(small[1], small[0]))
            keep("profilers", lambda: cost.measure_torch_profiler(small[::2][-2:]))
        keep("routed_ids", lambda: check_routed_ids(large))
        traffic = mixed_traffic(40 * scale, 10 * scale)
        keep("larger_graphs", lambda: {s.graph_tokens: s.play(traffic) for s in self.with_graphs})
        keep("other_traffic", lambda: {server.k: server.play(traffic) for server in others})
        time.sleep(WRITTEN_WITHIN_S)


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[options(PARTS, rounds=2)])
    parser.add_argument("shape", choices=("qwen3", "kimi", "mixtral", "tiny"))
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if not arguments.summarise_only:
        arguments.folder.mkdir(parents=True)
        run = Run(arguments.shape, arguments.folder.resolve(), arguments.skip)
        try:
            run.start(arguments.servers)
            run.wait()
            run.measure(arguments.rounds)
        finally:
            for server in run.servers:
                server.stop()
    if not arguments.no_summary:
        from benchmarks.engine.summary import summarise

        summarise(arguments.folder)


if __name__ == "__main__":
    main()
