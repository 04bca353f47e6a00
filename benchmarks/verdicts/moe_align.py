import numpy as np


def align(topk_ids, num_experts, block_size):
    counts = np.bincount(topk_ids, minlength=num_experts)
    offsets = np.r_[0, np.cumsum(-(-counts // block_size) * block_size)]
    slots = np.zeros(len(topk_ids), np.int64)
    for expert in range(num_experts):
        slots[topk_ids == expert] = offsets[expert] + np.arange(counts[expert])
    return {"slots": slots, "offsets": offsets}
