"""Real vLLM on two NCCL ranks of one GPU, with CUDA graphs and a drafter.

    python -m benchmarks.engine.two_ranks results/
    python -m benchmarks.engine.two_ranks results/ --layouts tensor   # or expert

Each layout runs under moeprof and without it, and rank 1's experts are made slow. The two must
serve the same text, the recording must hold as many calls as CUPTI saw, and it must name rank 1.

NCCL refuses two ranks on one device of one host, so each claims a host of its own and they talk
over loopback. They take turns on the GPU: this tests behaviour, and its times mean little.
The expert layout needs vLLM's own NCCL wrapper, which turns itself off below NCCL 2.29.7.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

import moeprof
from benchmarks.engine.runs import surviving
from benchmarks.engine.servers import SETTINGS, K, Server, acceptance
from moeprof.core.phases import DECODE, PHASES
from tests.engines.vllm_server import free_port

LAYOUTS = {
    "tensor": ["--tensor-parallel-size", 2],
    "expert": ["--data-parallel-size", 2, "--enable-expert-parallel"],
}
LAYERS, VOCABULARY = 4, 4096
RANK_SETTINGS = SETTINGS | {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_DEBUG": "WARN",
    "NCCL_MAX_NCHANNELS": "2",
    # These need the ranks to map each other's memory.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


def save_model(folder):
    import tokenizers
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 512, "max_position_embeddings": 1024}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    sizes |= {"intermediate_size": 512}
    moe = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    config = transformers.Qwen3MoeConfig(**sizes, **moe, num_hidden_layers=LAYERS)
    config.architectures = ["Qwen3MoeForCausalLM"]
    config.save_pretrained(folder)
    drafter = transformers.LlamaConfig(**sizes, num_hidden_layers=1, draft_vocab_size=1024)
    drafter.architectures = ["LlamaForCausalLMEagle3"]
    drafter.eagle_aux_hidden_state_layer_ids = [1, 2, 3]
    drafter.save_pretrained(folder / "drafter")
    words = tokenizers.models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, "t0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return folder


class TwoNodes(Server):
    """One server, as two nodes with a rank each."""

    def __init__(self, model, folder, layout, *, recorded, on_cpu):
        self.folder, self.layout, self.port, self.nodes = folder, layout, free_port(), []
        folder.mkdir(parents=True)
        self.on_cpu, ranks_port = on_cpu, free_port()
        words = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        words += [*LAYOUTS[layout], "--nnodes", 2, "--master-addr", "127.0.0.1"]
        words += ["--master-port", ranks_port, "--data-parallel-rpc-port", free_port()]
        words += ["--load-format", "dummy", "--dtype", "bfloat16", "--max-model-len", 512]
        words += ["--max-num-seqs", 2, "--max-num-batched-tokens", 512]
        words += ["--no-enable-prefix-caching", "--disable-custom-all-reduce"]
        words += ["--worker-extension-cls", "benchmarks.engine.rank_worker.Extension"]
        drafts = {"method": "ngram", "num_speculative_tokens": K}
        if on_cpu:
            words += ["--enforce-eager", "--distributed-executor-backend", "mp"]
        else:
            words += ["--kv-cache-memory-bytes", 32 << 20, "--gpu-memory-utilization", 0.005]
            compiling = {"inductor_compile_config": {"deterministic": True}}
            compiling |= {"cudagraph_capture_sizes": [1, 2, 4, 8, 16]}
            compiling |= {"pass_config": {"fuse_allreduce_rms": False}}
            words += ["-cc", json.dumps(compiling)]
            drafts |= {"method": "eagle3", "model": str(model / "drafter")}
            drafts |= {"rejection_sample_method": "synthetic"}
            drafts |= {"synthetic_acceptance_rates": acceptance(K)}
        words += ["--speculative-config", json.dumps(drafts)]
        if recorded:
            run = ["run", "--output", folder / "trace", "--sample-every", 2, "--no-report", "--"]
            words = [sys.executable, "-m", "moeprof", *run, *words]
        front = ["--host", "127.0.0.1", "--port", self.port, "--api-server-count", 1]
        for rank, own in enumerate([front, ["--headless"]]):
            names = {"NCCL_HOSTID": f"rank{rank}", "RANKS_PORT": str(ranks_port)}
            with (folder / f"log{rank}.txt").open("w") as log:
                command = [str(word) for word in (*words, "--node-rank", rank, *own)]
                self.nodes.append(
                    subprocess.Popen(
                        command,
                        stdout=log,
                        stderr=subprocess.STDOUT,
                        env=os.environ | RANK_SETTINGS | names,
                        start_new_session=True,
                    )
                )

    def wait(self, deadline_s):
        while all(node.poll() is None for node in self.nodes) and time.monotonic() < deadline_s:
            with suppress(httpx.ConnectError):
                return self.call("get_ready")
            time.sleep(0.5)
        logs = (path.read_text()[-3000:] for path in sorted(self.folder.glob("log*.txt")))
        raise RuntimeError("\n".join([f"{self.folder.name} did not start.", *logs]))

    def stop(self):
        for node in self.nodes:
            with suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)

    def text(self, number, tokens):
        """It is cool enough for the model, and not the seed alone, to choose the tokens."""
        body = {"prompt": [*range(10 + number, 22 + number)], "max_tokens": tokens}
        body |= {"temperature": 0} if self.on_cpu else {"temperature": 0.1, "seed": number}
        body |= {"ignore_eos": True}
        replica = {"X-data-parallel-rank": str(number % 2)} if self.layout == "expert" else {}
        return self.post("/v1/completions", json=body, headers=replica).json()["choices"][0]["text"]

    def both_at_once(self, tokens):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self.text, (0, 1), (tokens, tokens)))


def serve(recorded, control):
    """Requests whose text is compared run alone, since a batch's other rows change rounding."""
    texts = [[server.text(number, 40) for number in (0, 1)] for server in (recorded, control)]
    (recorded.folder / "texts.json").write_text(json.dumps(texts))
    recorded.both_at_once(180)
    control.call("start_profile")
    control.both_at_once(32)
    control.call("save_profile", str(control.folder / "cupti"))
    time.sleep(1.5)  # for the last steps to be written


def usual_calls(track):
    """The commonest count of each phase's calls in a decode step. The drafter's are left out."""
    calls, by_step = track.collectives, defaultdict(Counter)
    decoding = set(track.steps.seq[track.steps.kind == DECODE])
    for seq, phase in zip(calls.seq, calls.phase, strict=True):
        if seq in decoding and PHASES[phase] != "draft":
            by_step[seq][PHASES[phase]] += 1
    tally = Counter(tuple(sorted(counts.items())) for counts in by_step.values())
    ((counts, steps),) = tally.most_common(1)
    print(f"  rank {track.rank} in the {track.format}: {dict(counts)} in {steps} of {len(by_step)}")
    # Replicas also agree on their batch through a call on the host, for which CUPTI has no kernel.
    exchanges = tuple(each for each in counts if each[0] != "collective")
    return exchanges or counts


def judge(folder):
    ours, theirs = json.loads((folder / "recorded/texts.json").read_text())
    words = " ".join(ours).split()
    print(f"  the same text: {ours == theirs} ({len(words)} tokens, {len({*words})} distinct)")
    recording = moeprof.load(folder / "recorded/trace")
    report = recording.report()
    (folder / "report.txt").write_text(str(report))
    stragglers = [finding for finding in report.findings if finding.kind == "straggler"]
    print(f"  stragglers: {[each.message for each in stragglers]}\n  warnings: {report.warnings}")
    tracks = (*recording.tracks, *moeprof.load(folder / "control/cupti").tracks)
    same_calls = len({*map(usual_calls, tracks)}) == 1 and len(tracks) == 4
    named = [(each.rank, each.phase) for each in stragglers] == [(1, "experts")]
    return ours == theirs and same_calls and named


def attempt(work, *arguments):
    with surviving():
        return work(*arguments)
    return False


def measure(arguments):
    began_s, folder, pairs = time.monotonic(), arguments.folder.resolve(), {}
    model = save_model(folder / "model")

    def run(layout):
        for server in pairs[layout]:
            server.wait(began_s + arguments.start_limit_s)
        print(f"{layout} is up after {time.monotonic() - began_s:.0f} s", flush=True)
        serve(*pairs[layout])

    try:
        for layout in arguments.layouts:
            pairs[layout] = [
                TwoNodes(model, folder / layout / name, layout, recorded=on, on_cpu=arguments.cpu)
                for name, on in (("recorded", True), ("control", False))
            ]
        for layout, pair in pairs.items():
            attempt(run, layout)
            for server in pair:
                server.stop()
            print(f"{layout} is over after {time.monotonic() - began_s:.0f} s", flush=True)
    finally:
        for server in (server for pair in pairs.values() for server in pair):
            server.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layouts", nargs="+", default=[*LAYOUTS], choices=LAYOUTS)
    parser.add_argument("--start-limit-s", type=float, default=300)
    parser.add_argument("--cpu", action="store_true", help="try the tensor layout on a CPU build")
    parser.add_argument("--summarise-only", action="store_true")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped
    if not arguments.summarise_only:
        measure(arguments)
    passed = []
    for layout in arguments.layouts:
        print(f"{layout}:")
        passed.append(attempt(judge, arguments.folder / layout))
        print(f"  {'passed' if passed[-1] else 'FAILED'}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
