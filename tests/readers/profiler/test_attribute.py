from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeprof.core.errors import InputError
from moeprof.core.kernels import Rules, attribute, load_rules
from moeprof.core.kernels.rules import ROLES, UNKNOWN
from moeprof.core.phases import PHASES
from tests.readers.profiler.helpers import ARGMAX, DENSE_LAYER, EXPERTS, MOE_LAYER, forward

#: With these rules a kernel's name is its role.
BY_ROLE = Rules((role, role) for role in sorted(ROLES, key=len, reverse=True))
ATTENTION = "norm:other gemm:attention attention gemm:attention norm:other"
HEAD = "norm:other gemm:other"

# Each word is role:expected phase, or a role that is its own phase.
SHAPES = {
    "one GEMM, three phases": f"{ATTENTION} gemm:router gemm_tail:router router experts {HEAD}",
    "dense layers": f"{ATTENTION} gemm:other activation:other gemm:other " * 2 + HEAD,
    "an MLP with its activation fused in": f"{ATTENTION} gemm:other gemm:other " * 2 + HEAD,
    "norms of q and k": "gather:other norm:other gemm:attention norm:attention gemm:attention "
    "norm:attention gemm:attention attention gemm:attention norm:other gemm:router router experts",
    "attention as plain GEMMs": "norm:other gemm:attention gemm:attention softmax:attention "
    "gemm:attention gemm:attention norm:other gemm:router softmax:router top_k:router experts",
    "experts as plain GEMMs": f"{ATTENTION} gemm:router top_k:router sum:router gather:experts "
    f"gemm:experts activation:experts gemm:experts sum:experts elementwise:other {HEAD} "
    "softmax:sample top_k:sample",
    "shared experts before the gate": f"{ATTENTION} gemm:other activation:other gemm:other "
    "gemm:router router experts",
    "shared experts after the gate": f"{ATTENTION} gemm:router gemm:other activation:other "
    "gemm:other router experts",
    "shared experts last": f"{ATTENTION} gemm:router router experts sum:experts gemm:other "
    f"activation:other gemm:other elementwise:other gemm:other {HEAD}",
    "norms fused into all-reduces": "gemm:attention attention gemm:attention all_reduce:collective "
    "gemm:router router experts all_reduce:collective gemm:attention attention",
    "GEMMs amid the experts' kernels": "router experts gemm:experts activation:experts "
    "gemm:experts experts",
    "the experts' input padded early": f"{ATTENTION} gemm:router copy:experts quantise:experts "
    "router experts",
    "DeepEP": f"{ATTENTION} gemm:router router quantise:dispatch dispatch experts "
    f"activation:experts experts combine {HEAD}",
    "shared experts while tokens travel": f"{ATTENTION} gemm:router router gemm:other "
    "activation:other gemm:other dispatch experts combine gemm:other activation:other gemm:other "
    "combine",
    "plain GEMMs between dispatch and combine": "router dispatch gemm:experts activation:experts "
    "gemm:experts combine",
    "shared experts on a second stream": f"{ATTENTION} gemm:router gemm:other router "
    "activation:other experts quantise:other gemm:other experts activation:experts experts",
    "shared experts amid a fused gate and router": f"{ATTENTION} router gemm:other router "
    "activation:other router gemm:other experts",
    "plain all-to-alls": f"{ATTENTION} gemm:router router collective:dispatch experts "
    f"collective:combine {HEAD} collective",
    "sparse attention's top-k": "norm:other gemm:attention attention_setup:attention "
    "norm:attention gemm:attention top_k:attention attention gemm:attention",
    "a piecewise fragment": "gemm:attention norm:other gemm:router router experts norm:other "
    "gemm:attention elementwise:attention",
    "the first fragment": "embedding_norm:other gemm:attention norm:attention "
    "elementwise:attention",
    "the first fragment of several ranks": "gather:other all_reduce:collective norm:other "
    "gemm:attention elementwise:attention",
    "a fragment of a dense layer": "gemm:attention norm:other gemm:other activation:other "
    "gemm:other norm:other gemm:attention norm:attention",
    "the last fragment of a dense model": "gemm:attention norm:other gemm:other activation:other "
    "gemm:other norm:other",
    "an output head alone": "gather:None norm:None gemm:None copy:None",
    "the last dense fragment with the head": "gemm:None norm:None gemm:None activation:None "
    "gemm:None norm:None gemm:None",
    "an MLP alone": "gemm:None activation:None gemm:None norm:None",
    "the last fragment": "gemm:attention norm:other gemm:router router experts norm:other",
    "unknown kernels": f"mystery:None {ATTENTION} gemm:router router mystery:experts experts "
    "mystery:None norm:other",
    "attention that no rule knows": "gather:other norm:other gemm:None mystery:None gemm:None "
    "norm:other gemm:router router experts",
    "no model": "gemm:None elementwise:None all_reduce:collective copy:None",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_order_within_a_layer_gives_the_phase(shape):
    words = [word.split(":") for word in SHAPES[shape].split()]
    phases = attribute([word[0] for word in words], BY_ROLE).phases
    assert list(map(str, phases)) == [word[-1] for word in words]


def test_the_first_piece_of_a_compiled_vllm_opens_attention():
    """As vLLM 0.33 ran Qwen3-MoE on an H200."""
    names = ["triton_red_fused__to_copy_embedding_rms_norm_0", "nvjet_sm90_tst_64x8_64x16_4x1_v_bz"]
    names += ["triton_red_fused_1", "triton_poi_fused_2"]
    assert attribute(names).phases == ["other", *["attention"] * 3]


def test_layers_run_from_one_attention_to_the_next_and_leave_out_the_head():
    layers = attribute(forward(3)).layers
    runs = [(layer, len(list(run))) for layer, run in groupby(layers)]
    assert runs == [(None, 2), (0, 8), (1, 8), (2, 7), (None, 2)]


@pytest.mark.parametrize("drafter", [forward(1, MOE_LAYER), forward(4, DENSE_LAYER)])
def test_smaller_passes_beside_the_target_are_the_drafter(drafter):
    target, draft = [*forward(4), ARGMAX], [*drafter, ARGMAX]
    found = attribute(target + draft * 2 + target)
    alone = attribute(target).phases
    assert found.phases == alone + ["draft"] * 2 * len(draft) + alone
    assert found.pass_starts == [0, len(target) + 2 * len(draft)]


def test_a_small_pass_that_does_not_sample_is_the_drafters_between_two_others():
    target, draft = [*forward(4), ARGMAX], forward(1)
    phases = attribute(target + draft + target).phases
    assert phases == attribute(target).phases + ["draft"] * len(draft) + attribute(target).phases


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("_fused_rms_mxfp4_quant_kernel", "norm"),
        ("_gemma4_routing_kernel", "router"),
        ("_masked_topk_sum_kernel", "experts"),
        ("verify_tree_greedy_kernel_triton", "sample"),
        ("_gemm_a16_w16_kernel", "gemm"),
    ],
)
def test_a_word_within_a_name_does_not_mislead(name, role):
    assert load_rules().role(name) == role


def test_passes_with_no_sampler_between_them_part_at_the_embedding():
    one, two = attribute(forward()), attribute(forward() * 2)
    assert (two.phases, two.layers) == (one.phases * 2, one.layers * 2)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*ROLES, "mystery", *["attention", "gemm", "norm"] * 4]), max_size=40)
)
def test_any_sequence_gets_an_answer_for_each_kernel(names):
    found = attribute(names, BY_ROLE)
    assert len(found.phases) == len(found.layers) == len(names)
    assert set(found.phases) <= {*PHASES, None} - {"idle"}


NAMES = {
    "attention": [
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<>>>()",
        "void flashinfer::BatchDecodeWithPagedKVCacheKernel<(flashinfer::PosEncodingMode)0>()",
        "void flashinfer::MergeStatesLargeNumIndexSetsKernel<8u>()",
        "void sm90::flash_fwd_splitkv_mla_kernel<Traits<cutlass::bfloat16_t>>()",
        "fmha_cutlassF_bf16_aligned_64x128_rf_sm80(PyTorchMemEffAttention::AttentionKernel)",
        "aiter::mla_a16w8_qh16_m16x4_n16x1_coex0_mask1_ps",
        "void (anonymous namespace)::paged_attention_ll4mi_QKV_mfma16_kernel<>()",
        "_fwd_grouped_kernel_stage1",
        "_verify_prefix_stage1",
        "_verify_combine_stage2",
    ],
    "router": [
        "void vllm::moe::topkGating<8, 128>()",
        "void aiter::grouped_topk_kernel<float>()",
        "void sglang::moe::route_warp::route_warp_kernel<128u, 8u>(Params)",
    ],
    "experts": [
        "void finalizeMoeRoutingKernel<__nv_bfloat16, true>()",
        "void marlin_moe_wna16::Marlin<__half, 128>()",
        "void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, (deep_gemm::GemmType)2>(float*)",
        "void ck::kernel_moe_mxgemm_2lds<ck::GridwiseMoeGemmMX_BPreshuffle<>>()",
        "aiter::fmoe_bf16_blockscaleFp8_g1u1_vs_silu_1tg_ps_32x256",
        "_fwd_kernel_ep_scatter_1",
    ],
    "gemm": [
        "void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, (deep_gemm::GemmType)0>(float*)",
        "void marlin::Marlin<__half, 256>()",
    ],
    "dispatch": [
        "void deep_ep::internode_ll::dispatch<true, false, 7168>(void*)",
        "void deep_ep::legacy::layout::get_dispatch_layout<256, 4, 8>(long const*)",
    ],
    "combine": ["void deep_ep::intranode::combine<8>()", "moeA2ACombineKernel"],
    "notify": [
        "void deep_ep::intranode::cached_notify_combine<8>()",
        "void deep_ep::elastic::barrier_impl<true>()",
    ],
    "all_reduce": [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<>()",
    ],
    "collective": ["ncclDevKernel_SendRecv(ncclDevComm*)", "rccl_main_kernel(ncclDevComm*)"],
    "sample": [
        "rejection_greedy_sample_kernel",
        "flashinfer::sampling::TopKSamplingFromProbKernel",
    ],
    "norm": ["_grouped_gemma_rmsnorm_kernel", "triton_red_fused__to_copy_add_mean_mul_pow_rsqrt_3"],
    "elementwise": ["triton_poi_fused__scaled_dot_product_cudnn_attention_transpose_7"],
    UNKNOWN: ["my_own_kernel", "get_device_properties"],
}


@pytest.mark.parametrize(("name", "role"), [(n, role) for role in NAMES for n in NAMES[role]])
def test_the_libraries_kernels_have_their_roles(name, role):
    assert load_rules().role(name) == role


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_rules_come_before_the_built_in_ones(tmp_path, encoding):
    path = tmp_path / "rules.txt"
    text = "version = 1\r\n# ours\r\n[Experts]\r\n^Acme_\\d+\r\n\r\n[other]\r\nfused_moe\r\n"
    path.write_bytes(text.encode(encoding))
    rules = load_rules(path)
    roles = [rules.role(name) for name in ("acme_7", EXPERTS, "flash_fwd_kernel")]
    assert roles == ["experts", "other", "attention"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[expert]\nx", "line 1: .expert. is no role; use one of draft, attention"),
        ("acme", "line 1: put a role"),
        ("[experts]\nacme(", "line 2: not a regular expression"),
        ("version = 2", "not of version 1"),
        ("#" * (2 << 20), "1 MiB at most"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_rules_are_refused_with_their_place(tmp_path, text, message):
    path = tmp_path / "rules.txt"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        load_rules(path)
