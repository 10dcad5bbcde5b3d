"""The table of families: a config's `model_type`, mlx-lm's module for it, and our trunk."""

from mlx_mtp.models.deepseek_v3 import DeepseekV3
from mlx_mtp.models.gemma4 import Gemma4
from mlx_mtp.models.glm import Glm4Moe, Glm4MoeLite
from mlx_mtp.models.llama import Llama
from mlx_mtp.models.mimo import MiMo
from mlx_mtp.models.nemotron_h import NemotronH
from mlx_mtp.models.qwen3_5 import Qwen35
from mlx_mtp.models.qwen3_next import Qwen3Next
from mlx_mtp.models.trunk import Trunk

FAMILIES: dict[str, tuple[str, type[Trunk]]] = {
    "gemma4": ("gemma4", Gemma4),
    "gemma4_unified": ("gemma4", Gemma4),
    "gemma4_text": ("gemma4_text", Gemma4),
    "llama": ("llama", Llama),
    "mistral": ("llama", Llama),
    "qwen2": ("qwen2", Llama),
    "qwen3": ("qwen3", Llama),
    "qwen3_5": ("qwen3_5", Qwen35),
    "qwen3_5_text": ("qwen3_5", Qwen35),
    "qwen3_5_moe": ("qwen3_5_moe", Qwen35),
    "qwen3_5_moe_text": ("qwen3_5_moe", Qwen35),
    "qwen3_next": ("qwen3_next", Qwen3Next),
    "deepseek_v3": ("deepseek_v3", DeepseekV3),
    "deepseek_v32": ("deepseek_v32", DeepseekV3),
    "glm4_moe": ("glm4_moe", Glm4Moe),
    "glm4_moe_lite": ("glm4_moe_lite", Glm4MoeLite),
    "glm_moe_dsa": ("glm_moe_dsa", DeepseekV3),
    "nemotron_h": ("nemotron_h", NemotronH),
    "mimo": ("mimo", MiMo),
}
