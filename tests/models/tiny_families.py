"""A small model of each family with random weights, stored as its publisher stores it.

Each tensor is seeded by its name, so the recorded outputs of other people's heads stay valid.
"""

import json
import re
import zlib

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

from tests import tiny

COMMON = {
    "hidden_size": tiny.HIDDEN,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "vocab_size": tiny.VOCAB,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": tiny.END_OF_TEXT,
}
SIGMOID_MOE = COMMON | {
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
}
LATENT = SIGMOID_MOE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
YARN = {
    "type": "yarn",
    "factor": 32.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "original_max_position_embeddings": 128,
}
# Enough heads that no two positions tie at a score of 0.
INDEXED = LATENT | {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 8}
GLM5 = {key: value for key, value in INDEXED.items() if key != "rope_theta"} | {
    "model_type": "glm_moe_dsa",
    "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
    "indexer_rope_interleave": True,
}
NEMOTRON = SIGMOID_MOE | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 6,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "conv_kernel": 4,
    "n_groups": 2,
    "layer_norm_epsilon": 1e-5,
    "moe_shared_expert_intermediate_size": 96,
    "mamba_proj_bias": False,
    "mlp_bias": False,
    "use_bias": False,
    "use_conv_bias": True,
}
CONFIGS = {
    "qwen3_next": COMMON
    | {
        "model_type": "qwen3_next",
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "linear_conv_kernel_dim": 4,
        "num_experts": 12,
        "shared_expert_intermediate_size": 64,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    "deepseek_v3": LATENT
    | {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2, "rope_scaling": YARN},
    "deepseek_v32": INDEXED | {"model_type": "deepseek_v32", "rope_scaling": YARN},
    "glm4_moe": SIGMOID_MOE
    | {
        "model_type": "glm4_moe",
        "head_dim": 32,
        "partial_rotary_factor": 0.5,
        "rope_scaling": None,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "glm4_moe_lite": LATENT | {"model_type": "glm4_moe_lite", "q_lora_rank": None},
    "glm_moe_dsa": GLM5,
    "nemotron_super": NEMOTRON
    | {
        "hybrid_override_pattern": "MEM*E-",
        "mtp_hybrid_override_pattern": "*E",
        "moe_latent_size": 32,
        "time_step_limit": [0.0, {"__float__": "Infinity"}],
    },
    "nemotron_lightning": NEMOTRON
    | {
        "layers_block_type": ["mamba", "moe", "mamba", "attention", "moe", "mamba"],
        "mtp_layers_block_type": ["attention", "moe"],
    },
    "mimo": COMMON
    | {
        "model_type": "mimo",
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "attention_bias": True,
        "num_nextn_predict_layers": 1,
    },
}
# mlx-lm cannot run this one: its second layer has no indexer, and uses the first's choice.
SHARED_INDEXER = GLM5 | {"indexer_types": ["full", "shared"]}


def stock_shapes(config):
    from mlx_lm.utils import _decode_tagged_floats

    model_class, args_class = _get_classes(config)
    model = model_class(args_class.from_dict(_decode_tagged_floats(config)))
    return {name: value.shape for name, value in tree_flatten(model.parameters())}


def trunk_shapes(config):
    """mlx-lm's tensors, with what its conversion does to the publisher's undone."""
    shapes = {}
    for name, shape in stock_shapes(config).items():
        if ".switch_mlp." in name:
            name = name.replace(".fc1.", ".up_proj.").replace(".fc2.", ".down_proj.")
            for expert in range(shape[0]):
                shapes[name.replace("switch_mlp", f"experts.{expert}")] = shape[1:]
        elif ".embed_q." in name:
            outputs = shape[0] * (shape[2] + config["v_head_dim"])
            shapes[name.replace("embed_q", "kv_b_proj")] = (outputs, shape[1])
        elif name.endswith("conv1d.weight"):
            shapes[name] = (shape[0], 1, shape[1])
        elif ".unembed_out." not in name:
            shapes[name] = shape
    return shapes


def head_shapes(config, trunk):
    """A head copies the trunk's last layer, or for Nemotron its last attention and experts."""
    size, kind = config["hidden_size"], config["model_type"]
    norm, projection = (size,), (size, 2 * size)

    def last_with(part, prefix):
        found = (re.match(r"\w+\.layers\.\d+\.", name) for name in trunk if part in name)
        layer = max((match[0] for match in found), key=lambda name: int(name.split(".")[2]))
        return {prefix + n[len(layer) :]: s for n, s in trunk.items() if n.startswith(layer)}

    if kind == "qwen3_next":
        prefix, layer = "mtp.", last_with("q_proj", "mtp.layers.0.")
        own = dict.fromkeys(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], norm)
        own["fc"] = projection
    elif kind == "nemotron_h":
        prefix = "mtp.layers."
        layer = last_with("q_proj", "mtp.layers.0.") | last_with("gate.", "mtp.layers.1.")
        own = dict.fromkeys(["0.enorm", "0.hnorm", "1.final_layernorm"], norm)
        own["0.eh_proj"] = projection
    elif kind == "mimo":
        prefix = "model.mtp_layers.0."
        layer = last_with("q_proj", prefix)
        own = dict.fromkeys(["token_layernorm", "hidden_layernorm", "final_layernorm"], norm)
        own["input_proj"] = projection
    else:
        prefix = f"model.layers.{config['num_hidden_layers']}."
        layer = last_with("o_proj", prefix)
        own = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], norm) | {"eh_proj": projection}
        own |= dict.fromkeys(["embed_tokens", "shared_head.head"], (config["vocab_size"], size))
    return layer | {f"{prefix}{name}.weight": shape for name, shape in own.items()}


def random_tensor(config, name, shape):
    mean, spread = 0.0, shape[-1] ** -0.5
    if re.search(r"norm\w*\.weight$", name):
        is_raw = config["model_type"] == "qwen3_next" and "linear_attn" not in name
        mean, spread = float(not is_raw), 0.2
        if is_raw and name.startswith("mtp."):
            mean = tiny.RAW_HEAD_NORMS[name.removeprefix("mtp.").removesuffix(".weight")]
    elif name.endswith("A_log"):
        mean = -1.5
    elif ".embed" in name:
        spread = 1.0
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return (mean + spread * values).astype(np.float32)


def original_tensors(config):
    """The trunk's and the head's."""
    trunk = trunk_shapes(config)
    head = head_shapes(config, trunk)
    if "indexer_types" in config:
        trunk = {name: shape for name, shape in trunk.items() if ".1.self_attn.index" not in name}
    return [
        {name: random_tensor(config, name, shape) for name, shape in shapes.items()}
        for shapes in (trunk, head)
    ]


def write_original(folder, config, head=True):
    trunk, own_head = original_tensors(config)
    return tiny.write_checkpoint(folder, config, trunk | own_head if head else trunk)


def write_converted(folder, config, dtype=mx.float32, **quantization):
    """As mlx-lm quantizes it, which drops the head."""
    import mlx_lm
    from mlx_lm.utils import quantize_model

    model, _ = mlx_lm.load(str(write_original(folder / "original", config, head=False)))
    model.set_dtype(dtype)
    settings = {"group_size": 32, "bits": 4} | quantization
    model, config = quantize_model(model, json.loads(json.dumps(config)), **settings)
    return tiny.write_checkpoint(folder, config, dict(tree_flatten(model.parameters())))
