"""What every family's trunk has: an embedding, a stack of layers, a norm and an output matrix."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import mlx.core as mx

from mlx_mtp.cache.stack import Cache
from mlx_mtp.kernels.operands import Norm
from mlx_mtp.models.batch import Batch
from mlx_mtp.models.layers import DecoderLayer
from mlx_mtp.models.weights import Weights


class Trunk(ABC):
    """A family subclasses this. `args` is mlx-lm's config object for the text model."""

    # Whether the family's original files store a norm's gain minus 1.
    zero_centred_norms: ClassVar[bool] = False
    # The publisher's sampling settings, with thinking on (True) and off (False).
    published_sampling: ClassVar[Mapping[bool, Mapping[str, float]]] = {}

    def __init__(self, args: Any, weights: Weights) -> None:
        self.args = args
        self.kernels = weights.kernels
        self.dtype = weights.dtype
        self.hidden_size: int = args.hidden_size
        self.vocab_size: int = args.vocab_size
        self.context_length: int | None = _context_length(args)

        body, shape = weights["model"], (args.vocab_size, args.hidden_size)
        self.embed_tokens = self.kernels.pack(body.matrix("embed_tokens", shape))
        self.lm_head = self.embed_tokens
        if not args.tie_word_embeddings:
            self.lm_head = self.kernels.pack(weights.matrix("lm_head", shape))
        self.layers = [self.make_layer(body["layers"][i], i) for i in range(args.num_hidden_layers)]
        self.norm = body.norm("norm", args.hidden_size, args.rms_norm_eps)

    @abstractmethod
    def make_layer(self, weights: Weights, index: int) -> DecoderLayer: ...

    @abstractmethod
    def make_head_layer(self, weights: Weights) -> DecoderLayer:
        """The full-attention layer of this family's MTP head."""

    def make_cache(self) -> Cache:
        return Cache([layer.mixer.make_cache() for layer in self.layers])

    def __call__(self, tokens: mx.array, batch: Batch) -> mx.array:
        """The hidden states of `tokens`, after the final norm."""
        x = batch.kernels.embed(tokens, self.embed_tokens)
        return run_layers(self.layers, self.norm, x, batch)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.kernels.matmul(hidden, self.lm_head, dtype=mx.float32)


def _context_length(args: Any) -> int | None:
    """YaRN is turned on by adding its settings to a config, usually with the old limit left in."""
    scaling, length = args.rope_scaling or {}, args.max_position_embeddings
    if length and "yarn" in (scaling.get("type"), scaling.get("rope_type")):
        original = scaling.get("original_max_position_embeddings", length)
        return max(length, int(original * scaling["factor"]))
    return length


def run_layers(layers: Sequence[DecoderLayer], norm: Norm, x: mx.array, batch: Batch) -> mx.array:
    # Submitting as it goes keeps a GPU busy while Python builds the rest of the pass.
    every = batch.kernels.layers_per_submit
    for index, layer in enumerate(layers):
        if every and index and index % every == 0:
            mx.async_eval(x)
        x = layer(x, batch, index)
    for cache, rows in zip(batch.caches, batch.rows, strict=True):
        cache.length += rows
    return batch.kernels.rms_norm(x, norm)
