"""The sizes of published Qwen models, and trunks of those sizes whose weights take no memory."""

from dataclasses import replace

import mlx.core as mx
from mlx_lm.models.qwen3_5 import TextModelArgs

from mlx_mtp.kernels.gpu.dispatch import Recorder
from mlx_mtp.models.batch import Batch
from mlx_mtp.models.qwen3_5 import Qwen35
from mlx_mtp.models.weights import Weights

# Bound now, so that a test which counts the waits of the product does not count these.
_EVAL = mx.eval

_COMMON = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 248320,
}


def _sizes(layers, hidden, heads, kv_heads, value_heads, **rest):
    return _COMMON | {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
        **rest,
    }


SIZES = {
    "Qwen3.5-4B": _sizes(32, 2560, 16, 4, 32, intermediate_size=9216, tie_word_embeddings=True),
    "Qwen3.5-9B": _sizes(32, 4096, 16, 4, 32, intermediate_size=12288),
    "Qwen3.6-27B": _sizes(64, 5120, 24, 4, 48, intermediate_size=17408),
    "Qwen3.6-35B-A3B": _sizes(
        40,
        2048,
        16,
        2,
        32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
}


def arguments(name):
    return TextModelArgs.from_dict({"model_type": "qwen3_5_text", **SIZES[name]})


def hollow(array):
    """An evaluated array of the same shape and type, all of whose elements are one zero."""
    stand_in = mx.broadcast_to(mx.array(0, array.dtype), array.shape)
    _EVAL(stand_in)
    return stand_in


class _HollowWeights(Weights):
    """As mlx-community's conversions: 4 bits, with 8-bit routers."""

    def tensor(self, name, shape):
        return hollow(mx.zeros(shape, mx.bfloat16))

    def matrix(self, name, shape, has_bias=False):
        self.quantize_to = 8 if name in ("gate", "shared_expert_gate") else 4
        return super().matrix(name, shape, has_bias)


def hollow_trunk(name, kernels):
    def pack(matrix):
        parts = {part: hollow(getattr(matrix, part)) for part in ("weight", "scales", "biases")}
        return replace(matrix, **parts)

    kernels.pack = pack
    return Qwen35(arguments(name), _HollowWeights({}, kernels, mx.bfloat16))


def operations_of(name):
    """Every operation of one pass, as the model's own code asks for it."""
    recorder = Recorder()
    trunk = hollow_trunk(name, recorder)
    trunk.logits(trunk(mx.zeros(1, mx.uint32), Batch(recorder, [trunk.make_cache()], [1])))
    return list(recorder.operations.values())
