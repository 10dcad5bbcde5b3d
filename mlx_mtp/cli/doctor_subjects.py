"""The operations that `doctor` examines: those of a user's model, or of a few random layers."""

from types import SimpleNamespace

import mlx.core as mx

from mlx_mtp.checkpoints.arrays import materialize
from mlx_mtp.checkpoints.loader import Model
from mlx_mtp.checkpoints.rehearsal import rehearse
from mlx_mtp.drafters.assistant import AssistantDrafter
from mlx_mtp.drafters.interface import Drafter
from mlx_mtp.kernels.gpu.dispatch import Recorder
from mlx_mtp.kernels.gpu.operation import Operation
from mlx_mtp.kernels.interface import Packed
from mlx_mtp.kernels.reference import ReferenceKernels
from mlx_mtp.models.qwen3_5 import Qwen35
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import Weights

# Stock MLX on a CPU would take minutes over a whole vocabulary.
_MOST_LOGITS_ON_A_CPU = 2048

_COMMON = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "rope_theta": 1e7,
    "rope_scaling": None,
    "max_position_embeddings": 4096,
    "attention_bias": False,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
# The layers of Qwen3.5-9B, with a shorter vocabulary.
_GPU_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 32768,
}
_CPU_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "vocab_size": 1024,
}


class _RandomWeights(Weights):
    def tensor(self, name: str, shape: tuple[int, ...]) -> mx.array:
        key = mx.random.key(len(self.prefix + name))
        if len(shape) == 1:
            return mx.random.uniform(0.5, 1.0, shape, key=key)
        return mx.random.normal(shape, self.dtype, scale=shape[-1] ** -0.5, key=key)


def of_random_layers() -> tuple[str, list[Operation]]:
    """Four dense 4-bit layers and one with experts, which between them use every kernel."""
    sizes, dtype = (_GPU_SIZES, mx.bfloat16) if _on_gpu() else (_CPU_SIZES, mx.float32)
    weights = _RandomWeights({}, ReferenceKernels(), dtype, quantize_to=4)
    recorder = Recorder()
    for mixture in ({"num_experts": 0}, {"num_experts": 16, "num_hidden_layers": 1}):
        trunk = Qwen35(SimpleNamespace(**_COMMON | sizes | mixture), weights)
        materialize(trunk)
        _record(recorder, trunk)
    recorder.note_pick()
    return f"random 4-bit layers of width {trunk.hidden_size}", list(recorder.operations.values())


def of_model(model: Model) -> tuple[list[Operation], list[Operation]]:
    """The trunk's operations and the drafter's own, as a load rehearses them. It spoils `model`."""
    alone, both, drafter = Recorder(), Recorder(), model.drafter
    if isinstance(drafter, AssistantDrafter) and drafter.head.lm_head is not None:
        drafter.head.lm_head = _affordable(drafter.head.lm_head)
    _record(alone, model.trunk)
    _record(both, model.trunk, drafter)
    own = [op for key, op in both.operations.items() if key not in alone.operations]
    alone.note_pick()
    return list(alone.operations.values()), own


def _record(recorder: Recorder, trunk: Trunk, drafter: Drafter | None = None) -> None:
    trunk.kernels, trunk.lm_head = recorder, _affordable(trunk.lm_head)
    rehearse(trunk, drafter)


def _affordable(lm_head: Packed) -> Packed:
    if _on_gpu():
        return lm_head
    return ReferenceKernels().first_outputs(lm_head, _MOST_LOGITS_ON_A_CPU)


def _on_gpu() -> bool:
    return mx.default_device() == mx.gpu
