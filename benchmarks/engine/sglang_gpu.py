"""What moeprof costs inside real SGLang on a GPU, and whether its answers are right.

    python -m benchmarks.engine.sglang_gpu results/   # needs an 80 GB GPU
    python -m benchmarks.engine.sglang_gpu results/ --summarise-only
    .venv-engines/bin/python -m benchmarks.engine.sglang_gpu results/ --shape tiny --servers 2

Six servers of one model start side by side, and take turns on the GPU. Three run under
`moeprof run`, and three never load it. After the cost, one of the first serves mixed traffic, and
its phases are compared with CUPTI's on one of the others. The tiny shape runs on the CPU, where
`--skip cost cupti --traffic-s 1` brings it down to a few minutes.
"""

import argparse
import json
import random
import shlex
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import moeprof
from benchmarks.engine import against_cupti, cost, runs, sglang_counts
from benchmarks.engine.runs import surviving
from benchmarks.engine.servers import mixed_traffic
from benchmarks.engine.sglang_servers import SglangServer, save_models
from moeprof.record.deadline import WRITTEN_WITHIN_S

#: The parts that can be left out.
PARTS = ("cost", "mixed", "cupti")
#: The first server of each arm has room for the mixed traffic. 10,000 tokens take 1 GB.
LARGE_CACHE_TOKENS, SMALL_CACHE_TOKENS = 36_000, 12_000
PEAK_REQUESTS_PER_S = 10


class Run:
    def __init__(self, folder, skip=(), shape="qwen3"):
        self.folder, self.skip, self.shape = Path(folder).resolve(), skip, shape
        self.results, self.servers, self.began_s = {}, [], time.monotonic()

    def start(self, count=6, extra=()):
        model = save_models(self.folder / "models", self.shape)
        for n in range(count):
            cache_tokens = LARGE_CACHE_TOKENS if n < 2 else SMALL_CACHE_TOKENS
            options = {"cache_tokens": cache_tokens, "recorded": n % 2 == 1, "extra": extra}
            self.servers.append(SglangServer(model, self.folder / f"server{n}", **options))

    def wait(self, limit_s=300):
        """Servers that aren't ready in time are stopped, and the others go on."""

        def wait(server):
            with surviving():
                server.wait(limit_s)
                self._say(f"{server.folder.name} is {server.call('describe')}")
            if server.pid is None:
                server.stop()

        with ThreadPoolExecutor(len(self.servers)) as pool:
            list(pool.map(wait, self.servers))
        self._say(f"{len(self.alive())} of {len(self.servers)} servers are ready")
        if not self.alive():
            raise RuntimeError(f"No server started. Their logs are in {self.folder}.")

    def alive(self, recorded=None):
        ready = [each for each in self.servers if each.pid and each.process.poll() is None]
        return [each for each in ready if recorded in (None, each.recorded)]

    def measure(self, rounds=1, traffic_s=30, limit_s=120):
        """A server that takes over `limit_s` for its turn in a part is stopped."""

        def keep(name, servers, work):
            if name not in self.skip:
                with surviving(), _stopped_after(limit_s, servers):
                    self.results[name] = work(*servers)
                (self.folder / "results.json").write_text(json.dumps(self.results))
                self._say(f"{name} is over")

        def of_each(question):
            return lambda *servers: {server.folder.name: question(server) for server in servers}

        keep("cost", [], lambda: self._cost(rounds, limit_s))
        traffic = mixed_traffic(traffic_s, PEAK_REQUESTS_PER_S)
        keep("mixed", self.alive(True)[:1], lambda server: sglang_counts.measure(server, traffic))
        keep("cupti", self.alive(True)[:1] + self.alive(False)[:1], against_cupti.measure)
        keep("totals", self.alive(True), of_each(sglang_counts.own_counts))
        keep("servers", self.alive(), of_each(lambda server: server.call("describe")))
        time.sleep(WRITTEN_WITHIN_S)

    def _cost(self, rounds, limit_s):
        """Turns are taken one at a time, so that a server that fails loses only its own."""
        bursts, draw = [], random.Random(0)
        for number in range(rounds):
            for server in draw.sample(self.alive(), len(self.alive())):
                with surviving(), _stopped_after(limit_s, [server]):
                    bursts += [each | {"round": number} for each in cost.measure([server], 1)]
        return bursts

    def stop(self):
        for server in self.servers:
            server.stop()

    def _say(self, text):
        print(f"{text} after {time.monotonic() - self.began_s:.0f} s", flush=True)


@contextmanager
def _stopped_after(limit_s, servers):
    """A client waits for ever on a server that hangs, unless the server goes away."""
    timer = threading.Timer(limit_s, lambda: [server.stop() for server in servers])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def summarise(folder):
    results = json.loads((folder / "results.json").read_text())
    for name, facts in results.get("servers", {}).items():
        print(f"{name}: {facts}")
    for name, show in (
        ("cost", lambda _, bursts: cost.summarise(bursts)),
        ("mixed", sglang_counts.summarise_traffic),
        ("totals", sglang_counts.summarise_totals),
        ("cupti", against_cupti.summarise),
    ):
        if results.get(name):
            with surviving():
                show(folder, results[name])
    for trace in sorted(folder.glob("*/trace")):
        with surviving():
            print(f"warnings of {trace.parent.name}:", moeprof.load(trace).warnings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[runs.options(PARTS, rounds=1)])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=("qwen3", "tiny"), default="qwen3")
    parser.add_argument("--traffic-s", type=float, default=30)
    parser.add_argument("--start-limit-s", type=float, default=300)
    parser.add_argument("--part-limit-s", type=float, default=120)
    parser.add_argument("--sglang", type=shlex.split, default=(), help="further words for SGLang")
    arguments = parser.parse_args()
    if not arguments.summarise_only:
        arguments.folder.mkdir(parents=True)
        run = Run(arguments.folder, arguments.skip, arguments.shape)
        try:
            run.start(arguments.servers, arguments.sglang)
            run.wait(arguments.start_limit_s)
            run.measure(arguments.rounds, arguments.traffic_s, arguments.part_limit_s)
        finally:
            run.stop()
    if not arguments.no_summary:
        summarise(arguments.folder)


if __name__ == "__main__":
    main()
