import numpy as np


def focal(logits, labels, gamma, alpha):
    onehot = (labels[:, None] == np.arange(logits.shape[1])).astype(float)
    p = 1 / (1 + np.exp(-logits))
    ce = onehot * np.logaddexp(0, -logits) + (1 - onehot) * np.logaddexp(0, logits)
    p_t = p * onehot + (1 - p) * (1 - onehot)
    return (alpha * onehot + (1 - alpha) * (1 - onehot)) * ce * (1 - p_t) ** gamma
