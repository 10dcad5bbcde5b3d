"""Small Gemma 4 checkpoints and assistants with random weights, named as Google names them."""

import json

import mlx.core as mx
import numpy as np

from tests import tiny
from tests.tiny import HIDDEN, VOCAB

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW, NARROW = 8, 32

_COMMON = {
    "model_type": "gemma4_text",
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "global_head_dim": 128,
    "sliding_window": WINDOW,
    "vocab_size": VOCAB,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "enable_moe_block": False,
    "attention_k_eq_v": False,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
_KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# After the releases: E2B, 31B and 26B-A4B. No release is untied or uncapped.
VARIANTS = {
    "small": {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL] * 3,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB,
    },
    "dense": _KEYS_ARE_VALUES,
    "moe": {
        **_KEYS_ARE_VALUES,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
    },
    "untied": {"tie_word_embeddings": False, "final_logit_softcapping": None},
}


def _layers(random, body, text):
    size, count = text["hidden_size"], text["num_hidden_layers"]

    def gain(name, width=size, mean=1.0):
        random.add(name, (width,), mean=mean, spread=0.2 * mean)

    gain(f"{body}.norm.weight")
    random.add(f"{body}.embed_tokens.weight", (VOCAB, size))
    for index, kind in enumerate(text["layer_types"]):
        layer, has_kv = f"{body}.layers.{index}", index < count - text["num_kv_shared_layers"]
        norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
        for name in norms:
            gain(f"{layer}.{name}_layernorm.weight")
        gain(f"{layer}.layer_scalar", 1, mean=0.7)

        dim = text["head_dim" if kind == SLIDING else "global_head_dim"]
        has_no_values = text["attention_k_eq_v"] and kind == FULL
        kv_heads = text["num_global_key_value_heads" if has_no_values else "num_key_value_heads"]
        for name in "q" + has_kv * ("k" if has_no_values else "kv"):
            heads = text["num_attention_heads"] if name == "q" else kv_heads
            random.add(f"{layer}.self_attn.{name}_proj.weight", (heads * dim, size))
            if name != "v":
                gain(f"{layer}.self_attn.{name}_norm.weight", dim, mean=0.4)
        random.add(f"{layer}.self_attn.o_proj.weight", (size, text["num_attention_heads"] * dim))

        width = text["intermediate_size"] * (2 if text["use_double_wide_mlp"] and not has_kv else 1)
        random.add(f"{layer}.mlp.gate_proj.weight", (width, size))
        random.add(f"{layer}.mlp.up_proj.weight", (width, size))
        random.add(f"{layer}.mlp.down_proj.weight", (size, width))
        if text["enable_moe_block"]:
            experts, width = text["num_experts"], text["moe_intermediate_size"]
            random.add(f"{layer}.router.proj.weight", (experts, size), spread=1.0)
            gain(f"{layer}.router.scale")
            gain(f"{layer}.router.per_expert_scale", experts)
            random.add(f"{layer}.experts.gate_up_proj", (experts, 2 * width, size))
            random.add(f"{layer}.experts.down_proj", (experts, size, width))
            gain(f"{layer}.pre_feedforward_layernorm_2.weight")
            gain(f"{layer}.post_feedforward_layernorm_1.weight")
            gain(f"{layer}.post_feedforward_layernorm_2.weight")
        if width := text["hidden_size_per_layer_input"]:
            random.add(f"{layer}.per_layer_input_gate.weight", (width, size))
            random.add(f"{layer}.per_layer_projection.weight", (size, width))
            gain(f"{layer}.post_per_layer_input_norm.weight")
    if width := text["hidden_size_per_layer_input"]:
        random.add(f"{body}.embed_tokens_per_layer.weight", (VOCAB, count * width))
        random.add(f"{body}.per_layer_model_projection.weight", (count * width, size))
        gain(f"{body}.per_layer_projection_norm.weight", width)


def write_gemma(folder, variant, multimodal=True, **overrides):
    """Float32. A multimodal one has towers to ignore."""
    text, random = _COMMON | VARIANTS[variant] | overrides, tiny._Random(3)
    _layers(random, "model.language_model" if multimodal else "model", text)
    if not text["tie_word_embeddings"]:
        random.add("lm_head.weight", (VOCAB, HIDDEN))
    if not multimodal:
        return tiny.write_checkpoint(folder, text, random.tensors)
    for tower in ("vision_tower", "audio_tower", "embed_vision"):
        random.add(f"model.{tower}.projection.weight", (4, 8))
    config = {"model_type": "gemma4", "vocab_size": VOCAB, "text_config": text}
    return tiny.write_checkpoint(folder, config, random.tensors)


def write_converted(folder, variant, dtype=mx.bfloat16):
    """At 4 bits, by mlx-lm's own converter."""
    from mlx_lm import utils

    write_gemma(folder, variant)
    model, config = utils.load_model(folder)
    model.set_dtype(dtype)
    model, config = utils.quantize_model(model, config, 32, 4)
    mx.eval(model.parameters())
    utils.save_model(folder, model)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_assistant(folder, variant, ordered=False, **overrides):
    text = _COMMON | {key: VARIANTS[variant].get(key, _COMMON.get(key)) for key in _KEYS_ARE_VALUES}
    text |= {
        "hidden_size": NARROW,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "num_attention_heads": 2,
        "final_logit_softcapping": None,
    }
    config = {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": HIDDEN,
        "use_ordered_embeddings": ordered,
        "num_centroids": 17,
        "centroid_intermediate_top_k": 4,
        "tie_word_embeddings": True,
        "text_config": text,
    } | overrides
    random = tiny._Random(4)
    _layers(random, "model", text)
    random.add("pre_projection.weight", (NARROW, 2 * HIDDEN))
    random.add("post_projection.weight", (HIDDEN, NARROW))
    if ordered:
        random.add("masked_embedding.centroids.weight", (17, NARROW))
        ordering = random.rng.permutation(VOCAB).astype(np.int64)
        random.tensors["masked_embedding.token_ordering"] = ordering
    return tiny.write_checkpoint(folder, config, random.tensors)
