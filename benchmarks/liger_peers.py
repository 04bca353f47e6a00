"""Liger's kernels, as peers for benchmarks/fused.py. Each returns a recipe's outputs in order."""

import torch
import triton
from liger_kernel.ops import cross_entropy as liger_loss
from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward
from liger_kernel.ops.layer_norm import layer_norm_forward
from liger_kernel.ops.rms_norm import rms_norm_backward, rms_norm_forward


def add_rmsnorm(x, residual, weight, eps):
    y, h, *_ = fused_add_rms_norm_forward(x, residual, weight, eps, 0.0, "llama")
    return h, y


def layernorm(x, weight, bias, eps):
    return layer_norm_forward(x, weight, bias, eps)[0]


def saved_by_rmsnorm(x, weight, eps):
    """Return what Liger's forward saves for its backward, which is not timed."""
    return rms_norm_forward(x, weight, eps, 0.0, "llama", None)[2:]


def rmsnorm_backward(x, weight, grad_y, saved):
    scales, block, warps, casting = saved
    return rms_norm_backward(grad_y, x, weight, scales, 0.0, casting, block, warps, False, None)


def cross_entropy(logits, label, has_gradient):
    """Launch only the main kernel, since Liger's own function waits for the GPU.

    The gradient takes the place of the logits.
    """
    rows, vocab = logits.shape
    loss = torch.zeros(rows, dtype=torch.float32, device=logits.device)
    liger_loss.liger_cross_entropy_kernel[(rows,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=label,
        Y_stride=1,
        loss_ptr=loss,
        loss_stride=1,
        n_cols=vocab,
        n_non_ignore=rows,
        sum_non_ignore_weight=rows,
        ignore_index=-1,
        reduction="none",
        BLOCK_SIZE=min(liger_loss.MAX_FUSED_SIZE, triton.next_power_of_2(vocab)),
        HAS_GRADIENTS=has_gradient,
        num_warps=32,
        **dict.fromkeys(("weight_sum", "lse_square_scale", "label_smoothing"), 0.0),
        **dict.fromkeys(("weight_ptr", "z_loss_ptr", "softcap")),
        **dict.fromkeys(("token_accuracy_ptr", "predicted_tokens_ptr")),
        **dict.fromkeys(("token_accuracy_stride", "predicted_tokens_stride"), 0),
        **dict.fromkeys(("HAS_WEIGHT", "HAS_SOFTCAPPING", "RETURN_Z_LOSS"), False),
        **dict.fromkeys(("RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"), False),
    )
    return (loss, logits) if has_gradient else loss
