"""Two real `vllm serve` on one GPU, one of them under `moeprof run`, given requests in turn.

    python -m benchmarks.vllm_overhead qwen3-30b   # 2 x 61 GB. Further words go to vllm serve.

The weights are vLLM's dummy ones. The figure is the mean, over rounds, of a request's time against
the other server's, with a 95% t interval. Two processes differ in more than moeprof, and the
interval doesn't cover that. The recorded server's report follows.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
from scipy import stats

from benchmarks import rig
from tests.engines.vllm_server import free_port, save_byte_tokenizer, serving

MOEPROF = [sys.executable, "-m", "moeprof"]
#: So short that a request is all decoding.
PROMPT = [1]
#: Enough short requests to get past the first samples of each new shape.
WARM_UPS = 30


def serve_command(model, port, extra):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--port", port]
    command += ["--host", "127.0.0.1", "--load-format", "dummy", "--dtype", "bfloat16"]
    command += ["--max-model-len", 1024, "--max-num-seqs", 2, "--max-num-batched-tokens", 1024]
    command += ["--kv-cache-memory-bytes", 1 << 29, "--gpu-memory-utilization", 0.1]
    return [str(word) for word in (*command, *extra)]


def request_ms(client, port, tokens):
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    began_s = time.perf_counter()
    client.post(f"http://127.0.0.1:{port}/v1/completions", json=body).raise_for_status()
    return 1000 * (time.perf_counter() - began_s)


def compare(ports, rounds, tokens):
    times_ms = {port: [] for port in ports}
    with httpx.Client(trust_env=False, timeout=600) as client:
        for port in ports * WARM_UPS:
            request_ms(client, port, 4)
        for number in range(rounds):
            for port in ports[:: -1 if number % 2 else 1]:
                times_ms[port].append(request_ms(client, port, tokens))
            alone_ms, recorded_ms = (times_ms[port][-1] for port in ports)
            print(f"round {number}: {alone_ms:.1f} ms alone, {recorded_ms:.1f} ms", flush=True)
    alone_ms, recorded_ms = (np.array(times_ms[port]) for port in ports)
    percents = 100 * (recorded_ms / alone_ms - 1)
    mean, margin = percents.mean(), stats.sem(percents) * stats.t.ppf(0.975, rounds - 1)
    print(f"vLLM alone: {alone_ms.mean() / tokens:.3f} ms a token, {rounds} rounds of {tokens}")
    print(f"under moeprof run: {mean:+.3f}%  [{mean - margin:+.3f}, {mean + margin:+.3f}]")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=rig.SHAPES)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--output", type=Path, help="where to keep the trace and the logs")
    arguments, extra = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.output or Path(temporary)
        model, traces, ports = work / "random-qwen3-moe", work / "out", [free_port(), free_port()]
        config = rig.configure(rig.SHAPES[arguments.shape])
        config.architectures = ["Qwen3MoeForCausalLM"]
        config.save_pretrained(model)
        save_byte_tokenizer(model)
        launchers = [[], [*MOEPROF, "run", "--output", str(traces), "--no-report", "--"]]
        with ExitStack() as running:
            # One after the other, so that both run the kernels that the first has compiled.
            for launcher, port in zip(launchers, ports, strict=True):
                command = [*launcher, *serve_command(model, port, extra)]
                running.enter_context(serving(command, port, work / f"{port}.log"))
            compare(ports, arguments.rounds, arguments.tokens)
        subprocess.run([*MOEPROF, "report", traces], check=True)


if __name__ == "__main__":
    main()
