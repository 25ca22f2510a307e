"""Estimating a profile from a config and a GPU, and `loadgen profile`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.cli.model_options import ModelOnGpu, open_model_on_gpu
from loadgen.profiles import EstimateError
from loadgen.profiles.engines import ENGINES
from loadgen.profiles.estimate import GIB, Model, open_model
from loadgen.profiles.gpus import GPUS, find_gpu
from loadgen.profiles.shape import read_shape
from router.inputs import InputError
from router.profiles import load_profile
from tests.loadgen.invoke import document, invoke, run
from tests.loadgen.profiles.configs import DEFAULT_MODEL, DENSE, LARGE, LINEAR, MAMBA, MLA, MOE, SLIDING, saved

LAYER_KV = 2 * 2 * 128 * 2  # bytes for a token: a key and a value, for 2 heads of 128 numbers, in 2 bytes each


def estimated(config, gpu="H100", tp=1, weights="bf16", kv="bf16", engine="vllm"):
    model = Model("model", read_shape(config), weights, kv, engine=ENGINES[engine])
    return ModelOnGpu(model, find_gpu(gpu)).profile(tp)


@pytest.mark.parametrize(
    ("config", "tp", "token_bytes"),
    [
        (DENSE, 1, 4 * LAYER_KV),
        (DENSE, 2, 4 * LAYER_KV),
        (DENSE, 8, 4 * LAYER_KV * 4),  # four copies of each KV head
        ({"text_config": DENSE, "vision_config": {"hidden_size": 1}}, 1, 4 * LAYER_KV),
        (DENSE | {"sliding_window": 4096, "use_sliding_window": False}, 1, 4 * LAYER_KV),
        (DENSE | {"sliding_window": 4096}, 1, 4 * LAYER_KV),
        (DENSE | {"sliding_window": 4096, "model_type": "gemma2"}, 1, 2 * LAYER_KV),
        (MLA, 1, 4 * 576 * 2),
        (MLA, 4, 4 * 576 * 2),  # host memory has one copy for all GPUs
        (DENSE | {"sliding_window": 128, "use_sliding_window": True, "max_window_layers": 3}, 1, 3 * LAYER_KV),
        (SLIDING, 1, LAYER_KV),
        (LINEAR, 1, LAYER_KV),
        (MAMBA, 1, LAYER_KV),
    ],
)
def test_the_size_of_a_tokens_kv(config, tp, token_bytes):
    assert estimated(config, tp=tp).kv_token_bytes == token_bytes
    assert estimated(config, tp=tp, kv="fp8").kv_token_bytes == token_bytes / 2


def test_weights_are_counted_by_how_they_are_used():
    attention = 1024 * (8 + 2) * 256
    expert = 3 * 1024 * 256
    mlp = 3 * 1024 * 4096
    expert_router = 1024 * 16
    assert read_shape(DENSE).dense_weights == 4 * (attention + mlp)

    # One dense layer, and three with 16 routed experts and a shared one.
    shape = read_shape(MOE | {"first_k_dense_replace": 1, "n_shared_experts": 1})
    assert shape.expert_weights == 3 * 16 * expert
    assert shape.expert_share == 2 / 16
    assert shape.dense_weights == 4 * attention + mlp + 3 * (expert + expert_router)


@pytest.mark.parametrize(
    ("quantization", "formats"),
    [
        (None, ("bf16", "bf16")),
        ({"quant_method": "fp8"}, ("fp8", "bf16")),
        ({"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, ("fp4", "fp8")),
        ({"quant_method": "awq", "bits": 4}, ("int4", "bf16")),
        (
            {"config_groups": {"a": {"weights": {"num_bits": 4, "observer_kwargs": {}, "type": "float"}}}},
            ("fp4", "bf16"),
        ),
        ({"config_groups": {"a": {"weights": {"num_bits": 8, "type": "float"}}}}, ("fp8", "bf16")),
    ],
)
def test_a_checkpoint_says_its_formats(quantization, formats):
    shape = read_shape(DENSE | {"quantization_config": quantization})
    assert (shape.weight_format, shape.kv_format) == formats


ATTENTION_WEIGHTS = 1024 * (8 + 2) * 256  # of one layer, as is the next
MLP_WEIGHTS = 3 * 1024 * 4096
FP8_SCHEME = {"weights": {"num_bits": 8, "type": "float"}}


@pytest.mark.parametrize(
    ("modules", "unquantized_weights"),
    [
        ({"ignore": ["lm_head", "re:.*self_attn.*"]}, 4 * ATTENTION_WEIGHTS),
        ({"exclude_modules": [f"model.language_model.layers.{n}.self_attn*" for n in (0, 1)]}, 2 * ATTENTION_WEIGHTS),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, 4 * ATTENTION_WEIGHTS),
        ({"modules_to_not_convert": ["down_proj"]}, 4 * MLP_WEIGHTS / 3),
        ({"ignored_layers": ["model.layers.3"]}, ATTENTION_WEIGHTS + MLP_WEIGHTS),
        ({"ignore": ["gate", "mtp.layers.0*", "vision_tower.layers.0.self_attn.q_proj", "model.layers.4*"]}, 0),
        ({"config_groups": {"a": {"targets": ["re:.*mlp.*"], **FP8_SCHEME}}}, 4 * ATTENTION_WEIGHTS),
        ({"quantized_layers": {"model.layers.0.mlp": {"quant_algo": "FP8"}}}, 4 * ATTENTION_WEIGHTS + 3 * MLP_WEIGHTS),
    ],
)
def test_modules_that_were_not_quantized_keep_their_size(modules, unquantized_weights):
    def weight_bytes(quantization):
        shape = read_shape(DENSE | {"quantization_config": {"quant_method": "fp8"} | quantization})
        return Model("model", shape, "fp8", "bf16").weight_bytes

    assert weight_bytes(modules) - weight_bytes({}) == pytest.approx(unquantized_weights, abs=1)


def test_leaving_out_the_dense_layers_leaves_the_experts_quantized():
    quantization = {"quant_algo": "NVFP4", "ignore": ["model.layers.0*", "*self_attn*"]}
    shape = read_shape(MOE | {"first_k_dense_replace": 1, "quantization_config": quantization})
    assert shape.dense_mix == {"bf16": 1}
    assert shape.expert_mix == {"fp4": 1}


SPARSE = MLA | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 16}


@pytest.mark.parametrize(
    ("sharing", "indexed_layers"),
    [
        ({"indexer_types": ["full", "shared", "shared", "shared"], "index_topk_freq": 4}, 1),
        ({"index_topk_pattern": "FSFF"}, 3),
        ({"index_topk_freq": 4}, 2),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 1}, 1),
    ],
)
def test_only_layers_with_an_index_of_their_own_pay_for_one(sharing, indexed_layers):
    each = estimated(SPARSE)
    shared = estimated(SPARSE | sharing)
    assert shared.prefill_pair_s == pytest.approx(each.prefill_pair_s * indexed_layers / 4, rel=0.001)
    assert each.kv_token_bytes - shared.kv_token_bytes == (4 - indexed_layers) * 128


def test_mlas_kv_takes_as_long_to_load_whether_host_memory_has_one_copy_or_many():
    vllm = estimated(MLA, tp=8)
    sglang = estimated(MLA, tp=8, engine="sglang")
    assert sglang.kv_token_bytes == 8 * vllm.kv_token_bytes
    assert sglang.kv_token_bytes / sglang.host_bytes_per_s == vllm.kv_token_bytes / vllm.host_bytes_per_s


@pytest.mark.parametrize(("engine", "usable_gib"), [("vllm", 91), ("vllm-nixl", 84.4), ("sglang", 81.5)])
def test_kv_gets_what_the_engine_takes_of_the_gpu_less_the_weights(engine, usable_gib):
    profile = estimated(DEFAULT_MODEL, "H20", engine=engine)
    assert profile.kv_tokens * profile.kv_token_bytes / GIB == pytest.approx(usable_gib - 56.9, abs=0.1)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"index_topk": 2048}, "index_topk"),  # which is understood only with MLA
        ({"quantization_config": {"bits": 4, "dynamic": {"-:.*attn.*": {}}}}, "quantization_config.dynamic"),
    ],
)
def test_a_key_that_is_not_understood_is_named(tmp_path, more, named):
    harmless = {"rope_theta": 1e6, "eos_token_id": 2, "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1, "new": None}
    result = invoke("profile", saved(tmp_path, DENSE | harmless | more), "--gpu", "H20", "--out", tmp_path / "p.yaml")
    assert f"may change its sizes or times: '{named}'." in result.stderr


@pytest.mark.parametrize("config", [DENSE, MOE, MLA, SLIDING, LINEAR, MAMBA, SPARSE, {"text_config": DEFAULT_MODEL}])
def test_the_keys_of_known_architectures_are_all_understood(config):
    assert read_shape(config).unknown_keys == []


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"num_active_heads": 2}, "num_active_heads"),
        ({"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}}, "kv_cache_quant_algo"),
    ],
)
def test_a_key_that_only_looks_harmless_is_named(keys, named):
    (unknown_key,) = read_shape(DENSE | keys).unknown_keys
    assert unknown_key.endswith(named)


def test_a_name_that_suggests_a_quantization_that_the_config_lacks_gets_a_warning(tmp_path):
    folder = str(saved(tmp_path, DENSE, "Model-NVFP4"))
    assert "--weights" in open_model(folder, {}).warnings[0]
    assert open_model(folder, {}, weights="fp4").warnings == []


def test_yarn_can_extend_the_context_by_a_fraction():
    yarn = {"rope_type": "yarn", "factor": 2.5, "original_max_position_embeddings": 1_000_000}
    assert read_shape(DENSE | {"rope_scaling": yarn}).context == 2_500_000


def test_fp8_weights_are_quicker_and_leave_more_room():
    bf16 = estimated(LARGE, tp=4)
    fp8 = estimated(LARGE, tp=4, weights="fp8")
    assert fp8.step_base_s < 0.8 * bf16.step_base_s
    assert fp8.prefill_token_s < 0.8 * bf16.prefill_token_s
    assert (fp8.kv_tokens - bf16.kv_tokens) * bf16.kv_token_bytes == pytest.approx(68.4e9, rel=0.01)


def test_the_default_profiles_model_comes_out_near_what_was_reported():
    ours = estimated(DEFAULT_MODEL, "H20", engine="vllm-nixl")
    reported = load_profile()
    assert ours.kv_token_bytes == reported.kv_token_bytes
    assert ours.kv_tokens == pytest.approx(reported.kv_tokens, rel=0.1)
    assert ours.prefill_s(65_536) == pytest.approx(15.6, rel=0.15)
    assert ours.step_s(1, 16_384) == pytest.approx(0.007, rel=0.3)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("h20", "H20"),
        ("NVIDIA H20-3e", "H20-3e"),
        ("h200_sxm", "H200"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("a100 40g", "A100-40GB"),
        ("H20 141GB", "H20-3e"),
        ("H20-96G", "H20"),
        ("NVIDIA H200 NVL", "H200-NVL"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB-PCIe"),
        ("NVIDIA A100-PCIE-40GB", "A100-40GB-PCIe"),
        ("L40S PCIe", "L40S"),
        ("H100 94GB", "H100-NVL"),
        *((gpu.name, gpu.name) for gpu in GPUS),
    ],
)
def test_a_gpu_is_found_as_people_write_it(typed, name):
    assert find_gpu(typed).name == name


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LARGE, "--gpu H100 --tp 1", "does not fit on 1 × H100: its bf16 weights take 128 of 80 GiB.*TP 2 or 4"),
        (LARGE | {"num_hidden_layers": 800}, "--gpu H100", "does not fit on 8 × H100.*a larger GPU"),
        (LARGE, "--gpu H100 --tp 2 --max-model-len 131072", "a context of 131,072 tokens does not fit.*TP 4"),
        (LARGE, "--gpu H100 --tp 3", "TP 3 does not divide the 64 attention heads and 8 KV heads"),
        (DENSE, "--gpu H2000", "no figures for the GPU 'H2000'; choose from .*H20,"),
        (DENSE, "--gpu A100", "A100-40GB or A100-80GB"),
        (DENSE, "--gpu H800-PCIe", "no figures for the GPU 'H800-PCIe'"),
        (DENSE, "--gpu H100-MIG-1g", "no figures for the GPU"),
        (DENSE, "--gpu H20 --engine slang", "did you mean 'sglang'"),
        (DENSE | {"quantization_config": {"bits": 4, "ignore": ["re:("]}}, "--gpu H20", "pattern '\\(', which is not"),
        (DENSE, "--gpu H20-48GB", "no figures for a H20 of 48 GB"),
        (DENSE | {"hidden_size": 1, "head_dim": None}, "--gpu H20", "has no head_dim"),
        (DENSE, "", "needs --gpu"),
        (DENSE, "--gpu H20 --weights fp9", "--weights: no format 'fp9'; did you mean"),
        (DENSE | {"hidden_size": "1024"}, "--gpu H20", "hidden_size .* is not a whole number"),
        (DENSE | {"layer_types": ["conv"]}, "--gpu H20", "layers of the kind 'conv'.*calibrate"),
        (DENSE | {"compress_ratios": [4]}, "--gpu H20", "does not cover"),
        (DENSE | {"total_experts": 64}, "--gpu H20", "number of experts cannot be read"),
        (DENSE | {"quantization_config": {"quant_method": "aqlm"}}, "--gpu H20", "nearest format with --weights"),
        ({"tokenizer_class": "x"}, "--gpu H20", "has no num_hidden_layers"),
    ],
)
def test_what_cannot_be_estimated_says_why(tmp_path, config, options, message):
    with pytest.raises(InputError, match=message):
        run("profile", saved(tmp_path, config), *options.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


ODD_VALUES = st.sampled_from([None, 0, 1, 3, -1, 2.5, True, "", "x", [], [1], [[]], {}, {"a": 1}, 10**9, 10**400])
ARCHITECTURES = [DENSE, MOE, MLA, SLIDING, LINEAR, MAMBA]
KEYS = sorted(
    {key for config in ARCHITECTURES for key in config} | {"rope_scaling", "quantization_config", "moe_layer_freq"}
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(ARCHITECTURES), st.dictionaries(st.sampled_from(KEYS), ODD_VALUES, max_size=2))
def test_any_config_gives_a_profile_or_a_message(config, changes):
    try:
        assert estimated(config | changes).estimated
    except (EstimateError, InputError) as error:
        assert len(str(error)) > 20


def test_the_command_writes_a_labelled_profile_at_the_smallest_size_that_fits(tmp_path):
    folder = saved(tmp_path, LARGE, "Large-70B")
    assert open_model_on_gpu(folder, "h100").tp_sizes() == [2, 4, 8]
    text = run("profile", folder, "--gpu", "h100", "--out", tmp_path / "p.yaml")
    assert "on 2 × H100" in text
    assert "This is an estimate" in text
    assert "131,072 tokens does not fit" in text
    profile = load_profile(str(tmp_path / "p.yaml"))
    assert profile.name == "h100-tp2-large-70b-estimate"
    assert profile.estimated
    assert profile.context == profile.kv_tokens
    assert document("profile", folder, "--gpu", "h100", "--out", tmp_path / "q")["profile"] == profile.model_dump()


def test_the_command_does_not_overwrite_a_profile(tmp_path):
    folder = saved(tmp_path, DENSE)
    run("profile", folder, "--gpu", "h100", "--out", tmp_path / "p.yaml")
    with pytest.raises(InputError, match="already exists"):
        run("profile", folder, "--gpu", "h200", "--out", tmp_path / "p.yaml")


def test_nvidias_checkpoints_keep_their_formats_in_a_second_file(tmp_path):
    folder = saved(tmp_path, DENSE)
    formats = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "model/hf_quant_config.json").write_text(json.dumps(formats))
    as_saved = open_model_on_gpu(folder, "H20").model
    assert (as_saved.weights, as_saved.kv) == ("fp8", "fp8")
    overruled = open_model_on_gpu(folder, "H20", "BFloat16", "auto").model
    assert (overruled.weights, overruled.kv) == ("bf16", "fp8")


def test_a_worker_with_more_gpus_than_a_node_has_gets_a_warning(tmp_path):
    text = run("profile", saved(tmp_path, LARGE), "--gpu", "h100", "--tp", "16", "--out", tmp_path / "p.yaml")
    assert "All 16 GPUs are taken to be linked as on one node" in " ".join(text.split())
