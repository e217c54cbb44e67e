"""vLLM and SGLang on a GPU, with their own CUDA graphs. Each test needs its engine installed."""

from importlib.util import find_spec

import pytest

import moeprof
from tests.engines.offline import run_alone, run_script
from tests.engines.programs.gpu_engine import REQUESTS
from tests.engines.vllm_server import ngram, save_with_byte_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

K, LAYERS, TOP_K = 3, 6, 4
STORE = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"
IN_THE_LAYERS = ("attention", "router", "experts")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """An MoE of 2 GB, and a dense drafter that shares its embeddings and so is often right."""
    import torch
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 2048, "intermediate_size": 2048, "head_dim": 128}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 2048}
    experts = {"num_experts": 32, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 768}
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad():
        config = transformers.Qwen3MoeConfig(num_hidden_layers=LAYERS, **sizes, **experts)
        target = transformers.Qwen3MoeForCausalLM(config)
        config = transformers.Qwen3Config(num_hidden_layers=1, **sizes)
        drafter = transformers.Qwen3ForCausalLM(config)
        drafter.model.embed_tokens.weight.copy_(target.model.embed_tokens.weight.normal_(std=10))
        drafter.lm_head.weight.copy_(target.lm_head.weight)
    folder = tmp_path_factory.mktemp("models")
    named = {"target": target, "drafter": drafter}
    paths = [
        str(save_with_byte_tokens(model.bfloat16().cpu(), folder / name))
        for name, model in named.items()
    ]
    torch.cuda.empty_cache()
    return paths


def vllm_with_a_draft_model(drafter):
    speculation = {"method": "draft_model", "model": drafter, "num_speculative_tokens": K}
    return {"engine": "vllm", "speculative_config": speculation}, {"VLLM_USE_V2_MODEL_RUNNER": "1"}


def vllm_in_piecewise_graphs(drafter):
    options = {"engine": "vllm", "speculative_config": ngram(K)}
    options["compilation_config"] = {"cudagraph_mode": "PIECEWISE"}
    return options, {"VLLM_USE_V2_MODEL_RUNNER": "0"}


def vllm_in_breakable_graphs(drafter):
    options, environment = vllm_in_piecewise_graphs(drafter)
    return options, environment | {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}


def sglang_with_a_draft_model(drafter):
    options = {
        "engine": "sglang",
        # These three need no FlashInfer.
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": drafter,
        "speculative_num_steps": K,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": K + 1,
    }
    # Its Rust cache misreads the tensors of a torch other than the one that it was built for.
    cache = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
    return options, {"SGLANG_HOST_IP": "127.0.0.1", **cache}


IN_PIECES = (vllm_in_piecewise_graphs, vllm_in_breakable_graphs)


def phases_ms(profile):
    """In the cell of the largest k."""
    cell = max(profile.report().cells, key=lambda cell: cell.k or 0)
    print(cell.k, cell.step_ms, cell.phases_ms)
    return {phase: cell.phases_ms[phase] for phase in IN_THE_LAYERS}


@pytest.mark.parametrize("setup", [vllm_with_a_draft_model, *IN_PIECES, sglang_with_a_draft_model])
def test_an_engine_serves_the_same_tokens_and_its_graphs_are_split(models, tmp_path, setup):
    target, drafter = models
    options, environment = setup(drafter)
    if not find_spec(options["engine"]):
        pytest.skip(f"needs {options['engine']}")
    # vLLM compiles with moeprof attached, and must then load the result without it.
    environment |= {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "NCCL_SOCKET_IFNAME": "lo"}
    # So that neither library need be installed.
    environment |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
    environment[STORE] = f"file://{tmp_path / 'store'}"
    options["profile_into"] = str(tmp_path / "cupti")
    run = run_script("gpu_engine.py", target, options, environment, tmp_path, sample_every=4)
    environment[STORE] += "-alone"
    options["profile"] = True
    alone = run_alone("gpu_engine.py", target, options, environment, tmp_path / "alone")

    assert "Compiling a graph" not in (tmp_path / "alone" / "log.txt").read_text()
    assert run.theirs["tokens"] == alone["tokens"]
    # Scheduling ahead can run steps after a request's last, which the engine doesn't count.
    extra = sum(step.k > 0 for step in run.decode) - run.theirs["verified"]
    assert 0 <= extra <= 2 * len(REQUESTS)
    accepted = sum(step.accepted or 0 for step in run.decode)
    assert 0 < run.theirs["accepted"] <= accepted <= run.theirs["accepted"] + extra * K

    split = [step for step in run.decode if step.phases_ms and step.k == K]
    assert len(split) > 10
    for step in split:
        assert all(step.phases_ms[name] > 0 for name in (*IN_THE_LAYERS, "draft", "sample"))
        assert [count.tokens for count in step.experts] == [TOP_K * (K + 1)] * LAYERS
    (cupti,) = (tmp_path / "cupti").glob("**/*.json.gz")
    found_ms, expected_ms = phases_ms(run.profile), phases_ms(moeprof.load(cupti))
    findings = [finding.kind for finding in run.profile.report().findings]
    if setup in IN_PIECES and "host_bound" in findings:  # attention's core is eager code
        assert found_ms.pop("attention") > expected_ms.pop("attention")
    # CUPTI leaves out the gaps between kernels, which stamps can't.
    assert found_ms == pytest.approx(expected_ms, abs=0.05 * sum(expected_ms.values()), rel=0.15)
