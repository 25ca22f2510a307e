"""Estimates a profile from a model's shape and a GPU's data sheet.

Each time is bytes over bandwidth or arithmetic over speed, plus the overheads that real engines show.
`tp` is the tensor-parallel size: how many GPUs one worker has.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from loadgen.profiles import EstimateError
from loadgen.profiles.config import read_config, short_name
from loadgen.profiles.engines import ENGINES, VLLM, Engine
from loadgen.profiles.gpus import Gpu
from loadgen.profiles.quantization import Mix
from loadgen.profiles.shape import Attention, ModelShape, read_shape

GIB = 2**30
WEIGHT_BYTES = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.5625, "int4": 0.5625}  # 4 bits come with a scale for each group
KV_BYTES = {"bf16": 2, "fp8": 1}
BF16_BYTES = 2  # embeddings and activations are never quantized
TP_SIZES = (1, 2, 4, 8)
_QUANTIZED_NAME = re.compile(r"fp[48]|int[48]|w[48]a\d|awq|gptq", re.IGNORECASE)

SESSION_TOKENS = 32_768
"""A session's windows and state take memory whatever its length. The estimate spreads that over this many tokens."""
MIN_KV_TOKENS = 4096
"""A model that leaves room for less KV than this does not fit."""
ATTENTION_SHARE = 0.66
"""The share of peak arithmetic that FlashAttention reaches on long prompts. The runs behind `Overheads` have none."""
REREAD_SHARE = 0.5
"""A prefix that several replies share is read again from the L2 cache. We assume that to be twice as fast as memory."""

# These are copied from the default profile. Speeds are for one GPU, since each GPU has links of its own.
BLOCK_SIZE = 512
STEP_BUDGET = 8192
TRANSFER_BASE_S = 0.035
LINK_BYTES_PER_S = 3.125e9
HOST_BYTES_PER_S = 25e9
POOL_BYTES_PER_S = 10e9


class Overheads(NamedTuple):
    """How far engines fall short of a data sheet. `make bench-model ARGS=--tune` finds these from real runs."""

    read_share: float = 0.82  # the share of the memory's bandwidth at which dense weights are read
    kv_read_share: float = 0.83  # the same for KV
    expert_read_share: float = 0.99  # the same for experts. Tokens favour some, so fewer are read than by chance
    compute_share: float = 0.52  # the share of peak arithmetic that matrix products reach
    link_share: float = 0.95  # the share of the bandwidth between GPUs that an all-reduce reaches
    passes: float = 26  # how often a layer reads or writes a token's activations
    expert_passes: float = 25  # further passes, to take the token to one expert and back
    layer_s: float = 46e-6  # a layer's small kernels, in each step
    expert_layer_s: float = 35e-6  # what experts add to that
    sync_s: float = 9.2e-6  # the latency of a layer's two all-reduces, for each doubling of the GPUs
    launch_s: float = 370e-6  # launching a layer's kernels, when no CUDA graph holds them
    request_s: float = 6.7e-6  # a request's sampling and bookkeeping, in each step


OVERHEADS = Overheads()


class Model(NamedTuple):
    """A model as it is served, and the memory that it takes."""

    name: str
    shape: ModelShape
    weights: str  # the number format: a key of `WEIGHT_BYTES`
    kv: str  # a key of `KV_BYTES`
    context: int | None = None  # None for the model's own context, or as much of it as fits
    engine: Engine = VLLM

    @property
    def dense_mix(self) -> Mix:
        """The formats of the weights outside the experts. Most 4-bit MoE checkpoints keep those in 16 bits."""
        if self.shape.dense_mix and self.weights == self.shape.weight_format:
            return self.shape.dense_mix
        if self.shape.expert_weights and self.weights in ("fp4", "int4"):
            return {"bf16": 1}
        return {self.weights: 1}

    @property
    def expert_mix(self) -> Mix:
        if self.shape.expert_mix and self.weights == self.shape.weight_format:
            return self.shape.expert_mix
        return {self.weights: 1}

    @property
    def warnings(self) -> list[str]:
        """What the user must know before trusting an estimate for this model."""
        warnings = []
        if self.weights == "bf16" == self.shape.weight_format and _QUANTIZED_NAME.search(self.name):
            warnings.append(
                f"The name {self.name} suggests quantized weights, but no quantization was found in its config, so "
                "they are taken to have 16 bits. If they have fewer, name their format with --weights."
            )
        if self.shape.unknown_keys:
            keys = ", ".join(map(repr, self.shape.unknown_keys))
            warnings.append(
                f"The estimate leaves out these keys of {self.name}'s config, which may change its sizes or times: "
                f"{keys}. `loadgen calibrate` measures a running worker."
            )
        return warnings

    @property
    def step_bytes(self) -> float:
        """The size of the weights that every step reads."""
        return self.shape.dense_weights * _mean_bytes(self.dense_mix) + BF16_BYTES * self.shape.output_weights

    @property
    def expert_bytes(self) -> float:
        return self.shape.expert_weights * _mean_bytes(self.expert_mix)

    @property
    def weight_bytes(self) -> float:
        return self.step_bytes + self.expert_bytes + BF16_BYTES * self.shape.input_weights

    def kv_bytes_per_gpu(self, group: Attention, tp: int) -> int:
        """Return the size of one token's KV in these layers, on one GPU. GPUs that outnumber the heads keep copies."""
        kv_heads_per_gpu = math.ceil(group.kv_heads / tp)
        return group.layers * kv_heads_per_gpu * group.values_per_head * KV_BYTES[self.kv]

    def kv_token_bytes(self, tp: int) -> int:
        """Return the size of the KV that a worker's GPUs keep for each token of a session."""
        return tp * sum(self.kv_bytes_per_gpu(group, tp) for group in self.shape.attention if not group.frees_old_kv)

    def gpus_per_host_copy(self, tp: int) -> int:
        """Return how many GPUs share one copy of a token's KV, once it is in host memory."""
        is_whole_on_each_gpu = self.shape.has_latent_kv and not self.shape.state_bytes
        return tp if is_whole_on_each_gpu and self.engine.shares_host_copy else 1

    def kv_tokens(self, gpu: Gpu, tp: int) -> int:
        """Return how many tokens of KV a worker has room for, in whole blocks."""
        free_bytes = tp * self.engine.usable_gib(gpu.memory_gib) * GIB - self.weight_bytes
        windowed = [group for group in self.shape.attention if group.frees_old_kv]
        window_bytes = tp * sum(self.kv_bytes_per_gpu(group, tp) * group.window for group in windowed)
        session_bytes = window_bytes + self.shape.state_bytes
        tokens = free_bytes / (self.kv_token_bytes(tp) + session_bytes / SESSION_TOKENS)
        return max(int(tokens) // BLOCK_SIZE * BLOCK_SIZE, 0)

    def splits(self, tp: int) -> bool:
        """Return whether the model's heads can be divided among `tp` GPUs."""
        if self.shape.heads % tp:
            return False
        return all(group.kv_heads % tp == 0 or tp % group.kv_heads == 0 for group in self.shape.attention)

    def tp_sizes(self, gpu: Gpu) -> list[int]:
        """Return those of the usual tensor-parallel sizes at which the model runs on this GPU."""
        needed_tokens = self.context or MIN_KV_TOKENS
        return [tp for tp in TP_SIZES if self.splits(tp) and self.kv_tokens(gpu, tp) >= needed_tokens]


def _mean_bytes(mix: Mix) -> float:
    """Return the size of one weight."""
    return sum(share * WEIGHT_BYTES[number_format] for number_format, share in mix.items())


def open_model(
    name: str,
    env: Mapping[str, str],
    weights: str | None = None,
    kv: str | None = None,
    context: int | None = None,
    engine: str = VLLM.name,
) -> Model:
    """Read the model that `name` stands for: a folder, a config.json or a Hugging Face name.

    The number formats default to the checkpoint's own. `engine` is a key of `ENGINES`.
    """
    config = read_config(name, env)
    try:
        shape = read_shape(config)
    except EstimateError as error:
        raise EstimateError(f"{name}: {error}") from None
    weights = weights or shape.weight_format
    if not weights:
        raise EstimateError(f"{name} is quantized in a way that is not known; name the nearest format with --weights")
    return Model(short_name(name), shape, weights, kv or shape.kv_format, context, ENGINES[engine])


def estimate(model: Model, gpu: Gpu, tp: int, overheads: Overheads = OVERHEADS) -> dict[str, Any]:
    """Return the keys of a profile for one worker of `tp` GPUs."""
    _check_fits(model, gpu, tp)
    kv_tokens = model.kv_tokens(gpu, tp)
    times = _WorkerTimes(model, gpu, tp, overheads).profile_keys()
    # GPUs that share a copy each load all of it, so only the links of different copies add up.
    sharing_gpus = model.gpus_per_host_copy(tp)
    links = tp // sharing_gpus
    return {
        "version": 1,
        "name": f"{gpu.name}-tp{tp}-{model.name}-estimate".lower(),
        "estimated": True,
        **{key: float(f"{seconds:.4g}") for key, seconds in times.items()},
        "step_expert_share": model.shape.expert_share,
        "step_reread_share": REREAD_SHARE,
        "transfer_base_s": TRANSFER_BASE_S,
        "kv_token_bytes": model.kv_token_bytes(tp) // sharing_gpus,
        "link_bytes_per_s": links * LINK_BYTES_PER_S,
        "host_bytes_per_s": links * HOST_BYTES_PER_S,
        "pool_bytes_per_s": links * POOL_BYTES_PER_S,
        "kv_tokens": kv_tokens,
        "block_size": BLOCK_SIZE,
        "step_budget": STEP_BUDGET,
        "context": model.context or min(model.shape.context, kv_tokens),
    }


def _check_fits(model: Model, gpu: Gpu, tp: int) -> None:
    """Raise an error that says what to try if the model cannot run on `tp` of these GPUs."""
    if working_sizes := model.tp_sizes(gpu):
        advice = f"try TP {' or '.join(map(str, working_sizes))}"
    else:
        advice = "try a larger GPU, or fewer bits for the weights or KV"

    if not model.splits(tp):
        heads = f"{model.shape.heads} attention heads"
        kv_heads = model.shape.attention[0].kv_heads
        if kv_heads > 1:
            heads += f" and {kv_heads} KV heads"
        raise EstimateError(f"TP {tp} does not divide the {heads} of {model.name}; {advice}")
    kv_tokens = model.kv_tokens(gpu, tp)
    if kv_tokens < MIN_KV_TOKENS:
        raise EstimateError(
            f"{model.name} does not fit on {tp} × {gpu.name}: its {model.weights} weights take "
            f"{model.weight_bytes / GIB:,.0f} of {tp * gpu.memory_gib:,.0f} GiB, and leave no room for KV; {advice}"
        )
    if model.context and kv_tokens < model.context:
        raise EstimateError(
            f"a context of {model.context:,} tokens does not fit: {model.name} on {tp} × {gpu.name} has KV for about "
            f"{kv_tokens:,}; shorten it, or {advice}"
        )


@dataclass(frozen=True)
class _WorkerTimes:
    """Works out how long each part of a prefill and of a decode step takes on one worker."""

    model: Model
    gpu: Gpu
    tp: int
    overheads: Overheads

    def profile_keys(self) -> dict[str, float]:
        """Return the profile's keys that are times."""
        shape = self.model.shape
        overheads = self.overheads
        token_s = self._token_s()
        dense_read_s = self._read_s(self.model.step_bytes, overheads.read_share)
        experts_read_s = self._read_s(self.model.expert_bytes, overheads.expert_read_share)
        state_s = self._read_s(2 * shape.state_bytes, overheads.kv_read_share)  # the state is read and written back

        # An agent's context fills every window, so a windowed layer costs the same for each token.
        windows_prefill_s = sum(self._prefill_pair_s(group) * group.window for group in shape.attention)
        windows_decode_s = sum(self._decode_pair_s(group) * group.window for group in shape.attention)
        unwindowed = [group for group in shape.attention if not group.window]
        return {
            "prefill_token_s": token_s + windows_prefill_s,
            "prefill_pair_s": sum(self._prefill_pair_s(group) for group in unwindowed),
            "prefill_step_s": shape.layers * overheads.launch_s + experts_read_s,
            "step_base_s": dense_read_s + shape.layers * self._layer_overhead_s(),
            "step_experts_s": experts_read_s,
            "step_request_s": overheads.request_s + token_s + state_s + windows_decode_s,
            "step_token_s": sum(self._decode_pair_s(group) for group in unwindowed),
        }

    def _token_s(self) -> float:
        """Return the time that one token takes outside attention: in matrix products, activations and all-reduces."""
        model = self.model
        shape = model.shape
        overheads = self.overheads
        dense_flops = 2 * shape.dense_weights / self.tp  # a multiplication and an addition for each weight
        expert_flops = 2 * shape.expert_weights * shape.expert_share / self.tp
        dense_s = self._products_s(dense_flops, model.dense_mix)
        experts_s = self._products_s(expert_flops, model.expert_mix)

        activation_bytes = BF16_BYTES * shape.hidden
        passes = overheads.passes * shape.layers + overheads.expert_passes * shape.expert_visits
        activations_s = activation_bytes * passes / self.gpu.memory_bytes_per_s

        # Each layer has two ring all-reduces, and in each a GPU sends the other GPUs' share twice.
        sent_bytes = 2 * 2 * (1 - 1 / self.tp) * activation_bytes * shape.layers
        all_reduce_s = sent_bytes / (self.gpu.link_bytes_per_s * overheads.link_share)
        return dense_s + experts_s + activations_s + all_reduce_s

    def _products_s(self, flops: float, mix: Mix) -> float:
        """Return the time of matrix products with weights in these formats."""
        compute_share = self.overheads.compute_share
        return sum(self._compute_s(flops * share, number_format, compute_share) for number_format, share in mix.items())

    def _layer_overhead_s(self) -> float:
        """Return the fixed time that one layer adds to a step."""
        kernels_s = self.overheads.layer_s
        if self.model.shape.expert_weights:
            kernels_s += self.overheads.expert_layer_s
        return kernels_s + self.overheads.sync_s * math.log2(self.tp)

    def _prefill_pair_s(self, group: Attention) -> float:
        """Return the time for one prompt token to attend to one other, in these layers."""
        return self._attention_s(group, group.prefill_flops)

    def _decode_pair_s(self, group: Attention) -> float:
        """Return the time for a new token to attend to one cached token: the longer of reading and computing."""
        kv_bytes = self.model.kv_bytes_per_gpu(group, self.tp)
        read_s = kv_bytes / (self.gpu.memory_bytes_per_s * self.overheads.kv_read_share)
        return max(read_s, self._attention_s(group, group.decode_flops))

    def _attention_s(self, group: Attention, layer_flops: int) -> float:
        gpus = self.tp if group.is_sharded else 1
        return self._compute_s(group.layers * layer_flops / gpus, "bf16", ATTENTION_SHARE)

    def _compute_s(self, flops: float, number_format: str, usual_share: float) -> float:
        """Return the time that one GPU takes for this arithmetic, at the share of its peak that it reaches."""
        share = self.gpu.compute_share or usual_share
        return flops / (self.gpu.peak_flops(number_format) * share)

    def _read_s(self, size_bytes: float, bandwidth_share: float) -> float:
        """Return the time to read data that is spread over the worker's GPUs."""
        return size_bytes / (self.tp * self.gpu.memory_bytes_per_s * bandwidth_share)
