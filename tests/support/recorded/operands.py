"""Operands as bits: every pair of edge values in the first two positions, then random ones."""

import hashlib

import ml_dtypes
import numpy as np

from kbuild.build.ptx.syntax import TYPE_BITS

THREADS, EDGES = 768, 24
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def bits_of(kind):
    return TYPE_BITS.get(kind.removeprefix("tame "), 32)


def noise(*key):
    """Random bits that no version of a library can change."""
    return np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(8 * THREADS), "<u8").copy()


def to_bits(values, kind):
    with np.errstate(all="ignore"):
        return (
            np.array(values, np.float64)
            .astype(FLOATS[kind])
            .view(f"u{bits_of(kind) // 8}")
            .astype(np.uint64)
        )


def edges(kind):
    if kind == "count":
        return [
            0,
            1,
            2,
            3,
            4,
            5,
            7,
            8,
            9,
            15,
            16,
            17,
            24,
            30,
            31,
            32,
            33,
            47,
            63,
            64,
            65,
            100,
            128,
            255,
        ]
    if kind in FLOATS:
        info = ml_dtypes.finfo(FLOATS[kind])
        tiny, least, most, step = map(
            float, (info.smallest_subnormal, info.smallest_normal, info.max, info.eps)
        )
        signed = [0.0, 1, tiny, least, most, np.inf, 2.5]
        rest = [
            np.nan,
            least - tiny,
            1 + step,
            1 - step / 2,
            0.5,
            1.5,
            1 / 3,
            65520,
            2.0**31,
            -(2.0**63),
        ]
        return to_bits([*signed, *(-value for value in signed), *rest], kind).tolist()
    top = 1 << bits_of(kind)
    signed = [1, 2, 7, 127, 128, 255, 32768, top // 2 - 1, 2**23]
    return [
        value % top
        for value in (
            0,
            top // 2,
            top // 3,
            top // 5,
            2**24 + 1,
            2**31,
            *signed,
            *(-v for v in signed),
        )
    ]


def operand(kind, position, salt=0):
    plain = kind.removeprefix("tame ")
    if plain.endswith("x2") and plain[:-2] in TYPE_BITS:
        low, high = (operand(kind[:-2], position, salt=half) for half in (1, 2))
        return low | high[::-1] << np.uint64(16) if kind == plain else low | high << np.uint64(16)
    random = noise(kind, position, salt)
    values = random >> np.uint64(64 - bits_of(kind))
    if kind == "count":
        values %= np.uint64(70)
    elif (
        plain in FLOATS
    ):  # two thirds are of moderate size, where results are not just 0 or infinity
        moderate = (random >> np.uint64(11)).astype(np.float64) / 2.0**52 - 1
        moderate = to_bits(moderate * 2.0 ** ((random % np.uint64(9)).astype(int) - 4), plain)
        values = moderate if kind != plain else np.where(np.arange(THREADS) % 3, moderate, values)
    if kind == plain and kind != "noise":
        pairs = np.arange(EDGES**2)
        chosen = {0: pairs // EDGES, 1: pairs % EDGES}.get(
            position, (random[pairs] % np.uint64(EDGES)).astype(int)
        )
        values[pairs] = np.array(edges(kind), np.uint64)[chosen]
    return values
