"""What the head learns: the trunk's next-token distribution and state, over several draft steps."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_mtp.models.batch import Batch
from mlx_mtp.models.head import MTPHead
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.models.weights import Weights
from mlx_mtp.train.arithmetic import Arithmetic
from mlx_mtp.train.examples import Example
from mlx_mtp.train.unrolled import UnrolledKernels

Parameters = dict[str, mx.array]

# The full output matrix would cost several times the head. A batch scores its own tokens, the
# commonest ones, and a random few that keep rare tokens from being ranked too high.
_COMMON_TOKENS, _RANDOM_TOKENS = 2560, 1024
# Both distributions are sharpened, since only the likeliest tokens are ever drafted.
_TEMPERATURE = 0.7
_STATE_WEIGHT = 1.0
_LATER_STEP_WEIGHT = 0.7


class _FreshWeights(Weights):
    """Invents each tensor that the head asks for, and keeps it in `tensors`."""

    def tensor(self, name: str, shape: tuple[int, ...]) -> mx.array:
        key = mx.random.key(len(self.tensors))
        if len(shape) > 1:
            value = mx.random.normal(shape, key=key) * (0.5 * shape[-1] ** -0.5)
        else:
            value = mx.zeros(shape) if name == "bias" else mx.ones(shape)
        self.tensors[self.prefix + name] = value
        return value


def initial_parameters(trunk: Trunk, arithmetic: Arithmetic) -> Parameters:
    weights = _FreshWeights({}, UnrolledKernels(arithmetic), mx.float32)
    MTPHead(trunk, weights)
    return {**weights.tensors, "norm.weight": trunk.norm.gain.astype(mx.float32)}


def unroll(
    trunk: Trunk,
    arithmetic: Arithmetic,
    parameters: Parameters,
    examples: Sequence[Example],
    steps: int,
) -> list[mx.array]:
    """The head's output at each step. Row i of step k aims at the trunk's state i + k + 1."""
    kernels = UnrolledKernels(arithmetic)
    head = MTPHead(trunk, Weights(dict(parameters), kernels, mx.float32))
    batch = Batch(kernels, [head.make_cache() for _ in examples], [len(e.hidden) for e in examples])
    state = mx.concatenate([example.hidden for example in examples]).astype(mx.float32)
    tokens = np.concatenate([np.array(example.tokens)[1:] for example in examples])
    outputs = []
    for step in range(steps):
        # Rows that run off their example's end read the next one's tokens, and are not scored.
        embeddings = trunk.kernels.embed(mx.array(np.roll(tokens, -step)), trunk.embed_tokens)
        state = head(embeddings.astype(mx.float32), state, batch)
        outputs.append(state)
    return outputs


def commonest_tokens(examples: Sequence[Example], count: int) -> np.ndarray:
    """Where the data has fewer, the lowest ids follow: a tokenizer numbers common tokens first."""
    tokens = np.concatenate([np.array(example.tokens) for example in examples])
    return np.argsort(-np.bincount(tokens, minlength=count), kind="stable")[:count]


class Objective:
    def __init__(self, trunk: Trunk, arithmetic: Arithmetic, examples: Sequence[Example]) -> None:
        self.trunk = trunk
        self.arithmetic = arithmetic
        self.common = commonest_tokens(examples, min(_COMMON_TOKENS, trunk.vocab_size))

    def gradients(
        self,
        parameters: Parameters,
        examples: Sequence[Example],
        steps: int,
        rng: np.random.Generator,
    ) -> tuple[Parameters, mx.array]:
        """The gradients, and how often the first draft is the trunk's own choice."""
        matmul, softmax = self.arithmetic.matmul, self.arithmetic.softmax
        output_rows = self._output_rows(examples, rng) / _TEMPERATURE
        hidden = mx.concatenate([example.hidden for example in examples]).astype(mx.float32)
        teacher = softmax(matmul(hidden, output_rows.T))
        spread = hidden.var(axis=0).sum()
        agreement = []

        def loss(parameters: Parameters) -> mx.array:
            total = mx.array(0.0)
            outputs = unroll(self.trunk, self.arithmetic, parameters, examples, steps)
            for step, output in enumerate(outputs):
                rows = _scored_rows(examples, step)
                if not len(rows):
                    continue
                guess, target = output[rows], rows + step + 1
                # Cross-entropy's gradient is known, which saves differentiating a wide softmax.
                student, wanted = (
                    softmax(matmul(mx.stop_gradient(guess), output_rows.T)),
                    teacher[target],
                )
                pull = mx.stop_gradient(matmul(student - wanted, output_rows))
                distance = ((guess - hidden[target]) ** 2).sum() / spread
                step_loss = ((pull * guess).sum() + _STATE_WEIGHT * distance) / len(rows)
                total = total + _LATER_STEP_WEIGHT**step * step_loss
                agreement.append((student.argmax(axis=-1) == wanted.argmax(axis=-1)).mean())
            return total

        return mx.grad(loss)(parameters), agreement[0] if agreement else mx.array(0.0)

    def _output_rows(self, examples: Sequence[Example], rng: np.random.Generator) -> mx.array:
        seen = [np.array(example.tokens) for example in examples]
        others = rng.integers(self.trunk.vocab_size, size=_RANDOM_TOKENS)
        ids = np.unique(np.concatenate([self.common, others, *seen])).astype(np.uint32)
        return self.trunk.kernels.embed(mx.array(ids), self.trunk.lm_head).astype(mx.float32)


def _scored_rows(examples: Sequence[Example], step: int) -> mx.array:
    rows: list[int] = []
    first = 0
    for example in examples:
        rows += range(first + example.scored_from, first + len(example.hidden) - step - 1)
        first += len(example.hidden)
    return mx.array(rows, mx.int32)
