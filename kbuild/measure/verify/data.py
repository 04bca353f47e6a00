"""Seeded input data. It depends on the seed, the round and the buffer's name, and nothing else."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from kbuild.base.errors import RecipeError, suggest
from kbuild.base.host_memory import require_memory
from kbuild.device.protocol import Array
from kbuild.measure.verify.complex_numbers import as_parts
from kbuild.measure.verify.libraries import LIBRARIES
from kbuild.measure.verify.python import plan_values, run_python
from kbuild.plan.plan import Buffer, Plan
from kbuild.runtime.dtypes import DType

_PIECE = 1 << 20  # elements that one generator makes, so that large buffers use every core
_PERIOD = 262_139  # of a repeating input. It is a prime, so that rows differ.
_INTEGER_SCALE = 30  # an integer buffer gets a continuous distribution times this, rounded
_SPECIAL_COUNT = 4  # how many NaNs or infinities the data `nan` and `inf` hold

Draw = Callable[[np.random.Generator, int, type[np.floating]], Array]

_CONTINUOUS: dict[str, Draw] = {
    "normal": lambda rng, count, real: rng.standard_normal(count, real),
    "uniform": lambda rng, count, real: rng.random(count, real),
    "positive": lambda rng, count, real: 0.25 + 2 * rng.random(count, real),
    "negative": lambda rng, count, real: -0.25 - 2 * rng.random(count, real),
}
_DISCRETE: dict[str, tuple[int, ...]] = {
    "ints": (-3, -2, -1, 1, 2, 3),  # no zeros, so that every element counts in a sum
    "ties": (-1, 0, 1),
    "zeros": (0,),
    "ones": (1,),
}
DISTRIBUTIONS = (*_CONTINUOUS, *_DISCRETE, "nan", "inf", "neg_inf", "random_bits")
USUAL_DATA = "normal"  # of the first round of a check, and of what is timed


def source_of(buffer: Buffer, default: str) -> str:
    """Return the distribution's name, or the Python, that gives `buffer` its data."""
    chosen = buffer.data.source.text if buffer.data else "auto"
    return default if chosen == "auto" else chosen


def in_pieces(count: int, work: Callable[[slice], None]) -> None:
    """Do `work` on each piece of `count` elements, on all cores if there are several."""
    pieces = [slice(start, start + _PIECE) for start in range(0, count, _PIECE)]
    if len(pieces) == 1:
        return work(pieces[0])
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, pieces))


def is_whole(array: Array) -> bool:
    """Return whether every element is a whole number, or is not finite."""
    flat = array.reshape(-1)
    pieces = (
        flat[start : start + _PIECE].astype(np.float64) for start in range(0, flat.size, _PIECE)
    )
    return all(not np.any(np.abs(piece - np.rint(piece)) > 0) for piece in pieces)


def make_inputs(
    plan: Plan, round_: int, default: str, given: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """Make every input that is not `given`."""
    # A check holds at least the inputs, each output as it is read back, and its reference.
    needed = sum(max(buffer.nbytes, buffer.size * buffer.dtype.size) for buffer in plan.inputs)
    for buffer in plan.outputs:
        reference_size = 8 if buffer.dtype.kind == "float" else 1
        needed += buffer.nbytes + buffer.size * reference_size
    require_memory(needed)
    inputs: dict[str, Array] = {}
    for buffer in plan.inputs:
        if given and buffer.name in given:
            inputs[buffer.name] = given[buffer.name]
        else:
            inputs[buffer.name] = make_input(plan, buffer, round_, default, inputs)
    return inputs


def entropy_of(plan: Plan, buffer: Buffer, round_: int) -> list[int]:
    return [plan.seed, round_, zlib.crc32(buffer.name.encode())]


def widened(array: Array) -> Array:
    """Return a copy of an input as a recipe's Python sees it, in which floats are f64."""
    return array.copy() if array.dtype.kind in "iub" else array.astype(np.float64)


def make_input(
    plan: Plan, buffer: Buffer, round_: int, default: str, earlier: Mapping[str, Array]
) -> Array:
    """Make an input, from its case's data or else from the `default` distribution."""
    entropy = entropy_of(plan, buffer, round_)
    source = source_of(buffer, default)
    if source in DISTRIBUTIONS:
        return as_stored(buffer, _draw(source, buffer, entropy))
    return as_stored(buffer, _compute(plan, buffer, entropy, earlier))


def repeating_input(plan: Plan, buffer: Buffer, distribution: str) -> Array:
    """Make an input from one short draw, again and again, which is as quick as a copy."""
    period = replace(buffer, shape=(min(buffer.size, _PERIOD),), strides=None)
    piece = _draw(distribution, period, entropy_of(plan, buffer, 0))
    return as_stored(buffer, np.resize(piece, buffer.shape))


def as_stored(buffer: Buffer, array: Array) -> Array:
    """Return `array` as the kernel sees it, in which elements that share memory are equal."""
    if not buffer.may_overlap or array.shape != buffer.shape:
        return array
    return buffer.from_bytes(buffer.to_bytes(array.astype(buffer.dtype.numpy))).copy()


def _convert(values: Array, dtype: DType) -> Array:
    if dtype.kind == "float":
        return values
    if dtype.kind == "bool":
        return values > 0
    least, most = dtype.limits
    is_signed = least < 0
    return np.clip(np.rint(values if is_signed else np.abs(values)), least, most)


def _extremes(dtype: DType) -> tuple[float, float]:
    """Return the least and the greatest value of `dtype`: its infinities, if it has them."""
    if dtype.kind != "float":
        return dtype.limits
    greatest = np.inf if dtype.has_infinity else dtype.largest
    return -greatest, greatest


def _special_values(name: str, dtype: DType) -> Sequence[float]:
    """Return what the data `nan` or `inf` puts among normal values."""
    least, greatest = _extremes(dtype)
    if dtype.kind != "float":
        return least, greatest
    return [np.nan] if name == "nan" else [greatest, least]


def _draw(name: str, buffer: Buffer, entropy: list[int]) -> Array:
    dtype = buffer.dtype
    is_float = dtype.kind == "float"
    if name == "neg_inf":
        return np.full(buffer.shape, _extremes(dtype)[0], dtype.numpy)
    draw = _CONTINUOUS.get(name, _CONTINUOUS["normal"])
    scale = 1 if is_float else _INTEGER_SCALE
    choices = _convert(np.array(_DISCRETE.get(name, ()), np.float64), dtype).astype(dtype.numpy)
    flat = np.empty(buffer.size, dtype.numpy)

    def fill(part: slice) -> None:
        piece = flat[part]
        rng = np.random.default_rng([*entropy, part.start])
        if choices.size:
            piece[:] = choices.take(rng.integers(choices.size, size=piece.size, dtype=np.uint8))
        elif name == "random_bits" and dtype.kind != "bool":
            piece[:] = np.frombuffer(rng.bytes(piece.nbytes), piece.dtype)
        else:
            values = draw(rng, piece.size, np.float64 if dtype.size == 8 else np.float32)
            piece[:] = _convert(values * scale, dtype)

    in_pieces(flat.size, fill)
    if name in ("nan", "inf") and flat.size:
        places = np.random.default_rng(entropy).integers(flat.size, size=_SPECIAL_COUNT)
        specials = np.array(_special_values(name, dtype), dtype.numpy)
        flat[places] = np.resize(specials, _SPECIAL_COUNT)
    return flat.reshape(buffer.shape)


def _compute(plan: Plan, buffer: Buffer, entropy: list[int], earlier: Mapping[str, Array]) -> Array:
    """Run the Python that a case gives as a buffer's data. It may use the `earlier` inputs."""
    assert buffer.data
    code = buffer.data.source
    if code.text.isidentifier() and code.text not in {*earlier, *plan_values(plan)}:
        raise RecipeError(
            f"unknown data `{code.text}`", code.where, suggest(code.text, DISTRIBUTIONS)
        )
    suppliers = {name: partial(widened, array) for name, array in earlier.items()}
    shape = buffer.shape[:-1] if buffer.arg.is_complex else buffer.shape
    extras = {"rng": lambda: np.random.default_rng(entropy), "shape": lambda: shape}
    what = f"the data of `{buffer.name}`"
    seed = zlib.crc32(str(entropy).encode())
    made, library = run_python(code, plan, {**extras, **suppliers}, what, LIBRARIES, seed)
    try:
        made = library.result(made)
        if buffer.arg.is_complex:
            made = as_parts(np.asarray(made))
        with np.errstate(all="ignore"):
            if not buffer.dtype.has_infinity:  # Overflow would give NaN, which checks nothing.
                made = np.clip(np.asarray(made, np.float64), *_extremes(buffer.dtype))
            return np.broadcast_to(np.asarray(made).astype(buffer.dtype.numpy), buffer.shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise RecipeError(
            f"this data does not fit `{buffer.name}`, which is {buffer}: {error}", code.where
        ) from None
