"""Real SGLang servers with an EAGLE3 drafter, for the client in servers.py.

The weights are random, and SGLang's simulated acceptance stands in for a trained drafter. It draws
one length a step, for all of the step's requests.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from benchmarks.engine.servers import K, Server, acceptance, save_model
from tests.engines.vllm_server import free_port

GRAPH_BATCHES = (1, 2, 4, 8, 12, 16, 24, 32)
PREFILL_GRAPH_TOKENS = (64, 256, 512, 1024, 2048)
SETTINGS = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONUNBUFFERED": "1",
    # Its Rust cache misreads the tensors of a torch other than the one that it was built for.
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
    "SGLANG_SIMULATE_ACC_LEN": str(1 + sum(acceptance(K))),
    "SGLANG_SIMULATE_ACC_METHOD": "multinomial",
    "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token",
}
#: On the CPU, its kernels run in Triton's interpreter, which takes seconds for a step.
CPU_PROMPT_TOKENS, CPU_OUTPUT_TOKENS = 8, 30


def save_models(folder, shape):
    """Without a checkpoint, SGLang takes the drafter's ids for the target's, so they must fit."""
    model = save_model(folder, shape)
    path = model / "drafter" / "config.json"
    config = json.loads(path.read_text())
    config["draft_vocab_size"] = min(config["draft_vocab_size"], config["vocab_size"])
    path.write_text(json.dumps(config))
    return model


def _arguments(model, cache_tokens):
    words = ["--model-path", model, "--load-format", "dummy", "--random-seed", 0]
    words += ["--context-length", 8192, "--max-total-tokens", cache_tokens]
    words += ["--max-running-requests", 32, "--chunked-prefill-size", 2048, "--disable-radix-cache"]
    # The cache's size is given, and this share is of memory that other servers are taking too.
    words += ["--mem-fraction-static", 0.99, "--skip-server-warmup", "--sleep-on-idle"]
    # These three need no FlashInfer.
    words += ["--attention-backend", "triton", "--sampling-backend", "pytorch"]
    words += ["--grammar-backend", "none"]
    words += ["--speculative-algorithm", "EAGLE3", "--speculative-eagle-topk", 1]
    words += ["--speculative-draft-model-path", model / "drafter", "--speculative-num-steps", K]
    return [*words, "--speculative-num-draft-tokens", K + 1]


def cpu_settings():
    """The sources and packages that scripts/test-engines has put in this environment."""
    paths = (Path(sys.prefix, "sources", "sglang-1.0.1"), Path(sys.prefix, "extras"), Path.cwd())
    return {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "TRITON_INTERPRET": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0",
    }


class SglangServer(Server):
    """Starts at once, under `moeprof run` if `recorded`. `extra` are further words for SGLang."""

    def __init__(self, model, folder, *, cache_tokens, recorded=False, extra=()):
        self.folder, self.recorded, self.k, self.port = Path(folder), recorded, K, free_port()
        self.folder.mkdir(parents=True)
        self.on_cpu, self.pid = model.name.startswith("tiny"), None
        key = secrets.token_hex()  # which the route that `call` uses asks for
        self.headers = {"Authorization": f"Bearer {key}"}
        words = [sys.executable, "-m", "benchmarks.engine.sglang_launcher"]
        words += ["--admin-api-key", key]
        words += ["--host", "127.0.0.1", "--port", self.port, *_arguments(model, cache_tokens)]
        settings = SETTINGS | {
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.folder / 'store'}"
        }
        if self.on_cpu:
            words += ["--device", "cpu", "--dtype", "float32"]
            words += ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"]
            settings |= cpu_settings()
        else:
            words += ["--device", "cuda", "--dtype", "bfloat16"]
            words += ["--cuda-graph-bs-decode", *GRAPH_BATCHES]
            words += ["--cuda-graph-bs-prefill", *PREFILL_GRAPH_TOKENS]
        if recorded:
            run = ["run", "--output", self.folder / "trace", "--no-report", "--"]
            words = [sys.executable, "-m", "moeprof", *run, *words]
        else:
            settings |= {"SGLANG_PLUGINS": "none"}  # or it would import moeprof's entry point
        with (self.folder / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*words, *extra)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | settings,
                start_new_session=True,
            )

    def call(self, method, *arguments):
        """Run a method of `sglang_scheduler.Extension`."""
        path = self.folder / "answer.json"
        call = json.dumps([str(path), method, arguments])
        self.post("/set_internal_state", json={"server_args": {call: None}}, headers=self.headers)
        answer = json.loads(path.read_text())
        path.unlink()
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]

    def wait(self, limit_s):
        deadline_s = time.monotonic() + limit_s
        while self.process.poll() is None and time.monotonic() < deadline_s:
            with suppress(httpx.TransportError):
                # The port is open before the server answers, so a call would outlast the limit.
                httpx.get(f"http://127.0.0.1:{self.port}/model_info", timeout=2, trust_env=False)
                # SGLang does this itself, but with no warm-up it can ask before it is listening.
                self.post("/freeze_gc", headers=self.headers)
                self.pid = self.call("get_ready")
                return
            time.sleep(0.5)
        log = (self.folder / "log.txt").read_text(errors="replace")
        raise RuntimeError(f"{self.folder.name} didn't start. Its log ends:\n{log[-4000:]}")

    def play(self, requests, meanwhile=None):
        if self.on_cpu:
            requests = [
                (at_s, min(prompt, CPU_PROMPT_TOKENS), min(output, CPU_OUTPUT_TOKENS))
                for at_s, prompt, output in requests
            ]
        return super().play(requests, meanwhile)
