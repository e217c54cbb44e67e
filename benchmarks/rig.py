"""A transformers Qwen3-MoE with random weights, as one decode step that a CUDA graph can capture.

It imports nothing of moeprof, so that a benchmark can time it before moeprof is loaded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import AttentionInterface, Qwen3MoeConfig, Qwen3MoeForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_settling: list[torch.cuda.CUDAGraph] = []


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int = 2048
    experts: int = 128
    top_k: int = 8
    expert_width: int = 768
    heads: int = 32
    kv_heads: int = 4
    vocabulary: int = 151_936


SHAPES = {
    "qwen3-30b": Shape(48),  # 61 GB
    "qwen3-8-layers": Shape(8),
    "wide-experts": Shape(16, 2880, experts=32, top_k=4, expert_width=2880, heads=64, kv_heads=8),
    "tiny": Shape(2, 64, experts=16, top_k=2, expert_width=32, heads=4, kv_heads=2, vocabulary=512),
}


def _grouped_attention(module, query, key, value, mask, scaling=None, **unused):
    """The heads that share a key count as more queries. With no mask, it is for timing only."""
    queries = query.reshape(*key.shape[:2], -1, query.shape[-1])
    mixed = torch.nn.functional.scaled_dot_product_attention(queries, key, value, scale=scaling)
    return mixed.reshape(query.shape).transpose(1, 2).contiguous(), None


AttentionInterface.register("grouped", _grouped_attention)


def configure(shape: Shape) -> Qwen3MoeConfig:
    return Qwen3MoeConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        moe_intermediate_size=shape.expert_width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=128,
        vocab_size=shape.vocabulary,
        norm_topk_prob=True,
    )


def build_model(shape: Shape) -> torch.nn.Module:
    config = configure(shape)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = Qwen3MoeForCausalLM._from_config(config, dtype=torch.bfloat16)
    config._attn_implementation = "grouped"
    config._experts_implementation = "grouped_mm"
    # With the default small embeddings, every token would choose the same experts.
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    return model.eval().requires_grad_(False)


class DecodeStep:
    """Verifies k + 1 tokens a request against a full cache. Calling it gives the logits."""

    def __init__(self, model: torch.nn.Module, k: int, batch: int, context: int) -> None:
        config = model.config
        self.model = model
        self.tokens = torch.empty(batch, k + 1, dtype=torch.int64, device=DEVICE)
        self.positions = torch.arange(context - k - 1, context, device=DEVICE)[None]
        size = (batch, config.num_key_value_heads, context, config.head_dim)
        self.cache = [
            [torch.randn(size, dtype=torch.bfloat16, device=DEVICE) for _ in ("keys", "values")]
            for _ in range(config.num_hidden_layers)
        ]
        self.draw_tokens()

    def draw_tokens(self) -> None:
        self.tokens.random_(self.model.config.vocab_size)

    def update(self, keys, values, layer, *unused, **also_unused):
        """What transformers calls on a cache."""
        for held, new in zip(self.cache[layer], (keys, values), strict=True):
            held[:, :, -new.shape[2] :] = new
        return tuple(self.cache[layer])

    def __call__(self) -> torch.Tensor:
        body = self.model.model
        hidden = body.embed_tokens(self.tokens)
        rotation = body.rotary_emb(hidden, self.positions)
        for layer in body.layers:
            hidden = layer(hidden, position_embeddings=rotation, past_key_values=self)
        return self.model.lm_head(body.norm(hidden))


def phase_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    return [
        pair
        for layer in model.model.layers
        for pair in (
            ("attention", layer.self_attn),
            ("router", layer.mlp.gate),
            ("experts", layer.mlp.experts),
        )
    ]


def settle() -> None:
    """A process's fourth capture can slow all its graphs by a tenth, whatever is loaded.

    A server is long past that point, so get there before timing anything.
    """
    value = torch.zeros(1, device=DEVICE)
    _settling.extend(capture(lambda: [value.add_(1) for _ in range(5000)]) for _ in range(4))


def capture(work: Callable[[], object], pool=None) -> torch.cuda.CUDAGraph:
    for _ in range(2):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        work()
    return graph
