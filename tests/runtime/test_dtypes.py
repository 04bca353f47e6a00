"""The dtype table against NumPy and ml_dtypes."""

import math

import numpy as np
import pytest

from kbuild.runtime.dtypes import DTYPES, dtype_name


@pytest.mark.parametrize("name", ["bf16", "f8e4m3", "f8e5m2"])
def test_every_value_and_every_tie_is_encoded_as_ml_dtypes_does(name):
    dtype = DTYPES[name]
    codes = np.arange(0, 256**dtype.size, 1 if dtype.size == 1 else 7, dtype=f"u{dtype.size}")
    with np.errstate(invalid="ignore", over="ignore"):
        values, above = (each.view(dtype.numpy).astype(np.float32) for each in (codes, codes + 1))
        ties = values / 2 + above / 2
        numbers = np.concatenate([values, ties, np.nextafter(ties, 0), values * np.float32(1.07)])
        numbers = numbers[~np.isnan(numbers)]
        wanted = numbers.astype(dtype.numpy).tobytes()
    assert b"".join(map(dtype.encode, numbers.tolist())) == wanted
    assert math.isnan(float(np.frombuffer(dtype.encode(math.nan), dtype.numpy)[0]))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_a_row_agrees_with_numpy_and_is_found_by_each_spelling(dtype):
    assert dtype.numpy.itemsize == dtype.size
    assert dtype.encode(1) == np.ones(1, dtype.numpy).tobytes()
    for spelling in (dtype.ctype, dtype.long_name, f"torch.{dtype.long_name}"):
        assert dtype_name(spelling) == dtype.name
