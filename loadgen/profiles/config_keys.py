"""Reads the keys of a config.json by their usual names, whatever a model family calls them."""

from __future__ import annotations

import re
from typing import Any

from loadgen.profiles import EstimateError

# For the usual name of a key, what other model families call it.
_ALIASES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "num_attention_heads": ("n_head",),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num", "num_attention_groups"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "seq_length", "model_max_length"),
    "sliding_window": ("attention_chunk_size", "sliding_window_size"),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k", "moe_top_k"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": (
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
    ),
    "mamba_expand": ("expand",),
    "layer_types": ("layers_block_type", "hybrid_override_pattern"),
}
# By `model_type`: the values that the model's own code supplies when its config leaves them out.
_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
    "llama4_text": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "qwen3_next": {"full_attention_interval": 4, "attn_output_gate": True},
}
# Where a multimodal model keeps the config of its language model.
_LANGUAGE_MODEL_SECTIONS = ("text_config", "llm_config", "language_config")
# Keys that change the sizes and the times by next to nothing. Each pattern must match a whole key.
_HARMLESS_PATTERNS = (
    # About the file, the tokenizer and sampling.
    r"_.*|architectures|auto_map|.*_version|(torch_)?dtype|use_cache|return_dict|id2label|label2id|ignore_index",
    r".*token_(id|ids|index)|.*placeholder.*|temperature|top_[kp]|typical_p|.*_penalty|max_length|num_beam.*",
    r"num_return_sequences|num_logits_to_keep|(tokenizer|processor)_class|task_specific_params|summary_.*",
    # About training.
    r".*(dropout|pdrop|aux_loss|jitter).*|initializer_range|init_std|seq_aux|pretraining_tp|gradient_checkpointing",
    # Arithmetic on single numbers: norms, biases, activations, scales and positions.
    r".*(norm|_eps|epsilon|bias|softcap|scal(e|ar|ing)|multiplier|rope|rotary|swiglu|activation|time_step).*",
    r".*_act(_.*)?",
    r"output_gate_type|mla_use_nope|attention_k_eq_v|(initial_context|original_max_position)_\w+|n_ctx",
    r"vocab_size_per_layer_input",  # which matters only with `hidden_size_per_layer_input`
    # How experts are chosen.
    r"n_groups?|topk_\w+|num_expert_group|use_grouped_topk|scoring_func|ep_size|moe_router_\w+|.*_overlap",
    # The small parts of linear layers, and their kernels.
    r".*conv_kernel.*|mamba_d_conv|(mamba_)?chunk_size|use_mamba_kernels|mamba_ssm_\w*dtype|mamba_n_groups",
    # Multi-token prediction, which engines load only for speculative decoding.
    r".*(mtp|nextn).*",
    # How images are cut up. What encodes them is in `vision_config`.
    r"(image|img|video|projector)_.*|vision_(feature|soft)_.*|.*(image_mode|vision_chunk)|use_bidirectional_attention",
)
_HARMLESS = re.compile("|".join(_HARMLESS_PATTERNS))


class ModelConfig:
    """The language model's part of a config.json, or one section of it.

    Methods that take several keys use the first one that is set. Zero, null and empty values count as not set.
    """

    def __init__(self, document: Any) -> None:
        fields = dict(document) if isinstance(document, dict) else {}
        for name in _LANGUAGE_MODEL_SECTIONS:
            section = fields.get(name)
            if isinstance(section, dict):
                fields |= {key: value for key, value in section.items() if value is not None}
        defaults = _DEFAULTS.get(str(fields.get("model_type")), {})
        self._fields: dict[str, Any] = defaults | fields
        self._understood = set(_LANGUAGE_MODEL_SECTIONS)

    def get(self, *keys: str) -> Any:
        """Return a value of any type, or None."""
        self.mark_understood(*keys)
        for key in keys:
            for spelling in (key, *_ALIASES.get(key, ())):
                if value := self._fields.get(spelling):
                    return value
        return None

    def size(self, *keys: str) -> int:
        """Return a whole number, or 0 if none of the keys is set."""
        value = self.get(*keys) or 0
        if type(value) is not int or not 0 <= value < 2**31:
            raise EstimateError(f"{keys[-1]} in its config.json is not a whole number from 1 to 2³¹")
        return value

    def required_size(self, *keys: str) -> int:
        """Return a whole number above 0, or raise an error that names the missing key."""
        value = self.size(*keys)
        if not value:
            raise EstimateError(f"its config.json has no {keys[-1]}; an estimate needs a decoder's own config")
        return value

    def as_list(self, key: str) -> list[Any]:
        """Return a list, or the characters of a pattern such as "M-M*". Any other value gives an empty list."""
        value = self.get(key)
        return list(value) if isinstance(value, (list, str)) else []

    def section(self, *keys: str) -> ModelConfig:
        """Return a nested object, which is empty if there is none."""
        return ModelConfig(self.get(*keys))

    def has_key_containing(self, word: str) -> bool:
        return any(word in key and value for key, value in self._fields.items())

    def is_false(self, key: str) -> bool:
        """Return whether the key is set to false, which leaving it out is not."""
        self.mark_understood(key)
        return self._fields.get(key) is False

    def mark_understood(self, *keys: str) -> None:
        """Note that these keys were taken into account. Reading a key does that."""
        for key in keys:
            self._understood.update((key, *_ALIASES.get(key, ())))

    def unknown_keys(self) -> list[str]:
        """Return the keys that are set, that nothing has read so far, and that are not known to be harmless."""
        unread = [key for key, value in self._fields.items() if value and key not in self._understood]
        return [key for key in unread if not _HARMLESS.fullmatch(key)]
