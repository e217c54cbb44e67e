"""Every private name that the adapters patch or read, against the source of each release."""

import ast
import functools
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import moeprof.engines

pytestmark = pytest.mark.engine

ADAPTERS = Path(moeprof.engines.__file__).parent
SOURCES = Path(sys.prefix, "sources")
VLLM = ("vllm-0.36.0/vllm", "vllm-0.35.0/vllm", "vllm-0.33.0/vllm")
SGLANG = ("sglang-1.0.1/sglang/srt", "sglang-0.5.23/sglang/srt")
DEEPEP = ("sgl-deep-ep-0.1.2.post1/deep_ep",)
MOE = "model_executor/layers/fused_moe"

# "file:Class" to its members. A method lists the parameters that the adapter takes by position.
VLLM_NAMES = {
    "v1/worker/worker_base.py:WorkerBase": "__init__() vllm_config rank device model_runner",
    "v1/worker/gpu_worker.py:Worker": (
        "load_model() get_model() compile_or_warm_up_model() execute_model(scheduler_output) "
        "sample_tokens() execute_dummy_batch() shutdown()"
    ),
    "v1/worker/gpu/model_runner.py:GPUModelRunner": (
        "sample() speculator adaptive_verification execute_model_state"
    ),
    "v1/worker/gpu/model_runner.py:ExecuteModelState": "input_batch",
    "v1/worker/gpu/input_batch.py:InputBatch": "num_draft_tokens num_reqs",
    "v1/worker/gpu/spec_decode/speculator.py:BaseSpeculator": "propose() capture()",
    "v1/worker/gpu/async_utils.py:AsyncOutput": "get_output()",
    "model_executor/models/qwen3_moe.py:Qwen3MoeForCausalLM": "compute_logits()",
    "model_executor/layers/attention/attention.py:Attention": "impl",
    "model_executor/layers/attention/mla_attention.py:MLAAttention": "impl forward_impl()",
    "v1/attention/backend.py:AttentionImpl": "forward()",
    "v1/outputs.py:ModelRunnerOutput": "sampled_token_ids",
    "v1/core/sched/output.py:SchedulerOutput": (
        "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens "
        "scheduled_spec_decode_tokens num_spec_tokens_to_schedule preempted_req_ids"
    ),
    "v1/core/sched/output.py:CachedRequestData": "req_ids num_computed_tokens num_output_tokens",
    "v1/core/sched/output.py:NewRequestData": "req_id num_computed_tokens",
    "v1/core/sched/scheduler.py:Scheduler": (
        "add_request() dynamic_sd_lookup num_spec_tokens scheduler_config parallel_config "
        "__init__() schedule() _free_request(request) requests"
    ),
    "v1/request.py:Request": "request_id arrival_time num_prompt_tokens num_output_tokens status",
    "v1/core/sched/interface.py:SchedulerInterface": "has_unfinished_requests()",
    "envs.py:": "compile_factors()",
    "config/vllm.py:VllmConfig": "instance_id",
    "config/model.py:ModelConfig": "model is_moe",
    "config/compilation.py:CompilationConfig": "mode",
    "config/speculative.py:SpeculativeConfig": "method num_speculative_tokens",
    "config/parallel.py:ParallelConfig": (
        "tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size nnodes "
        "data_parallel_size data_parallel_size_local data_parallel_index data_parallel_rank "
        "world_size_across_dp distributed_executor_backend use_ubatching"
    ),
    "distributed/parallel_state.py:": "get_ep_group() get_tp_group()",
    "v1/worker/ubatching.py:UBatchContext": (
        "_restore_context() _cpu_yield() __exit__() compute_stream"
    ),
    f"{MOE}/runner/shared_experts.py:SharedExperts": "_layer",
    "distributed/parallel_state.py:GroupCoordinator": (
        "_all_reduce_out_place(input_) _all_gather_out_place(input_) all_gatherv(input_) "
        "_reduce_scatter_out_place(input_) reduce_scatterv(input_) world_size cpu_group"
    ),
    f"{MOE}/runner/moe_runner.py:MoERunner": (
        "_forward_impl() _maybe_dispatch() _maybe_combine() do_naive_dispatch_combine router "
        "routed_experts moe_config is_monolithic expert_placement_strategy shared_experts"
    ),
    f"{MOE}/router/fused_moe_router.py:FusedMoERouter": "select_experts()",
    f"{MOE}/routed_experts.py:RoutedExperts": "quant_method",
    f"{MOE}/fused_moe_method_base.py:FusedMoEMethodBase": "moe_kernel",
    f"{MOE}/config.py:FusedMoEConfig": (
        "num_experts num_local_experts experts_per_token ep_size ep_rank dp_size"
    ),
    f"{MOE}/modular_kernel.py:FusedMoEKernel": "impl prepare_finalize is_monolithic",
    f"{MOE}/modular_kernel.py:FusedMoEKernelModularImpl": "_prepare() _finalize()",
    f"{MOE}/modular_kernel.py:FusedMoEPrepareAndFinalizeMonolithic": "prepare() finalize()",
    f"{MOE}/prepare_finalize/no_dp_ep.py:": (
        "MoEPrepareAndFinalizeNoDPEPModular MoEPrepareAndFinalizeNoDPEPMonolithic"
    ),
    f"{MOE}/prepare_finalize/naive_dp_ep.py:": "MoEPrepareAndFinalizeNaiveDPEPModular",
    f"{MOE}/prepare_finalize/batched.py:": "BatchedPrepareAndFinalize",
}
VLLM_0_35_NAMES = {
    f"{MOE}/modular_kernel.py:FusedMoEPrepareAndFinalizeMonolithic": "prepare_routed()",
    f"{MOE}/routed_experts.py:RoutedExperts": "supports_precomputed_routing",
}
VLLM_V1_RUNNER_NAMES = {
    "v1/worker/gpu_model_runner.py:GPUModelRunner": (
        "_sample() propose_draft_token_ids() execute_model_state"
    ),
    "v1/worker/gpu_model_runner.py:ExecuteModelState": "scheduler_output",
    "v1/worker/gpu_model_runner.py:AsyncGPUModelRunnerOutput": "get_output()",
}
SGLANG_NAMES = {
    "managers/scheduler.py:Scheduler": (
        "init_all_cuda_graphs() run_event_loop() run_batch() process_batch_result(batch,result) "
        "on_idle() tp_worker draft_worker spec_algorithm server_args nccl_port "
        "_add_request_to_queue(req)"
    ),
    "entrypoints/engine.py:Engine": "shutdown()",
    "managers/tp_worker.py:TpModelWorker": (
        "forward_batch_generation(batch,forward_batch,pp_proxy_tensors,is_verify) model_runner"
    ),
    "managers/schedule_batch.py:ScheduleBatch": (
        "forward_mode is_extend_in_batch reqs decoding_reqs extend_num_tokens"
    ),
    "observability/req_time_stats.py:SchedulerReqTimeStats": (
        "scheduler_recv_time forward_entry_time set_forward_entry_time() "
        "set_prefill_finished_time() set_completion_time()"
    ),
    "observability/req_time_stats.py:ReqTimeStatsBase": "new_from_obj()",
    "observability/req_time_stats.py:APIServerReqTimeStats": (
        "created_time set_created_time() __getstate__()"
    ),
    "observability/req_time_stats.py:DPControllerReqTimeStats": "__getstate__()",
    "managers/utils.py:GenerationBatchResult": (
        "num_correct_drafts_per_req_cpu speculative_num_draft_tokens"
    ),
    "model_executor/model_runner.py:ModelRunner": "sample() model device",
    "speculative/spec_info.py:SpeculativeAlgorithm": "is_none() supports_ragged_verify()",
    "speculative/base_spec_worker.py:BaseSpecWorker": "draft_worker",
    "speculative/eagle_worker_v2.py:EAGLEWorkerV2": (
        "forward_batch_generation(batch) speculative_num_draft_tokens"
    ),
    **dict.fromkeys(
        (
            "speculative/eagle_worker_v2.py:EagleDraftWorker",
            "speculative/multi_layer_eagle_worker_v2.py:MultiLayerEagleDraftWorker",
            "speculative/frozen_kv_mtp_worker_v2.py:FrozenKVMTPDraftWorker",
        ),
        "draft() _draft_extend_for_decode() _draft_extend_for_prefill()",
    ),
    "speculative/ngram_worker.py:NGRAMWorker": (
        "forward_batch_generation(batch) _prepare_for_speculative_decoding() "
        "_update_ngram_corpus() speculative_num_draft_tokens"
    ),
    "speculative/dflash_worker_v2.py:DFlashWorkerV2": (
        "forward_batch_generation(batch) speculative_num_draft_tokens"
    ),
    "runtime_context.py:": "get_parallel()",
    "distributed/parallel_state.py:GroupCoordinator": (
        "all_reduce(input_) all_gather(input_) all_gatherv(input_) reduce_scatterv(input_) "
        "all_gather_into_tensor(output,input) reduce_scatter_tensor(output,input) "
        "all_to_all_single(output,input) _all_reduce_out_place(input_) "
        "_all_reduce_in_place(input_) world_size cpu_group"
    ),
    "models/qwen3_moe.py:Qwen3MoeSparseMoeBlock": "experts gate topk",
    "models/deepseek_v2.py:DeepseekV2MoE": "experts gate topk",
    "layers/moe/fused_moe_triton/layer.py:FusedMoE": (
        "run_moe_core() dispatcher quant_method top_k num_local_experts num_fused_shared_experts "
        "moe_ep_size moe_ep_rank"
    ),
    "models/deepseek_v2.py:DeepseekV2AttentionMLA": "op_prepare() op_core()",
    "models/qwen3_moe.py:Qwen3MoeAttention": "op_prepare() op_core()",
    "layers/moe/utils.py:": "is_tbo_enabled()",
    "layers/moe/moe_runner/flashinfer_trtllm.py:": "finalize_flashinfer_trtllm_deferred_output()",
    "layers/moe/topk.py:": "BypassedTopKOutput",
    "layers/moe/topk.py:StandardTopKOutput": "topk_ids",
    "layers/moe/token_dispatcher/standard.py:StandardDispatcher": "dispatch() combine()",
    **dict.fromkeys(
        (
            "layers/moe/token_dispatcher/deepep.py:DeepEPDispatcher",
            "batch_overlap/two_batch_overlap.py:MaybeTboDeepEPDispatcher",
        ),
        "dispatch() dispatch_a() dispatch_b() combine() combine_a() combine_b()",
    ),
}
SGLANG_REQUEST = "origin_input_ids output_ids output_ids_through_stop time_stats"
SGLANG_1_NAMES = {
    "managers/req.py:Req": SGLANG_REQUEST,
    "model_executor/runner_backend/full_cuda_graph_backend.py:": "_upload_cuda_graph()",
}
DEEPEP_NAMES = {
    "buffers/legacy.py:Buffer": (
        "dispatch() combine() low_latency_dispatch() low_latency_combine() group"
    ),
    "buffers/elastic.py:ElasticBuffer": "dispatch() combine() group",
    "utils/event.py:EventOverlap": "current_stream_wait()",
}
TABLES = [
    (VLLM, VLLM_NAMES),
    (VLLM[:2], VLLM_0_35_NAMES),
    (VLLM[2:], VLLM_V1_RUNNER_NAMES),
    (SGLANG, SGLANG_NAMES),
    (SGLANG[:1], SGLANG_1_NAMES),
    (SGLANG[1:], {"managers/schedule_batch.py:Req": SGLANG_REQUEST}),
    (DEEPEP, DEEPEP_NAMES),
]


@functools.cache
def parse(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def members(scope):
    """The names that a class or module defines. A function maps to its positional parameters."""
    found = {}
    for node in ast.walk(scope):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and ast.unparse(node.value) == "self":
            found[node.attr] = None
    for node in scope.body:
        if isinstance(node, ast.FunctionDef) and "property" not in map(
            ast.unparse, node.decorator_list
        ):
            found[node.name] = [arg.arg for arg in node.args.args if arg.arg != "self"]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.setdefault(node.name, None)
        elif isinstance(node, ast.AnnAssign):
            found.setdefault(node.target.id, None)
    return found


def class_members(module, name):
    """With those of its base classes in the same file."""
    classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
    found = {}
    for base in map(ast.unparse, reversed(classes[name].bases)):
        found |= class_members(module, base) if base in classes else {}
    return found | members(classes[name])


@pytest.mark.parametrize(
    ("release", "place", "wanted"),
    [
        pytest.param(release, place, wanted, id=f"{release.partition('/')[0]}/{place}")
        for releases, table in TABLES
        for release in releases
        for place, wanted in table.items()
    ],
)
def test_the_release_has_each_name_and_signature(release, place, wanted):
    file, _, owner = place.partition(":")
    module = parse(SOURCES / release / file)
    found = class_members(module, owner) if owner else members(module)
    for member in wanted.split():
        name, is_method, rest = member.partition("(")
        assert name in found
        if is_method:
            leading = [word for word in rest.removesuffix(")").split(",") if word]
            assert found[name][: len(leading)] == leading


@pytest.mark.parametrize(
    ("files", "tables"),
    [
        ("vllm/*.py", [VLLM_NAMES, VLLM_0_35_NAMES, VLLM_V1_RUNNER_NAMES]),
        ("sglang/*.py", [SGLANG_NAMES, SGLANG_1_NAMES]),
        ("../record/hooks/deepep.py", [DEEPEP_NAMES]),
    ],
    ids=["vllm", "sglang", "deepep"],
)
def test_the_tables_hold_every_method_that_an_adapter_patches(files, tables):
    patched = {
        ast.literal_eval(node.args[1])
        for path in ADAPTERS.glob(files)
        for node in ast.walk(parse(path))
        if isinstance(node, ast.Call)
        and getattr(node.func, "attr", None) in ("around", "replace", "span", "visit", "collective")
        and len(node.args) > 1
        and isinstance(node.args[1], ast.Constant)
    }
    words = " ".join(names for table in tables for names in table.values()).split()
    assert patched
    assert patched <= {word.partition("(")[0] for word in words if "(" in word}


@pytest.mark.parametrize("release", [*VLLM, *SGLANG])
def test_the_release_loads_plugins_from_our_entry_point_group(release):
    group = "vllm.general_plugins" if release in VLLM else "sglang.srt.plugins"
    constants = ast.walk(parse(SOURCES / release / "plugins/__init__.py"))
    assert group in [node.value for node in constants if isinstance(node, ast.Constant)]
    (ours,) = entry_points(group=group, name="moeprof")
    assert ours.load().__name__ == release.partition("-")[0]


@pytest.mark.parametrize("release", [*VLLM, *SGLANG])
def test_every_use_of_a_graphs_raw_handle_is_known(release):
    """A graph loses its twin by it, so a new use may leave a whole engine with no phases."""
    taking = re.compile(r"\.raw_cuda_graph(_exec)?\(")
    files = list((SOURCES / release).rglob("*.py"))
    users = {path.stem for path in files if taking.search(path.read_text(encoding="utf-8"))}
    only_with_an_option = {"cuda_graph_dedup_mixin", "hicache_graph_events"}
    uploads = {"full_cuda_graph_backend"} if release == SGLANG[0] else set()
    assert files
    assert users - only_with_an_option == uploads


@pytest.mark.parametrize("release", VLLM)
def test_ray_gives_each_replica_the_suffix_that_is_taken_off(release):
    source = (SOURCES / release / "v1/engine/utils.py").read_text(encoding="utf-8")
    assert re.findall(r"\.instance_id = (.*)", source) == [
        'f"{dp_vllm_config.instance_id}_dp{dp_rank}"'
    ]


def test_the_v1_runner_trims_drafts_for_ngram_gpu():
    config = ast.unparse(parse(SOURCES / VLLM[2] / "config/speculative.py"))
    assert re.search(r"def use_ngram_gpu.*\s+return self.method == 'ngram_gpu'", config)
    runner = ast.unparse(parse(SOURCES / VLLM[2] / "v1/worker/gpu_model_runner.py"))
    guards = re.findall(r"(\w+)\(\):\n(?:.*\n){2} *update_scheduler_for_invalid_drafts\(", runner)
    assert guards == ["use_ngram_gpu"]


@pytest.mark.parametrize("release", SGLANG)
def test_sglang_has_the_compact_mode_of_verifying(release):
    source = ast.unparse(parse(SOURCES / release / "speculative/ragged_verify.py"))
    assert "envs.SGLANG_RAGGED_VERIFY_MODE.get()" in source
    assert "COMPACT = 'compact'" in source


@pytest.mark.parametrize("release", SGLANG)
def test_sglangs_parallel_context_has_the_fields_that_are_read(release):
    tree = parse(SOURCES / release / "arg_groups/fields/parallel.py")
    declared = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    read = {
        node.attr
        for path in ADAPTERS.glob("sglang/*.py")
        for node in ast.walk(parse(path))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "parallel"
    }
    assert {"tp_rank"} < read <= declared


@pytest.mark.parametrize("release", [*VLLM, *SGLANG])
def test_the_fused_all_reduce_is_looked_up_on_flashinfers_module_at_each_call(release):
    vllm, sglang = "compilation/passes/fusion/allreduce_rms_fusion", "layers/flashinfer_comm_fusion"
    source = ast.unparse(parse(SOURCES / release / f"{vllm if release in VLLM else sglang}.py"))
    assert "import flashinfer.comm as" in source
    assert "flashinfer_comm.allreduce_fusion(" in source
