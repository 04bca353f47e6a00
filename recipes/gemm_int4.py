"""The format of gemm_int4's weights, and the references of that recipe and of pack_int4."""

import numpy as np

# Word t of four holds the weight at k = 8 * p + 2 * t + e in its nibble p + 4 * e.
SHIFTS = 4 * (np.arange(4).reshape(4, 1, 1) + 4 * np.arange(2)).astype(np.uint32)  # [p, 1, e]


def pack(q):
    n, k = q.shape
    nibbles = (q.astype(np.uint32) & 15).reshape(n, k // 32, 4, 4, 2)
    return np.bitwise_or.reduce(nibbles << SHIFTS, axis=(2, 4)).reshape(n, k // 8)


def unpack(b):
    n, words = b.shape
    nibbles = b.astype(np.uint32).reshape(n, words // 4, 1, 4, 1) >> SHIFTS & 15
    return nibbles.astype(np.int8).reshape(n, 8 * words)


def reference(a, b, scales_and_zeros, bias):
    n, k = len(b), a.shape[1]
    scale, zero = scales_and_zeros.T[:, :, :, None]
    w = (unpack(b) - 8).reshape(n, k // 128, 128) * scale + zero
    c = a @ w.reshape(n, k).T
    return c if bias is None else c + bias
