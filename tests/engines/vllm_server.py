"""A real vLLM on the CPU, serving a tiny model. `python -m` of this module makes the model."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from json import dumps
from pathlib import Path

import httpx

# Without VLLM_HOST_IP, vLLM looks for its own address by opening a socket towards a public one.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_LOG_STATS_INTERVAL": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or each process compiles vLLM anew, which doubles its start
}
START_LIMIT_S = 900
STOP_LIMIT_S = 180


def make_tiny_moe(folder, family="Qwen3Moe", noise=0.0, **sizes):
    """A random MoE of 2 layers and 8 experts, top 2, with a token for each byte.

    With `noise`, it is a drafter that often agrees with the model that has none.
    """
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        moe_intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=8,
        num_experts_per_tok=2,
        max_position_embeddings=2048,
        **sizes,
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.lm_head.weight.data += noise * torch.randn_like(model.lm_head.weight)
    return save_with_byte_tokens(model, folder)


def save_with_byte_tokens(model, folder):
    model.bfloat16().save_pretrained(folder)
    return save_byte_tokenizer(folder)


def save_byte_tokenizer(folder):
    import tokenizers
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {char: index for index, char in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return Path(folder)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ngram(k):
    return {
        "method": "ngram",
        "num_speculative_tokens": k,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    }


def serve_command(model, port, k, max_model_len=1024):
    """`vllm serve` with n-gram speculation of `k` tokens, or with none if `k` is 0."""
    command = [Path(sys.executable).with_name("vllm"), "serve", model]
    command += ["--host", "127.0.0.1", "--port", port, "--dtype", "bfloat16", "--enforce-eager"]
    command += ["--max-model-len", max_model_len, "--max-num-seqs", 8]
    if k:
        command += ["--speculative-config", dumps(ngram(k))]
    return [str(word) for word in command]


@contextmanager
def serving(command, port, log_path):
    """Runs `command` until the block ends, from the moment that it answers on `port`."""
    with open(log_path, "w") as log:
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | ENVIRONMENT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_LIMIT_S
        while not _healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"The server didn't start:\n{Path(log_path).read_text()[-4000:]}"
                )
            time.sleep(0.5)
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_LIMIT_S)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


if __name__ == "__main__":
    make_tiny_moe(sys.argv[1])
