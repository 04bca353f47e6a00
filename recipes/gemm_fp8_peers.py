"""gemm_fp8's inputs in the forms that torch._scaled_mm takes for scales of blocks."""

import torch


def _padded(matrix, rows, cols):
    padded = matrix.new_zeros(rows, cols)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    return padded


def a(a, SCALING):
    """cuBLAS needs a multiple of four rows."""
    if SCALING == "row":
        return a
    return _padded(a.view(torch.uint8), (len(a) + 3) // 4 * 4, a.shape[1]).view(a.dtype)


def a_scale(a, a_scale, SCALING):
    """The scales are column-major."""
    if SCALING == "row":
        return a_scale
    return _padded(a_scale.T, a_scale.shape[1], len(a)).T


def b_scale(b_scale, SCALING):
    """cuBLAS reads rows that are padded to four scales, though torch asks for dense strides."""
    if SCALING == "row":
        return b_scale
    rows, blocks = b_scale.shape
    return _padded(b_scale, rows, (blocks + 3) // 4 * 4).as_strided((rows, blocks), (blocks, 1))
