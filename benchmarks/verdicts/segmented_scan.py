import numpy as np


def segmented_scan(values, heads):
    sums = values.astype(np.int64)
    for i in range(1, sums.shape[1]):
        sums[:, i] += np.where(heads[:, i] != 0, 0, sums[:, i - 1])
    return sums
