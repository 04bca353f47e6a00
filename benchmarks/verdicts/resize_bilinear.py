import numpy as np


def taps(source, size):
    at = np.maximum((np.arange(size) + 0.5) * source / size - 0.5, 0)
    low = at.astype(int)
    return low, np.minimum(low + 1, source - 1), at - low


def resize(src, dst_h, dst_w):
    image = src.transpose(2, 0, 1) / 255
    y0, y1, ay = taps(src.shape[0], dst_h)
    x0, x1, ax = taps(src.shape[1], dst_w)
    rows = image[:, y0] * (1 - ay[:, None]) + image[:, y1] * ay[:, None]
    return rows[:, :, x0] * (1 - ax) + rows[:, :, x1] * ax
