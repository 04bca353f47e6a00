"""What a working precision may do to the intermediate values of a reference, which are in f64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.verify.complex_numbers import as_complex, as_parts
from kbuild.measure.verify.intercept import Evaluator, Handler
from kbuild.runtime.dtypes import DType

FEW_OPERATIONS = 16  # roundings that any result is allowed, besides those of a sum
_NARROW_ROUNDINGS = 1.5
_ORDINARY_MEAN = 4  # in standard deviations
_SCALAR_FACTORS = 1021  # a prime, so that every bit of a value's hash counts
_SPLITTER = 2.0**29 + 1  # Veltkamp's, which rounds an f64 to the 24 bits of an f32
_HASH_FACTORS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9)  # those of SplitMix64

# These are the names of operations in NumPy and in torch.
_VARIANCES = frozenset({"var", "std"})
_SUMS = frozenset(
    {"add.reduce", "add.accumulate", "add.reduceat", "sum", "nansum", "mean", "nanmean", "average"}
    | {"cumsum", "matmul", "dot", "vdot", "vecdot", "inner", "tensordot", "einsum", "bincount"}
    | {"convolve", "correlate", "norm", "vector_norm", "linalg_vector_norm", "mm", "bmm", "mv"}
    | {"addmm", "baddbmm", "convolution", "native_layer_norm", "native_group_norm", "logsumexp"}
    | {"_softmax", "_log_softmax", "var_mean", "prod", "multiply.reduce", "cumprod"}
    | {"multiply.accumulate", "trace", "polyval", "cov", "corrcoef", *_VARIANCES}
    | {"solve", "inv", "cholesky", "det", "matrix_power"}
)
_TRANSFORMS = frozenset(
    {"fft", "ifft", "fft2", "ifft2", "fftn", "ifftn", "rfft", "irfft", "rfft2", "irfft2", "rfftn"}
    | {"irfftn", "hfft", "ihfft", "_fft_c2c", "_fft_r2c", "_fft_c2r"}
)
_PERIODIC = frozenset({"sin", "cos", "tan"})
_QUOTIENTS = frozenset({"divide", "true_divide", "div"})
_EXACT = frozenset(
    {"max", "amax", "maximum", "fmax", "min", "amin", "minimum", "fmin", "clip", "clamp", "where"}
    | {"absolute", "abs", "fabs", "negative", "neg", "sort", "topk", "astype", "_to_copy", "clone"}
    | {"copy", "concatenate", "cat", "stack", "take", "take_along_axis", "index", "gather", "pad"}
    | {"reshape", "transpose", "repeat", "tile", "broadcast_to", "expand_dims", "squeeze", "relu"}
    | {"conjugate", "conj_physical", "complex", "fftshift", "ifftshift"}
)
_MAY_WRAP = ("add", "subtract", "multiply", "negative", "absolute", "square", "matmul", "dot")


def _is_f64(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.float64) and value.dtype == np.float64


def _is_complex(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.complex128) and value.dtype == np.complex128


def _fits_f32(values: Any) -> Array:
    """A result that f32 holds exactly has no rounding error. So ties stay ties."""
    fits: Array = np.asarray(values).astype(np.float32) == values
    return fits


def _within_range(values: Any, dtype: DType) -> Array:
    magnitude = np.abs(values)
    values = np.where(magnitude > dtype.largest, values * np.inf, values)
    return np.where(magnitude < 2.0**dtype.least_exponent, 0.0, values)


def _as_operand(values: Any, dtype: DType) -> Array:
    """Return NaN for each value that `dtype` spoils by overflow or underflow."""
    is_exact = np.asarray(values).astype(dtype.numpy) == values
    return np.where(is_exact | (_within_range(values, dtype) == values), values, np.nan)


@dataclass(frozen=True)
class Precision:
    working: DType
    sum_error: float  # the relative error of a long sum
    narrow: DType | None  # a type in which the kernel may keep a value for each input element
    elements: int  # of the largest input
    has_tensor_cores: bool

    def type_of(self, name: str, result: Any) -> DType:
        """Sums, and what is computed from them alone, are never entitled to the narrow type."""
        is_per_element = np.size(result) >= self.elements and name not in _SUMS
        return self.narrow if self.narrow and is_per_element else self.working


@dataclass(frozen=True)
class RoundingErrors(Handler):
    """A handler that gives each inexact result an error. Probes 2i and 2i + 1 are opposites."""

    precision: Precision
    probe: int

    def __call__(self, name: str, compute: Evaluator, operands: Sequence[Any]) -> Any:
        result = compute(operands)
        if name.partition(".")[0] in _EXACT:
            return result
        if name in _TRANSFORMS:
            return self._rounded_transform(result)
        moved = result
        if name in _SUMS:  # Where the terms cancel, the error follows them and not the result.
            moved = compute([self._as_term(operand) for operand in operands])
        if name in _VARIANCES and operands and _is_f64(result):
            moved = self._by_two_moments(name, moved, operands[0])
        if type(result) is tuple:
            pairs = zip(result, moved, strict=True)
            return tuple(self._rounded(name, *pair, operands) for pair in pairs)
        return self._rounded(name, result, moved, operands)

    def _as_term(self, operand: Any) -> Any:
        """Give an operand of a sum the error that the sum has."""
        if _is_complex(operand):
            return as_complex(self._as_term(as_parts(operand)))
        return self._moved(operand, self.precision.sum_error) if _is_f64(operand) else operand

    def _rounded(self, name: str, result: Any, moved: Any, operands: Sequence[Any]) -> Any:
        if _is_complex(result):
            return as_complex(self._rounded(name, as_parts(result), as_parts(moved), ()))
        if not _is_f64(result):
            return result
        dtype = self.precision.type_of(name, result)
        roundings = _NARROW_ROUNDINGS if dtype.size < 4 else FEW_OPERATIONS
        error = self.precision.sum_error if name in _SUMS else roundings * 2.0**-dtype.precision
        is_exact = _fits_f32(result)
        if dtype.size < 4:
            is_exact &= np.asarray(result).astype(dtype.numpy) == result
        if name in _QUOTIENTS and len(operands) == 2 and np.ndim(result):
            # A kernel may multiply by the reciprocal, which is exact only for a power of two.
            is_exact &= np.abs(np.frexp(np.asarray(operands[1], float))[0]) == 0.5
        if name in _VARIANCES:
            is_exact &= False
        return np.where(is_exact, result, self._moved(moved, error))

    def scalar(self, result: float) -> float:
        scaled = result * _SPLITTER
        in_f32 = scaled - (scaled - result)
        if in_f32 == result:
            return result
        # A product such as 0.1 * 30 is meant to be whole, and may become a size.
        if in_f32.is_integer() and abs(in_f32 - result) < abs(result) * 2.0**-48:
            return result
        return result * self._scalar_factors[hash(abs(result)) % _SCALAR_FACTORS]

    @cached_property
    def _scalar_factors(self) -> list[float]:
        error = FEW_OPERATIONS * 2.0**-self.precision.working.precision
        factors: list[float] = (
            1 + error * self._noise(np.arange(1.0, _SCALAR_FACTORS + 1))
        ).tolist()
        return factors

    def _rounded_transform(self, result: Any) -> Any:
        """A Fourier transform's partial sums, and so its errors, follow its largest result."""
        if not isinstance(result, np.ndarray):  # It is a tensor of a narrower type.
            return result
        roundoff = 2.0**-self.precision.working.precision
        largest = np.abs(result).max(initial=0)
        parts = np.ascontiguousarray(result).view(np.real(result).dtype).astype(np.float64)
        parts = self._moved(parts, self.precision.sum_error)
        parts += self._noise(parts) * FEW_OPERATIONS * roundoff * largest
        return parts.view(np.complex128) if np.iscomplexobj(result) else parts

    def _by_two_moments(self, name: str, result: Any, values: Any) -> Any:
        """Allow for E[x²] - E[x]², as far as the data's mean is ordinary for its spread."""
        values = np.asarray(values, float)
        spread = values.var() if values.size > FEW_OPERATIONS else 1
        square = min(np.square(values).max(initial=0), _ORDINARY_MEAN**2 * spread)
        error = (-1) ** self.probe * self.precision.sum_error * square
        return result + error if name == "var" else np.sqrt(np.square(result) + error)

    def _moved(self, values: Any, error: float) -> Array:
        """Move each value by half of `error` to all of it, relatively."""
        return np.asarray(values * (1 + error * self._noise(values)))

    def _noise(self, values: Any) -> Array:
        """Return 0.5 to 1, of either sign, for each value. Equal values get the same."""
        bits = np.abs(np.atleast_1d(values)).view(np.uint64) + np.uint64(self.probe // 2)
        for factor in _HASH_FACTORS:
            bits *= np.uint64(factor)
            bits ^= bits >> np.uint64(32)
        noise = bits.view(np.int64).reshape(np.shape(values)) * 2.0**-64
        return np.asarray((-1) ** self.probe * (noise + np.copysign(0.5, noise)))


@dataclass(frozen=True)
class LimitedRange(Handler):
    """A handler under which floats overflow and underflow as a kernel's do, and integers saturate.

    A result that this changes depends on a value that is out of range.
    """

    precision: Precision

    def scalar(self, result: float) -> float:
        working = self.precision.working
        if 2.0**working.least_exponent <= abs(result) <= working.largest:
            return result
        return type(result)(_within_range(result, working))

    def _has_lost_its_phase(self, angles: Array) -> Array:
        """Return where an angle is so large that a few roundings move it by a quarter radian."""
        errors = np.abs(angles) * FEW_OPERATIONS * 2.0**-self.precision.working.precision
        return np.asarray((errors > 0.25) & ~_fits_f32(angles))

    def __call__(self, name: str, compute: Evaluator, operands: Sequence[Any]) -> Any:
        narrow = self.precision.narrow
        if narrow and self.precision.has_tensor_cores and name in _SUMS:
            operands = [_as_operand(x, narrow) if _is_f64(x) else x for x in operands]
        result = compute(operands)
        if name in _PERIODIC and operands and _is_f64(operands[0]):
            result = np.where(self._has_lost_its_phase(operands[0]), np.nan, result)
        if _is_f64(result):
            return _within_range(result, self.precision.type_of(name, result))
        if not isinstance(result, np.ndarray | np.integer) or result.dtype.kind not in "iu":
            return result
        if name == "astype" and _is_f64(operands[0]):
            exact = operands[0]
        elif name in _MAY_WRAP and operands:
            exact = compute([np.asarray(operand, float) for operand in operands])
        else:
            return result
        limits = np.iinfo(result.dtype)
        least, most = np.array([limits.min, limits.max], result.dtype)
        return np.where(exact > limits.max, most, np.where(exact < limits.min, least, result))
