"""Works out a model's sizes from its config.json: its weights, its attention and its state.

"Weights" here are counts of parameters. `estimate.py` turns them into bytes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from loadgen.profiles.config_keys import ModelConfig
from loadgen.profiles.layers import LayerCounts, count_indexed_layers, count_layers, count_leading_dense_layers
from loadgen.profiles.quantization import (
    ATTENTION_MODULES,
    FEED_FORWARD_MODULES,
    LINEAR_MODULES,
    Mix,
    Part,
    Quantization,
)

STATE_VALUE_BYTES = 4  # linear layers keep their state in 32 bits
MAX_YARN_FACTOR = 1023

# What model families call the feed-forward part of a layer.
_FEED_FORWARD_BLOCKS = ("mlp", "feed_forward", "block_sparse_moe", "mixer")
# Model types whose feed-forward layers have no gate, and so two matrices in place of three.
_UNGATED = ("gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "phi", "starcoder2", "nemotron", "falcon", "bloom")


class Attention(NamedTuple):
    """A group of attention layers that are alike. The sizes are those of one layer."""

    layers: int
    kv_heads: int
    values_per_head: int  # how many numbers one KV head caches for a token
    prefill_flops: int  # for one token to attend to one other
    decode_flops: int  # likewise
    window: int = 0  # how many tokens a token attends to; 0 for all of them
    frees_old_kv: bool = False  # whether the engine frees the KV of tokens that have left the window
    is_sharded: bool = True  # whether the GPUs share the arithmetic; if not, each does all of it


class ModelShape(NamedTuple):
    """The sizes of a model that its speed and its memory depend on."""

    model_type: str
    kind: str  # in words, such as "MoE, MLA"
    layers: int
    hidden: int
    heads: int
    context: int
    attention: list[Attention]
    state_bytes: int  # what the linear layers keep for one request
    dense_weights: int  # those that every token passes through, apart from the embeddings
    output_weights: int  # the output embedding
    input_weights: int  # the input embedding; 0 if it is tied to the output embedding
    expert_weights: int  # all routed experts
    expert_share: float  # the share of `expert_weights` that one token passes through
    expert_visits: int  # how many experts one token passes through, over all layers
    weight_format: str | None  # None for a quantization that we do not know
    kv_format: str
    dense_mix: Mix  # the formats of `dense_weights`; empty if the checkpoint does not name its modules
    expert_mix: Mix  # likewise for `expert_weights`
    has_latent_kv: bool  # each GPU of a worker then holds all of a token's KV
    unknown_keys: list[str]  # those of the config that may matter, and that were not taken into account


class _AttentionSizes(NamedTuple):
    groups: list[Attention]
    weights: int  # of all attention layers


class _LinearSizes(NamedTuple):
    """The sizes of one linear-attention or Mamba layer."""

    weights: int
    state_values: int


class _FeedForwardSizes(NamedTuple):
    """The weights of all feed-forward layers."""

    mlp_weights: int
    shared_expert_weights: int = 0
    router_weights: int = 0
    expert_weights: int = 0
    expert_share: float = 1  # as in `ModelShape`

    @property
    def dense_weights(self) -> int:
        return self.mlp_weights + self.shared_expert_weights + self.router_weights


def read_shape(document: dict[str, Any]) -> ModelShape:
    """Return the shape of the model that a parsed config.json describes."""
    config = ModelConfig(document)
    counts = count_layers(config)
    hidden = config.required_size("hidden_size")
    heads = config.required_size("num_attention_heads")
    is_latent = config.size("kv_lora_rank")
    attention = _latent_attention(config, counts) if is_latent else _grouped_query_attention(config, counts)
    linear = _linear_layer(config) if counts.linear else _LinearSizes(weights=0, state_values=0)
    feed_forward = _feed_forward(config, counts)
    embedding_weights = config.required_size("vocab_size") * hidden
    quantization = Quantization(config.get("quantization_config"))
    dense_parts = _dense_parts(config, counts, attention.weights, counts.linear * linear.weights, feed_forward)
    expert_part = _expert_part(config, counts, feed_forward)
    return ModelShape(
        model_type=str(config.get("model_type")),
        kind=_describe(config, counts),
        layers=counts.full + counts.sliding + counts.linear,
        hidden=hidden,
        heads=heads,
        context=_context_tokens(config),
        attention=[group for group in attention.groups if group.layers],
        state_bytes=counts.linear * linear.state_values * STATE_VALUE_BYTES,
        dense_weights=attention.weights + counts.linear * linear.weights + feed_forward.dense_weights,
        output_weights=embedding_weights,
        input_weights=embedding_weights if config.is_false("tie_word_embeddings") else 0,
        expert_weights=feed_forward.expert_weights,
        expert_share=feed_forward.expert_share,
        expert_visits=counts.moe * config.size("num_experts_per_tok"),
        weight_format=quantization.weight_format,
        kv_format=quantization.kv_format,
        dense_mix=quantization.mix(dense_parts) if quantization.names_modules else {},
        expert_mix=quantization.mix([expert_part]) if quantization.names_modules else {},
        has_latent_kv=bool(is_latent),
        # This comes last, when every other key has been read.
        unknown_keys=config.unknown_keys() + [f"quantization_config.{key}" for key in quantization.unread_keys],
    )


def _describe(config: ModelConfig, counts: LayerCounts) -> str:
    """Return the architecture in a few words."""
    words = ["MoE" if counts.moe else "dense"]
    if config.size("kv_lora_rank"):
        words.append("MLA")
    if config.size("kv_lora_rank") and config.size("index_topk"):
        words.append("sparse attention")
    if counts.sliding:
        words.append(f"{counts.sliding} sliding-window layers")
    if counts.linear:
        words.append(f"{counts.linear} linear layers")
    return ", ".join(words)


def _grouped_query_attention(config: ModelConfig, counts: LayerCounts) -> _AttentionSizes:
    """Return the sizes of multi-head, grouped-query or multi-query attention."""
    hidden = config.required_size("hidden_size")
    is_multi_query = config.get("multi_query")
    sliding_window = config.required_size("sliding_window") if counts.sliding else config.size("sliding_window")
    groups = []
    weights = 0
    # A config may give the full and the sliding layers different sizes, under keys with these prefixes.
    for prefix, layers, window in ("global_", counts.full, 0), ("swa_", counts.sliding, sliding_window):
        heads = config.required_size(f"{prefix}num_attention_heads", "num_attention_heads")
        kv_head_keys = f"num_{prefix}key_value_heads", f"{prefix}num_key_value_heads", "num_key_value_heads"
        kv_heads = config.size(*kv_head_keys) or (1 if is_multi_query else heads)
        key_dim = config.size(f"{prefix}head_dim", "head_dim") or hidden // heads or config.required_size("head_dim")
        value_dim = config.size(f"{prefix}v_head_dim", "v_head_dim") or key_dim
        flops = 2 * heads * (key_dim + value_dim)
        groups.append(
            Attention(
                layers=layers,
                kv_heads=kv_heads,
                values_per_head=key_dim + value_dim,
                prefill_flops=flops,
                decode_flops=flops,
                window=window,
                frees_old_kv=window > 0 and counts.full > 0,
            )
        )
        projection_width = (heads + kv_heads) * (key_dim + value_dim)  # of the query, key, value and output
        gate_width = heads * value_dim if config.get("attn_output_gate") else 0
        weights += layers * hidden * (projection_width + gate_width)
    return _AttentionSizes(groups, weights)


def _latent_attention(config: ModelConfig, counts: LayerCounts) -> _AttentionSizes:
    """Return the sizes of multi-head latent attention (MLA).

    MLA caches one short vector for each token. Every GPU needs the whole vector, so it counts as one KV head.
    """
    hidden = config.required_size("hidden_size")
    heads = config.required_size("num_attention_heads")
    layers = counts.full + counts.sliding
    kv_rank = config.required_size("kv_lora_rank")
    query_rank = config.size("q_lora_rank")
    nope_dim = config.required_size("qk_nope_head_dim")
    rope_dim = config.size("qk_rope_head_dim")
    value_dim = config.required_size("v_head_dim")
    query_input_dim = query_rank or hidden
    config.mark_understood("num_key_value_heads", "head_dim", "qk_head_dim")  # they follow from those above

    query_weights = hidden * query_rank + query_input_dim * heads * (nope_dim + rope_dim)
    kv_weights = hidden * (kv_rank + rope_dim) + kv_rank * heads * (nope_dim + value_dim)
    output_weights = heads * value_dim * hidden
    gate_weights = output_weights if config.get("mla_use_output_gate") else 0
    weights = layers * (query_weights + kv_weights + output_weights + gate_weights)

    # A prefill expands the cached vectors into keys and values. Decoding attends to the vectors as they are.
    expanded_flops = 2 * heads * (nope_dim + rope_dim + value_dim)
    absorbed_flops = 2 * heads * (2 * kv_rank + rope_dim)
    latent = Attention(
        layers=layers,
        kv_heads=1,
        values_per_head=kv_rank + rope_dim,
        prefill_flops=expanded_flops,
        decode_flops=absorbed_flops,
    )
    top_k = config.size("index_topk")
    if not top_k:
        return _AttentionSizes([latent], weights)

    # Sparse attention: a small indexer scores every token, and attention then reads only the best `top_k`.
    index_dim = config.required_size("index_head_dim")
    index_heads = config.required_size("index_n_heads")
    indexer = Attention(
        layers=count_indexed_layers(config, layers),
        kv_heads=1,
        values_per_head=index_dim // 2,  # halved, because the indexer works in 8 bits
        prefill_flops=index_heads * index_dim,
        decode_flops=index_heads * index_dim,
        is_sharded=False,
    )
    sparse = latent._replace(prefill_flops=absorbed_flops, window=top_k)
    indexer_weights = indexer.layers * (query_input_dim * index_heads * index_dim + hidden * index_dim)
    return _AttentionSizes([sparse, indexer], weights + indexer_weights)


def _linear_layer(config: ModelConfig) -> _LinearSizes:
    """Return the sizes of one Mamba or linear-attention layer."""
    hidden = config.required_size("hidden_size")
    if mamba_state_dim := config.size("ssm_state_size", "mamba_d_state"):
        inner_dim = config.size("mamba_num_heads") * config.size("mamba_head_dim")
        config.mark_understood("mamba_expand")
        inner_dim = inner_dim or config.required_size("mamba_expand") * hidden
        return _LinearSizes(weights=3 * hidden * inner_dim, state_values=inner_dim * mamba_state_dim)

    section = config.section("linear_attn_config")
    value_heads = section.size("num_heads") or config.required_size("linear_num_value_heads", "num_attention_heads")
    value_dim = section.size("head_dim") or config.required_size("linear_value_head_dim", "head_dim")
    key_dim = config.size("linear_key_head_dim") or value_dim
    key_heads = config.size("linear_num_key_heads") or value_heads
    # The query and key projections, and those of the value, the gate and the output.
    weights = hidden * (2 * key_heads * key_dim + 3 * value_heads * value_dim)
    return _LinearSizes(weights, state_values=value_heads * key_dim * value_dim)


def _feed_forward(config: ModelConfig, counts: LayerCounts) -> _FeedForwardSizes:
    """Return the sizes of the feed-forward layers, dense and with experts."""
    hidden = config.required_size("hidden_size")
    is_gated = "relu" not in str(config.get("mlp_hidden_act")) and config.get("model_type") not in _UNGATED
    matrices = 3 if is_gated else 2
    default_width = config.size("intermediate_size") or 4 * hidden
    mlp_width = config.size("dense_intermediate_size", "intermediate_size_mlp") or default_width
    mlp_weights = counts.mlp * matrices * hidden * mlp_width
    if not counts.moe:
        return _FeedForwardSizes(mlp_weights)

    experts = config.required_size("num_experts")
    expert_width = config.size("moe_intermediate_size") or default_width
    shared_experts = config.size("n_shared_experts")
    shared_width = config.size("shared_expert_intermediate_size") or expert_width * shared_experts
    expert_input_dim = config.size("moe_latent_size", "routed_expert_hidden_size") or hidden
    return _FeedForwardSizes(
        mlp_weights=mlp_weights,
        shared_expert_weights=counts.moe * matrices * hidden * shared_width,
        router_weights=counts.moe * hidden * experts,
        expert_weights=counts.moe * experts * matrices * expert_input_dim * expert_width,
        expert_share=min(config.required_size("num_experts_per_tok") / experts, 1),
    )


def _context_tokens(config: ModelConfig) -> int:
    """Return the model's context length. YaRN extends it, whether or not `max_position_embeddings` says so."""
    rope = config.section("rope_scaling", "rope_parameters")
    uses_yarn = "yarn" in (rope.get("rope_type"), rope.get("type"))
    factor = rope.get("factor") if uses_yarn else 0
    extended = 0
    if isinstance(factor, int | float) and 0 < factor <= MAX_YARN_FACTOR:
        extended = int(rope.size("original_max_position_embeddings") * factor)
    return max(config.required_size("max_position_embeddings"), extended)


def _dense_parts(
    config: ModelConfig,
    counts: LayerCounts,
    attention_weights: int,
    linear_weights: int,
    feed_forward: _FeedForwardSizes,
) -> list[Part]:
    """Return the parts that every token passes through, with the names that checkpoints give them."""
    all_layers, mlp_layers, expert_layers = _layer_indexes(config, counts)
    # Kimi's linear layers go by the name of attention.
    linear_blocks = ["self_attn"] if config.get("linear_attn_config") else ["linear_attn", "mamba", "mixer"]
    shared_blocks = [f"{block}.shared_expert{ending}" for block in _FEED_FORWARD_BLOCKS for ending in ("", "s")]
    return [
        Part(attention_weights, counts.full + counts.sliding, all_layers, ["self_attn", "mixer"], ATTENTION_MODULES),
        Part(linear_weights, counts.linear, all_layers, linear_blocks, LINEAR_MODULES),
        Part(feed_forward.mlp_weights, counts.mlp, mlp_layers, _FEED_FORWARD_BLOCKS, FEED_FORWARD_MODULES),
        Part(feed_forward.shared_expert_weights, counts.moe, expert_layers, shared_blocks, FEED_FORWARD_MODULES),
    ]


def _expert_part(config: ModelConfig, counts: LayerCounts, feed_forward: _FeedForwardSizes) -> Part:
    """Return the routed experts. The first of each layer stands for all."""
    _, _, expert_layers = _layer_indexes(config, counts)
    is_beside_mlp = config.get("enable_moe_block")
    blocks = ["experts.0"] if is_beside_mlp else [f"{block}.experts.0" for block in _FEED_FORWARD_BLOCKS]
    return Part(feed_forward.expert_weights, counts.moe, expert_layers, blocks, FEED_FORWARD_MODULES)


def _layer_indexes(config: ModelConfig, counts: LayerCounts) -> tuple[range, range, range]:
    """Return the indexes of all layers, of those that can have a dense feed-forward, and of those with experts."""
    layers = len(config.as_list("layer_types")) or config.size("num_hidden_layers")
    leading_dense = count_leading_dense_layers(config)
    has_only_leading_dense = leading_dense == counts.mlp
    return range(layers), range(leading_dense if has_only_leading_dense else layers), range(leading_dense, layers)
