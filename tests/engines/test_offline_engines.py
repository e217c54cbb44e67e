"""vLLM's V2 runner, vLLM on two ranks, and SGLang: each really runs, in a script, on the CPU."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from moeprof.core.phases import DECODE, PHASE_INDEX
from tests.engines.offline import run_script
from tests.engines.programs.sglang_offline import TOKENISING_S
from tests.engines.vllm_server import make_tiny_moe, ngram
from tests.record.helpers import table_rows

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1800)]

K = 2
INTERPRETER = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(sys.prefix, "extras"))}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A target with a shared expert, and a drafter that is right some of the time."""
    folder, sizes = tmp_path_factory.mktemp("models"), {"shared_expert_intermediate_size": 128}
    target = make_tiny_moe(folder / "target", "Qwen2Moe", **sizes)
    return str(target), str(make_tiny_moe(folder / "drafter", "Qwen2Moe", noise=0.004, **sizes))


def assert_split_into(phases, run):
    for step in run.decode:
        assert {name for name, ms in step.phases_ms.items() if ms > 0} - {"idle"} == {*phases}
        assert [count.tokens for count in step.experts] == [2 * (step.k + 1)] * 2


def assert_outputs_are_timed(run):
    steps = min(run.profile.tracks, key=lambda track: track.rank).steps
    outputs_ms = steps.start_ms + steps.step_ms + steps.output_delay_ms
    assert (outputs_ms > steps.start_ms).all()
    assert (np.diff(outputs_ms) > 0).all()


def assert_routing_and_sizes(run, weight_bytes, ranks=1):
    track = min(run.profile.tracks, key=lambda track: track.rank)
    loads, steps, setup = track.expert_loads, track.steps, track.setup
    of_row = steps.take(np.searchsorted(steps.seq, loads.seq))
    decode = of_row.kind == DECODE
    assert (decode.sum(), len(loads)) == (2 * len(run.decode), 2 * len(steps))
    assert (loads.tokens.sum(axis=1) == 2 * (of_row.k + 1))[decode].all()
    assert (loads.experts_ms > 0).all()
    by_position = loads.distinct_by_position[decode]
    assert (np.nanmax(by_position, axis=1) == loads.distinct[decode]).all()
    last_kept = of_row.accept_len[decode].astype(int)[:, None] - 1
    assert (np.take_along_axis(by_position, last_kept, 1)[:, 0] == loads.kept_experts[decode]).all()
    assert (setup.num_layers, setup.dense_layers, setup.graph_tokens) == (2, 0, ())
    assert setup.router_bytes == 2 * 8 * 128 * weight_bytes
    assert setup.head_bytes == 256 * 128 * weight_bytes // ranks
    assert min(setup.attention_bytes, setup.dense_bytes) > 0
    assert setup.kv_bytes_per_token == 2 * 2 * 128 * weight_bytes // ranks
    assert min(setup.max_requests, setup.max_batched_tokens) > 0
    return setup


def assert_ranks_make_the_same_calls(run, size_bytes):
    first, second = sorted(run.profile.tracks, key=lambda track: track.rank)
    assert (first.rank, second.rank, first.run) == (0, 1, second.run)
    assert (first.setup.world_size, first.setup.tensor_parallel) == (2, 2)
    assert np.array_equal(first.steps.k, second.steps.k)
    assert np.array_equal(first.collectives.seq, second.collectives.seq)
    step = next(step for step in run.decode if step.k == K)
    calls = first.collectives
    in_step = (calls.seq == step.seq) & (calls.phase == PHASE_INDEX["collective"])
    # The embedding, attention and experts in each of two layers, and half of the 256 logits.
    assert list(calls.size_bytes[in_step]) == [size_bytes * (K + 1)] * 6


def test_vllms_v2_runner_with_a_draft_model_and_asynchronous_scheduling(models, tmp_path):
    speculation = {"method": "draft_model", "model": models[1], "num_speculative_tokens": K}
    options = {"speculative_config": speculation, "async_scheduling": True}
    v2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
    run = run_script("vllm_offline.py", models[0], options, INTERPRETER | v2, tmp_path)
    assert "Using V2 Model Runner" in (tmp_path / "log.txt").read_text()
    # Scheduling ahead can run one step after a request's last, which vLLM doesn't count.
    extra = len(run.decode) - run.theirs["vllm:spec_decode_num_drafts"]
    assert 0 <= extra <= 2
    accepted = sum(step.accepted for step in run.decode)
    theirs = run.theirs["vllm:spec_decode_num_accepted_tokens"]
    assert 0 < theirs <= accepted <= theirs + extra * K
    assert {(step.k, step.configured_k, step.batch) for step in run.decode} == {(K, K, 1)}
    assert_split_into(["draft", "attention", "router", "experts", "other", "sample"], run)
    assert_outputs_are_timed(run)
    setup = assert_routing_and_sizes(run, weight_bytes=2)
    assert (
        json.loads(setup.drafter_settings).items()
        >= (speculation | {"model": ".../drafter"}).items()
    )
    assert setup.drafter_bytes > setup.attention_bytes + setup.dense_bytes + setup.head_bytes


def test_vllm_on_two_ranks(models, tmp_path):
    options = {"speculative_config": ngram(K), "tensor_parallel_size": 2}
    run = run_script("vllm_offline.py", models[0], options, {}, tmp_path)
    accepted = sum(step.accepted for step in run.decode)
    assert accepted == run.theirs["vllm:spec_decode_num_accepted_tokens"] > 0
    assert_split_into(
        ["draft", "attention", "router", "experts", "collective", "other", "sample"], run
    )
    assert_ranks_make_the_same_calls(run, size_bytes=128 * 2)
    assert_outputs_are_timed(run)
    setup = assert_routing_and_sizes(run, weight_bytes=2, ranks=2)
    assert (json.loads(setup.drafter_settings), setup.drafter_bytes) == (ngram(K), None)
    assert run.profile.report().to_dict()["steps"]["decode"] == len(run.decode)


def test_sglang_on_two_ranks_with_a_draft_model(models, tmp_path):
    options = {
        "tp_size": 2,
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": models[1],
        "speculative_num_steps": K,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": K + 1,
    }
    source = Path(sys.prefix, "sources", "sglang-1.0.1")
    environment = INTERPRETER | {
        "PYTHONPATH": f"{source}{os.pathsep}{INTERPRETER['PYTHONPATH']}",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path / 'store'}",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    }
    run = run_script("sglang_offline.py", models[0], options, environment, tmp_path)
    assert len(run.decode) == sum(answer["spec_verify_ct"] for answer in run.theirs)
    accepted = sum(step.accepted for step in run.decode)
    assert accepted == sum(answer["spec_num_correct_drafts"] for answer in run.theirs) > 0
    assert {(step.k, step.configured_k, step.batch) for step in run.decode} == {(K, K, 1)}
    assert_split_into(
        ["draft", "attention", "router", "experts", "collective", "other", "sample"], run
    )
    assert_ranks_make_the_same_calls(run, size_bytes=128 * 4)
    assert_outputs_are_timed(run)
    setup = assert_routing_and_sizes(run, weight_bytes=4, ranks=2)
    settings = json.loads(setup.drafter_settings)
    assert (settings["speculative_draft_model_path"], setup.drafter_bytes > 0) == (
        ".../drafter",
        True,
    )
    assert (
        settings["speculative_num_steps"] == run.profile.tracks[0].draft_passes.passes_ms.shape[1]
    )
    first, second = (table_rows(path, "requests") for path in sorted(tmp_path.rglob("trace.rank*")))
    theirs = [(answer["prompt_tokens"], answer["completion_tokens"]) for answer in run.theirs]
    assert ([(row["prompt_tokens"], row["output_tokens"]) for row in first], second) == (theirs, [])
    assert all(row["queue_us"] < row["first_token_us"] < row["end_us"] for row in first)
    for row, answer in zip(first, run.theirs, strict=True):
        assert row["queue_us"] > 1e6 * TOKENISING_S
        assert row["end_us"] / 1e6 == pytest.approx(answer["e2e_latency"], abs=TOKENISING_S / 2)
    setup = run.profile.tracks[0].setup
    assert (setup.engine, setup.engine_version, setup.drafter) == ("sglang", "1.0.1", "standalone")
    assert (setup.num_experts, setup.top_k, setup.moe_layers) == (8, 2, 2)
