import numpy as np


def im2col(image, ksize, pad, step):
    padded = np.pad(image, ((0, 0), (pad, pad), (pad, pad)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (ksize, ksize), axis=(1, 2))
    return windows[:, ::step, ::step].transpose(0, 3, 4, 1, 2)
