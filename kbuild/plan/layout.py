"""How a buffer's elements lie in memory. Every device sets up, writes and reads buffers by this."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kbuild.runtime.dtypes import DType

if TYPE_CHECKING:
    import numpy as np

    Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class BufferLayout:
    """Row-major, and dense unless it has `strides`."""

    dtype: DType
    shape: tuple[int, ...]
    offset_bytes: int  # how far past a 256-byte boundary the buffer starts
    strides: tuple[int, ...] | None = field(default=None, kw_only=True)  # in elements

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes from the start of the first element to the end of the last."""
        if self.strides is None or self.size == 0:
            return self.size * self.dtype.size
        axes = zip(self.shape, self.strides, strict=True)
        return (1 + sum((length - 1) * stride for length, stride in axes)) * self.dtype.size

    @property
    def element_strides(self) -> tuple[int, ...]:
        dense = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return self.strides or tuple(dense)

    @property
    def used_bytes(self) -> int:
        """The bytes that hold elements, without gaps or repeats: what a kernel has to move."""
        count = 1
        for stride, length in sorted(zip(self.element_strides, self.shape, strict=True)):
            count += (length - 1) * min(stride, count)
        return count * self.dtype.size if self.size else 0

    @property
    def may_overlap(self) -> bool:
        """Whether some axis steps by less than the span of those with smaller strides."""
        span = 1
        for stride, length in sorted(zip(self.element_strides, self.shape, strict=True)):
            if length > 1 and stride < span:
                return self.size > 0
            span += (length - 1) * stride
        return False

    @property
    def has_gaps(self) -> bool:
        return self.used_bytes < self.nbytes

    def gaps(self) -> Array:
        """Return, for each byte, whether it lies between elements."""
        import numpy as np

        is_gap = np.ones(self.nbytes // self.dtype.size, bool)
        np.ndarray(self.shape, bool, is_gap, strides=self.element_strides)[...] = False
        return is_gap.repeat(self.dtype.size)

    @property
    def row_bytes(self) -> int:
        """The distance between two elements along the first axis; 0 for an empty buffer."""
        return self.nbytes // self.shape[0] if self.nbytes and self.shape else 0

    def to_bytes(self, array: Array, gap_byte: int = 0) -> Array:
        """Return the bytes that hold `array`, which may have any strides of its own."""
        if self.strides is None:
            self._check(array)
            return array.ravel().view("uint8")
        import numpy as np

        data = np.empty(self.nbytes, np.uint8)
        self.store(array, data, gap_byte)
        return data

    def store(self, array: Array, data: Array, gap_byte: int) -> None:
        """Set `data` to the bytes that hold `array`."""
        self._check(array)
        if self.strides is not None:
            data[:] = gap_byte
        self.from_bytes(data)[...] = array

    def _check(self, array: Array) -> None:
        if array.dtype != self.dtype.numpy or array.shape != self.shape:
            raise ValueError(f"expected {self}, got {array.dtype}{list(array.shape)}")

    def from_bytes(self, data: Array) -> Array:
        """Return the array that these bytes hold, as a view of them."""
        if self.strides is None:
            return data.view(self.dtype.numpy).reshape(self.shape)
        import numpy as np

        strides = [stride * self.dtype.size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, data, strides=strides)

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        return f"{text} with strides {list(self.strides)}" if self.strides else text
