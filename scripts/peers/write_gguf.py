"""Write a Q4_0 GGUF. It runs in llama.cpp's environment: write_gguf.py FOLDER FILE

A Llama checkpoint in bfloat16 is quantized, and a Qwen3.5 config gets random weights. The file has
no tokenizer, since every engine is given the same token ids. The output matrix is Q4_0 too, where
llama.cpp's own tool would keep more bits, so that it reads as many bytes a token as MLX's 4 bits.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

Q4_0 = gguf.GGMLQuantizationType.Q4_0
_LLAMA_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def start(path: str, architecture: str, config: dict) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    return writer


def llama(path: str, folder: Path, config: dict) -> gguf.GGUFWriter:
    writer = start(path, "llama", config)
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    data = (folder / "model.safetensors").read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:body]).items():
        if name == "__metadata__":
            continue
        assert entry["dtype"] == "BF16"
        first, last = (body + offset for offset in entry["data_offsets"])
        bits = np.frombuffer(data[first:last], np.uint16).astype(np.uint32) << 16
        tensor = bits.view(np.float32).reshape(entry["shape"])
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring pairs, where the checkpoint pairs a head's halves.
            halves = tensor.reshape(-1, 2, head_dim // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        for old, new in _LLAMA_NAMES.items():
            name = name.replace(old, new)
        if tensor.ndim == 2:
            writer.add_tensor(name, gguf.quants.quantize(tensor, Q4_0), raw_dtype=Q4_0)
        else:
            writer.add_tensor(name, tensor)
    return writer


def random_qwen(path: str, config: dict) -> gguf.GGUFWriter:
    writer, random = start(path, "qwen35", config), np.random.SFC64(0)
    size, width, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    taps, value_dim = config["linear_conv_kernel_dim"], config["linear_value_head_dim"]
    channels = 2 * key_heads * config["linear_key_head_dim"] + heads * value_dim
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    rope = config["rope_parameters"]
    writer.add_rope_dimension_count(int(head_dim * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_inner_size(heads * value_dim)
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(key_heads)

    def matrix(name: str, outputs: int, inputs: int) -> None:
        """A block is a float16 scale and 32 codes. The scale keeps activations ordinary."""
        blocks = random.random_raw(outputs * inputs // 32 * 18 // 8).view(np.float16).reshape(-1, 9)
        blocks[:, 0] = (12 / 16**2 / inputs) ** 0.5
        blocks[::2, 0] *= -1  # the codes' mean is not 0
        writer.add_tensor(f"{name}.weight", blocks.view(np.uint8).reshape(outputs, -1), None, Q4_0)

    def filled(name: str, value: float, *shape: int) -> None:
        writer.add_tensor(name, np.full(shape, value, np.float32))

    for name in ["token_embd"] if config["tie_word_embeddings"] else ["token_embd", "output"]:
        matrix(name, config["vocab_size"], size)
    filled("output_norm.weight", 1, size)
    for index in range(config["num_hidden_layers"]):
        block = f"blk.{index}"
        norms = {"attn_norm": size, "post_attention_norm": size}
        matrices = {"ffn_gate": (width, size), "ffn_up": (width, size), "ffn_down": (size, width)}
        if (index + 1) % config["full_attention_interval"]:
            norms["ssm_norm"] = value_dim
            matrices |= {"attn_qkv": (channels, size), "attn_gate": (heads * value_dim, size)}
            matrices |= {"ssm_alpha": (heads, size), "ssm_beta": (heads, size)}
            matrices["ssm_out"] = (size, heads * value_dim)
            filled(f"{block}.ssm_conv1d.weight", 1 / taps, channels, taps)
            filled(f"{block}.ssm_dt.bias", 1, heads)
            filled(f"{block}.ssm_a", -1, heads)
        else:
            queries = config["num_attention_heads"] * head_dim
            keys = config["num_key_value_heads"] * head_dim
            norms |= {"attn_q_norm": head_dim, "attn_k_norm": head_dim}
            matrices |= {"attn_q": (2 * queries, size), "attn_output": (size, queries)}
            matrices |= {"attn_k": (keys, size), "attn_v": (keys, size)}
        for name, length in norms.items():
            filled(f"{block}.{name}.weight", 1, length)
        for name, shape in matrices.items():
            matrix(f"{block}.{name}", *shape)
    return writer


if __name__ == "__main__":
    source, target = Path(sys.argv[1]), sys.argv[2]
    settings = json.loads((source / "config.json").read_text())
    if "text_config" in settings:
        file = random_qwen(target, settings["text_config"])
    else:
        file = llama(target, source, settings)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
