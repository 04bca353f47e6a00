"""The one table of element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    ctype: str
    size: int
    kind: Literal["float", "int", "bool"]
    long_name: str  # as NumPy and torch spell it
    precision: int = 0  # significand bits of a float
    header: str = ""

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self.kind == "bool":
            return 0, 1
        count = 1 << (8 * self.size)
        return (0, count - 1) if self.name.startswith("u") else (-count // 2, count // 2 - 1)

    @property
    def numpy(self) -> np.dtype[Any]:
        # Imported only now: `kbuild compile` needs neither, and ml_dtypes can take a second.
        import numpy as np

        if self.name == "bf16":
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name)
        return np.dtype(self.long_name)

    def __str__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("f16", "__half", 2, "float", "float16", 11, "cuda_fp16.h"),
        DType("bf16", "__nv_bfloat16", 2, "float", "bfloat16", 8, "cuda_bf16.h"),
        DType("f32", "float", 4, "float", "float32", 24),
        DType("f64", "double", 8, "float", "float64", 53),
        DType("i8", "signed char", 1, "int", "int8"),
        DType("i16", "short", 2, "int", "int16"),
        DType("i32", "int", 4, "int", "int32"),
        DType("i64", "long long", 8, "int", "int64"),
        DType("u8", "unsigned char", 1, "int", "uint8"),
        DType("u16", "unsigned short", 2, "int", "uint16"),
        DType("u32", "unsigned", 4, "int", "uint32"),
        DType("u64", "unsigned long long", 8, "int", "uint64"),
        DType("bool", "bool", 1, "bool", "bool"),
    )
}

_SPELLINGS = {
    **{dtype.long_name: dtype.name for dtype in DTYPES.values()},
    **{f"{dtype.long_name}_t": dtype.name for dtype in DTYPES.values() if dtype.kind == "int"},
    **{dtype.ctype: dtype.name for dtype in DTYPES.values()},
    **{f"fp{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "half": "f16",
    "nv_bfloat16": "bf16",
    "size_t": "u64",
    "unsigned int": "u32",
}
AMBIGUOUS = {"char": "i8 or u8", "byte": "i8 or u8", "long": "i32 or i64", "real": "f32 or f64"}


def dtype_name(spelled: str) -> str:
    """The recipe's name for a dtype as C++, NumPy or torch spell it. Other text stays as it is."""
    word = spelled.lower().removeprefix("torch.").removeprefix("np.").removeprefix("numpy.")
    return word if word in DTYPES else _SPELLINGS.get(word, spelled)
