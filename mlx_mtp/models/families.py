"""The table of families: a config's `model_type`, mlx-lm's module for it, and our trunk."""

from mlx_mtp.models.llama import Llama
from mlx_mtp.models.qwen3_5 import Qwen35
from mlx_mtp.models.trunk import Trunk

FAMILIES: dict[str, tuple[str, type[Trunk]]] = {
    "llama": ("llama", Llama),
    "mistral": ("llama", Llama),
    "qwen2": ("qwen2", Llama),
    "qwen3": ("qwen3", Llama),
    "qwen3_5": ("qwen3_5", Qwen35),
    "qwen3_5_text": ("qwen3_5", Qwen35),
    "qwen3_5_moe": ("qwen3_5_moe", Qwen35),
    "qwen3_5_moe_text": ("qwen3_5_moe", Qwen35),
}
