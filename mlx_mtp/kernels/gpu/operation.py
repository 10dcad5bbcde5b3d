"""One operation of a decode pass at one size: the unit that is checked, timed and chosen for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from mlx_mtp.kernels.interface import Kernels, Packed
from mlx_mtp.kernels.operands import Matrix
from mlx_mtp.kernels.reference import ReferenceKernels
from mlx_mtp.metal.library import Library

Arrays = Sequence[mx.array]
State = tuple[Any, ...]
# One way to run an operation: (operand, inputs, state) -> (outputs, state). Inputs and outputs
# have a row each. The operand is the weights and settings; the state goes on to the next rows.
Variant = Callable[[Any, Arrays, State], tuple[Arrays, State]]
Pack = Callable[[Matrix], Packed]

# The name of our only variant, where there is one.
OURS = "metal"
STOCK = "stock"
STOCK_BY_ROW = "stock, row by row"


class DecodeReference(ReferenceKernels):
    """The reference, except that it never sorts experts, which would tie a row to the others."""

    def gather_matmul(
        self, x: mx.array, experts: Packed, ids: mx.array, *, swiglu: bool = False
    ) -> mx.array:
        y = self.gather_product(x, experts, ids, is_sorted=False)
        return (self.swiglu(y) if swiglu else y).astype(x.dtype)


_REFERENCE = DecodeReference()


class Operation(ABC):
    """`operands` holds one for each call seen, such as the same projection in every layer."""

    name: ClassVar[str]
    # Whether MLX's source shows stock to be row-invariant, so that it needs no kernel of ours.
    stock_is_invariant: ClassVar[bool] = False

    def __init__(self, operand: Any, inputs: Arrays) -> None:
        self.operands = [operand]
        self.forms = [(x.shape[1:], x.dtype) for x in inputs]
        self.identity = repr((self.name, self.signature(operand), self.forms))

    @property
    def operand(self) -> Any:
        return self.operands[0]

    @property
    def label(self) -> str:
        return f"{self.name} {self.size()}"

    @staticmethod
    @abstractmethod
    def signature(operand: Any) -> tuple[object, ...]:
        """With the inputs' shapes and types, all that decides which code runs."""

    def size(self) -> str:
        """The size, for people."""
        return str(self.forms[0][0][-1])

    @abstractmethod
    def through(
        self, kernels: Kernels, operand: Any, inputs: Arrays, state: State
    ) -> tuple[Arrays, State]:
        """Run by way of a back end's interface."""

    def stock(self, operand: Any, inputs: Arrays, state: State) -> tuple[Arrays, State]:
        return self.through(_REFERENCE, operand, inputs, state)

    def stock_by_row(self, operand: Any, inputs: Arrays, state: State) -> tuple[Arrays, State]:
        """Invariant whatever MLX does, at a cost that grows with the rows."""
        return in_passes(self.stock, operand, inputs, state, [1] * len(inputs[0]))

    def own_variants(self, library: Library) -> dict[str, Variant]:
        """Our kernels for it. They are asked for only if nothing is `uncovered`."""
        return {}

    def uncovered(self) -> str | None:
        """What keeps our kernels from serving this size, if anything."""
        return None

    def variants(self, library: Library) -> dict[str, Variant]:
        own = {} if self.uncovered() else self.own_variants(library)
        return {**own, STOCK: self.stock, STOCK_BY_ROW: self.stock_by_row}

    def alternatives(self) -> list["Operation"]:
        """What an option of a later call can put in this one's place."""
        return []

    def packed(self, operand: Any, pack: Pack) -> Any:
        """The operand in another back end's layout."""
        return operand

    def unrounded(self) -> Any:
        """The operand that asks for float32 outputs. Rounding would hide most changed bits."""
        return self.operand

    def widen(self, inputs: Arrays) -> Arrays:
        """The inputs that make stock work in float32."""
        return [x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x for x in inputs]

    def evidence(self, inputs: Arrays) -> Arrays:
        """Results inside the stock op whose bits must hold too, where its outputs show little."""
        return []

    def comparable(self, inputs: Arrays, actual: Arrays, expected: Arrays) -> tuple[Arrays, Arrays]:
        """A variant's results and stock's, as arrays that must be close."""
        return actual, expected

    def sample_inputs(self, rows: int, random: np.random.Generator) -> Arrays:
        return [normal(random, (rows, *shape), dtype) for shape, dtype in self.forms]

    def sample_state(self, rows: int, random: np.random.Generator) -> State:
        return ()


def normal(random: np.random.Generator, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """From numpy, so that a check leaves MLX's seeded generator as it was."""
    return mx.array(random.standard_normal(shape, np.float32)).astype(dtype)


def in_passes(
    variant: Variant, operand: Any, inputs: Arrays, state: State, sizes: Iterable[int]
) -> tuple[Arrays, State]:
    """Run the rows in order, so many at a time."""
    passes, first = [], 0
    for size in sizes:
        outputs, state = variant(operand, [x[first : first + size] for x in inputs], state)
        passes.append(outputs)
        first += size
    return [mx.concatenate(list(parts)) for parts in zip(*passes, strict=True)], state


def arrays_of(outputs: Arrays, state: State) -> list[mx.array]:
    return [*outputs, *(item for item in state if isinstance(item, mx.array))]


def copy_of(state: State) -> State:
    """Each array in a buffer of its own, which a run may write into."""
    return tuple(item * 1 if isinstance(item, mx.array) else item for item in state)
