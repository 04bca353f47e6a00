import numpy as np


def sobel(image):
    p = np.pad(image.astype(np.int64), 1, mode="edge")
    dx, dy = p[:, 2:] - p[:, :-2], p[2:] - p[:-2]
    horz = dx[:-2] + 2 * dx[1:-1] + dx[2:]
    vert = dy[:, :-2] + 2 * dy[:, 1:-1] + dy[:, 2:]
    return np.minimum(np.abs(horz) + np.abs(vert), 255)
