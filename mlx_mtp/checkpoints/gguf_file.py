"""Reading a GGUF file's header, and its tensors one at a time.

The `gguf` package knows the tensor types. Its reader is not used: it makes arrays for every token
of the vocabulary, and trusts the counts in a damaged header.
"""

import math
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np

from mlx_mtp.errors import MTPError

SPLIT_PART = re.compile(r"-\d{5}(?=-of-(\d{5})\.gguf$)", re.IGNORECASE)
_MAGIC = b"GGUF"
_MOST_HEADER_BYTES = 100_000_000  # Qwen's vocabulary and merges take about 11 MB
_MOST_ITEMS = 5_000_000
_VALUES_AT_ONCE = 1 << 22
# struct's code for each type of metadata value, by the type's number.
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True)
class GgufTensor:
    type: str
    shape: tuple[int, ...]  # in MLX's order, which is the reverse of the file's
    nbytes: int
    path: Path
    offset: int

    def read(self, dtype: mx.Dtype) -> mx.array:
        """Unpacked a few rows at a time, since the package gives float32."""
        gguf, rows = _package(), math.prod(self.shape[:-1])
        step, row_bytes = max(1, _VALUES_AT_ONCE // self.shape[-1]), self.nbytes // rows
        result = mx.zeros((rows, self.shape[-1]), dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for first in range(0, rows, step):
                packed = np.fromfile(file, np.uint8, min(step, rows - first) * row_bytes)
                try:
                    values = gguf.dequantize(
                        packed.reshape(-1, row_bytes), gguf.GGMLQuantizationType[self.type]
                    )
                except NotImplementedError:
                    raise _unknown_type(self.path, self.type) from None
                result[first : first + step] = mx.array(values).astype(dtype)
                mx.eval(result)
        return result.reshape(self.shape)


@dataclass(frozen=True)
class Gguf:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def is_gguf(path: Path) -> bool:
    """By its name, or by how it starts: Ollama's files have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == _MAGIC


def read_gguf(path: Path) -> Gguf:
    """Only headers are read. Any part of a split file stands for all of them."""
    paths = [path]
    if split := SPLIT_PART.search(path.name):
        names = (SPLIT_PART.sub(f"-{n + 1:05}", path.name) for n in range(int(split[1]) or 1))
        paths = [path.with_name(name) for name in names]
    parts = [_read_part(part) for part in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return Gguf(path, parts[0].metadata, tensors)


def _read_part(path: Path) -> Gguf:
    try:
        with path.open("rb") as file:
            return _Header(path, file).parse()
    except MTPError:
        raise
    except OSError as error:
        raise MTPError(f"Cannot read {path}: {error.strerror}. Download it again.") from None
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        raise MTPError(f"The header of {path} is damaged. Download it again.") from None


class _Header:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.file = file
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.bytes_left = _MOST_HEADER_BYTES

    def parse(self) -> Gguf:
        if self.file.read(4) != _MAGIC:
            raise MTPError(f"{self.path} is not a GGUF file. Download it again.")
        if self._number("I") not in (2, 3):
            raise MTPError(f"{self.path} is not little-endian GGUF version 2 or 3. Use another.")
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._text(): self._value(self._number("I")) for _ in range(key_count)}
        entries = [self._entry() for _ in range(tensor_count)]
        start = self.file.tell() + -self.file.tell() % metadata.get("general.alignment", 32)
        tensors = {
            name: self._tensor(shape, kind, start + offset) for name, shape, kind, offset in entries
        }
        needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
        if self.size < needed:
            raise MTPError(
                f"{self.path} is cut off: it has {self.size:,} of {needed:,} bytes. "
                "Download it again."
            )
        return Gguf(self.path, metadata, tensors)

    def _entry(self) -> tuple[str, list[int], int, int]:
        name = self._text()
        shape = [self._number("Q") for _ in range(self._count("I"))]
        return name, shape[::-1], self._number("I"), self._number("Q")

    def _tensor(self, shape: list[int], kind: int, offset: int) -> GgufTensor:
        gguf = _package()
        if kind not in gguf.GGML_QUANT_SIZES:
            raise _unknown_type(self.path, kind)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % block or not all(shape):
            raise ValueError
        nbytes, name = math.prod(shape) // block * block_bytes, gguf.GGMLQuantizationType(kind).name
        return GgufTensor(name, tuple(shape), nbytes, self.path, offset)

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            kind = self._number("I")
            return [self._value(kind) for _ in range(self._count())]
        return self._text() if kind == _STRING else self._number(_NUMBERS[kind])

    def _text(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _count(self, code: str = "Q") -> int:
        if (count := self._number(code)) > _MOST_ITEMS:
            raise self._oversized()
        return int(count)

    def _bytes(self, count: int) -> bytes:
        self.bytes_left -= count
        if self.bytes_left < 0:
            raise self._oversized()
        if len(data := self.file.read(count)) < count:
            raise MTPError(f"{self.path} is cut off within its header. Download it again.")
        return data

    def _oversized(self) -> MTPError:
        return MTPError(
            f"The header of {self.path} is oversized (the limits are {_MOST_HEADER_BYTES // 10**6} "
            f"MB, and {_MOST_ITEMS:,} items in a list), so the file is damaged. Download it again."
        )


def _unknown_type(path: Path, kind: object) -> MTPError:
    return MTPError(
        f"{path} has tensors of type {kind}, which the gguf package cannot unpack. "
        "Upgrade that package, or use another quantization, such as Q8_0."
    )


def _package() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise MTPError(
            "Reading GGUF files needs the gguf package. In the project's folder, use "
            "`scripts/run`, or install '.[gguf]' with pip, pipx or uv tool."
        ) from None
    return gguf
