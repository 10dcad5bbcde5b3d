"""Small checkpoints with random weights, written in the layouts that real ones use.

The weights come from numpy's frozen legacy generator, so stored oracle outputs stay valid.
"""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, VOCAB, EXPERTS = 64, 272, 12
END_OF_TEXT, IM_START, IM_END, THINK, END_THINK = range(256, 261)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ greeting }}"
    "{% if enable_thinking is false %}<think></think>{% else %}<think>\n{% endif %}{% endif %}"
)
# Means of the raw norms in a published Qwen head.
RAW_HEAD_NORMS = {
    "pre_fc_norm_embedding": -0.41,
    "pre_fc_norm_hidden": -0.25,
    "layers.0.input_layernorm": 0.30,
    "layers.0.post_attention_layernorm": 0.39,
    "layers.0.self_attn.q_norm": 0.75,
    "layers.0.self_attn.k_norm": 0.74,
    "norm": 1.25,
}


def qwen_config(moe=False, **overrides):
    text = {
        "model_type": "qwen3_5_moe_text" if moe else "qwen3_5_text",
        "hidden_size": HIDDEN,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "vocab_size": VOCAB,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "mtp_num_hidden_layers": 1,
        "eos_token_id": END_OF_TEXT,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }
    if moe:
        text |= {
            "num_experts": EXPERTS,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
        }
    return {"model_type": "qwen3_5_moe" if moe else "qwen3_5", "text_config": text | overrides}


class _Random:
    def __init__(self, seed):
        self.rng = np.random.RandomState(seed)
        self.tensors = {}

    def add(self, name, shape, mean=0.0, spread=None):
        spread = shape[-1] ** -0.5 if spread is None else spread
        self.tensors[name] = (mean + spread * self.rng.standard_normal(shape)).astype(np.float32)

    def mlp(self, prefix, width):
        self.add(f"{prefix}.gate_proj.weight", (width, HIDDEN))
        self.add(f"{prefix}.up_proj.weight", (width, HIDDEN))
        self.add(f"{prefix}.down_proj.weight", (HIDDEN, width))

    def feed_forward(self, prefix, moe):
        if not moe:
            return self.mlp(prefix, 128)
        self.add(f"{prefix}.gate.weight", (EXPERTS, HIDDEN))
        self.add(f"{prefix}.shared_expert_gate.weight", (1, HIDDEN))
        self.mlp(f"{prefix}.shared_expert", 64)
        self.add(f"{prefix}.experts.gate_up_proj", (EXPERTS, 128, HIDDEN))
        self.add(f"{prefix}.experts.down_proj", (EXPERTS, HIDDEN, 64))

    def attention(self, prefix):
        for name, outputs in (("q", 512), ("k", 128), ("v", 128)):
            self.add(f"{prefix}.{name}_proj.weight", (outputs, HIDDEN))
        self.add(f"{prefix}.o_proj.weight", (HIDDEN, 256))

    def gated_delta(self, prefix):
        for name, outputs in (("qkv", 256), ("z", 128), ("b", 4), ("a", 4)):
            self.add(f"{prefix}.in_proj_{name}.weight", (outputs, HIDDEN))
        self.add(f"{prefix}.conv1d.weight", (256, 1, 4))
        self.add(f"{prefix}.A_log", (4,), mean=-1.5)
        self.add(f"{prefix}.dt_bias", (4,))
        self.add(f"{prefix}.norm.weight", (32,), mean=1.0, spread=0.2)
        self.add(f"{prefix}.out_proj.weight", (HIDDEN, 128))


def official_trunk(moe=False, seed=0):
    """As Qwen publishes it: raw norms, fused experts, and a vision tower to ignore."""
    random, body = _Random(seed), "model.language_model"
    random.add(f"{body}.embed_tokens.weight", (VOCAB, HIDDEN), spread=1.0)
    random.add("lm_head.weight", (VOCAB, HIDDEN), spread=0.3)
    random.add(f"{body}.norm.weight", (HIDDEN,), spread=0.2)
    for index in range(4):
        layer = f"{body}.layers.{index}"
        random.add(f"{layer}.input_layernorm.weight", (HIDDEN,), spread=0.2)
        random.add(f"{layer}.post_attention_layernorm.weight", (HIDDEN,), spread=0.2)
        random.feed_forward(f"{layer}.mlp", moe)
        if index < 3:
            random.gated_delta(f"{layer}.linear_attn")
        else:
            random.attention(f"{layer}.self_attn")
            random.add(f"{layer}.self_attn.q_norm.weight", (64,), spread=0.2)
            random.add(f"{layer}.self_attn.k_norm.weight", (64,), spread=0.2)
    random.add("model.visual.pos_embed.weight", (4, 8))
    return random.tensors


def official_head(moe=False, seed=1, per_expert=False):
    """Bare keys and raw norms."""
    random = _Random(seed)
    random.add("fc.weight", (HIDDEN, 2 * HIDDEN))
    random.attention("layers.0.self_attn")
    random.feed_forward("layers.0.mlp", moe)
    for name, mean in RAW_HEAD_NORMS.items():
        random.add(f"{name}.weight", (64,), mean=mean, spread=0.1)
    tensors = random.tensors
    if per_expert:
        experts = "layers.0.mlp.experts"
        gate_up, down = tensors.pop(f"{experts}.gate_up_proj"), tensors.pop(f"{experts}.down_proj")
        for e in range(EXPERTS):
            tensors[f"{experts}.{e}.gate_proj.weight"] = gate_up[e, :64]
            tensors[f"{experts}.{e}.up_proj.weight"] = gate_up[e, 64:]
            tensors[f"{experts}.{e}.down_proj.weight"] = down[e]
    return tensors


def shifted(head):
    return {key: value + 1 if value.ndim == 1 else value for key, value in head.items()}


def prefixed(prefix, tensors):
    return {prefix + key: value for key, value in tensors.items()}


def save_tensors(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {key: mx.array(value) for key, value in tensors.items()}
    mx.eval(arrays)
    mx.save_safetensors(str(path), arrays, {"format": "pt"})
    return path


def write_tokenizer(folder, template=TEMPLATE):
    """Byte-level, with no merges."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder, config, tensors):
    folder = Path(folder)
    save_tensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_official(folder, moe=False, head=True, **overrides):
    """Float32, with the head in the shard."""
    tensors = official_trunk(moe) | (prefixed("mtp.", official_head(moe)) if head else {})
    return write_checkpoint(folder, qwen_config(moe, **overrides), tensors)


def write_converted(folder, moe=False, head=True, dtype=mx.bfloat16, bits=4, bits_for=None):
    """As mlx-lm converts it, with the raw head in a side file. `bits_for(path)` mixes widths."""
    import mlx.nn as nn
    from mlx.utils import tree_flatten
    from mlx_lm.utils import _get_classes

    config = qwen_config(moe)
    model_class, args_class = _get_classes(config)
    model = model_class(args_class.from_dict(qwen_config(moe)))
    tensors = {key: mx.array(value).astype(dtype) for key, value in official_trunk(moe).items()}
    model.load_weights(list(model.sanitize(tensors).items()))

    def settings(path, module):
        is_router = path.endswith(("mlp.gate", "shared_expert_gate"))
        width = (bits_for and bits_for(path)) or (8 if is_router else bits)
        return hasattr(module, "to_quantized") and {"group_size": 64, "bits": width}

    nn.quantize(model, class_predicate=settings)
    config["quantization"] = {"group_size": 64, "bits": bits}
    folder = write_checkpoint(folder, config, dict(tree_flatten(model.parameters())))
    if head:
        save_tensors(folder / "mtp.safetensors", prefixed("mtp.", official_head(moe)))
    return folder


def write_llama(folder, model_type="llama", **overrides):
    """Float32, built from mlx-lm's own model so that its tensor names are not ours."""
    from mlx.utils import tree_flatten
    from mlx_lm.utils import _get_classes

    config = {
        "model_type": model_type,
        "hidden_size": HIDDEN,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "vocab_size": VOCAB,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
    } | overrides
    model_class, args_class = _get_classes(config)
    random = _Random(2)
    for name, value in tree_flatten(model_class(args_class.from_dict(config)).parameters()):
        is_norm = "norm" in name
        random.add(name, value.shape, mean=float(is_norm), spread=0.2 if is_norm else None)
    return write_checkpoint(folder, config, random.tensors)
