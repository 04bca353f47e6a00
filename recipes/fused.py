"""The references of the fused row operations. They share nothing with the recipes' formulas."""

import numpy as np


def layernorm(x, weight, bias, eps):
    if not x.size:
        return x
    y = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + eps)
    if weight is not None:
        y = y * weight
    return y if bias is None else y + bias


def add_rmsnorm(x, residual, weight, eps):
    h = x + residual
    mean_square = np.einsum("ij,ij->i", h, h) / max(h.shape[1], 1)
    return h, h / np.sqrt(mean_square + eps)[:, None] * weight


def add_rmsnorm_fp8(x, residual, weight, eps):
    h, y = add_rmsnorm(x, residual, weight, eps)
    scale = np.abs(y).max(axis=1, initial=1e-12) / 448
    return h, y / scale[:, None], scale


def _log_probabilities(logits):
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def cross_entropy(logits, label):
    picked = _log_probabilities(logits)[np.arange(len(label)), np.maximum(label, 0)]
    return np.where(label < 0, 0, -picked)


def cross_entropy_grad(logits, label, scale):
    grad = np.exp(_log_probabilities(logits))
    grad[np.arange(len(label)), np.maximum(label, 0)] -= 1
    return cross_entropy(logits, label), np.where(label[:, None] < 0, 0, scale * grad)


def rope(x, cos, sin):
    first, second = np.split(x, 2, axis=2)
    return x * cos[:, None] + np.concatenate([-second, first], axis=2) * sin[:, None]


def adamw(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay):
    exp_avg = exp_avg + (grad - exp_avg) * (1 - beta1)
    exp_avg_sq = exp_avg_sq + (grad**2 - exp_avg_sq) * (1 - beta2)
    denominator = np.sqrt(exp_avg_sq) / np.sqrt(1 - beta2**step) + eps
    decayed = param - lr * weight_decay * param
    return decayed - lr / (1 - beta1**step) * exp_avg / denominator, exp_avg, exp_avg_sq
