"""What a family calls its head's tensors. They are renamed to Qwen's, which `MTPHead` reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

EMBEDDING_NORM = "pre_fc_norm_embedding."


@dataclass(frozen=True)
class HeadLayout:
    """`renames` maps how a published name starts to how ours does. The first match counts.

    An empty replacement marks a copy of a trunk tensor, which is not read.
    """

    renames: Mapping[str, str] = field(default_factory=lambda: {EMBEDDING_NORM: EMBEDDING_NORM})
    # Whether `fc` takes the hidden state before the embedding.
    hidden_first: bool = False
    # Whether a tensor for each expert marks an original file, and so norms stored minus 1.
    raw_if_unstacked: bool = False

    @property
    def marker(self) -> str:
        """Every head has this tensor, and what precedes it in the name is the head's prefix."""
        return next(old for old, new in self.renames.items() if new == EMBEDDING_NORM) + "weight"

    def rename(self, name: str) -> str | None:
        for old, new in self.renames.items():
            if name.startswith(old):
                return new + name.removeprefix(old) if new else None
        return name


OWN_LAYOUT = HeadLayout()
# DeepSeek-V3 and GLM store the head as one more layer of the trunk.
EXTRA_LAYER = HeadLayout(
    {
        "enorm.": EMBEDDING_NORM,
        "hnorm.": "pre_fc_norm_hidden.",
        "eh_proj.": "fc.",
        "shared_head.norm.": "norm.",
        "shared_head.head.": "",
        "embed_tokens.": "",
        # As mlx-vlm's head repos have them.
        "shared_head_norm.": "norm.",
        "mtp_block.": "layers.0.",
        "": "layers.0.",
    }
)
