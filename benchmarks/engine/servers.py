"""Real vLLM servers with an EAGLE3 drafter, and a client that notes when each chunk arrives.

No checkpoint is needed. The weights are random, and vLLM's synthetic acceptance stands in for a
trained drafter.
"""

import asyncio
import json
import operator
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import httpx
import psutil

from tests.engines.vllm_server import ENVIRONMENT, free_port

K, VOCABULARY = 3, 151_936
#: The chance that each draft is accepted, if the one before it was.
CHANCES = (0.78, 0.74, 0.70, 0.68, 0.66, 0.65, 0.64, 0.63)
SETTINGS = ENVIRONMENT | {
    "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
    "VLLM_PLUGINS": "",  # or a control would import moeprof's entry point
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_LOG_STATS_INTERVAL": "10",
}


def acceptance(k):
    """The share of requests that accept the first draft, the first two, and so on."""
    return [round(share, 4) for share in accumulate(CHANCES[:k], operator.mul)]


def save_model(folder, shape):
    """48 layers, top 8 of 128. "kimi" has latent attention, a shared expert and a dense layer.

    "mixtral" has 32 wider layers, and picks 2 of 8 far larger experts. "tiny" is for trying the
    benchmark on a CPU, where it drafts n-grams.
    """
    import tokenizers
    import transformers

    common = {"vocab_size": VOCABULARY, "hidden_size": 2048, "max_position_embeddings": 16384}
    grouped = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    experts, expert_width = (16, 128) if shape == "tiny" else (128, 256)
    moe = {"num_hidden_layers": 48, "num_experts_per_tok": 8, "moe_intermediate_size": expert_width}
    if shape == "tiny":
        common |= {"hidden_size": 128, "vocab_size": 512}
        grouped = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
        moe, experts = moe | {"num_hidden_layers": 8, "num_experts_per_tok": 2}, 4
    if shape == "kimi":
        config = transformers.DeepseekV3Config(**common, **moe, n_routed_experts=experts)
        config.update({"num_attention_heads": 16, "num_key_value_heads": 16, "n_group": 1})
        config.update({"topk_group": 1, "first_k_dense_replace": 1, "intermediate_size": 8192})
        config.update({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})
        config.architectures = ["DeepseekV3ForCausalLM"]
    elif shape == "mixtral":
        # As Granite, whose layers are Mixtral's and can have an EAGLE3 drafter.
        common, experts = common | {"hidden_size": 4096}, 8
        config = transformers.GraniteMoeConfig(**common, **grouped, num_hidden_layers=32)
        config.update({"num_local_experts": experts, "num_experts_per_tok": 2})
        config.update({"intermediate_size": 2048, "attention_multiplier": 128**-0.5})
        config.architectures = ["GraniteMoeForCausalLM"]
        config.tie_word_embeddings = True
    else:
        config = transformers.Qwen3MoeConfig(**common, **grouped, **moe, num_experts=experts)
        config.architectures, config.norm_topk_prob = ["Qwen3MoeForCausalLM"], True
        config.tie_word_embeddings = True  # which saves memory, and no time
    model = Path(folder, f"{shape}-{experts}")
    config.save_pretrained(model)
    drafter = transformers.LlamaConfig(**common, **grouped, num_hidden_layers=1)
    drafter.update({"intermediate_size": 12288, "draft_vocab_size": 32000})
    drafter.architectures = ["LlamaForCausalLMEagle3"]
    drafter.save_pretrained(model / "drafter")
    words = {f"t{number}": number for number in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
    return model


class Server:
    """Starts at once, under `moeprof run` if `recorded`. Its log and trace go in `folder`."""

    def __init__(
        self, model, folder, *, cache_gib, recorded=False, k=K, max_tokens=12288, graph_tokens=None
    ):
        self.folder, self.recorded, self.k, self.port = Path(folder), recorded, k, free_port()
        self.folder.mkdir(parents=True)
        self.on_cpu, self.graph_tokens = model.name.startswith("tiny"), graph_tokens
        words = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        words += ["--host", "127.0.0.1", "--port", self.port, "--load-format", "dummy"]
        words += ["--dtype", "bfloat16", "--max-model-len", max_tokens, "--max-num-seqs", 32]
        words += ["--max-num-batched-tokens", 2048, "--no-enable-prefix-caching"]
        words += ["--worker-extension-cls", "benchmarks.engine.worker.Extension"]
        if graph_tokens:
            words += ["--max-cudagraph-capture-size", graph_tokens]
        drafts = {"method": "ngram", "num_speculative_tokens": k}
        if self.on_cpu:
            words += ["--enforce-eager"]
        else:
            words += ["--kv-cache-memory-bytes", int(cache_gib * 2**30)]
            words += ["--gpu-memory-utilization", 0.01]
            # Or each server would pick among kernels by timing them, and so run others.
            words += ["-cc", json.dumps({"inductor_compile_config": {"deterministic": True}})]
            drafts |= {"method": "eagle3", "model": str(model / "drafter")}
            drafts |= {"rejection_sample_method": "synthetic"}
            drafts |= {"synthetic_acceptance_rates": acceptance(k)}
        if k:
            words += ["--speculative-config", json.dumps(drafts)]
        if recorded:
            run = ["run", "--output", self.folder / "trace", "--no-report", "--"]
            words = [sys.executable, "-m", "moeprof", *run, *words]
        with (self.folder / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in words],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | SETTINGS,
                start_new_session=True,
            )

    def post(self, path, **options):
        url = f"http://127.0.0.1:{self.port}{path}"
        return httpx.post(url, timeout=120, trust_env=False, **options).raise_for_status()

    def call(self, method, *arguments):
        """Run a method of `worker.Extension`. vLLM passes only text both ways."""
        body = {"method": method, "args": [json.dumps(each) for each in arguments]}
        return json.loads(self.post("/collective_rpc", json=body).json()["results"][0])

    def wait(self):
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                self.pid = self.call("get_ready")
                return
            time.sleep(0.5)
        raise RuntimeError((self.folder / "log.txt").read_text()[-4000:])

    def memory_mb(self):
        """What the worker holds, and what only the server's processes hold, launcher included."""
        top = psutil.Process(self.process.pid)
        own = sum(each.memory_full_info().uss for each in (top, *top.children(recursive=True)))
        worker = psutil.Process(self.pid).memory_full_info()
        return {"worker": worker.rss / 1e6, "worker_own": worker.uss / 1e6, "all_own": own / 1e6}

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def play(self, requests, meanwhile=None):
        """Send each (start_s, prompt_tokens, output_tokens), and return what the client saw.

        `meanwhile` runs on a thread, and requests that outlast it are cancelled.
        """

        async def everything():
            tasks = [asyncio.create_task(self._send(*r, seed)) for seed, r in enumerate(requests)]
            if meanwhile is None:
                return await asyncio.gather(*tasks)
            return await asyncio.to_thread(meanwhile)

        return asyncio.run(everything())

    async def _send(self, start_s, prompt_tokens, output_tokens, seed):
        prompt = random.Random(seed).choices(
            range(512 if self.on_cpu else VOCABULARY), k=prompt_tokens
        )
        fields = {"prompt": prompt, "max_tokens": output_tokens, "temperature": 1}
        fields |= {"temperature": 0} if self.on_cpu else {"seed": seed}  # seeds fail on the CPU
        body = json.dumps(fields | {"ignore_eos": True, "stream": True}).encode()
        head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        await asyncio.sleep(start_s)
        # A bare socket, since an HTTP library can't keep up with thousands of chunks a second.
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        sent_s, chunks_ms = time.time(), []
        try:
            writer.write(head.encode() + body)
            if b" 200 " not in (status := await reader.readline()):
                raise RuntimeError(status + await reader.read())
            while line := await reader.readline():
                if line.startswith(b"data: {"):
                    chunks_ms.append(round(1000 * (time.time() - sent_s), 2))
        finally:
            writer.close()
        counts = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
        return {"sent_unix_s": sent_s, **counts, "chunks_ms": chunks_ms}


def mixed_traffic(seconds, peak_per_s):
    """Random arrivals that rise to a peak and fall again, with long-tailed prompts and answers."""
    draw, requests = random.Random(1), []
    for at_s in sorted(draw.uniform(0, seconds) for _ in range(round(seconds * peak_per_s))):
        nearness = 2 * min(at_s, seconds - at_s) / seconds
        if draw.random() < max(nearness**2, 0.05):
            prompt, answer = draw.lognormvariate(6.3, 0.8), draw.lognormvariate(5.7, 0.5)
            requests.append((at_s, min(round(prompt), 6000), min(round(answer), 1500)))
    return requests
