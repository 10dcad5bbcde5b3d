"""Models of a real shape with random 4-bit weights. They write nonsense at the real speed."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5, qwen3_5_moe
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from mlx_mtp.bench import machine, stock
from mlx_mtp.bench.shapes import SHAPES, Shape
from mlx_mtp.checkpoints.arrays import materialize
from mlx_mtp.checkpoints.head_files import build_head
from mlx_mtp.checkpoints.loader import Model
from mlx_mtp.checkpoints.rehearsal import prepare
from mlx_mtp.checkpoints.trunks import build_trunk
from mlx_mtp.drafters.mtp import MTPDrafter
from mlx_mtp.errors import MTPError
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.models.draft_vocabulary import FIRST_TOKENS

_BITS, _GROUP_SIZE = 4, 64


def synthetic_model(name: str, kernels: Kernels, shape: Shape | None = None) -> Model:
    """With a head of Qwen's form."""
    shape = shape or SHAPES[name]
    outline = stock_outline(shape)
    needed, spare = machine.bytes_to_run(stock.weight_bytes(outline)), machine.spare_bytes()
    if needed > spare:
        raise MTPError(
            f"The {name} shape needs about {needed / 1e9:.1f} GB, and this machine has "
            f"{spare / 1e9:.1f} GB to spare. Give --synthetic a smaller shape."
        )
    tensors = _favouring_common_tokens(random_tensors(outline))
    trunk = build_trunk(shape.config(), tensors, kernels, name)
    drafter = MTPDrafter(trunk, build_head(trunk, random_tensors(head_outline(outline)), "shifted"))
    materialize([trunk, drafter])
    prepare(trunk)
    prepare(trunk, drafter)
    return Model(f"{name} shape with random 4-bit weights", Path(), trunk, drafter)


def blank_tokenizer() -> Any:
    """It gives no text, and no token ends an answer."""
    empty = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    return TokenizerWrapper(PreTrainedTokenizerFast(tokenizer_object=empty), eos_token_ids=[])


def stock_outline(shape: Shape) -> Any:
    """mlx-lm's model as its converter would quantize it. Being lazy, it takes no memory."""
    module = qwen3_5_moe if shape.num_experts else qwen3_5
    model = module.Model(module.ModelArgs.from_dict(shape.config()))
    model.set_dtype(mx.bfloat16)
    settings = model.quant_predicate or (lambda path, layer: True)

    def quantized(path: str, layer: Any) -> Any:
        return hasattr(layer, "to_quantized") and settings(path, layer)

    nn.quantize(model, _GROUP_SIZE, _BITS, class_predicate=quantized)
    model.eval()
    return model


def head_outline(outline: Any) -> Any:
    """A head's layer has the form of the trunk's last, which is one of full attention."""
    head, layer = nn.Module(), outline.layers[-1]
    size = layer.input_layernorm.weight.size
    head.layers, head.fc = [layer], nn.QuantizedLinear(2 * size, size, False, _GROUP_SIZE, _BITS)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[name] = nn.RMSNorm(size)
    head.set_dtype(mx.bfloat16)
    return head


def fill_stock(outline: Any) -> None:
    outline.load_weights(list(random_tensors(outline).items()))


def _favouring_common_tokens(tensors: dict[str, mx.array]) -> dict[str, mx.array]:
    """Most real text is of common tokens, and a head then drafts from those alone."""
    outputs = "lm_head" if any(".lm_head." in name for name in tensors) else "embed_tokens"
    for name, value in tensors.items():
        if name.endswith((f"{outputs}.scales", f"{outputs}.biases")):
            is_common = mx.arange(len(value))[:, None] < FIRST_TOKENS
            tensors[name] = mx.where(is_common, value, value / 2)
    return tensors


def random_tensors(outline: Any) -> dict[str, mx.array]:
    """Codes are drawn directly, and scaled so that activations keep an ordinary size."""
    random, tensors = np.random.SFC64(0), dict(tree_flatten(outline.parameters()))
    for path, layer in outline.named_modules():
        if "scales" in layer:
            codes = random.random_raw(layer.weight.size // 2).view(np.uint32)
            levels, inputs = 2**layer.bits, layer.scales.shape[-1] * layer.group_size
            scale = (12 / levels**2 / inputs) ** 0.5  # uniform codes have variance levels² / 12
            tensors[f"{path}.weight"] = mx.array(codes.reshape(layer.weight.shape))
            for part, value in (("scales", scale), ("biases", -scale * (levels - 1) / 2)):
                # Contiguous, or a constant would take one number's memory and no time to read.
                filled = mx.contiguous(mx.full(layer.scales.shape, value, layer.scales.dtype))
                tensors[f"{path}.{part}"] = filled
    return tensors
