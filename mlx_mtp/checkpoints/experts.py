"""The three ways that checkpoints store experts, brought to MLX's."""

import re
from collections import defaultdict

import mlx.core as mx

from mlx_mtp.models.weights import WeightsError

_ONE_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(.*)")
_FUSED = re.compile(r"(.*)\.experts\.(gate_up_proj|down_proj)(?:\.(weight|scales|biases))?")


def stack_experts(tensors: dict[str, mx.array]) -> dict[str, mx.array]:
    """Rename per-expert and fused tensors to `switch_mlp.{gate,up,down}_proj`."""
    result = {}
    separate: dict[str, dict[int, mx.array]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if match := _ONE_EXPERT.fullmatch(key):
            separate[f"{match[1]}.switch_mlp.{match[3]}"][int(match[2])] = tensor
        elif match := _FUSED.fullmatch(key):
            parts = {"down_proj": tensor}
            if match[2] == "gate_up_proj":
                half = tensor.shape[-2] // 2
                parts = {"gate_proj": tensor[..., :half, :], "up_proj": tensor[..., half:, :]}
            for name, part in parts.items():
                result[f"{match[1]}.switch_mlp.{name}.{match[3] or 'weight'}"] = part
        else:
            result[key] = tensor
    for key, experts in separate.items():
        if len({expert.shape for expert in experts.values()}) > 1 or max(experts) >= len(experts):
            raise WeightsError(f"the experts of {key} are incomplete or differ in shape")
        in_order = [experts[index] for index in range(len(experts))]
        # They are still unread, and a GPU that waits for a slow disk times out.
        result[key] = mx.stack(in_order, stream=mx.Device(mx.cpu))
    return result
