import numpy as np


def kl_divergence(logits, truth):
    z = logits - logits.max(1, keepdims=True)
    log_q = z - np.log(np.exp(z).sum(1, keepdims=True))
    return (truth * (np.log(np.where(truth > 0, truth, 1)) - log_q)).sum(1)
