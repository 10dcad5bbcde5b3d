"""What every family's trunk has: an embedding, a stack of layers, a norm and an output matrix."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import mlx.core as mx

from mlx_mtp.cache.stack import Cache
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.operands import Norm
from mlx_mtp.models.batch import Batch
from mlx_mtp.models.head_layout import OWN_LAYOUT, HeadLayout
from mlx_mtp.models.layers import Layer
from mlx_mtp.models.weights import Weights, WeightsError


class Trunk(ABC):
    """A family subclasses this. `args` is mlx-lm's config object for the text model."""

    # False when a layer runs a stock op whose bits may change with the rows in its pass.
    row_invariant: ClassVar[bool] = True
    # False when the cache cannot undo a rejected draft.
    can_draft = True
    # Whether the family's original files store a norm's gain minus 1.
    zero_centred_norms: ClassVar[bool] = False
    # The publisher's sampling settings, with thinking on (True) and off (False).
    published_sampling: ClassVar[Mapping[bool, Mapping[str, float]]] = {}
    head_layout: ClassVar[HeadLayout] = OWN_LAYOUT
    # True when the family is published with a head, although no config says so.
    always_has_head: ClassVar[bool] = False
    # `train-head` follows a head only through the kernels' own attention.
    can_train_head: ClassVar[bool] = True
    # The names of tensors and settings in mlx-lm's model.
    body_name: ClassVar[str] = "model"
    embedding_name: ClassVar[str] = "embed_tokens"
    norm_name: ClassVar[str] = "norm"
    eps_name: ClassVar[str] = "rms_norm_eps"

    def __init__(self, args: Any, weights: Weights) -> None:
        self.args = args
        self.kernels = weights.kernels
        self.dtype = weights.dtype
        self.hidden_size: int = args.hidden_size
        self.vocab_size: int = args.vocab_size
        self.eps: float = getattr(args, self.eps_name)
        self.context_length: int | None = _context_length(args)

        body, shape = weights[self.body_name], (args.vocab_size, args.hidden_size)
        self.embed_tokens = self.kernels.pack(body.matrix(self.embedding_name, shape))
        self.lm_head = self.embed_tokens
        if not getattr(args, "tie_word_embeddings", False):
            self.lm_head = self.kernels.pack(weights.matrix("lm_head", shape))
        self.layers = [self.make_layer(body["layers"][i], i) for i in range(args.num_hidden_layers)]
        self.norm = body.norm(self.norm_name, args.hidden_size, self.eps)

    @classmethod
    def sanitize(cls, stock: Any, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        """A checkpoint's tensors as `stock`, mlx-lm's empty model, names and shapes them."""
        return stock.sanitize(tensors)

    @classmethod
    def from_stock(cls, stock: Any, weights: Weights) -> Self:
        return cls(getattr(stock, "language_model", stock).args, weights)

    @abstractmethod
    def make_layer(self, weights: Weights, index: int) -> Layer: ...

    def make_head_layers(self, weights: Weights) -> list[Layer]:
        """The layers of this family's MTP head, from the head's `layers`."""
        raise WeightsError("this family takes no MTP head")

    @property
    def exact(self) -> bool:
        """Whether a row's logits have the same bits whatever other rows share its pass."""
        return self.row_invariant and self.kernels.exact

    def make_cache(self) -> Cache:
        return make_cache(self.layers)

    def embed(self, kernels: Kernels, tokens: mx.array) -> mx.array:
        x = kernels.embed(tokens, self.embed_tokens)
        # MXFP4 and NVFP4 rows unpack to bfloat16, whatever the model's type.
        return x.astype(self.dtype) if x.dtype == mx.bfloat16 else x

    def __call__(self, tokens: mx.array, batch: Batch) -> mx.array:
        """The hidden states of `tokens`, after the final norm."""
        return run_layers(self.layers, self.norm, self.embed(batch.kernels, tokens), batch)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.kernels.matmul(hidden, self.lm_head, dtype=mx.float32)


def _context_length(args: Any) -> int | None:
    """YaRN is turned on by adding its settings to a config, usually with the old limit left in."""
    scaling = getattr(args, "rope_scaling", None) or {}
    length = getattr(args, "max_position_embeddings", None)
    if length and "yarn" in (scaling.get("type"), scaling.get("rope_type")):
        original = scaling.get("original_max_position_embeddings", length)
        return max(length, int(original * scaling["factor"]))
    return length


def make_cache(layers: Sequence[Layer]) -> Cache:
    return Cache([layer.mixer.make_cache() for layer in layers if layer.mixer is not None])


def run_layers(layers: Sequence[Layer], norm: Norm, x: mx.array, batch: Batch) -> mx.array:
    # Submitting as it goes keeps a GPU busy while Python builds the rest of the pass.
    every, cached = batch.kernels.layers_per_submit, 0
    for index, layer in enumerate(layers):
        if every and index and index % every == 0:
            mx.async_eval(x)
        x = layer(x, batch, cached)
        cached += layer.mixer is not None
    for cache, rows in zip(batch.caches, batch.rows, strict=True):
        cache.length += rows
    return batch.kernels.rms_norm(x, norm)
