"""A Qwen3.5-family GGUF in MLX's terms: its config, tensors, head and tokenizer.

llama.cpp's converter renames tensors, adds 1 to the norms (as MLX wants too), stores -exp(A_log),
drops axes of length 1, and lists the gated-delta value heads in turn across the key heads.
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mtp.checkpoints.gguf_file import Gguf, GgufTensor, read_gguf
from mlx_mtp.checkpoints.head_files import HeadFiles
from mlx_mtp.checkpoints.tensor_writer import Deferred, Pending
from mlx_mtp.errors import MTPError

_MODEL_TYPES = {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
_SETTINGS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_DENSE_SETTINGS = {"intermediate_size": "feed_forward_length"}
_SPARSE_SETTINGS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_HEAD_NAMES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_TRUNK_COPIES = ("nextn.embed_tokens", "nextn.shared_head_head")
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{
        f"ffn_{x}{suffix}": f"mlp.{owner}{x}_proj"
        for x in ("gate", "up", "down")
        for suffix, owner in (("", ""), ("_exps", "switch_mlp."), ("_shexp", "shared_expert."))
    },
}
_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # kinds of token


def gguf_config(gguf: Gguf) -> dict[str, Any]:
    """As the original's config.json would give it, without the vision tower."""
    kind = _MODEL_TYPES.get(gguf.architecture)
    if kind is None:
        raise MTPError(
            f"{gguf.path} is a {gguf.architecture!r} GGUF, and only those of Qwen3.5, 3.6 and 3.8 "
            "are imported. Use the model's original weights, or an MLX conversion."
        )

    def setting(key: str, default: Any = None) -> Any:
        return _metadata(gguf, f"{gguf.architecture}.{key}", default)

    keys = _SETTINGS | (_SPARSE_SETTINGS if kind.endswith("moe") else _DENSE_SETTINGS)
    text = {name: setting(key) for name, key in keys.items()}
    if not all(isinstance(value, int | float) and value > 0 for value in text.values()):
        raise MTPError(f"The sizes in the header of {gguf.path} are damaged. Download it again.")
    heads, interval = setting("nextn_predict_layers", 0), setting("full_attention_interval", 4)
    rope = {
        "rope_type": "default",
        "rope_theta": setting("rope.freq_base"),
        "partial_rotary_factor": setting("rope.dimension_count") / text["head_dim"],
        "mrope_section": setting("rope.dimension_sections", [11, 11, 10])[:3],
        "mrope_interleaved": True,
    }
    if setting("rope.scaling.type", "none") != "none":
        rope["rope_type"] = setting("rope.scaling.type")
        rope["factor"] = setting("rope.scaling.factor")
        rope["original_max_position_embeddings"] = setting("rope.scaling.original_context_length")
    is_tied = "output.weight" not in gguf.tensors
    text |= {
        "model_type": f"{kind}_text",
        "dtype": "bfloat16",
        "num_hidden_layers": setting("block_count") - heads,
        "mtp_num_hidden_layers": heads,
        "full_attention_interval": interval,
        "linear_value_head_dim": setting("ssm.inner_size") // text["linear_num_value_heads"],
        "vocab_size": len(_metadata(gguf, "tokenizer.ggml.tokens")),
        "tie_word_embeddings": is_tied,
        "rope_parameters": rope,
    }
    config = {"model_type": kind, "text_config": text, "tie_word_embeddings": is_tied}
    tokens = _metadata(gguf, "tokenizer.ggml.tokens")
    config["eos_token_id"] = [
        i for i, t in enumerate(tokens) if t in ("<|im_end|>", "<|endoftext|>")
    ]
    base = str(_metadata(gguf, "general.base_model.0.repo_url", "")).partition("huggingface.co/")[2]
    return config | ({"_name_or_path": base} if base else {})


def has_trunk(gguf: Gguf) -> bool:
    return "blk.0.attn_norm.weight" in gguf.tensors


def head_names(gguf: Gguf) -> list[str]:
    """The tensors of the first block that is a head."""
    markers = (name for name in gguf.tensors if name.endswith(".nextn.enorm.weight"))
    block = min(markers, default="").removesuffix("nextn.enorm.weight")
    return [name for name in gguf.tensors if block and name.startswith(block)]


class GgufHead(HeadFiles):
    def tensors(self) -> dict[str, mx.array]:
        gguf = read_gguf(self.main)
        tensors: dict[str, Deferred] = {}
        for name in head_names(gguf):
            rest = name.split(".", 2)[2]
            if rest.startswith("nextn.") and not rest.startswith(_TRUNK_COPIES):
                tensors |= _renamed(gguf, name, rest, _HEAD_NAMES, "")
            elif not rest.startswith("nextn."):
                tensors |= _renamed(gguf, name, rest, _LAYER_NAMES, "layers.0.")
        return {key: tensor.read() for key, tensor in tensors.items()}


def trunk_tensors(gguf: Gguf) -> dict[str, Pending]:
    """By mlx-lm's names. None is read yet."""
    layers = gguf_config(gguf)["text_config"]["num_hidden_layers"]
    tensors: dict[str, Pending] = {}
    for name in gguf.tensors:
        block = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
        if block is None:
            tensors |= _renamed(gguf, name, name, _OUTER_NAMES, "language_model.")
        elif int(block[1]) < layers:
            prefix = f"language_model.model.layers.{block[1]}."
            tensors |= _renamed(gguf, name, block[2], _LAYER_NAMES, prefix)
    return tensors


def _renamed(
    gguf: Gguf, name: str, rest: str, names: dict[str, str], prefix: str
) -> dict[str, Deferred]:
    tensor, stem = gguf.tensors[name], rest.removesuffix(".weight")
    dtype = mx.float32 if tensor.type == "F32" else mx.bfloat16
    if stem == "ffn_gate_up_exps":
        experts, rows, columns = tensor.shape
        return {
            f"{prefix}mlp.switch_mlp.{part}_proj.weight": Deferred(
                (experts, rows // 2, columns), dtype, partial(_read_half, tensor, dtype, half)
            )
            for half, part in enumerate(("gate", "up"))
        }
    if stem not in names:
        raise MTPError(
            f"{gguf.path} has a tensor, {name}, that mlx-mtp cannot place. "
            "Use another quantization of it, such as Q8_0, or the original weights."
        )
    shapes = {"ssm_conv1d": (*tensor.shape, 1), "ffn_gate_inp_shexp": (1, tensor.shape[-1])}
    shape = shapes.get(stem, tensor.shape)

    def read() -> mx.array:
        return _restored(gguf, stem, tensor.read(dtype)).reshape(shape)

    return {prefix + names[stem] + rest.removeprefix(stem): Deferred(shape, dtype, read)}


def _read_half(tensor: GgufTensor, dtype: mx.Dtype, half: int) -> mx.array:
    return mx.split(tensor.read(dtype), 2, axis=1)[half]


def _restored(gguf: Gguf, stem: str, tensor: mx.array) -> mx.array:
    """With the value heads grouped by key head again, and A_log a logarithm."""
    if not _LAYER_NAMES.get(stem, "").startswith("linear_attn") or stem == "ssm_norm":
        return tensor
    keys, key_width, values = (
        gguf.metadata[f"{gguf.architecture}.ssm.{key}"]
        for key in ("group_count", "state_size", "time_step_rank")
    )
    axis = 1 if stem == "ssm_out" else 0
    first = 2 * keys * key_width if stem in ("attn_qkv", "ssm_conv1d") else 0  # after q and k
    stored = mx.arange(first, tensor.shape[axis]).reshape(values // keys, keys, -1)
    tensor = mx.take(
        tensor, mx.concatenate([mx.arange(first), stored.swapaxes(0, 1).flatten()]), axis
    )
    return mx.log(-tensor) if stem == "ssm_a" else tensor


def write_tokenizer(gguf: Gguf, folder: Path) -> None:
    """A GGUF holds the vocabulary and merges. How to split text comes from transformers."""
    from tokenizers import AddedToken
    from transformers import Qwen3_5Tokenizer

    tokens, kinds, merges = (
        _metadata(gguf, f"tokenizer.ggml.{key}") for key in ("tokens", "token_type", "merges")
    )
    # Unused ids only pad the vocabulary to the embedding's size.
    vocabulary = {token: i for i, token in enumerate(tokens) if kinds[i] != _UNUSED}
    pairs = [tuple(merge.split(" ", 1)) for merge in merges]
    tokenizer = Qwen3_5Tokenizer(vocabulary, pairs).backend_tokenizer
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind == _CONTROL, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokens[_metadata(gguf, "tokenizer.ggml.eos_token_id")],
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    if template := gguf.metadata.get("tokenizer.chat_template"):
        (folder / "chat_template.jinja").write_text(template, "utf-8")


def _metadata(gguf: Gguf, key: str, default: Any = None) -> Any:
    if (value := gguf.metadata.get(key, default)) is None:
        raise MTPError(f"The header of {gguf.path} lacks {key}. Use a newer GGUF of the model.")
    return value
